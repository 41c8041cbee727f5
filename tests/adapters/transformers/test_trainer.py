"""The stock Trainer trains and evaluates a patched model as it does an unpatched one, without logits."""

import contextlib
import os
import tempfile
import warnings
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from accelerate.state import AcceleratorState  # noqa: E402
from transformers.integrations.deepspeed import unset_hf_deepspeed_config  # noqa: E402

from logitless.adapters.transformers import patch  # noqa: E402
from tests.adapters.transformers.models import (  # noqa: E402
    BACKEND,
    LENGTH,
    VOCAB,
    ZERO_3,
    LogitsSpy,
    assert_same_gradients,
    restoring_linear,
    tiny_model,
)
from tests.support import ranks  # noqa: E402
from tests.support.no_gpu import accelerate as no_gpu  # noqa: E402

ON_GPU = torch.cuda.is_available()
SETTINGS = {
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",  # Adam would turn a gradient that is 0 but for rounding into a whole step
    "learning_rate": 0.5,
    "logging_steps": 1,
    "use_cpu": not ON_GPU,
    "dataloader_pin_memory": ON_GPU,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
AUTO = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
PARALLEL = {
    "ddp": {},
    "fsdp1": {
        "use_cpu": False,
        "fsdp": "full_shard auto_wrap",
        "fsdp_config": {"version": 1, "sync_module_states": ON_GPU},
    },
    "fsdp2": {"use_cpu": False, "fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2}},
    "zero3": {"use_cpu": False, "deepspeed": ZERO_3 | AUTO},
}


class Run(NamedTuple):
    metrics: dict  # each step's loss and gradient norm, and the evaluation's results
    updates: dict  # how far each parameter moved
    made_logits: bool
    warnings: list


def dataset():
    """Prompts of different lengths, so that the micro-batches of a step differ in their number of labels."""
    ids = torch.randint(3, VOCAB, (16, LENGTH), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(LENGTH) < i % 9, -100), "source": i}
        for i, row in enumerate(ids)
    ]


def whole_parameters(trainer):
    model, gathered = trainer.model, contextlib.nullcontext()
    if trainer.is_deepspeed_enabled:
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(model.parameters()))
    elif isinstance(model, FullyShardedDataParallel):
        gathered = model.summon_full_params(model)
    with gathered, torch.no_grad():
        return {name: p.full_tensor() if isinstance(p, DTensor) else p.clone() for name, p in model.named_parameters()}


@contextlib.contextmanager
def isolated():
    """Accelerate and DeepSpeed keep their settings in the process."""
    with mock.patch.dict(os.environ), restoring_linear():
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            unset_hf_deepspeed_config()


def train(patched, family="gemma2", lora=False, callables=None, **settings):
    model = tiny_model(family, "cpu", tie_word_embeddings=family == "qwen3", use_cache=False)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
    before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    if patched:
        patch(model, backend=BACKEND)
    with isolated(), tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        arguments = transformers.TrainingArguments(folder, **SETTINGS | settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset(), **callables or {})
        with LogitsSpy() as spy:
            trainer.train()
            trainer.evaluate(dataset()[:4])
        after = whole_parameters(trainer)
    metrics = {
        (name, log["step"]): value
        for log in trainer.state.log_history
        for name, value in log.items()
        if name in ("loss", "grad_norm", "eval_loss", "eval_mean")
    }
    updates = {name: after[name].cpu() - p for name, p in before.items()}
    return Run(metrics, updates, spy.seen, [str(w.message) for w in caught if "full logits" in str(w.message)])


def assert_as_stock(**settings):
    stock, ours = train(False, **settings), train(True, **settings)
    assert len(stock.metrics) >= 5 and ours.metrics == pytest.approx(stock.metrics, rel=1e-5)
    assert_same_gradients(ours.updates, stock.updates)
    reads_logits = settings.get("callables", {}).keys() == {"compute_metrics"}
    assert stock.made_logits and ours.made_logits == reads_logits and len(ours.warnings) == reads_logits


def mean(predictions):
    return {"mean": float(predictions.predictions.mean())}


def top_ids(logits, labels):
    return logits.argmax(-1)


def own_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:]
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return (losses * (1 - (-losses).exp())).sum() / num_items_in_batch


CASES = {
    "softcap": {},
    "tied": {"family": "qwen3"},
    "router loss": {"family": "mixtral"},
    "label smoothing": {"label_smoothing_factor": 0.2},
    "lora": {"family": "llama", "lora": True, "gradient_checkpointing": True},
    "metrics from logits": {"callables": {"compute_metrics": mean}},
    "token accuracy": {"callables": {"compute_metrics": mean, "preprocess_logits_for_metrics": top_ids}},
    "compute_loss_func": {"callables": {"compute_loss_func": own_loss}},
}


@pytest.mark.parametrize("case", CASES)
def test_one_process(case):
    if case == "lora":
        pytest.importorskip("peft")
    assert_as_stock(**CASES[case])


def test_mixed_precision():
    """Accelerate wraps the forward, and casts its outputs to fp32."""
    stock, ours = train(False, bf16=True), train(True, bf16=True)
    assert ours.metrics == pytest.approx(stock.metrics, rel=2e-2)  # only the stock logits are rounded to bf16
    assert stock.made_logits and not ours.made_logits


def on_a_rank(parallel, case):
    sharded = no_gpu.installed() if parallel != "ddp" else contextlib.nullcontext()
    with sharded, mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(dist.get_world_size())):  # as torchrun sets it
        assert_as_stock(**PARALLEL[parallel], **CASES[case])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("parallel", PARALLEL)
def test_two_ranks(parallel, case):
    for package, needed in (("deepspeed", parallel == "zero3"), ("peft", case == "lora")):
        if needed and not find_spec(package):
            pytest.skip(f"needs {package}")
    ranks.run_ranks(2, on_a_rank, parallel, case)

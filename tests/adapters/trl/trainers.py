"""TRL's real trainers on tiny models, and a comparison of a run with the adapter against a stock one."""

import contextlib
import copy
import random
import tempfile
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from trl.trainer import distillation_trainer, utils

from logitless.adapters.trl import enable
from tests.adapters.transformers.models import VOCAB, assert_same_gradients, tiny_model

TRL = tuple(map(int, trl.__version__.split(".")[:2]))
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BACKEND = "fused" if ON_GPU else "unfused"  # Triton's interpreter is too slow for many whole runs
STOCK_LOG_PROBS, STOCK_DIVERGENCE = utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction

_SHARED = {
    "max_steps": 2,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",  # Adam would turn a gradient that is 0 but for rounding into a whole step
    "learning_rate": 0.05,
    "logging_steps": 1,
    "bf16": False,
    "use_cpu": not ON_GPU,
    "dataloader_pin_memory": ON_GPU,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
_SAMPLING = {"max_completion_length": 6, "temperature": 0.7}
_POLICY = _SAMPLING | {"num_generations": 2, "beta": 0.1}
_SETTINGS = {"SFT": {}, "DPO": {}, "KTO": {}, "GRPO": _POLICY, "RLOO": _POLICY, "Distillation": _SAMPLING}


class Run(NamedTuple):
    logs: list  # every step's metrics, then those of an evaluation
    gradients: list  # what the optimizer got in each of its steps, by the parameter's place
    head_calls: int  # how often a model ran its output layer, generation aside


@contextlib.contextmanager
def restoring_trl():
    with (
        mock.patch.object(utils, "_ChunkedLogProbFunction", STOCK_LOG_PROBS),
        mock.patch.object(distillation_trainer, "ChunkedDivergenceFunction", STOCK_DIVERGENCE),
        mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def word_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w2", model_input_names=["input_ids", "attention_mask"]
    )


def dataset(kind, size):
    """Texts of unequal length, so that batches are padded."""
    rng = random.Random(size)

    def texts():
        return ["".join(f" w{rng.randrange(10, 14)}" for _ in range(rng.randint(2, 9))) for _ in range(size)]

    columns = {
        "SFT": {"completion": texts()},
        "DPO": {"chosen": texts(), "rejected": texts()},
        "KTO": {"completion": texts(), "label": [i % 2 == 0 for i in range(size)]},
    }
    return Dataset.from_dict({"prompt": texts(), **columns.get(kind, {})})


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def saved_model(folder, family, **changes):
    model = tiny_model(family, "cpu", **changes)
    if model.lm_head.bias is not None:
        model.lm_head.bias.data[10] = 7  # a word of the texts, so that some labels are the top token
    # Each rank has its own folder, and later Transformers would save on the first rank only.
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        model.save_pretrained(folder)
    return folder


def build(kind, folder, family="qwen3", model=None, arguments=None, **settings):
    """A trainer that loads its models by path, as users' do. `model` changes the model's config."""
    arguments = copy.deepcopy(arguments or {})  # PEFT writes to its config
    if kind in ("GRPO", "RLOO"):
        arguments["reward_funcs"] = reward
    if kind == "Distillation":
        vocab_size = (model or {}).get("vocab_size", VOCAB)
        teacher = arguments.get("teacher_model", "gemma2")
        teacher = saved_model(f"{folder}/teacher", teacher, hidden_size=48, vocab_size=vocab_size)
        if "fsdp" in settings and TRL < (1, 21):  # it leaves a teacher that it loads itself on the CPU
            teacher = transformers.AutoModelForCausalLM.from_pretrained(teacher).to(DEVICE)
        arguments["teacher_model"] = teacher
    return getattr(trl, f"{kind}Trainer")(
        model=saved_model(f"{folder}/model", family, **model or {}),
        args=getattr(trl, f"{kind}Config")(folder, **_SHARED | _SETTINGS[kind] | settings),
        train_dataset=dataset(kind, 32),
        eval_dataset=dataset(kind, 8),
        processing_class=word_tokenizer(),
        **arguments,
    )


def run(kind, **settings):
    gradients, head_calls, generating = [], [], []

    def keep_gradients(optimizer, args, kwargs):
        """Those of this rank's share, where the model is sharded."""
        stepped = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        gradients.append(dict(enumerate((g.to_local() if isinstance(g, DTensor) else g).clone() for g in stepped)))

    def count_head_calls(module, args, output):
        if isinstance(module, torch.nn.Linear) and module.out_features == VOCAB and not generating:
            head_calls.append(output.shape)

    def generate(*args, stock=transformers.GenerationMixin.generate, **kwargs):
        generating.append(True)
        output = stock(*args, **kwargs)
        generating.clear()
        return output

    with (
        tempfile.TemporaryDirectory() as folder,
        torch.nn.modules.module.register_module_forward_hook(count_head_calls),
        register_optimizer_step_pre_hook(keep_gradients),
        mock.patch.object(transformers.GenerationMixin, "generate", generate),
    ):
        trainer = build(kind, folder, **settings)
        trainer.train()
        trainer.evaluate()
    clocks = ("time", "second", "mfu")
    logs = [{k: v for k, v in log.items() if not any(c in k for c in clocks)} for log in trainer.state.log_history]
    return Run(logs, gradients, len(head_calls))


def run_with_adapter(kind, options=None, **settings):
    """TRL's own Functions, which make the logits a tile at a time, fail the run if they are called."""
    enable(**{"backend": BACKEND} | (options or {}))
    refuse = {"side_effect": AssertionError("TRL's own Function ran")}
    with mock.patch.object(STOCK_LOG_PROBS, "apply", **refuse), mock.patch.object(STOCK_DIVERGENCE, "apply", **refuse):
        return run(kind, **settings)


def assert_equals_stock(kind, options=None, head_calls=0, **settings):
    with restoring_trl():
        stock = run(kind, **settings)
    with restoring_trl():
        ours = run_with_adapter(kind, options, **settings)
    assert ours.head_calls == head_calls
    assert len(ours.gradients) >= 2 and all(any(g.any() for g in step.values()) for step in stock.gradients)
    for got, wanted in zip(ours.gradients, stock.gradients, strict=True):
        assert_same_gradients(got, wanted)
    for got, wanted in zip(ours.logs, stock.logs, strict=True):
        assert got == pytest.approx(wanted, rel=1e-4, abs=1e-5, nan_ok=True)
    return ours

"""What the ranks of test_verl.py run: the same step with and without the adapter."""

import logging
import warnings
from functools import partial, wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from ray import cloudpickle
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from verl.models.mcore import model_forward_fused
from verl.workers.config import MtpConfig

from tests.adapters.verl import megatron_engine as verl_engine
from tests.adapters.verl.megatron_engine import (
    PROMPTS,
    RESPONSES,
    VOCAB,
    build_engine,
    loss_function,
    make_batch,
    model_config,
)
from tests.megatron import models as megatron_models

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 4e-2}  # stock rounds its logits to the model's dtype


class LogitsWatch(TorchDispatchMode):
    """Notes every tensor with a vocabulary shard for each [sequence, batch] position, backward included."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        width = VOCAB // mpu.get_tensor_model_parallel_world_size()
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.ndim == 3 and not x.is_nested and x.shape[-1] == width:
                self.seen.append(function)
        return result


class VisionModel(torch.nn.Module):
    """Like Megatron-Bridge's: it takes padded ids, adds the image, and packs for its language model."""

    def __init__(self, language_model):
        super().__init__()
        self.language_model, self.config = language_model, language_model.config
        self.image = torch.nn.Parameter(language_model.output_layer.weight[0].detach().clone())
        self.pre_process = self.post_process = True
        self.share_embeddings_and_output_weights = False
        self.model_type = language_model.model_type

    def set_input_tensor(self, tensor):
        self.language_model.set_input_tensor(tensor)

    def forward(self, input_ids, attention_mask, position_ids, packed_seq_params=None):
        if packed_seq_params is not None:
            input_ids = input_ids[attention_mask][None]
        embedded = self.language_model.embedding(input_ids, None) + self.image
        return self.language_model(None, None, None, embedded, packed_seq_params=packed_seq_params)


class LowRankHead(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.to_wrap, self.weight = layer, layer.weight
        self.down = torch.nn.Parameter(layer.weight[:2].detach().clone())
        self.up = torch.nn.Parameter(layer.weight[:, :2].detach().clone())

    def forward(self, hidden, **kwargs):
        return self.to_wrap(hidden, **kwargs)[0] + hidden @ self.down.T @ self.up.T, None


class ValueHead(torch.nn.Linear):
    def forward(self, hidden, **_):
        return super().forward(hidden), None


def step(*, stock, loss="ppo", batch=None, model=None, head=None, vision=False, options=None, **engine):
    """One `forward_backward_batch` of two micro-batches on a fresh model."""
    model = megatron_models.build_gpt(vocab=VOCAB, **model or {})
    if head:
        model.output_layer = head(model.output_layer)
    mtp = MtpConfig(enable=True, enable_train=True) if model.config.mtp_num_layers else MtpConfig()
    config = model_config(vision, mtp=mtp, fused_kernel_options=options or {})
    if stock:
        engine["use_fused_kernels"] = False
    data = make_batch(use_fused_kernels=engine.get("use_fused_kernels", False), **batch or {})
    engine = build_engine(VisionModel(model) if vision else model, config, stock=stock, **engine)
    function = loss if callable(loss) else loss_function(loss)
    with torch.set_grad_enabled(function is not None), LogitsWatch() as watch:
        output = engine.forward_backward_batch(data, function, forward_only=function is None)
    metrics = {
        name: [float(getattr(value, "values", [value])[0]) for value in _as_list(values)]
        for name, values in output.get("metrics", {}).items()
    }
    return {
        "outputs": {name: x.values() for name, x in output.get("model_output", {}).items()},
        "numbers": metrics | {"loss": output.get("loss", [])},
        "gradients": megatron_models.gradients(engine.module[0]) if function else {},
        "made_logits": bool(watch.seen),
    }


def _as_list(values):
    if isinstance(values, list):
        return values
    return values.values if hasattr(values, "values") else [values]


def expected_positions(which):
    """Position t scores token t + 1."""
    pieces = [torch.arange(p + r) for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    read = [(t >= p - 1) & (t < len(t) - 1) for t, p in zip(pieces, PROMPTS, strict=True)]
    if which == "loss_mask":
        read[1][3:6] = False
        read[0][-1] = True
    return torch.cat(read) | (which == "all")


def compare(scored="responses", outputs=("log_probs",), warning=None, **settings):
    want = step(stock=True, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = step(stock=False, **settings)
    said = [str(w.message) for w in caught if str(w.message).startswith("logitless")]
    assert any(warning in text for text in said) if warning else not said, said

    last = mpu.is_pipeline_last_stage()
    assert want["made_logits"] == (last and not settings.get("value_model"))
    assert got["made_logits"] == bool(warning)
    assert got["outputs"].keys() == want["outputs"].keys() >= set(outputs if last else ())
    assert got["numbers"].keys() == want["numbers"].keys()
    assert got["gradients"].keys() == want["gradients"].keys()

    tolerance = TOLERANCE[settings.get("model", {}).get("dtype", torch.float32)]
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    read = expected_positions(scored)
    for name, value in want["outputs"].items():
        close(got["outputs"][name].cpu(), value.cpu() * read, msg=f"{name}: {{}}".format)
    close(got["numbers"], want["numbers"])
    for name, grad in want["gradients"].items():
        assert (got["gradients"][name] - grad).norm() < tolerance * grad.norm(), name
    return sorted(want["numbers"])


def compare_low_rank_head():
    compare(head=LowRankHead, warning="LowRankHead")


def compare_value_model():
    def head(layer):
        return ValueHead(layer.input_size, 1).to(layer.weight)

    def loss(model_output, data, dp_group):
        return model_output["values"].values().square().mean(), {}

    compare(head=head, loss=loss, value_model=True, use_fused_kernels=True, scored="all", outputs=["values"])


def compare_own_distillation_loss():
    def loss(student_logits=None, model_output=None, **_):
        if student_logits is not None:
            return {"first": student_logits[..., 0].clone()}
        return model_output["first"].values().mean(), {}

    batch = {"distillation_use_topk": True}
    compare(loss=loss, batch=batch, scored="all", outputs=["first"], warning="takes the student's logits")


def compare_wrapped_loss():
    stock = loss_function("sft")

    @wraps(stock.func)
    def with_prompts(model_output, **kwargs):
        return stock(model_output=model_output, **kwargs)[0] - model_output["log_probs"].values().mean(), {}

    compare(loss=with_prompts, batch={"kind": "sft"}, scored="all")


def compare_own_processor(before_the_adapter):
    engine_class = verl_engine.MegatronEngineWithLMHead
    stock = engine_class._lm_head_logits_processor

    @wraps(stock)
    def doubled(self, logits, *args, **kwargs):
        return stock(self, logits * 2, *args, **kwargs)

    model_config()
    from logitless.adapters.verl import _engine

    methods = {name: getattr(engine_class, name) for name in ("forward_step", "_maybe_enable_fused_kernels")}
    if before_the_adapter:
        methods = {name: method.__wrapped__ for name, method in methods.items()}
    with mock.patch.multiple(engine_class, _lm_head_logits_processor=doubled, **methods):
        if before_the_adapter:
            _engine.patch_engine(verl_engine.transformer_impl)
        compare(scored="all", warning="its own _lm_head_logits_processor")


def log_lines():
    """What the adapter logs over two micro-batches, in a process that has made none."""
    model_config()
    from logitless.adapters.verl import _engine

    _engine._announce.cache_clear()
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: record.name.startswith("logitless") and lines.append(record.getMessage())
    logging.root.addHandler(handler)
    step(stock=False, loss=None)
    logging.root.removeHandler(handler)
    return lines


def pickled_worker_config():
    """What the Ray SFT trainer sends to its workers, by Ray's own pickler."""
    config = verl_engine.configs.TrainingWorkerConfig(model_type="language_model", model_config=model_config())
    return cloudpickle.dumps(config)


def refuses_a_step_that_bypasses_the_seam():
    model_config()
    from logitless.adapters.verl import _engine

    class Engine(verl_engine.MegatronEngineWithLMHead):
        def forward_step(self, batch_iter, model, postprocess_micro_batch_func):
            return None

    module = mock.Mock(MegatronEngineWithLMHead=Engine)
    _engine.patch_engine(module)
    engine = Engine.__new__(Engine)
    engine.model_config = model_config()
    with pytest.raises(RuntimeError, match="needs forward_step to call verl.models.mcore.get_mcore_"):
        engine.forward_step(iter([make_batch()]), megatron_models.build_gpt(), print)


def benchmark_paths_agree():
    """verl's kernel needs a GPU, so its fused forward calls `linear_cross_entropy` here."""
    from logitless.adapters.verl import linear_cross_entropy
    from logitless.bench.trainers import verl_step

    model, hidden = verl_step.build_model(*verl_step.TINY, megatron_models.rank_device())
    with mock.patch.object(model_forward_fused, "linear_cross_entropy", wraps=linear_cross_entropy) as kernel:
        unfused, *others = (verl_step.build_step(path, model, hidden, 0.5)() for path in verl_step.PATHS)
    kernel.assert_called_once()
    for results in others:
        for name, want in unfused.items():
            assert (results[name] - want).norm() < TOLERANCE[torch.bfloat16] * want.norm(), name


def matches_verls_kernel():
    """Unreduced only: verl adds its sum and mean into a buffer that it never clears."""
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy as theirs

    from logitless.adapters.verl import linear_cross_entropy as ours

    torch.manual_seed(0)
    hidden = torch.randn(2, 128, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = (torch.randn(4096, 256, device="cuda") / 8).bfloat16().requires_grad_()
    labels = torch.randint(4096, (2, 128), device="cuda")

    def results(kernel):
        outputs = kernel(hidden, weight, labels, 0.7, "none", None)
        return *outputs, *torch.autograd.grad(outputs, (hidden, weight), [torch.ones_like(x) for x in outputs])

    for got, want in zip(results(ours), results(theirs), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert (got - want).norm() < TOLERANCE[got.dtype] * want.norm()


def kernel_leaves_dh_partial(sequence_parallel):
    from logitless.adapters.verl import linear_cross_entropy
    from tests.support.oracle import oracle

    group, device = mpu.get_tensor_model_parallel_group(), megatron_models.rank_device()
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 1, 16).to(device), torch.randn(VOCAB, 16).to(device)
    labels = torch.randint(VOCAB, (1, 6)).to(device)
    ours = (hidden.chunk(2)[group.rank()] if sequence_parallel else hidden).clone().requires_grad_()
    whole = tensor_parallel.gather_from_sequence_parallel_region(ours) if sequence_parallel else ours
    log_probs, entropy = linear_cross_entropy(whole, weight.chunk(2)[group.rank()], labels, 0.7, "none", group)
    (log_probs + 0.3 * entropy).sum().backward()
    if not sequence_parallel:
        dist.all_reduce(ours.grad, group=group)

    want = oracle(hidden.requires_grad_()[:, 0], weight, labels[0], temperature=0.7)
    (want.log_probs + 0.3 * want.entropy).sum().backward()
    close = partial(torch.testing.assert_close, rtol=2e-5, atol=2e-5, check_dtype=False)
    close((log_probs, entropy), (want.log_probs, want.entropy))
    close(ours.grad, hidden.grad.chunk(2)[group.rank()] if sequence_parallel else hidden.grad)

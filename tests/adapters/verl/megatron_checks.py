"""What the ranks of test_megatron_engine.py run: the same step with and without the adapter."""

import inspect
import tempfile
from functools import partial, wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from ray import cloudpickle
from verl.models.mcore import model_forward_fused
from verl.workers.config import MtpConfig

from logitless import FallbackWarning
from tests.adapters.later import rewritten
from tests.adapters.verl import megatron_engine as verl_engine
from tests.adapters.verl.batches import VOCAB, loss_function, make_batch
from tests.adapters.verl.comparison import (
    OPTIONS,
    TOLERANCE,
    adapter_says,
    assert_on_policy,
    assert_same,
    op_gets,
    run_batch,
)
from tests.adapters.verl.megatron_engine import build_engine, model_config
from tests.adapters.verl.versions import VERL
from tests.megatron import models as megatron_models

LOG_LINE = "logitless now computes the log-probs of verl's Megatron engine"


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


def step(*, stock, loss="ppo", batch=None, model=None, head=None, vision=False, options=None, liger=False, **engine):
    """One `forward_backward_batch` of two micro-batches on a fresh model."""
    model = megatron_models.build_gpt(vocab=VOCAB, **model or {})
    if head:
        model.output_layer = head(model.output_layer)
    mtp = MtpConfig(enable=True, enable_train=True) if model.config.mtp_num_layers else MtpConfig()
    config = model_config(vision, mtp=mtp, fused_kernel_options=options or {}, use_liger=liger)
    if stock:
        engine["use_fused_kernels"] = False
    data = make_batch(use_fused_kernels=engine.get("use_fused_kernels", False), **batch or {})
    engine = build_engine(VisionModel(model) if vision else model, config, stock=stock, **engine)
    function = loss if callable(loss) else loss_function(loss, "megatron")
    width = VOCAB // mpu.get_tensor_model_parallel_world_size()
    return run_batch(engine, data, function, width, partial(megatron_models.gradients, engine.module[0]))


def compare(scored="responses", outputs=("log_probs",), warning=None, **settings):
    """With a `warning`, the adapter must make the full logits, and must not log that it took over."""
    last = mpu.is_pipeline_last_stage()
    has_logits = last and not settings.get("value_model")
    want = step(stock=True, **settings)
    with adapter_says(warning, LOG_LINE if has_logits and not warning else None):
        got = step(stock=False, **settings)
    assert bool(want.made_logits) == has_logits
    assert bool(got.made_logits) == bool(warning), got.made_logits
    assert want.outputs.keys() >= set(outputs if last else ())
    assert_same(got, want, scored, settings.get("model", {}).get("dtype", torch.float32))
    return sorted(want.numbers)


def compare_recorded_logits(verls_kernel, model=(), **settings):
    """Megatron's config logger makes the head fall back, though it leaves the logits as they are."""
    from logitless.adapters.verl import linear_cross_entropy

    reason = "Megatron is recording the logits"
    # verl's kernel needs a GPU and 16-bit inputs, so its twin runs in its place.
    twin = mock.patch.object(
        model_forward_fused, "linear_cross_entropy", wraps=lambda *args, impl_backend=None: linear_cross_entropy(*args)
    )
    with tempfile.TemporaryDirectory() as folder, twin as kernel, mock.patch("torch.save"):
        settings = {"use_fused_kernels": True, "batch": {"temperature": 0.7, "calculate_entropy": True}} | settings
        settings["model"] = dict(model, config_logger_dir=folder)
        if verls_kernel:
            want = step(stock=True, **settings)
            with adapter_says(f"leaves this model to verl's fused kernel: {reason}"):
                got = step(stock=False, **settings)
            assert want.made_logits and not got.made_logits
            assert_same(got, want, "all")
        else:
            compare("all", warning=f"full logits of this GPTModel: {reason}", **settings)
    assert kernel.call_count == 2 * verls_kernel


def compare_batch_invariant_mode():
    def head(layer):  # set this late, since Megatron's own check of the mode asks for flash-attn
        layer.config.batch_invariant_mode = True
        return layer

    warning = "full logits of this GPTModel: batch_invariant_mode"
    compare("all", head=head, warning=warning, use_fused_kernels=True, batch={"temperature": 0.7})


def compare_low_rank_head():
    compare("all", head=LowRankHead, warning="LowRankHead", use_fused_kernels=True, batch={"temperature": 0.7})


def takes_options():
    with op_gets(**OPTIONS):
        compare(options=OPTIONS)
    with pytest.raises(ValueError, match="skip_mass must be at least 0 and less than 1, got 1"):
        build_engine(megatron_models.build_gpt(), model_config(fused_kernel_options={"skip_mass": 1}))


def compare_on_a_later_verl():
    with mock.patch("verl.__version__", "1.0.0"):
        compare()


def compare_unknown_argument():
    """A later verl passes its processor a scale, which is 1 by default."""
    engine_class = verl_engine.MegatronEngineWithLMHead
    signature, body = ",\n):", ", scale=1.0):\n    logits = logits * scale"
    with rewritten(engine_class._lm_head_logits_processor, {signature: body}):
        for scale in (1.0, 2.0):
            passed = "batch=batch,\n"
            with rewritten(inspect.unwrap(engine_class.forward_step), {passed: f"scale={scale}, {passed}"}):
                if scale == 1:
                    compare()
                else:
                    compare_with_verls_processor("scale")


def compare_with_verls_processor(unknown):
    """The head gives a warning of its own too, once that processor reads the logits."""
    want = step(stock=True)
    with pytest.warns(FallbackWarning) as caught:
        got = step(stock=False)
    assert any(f"does not know the {unknown} that" in str(w.message) for w in caught)
    assert_same(got, want, "all")


def compare_unknown_engine_setting():
    """A later verl doubles the logits when the engine's config says so."""
    processor = verl_engine.MegatronEngineWithLMHead._lm_head_logits_processor
    with rewritten(
        processor, {",\n):": ",\n):\n    logits = logits * (1 + self.engine_config.use_dist_checkpointing)"}
    ):
        compare(entropy_from_logits_with_chunking=True)
        compare("all", use_dist_checkpointing=True, warning="it does not know the use_dist_checkpointing that")


def is_on_policy(loss="ppo", flags=()):
    model = megatron_models.build_gpt(vocab=VOCAB, dtype=torch.bfloat16, init_method_std=0.1)
    engine = build_engine(model, model_config())

    def log_probs(function, **flags):
        return run_batch(engine, make_batch(**flags), function, VOCAB, dict).outputs["log_probs"]

    assert_on_policy(log_probs, loss_function(loss, "megatron"), **dict(flags))


def compare_value_model():
    def head(layer):
        return ValueHead(layer.input_size, 1).to(layer.weight)

    def loss(model_output, data, dp_group):
        return model_output["values"].values().square().mean(), {}

    compare(head=head, loss=loss, value_model=True, use_fused_kernels=True, scored="all", outputs=["values"])


def compare_wrapped_loss():
    stock = loss_function("sft", "megatron")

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
    from logitless.adapters.verl import _megatron

    methods = {name: getattr(engine_class, name) for name in ("forward_step", "_maybe_enable_fused_kernels")}
    if before_the_adapter:
        methods = {name: method.__wrapped__ for name, method in methods.items()}
    with mock.patch.multiple(engine_class, _lm_head_logits_processor=doubled, **methods):
        if before_the_adapter:
            _megatron.patch_engine(verl_engine.transformer_impl)
        compare(scored="all", warning="its own _lm_head_logits_processor")


def pickled_worker_config():
    """What the Ray SFT trainer sends to its workers, by Ray's own pickler."""
    config = verl_engine.configs.TrainingWorkerConfig(model_type="language_model", model_config=model_config())
    return cloudpickle.dumps(config)


def refuses_a_step_that_bypasses_the_seam():
    model_config()
    from logitless.adapters.verl import _megatron

    class Engine(verl_engine.MegatronEngineWithLMHead):
        def forward_step(self, batch_iter, model, postprocess_micro_batch_func):
            return None

    module = mock.Mock([], MegatronEngineWithLMHead=Engine)
    _megatron.patch_engine(module)
    engine = Engine.__new__(Engine)
    engine.model_config, engine.engine_config = model_config(), verl_engine.configs.McoreEngineConfig()
    with pytest.raises(RuntimeError, match="needs forward_step to call verl.models.mcore.get_mcore_"):
        engine.forward_step(iter([make_batch()]), megatron_models.build_gpt(), print)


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

    expected = list(results(theirs))
    if VERL >= (0, 10):  # its outputs take the labels' shape, and ours stay flat as in 0.9
        expected[:2] = [output.flatten() for output in expected[:2]]
    for got, want in zip(results(ours), expected, strict=True):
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

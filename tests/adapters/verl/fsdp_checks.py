"""What the ranks of test_fsdp_engine.py run: the same step with and without the adapter."""

import contextlib
import gc
import inspect
import weakref
from functools import wraps
from unittest import mock

import pytest
import torch
import verl
from torch.distributed.tensor import DTensor
from transformers import Qwen3ForCausalLM
from verl.utils import tensordict_utils as tu
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

import logitless.adapters.verl  # noqa: F401 (`without_adapter` takes its patches off)
from logitless._hosts.replaced import replaced
from tests.adapters.later import rewritten
from tests.adapters.verl import batches
from tests.adapters.verl.comparison import OPTIONS, adapter_says, assert_on_policy, assert_same, op_gets, run_batch
from tests.adapters.verl.fsdp_engine import add_images, build_engine
from tests.support.limits import limits
from tests.support.ranks import rank_device

torch.backends.cudnn.allow_tf32 = False  # or a vision model's convolution rounds the gradients that are compared

LOG_LINE = "logitless now computes the log-probs of verl's FSDP engine"
PATCHED = ("forward_step", "_build_module", "_build_fsdp_module")


def without_adapter():
    methods = {name: getattr(FSDPEngineWithLMHead, name).__wrapped__ for name in PATCHED}
    return mock.patch.multiple(FSDPEngineWithLMHead, **methods)


def make_batch(engine, **flags):
    """Each data-parallel rank has samples of its own. The flags are those that verl's TrainingWorker adds."""
    return batches.make_batch(
        seed=engine.get_data_parallel_rank(),
        use_remove_padding=engine.use_remove_padding,
        use_fused_kernels=engine.model_config.use_fused_kernels,
        **{"calculate_entropy": True} | flags,
    )


@contextlib.contextmanager
def keeping_outputs(data):
    """The engine hands back a training step's outputs, while its micro-batches are those of a step that drops them."""
    split = transformer_impl.prepare_micro_batches
    tu.assign_non_tensor(data, return_model_output=True)

    def without_the_flag(data, **kwargs):
        return split(data=data.exclude("return_model_output"), **kwargs)

    with mock.patch.object(transformer_impl, "prepare_micro_batches", without_the_flag):
        yield


def step(loss="ppo", batch=None, prepare=None, **settings):
    """Two micro-batches on a fresh engine."""
    engine = build_engine(**settings)
    if prepare:
        prepare(engine)
    data = make_batch(engine, **batch or {})
    if settings.get("model") == "vision":
        add_images(data)
    function = loss if callable(loss) else batches.loss_function(loss, "fsdp")

    def gradients():
        grads = {name: p.grad for name, p in engine.module.named_parameters() if p.grad is not None}
        return {name: (x.full_tensor() if isinstance(x, DTensor) else x).clone() for name, x in grads.items()}

    with engine.train_mode() if function else engine.eval_mode(), keeping_outputs(data):
        return run_batch(engine, data, function, batches.VOCAB, gradients)


def compare(scored="responses", outputs=("log_probs", "entropy"), warning=None, fused=True, **settings):
    """Stock is verl's unfused path, since its fused one is wrong for several of these models."""
    with without_adapter():
        want = step(**settings | {"use_fused_kernels": False})
    with adapter_says(warning, LOG_LINE if fused else None):
        got = step(**settings)
    assert want.made_logits and bool(got.made_logits) != fused, got.made_logits
    assert want.outputs.keys() >= set(outputs)
    assert_same(got, want, scored, torch.bfloat16 if settings.get("dtype") == "bf16" else torch.float32)
    return sorted(want.numbers)


def compare_lora(warning=None, **settings):
    def leave_zero(engine):  # LoRA starts with B = 0, which gives A no gradient
        torch.manual_seed(1)
        for parameter in engine.module.parameters():
            if parameter.requires_grad:
                local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
                local.detach().normal_(std=0.1)

    compare(lora_rank=2, prepare=leave_zero, warning=warning, fused=not warning, **settings)


def compare_changed_logits():
    def clamp_logits(engine):
        engine.module.lm_head.register_forward_hook(lambda head, inputs, logits: logits.clamp(max=1.0))

    compare(prepare=clamp_logits, use_fused_kernels=True, warning="go through `clamp`", fused=False, scored="all")


def compare_without_output_embeddings():
    with mock.patch.object(Qwen3ForCausalLM, "get_output_embeddings", lambda model: None):
        compare("all", warning="get_output_embeddings() returns None", fused=False)


def takes_options():
    with op_gets(**OPTIONS):
        compare(fused_kernel_options=OPTIONS)
    with pytest.raises(ValueError, match="skip_mass must be at least 0 and less than 1, got 1"):
        build_engine(fused_kernel_options={"skip_mass": 1})


def compare_value_model():
    def loss(model_output, data, dp_group):
        return model_output["values"].values().square().mean(), {}

    settings = {"model_type": "value_model", "use_fused_kernels": False}  # as verl's PPO trainer sets up its critic
    with without_adapter():
        want = step(loss, **settings)
    with adapter_says():
        got = step(loss, **settings)
    assert list(got.outputs) == ["values"]
    assert_same(got, want, "all")


def compare_replaced_top_k_loss():
    from verl.trainer.distillation.fsdp import losses

    stock = losses.compute_forward_kl_topk

    @wraps(stock)
    def sharpened(student_logits, **kwargs):
        return stock(student_logits * 2, **kwargs)

    with mock.patch.object(losses, "compute_forward_kl_topk", sharpened):
        warning = "its top-k loss differs from forward_kl_topk in a trial"
        compare("all", warning=warning, fused=False, loss="distill", batch={"distillation_use_topk": True})


def compare_registered_distillation_mode():
    from verl.trainer.distillation import losses

    def with_prompts(model_output, **kwargs):
        per_token, metrics = losses.compute_forward_kl_topk(model_output=model_output, **kwargs)
        return per_token + model_output["student_mass"].values().mean(), metrics

    with mock.patch.dict(losses.DISTILLATION_LOSS_REGISTRY, forward_kl_topk=with_prompts):
        compare("all", loss="distill", batch={"distillation_use_topk": True})


def compare_on_a_later_verl(**settings):
    with mock.patch.object(verl, "__version__", "1.0.0"):
        compare(**settings)


def compare_loss_that_reads_prompts(addition):
    """A later verl, or a fork, adds to `ppo_loss` under the same name."""
    from verl.workers.utils.losses import ppo_loss

    with rewritten(ppo_loss, {"return policy_loss, metrics": f"{addition}\n    return policy_loss, metrics"}):
        compare("all", warning="scores the prompts too, which takes longer: verl.workers.utils.losses.ppo_loss")


def compare_tinker_worker():
    """Its client gets the log-probs of every token, from a training step too."""
    from verl.workers.engine_workers_tinker import TinkerTrainingWorker

    def log_probs(**settings):
        engine, worker = build_engine(**settings), TinkerTrainingWorker.__new__(TinkerTrainingWorker)
        vars(worker).update(engine=engine, engine_config=engine.engine_config, model_config=engine.model_config)
        vars(worker).update(device_name=rank_device().type, flops_counter=None, profiler=None)
        worker.set_loss_fn(batches.loss_function("sft", "fsdp"))
        outputs = [call(make_batch(engine, kind="sft")) for call in (worker.forward_backward, worker.infer_batch)]
        return [output["log_probs"].values() for output in outputs]

    with without_adapter():
        want = log_probs(use_fused_kernels=False)
    with adapter_says(log=LOG_LINE):
        got = log_probs()
    assert all(x.all() for x in want)
    torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-5)


def is_on_policy(loss="ppo", flags=(), prepare=None, **settings):
    engine = build_engine(dtype="bf16", **settings)
    if prepare:
        globals()[prepare](engine)

    def log_probs(function, **flags):
        data = make_batch(engine, **flags)
        with engine.train_mode() if function else engine.eval_mode(), keeping_outputs(data):
            return run_batch(engine, data, function, batches.VOCAB, dict).outputs["log_probs"]

    assert_on_policy(log_probs, batches.loss_function(loss, "fsdp"), **dict(flags))


def distils_with_tolerance():
    """The old log-probs go through the int8 screen, which a call with top_k does not."""
    settings = {"loss": "distill", "fused_kernel_options": {"tolerance": 1e-6}}
    compare(batch={"distillation_use_topk": True}, **settings)
    settings |= {"model": "wide", "fused_kernel_options": {"tolerance": 0.5}}
    with limits(least_screened=(1, 1)):
        is_on_policy(flags={"distillation_use_topk": True}, **settings)


def has_an_exact_tail(loss, flags, output):
    """Options this coarse would move the mass outside the top-k ids."""
    settings = {"loss": loss, "model": "wide", "dtype": "bf16"}
    coarse = {"fused_kernel_options": {"tolerance": 0.5, "skip_mass": 0.5}}
    with limits(least_screened=(1, 1)):
        got, want = step(batch=flags, **settings, **coarse), step(batch=flags, **settings)
        assert want.outputs[output].any() and torch.equal(got.outputs[output], want.outputs[output])
        for name, gradient in want.gradients.items():
            assert (got.gradients[name] - gradient).norm() <= 4e-3 * gradient.norm(), name
        if loss == "distill-tail":  # score centering has no log-prob pass
            is_on_policy(loss, flags, model="wide", **coarse)


def compare_replaced_centering_helper():
    from verl.trainer.ppo import score_centering

    stock = score_centering.topk_log_probs_from_logits
    halved = wraps(stock)(lambda logits, *args, **kwargs: stock(logits / 2, *args, **kwargs))
    with mock.patch.object(score_centering, "topk_log_probs_from_logits", halved):
        settings = {"loss": "centred", "batch": {"score_centering": True}}
        compare("all", warning="topk_log_probs_from_logits has been replaced", fused=False, **settings)


def log_logits_in_training(engine):
    def log(head, inputs, logits):
        if head.training:
            head.spread = logits.std().item()

    engine.module.lm_head.register_forward_hook(log)


def keeps_verls_fused_forward(warning, **settings):
    """An engine that is not served must not lose the memory that verl's own option saves."""
    settings |= {"batch": {"temperature": 0.7}, "tied": True, "fused_kernel_options": {"impl_backend": "torch"}}
    with without_adapter():
        want = step(**settings | {"strategy": "fsdp2", "use_fused_kernels": False})
    restore_forward = mock.patch.object(Qwen3ForCausalLM, "forward", Qwen3ForCausalLM.forward)  # verl replaces it
    with restore_forward, adapter_says(warning):
        got = step(use_fused_kernels=True, **settings)
    assert not got.made_logits
    assert_same(got, want, "all")


def leaves_an_engine_with_its_own(method):
    stock = getattr(FSDPEngineWithLMHead, method)

    @wraps(inspect.unwrap(stock))
    def own(*args, **kwargs):
        return stock(*args, **kwargs)

    with mock.patch.object(FSDPEngineWithLMHead, method, own):
        keeps_verls_fused_forward(f"it has its own {method}")


def leaves_another_engine():
    class Turbo(FSDPEngineWithLMHead):
        """A subclass of the FSDP engine like verl's FSDPTurbo engine, without the package that that one needs."""

        def _build_fsdp_module(self, module):
            with replaced(self.engine_config, "strategy", "fsdp2"):
                return super()._build_fsdp_module(module)

    with mock.patch.dict(EngineRegistry._engines["language_model"]["fsdp_turbo"], cuda=Turbo):
        warning = "leaves verl's fsdp_turbo engine as it is: it serves fsdp, fsdp2, megatron"
        keeps_verls_fused_forward(warning, strategy="fsdp_turbo")


def compare_unknown_setting():
    """A later verl halves the log-probs when the batch says so."""
    halve = 'if tu.get(micro_batch, "halve", False): model_output["log_probs"] = log_probs / 2'
    with rewritten(
        FSDPEngineWithLMHead.prepare_model_outputs, {"return model_output": f"{halve}\n    return model_output"}
    ):
        compare(batch={"halve": False})
        compare("all", batch={"halve": True}, warning="it does not know the halve that", fused=False)


def configure(**settings):
    """After the engine is built, since verl's configs are frozen and refuse a name that they do not have."""
    return lambda engine: vars(engine.engine_config).update(settings)


def compare_unknown_engine_setting():
    """A later verl halves the log-probs when the engine's config says so."""
    halve = 'if self.engine_config.halve: model_output["log_probs"] = log_probs / 2'
    with rewritten(
        FSDPEngineWithLMHead.prepare_model_outputs, {"return model_output": f"{halve}\n    return model_output"}
    ):
        compare(prepare=configure(halve=False, entropy_checkpointing=True, entropy_from_logits_with_chunking=True))
        compare("all", prepare=configure(halve=True), warning="it does not know the halve that", fused=False)


def has_the_samplers_bits():
    """`batch_invariant` asks for the bits that vLLM's sampler has. Only verl's set-up of it needs vLLM."""
    settings = {"loss": None, "dtype": "bf16", "use_fused_kernels": False, "prepare": configure(batch_invariant=True)}
    with without_adapter():
        want = step(**settings)
    with adapter_says("it does not know the batch_invariant that"):
        got = step(**settings)
    assert torch.equal(got.outputs["log_probs"], want.outputs["log_probs"])


def compare_replaced_helper():
    stock = transformer_impl.logprobs_from_logits
    sharpened = wraps(stock)(lambda logits, **kwargs: stock(logits * 2, **kwargs))
    with mock.patch.object(transformer_impl, "logprobs_from_logits", sharpened):
        compare("all", warning="logprobs_from_logits has been replaced", fused=False)


def holds_nothing_after_a_step():
    """Not even until the next collection: under FSDP the stand-in has a copy of the weight."""
    engine, stand_ins = build_engine(), []
    engine.module.register_forward_hook(lambda module, args, output: stand_ins.append(weakref.ref(output.logits)))
    gc.disable()
    try:
        with engine.eval_mode():
            engine.infer_batch(make_batch(engine))
        with engine.train_mode():
            engine.train_batch(make_batch(engine), batches.loss_function("ppo", "fsdp"))
        assert [reference() is None for reference in stand_ins] == [True] * 4
    finally:
        gc.enable()
    assert not {"prepare_model_inputs", "prepare_model_outputs"} & vars(engine).keys()


def trains_like_stock(**settings):
    """Three optimizer steps, each after a pass without gradients, as in PPO."""

    def gradient_norms(**more):
        engine, norms = build_engine(**settings, **more), []
        for _ in range(3):
            with engine.eval_mode():
                engine.infer_batch(make_batch(engine))
            with engine.train_mode():
                output = engine.train_batch(make_batch(engine), batches.loss_function("ppo", "fsdp"))
            norms.append(output["metrics"]["grad_norm"])
        return norms

    with without_adapter():
        want = gradient_norms(use_fused_kernels=False)
    with adapter_says(log=LOG_LINE):
        got = gradient_norms()
    assert got == pytest.approx(want, rel=1e-4) and len(set(want)) == 3

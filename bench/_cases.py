"""The cases: what each runs, what it is compared with, and its targets. No other file tests a case's name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ._measure.timing import MIB
from ._shapes import SHAPES, Shape, real_shape_name

K = 64  # ids per token, in the cases that take or return a list of them
OP = "op"  # the interface of the cases that call linear_logprobs or linear_token_loss themselves
STOCK = "stock"  # the contender that is a trainer's own code


@dataclass(frozen=True)
class Draws:
    """Random per-token values, from which a case picks the options of its call."""

    ids: Tensor  # [N, K], distinct within a row
    temperature: Tensor  # [N]


def _forward_memory(shape: Shape) -> float:
    return 64 + 2 * shape.tokens * shape.hidden / MIB


def _step_memory(shape: Shape) -> float:
    return 320 + 6 * shape.tokens * shape.hidden / MIB


def _one_pass_memory(shape: Shape) -> float:
    """With an fp32 dW, since the suite's weight has no main_grad."""
    return 1280 + (6 * shape.tokens + 4 * shape.vocab) * shape.hidden / MIB


def _teacher_memory(shape: Shape) -> float | None:
    """A peak of 2200 MiB at G, less the two bf16 gradients."""
    return 2200 - 2 * (shape.tokens + shape.vocab) * shape.hidden / MIB if shape.name == "G" else None


def _with_int8(exact: Callable[[Shape], float]) -> Callable[[Shape], float]:
    return lambda shape: exact(shape) + 384 + shape.tokens * shape.hidden / MIB


def _unbounded(shape: Shape) -> None:
    return None


@dataclass(frozen=True)
class Targets:
    """The highest figures that logitless may show. None, or a shape that is left out, is not judged."""

    ratio: Mapping[str, float] = field(default_factory=dict)  # by the shape's name
    extra_mib: Callable[[Shape], float | None] = _forward_memory
    output_error: float | None = 2e-4
    d_hidden_error: float | None = 3e-3
    d_weight_error: float | None = 3e-3
    ms: float | None = None
    of_stock: Mapping[str, float] = field(default_factory=dict)  # its time over that of the case's first rival


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    group: str | None  # the word that selects it, with its kin, in --cases; None if it runs only by name or in a Study
    targets: Targets

    # What runs
    options: Callable[[Draws], dict[str, Any]] = lambda draws: {}  # keywords of the op
    entropy: bool = True
    backward: bool = False
    forwards_before: int = 0  # passes without gradient before the step, as RL has for the old policy and the reference
    one_pass: bool = False  # through linear_token_loss
    mean_loss: bool = False  # the loss is the mean cross entropy or divergence, not a random weighting of the outputs
    beta: float | None = None  # the divergence from a teacher: 0 is the forward KL and 1 the reverse
    skip_mass: float = 0.0
    tolerance: float = 0.0
    ample_budget: bool = False  # a memory_budget of 3·N·V bytes, half of what a trainer with full logits takes
    dtype: torch.dtype = torch.bfloat16
    frozen_weight: bool = False
    half_scored: bool = False  # a mask leaves half the tokens unscored
    half_zero_grad: bool = False  # half the tokens have an upstream gradient of 0
    ids: int = K  # in each token's row of Draws.ids
    whole_vocabulary: bool = True  # otherwise only the label's row and those of the ids are needed

    # Through what
    interface: str = OP  # or the trainer whose own call, on its own model, is timed
    lora: bool = False  # on the head
    logits_hook: bool = False
    layers: int = 0  # under the head. With any, the step is a whole one, AdamW included
    largest_batch: bool = False  # also find how many tokens fit

    # Under what conditions
    real_data: bool | None = None  # whether it needs real activations or random ones; None takes both
    graphed: bool = False  # replayed from a CUDA graph
    held_sms: int = 0  # that another stream occupies while it is timed
    cold: bool = False  # one call, timed in a new process with an empty Triton cache

    # What it is compared with
    over: str | None = None  # the case of logitless that its ratio is over, in place of the floor; no peer runs it
    same_as: str | None = None  # the case that gives the same results; the peers run that one
    rivals: tuple[str, ...] = ()  # if only some peers run it: those, first the one that a user has without us

    @property
    def has_teacher(self) -> bool:
        return self.beta is not None

    @property
    def floor(self) -> str | None:
        """The case in which the floor's bare matmuls run for this one."""
        if self.cold or self.layers:
            return None
        if self.graphed or self.held_sms:
            return self.name
        if self.has_teacher:
            return "reverse-kl"
        if self.forwards_before:
            return "iteration"
        if self.frozen_weight and not self.entropy:
            return "frozen-log-probs"
        return "step" if self.backward else "forward"

    @property
    def peer_case(self) -> str:
        return self.same_as or self.name

    @property
    def stock(self) -> str:
        """The peer that a user has without logitless."""
        return self.rivals[0] if self.rivals else "torch"

    def speed_options(self, shape: Shape) -> dict[str, Any]:
        """The keywords that trade accuracy or memory for time. Every interface takes them."""
        budget = 3 * shape.tokens * shape.vocab * self.ample_budget
        options = {"tolerance": self.tolerance, "skip_mass": self.skip_mass, "memory_budget": budget}
        return {name: value for name, value in options.items() if value}

    def runs_on(self, shape: Shape) -> bool:
        return self.has_teacher == bool(shape.teacher_hidden) and self.real_data in (None, shape.real)

    def is_like_work(self, *, entropy: bool, full_logits: bool) -> bool:
        """Whether logitless should be ahead of such a peer. Full logits save the matmul that recomputes them."""
        recomputes_logits = self.backward and not self.one_pass
        return (entropy or not self.entropy) and not (full_logits and recomputes_logits)

    def scored(self, shape: Shape) -> int:
        return half(shape.tokens) if self.half_scored else shape.tokens

    def flops(self, shape: Shape) -> int:
        """The head's work that the exact result needs: unscored tokens and recomputed logits do not count."""
        vocab_rows = shape.vocab if self.whole_vocabulary else min(self.ids, shape.vocab) + 1
        with_gradient = half(shape.tokens) if self.half_zero_grad else self.scored(shape)
        gradients = 0 if not self.backward else 1 if self.frozen_weight else 2
        student = shape.hidden * ((1 + self.forwards_before) * self.scored(shape) + gradients * with_gradient)
        return 2 * vocab_rows * (student + shape.teacher_hidden * self.scored(shape))


def half(tokens: int) -> int:
    return (tokens + 1) // 2


def _everywhere(ratio: float, **exceptions: float) -> dict[str, float]:
    return {shape.name: ratio for shape in SHAPES} | exceptions


def _one_pass_targets(ratio: Mapping[str, float]) -> Targets:
    return Targets(ratio, _one_pass_memory, d_hidden_error=4e-3, d_weight_error=4e-3)


def _step(name: str, title: str, ratio: Mapping[str, float], **properties: Any) -> Case:
    return Case(name, title, "targets", Targets(ratio, _step_memory), backward=True, **properties)


_CORE = (
    Case("forward", "Forward", "targets", Targets(_everywhere(1.03, D=1.10))),
    _step("step", "Forward + backward", _everywhere(1.36, C=1.42)),
    Case(
        "one-pass",
        "One-pass loss",
        "targets",
        _one_pass_targets(_everywhere(1.06, C=1.15, E=1.10)),
        backward=True,
        one_pass=True,
        same_as="step",
    ),
    _step("masked", "Forward + backward, half the tokens unscored", _everywhere(0.72, C=0.76), half_scored=True),
    _step(
        "zero-grad",
        "Forward + backward, half with zero upstream gradient",
        _everywhere(0.88, C=0.92),
        half_zero_grad=True,
    ),
    _step("frozen", "Forward + backward, frozen weight", _everywhere(1.03, C=1.10), frozen_weight=True),
    Case(
        "cross-entropy",
        "Mean cross entropy and its gradients",
        "targets",
        _one_pass_targets(_everywhere(1.03, E=1.07)),
        entropy=False,
        backward=True,
        one_pass=True,
        mean_loss=True,
    ),
)


def _option(
    name: str, title: str, targets: Targets, options: Callable[[Draws], dict[str, Any]], **properties: Any
) -> Case:
    """One option of the op, reported as a cost over the plain forward."""
    return Case(name, title, "options", targets, options, over="forward", **properties)


_OPTIONS = (
    _option("temperature", "Per-token temperature", Targets({"A": 1.01}), lambda d: {"temperature": d.temperature}),
    _option("sum-p-squared", "sum_p_squared", Targets({"A": 1.03}), lambda d: {"sum_p_squared": True}),
    _option("score-ids", f"score_ids, K={K}", Targets({"A": 1.08}), lambda d: {"score_ids": d.ids}),
    _option("top-1", "top_k=1", Targets({"A": 1.05}), lambda d: {"top_k": 1}),
    _option("top-64", f"top_k={K}", Targets({"A": 1.35}), lambda d: {"top_k": d.ids.shape[1]}),
    _option(
        "support-ids",
        f"support_ids, K={K}, entropy off",
        Targets({"A": 0.25}),  # low enough to show that no vocabulary matmul ran
        lambda d: {"support_ids": d.ids},
        entropy=False,
        whole_vocabulary=False,
    ),
    _option(
        "logit-dtype",
        "logit_dtype=torch.bfloat16",
        Targets({"A": 1.03}, output_error=None),  # its error is the rounding that was asked for
        lambda d: {"logit_dtype": torch.bfloat16},
    ),
    _option("logsumexp", "logsumexp", Targets({"A": 1.03}), lambda d: {"logsumexp": True}),
    _option("mean-logit", "mean_logit", Targets({"A": 1.03}), lambda d: {"mean_logit": True}),
)


def _sparse(name: str, skip_mass: float, targets: Targets, **properties: Any) -> Case:
    """A policy-gradient step: the loss weights each log-prob, and has no entropy."""
    title = "Forward + backward without entropy, on real activations"
    return Case(name, title, "skipping", targets, entropy=False, backward=True, skip_mass=skip_mass, **properties)


_REAL_4096, _REAL_1024 = real_shape_name(4096), real_shape_name(1024)
_SPARSE_RATIO = {_REAL_4096: 0.55, _REAL_1024: 0.65}
_SKIPPING = (
    _sparse(
        "sparse", 0.01, Targets(_SPARSE_RATIO, _step_memory, d_hidden_error=1e-2, d_weight_error=5e-3), real_data=True
    ),
    _sparse(
        "sparse-0.001",
        0.001,
        Targets({}, _step_memory, d_hidden_error=4e-3, d_weight_error=4e-3),
        real_data=True,
        same_as="sparse",
    ),
    _sparse("sparse-off", 0.0, Targets({}, _step_memory), real_data=True, same_as="sparse"),
    Case(
        "sparse-random",
        "skip_mass=0.01 with next to nothing to skip",
        "skipping",
        Targets({"A": 1.03}, _step_memory, d_hidden_error=1e-2, d_weight_error=5e-3),
        backward=True,
        skip_mass=0.01,
        real_data=False,
        over="step",
    ),
)


def _divergence(
    name: str, title: str, beta: float, two_pass: Mapping[str, float], one_pass: Mapping[str, float]
) -> tuple[Case, Case]:
    """The mean divergence from a teacher, through linear_logprobs and through linear_token_loss."""
    targets = Targets(two_pass, _teacher_memory, d_hidden_error=4e-3, d_weight_error=4e-3)
    case = Case(name, title, "teacher", targets, entropy=False, backward=True, mean_loss=True, beta=beta)
    return case, replace(
        case, name=f"{name}-one-pass", targets=_one_pass_targets(one_pass), one_pass=True, same_as=name
    )


_TEACHER = (
    *_divergence("reverse-kl", "Reverse KL from a teacher", 1.0, {"F": 1.85, "G": 1.62}, {"F": 1.35, "G": 1.20}),
    *_divergence("forward-kl", "Forward KL from a teacher", 0.0, {"F": 1.85, "G": 1.62}, {"F": 1.35, "G": 1.20}),
    *_divergence("jsd", "Jensen-Shannon divergence from a teacher", 0.5, {}, {"F": 1.50, "G": 1.30}),
)


def _approximate(exact: Case, name: str, targets: Targets, **options: Any) -> Case:
    """The same work with tolerance=0.01. The peers run it once for both."""
    return replace(exact, name=name, targets=targets, tolerance=0.01, same_as=exact.peer_case, **options)


def _int8_targets(
    memory: Callable[[Shape], float], ratio: Mapping[str, float], gradient_error: float | None = 4e-3
) -> Targets:
    """Every log-prob is within twice the tolerance."""
    return Targets(ratio, _with_int8(memory), 0.02, gradient_error, gradient_error)


_FORWARD, _STEP, *_ = _CORE
_ITERATION = replace(
    _STEP,
    name="iteration",
    title="RL iteration: two forwards and a step",
    group="rl",
    targets=Targets({}, _step_memory),
    forwards_before=2,
)
_SKIPS_WITH_ENTROPY = _int8_targets(_step_memory, {}, gradient_error=None)
_INT8 = (
    _approximate(
        _FORWARD,
        "tolerance-forward",
        _int8_targets(_forward_memory, {"A": 0.58, "B": 0.70, "C": 0.66, _REAL_4096: 0.58, _REAL_1024: 0.66}),
        group="tolerance",
    ),
    _approximate(_STEP, "tolerance-step", _int8_targets(_step_memory, {"A": 1.12, "C": 1.22}), group="tolerance"),
    _approximate(
        _SKIPPING[0],
        "tolerance-sparse",
        _int8_targets(_step_memory, {_REAL_4096: 0.58, _REAL_1024: 0.70}),
        group="tolerance",
        skip_mass=0.001,
    ),
    _approximate(
        _STEP, "tolerance-sparse-random", _SKIPS_WITH_ENTROPY, group="tolerance", skip_mass=0.001, real_data=False
    ),
    _ITERATION,
    _approximate(_ITERATION, "tolerance-iteration", _int8_targets(_step_memory, {})),
    _approximate(_ITERATION, "tolerance-sparse-iteration", _SKIPS_WITH_ENTROPY, skip_mass=0.001, real_data=True),
)


def _op_call(name: str, title: str, targets: Targets, *peers: str, **properties: Any) -> Case:
    """A step of the op that none of the tuned cases covers, beside plain PyTorch."""
    return Case(name, title, None, targets, backward=True, rivals=("torch", *peers), **properties)


_OP_CALLS = (
    _op_call(
        "frozen-log-probs",
        "A frozen head, and a loss of the log-probs",
        Targets(_everywhere(1.12), _step_memory),
        "unsloth",
        entropy=False,
        frozen_weight=True,
    ),
    _op_call(
        "unfused",
        "The unfused backend",
        Targets({}, _step_memory, of_stock=_everywhere(2)),
        options=lambda draws: {"backend": "unfused"},
    ),
    _op_call("fp32", "An fp32 head", Targets(_everywhere(6), _unbounded, 1e-4, 1e-4, 1e-4), dtype=torch.float32),
    _op_call(
        "support-step",
        "512 support_ids, entropy off",
        Targets({}, _unbounded),
        options=lambda draws: {"support_ids": draws.ids},
        ids=512,
        entropy=False,
        whole_vocabulary=False,
    ),
    _op_call("short-step", "A step on few tokens", Targets({}, _step_memory, of_stock={"host": 1.5, "A": 1.0})),
)


def _through(interface: str, name: str, title: str, *peers: str, **properties: Any) -> Case:
    """A trainer's mean loss and its gradients, with logitless and without."""
    ratio, of_stock = properties.pop("ratio", {}), properties.pop("of_stock", {})
    error = None if properties.get("logits_hook") else 4e-3  # the hook needs the model's own bf16 logits
    targets = Targets(ratio, _unbounded, None, error, error, of_stock=of_stock)
    properties.setdefault("entropy", False)
    return Case(name, title, None, targets, backward=True, interface=interface, rivals=(STOCK, *peers), **properties)


def _transformers(name: str, title: str, *peers: str, **properties: Any) -> Case:
    return _through("transformers", f"transformers{name}", f"Transformers{title}", *peers, **properties)


_TRAINERS = (
    _through("megatron", "megatron", "Megatron-Core", of_stock={"B": 0.97, "D": 0.97}),
    _through("megatron", "megatron-budget", "Megatron-Core", ratio={"A": 1.10}, ample_budget=True, same_as="megatron"),
    _transformers("", ": the loss and its gradients", "liger", ratio={"A": 1.10}),
    _transformers("-frozen", ", frozen head", "liger", ratio={"A": 1.10}, frozen_weight=True),
    _transformers("-lora", ", LoRA on the head", ratio={"A": 1.25}, frozen_weight=True, lora=True),
    _transformers("-hook", ", a hook reads the logits", of_stock=_everywhere(1.05), logits_hook=True),
    _through("verl-fsdp", "verl-fsdp", "verl's FSDP engine", entropy=True),
    _through("verl-megatron", "verl-megatron", "verl's Megatron engine", entropy=True),
    _through("trl", "trl", "TRL", entropy=True),
)


def _whole(interface: str, name: str, title: str, *peers: str, **properties: Any) -> tuple[Case, ...]:
    exact = _through(interface, name, title, *peers, layers=18, **properties)
    targets = replace(exact.targets, d_hidden_error=None)
    return (
        replace(exact, largest_batch=True),
        replace(exact, name=f"{name}-short"),
        _approximate(exact, f"{name}-tolerance", exact.targets),
        _approximate(exact, f"{name}-sparse", targets, skip_mass=0.001, real_data=True),
    )


_WHOLE = (
    *_whole("transformers", "sft", "A whole SFT step in Transformers", "liger"),
    *_whole("verl-fsdp", "ppo", "Two forward passes and a whole PPO step in verl", entropy=True, forwards_before=2),
)

_CONDITIONS = (
    Case("graphed-step", "Step from a CUDA graph", None, Targets(), backward=True, graphed=True),
    Case("busy-forward", "Forward beside another stream", None, Targets(), held_sms=16),
    Case("first-step", "First step", None, Targets({}, _step_memory, ms=15_000), backward=True, cold=True),
)

CASES = {
    case.name: case
    for cases in (_CORE, _OPTIONS, _SKIPPING, _INT8, _TEACHER, _OP_CALLS, _TRAINERS, _WHOLE, _CONDITIONS)
    for case in cases
}

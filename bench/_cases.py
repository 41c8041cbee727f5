"""The cases: what each runs, what it is compared with, and its targets. No other file tests a case's name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ._shapes import SHAPES, Shape

K = 64  # ids per token, in the cases that take or return a list of them


@dataclass(frozen=True)
class Draws:
    """Random per-token values, from which a case picks the options of its call."""

    half: Tensor  # [N] bool, True for a random half of the tokens
    ids: Tensor  # [N, K], distinct within a row
    temperature: Tensor  # [N]


@dataclass(frozen=True)
class Targets:
    """The highest figures that logitless may show. None, or a shape that is left out, is not judged."""

    ratio: Mapping[str, float] = field(default_factory=dict)  # by the shape's name
    output_error: float | None = 2e-4
    gradient_error: float | None = 3e-3


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    group: str  # the word that selects it, with its kin, in --cases
    targets: Targets

    # What runs
    options: Callable[[Draws], dict[str, Any]] = lambda draws: {}  # keywords of the op
    backward: bool = False
    one_pass: bool = False  # through linear_token_loss
    frozen_weight: bool = False
    half_scored: bool = False  # a mask leaves half the tokens unscored
    half_zero_grad: bool = False  # half the tokens have an upstream gradient of 0
    whole_vocabulary: bool = True  # otherwise only the label's row and those of K ids are needed

    # What it is compared with
    over: str | None = None  # the case of logitless that its ratio is over, in place of the floor; no peer runs it
    same_as: str | None = None  # the case that gives the same results; the peers run that one

    @property
    def floor(self) -> str:
        """The case whose bare matmuls are this one's floor."""
        return "step" if self.backward else "forward"

    @property
    def peer_case(self) -> str:
        return self.same_as or self.name

    @property
    def recomputes_logits(self) -> bool:
        """Whether logitless spends a further matmul to save the memory of the logits."""
        return self.backward and not self.one_pass

    def scored(self, shape: Shape) -> int:
        return half(shape.tokens) if self.half_scored else shape.tokens

    def flops(self, shape: Shape) -> int:
        """The work that the result needs: skipped tokens and recomputed logits do not count."""
        vocab_rows = shape.vocab if self.whole_vocabulary else min(K, shape.vocab) + 1
        with_gradient = half(shape.tokens) if self.half_zero_grad else self.scored(shape)
        gradients = 0 if not self.backward else 1 if self.frozen_weight else 2
        return 2 * shape.hidden * vocab_rows * (self.scored(shape) + gradients * with_gradient)


def half(tokens: int) -> int:
    return (tokens + 1) // 2


def _everywhere(ratio: float, **exceptions: float) -> dict[str, float]:
    return {shape.name: ratio for shape in SHAPES} | exceptions


_CORE = (
    Case("forward", "Forward", "targets", Targets(_everywhere(1.00, C=1.03, D=1.03))),
    Case("step", "Forward + backward", "targets", Targets(_everywhere(1.36, C=1.42)), backward=True),
    Case(
        "one-pass",
        "One-pass loss",
        "targets",
        Targets(_everywhere(1.05, C=1.15), gradient_error=4e-3),
        backward=True,
        one_pass=True,
        same_as="step",
    ),
    Case(
        "masked",
        "Forward + backward, half the tokens unscored",
        "targets",
        Targets(_everywhere(0.72, C=0.76)),
        backward=True,
        half_scored=True,
    ),
    Case(
        "zero-grad",
        "Forward + backward, half with zero upstream gradient",
        "targets",
        Targets(_everywhere(0.88, C=0.92)),
        backward=True,
        half_zero_grad=True,
    ),
    Case(
        "frozen",
        "Forward + backward, frozen weight",
        "targets",
        Targets(_everywhere(1.03, C=1.10)),
        backward=True,
        frozen_weight=True,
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
        lambda d: {"support_ids": d.ids, "entropy": False},
        whole_vocabulary=False,
    ),
    _option(
        "logit-dtype",
        "logit_dtype=torch.bfloat16",
        Targets({"A": 1.03}, output_error=None),  # its error is the rounding that was asked for
        lambda d: {"logit_dtype": torch.bfloat16},
    ),
)

CASES = {case.name: case for case in (*_CORE, *_OPTIONS)}


@dataclass(frozen=True)
class Study:
    """Some of the cases again, at the first shape's head with other numbers of tokens."""

    name: str
    cases: tuple[str, ...]
    tokens: Callable[[int], list[int]]  # from the shape's own number
    rounds: int | None = None  # in place of --rounds; 0 measures only memory and errors
    ratio_targets: Mapping[str, float] = field(default_factory=dict)  # by the shape's name
    plotted: bool = False  # drawn beside the peers that have entropy, and left out of the table of verdicts


MAIN = "main"  # the `study` of a cell that is at the shape's own number of tokens
STUDIES = {
    study.name: study
    for study in (
        Study(
            "small",
            ("forward",),
            lambda n: [tokens for tokens in (16, 32, 64, 128, 256) if tokens < n],
            ratio_targets={"A": 1.15},
        ),
        Study("memory", ("forward", "step", "one-pass"), lambda n: [10 * n], rounds=0),
        Study("sweep", ("step", "one-pass"), lambda n: [n // 16, n // 4, 2 * n, n], rounds=1, plotted=True),
    )
}

"""The studies: cases at sizes of their own, or at one or two heads on other numbers of tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ._shapes import SHAPES, Shape, parse_shape

MAIN = "main"  # the `study` of a cell that belongs to none


@dataclass(frozen=True)
class Study:
    name: str
    cases: tuple[str, ...] = ()  # at the first shape's head
    tokens: Callable[[int], list[int]] = lambda n: [n]  # from the shape's own number
    also_at: tuple[str, ...] = ()  # at these heads too, if they were chosen
    sizes: Mapping[Shape, tuple[str, ...]] = field(default_factory=dict)  # in place of those three: cases by shape
    rounds: int | None = None  # in place of --rounds; 0 measures only memory and errors
    share_of_seconds: float = 1.0
    ratio_targets: Mapping[str, float] = field(default_factory=dict)  # by the shape's name
    of_stock: float | None = None  # a target for every cell, beside what a user has without logitless
    plotted: bool = False  # drawn beside the peers that have entropy, and left out of the table of verdicts
    ranked: bool = False  # only its worst cells are shown

    def cases_by_shape(self, heads: Sequence[Shape], on_gpu: bool) -> Mapping[Shape, tuple[str, ...]]:
        """A CPU would take hours over a study's own sizes, so it runs those cases at the first of `heads`."""
        if self.sizes:
            cases = tuple(dict.fromkeys(case for cases in self.sizes.values() for case in cases))
            return self.sizes if on_gpu else dict.fromkeys(heads[:1], cases)
        heads = [head for head in heads if head == heads[0] or head.name in self.also_at]
        return {head.with_tokens(tokens): self.cases for head in heads for tokens in self.tokens(head.tokens) if tokens}


def _those_below(*counts: int) -> Callable[[int], list[int]]:
    return lambda n: [tokens for tokens in counts if tokens < n]


_A, _B, _C, _D, _E = SHAPES
_INTERFACES = {
    _D.with_tokens(8192): ("megatron",),
    _A: (
        *("megatron", "megatron-budget", "transformers", "verl-fsdp", "verl-megatron", "trl", "support-step"),
        *("transformers-frozen", "transformers-lora", "frozen-log-probs"),
    ),
    _A.with_tokens(12007): ("transformers",),
    _B: ("megatron", "transformers-hook", "unfused", "fp32"),
    Shape("host", 48, 1024, 8192): ("short-step",),  # so small that Python sets the pace
    _A.with_tokens(48): ("short-step",),
}
_UNTUNED = "256x896x151936 300x4096x128256 1500x2048x32000 3001x2560x262144 9000x5120x18992 20011x1536x49152"
_EACH_INTERFACE = ("step", "megatron", "megatron-budget", "transformers", "verl-fsdp", "verl-megatron", "trl")
_SMALL_MODEL = Shape("small-model", 8192, 640, 262144, "the head of gemma-3-270m")

STUDIES = {
    study.name: study
    for study in (
        Study("interfaces", sizes=_INTERFACES),
        Study("whole", sizes={_SMALL_MODEL: ("sft", "sft-tolerance", "ppo", "ppo-tolerance")}),
        Study(
            "wide",
            sizes={parse_shape(sizes): _EACH_INTERFACE for sizes in _UNTUNED.split()},
            share_of_seconds=1 / 3,
            of_stock=1.05,
            ranked=True,
        ),
        Study(
            "whole-short",
            sizes={parse_shape(sizes): ("sft-short", "ppo-short") for sizes in _UNTUNED.split()[:3]},
            of_stock=1.05,
        ),
        Study("small", ("forward",), _those_below(16, 32, 64, 128, 256), ratio_targets={"A": 1.15}),
        Study("small-step", ("step",), _those_below(1, 16, 48, 256, 2048), also_at=("A", "C"), of_stock=1.0),
        Study(
            "small-graph",
            ("graphed-step",),
            _those_below(16, 48, 256, 2048),
            also_at=("A", "C"),
            ratio_targets={"C": 1.6},
            of_stock=1.0,
        ),
        Study("busy", ("busy-forward",), ratio_targets={"A": 1.08}),
        Study("first-step", ("first-step",), rounds=1),
        Study("memory", ("forward", "step", "one-pass", "top-64"), lambda n: [10 * n], rounds=0),
        Study("sweep", ("step", "one-pass"), lambda n: [n // 16, n // 4, 2 * n, n], rounds=1, plotted=True),
    )
}

"""What is measured: the shapes of real heads, and the cases run on them."""

from __future__ import annotations

from dataclasses import dataclass, replace

K = 64  # ids a token, in the cases that take or return a list


@dataclass(frozen=True)
class Shape:
    name: str
    tokens: int
    hidden: int
    vocab: int  # rows on this rank
    model: str = ""

    def with_tokens(self, tokens: int) -> Shape:
        return replace(self, tokens=tokens)


SHAPES = (
    Shape("A", 16384, 4096, 151936, "qwen3-8b"),
    Shape("B", 4096, 4096, 124160, "qwen3.5-397b-tp2"),
    Shape("C", 16384, 1024, 151936, "qwen3-0.6b"),
    Shape("D", 16384, 7168, 16160, "deepseek-v3-tp8"),
    Shape("E", 8192, 2880, 201088, "gpt-oss"),
)
CPU_SHAPE = Shape("cpu", 256, 128, 4096)


def parse_shape(text: str) -> Shape:
    for shape in SHAPES:
        if text.lower() in (shape.name.lower(), shape.model):
            return shape
    sizes = text.lower().split("x")
    if len(sizes) == 3 and all(size.isdecimal() and int(size) > 0 for size in sizes):
        tokens, hidden, vocab = map(int, sizes)
        return Shape(text, tokens, hidden, vocab)
    known = ", ".join(f"{shape.name} ({shape.model})" for shape in SHAPES)
    raise ValueError(f"--shapes got {text!r}; give NxHxV, as in 4096x2048x32000, or one of {known}")


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    backward: bool = False
    option: bool = False  # one option of the op, reported as a cost over the plain forward

    def scored(self, shape: Shape) -> int:
        return half(shape.tokens) if self.name == "masked" else shape.tokens

    def flops(self, shape: Shape) -> int:
        """The work that the result needs: skipped tokens and recomputed logits do not count."""
        rows = min(K, shape.vocab) + 1 if self.name == "support-ids" else shape.vocab
        with_gradient = half(shape.tokens) if self.name == "zero-grad" else self.scored(shape)
        gradients = 0 if not self.backward else 1 if self.name == "frozen" else 2
        return 2 * shape.hidden * rows * (self.scored(shape) + gradients * with_gradient)


def half(tokens: int) -> int:
    return (tokens + 1) // 2


CASES = {
    case.name: case
    for case in (
        Case("forward", "Forward"),
        Case("step", "Forward + backward", backward=True),
        Case("one-pass", "One-pass loss", backward=True),
        Case("masked", "Forward + backward, half the tokens unscored", backward=True),
        Case("zero-grad", "Forward + backward, half with zero upstream gradient", backward=True),
        Case("frozen", "Forward + backward, frozen weight", backward=True),
        Case("temperature", "Per-token temperature", option=True),
        Case("sum-p-squared", "sum_p_squared", option=True),
        Case("score-ids", f"score_ids, K={K}", option=True),
        Case("top-1", "top_k=1", option=True),
        Case("top-64", f"top_k={K}", option=True),
        Case("support-ids", f"support_ids, K={K}, entropy off", option=True),
        Case("logit-dtype", "logit_dtype=torch.bfloat16", option=True),
    )
}

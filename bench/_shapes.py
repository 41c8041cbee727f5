"""The sizes of real heads."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    name: str
    tokens: int
    hidden: int
    vocab: int  # rows on this rank
    model: str = ""

    def with_tokens(self, tokens: int) -> "Shape":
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

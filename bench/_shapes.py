"""The sizes of real heads, and where a shape's inputs come from."""

from dataclasses import dataclass, field, replace

RANDOM = "random"
COUNT = {"ge": 0, "lt": 2**63}  # the range in which pydantic accepts a stored integer


@dataclass(frozen=True)
class Shape:
    name: str
    tokens: int = field(metadata=COUNT)
    hidden: int = field(metadata=COUNT)
    vocab: int = field(metadata=COUNT)  # rows on this rank
    model: str = ""
    teacher_hidden: int = 0  # the H of a second head to distil from; 0 if there is none
    data: str = RANDOM  # or a description of the real activations

    @property
    def real(self) -> bool:
        return self.data != RANDOM

    def with_tokens(self, tokens: int) -> "Shape":
        return replace(self, tokens=tokens)


SHAPES = (
    Shape("A", 16384, 4096, 151936, "qwen3-8b"),
    Shape("B", 4096, 4096, 124160, "qwen3.5-397b-tp2"),
    Shape("C", 16384, 1024, 151936, "qwen3-0.6b"),
    Shape("D", 16384, 7168, 16160, "deepseek-v3-tp8"),
    Shape("E", 8192, 2880, 201088, "gpt-oss"),
)
TEACHER_SHAPES = (
    Shape("F", 8192, 1024, 151936, "qwen3-0.6b-from-8b", teacher_hidden=4096),
    Shape("G", 8192, 4096, 151936, "qwen3-8b-from-32b", teacher_hidden=5120),
)
GPU_SHAPES = (*SHAPES, *TEACHER_SHAPES)
CPU_SHAPES = (Shape("cpu", 256, 128, 4096), Shape("cpu-teacher", 256, 128, 4096, teacher_hidden=256))


def real_shape_name(hidden: int) -> str:
    """Real activations are named by their H, which is what their targets depend on."""
    return f"real-{hidden}"


def parse_shape(text: str) -> Shape:
    for shape in GPU_SHAPES:
        if text.lower() in (shape.name.lower(), shape.model):
            return shape
    sizes = text.lower().split("x")
    if len(sizes) in (3, 4) and all(size.isdecimal() and int(size) > 0 for size in sizes):
        tokens, hidden, vocab, *teacher = map(int, sizes)
        return Shape(text, tokens, hidden, vocab, teacher_hidden=sum(teacher))
    known = ", ".join(f"{shape.name} ({shape.model})" for shape in GPU_SHAPES)
    raise ValueError(
        f"--shapes got {text!r}; give NxHxV, as in 4096x2048x32000, with a teacher's H as a fourth size "
        f"if there is one, or one of {known}"
    )

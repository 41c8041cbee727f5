"""Markdown tables whose columns also line up in a terminal."""

from collections.abc import Sequence


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Leaves out the columns that have no entry."""
    columns = [column for column in zip(head, *rows, strict=True) if any(column[1:]) or not rows]
    widths = [max(map(len, column)) for column in columns]
    head, *rows = zip(*columns, strict=True)
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join(
        "| " + " | ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)) + " |" for line in lines
    )

"""Turns a head whose weight is a DTensor, split by rows, into this rank's plain tensors and a process group."""

import dataclasses
from typing import Any

from torch import Tensor

from .checks import check_integer
from .teacher import Teacher, check_unchanged


def is_dtensor(x: Any) -> bool:
    return hasattr(x, "placements")


def is_split_by_rows(x: Any) -> bool:
    """On one dimension of its mesh. On a second, nothing would say whether the ranks hold the same tokens."""
    if not is_dtensor(x):
        return False
    split = [place for place, size in zip(x.placements, x.device_mesh.shape, strict=True) if size > 1]
    return len(split) <= 1 and all(type(place).__name__ == "Shard" and place.dim == 0 for place in split)


def as_local_call(hidden: Any, weight: Any, labels: Any, options: dict[str, Any]) -> tuple[Tensor, Tensor, Any, int]:
    """Returns hidden, weight, labels and the rows of a full shard, and changes `options` to match.

    As with torch.chunk, the last ranks may have fewer rows, or none.
    """
    mesh, rows = weight.device_mesh, weight.shape[0]
    if options["group"] is not None or options["sequence_parallel"]:
        raise ValueError("group and sequence_parallel follow from the mesh when weight is a DTensor. Leave them out")

    def local_rows(name: str, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if not (is_split_by_rows(x) and x.device_mesh == mesh and x.shape[0] == rows):  # type: ignore[attr-defined]
            raise TypeError(f"{name} must be a DTensor of {rows} rows that is split as weight is")
        return x.to_local()  # type: ignore[attr-defined]

    def whole(x: Any) -> Any:
        """The op gives every rank the complete gradient, which is what this tells autograd to expect."""
        return x.full_tensor() if is_dtensor(x) else x

    for name in "temperature", "mask", "score_ids", "support_ids":
        options[name] = whole(options[name])
    options["bias"] = local_rows("bias", options["bias"])
    if isinstance(pair := options["low_rank"], (tuple, list)) and len(pair) == 2:
        options["low_rank"] = whole(pair[0]), local_rows("low_rank's b", pair[1])
    if isinstance(teacher := options["teacher"], Teacher):
        check_unchanged(teacher)
        shards = {name: local_rows(f"teacher.{name}", getattr(teacher, name)) for name in ("weight", "bias")}
        options["teacher"] = dataclasses.replace(teacher, hidden=whole(teacher.hidden), **shards)
    options["group"] = mesh.get_group(max(range(mesh.ndim), key=mesh.size))
    if options["vocab_size"] is None:
        options["vocab_size"] = rows
    else:
        check_integer("vocab_size", options["vocab_size"], 1, rows, " (weight's rows)")
    return whole(hidden), weight.to_local(), whole(labels), -(-rows // mesh.size())

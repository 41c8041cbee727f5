"""The results of a run, and their JSON file."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from ._shapes import Shape

T = TypeVar("T")
FORMAT_VERSION = 1
FLOOR, OURS = "floor", "logitless"


@dataclass(frozen=True)
class Failure:
    status: str  # "missing", "refused", "out of memory", "failed" or "crashed"
    detail: str


@dataclass
class Cell:
    study: str  # "main", or the name of a Study
    shape: Shape
    case: str
    contender: str
    scored_tokens: int
    flops: int
    status: str = "not run"  # "ok", or a Failure's
    detail: str = ""
    times_ms: list[float] = field(default_factory=list)  # one a round
    floor_ms: float | None = None  # the floor's median in the same rounds
    peak_mib: float | None = None  # beyond the inputs
    extra_mib: float | None = None  # beyond inputs, outputs and gradients
    errors: dict[str, float | None] = field(default_factory=dict)

    @property
    def ms(self) -> float | None:
        return statistics.median(self.times_ms) if self.times_ms and self.status == "ok" else None

    @property
    def ratio(self) -> float | None:
        return self.ms / self.floor_ms if self.ms and self.floor_ms else None


@dataclass(frozen=True)
class PeerInfo:
    note: str
    entropy: bool
    full_logits: bool


@dataclass
class Run:
    command: str
    date: str
    hardware: dict[str, Any]  # device ("cuda" or "cpu"), name, memory_mib, cuda, ranks
    versions: dict[str, str]
    rounds: int
    seconds: float
    peers: dict[str, PeerInfo]
    cells: list[Cell]

    def find(self, shape: Shape, case: str, contender: str) -> Cell | None:
        wanted = (shape, case, contender)
        return next((cell for cell in self.cells if (cell.shape, cell.case, cell.contender) == wanted), None)


def save(run: Run, path: Path) -> None:
    """Replace the file in one step, so that a run killed at any moment leaves a whole one."""
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(run)}, indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> Run:
    try:
        data = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); give a file written by --json") from None
    if not isinstance(data, dict) or "format_version" not in data:
        raise ValueError(f"{path} has no format_version; give a file written by --json")
    if data["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {data['format_version']!r}, and this logitless reads "
            f"{FORMAT_VERSION}; open it with the release that wrote it, or a later one"
        )
    try:
        cells = [_build(Cell, cell | {"shape": _build(Shape, cell["shape"])}) for cell in data["cells"]]
        peers = {name: _build(PeerInfo, peer) for name, peer in data["peers"].items()}
        return _build(Run, data | {"cells": cells, "peers": peers})
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); give a file written by --json") from None


def _build(kind: type[T], data: dict[str, Any]) -> T:
    """Unknown keys are dropped: adding one does not change the format's version."""
    known = {item.name for item in fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: value for key, value in data.items() if key in known})

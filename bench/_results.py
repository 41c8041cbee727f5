"""The results of a run, and their JSON file."""

import json
import math
import statistics
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from ._cases import CASES
from ._shapes import Shape
from ._studies import MAIN, STUDIES

FORMAT_VERSION = 1
FLOOR, OURS = "floor", "logitless"


@dataclass(frozen=True)
class Failure:
    status: str  # "skipped", "missing", "refused", "out of memory", "failed" or "crashed"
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
    work_kept: float | None = None  # the share of backward's matmuls that skip_mass left to do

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


@dataclass(frozen=True)
class Hardware:
    device: str  # "cuda" or "cpu"
    name: str
    ranks: int
    memory_mib: int | None = None
    cuda: str | None = None


@dataclass
class Run:
    command: str
    date: str
    hardware: Hardware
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
        data = json.loads(path.read_bytes())  # as bytes, so that json finds the encoding and any byte-order mark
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
        run: Run = _read(Run, data, "")
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}; give a file written by --json") from None
    for index, cell in enumerate(run.cells):
        for key, name, known in (("case", cell.case, CASES), ("study", cell.study, [MAIN, *STUDIES])):
            if name not in known:
                raise ValueError(
                    f"{path}: cells[{index}].{key} is {name!r}, which this logitless does not know; "
                    "open it with the release that wrote it, or a later one"
                )
    return run


def _read(kind: Any, value: Any, key: str) -> Any:
    """The JSON `value` at `key` as the type `kind`. If it is of another type, a ValueError names the key."""

    def expect(holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"{key} is {json.dumps(value):.60}, and should be {what}")

    if isinstance(kind, UnionType):  # every union here is `X | None`
        return None if value is None else _read(get_args(kind)[0], value, key)
    if is_dataclass(kind):
        expect(isinstance(value, dict), "an object")
        return _read_fields(kind, value, f"{key}." if key else "")
    if get_origin(kind) is dict:
        expect(isinstance(value, dict), "an object")
        return {name: _read(get_args(kind)[1], item, f"{key}.{name}") for name, item in value.items()}
    if get_origin(kind) is list:
        expect(isinstance(value, list), "a list")
        return [_read(get_args(kind)[0], item, f"{key}[{index}]") for index, item in enumerate(value)]
    if kind in (int, float):  # editors write 1.0 as 1, and the other way round
        limit = math.inf if isinstance(value, float) else 2**63
        expect(type(value) in (int, float) and 0 <= value < limit, "a finite number, 0 or above")
    else:
        expect(isinstance(value, kind), "true or false" if kind is bool else "a string")
    return value


def _read_fields(kind: Any, data: dict[str, Any], prefix: str) -> Any:
    """Unknown keys are dropped, and those with a default may be absent: adding one keeps the format's version."""
    values = {}
    for item in fields(kind):
        if item.name in data:
            values[item.name] = _read(item.type, data[item.name], prefix + item.name)
        elif item.default is MISSING and item.default_factory is MISSING:
            raise ValueError(f"{prefix}{item.name} is missing")
    return kind(**values)

"""The results of a run, and their JSON file."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from ._cases import CASES
from ._shapes import COUNT, Shape
from ._studies import MAIN, STUDIES

FORMAT_VERSION = 1
FLOOR, OURS = "floor", "logitless"
UNTRIED = ("not run", "not needed", "skipped", "missing")  # statuses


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
    scored_tokens: int = field(metadata=COUNT)
    flops: int = field(metadata=COUNT)
    status: str = "not run"  # "ok", or a Failure's
    detail: str = ""
    times_ms: list[float] = field(default_factory=list)  # one a round
    floor_ms: float | None = None  # the floor's median in the same rounds
    peak_mib: float | None = None  # beyond the inputs
    extra_mib: float | None = None  # beyond inputs, outputs and gradients
    errors: dict[str, float | None] = field(default_factory=dict)
    work_kept: float | None = None  # the share of backward's matmuls that skip_mass left to do
    tiles_redone: float | None = None  # the share that tolerance computed again in 16 bits
    most_tokens: int | None = None  # in the largest batch that fits in half of the card

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "not run", "not needed", "skipped")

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
    __pydantic_config__ = {"allow_inf_nan": False}

    command: str
    date: str
    hardware: Hardware
    versions: dict[str, str]
    rounds: int
    seconds: float
    peers: dict[str, PeerInfo]
    cells: list[Cell]

    def find(self, shape: Shape, case: str, contender: str, study: str = MAIN) -> Cell | None:
        wanted = (study, shape, case, contender)
        return next((c for c in self.cells if (c.study, c.shape, c.case, c.contender) == wanted), None)


def save(run: Run, path: Path) -> None:
    """Replace the file in one step, so that a run killed at any moment leaves a whole one."""
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(run)}, indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> Run:
    """Unknown keys are dropped, and those with a default may be absent: adding one keeps the format's version."""
    try:
        from pydantic import TypeAdapter, ValidationError  # measuring does not need it
    except ImportError:
        raise ValueError("--load needs pydantic; pip install pydantic") from None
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
        run = TypeAdapter(Run).validate_python(data)
    except ValidationError as errors:
        first = errors.errors()[0]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
        fault = "missing" if first["type"] == "missing" else f"{json.dumps(first['input']):.60}. {first['msg']}"
        raise ValueError(f"{path} is damaged: {key} is {fault}; give a file written by --json") from None
    for index, cell in enumerate(run.cells):
        for key, name, known in (("case", cell.case, CASES), ("study", cell.study, [MAIN, *STUDIES])):
            if name not in known:
                raise ValueError(
                    f"{path}: cells[{index}].{key} is {name!r}, which this logitless does not know; "
                    "open it with the release that wrote it, or a later one"
                )
    return run


def merge(runs: Sequence[Run]) -> Run:
    """The cells of all `runs`, each with its own floor. One that was tried again has its last result."""
    cards = list(dict.fromkeys(f"{run.hardware.ranks} × {run.hardware.name}" for run in runs))
    if len(cards) > 1:
        raise ValueError(f"--load got runs on {' and on '.join(cards)}, whose times do not compare; show them apart")
    cells: dict[tuple[str, Shape, str, str], Cell] = {}
    for cell in (cell for run in runs for cell in run.cells):
        key = cell.study, cell.shape, cell.case, cell.contender
        if key not in cells or cell.status not in UNTRIED:
            cells[key] = cell
    peers = {name: peer for run in runs for name, peer in run.peers.items()}
    return replace(runs[-1], peers=peers, cells=list(cells.values()))

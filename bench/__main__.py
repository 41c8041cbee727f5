"""Time logitless beside the bare matmuls and beside every peer that is installed."""

from __future__ import annotations

import argparse
import datetime
import io
import math
import os
import platform
import shlex
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from ._cases import CASES, STUDIES
from ._measure.peers import PEERS
from ._measure.place import Place
from ._measure.plan import plan
from ._measure.session import Session, Settings
from ._measure.timing import MIB
from ._report.plot import plot
from ._report.tables import render
from ._results import OURS, Hardware, PeerInfo, Run, load, save
from ._shapes import CPU_SHAPE, SHAPES, parse_shape

_CASE_SETS = {"all": [*CASES, *STUDIES]} | {
    group: [name for name, case in CASES.items() if case.group == group]
    for group in dict.fromkeys(case.group for case in CASES.values())
}
_CONTENDER_SETS = {"all": [OURS, *PEERS], "peers": list(PEERS)}


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 if logitless itself failed in a cell, but not for a missed target or a failed peer."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        _check(args)
        run = load(args.load) if args.load else _measure(args, shlex.join(["logitless-bench", *argv]))
        if run is None:
            return 0
        if isinstance(sys.stdout, io.TextIOWrapper):  # the tables are UTF-8, whatever the locale can encode
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        print(render(run, brief=args.brief), end="", flush=True)
        if args.plot:
            plot(run, args.plot)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    failed = any(cell.contender == OURS and cell.status not in ("ok", "not run") for cell in run.cells)
    return int(failed and not args.load)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="logitless-bench", description=__doc__)
    add = parser.add_argument
    shapes = ", ".join(f"{shape.name} or {shape.model}" for shape in SHAPES)
    add("--shapes", help=f"comma-separated: {shapes}, or NxHxV (default: A to E; a small one without a GPU)")
    for flag, sets in (("--cases", _CASE_SETS), ("--contenders", _CONTENDER_SETS)):
        add(flag, default="all", help=f"comma-separated: {', '.join([*sets['all'], *sets])} (default: all)")
    add("--rounds", type=int, default=3, help="the median of this many is reported (default: 3)")
    add("--seconds", type=float, default=0.2, help="unmeasured, and again timed, in a round (default: 0.2)")
    add("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="start nothing new after this")
    add(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="a call this long has hung (default: 300)",
    )
    add("--in-process", action="store_true", help="run the peers in this process, as a profiler needs")
    add("--json", type=Path, metavar="FILE", help="write the results here, after every measurement")
    add("--load", type=Path, metavar="FILE", help="measure nothing: show the results in this file")
    add("--plot", type=Path, metavar="FILE", help="draw the sweep here (.png, .svg or .pdf)")
    add("--brief", action="store_true", help="leave out the table of every cell")
    return parser


def _check(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    args.cases = _choose("--cases", args.cases, _CASE_SETS)
    args.contenders = _choose("--contenders", args.contenders, _CONTENDER_SETS)
    for flag in ("rounds", "seconds", "timeout", "time_limit"):
        value = getattr(args, flag)
        if not value > 0 or (math.isinf(value) and flag != "time_limit"):
            raise ValueError(f"--{flag.replace('_', '-')} got {value}; give a finite number above 0")
    for flag, path in (("--json", args.json), ("--plot", args.plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} got {path}; give a file in a folder that exists")
    if args.load and args.json:
        raise ValueError(f"--json got {args.json}, but --load measures nothing; give one of the two")
    if args.plot:
        if args.plot.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot got {args.plot}; give a name that ends in .png, .svg or .pdf")
        if find_spec("matplotlib") is None:
            raise ValueError("--plot needs matplotlib; pip install matplotlib")
        if not args.load and "sweep" not in args.cases:
            raise ValueError(f"--plot draws the sweep, and --cases got {','.join(args.cases)}; add sweep")


def _choose(flag: str, text: str, sets: dict[str, list[str]]) -> list[str]:
    chosen = set()
    for name in text.split(","):
        if name not in sets and name not in sets["all"]:
            raise ValueError(f"{flag} got {name!r}; choose from {', '.join([*sets['all'], *sets])}")
        chosen.update(sets.get(name, [name]))
    return [name for name in sets["all"] if name in chosen]


def _measure(args: argparse.Namespace, command: str) -> Run | None:
    """The run, on the first rank."""
    shapes = list(dict.fromkeys(map(parse_shape, args.shapes.split(",")))) if args.shapes else None
    place = Place.find()
    if not place.on_gpu and not shapes and not place.rank:
        print("No GPU found: running a small shape on the CPU.", file=sys.stderr)
    stages = plan(shapes or (SHAPES if place.on_gpu else [CPU_SHAPE]), args.cases, args.contenders, args.rounds)
    cells = [cell for stage in stages for heat in stage for cell in heat.cells]
    if not cells:
        raise ValueError(f"--cases got {','.join(args.cases)}, which only logitless runs; add it to --contenders")
    peers = {name: peer for name, peer in PEERS.items() if any(cell.contender == name for cell in cells)}
    packages = [
        "logitless",
        "torch",
        "triton",
        *(name for peer in peers.values() for name in peer.packages.values()),
    ]
    run = Run(
        command=command,
        date=datetime.date.today().isoformat(),
        hardware=_hardware(place),
        versions=_versions(packages + ["nvidia-cutlass-dsl"] * ("liger" in peers)),
        rounds=args.rounds,
        seconds=args.seconds,
        peers={name: PeerInfo(peer.note, peer.entropy, peer.full_logits) for name, peer in peers.items()},
        cells=cells,
    )

    def write() -> None:
        if args.json and not place.rank:
            save(run, args.json)

    isolate = bool(peers) and place.ranks == 1 and not args.in_process
    Session(stages, Settings(args.seconds, args.timeout, args.time_limit, isolate), place, write).run()
    if place.ranks > 1:
        torch.distributed.destroy_process_group()
    return None if place.rank else run


def _hardware(place: Place) -> Hardware:
    if not place.on_gpu:
        return Hardware("cpu", f"{platform.machine()} CPU, {os.cpu_count()} cores", place.ranks)
    card = torch.cuda.get_device_properties(place.device)
    return Hardware("cuda", card.name, place.ranks, memory_mib=card.total_memory // MIB, cuda=torch.version.cuda)


def _versions(packages: Sequence[str]) -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    return {"python": platform.python_version()} | {name: d.version for name, d in found.items() if d}


if __name__ == "__main__":
    sys.exit(main())

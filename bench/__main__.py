"""`logitless-bench`: measure a run or load one, and print its tables."""

from __future__ import annotations

import argparse
import datetime
import gc
import io
import os
import platform
import shlex
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

import logitless

from ._cases import CASES
from ._flags import check, check_shapes, make_parser
from ._measure.activations import Activations
from ._measure.calls import packages
from ._measure.peers import PEERS
from ._measure.place import Place
from ._measure.plan import plan
from ._measure.rollouts import sample_rollouts
from ._measure.session import Session, Settings
from ._measure.timing import MIB
from ._report.plot import plot_bars, plot_sweep
from ._report.tables import render
from ._results import OURS, Hardware, PeerInfo, Run, load, merge, save
from ._shapes import CPU_SHAPES, GPU_SHAPES, Shape, parse_shape, real_shape_name


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 if logitless itself failed in a cell, but not for a missed target or a failed peer."""
    argv = sys.argv[1:] if argv is None else argv
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        check(args)
        if args.load:
            runs = [load(path) for path in args.load]
        else:
            with tempfile.TemporaryDirectory() as scratch:
                runs = _measure(args, shlex.join(["logitless-bench", *argv]), Path(scratch))
        if not runs:
            return 0
        if isinstance(sys.stdout, io.TextIOWrapper):  # the tables are UTF-8, whatever the locale can encode
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        print(render(*runs, brief=args.brief), end="", flush=True)
        if args.plot:
            plot_sweep(merge(runs), args.plot)
        if args.bars:
            plot_bars(merge(runs), args.bars)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    return int(not args.load and any(cell.contender == OURS and cell.failed for cell in runs[0].cells))


def _measure(args: argparse.Namespace, command: str, scratch: Path) -> list[Run]:
    """The run on the first rank, and none on the others."""
    place, activations = Place.find(), args.activations
    if args.model is not None:  # the contenders' processes read the rollouts from a file
        activations = args.save_activations or scratch / "rollouts.pt"
        _save_rollouts(args, place, activations)
    shapes = _real_shapes(args, place, activations) if activations else _random_shapes(args, place)
    check_shapes(args, shapes)
    stages = plan(shapes, args.cases, args.contenders, args.rounds, place.on_gpu)
    cells = [cell for stage in stages for heat in stage for cell in heat.cells]
    if not cells:
        raise ValueError(
            f"--cases got {','.join(args.cases)}, which only logitless runs, or peers other than those chosen; "
            "add logitless to --contenders"
        )
    peers = {name: peer for name, peer in PEERS.items() if any(cell.contender == name for cell in cells)}
    needed = [name for cell in cells for name in packages(cell.contender, CASES[cell.case]).values()]
    needed += ["nvidia-cutlass-dsl"] * any(name in peers for name in ("liger", "quack"))
    run = Run(
        command=command,
        date=datetime.date.today().isoformat(),
        hardware=_hardware(place),
        versions=_versions(["torch", "triton", *needed]),
        rounds=args.rounds,
        seconds=args.seconds,
        peers={name: PeerInfo(peer.note, peer.entropy, peer.full_logits) for name, peer in peers.items()},
        cells=cells,
    )

    def write() -> None:
        if args.json and not place.rank:
            save(run, args.json)

    isolate = (place.on_gpu or bool(peers)) and place.ranks == 1 and not args.in_process
    settings = Settings(args.seconds, args.timeout, args.time_limit, isolate, activations)
    Session(stages, settings, place, write).run()
    if place.ranks > 1:
        torch.distributed.destroy_process_group()
    return [] if place.rank else [run]


def _random_shapes(args: argparse.Namespace, place: Place) -> Sequence[Shape]:
    if args.shapes:
        return list(dict.fromkeys(map(parse_shape, args.shapes.split(","))))
    if not place.on_gpu and not place.rank:
        print("No GPU found: running small shapes on the CPU.", file=sys.stderr)
    return GPU_SHAPES if place.on_gpu else CPU_SHAPES


def _save_rollouts(args: argparse.Namespace, place: Place, path: Path) -> None:
    if place.ranks > 1:
        raise ValueError("--model samples on one rank; run it with --save-activations, and give torchrun --activations")
    tokens = args.tokens or (GPU_SHAPES if place.on_gpu else CPU_SHAPES)[0].tokens
    check_shapes(args, [Shape("any real head", tokens, hidden=1, vocab=1, data="rollouts")])  # before the slow part
    print(f"Loading {args.model}.", file=sys.stderr)
    sample_rollouts(args.model, tokens, place.device).save(path)
    gc.collect()  # so that no reference cycle keeps the model on the card
    torch.cuda.empty_cache()


def _real_shapes(args: argparse.Namespace, place: Place, path: Path) -> list[Shape]:
    activations = Activations.load(path)
    (vocab, hidden), saved = activations.weight.shape, len(activations.labels)
    if vocab % place.ranks:
        raise ValueError(f"--activations has {vocab} rows of weight; give a number of ranks that divides them")
    source = f"rollouts of {args.model} at temperature 1" if args.model else f"the activations in {path.name}"
    shapes = []
    for width in args.widths or [hidden]:
        if width < hidden:
            raise ValueError(f"--widths got {width}, and the head's H is {hidden}; give that or more")
        data = f"{source}, {saved} tokens" + f", widened from H = {hidden}" * (width > hidden)
        shapes.append(Shape(real_shape_name(width), args.tokens or saved, width, vocab // place.ranks, data=data))
    return shapes


def _hardware(place: Place) -> Hardware:
    if not place.on_gpu:
        return Hardware("cpu", f"{platform.machine()} CPU, {os.cpu_count()} cores", place.ranks)
    card = torch.cuda.get_device_properties(place.device)
    return Hardware("cuda", card.name, place.ranks, memory_mib=card.total_memory // MIB, cuda=torch.version.cuda)


def _versions(names: Sequence[str]) -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    own = {"python": platform.python_version(), "logitless": logitless.__version__}
    return own | {name: d.version for name, d in found.items() if d}


if __name__ == "__main__":
    sys.exit(main())

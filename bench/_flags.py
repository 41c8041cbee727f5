"""The flags of `logitless-bench`, and the checks on them."""

import argparse
import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ._cases import CASES, Case
from ._measure.peers import PEERS
from ._results import OURS
from ._shapes import GPU_SHAPES, Shape
from ._studies import STUDIES

_GROUPS = dict.fromkeys(case.group for case in CASES.values() if case.group)
_CASE_SETS = {
    "all": [*(name for name, case in CASES.items() if case.group), *STUDIES],
    **{group: [name for name, case in CASES.items() if case.group == group] for group in _GROUPS},
    **{name: [name] for name in (*STUDIES, *CASES)},
}
_CONTENDER_SETS = {"all": [OURS, *PEERS], "peers": list(PEERS), **{name: [name] for name in (OURS, *PEERS)}}


def make_parser() -> argparse.ArgumentParser:
    purpose = "Time logitless beside the bare matmuls and beside every peer that is installed."
    parser = argparse.ArgumentParser(
        prog="logitless-bench",
        description=purpose,
    )
    add = parser.add_argument
    shapes = ", ".join(f"{shape.name} or {shape.model}" for shape in GPU_SHAPES)
    add("--shapes", help=f"comma-separated: {shapes}, or NxHxV (default: all; small ones without a GPU)")
    add("--model", metavar="NAME", help="in place of --shapes: measure on rollouts of this Hugging Face model")
    add("--activations", type=Path, metavar="FILE", help="in place of --shapes: measure on this saved batch")
    add("--save-activations", type=Path, metavar="FILE", help="keep the rollouts of --model here, for --activations")
    add("--tokens", type=int, metavar="N", help="how many to sample from --model, or to take from --activations")
    add("--widths", metavar="H,...", help="measure the real head at each of these hidden sizes, with the same logits")
    for flag, sets in (("--cases", _CASE_SETS), ("--contenders", _CONTENDER_SETS)):
        add(flag, default="all", help=f"comma-separated: {', '.join(sets)} (default: all)")
    add("--rounds", type=int, default=3, help="the median of this many is reported (default: 3)")
    add("--seconds", type=float, default=0.6, help="how long a cell is timed in each round (default: 0.6)")
    add("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="start nothing new after this")
    add(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="a call this long has hung (default: 300)",
    )
    add("--in-process", action="store_true", help="run the peers in this process, as a profiler needs")
    add("--json", type=Path, metavar="FILE", help="write the results here, again and again as they come")
    add(
        "--load", type=Path, nargs="+", metavar="FILE", help="measure nothing: show the results in these files together"
    )
    add("--bars", type=Path, metavar="FILE", help="draw time and memory beside the peers here (.png, .svg or .pdf)")
    add("--plot", type=Path, metavar="FILE", help="draw the sweep here (.png, .svg or .pdf)")
    add("--brief", action="store_true", help="leave out the table of every cell")
    return parser


def check(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    args.case_words = args.cases.split(",")
    args.cases = _choose("--cases", args.cases, _CASE_SETS)
    args.contenders = _choose("--contenders", args.contenders, _CONTENDER_SETS)
    for flag in ("rounds", "seconds", "timeout", "time_limit"):
        value = getattr(args, flag)
        if not value > 0 or (math.isinf(value) and flag != "time_limit"):
            raise ValueError(f"--{flag.replace('_', '-')} got {value}; give a finite number above 0")
    plots = {flag: path for flag, path in (("--plot", args.plot), ("--bars", args.bars)) if path}
    for flag, path in (("--json", args.json), ("--save-activations", args.save_activations), *plots.items()):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} got {path}; give a file in a folder that exists")
    if args.load and args.json:
        raise ValueError(f"--json got {args.json}, but --load measures nothing; give one of the two")
    _check_data(args)
    for flag, path in plots.items():
        if path.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"{flag} got {path}; give a name that ends in .png, .svg or .pdf")
        if find_spec("matplotlib") is None:
            raise ValueError(f"{flag} needs matplotlib; pip install matplotlib")
    if args.plot and not args.load and "sweep" not in args.cases:
        raise ValueError(f"--plot draws the sweep, and --cases got {','.join(args.cases)}; add sweep")


def _check_data(args: argparse.Namespace) -> None:
    real = [flag for flag in ("model", "activations") if getattr(args, flag) is not None]
    for other in ("activations", "shapes", "load"):
        if real and other != real[0] and getattr(args, other):
            raise ValueError(f"--{real[0]} and --{other} each say what the data is; give one of the two")
    if args.tokens is not None and (args.tokens < 1 or not real):
        raise ValueError(f"--tokens got {args.tokens}; give a number above 0, with --model or --activations")
    widths = [] if args.widths is None else args.widths.split(",")
    if widths and not (real and all(width.isdecimal() for width in widths)):
        raise ValueError(f"--widths got {args.widths!r}; give hidden sizes, with --model or --activations")
    args.widths = list(dict.fromkeys(map(int, widths)))
    if args.save_activations and args.model is None:
        raise ValueError(f"--save-activations got {args.save_activations}, and saves rollouts; give --model too")
    if args.activations and not args.activations.is_file():
        raise ValueError(f"--activations got {args.activations}; give a file that exists")
    batch_file = args.activations or args.save_activations
    if batch_file and batch_file.resolve() in [path.resolve() for path in (args.json, args.plot, args.bars) if path]:
        raise ValueError(f"the results would overwrite the activations in {batch_file}; give them another file")


def _choose(flag: str, text: str, sets: dict[str, list[str]]) -> list[str]:
    for word in text.split(","):
        if word not in sets:
            raise ValueError(f"{flag} got {word!r}; choose from {', '.join(sets)}")
    return list(dict.fromkeys(name for word in text.split(",") for name in sets[word]))


def check_shapes(args: argparse.Namespace, shapes: Sequence[Shape]) -> None:
    """A case that was asked for by name is never left out in silence."""
    for word in args.case_words + ["sweep"] * bool(args.plot):
        names = _CASE_SETS[word]
        cases = [CASES[each] for name in names for each in (STUDIES[name].cases if name in STUDIES else [name])]
        if cases and not any(case.runs_on(shape) for case in cases for shape in shapes):
            raise ValueError(f"--cases got {word}, which needs {_needs(cases[0])}")


def _needs(case: Case) -> str:
    if case.has_teacher:
        return "a shape with a teacher; give --shapes F, G, or NxHxV with the teacher's H as a fourth size"
    if case.real_data:
        return "real activations; give --model or --activations"
    return "random data on a shape without a teacher; give --shapes A to E, or NxHxV"

"""Time and peak memory of the head in verl's Megatron engine: unfused, with verl's kernel, and with the adapter.

    python -m logitless.bench.verl_step
    python -m tests.support.no_gpu megatron bench/verl_step.py --tiny    # to try it without a GPU

A step is verl's own `forward_step`, `ppo_loss` with an entropy bonus, and backward. The model is a last
pipeline stage with no layers, so only the head is left. Peak memory counts the gradients but not the inputs.
"""

import argparse
import functools
import json
import statistics
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from logitless.bench._cases import CASES, STOCK
from logitless.bench._measure.batch import make_batch
from logitless.bench._measure.interfaces import training_step
from logitless.bench._measure.place import Place
from logitless.bench._measure.runner import attempt
from logitless.bench._measure.timing import MIB, burst, peak_bytes
from logitless.bench._measure.verl import megatron_engine
from logitless.bench._results import OURS, Failure
from logitless.bench._shapes import SHAPES, Shape

PATHS = {"verl unfused": STOCK, "logitless": OURS, "verl fused": "verl-fused"}
QWEN3_8B, TINY = SHAPES[0], Shape("tiny", 64, 128, 512)


def measure(contender: str, shape: Shape, prompt_share: float, seconds: float, place: Place) -> dict[str, float]:
    """The loss and the gradients' norms are there to show that every path did the same work."""
    case = CASES["verl-megatron"]
    batch, prompt = make_batch(shape, case, place), max(1, int(prompt_share * shape.tokens))
    step = training_step(batch, *megatron_engine(contender, case, batch, place, prompt))
    step()  # compiles
    results, peak = peak_bytes(step, place)
    names = {"loss": "loss", "dH": "d_hidden", "dW": "d_weight"}
    norms = {
        name: torch.linalg.vector_norm(results.pop(key), dtype=torch.float32).item() for name, key in names.items()
    }
    return {"ms": statistics.median(burst(step, seconds, place) for _ in range(3)), "peak MiB": peak / MIB, **norms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a small head, to see that everything runs")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    place = Place.find()
    place.require_cuda_device(parser, "verl_step")
    warnings.filterwarnings("ignore", module="megatron|verl|<string>")
    if not place.on_gpu:
        torch.compiler.set_stance("force_eager")
    shape, seconds = (TINY, 0.01) if args.tiny else (QWEN3_8B, 0.6)
    print(f"{place.device_name}: {shape.tokens} tokens, H {shape.hidden}, V {shape.vocab}, bf16, forward and backward")
    rows = []
    for path, contender in PATHS.items():
        for prompt_share in (0.0, 0.5):
            row: dict[str, Any] = {"device": place.device_name, "path": path, "prompt share": prompt_share}
            work = functools.partial(measure, contender, shape, prompt_share, seconds, place)
            figures = attempt(work, place, collect=True)
            if isinstance(figures, Failure):
                row["failed"] = text = f"failed: {figures.detail or figures.status}"
            else:
                text = "  ".join(f"{key} {value:<9.5g}" for key, value in figures.items())
                row |= figures
            print(f"{path:<13} {prompt_share:4.0%} prompt  {text}", flush=True)
            rows.append(row)
            if args.json:
                args.json.write_text(json.dumps(rows, indent=1))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

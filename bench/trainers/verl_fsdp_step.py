"""Time and peak memory of a step of verl's FSDP engine: stock, with verl's fused option, and with the adapter.

    python -m logitless.bench.trainers.verl_fsdp_step
    torchrun --nproc-per-node 8 -m logitless.bench.trainers.verl_fsdp_step
    python -m tests.support.no_gpu verl bench/trainers/verl_fsdp_step.py --tiny    # to try it without a GPU

The model has Qwen3-0.6B's shape and random weights. A step is verl's `train_batch` on one micro-batch a rank:
forward, `ppo_loss` with an entropy bonus, backward and AdamW, in bf16 with gradient checkpointing. Peak memory
counts everything on the GPU, weights and optimizer state included. The samples are packed, as is verl's default.
"""

import argparse
import contextlib
import gc
import importlib.util
import io
import json
import statistics
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from logitless.bench._measure.place import Place
from logitless.bench._measure.timing import MIB, burst, peak_bytes
from logitless.bench._measure.verl import ppo_batch, ppo_loss
from logitless.bench._report.markdown import table

# In this order, since the adapter stays on once it has been imported.
PATHS: dict[str, dict[str, Any]] = {
    "verl stock": {"use_fused_kernels": False},
    "verl fused, torch": {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}},
    "verl fused, triton": {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "triton"}},
    "logitless": {"external_lib": "logitless.adapters.verl"},
}
QWEN3_0_6B = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3_0_6B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
# verl's Triton kernel takes only multiples of 128 as the hidden size.
TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 48, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
FORMATS = {"ms": ".1f", "peak MiB": ".0f", "loss": ".4f", "gradient norm": ".4f"}


def packed_sdpa(length: int, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple:
    """Stands in for flash-attn. Packed samples of one length are a batch, and need no mask."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    inputs = (x.squeeze(0).unflatten(1, (-1, length)).transpose(0, 1) for x in (query, key, value))
    output, _weights = sdpa_attention_forward(module, *inputs, None, scaling=options["scaling"])
    return output.flatten(0, 1)[None], None


def build_engine(checkpoint: str, strategy: str, attention: str, settings: dict[str, Any]) -> Any:
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine import EngineRegistry

    model = HFModelConfig(
        path=checkpoint,
        load_tokenizer=False,
        use_remove_padding=True,
        override_config={"attn_implementation": attention},
        **settings,
    )
    engine_config = FSDPEngineConfig(strategy=strategy, use_torch_compile=torch.cuda.is_available())
    optimizer = FSDPOptimizerConfig(lr=1e-6, total_training_steps=1)
    engine = EngineRegistry.new("language_model", strategy, model, engine_config, optimizer, CheckpointConfig())
    engine.initialize()
    return engine


def build_batch(engine: Any, args: argparse.Namespace) -> Any:
    """One micro-batch, with the flags that verl's TrainingWorker would add."""
    torch.manual_seed(1 + dist.get_rank())
    vocab = engine.model_config.hf_config.vocab_size
    return ppo_batch(
        torch.randint(vocab, (args.samples, args.length)),
        max(1, int(args.prompt_share * args.length)),
        vocab,
        temperature=0.8,
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=args.samples,
        use_remove_padding=engine.use_remove_padding,
        use_fused_kernels=engine.model_config.use_fused_kernels,
    )


def measure(engine: Any, batch: Any, seconds: float, place: Place) -> dict[str, float]:
    """The first step's loss and gradient norm are there to show that every path did the same work."""
    step = partial(engine.train_batch, batch, ppo_loss("fsdp"))
    with engine.train_mode():
        first = step()  # compiles, and makes the optimizer's state
        engine.optimizer_zero_grad()
        resident = torch.cuda.memory_allocated() if place.on_gpu else 0
        _, peak = peak_bytes(step, place)
        times = [burst(step, seconds, place) for _ in range(3)]
    return {
        "ms": statistics.median(times),
        "peak MiB": max(place.gather(resident + peak)) / MIB,
        "loss": sum(first["loss"]),
        "gradient norm": first["metrics"]["grad_norm"],
    }


def run_paths(args: argparse.Namespace, checkpoint: str, attention: str, place: Place) -> list[dict[str, Any]]:
    from transformers import Qwen3ForCausalLM

    rows = []
    for path, settings in PATHS.items():
        row: dict[str, Any] = {"device": place.device_name, "path": path}
        # verl's fused option replaces the class's forward for good, and verl prints a lot.
        restore_forward = mock.patch.object(Qwen3ForCausalLM, "forward", Qwen3ForCausalLM.forward)
        try:
            with restore_forward, contextlib.redirect_stdout(io.StringIO()):
                engine = build_engine(checkpoint, args.strategy, attention, settings)
                row |= measure(engine, build_batch(engine, args), 0.01 if args.tiny else 0.6, place)
        except Exception:  # one path's failure must not cost the others their figures
            row["failed"] = traceback.format_exc(limit=-1)[-900:]
        rows.append(row)
        engine = None
        gc.collect()
        torch.cuda.empty_cache()
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a small model and batch, to see that everything runs")
    parser.add_argument("--strategy", choices=("fsdp", "fsdp2"), default="fsdp2", help="default: fsdp2")
    parser.add_argument("--samples", type=int, default=8, help="samples on each rank (default: 8)")
    parser.add_argument("--length", type=int, help="tokens in a sample (default: 2048)")
    parser.add_argument("--prompt-share", type=float, default=0.25, help="of a sample's tokens (default: 0.25)")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    if args.length is None:
        args.length = 16 if args.tiny else 2048
    if args.samples < 1 or args.length < 2 or not 0 <= args.prompt_share < 1:
        parser.error("give --samples at least 1, --length at least 2, and --prompt-share from 0 to below 1")
    if importlib.util.find_spec("verl") is None:
        parser.error("verl is not installed: pip install verl")
    from verl.utils.device import get_device_name

    if get_device_name() == "cuda" and not torch.cuda.is_available():
        parser.error(
            "verl needs a GPU, and torch finds none. To try the script without one, run this in a checkout: "
            "python -m tests.support.no_gpu verl bench/trainers/verl_fsdp_step.py --tiny"
        )
    return args


def main() -> None:
    args = parse_arguments()
    warnings.filterwarnings("ignore", message="(?!logitless)")
    import transformers
    from verl.utils import torch_functional

    transformers.logging.disable_progress_bar()
    place = Place.find()
    transformers.AttentionInterface.register("packed_sdpa", partial(packed_sdpa, args.length))
    attention = "flash_attention_2" if transformers.utils.is_flash_attn_2_available() else "packed_sdpa"
    config = transformers.Qwen3Config(tie_word_embeddings=True, **TINY if args.tiny else QWEN3_0_6B)
    with tempfile.TemporaryDirectory() as folder:
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if place.on_gpu else "gloo"
            dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=0, world_size=1)
        torch.manual_seed(0)
        transformers.Qwen3ForCausalLM(config).save_pretrained(f"{folder}/model")
        rows = run_paths(args, f"{folder}/model", attention, place)
        dist.destroy_process_group()
    if place.rank > 0:
        return
    print(
        f"{place.ranks} x {place.device_name}, {args.strategy}, H {config.hidden_size}, V {config.vocab_size}, "
        f"{config.num_hidden_layers} layers. A rank has {args.samples} samples of {args.length} tokens, "
        f"{args.prompt_share:.0%} prompt, with {attention}.\n"
    )
    if not torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE:
        print("Without flash-attn's cross entropy, stock verl loops over the tokens: its time is not a fair one.\n")
    done = [row for row in rows if "failed" not in row]
    print(table(["path", *FORMATS], [[row["path"], *(format(row[k], f) for k, f in FORMATS.items())] for row in done]))
    for row in rows:
        if "failed" in row:
            print(f"\n{row['path']} failed:\n{row['failed']}")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()

"""Time and peak memory of the head in verl's Megatron engine: unfused, with verl's kernel, and with the adapter.

    python -m logitless.bench.verl_step
    python -m tests.support.no_gpu megatron bench/trainers/verl_step.py --tiny    # to try it without a GPU

A step is verl's own `forward_step`, `ppo_loss` with an entropy bonus, and backward. The model is a last
pipeline stage with no layers, so only the head is left. Peak memory counts the gradients but not the inputs.
"""

import argparse
import gc
import json
import statistics
import tempfile
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from logitless.bench._measure.place import Place
from logitless.bench._measure.timing import MIB, burst, peak_bytes
from logitless.bench.trainers import require_gpu
from logitless.bench.trainers._verl_batch import ppo_batch

PATHS = ("verl unfused", "logitless", "verl fused")  # the last may patch the model for good
QWEN3_8B, TINY = (16384, 4096, 151936), (64, 128, 512)  # tokens, H, V
SAMPLES = 4


def build_model(tokens: int, width: int, vocab: int, device: torch.device) -> tuple[Any, Tensor]:
    """The stage, and the hidden states that it receives."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    config = TransformerConfig(
        num_layers=1,
        hidden_size=width,
        num_attention_heads=1,
        bf16=True,
        params_dtype=torch.bfloat16,
        perform_initialization=False,
    )
    no_layers = TransformerBlockSubmodules([], layer_norm=None)
    model = GPTModel(config, no_layers, vocab, tokens, pre_process=False, position_embedding_type="none")
    torch.nn.init.normal_(model.output_layer.weight, std=2 * width**-0.5)
    hidden = torch.randn(tokens, 1, width, dtype=torch.bfloat16, device=device, requires_grad=True)
    return Float16Module(config, model), hidden


def build_step(path: str, model: Any, hidden: Tensor, prompt_share: float) -> Callable[[], dict[str, Any]]:
    from verl.workers.config import ActorConfig, McoreEngineConfig, MtpConfig
    from verl.workers.engine.megatron import MegatronEngineWithLMHead as Engine
    from verl.workers.utils.losses import ppo_loss

    import logitless.adapters.verl  # noqa: F401

    model_config = SimpleNamespace(
        hf_config=SimpleNamespace(architectures=["Qwen3ForCausalLM"]),
        tokenizer=SimpleNamespace(pad_token_id=0),
        mtp=MtpConfig(),
        fused_kernel_options={},
    )
    fused = path == "verl fused"
    engine = Engine(model_config, McoreEngineConfig(use_fused_kernels=fused), None, None)
    engine.module, engine.tf_config, engine.is_value_model = [model], model.config, False
    forward_step = Engine.forward_step
    if path != "logitless":
        forward_step = forward_step.__wrapped__
        Engine._maybe_enable_fused_kernels.__wrapped__(engine)

    actor = ActorConfig(strategy="megatron", rollout_n=1, use_dynamic_bsz=True, entropy_coeff=0.01)
    loss_function = partial(ppo_loss, config=actor)
    postprocess = partial(engine.postprocess_micro_batch_func, forward_only=False, loss_function=loss_function)
    weight = model.module.output_layer.weight
    batch = ppo_batch(
        SAMPLES, len(hidden) // SAMPLES, len(weight), prompt_share, use_fused_kernels=fused, num_micro_batch=1
    )

    def step() -> dict[str, Any]:
        model.module.set_input_tensor(hidden)
        output, finish = forward_step(engine, iter([batch]), model, loss_function, postprocess)
        loss, _ = finish(output)
        dh, dw = torch.autograd.grad(loss, (hidden, weight))
        return {"loss": loss.detach(), "dH": dh, "dW": dw}

    return step


def measure(step: Callable[[], dict[str, Any]], seconds: float, place: Place) -> dict[str, float]:
    """The loss and the gradients' norms are there to show that every path did the same work."""
    step()  # compiles
    results, peak = peak_bytes(step, place)
    row = {name: torch.linalg.vector_norm(x, dtype=torch.float32).item() for name, x in results.items()}
    del results
    times = [burst(step, seconds, place) for _ in range(3)]
    return {"ms": statistics.median(times), "peak MiB": peak / MIB, **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a small head, to see that everything runs")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    require_gpu(parser, "verl_step")
    warnings.filterwarnings("ignore", module="megatron|verl|<string>")

    from megatron.core import parallel_state

    place = Place.find()
    tokens, width, vocab = TINY if args.tiny else QWEN3_8B
    name = place.device_name
    if not place.on_gpu:
        torch.compiler.set_stance("force_eager")
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if place.on_gpu else "gloo"
        dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=0, world_size=1)
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
        torch.manual_seed(0)
        model, hidden = build_model(tokens, width, vocab, place.device)
        print(f"{name}: {tokens} tokens, H {width}, V {vocab}, bf16, forward and backward", flush=True)
        rows = []
        for path in PATHS:
            for prompt_share in (0.0, 0.5):
                row: dict[str, Any] = {"device": name, "path": path, "prompt share": prompt_share}
                try:
                    step = build_step(path, model, hidden, prompt_share)
                    figures = measure(step, 0.01 if args.tiny else 0.6, place)
                    text = "  ".join(f"{key} {value:<9.5g}" for key, value in figures.items())
                    row |= figures
                except Exception:  # one path's failure must not cost the others their figures
                    row["failed"] = text = "failed: " + traceback.format_exc(limit=-2)[-900:]
                print(f"{path:<13} {prompt_share:4.0%} prompt  {text}", flush=True)
                rows.append(row)
                if args.json:
                    args.json.write_text(json.dumps(rows, indent=1))
                gc.collect()
                torch.cuda.empty_cache()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

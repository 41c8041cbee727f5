"""Time and peak memory of a Megatron training step, stock and without logits.

    python -m logitless.bench.megatron_step [--tiny]
    python -m tests.support.no_gpu megatron bench/megatron_step.py --tiny    # to try it without a GPU

The model has Qwen3-0.6B's dimensions and Megatron's local layers, in bf16 under DDP. A step is one forward
and backward of the cross entropy; the optimizer is left out, being the same in every row.
"""

import argparse
import statistics
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from logitless.bench._measure.place import Place
from logitless.bench._measure.timing import burst, peak_bytes
from logitless.megatron import forward_token_loss, patch, unpatch


class Size(NamedTuple):
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    batch: int
    length: int


# The local attention keeps every score matrix, so the 16384 tokens come as short sequences.
QWEN3_0_6B = Size(28, 1024, 3072, 16, 8, 128, 151936, batch=128, length=128)
TINY = Size(1, 64, 128, 4, 2, 16, 512, batch=2, length=16)


class Case(NamedTuple):
    name: str
    loss: Callable[[Any, tuple, Tensor], Tensor]
    patched: bool = False
    into_main_grad: bool = False


def model_loss(model: Any, inputs: tuple, labels: Tensor) -> Tensor:
    return model(*inputs, labels=labels).sum()


def one_pass_loss(model: Any, inputs: tuple, labels: Tensor) -> Tensor:
    return forward_token_loss(model, *inputs, labels=labels, loss_fn=lambda out: -out.log_probs, entropy=False)[0]


CASES = (
    Case("stock", model_loss),
    Case("patch", model_loss, patched=True),
    Case("patch, dW into main_grad", model_loss, patched=True, into_main_grad=True),
    Case("forward_token_loss", one_pass_loss),
    Case("forward_token_loss, dW into main_grad", one_pass_loss, into_main_grad=True),
)


def build_model(size: Size) -> Any:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=size.layers,
        hidden_size=size.hidden,
        ffn_hidden_size=size.ffn,
        num_attention_heads=size.heads,
        num_query_groups=size.kv_heads,
        kv_channels=size.head_size,
        normalization="RMSNorm",
        qk_layernorm=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=True)
    model = GPTModel(
        config,
        spec,
        size.vocab,
        size.length,
        share_embeddings_and_output_weights=True,
        position_embedding_type="rope",
    )
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return DistributedDataParallel(config, ddp_config, Float16Module(config, model.cuda()))


def measure(case: Case, model: Any, inputs: tuple, labels: Tensor, repeats: int, seconds: float, place: Place) -> str:
    (patch if case.patched else unpatch)(model)
    # What gradient_accumulation_fusion sets on the head; Megatron's own layers take it only with Apex.
    model.module.module.output_layer.gradient_accumulation_fusion = case.into_main_grad

    def step() -> Tensor:
        loss = case.loss(model, inputs, labels) / labels.numel()
        loss.backward()
        return loss.detach()

    step()  # compiles
    model.zero_grad_buffer()
    resident = torch.cuda.memory_allocated() if place.on_gpu else 0  # the weights and their gradients
    loss, peak = peak_bytes(step, place)
    norm = torch.stack([p.main_grad.norm() for p in model.parameters()]).norm()
    ms = statistics.median(burst(step, seconds, place) for _ in range(repeats))
    return f"{ms:.1f} | {(resident + peak) / 2**30:.2f} | {loss.item():.4f} | {norm.item():.4f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the script")
    parser.add_argument("--repeats", type=int, default=5, help="timings a row, of which the median counts")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error(f"--repeats is {args.repeats}; pass 1 or more")
    place = Place.find()
    place.require_cuda_device(parser, "megatron_step")
    place.start_group()
    size, seconds = (TINY, 0.01) if args.tiny else (QWEN3_0_6B, 0.6)
    model = build_model(size)
    ids, labels = torch.randint(size.vocab, (2, size.batch, size.length)).cuda()
    positions = torch.arange(size.length).cuda()
    inputs = (ids, positions.expand_as(ids), (positions > positions[:, None])[None, None])

    from megatron.core import __version__

    print(f"{place.device_name}, torch {torch.__version__}, megatron-core {__version__}\n{size}\n")
    print("| Head and loss | Step (ms) | Peak (GiB) | Loss | Gradient norm |\n|---|--:|--:|--:|--:|")
    failures = 0
    for case in CASES:
        try:
            cells = measure(case, model, inputs, labels, args.repeats, seconds, place)
        except Exception as error:  # such as stock running out of memory: the other rows still count
            traceback.print_exc()
            cells, failures = f"{type(error).__name__} | | |", failures + 1
        print(f"| {case.name} | {cells} |", flush=True)
    dist.destroy_process_group()
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())

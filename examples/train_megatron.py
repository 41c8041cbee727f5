"""A few policy-gradient steps on a tiny Megatron model, with an entropy bonus and a temperature per sample.

    torchrun --nproc-per-node 1 examples/train_megatron.py

It needs a GPU for each process. More processes split the model, and its vocabulary, by tensor parallelism.
The reward is for even tokens.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

from logitless import LogProbs
from logitless.megatron import TokenLayout, forward_logprobs

VOCAB, SAMPLES, PROMPT, LENGTH, STEPS = 128, 32, 2, 8, 8


def build_model() -> DistributedDataParallel:
    config = TransformerConfig(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=8,
        normalization="RMSNorm",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=dist.get_world_size(),
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(normalization="RMSNorm"), VOCAB, LENGTH).cuda()
    return DistributedDataParallel(config, DistributedDataParallelConfig(), model)


def model_inputs(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    positions = torch.arange(ids.shape[1], device=ids.device)
    return ids, positions.expand_as(ids), (positions > positions[:, None])[None, None]


@torch.no_grad()
def sample(model: DistributedDataParallel, temperature: torch.Tensor) -> torch.Tensor:
    """Stands for an inference engine. A call without labels returns logits as ever."""
    ids = torch.randint(VOCAB, (SAMPLES, PROMPT)).cuda()
    while ids.shape[1] < LENGTH:
        logits = model(*model_inputs(ids), runtime_gather_output=True)[:, -1]
        chosen = torch.multinomial((logits / temperature[:, None]).softmax(-1).cpu(), 1)  # one seed on all ranks
        ids = torch.cat([ids, chosen.cuda()], dim=1)
    return ids


def forward_step(batches: Iterator[Any], model: DistributedDataParallel) -> tuple[LogProbs, Callable]:
    ids, temperature, advantages = next(batches)
    layout = TokenLayout.padded(ids)  # shifts the labels; it also packs, and splits for context parallelism
    is_response = (torch.arange(LENGTH, device=ids.device) >= PROMPT).expand_as(ids)
    mask = layout.shard(is_response, shift=True)

    def loss_function(out: LogProbs) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        entropy = out.entropy.sum() / mask.sum()
        objective = (layout.shard(advantages, shift=True) * out.log_probs).sum() / mask.sum()
        return -objective - 0.01 * entropy, {"entropy": entropy.detach()}

    out = forward_logprobs(
        model,
        *model_inputs(layout.input_ids),
        labels=layout.labels,
        mask=mask,
        temperature=layout.per_sample(temperature),
    )
    return out, loss_function


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model = build_model()
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.02), [model])
    temperature = torch.linspace(0.7, 1.3, SAMPLES).cuda()

    for step in range(STEPS):
        ids = sample(model, temperature)
        rewards = (ids % 2 == 0).float()
        reward = rewards[:, PROMPT:].mean()
        model.zero_grad_buffer()
        optimizer.zero_grad()
        (metrics,) = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter([(ids, temperature, rewards - reward)]),
            model=model,
            num_microbatches=1,
            seq_length=LENGTH,
            micro_batch_size=SAMPLES,
        )
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}  reward {reward:.3f}  entropy {metrics['entropy']:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

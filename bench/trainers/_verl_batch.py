"""The batch that both benchmarks of verl train on."""

import math
from typing import Any

import torch


def ppo_batch(samples: int, length: int, vocab: int, prompt_share: float, **settings: Any) -> Any:
    """Random samples of one length, as verl's PPO trainer sends them. `settings` are the batch's further flags."""
    from tensordict import TensorDict
    from verl.utils.tensordict_utils import assign_non_tensor

    torch.manual_seed(1 + torch.distributed.get_rank())
    ids, prompt = torch.randint(vocab, (samples, length)), max(1, int(prompt_share * length))
    responses = ids[:, prompt:]
    fields = {
        "input_ids": torch.nested.as_nested_tensor(list(ids), layout=torch.jagged),
        "position_ids": torch.nested.as_nested_tensor([torch.arange(length)] * samples, layout=torch.jagged),
        "prompts": ids[:, :prompt],
        "responses": responses,
        "attention_mask": torch.ones_like(ids),
        "response_mask": torch.ones_like(responses),
        "loss_mask": torch.ones_like(responses),
        "advantages": torch.randn(responses.shape),
        "old_log_probs": torch.full(responses.shape, -math.log(vocab)),
    }
    batch = TensorDict(fields, batch_size=samples)
    ranks = torch.distributed.get_world_size()
    assign_non_tensor(batch, temperature=0.8, calculate_entropy=True, global_batch_size=samples * ranks, **settings)
    assign_non_tensor(batch, batch_num_tokens=responses.numel() * ranks, dp_size=ranks)
    return batch

"""Top-p replay: each log-prob is renormalized over the nucleus, the ids that the rollout could have sampled there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from logitless import LogProbs
from logitless.ops.arguments import MAX_IDS

_NOT_RECORDED = -1


@dataclass(frozen=True)
class Nuclei:
    """The nuclei of a micro-batch's response tokens, on the CPU. Token i has `ids[starts[i]:][:sizes[i]]`."""

    ids: Tensor
    starts: Tensor
    sizes: Tensor  # _NOT_RECORDED for a token past the end of its sample's record

    @classmethod
    def of_samples(cls, ids: Sequence[Any], offsets: Sequence[Any], response_lengths: Sequence[int]) -> "Nuclei":
        """From slime's form, in which response token r of sample s has `ids[s][offsets[s][r] : offsets[s][r + 1]]`."""
        all_ids, starts, sizes, earlier_ids = [], [], [], 0
        for sample_ids, sample_offsets, length in zip(ids, offsets, response_lengths, strict=True):
            bounds = _on_cpu(sample_offsets)[: length + 1]
            missing = (0, length - len(bounds[1:]))
            all_ids.append(_on_cpu(sample_ids))
            starts.append(torch.nn.functional.pad(bounds[:-1] + earlier_ids, missing))
            sizes.append(torch.nn.functional.pad(bounds[1:] - bounds[:-1], missing, value=_NOT_RECORDED))
            earlier_ids += len(sample_ids)
        return cls(torch.cat(all_ids), torch.cat(starts), torch.cat(sizes))


def replay_top_p(call: Callable[..., LogProbs], labels: Tensor, nuclei: Nuclei, response_index: Tensor) -> LogProbs:
    """`call`'s result with renormalized log-probs. `response_index` is each position's token in `nuclei`, or -1."""
    device = labels.device
    # The index -1 finds the empty nucleus that is appended here.
    starts, sizes = (torch.nn.functional.pad(x, (0, 1))[response_index] for x in (nuclei.starts, nuclei.sizes))
    widest, all_recorded = max(1, int(sizes.max())), bool((sizes != _NOT_RECORDED).all())
    ids = torch.nn.functional.pad(nuclei.ids, (0, 1), value=-1)  # and here it finds the op's padding
    ids, starts, sizes = (x.to(device, non_blocking=True) for x in (ids, starts, sizes))

    def support(first: int) -> Tensor:
        """[1, T, K]: as many ids of each nucleus as one call takes, from its id number `first` on."""
        places = torch.arange(first, min(first + MAX_IDS, widest), device=device)
        return ids[torch.where(places < sizes[:, None], starts[:, None] + places, -1)][None]

    out = call(support_ids=support(0), score_ids=None if all_recorded else labels[..., None])
    log_probs = out.log_probs
    for first in range(MAX_IDS, widest, MAX_IDS):
        joined = _join(log_probs, call(support_ids=support(first), entropy=False).log_probs)
        log_probs = torch.where(sizes > first, joined, log_probs)  # so that a token's bits do not follow `widest`
    if out.scores is not None:  # slime leaves a token without a record its whole vocabulary
        log_probs = torch.where(sizes == _NOT_RECORDED, out.scores[..., 0], log_probs)
    return replace(out, log_probs=log_probs)


def _join(a: Tensor, b: Tensor) -> Tensor:
    """The label's log-prob over two supports that share only the label, from those over each: 1/p = 1/a + 1/b - 1."""
    both = torch.logaddexp(-a, -b)
    return -both - torch.log1p(-torch.exp(-both))


def _on_cpu(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.long, device="cpu")

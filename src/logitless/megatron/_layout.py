"""From whole sequences to the rows that one rank's output layer sees, and back."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Counts = Tensor | Sequence[int]


class TokenLayout:
    """Where each token of a micro-batch sits on this rank. Build one with `packed` or `padded`.

    `input_ids`, `position_ids`, `labels` and `mask` are this rank's [b, s] tensors. Labels are shifted within
    each sequence before the context-parallel split; padding and last tokens have mask False and label 0.
    """

    def __init__(self, ids: Tensor, starts: Tensor, lengths: Tensor, slots: Tensor, rows: int, cp_group: Any) -> None:
        # Sequence i is lengths[i] entries of the flattened ids from starts[i], padded to slots[i].
        cp = _size(cp_group)
        sample = torch.repeat_interleave(slots // cp)
        position = torch.arange(len(sample), device="cpu") - _offsets(slots // cp)[sample]
        if cp > 1:  # rank r holds pieces r and 2·cp − 1 − r of the 2·cp pieces of each sequence
            piece, rank = (slots // (2 * cp))[sample], dist.get_rank(cp_group)
            position = position + piece * torch.where(position < piece, rank, 2 * cp - 2 - rank)

        def local(x: Tensor) -> Tensor:
            return x.view(rows, -1).to(ids.device)

        self._shape, self._slots, self._cp_group = ids.shape, slots, cp_group
        self._sample, self._source = local(sample), local(starts[sample] + position)
        self._is_token = local(position < lengths[sample])
        self.mask = local(position + 1 < lengths[sample])
        self._has_target = self.mask.clone()  # the caller may narrow `mask` in place
        self.position_ids = local(position)
        self.input_ids, self.labels = self.shard(ids), self.shard(ids, shift=True)

    @classmethod
    def packed(
        cls,
        ids: Tensor,
        cu_seqlens: Counts | None = None,
        cu_seqlens_padded: Counts | None = None,
        *,
        lengths: Counts | None = None,
        multiple_of: int = 1,
        cp_group: Any = None,
    ) -> "TokenLayout":
        """THD: one row [1, T/cp]. `ids` is right-padded [B, S], or the sequences end to end as [T] or [1, T].

        Without `cu_seqlens_padded`, each sequence is padded to `multiple_of` and to what the split needs.
        """
        sizes = _lengths(ids, cu_seqlens, lengths)
        if cu_seqlens_padded is None:
            slots = _round_up(sizes, multiple_of, cp_group)
        else:
            slots = _differences("cu_seqlens_padded", cu_seqlens_padded)
            if slots.shape != sizes.shape or (slots < sizes).any():
                raise ValueError(
                    f"cu_seqlens_padded gives lengths {slots.tolist()}; give each of the sequences, of "
                    f"lengths {sizes.tolist()}, at least its own"
                )
            if not slots.equal(fitting := _round_up(slots, multiple_of, cp_group)):
                raise ValueError(
                    f"cu_seqlens_padded gives lengths {slots.tolist()}, which do not fit multiple_of and the "
                    f"2 * cp pieces of the context-parallel split; pad them to {fitting.tolist()}"
                )
        return cls(ids, _starts(ids, sizes, slots), sizes, slots, 1, cp_group)

    @classmethod
    def padded(
        cls,
        ids: Tensor,
        cu_seqlens: Counts | None = None,
        *,
        lengths: Counts | None = None,
        multiple_of: int = 1,
        cp_group: Any = None,
    ) -> "TokenLayout":
        """BSHD: [B, S/cp], S being the width of `ids` or the longest sequence, rounded up as in `packed`."""
        sizes = _lengths(ids, cu_seqlens, lengths)
        width = ids.shape[1] if _is_batch(ids, sizes) else int(sizes.max())
        slots = _round_up(torch.full_like(sizes, width), multiple_of, cp_group)
        return cls(ids, _starts(ids, sizes, slots), sizes, slots, len(sizes), cp_group)

    def shard(self, values: Tensor, *, shift: bool = False, fill: float = 0) -> Tensor:
        """Per-token `values`, shaped like `ids` plus any last dimensions, as this rank's [b, s, ...].

        With `shift`, a row gets the value of the token that it predicts, as a response mask needs.
        """
        self._check("values", values, self._shape, "ids")
        source, present = self._rows(shift)
        flat = values.flatten(0, len(self._shape) - 1)
        result = flat.new_full((*source.shape, *flat.shape[1:]), fill)
        result[present] = flat[source[present]]
        return result

    def per_sample(self, values: Tensor) -> Tensor:
        """One value for each sequence, such as its temperature or advantage, as this rank's [b, s, ...]."""
        self._check("values", values, self._slots.shape, "the sequences")
        return values[self._sample]

    def restore(self, values: Tensor, *, shift: bool = False) -> Tensor:
        """Undo `shard`: every rank's [b, s, ...] results in the shape of `ids`, with 0 where there is none.

        Entry t is about token t + 1, or with `shift` about token t. This is a collective. Every rank should
        compute the same loss from the result, and gets the gradient of that one loss for its own rows.
        """
        self._check("values", values, self._source.shape, "this rank's rows")
        source, present = self._rows(shift)
        empty = values.new_zeros((math.prod(self._shape), *values.shape[2:]))
        whole = empty.index_put((source[present],), values[present])
        if _size(self._cp_group) > 1:
            everyone = whole.detach().clone()
            dist.all_reduce(everyone, group=self._cp_group)  # exact: all terms but one are 0
            whole = everyone.index_put((source[present],), values[present])
        return whole.unflatten(0, self._shape)

    def packed_seq_params(self) -> Any:
        """Megatron's `PackedSeqParams` for a `packed` layout. Padding counts as the end of its sequence."""
        from megatron.core.packed_seq_params import PackedSeqParams

        if len(self._source) > 1:
            raise ValueError("this layout is padded, so the model needs no packed_seq_params; leave them out")
        bounds, longest = _offsets(self._slots).to(self._source.device, torch.int32), int(self._slots.max())
        return PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=bounds,
            cu_seqlens_kv=bounds,
            cu_seqlens_q_padded=bounds,
            cu_seqlens_kv_padded=bounds,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        )

    def _rows(self, shift: bool) -> tuple[Tensor, Tensor]:
        return (self._source + 1, self._has_target) if shift else (self._source, self._is_token)

    @staticmethod
    def _check(name: str, values: Tensor, shape: torch.Size, owner: str) -> None:
        if values.shape[: len(shape)] != shape:
            raise ValueError(f"{name} has shape {list(values.shape)}; begin it with {list(shape)}, as {owner}")


def _size(group: Any) -> int:
    return 1 if group is None else dist.get_world_size(group)


def _offsets(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def _round_up(sizes: Tensor, multiple_of: int, cp_group: Any) -> Tensor:
    if not isinstance(multiple_of, numbers.Integral) or multiple_of < 1:
        raise ValueError(f"multiple_of is {multiple_of!r}; pass a positive integer")
    step = math.lcm(multiple_of, 2 * _size(cp_group) if _size(cp_group) > 1 else 1)
    return (sizes + step - 1) // step * step


def _counts(name: str, values: Counts) -> Tensor:
    counts = torch.as_tensor(values, device="cpu")
    if counts.ndim != 1 or len(counts) == 0 or counts.is_floating_point() or (counts < 0).any():
        raise ValueError(f"{name} is {counts.tolist()}; pass a flat list or tensor of token counts")
    return counts.long()


def _differences(name: str, values: Counts) -> Tensor:
    bounds = _counts(name, values)
    if len(bounds) < 2 or bounds[0] != 0 or (bounds.diff() < 0).any():
        raise ValueError(f"{name} is {bounds.tolist()}; pass running totals from 0, such as [0, 3, 8]")
    return bounds.diff()


def _lengths(ids: Tensor, cu_seqlens: Counts | None, lengths: Counts | None) -> Tensor:
    if ids.ndim not in (1, 2):
        raise ValueError(f"ids has shape {list(ids.shape)}; pass [B, S], or the sequences end to end as [T]")
    if cu_seqlens is not None and lengths is not None:
        raise ValueError("both cu_seqlens and lengths are given; pass one")
    if cu_seqlens is not None:
        return _differences("cu_seqlens", cu_seqlens)
    return _counts("lengths", [ids.shape[-1]] * math.prod(ids.shape[:-1]) if lengths is None else lengths)


def _is_batch(ids: Tensor, sizes: Tensor) -> bool:
    return ids.ndim == 2 and len(ids) == len(sizes) and bool(sizes.max() <= ids.shape[1])


def _starts(ids: Tensor, sizes: Tensor, slots: Tensor) -> Tensor:
    """Where each sequence begins in the flattened ids."""
    if _is_batch(ids, sizes):
        return torch.arange(len(sizes), device="cpu") * ids.shape[1]
    for strides in (sizes, slots):
        if ids.shape in ((int(strides.sum()),), (1, int(strides.sum()))):
            return _offsets(strides)[:-1]
    raise ValueError(
        f"ids has shape {list(ids.shape)}, which does not hold sequences of lengths {sizes.tolist()}; pass "
        f"[{len(sizes)}, at least {int(sizes.max())}], or [{int(sizes.sum())}] with them end to end"
    )

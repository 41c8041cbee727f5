"""A work list: the parts of a product that a launch computes, written by one kernel and read by the tile matmul.

It is an int32 matrix. Its first row is a header, and each later row is a *strip*: a row of tiles of the product, with
the place of its operands and its own range of K. So one launch can serve many products of different sizes, and the
host never has to know those sizes. A header may also ask for the whole product, as the count of live slots does.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import SLOT_MULTIPLE, round_up
from .tile_scheduler import clear_counters

STRIP_ROWS = tl.constexpr(SLOT_MULTIPLE)  # every tile's height divides it
_ENTRY_WORDS = 8
_WORDS = tl.constexpr(_ENTRY_WORDS)
_COUNT, _WIDTH = tl.constexpr(0), tl.constexpr(1)  # the words of the header


class Strip(NamedTuple):
    """product[row + i, column + j] = Σ over l < k of a[a_row + i, a_k + l]·b[b_k + l, column + j].

    Offsets must be multiples of STRIP_ROWS, or `read_strip` rounds them down. k is rounded up to whole steps of the
    matmul, so what follows it must be zeros in one operand, and finite in the other. A strip with k = 0 must have
    a_k = b_k = 0, because the Hopper kernel still takes one step, just before a_k and b_k.

    Where the epilogue adds, it waits for the first `after` strips. Strips with the same `after` must follow those, and
    may not add to the same element.
    """

    row: tl.tensor
    column: tl.tensor
    a_row: tl.tensor
    a_k: tl.tensor
    b_k: tl.tensor
    k: tl.tensor
    after: tl.tensor


_ROW, _COLUMN, _A_ROW, _A_K, _B_K, _K, _AFTER = map(tl.constexpr, range(len(Strip._fields)))


def empty_work_lists(like: Tensor, count: int, capacity: int) -> Tensor:
    """`count` lists, each with room for `capacity` strips."""
    entries = round_up(1 + capacity, 2)  # Triton would compile again for a stride that is no multiple of 16
    return like.new_empty(count, entries, _ENTRY_WORDS, dtype=torch.int32)


def zeroed_work_list(like: Tensor, capacity: int) -> Tensor:
    return like.new_zeros((1 + capacity, _ENTRY_WORDS), dtype=torch.int32)


@triton.jit
def write_header(work_list: tl.tensor, count: tl.tensor, width: tl.tensor) -> None:
    """The list has `count` strips, each of `width` columns."""
    tl.store(work_list + _COUNT, count)
    tl.store(work_list + _WIDTH, width)
    clear_counters(work_list)


@triton.jit
def reserve_strips(work_list: tl.tensor, count: tl.tensor, width: tl.tensor) -> tl.tensor:
    """In place of `write_header`, for a list that began as zeros: makes room, and returns the first strip's index."""
    tl.store(work_list + _WIDTH, width)
    return tl.atomic_add(work_list + _COUNT, count, sem="relaxed")


@triton.jit
def write_whole(work_list: tl.tensor, live_count: tl.tensor) -> None:
    """In place of a header: the launch computes all of its product for this many slots, and ignores the strips."""
    write_header(work_list, live_count, 0)


@triton.jit
def write_strips(work_list: tl.tensor, index: tl.tensor, strip: Strip, mask: tl.tensor) -> None:
    """The fields of `strip` broadcast against the vector `index`."""
    entry = work_list + (1 + index) * _WORDS
    tl.store(entry + _ROW, strip.row, mask)
    tl.store(entry + _COLUMN, strip.column, mask)
    tl.store(entry + _A_ROW, strip.a_row, mask)
    tl.store(entry + _A_K, strip.a_k, mask)
    tl.store(entry + _B_K, strip.b_k, mask)
    tl.store(entry + _K, strip.k, mask)
    tl.store(entry + _AFTER, strip.after, mask)


@triton.jit
def read_header(work_list: tl.tensor) -> tl.tuple:
    return tl.load(work_list + _COUNT), tl.load(work_list + _WIDTH)


@triton.jit
def _load_multiple(word: tl.tensor) -> tl.tensor:
    """The arithmetic changes nothing, but shows the compiler the alignment that wide loads and atomics need."""
    return tl.load(word) // STRIP_ROWS * STRIP_ROWS


@triton.jit
def read_strip(work_list: tl.tensor, index: tl.tensor) -> Strip:
    entry = work_list + (1 + index) * _WORDS
    return Strip(
        row=_load_multiple(entry + _ROW),
        column=_load_multiple(entry + _COLUMN),
        a_row=_load_multiple(entry + _A_ROW),
        a_k=_load_multiple(entry + _A_K),
        b_k=_load_multiple(entry + _B_K),
        k=tl.load(entry + _K),
        after=tl.load(entry + _AFTER),
    )

"""Numbers and size arithmetic that the kernels share with the op. This file needs no Triton."""

from typing import NamedTuple

# Stands for a logit of -inf. It is finite, so that 0 × ABSENT and ABSENT − ABSENT are 0 and not NaN.
ABSENT = -1e38

# exp() of anything lower is 0 in fp32. Clamping here keeps p·log p from becoming 0 × -inf.
MIN_EXPONENT = -200.0

# Buffers of packed tokens are padded with zeros to a multiple of this, which every tile size divides.
SLOT_MULTIPLE = 128

# Every tile's width divides this. Stored logits and the bands of the sparse backward are padded to a multiple of it.
COLUMN_MULTIPLE = 256

# The bf16 parts of a split matrix lie side by side, each padded with zeros to a multiple of this many columns.
PART_MULTIPLE = 64

# A product with more tiles than fill the card this many times does not split its K.
MAX_WAVES_TO_SPLIT = 3

# The sparse backward cuts the vocabulary into at most this many bands. A power of two.
MAX_BANDS = 64

# It counts a token's budget in integers, whose sums are exact. A thousandth is held back for the shares' rounding.
BUDGET_UNITS = 2**20
AFFORDABLE_UNITS = BUDGET_UNITS - BUDGET_UNITS // 1000


class BandRule(NamedTuple):
    """The numbers by which the sparse backward chooses its bands."""

    band_rows: int
    budget: float  # this rank's part of skip_mass
    density: float  # a token keeps a band whose rows have this share each, or more
    break_even: float  # a band that this share of the tokens keeps, or more, is kept for all


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def runs(size: int, step: int) -> list[slice]:
    """Cuts range(size) into slices of `step`; the last may be shorter."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]

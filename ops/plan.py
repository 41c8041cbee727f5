"""Every decision of a call, made once: from its sizes, dtypes, options and card to a `Plan`, which is cached.

The passes in `fused` and `reference` only follow it. To see a call's plan, set the logger "logitless" to DEBUG.

Read `_plan` first. It takes the decisions in order, each from a function below it. `forward_kernels` and
`backward_kernels`, at the end, then list what a plan launches.

N is the number of tokens, H the hidden size and V this rank's vocabulary rows. A step has up to four large matmuls: the
logits in forward, the logits again in backward, dH = slab @ W, and dW = slab.T @ hidden. Most decisions are about
avoiding the second, by keeping logits from the first within a bound on memory.

    slot     a row for one token that needs work
    slab     the gradient of the logits for a run of vocabulary rows
    picked   the logits at `score_ids` and `support_ids`, which come from those rows of W alone
    pins     the entries of that gradient at the label and the picked ids, which are computed apart
    band     a run of vocabulary rows that a token keeps or skips as a whole, under `skip_mass`

`Options` mostly repeats the public arguments. Its `beta` is None unless there is a teacher. `dense` is False only for
`support_ids` with no other field, which needs no pass over the vocabulary. `reduces` says that ranks sum their dH.
"""

import functools
import logging
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

import torch

from ..kernels.cards import Card, card_of, obstacle
from ..kernels.constants import (
    COLUMN_MULTIPLE,
    MAX_BANDS,
    MAX_WAVES_TO_SPLIT,
    SLOT_MULTIPLE,
    BandRule,
    ceil_div,
    round_up,
    runs,
)
from ..kernels.statistics import Upstream
from .divergence import FORWARD_KL, REVERSE_KL
from .torch_private import constant_when_traced
from .types import Inputs, Needs, Options
from .warn import warn_fallback

MIB = 2**20


class Limits(NamedTuple):
    """The sizes behind the memory bounds in docs/precision.md, and those below which a path does not pay."""

    slab: int = 300 * MIB  # backward's slab, or the logits that forward keeps in its place
    one_pass: int = 1200 * MIB  # the logits of a chunk of the one-pass loss
    teacher: int = 600 * MIB  # what both heads leave for a chunk of a forward pass
    scratch: int = 48 * MIB  # the tiles' partial sums in forward
    top_k: int = 160 * MIB  # the fp32 logits that top_k > 1 searches
    encoded_weight: int = 304 * MIB  # vocabulary rows in int8, or split into bf16 parts
    encoded_scratch: int = 432 * MIB  # those rows and forward's scratch together
    one_pass_weight: int = 1200 * MIB  # all the rows split into bf16 parts, as the one-pass loss needs them in fp32
    least_chunk: int = 512  # with fewer tokens, reading the weight takes longer than multiplying with it
    least_kept_share: float = 1 / 8  # of the vocabulary; keeping less saves under 3% of a step
    least_screened: tuple[int, int] = (512, 4096)  # H and V; below these the epilogue and the launches set the pace
    gpu_block: tuple[int, int] = (4096, 10 * MIB)  # the fallback's most tokens and logits in one block
    cpu_block: tuple[int, int] = (1024, MIB)


LIMITS = Limits()

# Who asks: `linear_logprobs` run eagerly, the same inside a compiled graph, or `linear_token_loss`.
Caller = Literal["eager", "graph", "token loss"]


class Problem(NamedTuple):
    """All that a plan depends on. That includes all that decides which compiled variant of a kernel runs."""

    caller: Caller
    options: Options
    needs: Needs
    slots: int  # N, rounded up to whole tiles
    dtypes: tuple[torch.dtype | None, ...]  # of each of the Inputs; None where there is none
    h: int
    rank: int  # of `low_rank`, or 0
    teacher_h: int
    weight_rows: int
    device: torch.device
    card: Card | None  # None for the fallback
    limits: Limits

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self.dtypes[Inputs._fields.index(name)]


class Schedule(Enum):
    TWO_PASSES = "forward, then a backward that makes the slabs and multiplies them out"
    EARLY_DH = "the head is frozen, so forward also multiplies each chunk's kept logits with W"
    ONE_PASS = "each chunk is scored, given its gradient by the user's loss, and multiplied out at once"


class Scan(Enum):
    """How forward goes over the vocabulary."""

    NONE = "not at all: the picked ids are all that the result needs"
    EXACT = "one matmul, whose epilogue sums each tile"
    SCREENED = "that matmul in int8, then the tiles that matter again, exactly"
    PAIR = "one matmul for both heads, whose epilogue also sums their KL"
    STORED_PAIR = "a matmul for each head, which stores fp32 logits, then a pass over those for the divergence"


class Keep(Enum):
    """The form in which forward keeps logits."""

    EXPONENTS = "relative to their tile's maximum; one pass over them makes the slab"
    EXPONENTIALS = "as exp(logit) in bf16, which is the slab already, but for a factor per token"
    BOTH_HEADS = "as the scan of the pair leaves them; one pass over them makes the slab"


@dataclass(frozen=True, eq=False)
class Plan:
    """For the Triton kernels."""

    problem: Problem
    options: Options
    card: Card
    schedule: Schedule
    scan: Scan
    scales_late: bool  # whether the int8 scan applies the tokens' scales to each tile's sums, not to each logit
    keep: Keep | None
    kept_rows: int  # the first vocabulary rows, whose logits are kept
    kept_bytes: int  # what the call holds until backward, of the `allowance` that such calls share
    allowance: int
    chunks: list[slice]  # runs of tokens that go through forward one after the other
    matmul_slots: int  # the most slots in one matmul of forward
    parts: list[slice]  # the runs of vocabulary rows of those matmuls
    slabs: list[slice]  # the runs of vocabulary rows of backward, in its order. A kept one comes first.
    bands: BandRule | None  # of the sparse backward
    joined: bool  # whether the one-pass loss's chunks fill one slab, so that dW needs no fp32 sum
    sums_dh: bool  # whether dH's matmuls add to an fp32 sum, or else write dH in its own dtype
    # The compiled kernels, as each pass first launched them.
    launches: dict[Hashable, list] = field(default_factory=dict, repr=False)

    @property
    def kept_for(self) -> Literal["early dH", "slabs"]:
        """The source of the gradient that what forward keeps can serve."""
        return "early dH" if self.schedule is Schedule.EARLY_DH else "slabs"

    def gradient_source(self, upstream: Upstream) -> Literal["pins", "early dH", "slabs"]:
        """The one decision that waits for backward, where it shows which outputs the loss has used.

        After a backward that could not use the early dH, the next forward of that kind leaves it out.
        """
        if only_pins(upstream):
            return "pins"
        more = upstream.entropy, upstream.mean_logit, upstream.picked
        return "early dH" if self.schedule is Schedule.EARLY_DH and all(x is None for x in more) else "slabs"

    def __str__(self) -> str:
        problem, options = self.problem, self.options
        kept = f"{self.kept_rows} rows, {self.keep.value}" if self.keep else "nothing"
        lines = [
            f"{problem.slots} slots × H {problem.h} × V {options.real_rows}, in {options.dtype}",
            f"schedule: {self.schedule.value}",
            f"scan: {self.scan.value}",
        ]
        if self.scan is not Scan.NONE:
            lines += [f"sizes: {len(self.chunks)} chunks, {self.matmul_slots} slots a matmul, V in {len(self.parts)}"]
        lines += [f"kept: {kept}", f"forward: {', '.join(forward_kernels(self))}"]
        if any(problem.needs):
            upstream = Upstream(log_probs=torch.empty(0)) if options.dense else Upstream(picked=torch.empty(0))
            if self.gradient_source(upstream) == "slabs":
                lines += [f"slabs: {len(self.slabs)}{', sparse' * bool(self.bands)}{', joined' * self.joined}"]
            lines += [f"backward, for a loss of the log-probs: {', '.join(backward_kernels(self, upstream))}"]
        return "\n  ".join(lines)


@dataclass(frozen=True)
class ReferencePlan:
    """For the fallback, which launches none of the kernels. It is exact, whatever `tolerance` and `skip_mass` say."""

    block_tokens: int
    block_rows: int
    tensor_cores: bool  # whether torch.mm gives fp32 from 16-bit operands. Otherwise they are cast to fp32.
    kept_blocks: int  # how many blocks of fp32 logits forward keeps
    kept_bytes: int
    allowance: int


def only_pins(upstream: Upstream) -> bool:
    """Whether the logit gradient is 0 except at the picked ids."""
    return all(x is None for x in upstream._replace(picked=None))


@constant_when_traced
def use_fused(backend: str, device: torch.device) -> bool:
    if backend == "unfused":
        return False
    reason = obstacle(device)
    if reason is not None and backend == "fused":
        raise RuntimeError(f"backend='fused' cannot run: {reason}. Use backend='auto' or 'unfused'.")
    if reason is not None and device.type != "cpu":
        warn_fallback(f"logitless is using its slower, unfused backend: {reason}.")
    return reason is None


def plan_for(inputs: Inputs, options: Options, needs: Needs, caller: Caller) -> Plan | ReferencePlan:
    hidden, u, weight, teacher_hidden = inputs.hidden, inputs.u, inputs.weight, inputs.teacher_hidden
    device = hidden.device
    problem = Problem(
        caller,
        options,
        needs,
        round_up(max(1, inputs.token_count), SLOT_MULTIPLE),
        tuple([None if x is None else x.dtype for x in inputs]),
        hidden.shape[1],
        0 if u is None else u.shape[1],
        0 if teacher_hidden is None else teacher_hidden.shape[1],
        hidden.shape[1] if weight is None else weight.shape[0],
        device,
        card_of(device, options.dtype) if options.fused else None,
        LIMITS,
    )
    return _cached_plan(problem)


def two_passes_suffice(inputs: Inputs, options: Options) -> bool:
    """Whether forward keeps all the logits, and they are few. Two passes then take three matmuls, as the one-pass loss
    does, and much less Python. All ranks get the same answer."""
    if any(x is None or x.dtype != options.dtype for x in (inputs.hidden, inputs.weight)):
        return False  # each pass would cast them, where one pass keeps its copies as autocast does
    budget = LIMITS.slab if options.memory_budget is None else min(LIMITS.slab, options.memory_budget)
    logits = round_up(inputs.token_count, SLOT_MULTIPLE) * _rows_of_any_rank(options)
    return _can_be_held(options) and 2 * logits <= budget


@functools.lru_cache(maxsize=2048)
def _cached_plan(problem: Problem) -> Plan | ReferencePlan:
    plan = _reference_plan(problem) if problem.card is None else _plan(problem, problem.card)
    logging.getLogger("logitless").debug("new plan for %s", plan)
    return plan


def _plan(problem: Problem, card: Card) -> Plan:
    options, needs, slots, rows = problem.options, problem.needs, problem.slots, problem.options.real_rows
    allowance = _allowance(problem)
    schedule, chunks, kept_rows, kept_bytes = Schedule.TWO_PASSES, [slice(0, slots)], 0, 0

    # 1. Can the second matmul be avoided? The first of these ways that applies is taken.
    # If none does, step 3 may still avoid a part of it.
    may_keep = any(needs) and _may_keep(problem)
    may_hold = may_keep and _may_hold_until_backward(problem)
    if may_keep and problem.caller == "token loss" and (found := _one_pass_chunks(problem)):
        schedule, chunks, kept_rows = Schedule.ONE_PASS, found, rows
    elif may_hold and _all_logits_fit(problem, allowance):
        kept_rows, kept_bytes = rows, 2 * slots * rows
    elif may_hold and needs == Needs(hidden=True) and (found := _chunks_within(problem, allowance, 2)):
        schedule, chunks, kept_rows, kept_bytes = Schedule.EARLY_DH, found, rows, 4 * slots * problem.h

    # 2. Forward. With a teacher it leaves something for each logit or tile, and so goes in chunks.
    scan = _scan(problem, keeps=schedule is Schedule.ONE_PASS)
    if options.beta is not None and schedule is Schedule.TWO_PASSES:
        # A tile of at least 128 logits leaves up to ten fp32 numbers: both heads' partial sums, top-1, and the KL.
        chunks = _equal_chunks(problem, problem.limits.teacher, 10 * 4 / 128 if scan is Scan.PAIR else 8)

    # 3. Backward. If only some of the logits fit, forward keeps those of the first slab.
    width, bands = _slab_width(problem, card, allowance, scan)
    width = max(1, rows) if kept_rows and schedule is not Schedule.EARLY_DH else width
    worth_keeping = 2 * slots * width <= allowance and width >= rows * problem.limits.least_kept_share
    if may_hold and not kept_rows and scan is Scan.EXACT and worth_keeping:
        kept_rows, kept_bytes = width, 2 * slots * width
    # From the end, so that the last slab is a full one: its dW has to hide the reduction of dH over the ranks.
    slabs = runs(rows, width)[::-1]
    if kept_rows == width:  # the kept slab goes first, and then lends its memory to the others
        slabs = slabs[-1:] + slabs[:-1]
    joined = schedule is Schedule.ONE_PASS and len(chunks) > 1 and _joins_chunks(problem)

    # dH is summed in fp32 if it has several terms. It is also if its tiles are too few to fill the card, so that
    # the matmul can split its K.
    dh_slots = chunks[-1].stop - chunks[-1].start if schedule is Schedule.ONE_PASS and not joined else slots
    dh_tiles = ceil_div(dh_slots, card.tiles.m) * ceil_div(problem.h, card.tiles.n)
    sums_dh = len(slabs) > 1 or bands is not None or options.reduces or dh_tiles < MAX_WAVES_TO_SPLIT * card.sms

    keep = _form_to_keep(problem, schedule) if kept_rows else None
    parts, matmul_slots = _forward_matmuls(problem, card, scan, chunks[0].stop, kept_rows)
    return Plan(
        problem=problem,
        options=options,
        card=card,
        schedule=schedule,
        scan=scan,
        scales_late=options.softcap is None and not problem.rank and problem.dtype_of("bias") is None,
        keep=keep,
        kept_rows=kept_rows,
        kept_bytes=kept_bytes,
        allowance=allowance,
        chunks=chunks,
        matmul_slots=matmul_slots,
        parts=parts,
        slabs=slabs,
        bands=bands,
        joined=joined,
        sums_dh=sums_dh,
    )


def _hidden_bytes(problem: Problem) -> int:
    return problem.slots * problem.h * problem.options.dtype.itemsize


def _allowance(problem: Problem) -> int:
    """The bytes for a slab, or for kept logits."""
    options = problem.options
    if options.memory_budget is not None:
        return options.memory_budget
    # The final dH is made only after the slab is freed, so until then the slab can have that memory too. In fp16 a
    # scaled copy of the hidden states takes it.
    spare = 0 if options.sequence_parallel else _hidden_bytes(problem)
    return max(0, problem.limits.slab + spare - _hidden_bytes(problem) * (options.dtype == torch.float16))


def _may_keep(problem: Problem) -> bool:
    options = problem.options
    if options.skip_mass:  # on a trained model's tokens, a sparse backward costs less than two dense matmuls
        return False
    # The kept exponents lose the logits far below the maximum, where the mean logit still needs the softcap's slope.
    return options.dense and not (options.mean_logit and options.softcap is not None and options.beta is None)


def _may_hold_until_backward(problem: Problem) -> bool:
    """A compiled graph has no place for a buffer that backward overwrites."""
    return problem.caller == "eager" and _can_be_held(problem.options) and problem.options.real_rows > 0


def _can_be_held(options: Options) -> bool:
    """With a teacher or in fp32, too few logits would fit. And top_k above 1 already stores them in another form."""
    return options.beta is None and options.dtype != torch.float32 and options.top_k <= 1


def _all_logits_fit(problem: Problem, budget: int, bytes_per_logit: int = 2) -> bool:
    """A user's `memory_budget` is not charged for the slots that pad the last tile."""
    tokens = problem.slots if problem.options.memory_budget is None else problem.slots - SLOT_MULTIPLE + 1
    return bytes_per_logit * tokens * _rows_of_any_rank(problem.options) <= budget


def _rows_of_any_rank(options: Options) -> int:
    """The one-pass loss and a teacher have collectives in each chunk, so all ranks must cut the same chunks."""
    return min(options.shard_rows, options.vocab_size)


def _equal_chunks(problem: Problem, budget: int, bytes_per_logit: float) -> list[slice]:
    tile_bytes = _rows_of_any_rank(problem.options) * bytes_per_logit * SLOT_MULTIPLE
    most = max(1, int(budget / tile_bytes)) * SLOT_MULTIPLE
    return runs(problem.slots, round_up(ceil_div(problem.slots, ceil_div(problem.slots, most)), SLOT_MULTIPLE))


def _chunks_within(problem: Problem, budget: int, bytes_per_logit: int) -> list[slice] | None:
    """None if the budget leaves chunks too short to pay."""
    least = min(problem.slots, problem.limits.least_chunk) * _rows_of_any_rank(problem.options) * bytes_per_logit
    return _equal_chunks(problem, budget, bytes_per_logit) if budget >= least else None


def _one_pass_chunks(problem: Problem) -> list[slice] | None:
    """None if they would take too much memory. The call then takes two passes, as `linear_logprobs` does."""
    options, budget = problem.options, problem.options.memory_budget
    split_weight = _rows_of_any_rank(options) * _encoded_bytes(problem, Scan.EXACT)
    if split_weight > (problem.limits.one_pass_weight if budget is None else budget):
        return None
    size = 4 if _scan(problem, keeps=True) is Scan.STORED_PAIR else options.dtype.itemsize
    # An fp32 slab is split into two bf16 parts, which take as much again.
    bytes_per_logit = size * (1 if options.beta is None else 2) + 4 * (options.dtype == torch.float32)
    if budget is None:
        return _equal_chunks(problem, problem.limits.one_pass, bytes_per_logit)
    if _all_logits_fit(problem, budget, bytes_per_logit):
        return [slice(0, problem.slots)]
    fp32_dw = 4 * _rows_of_any_rank(options) * problem.h * problem.needs.weight  # the sum over several chunks
    return _chunks_within(problem, budget - fp32_dw, bytes_per_logit)


def _joins_chunks(problem: Problem) -> bool:
    """A teacher makes the chunks short, and adding each one's term to an fp32 dW then takes half as long as its matmul.

    One slab for all of them must be no larger than that sum. In fp16 each chunk's slab has scales of its own.
    """
    options = problem.options
    fits = problem.slots * options.dtype.itemsize <= 4 * problem.h and options.real_rows > 0
    return fits and problem.needs.weight and options.beta is not None and options.dtype != torch.float16


def is_screened(options: Options, h: int, card: Card, limits: Limits) -> bool:
    """Whether `tolerance` takes effect. It never depends on N or on the gradients, so neither does a token's result."""
    serves = options.dense and options.beta is None and options.top_k <= 1 and options.dtype != torch.float32
    serves = serves and options.logit_dtype is None and not options.mean_logit
    least_h, least_rows = limits.least_screened
    pays = card.fast_int8 and least_h <= h <= 16384 and min(options.shard_rows, options.vocab_size) >= least_rows
    return options.tolerance > 0 and serves and pays


def _scan(problem: Problem, keeps: bool) -> Scan:
    options = problem.options
    if options.beta is None:
        assert problem.card is not None
        if is_screened(options, problem.h, problem.card, problem.limits):
            return Scan.SCREENED
        return Scan.EXACT if options.dense else Scan.NONE
    # A softcap's slope needs the student's logits far below their maximum too, where the teacher may have gradient,
    # and where the kept exponents are coarse. And the reverse KL's gaps can be beyond the range of fp16.
    can_keep = options.softcap is None and (options.beta, options.dtype) != (REVERSE_KL, torch.float16)
    # Only a KL can be summed tile by tile, and top_k above 1 stores the logits anyway.
    in_tiles = options.beta in (FORWARD_KL, REVERSE_KL) and options.top_k <= 1 and (can_keep or not keeps)
    return Scan.PAIR if in_tiles else Scan.STORED_PAIR


def _form_to_keep(problem: Problem, schedule: Schedule) -> Keep:
    options = problem.options
    if options.beta is not None:
        return Keep.BOTH_HEADS
    # Exponentials need bf16's range, and are the slab only if the gradient is proportional to p. That is known in
    # forward for the early dH, and for a one-pass loss that is given no other field.
    fits = options.dtype == torch.bfloat16 and options.softcap is None and problem.dtype_of("bias") is None
    only_log_probs = not (options.entropy or options.mean_logit or problem.dtype_of("ids") is not None)
    proportional = schedule is Schedule.EARLY_DH or (schedule is Schedule.ONE_PASS and only_log_probs)
    return Keep.EXPONENTIALS if fits and proportional else Keep.EXPONENTS


def precision_of(dtype: torch.dtype, options: Options) -> int:
    """How many bf16 parts of an fp32 operand enter the logits. Three give all of its bits, in six products.

    The gradients take two parts at most, in three products: their errors do not go through an exponential.
    """
    return 1 if dtype != torch.float32 else 2 if options.fast_fp32 else 3


def compensation_of(card: Card, h: int, precision: int) -> float | None:
    """Hopper's tensor cores truncate their sums. At a small H that loses too little to make up for."""
    is_large = h > (4096 if precision == 1 else 1536)
    return 1 + card.tiles.shrinkage * h if card.tiles.shrinkage and is_large else None


def _encoded_bytes(problem: Problem, scan: Scan) -> int:
    """Of the copy that the matmul needs of one row of H elements: in int8, in bf16 parts, or none."""
    precision = precision_of(problem.options.dtype, problem.options)
    return problem.h if scan is Scan.SCREENED else 2 * precision * problem.h * (precision > 1)


def _equal_parts(rows: int, most: int) -> list[slice]:
    most = max(1, most // COLUMN_MULTIPLE) * COLUMN_MULTIPLE
    return runs(rows, round_up(ceil_div(rows, ceil_div(rows, most)), COLUMN_MULTIPLE)) if rows else []


def _forward_matmuls(problem: Problem, card: Card, scan: Scan, slots: int, kept_rows: int) -> tuple[list[slice], int]:
    """The vocabulary rows and the number of slots of each, such that forward's scratch memory is bounded."""
    options, limits, rows = problem.options, problem.limits, problem.options.real_rows
    if options.beta is not None or not rows:  # a teacher's chunks bound it already
        return runs(rows, max(1, rows)), slots
    encoded = _encoded_bytes(problem, scan)
    most_rows = limits.encoded_weight // encoded if encoded else rows + COLUMN_MULTIPLE
    if options.top_k > 1:
        most_rows = min(most_rows, limits.top_k // (4 * min(slots, limits.least_chunk)))
    parts = _equal_parts(rows, most_rows)
    if 0 < kept_rows < rows:
        parts = [slice(0, kept_rows), slice(kept_rows, rows)]

    width = parts[0].stop
    sums = 2 + options.entropy + options.sum_p_squared + options.mean_logit + 2 * options.top_k
    budget, slot_bytes = limits.scratch, 4 * ceil_div(rows, card.tiles.n) * sums
    if options.top_k > 1:
        budget, slot_bytes = limits.top_k, 4 * width
    elif kept_rows:  # the sums are small beside the kept logits
        return parts, slots
    elif encoded:  # each chunk encodes the weight again, so they should be long. The screen adds its lists and choices.
        budget = limits.encoded_scratch + _hidden_bytes(problem) - width * encoded - slots * rows // card.tiles.n
        slot_bytes += 8 * ceil_div(width, card.tiles.n)
    most = max(SLOT_MULTIPLE, budget // slot_bytes)
    group = 2 * card.tiles.group * card.tiles.m if problem.h <= card.tiles.narrow_h else card.tiles.group * card.tiles.m
    return parts, slots if slots <= most else most - most % (group if most >= group else SLOT_MULTIPLE)


def band_rows_of(options: Options) -> int:
    return round_up(ceil_div(options.vocab_size, MAX_BANDS), COLUMN_MULTIPLE)


def _band_rule(options: Options) -> BandRule:
    # A band with tokens of its own has to gather their hidden states and scatter their dH. For each token, that is
    # taken to cost as much as 384 more vocabulary rows, an estimate from bytes and operations. It must gain a tenth.
    band_rows = band_rows_of(options)
    break_even = 0.9 / (1 + 384 / band_rows)
    # Only a band well below the mean density may go, so a flat distribution loses none, however large the budget.
    return BandRule(band_rows, options.skip_mass / options.ranks, 0.5 / options.vocab_size, break_even)


def _slab_width(problem: Problem, card: Card, budget: int, scan: Scan) -> tuple[int, BandRule | None]:
    """In vocabulary rows, and the rule of the sparse backward if that runs."""
    options, slots, rows = problem.options, problem.slots, max(1, problem.options.real_rows)
    encoded = _encoded_bytes(problem, scan)
    # An fp32 slab is also split into bf16 parts. A 16-bit one that is kept comes with its tiles' maxima.
    row_bytes = 8 * slots + encoded if options.dtype == torch.float32 else 2 * slots + slots // 64
    most = problem.limits.encoded_weight // encoded if encoded else 2**31
    if options.skip_mass and options.real_rows:
        rule = _band_rule(options)
        bands = ceil_div(rows, rule.band_rows)
        # Its tables take 14 bytes for each band and token. Its matmuls gather the hidden states, with no packed copy.
        gathers_in_place = problem.h % 16 == 0 and options.dtype != torch.float32 and options.memory_budget is None
        left = budget - 14 * bands * slots + _hidden_bytes(problem) * gathers_in_place
        if left >= rule.band_rows * row_bytes:  # or else no band fits, and backward is exact
            # Full waves matter only where little is skipped. Elsewhere few slabs do.
            most = min(most, left // row_bytes)
            return _in_full_waves(most, rule.band_rows, bands * rule.band_rows, problem.h, card, enough=0.9), rule
    return _in_full_waves(min(most, budget // row_bytes), COLUMN_MULTIPLE, rows, problem.h, card, enough=1.0), None


def _in_full_waves(most: int, step: int, rows: int, h: int, card: Card, enough: float) -> int:
    """Up to `most` vocabulary rows, in multiples of `step`, such that the tiles of a slab's dW fill whole waves.

    Of the widths that fill them to the share `enough`, it takes the greatest.
    """
    if rows <= max(most, step):
        return rows

    def occupancy(width: int) -> float:
        count = ceil_div(width, card.tiles.m) * ceil_div(h, card.tiles.n)
        return min(count / round_up(count, card.sms), enough)

    widest = max(1, most // step)
    return max((n * step for n in range(widest, widest // 2, -1)), key=occupancy)


def _reference_plan(problem: Problem) -> ReferencePlan:
    options, device = problem.options, problem.device
    most_tokens, logits = problem.limits.cpu_block if device.type == "cpu" else problem.limits.gpu_block
    if options.beta is not None:  # a divergence's arithmetic takes many temporary blocks
        logits //= 4
    tokens = min(most_tokens, problem.slots)
    has_weight = problem.dtype_of("weight") is not None
    tensor_cores = has_weight and device.type == "cuda" and not torch.version.hip
    if tensor_cores and torch.bfloat16 in (options.dtype, options.teacher_dtype):
        tensor_cores = torch.cuda.get_device_capability(device) >= (8, 0)
    # A block's rows of the weight may be cast, and their dW is summed in fp32. Neither should outgrow the block.
    rows = max(1, min(logits // tokens, max(logits // problem.h, 1024)))
    rows -= rows % 64 * (rows > 64)

    allowance, block_bytes = _allowance(problem), 4 * tokens * min(rows, max(1, options.real_rows))
    blocks = ceil_div(problem.slots, tokens) * ceil_div(options.real_rows, rows) * (1 if options.beta is None else 2)
    kept = 0
    if problem.caller == "eager" and any(problem.needs) and has_weight:
        # By default, backward's temporary blocks and products need most of the allowance.
        kept = min(blocks, (allowance // 3 if options.memory_budget is None else allowance) // block_bytes)
    return ReferencePlan(tokens, rows, tensor_cores, kept, kept * block_bytes, allowance)


def forward_kernels(plan: Plan) -> list[str]:
    """In the order of their first launch. "matmul:x" is the tile matmul with the epilogue x."""
    options, scan, names = plan.options, plan.scan, list[str]()
    if scan is not Scan.NONE:
        names += ["assign_slots"]  # gives each scored token a slot
        # `pack` copies the scored tokens' hidden states into their slots, and splits fp32 into bf16 parts.
        names += ["quantize"] if scan is Scan.SCREENED else ["pack"]
        if scan is Scan.SCREENED:
            names += ["pack"] * bool(plan.problem.rank or plan.problem.h % 16) + ["tile_noise"]
        if plan.keep in (Keep.EXPONENTS, Keep.EXPONENTIALS):
            names += ["matmul:keep_exponents" if plan.keep is Keep.EXPONENTS else "matmul:keep_exponentials"]
        if plan.kept_rows < options.real_rows or plan.keep is Keep.BOTH_HEADS:
            names += ["matmul:compare_heads" if scan is Scan.PAIR else "matmul:sum_tile"]
        if scan is Scan.SCREENED:  # the same matmul follows these, in 16 bits and on the listed tiles
            names += ["choose_tiles", "list_redone"]
        names += ["select_top"] * (options.top_k > 0) + ["merge_tiles"] + ["sum_bands"] * (options.skip_mass > 0)
    names += ["pick"] * (plan.problem.dtype_of("ids") is not None)
    if plan.schedule is Schedule.EARLY_DH:
        names += [*_kept_slab_kernels(plan), "pin", "matmul:write_grad"]
    names += ["merge_ranks"] * (scan is not Scan.NONE)  # after the all-gather, if there are several ranks
    names += {Scan.PAIR: ["tile_kls"], Scan.STORED_PAIR: ["kl_sums"]}.get(scan, [])
    return list(dict.fromkeys(names))


def backward_kernels(plan: Plan, upstream: Upstream) -> list[str]:
    """The same for the gradients. The one-pass loss launches most of these during forward.

    A call that could not hold its kept logits until now, or whose first backward has used them, repeats its scan first.
    """
    source = plan.gradient_source(upstream)
    if source == "pins" and not plan.joined:
        return ["sparse_product"]  # once for each gradient
    names = ["token_terms"] * (upstream.picked is None)  # with picked ids PyTorch does that, since they need sorting
    if source == "early dH":
        return [*names, "finish_dh"]
    names += ["assign_slots"] + ["choose_bands", "list_bands"] * bool(plan.bands)
    kept = plan.keep is not None and plan.schedule is not Schedule.EARLY_DH
    recomputes = not kept or plan.kept_rows < plan.options.real_rows
    if kept:
        names += _kept_slab_kernels(plan) + ["compact_rows"] * plan.joined
    if recomputes and plan.scan is Scan.SCREENED:
        names += ["quantize", "matmul:logit_grad", "list_redone"]
    elif recomputes:
        names += ["matmul:logit_grad" if upstream.divergence is None else "matmul:pair_grad"]
    # `pin` writes the gradient at the label and the picked ids. `write_grad` runs for dH, du, dW, db and the bias.
    return list(dict.fromkeys([*names, "pin", "pack", "matmul:write_grad"]))


def _kept_slab_kernels(plan: Plan) -> list[str]:
    if plan.keep is Keep.EXPONENTIALS:  # the matmul does nothing, unless a token's exponentials left bf16's range
        return ["exponential_factors", "compact_rows", "pack", "matmul:logit_grad"]
    return ["compact_rows", "slab_from_logits"] if plan.scan is Scan.STORED_PAIR else ["slab_from_exponents"]

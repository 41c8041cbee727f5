"""The unfused backend: forward and backward in plain PyTorch, for any device, one block of logits at a time."""

import contextlib
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.constants import ABSENT, MIN_EXPONENT, runs
from ..kernels.statistics import (
    Coefficients,
    DivergenceCoefficients,
    KLs,
    Normalizers,
    PartialSums,
    TokenStats,
    Upstream,
)
from . import merge
from .checks import BAD_LABEL, check_on_device
from .collectives import gather_ranks, start_reduction
from .divergence import FORWARD_KL, REVERSE_KL, kl_terms
from .logit_grad import divergence_part, fit_fp16, fit_fp16_rows, logit_grad, softcap_slope
from .plan import ReferencePlan, only_pins
from .types import Gradients, Group, Inputs, Needs, Options, Outputs, Saved, ShardStats, map_tensors, teacher_call

Tokens = Tensor | slice
Kept = dict[tuple[bool, int, int], Tensor]  # by whether it is the teacher's, its run of tokens, and its run of rows


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """With fp32 sums and an fp32 result, whatever autocast says."""
    has_autocast = torch.amp.is_autocast_available(a.device.type) and torch.is_autocast_enabled(a.device.type)
    with torch.autocast(a.device.type, enabled=False) if has_autocast else contextlib.nullcontext():
        return torch.mm(a, b) if a.dtype == torch.float32 else torch.mm(a, b, out_dtype=torch.float32)


class _Blocks:
    """Cuts the scored tokens' logits into blocks, and makes them.

    Both passes must use the same blocks. A matmul of another shape gives logits with other last bits, and a low
    temperature or `logit_dtype` magnifies those into a wrong probability.
    """

    def __init__(self, plan: ReferencePlan, inputs: Inputs, options: Options, kept: Kept, room: int = 0) -> None:
        self.plan, self.options, self.kept, self.room = plan, options, kept, room
        self.heads = [(inputs, options), *([] if options.beta is None else [teacher_call(inputs, options)])]
        self.scored = (inputs.labels != options.ignore_index).nonzero()[:, 0]
        self.runs = runs(len(self.scored), plan.block_tokens)
        all_scored = len(self.scored) == inputs.token_count
        self.tokens: list[Tokens] = [run if all_scored else self.scored[run] for run in self.runs]
        self.rows = runs(options.real_rows, plan.block_rows)

    def operand(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype) if self.plan.tensor_cores else x.to(dtype).float()

    def logits(self, i: int, j: int, of_teacher: bool = False, last_use: bool = False) -> Tensor:
        """The caller may overwrite them."""
        if (x := self.kept.get((of_teacher, i, j))) is not None:
            return self.kept.pop((of_teacher, i, j)) if last_use else x.clone()
        (inputs, options), tokens, rows = self.heads[of_teacher], self.tokens[i], self.rows[j]
        if inputs.weight is None:
            x = inputs.hidden[tokens, rows].to(torch.float32, copy=True)
        else:
            x = matmul(
                self.operand(inputs.hidden[tokens], options.dtype), self.operand(inputs.weight[rows], options.dtype).T
            )
        if inputs.u is not None and inputs.b is not None:
            x += matmul(self.operand(inputs.u[tokens], options.dtype), self.operand(inputs.b[rows], options.dtype).T)
        may_ban = merge.may_ban(inputs, options)
        if inputs.weight is not None and (may_ban or options.softcap is not None):
            x.add_(x, alpha=0)  # turns inf into NaN, so that softcap or a -inf bias cannot hide an overflow
        if inputs.bias is not None:
            x += inputs.bias[rows]
        if options.logit_dtype is not None:
            x.copy_(x.to(options.logit_dtype))
        if options.logit_scale != 1:
            x *= options.logit_scale
        if options.softcap is not None:
            x.div_(options.softcap).tanh_().mul_(options.softcap)
        elif may_ban:
            x.clamp_(min=ABSENT)
        if len(self.kept) < self.room:
            self.kept[of_teacher, i, j] = x.clone()
        return x

    def zeros(self, i: int, j: int) -> Tensor:
        shape = [run.stop - run.start for run in (self.runs[i], self.rows[j])]
        return self.scored.new_zeros(shape, dtype=torch.float32)

    def with_gradient(self, live: Tensor) -> dict[int, tuple[Tokens, Tokens]]:
        """For each run of tokens that has `live` ones: those among the block's rows, and among all tokens."""
        found: dict[int, tuple[Tokens, Tokens]] = {}
        for i, (run, tokens) in enumerate(zip(self.runs, self.tokens, strict=True)):
            if len(at := live[tokens].nonzero()[:, 0]):
                found[i] = (slice(None), tokens) if len(at) == run.stop - run.start else (at, self.scored[run][at])
        return found

    def entries(self, ids: Tensor) -> dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]]:
        """For each block that holds some of the [N, P] `ids`: their rows and columns in it, and their flat indices."""
        per_token, (block_tokens, block_rows) = ids.shape[1], (self.plan.block_tokens, self.plan.block_rows)
        place = ids[self.scored] - self.options.first_id
        slot, which = ((place >= 0) & (place < self.options.real_rows)).nonzero().unbind(1)
        place = place[slot, which]
        block, order = (slot // block_tokens * len(self.rows) + place // block_rows).sort()
        counts = block.bincount(minlength=len(self.runs) * len(self.rows)).tolist()
        lists = slot % block_tokens, place % block_rows, self.scored[slot] * per_token + which
        pieces = zip(*(x[order].split(counts) for x in lists), strict=True) if counts else ()
        places = itertools.product(range(len(self.runs)), range(len(self.rows)))
        return {at: piece for at, piece, count in zip(places, pieces, counts, strict=True) if count}


def forward(plan: ReferencePlan, inputs: Inputs, options: Options, group: Group, keep: bool) -> tuple[Outputs, Kept]:
    in_vocabulary = (inputs.labels >= 0) & (inputs.labels < options.vocab_size)
    check_on_device((in_vocabulary | (inputs.labels == options.ignore_index)).all(), BAD_LABEL)
    blocks = _Blocks(plan, inputs, options, {}, plan.kept_blocks if keep else 0)
    own = tuple(_scan(blocks, of_teacher) for of_teacher in (False, True)[: len(blocks.heads)])
    local = None
    if group is not None and options.beta in (FORWARD_KL, REVERSE_KL):  # by the chain rule, one all-gather will do
        alone = merge.normalizers_of(
            *(_finish(merge.as_whole_vocabulary(x, inputs, options), inputs, options) for x in own)
        )
        local = torch.cat([torch.stack(alone), _kl_sums(blocks, alone)])
    ranks, rank_local = gather_ranks((tuple(x.shared() for x in own), local), inputs, options, group)
    outputs = []
    for mine, everyone, head in zip(own, ranks, blocks.heads, strict=True):
        finished = None if everyone.sums is None else merge.with_copies(_finish(everyone.sums, inputs, options))
        outputs.append(merge.outputs_of(mine, everyone, finished, *head))
    student, *teacher = outputs
    if not teacher:
        return student, blocks.kept
    whole = merge.normalizers_of(student.stats, teacher[0].stats)
    if rank_local is None:
        kls = merge.sum_over_ranks(gather_ranks(_kl_sums(blocks, whole), inputs, options, group))
    else:
        kls = merge.chain_rule(rank_local, whole, inputs, options)
    return merge.with_teacher(student, teacher[0], kls, inputs, options), blocks.kept


def _scan(blocks: _Blocks, of_teacher: bool) -> ShardStats:
    inputs, options = blocks.heads[of_teacher]
    n, k, new = inputs.token_count, options.top_k, inputs.inv_temperature.new_zeros
    sums, label_logit, labels = (
        merge.sums_of_nothing(inputs.inv_temperature),
        new(n),
        blocks.entries(inputs.labels[:, None]),
    )
    picked, ids = (None, {}) if inputs.ids is None else (new(inputs.ids.shape), blocks.entries(inputs.ids))
    top_logits, top_ids = new(n, k).fill_(-torch.inf), new(n, k, dtype=torch.int32)
    for i, tokens in enumerate(blocks.tokens):
        c = inputs.inv_temperature[tokens]
        parts = new(len(blocks.rows), len(PartialSums._fields), len(c))
        for j, rows in enumerate(blocks.rows):
            x = blocks.logits(i, j, of_teacher)
            if picked is not None and (i, j) in ids:
                row, column, flat = ids[i, j]
                picked.view(-1)[flat] = merge.restore_infinity(x[row, column])
            if k:
                best = _best_columns(x, k)
                best_ids = (best + options.first_id + rows.start).int()
                candidates = [top_logits[tokens], x.gather(1, best)], [top_ids[tokens], best_ids]
                top_logits[tokens], top_ids[tokens] = merge.merge_top(*candidates, k)
            if options.dense:
                _sum_block(x, c[:, None], labels.get((i, j)), label_logit, PartialSums(*parts[j].unbind()), options)
            del x  # before the next block is made
        if blocks.rows:
            sums[:, tokens] = torch.stack(_merge(parts, c))
    PartialSums(*sums).label_logit.copy_(label_logit)
    return ShardStats(sums if options.dense else None, picked, *((top_logits, top_ids) if k else ()))


def _best_columns(x: Tensor, k: int) -> Tensor:
    """Of each row's k greatest, in rising order. Among equals the lower columns win, which topk does not promise."""
    least, width = x.topk(min(k, x.shape[1])).values[:, -1:], x.shape[1]
    rank = (x >= least).float().add_(x > least).sub_(torch.arange(width, dtype=x.dtype, device=x.device) / width)
    return rank.topk(min(k, width), sorted=False).indices.sort().values


def _sum_block(
    x: Tensor, c: Tensor, labels: tuple[Tensor, ...] | None, label_logit: Tensor, out: PartialSums, options: Options
) -> None:
    """Overwrites x. c is 1 / T."""
    if options.mean_logit:
        torch.sum(x, 1, out=out.logit_sum)
    if labels is not None:
        row, column, token = labels
        label_logit[token] = x[row, column]
        x[row, column] = ABSENT
    below = x.sub_(torch.amax(x, 1, out=out.m)[:, None])
    # The entropy needs u and its exponent at once. A GPU has no room for both, and xlogy is slow on a CPU.
    holds_both = options.entropy and x.is_cpu
    u = (below * c if holds_both else below.mul_(c)).exp_()
    torch.sum(u, 1, out=out.s)
    if options.sum_p_squared:
        torch.linalg.vector_norm(u, dim=1, out=out.q).square_()
    if holds_both:
        torch.sum(below.mul_(u), 1, out=out.t)
    elif options.entropy:
        torch.div(u.xlogy_(u).sum(1), c[:, 0], out=out.t)


def _merge(stacked: Tensor, c: Tensor) -> PartialSums:
    """Merges [parts, fields, tokens]."""
    parts = PartialSums(*stacked.unbind(1))
    m = parts.m.amax(0)
    w = ((parts.m - m) * c).exp()
    t = (w * parts.t + w * parts.s * (parts.m - m)).sum(0)
    return PartialSums(
        m, (w * parts.s).sum(0), t, (w * w * parts.q).sum(0), parts.label_logit.sum(0), parts.logit_sum.sum(0)
    )


def _finish(rank_sums: Tensor, inputs: Inputs, options: Options) -> Tensor:
    """From the ranks' stacked PartialSums to the stacked TokenStats."""
    c = inputs.inv_temperature
    sums = _merge(rank_sums, c)
    m, label_logit = sums.m, sums.label_logit
    # The label joins last, so that log1p can keep a log-prob near 0 accurate.
    maximum = torch.maximum(m, label_logit)
    w, label_shift = ((m - maximum) * c).exp(), (label_logit - maximum) * c
    others, own = w * sums.s, label_shift.exp()
    total = others + own
    log_sum = torch.where(label_logit >= m, others.log1p(), total.log())
    weighted = w * sums.t + others * (m - maximum) + own * (label_logit - maximum)
    stats = TokenStats(
        log_probs=(label_shift - log_sum).masked_fill(label_logit == ABSENT, -torch.inf),
        entropy=log_sum - weighted * c / total,
        maximum=maximum,
        log_sum=log_sum,
        sum_p_squared=(w * w * sums.q + own * own) / (total * total),
        label_logit=label_logit,
        mean_logit=(sums.logit_sum / options.vocab_size * c).masked_fill(sums.logit_sum <= ABSENT, -torch.inf),
    )
    return torch.where(inputs.labels != options.ignore_index, torch.stack(stats), 0)


def _kl_sums(blocks: _Blocks, normalizers: Normalizers) -> Tensor:
    """The stacked KLs, over this rank's rows."""
    inputs, options = blocks.heads[0]
    assert options.beta is not None
    total = inputs.inv_temperature.new_zeros(len(KLs._fields), inputs.token_count)
    for i, tokens in enumerate(blocks.tokens):
        c, of_tokens = _as_columns((inputs.inv_temperature, normalizers), tokens)
        for j in range(len(blocks.rows)):
            terms = kl_terms(blocks.logits(i, j), blocks.logits(i, j, of_teacher=True), c, of_tokens, options.beta)
            total[:, tokens] += torch.stack([x.sum(1) for x in terms])
    return total


def _as_columns(vectors: tuple, tokens: Tokens) -> tuple:
    return map_tensors(lambda x: x[tokens, None], vectors)


class _Term(NamedTuple):
    """The logits are a sum of terms x @ w.T: the head's, that of `low_rank`, and the bias's, whose x is 1."""

    x: Tensor
    w: Tensor
    dx: Tensor | None  # fp32
    dw: Tensor | None


def backward(
    plan: ReferencePlan,
    inputs: Inputs,
    options: Options,
    group: Group,
    saved: Saved,
    upstream: Upstream,
    needs: Needs,
    kept: Kept | None,
    dw_buffer: Tensor | None,
) -> Gradients:
    blocks, grad = _Blocks(plan, inputs, options, kept or {}), logit_grad(upstream, saved, inputs, options)
    if plan.tensor_cores and options.dtype == torch.float16:
        grad = fit_fp16(grad, saved)
    sums, terms = _zeroed_gradients(inputs, needs, dw_buffer)
    x_factors = [None if grad.factor is None else fit_fp16_rows(term.x, grad.factor, grad.live) for term in terms]
    pins, live = blocks.entries(grad.pin_ids), blocks.with_gradient(grad.live)
    by_token = [_as_columns((grad.coefficients, grad.divergence), tokens) for tokens in blocks.tokens]

    for j, rows in enumerate(blocks.rows):
        weights = [None if term.dx is None else blocks.operand(term.w[rows], options.dtype) for term in terms]
        dw_sums: dict[int, Tensor] = {}  # fp32, for each term
        for i, (in_block, tokens) in live.items():
            dz = blocks.zeros(i, j) if only_pins(upstream) else _dense_part(blocks, i, j, *by_token[i])
            if (i, j) in pins:
                row, column, flat = pins[i, j]
                dz[row, column] = grad.pin_values.view(-1)[flat]
            dz = dz[in_block].to(options.dtype if plan.tensor_cores else torch.float32)
            if inputs.weight is None and sums.hidden is not None:
                sums.hidden[tokens, rows] = dz.to(sums.hidden.dtype)
            for k, (term, w, factors) in enumerate(zip(terms, weights, x_factors, strict=True)):
                if term.dx is not None and w is not None:
                    term.dx[tokens] += (
                        matmul(dz, w) if grad.factor is None else matmul(dz, w).mul_(grad.factor[tokens, None])
                    )
                if term.dw is not None:
                    x = (
                        term.x[tokens]
                        if factors is None
                        else term.x[tokens].to(options.dtype) * factors[0][tokens, None]
                    )
                    product = matmul(dz.T, blocks.operand(x, options.dtype))
                    dw_sums[k] = product if k not in dw_sums else dw_sums[k].add_(product)
            del dz  # before the next block is made
        for k, total in dw_sums.items():
            dw, factors = terms[k].dw, x_factors[k]
            assert dw is not None
            dw[rows].add_(total if factors is None else total.mul_(factors[1]))
    dh, du = start_reduction(sums[:2], options, group)()
    return sums._replace(hidden=dh, u=du)


def _zeroed_gradients(inputs: Inputs, needs: Needs, dw_buffer: Tensor | None) -> tuple[Gradients, list[_Term]]:
    def zeros(x: Tensor | None, need: bool, dtype: torch.dtype | None = None) -> Tensor | None:
        return x.new_zeros(x.shape, dtype=dtype) if x is not None and need else None

    hidden, u, weight, b, bias = inputs[:5]
    sums = Gradients(
        zeros(hidden, needs.hidden, None if weight is None else torch.float32),  # given logits have one term each
        zeros(u, needs.u, torch.float32),
        zeros(weight, needs.weight) if dw_buffer is None else dw_buffer,
        zeros(b, needs.b),
        zeros(bias, needs.bias),
    )
    terms = [] if weight is None else [_Term(hidden, weight, sums.hidden, sums.weight)]
    if u is not None and b is not None:
        terms.append(_Term(u, b, sums.u, sums.b))
    if bias is not None and sums.bias is not None:
        terms.append(_Term(hidden.new_ones(len(hidden), 1), bias[:, None], None, sums.bias[:, None]))
    return sums, terms


def _dense_part(
    blocks: _Blocks, i: int, j: int, given: Coefficients, divergence: DivergenceCoefficients | None
) -> Tensor:
    """The logit gradient of a block, away from the pins."""
    x, options, extra = blocks.logits(i, j, last_use=True), blocks.options, given.c
    slope = None if options.softcap is None else softcap_slope(x, options.softcap)
    if divergence is not None:
        part = divergence_part(x, blocks.logits(i, j, of_teacher=True, last_use=True), given, divergence, options)
        extra = part if extra is None else part.add_(extra)
    d = x.sub_(given.maximum).mul_(given.inv_temperature).clamp_(MIN_EXPONENT, 0)
    scale = given.a if given.b is None else torch.addcmul(given.a, given.b, d)
    dz = d.exp_().mul_(scale)
    dz = dz if extra is None else dz.add_(extra)
    return dz if slope is None else dz.mul_(slope)

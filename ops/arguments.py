"""Turns the public arguments into checked, flat inputs and options. No collective starts before this is done."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import checks
from .backends.choice import use_fused
from .core.autograd import needs_of
from .core.logit_grad import drop_repeats
from .core.types import Inputs, Options
from .grad_sink import WeightAndGradSink
from .teacher import Teacher, beta_of, check_shared_vocabulary, check_teacher

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-8, 1e30
MAX_TOP_K = 1024
MAX_IDS = 4096


class Call(NamedTuple):
    inputs: Inputs
    options: Options
    wiring: WeightAndGradSink
    support_width: int  # how many leading columns of inputs.ids are the label and its support


def unwired(weight: Tensor) -> WeightAndGradSink:
    """A user's weight, whose gradient goes to autograd."""
    checks.check_tensor("weight", weight, None, None)
    return WeightAndGradSink(weight)


def parse(
    hidden: Tensor,
    wiring: WeightAndGradSink,
    labels: Tensor,
    *,
    temperature: float | Tensor,
    entropy: bool,
    mask: Tensor | None,
    ignore_index: int,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    vocab_size: int | None,
    group: Any,
    sequence_parallel: bool,
    backend: str,
    sum_p_squared: bool,
    score_ids: Tensor | None,
    top_k: int | None,
    support_ids: Tensor | None,
    logit_dtype: torch.dtype | None,
    logsumexp: bool,
    mean_logit: bool,
    skip_mass: float,
    teacher: Teacher | None,
    divergence: str | float,
) -> Call:
    """Takes every option. Their defaults are those of `linear_logprobs`."""
    matrix = wiring.weight
    checks.check_head(hidden, matrix, bias)
    checks.check_no_tangents(hidden=hidden, weight=matrix, bias=bias, temperature=temperature)
    checks.check_no_transform(hidden, matrix, labels)
    checks.check_flag("entropy", entropy)
    checks.check_flag("sum_p_squared", sum_p_squared)
    checks.check_flag("logsumexp", logsumexp)
    checks.check_flag("mean_logit", mean_logit)
    checks.check_skip_mass(skip_mass)
    checks.check_flag("sequence_parallel", sequence_parallel)
    checks.check_choice("backend", backend, checks.BACKENDS)
    checks.check_choice("logit_dtype", logit_dtype, (None, *checks.FLOATS))
    checks.check_integer("ignore_index", ignore_index, -(2**63), 2**63 - 1)
    checks.check_factor("logit_scale", logit_scale)
    if softcap is not None:
        checks.check_factor("softcap", softcap)

    rank, ranks = _place_in(group)
    sequence_parallel = sequence_parallel and ranks > 1
    checks.check_labels(labels, hidden, ranks if sequence_parallel else 1)
    shard_rows = hidden.shape[-1] if matrix is None else matrix.shape[0]
    beta = beta_of(divergence, teacher)
    if teacher is not None:
        check_teacher(teacher, hidden, labels)
        check_shared_vocabulary(teacher, shard_rows, vocab_size, ranks)
    vocab_size = shard_rows * ranks if vocab_size is None else vocab_size
    checks.check_integer("vocab_size", vocab_size, 1, shard_rows * ranks, " (weight's rows, as many on each rank)")
    if top_k is not None:
        checks.check_integer("top_k", top_k, 1, min(MAX_TOP_K, vocab_size), " (the limit, or the vocabulary)")

    inv_temperature = _inv_temperature(temperature, labels)
    flat_labels = _masked_labels(labels, mask, ignore_index)
    id_lists = []
    if support_ids is not None:
        support = _id_list("support_ids", support_ids, labels, flat_labels != ignore_index, vocab_size)
        id_lists.append(_label_and_support(flat_labels, support, ignore_index, vocab_size))
    if score_ids is not None:
        id_lists.append(_id_list("score_ids", score_ids, labels, flat_labels != ignore_index, vocab_size))

    ids = torch.cat(id_lists, 1) if id_lists else None
    inputs = Inputs(_flat(hidden), matrix, bias, flat_labels, inv_temperature, ids)
    if teacher is not None:
        inputs = inputs._replace(
            teacher_hidden=_flat(teacher.hidden), teacher_weight=teacher.weight, teacher_bias=teacher.bias
        )
    is_saved = any(needs_of(inputs))
    inputs = Inputs(*(_usable(x, is_saved) for x in inputs))

    dtype = _matmul_dtype(hidden, matrix)
    teacher_dtype = dtype if teacher is None else _matmul_dtype(teacher.hidden, teacher.weight)
    dense = support_ids is None or entropy or sum_p_squared or logsumexp or mean_logit
    dense = dense or score_ids is not None or top_k is not None or teacher is not None
    options = Options(
        fused=matrix is not None and use_fused(backend, hidden.device),
        dtype=dtype,
        tf32=torch.float32 in (dtype, teacher_dtype) and _tf32_allowed(),
        logit_dtype=None if logit_dtype == torch.float32 else logit_dtype,
        logit_scale=float(logit_scale),
        softcap=None if softcap is None else float(softcap),
        ignore_index=int(ignore_index),
        dense=dense,
        entropy=entropy,
        sum_p_squared=sum_p_squared,
        logsumexp=logsumexp,
        mean_logit=mean_logit,
        top_k=int(top_k or 0),
        skip_mass=float(skip_mass) if dense and is_saved else 0.0,
        beta=beta,
        teacher_dtype=teacher_dtype,
        teacher_logit_scale=1.0 if teacher is None else float(teacher.logit_scale),
        teacher_softcap=None if teacher is None or teacher.softcap is None else float(teacher.softcap),
        vocab_size=int(vocab_size),
        first_id=rank * shard_rows,
        real_rows=max(0, min(shard_rows, int(vocab_size) - rank * shard_rows)),
        sequence_parallel=sequence_parallel,
        reduce_hidden_grad=wiring.reduce_hidden_grad and matrix is not None,
        group=group if ranks > 1 else None,
    )
    if sequence_parallel and not options.reduce_hidden_grad:
        raise ValueError("sequence_parallel=True needs the op to reduce dH. Gather hidden first, and turn it off")
    return Call(inputs, options, wiring, 0 if support_ids is None else id_lists[0].shape[1])


def _flat(hidden: Tensor) -> Tensor:
    return hidden.reshape(-1, hidden.shape[-1])


def _usable(x: Any, is_saved: bool) -> Any:
    """`x`, or where the op cannot use it as it is, a clone, which keeps the graph.

    The kernels read a tensor's memory, which does not hold the values of a collective's pending result, of a lazily
    negated view or of a ZeroTensor. And autograd cannot save a tensor that was made in inference mode.
    """
    if x is None:
        return None
    is_odd = not torch.compiler.is_compiling() and (x.is_neg() or x._is_zerotensor() or (is_saved and x.is_inference()))
    return x.clone() if is_odd or checks.is_pending(x) else x


def _place_in(group: Any) -> tuple[int, int]:
    if group is None:
        return 0, 1
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group must be a torch.distributed process group that this rank belongs to, or None; got {group!r}"
        )
    return dist.get_rank(group), dist.get_world_size(group)


def _matmul_dtype(hidden: Tensor, weight: Tensor | None) -> torch.dtype:
    if weight is None:
        return hidden.dtype
    device = hidden.device.type
    # torch.compile cannot trace the second test.
    has_autocast = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    if has_autocast and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return torch.promote_types(hidden.dtype, weight.dtype)


def _tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


_tf32_allowed._dynamo_marked_constant = True  # type: ignore[attr-defined]  # see use_fused


def _per_token(name: str, value: Tensor, labels: Tensor) -> Tensor:
    """`value` as [N], or as a 0-dim tensor if it has one element, which may then lie on the CPU."""
    checks.check_tensor(name, value, None, None if isinstance(value, Tensor) and value.numel() == 1 else labels)
    if value.is_complex():
        raise TypeError(f"{name} has dtype {value.dtype}. Convert it to a real one")
    checks.check_broadcast(name, value, labels)
    if value.numel() == 1 and value.is_cpu and not labels.is_cpu:
        # The product reads the number now, without waiting for the device. An asynchronous copy would read it later.
        return labels.new_ones((), dtype=value.dtype) * value.reshape(())
    if value.numel() == 1:
        return value.reshape(()).to(labels.device)
    return value.expand(labels.shape).reshape(-1)


def _inv_temperature(temperature: float | Tensor, labels: Tensor) -> Tensor:
    n = labels.numel()
    if not isinstance(temperature, Tensor):
        checks.check_positive("temperature", temperature)
        value = 1 / min(max(float(temperature), MIN_TEMPERATURE), MAX_TEMPERATURE)
        return torch.full((n,), value, dtype=torch.float32, device=labels.device)
    if temperature.requires_grad:
        raise ValueError("temperature requires grad, but logitless computes none for it. Pass temperature.detach()")
    clamped = _per_token("temperature", temperature, labels).float().clamp(MIN_TEMPERATURE, MAX_TEMPERATURE)
    return clamped.reciprocal().expand(n).contiguous()


def _masked_labels(labels: Tensor, mask: Tensor | None, ignore_index: int) -> Tensor:
    flat = labels.reshape(-1).long().contiguous()
    return flat if mask is None else torch.where(_per_token("mask", mask, labels).bool(), flat, ignore_index)


def _id_list(name: str, ids: Tensor, labels: Tensor, scored: Tensor, vocab_size: int) -> Tensor:
    checks.check_id_list(name, ids, labels, MAX_IDS)
    ids = torch.where(scored[:, None], ids.reshape(-1, ids.shape[-1]).long(), -1).contiguous()
    message = f"{name}: an id is outside the vocabulary. Use ids in [0, vocab_size), and -1 as padding"
    checks.check_on_device(((ids >= -1) & (ids < vocab_size)).all(), message)
    return ids


def _label_and_support(labels: Tensor, support: Tensor, ignore_index: int, vocab_size: int) -> Tensor:
    """The label, then each other id of its support once."""
    unscored = labels == ignore_index
    checks.check_on_device((unscored | ((labels >= 0) & (labels < vocab_size))).all(), checks.BAD_LABEL)
    label = torch.where(unscored, -1, labels)[:, None]
    others = drop_repeats(support.sort(dim=1).values)
    return torch.cat([label, torch.where(others == label, -1, others)], 1)

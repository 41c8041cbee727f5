"""Turns the public arguments into checked, flat inputs and options. No collective starts before this is done."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import checks
from .dtensors import as_local_call, is_split_by_rows
from .grad_sink import WeightAndGradSink
from .logit_grad import drop_repeats
from .plan import use_fused
from .teacher import beta_of, check_shared_vocabulary, check_teacher
from .torch_private import constant_when_traced, is_zero_tensor
from .types import Group, Inputs, Needs, Options

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-8, 1e30
MAX_TOP_K = 1024
MAX_IDS = 4096


class Call(NamedTuple):
    inputs: Inputs
    options: Options
    needs: Needs
    group: Group  # of two or more ranks, or None
    sink: WeightAndGradSink
    shape: torch.Size  # of the tokens
    has_labels: bool  # without them, each token has the label 0
    support_width: int  # how many leading columns of inputs.ids are the label and its support


def without_sink(weight: Tensor) -> WeightAndGradSink:
    """A user's weight, whose gradient goes to autograd."""
    if not isinstance(weight, Tensor):
        checks.check_tensor("weight", weight, None, None)
    return WeightAndGradSink(weight)


def parse(hidden: Tensor, sink: WeightAndGradSink, labels: Tensor | None, given: dict[str, Any]) -> Call:
    """`given` has every option of `linear_logprobs`, and may be changed."""
    weight, shard_rows = sink.weight, None
    if is_split_by_rows(weight):
        hidden, weight, labels, shard_rows = as_local_call(hidden, weight, labels, given)
    bias, low_rank, teacher, temperature = given["bias"], given["low_rank"], given["teacher"], given["temperature"]
    checks.check_head(hidden, weight, bias, "", shard_rows is not None)
    u = b = None
    if low_rank is not None:
        checks.check_low_rank(low_rank, hidden, weight)
        u, b = low_rank
    checks.check_no_tangents(hidden=hidden, weight=weight, bias=bias, temperature=temperature, u=u, b=b)
    checks.check_no_transform(hidden, weight, labels)
    _check_settings(given)

    group, rank, ranks = _place_in(given["group"])
    sequence_ranks, has_labels = ranks if given["sequence_parallel"] else 1, labels is not None
    if labels is None:
        labels = _any_labels(hidden, sequence_ranks, given)
    checks.check_labels(labels, hidden, sequence_ranks)
    local_rows = hidden.shape[-1] if weight is None else weight.shape[0]
    beta, vocab_size, top_k = beta_of(given["divergence"], teacher), given["vocab_size"], given["top_k"]
    if teacher is not None:
        check_teacher(teacher, hidden, labels, shard_rows is not None)
        check_shared_vocabulary(teacher, local_rows, vocab_size, ranks)
    shard_rows = local_rows if shard_rows is None else shard_rows
    if vocab_size is None:
        vocab_size = shard_rows * ranks
    else:
        checks.check_integer("vocab_size", vocab_size, 1, shard_rows * ranks, " (weight's rows, as many on each rank)")
    if top_k is not None:
        checks.check_integer("top_k", top_k, 1, min(MAX_TOP_K, vocab_size), " (the limit, or the vocabulary)")

    ignore_index = given["ignore_index"] if has_labels else -1
    inv_temperature = _inv_temperature(temperature, labels)
    flat_labels = _masked_labels(labels, given["mask"], ignore_index)
    support_ids, score_ids, id_lists = given["support_ids"], given["score_ids"], []
    if support_ids is not None:
        support = _id_list("support_ids", support_ids, labels, flat_labels != ignore_index, vocab_size)
        id_lists.append(_label_and_support(flat_labels, support, ignore_index, vocab_size))
    if score_ids is not None:
        id_lists.append(_id_list("score_ids", score_ids, labels, flat_labels != ignore_index, vocab_size))

    leaves = [_flat(hidden), None if u is None else _flat(u), weight, b, bias]
    needs = Needs(*[x is not None and x.requires_grad for x in leaves]) if torch.is_grad_enabled() else Needs()
    tensors = [*leaves, flat_labels, inv_temperature, torch.cat(id_lists, 1) if id_lists else None]
    if teacher is not None:
        tensors += _flat(teacher.hidden), teacher.weight, teacher.bias
    is_saved, is_traced = any(needs), torch.compiler.is_compiling()
    inputs = Inputs(*[None if x is None else _usable(x, is_saved, is_traced) for x in tensors])  # type: ignore[arg-type]

    dtype = _matmul_dtype(hidden, weight)
    teacher_dtype = dtype if teacher is None else _matmul_dtype(teacher.hidden, teacher.weight)
    dense = support_ids is None or any(given[name] for name in _DENSE_FLAGS)
    dense = dense or score_ids is not None or top_k is not None or teacher is not None
    fused = weight is not None and use_fused(given["backend"], hidden.device)
    logit_dtype, softcap, budget = given["logit_dtype"], given["softcap"], given["memory_budget"]
    options = Options(
        fused=fused,
        dtype=dtype,
        fast_fp32=torch.float32 in (dtype, teacher_dtype) and _allows_fast_fp32(),
        logit_dtype=None if logit_dtype == torch.float32 else logit_dtype,
        logit_scale=float(given["logit_scale"]),
        softcap=None if softcap is None else float(softcap),
        ignore_index=int(ignore_index),
        dense=dense,
        entropy=given["entropy"],
        sum_p_squared=given["sum_p_squared"],
        logsumexp=given["logsumexp"],
        mean_logit=given["mean_logit"],
        top_k=int(top_k or 0),
        skip_mass=float(given["skip_mass"]) if fused and dense and is_saved else 0.0,
        tolerance=float(given["tolerance"]),
        memory_budget=None if budget is None else int(budget),
        beta=beta,
        teacher_dtype=teacher_dtype,
        teacher_logit_scale=1.0 if teacher is None else float(teacher.logit_scale),
        teacher_softcap=None if teacher is None or teacher.softcap is None else float(teacher.softcap),
        vocab_size=int(vocab_size),
        ranks=ranks,
        shard_rows=shard_rows,
        first_id=rank * shard_rows,
        real_rows=max(0, min(shard_rows, int(vocab_size) - rank * shard_rows)),
        sequence_parallel=sequence_ranks > 1,
        reduces=ranks > 1 and sink.reduce_hidden_grad and weight is not None,
    )
    if options.sequence_parallel and not options.reduces:
        raise ValueError("sequence_parallel=True needs the op to reduce dH. Gather hidden first, and turn it off")
    support_width = 0 if support_ids is None else id_lists[0].shape[1]
    return Call(inputs, options, needs, group, sink, labels.shape, has_labels, support_width)


_DENSE_FLAGS = ("entropy", "sum_p_squared", "logsumexp", "mean_logit")


def _check_settings(given: dict[str, Any]) -> None:
    """Those whose valid values do not depend on the tensors."""
    for name in (*_DENSE_FLAGS, "sequence_parallel"):
        checks.check_flag(name, given[name])
    checks.check_skip_mass(given["skip_mass"])
    checks.check_tolerance(given["tolerance"])
    checks.check_memory_budget(given["memory_budget"])
    checks.check_choice("backend", given["backend"], checks.BACKENDS)
    checks.check_choice("logit_dtype", given["logit_dtype"], (None, *checks.FLOATS))
    checks.check_integer("ignore_index", given["ignore_index"], -(2**63), 2**63 - 1)
    checks.check_factor("logit_scale", given["logit_scale"])
    if given["softcap"] is not None:
        checks.check_factor("softcap", given["softcap"])


def _any_labels(hidden: Tensor, sequence_ranks: int, given: dict[str, Any]) -> Tensor:
    if given["support_ids"] is not None:
        raise ValueError("support_ids renormalizes the label's log-probability, but labels is None")
    shape = [size * sequence_ranks if i == 0 else size for i, size in enumerate(hidden.shape[:-1])]
    return torch.zeros(shape, dtype=torch.long, device=hidden.device)


def _flat(hidden: Tensor) -> Tensor:
    return hidden if hidden.dim() == 2 else hidden.reshape(-1, hidden.shape[-1])


def _usable(x: Tensor, is_saved: bool, is_traced: bool) -> Tensor:
    """`x`, or where the op cannot use it as it is, a clone, which keeps the graph.

    The kernels read a tensor's memory, which does not hold the values of a collective's pending result, of a lazily
    negated view or of a ZeroTensor. And autograd cannot save a tensor that was made in inference mode.
    """
    is_odd = not is_traced and (x.is_neg() or is_zero_tensor(x) or (is_saved and x.is_inference()))
    return x.clone() if is_odd or checks.is_pending(x) else x


def _place_in(group: Any) -> tuple[Group, int, int]:
    """The group unless it has one rank, this rank, and the number of ranks."""
    if group is None:
        return None, 0, 1
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group must be a torch.distributed process group that this rank belongs to, or None; got {group!r}"
        )
    ranks = dist.get_world_size(group)
    return group if ranks > 1 else None, dist.get_rank(group), ranks


def _matmul_dtype(hidden: Tensor, weight: Tensor | None) -> torch.dtype:
    if weight is None:
        return hidden.dtype
    device = hidden.device.type
    # torch.compile cannot trace the second test.
    has_autocast = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    if has_autocast and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return hidden.dtype if hidden.dtype == weight.dtype else torch.promote_types(hidden.dtype, weight.dtype)


@constant_when_traced
def _allows_fast_fp32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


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
    return (value if value.shape == labels.shape else value.expand(labels.shape)).reshape(-1)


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
    flat = (labels if labels.dim() == 1 else labels.reshape(-1)).long().contiguous()
    if mask is not None:
        return torch.where(_per_token("mask", mask, labels).bool(), flat, ignore_index)
    # Shifted labels start at an odd address. Each kernel would make an aligned copy of its own.
    return flat if torch.compiler.is_compiling() or flat.storage_offset() % 2 == 0 else flat.clone()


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

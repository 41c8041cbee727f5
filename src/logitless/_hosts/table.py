"""The table of the operations that a stand-in understands.

A handler takes the operation's arguments, with a `Virtual` for each stand-in, and returns one of

    a Virtual, or a tuple of them     the result is a stand-in too
    a tensor, or a tuple of them      the answer, from the op
    None                              not understood after all, so the real logits are computed

So does a call that does not fit the handler's signature. Bad arguments give None too, and then torch's own error.
"""

import inspect
import math
import numbers
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from logitless import LogProbs
from logitless.ops.arguments import MAX_IDS, MAX_TOP_K
from logitless.ops.checks import FLOATS, check_on_device
from logitless.ops.dtensors import is_dtensor

from .graph import calling_frame
from .transform import Transform
from .virtual import Form, Layout, Memory, Values, Virtual

Handler = TypeVar("Handler", bound=Callable[..., Any])

_TABLE: dict[str, Callable[..., Any]] = {}
_TAKE_TWO = {"mul", "multiply", "add"}  # these commute, and both operands may be stand-ins
_FLOATS = (*FLOATS, torch.float64)


def identify(function: Any) -> tuple[Any, str]:
    """The function to run on real logits, and its name. Only torch's own functions have names that the table knows."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        return function, f"{attribute} =" if name == "__set__" else ".grad" if attribute == "grad" else attribute
    if _is_torchs_own(function):
        return function, name
    # torch.nn.functional hands over whatever now has the running function's name, which may be a wrapper of it.
    frame = calling_frame()
    code = frame.f_code
    if frame.f_globals is vars(torch.nn.functional) and frame.f_globals.get(code.co_name) is function:
        return FunctionType(code, frame.f_globals), code.co_name
    return function, f"{getattr(function, '__module__', None) or 'torch'}.{name}"


@lru_cache(maxsize=1024)
def _is_torchs_own(function: Any) -> bool:
    if isinstance(function, FunctionType):
        modules = ("torch._tensor", "torch.functional", "torch.nn.functional", "torch.autograd")
        return function.__globals__.get("__name__") in (*modules, "torch.distributed.tensor._api")
    name = getattr(function, "__name__", "")
    return any(
        getattr(owner, name, None) is function for owner in (torch._C.TensorBase, torch._C._VariableFunctions, torch)
    )


def apply(name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    """What the handler of the operation `name` returns, or None if there is none for these arguments."""
    if name not in _TABLE:
        return None
    if not args and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
    if name in _TAKE_TWO and len(args) == 2 and not isinstance(args[0], Virtual):
        args = args[::-1]
    others = [value for value in (*args[1:], *kwargs.values()) if isinstance(value, Virtual)]
    if not args or not isinstance(args[0], Virtual) or others and name not in _TAKE_TWO:
        return None
    return _TABLE[name](*args, **kwargs) if _fits(name, len(args), *kwargs) else None


@lru_cache(maxsize=1024)
def _fits(name: str, positional_count: int, *keywords: str) -> bool:
    try:
        inspect.signature(_TABLE[name]).bind(*range(positional_count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _understands(*names: str, by_name: bool = False) -> Callable[[Handler], Handler]:
    """With `by_name`, the handler's first argument is the operation's name."""

    def register(handler: Handler) -> Handler:
        for name in names:
            _TABLE[name] = partial(handler, name) if by_name else handler
        return handler

    return register


# The tokens' dimensions


@_understands(
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "narrow", "select"),
    *("transpose", "t", "permute", "movedim", "swapaxes"),
    *("split", "split_with_sizes", "chunk", "tensor_split", "unbind"),
    by_name=True,
)
def _rearrange(name: str, x: Virtual, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, Tensor | torch.dtype) for value in (*args, *kwargs.values())):
        return None
    try:
        meta = getattr(x.meta, name)(*args, **kwargs)
    except RuntimeError:  # a view may yet fit the real result of a softmax, which is contiguous
        return None
    if meta is x.meta:
        return x
    if isinstance(meta, tuple):
        pieces = tuple(map(x.view, meta))
        return None if None in pieces else pieces
    if meta.untyped_storage() is x.meta.untyped_storage():
        return x.view(meta)
    copy = x.copy(x.meta.contiguous())
    return copy and copy.view(copy.meta.view(meta.shape))


@_understands("__getitem__")
def _index(x: Virtual, key: Any) -> Virtual | None:
    if key is Ellipsis:  # logits[...] is the way to ask for the real ones
        return None
    key = tuple(map(_as_index, key if isinstance(key, tuple) else (key,)))
    if any(part is NotImplemented for part in key):
        return None
    tensors = [part for part in key if isinstance(part, Tensor)]
    if not tensors:
        return x.view(x.meta[key])
    # Drop a last index that leaves the vocabulary as it is.
    used = sum(_dimensions_used(part) for part in key)
    has_ellipsis = any(part is Ellipsis for part in key)
    if has_ellipsis and key[-1] is not Ellipsis or used >= x.meta.ndim:
        if not (isinstance(key[-1], slice) and key[-1] == slice(None)):
            return None
        key = key[:-1]
    return _take(x, lambda index: index[key], may_repeat=any(part.dtype != torch.bool for part in tensors))


@_understands("index_select")
def _index_select(x: Virtual, dim: int, index: Tensor) -> Virtual | None:
    if x.is_vocabulary(dim) or not _is_plain(index):
        return None
    return _take(x, lambda tokens: tokens.index_select(dim + (dim < 0), index), may_repeat=True)


def _take(x: Virtual, choose: Callable[[Tensor], Tensor], may_repeat: bool) -> Virtual | None:
    if not x.is_vocabulary(-1) or x.layout not in (Layout.WHOLE, Layout.SHARD):
        return None
    index = choose(x.token_index().to(x.device))
    return x.take(index.to(x.values.head.hidden.device), may_repeat) if index.is_contiguous() else None


def _as_index(part: Any) -> Any:
    if isinstance(part, list) and part and all(isinstance(item, int) for item in part):
        return torch.tensor(part, device="cpu")
    if isinstance(part, Tensor):
        if not _is_plain(part) or part.dtype not in (torch.bool, torch.int32, torch.int64):
            return NotImplemented
        return part if part.ndim else NotImplemented if part.dtype == torch.bool else int(part)
    if isinstance(part, numbers.Integral) and not isinstance(part, bool):
        return operator.index(part)
    return part if part is None or part is Ellipsis or isinstance(part, slice) else NotImplemented


def _dimensions_used(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.ndim
    return int(part is not None and part is not Ellipsis)


# The values


@_understands("to", "float", "double", "half", "bfloat16", "type", "type_as", "cuda", by_name=True)
def _cast(name: str, x: Virtual, /, *args: Any, **kwargs: Any) -> Any:
    if "memory_format" in kwargs:
        return None
    before = x.empty()
    after = getattr(before, name)(*args, **kwargs)
    if not isinstance(after, Tensor):  # type() is the type's name
        return after
    if after is before:
        return x
    is_stored = x.detached and after.is_cpu and not before.is_cpu
    if after.dtype not in _FLOATS or after.is_meta or is_stored:
        return None
    copy = x.copy(x.meta.to(after.dtype, copy=True))
    return copy and replace(copy, device=after.device)


@_understands("clone")
def _clone(x: Virtual) -> Virtual | None:
    """A detached copy is made to be kept, maybe past a change of the weights, so it is computed now."""
    return None if x.detached else x.copy()


@_understands("detach", "data")
def _detach(x: Virtual) -> Virtual:
    return replace(x, requires_grad=False, detached=True)


@_understands("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", by_name=True)
def _new(name: str, x: Virtual, /, *args: Any, **kwargs: Any) -> Tensor | None:
    return None if _stands_for_dtensor(x) else getattr(x.empty(), name)(*args, **kwargs)


@_understands("mul", "multiply")
def _mul(x: Virtual, other: Any) -> Virtual | None:
    return _product(x, other) if isinstance(other, Virtual) else _scaled(x, other, divides=False)


@_understands("div", "divide", "true_divide")
def _div(x: Virtual, other: Any) -> Virtual | None:
    return _scaled(x, other, divides=True)


@_understands("mul_", "div_", "__imul__", "__itruediv__", "__idiv__", by_name=True)
def _scale_in_place(name: str, x: Virtual, other: Any) -> Virtual | None:
    memory = x.memory
    is_split_dtensor = x.values.head.mesh is not None and x.layout in (Layout.SHARD, Layout.DTENSOR_SHARD)
    if x.is_differentiated != memory.requires_grad or x.width != memory.pitch or is_split_dtensor:
        return None
    values = _times(x, other, divides="div" in name, per_token=math.prod(x.token_shape) < memory.rows.count)
    if values is None:
        return None
    memory.values = values
    return x


def _scaled(x: Virtual, other: Any, divides: bool) -> Virtual | None:
    values = _times(x, other, divides)
    if values is None:
        return None
    dtype = torch.result_type(x.meta, other) if isinstance(other, Tensor) else x.meta.dtype
    return x.copy(x.meta.to(dtype, copy=True), transform=values.transform, scale=values.scale)


def _times(x: Virtual, other: Any, divides: bool, per_token: bool = False) -> Values | None:
    """The values of `x` times, or divided by, a positive number or a tensor with one for each token."""
    values, tokens_device = x.values, x.values.head.hidden.device
    if values.form is not Form.LOGITS:
        return None
    if _is_scale(x, other) and other.is_cpu and other.ndim == 0:
        other = float(other)
    if isinstance(other, numbers.Real):
        if not 1e-30 < float(other) < 1e30:
            return None
        number = 1 / float(other) if divides else float(other)
        if not per_token:
            return replace(values, transform=values.transform.times(number))
        factor = torch.full(x.token_shape, number, dtype=torch.float32, device=tokens_device)
    elif _is_scale(x, other):
        factor = other.float().to(tokens_device).expand(x.meta.shape).select(x.axis, 0)
        factor = 1 / factor if divides else factor.clone()
    else:
        return None
    scale = x.tokens().spread(factor, fill=1)
    return replace(values, scale=scale if values.scale is None else values.scale * scale)


def _is_scale(x: Virtual, other: Any) -> bool:
    if not _is_plain(other) or other.dtype not in _FLOATS or other.requires_grad or other.ndim > x.meta.ndim:
        return False
    if _stands_for_dtensor(x) or other.device != x.device and not (other.is_cpu and other.ndim == 0):
        return False
    sizes = (1,) * (x.meta.ndim - other.ndim) + other.shape
    if sizes[x.axis] != 1 or any(n not in (1, m) for n, m in zip(sizes, x.meta.shape, strict=True)):
        return False
    return not other.is_cpu or bool(((other > 1e-8) & (other < 1e8)).all())  # elsewhere that would wait for the device


@_understands("tanh")
def _tanh(x: Virtual) -> Virtual | None:
    values = x.values
    if values.form is not Form.LOGITS or values.transform.outer is not None or values.scale is not None:
        return None
    return x.copy(transform=Transform(values.transform.inner, 1.0))


@_understands("add")
def _add_adapter(x: Virtual, other: Any) -> Virtual | None:
    """The sum of a head's logits and those of a low-rank adapter on it, such as LoRA."""
    if not isinstance(other, Virtual) or other.layout is not x.layout or other.meta.shape != x.meta.shape:
        return None
    base, adapter = sorted((x, other), key=lambda term: -term.values.head.hidden.shape[-1])
    for term in (base, adapter):
        head, values = term.values.head, term.values
        is_linear = values.form is Form.LOGITS and values.transform.outer is None and values.scale is None
        is_as_made = term.meta.shape == head.logits_shape and term.is_vocabulary(-1) and term.tokens().index is None
        has_gradient = any(tensor.requires_grad for tensor in head.tensors.values())
        if not (is_linear and is_as_made and term.requires_grad == has_gradient and term.device == head.hidden.device):
            return None
    with torch.set_grad_enabled(adapter.is_differentiated):
        ratio = adapter.values.transform.inner / base.values.transform.inner
        both = base.values.head.with_adapter(adapter.values.head, ratio)
    if both is None:
        return None
    total = Virtual.of_head(x.passes, both, torch.promote_types(x.meta.dtype, other.meta.dtype))
    total.memory.values = replace(total.values, transform=base.values.transform)
    total.memory.requires_grad = total.is_differentiated
    return replace(total, layout=x.layout, requires_grad=total.is_differentiated)


# Functions over the vocabulary whose result is as large as the logits


@_understands("log_softmax", "softmax", by_name=True)
def _normalize(name: str, x: Virtual, dim: Any, dtype: Any = None, *, _stacklevel: int = 3) -> Virtual | None:
    if not _spans_vocabulary(x, dim, Form.LOGITS, Form.LOG_PROBS) or x.values.sign < 0:
        return None
    dtype = getattr(x.empty(), name)(-1, dtype=dtype).dtype  # autocast may raise it
    form = Form.PROBS if name == "softmax" else Form.LOG_PROBS
    return x.copy(torch.empty(x.meta.shape, dtype=dtype, device="meta") if x.is_vocabulary(-1) else None, form=form)


@_understands("exp")
def _exp(x: Virtual) -> Virtual | None:
    if x.values.form is not Form.LOG_PROBS or x.values.sign < 0:
        return None
    return x.copy(x.meta.to(x.empty().exp().dtype, copy=True), form=Form.PROBS)


@_understands("neg", "__neg__")
def _neg(x: Virtual) -> Virtual | None:
    return None if x.values.form is Form.LOGITS else x.copy(sign=-x.values.sign)


def _product(x: Virtual, other: Virtual) -> Virtual | None:
    """p·z or p·log p, on the way to the entropy."""
    forms = {x.values.form, other.values.form}
    if forms not in ({Form.PROBS, Form.LOGITS}, {Form.PROBS, Form.LOG_PROBS}):
        return None
    if not x.values.has_logits_of(other.values) or x.is_differentiated != other.is_differentiated:
        return None
    if (x.meta.shape, x.axis, x.device, x.layout) != (other.meta.shape, other.axis, other.device, other.layout):
        return None
    if x.arrangement != other.arrangement:
        return None
    form = Form.PROBS_TIMES_LOGITS if Form.LOGITS in forms else Form.PROBS_TIMES_LOG_PROBS
    meta = x.meta.to(torch.promote_types(x.meta.dtype, other.meta.dtype), copy=True)
    return x.copy(meta, form=form, sign=x.values.sign * other.values.sign)


# Questions over the vocabulary. Where the logits exist already, only log-probs still come from the op: RL compares
# them with those of a pass that may have made no logits.


@_understands("cross_entropy", "nll_loss", by_name=True)
def _cross_entropy(
    name: str,
    x: Virtual,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    forms = (Form.LOG_PROBS,) if name == "nll_loss" else (Form.LOGITS, Form.LOG_PROBS)
    if not _can_ask(x, min(1, x.meta.ndim - 1), *forms) or x.values.sign < 0:
        return None
    if (size_average, reduce) != (None, None) or reduction not in ("none", "sum", "mean"):
        return None
    if not isinstance(ignore_index, numbers.Integral):
        return None
    if (labels := _ids(x, target, x.token_shape)) is None or x.passes.logits_exist and reduction != "none":
        return None
    fits = weight is None or _is_plain(weight) and weight.shape == (x.width,) and not weight.requires_grad
    if not fits or not 0 <= label_smoothing <= (1 if weight is None else 0):
        return None

    is_raised = torch.is_autocast_enabled(x.device.type) and x.meta.dtype != torch.float64
    dtype = torch.float32 if is_raised else x.meta.dtype
    if weight is None and not label_smoothing and reduction != "none":
        total = x.passes.log_likelihood(x, labels, ignore_index)
        return _answer(x, -total if reduction == "sum" else total / -(labels != ignore_index).sum(), dtype, is_new=True)

    scored = labels != ignore_index
    weights = scored.float() if weight is None else weight.float()[torch.where(scored, labels, 0)] * scored
    wanted = {"logsumexp": True, "mean_logit": True} if label_smoothing else {}

    def losses(out: Any) -> Tensor:
        if not label_smoothing:
            return -out.log_probs
        return (label_smoothing - 1) * out.log_probs + label_smoothing * (out.logsumexp - out.mean_logit)

    if reduction == "none":
        loss = torch.where(scored, weights * losses(x.passes.score(x, labels, ignore_index, **wanted)), 0)
    else:
        loss = x.passes.weighted_sum(x, labels, ignore_index, weights, losses, **wanted)
        loss = loss / weights.sum() if reduction == "mean" else loss
    return _answer(x, loss, dtype)


@_understands("gather")
def _gather(x: Virtual, dim: Any, index: Any, *, sparse_grad: bool = False) -> Tensor | None:
    if sparse_grad or not _can_ask(x, dim, Form.LOGITS, Form.LOG_PROBS, Form.PROBS):
        return None
    if not isinstance(index, Tensor) or index.ndim != x.meta.ndim or not 1 <= index.shape[x.axis] <= MAX_IDS:
        return None
    ids = _ids(x, index, (*x.token_shape[: x.axis], index.shape[x.axis], *x.token_shape[x.axis :]))
    return None if ids is None else _answer(x, _entries_at(x, ids.movedim(x.axis, -1)).movedim(-1, x.axis))


@_understands("logsumexp")
def _logsumexp(x: Virtual, dim: Any, keepdim: bool = False) -> Tensor | None:
    if not _can_ask(x, dim, Form.LOGITS):
        return None
    out: Any = x.passes.statistics(x, logsumexp=True)
    return _answer(x, out.logsumexp.unsqueeze(x.axis) if keepdim else out.logsumexp, _exp_dtype(x))


@_understands("sum", "nansum", "mean", by_name=True)
def _sum(name: str, x: Virtual, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor | None:
    """Over the vocabulary, or over everything."""
    form = x.values.form
    if form is Form.PROBS or not _can_ask(x, x.axis if dim is None else dim, form) or x.passes.logits_exist:
        return None
    if dtype not in (None, *_FLOATS) or dim is None and keepdim:
        return None
    if form in (Form.LOGITS, Form.LOG_PROBS):
        if name == "nansum":  # it drops single entries, where one NaN spoils the op's whole row
            return None
        wanted = {"mean_logit": True} | ({"logsumexp": True} if form is Form.LOG_PROBS else {})
        out: Any = x.passes.statistics(x, **wanted)
        sums = x.width * (out.mean_logit - out.logsumexp if form is Form.LOG_PROBS else out.mean_logit)
    else:
        wanted = {"entropy": True} | ({"logsumexp": True} if form is Form.PROBS_TIMES_LOGITS else {})
        out = x.passes.statistics(x, **wanted)
        sums = out.logsumexp - out.entropy if form is Form.PROBS_TIMES_LOGITS else -out.entropy
    sums = (sums * (x.values.sign / x.width if name == "mean" else x.values.sign)).unsqueeze(x.axis)
    result = getattr(sums, name)() if dim is None else getattr(sums, name)(x.axis, keepdim)
    return _answer(x, result, getattr(x.empty(), name)(-1, dtype=dtype).dtype)


@_understands("argmax")
def _argmax(x: Virtual, dim: Any, keepdim: bool = False) -> Tensor | None:
    if not _can_rank(x, dim, 1):
        return None
    ids = _top_ids(x, x.passes.statistics(x, top_k=1), 1)
    return _answer(x, ids.movedim(-1, x.axis) if keepdim else ids[..., 0], torch.int64)


@_understands("topk")
def _topk(x: Virtual, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not (largest and sorted and _can_rank(x, dim, k)):
        return None
    out: Any = x.passes.statistics(x, top_k=k, logsumexp=True)
    ids = _top_ids(x, out, k)
    # The op's top log-probs have no gradient, which takes a second pass.
    values = _entries_at(x, ids) if x.is_differentiated else _entries(x, out.top_log_probs[..., :k], out)
    answers = _answer(x, values.movedim(-1, x.axis)), _answer(x, ids.movedim(-1, x.axis), torch.int64)
    return torch.return_types.topk(answers)


@_understands("max")
def _max(x: Virtual, dim: Any, keepdim: bool = False) -> Any:
    top = _topk(x, 1, dim)
    return top and torch.return_types.max(top if keepdim else (top[0].squeeze(x.axis), top[1].squeeze(x.axis)))


def _spans_vocabulary(x: Virtual, dim: Any, *forms: Form) -> bool:
    """On a rank's own shard an operation means that shard alone, which the op does not compute."""
    return x.is_vocabulary(dim) and x.values.form in forms and x.layout is not Layout.SHARD


def _can_ask(x: Virtual, dim: Any, *forms: Form) -> bool:
    return _spans_vocabulary(x, dim, *forms) and not (x.passes.hooked or x.passes.exposed)


def _can_rank(x: Virtual, dim: Any, k: Any) -> bool:
    fits = type(k) is int and 1 <= k <= min(MAX_TOP_K, x.width) and x.values.sign > 0 and not x.passes.logits_exist
    return fits and _can_ask(x, dim, Form.LOGITS, Form.LOG_PROBS, Form.PROBS)


def _top_ids(x: Virtual, out: Any, k: int) -> Tensor:
    ids = out.top_ids[..., :k]
    if x.values.scale is None:
        return ids
    all_equal = x.tokens().pick(x.values.scale).to(x.device) == 0  # the op ranks the logits before this scale
    return torch.where(all_equal[..., None], torch.arange(k, device=x.device), ids)


def _entries_at(x: Virtual, ids: Tensor) -> Tensor:
    """`ids` and the result are [*tokens, K]."""
    wanted: dict[str, Any] = {"logsumexp": True} if x.values.form is Form.LOGITS else {}
    if ids.shape[-1] == 1:
        out = x.passes.score(x, ids[..., 0], **wanted)
        return _entries(x, out.log_probs[..., None], out)
    check_on_device((ids >= 0).all(), "an index into the vocabulary is negative")
    out = x.passes.score(x, ids[..., 0], score_ids=ids, **wanted)
    return _entries(x, out.scores, out)


def _entries(x: Virtual, log_probs: Any, out: LogProbs) -> Tensor:
    if x.values.form is Form.LOGITS:
        return log_probs + out.logsumexp[..., None]  # type: ignore[index]
    return x.values.sign * (log_probs.exp() if x.values.form is Form.PROBS else log_probs)


def _ids(x: Virtual, ids: Any, shape: tuple[int, ...]) -> Tensor | None:
    if _stands_for_dtensor(x) and is_dtensor(ids) and all(place.is_replicate() for place in ids.placements):
        ids = ids.to_local()
    return ids if _is_plain(ids) and (ids.dtype, ids.shape, ids.device) == (torch.int64, shape, x.device) else None


def _exp_dtype(x: Virtual) -> torch.dtype:
    return x.empty().logsumexp(-1).dtype if torch.is_autocast_enabled(x.device.type) else x.meta.dtype


def _answer(x: Virtual, result: Tensor, dtype: torch.dtype | None = None, is_new: bool = False) -> Tensor:
    """A new tensor, since the caller may change it in place and a pass serves several questions."""
    result = result if x.is_differentiated else result.detach()
    result = result.to(dtype or x.meta.dtype, memory_format=torch.contiguous_format, copy=not is_new)
    if not _stands_for_dtensor(x):
        return result
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(result, x.values.head.mesh, run_check=False)


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested


# The methods of a tensor-parallel head's DTensor logits


def _stands_for_dtensor(x: Virtual) -> bool:
    return x.layout in (Layout.DTENSOR_WHOLE, Layout.DTENSOR_SHARD)


@_understands("redistribute")
def _redistribute(x: Virtual, device_mesh: Any = None, placements: Any = None, *, async_op: bool = False) -> Any:
    if device_mesh not in (None, x.values.head.mesh) or placements is None or len(placements) != 1:
        return None
    (place,) = placements
    if x.layout is Layout.DTENSOR_SHARD and place.is_replicate():
        copy = x.copy(x.meta.clone(memory_format=torch.contiguous_format))
        return copy and replace(copy, layout=Layout.DTENSOR_WHOLE)
    stays_split = x.layout is Layout.DTENSOR_SHARD and place.is_shard() and x.is_vocabulary(place.dim)
    return x.view(x.meta) if stays_split or place.is_replicate() else None


@_understands("to_local")
def _to_local(x: Virtual) -> Virtual | None:
    if x.layout is Layout.DTENSOR_WHOLE:
        return replace(x, layout=Layout.WHOLE, requires_grad=x.is_differentiated)
    width = len(x.values.head.weight.detach().to_local())  # type: ignore[union-attr]
    if not x.is_vocabulary(-1) or x.values.form is not Form.LOGITS or width < 2:
        return None
    tokens = x.tokens()
    memory = Memory(x.values, replace(tokens, shape=(tokens.count,)), width, x.is_differentiated)
    meta = torch.empty((*tokens.shape, width), dtype=x.meta.dtype, device="meta")
    return replace(x, memory=memory, meta=meta, layout=Layout.SHARD, requires_grad=x.is_differentiated)


@_understands("full_tensor")
def _full_tensor(x: Virtual) -> Virtual | None:
    from torch.distributed.tensor import Replicate

    whole = _redistribute(x, placements=[Replicate()])
    return whole and _to_local(whole)

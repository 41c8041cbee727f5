"""Calls the op on described logits, and lets questions about the same logits share a pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from logitless import LogProbs, Teacher
from logitless.ops.checks import check_on_device, check_positive
from logitless.ops.logprobs import logprobs_with_sink
from logitless.ops.result import map_fields
from logitless.ops.teacher import WEIGHT_CHECKS
from logitless.ops.token_loss import log_likelihood, token_loss_with_sink

from .changes import ChangeWatch, is_freed
from .graph import Alias, Hook, saving_hooks
from .head import HeadInputs
from .tape import casting_to
from .virtual import Tokens, Values, Virtual

LossFunction = Callable[..., Tensor]

_NO_LABEL = -(2**63)  # as the op's ignore_index, so that -100 is a label outside the vocabulary like any other
_FIELDS = {"entropy": "entropy", "logsumexp": "logsumexp", "mean_logit": "mean_logit", "top_k": "top_ids"}
_NEGATIVE_SCALE = "logitless cannot score logits that were scaled by a negative tensor; scale logits[...]"
_TEACHER_CHANGED = (
    "the teacher's {} has changed in place since the teacher was made, and no longer fits its hidden states; to keep "
    "it, copy it first: dataclasses.replace(teacher, weight=teacher.weight.clone()), and likewise a bias"
)


@dataclass(frozen=True)
class Scorer:
    """The op on `tokens` of the logits `values`. The caller's tensors, in and out, are laid out like those tokens.

    Most of the head's tokens are scored where they lie, with a mask for the rest. Fewer are copied out.
    """

    values: Values
    tokens: Tokens
    device: torch.device  # the caller's, which under a device_map is not the head's
    autocast: torch.dtype | None  # during the head's call, where it decides the dtype of the matmul
    requires_grad: bool
    cut_width: int | None = None
    may_free_copy: bool = False  # whether FSDP is sure to have its weight gathered during backward

    def logprobs(self, labels: Tensor | None, options: dict[str, Any]) -> LogProbs:
        return self._to_caller(self._call(logprobs_with_sink, labels, (), options))

    def token_loss(
        self, labels: Tensor | None, loss_fn: LossFunction, per_token: Sequence[Tensor], options: dict[str, Any]
    ) -> tuple[Tensor, LogProbs]:
        rest = [self._to_head(f"per_token[{i}]", x, "...", broadcasts=True) for i, x in enumerate(per_token)]
        loss, out = self._call(token_loss_with_sink, labels, (loss_fn, *rest), options)
        return loss.to(self.device), self._to_caller(out)

    def as_teacher(self) -> Teacher:
        head = self.values.head.map(Tensor.detach).with_whole_sequence()
        head = head.map(lambda x: x.to(self.autocast or self.values.head.hidden.dtype))
        hidden, weight, bias = head.hidden, head.weight, head.bias
        assert weight is not None
        if head.adapter_hidden is not None and head.adapter_weight is not None:
            hidden, weight = torch.cat([hidden, head.adapter_hidden], -1), torch.cat([weight, head.adapter_weight], -1)
        if self.cut_width:
            weight, bias = weight[: self.cut_width], None if bias is None else bias[: self.cut_width]
        watched = {name: x.detach() for name, x in (("weight", weight), ("bias", bias)) if x is not None}
        WEIGHT_CHECKS[weight] = ChangeWatch(watched, _TEACHER_CHANGED).check
        hidden = self.tokens.pick(hidden.reshape(self.tokens.total, hidden.shape[-1]))
        return Teacher(hidden, weight, bias, **self.values.transform.before({}))

    def _call(self, op: Callable[..., Any], labels: Tensor | None, rest: tuple, options: dict[str, Any]) -> Any:
        head = self._head()
        from_head = {"bias": head.bias, "group": head.group, "sequence_parallel": head.sequence_parallel}
        if head.adapter_weight is not None:
            from_head["low_rank"] = head.adapter_hidden, head.adapter_weight
        for name in options.keys() & {*from_head, "low_rank"}:
            raise TypeError(f"{name} comes from the model's output layer; leave it out")
        arguments = self.values.transform.before(head.defaults | options) | from_head | self._per_token(options)
        if self.cut_width:
            arguments["vocab_size"] = min(self.cut_width, arguments.get("vocab_size") or self.cut_width)
        head_labels = None if labels is None else self._to_head("labels", labels)

        frees_copy = self.may_free_copy and head.fsdp_weight is not None
        if frees_copy:
            head = replace(head, weight=Alias.apply(head.weight))
        with casting_to(self.autocast, head.hidden.device.type):
            result = op(head.hidden, head.weight_and_sink(), head_labels, *rest, **arguments)
        if frees_copy:  # backward reads the weight that FSDP gathers again, so the copy dies with the stand-in
            head.weight.data = head.fsdp_weight  # type: ignore[union-attr, assignment]
        return result

    def _head(self) -> HeadInputs:
        head = self.values.head if self.requires_grad else self.values.head.map(Tensor.detach)
        return head if self.tokens.are_most else head.with_tokens(self.tokens.pick)

    def _per_token(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options that have a value for each token, as the op needs them."""
        tokens = self.tokens
        found: dict[str, Any] = {}
        for name in ("temperature", "mask"):
            if isinstance(value := options.get(name), Tensor) and value.numel() != 1:
                found[name] = self._to_head(name, value, broadcasts=True)
        for name in ("score_ids", "support_ids"):
            if options.get(name) is not None:
                found[name] = self._to_head(name, options[name], "K")
        if isinstance(teacher := options.get("teacher"), Teacher):
            found["teacher"] = replace(teacher, hidden=self._to_head("teacher.hidden", teacher.hidden, "H"))
        given = options | found
        if tokens.are_most and tokens.count < tokens.total and "mask" not in found:  # else that is 0 for the rest
            chosen = self._to_head("mask", torch.ones(tokens.shape, dtype=torch.bool, device=self.device))
            found["mask"] = chosen if given.get("mask") is None else chosen & given["mask"].to(chosen)
        if (scale := self.values.scale) is not None:
            scale = self._in_head_shape(scale) if tokens.are_most else tokens.pick(scale)
            check_on_device(~(scale < 0).any(), _NEGATIVE_SCALE)
            if not isinstance(temperature := given.get("temperature", 1.0), Tensor):
                check_positive("temperature", temperature)
            found["temperature"] = temperature / scale
        return found

    def _to_head(self, name: str, value: Any, trailing: str = "", broadcasts: bool = False) -> Tensor:
        """A per-token tensor in the op's layout. It is checked here, so that errors speak the caller's layout.

        `trailing` is what may follow the tokens' dimensions: nothing, one dimension (its name) or any number ("...").
        """
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; pass a [batch, sequence] tensor")
        shape = self.tokens.shape
        extra = value.ndim - len(shape)
        fits = extra >= 0 if trailing == "..." else extra == len(trailing)
        if not fits or any(n != m and not (broadcasts and n == 1) for n, m in zip(value.shape, shape, strict=False)):
            sizes = ", ".join(map(str, [*shape, trailing] if trailing else shape))
            per_sample = f", or as [{shape[0]}, 1] for one value a sample" if broadcasts and len(shape) == 2 else ""
            raise ValueError(
                f"{name} has shape {list(value.shape)}; lay it out like the tokens that reach this rank's "
                f"output layer, [{sizes}]{per_sample}"
            )
        if value.device == self.device != self.values.head.hidden.device:
            value = value.to(self.values.head.hidden.device)
        if value.shape[: len(shape)] != shape:
            value = value.expand(shape + value.shape[len(shape) :])
        return self._in_head_shape(self.tokens.spread(value)) if self._rearranges() else value

    def _rearranges(self) -> bool:
        """Whether the op gets the tokens in another layout than the caller's."""
        tokens = self.tokens
        return tokens.are_most and (tokens.index is not None or tokens.shape != self.values.head.logits_shape[:-1])

    def _in_head_shape(self, flat: Tensor) -> Tensor:
        return flat.reshape(self.values.head.logits_shape[:-1] + flat.shape[1:])

    def _to_caller(self, out: LogProbs) -> LogProbs:
        if self._rearranges():
            dims = self.values.head.hidden.ndim - 1
            out = map_fields(lambda x: self.tokens.pick(x.reshape(self.tokens.total, *x.shape[dims:])), out)
        return out if self.device == self.values.head.hidden.device else map_fields(lambda x: x.to(self.device), out)


@dataclass
class Habit:
    """The statistics that a head's last call was asked for after a pass had run. Only speed depends on it."""

    expected: dict[str, Any] = field(default_factory=dict)
    asked: dict[str, Any] = field(default_factory=dict)


_habits: WeakKeyDictionary[nn.Module, dict[bool, Habit]] = WeakKeyDictionary()


def next_habit(head: nn.Module) -> Habit:
    """For a new call of `head`. Training and evaluation each have their own."""
    if saving_hooks():  # a checkpoint's recomputation must repeat its forward pass, whatever was called in between
        return Habit()
    habits, training = _habits.setdefault(head, {}), torch.is_grad_enabled()
    habits[training] = Habit(habits.get(training, Habit()).asked)
    return habits[training]


@dataclass(frozen=True)
class _Pass:
    values: Values
    width: int
    tokens: Tokens
    selection: tuple[Any, ...]
    arrangement: tuple[Any, ...]
    out: LogProbs
    is_complete: bool  # whether all of `tokens` were scored
    is_differentiable: bool

    def has(self, x: Virtual, wanted: dict[str, Any]) -> bool:
        if not self.is_complete or any(getattr(self.out, _FIELDS[name]) is None for name in wanted):
            return False
        if self.out.top_ids is not None and self.out.top_ids.shape[-1] < wanted.get("top_k", 0):
            return False
        if x.is_differentiated and not self.is_differentiable and wanted.keys() != {"top_k"}:
            return False
        return x.selection[: len(self.selection)] == self.selection

    def results_for(self, x: Virtual) -> LogProbs:
        out = self.out
        if x.arrangement != self.arrangement:
            tokens, head_device = x.tokens(), self.values.head.hidden.device
            out = map_fields(lambda field: tokens.pick(self.tokens.spread(field.to(head_device))), out)
        return map_fields(lambda field: field.to(x.device), out)


class Passes:
    """The op's passes over the logits of one call of a head: as few as will answer the questions about them.

    A pass also computes the statistics that this head's last call was asked for later. So from the second step on, a
    loss and the accuracy or entropy that is logged beside it take one pass.
    """

    def __init__(self, habit: Habit) -> None:
        self.habit = habit
        self.autocast: torch.dtype | None = None
        self.watches: list[ChangeWatch] = []
        self.gather_hooks: list[Hook] = []  # FSDP's, which gather the weights for backward
        self.logits_exist = False
        self.exposed = False  # whether someone may have changed them
        self.hooked = False  # whether a caller's hook needs the gradient to go through the real logits
        self.done: list[_Pass] = []

    def scorer(self, x: Virtual) -> Scorer:
        for watch in self.watches:
            watch.check()
        weight = x.values.head.fsdp_weight
        # A weight that is still gathered belongs to a unit whose forward has not ended, or that keeps it.
        may_free_copy = weight is not None and x.is_differentiated and bool(self.gather_hooks or not is_freed(weight))
        return Scorer(x.values, x.tokens(), x.device, self.autocast, x.requires_grad, x.cut_width, may_free_copy)

    def statistics(self, x: Virtual, **wanted: Any) -> LogProbs:
        """`wanted` are options of the op that need no labels."""
        same = [done for done in self.done if done.values.has_logits_of(x.values) and done.width == x.width]
        # These two would move an earlier pass to other kernels, and so change the bits of its log-probs.
        is_costly = wanted.get("top_k", 0) > 1 or "mean_logit" in wanted and x.values.head.defaults.get("tolerance")
        if same and not is_costly:
            self.habit.asked |= wanted
        for done in same:
            if done.has(x, wanted):
                return done.results_for(x)
        return self.score(x, None, **wanted)

    def score(self, x: Virtual, labels: Tensor | None, ignore_index: int = _NO_LABEL, **wanted: Any) -> LogProbs:
        """The results for the tokens whose label is `ignore_index` mean nothing."""
        self._run(x, labels, ignore_index, wanted)
        return self.done[-1].results_for(x)

    def log_likelihood(self, x: Virtual, labels: Tensor, ignore_index: int) -> Tensor:
        """The sum of the labels' log-probs."""
        if not (self.done or self.habit.expected):
            return self._run(x, labels, ignore_index, {}, log_likelihood)
        return self._sum(x, labels, ignore_index, {}, log_likelihood, labels != ignore_index)

    def weighted_sum(
        self, x: Virtual, labels: Tensor, ignore_index: int, weights: Tensor, loss_fn: LossFunction, **wanted: Any
    ) -> Tensor:
        """Σ weights · loss_fn(results). The weights must be 0 where the label is `ignore_index`."""

        def weighted(out: LogProbs, weights: Tensor) -> Tensor:
            return torch.where(weights != 0, weights * loss_fn(out), 0)

        return self._sum(x, labels, ignore_index, wanted, weighted, weights)

    def _sum(
        self,
        x: Virtual,
        labels: Tensor,
        ignore_index: int,
        wanted: dict[str, Any],
        loss_fn: LossFunction,
        per_token: Tensor,
    ) -> Tensor:
        """The pass may score the ignored tokens too, so `loss_fn` must drop them."""
        if self.done:  # the one-pass loss holds a gradient of the weight until backward, so a loop must not repeat it
            total = loss_fn(self.score(x, labels, ignore_index, **wanted), per_token).sum()
        else:
            total = self._run(x, labels, ignore_index, wanted, loss_fn, per_token)
        # A mean over no tokens has a gradient of 0, not NaN.
        return torch.where((labels != ignore_index).any(), total, total.detach())

    def _run(
        self,
        x: Virtual,
        labels: Tensor | None,
        ignore_index: int,
        wanted: dict[str, Any],
        loss_fn: LossFunction | None = None,
        *per_token: Tensor,
    ) -> Any:
        scorer, selection, arrangement = self.scorer(x), x.selection, x.arrangement
        tokens, expected = scorer.tokens, self.habit.expected
        if expected and labels is not None and ignore_index != _NO_LABEL:  # a later question may be about any token
            labels, ignore_index = labels.masked_fill(labels == ignore_index, 0), _NO_LABEL
        if expected and tokens.are_most and tokens.count < tokens.total and x.device == x.values.head.hidden.device:
            labels, per_token = None if labels is None else tokens.spread(labels), tuple(map(tokens.spread, per_token))
            wanted = {name: tokens.spread(v) if isinstance(v, Tensor) else v for name, v in wanted.items()}
            scorer, selection, arrangement = replace(scorer, tokens=Tokens((tokens.total,), tokens.total)), (), ()
        options: dict[str, Any] = {"entropy": False, "ignore_index": ignore_index, "vocab_size": None}
        options |= expected | wanted
        if loss_fn is None:
            loss, out = None, scorer.logprobs(labels, options)
        else:
            loss, out = scorer.token_loss(labels, loss_fn, per_token, options)
        flags = ignore_index == _NO_LABEL, loss_fn is None and x.is_differentiated
        self.done.append(_Pass(x.values, x.width, scorer.tokens, selection, arrangement, out, *flags))
        return loss

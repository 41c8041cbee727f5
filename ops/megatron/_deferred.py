"""The stand-in that leaves a model in place of its logits, and its way to `LogProbs`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from logitless import LogProbs, linear_logprobs, linear_token_loss
from logitless._result import map_fields

from ._head import HeadInputs

_ALL = slice(None)


class DeferredLogits:
    """Stands for [b, s, V/tp] logits. It is no tensor: any arithmetic on it raises."""

    def __init__(self, inputs: HeadInputs, scale: float, compute: Callable[[], Tensor]) -> None:
        self._inputs, self._scale, self._compute = inputs, scale, compute
        s, b, width = inputs.shape
        self.shape, self.ndim, self.device = torch.Size((b, s, width)), 3, inputs.hidden.device

    def logprobs(self, labels: Tensor, **options: Any) -> LogProbs:
        """`linear_logprobs` of these logits, with every per-token tensor in and out as [b, s, ...]."""
        return _batch_first(linear_logprobs(**self._arguments(labels, options)))

    def token_loss(
        self, labels: Tensor, loss_fn: Callable[..., Tensor], *per_token: Tensor, **options: Any
    ) -> tuple[Tensor, LogProbs]:
        """`linear_token_loss` of these logits, with every per-token tensor in and out as [b, s, ...]."""
        arguments = self._arguments(labels, options)
        first = [arguments.pop(name) for name in ("hidden", "weight", "labels")]
        rest = [self._rows_first(f"per_token[{i}]", x, broadcasts=True) for i, x in enumerate(per_token)]
        loss, out = linear_token_loss(*first, loss_fn, *rest, **arguments)
        return loss, _batch_first(out)

    def materialize(self) -> Tensor:
        """The logits that the model would have returned, through its real layer and before any upcast."""
        return self._compute()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def narrow(self, dim: int, start: int, length: int) -> "DeferredLogits":
        return self[(_ALL,) * (dim % 3) + (slice(start, start + length),)]

    def __getitem__(self, index: Any) -> "DeferredLogits":
        index = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) for part in index) or index[2:] not in ((), (_ALL,)):
            self._refuse(f"the index {index}, where only slices of batch and sequence work,")
        b, s = (*index, _ALL)[:2]
        return DeferredLogits(self._inputs.rows(s, b), self._scale, lambda: self._compute()[b, s])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        cls._refuse(getattr(function, "__name__", "this function"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_LOGITS.format(f".{name}"))

    @staticmethod
    def _refuse(use: str) -> NoReturn:
        raise TypeError(_NOT_LOGITS.format(use))

    def _arguments(self, labels: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        arguments = self._inputs.arguments(self._scale, options)
        arguments["labels"] = self._rows_first("labels", labels, ndim=2)
        for name in ("temperature", "mask"):
            if isinstance(value := options.get(name), Tensor) and value.numel() != 1:
                arguments[name] = self._rows_first(name, value, ndim=2, broadcasts=True)
        for name in ("score_ids", "support_ids"):
            if options.get(name) is not None:
                arguments[name] = self._rows_first(name, options[name], ndim=3)
        return arguments

    def _rows_first(self, name: str, value: Any, ndim: int | None = None, broadcasts: bool = False) -> Tensor:
        """[b, s, ...] to the head's [s, b, ...]; checked here so that errors speak the caller's layout."""
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; pass a [batch, sequence] tensor")
        b, s = self.shape[:2]
        fits = [n == wanted or broadcasts and n == 1 for n, wanted in zip(value.shape, (b, s), strict=False)]
        if fits != [True, True] or ndim not in (None, value.ndim):
            shape = f"[{b}, {s}" + {2: "]", 3: ", K]", None: ", ...]"}[ndim]
            raise ValueError(
                f"{name} has shape {list(value.shape)}; lay it out like the tokens that reach this rank's "
                f"output layer, {shape}" + (f", or as [{b}, 1] for one value a sample" if broadcasts else "")
            )
        return value.transpose(0, 1)


_NOT_LOGITS = (
    "{} needs real logits, and logitless returned a stand-in for them; call .logprobs(labels) on it, or "
    ".materialize() to pay for the logits"
)


def _batch_first(out: LogProbs) -> LogProbs:
    return map_fields(lambda x: x.transpose(0, 1).contiguous(), out)

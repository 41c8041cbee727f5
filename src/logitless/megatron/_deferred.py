"""The stand-in that leaves a model in place of its logits, and its way to `LogProbs`."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from logitless import LogProbs
from logitless.ops.logprobs import wired_logprobs
from logitless.ops.result import map_fields
from logitless.ops.token_loss import wired_token_loss

from ._head import HeadInputs


class DeferredLogits:
    """Stands for [b, s, V/tp] logits. It is no tensor: any arithmetic on it raises."""

    def __init__(self, inputs: HeadInputs, scale: float = 1.0) -> None:
        self._inputs, self._scale = inputs, scale
        self.device = inputs.hidden.device  # Megatron's schedules ask a step's output for it

    def logprobs(self, labels: Tensor | None, **options: Any) -> LogProbs:
        """`linear_logprobs` of these logits, with every per-token tensor in and out as [b, s, ...]."""
        return _batch_first(wired_logprobs(**self._arguments(labels, options)))

    def token_loss(
        self, labels: Tensor | None, loss_fn: Callable[..., Tensor], *per_token: Tensor, **options: Any
    ) -> tuple[Tensor, LogProbs]:
        """`linear_token_loss` of these logits, with every per-token tensor in and out as [b, s, ...]."""
        arguments = self._arguments(labels, options)
        hidden, weight, rows = (arguments.pop(name) for name in ("hidden", "weight", "labels"))
        rest = [self._rows_first(f"per_token[{i}]", x, broadcasts=True) for i, x in enumerate(per_token)]
        loss, out = wired_token_loss(hidden, weight, rows, loss_fn, *rest, **arguments)
        return loss, _batch_first(out)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f".{name} needs real logits, and logitless returned a stand-in for them")

    def _arguments(self, labels: Tensor | None, options: dict[str, Any]) -> dict[str, Any]:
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
        s, b, _ = self._inputs.shape
        fits = [n == wanted or broadcasts and n == 1 for n, wanted in zip(value.shape, (b, s), strict=False)]
        if fits != [True, True] or ndim not in (None, value.ndim):
            shape = f"[{b}, {s}" + {2: "]", 3: ", K]", None: ", ...]"}[ndim]
            raise ValueError(
                f"{name} has shape {list(value.shape)}; lay it out like the tokens that reach this rank's "
                f"output layer, {shape}" + (f", or as [{b}, 1] for one value a sample" if broadcasts else "")
            )
        return value.transpose(0, 1)


def _batch_first(out: LogProbs) -> LogProbs:
    return map_fields(lambda x: x.transpose(0, 1).contiguous(), out)

"""Folds the operations that a model applies to its logits into the op's `logit_scale` and `softcap`."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from logitless.ops.checks import check_positive

_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_QUOTIENTS = {"div", "__truediv__"}


class Transform(NamedTuple):
    """x·inner, or outer·tanh(x·inner) once there has been a tanh."""

    inner: float = 1.0
    outer: float | None = None

    def then(self, name: str, *operands: Any) -> "Transform | None":
        """This transform followed by the tensor operation `name`, or None if the op has no options for that."""
        if name == "tanh":
            return Transform(self.inner, 1.0) if self.outer is None else None
        number = operands[0] if len(operands) == 1 else None
        if name not in _PRODUCTS | _QUOTIENTS or not isinstance(number, int | float) or not 0 < number < math.inf:
            return None
        factor = number if name in _PRODUCTS else 1 / number
        if self.outer is None:
            return Transform(self.inner * factor)
        return Transform(self.inner, self.outer * factor)

    def apply(self, logits: Tensor) -> Any:
        logits = logits * self.inner
        return logits if self.outer is None else logits.tanh() * self.outer

    def before(self, options: dict[str, Any]) -> dict[str, Any]:
        """The op's options for applying this transform first, and then any `logit_scale` and `softcap` in `options`."""
        scale = options.get("logit_scale", 1.0)
        check_positive("logit_scale", scale)
        both = self.then("mul", float(scale))
        assert both is not None
        if both.outer is None:
            return options | {"logit_scale": both.inner}
        if options.get("softcap") is not None:
            raise ValueError(f"softcap={options['softcap']!r} was passed, but the model caps its logits. Leave it out")
        return options | {"logit_scale": both.inner * both.outer, "softcap": both.outer}

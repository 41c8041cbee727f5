"""Folds the operations that a model applies to its logits into the op's `logit_scale` and `softcap`."""

from typing import Any, NamedTuple

from logitless.ops.checks import check_positive


class Transform(NamedTuple):
    """x·inner, or outer·tanh(x·inner) once there has been a tanh."""

    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: float) -> "Transform":
        return Transform(self.inner * factor) if self.outer is None else Transform(self.inner, self.outer * factor)

    def before(self, options: dict[str, Any]) -> dict[str, Any]:
        """The op's options for applying this transform first, and then any `logit_scale` and `softcap` in `options`."""
        scale = options.get("logit_scale", 1.0)
        check_positive("logit_scale", scale)
        both = self.times(float(scale))
        if both.outer is None:
            return options | {"logit_scale": both.inner}
        if options.get("softcap") is not None:
            raise ValueError(f"softcap={options['softcap']!r} was passed, but the model caps its logits. Leave it out")
        return options | {"logit_scale": both.inner * both.outer, "softcap": both.outer}

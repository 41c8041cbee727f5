"""verl's kernel, `verl.utils.kernel.linear_cross_entropy`, on top of the op."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from logitless.ops import checks
from logitless.ops.grad_sink import WeightAndGradSink
from logitless.ops.logprobs import logprobs_with_sink

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "sum": Tensor.sum,
    "mean": Tensor.mean,
}


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    group: Any = None,
) -> tuple[Tensor, Tensor]:
    """(log-probs, entropy) in fp32, with the conventions of verl's kernel.

    hidden [..., H] and labels are each flattened to N tokens, whatever their shapes. The log-probs, not
    negated, are [N], or a scalar under `reduction` "sum" or "mean". The entropy is always [N].

    With a vocab-parallel `group`, hidden's gradient is only this rank's part of the sum: the caller reduces
    it, as the backward of a sequence-parallel gather does.
    """
    checks.check_tensor("hidden", hidden, checks.FLOATS, None)
    checks.check_tensor("weight", weight, checks.FLOATS, hidden)
    checks.check_tensor("labels", labels, checks.INTEGERS, hidden)
    checks.check_choice("reduction", str(reduction).lower(), tuple(_REDUCTIONS))
    out = logprobs_with_sink(
        hidden.reshape(-1, hidden.shape[-1]),
        WeightAndGradSink(weight, reduce_hidden_grad=False),
        labels.reshape(-1),
        temperature=temperature,
        group=group,
    )
    assert out.entropy is not None
    return _REDUCTIONS[reduction.lower()](out.log_probs), out.entropy

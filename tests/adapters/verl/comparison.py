"""Run one `forward_backward_batch` of either engine, and compare two such runs."""

import contextlib
import logging
import warnings
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from logitless._hosts.logits import DeferredLogits
from logitless.ops.warn import warn_once
from tests.adapters.verl.batches import expected_positions

OPTIONS = {"skip_mass": 1e-6, "tolerance": 1e-6, "memory_budget": 0}
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 4e-2}  # stock rounds its logits to the model's dtype


@dataclass
class Run:
    outputs: dict
    numbers: dict  # the loss and the metrics
    gradients: dict
    made_logits: list  # the operations that did


class LogitsWatch(TorchDispatchMode):
    """Notes every real tensor that has `width` values for each [batch, sequence] position, backward included."""

    def __init__(self, width):
        super().__init__()
        self.width, self.seen = width, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            has_memory = type(x) is torch.Tensor and not (x.is_meta or x._is_zerotensor())
            if has_memory and x.ndim == 3 and x.shape[-1] == self.width:
                self.seen.append(function)
        return result


def run_batch(engine, batch, loss_function, width, gradients):
    with torch.set_grad_enabled(loss_function is not None), LogitsWatch(width) as watch:
        output = engine.forward_backward_batch(batch, loss_function, forward_only=loss_function is None)
    metrics = {
        name: [float(getattr(value, "values", [value])[0]) for value in _as_list(values)]
        for name, values in output.get("metrics", {}).items()
    }
    return Run(
        outputs={name: x.values() for name, x in output.get("model_output", {}).items()},
        numbers=metrics | {"loss": output.get("loss", [])},
        gradients=gradients() if loss_function else {},
        made_logits=[str(function) for function in watch.seen],
    )


def assert_same(got, want, scored, dtype=torch.float32):
    """Outputs must be 0 outside the positions that `scored` names."""
    assert got.outputs.keys() == want.outputs.keys()
    assert got.numbers.keys() == want.numbers.keys()
    assert got.gradients.keys() == want.gradients.keys()
    tolerance = TOLERANCE[dtype]
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, check_dtype=dtype is torch.float32)
    for name, value in want.outputs.items():
        close(got.outputs[name].cpu(), value.cpu() * expected_positions(scored), msg=f"{name}: {{}}".format)
    close(got.numbers, want.numbers)
    for name, grad in want.gradients.items():
        assert (got.gradients[name] - grad).norm() <= tolerance * grad.norm(), name
    assert not want.gradients or any(grad.any() for grad in want.gradients.values())


@contextlib.contextmanager
def adapter_says(warning=None, log=None):
    """Within the block, the adapter gives one warning that contains `warning` and logs the line `log`, or neither."""
    from logitless.adapters.verl import _host

    _host.announce.cache_clear()
    warn_once.cache_clear()
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: record.name.startswith("logitless") and lines.append(record.getMessage())
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    finally:
        logging.root.removeHandler(handler)
    said = [str(w.message) for w in caught if str(w.message).startswith("logitless")]
    assert [warning in text for text in said] == [True] if warning else not said, said
    assert lines == ([log] if log else []), lines


@contextlib.contextmanager
def op_gets(**options):
    """Within the block the op is called, and every call has these options."""
    with mock.patch.object(DeferredLogits, "logprobs", autospec=True, side_effect=DeferredLogits.logprobs) as op:
        yield
    assert op.called and all(call.kwargs[name] == options[name] for call in op.call_args_list for name in options)


def assert_on_policy(log_probs_of, loss_function, **training_flags):
    """Two PPO iterations without an update. `log_probs_of(loss_function, **flags)` runs one pass on the same engine."""
    for _ in range(2):
        old = log_probs_of(None, calculate_entropy=True)
        new = log_probs_of(loss_function, calculate_entropy=False, **training_flags)
        responses = expected_positions("responses")
        assert old.cpu()[responses].all() and torch.equal(old.cpu()[responses], new.cpu()[responses])


def _as_list(values):
    if isinstance(values, list):
        return values
    return values.values if hasattr(values, "values") else [values]

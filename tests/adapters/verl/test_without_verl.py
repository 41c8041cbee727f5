"""What needs no verl: the twin of its kernel, and the refusal of a verl that differs."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from logitless.adapters.verl import _engine, linear_cross_entropy
from tests.support.cases import make
from tests.support.oracle import oracle


@pytest.mark.parametrize("reduction", ["none", "sum", "Mean"])
def test_linear_cross_entropy_flattens_and_reduces_only_the_log_probs(reduction):
    hidden, weight, labels = make((6, 1))
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    got = linear_cross_entropy(hidden, weight, labels.T, 0.7, reduction)  # [s, 1, H] with [1, s], as verl calls it

    full = oracle(hidden[:, 0], weight, labels[:, 0], temperature=0.7)
    reduce = {"none": torch.clone, "sum": torch.sum, "Mean": torch.mean}[reduction]
    want = reduce(full.log_probs).float(), full.entropy.float()
    torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-5)
    got_grads, want_grads = (torch.autograd.grad(x.sum() + 0.3 * y.sum(), inputs) for x, y in (got, want))
    torch.testing.assert_close(got_grads, want_grads, rtol=2e-5, atol=2e-5)


def test_linear_cross_entropy_refuses_bad_arguments():
    hidden, weight, labels = make()
    with pytest.raises(ValueError, match="reduction must be one of 'none', 'sum', 'mean', got 'max'"):
        linear_cross_entropy(hidden, weight, labels, 1.0, "max")
    with pytest.raises(ValueError, match="one label per hidden state"):
        linear_cross_entropy(hidden, weight, labels[1:])
    with pytest.raises(TypeError, match="weight must be a torch.Tensor"):
        linear_cross_entropy(hidden, None, labels)


class Engine:
    prepare_model_inputs = _maybe_enable_fused_kernels = print

    def forward_step(self, batch_iter, model, postprocess_micro_batch_func): ...


@pytest.mark.parametrize(
    ("engine", "getter", "needs"),
    [
        (None, "get_mcore_engine_forward_fn", "MegatronEngineWithLMHead.forward_step"),
        (Engine, "renamed", "verl.models.mcore.get_mcore_engine_forward_fn"),
        (
            type("Engine", (Engine,), {"forward_step": lambda self, batch, model: None}),
            "get_mcore_engine_forward_fn",
            r"forward_step\(batch_iter, model",
        ),
        (
            type("Engine", (Engine,), {"_lm_head_logits_processor": lambda self, logits, top_p: None}),
            "get_mcore_engine_forward_fn",
            "a _lm_head_logits_processor without top_p",
        ),
    ],
)
def test_an_unknown_seam_is_an_error(engine, getter, needs):
    with pytest.raises(RuntimeError, match=f"it needs {needs}.*Use verl 0.7.1, 0.8 or 0.9"):
        _engine._check_seams(engine, SimpleNamespace(**{getter: print}))


def test_a_verl_without_the_megatron_engine_fails_the_import(tmp_path):
    (tmp_path / "verl").mkdir()
    (tmp_path / "verl" / "__init__.py").write_text("__version__ = '9.0'")
    command = [sys.executable, "-c", "import verl, logitless.adapters.verl"]
    error = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300).stderr
    assert "RuntimeError: logitless does not fit verl 9.0: it needs the module verl." in error

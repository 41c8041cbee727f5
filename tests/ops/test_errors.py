"""Bad input gets an error that names the argument; backends are chosen as documented."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from logitless import linear_logprobs, linear_token_loss
from logitless.ops import plan
from tests.support.cases import DEVICE, ints, make, rand


def zeros(*shape, dtype=torch.float32, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


def ids(*shape):
    return zeros(*shape, dtype=torch.long)


class Quantized(torch.Tensor):
    def __tensor_flatten__(self):  # what marks a wrapper of other tensors
        return ["values", "scales"], None


MISTAKES = [
    ("hidden", lambda: [[1.0]], TypeError, "must be a torch.Tensor, got list"),
    ("hidden", lambda: zeros(2, 2, 48, dtype=torch.float64), TypeError, "float64"),
    ("hidden", lambda: zeros(), ValueError, r"\[..., H\]"),
    ("hidden", lambda: zeros(2, 2, 48).to_sparse(), TypeError, "sparse"),
    ("hidden", lambda: zeros(2, 2, 48, device="meta"), ValueError, "is on meta"),
    ("weight", lambda: None, TypeError, "must be a torch.Tensor"),
    ("weight", lambda: zeros(48, 300), ValueError, r"must be \[V, H\]"),
    ("weight", lambda: zeros(0, 48), ValueError, "V > 0"),
    ("weight", lambda: zeros(300, 48, dtype=torch.int8), TypeError, "int8"),
    ("weight", lambda: zeros(300, 48, device="meta"), ValueError, "is on meta"),
    ("weight", lambda: zeros(300, 48).as_subclass(Quantized), TypeError, "is a Quantized"),
    ("labels", lambda: zeros(2, 2), TypeError, "float32"),
    ("labels", lambda: ids(4), ValueError, r"needs \(2, 2\)"),
    ("bias", lambda: zeros(299), ValueError, r"must be \(300,\)"),
    ("temperature", lambda: 0, ValueError, "greater than 0, got 0"),
    ("temperature", lambda: float("nan"), ValueError, "finite"),
    ("temperature", lambda: float("inf"), ValueError, "finite"),
    ("temperature", lambda: None, TypeError, "must be a number"),
    ("temperature", lambda: zeros(2), ValueError, "ambiguous"),
    ("temperature", lambda: zeros(2, 3), ValueError, "does not broadcast"),
    ("temperature", lambda: zeros(2, 2).requires_grad_(), ValueError, "requires grad"),
    ("temperature", lambda: zeros(2, 2, device="meta"), ValueError, "is on meta"),
    ("mask", lambda: zeros(2), ValueError, "ambiguous"),
    ("mask", lambda: [True], TypeError, "must be a torch.Tensor"),
    ("entropy", lambda: "no", TypeError, "True or False"),
    ("ignore_index", lambda: None, TypeError, "must be an int"),
    ("logit_scale", lambda: -1.0, ValueError, "greater than 0"),
    ("logit_scale", lambda: zeros(), TypeError, "must be a number"),
    ("logit_scale", lambda: 1e-39, ValueError, "fp32's range"),
    ("softcap", lambda: 1e39, ValueError, "fp32's range"),
    ("softcap", lambda: 0.0, ValueError, "greater than 0"),
    ("vocab_size", lambda: 301, ValueError, "from 1 to 300"),
    ("group", lambda: 2, TypeError, "process group"),
    ("backend", lambda: "triton", ValueError, "'auto', 'fused', 'unfused'"),
    ("top_k", lambda: 0, ValueError, "from 1 to 300"),
    ("top_k", lambda: 301, ValueError, "from 1 to 300"),
    ("top_k", lambda: 2.0, TypeError, "must be an int"),
    ("score_ids", lambda: ids(2, 2), ValueError, "and then K"),
    ("score_ids", lambda: ids(2, 2, 4097), ValueError, "1 to 4096"),
    ("support_ids", lambda: zeros(2, 2, 3), TypeError, "float32"),
    ("support_ids", lambda: ids(2, 2, 0), ValueError, "1 to 4096"),
    ("logit_dtype", lambda: torch.int8, ValueError, "torch.bfloat16"),
    ("logsumexp", lambda: 1, TypeError, "True or False"),
    ("mean_logit", lambda: None, TypeError, "True or False"),
    ("skip_mass", lambda: 1.0, ValueError, "less than 1, got 1.0"),
    ("skip_mass", lambda: -0.01, ValueError, "at least 0"),
    ("skip_mass", lambda: float("nan"), ValueError, "got nan"),
    ("skip_mass", lambda: True, TypeError, "must be a number"),
    ("tolerance", lambda: -0.01, ValueError, "at least 0 and less than 1, got -0.01"),
    ("tolerance", lambda: 1, ValueError, "less than 1, got 1"),
    ("tolerance", lambda: float("nan"), ValueError, "got nan"),
    ("tolerance", lambda: "0.01", TypeError, "must be a number"),
    ("memory_budget", lambda: -1, ValueError, "from 0 to .* bytes, got -1"),
    ("memory_budget", lambda: "2GB", TypeError, "must be an int"),
    ("low_rank", lambda: zeros(300, 4), TypeError, r"must be a pair \(u, b\)"),
    ("low_rank", lambda: (zeros(4, 4), zeros(300, 4)), ValueError, r"u has shape \(4, 4\)"),
    ("low_rank", lambda: (zeros(2, 2, 4), zeros(4, 300)), ValueError, r"must be \[V, r\] = \(300, 4\)"),
    ("low_rank", lambda: (zeros(2, 2, 4), ids(300, 4)), TypeError, "b has dtype torch.int64"),
]


@pytest.mark.parametrize(("name", "value", "error", "message"), MISTAKES, ids=[x[0] for x in MISTAKES])
def test_mistake(name, value, error, message):
    arguments = dict(zip(["hidden", "weight", "labels"], make((2, 2)), strict=True))
    with pytest.raises(error, match=message) as caught:
        linear_logprobs(**arguments | {name: value()})
    assert str(caught.value).startswith(name)


def test_top_k_limit():
    with pytest.raises(ValueError, match="top_k must be from 1 to 1024"):
        linear_logprobs(*make(v=2000), top_k=1025)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assertion ends the process")
@pytest.mark.parametrize("bad", [-2, 290, 2**32])
def test_id_outside_the_vocabulary(backend, bad):
    hidden, weight, _ = make((2,))
    options = {"vocab_size": 290, "backend": backend}
    for name, labels, more in [
        ("labels", ints(0, bad), {}),
        ("labels", ints(0, bad), {"support_ids": ids(2, 1), "entropy": False}),
        ("score_ids", ints(0, 0), {"score_ids": ints(0, bad)[:, None]}),
        ("support_ids", ints(0, 0), {"support_ids": ints(0, bad)[:, None]}),
    ]:
        with pytest.raises(RuntimeError, match=f"{name}: .* outside the vocabulary"):
            linear_logprobs(hidden, weight, labels, **options, **more)


def python(code):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


@pytest.mark.gpu
def test_bad_label_is_a_device_assertion(backend):
    result = python(
        "from tests.support.cases import *; h, w, y = make()\n"
        f"logitless.linear_logprobs(h, w, y + 300, backend='{backend}')\n"
        "torch.cuda.synchronize()"
    )
    assert result.returncode and "outside the vocabulary" in result.stdout + result.stderr


def test_import_needs_only_torch_and_works_without_triton():
    result = python(
        "import sys, torch; sys.modules['triton'] = None; before = set(sys.modules)\n"
        "import logitless\n"
        "assert {name.split('.')[0] for name in set(sys.modules) - before} == {'logitless'}\n"
        "args = torch.zeros(1, 4), torch.zeros(2, 4), torch.tensor([1])\n"
        "print(logitless.linear_logprobs(*args).log_probs.item())\n"
        "logitless.linear_logprobs(*args, backend='fused')"
    )
    assert float(result.stdout) == pytest.approx(-0.6931472), result.stderr
    assert "backend='fused' cannot run: Triton does not import" in result.stderr


def test_the_op_survives_the_loss_of_private_names():
    result = python(
        "import torch\n"
        "del torch._C._dynamo.eval_frame._FrameExecStrategy, torch._C._TorchDispatchModeKey\n"
        "del torch._C._autograd._get_current_graph_task_keep_graph, torch._C._functorch.is_legacy_batchedtensor\n"
        "import logitless\n"
        "hidden, weight = torch.zeros(1, 2, requires_grad=True), torch.eye(2)\n"
        "logitless.linear_logprobs(hidden, weight, torch.tensor([1])).log_probs.sum().backward()\n"
        "print(hidden.grad.tolist())"
    )
    assert result.stdout == "[[-0.5, 0.5]]\n", result.stderr


def test_without_gluon_hopper_gets_the_portable_kernel():
    result = python(
        "import sys; sys.modules['triton.experimental.gluon'] = None\n"
        "from logitless.kernels.cards import card_for\n"
        "import logitless.ops.fused.passes\n"
        "print(card_for(90, 132).tiles.warp_specialized)"
    )
    assert result.stdout == "False\n", result.stderr


def test_auto_is_fused_wherever_it_can_run():
    assert plan.use_fused("auto", make()[0].device)


def test_fallback_off_the_cpu_warns_once(recwarn):
    assert not any(plan.use_fused("auto", torch.device("meta")) for _ in range(2))
    assert [str(w.message).count("the tensors are on meta") for w in recwarn] == [1]


@pytest.mark.parametrize("name", ["hidden", "weight", "bias", "temperature"])
def test_a_forward_mode_tangent_is_refused(backend, name):
    hidden, weight, labels = make()
    arguments = {"hidden": hidden, "weight": weight, "labels": labels, "bias": rand(300), "temperature": rand(37) + 1}
    with forward_ad.dual_level():
        arguments[name] = forward_ad.make_dual(arguments[name], torch.ones_like(arguments[name]))
        with pytest.raises(ValueError, match=f"{name} has a forward-mode tangent"):
            linear_logprobs(**arguments, backend=backend)


def test_transforms_that_hide_the_tensors_are_named(backend):
    hidden, weight, labels = make((2, 2))

    def total(hidden, labels=labels):
        return linear_logprobs(hidden, weight, labels, backend=backend).log_probs.sum()

    with pytest.raises(RuntimeError, match="torch.func or vmap"):
        torch.vmap(total)(hidden, labels)
    with pytest.raises(RuntimeError, match="torch.func or vmap"):
        torch.func.grad(total)(hidden)
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="torch.jit.trace cannot record"):
        warnings.simplefilter("ignore")  # torch's own, that it is deprecated
        torch.jit.trace(total, hidden)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, pytest.raises(TypeError, match="fake tensor"):
        total(mode.from_tensor(hidden))


def test_batched_gradients_are_named(backend):
    hidden, weight, labels = make((3,))
    out = linear_logprobs(hidden.requires_grad_(), weight, labels, backend=backend)
    with pytest.raises(RuntimeError, match="cannot take is_grads_batched=True"):
        torch.autograd.grad(out.log_probs, hidden, torch.eye(3, device=DEVICE), is_grads_batched=True)


@pytest.mark.parametrize("loss_fn", [lambda out: -out.top_log_probs[:, 0], lambda out: out.log_probs.detach()])
def test_a_token_loss_without_gradient_is_an_error(backend, loss_fn):
    hidden, weight, labels = make((3,))
    loss, _ = linear_token_loss(hidden.requires_grad_(), weight, labels, loss_fn, top_k=2, backend=backend)
    with pytest.raises(RuntimeError, match="does not require grad"):
        loss.backward()
    assert hidden.grad is None

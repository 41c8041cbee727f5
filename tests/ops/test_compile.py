"""torch.compile and CUDA graphs."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from logitless import linear_logprobs, linear_token_loss
from logitless.kernels.statistics import Upstream
from logitless.ops.arguments import parse
from logitless.ops.custom_ops import traced_forward
from logitless.ops.grad_sink import WeightAndGradSink
from logitless.ops.logprobs import logprobs_with_sink
from tests.support.cases import (
    DEVICE,
    assert_grads,
    assert_same_bits,
    assert_values,
    make,
    make_teacher,
    rand,
    rand_ids,
    run,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def every_option(n):
    options = {
        "temperature": rand(n) + 0.5,
        "mask": rand(n) > 0.2,
        "bias": rand(300),
        "softcap": 9.0,
        "top_k": 2,
        "logsumexp": True,
        "mean_logit": True,
    }
    return options | {
        "score_ids": rand_ids((n,), 3, 300),
        "support_ids": rand_ids((n,), 4, 300),
        "sum_p_squared": True,
    }


def sparse_with_teacher(n):
    cold = -30.0 * (torch.arange(300, device=DEVICE) >= 256)
    options = {"bias": cold, "mask": rand(n) > 0.1, "skip_mass": 0.01, "score_ids": rand_ids((n,), 2, 256)}
    return options | {"teacher": make_teacher((n,), bias=cold, logit_scale=0.9), "divergence": 0.5}


def kl_with_bf16_teacher(n):
    """With a bf16 student, one matmul serves both heads."""
    return {"teacher": make_teacher((n,), dtype=torch.bfloat16), "mask": rand(n) > 0.1}


@pytest.mark.slow
@pytest.mark.parametrize("options", [lambda n: {"temperature": 0.7}, every_option, sparse_with_teacher])
def test_one_graph_serves_every_token_count(backend, options):
    counter = CompileCounterWithBackend("inductor" if torch.cuda.is_available() else "aot_eager")
    compiled = torch.compile(linear_logprobs, fullgraph=True, dynamic=True, backend=counter)
    compilations = []
    for n in (5, 9, 14):
        out, grads = run(compiled, *make((n,)), backend=backend, **options(n))
        want, want_grads = run(linear_logprobs, *make((n,)), backend=backend, **options(n))
        assert_values(out, want, 1e-5)
        assert_grads(grads, want_grads, 1e-5)
        compilations.append(counter.frame_count)
    assert compilations == compilations[:1] * 3


def test_heads_that_share_a_matmul_keep_their_bits():
    compiled = torch.compile(linear_logprobs, fullgraph=True, backend="aot_eager")
    head, options = make((5,), dtype=torch.bfloat16), kl_with_bf16_teacher(5)
    assert_same_bits(*(run(function, *head, backend="fused", **options) for function in (compiled, linear_logprobs)))


def test_inductor_with_autocast_and_a_frozen_weight():
    hidden, weight, labels = make((3, 4))

    def loss(hidden):
        with torch.autocast(hidden.device.type, torch.bfloat16):
            return linear_logprobs(hidden * 2, weight, labels, backend="unfused").log_probs.mean()

    hidden.requires_grad_()
    grads = [torch.autograd.grad(f(hidden), hidden) for f in (torch.compile(loss, fullgraph=True), loss)]
    assert_grads(*grads, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [lambda n: {}, every_option, sparse_with_teacher])
def test_opcheck(backend, options):
    hidden, weight, labels = make((3,))
    keywords = linear_logprobs.__kwdefaults__ | {"backend": backend} | options(3)
    call = parse(hidden.requires_grad_(), WeightAndGradSink(weight.requires_grad_()), labels, keywords)
    arguments = (None, *call.inputs, *call.options)
    results = torch.library.opcheck(torch.ops.logitless.score, arguments)
    with torch.no_grad():
        saved = traced_forward(call.inputs, call.options, None).saved()
    upstream = Upstream(rand(3), rand(3), picked=saved.picked, divergence=rand(3) if call.options.beta else None)
    arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
    backward = (*arguments, *upstream, *saved, *call.needs)
    results |= torch.library.opcheck(torch.ops.logitless.score_backward, backward)
    assert set(results.values()) == {"SUCCESS"}


def one_pass(*args, **options):
    return linear_token_loss(*args, lambda out: out.log_probs - out.entropy, **options)


def test_one_pass_loss_runs_eagerly_inside_compiled_code(backend):
    compiled = torch.compile(one_pass, backend="aot_eager")
    assert_same_bits(run(compiled, *make(), backend=backend), run(one_pass, *make(), backend=backend))


def test_compiled_autograd_keeps_the_check_for_changes_in_place():
    hidden, weight, labels = make()

    def step(hidden):
        loss, _ = linear_token_loss(hidden, weight, labels, lambda out: out.log_probs.exp().mul_(2), backend="fused")
        loss.backward()

    with torch._dynamo.config.patch(compiled_autograd=True), pytest.raises(RuntimeError, match="in place"):
        torch.compile(step, backend="aot_eager")(hidden.requires_grad_())


@pytest.mark.parametrize("passes", [1, 2])
def test_backward_inside_compiled_code_unpacks_each_saved_tensor_once(passes):
    """Activation checkpointing raises otherwise."""

    def loss(hidden):
        args = hidden, *make()[1:]
        if passes == 1:
            return linear_token_loss(*args, lambda out: out.log_probs, backend="fused")[0]
        return linear_logprobs(*args, backend="unfused").log_probs.sum()

    hidden = make()[0].requires_grad_()
    torch.compile(lambda x: x.backward(), backend="eager")(checkpoint(loss, hidden, use_reentrant=False))
    assert_same_bits(hidden.grad, torch.autograd.grad(loss(hidden), hidden)[0])


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_graph_does_not_drop_a_tangent(how):
    hidden, weight, labels = make()

    class Head(torch.nn.Module):
        def forward(self, hidden):
            return linear_logprobs(hidden, weight, labels, backend="unfused").log_probs

    head = torch.export.export(Head(), (hidden,)).module() if how == "export" else Head()
    wrap = torch.compile(backend="aot_eager") if how == "compile" else lambda function: function
    with pytest.raises((RuntimeError, ValueError), match="no forward-mode derivative"):
        wrap(lambda hidden: torch.func.jvp(head, (hidden,), (hidden,)))(hidden)


def test_a_weight_with_a_gradient_buffer_runs_eagerly_inside_compiled_code():
    def grads(wrap):
        hidden, weight, labels = make(dtype=torch.bfloat16)
        buffer = torch.zeros_like(weight, dtype=torch.float32)
        wired = WeightAndGradSink(weight.requires_grad_(), lambda: buffer)
        function = wrap(lambda hidden: logprobs_with_sink(hidden * 2, wired, labels).log_probs.sum())
        with torch.no_grad():
            evaluated = function(hidden)
        function(hidden.requires_grad_()).backward()
        return evaluated, hidden.grad, buffer

    assert_same_bits(grads(torch.compile(backend="aot_eager")), grads(lambda function: function))


def test_export_records_the_op_and_refuses_the_one_pass_loss(backend):
    class Head(torch.nn.Module):
        def forward(self, *args):
            return linear_logprobs(*args, backend=backend).log_probs

    class Loss(torch.nn.Module):
        def forward(self, *args):
            return one_pass(*args, backend=backend)[0]

    assert_same_bits(torch.export.export(Head(), make()).module()(*make(seed=1)), Head()(*make(seed=1)))
    with pytest.raises(RuntimeError, match="torch.export cannot record"):
        torch.export.export(Loss(), make())


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_make_fx_records_the_op_and_refuses_the_one_pass_loss(backend, mode):
    def step(hidden, weight, labels):
        out, grads = run(linear_logprobs, hidden, weight, labels, lambda out: out.log_probs.sum(), backend=backend)
        return out.log_probs, *grads

    assert_same_bits(make_fx(step, tracing_mode=mode)(*make((3,)))(*make((3,), seed=1)), step(*make((3,), seed=1)))
    with pytest.raises(RuntimeError, match="make_fx and torch.export cannot record"):
        make_fx(lambda *args: one_pass(*args, backend=backend)[0], tracing_mode=mode)(*make((3,)))


@pytest.mark.parametrize("function", [linear_logprobs, one_pass])
def test_compiled_autograd_over_an_eager_forward(function):
    def grads(context):
        hidden, weight, labels = make(dtype=torch.bfloat16)
        out = function(hidden.requires_grad_(), weight.requires_grad_(), labels)
        loss = out[0] if function is one_pass else (out.log_probs - out.entropy).sum()
        with context:
            loss.backward()
        return hidden.grad, weight.grad

    compiled = torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager"))
    assert_same_bits(grads(compiled), grads(contextlib.nullcontext()))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [linear_logprobs, one_pass])
@pytest.mark.parametrize(
    "options",
    [
        lambda n: {"mask": rand(n) >= 0},
        lambda n: {"mask": rand(n) >= 0, "tolerance": 0.01},
        every_option,
        sparse_with_teacher,
        kl_with_bf16_teacher,
    ],
)
def test_cuda_graph_replays_with_another_mask(function, options):
    options = options(300)
    args = make((300,), *((512, 8192) if "tolerance" in options else ()), dtype=torch.bfloat16)
    upstream = rand(300)

    def step():
        return run(
            function,
            *args,
            lambda out: (
                (out.log_probs + (out.entropy if out.divergence is None else out.divergence)) * upstream
            ).sum(),
            **options,
        )

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for threshold in (0.5, 2, -1):
        options["mask"].copy_(rand(300, seed=9) > threshold)
        graph.replay()
        assert_same_bits(captured, step())

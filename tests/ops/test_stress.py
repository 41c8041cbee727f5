"""Real sizes, long runs and memory: what only a GPU can show."""

import contextlib
import time
from functools import partial

import pytest
import torch

from logitless import Teacher, linear_logprobs, linear_token_loss
from logitless.bench._measure.streams import holding_sms
from logitless.kernels.cards import card_for
from logitless.ops.shares import share_of_work, share_redone
from tests.support.cases import assert_grads, assert_same_bits, assert_values, rand, rand_ids, run
from tests.support.limits import limits, on_card
from tests.support.oracle import oracle
from tests.support.screening import assert_within_tolerance

pytestmark = pytest.mark.gpu
MIB = 2**20


def make(n, h, v):
    """As cases.make, in bf16 and on the device, which is quick at any size."""
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, h, dtype=torch.bfloat16, device="cuda") for rows in (n, v))
    return hidden, weight.mul_(3 / h**0.5), torch.randint(v, (n,), device="cuda")


def token_loss(out):
    return out.log_probs + 0.5 * out.entropy


def total_loss(out):
    return token_loss(out).sum()


def one_pass(*args, **options):
    return linear_token_loss(*args, token_loss, **options)


both_functions = pytest.mark.parametrize("function", [linear_logprobs, one_pass], ids=["two passes", "one pass"])


def every_option(n, v):
    options = {"temperature": rand(n) + 0.5, "mask": rand(n, seed=2) > 0.3, "sum_p_squared": True, "top_k": 8}
    return options | {"score_ids": rand_ids((n,), 8, v), "support_ids": rand_ids((n,), 20, v)}


@both_functions
@pytest.mark.parametrize(("n", "h", "v"), [(4500, 1024, 151936), (3000, 7168, 16160), (2100, 2880, 50257)])
def test_accuracy_at_real_shapes(function, n, h, v):
    args, options = make(n, h, v), {"temperature": rand(n) + 0.7, "mask": rand(n, seed=2) > 0.1}
    out, grads = run(function, *args, total_loss, **options)
    want_grads = [torch.zeros_like(x, dtype=torch.float64) for x in args[:2]]
    for rows in torch.arange(n, device="cuda").split(512):
        chunk_options = {name: x[rows] for name, x in options.items()}
        want, (d_hidden, d_weight) = run(oracle, args[0][rows], args[1], args[2][rows], total_loss, **chunk_options)
        assert_values(type(out)(out.log_probs[rows], out.entropy[rows]), want)
        want_grads[0][rows] = d_hidden
        want_grads[1] += d_weight
    assert_grads(grads, want_grads, 4e-3 if function is one_pass else 3e-3)


def test_logits_do_not_shrink_at_a_large_hidden_size():
    """Left alone, Hopper's truncation takes 1.6e-5 of each. A greedy token must still agree with itself."""
    hidden, weight, labels = make(256, 16384, 4096)
    got, want = (function(hidden, weight, labels).log_probs for function in (linear_logprobs, oracle))
    assert ((got - want) / want).mean().abs() < 2e-6
    best = linear_logprobs(hidden, weight, labels, top_k=1).top_ids
    options = {"temperature": 1e-8, "score_ids": best}
    out, grads = run(linear_logprobs, hidden, weight, labels, lambda out: out.scores.sum(), **options)
    assert not out.scores.any() and not any(grad.any() for grad in grads)


@both_functions
@pytest.mark.parametrize("arch", [80, 100], ids=["pointers", "descriptors"])
def test_the_portable_kernel_with_the_tiles_of_other_cards(function, arch, small_budgets):
    if arch == 100 and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("these tiles need TMA and 227 KiB of shared memory")
    args, options = make(700, 576, 3008), {"temperature": rand(700) + 0.7, "mask": rand(700, seed=2) > 0.1}
    with on_card(card_for(arch, torch.cuda.get_device_properties().multi_processor_count)):
        out, grads = run(function, *args, total_loss, **options)
    want, want_grads = run(oracle, *args, total_loss, **options)
    assert_values(out, want)
    assert_grads(grads, want_grads, 4e-3 if function is one_pass else 3e-3)


@pytest.mark.parametrize("arch", [None, 80], ids=["this card", "portable"])
@pytest.mark.parametrize(("n", "h", "v"), [(4500, 1024, 151936), (1100, 2880, 50257)])
def test_tolerance_at_real_shapes(arch, n, h, v):
    args, options = make(n, h, v), {"temperature": rand(n) + 0.7, "mask": rand(n, seed=2) > 0.1}
    sms = torch.cuda.get_device_properties().multi_processor_count
    with on_card(card_for(arch, sms)) if arch else contextlib.nullcontext():
        assert_within_tolerance(*args, 0.01, **options)
        assert 0 < share_redone(*args, tolerance=0.01, **options) < 0.5
        got, want = (run(linear_logprobs, *args, total_loss, tolerance=x, **options)[1] for x in (0.01, 0))
    assert_grads(got, [x.double() for x in want], 1e-2)


@pytest.mark.parametrize("loss", [lambda out: out.log_probs.sum(), total_loss], ids=["early dH", "with entropy"])
def test_a_frozen_head_at_a_real_shape(loss):
    hidden, weight, labels = make(1300, 1024, 151936)
    mask = rand(1300) > 0.1
    (got,) = torch.autograd.grad(loss(linear_logprobs(hidden.requires_grad_(), weight, labels, mask=mask)), hidden)
    assert_grads([got], run(oracle, hidden, weight, labels, loss, mask=mask)[1], 3e-3)


@both_functions
def test_fp32_at_a_real_shape(function):
    torch.manual_seed(0)
    args = torch.randn(1300, 2048, device="cuda"), torch.randn(100352, 2048, device="cuda") * 3 / 2048**0.5
    labels = torch.randint(100352, (1300,), device="cuda")
    (out, grads), (want, want_grads) = (run(f, *args, labels, total_loss) for f in (function, oracle))
    assert_values(out, want, 1e-4)
    assert_grads(grads, want_grads, 1e-4)


option_sets = pytest.mark.parametrize(
    "options",
    [lambda n, v: {}, every_option, lambda n, v: {"tolerance": 0.01}],
    ids=["plain", "every option", "tolerance"],
)


@option_sets
def test_a_token_has_the_same_bits_in_any_batch(options):
    hidden, weight, labels = make(9000, 512, 151936)
    options = options(9000, 151936)
    whole = linear_logprobs(hidden, weight, labels, **options)
    for size in (1, 17, 300, 9000):
        rows = torch.randperm(9000, device="cuda")[:size]
        part = {name: x[rows] if isinstance(x, torch.Tensor) else x for name, x in options.items()}
        want = type(whole)(*(None if x is None else x[rows] for x in vars(whole).values()))
        assert_same_bits(linear_logprobs(hidden[rows], weight, labels[rows], **part), want)


@both_functions
@option_sets
def test_a_hundred_repeats_give_the_same_bits_without_a_host_sync(function, options):
    args, options = make(4500, 512, 151936), options(4500, 151936)
    first = run(function, *args, total_loss, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        differences = torch.zeros((), dtype=torch.long, device="cuda")
        for _ in range(100):
            out, grads = run(function, *args, total_loss, **options)
            for a, b in zip(
                (out.log_probs, out.entropy, *grads), (*[*vars(first[0]).values()][:2], *first[1]), strict=True
            ):
                differences += (a != b).sum()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert differences == 0


@pytest.mark.parametrize(("n", "skip_mass"), [(48, 0.0), (700, 0.0), (9000, 0.0), (9000, 0.01)])
@pytest.mark.parametrize("with_teacher", [False, True])
def test_the_same_bits_beside_another_stream(n, skip_mass, with_teacher):
    """Some CTAs then get no SM. The others fetch their tiles, and never wait for the absent ones."""
    *args, bias = peaked(n, 2048, 50257)
    teacher = Teacher(args[0].roll(1, 0), args[1], bias) if with_teacher else None
    step = partial(run, linear_logprobs, *args, bias=bias, skip_mass=skip_mass, teacher=teacher)
    alone, _ = step(), step()
    with holding_sms(16, expected_seconds=30):
        beside = [step() for _ in range(3)]
    assert_same_bits([*beside, step()], [alone] * 4)


@pytest.mark.parametrize("temperature", [1.0, 0.05], ids=["in range", "recomputed"])
def test_cross_entropy_at_a_real_shape(temperature):
    """Two chunks, of which only the first has tokens without gradient."""
    args, upstream = make(1200, 1024, 151936), torch.cat([rand(500) > 0.3, rand(700) + 0.5])
    options = {"entropy": False, "temperature": temperature}
    with limits(one_pass=200 * MIB):
        _, grads = run(
            lambda *a, **k: linear_token_loss(*a, lambda x, g: x.log_probs * g, upstream, **k), *args, **options
        )
    _, want = run(oracle, *args, lambda out: (out.log_probs * upstream).sum(), **options)
    assert_grads(grads, want, 3e-3)


def settled_memory():
    time.sleep(1)  # autograd's GPU thread can hold the last gradients for a moment after they are returned
    return torch.cuda.memory_allocated()


def test_two_thousand_steps_neither_compile_nor_grow(monkeypatch):
    import triton

    hidden, weight, labels = make(2100, 256, 4096)
    temperature = rand(2100) + 0.5

    def step(n, start):
        rows = slice(start, start + n)
        function = one_pass if n % 2 else linear_logprobs
        run(function, hidden[rows], weight, labels[rows], total_loss, temperature=temperature[rows])

    step(200, 0)
    step(201, 0)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    allocated = settled_memory()
    for n in range(1, 2001):
        step(n, n % 7)
    assert not compiled
    assert settled_memory() <= allocated


def extra_memory(function):
    """The peak beyond what was there before and what the call returns."""
    settled_memory()
    torch.cuda.reset_peak_memory_stats()
    result = function()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra


@pytest.mark.parametrize("n", [4096, 40960])
def test_memory_is_bounded(n):
    h, v = 1024, 151936
    args = make(n, h, v)
    assert extra_memory(lambda: linear_logprobs(*args)) <= 64 * MIB + 2 * n * h
    assert extra_memory(lambda: linear_logprobs(*args, top_k=64)) <= 176 * MIB + 2 * n * h + 48 * 64 * n
    assert extra_memory(lambda: run(linear_logprobs, *args, total_loss)) <= 320 * MIB + 6 * n * h
    assert extra_memory(lambda: run(one_pass, *args)) <= 1280 * MIB + 6 * n * h + 4 * v * h
    assert extra_memory(lambda: run(linear_logprobs, *args, total_loss, backend="unfused")) <= 320 * MIB + 6 * n * h


@pytest.mark.parametrize(("n", "h"), [(4096, 1024), (40960, 1024), (16384, 4096)])
def test_memory_is_bounded_with_tolerance_and_with_a_frozen_head(n, h):
    hidden, weight, labels = make(n, h, 151936)
    screened, more = partial(linear_logprobs, tolerance=0.01), 384 * MIB + n * h
    assert extra_memory(lambda: screened(hidden, weight, labels)) <= 64 * MIB + 2 * n * h + more
    assert extra_memory(lambda: run(screened, hidden, weight, labels, total_loss)) <= 320 * MIB + 6 * n * h + more

    def frozen_step():
        return torch.autograd.grad(linear_logprobs(hidden.requires_grad_(), weight, labels).log_probs.sum(), hidden)

    assert extra_memory(frozen_step) <= 320 * MIB + 6 * n * h


def test_the_fallbacks_forward_is_bounded_at_a_large_hidden_size():
    n, h = 1024, 7168
    args = make(n, h, 16160)
    assert extra_memory(lambda: linear_logprobs(*args, backend="unfused")) <= 64 * MIB + 2 * n * h


def peaked(n, h, v):
    """As in a trained model, most of the probability and of the labels is on low ids."""
    hidden, weight, _ = make(n, h, v)
    bias = -2.5 * torch.arange(1, v + 1, device="cuda").log()
    sampled = [(x.float() @ weight.float().T + bias).softmax(1).multinomial(1)[:, 0] for x in hidden.split(512)]
    return hidden, weight, torch.where(rand(n) < 0.9, torch.cat(sampled), (rand(n, seed=2) * v).long()), bias


@pytest.mark.parametrize(("n", "h", "v"), [(16384, 1024, 151936), (4500, 4096, 100352), (300, 2880, 50257)])
def test_the_sparse_backward_at_real_shapes(n, h, v):
    """It is close to the exact one, repeatable, free of host syncs, and within the same memory."""
    *args, bias = peaked(n, h, v)
    options = {"bias": bias, "mask": rand(n, seed=3) > 0.1}
    exact = run(linear_logprobs, *args, total_loss, **options)
    options["skip_mass"] = 1e-3
    assert share_of_work(*args, **options) < 0.6
    out, grads = run(linear_logprobs, *args, total_loss, **options)
    assert_same_bits(out, exact[0])
    assert_grads(grads, [x.double() for x in exact[1]], 4e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [run(linear_logprobs, *args, total_loss, **options)[1] for _ in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(repeats, [grads] * 10)
    assert extra_memory(lambda: run(linear_logprobs, *args, total_loss, **options)) <= 320 * MIB + 6 * n * h


@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl", 0.5])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_teacher_at_real_shapes(passes, divergence):
    hidden, weight, labels = make(1300, 1024, 151936)
    options = {"teacher": Teacher(*make(1300, 2048, 152064)[:2]), "vocab_size": 151900, "divergence": divergence}
    args = hidden, weight, labels % 151900
    function = linear_logprobs if passes == 2 else lambda *a, **k: linear_token_loss(*a, lambda x: x.divergence, **k)
    want, want_grads = run(oracle, *args, lambda out: out.divergence.sum(), **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, grads = run(function, *args, lambda out: out.divergence.sum(), **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_values(out, want)
    assert_grads(grads, want_grads, 4e-3)


@pytest.mark.parametrize("option", ["skip_mass", "teacher", "tolerance"])
def test_no_compilation_as_the_tokens_vary(option, monkeypatch):
    import triton

    hidden, weight, labels, bias = peaked(1100, 512, 4096)

    def step(n):
        options = {"teacher": Teacher(-hidden[:n], weight)} if option == "teacher" else {option: 0.01}
        run(linear_logprobs, hidden[:n], weight, labels[:n], bias=bias, **options)

    step(200)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for n in (1, 2, 16, 127, 128, 129, 257, 384, 1024, 1099):
        step(n)
    assert not compiled


@pytest.mark.large
@both_functions
def test_a_million_tokens(function):
    """1024 copies of 1024 tokens, which puts hidden past 2³¹ elements and makes every term of dW add up."""
    hidden, weight, labels = make(1024, 4096, 151936)
    out, (d_hidden, d_weight) = run(function, hidden.repeat(1024, 1), weight, labels.repeat(1024), total_loss)
    for x in (out.log_probs, out.entropy, d_hidden):
        assert torch.equal(x[:1024], x[-1024:])
    d_hidden = d_hidden[-1024:].clone()
    want, want_grads = run(oracle, hidden, weight, labels, total_loss)
    assert_values(type(out)(out.log_probs[-1024:], out.entropy[-1024:]), want)
    assert_grads([d_hidden, d_weight / 1024], want_grads, 4e-3 if function is one_pass else 3e-3)


@pytest.mark.large
@both_functions
def test_a_weight_past_two_to_the_31_elements(function, backend):
    """Only its first and last rows take probability, so that the oracle needs only those."""
    hidden, weight, labels = make(200, 12288, 256000)
    rows = torch.cat([torch.arange(1000), torch.arange(255000, 256000)]).cuda()
    bias = torch.full((256000,), -torch.inf, device="cuda").index_fill(0, rows, 0)
    labels, ids = (labels % 2000).index_fill(0, rows[:9], 1999), rand_ids((200,), 4, 2000).clamp(min=0)
    options = {"bias": bias, "score_ids": rows[ids], "backend": backend}
    out, (d_hidden, d_weight, _) = run(function, hidden, weight, rows[labels], total_loss, **options)
    want, want_grads = run(oracle, hidden, weight[rows], labels, total_loss, score_ids=ids)
    assert_values(out, want)
    assert_grads([d_hidden, d_weight[rows]], want_grads, 4e-3 if function is one_pass else 3e-3)
    assert not d_weight[1000:255000].any()

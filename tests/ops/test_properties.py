"""What must hold for every shape, dtype, layout and combination of options. Seeded, so a failure repeats.

LOGITLESS_EXAMPLES=n runs n examples of each property, on larger shapes if there is a GPU.
"""

import math
import os
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from logitless import LogProbs, linear_logprobs, linear_token_loss
from tests.support.cases import (
    DEVICE,
    DIFFERENTIABLE,
    FIELDS,
    VALUE_TOLERANCE,
    assert_same_bits,
    make,
    rand,
    rand_ids,
    run,
)
from tests.support.oracle import oracle
from tests.support.ranks import run_ranks

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

EXAMPLES = int(os.environ.get("LOGITLESS_EXAMPLES", 0))
ON_GPU = DEVICE.type == "cuda"
SMALL = {"n": 140, "h": 80, "v": 600}
LARGE = {"n": 2500, "h": 1100, "v": 40_000} if ON_GPU and EXAMPLES else SMALL

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROUNDING = {BF16: 2**-8, FP16: 2**-11, FP32: 2**-24}
# A GPU compiles for each of these. "ragged" makes H and V odd; otherwise they are multiples of 16.
COMBINATIONS = [
    (BF16, "entropy"),
    (BF16, "entropy one_pass"),
    (BF16, "ragged"),
    (BF16, "ragged entropy one_pass bias softcap score_ids"),
    (BF16, "entropy logit_scale sum_p_squared top_k score_ids"),
    (BF16, "ragged entropy logit_dtype bias top_1 support_ids"),
    (BF16, "support_ids"),
    (FP16, "ragged entropy softcap logit_scale"),
    (FP16, "one_pass top_1"),
    (FP16, "entropy bias score_ids"),
    (FP32, "ragged entropy bias top_k score_ids support_ids"),
    (FP32, "entropy one_pass softcap sum_p_squared"),
]
FEATURES = sorted({name for _, names in COMBINATIONS for name in names.split()})
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda x: torch.stack([x, torch.ones_like(x)], -1)[..., 0],
    "padded rows": lambda x: torch.cat([x, torch.ones_like(x)], -1)[..., : x.shape[-1]],
    "misaligned": lambda x: torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape),
}


class Case(NamedTuple):
    dtype: torch.dtype
    features: list[str]
    shape: tuple[int, ...]
    h: int
    v: int
    padding: int  # rows of the weight past vocab_size
    k: int
    temperature: str
    scored: float  # the share of tokens that the mask keeps
    layouts: list[str]
    seed: int


@st.composite
def cases(draw, limits, ranks=1):
    combination = st.sampled_from(COMBINATIONS).map(lambda pair: (pair[0], pair[1].split()))
    if not ON_GPU:
        features = st.lists(st.sampled_from(FEATURES), unique=True, min_size=3)
        combination |= st.tuples(st.sampled_from(list(ROUNDING)), features)
    dtype, features = draw(combination)

    def size(most):
        """Hypothesis alone would favour small numbers, and seldom meet the edge of a tile."""
        edges = [x + d for x in (2, 16, 64, 128, 256, 512, 2048) for d in (-1, 0, 1) if x + d <= most]
        return draw(st.integers(1, most).map(lambda x: most + 1 - x) | st.sampled_from(edges))

    # The interpreter takes a launch for each token's ids, and for each row of a sparse dW.
    slow = not ON_GPU and {"score_ids", "support_ids", "top_1", "top_k"} & set(features)
    n, h = size(6 if slow else limits["n"]), size(limits["h"])
    v = size(40 if slow and "support_ids" in features else limits["v"])
    h, v = (max(3, x | 1) if "ragged" in features else -(-x // 16) * 16 for x in (h, v))
    batch = draw(st.sampled_from([(), (1,), (3,)]))
    padding = draw(st.sampled_from([0, 5, v]))
    # 1 / T overflows an fp16 gradient, and would magnify the rounding of a cap or a scale.
    tiny = dtype != FP16 and not {"softcap", "logit_scale"} & set(features)
    return Case(
        dtype,
        features,
        shape=(-(-n // (math.prod(batch) * ranks)) * ranks, *batch),
        h=h,
        v=v,
        padding=padding + -(v + padding) % ranks,
        k=min(v, max(2, size(70 if ON_GPU else 5))),
        temperature=draw(st.sampled_from(["per token", "per sample", "number"] + ["any size"] * tiny)),
        scored=draw(st.sampled_from([0.7, 1.0, 1.0, 0.95, 0.1])),
        layouts=draw(st.lists(st.sampled_from(list(LAYOUTS)), min_size=3, max_size=3)),
        seed=draw(st.integers(0, 10**6)),
    )


def examples(count):
    return hypothesis.settings(
        max_examples=EXAMPLES or count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],  # shrinking would take many minutes
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def build(case, exact=True):
    """The op's arguments, and the upstream gradient of each differentiable field.

    With `exact` the inputs lie on a grid where fp32 holds every logit exactly. Then ties, rounded logits and
    tiny temperatures have one right answer.
    """
    shape, v, rows, seed = case.shape, case.v, case.v + case.padding, case.seed
    hidden, weight, labels = make(shape, case.h, rows, seed=seed)
    bias = rand(rows, seed=seed + 1) * 4 - 2
    if exact:
        hidden, weight, bias = (hidden * 8).round() / 8, (weight * 64).round() / 64, (bias * 32).round() / 32

    def some(share, salt):
        return rand(*shape, seed=seed + salt) < share

    likeliest = (hidden @ weight[:v].T).argmax(-1)
    labels = torch.where(some(0.3, 2), likeliest, labels % v)
    mask, ignored = some(case.scored, 3), some(0.1 * (case.scored < 1), 4)
    labels = labels.masked_fill(ignored, -100).masked_fill(~mask, rows + 7).to(torch.int32 if seed % 2 else None)
    hidden[ignored | ~mask], weight[v:], bias[v:] = math.nan, math.nan, math.nan

    uniform = rand(*shape, seed=seed + 5)
    temperature = {
        "number": 0.7,
        "per sample": uniform[:1] + 0.5,
        "per token": uniform * 2 + 0.25,
        "any size": torch.where(some(0.1, 6), 0, 10 ** (uniform * 12 - 9)),
    }[case.temperature]
    offered = {
        "bias": bias.to(case.dtype),
        "logit_scale": 0.9,
        "softcap": 20.0,
        "logit_dtype": BF16,
        "sum_p_squared": True,
        "score_ids": rand_ids(shape, case.k, v, seed + 7),
        "support_ids": rand_ids(shape, case.k, v, seed + 10),
        "top_k": case.k,
    }
    options = {name: offered[name] for name in case.features if name in offered}
    options |= {
        "temperature": temperature,
        "mask": mask,
        "vocab_size": v,
        "entropy": "entropy" in case.features,
    }
    options |= {"top_k": 1} if "top_1" in case.features else {}

    upstream = [rand(*shape, *rest, seed=seed + 13 + i) * 2 - 1 for i, rest in enumerate([(), (), (case.k,)])]
    for i, x in enumerate(upstream):
        x[some(0.3 * (seed % 3), 16 + i)] = 0
    for_hidden, for_weight, for_others = (LAYOUTS[name] for name in case.layouts)
    options = {name: for_others(x) if torch.is_tensor(x) else x for name, x in options.items()}
    return (
        (for_hidden(hidden.to(case.dtype)), for_weight(weight.to(case.dtype)), for_others(labels)),
        options,
        upstream,
    )


def token_losses(out, g, e, s):
    losses = out.log_probs * g + (0 if out.entropy is None else out.entropy * e)
    return losses if out.scores is None else losses + (out.scores * s).sum(-1)


def evaluate(case, args, options, upstream, **more):
    """The result and the gradients, by the one-pass loss if the case says so."""

    def one_pass(*args, **options):
        return linear_token_loss(*args, token_losses, *upstream, **options)

    function = one_pass if "one_pass" in case.features else linear_logprobs
    return run(function, *args, lambda out: token_losses(out, *upstream).sum(), **options, **more)


def expected(case, args, options, upstream):
    """The oracle's result and gradients, and how far rounding may move each element of those gradients.

    The terms of a gradient cancel, so the bound is on the sum of their sizes and not on the gradient itself.
    """
    hidden, weight, labels = args
    want, grads = run(oracle, *args, lambda out: token_losses(out, *upstream).sum(), **options)
    every_id = torch.arange(case.v, device=DEVICE).expand(*case.shape, case.v)
    full = oracle(*args, **options | {"score_ids": every_id, "entropy": True, "top_k": None})
    scored = (options["mask"] & (labels != -100))[..., None]
    g, e, s = upstream[0].abs()[..., None], upstream[1].abs()[..., None], upstream[2].abs()
    label = torch.where(scored, labels[..., None], 0).long()

    def spread(ids, values):
        return torch.zeros_like(full.scores).scatter_add(-1, ids.clamp(min=0), (values * (ids >= 0)).double())

    # The one-pass loss keeps log p in fp16. Everything else before the last roundings is fp32.
    slack = 2**-9 if "one_pass" in case.features and case.dtype != FP32 else 2**-14

    def error_of_p(log_p):
        return log_p.exp() * (2 * ROUNDING[case.dtype] + slack * (1 - log_p.clamp(min=-1e3)))

    factor = g + (e * (1 + full.entropy[..., None] - full.scores) if options["entropy"] else 0)
    direct, dz = spread(label, g), 0
    if "score_ids" in options:
        factor, direct = factor + s.sum(-1, keepdim=True), direct + spread(options["score_ids"], s)
    if "support_ids" in options:
        outside = spread(torch.cat([options["support_ids"], label], -1), 1) == 0
        dz = g * error_of_p(full.scores.masked_fill(outside, -math.inf).log_softmax(-1))
    dz = dz + factor * error_of_p(full.scores) + direct * (2 * ROUNDING[case.dtype] + slack)
    dz = dz * scored / torch.as_tensor(options["temperature"], device=DEVICE).clamp(min=1e-8)[..., None]
    dz = dz + scored * dz.max() * (2**-24 if case.dtype == FP16 else 2**-60)  # underflow
    dz = torch.nn.functional.pad(dz, (0, case.padding)).flatten(0, -2)
    hidden, weight = (x.double().nan_to_num().abs() for x in (hidden, weight))
    bounds = [(dz @ weight).view(hidden.shape), dz.T @ hidden.flatten(0, -2), dz.sum(0)]
    smallest = torch.finfo(case.dtype).smallest_normal * torch.finfo(case.dtype).eps
    return want, grads, [torch.where(x > 0, x + smallest, 0) for x in bounds]


def assert_close_results(got, want):
    for name in FIELDS:
        a, b = getattr(got, name), getattr(want, name)
        assert (a is None) == (b is None), name
        if a is not None:
            rtol = 0 if name == "top_ids" else 2e-6  # a log-prob at a tiny temperature is huge
            torch.testing.assert_close(
                a.double(), b.double(), atol=VALUE_TOLERANCE, rtol=rtol, msg=f"{name}: {{}}".format
            )
    assert (got.log_probs <= 0).all() and (got.entropy is None or (got.entropy >= 0).all())


def assert_within(grads, want, bounds):
    for name, a, b, bound in zip(["hidden", "weight", "bias"], grads, want, bounds, strict=False):
        assert a.shape == b.shape
        error = (a.double() - b).abs()
        assert (error <= bound).all(), f"gradient of {name}: {(error / bound)[error != 0].max():.3g} of its bound"


def check_against_fp64(case):
    problem = build(case)
    want, want_grads, bounds = expected(case, *problem)
    for backend in ("fused", "unfused"):
        got, grads = evaluate(case, *problem, backend=backend)
        assert_close_results(got, want)
        assert_within(grads, want_grads, bounds)


@examples(24)
@hypothesis.given(cases(LARGE))
def test_both_backends_equal_fp64(case):
    check_against_fp64(case)


@examples(8)
@hypothesis.given(case=cases(SMALL | {"n": 300}))
def test_both_backends_equal_fp64_in_many_chunks(small_budgets, case):
    check_against_fp64(case)


@pytest.mark.slow
@examples(5)
@hypothesis.given(cases(LARGE), st.sampled_from([-1024, 1024, -96, 96]))
def test_shifting_all_logits_changes_nothing(case, shift):
    """Not a bit, since the logits are exact and only their differences are ever scaled."""
    inexact = {"softcap", "logit_scale", "logit_dtype"}
    case = case._replace(features=[name for name in case.features if name not in inexact])
    (hidden, weight, labels), options, upstream = build(case)
    hidden[..., 0] = 1
    for backend in ("fused", "unfused"):
        results = []
        for weight[:, 0] in (0, shift):
            out, (d_hidden, *others) = evaluate(case, (hidden, weight, labels), options, upstream, backend=backend)
            results.append([out, d_hidden[..., 1:], *others])
        assert_same_bits(*results)


@examples(5)
@hypothesis.given(cases(LARGE), st.floats(0, 1))
def test_permuting_and_splitting_the_batch_changes_no_bit(case, cut):
    (hidden, weight, labels), options, upstream = build(case, exact=False)
    whole, _ = evaluate(case, (hidden, weight, labels), options, upstream, backend="fused")
    order = rand(labels.numel(), seed=case.seed).argsort()
    for tokens in order.tensor_split([round(cut * len(order))]):

        def take(x, tokens=tokens):
            rest = x.shape[labels.dim() :]
            return x.expand(case.shape + rest).reshape(-1, *rest)[tokens]

        own = {name: take(x) if torch.is_tensor(x) and name != "bias" else x for name, x in options.items()}
        args = take(hidden), weight, take(labels)
        part, _ = evaluate(case, args, own, [take(x) for x in upstream], backend="fused")
        assert_same_bits(part, LogProbs(*(None if x is None else take(x) for x in vars(whole).values())))


def check_on_this_rank(case, backend, sequence_parallel):
    args, options, upstream = build(case)
    _, want_grads, bounds = expected(case, args, options, upstream)
    alone = linear_logprobs(*args, **options, backend=backend)

    def shards(tensors):
        return [
            x.chunk(dist.get_world_size())[dist.get_rank()] if i or sequence_parallel else x
            for i, x in enumerate(tensors)
        ]

    hidden, weight, bias = shards([*args[:2], options.get("bias", args[1])])
    options |= {"bias": bias} if "bias" in options else {}
    parallel = {"group": dist.group.WORLD, "sequence_parallel": sequence_parallel, "backend": backend}
    out, grads = evaluate(case, (hidden, weight, args[2]), options, upstream, **parallel)
    assert_close_results(out, alone)
    assert_within(grads, shards(want_grads), shards(bounds))
    shared = [getattr(out, name) for name in DIFFERENTIABLE] + [None if sequence_parallel else grads[0]]
    return [x.detach().cpu() for x in shared if x is not None]


RANKS = 3 if EXAMPLES else 2


@examples(5)
@hypothesis.given(cases(LARGE, RANKS), st.sampled_from(["fused", "unfused"]), st.booleans())
def test_many_ranks_equal_one(case, backend, sequence_parallel):
    first, *others = run_ranks(RANKS, check_on_this_rank, case, backend, sequence_parallel)
    assert_same_bits(others, [first] * len(others))

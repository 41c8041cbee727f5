"""The plan says what a call launches, and decides as documented at real sizes."""

import logging
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from logitless import Teacher, linear_logprobs, linear_token_loss
from logitless.kernels.cards import card_for
from logitless.kernels.statistics import Upstream
from logitless.ops import plan as plans
from logitless.ops.fused import passes
from logitless.ops.plan import Keep, Scan, Schedule, backward_kernels, forward_kernels
from tests.support.cases import make, make_low_rank, make_teacher, rand, rand_ids
from tests.support.launches import launched
from tests.support.limits import SMALLEST, limits, on_card

N, V = 130, 520


def teacher():
    return make_teacher((N,), v=V, dtype=torch.bfloat16)


CALLS = {
    "kept": dict,
    "recomputed": lambda: {"memory_budget": 0},
    "partly kept": lambda: {"memory_budget": 140_000},
    "frozen": lambda: {"frozen": True, "memory_budget": 2 * 128 * V},
    "fp32": lambda: {"dtype": torch.float32, "top_k": 2},
    "pins": lambda: {"support_ids": rand_ids((N,), 2, V), "entropy": False},
    "sparse": lambda: {"skip_mass": 0.01},
    "screened": lambda: {"tolerance": 0.01, "memory_budget": 0, "low_rank": make_low_rank((N,), v=V)},
    "pair": lambda: {"teacher": teacher()},
    "one pass": lambda: {"one_pass": True, "entropy": False},
    "one pass, mixture": lambda: {"one_pass": True, "teacher": teacher(), "divergence": 0.5},
    "one pass, joined": lambda: {"one_pass": True, "teacher": teacher(), "h": 128},
}


def step(frozen=False, one_pass=False, dtype=torch.bfloat16, h=48, **options):
    """Returns the upstream gradients that its loss gives."""
    hidden, weight, labels = make((N,), h, V, dtype)
    head = hidden.requires_grad_(), weight.requires_grad_(not frozen), labels
    name = "divergence" if "teacher" in options else "log_probs"
    if one_pass:
        linear_token_loss(*head, lambda out: getattr(out, name), backend="fused", **options)[0].backward()
    else:
        getattr(linear_logprobs(*head, backend="fused", **options), name).sum().backward()
    return Upstream(**{"picked" if "support_ids" in options else name: rand(N)})


@pytest.mark.parametrize("name", CALLS)
def test_it_names_the_kernels_that_run_and_a_rehearsal_finds_them(name):
    runs, call_pass = [], passes.call_pass

    def rehearsed_first(function, plan, key, launch, args):
        rehearsal = mock.Mock(sms=launch.sms, tiles=launch.tiles)
        passes.rehearse(function, plan, args, rehearsal)
        result = call_pass(function, plan, key, launch, args)
        assert [call.args[0].fn for call in rehearsal.call_args_list] == [x[0] for x in launch.signatures]
        runs.append(plan)
        return result

    with (
        limits(one_pass=SMALLEST["one_pass"], least_screened=(0, 0), least_chunk=128),
        mock.patch.object(passes, "call_pass", rehearsed_first),
        launched() as names,
    ):
        upstream = step(**CALLS[name]())
    assert set(names) == {*forward_kernels(runs[0]), *backward_kernels(runs[0], upstream)}


def plan_on_an_h100(n, h, v, frozen=False, grad=True, caller="eager", dtype=torch.bfloat16, **options):
    from logitless.ops.arguments import parse, without_sink
    from logitless.ops.logprobs import with_defaults

    hidden, weight = (torch.zeros(1, dtype=dtype).expand(rows, h) for rows in (n, v))
    with on_card(card_for(90, 132)), mock.patch.object(plans, "obstacle", lambda device: None):
        head = hidden.requires_grad_(grad), without_sink(weight.requires_grad_(grad and not frozen))
        call = parse(*head, torch.zeros(n, dtype=torch.long), with_defaults(options))
        return plans.plan_for(call.inputs, call.options, call.needs, caller)


def test_the_printout_has_the_backward_of_a_support():
    plan = plan_on_an_h100(300, 64, 1000, support_ids=torch.zeros(300, 4, dtype=torch.long), entropy=False)
    assert str(plan).endswith("forward: pick\n  backward, for a loss of the log-probs: sparse_product")


def test_the_one_pass_loss_does_not_split_a_large_fp32_weight():
    small, large = (plan_on_an_h100(1024, h, 151936, caller="token loss", dtype=torch.float32) for h in (1024, 4096))
    assert (small.schedule, large.schedule) == (Schedule.ONE_PASS, Schedule.TWO_PASSES)


def test_a_trainers_cross_entropy_takes_two_passes_only_where_they_keep_every_logit():
    def suffice(n, **options):
        plan = plan_on_an_h100(n, 4096, 151936, **options)
        operand = torch.empty(0, dtype=plan.options.dtype)
        answer = plans.two_passes_suffice(mock.Mock(hidden=operand, weight=operand, token_count=n), plan.options)
        assert not answer or plan.kept_rows == 151936
        return answer

    assert suffice(256) and suffice(1024) and suffice(256, frozen=True)
    assert not (suffice(1025) or suffice(256, memory_budget=2**26) or suffice(256, dtype=torch.float32))
    assert not suffice(16384, memory_budget=2**34)  # one pass saves a read and a write of the logits


def test_what_is_kept_at_real_sizes():
    assert plan_on_an_h100(8192, 7168, 16160).kept_rows == 16160  # a shard of a large model
    assert plan_on_an_h100(48, 4096, 151936).kept_rows == 151936
    assert 0.25 < plan_on_an_h100(4096, 4096, 124160).kept_rows / 124160 < 0.35
    assert plan_on_an_h100(16384, 4096, 151936).keep is None
    assert plan_on_an_h100(12007, 4096, 151936, memory_budget=2 * 12007 * 151936).kept_rows == 151936
    frozen = plan_on_an_h100(16384, 4096, 151936, frozen=True)
    assert (frozen.schedule, frozen.keep) == (Schedule.EARLY_DH, Keep.EXPONENTIALS)
    assert plan_on_an_h100(16384, 4096, 151936, caller="token loss").schedule is Schedule.ONE_PASS
    assert (
        plan_on_an_h100(16384, 4096, 151936, caller="token loss", memory_budget=2**29).schedule is Schedule.TWO_PASSES
    )


@pytest.mark.parametrize("n", [1, 300, 100_000])
@pytest.mark.parametrize("grad", [False, True])
def test_whether_tolerance_applies_depends_on_the_head_and_the_options_alone(n, grad):
    def scan(h=1024, v=151936, **options):
        return plan_on_an_h100(n, h, v, grad=grad, tolerance=0.01, **options).scan

    other = Teacher(*(torch.zeros(1, dtype=torch.bfloat16).expand(rows, 64) for rows in (n, 151936)))
    assert scan() is scan(top_k=1, sum_p_squared=True, logsumexp=True, entropy=False) is Scan.SCREENED
    assert Scan.SCREENED not in (scan(h=256), scan(v=1000), scan(top_k=2), scan(mean_logit=True), scan(teacher=other))


def test_a_new_plan_is_logged_once(caplog):
    with caplog.at_level(logging.DEBUG, "logitless"):
        for n in 3, 5:
            linear_logprobs(*make((n,), 16, 23, torch.bfloat16), backend="fused")
    (message,) = caplog.messages
    assert "128 slots × H 16 × V 23" in message and "assign_slots, pack, matmul:sum_tile, merge_tiles" in message

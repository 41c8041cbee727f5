"""Faults that were planted on purpose, or found by reading, and that no other test noticed."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import GRAD_TOLERANCE, assert_grads, assert_values, check, make, rand, rand_ids, run, weighted_loss
from oracle import oracle
from ranks import run_ranks

from logitless import linear_logprobs, linear_token_loss
from logitless._wiring import WiredWeight


def sum_of_log_probs(out):
    return out.log_probs.sum()


def test_live_tokens_on_both_sides_of_a_block_of_the_packing_kernel(device):
    mask = torch.arange(4200, device=device) % 500 == 150
    check(*make((4200,), 16, 20), "fused", mask=mask)


def test_sparse_gradient_of_a_wide_head():
    check(*make((2,), 1040, 5), "fused", support_ids=rand_ids((2,), 3, 5), entropy=False)


def test_one_pass_loss_whose_top_k_takes_several_chunks(monkeypatch):
    monkeypatch.setattr("logitless.kernels.scan.TOP_K_BYTES", 0)
    args = make((130,), 16, 20)

    def one_pass(*args):
        return linear_token_loss(*args, lambda out: out.log_probs, top_k=2, backend="fused")

    want, want_grads = run(oracle, *args, sum_of_log_probs, top_k=2)
    got, grads = run(one_pass, *args)
    assert_values(got, want)
    assert_grads(grads, want_grads, GRAD_TOLERANCE[torch.float32])


def test_scaling_the_one_pass_loss_scales_the_bias_gradient(backend):
    args, bias = make((5,), 16, 20), rand(20)

    def one_pass(*args, **options):
        loss, out = linear_token_loss(*args, lambda out: out.log_probs, **options)
        return loss * 0.3, out

    _, want = run(oracle, *args, lambda out: out.log_probs.sum() * 0.3, bias=bias)
    assert_grads(run(one_pass, *args, bias=bias, backend=backend)[1], want, GRAD_TOLERANCE[torch.float32])


def test_gradient_of_an_unscored_token_does_not_set_the_fp16_scale(device):
    """Padding has a temperature of 0, so its coefficients dwarf those of the real tokens."""
    mask = torch.arange(6, device=device) > 0
    upstream = torch.where(mask, 1.0, 1e6)
    args = make((6,), dtype=torch.float16)
    check(*args, "fused", lambda out: (out.log_probs * upstream).sum(), mask=mask, temperature=mask.float())


@pytest.mark.parametrize("options", [{"logit_scale": 0.9}, {"softcap": 30.0}], ids=str)
def test_scaled_logits_at_a_tiny_temperature(backend, options):
    """A GPU's compiler may fuse the scaling with x − maximum, whose rounding residue 1 / T then magnifies."""
    hidden, weight, labels = make((9,), dtype=torch.bfloat16)
    options = options | {"temperature": 1e-8}
    _, grads = run(linear_logprobs, hidden, weight, labels, sum_of_log_probs, backend=backend, **options)
    _, want = run(oracle, hidden, weight, labels, sum_of_log_probs, **options)
    assert_grads(grads, want, GRAD_TOLERANCE[torch.bfloat16])


def test_large_bias_does_not_overflow_in_the_slots_past_the_last_token(backend, device):
    bias = torch.zeros(32, device=device)
    bias[3] = 130
    check(*make((5,), 16, 32), backend, sum_of_log_probs, bias=bias)


def test_nan_shows_in_the_gradients_even_if_the_loss_clips_it(backend):
    hidden, weight, labels = make((5,))
    hidden[1, 0] = torch.nan
    _, grads = run(
        linear_logprobs,
        hidden,
        weight,
        labels,
        lambda out: out.log_probs.clamp(min=-50).sum(),
        backend=backend,
    )
    assert grads[0].isnan().any(1).tolist() == [False, True, False, False, False]
    assert grads[1].isnan().any()


def hidden_grad_over_ranks(reduce_hidden_grad=True, **options):
    """This rank's dH, and the oracle's on the whole weight."""
    hidden, weight, labels = make((6,), v=600)
    shard = WiredWeight(weight.chunk(2)[dist.get_rank()], reduce_hidden_grad=reduce_hidden_grad)
    out = linear_logprobs(hidden.requires_grad_(), shard, labels, group=dist.group.WORLD, **options)
    return torch.autograd.grad(weighted_loss(out), hidden), run(oracle, hidden, weight, labels)[1][:1]


def check_many_slabs(backend):
    with mock.patch(f"logitless._{backend}.SLAB_BYTES", 0):
        assert_grads(*hidden_grad_over_ranks(backend=backend), GRAD_TOLERANCE[torch.float32])


def test_hidden_gradient_is_reduced_after_the_last_slab(backend):
    run_ranks(2, check_many_slabs, backend)


def check_partial_sums():
    (partial,), want = hidden_grad_over_ranks(reduce_hidden_grad=False, backend="unfused")
    dist.all_reduce(partial)
    assert_grads([partial], want, GRAD_TOLERANCE[torch.float32])


def test_hidden_gradient_may_be_left_to_the_caller_to_reduce():
    run_ranks(2, check_partial_sums)

"""The promise of `tolerance`, as an assertion."""

import torch

from logitless import linear_logprobs


def assert_within_tolerance(hidden, weight, labels, tolerance, **options):
    """Against the exact kernels, whose own rounding a low temperature would magnify. Returns both results."""
    got, want = (
        linear_logprobs(hidden, weight, labels, tolerance=x, backend="fused", **options) for x in (tolerance, 0)
    )
    rounding = 2**-21 * want.log_probs.abs() + 1e-37
    share = ((got.log_probs - want.log_probs).abs() - rounding) / (tolerance * -want.log_probs.expm1())
    share = torch.where(got.log_probs == want.log_probs, 0, share)
    assert share.max() <= 2 and (share > 1).sum() <= len(share) // 1000, f"{share.max():.2f} times the bound"
    return got, want

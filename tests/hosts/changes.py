"""Things that a model may do to its logits, and the op cannot."""

import contextlib
import warnings

import torch

from logitless import FallbackWarning


@contextlib.contextmanager
def no_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def set_an_entry(x):
    x[..., 0] = -3.0
    return x


def double_the_gradient(x):
    x.register_hook(lambda grad: 2 * grad)
    return x

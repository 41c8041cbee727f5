"""The backward pass: rebuild the logit gradient a slab at a time, and have the driver multiply each out."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ...kernels.backlog import compiling_together
from ..backends.choice import get_backend
from ..grad_sink import WeightAndGradSink
from .collectives import gather_hidden
from .driver import Driver, wanted_of
from .types import Gradients, Inputs, Needs, Options, Outputs, Slab


def slabs(upstream: Outputs, saved: Outputs, inputs: Inputs, options: Options, kept: Any = None) -> Iterator[Slab]:
    if inputs.token_count and options.real_rows:
        backend = get_backend(options)
        yield from backend.slabs(inputs, options, backend.logit_grad(upstream, saved, inputs, options), kept)


@compiling_together()
def backward(
    upstream: Outputs,
    saved: Outputs,
    needs: Needs,
    inputs: Inputs,
    options: Options,
    wiring: WeightAndGradSink | None = None,
) -> Gradients:
    # The saved weight is the one to trust: FSDP may have freed or resized the tensor that `wiring` holds.
    wiring = dataclasses.replace(wiring or WeightAndGradSink(None), weight=inputs.weight)
    driver = Driver(wanted_of(inputs, needs), options, wiring)
    for slab in slabs(upstream, saved, gather_hidden(inputs, options), options):
        driver.add(slab)
        del slab
    return driver.result()

"""Two ways in which a trainer runs a call on a GPU: replayed from a CUDA graph, and beside another stream."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch

T = TypeVar("T")
_POLLS_PER_SECOND = 10**7  # an upper bound, since a read from L2 takes over 100 ns


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream()


class Graphed(Generic[T]):
    """Replays `call` from a CUDA graph. Each replay returns the same tensors, filled anew."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = call  # keeps alive the inputs whose addresses the graph holds
        self._graph, stream = torch.cuda.CUDAGraph(), _side_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()  # compiling, and cuBLAS's first use of the stream, cannot be captured
        with torch.cuda.graph(self._graph, stream=stream):
            self._result = call()

    def __call__(self) -> T:
        self._graph.replay()
        return self._result


@contextlib.contextmanager
def holding_sms(count: int, expected_seconds: float) -> Iterator[None]:
    """Keeps `count` SMs occupied from another stream, as a collective's kernel does.

    The body must not wait for the whole device, and loading a kernel for the first time does: warm it up before.
    """
    from .spin import WARPS, spin  # Triton may be absent where there is no GPU

    stream = _side_stream()
    stop, polls = (torch.zeros(1, dtype=torch.int64, device="cuda") for _ in range(2))
    polls.fill_(1)  # loads the kernel that will set `stop`
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # The kernel gives up in the end, so that a body that does wait for it fails instead of hanging.
        spin[(count,)](stop, polls, int((expected_seconds + 5) * _POLLS_PER_SECOND), num_warps=WARPS)
    try:
        yield
        if stream.query():
            raise RuntimeError("the kernel that held the SMs ended before the measurement did")
    finally:
        stop.fill_(1)
        stream.synchronize()

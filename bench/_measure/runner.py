"""Runs one contender's calls, here or in a process of its own. A failure is a value, never an exception."""

from __future__ import annotations

import functools
import gc
import multiprocessing
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._cases import CASES
from .._results import Failure
from .._shapes import Shape
from .batch import make_batch
from .calls import make_call
from .place import Place
from .timing import MIB, burst, peak_bytes

T = TypeVar("T")
_LIVES = 3  # crashes after which a contender is not started again


@dataclass(frozen=True)
class Check:
    peak_mib: float
    extra_mib: float
    sample: dict[str, Tensor]


def attempt(work: Callable[[], T], place: Place, *, collect: bool = False) -> T | Failure:
    """Do the work and hand its memory back to the card. If one rank fails, all report it."""
    result: T | Failure
    try:
        if place.on_gpu:
            _claim_workspaces(place.device)
        result = work()
    except Exception as error:
        result = describe(error)
    if collect or isinstance(result, Failure):
        gc.collect()  # tracebacks and compilers leave tensors in reference cycles
    try:
        if place.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:  # a fault such as a bad address: this process has lost the card
        return Failure("crashed", describe(error).detail)
    failures = place.gather(result if isinstance(result, Failure) else None)
    return next(filter(None, failures), result)


@functools.cache
def _claim_workspaces(device: torch.device) -> None:
    """cuBLAS keeps a workspace for each thread; cut later from freed logits, it would pin all of them."""
    x = torch.ones(64, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    torch.addmm(x[0], x @ x, x).sum().backward()


def describe(error: Exception) -> Failure:
    # A bare assert has no message; its source line says what was refused.
    text = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line or ""
    detail = f"{type(error).__name__}: {' '.join(text.split())}"[:300]
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return Failure("out of memory", "")
    if isinstance(error, ImportError):
        return Failure("missing", detail)
    if isinstance(error, AssertionError | NotImplementedError | ValueError):
        return Failure("refused", detail)
    return Failure("failed", detail)


class Runner:
    """Holds no tensor between requests, so each contender has the whole card in its turn."""

    def __init__(self, contender: str, place: Place) -> None:
        self._contender, self._place = contender, place
        self._warm: set[tuple[Shape, str]] = set()

    def ask(self, request: str, shape: Shape, case: str, seconds: float = 0.0) -> Any:
        """A Failure, or for "warm" None, for "check" a Check, for "time" milliseconds a call."""
        work = functools.partial(self._serve, request, shape, case, seconds)
        return attempt(work, self._place, collect=request == "warm")

    def _serve(self, request: str, shape: Shape, case: str, seconds: float) -> Check | float | None:
        batch = make_batch(shape, CASES[case], self._place)
        call = make_call(self._contender, CASES[case], batch, self._place)
        if (shape, case) not in self._warm:
            call()  # compilation and tuning take time and memory that are not the call's
            self._warm.add((shape, case))
        if request == "time":
            return burst(call, seconds, self._place)
        if request == "check":
            results, peak = peak_bytes(call, self._place)
            returned = sum(value.nbytes for value in results.values())
            sample = {name: value.detach()[batch.sample(name)].cpu() for name, value in results.items()}
            return Check(peak / MIB, max(0, peak - returned) / MIB, sample)
        return None

    def close(self) -> None:
        pass


class Isolated:
    """A Runner in a child process: its crash, hang or change of global state touches no other."""

    def __init__(self, contender: str, place: Place, timeout: float) -> None:
        self._arguments, self._timeout, self._lives = (contender, place), timeout, _LIVES
        self._child: tuple[BaseProcess, Connection] | None = None
        self._last = ""

    def ask(self, *request: Any) -> Any:
        if not self._lives:
            return Failure("crashed", f"not started again after: {self._last}")
        process, pipe = self._child or self._start()
        try:
            pipe.send(request)
            if pipe.poll(self._timeout):
                answer = pickle.loads(pipe.recv_bytes())
            else:
                answer = Failure("crashed", f"no answer in {self._timeout:g} s; see --timeout")
                self._lives = 1  # a hang costs too much to risk another
                process.kill()
        except (EOFError, OSError):
            process.join(5)
            answer = Failure("crashed", f"its process ended with code {process.exitcode}")
        if isinstance(answer, Failure) and answer.status == "crashed":
            self._lives, self._last = self._lives - 1, answer.detail
            self.close()
        return answer

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_child, args=(theirs, *self._arguments))
        process.start()
        theirs.close()
        self._child = process, ours
        return self._child

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            pipe.close()
            process.join(3)
            process.kill()
            process.join()


def _child(pipe: Connection, contender: str, place: Place) -> None:
    if place.on_gpu:
        torch.cuda.set_device(place.device)
    runner = Runner(contender, place)
    try:
        while True:
            # Plain pickle: send() would pass tensors through shared memory, which containers ration.
            pipe.send_bytes(pickle.dumps(runner.ask(*pipe.recv())))
    except (EOFError, OSError, KeyboardInterrupt):  # the parent is done, or gone
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()

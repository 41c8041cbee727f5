"""Runs one contender's calls, here or in a process of its own. A failure is a value, never an exception."""

from __future__ import annotations

import bisect
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._cases import CASES, OP, Case
from .._results import OURS, Failure
from .._shapes import Shape
from .activations import Activations
from .batch import Batch, make_batch
from .calls import Call, make_call, shares
from .models import SAMPLE_LENGTH
from .place import Place
from .streams import Graphed, holding_sms
from .timing import MIB, burst, one_call, peak_bytes

T = TypeVar("T")
_LIVES = 3  # crashes after which a contender is not started again
_MOST_SAMPLES = 128  # that the search for the largest batch tries


@dataclass(frozen=True)
class Check:
    sample: dict[str, Tensor]
    peak_mib: float | None = None
    extra_mib: float | None = None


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
    """Between requests it holds at most a real head on the card, so each contender has the rest in its turn."""

    def __init__(self, contender: str, place: Place, activations: Activations | None = None) -> None:
        self._contender, self._place, self._activations = contender, place, activations
        self._warmed: set[tuple[Shape, str]] = set()

    def ask(self, request: str, shape: Shape, case: str, *arguments: float) -> Any:
        """What the method named `request` returns, or a Failure."""
        work = functools.partial(getattr(self, request), shape, CASES[case], *arguments)
        return attempt(work, self._place, collect=request == "warm" or CASES[case].interface != OP)

    def warm(self, shape: Shape, case: Case) -> None:
        batch = self._batch(shape, case)
        self._warm_call(shape, case, batch)
        if self._contender == OURS:
            shares(case, batch, self._place)  # it may need kernels of its own

    def check(self, shape: Shape, case: Case) -> Check:
        batch = self._batch(shape, case)
        results, peak = peak_bytes(self._warm_call(shape, case, batch), self._place)
        sample = {name: batch.sample(name, value) for name, value in results.items() if value.dim()}
        if case.graphed:  # a replay allocates nothing: its memory belongs to the graph
            return Check(sample)
        returned = sum(value.nbytes for value in results.values())
        return Check(sample, peak_mib=peak / MIB, extra_mib=max(0, peak - returned) / MIB)

    def shares(self, shape: Shape, case: Case) -> tuple[float | None, float | None]:
        return shares(case, self._batch(shape, case), self._place)

    def time(self, shape: Shape, case: Case, seconds: float) -> float:
        """Milliseconds per call."""
        call = self._warm_call(shape, case, self._batch(shape, case))
        if not case.held_sms:
            return burst(call, seconds, self._place)
        call()  # so that the allocator has its memory before the other stream starts
        with holding_sms(case.held_sms, expected_seconds=2 * seconds):
            return burst(call, seconds, self._place)

    def most_tokens(self, shape: Shape, case: Case) -> int:
        """The largest batch of whole samples that runs in half of the card. Other processes hold part of the rest."""

        def overflows(samples: int) -> bool:
            def step() -> None:
                batch = self._batch(shape.with_tokens(samples * SAMPLE_LENGTH), case)
                make_call(self._contender, case, batch, self._place)()

            failure = attempt(step, self._place, collect=True)
            if failure and failure.status != "out of memory":
                raise RuntimeError(f"on {samples} samples: {failure.detail}")
            return failure is not None

        torch.cuda.set_per_process_memory_fraction(0.5)
        try:
            return SAMPLE_LENGTH * bisect.bisect_left(range(1, _MOST_SAMPLES + 1), True, key=overflows)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def time_first_call(self, shape: Shape, case: Case) -> float:
        """Milliseconds, compilation included. Only for a process that has run no kernel and will end after this."""
        # torch imports this, with sympy, when the suite first hands it upstream gradients. The op does not need it.
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
        with tempfile.TemporaryDirectory() as empty:
            os.environ["TRITON_CACHE_DIR"] = empty
            return one_call(make_call(self._contender, case, self._batch(shape, case), self._place), self._place)

    def _batch(self, shape: Shape, case: Case) -> Batch:
        return make_batch(shape, case, self._place, self._activations)

    def _warm_call(self, shape: Shape, case: Case, batch: Batch) -> Call:
        call = make_call(self._contender, case, batch, self._place)
        if case.graphed:
            return Graphed(call)
        if (shape, case.name) not in self._warmed:
            call()  # compilation and tuning take time and memory that are not the call's
            self._warmed.add((shape, case.name))
        return call

    def close(self) -> None:
        pass


class Isolated:
    """A Runner in a child process: its crash, hang or change of global state touches no other."""

    def __init__(self, contender: str, place: Place, timeout: float, activations: Path | None = None) -> None:
        self._arguments, self._timeout, self._lives = (contender, place, activations), timeout, _LIVES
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


def _child(pipe: Connection, contender: str, place: Place, activations: Path | None) -> None:
    if place.on_gpu:
        torch.cuda.set_device(place.device)
    os.dup2(2, 1)  # what a peer prints stays out of the tables
    runner = Runner(contender, place, Activations.load(activations) if activations else None)
    try:
        while True:
            request = pipe.recv()
            # Plain pickle: send() would pass tensors through shared memory, which containers ration.
            pipe.send_bytes(pickle.dumps(runner.ask(*request)))
            if request[0] == "warm":
                gc.freeze()  # or each later collection would walk through all that was imported
    except (EOFError, OSError, KeyboardInterrupt):  # the parent is done, or gone
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()

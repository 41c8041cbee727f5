"""Run a function on several ranks: gloo on the CPU, or NCCL ranks that share one GPU.

The processes of each world size stay alive between calls, so imports are paid once. What a function leaves
behind in its process (patches, process groups) is still there for the next one.
"""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from logitless.ops.warn import warn_once
from tests.support.no_gpu import gloo

TIMEOUT_S = float(os.environ.get("RANKS_TIMEOUT_S", 300))
PRELOAD = []  # slow imports that only the ranks need; extend it at collection time
_SLOW_IMPORTS = ("torch", "torch._dynamo", "pytest", "triton", "megatron.core", "megatron.core.models.gpt")
_pools = {}


class RankError(AssertionError):
    """A rank raised, died or hung. The message holds its traceback."""


def run_ranks(world_size, fn, /, *args, **kwargs):
    """Call the module-level `fn(*args, **kwargs)` on every rank and return the results in rank order."""
    # Forking after the imports is far quicker, but an import may have touched CUDA.
    return _run(_pools, world_size, not torch.cuda.is_available(), fn, *args, **kwargs)


@contextlib.contextmanager
def own_ranks(world_size):
    """Yields a `run_ranks` whose processes start empty and serve nobody else, for a host that patches what it loads."""
    pools = {}
    try:
        yield functools.partial(_run, pools, world_size, False)
    finally:
        for pool in pools.values():
            pool.close()


def rank_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _run(pools, world_size, fork, fn, /, *args, **kwargs):
    job = pickle.dumps((fn, args, kwargs))
    if world_size not in pools:
        pools[world_size] = _Pool(world_size, fork)
    try:
        return pools[world_size].run(job)
    except BaseException:
        pools.pop(world_size).close()  # the other ranks may be stuck in a collective
        raise


class _Pool:
    def __init__(self, world_size, fork):
        context = multiprocessing.get_context("forkserver" if fork else "spawn")
        context.set_forkserver_preload([name for name in _SLOW_IMPORTS if name in sys.modules] + PRELOAD)
        self.folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self.pipes, self.processes = [], []
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, world_size, self.folder.name, theirs))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def run(self, job):
        for pipe in self.pipes:
            pipe.send_bytes(job)
        results, failures = {}, []
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        deadline = time.monotonic() + TIMEOUT_S
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    ok, results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self.processes[rank].join(1)
                    ok, results[rank] = False, f"died with exit code {self.processes[rank].exitcode}"
                if not ok:
                    failures.append(f"rank {rank}: {results[rank]}")
                    deadline = min(deadline, time.monotonic() + 1)
        failures += [f"rank {rank}: gave no answer" for rank in waiting.values()]
        if failures:
            raise RankError("\n".join(failures))
        return [results[rank] for rank in sorted(results)]

    def close(self):
        atexit.unregister(self.close)
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with its children, such as checkpoint writers
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, world_size, folder, pipe):
    os.setpgid(0, 0)
    gc.freeze()  # or every full collection walks, and so copies, all that was imported
    _start_process_group(rank, world_size, folder)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job = pipe.recv_bytes()
            try:
                fn, args, kwargs = pickle.loads(job)
                warn_once.cache_clear()
                answer = pickle.dumps((True, fn(*args, **kwargs)))
            except BaseException:
                answer = pickle.dumps((False, traceback.format_exc()))
            sys.stdout.flush()
            pipe.send_bytes(answer)
    os.killpg(0, signal.SIGKILL)  # the test process is gone


def _start_process_group(rank, world_size, folder):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
    backend = "gloo"
    if not torch.cuda.is_available() and hasattr(os, "SCHED_BATCH"):
        # Otherwise gloo's polling threads pre-empt the holder of the lock that they then spin on.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if torch.cuda.is_available():
        # NCCL refuses two ranks on one card unless it takes them for different hosts.
        os.environ.update(
            NCCL_HOSTID=f"rank-{rank}",
            NCCL_NET="Socket",
            NCCL_IB_DISABLE="1",
            NCCL_SOCKET_IFNAME="lo",
            CUDA_DEVICE_MAX_CONNECTIONS="1",  # Megatron asks for it under tensor parallelism
        )
        torch.cuda.set_device(0)
        backend = "nccl"
    else:
        gloo.make_strict()
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=world_size)

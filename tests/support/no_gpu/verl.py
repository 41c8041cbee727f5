"""Gives verl a CPU platform, on which its FSDP engine runs over gloo. Install it before that engine is imported."""

import functools
import importlib.util
import os

import torch
import torch.distributed as dist


def _all_to_all(outputs, inputs, group=None, async_op=False):
    """Ulysses uses the form with lists, which gloo lacks."""
    sent = torch.stack(inputs)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    for output, part in zip(outputs, received, strict=True):
        output.copy_(part)


def _init_with_gloo(init_process_group, backend=None, **kwargs):
    """verl's workers name a backend for the CPU and one for their device, and torch refuses the CPU twice."""
    init_process_group("gloo", **kwargs)


def _unpinned(factory):
    return functools.wraps(factory)(lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs))


def _set_cpu_platform():
    from verl.plugin.platform import platform_cuda, set_platform

    class CpuPlatform(platform_cuda.PlatformCUDA):
        device_name, device_module = "cpu", torch.cpu

        def current_device(self):
            return "cpu"

    set_platform(CpuPlatform())


@functools.cache
def install():
    if torch.cuda.is_available():
        return
    from torch.distributed.fsdp import _init_utils

    os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # the device under which verl registers its engines
    torch.cpu.empty_cache = lambda: None
    torch.cpu.mem_get_info = lambda *device: (0, 0)
    for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"):
        setattr(torch.cpu, name, lambda *device: 0)
    _init_utils._check_module_states_for_sync_module_states = lambda *args: None  # FSDP1 wants them on a GPU
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor  # FSDP offloads a reference model
    torch.empty = _unpinned(torch.empty)  # the activation offload's copies
    dist.all_to_all = _all_to_all
    dist.init_process_group = functools.partial(_init_with_gloo, dist.init_process_group)
    if importlib.util.find_spec("verl.plugin"):
        _set_cpu_platform()
    else:  # before 0.9, verl falls back to torch.cpu by itself, but finds no engine for it
        from verl.workers.engine import EngineRegistry

        for backends in EngineRegistry._engines.values():
            for name in ("fsdp", "fsdp2"):
                backends[name]["cpu"] = backends[name]["cuda"]

"""Gives slime the CPU as its accelerator, through its own plug-in point."""

import functools

import torch

from . import megatron


@functools.cache
def install():
    megatron.install()
    if torch.cuda.is_available():
        return
    from slime.utils import accelerator
    from slime.utils.accelerator.cuda import CUDAAccelerator

    class CPUAccelerator(CUDAAccelerator):
        def is_available(self):
            return True

        def device_name(self, index=None):
            return "cpu"

        def current_device(self):
            return "cpu"

        def mem_get_info(self, device=None):  # slime looks for free memory before a collective
            return 2**40, 2**40

    accelerator.set_accelerator(CPUAccelerator())

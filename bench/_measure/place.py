"""Where a run happens: one device, or one rank of a vocab-parallel group under torchrun."""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Place:
    device: torch.device
    rank: int = 0
    ranks: int = 1

    @classmethod
    def find(cls) -> Place:
        """Pick the device, and join the other ranks if torchrun started any."""
        ranks = int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1
        device = torch.device("cpu")
        if torch.cuda.is_available():
            gpus, local_ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            if local_ranks > gpus:
                raise ValueError(f"--nproc-per-node is {local_ranks}; each rank needs a GPU, so give {gpus}")
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
            torch.cuda.set_device(device)
        if ranks == 1:
            return cls(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        return cls(device, dist.get_rank(), ranks)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"

    @property
    def group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if self.ranks > 1 else None

    @property
    def has_cuda_device(self) -> bool:
        """What Megatron asks first. The tests' stand-in for a GPU answers it too."""
        try:
            torch.cuda.current_device()
        except (AssertionError, RuntimeError):
            return False
        return True

    def require_cuda_device(self, parser: argparse.ArgumentParser, module: str) -> None:
        if not self.has_cuda_device:
            parser.error(
                "Megatron needs a GPU, and torch finds none. To try the script without one, run this in a checkout: "
                f"python -m tests.support.no_gpu megatron -m logitless.bench.{module} --tiny"
            )

    def start_group(self) -> None:
        """Trainers need a process group even on one rank."""
        if not dist.is_initialized():
            dist.init_process_group("nccl" if self.on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up over the ranks, in place."""
        if self.ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. Ranks decide from this list, so that all make the same calls."""
        values = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value)
        return values

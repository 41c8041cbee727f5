"""Compiles, without a GPU, the kernels that real calls launch on a given card, and prints what they use as JSON.

    python tests/support/compile_for.py cuda:90 [portable | hopper]

The op runs on CPU tensors, with a driver that reports that card and with launches that stop after compiling.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

import logitless
from logitless.kernels import launcher
from logitless.kernels.matmul import launch, tiles
from logitless.ops.backends.fused import backward, forward, head

INSTRUCTIONS = ["wgmma", "tcgen05.mma", "mma.sync", "v_mfma", "cp.async.bulk.tensor", "cp.async.cg"]
KERNELS = {
    "hopper": {"warp_specialized": True, "warps": 4, "pieces": 8},
    "portable": {"warp_specialized": False, "warps": 8, "pieces": 1},
}


def calls(n=200):
    """Between them, these take every branch of every kernel."""
    labels, ids = torch.zeros(n, dtype=torch.long), torch.zeros(n, 4, dtype=torch.long)

    def head(dtype, h=256):
        return [torch.zeros(rows, h, dtype=dtype, requires_grad=True) for rows in (n, 1024)]

    out = logitless.linear_logprobs(*head(torch.bfloat16), labels)
    (out.log_probs + out.entropy).sum().backward()
    everything = {
        "bias": torch.zeros(1024),
        "softcap": 30.0,
        "logit_scale": 0.5,
        "logit_dtype": torch.bfloat16,
    }
    everything |= {"sum_p_squared": True, "top_k": 4, "score_ids": ids}
    loss, _ = logitless.linear_token_loss(*head(torch.float16), labels, lambda x: x.entropy, **everything)
    loss.backward()
    logitless.linear_logprobs(*head(torch.float32), labels, top_k=1).log_probs.sum().backward()
    wide = head(torch.bfloat16, 8192)
    out = logitless.linear_logprobs(*wide, labels, entropy=False, support_ids=ids, logit_dtype=torch.bfloat16)
    out.log_probs.sum().backward()

    logitless.linear_token_loss(*head(torch.bfloat16), labels, lambda x: x.log_probs, entropy=False)[0].backward()
    logitless.linear_logprobs(*head(torch.bfloat16), labels, skip_mass=0.01).log_probs.sum().backward()
    teacher = logitless.Teacher(*(x.detach() for x in head(torch.bfloat16)))
    out = logitless.linear_logprobs(*head(torch.bfloat16), labels, teacher=teacher, skip_mass=0.01, mean_logit=True)
    (out.divergence + out.mean_logit).sum().backward()
    for divergence, softcap in ("reverse_kl", None), ("forward_kl", None), (0.5, 30.0):
        options = {"teacher": teacher, "divergence": divergence, "mean_logit": True, "softcap": softcap}
        logitless.linear_token_loss(*head(torch.bfloat16), labels, lambda x: x.divergence, **options)


def forgettable_constants(value, depth=0):
    """Triton turns a constant inside a nested tuple into None after a branch or a loop. The integer 1 is a constant."""
    if isinstance(value, tuple):
        return [constant for x in value for constant in forgettable_constants(x, depth + 1)]
    is_constant = isinstance(value, triton.language.constexpr) or (type(value) is int and value == 1)
    return [value] if is_constant and depth > 1 else []


def compile_all(backend, arch, calls, **tile_changes):
    """Every distinct kernel that `calls` launches."""
    target = tiles.Target(backend, arch, 132)
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget(backend, arch, 64 if backend == "hip" else 32)
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        assert not any(map(forgettable_constants, args)), f"{self.__name__} has a constant in a nested tuple"
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    def tiles_for(*args):
        chosen = tiles.tiles_for(*args)
        return chosen._replace(**tile_changes) if chosen.tma else chosen

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(launcher, "REMEMBERS", False),
        mock.patch.object(tiles, "unsupported_reason", lambda device: None),
        mock.patch.object(launch, "target_of", lambda device: target),
        mock.patch.object(backward, "target_of", lambda device: target),
        mock.patch.multiple(head, target_of=lambda device: target, tiles_for=tiles_for),
        # No kernel runs, so nothing may be read from what one would have written.
        mock.patch.object(forward, "check_on_device"),
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
    ):
        calls()
    return list(compiled.values())


def machine_code(kernel):
    if kernel.name != "tile_matmul" or "cubin" not in kernel.asm:
        return ""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin.name], text=True)


def unjoined_atomics(code):
    """One thread draws a tile, in a branch. Counts where the warp then shares the result without joining again."""
    after_atomics = re.findall(r"ATOMG.*?(BSYNC|WARPSYNC|BAR\.SYNC|SHFL\.IDX PT, R\d+, R\d+, RZ)", code, re.DOTALL)
    return sum(instruction.startswith("SHFL") for instruction in after_atomics)


def describe(kernel):
    code = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    machine = machine_code(kernel)
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "uses": [x for x in INSTRUCTIONS if x in code],
        "unjoined_atomics": unjoined_atomics(machine),
        "may_diverge": "BRA.DIV" in machine,
    }


if __name__ == "__main__":
    backend, arch = sys.argv[1].split(":")
    changes = KERNELS[sys.argv[2]] if sys.argv[2:] else {}
    kernels = compile_all(backend, int(arch) if arch.isdigit() else arch, calls, **changes)
    print(json.dumps([describe(kernel) for kernel in kernels]))

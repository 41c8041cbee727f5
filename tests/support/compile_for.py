"""Compiles, without a GPU, the kernels that real calls launch on a given card, and prints what they use as JSON.

    python tests/support/compile_for.py cuda:90 [hopper | portable] [--calls plain,screened]

The op runs on CPU tensors, with a driver that reports that card and with launches that stop after compiling.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

import logitless
from logitless.kernels import cards
from logitless.ops import plan

INSTRUCTIONS = ["wgmma", "tcgen05.mma", "mma.sync", "v_mfma", "cp.async.bulk.tensor", "cp.async.cg"]
N, V = 200, 4096
LABELS, IDS = torch.zeros(N, dtype=torch.long), torch.zeros(N, 4, dtype=torch.long)


def head(dtype=torch.bfloat16, h=512):
    return [torch.zeros(rows, h, dtype=dtype, requires_grad=True) for rows in (N, V)]


def teacher(dtype=torch.bfloat16):
    return logitless.Teacher(*(x.detach() for x in head(dtype)))


def step(head, *fields, **options):
    out = logitless.linear_logprobs(*head, LABELS, **options)
    sum(getattr(out, name).sum() for name in fields or ["log_probs"]).backward()


def one_pass(head, field, **options):
    logitless.linear_token_loss(*head, LABELS, lambda out: getattr(out, field), **options)[0].backward()


def plain():
    step(head(), "log_probs", "entropy", memory_budget=0)
    step(head(), "log_probs", "entropy")
    one_pass(head(), "log_probs", entropy=False)
    hidden, weight = head()
    step([hidden, weight.detach()], memory_budget=2 * 128 * V)


def every_option():
    everything = {"bias": torch.zeros(V), "softcap": 30.0, "logit_scale": 0.5, "logit_dtype": torch.bfloat16}
    one_pass(head(torch.float16), "entropy", sum_p_squared=True, top_k=4, score_ids=IDS, **everything)
    step(head(h=8192), entropy=False, support_ids=IDS, logit_dtype=torch.bfloat16)
    step(head(), skip_mass=0.01)


def fp32():
    step(head(torch.float32), top_k=1, score_ids=IDS, low_rank=head(torch.float32, 8))


def screened():
    step(head(), "log_probs", "entropy", tolerance=0.01, memory_budget=0)
    step(head(), tolerance=0.01, skip_mass=0.01, low_rank=head(h=8))
    one_pass(head(), "log_probs", entropy=False, tolerance=0.01)


def with_teacher():
    step(head(), "divergence", "mean_logit", teacher=teacher(torch.float16), skip_mass=0.01, mean_logit=True)
    for divergence, softcap in ("reverse_kl", None), ("forward_kl", None), (0.5, 30.0):
        one_pass(head(), "divergence", teacher=teacher(), divergence=divergence, mean_logit=True, softcap=softcap)


# Between them, these take every branch of every kernel.
CALLS = {x.__name__: x for x in (plain, every_option, fp32, screened, with_teacher)}


def forgettable_constants(value, depth=0):
    """Triton turns a constant inside a nested tuple into None after a branch or a loop. The integer 1 is a constant."""
    if isinstance(value, tuple):
        return [constant for x in value for constant in forgettable_constants(x, depth + 1)]
    is_constant = isinstance(value, triton.language.constexpr) or (type(value) is int and value == 1)
    return [value] if is_constant and depth > 1 else []


def compile_all(backend, arch, calls, portable=False):
    """Every distinct kernel that `calls` launch, with the name of its epilogue if it has one."""
    with mock.patch.object(cards, "has_tested_gluon", lambda: not portable):
        card = cards.card_for(arch if backend == "cuda" else None, sms=132)
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget(backend, arch, 64 if backend == "hip" else 32)
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        assert not any(map(forgettable_constants, args)), f"{self.__name__} has a constant in a nested tuple"
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel, getattr(kwargs.get("COMBINE") or kwargs.get("AFTER"), "__name__", None)

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.multiple(plan, obstacle=lambda device: None, card_of=lambda *_: card),
        mock.patch.object(plan, "LIMITS", plan.LIMITS._replace(least_chunk=128)),
        # No kernel runs, so nothing may be read from what one would have written.
        mock.patch.object(torch, "_assert_async"),
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
    ):
        for call in calls:
            call()
    return list(compiled.values())


def machine_code(kernel):
    if kernel.name != "tile_matmul" or "cubin" not in kernel.asm:
        return ""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin.name], text=True)


def unjoined_atomics(code):
    """One thread fetches a tile, in a branch. Counts where the warp then shares the result without joining again."""
    after_atomics = re.findall(r"ATOMG.*?(BSYNC|WARPSYNC|BAR\.SYNC|SHFL\.IDX PT, R\d+, R\d+, RZ)", code, re.DOTALL)
    return sum(instruction.startswith("SHFL") for instruction in after_atomics)


def describe(kernel, epilogue):
    code = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    machine = machine_code(kernel)
    return {
        "name": kernel.name,
        "epilogue": epilogue,
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0,
        "uses": [x for x in INSTRUCTIONS if x in code],
        "spills": machine.count("STL"),
        "unjoined_atomics": unjoined_atomics(machine),
        "may_diverge": "BRA.DIV" in machine,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("card")
    parser.add_argument("kernel", nargs="?", choices=["hopper", "portable"])
    parser.add_argument("--calls", default=",".join(CALLS))
    flags = parser.parse_args()
    backend, arch = flags.card.split(":")
    calls = [CALLS[name] for name in flags.calls.split(",")]
    kernels = compile_all(backend, int(arch) if arch.isdigit() else arch, calls, flags.kernel != "hopper")
    print(json.dumps([describe(*kernel) for kernel in kernels]))

"""Points Megatron's CUDA calls at the CPU."""

import contextlib
import functools
from types import SimpleNamespace

import torch

CPU = torch.device("cpu")
_FACTORIES = ("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint")


class _Stream:
    """Streams and events: on the CPU everything has already happened."""

    def __init__(self, *args, **kwargs):
        pass

    wait_stream = wait_event = record = wait = synchronize = __init__

    def record_event(self):
        return self


class _TorchWithoutCuda:
    """`torch`, for a module that writes torch.device("cuda", torch.cuda.current_device())."""

    def __getattr__(self, name):
        return (lambda *args: CPU) if name == "device" else getattr(torch, name)


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _on_cpu(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = CPU
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return wrapper


def _accumulate_weight_grad(inputs, output_grads, main_grad):
    main_grad.add_(output_grads.flatten(0, -2).float().T @ inputs.flatten(0, -2).float())


def _supply_apex_weight_grad():
    """Megatron's layers refuse gradient_accumulation_fusion, every launcher's default, without this CUDA extension."""
    from megatron.core.tensor_parallel import layers

    if not layers._grad_accum_fusion_available:
        layers._grad_accum_fusion_available = True
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
            wgrad_gemm_accum_fp32=_accumulate_weight_grad, wgrad_gemm_accum_fp16=_accumulate_weight_grad
        )


@functools.cache
def install():
    _supply_apex_weight_grad()  # a machine with a GPU may lack Apex too
    if torch.cuda.is_available():
        return
    # Imported first: Megatron probes the real torch.cuda.
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random

    rotary_pos_embedding.torch = _TorchWithoutCuda()
    torch.cuda.current_device = lambda: CPU
    torch.cuda.set_device = torch.cuda.synchronize = lambda *args, **kwargs: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = torch.cuda.default_stream = _Stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.cuda.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda *args, **kwargs: None
    random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()

    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    real_to, real_type = torch.Tensor.to, torch.Tensor.type

    def to(self, *args, **kwargs):
        return _on_cpu(real_to)(self, *(CPU if _is_cuda(arg) else arg for arg in args), **kwargs)

    def type_(self, *args, **kwargs):  # the optimizer sorts parameters by names like torch.cuda.FloatTensor
        result = real_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.to, torch.Tensor.type = to, type_

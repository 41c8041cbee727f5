"""A training step through each trainer's own call, with logitless, as stock, or with a peer's patch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._cases import Case
from .._results import OURS
from . import verl
from .batch import ENTROPY_BONUS, Batch
from .models import causal_lm, last_pipeline_stage
from .place import Place

Loss = Callable[[], Tensor]


def _transformers(contender: str, case: Case, batch: Batch, place: Place) -> tuple[nn.Module, Loss]:
    model, ids = causal_lm(batch, case.layers), batch.ids
    if case.logits_hook:
        model.lm_head.register_forward_hook(_read_logits)
    if case.lora:  # its second matrix starts at 0, so the logits are still the batch's
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules=["lm_head"], task_type="CAUSAL_LM"))
    if contender == OURS:
        from logitless.adapters.transformers import patch

        patch(model, **batch.speed_options)
    elif contender == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        apply_liger_kernel_to_qwen3(model=model, rope=False, rms_norm=False, swiglu=False)  # only its loss
    return model, _autocast(place)(lambda: model(input_ids=ids, labels=ids).loss)


def _read_logits(head: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> None:
    logits.detach().norm()


def _trl(contender: str, case: Case, batch: Batch, place: Place) -> tuple[nn.Module, Loss]:
    from trl.trainer import utils

    model, ids = causal_lm(batch, case.layers), batch.ids
    utils.add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    if contender == OURS:
        from logitless.adapters.trl import enable

        enable(**batch.speed_options)
    else:  # in a process that has also run logitless
        utils._ChunkedLogProbFunction = getattr(utils._ChunkedLogProbFunction, "stock", utils._ChunkedLogProbFunction)

    @_autocast(place)
    def loss() -> Tensor:
        output = model(input_ids=ids, labels=ids, fused_lm_head=True)
        return output.loss - ENTROPY_BONUS * output.entropy.mean()

    return model, loss


def _megatron(contender: str, case: Case, batch: Batch, place: Place) -> tuple[nn.Module, Loss]:
    model = last_pipeline_stage(batch, place, fused_cross_entropy=True)
    if contender == OURS:
        from logitless.megatron import patch

        patch(model, **batch.speed_options)
    ids, labels, loss_mask = batch.ids, batch.labels[None], -batch.upstream["log_probs"]
    return model, lambda: (model(ids, None, None, labels=labels) * loss_mask).sum()


def _autocast(place: Place) -> torch.autocast:
    return torch.autocast(place.device.type, torch.bfloat16)


@dataclass(frozen=True)
class Interface:
    build: Callable[[str, Case, Batch, Place], tuple[nn.Module, Loss]]
    packages: dict[str, str]  # module: distribution
    needs_gpu: bool = False
    compiles_each_shape: bool = False  # as stock


_TRANSFORMERS, _MEGATRON, _VERL = {"transformers": "transformers"}, {"megatron": "megatron-core"}, {"verl": "verl"}
INTERFACES = {
    "transformers": Interface(_transformers, _TRANSFORMERS),
    "trl": Interface(_trl, _TRANSFORMERS | {"trl": "trl"}),
    "megatron": Interface(_megatron, _MEGATRON, needs_gpu=True, compiles_each_shape=True),
    "verl-fsdp": Interface(verl.fsdp_engine, _TRANSFORMERS | _VERL, needs_gpu=True),
    "verl-megatron": Interface(verl.megatron_engine, _MEGATRON | _VERL, needs_gpu=True),
}


def training_step(batch: Batch, model: nn.Module, loss: Loss, *, whole: bool = False) -> Callable[[], dict[str, Any]]:
    """Forward and backward, and for a `whole` step AdamW. Under no_grad, only the forward."""
    leaves = {"d_hidden": batch.hidden} if whole else batch.leaves  # a tied weight also has the embedding's gradient
    optimizer = _adamw(model) if whole else None

    def step() -> dict[str, Any]:
        value = loss()
        if not torch.is_grad_enabled():
            return {}
        value.backward()
        results = {name: leaf.grad for name, leaf in leaves.items()}
        if optimizer:
            optimizer.step()
        model.zero_grad()
        batch.hidden.grad = None
        return results | {"loss": value.detach()}

    return step


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    """With its state allocated. A learning rate of 0 takes the same time, and leaves the batch's weight as it is."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer

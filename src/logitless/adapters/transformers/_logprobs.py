"""Runs a causal LM on a batch: for its log-probs, or for its part as another model's teacher."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from logitless import LogProbs, Teacher
from logitless._hosts.linear_head import HeadCall
from logitless._hosts.logits import DeferredLogits

from ._batch import FORCED_INPUTS, Batch
from ._model import causal_lm

_FROM_MODEL = ("bias", "logit_scale", "softcap", "group", "sequence_parallel")
_logger = logging.getLogger(__package__)


def causal_lm_logprobs(model: nn.Module, batch: Mapping[str, Any], **options: Any) -> LogProbs:
    """Runs `model(**batch)` without making its logits. Entry [b, t] of the result scores `input_ids[b, t]`.

    Padding and each sequence's first token are not scored. A model whose logits the op cannot reproduce
    gets the right result from its real logits, and warns once. A router's loss comes back as `aux_loss`.

    Args:
        model: A causal LM, bare or inside PEFT, DDP, FSDP or DeepSpeed. Pass the outermost module.
        batch: The model's inputs. `labels`, if present, is lined up with `input_ids` and takes its place
            as what is scored; -100 is not scored.
        options: Those of `linear_logprobs` that the model does not decide. Tensors line up with `input_ids`.
            `causal_lm_teacher` makes a `teacher`.
    """
    for name in _FROM_MODEL:
        if name in options:
            raise TypeError(f"{name}={options[name]!r} was passed, but the model decides it. Leave it out")
    lm = causal_lm(model)
    rows = Batch(lm, batch, options)

    def score(logits: DeferredLogits) -> LogProbs:
        rows.check_rows(logits)
        return logits.logprobs(**rows.arguments(logits.device))

    call = HeadCall(lm, score)
    with call:
        output = model(**rows.inputs | FORCED_INPUTS)
    out = call.result(output.logits)
    if call.fused:
        _announce(type(lm).__name__)
    aux_loss = getattr(output, "aux_loss", None)  # the number 0 from a model that has no router after all
    return dataclasses.replace(rows.restore(out), aux_loss=aux_loss if isinstance(aux_loss, Tensor) else None)


@torch.no_grad()
def causal_lm_teacher(model: nn.Module, batch: Mapping[str, Any]) -> Teacher:
    """Runs `model(**batch)` without gradients or logits, for `causal_lm_logprobs(student, batch, teacher=...)`.

    `hidden[b, t]` is the input of the model's output layer at `input_ids[b, t]`. The arguments are those of
    `causal_lm_logprobs`. A model whose logits the op cannot reproduce is refused.
    """
    lm = causal_lm(model)
    rows = Batch(lm, batch, {})
    call: HeadCall[Any] = HeadCall(lm, lambda _: None)  # not inside the head's call, whose weight FSDP then frees
    with call:
        logits = model(**rows.inputs | FORCED_INPUTS).logits
    rows.check_rows(logits)
    return rows.restore_teacher(call.result(logits, DeferredLogits.as_teacher))


@functools.cache
def _announce(model_name: str) -> None:
    _logger.info("logitless scores %s without logits", model_name)

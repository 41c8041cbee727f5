"""Runs a causal LM on a batch: for its log-probs, for a loss of them, or for its part as another model's teacher."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor, nn

from logitless import LogProbs, Teacher
from logitless._hosts.linear_head import HeadCall
from logitless._hosts.logits import DeferredLogits
from logitless.adapters._log import transformers_logger

from ._batch import FORCED_INPUTS, Batch
from ._model import causal_lm

Result = TypeVar("Result")

_FROM_MODEL = ("bias", "logit_scale", "softcap", "group", "sequence_parallel", "low_rank")


@overload
def causal_lm_logprobs(
    model: nn.Module, batch: Mapping[str, Any], *, return_outputs: Literal[False] = False, **options: Any
) -> LogProbs: ...
@overload
def causal_lm_logprobs(
    model: nn.Module, batch: Mapping[str, Any], *, return_outputs: Literal[True], **options: Any
) -> tuple[LogProbs, Any]: ...
def causal_lm_logprobs(
    model: nn.Module, batch: Mapping[str, Any], *, return_outputs: bool = False, **options: Any
) -> LogProbs | tuple[LogProbs, Any]:
    """Runs `model(**batch)` without making its logits. Entry [b, t] of the result scores `input_ids[b, t]`.

    Padding and each sequence's first token are not scored. A model whose logits the op cannot reproduce
    gets the right result from its real logits, and warns once. A router's loss comes back as `aux_loss`.

    Args:
        model: A causal LM, bare or inside PEFT, DDP, FSDP or DeepSpeed. Pass the outermost module.
        batch: The model's inputs. `labels`, if present, is lined up with `input_ids` and takes its place
            as what is scored; -100 is not scored.
        return_outputs: Whether to return a pair, whose second part is the model's output without its logits.
        options: Those of `linear_logprobs` that the model does not decide. Tensors line up with `input_ids`.
            `causal_lm_teacher` makes a `teacher`.
    """
    rows = _batch(model, batch, options)
    out, outputs = _run(model, rows, lambda logits: logits.logprobs(**rows.arguments(logits.device)))
    out = _with_aux_loss(rows.restore(out), outputs)
    return (out, rows.restore_outputs(outputs)) if return_outputs else out


def causal_lm_token_loss(
    model: nn.Module, batch: Mapping[str, Any], loss_fn: Callable[..., Tensor], *per_token: Tensor, **options: Any
) -> tuple[Tensor, LogProbs]:
    """Like `causal_lm_logprobs`, through `linear_token_loss`: a loss that is a sum over tokens, in three matmuls.

    `loss_fn` gets a chunk of `LogProbs` and the same chunk of each tensor in `per_token`, which line up with
    `input_ids`. Returns the sum of the scored tokens' losses, and their `LogProbs`, detached but for `aux_loss`.
    """
    rows = _batch(model, batch, options)
    lined_up = [rows.line_up(f"per_token[{i}]", x) for i, x in enumerate(per_token)]

    def score(logits: DeferredLogits) -> tuple[Tensor, LogProbs]:
        arguments = rows.arguments(logits.device)
        return logits.token_loss(
            arguments.pop("labels"), loss_fn, *(x.to(logits.device) for x in lined_up), **arguments
        )

    (loss, out), outputs = _run(model, rows, score)
    return loss, _with_aux_loss(rows.restore(out), outputs)


@torch.no_grad()
def causal_lm_teacher(model: nn.Module, batch: Mapping[str, Any]) -> Teacher:
    """Runs `model(**batch)` without gradients or logits, for `causal_lm_logprobs(student, batch, teacher=...)`.

    `hidden[b, t]` is the input of the model's output layer at `input_ids[b, t]`. The arguments are those of
    `causal_lm_logprobs`. A model whose logits the op cannot reproduce is refused. `weight` is the model's own, and
    using the teacher after that has changed is an error.
    """
    rows = _batch(model, batch, {})
    return rows.restore_teacher(_run(model, rows, DeferredLogits.as_teacher)[0])


def _batch(model: nn.Module, batch: Mapping[str, Any], options: dict[str, Any]) -> Batch:
    for name in _FROM_MODEL:
        if name in options:
            raise TypeError(f"{name}={options[name]!r} was passed, but the model decides it. Leave it out")
    return Batch(causal_lm(model), batch, options)


def _run(model: nn.Module, rows: Batch, score: Callable[[DeferredLogits], Result]) -> tuple[Result, Any]:
    lm = causal_lm(model)
    with HeadCall(lm, score) as call:
        outputs = model(**rows.inputs | FORCED_INPUTS)
    rows.check_rows(outputs.logits)
    result = call.result(outputs.logits)
    if call.fused:
        _announce(type(lm).__name__)
    return result, outputs


def _with_aux_loss(out: LogProbs, outputs: Any) -> LogProbs:
    aux_loss = getattr(outputs, "aux_loss", None)  # the number 0 from a model that has no router after all
    return dataclasses.replace(out, aux_loss=aux_loss if isinstance(aux_loss, Tensor) else None)


@functools.cache
def _announce(model_name: str) -> None:
    transformers_logger.info("logitless scores %s without logits", model_name)

"""Log-probs and entropy of a batch under a Transformers causal LM."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states
from transformers import PreTrainedModel

from logitless import LogProbs, linear_logprobs
from logitless.ops.core.wiring import WiredWeight
from logitless.ops.logprobs import wired_logprobs
from logitless.ops.result import map_fields

from ._batch import FORCED_INPUTS, Batch
from ._head import HeadCall, Transform

__all__ = ["causal_lm_logprobs"]

_FROM_MODEL = ("bias", "logit_scale", "softcap", "group", "sequence_parallel")
_logger = logging.getLogger(__name__)
# What each head's logits went through on the last call, which the next call expects. None: they must be real.
_transforms: WeakKeyDictionary[nn.Module, Transform | None] = WeakKeyDictionary()


def causal_lm_logprobs(model: nn.Module, batch: Mapping[str, Any], **options: Any) -> LogProbs:
    """Runs `model(**batch)` without making its logits. Entry [b, t] of the result scores `input_ids[b, t]`.

    Padding and each sequence's first token are not scored. A model whose logits the op cannot reproduce
    gets the right result from its real logits, and warns once.

    Args:
        model: A causal LM, bare or inside PEFT, DDP or FSDP. Pass the outermost module.
        batch: The model's inputs. `labels`, if present, is lined up with `input_ids` and takes its place
            as what is scored; -100 is not scored.
        options: Those of `linear_logprobs` that the model does not decide. Tensors line up with `input_ids`.
    """
    for name in _FROM_MODEL:
        if name in options:
            raise TypeError(f"{name}={options[name]!r} was passed, but the model decides it. Leave it out")
    lm = _causal_lm(model)
    head, rows = lm.get_output_embeddings(), Batch(batch, options)
    vocab_size = getattr(lm.config.get_text_config(), "vocab_size", 0)

    # The first call learns a scale or softcap from one forward, and repeats the forward with it.
    expected = _transforms.get(head, Transform())
    rewind = _random_state(model)
    for retries in (1, 0):
        if expected is None:
            break
        outcome = _try_fused(model, head, rows, expected, vocab_size)
        if isinstance(outcome, LogProbs):
            if _transforms.get(head) != expected:
                _logger.info("logitless scores %s without logits: %s", type(lm).__name__, expected.options())
            _transforms[head] = expected
            return rows.restore(outcome)
        rewind()
        expected = outcome if isinstance(outcome, Transform) and retries else None
        if expected is None:
            reason = outcome if isinstance(outcome, str) else "its logits' scale changes from call to call"
            warnings.warn(f"logitless computes {type(lm).__name__}'s full logits: {reason}", stacklevel=2)
            _transforms[head] = None

    logits = _logits(model, rows)
    if logits.shape[:-1] != rows.labels.shape:
        raise ValueError(
            f"model returned logits of shape {list(logits.shape)} for a batch of {list(rows.labels.shape)} "
            "tokens. Use a model that gives one row of logits a token; prompt tuning, for one, adds rows"
        )
    return rows.restore(wired_logprobs(logits, WiredWeight(None), **rows.arguments(logits.device)))


def _try_fused(
    model: nn.Module, head: nn.Module, rows: Batch, expected: Transform, vocab_size: int
) -> LogProbs | Transform | str:
    """The result; or the transform that the model applied in place of `expected`; or what is in the way."""

    def score(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LogProbs | None:
        if hidden.shape[:-1] != rows.labels.shape or len(weight) < vocab_size:
            return None
        arguments = rows.arguments(hidden.device) | expected.options()
        return linear_logprobs(hidden, weight, bias=bias, **arguments)

    call = HeadCall(score)
    with call.watching(head):
        logits = _logits(model, rows)
    if call.result is None:
        return "its output layer is not one plain matmul over every token and the whole vocabulary"
    finished = call.finish(logits)
    if finished is None:
        return str(call.obstacle)
    transform, zero = finished
    if transform != expected:
        return transform
    if not zero.requires_grad:
        return map_fields(Tensor.detach, call.result)
    # Adding the zero makes every backward pass through the wrappers' hooks before it reaches the op.
    zero = zero.to(call.result.log_probs.device, torch.float32)
    tied = {name: x + zero for name, x in vars(call.result).items() if x is not None and x.requires_grad}
    return dataclasses.replace(call.result, **tied)


def _random_state(model: nn.Module) -> Callable[[], None]:
    """A function that rewinds the random generators to now, so that a discarded forward changes no dropout."""
    on_each_device = {p.device: p for p in model.parameters() if p.device.type not in ("cpu", "meta")}
    cpu_state, (devices, states) = torch.get_rng_state(), get_device_states(*on_each_device.values())

    def rewind() -> None:
        torch.set_rng_state(cpu_state)
        if devices:
            set_device_states(devices, states, device_type=next(iter(on_each_device)).type)

    return rewind


def _logits(model: nn.Module, rows: Batch) -> Tensor:
    return model(**rows.inputs | FORCED_INPUTS).logits


def _causal_lm(model: nn.Module) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a Transformers causal LM")
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.get_output_embeddings() is not None:
            if module.can_generate() and not module.config.is_encoder_decoder:
                return module
            break
    raise TypeError(
        f"model is a {type(model).__name__}, which holds no decoder-only LM with an output layer. Load it "
        "with AutoModelForCausalLM, or call linear_logprobs on its hidden states"
    )

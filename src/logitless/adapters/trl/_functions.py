"""What takes the place of the two autograd Functions through which TRL's trainers score their tokens.

TRL has already shifted the labels, flattened the tokens, and read the scale and softcap from the model's config.
"""

import contextlib
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless import Teacher, linear_logprobs
from logitless.ops.arguments import MAX_IDS
from logitless.ops.checks import FLOATS
from logitless.ops.logprobs import OPTION_DEFAULTS
from logitless.ops.warn import warn_once

_logger = logging.getLogger(__package__)


class TokenOutputs(NamedTuple):
    """In the order in which TRL unpacks them. None for those that it did not ask for."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


class _Function:
    """`stock` is TRL's own Function, for the calls that the op cannot take."""

    def __init__(self, stock: Any, options: dict[str, Any]) -> None:
        self.stock, self.options, self.announced = stock, options, False

    def announce(self, what: str, options: dict[str, Any]) -> None:
        if not self.announced:
            self.announced = True
            chosen = [f", {name}={value!r}" for name, value in options.items() if value != OPTION_DEFAULTS[name]]
            _logger.info("logitless computes TRL's %s without logits%s", what, "".join(chosen))


class LogProbFunction(_Function):
    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        weight, bias = _kept_for_backward(weight), _kept_for_backward(bias)
        if reason := _head_obstacle(hidden, weight, logit_scale) or _ids_obstacle(support_ids, score_ids):
            warn_once(f"logitless leaves the log-probs to TRL's own code: {reason}")
            settings = temperature, chunk_size, final_logit_softcapping, logit_scale, outputs
            return self.stock.apply(hidden, weight, bias, targets, *settings, support_ids, score_ids)

        # TRL normalizes the scores over the support, and the op over the vocabulary. The label's score is asked for
        # too, because the gap between it and the label's log-prob is the gap between the two normalizers.
        ids = score_ids
        if score_ids is not None and support_ids is not None:
            ids = torch.cat([score_ids, targets[:, None]], 1)
        with _multiply_in_dtype_of(hidden, weight):
            out = linear_logprobs(
                hidden,
                weight,
                targets,
                bias=bias,
                temperature=temperature,
                logit_scale=logit_scale,
                softcap=final_logit_softcapping,
                entropy="entropy" in outputs,
                sum_p_squared="log_sum_sq_probs" in outputs,
                mean_logit="mean_logits" in outputs,
                top_k=1 if "is_top1" in outputs else None,  # as in TRL, a tie goes to the lower id
                support_ids=support_ids,
                score_ids=ids,
                **self.options,
            )
        scores = out.scores
        if scores is not None and score_ids is not None and support_ids is not None:
            scores = (scores[:, :-1] - scores[:, -1:] + out.log_probs[:, None]).masked_fill(score_ids < 0, 0)
        self.announce("log-probs", self.options)
        return TokenOutputs(
            log_probs=out.log_probs,
            entropy=out.entropy,
            log_sum_sq_probs=None if out.sum_p_squared is None else out.sum_p_squared.log(),
            mean_logits=None if out.mean_logit is None else out.mean_logit.detach(),
            is_top1=None if out.top_ids is None else out.top_ids[:, 0] == targets,
            score_log_probs=scores,
        )


class DivergenceFunction(_Function):
    def apply(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float,
        student_logit_scale: float,
        student_final_logit_softcapping: float | None,
        teacher_logit_scale: float,
        teacher_final_logit_softcapping: float | None,
    ) -> tuple[Tensor, Tensor]:
        """Each token's divergence, and the student's entropy without a gradient."""
        from trl.trainer.utils import maybe_gather_lm_head_ctx

        # Here, unlike for log-probs, TRL leaves it to the Function to gather what ZeRO-3 has sharded.
        with maybe_gather_lm_head_ctx(student_weight, student_bias, teacher_weight, teacher_bias):
            weight, bias = _kept_for_backward(student_weight), _kept_for_backward(student_bias)
            teacher_weight, teacher_bias = _kept_for_backward(teacher_weight), _kept_for_backward(teacher_bias)
            reason = _head_obstacle(student_hidden, weight, student_logit_scale)
            if reason := reason or _head_obstacle(teacher_hidden, teacher_weight, teacher_logit_scale):
                warn_once(f"logitless leaves the divergence to TRL's own code: {reason}")
                return self.stock.apply(
                    *(student_hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias, beta, temperature),
                    *(student_logit_scale, student_final_logit_softcapping),
                    *(teacher_logit_scale, teacher_final_logit_softcapping),
                )

            options = dict(self.options)
            if options.pop("skip_mass"):
                warn_once(
                    "skip_mass has no effect on distillation: its bound needs each token's label, which TRL omits"
                )
            teacher = Teacher(
                teacher_hidden.detach(),
                teacher_weight.detach(),  # TRL does not freeze its teacher
                bias=None if teacher_bias is None else teacher_bias.detach(),
                logit_scale=teacher_logit_scale,
                softcap=teacher_final_logit_softcapping,
            )
            with _multiply_in_dtype_of(student_hidden, weight):
                out = linear_logprobs(
                    student_hidden,
                    weight,
                    student_hidden.new_zeros(len(student_hidden), dtype=torch.int64),  # any label: none is read
                    bias=bias,
                    temperature=temperature,
                    logit_scale=student_logit_scale,
                    softcap=student_final_logit_softcapping,
                    teacher=teacher,
                    divergence=beta,
                    **options,
                )
        assert out.divergence is not None and out.entropy is not None
        self.announce("divergence", options)
        return out.divergence, out.entropy.detach()


def _head_obstacle(hidden: Tensor, weight: Tensor, logit_scale: float) -> str | None:
    """Why the op cannot take a head that TRL can, if there is a reason."""
    if hasattr(weight, "__tensor_flatten__"):
        return f"the output weight is a {type(weight).__name__}, and no plain tensor"
    if hidden.dtype not in FLOATS or weight.dtype not in FLOATS:
        return f"the output layer multiplies {hidden.dtype} by {weight.dtype}"
    if logit_scale <= 0:
        return f"the model scales its logits by {logit_scale}, which is not positive"
    return None


def _ids_obstacle(support_ids: Tensor | None, score_ids: Tensor | None) -> str | None:
    if support_ids is not None and support_ids.shape[1] > MAX_IDS:
        return f"a sampling mask has more than {MAX_IDS} ids. The sampler's top_k limits them"
    if score_ids is not None and score_ids.shape[1] >= MAX_IDS:  # one place is kept for the label
        return f"score_ids has more than {MAX_IDS - 1} ids for each token"
    return None


def _kept_for_backward(parameter: Any) -> Any:
    """DeepSpeed ZeRO-3 may empty a gathered parameter after the forward pass, so backward gets a copy of it."""
    if not (hasattr(parameter, "ds_status") and torch.is_grad_enabled()):
        return parameter
    copy = parameter.clone()
    # It counts as gathered, so a rank that falls back to TRL's code starts no all-gather that the others lack.
    copy.ds_status = parameter.ds_status
    return copy


def _multiply_in_dtype_of(hidden: Tensor, weight: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Without autocast, TRL casts an fp32 weight down to 16-bit hidden states, where the op would cast those up."""
    device = hidden.device.type
    if torch.is_autocast_enabled(device) or hidden.dtype in (weight.dtype, torch.float32):
        return contextlib.nullcontext()
    return torch.autocast(device, hidden.dtype)

"""What takes the place of the two autograd Functions through which TRL's trainers score their tokens.

TRL has already shifted the labels, flattened the tokens, and read the scale and softcap from the model's config.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless import Teacher, linear_logprobs
from logitless.adapters._log import transformers_logger
from logitless.adapters._obstacles import defaults_of, why_unknown
from logitless.adapters._options import EXACT_TAIL
from logitless.ops.arguments import MAX_IDS
from logitless.ops.checks import FLOATS
from logitless.ops.logprobs import OPTION_DEFAULTS
from logitless.ops.warn import warn_fallback, warn_once

_OUTPUTS = {"log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"}  # what `outputs` may name


class TokenOutputs(NamedTuple):
    """In the order in which TRL unpacks them. None for those that it did not ask for."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


class _Function:
    """Has the `apply` of TRL's own Function, `stock`, which gets the calls that the op cannot take."""

    what: str
    compute: Callable[..., tuple[Tensor | None, ...]]  # takes the arguments of TRL's `forward` that it knows, by name

    def __init__(self, stock: Any, options: dict[str, Any]) -> None:
        self.stock, self.options, self.announced = stock, options, False
        self.names = list(inspect.signature(stock.forward).parameters)[1:]
        self.defaults = defaults_of(stock.forward)
        self.output_count = len(inspect.signature(stock.backward).parameters) - 1
        self.known = set(inspect.signature(self.compute).parameters)
        missing = ", ".join(sorted(self.known - {*self.names, *defaults_of(self.compute)}))
        # Once set it stays, so that a log-prob pass and a training pass do not go different ways.
        self.unknown = f"{stock.__name__} no longer takes {missing}" if missing else None

    def apply(self, *args: Any) -> tuple[Tensor | None, ...]:
        given = self.defaults | dict(zip(self.names, args, strict=False))
        self.unknown = self.unknown or self.why_unknown(given)
        if reason := self.unknown or self.obstacle(given):
            warn_fallback(f"logitless leaves the {self.what} to TRL's own code: {reason}")
            return self.stock.apply(*self.for_stock(args))
        results = self.compute(**{name: value for name, value in given.items() if name in self.known})
        return *results, *[None] * (self.output_count - len(results))  # a later TRL's outputs, which nobody asked for

    def why_unknown(self, given: dict[str, Any]) -> str | None:
        return why_unknown(self.stock.__name__, given, self.known, self.defaults)

    def obstacle(self, given: dict[str, Any]) -> str | None:
        raise NotImplementedError

    def for_stock(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args

    def announce(self, options: dict[str, Any]) -> None:
        if not self.announced:
            self.announced = True
            chosen = [f", {name}={value!r}" for name, value in options.items() if value != OPTION_DEFAULTS[name]]
            transformers_logger.info("logitless computes TRL's %s without logits%s", self.what, "".join(chosen))


class LogProbFunction(_Function):
    what = "log-probs"

    def why_unknown(self, given: dict[str, Any]) -> str | None:
        if new := [name for name in given["outputs"] if name not in _OUTPUTS]:
            return f"it does not know the output {new[0]}"
        return super().why_unknown(given)

    def obstacle(self, given: dict[str, Any]) -> str | None:
        if given["support_ids"] is not None and given["support_ids"].shape[1] > MAX_IDS:
            return f"a sampling mask has more than {MAX_IDS} ids. The sampler's top_k limits them"
        return _head_obstacle(given["hidden"], given["weight"], given["logit_scale"])

    def for_stock(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Another rank may be fused, and would not join the all-gather that TRL's backward starts under ZeRO-3."""
        return tuple(map(_kept_for_backward, args))

    def compute(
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
        vocab_size: int | None = None,
    ) -> TokenOutputs:
        with _multiply_in_dtype_of(hidden, weight):
            score = functools.partial(
                linear_logprobs,
                _before_upcast(hidden),
                _kept_for_backward(weight),
                targets,
                bias=_kept_for_backward(bias),
                temperature=temperature,
                logit_scale=logit_scale,
                softcap=final_logit_softcapping,
                vocab_size=vocab_size,
                **self.options | ({} if score_ids is None else EXACT_TAIL),  # TRL asks for scores to center them
            )
            # TRL normalizes the scores over the support, and the op over the vocabulary. The label's score is asked
            # for too, because the gap between it and the label's log-prob is the gap between the two normalizers.
            ids = score_ids
            if score_ids is not None and support_ids is not None:
                ids = torch.cat([score_ids, targets[:, None]], 1)
            first_ids, *more_ids = (None,) if ids is None else ids.split(MAX_IDS, 1)
            # mean_logit turns tolerance off, and DPO's and KTO's reference does not ask for it. So it is found apart.
            mean_apart = "mean_logits" in outputs and bool(self.options.get("tolerance"))
            out = score(
                entropy="entropy" in outputs,
                sum_p_squared="log_sum_sq_probs" in outputs,
                mean_logit="mean_logits" in outputs and not mean_apart,
                top_k=1 if "is_top1" in outputs else None,  # as in TRL, a tie goes to the lower id
                support_ids=support_ids,
                score_ids=first_ids,
            )
            with torch.no_grad():
                mean_logits = None if out.mean_logit is None else out.mean_logit.detach()
                if mean_apart and final_logit_softcapping is None:
                    mean_logits = _mean_product(hidden, weight, bias, vocab_size) * (logit_scale / temperature)
                elif mean_apart:
                    mean_logits = score(entropy=False, mean_logit=True).mean_logit
            parts: list[Any] = [out.scores, *(score(entropy=False, score_ids=part).scores for part in more_ids)]
        scores = torch.cat(parts, 1) if more_ids else out.scores
        if scores is not None and score_ids is not None and support_ids is not None:
            scores = (scores[:, :-1] - scores[:, -1:] + out.log_probs[:, None]).masked_fill(score_ids < 0, 0)
        self.announce(self.options)
        return TokenOutputs(
            log_probs=out.log_probs,
            entropy=out.entropy,
            log_sum_sq_probs=None if out.sum_p_squared is None else out.sum_p_squared.log(),
            mean_logits=mean_logits,
            is_top1=None if out.top_ids is None else out.top_ids[:, 0] == targets,
            score_log_probs=scores,
        )


class DivergenceFunction(_Function):
    what = "divergence"

    def obstacle(self, given: dict[str, Any]) -> str | None:
        student, teacher = (
            _head_obstacle(given[f"{model}_hidden"], given[f"{model}_weight"], given[f"{model}_logit_scale"])
            for model in ("student", "teacher")
        )
        return student or teacher

    def compute(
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
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each token's divergence, and the student's entropy without a gradient."""
        from trl.trainer.utils import maybe_gather_lm_head_ctx

        options = dict(self.options)
        if options.pop("skip_mass", None):
            warn_once("skip_mass has no effect on distillation: its bound needs each token's label, which TRL omits")
        # Here, unlike for log-probs, TRL leaves it to the Function to gather what ZeRO-3 has sharded.
        with maybe_gather_lm_head_ctx(student_weight, student_bias, teacher_weight, teacher_bias):
            teacher = Teacher(
                teacher_hidden.detach(),
                _kept_for_backward(teacher_weight).detach(),  # TRL does not freeze its teacher
                bias=None if teacher_bias is None else _kept_for_backward(teacher_bias).detach(),
                logit_scale=teacher_logit_scale,
                softcap=teacher_final_logit_softcapping,
            )
            with _multiply_in_dtype_of(student_hidden, student_weight):
                out = linear_logprobs(
                    student_hidden,
                    _kept_for_backward(student_weight),
                    None,
                    bias=_kept_for_backward(student_bias),
                    temperature=temperature,
                    logit_scale=student_logit_scale,
                    softcap=student_final_logit_softcapping,
                    vocab_size=vocab_size,
                    teacher=teacher,
                    divergence=beta,
                    **options,
                )
        assert out.divergence is not None and out.entropy is not None
        self.announce(options)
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


def _mean_product(hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int | None) -> Tensor:
    """The mean of hidden @ weight.T + bias over the vocabulary, which is the product with the mean row."""
    mean = (hidden * weight[:vocab_size].mean(0, dtype=torch.float32)).sum(-1)
    return mean if bias is None else mean + bias[:vocab_size].float().mean()


def _kept_for_backward(parameter: Any) -> Any:
    """DeepSpeed ZeRO-3 may empty a gathered parameter after the forward pass, so backward gets a copy of it."""
    if not (hasattr(parameter, "ds_status") and torch.is_grad_enabled()):
        return parameter
    copy = parameter.clone()
    copy.ds_status = parameter.ds_status  # so that TRL's code takes it for gathered
    return copy


def _before_upcast(hidden: Tensor) -> Tensor:
    """`cast_lm_head_to_fp32` casts bf16 hidden states up. The op gets the same logits from them as they were, sooner.

    Only their values show that they were bf16. The host waits for the answer, as it just has for TRL's boolean index.
    """
    if hidden.dtype != torch.float32 or torch.is_autocast_enabled(hidden.device.type):
        return hidden
    narrow = hidden.bfloat16()
    return narrow if torch.equal(narrow.float(), hidden) else hidden


def _multiply_in_dtype_of(hidden: Tensor, weight: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Without autocast, TRL casts an fp32 weight down to 16-bit hidden states, where the op would cast those up."""
    device = hidden.device.type
    if torch.is_autocast_enabled(device) or hidden.dtype in (weight.dtype, torch.float32):
        return contextlib.nullcontext()
    return torch.autocast(device, hidden.dtype)

"""NeMo-RL's forward step, without logits.

The micro-batch is scored once. A [b, s, 3] tensor of the results then travels where the logits would, so
NeMo-RL's own code still slices, gathers over CP, unpacks and shifts it. Only its innermost functions, which
turn logits and targets into log-probs, are replaced by ones that pick the result out.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from nemo_rl.algorithms.logits_sampling_utils import (
    TrainingSamplingParams,
    apply_top_k_top_p,
    need_top_k_or_top_p_filtering,
)
from nemo_rl.algorithms.loss import loss_functions
from nemo_rl.algorithms.loss import utils as loss_utils
from nemo_rl.algorithms.loss.interfaces import LossInputType
from nemo_rl.distributed import model_utils
from nemo_rl.models.megatron import train
from torch import Tensor

from logitless._hosts.replaced import origin, replaced
from logitless.adapters._obstacles import defaults_of, why_replaced, why_unknown
from logitless.adapters._options import PREFIX, job_options
from logitless.adapters._passes import Passes, real
from logitless.megatron import DeferredLogits, defer_logits
from logitless.ops.arguments import MAX_TOP_K
from logitless.ops.checks import check_on_device
from logitless.ops.warn import warn_fallback, warn_once

from ._seams import NEMO_RL

# The last dimension of the results: the log-prob, the log-prob after top-k and top-p, and the label that was scored.
_PLAIN, _FILTERED, _LABEL = range(3)
_INNERMOST = {
    "DistributedLogprob": _PLAIN,
    "ChunkedDistributedLogprob": _PLAIN,
    "DistributedLogprobWithSampling": _FILTERED,
    "ChunkedDistributedLogprobWithSampling": _FILTERED,
}
_INNERMOST_TAKE = {
    *("ctx", "vocab_parallel_logits", "target", "vocab_start_index", "vocab_end_index", "group", "tp_group"),
    *("top_k", "top_p", "chunk_size", "inference_only"),
}
_SAMPLING = ("temperature", "top_k", "top_p")
_DRAFT = "the draft model learns from them"
# These read no token outside token_mask. Any other loss gets every real token.
_MASKED_LOSSES = (loss_functions.ClippedPGLossFn, loss_functions.NLLLossFn, loss_functions.DPOLossFn)
_logger = logging.getLogger("nemo_rl.logitless")  # under NeMo-RL's, which shows INFO in a worker's output


def activate(config: dict[str, Any]) -> None:
    """`config` is the policy's."""
    options = job_options(config["megatron_cfg"], PREFIX)
    NEMO_RL.require(train, "forward_with_post_processing_fn", "post_processing_fn", "sampling_params", "draft_model")
    NEMO_RL.require(train, "apply_temperature_scaling", "logits", "sampling_params")
    NEMO_RL.require(loss_utils, "_pack_input_ids", "cp_rank", "cp_size", "roll_shift")
    for name in _INNERMOST:
        NEMO_RL.require(model_utils, name)
    if options.get("tolerance") and ((config.get("generation") or {}).get("top_k") or 0) > 1:
        # The policy's passes would be exact, and only the reference's, which has no top_k, would not.
        warn_once("logitless ignores tolerance in a job that samples with top_k, which needs exact logits")
        del options["tolerance"]
    stock = train.forward_with_post_processing_fn
    if getattr(stock, "func", None) is _forward_step:  # from an earlier call
        stock = stock.__wrapped__
    job = _Job(options, Passes("NeMo-RL"), _why_stock_job(config))
    train.forward_with_post_processing_fn = functools.update_wrapper(
        functools.partial(_forward_step, stock, job), stock
    )


class _Job(NamedTuple):
    options: dict[str, Any]
    passes: Passes
    obstacle: str | None  # holds for every pass, also for those whose own arguments would not show it


def _forward_step(
    stock: Callable[..., Any],
    job: _Job,
    data_iterator: Iterator[Any],
    model: Any,
    post_processing_fn: Any,
    **kwargs: Any,
) -> tuple[Any, Callable[..., Any]]:
    if isinstance(post_processing_fn, train.TopkLogitsPostProcessor):  # no log-prob of it meets a training step's
        warn_fallback("logitless leaves NeMo-RL its full logits: get_topk_logits reads them")
        defers = False
    else:
        defers = job.passes.defers(job.obstacle or _why_stock_step(post_processing_fn, kwargs))

    batch = next(data_iterator)
    # All that the stock step does with it is divide its output, on a pipeline's earlier stages the hidden states.
    sampling = kwargs.pop("sampling_params", None)
    with defer_logits(model) if defers else nullcontext():
        output, stock_process = stock(iter([batch]), model, post_processing_fn, **kwargs)

    def process(logits: Tensor) -> Any:  # only the last pipeline stage calls this
        scored = job.passes.to_score(logits) if defers else None
        if scored is None:
            return stock_process(train.apply_temperature_scaling(real(logits), sampling))
        _announce()
        results = _score(scored, batch, post_processing_fn, sampling.temperature if sampling else 1.0, job.options)
        return _process_results(stock_process, results)

    return output, process


def _why_stock_job(config: dict[str, Any]) -> str | None:
    if (config.get("draft") or {}).get("enabled"):
        return _DRAFT
    generation = config.get("generation") or {}
    return _why_unfiltered(TrainingSamplingParams(top_k=generation.get("top_k"), top_p=generation.get("top_p", 1.0)))


def _why_stock_step(processor: Any, kwargs: dict[str, Any]) -> str | None:
    if type(processor) not in (train.LogprobsPostProcessor, train.LossPostProcessor):
        return f"{type(processor).__name__} reads them"
    if kwargs.get("draft_model") is not None:
        return _DRAFT
    loss = getattr(processor, "loss_fn", None)
    if loss is not None and (loss.input_type != LossInputType.LOGPROB or processor.prepare_fn is not None):
        return f"{type(loss).__name__} reads them"
    if (sampling := processor.sampling_params) is not None:
        unknown = why_unknown("the sampler", vars(sampling), _SAMPLING, defaults_of(type(sampling)))
        if reason := unknown or _why_unfiltered(sampling):
            return reason
    for name in _INNERMOST:
        forward = getattr(model_utils, name).forward
        if not origin(forward).startswith("nemo_rl."):
            return f"{model_utils.__name__}.{name} has been replaced"
        if unknown_names := inspect.signature(forward).parameters.keys() - _INNERMOST_TAKE:
            return f"it does not know the {', '.join(sorted(unknown_names))} that {name} takes"
    return why_replaced("nemo_rl", train, "apply_temperature_scaling")


def _why_unfiltered(sampling: TrainingSamplingParams) -> str | None:
    """Why the op cannot apply the sampler's top-k and top-p."""
    if need_top_k_or_top_p_filtering(sampling) and not 0 < (sampling.top_k or 0) <= MAX_TOP_K:
        return f"top_p={sampling.top_p} with top_k={sampling.top_k} needs them; set top_k <= {MAX_TOP_K}"
    return None


@functools.cache
def _announce() -> None:
    _logger.info("logitless computes the Megatron policy's log-probs without logits")


def _score(logits: DeferredLogits, batch: Any, processor: Any, temperature: float, options: dict[str, Any]) -> Tensor:
    data = batch.data_dict
    targets, scored = _targets(batch)
    unscored_value: Tensor | float = 0.0
    if type(getattr(processor, "loss_fn", None)) in _MASKED_LOSSES:
        scored &= data["token_mask"].take(targets) != 0
        if "prev_logprobs" in data:  # with a log-prob of 0, exp(log_prob - prev) could overflow before it is masked
            unscored_value = data["prev_logprobs"].take(targets).float()
    labels = data["input_ids"].take(targets)

    score = functools.partial(logits.logprobs, labels, mask=scored, temperature=temperature, entropy=False, **options)
    sampling = processor.sampling_params
    if need_top_k_or_top_p_filtering(sampling):
        out = score(top_k=sampling.top_k)
        _, kept = apply_top_k_top_p(out.top_log_probs, top_k=sampling.top_k, top_p=sampling.top_p)
        support = torch.where(kept, out.top_ids, -1)  # type: ignore[arg-type]
        filtered = score(support_ids=support).log_probs
        filtered = torch.where((support == labels[..., None]).any(-1) | filtered.isnan(), filtered, -torch.inf)
    else:
        out = score()
        filtered = out.log_probs
    columns = [torch.where(scored, x, unscored_value) for x in (out.log_probs, filtered)]
    return torch.stack([*columns, torch.where(scored, labels, -1).float()], -1)


def _targets(batch: Any) -> tuple[Tensor, Tensor]:
    """For each row on this rank: its next token's place in the flat [B, S] data, and whether it has one."""
    data = batch.data_dict
    ids = data["input_ids"]
    places = torch.arange(ids.numel(), device=ids.device).view_as(ids)
    width = ids.shape[1]
    if batch.packed_seq_params is None:
        targets = places.roll(-1, 1)
        return targets, targets % width > 0
    bounds, cp = batch.cu_seqlens_padded, parallel_state.get_context_parallel_group()
    # The packer pads with 0. That is the place of a sequence's first token, which is never a target.
    targets = loss_utils._pack_input_ids(places, bounds, bounds, cp.rank(), cp.size(), roll_shift=-1)
    position = targets % width
    return targets, (position > 0) & (position < data["input_lengths"].to(ids.device)[targets // width])


def _process_results(stock_process: Callable[[Tensor], Any], results: Tensor) -> Any:
    calls = 0

    def pick(column: int, rows: Tensor, target: Tensor, *_: Any) -> Tensor:
        nonlocal calls
        calls += 1
        labels = rows[..., _LABEL]
        check_on_device(((labels < 0) | (labels == target)).all(), str(NEMO_RL.unsupported("its targets differ")))
        return rows[..., column]

    with ExitStack() as stack:
        for name, column in _INNERMOST.items():
            stack.enter_context(replaced(model_utils, name, SimpleNamespace(apply=functools.partial(pick, column))))
        output = stock_process(results)
    if not calls:
        raise NEMO_RL.unsupported(f"it computed log-probs through none of {', '.join(_INNERMOST)}")
    return output

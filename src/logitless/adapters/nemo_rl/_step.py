"""NeMo-RL's forward step, without logits.

The micro-batch is scored once. A [b, s, 3] tensor of the results then travels where the logits would, so
NeMo-RL's own code still slices, gathers over CP, unpacks and shifts it. Only its innermost functions, which
turn logits and targets into log-probs, are replaced by ones that pick the result out.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state
from nemo_rl.algorithms.logits_sampling_utils import apply_top_k_top_p, need_top_k_or_top_p_filtering
from nemo_rl.algorithms.loss import loss_functions
from nemo_rl.algorithms.loss import utils as loss_utils
from nemo_rl.algorithms.loss.interfaces import LossInputType
from nemo_rl.distributed import model_utils
from nemo_rl.models.megatron import train
from torch import Tensor

from logitless._hosts.options import checked_options
from logitless._hosts.replaced import replaced
from logitless.megatron import DeferredLogits, defer_logits
from logitless.ops.arguments import MAX_TOP_K
from logitless.ops.checks import check_on_device
from logitless.ops.warn import warn_once

from ._seams import NEMO_RL

# The last dimension of the results: the log-prob, the log-prob after top-k and top-p, and the label that was scored.
_PLAIN, _FILTERED, _LABEL = range(3)
_INNERMOST = {
    "DistributedLogprob": _PLAIN,
    "ChunkedDistributedLogprob": _PLAIN,
    "DistributedLogprobWithSampling": _FILTERED,
    "ChunkedDistributedLogprobWithSampling": _FILTERED,
}
# These read no token outside token_mask. Any other loss gets every real token.
_MASKED_LOSSES = (loss_functions.ClippedPGLossFn, loss_functions.NLLLossFn, loss_functions.DPOLossFn)
_logger = logging.getLogger("nemo_rl.logitless")  # under NeMo-RL's, which shows INFO in a worker's output


def activate(skip_mass: float = 0.0) -> None:
    checked_options(skip_mass=skip_mass)
    NEMO_RL.require(train, "forward_with_post_processing_fn", "post_processing_fn", "sampling_params", "draft_model")
    NEMO_RL.require(train, "apply_temperature_scaling", "logits", "sampling_params")
    NEMO_RL.require(loss_utils, "_pack_input_ids", "cp_rank", "cp_size", "roll_shift")
    for name in _INNERMOST:
        NEMO_RL.require(model_utils, name)
    stock = train.forward_with_post_processing_fn
    if getattr(stock, "func", None) is _forward_step:  # from an earlier call
        stock = stock.__wrapped__
    step = functools.partial(_forward_step, stock, skip_mass)
    train.forward_with_post_processing_fn = functools.update_wrapper(step, stock)


def _forward_step(
    stock: Callable[..., Any],
    skip_mass: float,
    data_iterator: Iterator[Any],
    model: Any,
    post_processing_fn: Any,
    **kwargs: Any,
) -> tuple[Any, Callable[..., Any]]:
    if reason := _why_stock(post_processing_fn, kwargs):
        warn_once(f"logitless leaves this NeMo-RL step its full logits: {reason}")
        return stock(data_iterator, model, post_processing_fn, **kwargs)

    batch = next(data_iterator)
    sampling = kwargs.pop("sampling_params", None)  # all that the stock step does with it is divide logits
    with defer_logits(model):
        output, stock_process = stock(iter([batch]), model, post_processing_fn, **kwargs)

    def process(logits: Any) -> Any:  # only the last pipeline stage calls this
        if not isinstance(logits, DeferredLogits) or logits.computed:  # the head fell back, and has said why
            real = logits.materialize() if isinstance(logits, DeferredLogits) else logits
            return stock_process(train.apply_temperature_scaling(real, sampling))
        _announce()
        results = _score(logits, batch, post_processing_fn, sampling.temperature if sampling else 1.0, skip_mass)
        return _process_results(stock_process, results)

    return output, process


def _why_stock(processor: Any, kwargs: dict[str, Any]) -> str | None:
    if type(processor) not in (train.LogprobsPostProcessor, train.LossPostProcessor):
        return f"{type(processor).__name__} reads them"
    if kwargs.get("draft_model") is not None:
        return "the draft model learns from them"
    loss = getattr(processor, "loss_fn", None)
    if loss is not None and (loss.input_type != LossInputType.LOGPROB or processor.prepare_fn is not None):
        return f"{type(loss).__name__} reads them"
    sampling = processor.sampling_params
    if need_top_k_or_top_p_filtering(sampling) and not 0 < (sampling.top_k or 0) <= MAX_TOP_K:
        return f"top_p={sampling.top_p} with top_k={sampling.top_k} needs them; set top_k <= {MAX_TOP_K}"
    return None


@functools.cache
def _announce() -> None:
    _logger.info("logitless computes the Megatron policy's log-probs without logits")


def _score(logits: DeferredLogits, batch: Any, processor: Any, temperature: float, skip_mass: float) -> Tensor:
    data = batch.data_dict
    targets, scored = _targets(batch)
    unscored_value: Tensor | float = 0.0
    if type(getattr(processor, "loss_fn", None)) in _MASKED_LOSSES:
        scored &= data["token_mask"].take(targets) != 0
        if "prev_logprobs" in data:  # with a log-prob of 0, exp(log_prob - prev) could overflow before it is masked
            unscored_value = data["prev_logprobs"].take(targets).float()
    labels = data["input_ids"].take(targets)

    score = functools.partial(
        logits.logprobs, labels, mask=scored, temperature=temperature, entropy=False, skip_mass=skip_mass
    )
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

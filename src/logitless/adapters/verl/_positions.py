"""Which positions of a micro-batch verl's own losses read. The others need not be scored."""

import copy
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from logitless._hosts.replaced import origin
from logitless.ops.warn import warn_once

from . import _distillation

_SFT_LOSS, _PPO_LOSS = "verl.workers.utils.losses.sft_loss", "verl.workers.utils.losses.ppo_loss"

# For each loss and each set of outputs that it is given: whether it reads only the positions that its name suggests.
_verdicts: WeakKeyDictionary[Callable[..., Any], dict[Sequence[str], bool]] = WeakKeyDictionary()


def positions_read(
    loss_function: Any, batch: Any, offsets: Tensor, token_count: int, outputs: tuple[str, ...], dp_group: Any
) -> Tensor | None:
    """Which of the batch's tokens, end to end, have their `outputs` read. None where that is not known.

    With no loss the outputs go to the trainer, which cuts the responses out of them as the PPO loss does.
    """
    name = origin(loss_function)
    distils = name == _distillation.LOSS and _distillation_mode_is_verls(loss_function)
    if name == _SFT_LOSS:
        read = batch["loss_mask"].values().roll(-1) != 0
    elif (loss_function is None or name == _PPO_LOSS or distils) and {"prompts", "responses"} <= set(batch.keys()):
        read = responses(batch, offsets, token_count)
    else:
        return None
    if loss_function is None:
        return read
    verdicts = _verdicts.setdefault(loss_function, {})
    if outputs not in verdicts:
        verdicts[outputs] = _reads_only(read, loss_function, batch, outputs, dp_group)
    return read if verdicts[outputs] else None


def responses(batch: Any, offsets: Tensor, token_count: int) -> Tensor:
    """The positions that verl's `no_padding_2_padding` cuts out, without its waits for the device at each sample.

    Tool output inside a response is kept, since a policy loss gets it unmasked.
    """
    prompts = batch["prompts"]
    lengths = prompts.offsets().diff() if prompts.is_nested else batch["attention_mask"][:, : prompts.shape[1]].sum(1)
    # A position is read if the token after it lies between a response's start and its end.
    edges = torch.stack([offsets[:-1] + lengths, offsets[1:]], 1).flatten()
    return torch.bucketize(torch.arange(1, token_count + 1, device=offsets.device), edges, right=True) % 2 == 1


def _distillation_mode_is_verls(loss_function: Any) -> bool:
    """A mode from `register_distillation_loss` gets the outputs of every token."""
    from verl.trainer.distillation.losses import get_distillation_loss_fn

    mode = get_distillation_loss_fn(_distillation.settings(loss_function).loss_mode)
    return origin(mode).startswith(f"{_distillation.MODULE}.")


def _reads_only(read: Tensor, loss_function: Any, batch: Any, outputs: Sequence[str], dp_group: Any) -> bool:
    """Tries the loss on made-up outputs, with and without zeros outside `read`: a later verl may read others."""
    device, offsets = read.device, batch["input_ids"].offsets()
    noise = torch.rand(len(outputs), len(read), generator=torch.Generator().manual_seed(0)).to(device)

    @torch.enable_grad()
    def trial(kept: Tensor) -> tuple[Tensor, dict[str, Any], Tensor]:
        leaf = noise.clone().requires_grad_()
        rows = {name: -x if name == "log_probs" else x for name, x in zip(outputs, leaf * kept, strict=True)}
        model_output = {name: torch.nested.nested_tensor_from_jagged(x, offsets) for name, x in rows.items()}
        function = copy.deepcopy(loss_function)  # verl's losses write to their config
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            loss, metrics = function(model_output=model_output, data=batch.copy(), dp_group=dp_group)
        numbers = {name: x if isinstance(x, Tensor) else getattr(x, "values", x) for name, x in metrics.items()}
        return loss, numbers, *torch.autograd.grad(loss, leaf)  # type: ignore[return-value]

    try:
        torch.testing.assert_close(trial(read), trial(torch.ones_like(read)), rtol=0, atol=0, equal_nan=True)
    except Exception:  # a loss that fails on the trial is not known either
        warn_once(f"logitless scores the prompts too, which takes longer: {origin(loss_function)} may read them")
        return False
    return not read.all()  # or the trial has shown nothing

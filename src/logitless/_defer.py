"""`defer_logits`, the way in for any trainer that reads a model's logits itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def defer_logits(model_or_head: nn.Module, **options: Any) -> Iterator[None]:
    """Within the block, the model's output layer returns a stand-in for its logits: a tensor without memory.

        with logitless.defer_logits(model):
            logits = model(**batch).logits
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    The usual code for a loss, log-probs, entropy or accuracy gets its results from the op, inside the block or after
    it, until the weights next change. Any other operation computes the real logits, with a `FallbackWarning`.

    Args:
        model_or_head: A Transformers model, bare or inside PEFT, DDP, FSDP or DeepSpeed; or any `nn.Linear`.
        options: `skip_mass`, `tolerance`, `memory_budget`, `logit_dtype` and `backend`, as in the op.
    """
    # These import torch's compiler, which takes seconds.
    from ._hosts.linear_head import HeadCall
    from ._hosts.options import SETTINGS, checked_options

    for name in options.keys() - set(SETTINGS):
        raise TypeError(
            f"{name}={options[name]!r} was passed, but defer_logits keeps the model's logits and takes only "
            f"{', '.join(SETTINGS)}. Scale or slice the logits themselves, as in logits[..., :vocab_size] / temperature"
        )
    with HeadCall(_owner_of_head(model_or_head), defaults=checked_options(**options)):
        yield


def _owner_of_head(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"model_or_head is a {type(module).__name__}. Pass a Transformers model or an nn.Linear")
    for part in module.modules():
        if hasattr(type(part), "get_output_embeddings") and part.get_output_embeddings() is not None:  # type: ignore[operator]
            return part
    if isinstance(getattr(module, "out_features", None), int):  # also a wrapper of an nn.Linear
        return module
    raise TypeError(
        f"model_or_head is a {type(module).__name__}, which names no output layer. Pass that nn.Linear itself, or for "
        "a Megatron model use logitless.megatron.defer_logits"
    )

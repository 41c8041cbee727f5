"""Tiny random Transformers models, and their log-probs by way of real logits."""

from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

VOCAB, LENGTH = 97, 12
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.3,  # logits of a few units: near zero, a softcap would change nothing
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 16, "final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},  # divides by it
    "hyperclovax": {"logits_scaling": 3.0},  # multiplies by it
    "phi": {},  # a head with a bias
    "gpt2": {},  # learned positions
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}
BACKEND = "fused" if torch.cuda.is_available() else "unfused"  # Triton's interpreter is too slow for many models
ZERO_3 = {
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,  # these three, so that even tiny weights are freed after use
        "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": 0,
        "reduce_bucket_size": 10_000,
    },
    "zero_allow_untested_optimizer": True,
}


def restoring_linear():
    """ZeRO-3 replaces it for the rest of the process."""
    return mock.patch.object(torch.nn.functional, "linear", torch.nn.functional.linear)


def tiny_model(family, device, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model.to(device).eval()


def padded_batch(device, seed=0):
    """Three sequences: padded on the left, on the right, and on both sides with a gap."""
    ids = torch.randint(3, VOCAB, (3, LENGTH), generator=torch.Generator().manual_seed(seed))
    attended = torch.ones_like(ids)
    attended[0, :4] = attended[1, -3:] = attended[2, :2] = attended[2, 5:7] = attended[2, -1:] = 0
    return {"input_ids": (ids * attended).to(device), "attention_mask": attended.to(device)}


def from_logits(model, batch, temperature=1.0):
    """[B, S] log-probs and entropy from each sequence run alone and unpadded, and [B, S, V] log-softmax."""
    ids = batch["input_ids"]
    temperature = torch.as_tensor(temperature, device=ids.device).expand(ids.shape)
    log_p = torch.zeros(*ids.shape, VOCAB, dtype=torch.float64, device=ids.device)
    for b, attended in enumerate(batch["attention_mask"]):
        (where,) = attended.nonzero(as_tuple=True)
        logits = model(input_ids=ids[b, where][None], use_cache=False).logits[0, :-1].double()
        log_p[b, where[1:]] = (logits / temperature[b, where[1:], None]).log_softmax(-1)
    return log_p.gather(2, ids[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1), log_p


class LogitsSpy(TorchDispatchMode):
    """Notes whether any operation returns a [B, S, V] tensor that takes memory."""

    seen = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.shape[1:] == (LENGTH, VOCAB) and x.stride(-1):
                self.seen |= not (x.is_meta or x._is_zerotensor())
        return result


class Replicated(torch.nn.Module):
    """Runs a replica of the model as nn.DataParallel does, on weights that are twice the original's."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, **inputs):
        replicas = {module: module._replicate_for_data_parallel() for module in self.module.modules()}
        for module, replica in replicas.items():
            replica._modules.update({name: replicas[child] for name, child in module.named_children()})
            for name, parameter in module._parameters.items():
                setattr(replica, name, None if parameter is None else 2 * parameter)
        return replicas[self.module](**inputs)


def close(got, wanted, atol=3e-5):
    torch.testing.assert_close(got.double(), wanted.double(), atol=atol, rtol=0)


def objective(log_probs, entropy):
    weights = torch.linspace(-1, 2, log_probs.numel(), device=log_probs.device).view_as(log_probs)
    return (weights * log_probs + 0.3 * entropy).sum()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(got, wanted):
    assert got.keys() == wanted.keys() and got
    largest = max(grad.norm() for grad in wanted.values())
    for name, grad in wanted.items():
        # The second term is for gradients that are 0 but for rounding, such as a key bias's.
        assert (got[name] - grad).norm() <= 1e-4 * grad.norm() + 1e-6 * largest, name

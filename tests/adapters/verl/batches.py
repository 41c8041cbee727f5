"""Batches and losses as verl's trainers send them to either engine. Import it inside a rank only."""

import dataclasses
from functools import partial

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.workers import config as configs
from verl.workers.utils import losses

VOCAB = 112  # it, and a shard of it, are as wide as nothing else in the models
TOP_K = 5
PROMPTS, RESPONSES = (5, 1, 12, 3), (6, 9, 1, 4)  # the third leaves one CP rank hardly any response


def loss_function(name, strategy):
    actor = configs.ActorConfig(
        strategy=strategy, rollout_n=1, ppo_micro_batch_size_per_gpu=2, entropy_coeff=0.3, use_kl_loss=True
    )
    if name == "centred":
        from verl.trainer.config.algorithm import RolloutCorrectionConfig
        from verl.trainer.ppo.score_centering import score_centering_ppo_loss

        correction = RolloutCorrectionConfig(
            rollout_is=None, bypass_mode=True, loss_type="reinforce", score_centering=True
        )
        policy_loss = configs.PolicyLossConfig(loss_mode="bypass_mode", rollout_correction=correction)
        return partial(score_centering_ppo_loss, config=dataclasses.replace(actor, policy_loss=policy_loss))
    if name in ("distill", "distill-only", "distill-tail"):
        from verl.trainer.distillation.losses import distillation_ppo_loss

        loss = configs.DistillationLossConfig(
            loss_mode="forward_kl_topk_tail" if name == "distill-tail" else "forward_kl_topk",
            topk=TOP_K,
            use_policy_gradient=False,
            use_task_rewards=name == "distill",
            log_prob_min_clamp=-5.0 if name == "distill" else None,
        )
        distillation = configs.DistillationConfig(distillation_loss=loss)
        return partial(distillation_ppo_loss, config=actor, distillation_config=distillation)
    return {
        "ppo": partial(losses.ppo_loss, config=actor),
        "sft": partial(losses.sft_loss, config=None),
        "own": lambda model_output, data, dp_group: (model_output["log_probs"].values().mean(), {}),
        "own-distill": _own_distillation_loss,
        None: None,
    }[name]


def make_batch(kind="padded", temperature=(0.7, 1.0, 1.6, 0.4), seed=0, **flags):
    """As the PPO trainer sends it ("padded"), its TransferQueue successor ("nested") or the SFT trainer."""
    generator = torch.Generator().manual_seed(seed)
    randn = partial(torch.randn, generator=generator)
    lengths = [p + r for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    ids = [torch.randint(VOCAB, (n,), generator=generator) for n in lengths]
    teacher = [randn(n, VOCAB).mul(3).log_softmax(-1).topk(TOP_K) for n in lengths]
    fields = {
        "input_ids": _nested(ids),
        "position_ids": _nested([torch.arange(n) for n in lengths]),
        "teacher_ids": _nested([top.indices.int() for top in teacher]),
        "teacher_logprobs": _nested([top.values for top in teacher]),
    }
    if flags.get("score_centering"):
        fields |= {"rollout_topk_ids": fields["teacher_ids"], "rollout_topk_log_probs": fields["teacher_logprobs"]}
        fields["rollout_support_complete"] = _nested([torch.arange(n) % 3 == 0 for n in lengths])
    masks = [torch.ones(r, dtype=torch.int64) for r in RESPONSES]
    masks[1][3:6] = 0  # a tool's output
    if kind == "sft":
        masks = [torch.cat([m.new_zeros(p), m]) for p, m in zip(PROMPTS, masks, strict=True)]
        masks[1][0] = 1  # verl's shift carries this to the end of the sample before
        fields["loss_mask"] = _nested(masks)
    else:
        join = _nested if kind == "nested" else _padded
        prompts = [x[:p] for x, p in zip(ids, PROMPTS, strict=True)]
        responses = [x[p:] for x, p in zip(ids, PROMPTS, strict=True)]
        present = [
            _padded([torch.ones_like(x) for x in prompts], "left"),
            _padded([torch.ones_like(x) for x in responses]),
        ]
        fields |= {
            "prompts": _nested(prompts) if kind == "nested" else _padded(prompts, "left"),
            "responses": join(responses),
            "attention_mask": torch.cat(present, 1),
            "response_mask": join(masks),
            "loss_mask": join(masks),
            "advantages": join([randn(r) for r in RESPONSES]),
            "old_log_probs": join([randn(r) - 6 for r in RESPONSES]),
            "ref_log_prob": join([randn(r) - 6 for r in RESPONSES]),
        }
    batch = TensorDict(fields, batch_size=len(ids))
    if isinstance(temperature, tuple):
        batch["temperature"] = torch.tensor(temperature)
    else:
        flags["temperature"] = temperature
    defaults = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2, "global_batch_size": len(ids)}
    tu.assign_non_tensor(batch, **defaults | flags)
    return batch


def expected_positions(which):
    """Position t scores token t + 1."""
    pieces = [torch.arange(p + r) for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    read = [(t >= p - 1) & (t < len(t) - 1) for t, p in zip(pieces, PROMPTS, strict=True)]
    if which == "loss_mask":
        read[1][3:6] = False
        read[0][-1] = True
    return torch.cat(read) | (which == "all")


def _own_distillation_loss(student_logits=None, model_output=None, **_):
    if student_logits is not None:
        return {"first": student_logits[..., 0].clone()}
    return model_output["first"].values().mean(), {}


def _nested(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def _padded(rows, side="right"):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

"""With the adapter, each of TRL's trainers logs what it logs without, and takes the same gradients."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("trl")

from logitless.adapters.trl import enable  # noqa: E402
from tests.adapters.trl.trainers import (  # noqa: E402
    BACKEND,
    assert_equals_stock,
    build,
    restoring_trl,
    run,
    run_with_adapter,
)


def test_sft_through_the_kernels():
    logs = assert_equals_stock("SFT", {"backend": "fused"}, family="phi").logs
    assert 0 < logs[0]["mean_token_accuracy"] < 1 and logs[0]["entropy"] > 0


def test_sft_with_lora_and_a_softcap():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights="gaussian")
    assert_equals_stock("SFT", family="gemma2", loss_type="dft", arguments={"peft_config": lora})


def test_dpo_with_a_bias_and_weights_from_sum_p_squared():
    logs = assert_equals_stock("DPO", family="phi", use_weighting=True, loss_type=["sigmoid", "sft"]).logs
    assert logs[0]["logits/chosen"] != 0 and logs[0]["mean_token_accuracy"] > 0


def test_kto_with_a_logit_scale():
    assert "logits/rejected" in assert_equals_stock("KTO", family="cohere").logs[0]


def test_grpo_with_an_entropy_bonus_and_old_log_probs():
    settings = {"entropy_coef": 0.1, "top_entropy_quantile": 0.7, "num_iterations": 2, "cast_lm_head_to_fp32": True}
    assert assert_equals_stock("GRPO", family="granite", **settings).logs[1]["kl"] > 0


@pytest.mark.parametrize("fp32_head", [False, True])
def test_an_on_policy_ratio_is_exactly_1(fp32_head):
    """With a clip range this narrow, any difference between the two passes is clipped."""
    settings = {"num_iterations": 2, "learning_rate": 0.0, "epsilon": 1e-7, "cast_lm_head_to_fp32": fp32_head}
    logs = run_with_adapter("GRPO", bf16=True, model_init_kwargs={"dtype": "bfloat16"}, **settings).logs
    assert [(log["clip_ratio/region_mean"], log["kl"]) for log in logs[:2]] == [(0, 0)] * 2


def test_rloo():
    assert assert_equals_stock("RLOO").logs[0]["entropy"] > 0


@pytest.mark.parametrize(
    "beta, student, teacher", [(0.0, "phi", "gemma2"), (0.3, "gemma2", "phi"), (1.0, "granite", "cohere")]
)
def test_distillation(beta, student, teacher):
    logs = assert_equals_stock("Distillation", beta=beta, family=student, arguments={"teacher_model": teacher}).logs
    assert logs[0]["loss"] > 0.01


def test_under_bf16_autocast():
    """TRL's default. Stock rounds the logits and their gradient to bf16, which has 8 bits."""
    with restoring_trl():
        stock = run("SFT", bf16=True, max_steps=1)
    ours = run_with_adapter("SFT", {"logit_dtype": torch.bfloat16}, bf16=True, max_steps=1)
    assert ours.logs[0]["loss"] == pytest.approx(stock.logs[0]["loss"], rel=1e-4)
    for name, wanted in stock.gradients[0].items():
        assert (ours.gradients[0][name] - wanted).norm() < 2**-5 * wanted.norm(), name


def test_with_label_smoothing_trl_itself_makes_the_logits_and_says_so():
    with pytest.warns(FutureWarning, match="Label smoothing needs the full logits"):
        assert_equals_stock("SFT", head_calls=6, label_smoothing_factor=0.1)


class Shapes(TorchDispatchMode):
    """Records the shape of every tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen |= {(str(function), x.shape) for x in tree_leaves(result) if torch.is_tensor(x)}
        return result

    def like_logits(self, tokens, vocab_size):
        """The kernels pad the vocabulary."""
        wide = [(name, shape) for name, shape in self.seen if any(0 <= size - vocab_size < 256 for size in shape)]
        return [(name, shape) for name, shape in wide if shape.numel() >= tokens * vocab_size]


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("DPO", {"per_device_train_batch_size": 12}),
        ("Distillation", {"per_device_train_batch_size": 32, "max_completion_length": 10}),
    ],
)
def test_no_tensor_is_as_large_as_the_logits(kind, settings, tmp_path, small_budgets):
    vocab_size, tokens = 1009, 200  # both batches have more tokens than that
    trainer = build(
        kind, tmp_path, model={"vocab_size": vocab_size}, max_steps=1, gradient_accumulation_steps=1, **settings
    )
    with Shapes() as stock:
        trainer.train()
    enable(backend=BACKEND)  # which also reaches a trainer that exists
    with Shapes() as ours:
        trainer.train()
    assert not ours.like_logits(tokens, vocab_size)
    assert torch.cuda.is_available() or stock.like_logits(tokens, vocab_size)  # TRL's GPU kernels take smaller chunks

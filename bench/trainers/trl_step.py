"""Time and peak memory of a step of TRL's GRPO: with full logits, with TRL's fused head, and with the adapter.

    python -m logitless.bench.trainers.trl_step
    python -m logitless.bench.trainers.trl_step --tiny    # to try it without a GPU

A step is GRPOTrainer's own `training_step` on one micro-batch: forward, loss, metrics and backward. It leaves out
generation and the optimizer. The model has Qwen3-0.6B's shape and random weights, and the trainer has TRL's defaults:
fp32 weights, bf16 autocast and gradient checkpointing. Peak memory counts the gradients but not the weights.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.adapters.trl import enable
from logitless.bench._measure.place import Place
from logitless.bench._measure.timing import MIB, burst, peak_bytes
from logitless.bench._report.markdown import table


class Size(NamedTuple):
    vocab: int
    width: int
    layers: int
    heads: int
    head_width: int
    prompt: int  # tokens in each prompt
    completion: int


QWEN3_06B = Size(vocab=151936, width=1024, layers=28, heads=16, head_width=128, prompt=256, completion=1024)
TINY = Size(vocab=512, width=32, layers=1, heads=2, head_width=16, prompt=4, completion=8)
SAMPLES = 8


class FullLogits:
    """TRL 1.20 has no setting for full logits, so this takes its fused head's place, with TRL's own softmax."""

    @staticmethod
    def apply(hidden: Tensor, weight: Tensor, bias: None, targets: Tensor, temperature: float, *_: Any) -> tuple:
        from trl.trainer.utils import selective_log_softmax_and_entropy

        logits = torch.nn.functional.linear(hidden, weight)[None]
        log_probs, entropy = selective_log_softmax_and_entropy(logits, targets[None], temperature=temperature)
        return log_probs[0], entropy[0], None, None, None, None


def build_trainer(size: Size, folder: str, place: Place) -> Any:
    """A trainer that has taken one real step, on random completions."""
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=size.vocab,
        hidden_size=size.width,
        intermediate_size=3 * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 2,
        head_dim=size.head_width,
        tie_word_embeddings=True,
    )
    with place.device:
        model = Qwen3ForCausalLM(config)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(size.vocab)}, unk_token="w0"))

    def random_rollouts(prompts: list[str], trainer: Any) -> dict[str, Any]:
        return {
            "prompt_ids": torch.randint(2, size.vocab, (len(prompts), size.prompt)).tolist(),
            "completion_ids": torch.randint(2, size.vocab, (len(prompts), size.completion)).tolist(),
            "logprobs": None,
        }

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [ids[0] / size.vocab for ids in completion_ids]

    args = GRPOConfig(
        folder,
        per_device_train_batch_size=SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=size.completion,
        num_iterations=1000,  # the first rollouts serve every step
        max_steps=1,
        use_cpu=not place.on_gpu,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model,
        reward,
        args,
        Dataset.from_dict({"prompt": ["w2"]}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1"),
        rollout_func=random_rollouts,
    )
    trainer.train()
    return trainer


def measure(trainer: Any, seconds: float, place: Place) -> dict[str, float]:
    """The entropy and the gradient's norm are there to show that every path did the same work."""

    def step() -> None:
        trainer.model.zero_grad()
        trainer.training_step(trainer.model, None, None)  # it takes the batch that it has kept

    step()  # compiles
    trainer.model.zero_grad()
    _, peak = peak_bytes(step, place)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trainer.model.parameters()])
    entropy = trainer._metrics["train"]["entropy"][-1]
    ms = statistics.median(burst(step, seconds, place) for _ in range(3))
    return {"ms": ms, "peak MiB": peak / MIB, "entropy": entropy, "gradient norm": norm.item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a small model, to see that everything runs")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    place, size = Place.find(), TINY if args.tiny else QWEN3_06B
    if not place.on_gpu and not args.tiny:
        parser.error("the full size needs a GPU, and torch finds none. Try the script with --tiny")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # about rollout_func
    import trl
    from trl.trainer import utils

    enable()
    ours = utils._ChunkedLogProbFunction
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(size, folder, place)
        for path, function in {"full logits": FullLogits, "TRL's fused head": ours.stock, "logitless": ours}.items():
            utils._ChunkedLogProbFunction = function
            rows.append(
                {"device": place.device_name, "path": path, **measure(trainer, 0.01 if args.tiny else 0.6, place)}
            )

    print(
        f"\n{place.device_name}, TRL {trl.__version__}: {SAMPLES} samples of {size.prompt} + {size.completion} tokens"
    )
    figures = ["ms", "peak MiB", "entropy", "gradient norm"]
    print(table(["path", *figures], [[row["path"], *(f"{row[name]:.5g}" for name in figures)] for row in rows]))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()

"""Are `skip_mass` and `tolerance` safe to train with? Trains a small Llama with AdamW in several ways, and compares.

`skip_mass` takes most from the gradients of rare tokens' rows, and `tolerance` adds most noise to them. Adam magnifies
small gradients, so the tables watch those rows. The text is the source of Python's standard library. The stages are:

    pretrain   from scratch
    sft        write a function's docstring, from the code before it
    policy     the same task by policy gradient, rewarded for the tokens shared with the real docstring

Every arm of a stage starts from the exact arm's model of the stage before, and sees the same batches. The control is
the exact arm from weights nudged by one part in a thousand: a difference no larger than the control's means nothing.
The default sizes are meant for a GPU. Without a network, run with --prepare elsewhere and copy the folder.
"""

import argparse
import json
import multiprocessing
import re
import sysconfig
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from logitless import linear_logprobs

IGNORE = -100
RARE = 5  # a rare token is a label 1 to this many times in pretraining; an unseen one never is
GROUP = 8  # samples for each prompt in the policy stage
NUDGE = 1e-3
TOKENS = "tokens.npz"
DOCSTRING = re.compile(r'def \w+\([^)]*\)[^:\n]*:\n\s*"""(.+?""")', re.DOTALL)
LEGEND = f"""
loss, entropy: means over held-out tokens. reward: the mean over held-out prompts.
rare, unseen: tokens that were a label 1 to {RARE} times in pretraining, or never.
log p: their mean log-probability as held-out labels. norm: the mean norm of their rows of the output weight.
dW error: the relative error of the arm's gradient of that weight on one held-out batch, at the end.
log p error: the largest of its log-probs on that batch. It is 0 where `tolerance` does not apply, as on a CPU.
A model that is still unsure of most tokens leaves little to skip. Its skip arms then have an error near 0."""

Head = Callable[[Tensor, Tensor, Tensor], Tensor]  # (hidden, weight, labels) -> log-probs, 0 where ignored


def without_logits(hidden: Tensor, weight: Tensor, labels: Tensor, **options: float) -> Tensor:
    return linear_logprobs(hidden, weight, labels, entropy=False, **options).log_probs


def bf16_logits(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """What a stock trainer computes. Most CPUs are slow in bf16, so without autocast only its roundings are made."""
    scored = labels != IGNORE
    logits = linear(hidden[scored].bfloat16().float(), weight.bfloat16().float()).bfloat16().float()
    log_probs = -cross_entropy(logits, labels[scored], reduction="none")
    return log_probs.new_zeros(labels.shape).masked_scatter(scored, log_probs)


def mostly_skipping(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """A remedy for rare rows: one example in 16 is exact, so they keep a gradient, which Adam scales back up."""
    exact = max(1, len(labels) // 16)
    first = without_logits(hidden[:exact], weight, labels[:exact])
    return torch.cat([first, without_logits(hidden[exact:], weight, labels[exact:], skip_mass=0.01)])


ARMS: dict[str, Head] = {
    "exact": without_logits,
    "control": without_logits,
    "bf16": bf16_logits,
    "skip-0.001": partial(without_logits, skip_mass=0.001),
    "skip-0.01": partial(without_logits, skip_mass=0.01),
    "mixed-0.01": mostly_skipping,
    "tolerance": partial(without_logits, tolerance=0.01),
    "both": partial(without_logits, tolerance=0.01, skip_mass=0.001),
}


class Examples(NamedTuple):
    """Both are [examples, length + 1]. labels is a copy of ids, with IGNORE for prompts and padding."""

    ids: Tensor
    labels: Tensor

    def take(self, index: Tensor | slice) -> "Examples":
        return Examples(self.ids[index], self.labels[index])


class Stage(NamedTuple):
    name: str
    train: Examples
    held_out: Examples
    order: Tensor  # [steps, batch] indices into train
    learning_rate: float


def tokenize(args: argparse.Namespace, path: Path) -> None:
    """Saves the examples of every stage. Pretraining, fine-tuning and evaluation share no file."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = [folder for folder in root.iterdir() if (folder / "__init__.py").exists()]
    paths = sorted([*root.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))])
    random = torch.Generator().manual_seed(0)
    chosen = torch.randperm(len(paths), generator=random)[: args.files]
    files = [paths[i].read_text(encoding="utf-8", errors="replace") for i in chosen]
    tenth = len(files) // 10
    held_out, tuning, pretraining = files[:tenth], files[tenth : 4 * tenth], files[4 * tenth :]

    if args.tokenizer.isdigit():
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(files, vocab_size=int(args.tokenizer), min_frequency=1, show_progress=False)
    else:
        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer).backend_tokenizer

    def encode(texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)]

    def shuffled(examples: Tensor) -> numpy.ndarray:
        if not len(examples):
            raise SystemExit(f"--files {args.files} leaves a stage without examples. Use more files")
        return examples[torch.randperm(len(examples), generator=random)].int().numpy()

    def windows(texts: list[str]) -> numpy.ndarray:
        stream = torch.tensor([token for ids in encode(texts) for token in ids])
        return shuffled(stream.unfold(0, args.length + 1, args.length))

    def docstrings(texts: list[str]) -> numpy.ndarray:
        """[examples, 2, length + 1]: ids and labels."""
        half = args.length // 2
        matches = [match for text in texts for match in DOCSTRING.finditer(text)]
        prompts = encode([match.string[max(0, match.start(1) - 16 * half) : match.start(1)] for match in matches])
        ids, labels = [], []
        for prompt, response in zip(prompts, encode([match[1] for match in matches]), strict=True):
            if len(prompt) >= half:
                ids.append((prompt[-half:] + response + [0] * args.length)[: args.length + 1])
                labels.append(([IGNORE] * half + response + [IGNORE] * args.length)[: args.length + 1])
        return shuffled(torch.tensor(list(zip(ids, labels, strict=True))))

    tasks = {"tasks": docstrings(tuning), "held_out_tasks": docstrings(held_out)}
    text = {"text": windows(pretraining), "held_out_text": windows(held_out)}
    draft = path.with_suffix(".new.npz")
    made_with = json.dumps(text_settings(args))
    numpy.savez_compressed(draft, **tasks, **text, vocab_size=tokenizer.get_vocab_size(), made_with=made_with)
    draft.replace(path)


def text_settings(args: argparse.Namespace) -> dict[str, object]:
    return {name: getattr(args, name) for name in ("tokenizer", "files", "length")}


def load_stages(args: argparse.Namespace) -> tuple[dict[str, Stage], Tensor]:
    """The three stages, and how often each token of the vocabulary is a label in pretraining."""
    saved = numpy.load(args.folder / TOKENS)

    def examples(name: str) -> Examples:
        ids = torch.from_numpy(saved[name]).to(args.device, torch.int64)
        return Examples(ids, ids) if ids.dim() == 2 else Examples(*ids.unbind(1))

    def stage(name: str, train: Examples, test: Examples, steps: int, batch: int, learning_rate: float) -> Stage:
        seeded, count = torch.Generator().manual_seed(args.seed), len(train.ids)
        epochs = [torch.randperm(count, generator=seeded) for _ in range(steps * batch // count + 1)]
        order = torch.cat(epochs)[: steps * batch].view(steps, batch).to(args.device)
        return Stage(name, train, test.take(slice(args.held_out)), order, learning_rate)

    text, tasks, held_out_tasks = examples("text"), examples("tasks"), examples("held_out_tasks")
    pretrain = stage("pretrain", text, examples("held_out_text"), args.pretrain_steps, args.batch, args.lr)
    sft = stage("sft", tasks, held_out_tasks, args.sft_steps, args.batch, args.lr / 10)
    policy = stage("policy", tasks, held_out_tasks, args.policy_steps, args.prompts, args.lr / 30)
    counts = text.labels[pretrain.order][..., 1:].flatten().bincount(minlength=int(saved["vocab_size"]))
    return {each.name: each for each in (pretrain, sft, policy)}, counts


def autocast(args: argparse.Namespace) -> torch.autocast:
    return torch.autocast(args.device, torch.bfloat16, enabled=args.device == "cuda")


def hidden_states(model: LlamaForCausalLM, batch: Examples) -> Tensor:
    return model.model(batch.ids[:, :-1], use_cache=False).last_hidden_state


@torch.no_grad()
def roll_out(model: LlamaForCausalLM, tasks: Examples, args: argparse.Namespace) -> tuple[Examples, Tensor]:
    """A sampled response to each task, and its reward: its distinct tokens that the real docstring has, per token."""
    prompts = tasks.ids[:, : args.length // 2]
    tokens, cache, sampled = prompts, None, []
    for _ in range(args.new_tokens):
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = torch.multinomial(output.logits[:, -1].float().softmax(-1), 1), output.past_key_values
        sampled.append(tokens)
    responses = torch.cat(sampled, 1)
    shared = (responses[:, :, None] == tasks.labels[:, None]).any(2)
    repeated = (responses[:, :, None] == responses[:, None]).tril(-1).any(2)
    labels = torch.cat([torch.full_like(prompts, IGNORE), responses], 1)
    return Examples(torch.cat([prompts, responses], 1), labels), (shared & ~repeated).float().mean(1)


def train(model: LlamaForCausalLM, head: Head, stage: Stage, args: argparse.Namespace) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), stage.learning_rate, (0.9, 0.95), weight_decay=0.1, fused=True)
    steps = len(stage.order)
    warm_up_then_decay = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (1 + steps // 20), 1 - 0.9 * step / steps)
    )
    torch.manual_seed(args.seed)  # every arm samples with the same random numbers
    for index in stage.order:
        with autocast(args):
            batch, advantages = stage.train.take(index), 1.0
            if stage.name == "policy":
                batch, rewards = roll_out(model, stage.train.take(index.repeat_interleave(GROUP)), args)
                rewards = rewards.view(-1, GROUP)
                spread = rewards.std(1, keepdim=True) + 1e-4
                advantages = ((rewards - rewards.mean(1, keepdim=True)) / spread).view(-1, 1)
                torch.clear_autocast_cache()  # it now holds casts of the weights that have no gradient
            labels = batch.labels[:, 1:]
            log_probs = head(hidden_states(model, batch), model.lm_head.weight, labels)
        (-(advantages * log_probs).sum() / (labels != IGNORE).sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up_then_decay.step()


def head_errors(model: LlamaForCausalLM, head: Head, batch: Examples, args: argparse.Namespace) -> dict[str, float]:
    weight = model.lm_head.weight
    with autocast(args):
        hidden = hidden_states(model, batch).detach()
        log_probs = [each(hidden, weight, batch.labels[:, 1:]) for each in (head, without_logits)]
    grad, exact = (torch.autograd.grad(each.sum(), weight)[0] for each in log_probs)
    errors = {"dW error": (grad - exact).norm() / exact.norm(), "log p error": torch.sub(*log_probs).abs().max()}
    return {name: error.item() for name, error in errors.items()}


@torch.no_grad()
def evaluate(model: LlamaForCausalLM, stage: Stage, counts: Tensor, args: argparse.Namespace) -> dict[str, float]:
    """`counts` says how often each token was a label in pretraining. Every arm is scored by the exact op."""
    batches = [stage.held_out.take(slice(i, i + args.batch)) for i in range(0, len(stage.held_out.ids), args.batch)]
    weight, labels = model.lm_head.weight, stage.held_out.labels[:, 1:]
    scored = labels != IGNORE
    with autocast(args):
        hidden = torch.cat([hidden_states(model, batch) for batch in batches])
        out = linear_logprobs(hidden[scored], weight, labels[scored])
    row = {"loss": -out.log_probs.mean(), "entropy": out.entropy.mean()}
    for name, members in {"rare": (counts > 0) & (counts <= RARE), "unseen": counts == 0}.items():
        row[f"{name} log p"] = out.log_probs[members[labels[scored]]].mean()
        row[f"{name} norm"] = weight[members].norm(dim=1).mean()
    if stage.name == "policy":
        torch.manual_seed(args.seed)
        with autocast(args):
            row["reward"] = roll_out(model, stage.held_out, args)[1].mean()
    return {name: value.item() for name, value in row.items()}


def new_model(vocab_size: int, args: argparse.Namespace, saved: Path | None, nudge: float = 0.0) -> LlamaForCausalLM:
    torch.manual_seed(args.seed)
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=args.width,
        intermediate_size=3 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=max(1, args.width // 64),
    )
    with torch.device(args.device):
        model = LlamaForCausalLM(config)
    if saved:
        model.load_state_dict(torch.load(saved))
    for parameter in model.parameters():
        parameter.data *= 1 + nudge * torch.randn_like(parameter)
    return model


def run_arm(args: argparse.Namespace, name: str, start: Path | None, arm: str) -> dict[str, float]:
    """One row of a stage's table. The arm "start" is the model before the stage."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile anew for each length of a rollout
    stages, counts = load_stages(args)
    stage, model = stages[name], new_model(len(counts), args, start, NUDGE if arm == "control" else 0.0)
    if arm == "start":
        return evaluate(model, stage, counts, args)
    train(model, ARMS[arm], stage, args)
    if arm == "exact":
        torch.save(model.state_dict(), args.folder / f"{name}.pt")
    first_batch = stage.held_out.take(slice(args.batch))
    return evaluate(model, stage, counts, args) | head_errors(model, ARMS[arm], first_batch, args)


def print_table(stage: Stage, rows: dict[str, dict[str, float]]) -> None:
    columns = list(rows["exact"])
    print(f"\n{stage.name}, {len(stage.order)} steps\n\n| {'arm':<10} |" + "".join(f" {c:>12} |" for c in columns))
    print(f"|{'-' * 12}|" + f"{'-' * 13}:|" * len(columns))
    for arm, row in rows.items():
        cells = [format(row[c], ".1e" if c.endswith("error") else ".4f") if c in row else "" for c in columns]
        print(f"| {arm:<10} |" + "".join(f" {cell:>12} |" for cell in cells), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="keeps the tokens, the results and the exact arm's models; a second run resumes")
    add("--prepare", action="store_true", help="only tokenize the text into the folder")
    add("--jobs", type=int, default=1, help="how many arms train at once, each in a process of its own (default: 1)")
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="default: all; the exact arm always runs")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default, meaning in [
        ("tokenizer", "ibm-granite/granite-4.0-350m", "a model's name or folder, or the size of a BPE to train here"),
        ("files", 2000, "the most source files to read"),
        ("width", 512, "the model's hidden size"),
        ("layers", 4, "its depth"),
        ("length", 256, "tokens in an example; half of them are the prompt of a docstring"),
        ("batch", 32, "examples in a step of pretrain or sft"),
        ("prompts", 32, f"prompts in a step of policy, with {GROUP} samples each"),
        ("new-tokens", 24, "tokens in a sample"),
        ("pretrain-steps", 800, "steps from scratch"),
        ("sft-steps", 150, "steps of fine-tuning"),
        ("policy-steps", 60, "steps of policy gradient"),
        ("held-out", 512, "the most examples to evaluate on"),
        ("lr", 1.5e-3, "the peak learning rate of pretrain; sft takes a tenth, and policy a thirtieth"),
        ("seed", 0, "for the first weights, the order of batches and the samples"),
    ]:
        add(f"--{name}", type=type(default), default=default, help=f"{meaning} (default: {default})")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    settings = {name: value for name, value in vars(args).items() if name not in ("folder", "arms", "prepare", "jobs")}
    path = args.folder / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {"settings": settings}
    if results["settings"] != settings:
        raise SystemExit(f"{path} is from other settings, {results['settings']}. Use those, or another folder")
    args.folder.mkdir(parents=True, exist_ok=True)

    if not (args.folder / TOKENS).exists():
        tokenize(args, args.folder / TOKENS)
    if (made_with := json.loads(str(numpy.load(args.folder / TOKENS)["made_with"]))) != text_settings(args):
        raise SystemExit(f"{args.folder / TOKENS} is from other settings, {made_with}. Use those, or another folder")
    if args.prepare:
        return

    stages, counts = load_stages(args)
    where = f"{torch.cuda.get_device_name()} under bf16 autocast" if args.device == "cuda" else "the CPU in fp32"
    rare, unseen = ((counts > 0) & (counts <= RARE)).sum(), (counts == 0).sum()
    print(f"{counts.sum()} tokens of pretraining on {where}; V {len(counts)}, {rare} rare, {unseen} unseen", flush=True)

    start, wanted = None, [arm for arm in ("start", *ARMS) if arm in ("start", "exact", *args.arms)]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, stage in stages.items():
            rows = results.setdefault(name, {})
            arms = [arm for arm in wanted if arm not in rows]
            found = (pool.map if args.jobs > 1 else map)(partial(run_arm, args, name, start), arms)
            for arm, row in zip(arms, found, strict=True):
                rows[arm] = row
                path.with_suffix(".new").write_text(json.dumps(results, indent=1))
                path.with_suffix(".new").replace(path)  # so that an interrupted run keeps the arms that had ended
            print_table(stage, rows)
            start = args.folder / f"{name}.pt"
    print(LEGEND)


if __name__ == "__main__":
    main()

"""Real data: a saved batch, rollouts of a model, and the sparse cases on them."""

import pytest
import torch

from logitless.bench.__main__ import main
from logitless.bench._cases import CASES
from logitless.bench._measure.activations import Activations
from logitless.bench._measure.batch import make_batch
from logitless.bench._measure.place import Place
from logitless.bench._measure.reference import Reference, errors
from logitless.bench._measure.rollouts import PROMPTS, sample_rollouts
from logitless.bench._shapes import Shape
from tests.bench.support import CPU, bench


def peaked(tokens=24, hidden=16, vocab=2048):
    """Like a trained head: nearly all the probability, and so nearly all of dW, is in the first few rows."""
    rng = torch.Generator().manual_seed(0)
    states, weight = torch.randn(tokens, hidden, generator=rng), 0.2 * torch.randn(vocab, hidden, generator=rng)
    states[:, 0], weight[:, 0] = 1, -16
    weight[1:8:2, 0] = 0
    return {"hidden": states, "weight": weight, "labels": 1 + 2 * torch.randint(4, (tokens,), generator=rng)}


def saved(tmp_path, content):
    torch.save(content, tmp_path / "batch.pt")
    return tmp_path / "batch.pt"


def test_only_scored_tokens_are_loaded(tmp_path):
    content = peaked()
    hidden, labels = content["hidden"].view(4, 6, 16), content["labels"].view(4, 6).int()
    labels[0], hidden[0] = -100, torch.nan
    mask = torch.arange(24).view(4, 6) < 20
    weight = torch.nn.Parameter(content["weight"])
    loaded = Activations.load(saved(tmp_path, {"hidden": hidden, "weight": weight, "labels": labels, "mask": mask}))
    assert torch.equal(loaded.hidden, content["hidden"][6:20].bfloat16())
    assert torch.equal(loaded.labels, content["labels"][6:20])
    assert torch.equal(loaded.weight, content["weight"].bfloat16()) and not loaded.weight.requires_grad


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: list(x.values()), "the content is a list, not a dict"),
        (lambda x: {"hidden": x["hidden"], "weight": x["weight"]}, "'labels' is missing"),
        (lambda x: x | {"bias": torch.zeros(2048)}, "'bias' would be ignored"),
        (lambda x: x | {"labels": x["labels"].tolist()}, "labels is a list"),
        (lambda x: x | {"weight": x["weight"].T}, "weight is [16, 2048]"),
        (lambda x: x | {"labels": x["labels"][1:]}, "labels is [23]"),
        (lambda x: x | {"mask": torch.ones(5)}, "mask is [5]"),
        (lambda x: x | {"labels": x["labels"].float()}, "labels is torch.float32"),
        (lambda x: x | {"labels": torch.full((24,), 2048)}, "labels has 2048"),
        (lambda x: x | {"labels": torch.full((24,), -100)}, "no token is scored"),
        (lambda x: x | {"weight": x["weight"].to(torch.int8)}, "weight is torch.int8"),
        (lambda x: x | {"hidden": x["hidden"] / 0}, "hidden has a NaN or an inf"),
        (lambda x: torch.nn.Linear(2, 2), "more than plain tensors (torch.nn.modules.linear.Linear)"),
        (lambda x: x | {"labels": x["labels"].numpy()}, "numpy.ndarray"),
        (lambda x: x | {"weight": x["weight"].to("meta")}, "weight was on the meta device"),
        (lambda x: x | {"labels": None}, "'labels' is missing or None"),
    ],
)
def test_a_wrong_batch_is_refused_with_the_reason(tmp_path, capsys, monkeypatch, change, words):
    # As in the command's own process. Megatron, which other tests import, declares parts of NumPy safe.
    monkeypatch.setattr(torch._weights_only_unpickler, "_marked_safe_globals_set", set())
    path = saved(tmp_path, change(peaked()))
    with pytest.raises(SystemExit, match="2"):
        main(["--activations", str(path)])
    message = capsys.readouterr().err
    assert str(path) in message and words in message


@pytest.mark.parametrize("kept_bytes", [0, 10, 5000, -10])
def test_a_file_that_was_cut_short_is_refused(tmp_path, kept_bytes):
    path = saved(tmp_path, peaked())
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match="batch.pt, where the file is cut short"):
        Activations.load(path)


def test_a_mask_or_a_bias_of_none_is_no_mask_or_bias(tmp_path):
    assert len(Activations.load(saved(tmp_path, peaked() | {"mask": None, "bias": None})).labels) == 24


def test_a_widened_head_has_the_same_logits_from_columns_that_are_all_in_use(tmp_path, device):
    narrow = Activations.load(saved(tmp_path, peaked()))
    wide = narrow.widened(64, device)
    assert wide.hidden.shape == (24, 64) and wide.weight.shape == (2048, 64) and wide.hidden.abs().amax(0).min() > 0.1
    logits, same = (x.hidden.cpu().double() @ x.weight.cpu().double().T for x in (narrow, wide))
    assert (same - logits).norm() < 0.01 * logits.norm()


def test_each_width_is_a_shape_of_its_own(tmp_path, capsys):
    data = ("--activations", saved(tmp_path, peaked()), "--widths")
    _, run = bench(tmp_path, "--cases", "forward", "--contenders", "logitless", data=(*data, "16,32"))
    ours = [cell for cell in run.cells if cell.contender == "logitless"]
    assert [cell.shape.name for cell in ours] == ["real-16", "real-32"] and "widened from H = 16" in ours[1].shape.data
    assert all(cell.errors["log_probs"] < 2e-4 for cell in ours)
    with pytest.raises(SystemExit, match="2"):
        bench(tmp_path, data=(*data, "8"))
    assert "--widths got 8, and the head's H is 16" in capsys.readouterr().err


def test_each_rank_gets_its_rows_and_the_tokens_repeat(tmp_path):
    activations = Activations.load(saved(tmp_path, peaked()))
    second_rank = Place(torch.device("cpu"), rank=1, ranks=2)
    batch = make_batch(Shape("real", 30, 16, 1024, data="peaked"), CASES["sparse"], second_rank, activations)
    assert torch.equal(batch.weight, activations.weight[1024:]) and not activations.weight.requires_grad
    assert torch.equal(batch.hidden, torch.cat([activations.hidden, activations.hidden[:6]]))
    assert torch.equal(batch.labels, torch.cat([activations.labels, activations.labels[:6]]))


def test_the_error_of_dw_on_real_data_is_that_of_the_whole_gradient(tmp_path):
    activations = Activations.load(saved(tmp_path, peaked()))
    batch = make_batch(Shape("real", 24, 16, 2048, data="peaked"), CASES["sparse"], CPU, activations)
    weight = batch.weight.detach().double().requires_grad_()
    log_probs = (batch.hidden.detach().double() @ weight.T).log_softmax(1).gather(1, batch.labels[:, None])[:, 0]
    (exact,) = torch.autograd.grad(log_probs, weight, batch.upstream["log_probs"].double())
    answer = Reference(batch, CPU).answer(entropy=False, d_weight=True)
    for dropped in (slice(8, None), slice(3, 4)):  # all the rare rows, or one frequent row
        wrong = exact.clone()
        wrong[dropped] = 0
        found = errors({"d_weight": batch.sample("d_weight", wrong)}, answer)["d_weight"]
        assert found == pytest.approx(float((wrong - exact).norm() / exact.norm()), rel=0.25)


@pytest.mark.slow
def test_sparse_reports_time_work_and_error_beside_the_peers(tmp_path, capsys):
    data = ("--activations", saved(tmp_path, peaked()), "--tokens", 32)
    status, run = bench(tmp_path, "--cases", "skipping", "--contenders", "logitless,torch", data=data)
    shape = Shape("real-16", 32, 16, 2048, data="the activations in batch.pt, 24 tokens")
    assert status == 0 and {cell.shape for cell in run.cells} == {shape}
    for case in ("sparse", "sparse-0.001", "sparse-off"):
        cell, targets = run.find(shape, case, "logitless"), CASES[case].targets
        assert cell.ratio > 0
        assert cell.work_kept == (None if case == "sparse-off" else 256 / 2048)  # the first band alone
        assert cell.errors["d_hidden"] < targets.d_hidden_error and cell.errors["d_weight"] < targets.d_weight_error
    assert run.find(shape, "sparse", "torch").errors.keys() == {"log_probs", "d_hidden", "d_weight"}
    output = capsys.readouterr().out
    assert "- Data: the activations in batch.pt, 24 tokens" in output
    rows = output.split("on real activations")[1].split("###")[0].strip().splitlines()[2:]
    ours = ["logitless, skip_mass=0.01", "logitless, skip_mass=0.001", "logitless"]
    assert [row.split("|")[3].strip() for row in rows] == [*ours, "torch"]
    assert "| 0.125 " in rows[0]


def tiny_model(folder, kind, chat=True, **config):
    """A random model in a folder, as one from the Hub would be, whose own settings ask for greedy decoding."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "<end>": 1, "a": 2, "the": 3}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "{{ messages[0].content }} the" if chat else None
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5, "eos_token_id": 1}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **config))
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("kind", "chat", "config"), [("llama", False, {}), ("granite", True, {"logits_scaling": 4.0})])
def test_rollouts_are_samples_of_the_saved_head_at_temperature_1(tmp_path, device, kind, chat, config):
    tokens = 64 * len(PROMPTS)
    rollouts = sample_rollouts(tiny_model(tmp_path, kind, chat, **config), tokens, device)
    assert rollouts.hidden.shape == (tokens, 16)
    # The mean log-prob of true samples is minus the mean entropy. A shift by one token, greedy decoding, a missed
    # scale or padding taken for samples would each move it by many standard errors.
    log_p = (rollouts.hidden.double() @ rollouts.weight.double().T).log_softmax(1)
    gap = log_p.gather(1, rollouts.labels[:, None])[:, 0] - (log_p.exp() * log_p).sum(1)
    assert abs(gap.mean()) < 4 * gap.std() / tokens**0.5


def test_rollouts_are_measured_and_can_be_kept(tmp_path):
    model, kept = tiny_model(tmp_path / "model", "llama"), tmp_path / "rollouts.pt"
    flags = ("--cases", "sparse", "--contenders", "logitless")
    _, sampled = bench(tmp_path, *flags, data=("--model", model, "--tokens", 20, "--save-activations", kept))
    _, again = bench(tmp_path, *flags, data=("--activations", kept))
    assert sampled.cells[1].shape.data == f"rollouts of {model} at temperature 1, 20 tokens"
    assert sampled.cells[1].errors == again.cells[1].errors != {}


def test_a_model_that_cannot_be_measured_is_refused(tmp_path, device):
    with pytest.raises(ValueError, match="not a multiple of hidden @ weight.T"):
        sample_rollouts(tiny_model(tmp_path / "capped", "gemma2", head_dim=8, final_logit_softcapping=2.0), 8, device)
    with pytest.raises(ValueError, match="--model got .* give a causal LM's name"):
        sample_rollouts(str(tmp_path), 8, device)

"""The cases that go through a trainer, and the scripts that time a trainer's step. All contenders do the same work."""

import json
import re
import weakref
from importlib import metadata

import pytest
import torch

from logitless.bench import megatron_step, verl_step
from logitless.bench._cases import CASES
from logitless.bench._measure import calls
from logitless.bench._measure.batch import make_batch
from logitless.bench._measure.place import Place
from logitless.bench._measure.runner import Runner
from logitless.bench._results import load
from tests.bench.support import QUICK, TINY, bench, python

HAS_GPU = torch.cuda.is_available()


def version(name):
    found = next(iter(metadata.distributions(name=name)), None)
    return tuple(map(int, found.version.split(".")[:2])) if found else ()


needs_transformers = pytest.mark.skipif(not version("peft"), reason="needs Transformers and PEFT")
needs_megatron = pytest.mark.skipif(not version("megatron-core"), reason="needs megatron-core")
needs_trl = pytest.mark.skipif(not version("trl"), reason="needs TRL")
needs_verl = pytest.mark.skipif(version("verl") < (0, 9), reason="needs verl 0.9")
needs_verl_megatron = pytest.mark.skipif(
    version("verl") < (0, 9) or not () < version("megatron-core") < (0, 20),
    reason="needs verl 0.9 with a megatron-core before 0.20",
)


def run_module(shims, *arguments):
    """In a new process, since a trainer's process group stays. Its compiled helpers are slow, and not the subject."""
    prefix = [word for shim in shims for word in ("-m", "tests.support.no_gpu", shim)]
    return python(*prefix, "-m", *arguments, TORCHDYNAMO_DISABLE="1", VERL_DISABLE_FLASH_ATTN_CE=str(int(not HAS_GPU)))


def check_beside_stock(run, names):
    for name in names:
        case, shape = CASES[name], run.cells[0].shape
        ours, stock = run.find(shape, name, "logitless"), run.find(shape, case.peer_case, "stock")
        assert ours.ms and stock.ms, (ours, stock)
        gradients = {"d_hidden"} if case.frozen_weight or case.layers else {"d_hidden", "d_weight"}
        assert ours.errors.keys() == stock.errors.keys() == gradients
        assert max(ours.errors.values()) < 0.02 and max(stock.errors.values()) < 0.02, (ours, stock)
        if not (case.logits_hook or case.lora or case.tolerance):  # stock's bf16 logits show that it is not patched
            assert ours.errors["d_hidden"] < min(3e-3, stock.errors["d_hidden"]), (ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "shims"),
    [
        pytest.param(
            "transformers,transformers-frozen,transformers-lora,transformers-hook,sft",
            [],
            id="transformers",
            marks=needs_transformers,
        ),
        pytest.param("megatron", ["megatron"], id="megatron", marks=needs_megatron),
        pytest.param("trl", [], id="trl", marks=needs_trl),
        pytest.param("verl-fsdp,ppo", ["verl", "megatron"], id="verl_fsdp", marks=[needs_verl, needs_megatron]),
        pytest.param("verl-megatron", ["megatron"], id="verl_megatron", marks=needs_verl_megatron),
        pytest.param(
            "megatron-budget,sft-tolerance,ppo-tolerance",
            ["verl", "megatron"],
            id="options",
            marks=[needs_verl, needs_megatron],
        ),
    ],
)
def test_a_trainers_call_agrees_with_fp64_with_logitless_and_without(tmp_path, names, shims):
    flags = ["--shapes", "64x32x256", "--cases", names, "--contenders", "logitless,stock", "--in-process"]
    run_module(shims, "logitless.bench", *QUICK, *flags, "--json", tmp_path / "run.json")
    check_beside_stock(load(tmp_path / "run.json"), names.split(","))


@needs_transformers
def test_a_whole_step_trains_every_layer_and_leaves_the_batch_as_it_was(device, monkeypatch):
    case, place, stepped = CASES["sft"], Place(device), []
    batch = make_batch(TINY, case, place)
    weight, step = batch.weight.detach().clone(), calls.make_call("stock", case, batch, place)

    def look(optimizer):
        stepped.extend(bool(p.grad.any()) for p in optimizer.param_groups[0]["params"])

    first = step()["d_hidden"]
    assert torch.equal(step()["d_hidden"], first) and torch.equal(batch.weight, weight)
    monkeypatch.setattr(torch.optim.AdamW, "step", look)
    step()
    assert len(stepped) > 10 * case.layers and all(stepped)


@needs_transformers
def test_a_patched_model_is_freed_after_each_request(device, monkeypatch):
    weights = []

    def remember(*arguments):
        batch = make_batch(*arguments)
        weights.append(weakref.ref(batch.weight))
        return batch

    monkeypatch.setattr("logitless.bench._measure.runner.make_batch", remember)
    assert Runner("logitless", Place(device)).ask("check", TINY, "transformers").sample
    assert [weight() for weight in weights] == [None]


def test_a_trainer_that_is_not_installed_is_no_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "find_spec", lambda module: None)
    status, run = bench(tmp_path, "--cases", "transformers", "--contenders", "logitless")
    assert status == 0 and run.find(TINY, "transformers", "logitless").detail == "transformers is not installed"


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
@pytest.mark.parametrize("script", [megatron_step, verl_step])
def test_a_script_says_that_it_needs_a_gpu(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["bench", "--tiny"])
    with pytest.raises(SystemExit, match="2"):
        script.main()
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.slow
@needs_megatron
def test_every_row_of_the_megatron_script_computes_the_same():
    output = run_module(["megatron"], "logitless.bench.megatron_step", "--tiny", "--repeats=1")
    stock, *others = [tuple(map(float, row)) for row in re.findall(r"([\d.]+) \| ([\d.]+) \|$", output, re.M)]
    assert len(others) == 4 and all(row == pytest.approx(stock, rel=1e-2) for row in others), output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "shims", "figures", "tolerance"),
    [
        pytest.param(
            "verl_step", ["megatron"], ["loss", "dH", "dW"], 2e-2, id="verl_megatron", marks=needs_verl_megatron
        ),
        pytest.param(
            "trainers.verl_fsdp_step",
            ["verl"],
            ["loss", "gradient norm"],
            2e-2,
            id="verl_fsdp",
            marks=[
                needs_verl,
                pytest.mark.skipif(bool(version("trl")), reason="verl cannot load a model beside this TRL"),
            ],
        ),
        pytest.param("trainers.trl_step", [], ["entropy", "gradient norm"], 2**-7, id="trl", marks=needs_trl),
    ],
)
def test_every_path_of_a_script_computes_the_same(tmp_path, script, shims, figures, tolerance):
    output = run_module(shims, f"logitless.bench.{script}", "--tiny", "--json", tmp_path / "rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())
    failed = {row["path"] for row in rows if "failed" in row}
    assert failed <= (set() if HAS_GPU else {"verl fused", "verl fused, triton"}), output  # verl's kernel needs a GPU
    rows = [row for row in rows if "failed" not in row]
    assert len(rows) >= 3
    for row in rows:
        ours = next(x for x in rows if x["path"] == "logitless" and x.get("prompt share") == row.get("prompt share"))
        assert row["path"] in output
        assert [row[name] for name in figures] == pytest.approx([ours[name] for name in figures], rel=tolerance), row

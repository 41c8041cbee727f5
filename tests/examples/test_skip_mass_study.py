import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.bench.support import python

pytest.importorskip("transformers")

SCRIPT = Path(__file__).parents[2] / "examples" / "skip_mass_study.py"
TINY = (
    "--tokenizer 1000 --files 60 --width 32 --layers 1 --length 16 --batch 8 --prompts 2 --new-tokens 4 "
    "--pretrain-steps 20 --sft-steps 2 --policy-steps 2 --held-out 16 --lr 0.02"
)


def test_the_study_trains_every_arm_and_resumes(tmp_path, monkeypatch, capsys):
    if not torch.cuda.is_available():  # Triton's interpreter would take minutes
        monkeypatch.setattr("logitless.ops.plan.obstacle", lambda device: "as for a user without a GPU")

    def study(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, str(tmp_path), *TINY.split(), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return json.loads((tmp_path / "results.json").read_text())

    first = study("--arms", "bf16")
    assert list(first["policy"]) == ["start", "exact", "bf16"]
    saved_at = (tmp_path / "pretrain.pt").stat().st_mtime_ns
    results = study()
    assert (tmp_path / "pretrain.pt").stat().st_mtime_ns == saved_at
    assert capsys.readouterr().out.count("| skip-0.01 ") == 3

    start, *arms = results["pretrain"].values()
    assert len(arms) == 8 and all(arm["loss"] < start["loss"] - 0.3 for arm in arms)
    assert all(arm["dW error"] < 0.02 for arm in arms)
    assert results["pretrain"]["control"]["loss"] != results["pretrain"]["exact"]["loss"]
    assert results["policy"]["start"]["loss"] == pytest.approx(results["sft"]["exact"]["loss"])
    assert results["policy"]["exact"]["entropy"] != results["policy"]["start"]["entropy"]

    with pytest.raises(SystemExit, match="other settings"):
        study("--seed", "1")
    assert json.loads((tmp_path / "results.json").read_text()).keys() == results.keys()


@pytest.mark.slow
def test_arms_train_side_by_side_on_tokens_that_were_prepared_elsewhere(tmp_path):
    python(SCRIPT, tmp_path, *TINY.split(), "--prepare")
    (tokens,) = tmp_path.iterdir()
    prepared_at = tokens.stat().st_mtime_ns
    python(SCRIPT, tmp_path, *TINY.split(), "--jobs", "2", "--arms", "control")
    results = json.loads((tmp_path / "results.json").read_text())
    assert tokens.stat().st_mtime_ns == prepared_at and list(results["policy"]) == ["start", "exact", "control"]
    assert results["pretrain"]["control"]["loss"] < results["pretrain"]["start"]["loss"] - 0.3
    assert results["policy"]["start"]["loss"] == pytest.approx(results["sft"]["exact"]["loss"])

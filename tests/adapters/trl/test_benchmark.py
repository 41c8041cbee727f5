import json
import sys

import pytest

pytest.importorskip("trl")

from logitless.bench.trainers import trl_step  # noqa: E402


def test_every_path_takes_the_same_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["trl_step", "--tiny", "--json", str(tmp_path / "rows.json")])
    trl_step.main()
    full, fused, ours = rows = json.loads((tmp_path / "rows.json").read_text())
    assert [row["path"] for row in rows] == ["full logits", "TRL's fused head", "logitless"]
    assert "| logitless " in capsys.readouterr().out
    for row in (full, fused):
        for name in ("entropy", "gradient norm"):
            assert row[name] == pytest.approx(ours[name], rel=2**-7)  # these two round their logits to bf16

"""The results file: what was stored opens, and what is damaged is named."""

import copy
import json
from dataclasses import replace

import pytest

from logitless.bench.__main__ import main
from logitless.bench._report.tables import render
from logitless.bench._results import load, merge, save
from tests.bench.support import ROOT, SAMPLE, python

PUBLISHED = sorted(ROOT.glob("docs/**/*.json"))


def test_the_version_1_sample_opens_and_renders(capsys):
    assert main(["--load", str(SAMPLE)]) == 0
    table = capsys.readouterr().out
    assert "No GPU was used" in table and "### Every cell" in table
    assert "megatron (no entropy)" in table and "refused (needs a GPU)" in table


def test_a_saved_run_loads_as_it_was(tmp_path):
    save(load(SAMPLE), tmp_path / "run.json")
    assert load(tmp_path / "run.json") == load(SAMPLE)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_runs_are_shown_together_and_a_cell_that_was_tried_again_has_its_last_result(tmp_path, capsys):
    first = load(SAMPLE)
    a, b, c = [cell for cell in first.cells if cell.contender == "logitless" and cell.ms][:3]
    again = [replace(a, times_ms=[123.45], floor_ms=100.0), replace(b, status="not run"), replace(c, status="failed")]
    second = replace(first, command="the second command", peers={}, cells=[*again, replace(a, case="iteration")])
    merged = merge([first, second])
    assert len(merged.cells) == len(first.cells) + 1 and merged.peers == first.peers
    assert [merged.find(x.shape, x.case, x.contender, x.study) for x in (a, b, c)] == [again[0], b, again[2]]

    save(second, tmp_path / "second.json")
    assert main(["--load", str(SAMPLE), str(tmp_path / "second.json")]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in (first.command, second.command, "123.45"))


def test_runs_on_different_cards_are_not_mixed(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--load", str(SAMPLE), str(PUBLISHED[0])])
    assert "whose times do not compare" in capsys.readouterr().err


def test_added_keys_are_ignored(tmp_path):
    data = json.loads(SAMPLE.read_text())
    data["added"] = data["cells"][0]["added"] = 1
    (tmp_path / "run.json").write_text(json.dumps(data))
    assert load(tmp_path / "run.json") == load(SAMPLE)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format_version": 2}', "has format_version 2, and this logitless reads 1"),
        ('{"format_version": 1}', "is damaged"),
        ("[]", "has no format_version"),
        ("{", "is not JSON"),
    ],
)
def test_another_version_or_a_broken_file_is_refused(tmp_path, capsys, text, words):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["--load", str(tmp_path / "run.json")])
    assert words in capsys.readouterr().err


def keys(data, path=()):
    """The path to every value inside a JSON document, and that value."""
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield (*path, key), value
        if isinstance(value, dict | list):
            yield from keys(value, (*path, key))


@pytest.mark.parametrize("stored", [SAMPLE, *PUBLISHED], ids=lambda path: path.name)
def test_a_stored_run_opens_whole(stored, tmp_path):
    run, data = load(stored), json.loads(stored.read_bytes())
    save(run, tmp_path / "again.json")
    again = dict(keys(json.loads((tmp_path / "again.json").read_bytes())))
    assert all(again[path] == value for path, value in keys(data) if not isinstance(value, dict | list))
    rows = render(run).split("### Every cell")[1].strip().splitlines()[2:]
    assert len(rows) == len(data["cells"])


def edited_sample(path, encoding):
    data = json.loads(SAMPLE.read_bytes())
    data["hardware"]["name"] = "Zoë’s 显卡"
    path.write_bytes(json.dumps(data, ensure_ascii=False, indent=2).replace("\n", "\r\n").encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_opens_as_an_editor_saved_it(tmp_path, encoding):
    run = load(edited_sample(tmp_path / "run.json", encoding))
    assert run.hardware.name == "Zoë’s 显卡" and run.cells == load(SAMPLE).cells


def test_a_file_is_read_and_shown_in_an_ascii_locale(tmp_path):
    path = edited_sample(tmp_path / "run.json", "utf-8")
    table = python("-m", "logitless.bench", "--load", path, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert table == render(load(path)) and "Zoë’s 显卡" in table and "×" in table


REMOVED = object()


def damaged(data, path, value, file):
    parent = data = copy.deepcopy(data)
    for key in path[:-1]:
        parent = parent[key]
    if value is REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    file.write_text(json.dumps(data))
    return file


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("hardware", "name"), REMOVED, "hardware.name is missing"),
        (("seconds",), None, "seconds is null. Input should be a valid number"),
        (("cells", 1, "times_ms", 0), "3,5", 'cells[1].times_ms[0] is "3,5". Input should be a valid number'),
        (("cells", 1, "floor_ms"), float("nan"), "cells[1].floor_ms is NaN. Input should be a finite number"),
        (("cells", 2, "shape", "tokens"), -1, "cells[2].shape.tokens is -1"),
        (("peers", "torch", "entropy"), 2, "peers.torch.entropy is 2. Input should be a valid boolean"),
        (("cells", 3, "case"), "newer", "cells[3].case is 'newer', which this logitless does not know"),
    ],
)
def test_damage_is_named_by_file_and_key(tmp_path, capsys, path, value, words):
    file = damaged(json.loads(SAMPLE.read_bytes()), path, value, tmp_path / "run.json")
    with pytest.raises(SystemExit, match="2"):
        main(["--load", str(file)])
    message = capsys.readouterr().err
    assert str(file) in message and words in message


@pytest.mark.slow
def test_any_damage_to_any_key_either_renders_or_is_named(tmp_path):
    data = json.loads(SAMPLE.read_bytes())
    data["hardware"]["device"] = "cuda"  # so that targets are judged
    data["peers"] = {"torch": data["peers"]["torch"]}
    steps = [cell for cell in data["cells"] if cell["case"] == "step"]
    data["cells"] = [next(cell for cell in steps if cell["contender"] == name) for name in ("logitless", "torch")]
    for path, original in keys(data):
        for value in (REMOVED, None, "text", 0, -1, 10**400, float("nan"), True, [], [None], {}):
            file = damaged(data, path, value, tmp_path / "run.json")
            try:
                run = load(file)
            except ValueError as error:
                name = next(key for key in reversed(path) if isinstance(key, str))
                assert str(file) in str(error) and name in str(error), (path, value)
            else:
                assert value is REMOVED or value is None or isinstance(value, str) == isinstance(original, str)
                assert "### Every cell" in render(run)

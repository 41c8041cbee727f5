"""The benchmark suite's verdicts, tables and plot."""

import pytest

from logitless.bench.__main__ import main
from logitless.bench._report import verdicts
from logitless.bench._report.plot import bars, curves
from logitless.bench._report.tables import render
from logitless.bench._results import Cell, Hardware, PeerInfo, Run, load, save
from logitless.bench._shapes import SHAPES, TEACHER_SHAPES, Shape
from tests.bench.support import SAMPLE

A, _, C, _, _ = SHAPES


def cell(case, ms, contender="logitless", shape=A, study="main", **fields):
    fields = {"status": "ok", "times_ms": [ms], "floor_ms": 100.0, **fields}
    return Cell(study, shape, case, contender, scored_tokens=1000, flops=10**13, **fields)


def gpu_run(*cells, **hardware):
    peers = {
        "torch.compile": PeerInfo("", entropy=True, full_logits=True),
        "liger": PeerInfo("", entropy=True, full_logits=False),
        "cut-cross-entropy": PeerInfo("", entropy=False, full_logits=False),
    }
    hardware = Hardware(**{"device": "cuda", "name": "a GPU", "ranks": 1, **hardware})
    return Run("logitless-bench", "2026-01-01", hardware, {}, 1, 0.2, peers, list(cells))


def held_against(run, ours):
    rival, verdict = verdicts.lead(run, ours)
    return rival.contender, verdict.met


def test_the_plot_is_drawn_from_the_file(tmp_path):
    pytest.importorskip("matplotlib")
    main(["--load", str(SAMPLE), "--plot", str(tmp_path / "run.svg")])
    assert "logitless, one pass" in (tmp_path / "run.svg").read_text()
    assert [point.shape.tokens for point in curves(load(SAMPLE))["step", "logitless"]] == [4, 16, 64, 128]


def test_speed_is_judged_by_shape_and_an_option_over_the_plain_forward():
    cells = [
        cell("forward", 107),
        cell("forward", 107, shape=SHAPES[3]),
        cell("top-1", 114),
        cell("temperature", 114),
        cell("forward", 110, shape=A.with_tokens(16), study="small"),
    ]
    run = gpu_run(*cells)
    assert [verdicts.speed(run, each).met for each in cells] == [False, True, True, False, True]
    table = render(run)
    assert all(text in table for text in ("1.070 > 1.03 **missed**", "1.070 ≤ 1.10 met", "1.065 ≈ 1.05 met"))
    assert "Targets: 3 met, 2 missed." in table


@pytest.mark.parametrize("hardware", [{"device": "cpu"}, {"ranks": 2}])
def test_nothing_is_judged_off_one_gpu(hardware):
    table = render(gpu_run(cell("forward", 300, extra_mib=1e4), cell("forward", 200, "liger"), **hardware))
    assert "missed" not in table and "none is judged" in table


@pytest.mark.parametrize(("case", "mib"), [("forward", 64 + 128), ("step", 320 + 384), ("one-pass", 4038)])
def test_memory_bounds_at_a(case, mib):
    assert verdicts.memory(gpu_run(), cell(case, 100)).limit == mib


def test_a_result_that_is_not_finite_misses_the_error_target():
    broken = cell("step", 100, errors={"log_probs": 1e-6, "d_hidden": 1e-3, "d_weight": None})
    assert [verdicts.error(gpu_run(), broken, gradients=which).met for which in (False, True)] == [True, False]
    assert "not finite" in render(gpu_run(broken))


def test_only_peers_of_like_work_are_rivals():
    step, one_pass = cell("step", 135), cell("one-pass", 120)
    peers = [cell("step", ms, name) for name, ms in (("torch.compile", 118), ("liger", 145), ("cut-cross-entropy", 90))]
    run = gpu_run(step, one_pass, *peers)
    assert [held_against(run, each) for each in (step, one_pass)] == [("liger", True), ("torch.compile", False)]


def test_a_trainers_call_is_held_to_stock_and_a_budget_to_the_floor():
    at_b = {"shape": SHAPES[1], "study": "interfaces"}
    patched, budget = cell("megatron", 129, **at_b), cell("megatron-budget", 108, study="interfaces")
    run = gpu_run(patched, cell("megatron", 128, "stock", **at_b), budget)
    assert held_against(run, patched) == ("stock", False) and verdicts.speed(run, budget).met


def test_the_worst_gaps_come_first_and_a_failure_before_them():
    cells = []
    for ms in range(100, 115):
        where = {"shape": Shape(f"{ms}x8x8", ms, 8, 8), "study": "wide"}
        cells += [cell("trl", ms, **where), cell("trl", 100, "stock", **where)]
    cells[0].status = "failed"
    rows = render(gpu_run(*cells), brief=True).split("The worst gaps in `wide`")[1].split("\n\n")[1].splitlines()[2:]
    assert [row.split("|")[2].strip() for row in rows] == [f"{n}x8x8" for n in (100, *range(114, 105, -1))]
    assert "1.140 > 1.05 **missed**" in rows[1] and "1.060 ≈ 1.05 met" in rows[-1]


def test_tolerance_is_held_to_its_own_bounds():
    errors = {"log_probs": 9e-3, "entropy": 3e-2}
    ours = cell("tolerance-forward", 57, extra_mib=600, errors=errors)
    run = gpu_run(ours)
    assert verdicts.speed(run, ours).met and verdicts.memory(run, ours).limit == 192 + 384 + 64
    assert "**missed**" not in render(run)
    errors["log_probs"] = 2.1e-2
    assert verdicts.error(run, ours, gradients=False).met is False


def test_the_bars_show_one_shape_with_the_slowest_first(tmp_path):
    pytest.importorskip("matplotlib")
    ours = [cell("tolerance-iteration", 140), cell("iteration", 180), cell("step", 120), cell("iteration", 9, shape=C)]
    patched = [cell("transformers", 99, study="interfaces"), cell("transformers", 150, "stock", study="interfaces")]
    run = gpu_run(*ours, cell("iteration", 330, "torch", peak_mib=47480), *patched)
    assert [[each.ms for each in cells] for cells in bars(run).values()] == [[330, 180, 140], [150, 99]]
    save(run, tmp_path / "run.json")
    main(["--load", str(tmp_path / "run.json"), "--bars", str(tmp_path / "run.svg")])
    picture = (tmp_path / "run.svg").read_text()
    assert all(text in picture for text in ("Qwen3-8B", "330 ms", "46.4 GiB", "logitless, tolerance=0.01"))


def test_rates_come_from_the_median_round():
    table = render(gpu_run(cell("forward", 0, times_ms=[900.0, 20.0, 10.0])))
    row = [text.strip() for text in table.splitlines()[-1].split("|")]
    assert row[4:8] == ["20.00", "0.200", "500", "50000"]


def test_without_entropy_in_the_case_a_peer_without_it_does_like_work():
    ours = cell("cross-entropy", 102)
    run = gpu_run(ours, cell("cross-entropy", 101, "cut-cross-entropy"), cell("cross-entropy", 118, "torch.compile"))
    assert held_against(run, ours) == ("cut-cross-entropy", False)
    assert "(no entropy)" not in render(run)


def test_a_small_step_is_held_to_plain_pytorch_though_that_has_full_logits():
    small = {"shape": C.with_tokens(48), "study": "small-graph"}
    run = gpu_run(cell("graphed-step", 150, **small), cell("graphed-step", 140, "torch", **small))
    run.peers["torch"] = PeerInfo("", entropy=True, full_logits=True)
    assert "1.500 ≤ 1.60 met" in render(run) and "1.071 > 1.00 **missed**" in render(run)


def test_the_first_step_is_judged_by_its_time():
    table = render(gpu_run(cell("first-step", 25_000, study="first-step", floor_ms=None)))
    assert "25000.00 > 15000 **missed**" in table and "Targets: 0 met, 1 missed." in table


def test_sparse_is_judged_by_the_width_of_real_data_and_over_the_step_on_random_data():
    real = [cell("sparse", 60, shape=Shape(f"real-{h}", 16384, h, 100352, data="rollouts")) for h in (4096, 1024, 576)]
    random = cell("sparse-random", 138)
    run = gpu_run(*real, cell("step", 135), random)
    assert [verdicts.speed(run, each).met for each in (*real, random)] == [False, True, None, True]


def test_a_gradient_that_misses_is_shown_even_if_the_other_has_the_larger_error():
    sparse = cell("sparse", 50, errors={"d_hidden": 9e-3, "d_weight": 6e-3})
    assert verdicts.error(gpu_run(), sparse, gradients=True) == verdicts.Verdict(6e-3, 5e-3)


def test_the_teachers_targets():
    _, shape = TEACHER_SHAPES
    cells = [cell(case, 125, shape=shape, extra_mib=960) for case in ("reverse-kl", "reverse-kl-one-pass", "jsd")]
    run = gpu_run(*cells, cell("jsd", 226, "liger", shape), cell("jsd", 121, "torch.compile", shape))
    assert [verdicts.speed(run, each).met for each in cells] == [True, False, None]
    assert [verdicts.memory(run, each).met for each in cells] == [False, True, False]
    assert held_against(run, cells[2]) == ("liger", True)

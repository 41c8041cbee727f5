"""The benchmark suite's measuring, on a tiny shape."""

import json
import os
import signal
import time
from dataclasses import replace

import pytest
import torch

from logitless.bench import demo
from logitless.bench.__main__ import main
from logitless.bench._cases import CASES
from logitless.bench._measure import calls, peers, timing
from logitless.bench._measure.interfaces import INTERFACES
from logitless.bench._measure.peer_calls import plain_log_probs
from logitless.bench._measure.place import Place
from logitless.bench._measure.plan import plan
from logitless.bench._measure.runner import Check, Isolated, Runner
from logitless.bench._results import Failure, load
from logitless.bench._shapes import GPU_SHAPES, SHAPES, Shape
from logitless.bench._studies import STUDIES
from tests.bench.support import CPU, QUICK, TINY, TINY_TEACHER, bench, python

BOTH_SHAPES = ["--shapes", f"{TINY.name},{TINY_TEACHER.name}"]
GROUPS = ["targets", "options", "skipping", "teacher"]
AT_ANY_HEAD = [name for name, study in STUDIES.items() if not study.sizes]


def check_accuracy(run):
    """Every cell of logitless ran, and each of its results was compared with fp64 and found close."""
    fields = {"sum-p-squared": "sum_p_squared", "score-ids": "scores", "top-64": "top_log_probs"}
    fields |= {"logsumexp": "logsumexp", "mean-logit": "mean_logit"}
    ours = [cell for cell in run.cells if cell.contender == "logitless"]
    assert {cell.case for cell in ours} >= {
        name for name, case in CASES.items() if case.group in GROUPS and not case.real_data
    }
    for cell in ours:
        case = CASES[cell.case]
        if (case.graphed or case.held_sms) and not torch.cuda.is_available():
            assert (cell.status, cell.detail) == ("skipped", "the case needs a GPU")
            continue
        assert cell.status == "ok", cell
        assert {"log_probs", fields.get(cell.case, "log_probs")} <= set(cell.errors)
        assert cell.work_kept == (1 if cell.case == "sparse-random" else None)
        assert ("divergence" in cell.errors) == case.has_teacher
        assert ("d_hidden" in cell.errors) == case.backward
        if cell.study == "main":
            assert ("d_weight" in cell.errors) == (case.backward and cell.case != "frozen")
        for name, error in cell.errors.items():
            if cell.case == "logit-dtype":
                assert 1e-3 < error < 0.1
            else:
                assert error < (4e-3 if name.startswith("d_") else 2e-4), cell


@pytest.mark.slow
def test_every_case_is_timed_and_agrees_with_fp64(tmp_path):
    path = tmp_path / "run.json"
    flags = ["--cases", ",".join(GROUPS + AT_ANY_HEAD), "--contenders", "logitless", "--json", str(path)]
    table = python("-m", "logitless.bench", *QUICK, *BOTH_SHAPES, *flags)
    run = load(path)
    check_accuracy(run)
    assert {cell.study for cell in run.cells} == {"main", *AT_ANY_HEAD}
    ran = [cell for cell in run.cells if cell.status == "ok"]
    assert all((cell.ms is None) == (cell.study == "memory") for cell in ran)
    assert all((cell.ratio is None) == (cell.study in ("memory", "first-step")) for cell in ran)
    assert run.versions["torch"].startswith(torch.__version__.split("+")[0])
    assert ("No GPU was used" in table) != torch.cuda.is_available()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="each rank needs its own GPU")
def test_torchrun_measures_the_vocab_parallel_op(tmp_path):
    path = tmp_path / "run.json"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    flags = ["--cases", ",".join(GROUPS), "--contenders", "logitless,torch", "--json", str(path)]
    table = python(*launcher, "--nproc-per-node", "2", "-m", "logitless.bench", *QUICK, *BOTH_SHAPES, *flags)
    run = load(path)
    check_accuracy(run)
    assert table.count("vocab-parallel over 2 ranks") == 1
    assert run.find(TINY, "step", "torch").detail == "has no vocab-parallel form"


@pytest.mark.slow
def test_the_untuned_calls_of_the_op_agree_with_fp64_and_so_does_plain_pytorch(tmp_path):
    cases = ["iteration", "frozen-log-probs", "unfused", "fp32", "support-step", "short-step"]
    flags = ("--cases", ",".join(cases), "--contenders", "logitless,torch")
    status, run = bench(tmp_path, *flags, data=("--shapes", "8x16x640"))  # more rows than support_ids has
    assert status == 0
    for name in cases:
        ours, plain = (run.find(run.cells[0].shape, name, contender) for contender in ("logitless", "torch"))
        assert ours.ratio > 0 and plain.floor_ms == ours.floor_ms
        assert ours.errors.keys() == plain.errors.keys() >= {"log_probs", "d_hidden"}
        assert ("d_weight" in ours.errors) == (name != "frozen-log-probs")
        assert max(ours.errors.values()) < (1e-4 if name == "fp32" else 4e-3), ours
        assert max(plain.errors.values()) < (1e-4 if name == "fp32" else 0.1), plain


@pytest.mark.slow
def test_tolerance_is_timed_with_its_share_of_tiles_and_its_error_beside_a_peers(tmp_path, capsys):
    flags = ("--cases", "tolerance,tolerance-iteration", "--contenders", "logitless,torch", "--brief")
    status, run = bench(tmp_path, *flags, data=("--shapes", "8x64x1024"))
    ours = [cell for cell in run.cells if cell.contender == "logitless"]
    assert status == 0 and len(ours) == 4
    for cell in ours:
        assert cell.ratio > 0 and 0 <= cell.tiles_redone <= 1 and cell.errors["log_probs"] < 0.02, cell
        assert (cell.work_kept is not None) == (cell.case == "tolerance-sparse-random")
    forward = capsys.readouterr().out.split("### Forward\n")[1].split("###")[0]
    assert all(text in forward for text in ("Tiles redone", "Log-prob error", "tolerance=0.01", "| torch"))


@pytest.mark.slow
def test_cells_spread_over_processes_are_all_measured(tmp_path):
    path = tmp_path / "run.json"
    flags = ["--shapes", TINY.name, "--cases", "forward,step", "--contenders", "logitless,torch", "--json", path]
    python("-m", "logitless.bench", *QUICK, *flags)
    cells = [cell for cell in load(path).cells if cell.contender != "floor"]
    assert len(cells) == 4 and all(cell.ratio > 0 and cell.errors["log_probs"] < 0.1 for cell in cells)


def test_progress_names_each_heat_and_the_time_left(tmp_path, capsys):
    bench(tmp_path, "--cases", "forward,step", "--contenders", "torch")
    first, second, last = [line for line in capsys.readouterr().err.splitlines() if line.startswith("[")]
    assert first.endswith("32 tokens: forward") and "s left" in second and last.startswith(f"[{'#' * 20}]")


@pytest.mark.parametrize(("error", "found"), [(MemoryError(), 5 * 4096), (KeyError("a fault"), "failed")])
def test_the_largest_batch_is_the_last_that_does_not_run_out_of_memory(monkeypatch, error, found):
    def step(batch, place):
        if len(batch.labels) > 5 * 4096:
            raise error

    fractions = []
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    monkeypatch.setattr(calls, "_two_pass", step)
    monkeypatch.setattr("gc.collect", lambda: 0)  # it takes seconds in a process that has run many tests
    answer = Runner("logitless", CPU).ask("most_tokens", Shape("narrow", 1, 1, 1), "step")
    assert getattr(answer, "status", answer) == found and fractions == [0.5, 1.0]


def test_a_peer_is_checked_against_the_work_that_it_does(tmp_path, monkeypatch):
    def peer(score, **fields):
        return replace(peers.PEERS["torch"], log_probs=lambda case, place: score, **fields)

    monkeypatch.setattr(calls, "_load", calls._load.__wrapped__)
    monkeypatch.setitem(peers.PEERS, "trl", peer(lambda *x: plain_log_probs(*x, entropy=False), entropy=False))
    monkeypatch.setitem(peers.PEERS, "liger", peer(lambda *x: {name: -y for name, y in plain_log_probs(*x).items()}))
    _, run = bench(tmp_path, "--cases", "step,masked", "--contenders", "torch,trl,liger", "--rounds", "2")
    for case in ("step", "masked"):
        right, no_entropy, wrong = (run.find(TINY, case, name) for name in ("torch", "trl", "liger"))
        assert len(right.times_ms) == 2
        assert len(right.errors) == 4 and max(right.errors.values()) < 0.1
        assert len(no_entropy.errors) == 3 and max(no_entropy.errors.values()) < 0.1
        assert min(wrong.errors.values()) > 1


def install_peer(monkeypatch, error, after=0):
    """Make "trl" a peer that raises once it has been called `after` times."""
    allowed = iter(range(after))

    def score(*inputs):
        if next(allowed, None) is None:
            raise error
        return plain_log_probs(*inputs)

    monkeypatch.setattr(calls, "_load", calls._load.__wrapped__)
    monkeypatch.setitem(peers.PEERS, "trl", replace(peers.PEERS["torch"], log_probs=lambda case, place: score))


@pytest.mark.parametrize(
    ("error", "after", "label"),
    [
        (ImportError("no such module"), 0, "missing"),
        (AssertionError(), 0, "refused"),
        (torch.OutOfMemoryError("CUDA out of memory"), 0, "out of memory"),
        (RuntimeError("two\nlines"), 0, "failed"),
        (RuntimeError("while being timed"), 2, "failed"),
    ],
)
def test_a_failing_peer_is_a_labelled_cell(tmp_path, monkeypatch, capsys, error, after, label):
    install_peer(monkeypatch, error, after)
    status, run = bench(tmp_path, "--cases", "forward", "--contenders", "torch,trl")
    assert status == 0
    assert run.find(TINY, "forward", "trl").status == label
    assert run.find(TINY, "forward", "torch").ratio > 0
    assert f"| {label}" in capsys.readouterr().out


def test_a_peer_that_is_not_installed_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(peers.PEERS, "trl", replace(peers.PEERS["trl"], packages={"no_such": "no-such"}))
    bench(tmp_path, "--cases", "forward", "--contenders", "trl")
    assert "missing (no-such is not installed)" in capsys.readouterr().out


def test_a_failure_of_logitless_sets_the_exit_status(tmp_path, monkeypatch):
    monkeypatch.setattr("logitless.linear_logprobs", lambda *args, **options: 1 / 0)
    status, run = bench(tmp_path, "--cases", "forward", "--contenders", "logitless")
    assert status == 1
    assert "ZeroDivisionError" in run.find(TINY, "forward", "logitless").detail


def test_an_interrupted_run_keeps_what_it_had(tmp_path, monkeypatch):
    install_peer(monkeypatch, KeyboardInterrupt(), after=4)  # warm, check, and the forward's burst
    with pytest.raises(KeyboardInterrupt):
        bench(tmp_path, "--cases", "forward,step", "--contenders", "trl")
    run = load(tmp_path / "run.json")
    assert run.find(TINY, "forward", "trl").ratio > 0
    assert run.find(TINY, "step", "trl").status == "not run"


def test_cells_past_the_time_limit_are_labelled(tmp_path):
    status, run = bench(tmp_path, "--contenders", "logitless", "--cases", "targets,sweep", "--time-limit", "1e-9")
    assert status == 0
    assert {cell.status for cell in run.cells} == {"not run"}


@pytest.mark.slow
def test_a_child_that_dies_is_started_again_and_one_that_hangs_is_not():
    runner = Isolated("torch", CPU, timeout=200)
    try:
        runner._start()[0].kill()
        assert runner.ask("check", TINY, "step") == Failure("crashed", "its process ended with code -9")
        check = runner.ask("check", TINY, "step")
        assert isinstance(check, Check) and check.sample["d_weight"].shape == (96, 16)
        process = runner._child[0]
        os.kill(process.pid, signal.SIGSTOP)
        runner._timeout = 0.1
        assert "no answer" in runner.ask("warm", TINY, "step").detail
        assert not process.is_alive()
        assert "not started again" in runner.ask("warm", TINY, "step").detail
    finally:
        runner.close()


@pytest.mark.parametrize("dip_at", [0.1, 0.3, 0.5, 0.7])
@pytest.mark.parametrize("steady", [0.01, 0.09])
def test_a_burst_reads_the_steady_time_wherever_the_clocks_dip(dip_at, steady, monkeypatch):
    now = [0.0]

    def call():
        is_cold, in_dip = now[0] < 0.05, dip_at <= now[0] < dip_at + 0.2
        now[0] += steady * (0.85 if is_cold else 1.15 if in_dip else 1)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert timing.burst(call, 0.6, CPU) == pytest.approx(1e3 * steady)
    assert 0.65 < now[0] < 0.95


def test_peak_memory_is_the_most_held_at_once(device):
    def call():
        for _ in range(3):
            torch.ones(2**20, device=device).add(1)  # 8 MiB, then released
        return torch.ones(2**18, device=device)

    assert timing.peak_bytes(call, Place(device))[1] == pytest.approx(8 * 2**20, abs=1024)


def test_flops_count_only_the_work_that_is_needed():
    matmul = 2 * 32 * 16 * 96
    expected = {"forward": 1, "step": 3, "one-pass": 3, "masked": 1.5, "zero-grad": 2, "frozen": 2, "iteration": 5}
    assert {name: CASES[name].flops(TINY) / matmul for name in expected} == expected
    assert CASES["masked"].scored(TINY) == 16
    assert CASES["jsd"].flops(TINY_TEACHER) == 3 * matmul + 2 * 32 * 24 * 96


def test_the_cells_that_targets_rest_on_come_first():
    names = [name for name, case in CASES.items() if case.group in GROUPS] + AT_ANY_HEAD
    first, *rest = plan(GPU_SHAPES, names, ["logitless", "torch", "liger", "quack"], rounds=3)
    assert [heat.shape.name for heat in first[:12]] == list("AABBCCDDEEFG")
    assert [heat.cells[0].study for heat in first].count("main") == 12
    assert {(cell.case, cell.contender) for stage in rest for heat in stage for cell in heat.cells[1:]} == {
        (case, "torch") for case in ("masked", "zero-grad", "frozen")
    }


@pytest.mark.parametrize(
    ("ours", "theirs", "peers"),
    [
        ("cross-entropy", "cross-entropy", ["torch", "liger", "quack"]),
        ("masked", "masked", ["liger"]),
        ("jsd", "jsd", ["liger"]),
        ("jsd-one-pass", "jsd", ["torch", "liger"]),
    ],
)
def test_peers_of_like_work_are_timed_in_our_rounds(ours, theirs, peers):
    (heat, *_), *_ = plan(GPU_SHAPES, [ours], ["logitless", "torch", "liger", "quack"], rounds=3)
    expected = [(ours, "logitless"), *((theirs, peer) for peer in peers)]
    assert [(cell.case, cell.contender) for cell in heat.cells[1:]] == expected


@pytest.mark.parametrize(
    ("study", "heads", "tokens", "contenders"),
    [
        ("small", "A", [16, 32, 64, 128, 256], ["floor", "logitless"]),
        ("small-step", "AC", [1, 16, 48, 256, 2048], ["floor", "logitless", "torch"]),
        ("small-graph", "AC", [16, 48, 256, 2048], ["floor", "logitless", "torch"]),
        ("busy", "A", [16384], ["floor", "logitless"]),
        ("first-step", "A", [16384], ["logitless"]),
        ("memory", "A", [163840], ["logitless"] * 4),  # the floor's logits would not fit
        ("sweep", "A", [1024, 4096, 32768, 16384], ["floor", "logitless", "logitless", "torch", "liger"]),
    ],
)
def test_what_a_study_runs(study, heads, tokens, contenders):
    (heats,) = plan(SHAPES, [study], ["logitless", "torch", "liger", "quack"], rounds=3)
    assert [(heat.shape.name, heat.shape.tokens) for heat in heats] == [(head, n) for head in heads for n in tokens]
    for heat in heats:
        assert [cell.contender for cell in heat.cells] == contenders
        assert heat.floor is None or heat.floor.case == heat.cells[1].case  # so it runs under the same conditions


def test_every_call_in_the_studies_of_interfaces_is_timed_in_the_same_rounds_as_what_a_user_has():
    (heats,) = plan(SHAPES[:1], ["interfaces", "whole", "wide"], ["logitless", *peers.PEERS], rounds=3)
    for heat in heats:
        present = {(cell.case, cell.contender) for cell in heat.cells}
        ours = [CASES[cell.case] for cell in heat.cells if cell.contender == "logitless"]
        assert ours and all((case.peer_case, case.stock) in present for case in ours)
    wide = [heat for heat in heats if heat.cells[0].study == "wide"]
    assert min(heat.shape.tokens for heat in wide) == 256
    assert all({CASES[cell.case].interface for cell in heat.cells} == {"op", *INTERFACES} for heat in wide)
    (on_a_cpu,) = plan([TINY], ["interfaces", "wide"], ["logitless"], rounds=3, on_gpu=False)
    assert {heat.shape for heat in on_a_cpu} == {TINY}


def test_the_first_step_is_one_call_with_an_empty_cache(tmp_path, monkeypatch):
    seen = []

    def look(*arguments):
        seen.append(os.listdir(os.environ["TRITON_CACHE_DIR"]))

    (tmp_path / "kernel.cubin").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calls, "_two_pass", look)
    assert Runner("logitless", CPU).ask("time_first_call", TINY, "first-step") > 0
    assert seen == [[]]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--shapes Z", "--shapes got 'Z'"),
        ("--shapes 0x16x16", "give NxHxV"),
        ("--cases fast", "--cases got 'fast'"),
        ("--contenders me", "--contenders got 'me'"),
        ("--contenders torch --cases small", "only logitless runs"),
        ("--contenders quack --cases forward", "peers other than those chosen"),
        ("--cases sparse", "needs real activations; give --model or --activations"),
        ("--cases teacher --shapes A", "needs a shape with a teacher"),
        ("--cases forward,jsd --shapes F", "--cases got forward, which needs random data on a shape without"),
        ("--cases jsd --model any", "needs a shape with a teacher"),
        ("--model any --shapes A", "--model and --shapes each say what the data is"),
        ("--model any --activations a.pt", "--model and --activations each say"),
        ("--activations a.pt --load a.json", "--activations and --load each say"),
        ("--activations no-such.pt", "give a file that exists"),
        ("--tokens 8", "with --model or --activations"),
        ("--model any --tokens 0", "--tokens got 0"),
        ("--save-activations a.pt", "give --model too"),
        ("--model any --save-activations a.pt --json ./a.pt", "would overwrite the activations"),
        ("--widths 4096", "with --model or --activations"),
        ("--model any --widths wide", "--widths got 'wide'"),
        ("--bars run.txt", "--bars got run.txt"),
        ("--rounds 0", "--rounds got 0"),
        ("--seconds nan", "--seconds got nan"),
        ("--json no/such/run.json", "a folder that exists"),
        ("--plot run.txt", "ends in .png"),
        ("--load a.json --json b.json", "one of the two"),
    ],
)
def test_bad_flags_are_refused_before_any_work(capsys, flags, words):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_pytest_bench_saves_a_run(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark turns itself off in a worker
    pytest.importorskip("pytest_benchmark")
    path = tmp_path / "saved.json"
    shape = "B" if torch.cuda.is_available() else "cpu"
    python("-m", "pytest", f"bench/test_speed.py::test_speed[{shape}-step-logitless]", f"--benchmark-json={path}")
    (saved,) = json.loads(path.read_text())["benchmarks"]
    assert saved["group"] == f"{shape}-step"
    assert saved["stats"]["median"] > 0 and saved["extra_info"]["peak_mib"] > 0


def test_the_demo_beats_plain_torch_on_error_and_memory(capsys):
    demo.main(Shape("demo", 2048, 16, 4096))
    text = capsys.readouterr().out
    ours, plain = (line[14:].split() for line in text.splitlines() if line.endswith("MiB"))
    assert ("Backend: fused" if torch.cuda.is_available() else "Backend: unfused") in text
    assert float(ours[0]) < 2e-4 < float(plain[0])
    assert 0 < float(ours[4]) < float(plain[4])
    assert float(plain[4]) >= 2048 * 4096 * 4 / 2**20

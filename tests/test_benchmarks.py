"""The benchmark's bookkeeping, and one small measurement. No test here asserts a speed."""

import re
import shutil
import time
from functools import partial

import pytest

from benchmarks import __main__ as command
from benchmarks import tables
from benchmarks.comparison import measure_workload
from benchmarks.contenders import OURS, is_netket
from benchmarks.energies import evaluate_race
from benchmarks.measure import Measurement, time_execution
from benchmarks.peers import ALL_PEERS, Peers, read_peers, select_peers
from benchmarks.record import ROOT, list_violations, read_results, run_entries
from benchmarks.report import fill_page, split_results
from benchmarks.speed import Result, format_summary
from benchmarks.training import WINDOW, compute_error_bound
from benchmarks.worker import CallTimeoutError, WorkerError, run_isolated
from benchmarks.workloads import STATES, WORKLOADS


def create_workload_result(**figures):
    times = {"solve": 1, "peer_solve": 2, "step": 2, "netket_step": 6}
    times |= {"first_call": 4, "netket_first_call": 2, "first_step": 5, "netket_first_step": 10}
    details = {"parameter_count": 80, "peer": "tachys f32", "peak_gib": 0.5, "is_single": False}
    return times | details | {"incremental": [], "violations": []} | figures


def create_race(own_seconds, netket_seconds, own_error=0.01, fresh_error=0.01):
    def create_run(seconds, error):
        run = {"seconds": [1] * (WINDOW - 1) + [seconds, 99], "errors": [error] * (WINDOW + 1)}
        return run | {"fresh_error": (fresh_error, 0.001)}

    runs = {"ours": create_run(own_seconds, own_error), "netket": create_run(netket_seconds, 0.01)}
    return evaluate_race(runs, 0.02)


def test_run_resumes_after_interruption_and_failure(tmp_path):
    path, calls, errors = tmp_path / "results.json", [], {"b": ValueError, "c": KeyboardInterrupt}

    def measure(key):
        calls.append(key)
        if key in errors:
            raise errors.pop(key)
        return {"call_count": len(calls)}

    entries = {key: partial(measure, key) for key in "abc"}
    with pytest.raises(KeyboardInterrupt):
        run_entries(entries, path)
    assert [x.get("failure") for x in read_results(path).values()] == [None, "ValueError"]
    run_entries(entries, path)
    run_entries({"b": entries["b"]}, path, redo=True)
    assert "".join(calls) == "abcbcb"
    assert {k: x["call_count"] for k, x in read_results(path).items()} == {"a": 1, "b": 6, "c": 5}
    assert "netket" in read_results(path)["a"]["provenance"]["versions"]


def test_command_writes_tables_and_reports_failed_checks(tmp_path, monkeypatch):
    entries = {
        "workloads/vit": create_workload_result,
        "workloads/gru": partial(create_workload_result, violations=["residual"]),
        "scaling/9": create_workload_result,
        "energies/ising/1": partial(create_race, 2, 5),
    }
    monkeypatch.setattr(command, "list_entries", lambda *_: entries)
    for name in ("benchmarks.md", "energies.md"):
        shutil.copy(ROOT / "docs" / name, tmp_path)
    options = ["--results", str(tmp_path / "results.json"), "--docs", str(tmp_path)]
    command.main(["*/vit", "energies", *options])
    assert re.search("Without a result: .*`gru`", (tmp_path / "benchmarks.md").read_text("utf-8"))
    assert "| 2 | 5 | 2.5× | 4.0× |" in (tmp_path / "energies.md").read_text("utf-8")
    with pytest.raises(SystemExit, match=r"Failed: workloads/gru$"):
        command.main(options)
    page = (tmp_path / "benchmarks.md").read_text("utf-8")
    assert page.count("| 1 | 2.0× | tachys f32 |  | 2 | 3.0× | 4.0 (2.0×) | 5.0 (0.50×) |") == 2
    assert "`workloads/gru` failed: residual." in page
    assert {x.name for x in tmp_path.glob("*.png")} == {"scaling.png", "energies.png"}


def test_pages_match_recorded_results():
    for name, results in split_results(read_results()).items():
        page = (ROOT / "docs" / name).read_text("utf-8")
        assert fill_page(page, results) == page, "Run `python -m benchmarks --report`."


def test_summary_has_geometric_means_and_worst_cases():
    results = {
        "workloads/vit": create_workload_result(),
        "workloads/resnet": create_workload_result(
            peer_solve=8, first_call=16, is_lower_bound=True
        ),
        "workloads/gru": create_workload_result(peer_solve=0.1, violations=["residual"]),
        "workloads/made": {"failure": "WorkerError"},
    }
    table = tables.format_summary(results)
    assert "| Speedup of the solve | 2 | ≥ 4.0× | 2.0× (`vit`) |" in table
    assert re.search(r"First call.*4\.0× \|.*8\.0× \(`resnet`\)", table)


def test_race_checks_the_energy():
    missed = create_race(2, 5, own_error=0.03)
    assert missed["violations"] == ["ours: missed the goal"]
    assert "| > 99 | 5 | goal missed |" in tables.format_energies({"energies/ising/1": missed})
    assert len(create_race(2, 5, fresh_error=0.03)["violations"]) == 2


def test_nan_fails_its_check():
    result, bounds = {"a": float("nan"), "b": 2.0, "c": 1.0}, dict.fromkeys("abcd", 1.0)
    assert [x[0] for x in list_violations(result, bounds)] == ["a", "b"]


def test_every_workload_has_a_state_and_peers():
    assert {x.stem for x in STATES.iterdir()} == WORKLOADS.keys() == read_peers().keys()
    for peers in read_peers().values():
        assert set(peers.names) <= set(ALL_PEERS) and any(map(is_netket, peers.names))


def test_selection_keeps_accurate_peers_and_netkets_fastest():
    seconds = {"tachys f32": 1, "VMC_SR SR f32": 2, "tachys f64": 3, "QGTOnTheFly": 4}
    residuals = {"tachys f32": 1e-3, "VMC_SR SR f32": 1e-3}
    assert select_peers(seconds, residuals) == Peers(["VMC_SR SR f32", "tachys f64"])


def test_gpu_summary_excludes_inaccurate_updates():
    def create_result(residual):
        runs = {OURS: (1, residual), "inaccurate": (2, 1e-3), "accurate": (8, 1e-4)}
        return Result({name: Measurement(t, 0, 0, r) for name, (t, r) in runs.items()})

    table = format_summary({"good": create_result(1e-5), "bad": create_result(2e-5)})
    assert "| `good` | 1 |  | accurate | 8 | 8.0× |" in table
    assert "| `bad` | failed |" in table


def test_goal_accounts_for_noise():
    assert compute_error_bound([1.8e-3, 1.9e-3] * WINDOW) < 2e-3
    assert compute_error_bound([1e-3] * (WINDOW - 1)) > 2e-3
    assert compute_error_bound([-1e-3, 4e-3] * WINDOW) > 2e-3


@pytest.mark.slow
def test_worker_reports_errors_and_timeouts():
    with pytest.raises(WorkerError, match="invalid literal"):
        run_isolated(int, "x")
    with pytest.raises(CallTimeoutError):
        run_isolated(time_execution, partial(time.sleep, 60), 0.1)


@pytest.mark.slow
def test_small_workload_passes_its_checks():
    result = measure_workload("rbm-tiny", Peers(["QGTOnTheFly"]))
    assert result["violations"] == []
    assert min(result["residual"], result["error"]) > 0
    assert "| QGTOnTheFly |" in tables.format_workloads({"workloads/rbm-tiny": result})

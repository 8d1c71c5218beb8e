"""Measures each CPU benchmark that has no recorded result, and rewrites the tables and plots."""

import argparse
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks import dynamics, energies, entry_points, memory, scaling
from benchmarks.comparison import measure_workload
from benchmarks.peers import read_peers, search_peers
from benchmarks.record import RESULTS_PATH, ROOT, Result, read_results, run_entries
from benchmarks.report import write_report
from benchmarks.worker import run_isolated
from benchmarks.workloads import UNTUNED, WORKLOADS

FIRST_WORKLOADS = (
    *("rbm-small", "vit", "rbm-holo", "slater-jastrow", "modphase", "backflow", "vit-tutorial"),
    *("mlp-float32", *UNTUNED, "jastrow-tall", "rbm-symm", "rbm-wide", "slater", "resnet"),
)
"""They cover the families of models, so that a partial run is informative."""


def measure_named_workload(name: str, search: bool) -> Result:
    if search or name not in read_peers():
        search_peers(name)
    return measure_workload(name, read_peers()[name])


def list_entries(search: bool, quantax_python: str | None) -> dict[str, Callable[[], Result]]:
    """Return the function that measures each entry, in the order of a run."""
    workloads = {f"workloads/{x}": partial(measure_named_workload, x, search) for x in WORKLOADS}
    entries = {f"workloads/{x}": workloads[f"workloads/{x}"] for x in FIRST_WORKLOADS}
    for side in scaling.FERMION_COUNTS:
        entries[f"scaling/{side**2}"] = partial(scaling.measure_scaling, side)
        if quantax_python:
            entries[f"quantax/{side**2}"] = partial(scaling.measure_quantax, quantax_python, side)
    for part, measure, names in (
        ("entry-points", entry_points.measure_entry_points, entry_points.WORKLOAD_NAMES),
        ("dynamics", dynamics.measure_dynamics, dynamics.CASES),
        ("memory", memory.measure_memory, memory.PROBLEMS),
    ):
        entries |= {f"{part}/{x}": partial(run_isolated, measure, x) for x in names}
    peers = read_peers()
    for name in sorted(WORKLOADS, key=lambda x: x not in peers or peers[x].is_slow):
        entries.setdefault(f"workloads/{name}", workloads[f"workloads/{name}"])
    for seed in energies.SEEDS:
        for name, task in energies.TASKS.items():
            entries[f"energies/{name}/{seed}"] = partial(energies.measure_race, task, seed)
    return entries


def matches_pattern(key: str, pattern: str) -> bool:
    return fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}/*")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "patterns", nargs="*", default=["*"], help="such as workloads/vit, 'energies/*/1' or memory"
    )
    add("--redo", action="store_true", help="delete the selected results first")
    add("--search", action="store_true", help="time every peer of a workload first (hours in all)")
    add("--minutes", type=float, default=0, help="start no entry after this long")
    add("--quantax", metavar="PYTHON", help="the interpreter of an environment with Quantax")
    add("--report", action="store_true", help="only rewrite the tables and plots")
    add("--results", type=Path, default=RESULTS_PATH, help="the data file")
    add("--docs", type=Path, default=ROOT / "docs", help="the directory of the pages")
    options = parser.parse_args(arguments)
    entries = list_entries(options.search, options.quantax)
    for pattern in options.patterns:
        if not any(matches_pattern(key, pattern) for key in entries):
            parser.error(f"{pattern!r} matches none of: {', '.join(entries)}")
    selected = {
        key: measure
        for key, measure in entries.items()
        if any(matches_pattern(key, pattern) for pattern in options.patterns)
    }
    try:
        if not options.report:
            run_entries(selected, options.results, options.redo, options.minutes)
    finally:
        write_report(results := read_results(options.results), options.docs)
    recorded = {key: results[key] for key in selected if key in results}
    if failed := [key for key, x in recorded.items() if "failure" in x or x["violations"]]:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

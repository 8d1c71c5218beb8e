"""Markdown tables of the recorded results."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.energies import SIDES, TASKS
from benchmarks.entry_points import ENTRY_POINTS
from benchmarks.record import Result
from benchmarks.training import Settings
from benchmarks.workloads import UNTUNED, WORKLOADS

Results = Mapping[str, Result]
MIN_SOLVE_SECONDS, MIN_STEP_SECONDS = 0.005, 0.05


class Ratio(NamedTuple):
    value: float
    is_lower_bound: bool = False


def format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([format_row(columns), "|---" * len(columns) + "|", *map(format_row, rows)])


def format_ratio(value: float, is_lower_bound: bool = False) -> str:
    digits = 2 if value < 1 else 1 if value < 20 else 0
    return f"{'≥ ' * is_lower_bound}{value:.{digits}f}×"


def select_results(results: Results, part: str) -> dict[str, Result]:
    """Return the entries of `part` that have figures, by the rest of their key."""
    return {
        key.removeprefix(f"{part}/"): x
        for key, x in results.items()
        if key.startswith(f"{part}/") and "failure" not in x
    }


def compute_ratio(result: Result, numerator: str, denominator: str) -> Ratio | None:
    if numerator not in result or denominator not in result:
        return None
    return Ratio(result[numerator] / result[denominator], result.get("is_lower_bound", False))


def format_workloads(results: Results) -> str:
    def format_cells(name: str, x: Result) -> list[str]:
        first_ratios = (compute_ratio(x, y, f"netket_{y}") for y in ("first_call", "first_step"))
        first_call, first_step = (f" ({format_ratio(*y)})" if y else "" for y in first_ratios)
        marks = {"u": name in UNTUNED, "s": x["is_single"], "i": x["incremental"]}
        return [
            f"`{name}` {''.join(mark for mark, is_set in marks.items() if is_set)}".strip(),
            f"{x['parameter_count']:,} × {WORKLOADS[name].n_samples:,}",
            f"{x['solve']:.3g}",
            format_ratio(*compute_ratio(x, "peer_solve", "solve")),
            x["peer"].removeprefix("VMC_SR "),
            f"{x['error']:.0e}" if "error" in x else "",
            f"{x['step']:.3g}",
            format_ratio(*compute_ratio(x, "netket_step", "step")),
            f"{x['first_call']:.1f}{first_call}",
            f"{x['first_step']:.1f}{first_step}",
            f"{x['peak_gib']:.1f}",
        ]

    columns = "Workload", "Parameters × samples", "Solve (s)", "Speedup", "Fastest peer", "Error"
    columns += "Step (s)", "Speedup", "First call (s)", "First step (s)", "Peak (GiB)"
    measured = select_results(results, "workloads")
    rows = (format_cells(x, measured[x]) for x in WORKLOADS if x in measured)
    missing = ", ".join(f"`{x}`" for x in WORKLOADS if x not in measured)
    return format_table(columns, rows) + f"\n\nWithout a result: {missing}." * bool(missing)


def format_summary(results: Results) -> str:
    """A result that failed a check is left out. `format_provenance` lists it."""
    measured = {
        k: x for k, x in select_results(results, "workloads").items() if not x["violations"]
    }

    def format_cells(
        title: str,
        keys: tuple[str, str],
        is_selected: Callable = lambda *_: True,
        worst: Callable = min,
    ) -> list[str]:
        ratios = {k: compute_ratio(x, *keys) for k, x in measured.items() if is_selected(k, x)}
        if not (ratios := {name: x for name, x in ratios.items() if x}):
            return [title, "0", "", ""]
        values, bounds = zip(*ratios.values(), strict=True)
        mean = format_ratio(statistics.geometric_mean(values), any(bounds))
        name = worst(ratios, key=ratios.get)
        return [title, str(len(ratios)), mean, f"{format_ratio(*ratios[name])} (`{name}`)"]

    def is_long_step(name: str, x: Result) -> bool:
        return not x["is_single"] and x["netket_step"] > MIN_STEP_SECONDS

    solve, step = ("peer_solve", "solve"), ("netket_step", "step")
    rows = [
        format_cells("Speedup of the solve", solve),
        format_cells(
            "… where the peer takes over 5 ms",
            solve,
            lambda _, x: x["peer_solve"] > MIN_SOLVE_SECONDS,
        ),
        format_cells("… on untuned models", solve, lambda name, _: name in UNTUNED),
        format_cells("Speedup of the whole step", step),
        format_cells("… in float64, where NetKet takes over 50 ms", step, is_long_step),
        format_cells(
            "… of those, with incremental evaluation",
            step,
            lambda name, x: is_long_step(name, x) and x["incremental"],
        ),
        format_cells("… in float32", step, lambda _, x: x["is_single"]),
        format_cells("… on untuned models", step, lambda name, _: name in UNTUNED),
        format_cells("First call, over NetKet's", ("first_call", "netket_first_call"), worst=max),
        format_cells("First step, over NetKet's", ("first_step", "netket_first_step"), worst=max),
    ]
    return format_table(("Ratio", "Workloads", "Geometric mean", "Worst case"), rows)


def format_entry_points(results: Results) -> str:
    rows = [
        [f"`{name}`", *(f"{x[y][0]:.3g} ({format_ratio(x[y][1] / x[y][0])})" for y in ENTRY_POINTS)]
        for name, x in select_results(results, "entry-points").items()
    ]
    return format_table(("Workload", *(f"`{x}`" for x in ENTRY_POINTS)), rows)


def format_dynamics(results: Results) -> str:
    rows = []
    for name, x in select_results(results, "dynamics").items():
        ratio = compute_ratio(x, "netket_step", "step")
        cells = f"{int(name):,}", f"{x['sample_count']:,}", f"{x['step']:.3g}"
        rows.append([*cells, format_ratio(*ratio) if ratio else "too large for NetKet"])
    return format_table(("Parameters", "Samples", "Step (s)", "Speedup"), rows)


def format_memory(results: Results) -> str:
    sizes = "limit_gib", "estimate_gib", "peak_gib", "first_peak_gib"
    rows = [
        [
            f"`{name}`",
            f"{x['parameter_count']:,} × {x['sample_count']:,}",
            *(f"{x[y]:.2f}" for y in sizes),
            f"{x['solve']:.3g}",
        ]
        for name, x in select_results(results, "memory").items()
    ]
    columns = "Problem", "Parameters × samples", "Limit", "`explain`", "Peak", "First call's peak"
    return format_table((*columns, "Solve (s)"), rows)


def group_races(results: Results) -> dict[str, list[Result]]:
    """Return the results of each task that has any, one per seed."""
    races = {name: list(select_results(results, f"energies/{name}").values()) for name in TASKS}
    return {name: x for name, x in races.items() if x}


def format_energies(results: Results) -> str:
    def format_seconds(run: Result) -> str:
        return (
            f"{run['goal_seconds']:.0f}" if run["goal_seconds"] else f"> {run['seconds'][-1]:.0f}"
        )

    def compute_speedup(race: Result, is_warm: bool) -> float:
        own, netket = (race[x]["goal_seconds"] - is_warm * race[x]["seconds"][1] for x in SIDES)
        return netket / own

    rows, speedups, mean = [], [], statistics.geometric_mean
    for name, races in group_races(results).items():
        cells = [
            TASKS[name].title,
            TASKS[name].ansatz,
            ", ".join(f"{x['goal']:.1e}" for x in races),
        ]
        cells += [", ".join(format_seconds(x[side]) for x in races) for side in SIDES]
        if all(x[side]["goal_seconds"] for x in races for side in SIDES):
            speedups.append([mean(compute_speedup(x, y) for x in races) for y in (False, True)])
            rows.append([*cells, *map(format_ratio, speedups[-1])])
        else:
            rows.append([*cells, "goal missed", ""])
    if speedups:
        means = [format_ratio(mean(column)) for column in zip(*speedups, strict=True)]
        rows.append([f"Geometric mean of {len(speedups)}", "", "", "", "", *means])
    columns = "System", "Ansatz", "Goal", "Ours (s)", "NetKet (s)", "Speedup"
    return format_table((*columns, "After two steps"), rows)


def format_settings(_: Results) -> str:
    def format_cell(x: Settings) -> str:
        return ", ".join(f"{key} {value:g}" for key, value in x._asdict().items() if value)

    rows = [
        [
            f"{x.title}: {x.ansatz}",
            f"{x.exact:.6f}",
            f"{x.workload.n_samples:,}",
            str(x.step_count),
            format_cell(x.ours),
            f"{x.netket_update}; {'the same' if x.netket == x.ours else format_cell(x.netket)}",
        ]
        for x in TASKS.values()
    ]
    return format_table(
        ("Run", "Exact energy", "Samples", "NetKet's steps", "Our settings", "NetKet's"), rows
    )


def format_provenance(results: Results) -> str:
    """List where the results were measured, and every failed check."""
    origins = [
        "{processor}; {versions}; revision `{revision}`".format(**x["provenance"])
        for x in results.values()
    ]
    lines = [f"- {origins.count(x)} results: {x}." for x in dict.fromkeys(origins)]
    failures = {key: x.get("failure") or "; ".join(x["violations"]) for key, x in results.items()}
    failed = [f"- `{key}` failed: {x}." for key, x in failures.items() if x]
    return "\n".join(lines + (failed or ["- All passed their checks."] * bool(results)))

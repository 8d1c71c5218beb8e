"""Plots of the recorded results."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks.energies import SIDES, TASKS
from benchmarks.tables import Results, group_races, select_results
from benchmarks.training import WINDOW

STYLES = {
    "ours": {"label": "netket_otf_sr", "color": "black"},
    "netket": {"label": "NetKet", "color": "tab:orange"},
}


def save_scaling_plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, measured = figure.add_subplot(), select_results(results, "scaling")
    curves = [(measured, "step", STYLES["ours"]), (measured, "netket_step", STYLES["netket"])]
    if quantax := select_results(results, "quantax"):
        curves.append(
            (quantax, "step", {"label": f"Quantax {next(iter(quantax.values()))['version']}"})
        )
    for points, key, style in curves:
        sites = sorted(points, key=int)
        axes.plot(list(map(int, sites)), [points[x][key] for x in sites], marker="o", **style)
    scale = "log" if measured else "linear"
    axes.set(xscale=scale, yscale=scale, xlabel="sites", ylabel="seconds per step")
    axes.set_xticks(list(map(int, measured)), list(measured))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def save_energy_plot(results: Results, path: Path) -> None:
    by_task = group_races(results)
    row_count = max(1, -(-len(by_task) // 2))
    figure = Figure(figsize=(10, 3 * row_count), layout="constrained")
    for index, (name, races) in enumerate(by_task.items()):
        axes = figure.add_subplot(row_count, 2, index + 1)
        for side in SIDES:
            for run in (x[side] for x in races):
                errors, color = run["errors"], STYLES[side]["color"]
                means = [np.mean(errors[max(0, n - WINDOW) : n]) for n in range(1, len(errors) + 1)]
                (line,) = axes.semilogy(run["seconds"], np.abs(means), color=color, linewidth=1)
            line.set_label(STYLES[side]["label"])
        axes.set_title(f"{TASKS[name].title}: {TASKS[name].ansatz}", fontsize="medium")
        axes.set(xlabel="seconds", ylabel="relative energy error", xlim=0)
        if index == 0:
            axes.legend()
    figure.savefig(path, dpi=100)

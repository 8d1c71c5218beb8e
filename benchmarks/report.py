"""Writes the tables and plots of the recorded results into the manual."""

import re
from pathlib import Path

from benchmarks import plots, tables
from benchmarks.tables import Results

BLOCK_PATTERN = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
FORMATTERS = {
    "summary": tables.format_summary,
    "workloads": tables.format_workloads,
    "entry-points": tables.format_entry_points,
    "dynamics": tables.format_dynamics,
    "memory": tables.format_memory,
    "energies": tables.format_energies,
    "settings": tables.format_settings,
    "provenance": tables.format_provenance,
}


def fill_page(text: str, results: Results) -> str:
    """Replace the content between each pair of markers in `text`."""
    return BLOCK_PATTERN.sub(lambda x: f"{x[1]}\n{FORMATTERS[x[2]](results)}\n\n{x[3]}", text)


def split_results(results: Results) -> dict[str, Results]:
    """Return the results of each page."""
    energies = {key: x for key, x in results.items() if key.startswith("energies/")}
    others = {key: x for key, x in results.items() if key not in energies}
    return {"benchmarks.md": others, "energies.md": energies}


def write_report(results: Results, docs_directory: Path) -> None:
    for name, selected in split_results(results).items():
        path = docs_directory / name
        path.write_text(fill_page(path.read_text("utf-8"), selected), "utf-8")
    plots.save_scaling_plot(results, docs_directory / "scaling.png")
    plots.save_energy_plot(results, docs_directory / "energies.png")

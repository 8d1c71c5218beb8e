"""Whole VMC steps beside NetKet's, on any backend: `python -m benchmarks.step NAME...`.

It prints the figures and records nothing. NetKet gets its packed kernel, its best chunk size, and
the fastest of the candidate updates.
"""

import argparse

import jax

from benchmarks.comparison import measure_workload
from benchmarks.contenders import is_netket
from benchmarks.peers import ALL_PEERS, Peers, read_peers
from benchmarks.record import Result
from benchmarks.tables import format_ratio, format_row
from benchmarks.worker import WorkerError, run_isolated
from benchmarks.workloads import LARGE, WORKLOADS, prepare_state

DEFAULT_PEERS = ["VMC_SR minSR f32", "VMC_SR minSR", "VMC_SR minSR on the fly f32"]
"""For a workload without a recorded search."""
COLUMNS = (
    *("Workload", "Step (s)", "Sampling", "Local values", "Update", "NetKet's step", "Ratio"),
    *("First step, ours / NetKet's", "NetKet's update, chunk size", "Incremental", "Checks"),
)


def format_cells(result: Result) -> list[str]:
    parts = [result["step_parts"].get(x) for x in ("sampling", "local_values", "update")]
    first_steps = [result.get(x) for x in ("first_step", "netket_first_step")]
    return [
        *(f"{x:.3g}" if x else "" for x in (result["step"], *parts, result["netket_step"])),
        format_ratio(result["netket_step"] / result["step"], result.get("is_lower_bound", False)),
        " / ".join(f"{x:.0f}" for x in first_steps if x),
        f"{result['netket_update']}, {result['chunk_size']}",
        ", ".join(result["incremental"]),
        ", ".join(result["violations"]) or "passed",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[*WORKLOADS, *LARGE], metavar="workload")
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=list(filter(is_netket, ALL_PEERS)),
        help="NetKet's candidate updates; default: those of the recorded CPU search",
    )
    arguments = parser.parse_args()
    print(format_row(COLUMNS), format_row(["---"] * len(COLUMNS)), sep="\n")
    for name in arguments.workloads:
        recorded = read_peers().get(name, Peers(DEFAULT_PEERS))
        is_slow = recorded.is_slow and jax.default_backend() == "cpu" and not arguments.peers
        peers = Peers(arguments.peers or list(filter(is_netket, recorded.names)), is_slow)
        try:
            if name in LARGE:
                run_isolated(prepare_state, name)
            cells = format_cells(measure_workload(name, peers, is_step_only=True))
        except WorkerError as error:
            cells = [str(error)]
        print(format_row([f"`{name}`", *cells]), flush=True)


if __name__ == "__main__":
    main()

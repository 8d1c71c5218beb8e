"""The record and the summary of `benchmarks.gpu`: one SR update for each implementation."""

import csv
import statistics
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import jax

from benchmarks.contenders import OURS
from benchmarks.measure import Measurement
from benchmarks.residual import MAX_OWN_RESIDUAL, MAX_PEER_RESIDUAL

DEVICE = jax.devices()[0].device_kind
RECORD_PATH = Path(__file__).parent / f"speed-{'-'.join(DEVICE.lower().split())}.csv"


@dataclass
class Result:
    """The outcomes of all implementations on one workload."""

    measured: dict[str, Measurement] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def get_accurate_seconds(self) -> dict[str, float]:
        """Return the time of each implementation whose residual is within its bound."""
        return {
            name: measurement.seconds
            for name, measurement in self.measured.items()
            if measurement.residual <= (MAX_OWN_RESIDUAL if name == OURS else MAX_PEER_RESIDUAL)
        }

    def get_fastest_peer(self) -> tuple[float, str] | None:
        seconds = self.get_accurate_seconds()
        return min(((t, name) for name, t in seconds.items() if name != OURS), default=None)

    def update(self, outcomes: dict[str, Measurement | str]) -> None:
        for name, outcome in outcomes.items():
            self.measured.pop(name, None)
            self.failed.pop(name, None)
            if isinstance(outcome, str):
                self.failed[name] = outcome
            else:
                self.measured[name] = outcome


def read_record(path: Path = RECORD_PATH) -> dict[str, Result]:
    results: dict[str, Result] = {}
    for row in csv.DictReader(path.read_text().splitlines() if path.exists() else []):
        result, name = results.setdefault(row.pop("workload"), Result()), row.pop("contender")
        if failure := row.pop("failure"):
            result.failed[name] = failure
        else:
            result.measured[name] = Measurement(**{k: float(x) for k, x in row.items()})
    return results


def write_record(results: dict[str, Result], path: Path = RECORD_PATH) -> None:
    columns = ["workload", "contender", *(f.name for f in fields(Measurement)), "failure"]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for workload, result in results.items():
            for name, m in sorted(result.measured.items(), key=lambda x: x[1].seconds):
                figures = {k: f"{x:.3g}" for k, x in asdict(m).items()}
                writer.writerow({"workload": workload, "contender": name, **figures})
            for name, reason in result.failed.items():
                writer.writerow({"workload": workload, "contender": name, "failure": reason})


def format_summary(results: dict[str, Result]) -> str:
    lines = ["| Workload | Ours (s) | Error | Fastest peer | Peer (s) | Ratio |", 6 * "|---" + "|"]
    ratios = []
    for workload, result in results.items():
        ours, best = result.measured.get(OURS), result.get_fastest_peer()
        if OURS not in result.get_accurate_seconds():
            lines.append(f"| `{workload}` | failed |")
            continue
        cells = [f"`{workload}`", f"{ours.seconds:.3g}", f"{ours.error:.0e}".replace("nan", "")]
        if best:
            ratios.append(best[0] / ours.seconds)
        cells += (
            [best[1], f"{best[0]:.3g}", f"{ratios[-1]:.1f}×"] if best else ["none finished", "", ""]
        )
        lines.append(f"| {' | '.join(cells)} |")
    mean = f"{statistics.geometric_mean(ratios):.2f}×" if ratios else ""
    return "\n".join([*lines, f"| Geometric mean | | | | | {mean} |"])

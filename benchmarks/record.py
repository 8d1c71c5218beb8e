"""The recorded results. Each entry is saved as soon as it is measured, with its provenance."""

import json
import platform
import re
import subprocess
import time
import traceback
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import psutil

ROOT = Path(__file__).parents[1]
RESULTS_PATH = ROOT / "benchmarks/results.json"
PACKAGES = "netket", "jax", "tachys"
Result = dict[str, Any]
"""Figures by name. `violations` lists the failed checks, and `failure` replaces all figures."""


def read_results(path: Path = RESULTS_PATH) -> dict[str, Result]:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def write_json(path: Path, entries: Mapping[str, Any]) -> None:
    """Write one entry per line. An interruption leaves the previous file intact."""
    lines = [f"{json.dumps(key)}: {json.dumps(_round_floats(x))}" for key, x in entries.items()]
    temporary = path.with_suffix(".tmp")
    temporary.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    temporary.replace(path)


def run_entries(
    entries: Mapping[str, Callable[[], Result]], path: Path, redo: bool = False, minutes: float = 0
) -> None:
    """Measure, in order, the entries that have no result in `path` or have failed.

    Args:
        entries: The function that measures each entry.
        path: The data file.
        redo: Delete the entries' results first, so that a later run without it resumes this one.
        minutes: Start no entry after this long, unless it is 0.
    """
    if redo:
        write_json(path, {key: x for key, x in read_results(path).items() if key not in entries})
    run_start, provenance = time.monotonic(), describe_provenance()
    for key, measure in entries.items():
        if key in (results := read_results(path)) and "failure" not in results[key]:
            continue
        start = time.monotonic()
        if minutes and start - run_start > 60 * minutes:
            return
        try:
            result = measure()
        except Exception as error:
            traceback.print_exc()
            result = {"failure": type(error).__name__}
        result |= {"wall_seconds": time.monotonic() - start, "provenance": provenance}
        write_json(path, read_results(path) | {key: result})
        status = result.get("failure") or ", ".join(result.get("violations", [])) or "passed"
        print(f"{key}: {status}, in {result['wall_seconds']:.0f} s", flush=True)


def list_violations(result: Result, bounds: Mapping[str, float]) -> list[str]:
    """Describe each figure of `result` that is NaN or above its bound."""
    return [
        f"{name} {result[name]:.1e} exceeds {bound:.0e}"
        for name, bound in bounds.items()
        if name in result and not result[name] <= bound
    ]


def describe_provenance() -> dict[str, str]:
    def run_git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout

    revision = run_git("rev-parse", "--short", "HEAD").strip() or "unknown"
    is_modified = bool(run_git("status", "--porcelain", "netket_otf_sr"))
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpu)
    vector = next((x for x in ("avx512f", "avx2") if x in cpu), platform.machine()).upper()
    memory = psutil.virtual_memory().total / 2**30
    versions = [f"Python {platform.python_version()}"]
    versions += [
        f"{x} {metadata.version(x)}" for x in PACKAGES if any(metadata.distributions(name=x))
    ]
    if jax.config.jax_compilation_cache_dir:
        versions.append("a persistent compilation cache, which shortens first calls")
    return {
        "revision": revision + " with changes" * is_modified,
        "versions": ", ".join(versions),
        "processor": f"{psutil.cpu_count()} cores of {model[1] if model else 'a CPU'} ({vector}), "
        f"{memory:.0f} GiB",
    }


def _round_floats(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _round_floats(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_round_floats, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value

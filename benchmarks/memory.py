"""Peak memory of large solves under a `memory_limit`."""

import ctypes
import gc
from functools import partial
from pathlib import Path

import jax

import netket_otf_sr as otf
from benchmarks import models
from benchmarks.contenders import ours
from benchmarks.measure import read_memory_gib, time_call
from benchmarks.record import Result, list_violations
from benchmarks.residual import MAX_OWN_RESIDUAL, compute_true_residual
from benchmarks.workloads import WORKLOADS, Synthetic

GIB = 2**30
PROBLEMS = {
    "mlp-million": (Synthetic(partial(models.WideMLP, 940), 10, 4096, 1e-4), 2.0),
    "vit-2048": (Synthetic(WORKLOADS["vit"].model, 6, 2048, 1e-2, parameters_of="vit"), 0.5),
}
"""Each problem with its limit in GiB."""


def reset_peak_memory() -> float:
    """Return freed memory to the system, reset the peak, and return the resident GiB."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return read_memory_gib("VmRSS")


def measure_memory(name: str) -> Result:
    problem, limit_gib = PROBLEMS[name][0].load(), PROBLEMS[name][1]
    options = {"memory_limit": int(limit_gib * GIB)}
    first, later = (ours(problem, **options) for _ in range(2))
    start = reset_peak_memory()
    time_call(first)
    result = {"limit_gib": limit_gib, "first_peak_gib": read_memory_gib("VmHWM") - start}
    del first
    start = reset_peak_memory()
    # In a training run the previous step's operator is still alive.
    previous = otf.QGTOnTheFly(problem.state, **options)
    result["solve"], update = time_call(jax.block_until_ready((later, previous))[0])
    result |= {
        "peak_gib": read_memory_gib("VmHWM") - start,
        "estimate_gib": otf.explain(problem.state, **options).peak_bytes / GIB,
        "parameter_count": int(problem.state.n_parameters),
        "sample_count": problem.workload.n_samples,
        "residual": compute_true_residual(problem, update),
    }
    bounds = {"residual": MAX_OWN_RESIDUAL, "peak_gib": limit_gib}
    return result | {"violations": list_violations(result, bounds)}

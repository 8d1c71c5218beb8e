"""One TDVP step with its default solver, beside NetKet's QGT."""

from collections.abc import Callable
from typing import Any

import jax
import netket as nk
import netket.experimental as nkx
import numpy as np

import netket_otf_sr as otf
from benchmarks.contenders import Update
from benchmarks.measure import time_alternately
from benchmarks.record import Result, list_violations
from benchmarks.residual import compute_distance
from benchmarks.workloads import ising

CASES = {"560": (16, 2, 1024), "1104": (16, 4, 512), "101100": (100, 10, 512)}
"""By parameter count: the sites of an Ising chain, a complex RBM's density, and the samples."""
MAX_PEER_PARAMETERS = 5000
TIME_STEP = 1e-6
MAX_ERROR = 1e-3


def create_step(sites: int, alpha: int, sample_count: int, qgt: Callable[..., Any]) -> Update:
    """The call takes an Euler step from the initial parameters, and returns their change."""
    hamiltonian, sampler = ising(sites, 1, 1.0)
    options = {"n_samples": sample_count, "n_discard_per_chain": 0, "seed": 0, "sampler_seed": 0}
    state = nk.vqs.MCState(sampler, nk.models.RBM(alpha=alpha, param_dtype=complex), **options)
    parameters = state.parameters
    driver = nkx.TDVP(hamiltonian, state, nkx.dynamics.Euler(dt=TIME_STEP), qgt=qgt)

    def run_step() -> Any:
        state.parameters = parameters
        driver.run(TIME_STEP, show_progress=False)
        return jax.tree.map(np.subtract, state.parameters, parameters)

    return run_step


def measure_dynamics(name: str) -> Result:
    """Both sides draw the same samples, so their first steps must agree."""
    qgts = {"step": otf.QGTOnTheFly}
    if int(name) <= MAX_PEER_PARAMETERS:
        qgts["netket_step"] = nk.optimizer.qgt.QGTJacobianDense(holomorphic=True)
    calls = {key: create_step(*CASES[name], qgt) for key, qgt in qgts.items()}
    changes = [call() for call in calls.values()]
    result = time_alternately(calls) | {"sample_count": CASES[name][2]}
    # Without a peer, this checks only that the change is finite and nonzero.
    result["error"] = compute_distance(changes[0], changes[-1])
    return result | {"violations": list_violations(result, {"error": MAX_ERROR})}

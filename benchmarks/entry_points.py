"""The other ways to call the solver, beside NetKet's fastest update."""

import copy
from dataclasses import replace

import jax
import numpy as np
import optax

import netket_otf_sr as otf
from benchmarks.contenders import IMPLEMENTATIONS, bind_driver_update, is_netket, ours
from benchmarks.measure import time_alternately
from benchmarks.peers import read_peers
from benchmarks.record import Result, list_violations
from benchmarks.residual import MAX_OWN_RESIDUAL, create_residual_fn
from benchmarks.workloads import Problem, load
from netket_otf_sr._netket.losses import estimate_infidelity

WORKLOAD_NAMES = "graph-net", "experts"
ENTRY_POINTS = "qgt=", "VMC_SR", "Infidelity_SR", "compute_natural_gradient"
TARGET_NOISE = 0.05
"""The infidelity's target differs from the state by this relative change of each parameter."""


def create_infidelity_problem(problem: Problem) -> Problem:
    """Replace the local energies by local fidelities to a nearby state, on the same samples."""
    random, target = np.random.default_rng(0), copy.copy(problem.state)
    target.parameters = jax.tree.map(
        lambda x: (x * random.normal(1, TARGET_NOISE, x.shape)).astype(x.dtype), target.parameters
    )
    target._samples = problem.state.samples
    values = estimate_infidelity(problem.state, target, None).local_values
    return replace(problem, local_energies=values)


def measure_entry_points(name: str) -> Result:
    """Time one update from given local values. NetKet's drivers share the code of that update."""
    energy = load(name)
    state, shift, infidelity = (
        energy.state,
        energy.workload.shift,
        create_infidelity_problem(energy),
    )
    options = {"optimizer": optax.sgd(0.0), "variational_state": state, "diag_shift": shift}
    arguments = state._apply_fun, state.variables, state.samples, energy.local_energies
    updates = (
        ours(energy),
        bind_driver_update(
            otf.VMC_SR(energy.workload.system()[0], **options), energy.local_energies
        ),
        bind_driver_update(otf.Infidelity_SR(state, **options), infidelity.local_energies),
        lambda: otf.compute_natural_gradient(*arguments, diag_shift=shift)[0],
    )
    calls = dict(zip(ENTRY_POINTS, updates, strict=True))
    peers = list(filter(is_netket, read_peers()[name].names))
    peer_calls = {peer: IMPLEMENTATIONS[peer](energy) for peer in peers}
    peer_calls |= {f"infidelity {peer}": IMPLEMENTATIONS[peer](infidelity) for peer in peers}
    seconds = time_alternately(calls | peer_calls)
    compute_residual, result, residuals = create_residual_fn(energy), {}, []
    for entry_point, call in calls.items():
        prefix, problem = ("infidelity ", infidelity) if "Infid" in entry_point else ("", energy)
        result[entry_point] = seconds[entry_point], min(seconds[prefix + x] for x in peers)
        # The infidelity is 1 − F, and the local values are those of F.
        gradient = jax.tree.map(np.negative, problem.gradient) if prefix else problem.gradient
        residuals.append(compute_residual(call(), gradient))
    result |= {"parameter_count": int(state.n_parameters), "residual": float(np.max(residuals))}
    return result | {"violations": list_violations(result, {"residual": MAX_OWN_RESIDUAL})}

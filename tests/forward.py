"""States and references for the tests of the fast forward passes."""

from contextlib import contextmanager
from unittest import mock

import netket as nk
import numpy as np
import scipy.stats

import netket_otf_sr as otf
from netket_otf_sr._forward import incremental_plan, local_values
from netket_otf_sr._incremental.search import Search
from netket_otf_sr._netket import forward
from tests.reference import SITES, create_apply_function

SPINS = nk.hilbert.Spin(0.5, SITES)
CHAIN = nk.graph.Chain(SITES)
ISING = nk.operator.IsingJax(SPINS, CHAIN, h=1.0)


@contextmanager
def allow_small_single_passes():
    """The tests' models are too small to get single precision by default."""
    with (
        mock.patch.object(local_values, "MIN_SINGLE_SECONDS", 0),
        mock.patch.multiple(forward, MIN_SWEEP_SECONDS=0, MIN_CONNECTED_SECONDS=0),
    ):
        yield


@contextmanager
def force_incremental_passes():
    """They are also too small for the cost model to choose updates."""
    with (
        allow_small_single_passes(),
        mock.patch.object(incremental_plan, "MIN_INCREMENTAL_GAIN", 0),
        mock.patch.object(Search, "_estimate_update", return_value=0),
    ):
        yield


def create_state(function, parameters, sampler=None, **options):
    """`function` maps (parameters, float samples) to log ψ."""
    sampler = sampler or nk.sampler.MetropolisLocal(SPINS, n_chains=64, sweep_size=9)
    model = {"apply_fun": create_apply_function(function), "variables": {"params": parameters}}
    return otf.MCState(sampler, **model, **{"n_samples": 128, "sampler_seed": 0} | options)


def compute_reference_values(state, operator):
    """Return NetKet's local values on the samples of `state`."""
    estimate = nk.vqs.local_estimators.invoke(nk.vqs.MCState, type(operator), type(None))
    return estimate(state, operator, None).data


def check_local_values(state, operator=ISING):
    """Compare with NetKet's values, and return the fraction computed in single precision."""
    actual, expected = (
        state.local_estimators(operator).data,
        compute_reference_values(state, operator),
    )
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error, rounding = (abs(actual - expected) ** 2).mean() ** 0.5, 1e-13 * abs(expected).max()
    assert error <= 1e-4 * expected.std() + rounding
    return state.forward_info.get("local_values", {}).get("single_fraction")


def compute_p_value(state):
    """Of a χ² test of each chain's last sample against the exact distribution."""
    configurations = state.hilbert.all_states()
    log_psi = np.asarray(state.log_value(configurations).real)
    density = np.exp(float(state.sampler.machine_pow) * (log_psi - log_psi.max()))
    indices = state.hilbert.states_to_numbers(np.asarray(state.samples)[:, -1])
    counts = np.bincount(indices, minlength=len(configurations))
    return scipy.stats.chisquare(counts, density / density.sum() * counts.sum()).pvalue

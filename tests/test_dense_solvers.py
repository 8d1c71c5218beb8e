"""NetKet's dense solvers, answered from ĴĴᴴ where there are more parameters than rows."""

from unittest import mock

import jax.numpy as jnp
import netket as nk
import netket.experimental as nkx
import numpy as np
import pytest
import scipy.linalg

import netket_otf_sr as otf
from examples.real_time import compute_infidelity
from netket_otf_sr._netket.flat import FlatOperator
from tests.checks import mark_slow_except
from tests.internals import get_memory_limit
from tests.models import MODES
from tests.reference import (
    add_shift,
    compute_dense_rows,
    from_real,
    make_state,
    random_like,
    relative_error,
    to_real,
)

solvers = nk.optimizer.solver
SPECTRAL_SOLVERS = solvers.pinv_smooth(rtol=1e-3, rtol_smooth=1e-2), solvers.pinv, solvers.svd


@pytest.mark.parametrize(
    "name",
    mark_slow_except(
        ["real", "holomorphic", "non-holomorphic", "modulus and phase"], "holomorphic"
    ),
)
def test_results_match_those_for_the_dense_matrix(name):
    state = MODES[name].state(n_samples=12)
    rows, b = np.concatenate(compute_dense_rows(state)), random_like(state.parameters)
    cases = [(solver, shift) for solver in SPECTRAL_SOLVERS for shift in (0.0, 1e-2)]
    for solver, shift in [*cases, (solvers.cholesky, 1e-2), (solvers.cholesky_with_fallback, 0.0)]:
        x, info = otf.QGTOnTheFly(state, diag_shift=shift).solve(solver, b)
        expected, expected_info = solver(jnp.asarray(add_shift(rows.T @ rows, shift)), to_real(b))
        assert relative_error(to_real(x), expected) < 1e-7
        assert set(info or ()) == set(expected_info or ())
        for key in {"eval_max", "residuals"} & set(info or ()):
            np.testing.assert_allclose(info[key], expected_info[key], atol=1e-12)


def test_ill_conditioned_system_whose_matrix_does_not_fit():
    """The singular values of Ĵ span six orders of magnitude, as they do in real-time evolution."""
    features = np.random.default_rng(0).standard_normal((2**6, 3000))
    features *= np.logspace(0, -6, 2**6)[:, None]
    features = np.linalg.qr(np.random.default_rng(1).standard_normal((2**6, 2**6)))[0] @ features

    def log_psi(p, x):
        return jnp.asarray(features)[(x > 0) @ 2 ** np.arange(6)] @ p["w"]

    state = make_state(log_psi, {"w": jnp.zeros(3000)}, n_samples=64)
    rows = compute_dense_rows(state)[0]
    _, singular_values, vt = np.linalg.svd(rows, full_matrices=False)
    basis = vt[singular_values > 1e-10]
    expected = basis.T @ np.ones(len(basis))
    b = from_real(rows.T @ (rows @ expected), state.parameters)
    x, info = otf.QGTOnTheFly(state, memory_limit=get_memory_limit(64)).solve(
        solvers.pinv_smooth, b
    )
    assert info["rank"] == len(basis)
    assert relative_error(to_real(x), expected) < 1e-4


@pytest.mark.slow
def test_tdvp_with_more_parameters_than_rows_follows_exact_evolution():
    hilbert = nk.hilbert.Spin(0.5, 3)
    hamiltonian = nk.operator.Ising(hilbert, nk.graph.Chain(3, pbc=False), h=1.0)
    state = nk.vqs.FullSumState(hilbert, nk.models.RBM(alpha=8, param_dtype=complex), seed=0)
    state.parameters = random_like(state.parameters, scale=0.15)
    initial = state.to_array()
    exact = scipy.linalg.expm(-0.3j * hamiltonian.to_dense()) @ initial
    driver = nkx.TDVP(hamiltonian, state, nkx.dynamics.RK4(dt=0.03), qgt=otf.QGTOnTheFly)
    with mock.patch.object(FlatOperator, "to_dense", side_effect=AssertionError):
        driver.run(0.3, show_progress=False)
    assert compute_infidelity(state.to_array(), exact) < 1e-6
    assert compute_infidelity(initial, exact) > 0.1

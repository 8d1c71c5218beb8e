"""The update's error is bounded, and not only its residual."""

import warnings

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import netket_otf_sr as otf
from tests.checks import cg, mark_slow_except
from tests.internals import DENSE, TILED
from tests.models import MODES
from tests.reference import compute_dense_rows, from_real, make_state, relative_error, to_real


def solve_by_svd(rows, b, shift):
    rows = rows.reshape(-1, rows.shape[-1])
    _, values, basis = np.linalg.svd(rows)
    return basis.T @ (basis @ b / (np.pad(values**2, (0, len(b) - len(values))) + shift))


def create_state_near_node(distance):
    """Its first sample occupies two orbitals that are almost equal."""
    hilbert = nk.hilbert.SpinOrbitalFermions(6, n_fermions=2)
    sampler = nk.sampler.ExactSampler(hilbert)
    state = nk.vqs.MCState(sampler, nk.models.Slater2nd(hilbert), n_samples=96, sampler_seed=0)
    orbitals = np.random.default_rng(1).standard_normal((6, 2))
    orbitals[1] = orbitals[0] + distance * np.array([1, -1])
    state.parameters = jax.tree.map(lambda _: jnp.asarray(orbitals), state.parameters)
    state._samples = state.samples.at[0, 0].set(np.int8([1, 1, 0, 0, 0, 0]))
    return state


@pytest.mark.parametrize(
    "method", mark_slow_except(["auto", "cg", "single_cg", "sample_space", "general"], "auto", "cg")
)
def test_sample_near_a_node(method):
    for distance, shift in ((1e-2, 1e-3), (1e-3, 1e-3), (1e-3, 1e-6)):
        state = create_state_near_node(distance)
        rows = compute_dense_rows(state)
        # The local energy diverges at a node, as the derivatives do.
        local_values = np.random.default_rng(0).standard_normal(96)
        local_values[0] /= distance
        b = local_values @ rows[0]
        sr = nk.optimizer.SR(otf.QGTOnTheFly, diag_shift=shift, method=method)
        x = to_real(sr(state, from_real(b, state.parameters)))
        assert sr.info.converged
        assert relative_error(x, solve_by_svd(rows, b, shift)) < 1e-3
        assert sr.info.error_bound < 1e-3


def test_unattainable_error_is_reported():
    state = create_state_near_node(1e-8)
    b = from_real(compute_dense_rows(state)[0, 0], state.parameters)
    with pytest.warns(RuntimeWarning, match="bounds the update's relative error only by"):
        _, info = otf.QGTOnTheFly(state, diag_shift=1e-6).solve(cg(), b)
    assert not info.converged
    assert info.residual <= 1e-5
    assert info.error_bound > 1e-3


@pytest.fixture(scope="module")
def mixed_problem():
    state = MODES["mixed"].state(n_samples=12)
    return state, compute_dense_rows(state).reshape(24, -1)


@given(st.integers(0, 99), st.floats(-6, 0), st.sampled_from([1e-1, 1e-3, 1e-5]))
def test_error_bound_holds_for_a_per_parameter_shift(mixed_problem, seed, exponent, tol):
    (state, rows), random = mixed_problem, np.random.default_rng(seed)
    b = random.standard_normal(24) @ rows
    shifts = jax.tree.map(lambda x: 10**exponent * random.uniform(1, 9, x.shape), state.parameters)
    coordinate_shifts = jax.tree.map(
        lambda d, x: d + 1j * d if np.iscomplexobj(x) else d, shifts, state.parameters
    )
    operator = otf.QGTOnTheFly(state, diag_shift=shifts, method="cg")
    x, info = operator.solve(jax.tree_util.Partial(cg(), tol=tol), from_real(b, state.parameters))
    expected = np.linalg.solve(rows.T @ rows + np.diag(to_real(coordinate_shifts)), b)
    assert relative_error(expected, to_real(x)) <= info.error_bound + 1e-7
    assert info.error_bound <= (100 * tol if tol < 1e-2 else np.inf)


def test_error_bound_is_infinite_without_a_shift(mixed_problem):
    state, rows = mixed_problem
    _, info = otf.QGTOnTheFly(state).solve(cg(), from_real(rows[0], state.parameters))
    assert (info.converged, info.error_bound) == (True, np.inf)


@pytest.mark.slow
@pytest.mark.parametrize("hardware", [DENSE, TILED], ids=["dense", "tiled"])
@pytest.mark.filterwarnings("ignore::netket.errors.InsufficientSamplesForSRWarning")
def test_trained_rbm_takes_tens_of_iterations_at_a_small_shift(hardware):
    hilbert = nk.hilbert.Spin(0.5, 14)
    hamiltonian = nk.operator.IsingJax(hilbert, nk.graph.Chain(14), h=1.0, J=-1.0)
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=64)
    state = nk.vqs.MCState(sampler, nk.models.RBM(alpha=4), n_samples=448, seed=0, sampler_seed=1)
    sr = nk.optimizer.SR(otf.QGTOnTheFly, diag_shift=1e-2, hardware=hardware)
    driver = nk.driver.VMC(hamiltonian, optax.sgd(0.02), variational_state=state, preconditioner=sr)
    driver.run(100, show_progress=False)
    gradient = state.expect_and_grad(hamiltonian)[1]
    x, info = otf.QGTOnTheFly(state, diag_shift=1e-6, hardware=hardware).solve(cg(), gradient)
    assert (
        relative_error(to_real(x), solve_by_svd(compute_dense_rows(state), to_real(gradient), 1e-6))
        < 1e-3
    )
    assert info.iterations < 100


def test_float32_gradient_near_a_node_is_accurate_or_warns():
    def log_psi(p, x):
        hidden = x @ p["w"]
        return jnp.log(jnp.cosh(hidden)).sum(-1) + jnp.log(abs(jnp.tanh(hidden).sum(-1) + p["c"]))

    random = np.random.default_rng(0)
    parameters = {"w": np.float32(random.normal(0, 0.3, (6, 8))), "c": np.float32(0)}
    state = make_state(log_psi, jax.tree.map(jnp.asarray, parameters), n_samples=200)
    samples, outcomes = state.samples, []
    for distance in (1e-1, 1e-2, 1e-3, 1e-4):
        node = -np.tanh(np.asarray(samples)[0, 0] @ parameters["w"]).sum()
        state.parameters = state.parameters | {"c": jnp.float32(node + distance)}
        state._samples = samples
        rows, values = compute_dense_rows(state)[0], np.r_[1 / distance, random.normal(size=199)]
        gradient = rows.T @ values / 200**0.5
        expected = np.linalg.solve(rows.T @ rows + 1e-2 * np.eye(len(gradient)), gradient)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            operator = otf.QGTOnTheFly(state, diag_shift=1e-2)
            x, info = operator.solve(cg(), from_real(gradient, state.parameters))
        outcomes.append(bool(info.converged))
        if info.converged:
            assert relative_error(to_real(x), expected) < 0.1
        else:
            assert "float32 rounding" in str(caught[0].message)
    assert outcomes[0] and not outcomes[-1]

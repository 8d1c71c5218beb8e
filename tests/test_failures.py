"""Invalid input raises an error that names its cause, and non-convergence warns."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
import pytest
from jax.scipy.sparse.linalg import bicgstab, gmres

import netket_otf_sr as otf
from tests.checks import SHIFT, cg, mark_slow
from tests.models import MODES, Case, L, act, rbm, rbm_shapes, real
from tests.reference import draw_samples, make_state, random_like, to_real


@pytest.fixture(scope="module")
def state():
    return MODES["mixed"].state()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"holomorphic": True}, nk.errors.IllegalHolomorphicDeclarationForRealParametersError, ""),
        ({"method": "qr"}, ValueError, "method must be one of auto, cg, single_cg, sample_space"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be a positive integer"),
        ({"memory_limit": "1GB"}, ValueError, "memory_limit must be a positive number of bytes"),
        ({"memory_limit": [1]}, ValueError, "memory_limit must be a positive number of bytes"),
        ({"diag_shift": 1j}, ValueError, "diag_shift must be real"),
        ({"diag_shift": "0.1"}, TypeError, "diag_shift must be a number"),
        ({"diag_shift": {"w": 0.1}}, ValueError, "diag_shift has the structure"),
        ({"diagshift": 0.1}, TypeError, "diagshift"),
    ],
)
def test_bad_options(state, options, error, message):
    with pytest.raises(error, match=message or None):
        otf.QGTOnTheFly(state, **options)


def test_false_holomorphy_is_rejected():
    with pytest.raises(ValueError, match="not holomorphic"):
        otf.QGTOnTheFly(MODES["non-holomorphic"].state(), holomorphic=True)


def test_bad_vectors(state):
    operator, valid = otf.QGTOnTheFly(state), state.parameters
    with pytest.raises(ValueError, match="vector has the structure"):
        operator @ {"w": valid["w"]}
    with pytest.raises(ValueError, match=r"w has shape \(4, 6\), but .* \(6, 4\)"):
        operator @ (valid | {"w": valid["w"].T})
    with pytest.raises(ValueError, match=r"shape \(43,\), got \(5,\)"):
        operator.solve(cg(), jnp.ones(5))
    for vector in (valid | {"w": 1j * valid["w"]}, 1j * jnp.ones(43)):
        with pytest.raises(nk.errors.RealQGTComplexDomainError):
            operator @ vector


@pytest.mark.parametrize("solver", [cg(), bicgstab, nk.optimizer.solver.pinv_smooth])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_input_is_named_in_the_error(solver, bad, real_state):
    state, valid = real_state
    state.parameters = valid
    draw_samples(state, 0)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    non_finite = valid | {"a": valid["a"].at[0].set(bad)}
    with pytest.raises(FloatingPointError, match=r"right-hand side \(the gradient\) for a"):
        operator.solve(solver, non_finite)
    with pytest.raises(FloatingPointError, match="x0 for a"):
        operator.solve(solver, valid, x0=non_finite)
    with pytest.raises(FloatingPointError, match="diag_shift"):
        (operator + bad).solve(solver, valid)

    state.parameters = non_finite  # No derivative depends on this one.
    draw_samples(state, 0)
    with pytest.raises(FloatingPointError, match="parameter a"):
        otf.QGTOnTheFly(state, diag_shift=SHIFT).solve(solver, valid)


@pytest.fixture(scope="module")
def real_state():
    state = MODES["real"].state()
    return state, state.parameters


@pytest.mark.parametrize("solver", [cg(), bicgstab], ids=["ours", "another"])
def test_nan_under_jit_gives_nan(solver):
    state = MODES["real"].state()
    valid = state.parameters
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    state.parameters = non_finite = valid | {"a": valid["a"].at[0].set(jnp.nan)}
    draw_samples(state, 0)
    solve = jax.jit(lambda s, y: s.solve(solver, y))
    zero = jax.tree.map(jnp.zeros_like, valid)
    for case in (
        (operator, non_finite),
        (operator + np.nan, zero),
        (otf.QGTOnTheFly(state), valid),
    ):
        x, info = solve(*case)
        assert np.isnan(to_real(x)).all()
        assert info is None or not info.converged


def test_driver_stops_before_a_parameter_changes():
    def model(p, x):
        return act(x @ p["w"]) + jnp.sqrt(p["s"]) * x[:, 0]

    state = make_state(model, {"w": random_like(real(L, 3), scale=0.3), "s": jnp.zeros(())})
    before = to_real(state.parameters)
    hamiltonian = nk.operator.Ising(state.hilbert, nk.graph.Chain(L), h=1.0)
    sr = nk.optimizer.SR(qgt=otf.QGTOnTheFly)
    driver = nk.driver.VMC(hamiltonian, optax.sgd(0.1), variational_state=state, preconditioner=sr)
    with pytest.raises(FloatingPointError, match="derivative of log ψ by s"):
        driver.run(1, show_progress=False)
    np.testing.assert_array_equal(to_real(state.parameters), before)


@pytest.mark.parametrize(
    "method", ["cg", mark_slow("single_cg"), "sample_space", mark_slow("parameter_space")]
)
def test_non_convergence_warns(method, singular_problem):
    state, b = singular_problem
    operator = otf.QGTOnTheFly(state, method=method)
    unlimited_cg = cg(tol=1e-10, maxiter=10**12)
    for shift, solver, remedy in (
        (1e-4, cg(tol=1e-14, maxiter=1), "after 1 iterations, short of tol=1e-14. Raise maxiter"),
        (0.0, unlimited_cg, "singular, indefinite"),
        (-0.1, unlimited_cg, "singular, indefinite"),
    ):
        with pytest.warns(RuntimeWarning, match=rf"residual of \d\.\de.\d\d .*{remedy}") as caught:
            x, info = operator.replace(diag_shift=shift).solve(solver, b)
        assert not info.converged
        assert info.iterations < 2000
        assert np.isfinite(to_real(x)).all()
        assert caught[0].filename == __file__


@pytest.fixture(scope="module")
def singular_problem():
    state = MODES["real"].state(n_samples=12)
    return state, random_like(state.parameters)


def test_shift_below_single_precision_warns():
    state = Case(rbm, rbm_shapes(real, dtype=np.float32)).state(n_samples=12)
    operator, b = otf.QGTOnTheFly(state), random_like(state.parameters)
    assert (operator + 1e-2).solve(cg(), b)[1].converged
    with pytest.warns(RuntimeWarning, match="diag_shift"):
        assert not (operator + 1e-9).solve(cg(), b)[1].converged


def test_other_solvers_do_not_fail_silently(singular_problem):
    state, b = singular_problem
    operator = otf.QGTOnTheFly(state)
    with pytest.raises(FloatingPointError, match="solver returned NaN or inf for a finite system"):
        operator.solve(nk.optimizer.solver.cholesky, b)
    with pytest.warns(RuntimeWarning, match="residual of .* short of tol=1e-05. Raise maxiter"):
        (operator + 1e-3).solve(gmres, b, restart=2, maxiter=1)


def test_huge_matrix_is_rejected_before_it_is_built():
    state = Case(lambda p, x: act(x @ p["w"] / 99), {"w": real(L, 100_000)}).state(n_samples=4)
    with pytest.raises(MemoryError, match="dense QGT is 600,000 × 600,000"):
        otf.QGTOnTheFly(state).to_dense()


def test_model_must_give_one_value_per_sample():
    with pytest.raises(ValueError, match=r"one value per sample, but gave the shape \(40, 3\)"):
        otf.QGTOnTheFly(Case(lambda p, x: x @ p["w"], {"w": real(L, 3)}).state())


def test_zero_amplitude_with_nonzero_derivative_raises():
    hilbert = nk.hilbert.SpinOrbitalFermions(4, n_fermions=2)
    state = nk.vqs.FullSumState(hilbert, nk.models.Slater2nd(hilbert), seed=0)
    state.parameters = jax.tree.map(lambda _: jnp.eye(4, 2), state.parameters)
    with pytest.raises(ValueError, match="zero, up to rounding, on configurations where its"):
        otf.QGTOnTheFly(state)
    np.testing.assert_array_equal(to_real(state.parameters), np.eye(4, 2).ravel())

    # Two rows that are parallel only up to rounding give no exact zero.
    nearly_parallel = np.array([[0.3, 0.7], [0.3, 0.7 + 1e-15], [1, 0], [0, 1]])
    state.parameters = jax.tree.map(lambda _: jnp.asarray(nearly_parallel), state.parameters)
    assert state.probability_distribution().all()
    with pytest.raises(ValueError, match="zero, up to rounding"):
        otf.QGTOnTheFly(state)

    state.parameters = jax.tree.map(lambda _: jnp.eye(4, 2), state.parameters)
    state.parameters = jax.tree.map(lambda x: x + random_like(x, scale=1e-4), state.parameters)
    # The Fubini–Study metric of k orthonormal orbitals among n has the trace k·(n − k).
    assert np.trace(otf.QGTOnTheFly(state).to_dense()) == pytest.approx(4, rel=1e-2)


def test_singular_solve_of_constants_inside_jit_warns(singular_problem):
    state, b = singular_problem
    operator = otf.QGTOnTheFly(state, method="cg")
    b = operator.config.commit_to_device(b)  # Inside jit, moving it would make it a tracer.
    with pytest.warns(RuntimeWarning, match="singular"):
        assert not jax.jit(lambda: operator.solve(cg(), b)[1].converged)()

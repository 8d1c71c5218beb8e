"""Singular, badly scaled and degenerate systems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import netket_otf_sr as otf
from tests.checks import SHIFT, cg, check_product, check_solve, mark_slow, mark_slow_except
from tests.models import MODES, Case, rbm, rbm_shapes, real
from tests.reference import (
    add_shift,
    compute_dense_qgt,
    from_real,
    make_state,
    random_like,
    relative_error,
    solve_minimum_norm,
    to_real,
)

METHODS = ["auto", "cg", "single_cg", "sample_space", "parameter_space", "general"]


@pytest.fixture(scope="module")
def problem():
    """S is singular, with 12 samples for 86 coordinates."""
    state = MODES["non-holomorphic"].state(n_samples=12)
    return state, compute_dense_qgt(state), random_like(state.parameters)


@pytest.mark.parametrize("method", mark_slow_except(METHODS, "cg", "sample_space"))
def test_singular_systems(problem, method):
    state, matrix, b = problem
    operator = otf.QGTOnTheFly(state, method=method)
    in_range = matrix @ to_real(b)
    for shift in (0.0, 1e-8):
        x, info = (operator + shift).solve(cg(tol=1e-12), from_real(in_range, b))
        assert info.converged
        assert relative_error(to_real(x), solve_minimum_norm(matrix, in_range, shift)) < 1e-6

        x, _ = (operator + shift).solve(cg(), from_real(in_range, b))
        assert relative_error(solve_minimum_norm(matrix, matrix @ to_real(x)), to_real(x)) < 1e-3

    x, info = (operator + 1e-8).solve(cg(), b)
    assert info.converged
    assert relative_error(to_real(x), np.linalg.solve(add_shift(matrix, 1e-8), to_real(b))) < 1e-4

    with pytest.warns(RuntimeWarning, match="singular"):
        x, info = operator.solve(cg(tol=1e-8), b)
    assert not info.converged
    assert relative_error(to_real(x), solve_minimum_norm(matrix, to_real(b))) < 1e-4

    expected = np.linalg.solve(add_shift(matrix, SHIFT), to_real(b))
    for factor in (1e-200, 1e-30, 1e30, 1e200):
        x, _ = (operator + SHIFT).solve(cg(tol=1e-12), jax.tree.map(lambda y, f=factor: f * y, b))
        assert relative_error(to_real(x) / factor, expected) < 1e-9

    x, info = operator.solve(cg(), jax.tree.map(jnp.zeros_like, b), x0=b)
    assert info.converged
    assert not to_real(x).any()


@pytest.mark.parametrize("method", ["auto", "sample_space"])
def test_single_precision(method):
    state = Case(rbm, rbm_shapes(real, dtype=np.float32)).state(n_samples=8)
    operator, matrix = otf.QGTOnTheFly(state, method=method), compute_dense_qgt(state)
    b = matrix @ to_real(random_like(state.parameters))
    for factor in (1, 1e-30, 1e30):
        x, _ = operator.solve(cg(), from_real(factor * b, state.parameters))
        assert relative_error(to_real(x) / factor, np.linalg.pinv(matrix, 1e-6) @ b) < 1e-2


@pytest.mark.parametrize(
    ("n_samples", "method"),
    [
        (1, "auto"),
        (37, "sample_space"),
        *(mark_slow(1, method) for method in ("sample_space", "parameter_space", "general")),
        *(mark_slow(37, method) for method in ("auto", "single_cg", "parameter_space")),
    ],
)
@pytest.mark.slow
def test_single_or_identical_samples(n_samples, method):
    state = MODES["mixed"].state(n_samples=n_samples)
    check_solve(otf.QGTOnTheFly(state, diag_shift=SHIFT, method=method), state)

    state._samples = jnp.broadcast_to(state.samples[:, :1], state.samples.shape)
    operator, b = otf.QGTOnTheFly(state, method=method), random_like(state.parameters)
    for shift in (SHIFT, 1e-8):
        x, _ = (operator + shift).solve(cg(), b)
        assert relative_error(to_real(x), to_real(b) / shift) < 1e-5
    assert not operator.diagonal().any()
    with pytest.warns(RuntimeWarning, match="singular"):
        operator.solve(cg(), b)


@pytest.mark.parametrize("options", [{}, {"centered": False}, {"method": "general"}], ids=str)
def test_large_mean_gradient(options):
    parameters = random_like(rbm_shapes(real), scale=0.4)

    def model_with_offset(p, x):
        return rbm(p, x) + 1e6 * sum(leaf.sum() for leaf in p.values())

    state, matrix = (
        make_state(model_with_offset, parameters),
        compute_dense_qgt(make_state(rbm, parameters)),
    )
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, **options)
    check_product(operator, state, add_shift(matrix, SHIFT), 1e-8)
    check_solve(operator, state, add_shift(matrix, SHIFT), 1e-7)
    np.testing.assert_allclose(operator.diagonal(), np.diag(matrix) + SHIFT, rtol=1e-8)


@pytest.mark.parametrize(
    "method", mark_slow_except(["auto", "single_cg", "sample_space"], "sample_space")
)
def test_large_mean_inside_a_factored_layer(method):
    def model(p, x, mean):
        return ((x + mean["of inputs"]) @ p["w"]).sum(-1) + rbm(p | {"w": p["v"]}, x)

    parameters = random_like(rbm_shapes(real) | {"v": real(6, 4)}, scale=0.4)
    centered, state = (
        make_state(model, parameters, model_state={"mean": {"of inputs": jnp.asarray(mean)}})
        for mean in (0.0, 1e6)
    )
    matrix = add_shift(compute_dense_qgt(centered), SHIFT)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, method=method)
    assert otf.explain(state, method=method).parameters[-1].path == "factored"
    check_solve(operator, state, matrix, 1e-7)
    np.testing.assert_allclose(operator.diagonal(), np.diag(matrix), rtol=1e-8)

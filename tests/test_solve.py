"""Each method meets the stopping rule, and reports convergence only when it does."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import netket_otf_sr as otf
from netket_otf_sr._solve.stage import Method, Stage
from tests.checks import SHIFT, cg, check_solve, mark_slow, mark_slow_pairs_except
from tests.internals import TILED, compile_solve, create_tiled_stage, with_stages
from tests.models import MODES, UNUSUAL, Case, L, act, real
from tests.reference import (
    add_shift,
    compute_dense_qgt,
    from_real,
    random_like,
    relative_error,
    to_real,
)

CHOLESKY_METHODS = [Method.SAMPLE_SPACE, Method.PARAMETER_SPACE]
CASES = MODES | {k: UNUSUAL[k] for k in ("tied", "over positions", "quadratic form")}
CASES["unused leaves"] = UNUSUAL["unused, scalar and empty leaves"]


@pytest.fixture(scope="module")
def problem():
    state = MODES["non-holomorphic"].state(n_samples=12)
    return state, compute_dense_qgt(state), random_like(state.parameters)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("real to complex", Method.SINGLE_CG),
        *(mark_slow(name, Method.SINGLE_CG) for name in ("real", "holomorphic", "mixed", "tied")),
        *mark_slow_pairs_except(
            CASES,
            CHOLESKY_METHODS,
            ("holomorphic", Method.SAMPLE_SPACE),
            ("modulus and phase", Method.SAMPLE_SPACE),
            ("mixed", Method.PARAMETER_SPACE),
        ),
    ],
    ids=str,
)
def test_method_finishes_without_fallback(name, method):
    state = CASES[name].state(n_samples=301)
    matrix = compute_dense_qgt(state)
    shift = np.trace(matrix) * (1e-4 if method in CHOLESKY_METHODS else 1e-2)
    operator = otf.QGTOnTheFly(state, diag_shift=shift, method=method.name.lower(), hardware=TILED)
    info = check_solve(operator, state, add_shift(matrix, shift), tol=1e-10)
    assert info.method == method.value
    if method in CHOLESKY_METHODS:
        assert info.iterations <= 6


@pytest.mark.slow
def test_float32_stage_reserves_iterations_for_the_fallback(problem):
    state = MODES["signed"].state(n_samples=301)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    assert (
        check_solve(with_stages(operator, Stage(Method.SINGLE_CG)), state, tol=1e-9).method == "CG"
    )

    state, _, b = problem
    stages = Stage(Method.SINGLE_CG, iteration_budget=1e4), create_tiled_stage(Method.SAMPLE_SPACE)
    operator = with_stages(otf.QGTOnTheFly(state, diag_shift=SHIFT), *stages)
    assert operator.solve(cg(maxiter=10), b)[1].converged


@pytest.mark.parametrize("method", CHOLESKY_METHODS, ids=lambda m: m.name)
def test_per_parameter_shift(method):
    state = MODES["mixed"].state()
    shift = jax.tree.map(lambda x: SHIFT * np.exp(x.real / 3), random_like(state.parameters, 5))
    coordinate_shifts = jax.tree.map(
        lambda d, x: d * (1 + 1j) if np.iscomplexobj(x) else d, shift, state.parameters
    )
    operator = otf.QGTOnTheFly(state, diag_shift=shift, method=method.name.lower())
    info = check_solve(
        operator, state, add_shift(compute_dense_qgt(state), to_real(coordinate_shifts))
    )
    assert info.method == method.value
    assert info.iterations <= (40 if method is Method.SAMPLE_SPACE else 8)


def test_cg_falls_back_to_cholesky_only_when_slow(problem):
    state, matrix, b = problem
    stages = Stage(Method.SINGLE_CG, iteration_budget=15), create_tiled_stage(Method.SAMPLE_SPACE)
    operator = with_stages(otf.QGTOnTheFly(state), *stages)
    for shift, method in ((100.0, Method.SINGLE_CG), (1e-3, Method.SAMPLE_SPACE)):
        x, info = operator.replace(diag_shift=shift).solve(cg(), b)
        assert info.method == method.value
        assert relative_error(add_shift(matrix, shift) @ to_real(x), to_real(b)) <= 1e-5


def test_stopping_rule_and_info(problem):
    state, matrix, b = problem
    matrix, rhs = add_shift(matrix, SHIFT), to_real(b)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, method="cg")
    iterations = []
    for solver, rtol in (
        (cg(tol=0, atol=0.1), 0.1 / np.linalg.norm(rhs)),
        (jax.scipy.sparse.linalg.cg, 1e-5),
        (cg(tol=1e-11), 1e-11),
    ):
        x, info = operator.solve(solver, b)
        assert info.converged
        assert info.residual <= rtol
        assert info.residual == pytest.approx(relative_error(matrix @ to_real(x), rhs), abs=1e-13)
        iterations.append(info.iterations)
    assert iterations[0] < iterations[1] <= iterations[2]
    assert operator.solve(cg(), b, x0=x)[1].iterations == 0

    with pytest.warns(RuntimeWarning, match="after 3 iterations.*Raise maxiter"):
        _, info = operator.solve(cg(maxiter=3), b)
    assert not info.converged
    with pytest.warns(RuntimeWarning, match="short of tol=0"):
        assert operator.solve(cg(tol=0), b)[1].residual < 1e-12
    for shift in (0.0, -0.1):
        with pytest.warns(RuntimeWarning, match="singular, indefinite"):
            assert not operator.replace(diag_shift=shift).solve(cg(maxiter=9999), b)[1].converged


def test_solve_is_differentiable(problem):
    state, matrix, b = problem
    operator, inverse = otf.QGTOnTheFly(state), np.linalg.inv(add_shift(matrix, SHIFT))

    def loss(rhs, shift):
        x, _ = operator.replace(diag_shift=shift).solve(cg(tol=1e-12), from_real(rhs, b))
        return sum(jnp.sum(abs(leaf) ** 2) for leaf in x.values()) / 2

    rhs_gradient, shift_gradient = jax.jit(jax.grad(loss, (0, 1)))(to_real(b), SHIFT)
    x = inverse @ to_real(b)
    assert relative_error(rhs_gradient, inverse @ x) < 1e-9
    assert shift_gradient == pytest.approx(-x @ inverse @ x, rel=1e-9)


@pytest.mark.slow
def test_reorthogonalization_saves_iterations():
    state = MODES["deep holomorphic"].state(n_samples=301)
    matrix = compute_dense_qgt(state)
    shift = np.trace(matrix) * 1e-6
    operator = otf.QGTOnTheFly(state, diag_shift=shift)
    plain, reorthogonalized = (
        check_solve(with_stages(operator, stage), state, add_shift(matrix, shift), 1e-8)
        for stage in (Stage(Method.SINGLE_CG, reorthogonalization_count=n) for n in (0, 128))
    )
    assert reorthogonalized.iterations < 0.7 * plain.iterations


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_long_rows_are_in_bfloat16_only_on_a_processor_that_has_it(has_bfloat16):
    hardware = replace(TILED, bfloat16_cost_ratio=0.5 if has_bfloat16 else 1.3)
    state = Case(lambda p, x: act(x @ p["w"]) / 20, {"w": real(L, 350)}).state()
    operator = otf.QGTJacobian(state, diag_shift=SHIFT, method="sample_space", hardware=hardware)
    program = compile_solve(operator, state.parameters).as_text()
    assert ("bf16" in program) == has_bfloat16
    info = check_solve(operator, state, tol=1e-9)
    assert info.method == Method.SAMPLE_SPACE.value
    assert info.iterations <= 10

"""`QGTJacobian`: its rows, its modes and the imaginary part."""

from functools import partial

import jax
import netket as nk
import numpy as np
import pytest

import netket_otf_sr as otf
from tests.checks import SHIFT, cg, check_diagonal, check_product, check_solve, mark_slow_except
from tests.models import MODES, UNUSUAL, Case, L, act, cplx, real
from tests.reference import (
    add_shift,
    compute_dense_qgt,
    compute_dense_rows,
    random_like,
    relative_error,
    to_real,
)

CASES = {k: MODES[k] for k in ("real", "holomorphic", "complex to real", "mixed", "pure phase")}
CASES |= {k: UNUSUAL[k] for k in ("scan", "embedding", "attention", "masked")}
CASES["one weight from both kinds of leaf"] = Case(
    lambda p, x: act(x @ (p["w"] * p["g"])), {"w": real(L, 3), "g": cplx(3)}
)


def compute_imaginary_part(state):
    u, v = compute_dense_rows(state)
    return u.T @ v - v.T @ u


@pytest.mark.parametrize("name", mark_slow_except(CASES, "holomorphic", "mixed", "pure phase"))
def test_stores_rows_and_gives_both_parts(name):
    state = CASES[name].state()
    operator = otf.QGTJacobian(state, diag_shift=SHIFT, mode="complex")
    assert {type(source).__name__ for source in operator.jacobian.sources} == {"Stored"}
    check_solve(operator, state, tol=1e-10)

    rows = jax.device_get(operator.rows())
    actual = [
        [to_real(jax.tree.map(lambda x, i=(n, c): x[i], rows)) for n in range(40)] for c in (0, 1)
    ]
    assert relative_error(actual, compute_dense_rows(state)) < 1e-10

    imaginary, matrix = operator.to_imag_part(), add_shift(compute_imaginary_part(state), SHIFT)
    check_product(imaginary, state, matrix)
    assert relative_error(imaginary.to_dense(), matrix) < 1e-10


def test_model_without_per_sample_gradients_is_exact():
    state = UNUSUAL["mixes samples"].state()
    check_product(otf.QGTJacobian(state, diag_shift=SHIFT), state)


@pytest.mark.parametrize("mode", ["real", "complex", "holomorphic", "imag"])
def test_modes_match_netket(mode):
    state = MODES["holomorphic" if mode == "holomorphic" else "non-holomorphic"].state()
    options = {"mode": mode, "diag_shift": SHIFT, "diag_scale": 0.1}
    ours = otf.QGTJacobian(**options)(state)
    reference = nk.optimizer.qgt.QGTJacobianDense(state, **options)
    assert ours.mode == mode
    assert relative_error(ours.to_dense(), reference.to_dense()) < 1e-10
    check_diagonal(ours, reference.to_dense())
    v = random_like(state.parameters)
    assert relative_error(to_real(ours @ v), to_real(reference @ v)) < 1e-10


def test_real_mode_drops_the_phase():
    state = MODES["modulus and phase"].state()
    u, _ = compute_dense_rows(state)
    operator = otf.QGTJacobian(
        state,
        diag_shift=SHIFT,
        mode=nk.jax.jacobian_default_mode(lambda p, x: x.sum(-1), {}, {}, np.ones((2, 2))),
    )
    check_solve(operator, state, add_shift(u.T @ u, SHIFT))
    with pytest.raises(ValueError, match="to_imag_part does not apply in mode 'real'"):
        operator.to_imag_part()


@pytest.mark.parametrize(
    "solver",
    [
        cg(tol=1e-10),
        nk.optimizer.solver.cholesky,
        partial(jax.scipy.sparse.linalg.bicgstab, tol=1e-12),
    ],
    ids=["ours", "cholesky", "bicgstab"],
)
def test_solves_with_the_imaginary_part(solver):
    state = MODES["real to complex"].state()
    operator, b = (
        otf.QGTJacobian(state, mode="imag", diag_shift=SHIFT),
        random_like(state.parameters),
    )
    expected = np.linalg.solve(add_shift(compute_imaginary_part(state), SHIFT), to_real(b))
    assert relative_error(to_real(operator.solve(solver, b)[0]), expected) < 1e-8
    check_product(operator.to_real_part(), state, add_shift(compute_dense_qgt(state), SHIFT))


def test_solve_with_the_imaginary_part_is_differentiable():
    state = MODES["real to complex"].state()
    operator, b = (
        otf.QGTJacobian(state, mode="imag", diag_shift=SHIFT),
        random_like(state.parameters),
    )
    actual = jax.grad(lambda y: operator.solve(cg(tol=1e-10), y)[0]["b"][0])(b)
    assert (
        relative_error(
            to_real(actual), np.linalg.inv(add_shift(compute_imaginary_part(state), SHIFT))[0]
        )
        < 1e-8
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "imaginary"}, ValueError, "mode must be real, complex, holomorphic or imag"),
        ({"mode": "real", "holomorphic": True}, ValueError, "contradicts holomorphic=True"),
        ({"mode": "holomorphic"}, ValueError, "log ψ is not holomorphic"),
        ({"memory_limit": 20_000}, MemoryError, "the minimum is"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        otf.QGTJacobian(MODES["non-holomorphic"].state(), **options)

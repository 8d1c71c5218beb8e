"""Solvers other than SR's default are called as given, on a system that they can solve."""

from functools import cache, partial

import jax
import netket as nk
import numpy as np
import pytest
from jax.scipy.sparse.linalg import bicgstab, gmres

import netket_otf_sr as otf
from tests.checks import SHIFT, cg, get_dtypes, mark_slow, mark_slow_pairs_except
from tests.models import MODES
from tests.reference import add_shift, compute_dense_qgt, random_like, relative_error, to_real

NETKET = nk.optimizer.solver
SOLVERS = {
    name: getattr(NETKET, name)
    for name in dir(NETKET)
    # The distributed ones need CUDA.
    if not name.startswith(("_", "nan_fallback")) and "distributed" not in name
} | {
    "nan_fallback": NETKET.nan_fallback(NETKET.cholesky, NETKET.pinv),
    "gmres": partial(gmres, tol=1e-12, restart=90),
    "bicgstab": partial(bicgstab, tol=1e-12),
    "cg with M": cg(tol=1e-12, M=lambda v: jax.tree.map(lambda x: 2 * x, v)),
}
KINDS = {"real": "real", "declared": "holomorphic"} | {k: k for k in ("non-holomorphic", "mixed")}


@cache
def get_problem(kind):
    state = MODES[KINDS[kind]].state()
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, holomorphic=kind == "declared")
    b = random_like(state.parameters)
    return operator, b, np.linalg.solve(add_shift(compute_dense_qgt(state), SHIFT), to_real(b))


REPRESENTATIVE_SOLVERS = "cholesky", "gmres", "cg with M"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("non-holomorphic", name) for name in REPRESENTATIVE_SOLVERS),
        *(mark_slow("non-holomorphic", x) for x in SOLVERS if x not in REPRESENTATIVE_SOLVERS),
        *mark_slow_pairs_except(["real", "declared", "mixed"], REPRESENTATIVE_SOLVERS),
    ],
)
def test_every_solver(kind, name):
    operator, b, expected = get_problem(kind)
    x, _ = operator.solve(SOLVERS[name], b)
    assert get_dtypes(x) == get_dtypes(b)
    assert relative_error(to_real(x), expected) < 1e-8


@pytest.mark.parametrize("name", ["gmres", "bicgstab"])
def test_right_hand_side_of_any_magnitude(name):
    operator, b, expected = get_problem("non-holomorphic")
    for factor in (1e-30, 1e30):
        x, _ = operator.solve(SOLVERS[name], jax.tree.map(lambda y, f=factor: f * y, b))
        assert relative_error(to_real(x) / factor, expected) < 1e-8


@pytest.mark.parametrize("kind", ["real", "declared"])
def test_solvers_receive_pytrees_when_s_is_linear(kind):
    operator, b, expected = get_problem(kind)
    by_leaf = cg(tol=1e-12, M=lambda v: v | {"w": v["w"] / 2})
    for solver in (by_leaf, NETKET.cholesky):
        assert relative_error(to_real(operator.solve(solver, b)[0]), expected) < 1e-9


def test_custom_solver_is_called_unchanged():
    operator, b, _ = get_problem("non-holomorphic")

    def average(operator, y, x0=None):
        return (y + x0) / 2, {"size": y.size, "status": "guessed", "first": y[0], "more": None}

    x, info = operator.solve(average, b, x0=jax.tree.map(lambda y: 3 * y, b))
    assert info == {"size": 86, "status": "guessed", "first": to_real(b)[0], "more": None}
    assert type(info["size"]) is int
    np.testing.assert_allclose(to_real(x), 2 * to_real(b), rtol=1e-15)

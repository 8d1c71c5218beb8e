"""`diag_scale`: the shift that is proportional to the diagonal of S."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
import pytest

import netket_otf_sr as otf
from tests.checks import (
    SHIFT,
    cg,
    check_diagonal,
    check_product,
    check_solve,
    mark_slow,
    mark_slow_except,
)
from tests.models import MODES, rbm, rbm_shapes, real
from tests.reference import (
    add_shift,
    compute_dense_qgt,
    make_state,
    random_like,
    relative_error,
    to_real,
)


def regularize(matrix, shift, scale):
    return add_shift(matrix, shift + scale * np.diag(matrix))


@pytest.mark.parametrize(
    "name", mark_slow_except(["holomorphic", "complex to real", "signed", "mixed"], "mixed")
)
def test_diag_scale_is_per_real_coordinate_after_adding_a_shift(name):
    state = MODES[name].state()
    matrix = regularize(compute_dense_qgt(state), SHIFT, 0.1)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT / 4, diag_scale=0.1, chunk_size=16)
    operator += 3 * SHIFT / 4
    check_solve(operator, state, matrix)
    check_diagonal(operator, matrix)
    assert relative_error(operator.to_dense(), matrix) < 1e-10


def test_replace_sets_and_clears_diag_scale():
    state = MODES["real"].state()
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT).replace(diag_scale=1)
    check_product(operator, state, regularize(compute_dense_qgt(state), SHIFT, 1))
    check_product(operator.replace(diag_scale=None), state)


@pytest.mark.parametrize("qgt", [otf.QGTOnTheFly, mark_slow(otf.QGTJacobian)])
def test_schedule_down_to_zero(qgt):
    state, schedule = MODES["real"].state(), optax.linear_schedule(0.1, 0.0, 2)
    matrix, gradient = compute_dense_qgt(state), random_like(state.parameters)
    sr = nk.optimizer.SR(qgt, cg(tol=1e-10), diag_shift=SHIFT, diag_scale=schedule)
    for step in range(3):
        expected = np.linalg.solve(regularize(matrix, SHIFT, schedule(step)), to_real(gradient))
        assert relative_error(to_real(sr(state, gradient, step)), expected) < 1e-7


@pytest.mark.parametrize(
    "method", ["cg", mark_slow("single_cg"), "sample_space", mark_slow("parameter_space")]
)
def test_update_is_invariant_under_parameter_scaling(method):
    """At the default tolerance, and beside a parameter that only changes the norm of ψ."""
    units = {"w": 1e6, "b": 1.0, "a": 1e-6, "norm": 1.0}
    parameters = random_like(rbm_shapes(real) | {"norm": real()}, scale=0.4)
    gradient = random_like(parameters, 7) | {"norm": jnp.asarray(1e-17)}

    def rescale(tree, power):
        return jax.tree.map(lambda x, unit: x * unit**power, tree, units)

    state = make_state(
        lambda p, x: rbm(rescale(p, 1), x) + p["norm"] / 3, rescale(parameters, -1), n_samples=30
    )
    x, info = otf.QGTJacobian(state, diag_scale=0.01, method=method).solve(
        cg(), rescale(gradient, 1)
    )
    matrix = regularize(compute_dense_qgt(make_state(rbm, parameters, n_samples=30)), 0, 0.01)
    assert info.converged
    assert relative_error(to_real(rescale(x, 1)), np.linalg.pinv(matrix) @ to_real(gradient)) < 1e-4

"""Every mode, on both paths, against the dense reference."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

import netket_otf_sr as otf
from netket_otf_sr._solve.stage import Method
from tests.checks import (
    SHIFT,
    cg,
    check_diagonal,
    check_product,
    check_solve,
    get_dtypes,
    get_paths,
    mark_slow,
    mark_slow_except,
)
from tests.internals import with_general_path
from tests.models import MODES, UNUSUAL, Case, act, cplx, rbm, rbm_shapes, real
from tests.reference import add_shift, compute_dense_qgt, random_like, relative_error, to_real


@pytest.mark.parametrize(
    "name", mark_slow_except(MODES, "real", "holomorphic", "modulus and phase", "mixed", "signed")
)
def test_mode_matches_dense_reference(name):
    case = MODES[name]
    state = case.state()
    matrix = add_shift(compute_dense_qgt(state), SHIFT)
    assert get_paths(state).items() >= case.paths.items()
    assert "general" not in get_paths(state).values()
    assert case.mode in otf.explain(state).mode

    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    check_product(operator, state, matrix)
    check_solve(operator, state, matrix)
    assert relative_error(operator.to_dense(), matrix) < 1e-10
    check_diagonal(operator, matrix)
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT, centered=False), state, matrix)

    general = otf.QGTOnTheFly(state, diag_shift=SHIFT, method="general")
    assert set(get_paths(state, method="general").values()) == {"general"}
    check_product(general, state, matrix)
    assert relative_error(general.to_dense(), matrix) < 1e-10


@pytest.mark.parametrize("name", [mark_slow("deep holomorphic"), "mixed"])
def test_both_paths_at_once(name):
    state = MODES[name].state()
    operator = with_general_path(otf.QGTOnTheFly(state, diag_shift=SHIFT), state, {"w", "b"})
    assert [type(block).__name__ for block in operator.jacobian.blocks] == ["Factored", "General"]
    check_solve(operator, state)


@pytest.mark.parametrize(
    "shapes",
    [
        mark_slow(rbm_shapes(real, dtype=np.float32)),
        rbm_shapes(cplx, dtype=np.complex64),
        {"w": real(6, 4, dtype=np.float32), "b": real(4), "a": cplx(6, dtype=np.complex64)},
    ],
    ids=["f32", "c64", "mixed precision"],
)
def test_single_precision_leaves_keep_their_dtype(shapes):
    state = Case(rbm, shapes).state()
    matrix = add_shift(compute_dense_qgt(state), SHIFT)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    check_product(operator, state, matrix, 1e-5)

    b = random_like(state.parameters)
    x, info = operator.solve(cg(tol=1e-12), b)
    assert get_dtypes(x) == get_dtypes(b)
    assert info.converged
    assert 1e-9 < info.residual < 1e-4
    assert relative_error(matrix @ to_real(x), to_real(b)) < 1e-4


@pytest.mark.parametrize(
    "name", mark_slow_except(["scan", "embedding", "conjugate inside cond"], "scan")
)
def test_general_path_iterates_in_single_precision(name):
    state = UNUSUAL[name].state()
    shift = np.trace(compute_dense_qgt(state)) / 100
    operator = otf.QGTOnTheFly(state, diag_shift=shift, method="general")
    info = check_solve(operator, state, add_shift(compute_dense_qgt(state), shift))
    assert info.method == "single-precision CG"


def signed_sum(p, x):
    """Real up to a sign, until `gate` exceeds 5."""
    terms = jnp.log(jnp.tanh(x @ p["w"] + p["b"]) + 0j) * (1 + 1j * jax.nn.relu(p["gate"] - 5))
    return nk.jax.logsumexp_cplx(terms, axis=-1) + (x * p["a"]).sum(-1)


@pytest.mark.parametrize(
    "method", mark_slow_except(["sample_space", "parameter_space", "single_cg"], "sample_space")
)
@pytest.mark.slow
def test_negligible_phase_gradient_is_dropped_only_from_inner_iterations(method):
    state = Case(signed_sum, {**rbm_shapes(real), "gate": real()}).state()
    operator = otf.QGTOnTheFly(state, diag_shift=1.0, method=method)
    assert operator.config.plan.estimate.stages[0].modulus_only
    info = check_solve(operator, state, add_shift(compute_dense_qgt(state), 1.0), tol=1e-9)
    assert info.method == Method[method.upper()].value

    state.parameters = {**state.parameters, "gate": jnp.asarray(6.0)}
    operator = otf.QGTOnTheFly(state, diag_shift=1.0, method=method)
    check_solve(operator, state, add_shift(compute_dense_qgt(state), 1.0), tol=1e-9)


def test_small_phase_gradient_is_not_dropped():
    def model(p, x):
        return act(x @ p["w"]) + 1e-12j * act(x @ p["v"])

    state = Case(model, {"w": real(6, 4), "v": real(6, 4)}).state()
    assert not otf.QGTOnTheFly(state).config.plan.estimate.stages[0].modulus_only

"""`eigenvalues` against the dense reference, from either Gram matrix."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

import netket_otf_sr as otf
from benchmarks.models import WideMLP
from netket_otf_sr._solve import spectrum
from tests.checks import SHIFT, check_eigenvalues, mark_slow_except
from tests.internals import DENSE, TILED, get_memory_limit
from tests.models import MODES, UNUSUAL, Case, act, real
from tests.reference import (
    add_shift,
    compute_dense_qgt,
    compute_dense_rows,
    make_state,
    random_like,
)

SOME_UNUSUAL = "over positions", "convolution", "mixes samples", "unused, scalar and empty leaves"


@pytest.mark.parametrize(
    "name", mark_slow_except([*MODES, *SOME_UNUSUAL], "holomorphic", "mixed", "modulus and phase")
)
@pytest.mark.parametrize("hardware", [DENSE, TILED], ids=["dense", "tiled"])
def test_fewer_samples_than_parameters(name, hardware, monkeypatch):
    monkeypatch.setattr(spectrum, "MAX_TILE_SIZE", 16)  # Several tiles, of which the last overlaps.
    state = (MODES | UNUSUAL)[name].state(n_samples=19)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, hardware=hardware)
    check_eigenvalues(operator, add_shift(compute_dense_qgt(state), SHIFT))


@pytest.mark.parametrize("n_samples", [19, 40])
def test_complex_layout_has_each_eigenvalue_once(n_samples):
    state = MODES["holomorphic"].state(n_samples=n_samples)
    expected = np.linalg.eigvalsh(compute_dense_qgt(state))[::2]
    actual = otf.QGTOnTheFly(state, holomorphic=True).eigenvalues()
    np.testing.assert_allclose(actual, expected, atol=1e-11)


def test_shift_that_differs_between_parameters():
    state = MODES["real"].state()
    matrix = compute_dense_qgt(state)
    check_eigenvalues(
        otf.QGTOnTheFly(state, diag_scale=0.1), add_shift(matrix, np.diag(matrix) / 10)
    )


def test_weights_of_a_full_sum():
    state = nk.vqs.FullSumState(nk.hilbert.Spin(0.5, 3), nk.models.RBM(alpha=3), seed=0)
    state.parameters = random_like(state.parameters, scale=0.4)
    check_eigenvalues(otf.QGTOnTheFly(state), compute_dense_qgt(state))


def test_eigenvalues_are_accurate_with_large_means():
    case = Case(lambda p, x: ((x + 1e6) @ p["w"]).sum(-1) + act(x @ p["v"]), {})
    case.shapes = {"w": real(6, 4), "v": real(6, 4)}
    state = case.state(n_samples=19)
    expected = np.linalg.eigvalsh(compute_dense_qgt(state))
    np.testing.assert_allclose(otf.QGTOnTheFly(state).eigenvalues(), expected, atol=1e-7)


@pytest.mark.slow
def test_a_hundred_thousand_parameters():
    state = make_state(WideMLP(300), n_samples=24)
    state.parameters = random_like(state.parameters, scale=0.05)
    rows = compute_dense_rows(state).reshape(48, -1)
    actual = otf.QGTOnTheFly(state, memory_limit=2**27).eigenvalues()
    assert len(actual) == state.n_parameters > 1e5
    np.testing.assert_allclose(actual[-48:], np.linalg.eigvalsh(rows @ rows.T), atol=1e-11)
    assert actual[:-48].max() < 1e-15


def test_errors_name_their_cause():
    state = make_state(nk.models.RBM(alpha=200, param_dtype=complex), n_samples=1200)
    with pytest.raises(MemoryError, match=r"Gram matrix is 1,200 × 1,200.*fewer samples"):
        otf.QGTOnTheFly(state, memory_limit=get_memory_limit(32)).eigenvalues()
    state = MODES["real to complex"].state()
    with pytest.raises(ValueError, match="eigenvalues does not apply in mode 'imag'"):
        otf.QGTOnTheFly(state).to_imag_part().eigenvalues()
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda operator: operator.eigenvalues())(otf.QGTOnTheFly(state))
    with pytest.raises(FloatingPointError, match="diag_shift"):
        otf.QGTOnTheFly(state, diag_shift=jnp.nan).eigenvalues()

"""Both implementations of the Gram matrices, against rows from the dense reference."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

import netket_otf_sr as otf
from netket_otf_sr._gram.dense import DenseGram
from netket_otf_sr._gram.rows import count_masked_columns
from netket_otf_sr._gram.tiled import TiledGram
from netket_otf_sr._jacobian.model import U
from netket_otf_sr._linalg.hardware import GPU
from netket_otf_sr._solve.stage import Method, Stage
from netket_otf_sr._tracing.graph import Graph
from tests.checks import SHIFT, check_solve, mark_slow_except, mark_slow_pairs_except
from tests.internals import with_stages
from tests.models import MODES, Case, L, act, cplx, real
from tests.reference import add_shift, compute_dense_qgt, compute_dense_rows

FLOAT64 = np.dtype("float64")
SMALL_GPU = replace(GPU, half_rate_tile_size=1, max_contraction_size=64)
"""Splits even a small matrix into several bands, and its rows into several slices."""
GRAMS = {
    "dense": DenseGram(GPU, FLOAT64, is_exact=True),
    "dense in bands and panels": DenseGram(SMALL_GPU, FLOAT64, True, max_panel_columns=10),
    "tiled": TiledGram(SMALL_GPU, FLOAT64, True, max_tile_size=16, panel_size=1),
}


def get_reference_rows(state, mode):
    u, v = compute_dense_rows(state)
    if mode.holomorphic:
        return (u + 1j * v)[:, : u.shape[1] // 2]
    return np.concatenate([u if cotangent == U else v for cotangent in mode.cotangents])


@pytest.mark.parametrize("gram", GRAMS.values(), ids=GRAMS)
@pytest.mark.parametrize("name", mark_slow_except(MODES, "deep holomorphic", "mixed"))
def test_sample_matrix_and_its_factor(name, gram):
    state = MODES[name].state(n_samples=19)
    jacobian = otf.QGTOnTheFly(state).materialize().jacobian
    rows = get_reference_rows(state, jacobian.mode)
    expected = rows @ rows.conj().T
    y = np.random.default_rng(0).standard_normal((len(jacobian.means), 19))

    @jax.jit
    def solve(jacobian):
        matrix, _ = gram.build_sample_matrix(
            jacobian, jnp.ones(()), jacobian.cotangent_indices, False
        )
        factor = matrix.factorize(jnp.asarray(0.5), 0.1)
        x = factor.solve_upper(factor.solve_lower(y))
        return matrix, matrix.compute_trace(), x, factor.compute_squared_norm(y)

    def flatten(vector):
        return vector[0] + 1j * vector[1] if jacobian.mode.holomorphic else np.ravel(vector)

    matrix, trace, x, squared_norm = solve(jacobian)
    np.testing.assert_allclose(matrix.to_numpy(), expected, atol=1e-12)
    np.testing.assert_allclose(trace, np.trace(expected).real)
    expected += np.diag(0.5 + 0.1 * np.diag(expected))
    np.testing.assert_allclose(flatten(x), np.linalg.solve(expected, flatten(y)))
    np.testing.assert_allclose(squared_norm, flatten(y).conj() @ expected @ flatten(y))


@pytest.mark.parametrize(
    ("name", "method"),
    mark_slow_pairs_except(
        ["real", "holomorphic", "modulus and phase", "complex to real", "mixed"],
        [Method.SAMPLE_SPACE, Method.PARAMETER_SPACE],
        ("holomorphic", Method.PARAMETER_SPACE),
        ("modulus and phase", Method.SAMPLE_SPACE),
    ),
    ids=str,
)
def test_dense_float32_factor_converges_without_fallback(name, method):
    state = MODES[name].state(n_samples=41)
    matrix = compute_dense_qgt(state)
    shift = 1e-4 * np.trace(matrix)
    # Without a cost for memory traffic, dense layers enter as outer products.
    gram = DenseGram(replace(SMALL_GPU, seconds_per_byte=1e-30), np.dtype("float32"))
    operator = with_stages(otf.QGTOnTheFly(state, diag_shift=shift), Stage(method, gram))
    info = check_solve(operator, state, add_shift(matrix, shift), tol=1e-10)
    assert (info.method, info.iterations <= 6) == (method.value, True)


def test_dense_matrix_from_long_rows_in_bfloat16():
    state = Case(lambda p, x: act(x @ p["w"]) / 20, {"w": real(L, 350)}).state()
    stage = Stage(Method.SAMPLE_SPACE, DenseGram(SMALL_GPU, np.dtype("float32")))
    info = check_solve(
        with_stages(otf.QGTJacobian(state, diag_shift=SHIFT), stage), state, tol=1e-9
    )
    assert (info.method, 2 < info.iterations <= 10) == (stage.method.value, True)


def test_dense_matrix_of_many_samples_forms_no_rows_of_a_wide_layer():
    """The planner sees one sample, and the build must make the same choice for all of them."""
    hilbert = nk.hilbert.Spin(0.5, 24)
    sampler, model = nk.sampler.MetropolisLocal(hilbert), nk.models.RBM(alpha=8)
    state = nk.vqs.MCState(sampler, model, n_samples=128, seed=0)
    operator = otf.QGTOnTheFly(state, diag_shift=0.01, method="sample_space")
    assert "dense" in otf.explain(state, method="sample_space").method
    solve = jax.jit(lambda S, b: S.solve(jax.scipy.sparse.linalg.cg, b))
    graph = Graph.trace(solve, operator, state.parameters)
    assert count_largest_entries(graph) < state.n_samples * state.n_parameters // 2


def count_largest_entries(graph):
    nested = [count_largest_entries(x) for node in graph.walk() for x in node.get_bodies()]
    return max([0, *nested, *(getattr(x, "size", 0) for x in graph.types)])


MASK = np.tri(L, 8, -1)
MASKED_MODELS = {
    "real": (real, lambda w, x: act(x @ (MASK * w)), 33),
    "complex": (cplx, lambda w, x: act(x @ (w * jnp.tri(L, 8, -1))), 66),
    "two masks": (cplx, lambda w, x: act(abs(x @ (MASK * w)) + x @ (MASK[::-1] * w)), 48),
    "also unmasked": (real, lambda w, x: act(x @ (MASK * w)) * act(x @ w), 0),
}
"""The kind of the weights, the model, and its number of zero columns."""


@pytest.mark.parametrize("name", mark_slow_except(MASKED_MODELS, "complex"))
def test_sample_matrix_omits_only_masked_columns(name):
    kind, model, zero_count = MASKED_MODELS[name]
    state = Case(lambda p, x: model(p["w"], x), {"w": kind(L, 8)}).state(n_samples=19)
    jacobian = otf.QGTOnTheFly(state).materialize().jacobian
    assert count_masked_columns(jacobian.blocks) == zero_count
    rows = get_reference_rows(state, jacobian.mode)
    for gram in GRAMS.values():
        build = partial(gram.build_sample_matrix, cotangent_indices=jacobian.cotangent_indices)
        matrix, _ = jax.jit(build)(jacobian, jnp.ones(()))
        np.testing.assert_allclose(matrix.to_numpy(), rows @ rows.conj().T, atol=1e-12)

"""NetKet's contract for a QGT, and the options."""

import copy
import functools

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import netket_otf_sr as otf
from tests.checks import (
    SHIFT,
    cg,
    check_diagonal,
    check_product,
    check_solve,
    mark_slow,
    mark_slow_except,
    record_compilations,
)
from tests.models import MODES, UNUSUAL, Case, L, rbm, rbm_shapes, real
from tests.reference import (
    add_shift,
    compute_dense_qgt,
    draw_samples,
    make_state,
    random_like,
    relative_error,
    to_real,
)


@pytest.fixture(scope="module")
def state():
    return MODES["mixed"].state()


def test_factory_holds_only_the_given_options(state):
    factory = otf.QGTOnTheFly(chunk_size=8, centered=False)
    assert isinstance(factory, functools.partial)
    assert factory.keywords == {"chunk_size": 8, "centered": False}
    assert isinstance(state.quantum_geometric_tensor(factory), nk.optimizer.LinearOperator)


def test_a_used_preconditioner_can_be_copied(state):
    sr = nk.optimizer.SR(qgt=otf.QGTJacobian, diag_shift=SHIFT)
    update = sr(state, state.parameters)
    np.testing.assert_allclose(to_real(copy.deepcopy(sr)(state, state.parameters)), to_real(update))


def test_repr(state):
    assert repr(otf.QGTOnTheFly(state, diag_shift=0.5)) == (
        "QGTOnTheFly(mode='complex', n_parameters=43, n_samples=40, "
        "diag_shift=0.5, diag_scale=None)"
    )
    operator = otf.QGTJacobian(state, diag_shift=jnp.ones(43), diag_scale=0.1)
    assert repr(operator).startswith("QGTJacobian(")
    assert repr(operator).endswith("diag_shift=<per parameter>, diag_scale=0.1)")


@pytest.mark.parametrize(
    "name", mark_slow_except(["real", "holomorphic", "non-holomorphic", "mixed"], "mixed")
)
def test_flat_vectors_warm_starts_and_shifts_per_parameter(name):
    state = MODES[name].state()
    b = random_like(state.parameters)
    flat, unravel = ravel_pytree(b)
    shift = SHIFT * np.linspace(1, 3, len(flat))
    coordinate_shifts = jax.tree.map(
        lambda d, x: d.real * (1 + 1j if x.dtype.kind == "c" else 1), unravel(shift + 0 * flat), b
    )
    matrix = add_shift(compute_dense_qgt(state), to_real(coordinate_shifts))
    operator = otf.QGTOnTheFly(state, diag_shift=shift)
    assert relative_error(np.asarray(operator), matrix) < 1e-10
    assert relative_error(to_real(unravel(operator @ flat)), matrix @ to_real(b)) < 1e-10
    x, _ = operator.solve(cg(tol=1e-10), flat, x0=flat)
    assert relative_error(matrix @ to_real(unravel(x)), to_real(b)) < 1e-9
    assert operator.solve(cg(tol=1e-9), flat, x0=x)[1].iterations == 0


def test_added_shifts(state):
    operator = np.float64(SHIFT / 2) + otf.QGTOnTheFly(state, diag_shift=SHIFT / 4) + SHIFT / 4
    check_product(operator, state)
    tree = random_like(state.parameters)
    by_leaf = jax.tree.map(lambda x: jnp.asarray(SHIFT / 2, x.dtype), tree)
    check_product(operator.replace(diag_shift=by_leaf) + SHIFT / 2, state)


@pytest.mark.parametrize(
    "model", [nk.models.RBM(param_dtype=complex), mark_slow(nk.models.Jastrow())]
)
def test_declared_holomorphy_gives_the_complex_layout(model):
    state = make_state(model)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, holomorphic=True)
    size, matrix = state.n_parameters, add_shift(compute_dense_qgt(state), SHIFT)
    assert operator.mode == "holomorphic"
    assert otf.QGTOnTheFly(state).mode == "complex"
    expected = matrix[:size, :size] + 1j * matrix[size:, :size]
    assert relative_error(operator.to_dense(), expected) < 1e-10
    check_diagonal(operator, expected)
    check_solve(operator, state, matrix)


def test_dense_layout_matches_netket():
    state = MODES["non-holomorphic"].state()
    reference = nk.optimizer.qgt.QGTJacobianDense(
        state, diag_shift=SHIFT, mode="complex"
    ).to_dense()
    assert relative_error(otf.QGTOnTheFly(state, diag_shift=SHIFT).to_dense(), reference) < 1e-10


@pytest.mark.parametrize("chunk_size", [mark_slow(None), 7])
def test_full_summation_weights(chunk_size):
    model = nk.models.RBM(param_dtype=complex, kernel_init=jax.nn.initializers.normal(0.3))
    state = nk.vqs.FullSumState(nk.hilbert.Spin(0.5, L), model, seed=0)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, chunk_size=chunk_size)
    check_solve(operator, state)
    general = otf.QGTOnTheFly(state, diag_shift=SHIFT, chunk_size=chunk_size, method="general")
    check_product(general, state)


def test_zero_amplitudes_give_finite_qgt():
    def apply(variables, x, **_):
        return jnp.log((1 + x[:, 0]) * jnp.cosh(x @ variables["params"]["w"]).prod(-1))

    variables = {"params": {"w": np.asarray(random_like(real(L, 3), scale=0.3))}}
    state = nk.vqs.FullSumState(nk.hilbert.Spin(0.5, L), apply_fun=apply, variables=variables)
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)


@pytest.mark.parametrize("chunk_size", [1, 7])
def test_chunks_need_not_divide_the_samples(state, chunk_size):
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, chunk_size=chunk_size)
    check_product(operator, state)
    general = otf.QGTOnTheFly(state, diag_shift=SHIFT, chunk_size=chunk_size, method="general")
    check_product(general, state)


def test_chunks_are_rejected_only_if_the_model_mixes_samples():
    for size in (1, 8):
        with pytest.raises(ValueError, match=f"batch of 40 .* chunks of {size}, as chunk_size"):
            otf.QGTOnTheFly(UNUSUAL["mixes samples"].state(), chunk_size=size)
    state = UNUSUAL["needs a batch"].state()
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT, chunk_size=8), state)


def test_sample_space_requires_per_sample_gradients():
    with pytest.raises(ValueError, match="method='sample_space' requires per-sample gradients"):
        otf.QGTOnTheFly(UNUSUAL["mixes samples"].state(), method="sample_space")


def test_works_under_jit(state):
    b = random_like(state.parameters)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    x, info = jax.jit(lambda s, y: s.solve(cg(tol=1e-12), s @ y))(operator, b)
    assert info.converged
    assert isinstance(info.method, str)
    assert relative_error(to_real(x), to_real(b)) < 1e-9

    closed_over = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    with jax.checking_leaks():
        jax.jit(lambda v: closed_over @ v)(b)
    check_product(closed_over, state)

    fresh = Case(rbm, rbm_shapes(real)).state()  # It has no plan yet.
    v = random_like(fresh.parameters)
    product = jax.jit(lambda shift: otf.QGTOnTheFly(fresh, diag_shift=shift) @ v)(SHIFT)
    assert (
        relative_error(to_real(product), add_shift(compute_dense_qgt(fresh), SHIFT) @ to_real(v))
        < 1e-10
    )


def test_new_values_do_not_recompile():
    def model(p, x, stats):
        return rbm(p, x * stats["gain"])

    stats = {"stats": {"gain": jnp.asarray(1.0, float)}}
    state = make_state(model, random_like(rbm_shapes(real), scale=0.3), model_state=stats)
    shifts = [1e-2, 1, np.float32(0.5), jnp.asarray(0.1), np.asarray(0.3)]
    sr = nk.optimizer.SR(qgt=otf.QGTOnTheFly, diag_shift=shifts.__getitem__, solver_restart=True)
    gradient = random_like(state.parameters)
    sr(state, gradient, 0)

    for step, shift in enumerate(shifts):
        state.parameters = random_like(state.parameters, step, 0.3)
        state.model_state = {"stats": {"gain": jnp.asarray(1 + step / 5, float)}}
        draw_samples(state, step)
        with record_compilations() as compiled:
            update = sr(state, gradient, step)
            assert not compiled
            jax.jit(lambda x: x + 1)(0)
            assert compiled, "the listener must see a new function being compiled"
        matrix = add_shift(compute_dense_qgt(state), shift)
        assert relative_error(matrix @ to_real(update), to_real(gradient)) <= 1e-5


def test_explain_lists_everything():
    text = str(otf.explain(UNUSUAL["scan"].state(), diag_shift=SHIFT))
    for phrase in (
        "r          (4, 4)  complex128  stored    dense layer in a scan, 6 positions",
        "factored  dense layer",
        "mode:         ℂ → ℂ, holomorphic",
        "solve:",
        "jacobian:     held",
        "peak memory:",
    ):
        assert phrase in text

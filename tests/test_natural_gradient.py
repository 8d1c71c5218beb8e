"""Right-hand sides given as local values, importance weights, and centering within groups."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

import netket_otf_sr as otf
from tests.checks import (
    SHIFT,
    cg,
    check_diagonal,
    check_eigenvalues,
    check_product,
    check_solve,
    mark_slow_except,
    record_compilations,
)
from tests.internals import DENSE, TILED
from tests.models import MODES
from tests.reference import (
    add_shift,
    compute_dense_rows,
    make_state,
    random_like,
    relative_error,
    to_real,
)

SAMPLE_COUNT = 20


def draw_batch(seed=0, count=SAMPLE_COUNT):
    """Local values, weights of which some are zero, and labels that skip a group."""
    random = np.random.default_rng(seed)
    values = 5 + random.standard_normal(count) + 1j * random.standard_normal(count)
    weights = random.exponential(size=count) * (random.random(count) > 0.2)
    return values, weights, random.choice([0, 1, 3], count)


def center(x, weights, labels):
    """√p·(x − its group's mean), along the second axis."""
    same_group = (labels[:, None] == labels) * weights
    means = np.einsum("mn,cn...->cm...", same_group / same_group.sum(1, keepdims=True), x)
    return np.einsum("n,cn...->cn...", np.sqrt(weights / weights.sum()), x - means)


def compute_reference(state, values, weights=None, labels=None, shift=SHIFT):
    """Ĵ over real coordinates, and the natural gradient by its singular values."""
    count = len(values)
    weights = np.ones(count) if weights is None else weights
    labels = np.zeros(count) if labels is None else labels
    rows = center(compute_dense_rows(state) * count**0.5, weights, labels).reshape(2 * count, -1)
    targets = center(2 * np.stack([values.real, values.imag]), weights, labels).ravel()
    u, singular_values, vt = np.linalg.svd(rows, full_matrices=False)
    return rows, vt.T @ (singular_values / (singular_values**2 + shift) * (u.T @ targets))


def compute_update(state, values, **options):
    options = {"diag_shift": SHIFT, "solver": cg(tol=1e-11)} | options
    arguments = state._apply_fun, state.variables, state.samples, values
    return otf.compute_natural_gradient(*arguments, **options)


@pytest.mark.parametrize("name", mark_slow_except(MODES, "non-holomorphic"))
def test_update_matches_dense_reference(name):
    state, (values, weights, labels) = MODES[name].state(n_samples=SAMPLE_COUNT), draw_batch()
    update, info = compute_update(state, values, weights=weights, groups=labels)
    _, expected = compute_reference(state, values, weights, labels)
    assert info.converged
    assert relative_error(to_real(update), expected) < 1e-8

    values, weights, labels = draw_batch(seed=1)
    with record_compilations() as names:
        update, _ = compute_update(state, values, weights=weights, groups=labels % 2)
    _, expected = compute_reference(state, values, weights, labels % 2)
    assert names == []
    assert relative_error(to_real(update), expected) < 1e-8


@pytest.mark.parametrize(
    ("name", "method", "hardware"),
    [
        ("holomorphic", "sample_space", TILED),
        pytest.param("modulus and phase", "sample_space", DENSE, marks=pytest.mark.slow),
        pytest.param("non-holomorphic", "parameter_space", TILED, marks=pytest.mark.slow),
    ],
)
def test_factors_are_centered_within_groups(name, method, hardware):
    state, (values, weights, labels) = MODES[name].state(n_samples=SAMPLE_COUNT), draw_batch()
    rows, _ = compute_reference(state, values, weights, labels)
    options = {"weights": weights, "groups": labels, "method": method, "hardware": hardware}
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, **options)
    assert check_solve(operator, state, add_shift(rows.T @ rows, SHIFT)).iterations <= 5


@pytest.mark.parametrize(
    "constructor", [otf.QGTOnTheFly, pytest.param(otf.QGTJacobian, marks=pytest.mark.slow)]
)
def test_operator_with_weights_and_groups(constructor):
    state = MODES["non-holomorphic"].state(n_samples=SAMPLE_COUNT)
    values, weights, labels = draw_batch()
    rows, _ = compute_reference(state, values, weights, labels)
    matrix = add_shift(rows.T @ rows, SHIFT)
    options = {"weights": weights.reshape(state.samples.shape[:-1]), "groups": lambda _: labels}
    operator = constructor(state, diag_shift=SHIFT, **options)
    check_product(operator, state, matrix)
    check_diagonal(operator, matrix)
    check_eigenvalues(operator, matrix)
    np.testing.assert_allclose(operator.to_dense(), matrix, atol=1e-12)


def test_replicas_are_centered_separately():
    state = MODES["real"].state(n_samples=SAMPLE_COUNT)
    state.n_replicas = 2
    labels = np.arange(2).repeat(SAMPLE_COUNT // 2)
    rows, _ = compute_reference(state, draw_batch()[0], labels=labels)
    check_product(otf.QGTOnTheFly(state), state, rows.T @ rows)


def test_weights_multiply_the_probabilities_of_a_full_sum():
    state = nk.vqs.FullSumState(nk.hilbert.Spin(0.5, 3), nk.models.Jastrow(param_dtype=float))
    state.parameters = random_like(state.parameters, scale=0.3)
    operator = otf.QGTOnTheFly(state, weights=1 / state.probability_distribution())
    np.testing.assert_allclose(operator.to_dense(), np.eye(3), atol=1e-12)


def test_samples_of_zero_weight_may_be_nodes():
    def apply(variables, x):
        return jnp.log(x @ variables["params"]["w"])

    variables, samples = {"params": {"w": jnp.ones(2)}}, np.array([[1.0, 0], [0, 1], [1, -1]])
    update, _ = otf.compute_natural_gradient(
        apply, variables, samples, [1, 0, np.nan], weights=[1, 1, 0], diag_shift=0.5
    )
    np.testing.assert_allclose(update["w"], [0.5, -0.5])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": np.linspace(-1, 1, 20)}, ValueError, "non-negative.* from -1.0 to 1.0"),
        ({"weights": np.full(20, np.nan)}, ValueError, "weights must be finite"),
        ({"weights": np.full(20, np.inf)}, ValueError, "weights must be finite"),
        ({"weights": np.zeros(20)}, ValueError, "not all zero"),
        ({"weights": np.ones(19)}, ValueError, r"one entry per sample.*\(20,\), got \(19,\)"),
        ({"weights": np.ones(20, complex)}, TypeError, "weights must be real numbers"),
        ({"groups": np.zeros(20)}, TypeError, "groups must be integers"),
        ({"groups": np.arange(20) - 1}, ValueError, "labels from 0 to 19.* from -1 to 18"),
        ({"groups": np.arange(20), "group_count": 4}, ValueError, "labels from 0 to 3"),
        ({"values": np.ones(3)}, ValueError, "local_values must have one entry per sample"),
    ],
)
def test_invalid_arguments(options, error, message):
    state = MODES["real"].state(n_samples=SAMPLE_COUNT)
    with pytest.raises(error, match=message):
        compute_update(state, **{"values": np.ones(SAMPLE_COUNT)} | options)


def test_first_call_under_jit_for_a_model_that_couples_its_samples():
    def log_psi(p, x):
        hidden = x @ p["w"]
        return jnp.tanh(hidden - hidden.mean(0)).sum(-1)

    state = make_state(log_psi, random_like({"w": jnp.zeros((6, 2))}), n_samples=SAMPLE_COUNT)
    values, weights, labels = draw_batch()
    options = {"diag_shift": SHIFT, "solver": cg(tol=1e-11), "group_count": 4}
    function = jax.jit(partial(otf.compute_natural_gradient, state._apply_fun, **options))
    function = partial(function, state.variables, state.samples, values)
    update, _ = function(weights=weights, groups=labels)
    _, expected = compute_reference(state, values, weights, labels)
    assert relative_error(to_real(update), expected) < 1e-8
    assert not function(weights=weights - 0.1, groups=labels)[1].converged
    assert not function(weights=weights, groups=labels + 1)[1].converged


class Network(nn.Module):
    dtype: type

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = jnp.tanh(nn.Dense(24, param_dtype=self.dtype)(x.astype(self.dtype)))
        return x.sum(-1)


def create_float32_problem(sample_count):
    """A float32 state, local values that vary smoothly, and the same state in float64."""
    options = {"n_samples": sample_count, "sites": 12}
    state, exact = (make_state(Network(dtype), **options) for dtype in (np.float32, np.float64))
    exact.parameters = jax.tree.map(lambda x: x.astype(float), state.parameters)
    exact._samples = state.samples
    return state, np.asarray(state.samples).reshape(-1, 12) @ np.linspace(-1, 1, 12), exact


def test_float32_update_has_no_error_from_a_rounded_gradient():
    state, values, exact = create_float32_problem(128)
    update, info = compute_update(state, values, diag_shift=1e-6, solver=cg())
    _, expected = compute_reference(exact, values, shift=1e-6)
    assert info.converged
    assert {x.dtype for x in jax.tree.leaves(update)} == {np.dtype("float32")}
    assert relative_error(to_real(update), expected) < 1e-4


@pytest.mark.slow
def test_float32_update_is_differentiable():
    state, values, exact = create_float32_problem(16)
    _, tangent = jax.jvp(lambda x: compute_update(state, x, solver=cg())[0], [values], [values**2])
    assert relative_error(to_real(tangent), compute_reference(exact, values**2)[1]) < 1e-2

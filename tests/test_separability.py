"""A plan rests on a proof from the model's graphs, or else on a check at every step."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

import netket_otf_sr as otf
from netket_otf_sr._tracing.graph import Graph
from netket_otf_sr._tracing.separability import compute_sample_signature
from tests.checks import SHIFT, cg, check_product, get_paths
from tests.models import Case, L, act, cplx, real
from tests.reference import draw_samples, to_real


@jax.custom_jvp
def with_coupled_derivative(y):
    return y


with_coupled_derivative.defjvp(lambda y, t: (y[0], t[0] - t[0].mean(0)))


def accumulate(y):
    return jax.lax.scan(lambda h, x: (jnp.tanh(h + x), h), jnp.zeros(len(y)), y.T)[1].T


SEPARABLE = {
    "elementwise": lambda y: nk.nn.activation.log_cosh(jax.nn.relu(y) + np.arange(4)),
    "merged axes": lambda y: (y.reshape(-1, 2) @ np.tri(2)).reshape(len(y), -1),
    "samples last": lambda y: jnp.cumsum(np.tri(4) @ y.T, 0).T,
    "attention": lambda y: jax.nn.softmax((z := y.reshape(-1, 2, 2)) @ z.mT) @ z,
    "scan over sites": accumulate,
    "lookup": lambda y: jnp.take_along_axis(y, jnp.argsort(y, 1)[:, :2], 1),
    "lookup by arange": lambda y: y[jnp.arange(len(y)), y.argmax(1)],
    "lookup by arange, per site": lambda y: y[np.arange(len(y))[:, None], jnp.argsort(y, 1)],
    "lookup by arange, samples last": lambda y: y.T[y.argmax(1), jnp.arange(len(y))],
    "occupied sites": lambda y: jax.vmap(lambda x: x[jnp.nonzero(x > 0, size=2)[0]])(y),
    "determinant": lambda y: jnp.linalg.slogdet(y.reshape(-1, 2, 2) + np.eye(2))[1],
    "pooling": lambda y: jax.lax.reduce_window(y, 0.0, jax.lax.add, (1, 2), (1, 2), "VALID"),
}
COUPLED = {
    "mean": lambda y: y - y.mean(0),
    "maximum": lambda y: y / jnp.maximum(1, y.max()),
    "reversal": lambda y: y[::-1],
    "running sum": lambda y: jnp.cumsum(y, 0),
    "sorting": lambda y: jnp.sort(y, 0),
    "first sample": lambda y: y * y[0],
    "permutation": lambda y: y[np.roll(np.arange(len(y)), 1)],
    "lookup by reversed arange": lambda y: y[jnp.arange(len(y))[::-1], y.argmax(1)],
    "lookup in the first sample": lambda y: y[jnp.zeros(len(y), int), y.argmax(1)],
    "lookup by a coupled index": lambda y: y[jnp.arange(len(y)), y.argmax(1)[::-1]],
    "diagonal": lambda y: y[jnp.arange(len(y)), jnp.arange(len(y)) % 4],
    "lookup by a transposed index": lambda y: y[jnp.arange(len(y)), y.argmax(1)[:, None]],
    "interleaving": lambda y: y.T.reshape(y.shape),
    "pairs of samples": lambda y: y @ y.T,
    "sample index": lambda y: y * np.arange(len(y))[:, None],
    "batch size": lambda y: y / len(y),
    "summed ones": lambda y: y / jnp.ones(len(y)).sum(),
    "branch on the batch size": lambda y: jnp.sin(y) if len(y) > 1 else jnp.cos(y),
    "squeezed batch": lambda y: jnp.tanh(y.reshape(-1, 2, 2).squeeze().sum(1)),
    "scan over samples": lambda y: accumulate(y.T).T,
    "custom derivative": with_coupled_derivative,
}


@pytest.mark.parametrize("name", [*SEPARABLE, *COUPLED])
def test_proof(name):
    def compute_signature(batch_size):
        def model(w, x):
            return (SEPARABLE | COUPLED)[name](x @ w).reshape(batch_size, -1).sum(1)

        return compute_sample_signature(
            Graph.trace(model, np.ones((L, 4)), np.ones((batch_size, L)))
        )

    # 4 equals the layer's width, so that no axis can be recognized by its size.
    for batch_size in (4, 6):
        signature = compute_signature(batch_size)
        assert (signature is not None and signature == compute_signature(1)) == (name in SEPARABLE)


def scale_parameters(state, factor):
    state.parameters = jax.tree.map(lambda x: factor * x, state.parameters)
    draw_samples(state, 0)


def create_late_coupling_state():
    def model(p, x):
        hidden = x @ p["w"]
        return act(hidden / jnp.maximum(1, abs(hidden).max() / 20))

    return Case(model, {"w": real(L, 4)}).state()


def test_coupling_that_starts_later_changes_the_plan():
    state = create_late_coupling_state()
    assert get_paths(state) == {"w": "factored"}
    scale_parameters(state, 30)
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)
    assert get_paths(state) == {"w": "general"}


def test_coupling_that_starts_later_gives_nan_under_jit():
    state = create_late_coupling_state()
    parameters, samples = state.parameters, state.samples
    otf.QGTOnTheFly(state)

    @jax.jit
    def solve(parameters):
        state._parameters, state._samples = parameters, samples
        return otf.QGTOnTheFly(state, diag_shift=SHIFT).solve(cg(), parameters)

    assert solve(parameters)[1].converged
    x, info = solve({"w": 30 * parameters["w"]})
    assert not info.converged
    assert np.isnan(to_real(x)).all()


def test_holomorphy_that_ends_later_is_rejected():
    def model(p, x):
        z = x @ p["w"]
        return act(jnp.clip(z.real, -9, 9) + 1j * jnp.clip(z.imag, -9, 9))

    state = Case(model, {"w": cplx(L, 4)}).state()
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT, holomorphic=True), state)
    scale_parameters(state, 30)
    with pytest.raises(ValueError, match="not holomorphic"):
        otf.QGTOnTheFly(state, holomorphic=True)


def test_clearing_jax_caches_drops_the_plan():
    scales = [1.0]
    state = Case(lambda p, x: act(scales[-1] * x @ p["w"]), {"w": real(L, 4)}).state()
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)
    scales.append(2.0)
    jax.clear_caches()
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)


def test_weak_coupling_is_not_hidden_by_a_half_precision_array():
    def log_psi(p, x):
        hidden = x.astype(jnp.bfloat16).astype(float) @ p["w"]
        return act(hidden + 0.03 * (jnp.roll(hidden, 1, 0) - hidden.mean(0)))

    state = Case(log_psi, {"w": real(6, 4)}).state()
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)

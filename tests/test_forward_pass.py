"""The single-precision pass itself, with no check that could hide an error in it."""

from contextlib import suppress

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

from netket_otf_sr._forward.elementary import compute_angle, compute_sin_cos
from netket_otf_sr._forward.passes import ForwardPass
from netket_otf_sr._forward.precision import select_single_nodes
from netket_otf_sr._linalg.shards import SINGLE
from netket_otf_sr._tracing.graph import Graph
from netket_otf_sr._tracing.separability import compute_sample_signature
from tests.forward import SPINS
from tests.models import MODES, UNUSUAL, H, L, act, cplx, real
from tests.reference import random_like
from tests.test_random_graphs import SEED_COUNT, create_random_model

SAMPLES = np.asarray(SPINS.all_states(), float)


def create_single_pass(function, weights, is_batch_minor=False):
    samples = SAMPLES[: 1 if is_batch_minor else 24]
    graph = Graph.from_jaxpr(jax.make_jaxpr(function)(weights, samples), primal_only=True)
    return ForwardPass(graph, 24, SINGLE, select_single_nodes(graph))


def evaluate_pass(forward, weights, samples=SAMPLES):
    return jax.jit(lambda w, x: forward.join_parts(forward.bind(w)(x)))(weights, samples)


def list_operations(function, *arguments):
    """Return the name and result dtype of each operation that the results depend on."""
    graph = Graph.trace(function, *arguments)
    return [(x.name, str(graph.types[x.outputs[0]].dtype)) for x in graph.walk()]


CASES = MODES | UNUSUAL | {f"seed {k}": create_random_model(k) for k in range(SEED_COUNT)}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_log_psi_of_unusual_model(name):
    case = CASES[name]
    variables = {"params": random_like(case.shapes, 3, 0.4)}
    forward = create_single_pass(case.apply, variables)
    if compute_sample_signature(forward.graph) is None:
        pytest.skip("NetKet evaluates a model whose samples are not proved independent.")
    expected = jax.jit(case.apply)(variables, SAMPLES[:24])
    passes = [forward]
    with suppress(ValueError):  # One model refuses a batch of one sample.
        passes.append(create_single_pass(case.apply, variables, is_batch_minor=True))
    signature = compute_sample_signature(forward.graph)
    for forward in (x for x in passes if compute_sample_signature(x.graph) == signature):
        actual = evaluate_pass(forward, variables, SAMPLES[:24])
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(np.exp(actual - expected), 1, atol=1e-4)


def test_trigonometric_polynomials():
    x, y = np.random.default_rng(0).standard_normal((2, 4000)).astype(np.float32)
    x[:8], y[:8] = [0, 0, 0, 1, -1, 1, -1, 1e-30], [0, 1, -1, 0, 0, 1, -1, 1e30]
    angles = (x * np.logspace(-3, 3, len(x))).astype(np.float32)
    expected = np.sin(angles.astype(float)), np.cos(angles.astype(float))
    np.testing.assert_allclose(jax.jit(compute_sin_cos)(angles), expected, atol=2e-7)
    np.testing.assert_allclose(jax.jit(compute_angle)(y, x), np.arctan2(y, x), atol=5e-7)


def test_complex_functions():
    functions = jnp.exp, jnp.log, jnp.log1p, jnp.cosh, jnp.sinh, jnp.tanh, jnp.square, jnp.conj
    functions += abs, jnp.sin, jnp.sqrt, lambda z: 1 / z, lambda z: z / 2j, lambda z: z**3

    def model(w, x):
        z = x @ w
        arguments = z, 1j * z.real, z.imag.astype(complex)
        return sum(f(y + 0.1 * k) for k, f in enumerate(functions) for y in arguments).sum(-1)

    weights = random_like(cplx(L, H), scale=0.3)
    actual = evaluate_pass(create_single_pass(model, weights), weights)
    np.testing.assert_allclose(actual, jax.jit(model)(weights, SAMPLES), rtol=1e-4)


def test_small_batched_products_are_unrolled():
    def model(w, x):
        z = (x @ w).reshape(-1, 2, 3, 2, 2)
        product = jnp.einsum("bhijk,bhlkj->bhil", z, z[:, ::-1].conj())
        return jnp.tanh(product @ product.real).sum((1, 2, 3))

    weights = random_like(cplx(L, 24), scale=0.05)
    forward = create_single_pass(model, weights, is_batch_minor=True)
    actual = evaluate_pass(forward, weights)
    np.testing.assert_allclose(actual, jax.jit(model)(weights, SAMPLES), rtol=1e-4, atol=1e-6)
    operations = list_operations(lambda w: forward.bind(w)(SAMPLES), weights)
    assert operations.count(("dot_general", "float32")) == 2  # The two parts of x @ w.


def test_modulus_skips_the_phase_and_weights_are_hoisted():
    def model(w, x):
        return act(x @ jnp.exp(w[0])) + 1j * jax.lax.erf(x @ w[1]).sum(-1)

    weights = random_like(real(2, L, H))
    forward = create_single_pass(model, weights)
    operations = list_operations(lambda w: forward.bind(w)(SAMPLES).real, weights)
    assert [x for x in operations if x[0] in ("dot_general", "erf", "exp")] == [
        ("exp", "float64"),
        ("dot_general", "float32"),
    ]


STEPS = {
    "floor": jnp.floor,
    "sign": jnp.sign,
    "signbit": lambda y: jnp.signbit(y) + abs(y),
    "comparison": lambda y: y > 0,
    "conversion": lambda y: y.astype(int),
    "argsort": lambda y: jnp.argsort(y, -1),
    "where": lambda y: jnp.where(y > 0.5, y, 0),
    "window": lambda y: jnp.where((y > 0) & (y < 1), y, 0),
    "complex ReLU": lambda y: abs(jnp.where((z := y + 1j * y[:, ::-1]).real > 0, z, 0)),
}
KINKS = {
    "SELU": jax.nn.selu,
    "leaky ReLU": jax.nn.leaky_relu,
    "maximum": lambda y: jnp.where(y > y[:, ::-1], y, y[:, ::-1]),
    "log cosh": lambda y: nk.nn.activation.log_cosh(y),
    "complex log cosh": lambda y: abs(nk.nn.activation.log_cosh(y + 1j * y[:, ::-1])),
    "complex SELU": lambda y: abs(nk.nn.activation.reim_selu(y + 1j * y[:, ::-1])),
    "signed sum": lambda y: y * nk.jax.logsumexp_cplx(y, np.arange(H) - 1.0, axis=-1).real[:, None],
    "determinant": lambda y: y * nk.jax.logdet_cmplx(y[:, :4, None] ** np.arange(4)).real[:, None],
}


@pytest.mark.parametrize("name", STEPS | KINKS)
def test_only_operands_of_discontinuities_keep_their_precision(name):
    def model(w, x):
        return act((STEPS | KINKS)[name](x @ w).astype(float) @ w.T)

    weights = random_like(real(L, H))
    forward = create_single_pass(model, weights)
    operations = list_operations(lambda w: forward.bind(w)(SAMPLES), weights)
    expected = ["float64" if name in STEPS else "float32", "float32"]
    assert [dtype for name, dtype in operations if name == "dot_general"] == expected

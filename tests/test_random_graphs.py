"""Seeded random models, in which any value may feed any later one."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

import netket_otf_sr as otf
from tests.checks import SHIFT, check_diagonal, check_product, check_solve, mark_slow_except
from tests.models import (
    Case,
    L,
    act,
    cplx,
    doubled_slope,
    rbm,
    rbm_shapes,
    real,
    reim_tanh,
    sin_with_custom_vjp,
)
from tests.reference import add_shift, compute_dense_qgt, random_like

TRANSFORMS = [
    *(3 * [lambda w: w]),
    *(jnp.transpose, jnp.conj, jnp.real, jnp.tril, jnp.sin, abs, jax.lax.stop_gradient),
    *(lambda w: w + w.T, lambda w: w @ w, lambda w: 1j * w, lambda w: w[np.arange(L) // 2]),
]
ACTIVATIONS = [jnp.sin, reim_tanh, jnp.conj, jnp.real, jnp.imag, doubled_slope, lambda z: 1j * z]


def apply_recurrence(a, b, w, v):
    start = a.astype(jnp.result_type(a, b, w))
    return jax.lax.scan(lambda h, s: (jnp.sin(h @ w / 3 + s[:, None] / 3), None), start, b.T)[0]


def apply_convolution(a, b, w, v):
    dtype = jnp.result_type(a, v)
    return jax.lax.conv(a[:, None].astype(dtype), v[None, None, :3].astype(dtype), (1,), "SAME")[
        :, 0
    ]


OPERATIONS = [
    *(3 * [lambda a, b, w, v: a @ w]),
    *(2 * [lambda a, b, w, v: a @ w + v]),
    lambda a, b, w, v: (w @ a.T).T * b,
    lambda a, b, w, v: (jnp.stack([a, b], 1) @ w).prod(1),
    lambda a, b, w, v: jnp.einsum("bi,ij,bj->b", a, w, b)[:, None] + a,
    lambda a, b, w, v: jnp.einsum(
        "bhi,hio->bho", a.reshape(-1, 2, 3), w[:, :3].reshape(2, 3, 3)
    ).reshape(a.shape),
    lambda a, b, w, v: w[jnp.argmax(a.real + np.arange(L) / 99, -1)] + b,
    lambda a, b, w, v: jnp.where(a.real > 0, a * v, b @ w),
    lambda a, b, w, v: jax.lax.cond(v[0].real > 0, lambda: a @ w + 0 * b, lambda: b @ w.T + 0 * a),
    jax.checkpoint(lambda a, b, w, v: jnp.sin(a @ w) - b),
    apply_recurrence,
    apply_convolution,
]


@jax.custom_vjp
def scale_by_sum(x, table):
    return x * table.sum()


def scale_by_sum_backward(table, cotangent):
    total = jax.lax.fori_loop(0, len(table), lambda index, total: total + table[index], 0.0)
    return cotangent * total, None


scale_by_sum.defvjp(lambda x, table: (x * table.sum(), table), scale_by_sum_backward)


def accumulate_in_ref(a, b, w, v):
    total = jax.new_ref(jnp.zeros(a.shape, jnp.result_type(a, b, w, v)))
    total[...] += a @ w
    total[:, :2] += b[:, :2] * v[:2]
    return total[...]


def project_momentum(a, b, w, v):
    terms = (np.exp(2j * np.pi * k / 3) * jnp.sin(jnp.roll(a, 2 * k, 1) @ w + v) for k in range(3))
    return sum(terms) / 3


def project_translations(a, b, w, v):
    images = a[:, (np.arange(L)[:, None] + np.arange(L)) % L].reshape(-1, L)
    return jax.nn.logsumexp((images @ w).reshape(-1, L, L) / 3, 1)


def scan_rematerialized_layers(a, b, w, v):
    start = a.astype(jnp.result_type(a, w, v))
    step = jax.checkpoint(lambda h, matrix: (jnp.sin(h @ matrix + v) / 2, None))
    return jax.lax.scan(step, start, jnp.stack([w, w.T]))[0]


CONSTRUCTS = [
    lambda a, b, w, v: scale_by_sum(a @ w, jnp.array([0.2, 0.5])),
    lambda a, b, w, v: a @ scale_by_sum(w, jnp.array([0.2, 0.5])) + sin_with_custom_vjp(b * v),
    accumulate_in_ref,
    scan_rematerialized_layers,
    lambda a, b, w, v: jax.lax.map(lambda row: jnp.sin(row @ w) + v, a),
    lambda a, b, w, v: jax.lax.map(lambda row: jnp.sin(row @ w) * v, a, batch_size=3),
    lambda a, b, w, v: jax.lax.map(lambda column: a @ column, w).T,
    project_momentum,
    project_translations,
    lambda a, b, w, v: (a @ w)[jnp.arange(len(a)), (b.real + np.arange(L) / 99).argmax(1)][:, None],
    lambda a, b, w, v: jnp.fft.ifft(jnp.fft.fft(a) * v) @ w,
]
"""Operations that a tracer must keep opaque, inline or prove separable. Each has one seed."""
SEED_COUNT = 24
FIRST_CONSTRUCT_SEED = SEED_COUNT - len(CONSTRUCTS)


def create_random_model(seed):
    random = np.random.default_rng(seed)

    def draw_option(options):
        return options[random.integers(len(options))]

    kinds = draw_option([[real], [cplx], [real, cplx]])
    shapes = {k: draw_option(kinds)(L, L) for k in "tuvw"} | {
        k: draw_option(kinds)(L) for k in "ab"
    }
    steps = [
        (
            *map(draw_option, (OPERATIONS, TRANSFORMS, ACTIVATIONS, "tuvw", "ab")),
            random.integers(k + 1),
        )
        for k in range(random.integers(2, 6))
    ]
    if seed >= FIRST_CONSTRUCT_SEED:
        index = random.integers(len(steps))
        steps[index] = CONSTRUCTS[seed % len(CONSTRUCTS)], *steps[index][1:]

    def model(p, x):
        values = [x]
        for operation, transform, activation, matrix, vector, earlier in steps:
            y = operation(values[-1], values[earlier], transform(p[matrix]), p[vector])
            values.append(values[-1] / 2 + activation(y / 3))
        return act(values[-1] / 2 + p["a"] / 3)

    return Case(model, shapes)


@pytest.mark.parametrize("seed", mark_slow_except(range(SEED_COUNT), 0, 1, 2))
def test_random_graph(seed):
    state = create_random_model(seed).state(seed=seed)
    matrix = add_shift(compute_dense_qgt(state), SHIFT)
    options = {"method": ("auto", "sample_space", "single_cg")[seed % 3]}
    if seed >= FIRST_CONSTRUCT_SEED:
        options["chunk_size"] = 16
    assert not any("differ" in p.reason for p in otf.explain(state, **options).parameters)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, **options)
    check_product(operator, state, matrix)
    check_diagonal(operator, matrix)
    check_solve(operator, state, matrix, 1e-9)


@pytest.mark.parametrize("method", mark_slow_except(["auto", "general"], "auto"))
def test_momentum_projected_state_with_chunk_size(method):
    def apply(variables, samples):
        parameters = variables["params"]
        amplitudes = (jnp.exp(rbm(parameters, jnp.roll(samples, k, -1))) for k in range(L))
        return jnp.log(sum(np.exp(2j * np.pi * k / L) * x for k, x in enumerate(amplitudes)))

    variables = {"params": jax.device_put(random_like(rbm_shapes(cplx), scale=0.3), jax.P())}
    state = nk.vqs.FullSumState(
        nk.hilbert.Spin(0.5, L), apply_fun=apply, variables=variables, chunk_size=16
    )
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, method=method).materialize()
    check_product(operator, state)
    # Only 54 configurations have the period L. At the others ψ is a rounding error, which may be
    # exactly 0 in our evaluation alone and then gives NaN.
    assert np.count_nonzero(operator.jacobian.weights) == 54

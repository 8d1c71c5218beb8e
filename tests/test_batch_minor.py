"""The layout with the batch as the last axis, against `jax.vmap` in double precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from netket_otf_sr._forward.batch_minor import vectorize_function
from netket_otf_sr._forward.small_matrices import MAX_LU_ORDER, MAX_UNROLLED_CONTRACTION
from tests.checks import mark_slow_except

BATCH_SIZE = 5


def check_function(function, *batches):
    """`function` maps one row of each batch to any arrays, whose entries are summed unequally."""

    def summarize(*rows):
        results = jax.tree.leaves(function(*(x[0] for x in rows)))
        return [jnp.vdot(np.cos(np.arange(y.size)), y.ravel())[None] for y in results]

    types = [jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for x in batches]
    actual = jax.jit(lambda *x: vectorize_function(summarize, types, BATCH_SIZE)(*x))(*batches)
    expected = jax.jit(jax.vmap(summarize))(*(x[:, None] for x in batches))
    np.testing.assert_allclose(actual, np.squeeze(expected, -1), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("seed", mark_slow_except(range(12), 0, 1, 2))
def test_random_product(seed):
    random = np.random.default_rng(seed)
    sizes = dict(zip("cdghijkl", random.integers(1, 4, 8), strict=True))
    sizes["c"] += MAX_UNROLLED_CONTRACTION * (seed % 3 == 1)
    shared = [x for x in "dgh" if random.random() < 0.7] + ["c"] * (seed % 4 != 3)
    labels = [
        list(random.permutation(shared + [x for x in free if random.random() < 0.6]))
        for free in ("ij", "kl")
    ]
    numbers = [
        [[axes.index(x) for x in kind if x in shared] for axes in labels] for kind in ("dc", "hg")
    ]
    x, y = (random.normal(size=(BATCH_SIZE, *(sizes[k] for k in axes))) for axes in labels)
    y = y * (1 + 2j if seed % 2 else 1)

    def multiply(a, b):
        pairs = (a, b), (a, y[0]), (x[0], b)
        return [jax.lax.dot_general(p.astype(q.dtype), q, numbers) for p, q in pairs]

    check_function(multiply, x, y)


@pytest.mark.parametrize("seed", mark_slow_except(range(12), 0, 1, 2))
def test_random_convolution(seed):
    random, rank = np.random.default_rng(seed), 1 + seed % 3
    groups, fan_in, fan_out, image_count = random.integers(1, 4, 4).tolist()
    strides, data_dilation, kernel_dilation, window = random.integers(1, 3, (4, rank)).tolist()
    orders = [tuple(random.permutation(rank + 2).tolist()) for _ in range(3)]
    data_shape = np.array([image_count, groups * fan_in, *random.integers(5, 8, rank)])
    kernel_shape = np.array([groups * fan_out, fan_in, *window]) + (np.arange(rank + 2) == 2)
    padding = random.integers(0, 3, (rank, 2)).tolist()
    x = random.normal(size=(BATCH_SIZE, *data_shape[np.argsort(orders[0])]))
    kernels = random.normal(size=(BATCH_SIZE, *kernel_shape[np.argsort(orders[1])]))
    numbers = jax.lax.ConvDimensionNumbers(*orders)

    def convolve(a, kernel):
        options = strides, padding, data_dilation, kernel_dilation, numbers, groups
        pairs = (a, kernels[0]), (a, kernel), (x[0], kernel)
        return [jax.lax.conv_general_dilated(*pair, *options) for pair in pairs]

    check_function(convolve, x, kernels)


@pytest.mark.parametrize("order", mark_slow_except([1, 4, MAX_LU_ORDER, MAX_LU_ORDER + 1], 4))
def test_lu_factorization(order):
    matrices = np.random.default_rng(0).normal(size=(BATCH_SIZE, 2, order, order))
    matrices[0, :, :, 0] = np.sign(matrices[0, :, :, 0])  # Equal candidates for a pivot.
    matrices[1, :, :, order // 2] = 0
    check_function(jax.lax.linalg.lu, matrices)


def test_determinant_keeps_a_nan():
    matrices = np.random.default_rng(0).normal(size=(BATCH_SIZE, 4, 4))
    matrices[0, 2, 1] = np.nan
    check_function(lambda x: jnp.linalg.slogdet(x)[1], matrices)


def test_operations_on_axes():
    table, indices = np.arange(12.0).reshape(4, 3), np.array([[2, 0], [1, 1]])

    def apply(x):
        padded = (
            jax.lax.pad(x, 0.5, [(1, -1, 1), (0, 2, 0)]),
            jnp.pad(x, 1, constant_values=x[0, 0]),
        )
        return (
            *(padded, x[::-2, 1:], x.T.ravel(), x[indices], x[indices, indices.T], x[:, indices]),
            *(jnp.asarray(table)[x.argmax(0)], jnp.concatenate([table, x], 1), jnp.split(x, [1])),
            *(jnp.stack([x, table], -1), x.max(1), x.cumsum(0), jnp.sort(x, 0), x.at[1].add(x[0])),
            *(jnp.where(x[0, 0] > 0, x, 2), jax.lax.clamp(x[0, 0], table, 9.0), x[:1] * x[:, :1]),
            *(jax.lax.reshape(x, (6, 2), (1, 0)), jnp.tile(x, (2, 1)), (x > 0) @ np.arange(3)),
            *(jax.lax.dynamic_slice(x, (x[:, 0].argmin(), 1), (1, 2)), x[:0] @ table.T, table),
        )

    check_function(apply, np.random.default_rng(0).normal(size=(BATCH_SIZE, 4, 3)))


def test_nested_loops_with_shared_and_batched_carries():
    kernels = np.random.default_rng(0).normal(size=(4, 3, 3))

    def apply(x):
        def step(carry, inputs):
            (hidden, counter, previous), (row, kernel) = carry, inputs
            inner = jax.lax.scan(lambda y, z: (jnp.tanh(y + z), y), counter, row)
            hidden = jnp.tanh(hidden @ kernel + previous) * inner[0] + inner[1]
            return (hidden, counter + 1, kernel[0]), (hidden, counter)

        zeros = jnp.zeros(3)
        return jax.lax.scan(step, (zeros, 0.0, x[0]), (x, kernels), reverse=True), zeros + x[1]

    check_function(apply, np.random.default_rng(1).normal(size=(BATCH_SIZE, 4, 3)))

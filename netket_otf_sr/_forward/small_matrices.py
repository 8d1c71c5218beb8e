"""Products and real LU factorizations of matrices whose last axis is the batch.

A library would be called once per sample. Here, each entry is a vector of all samples.
"""

from functools import reduce
from operator import add

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MAX_UNROLLED_CONTRACTION = 32
"""The code is unrolled over the contracted entries. Heuristic."""
MAX_LU_ORDER = 16
"""The arithmetic is three times a library's, as each step updates the whole matrix."""


def multiply_matrices(x: Array, y: Array) -> Array:
    """Map the shapes (k, groups, m, batch) and (k, groups, n, batch) to (groups, m, n, batch)."""
    # Without the barriers, XLA would compute an operand again for each term.
    x, y = jax.lax.optimization_barrier((x[:, :, :, None], y[:, :, None]))
    if len(x) <= MAX_UNROLLED_CONTRACTION:
        return jax.lax.optimization_barrier(reduce(add, (x[k] * y[k] for k in range(len(x)))))
    if 1 in (x.shape[2], y.shape[3]):
        return jax.lax.optimization_barrier(x * y).sum(0)
    return jnp.einsum("kgmb,kgnb->gmnb", x[:, :, :, 0], y[:, :, 0])


def factorize_lu(matrices: Array) -> tuple[Array, Array, Array]:
    """As `jax.lax.linalg.lu`, with partial pivoting, for the shape (order, order, batch)."""
    order, _, batch_size = matrices.shape
    rows = np.arange(order, dtype=np.int32)[:, None]

    def eliminate_column(state: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        matrices, permutation = state
        moduli = jnp.where(rows >= k, abs(matrices[:, k]), -1)
        pivot = jnp.where(moduli == moduli.max(0), rows, order).min(0)
        pivot = jnp.where(pivot == order, k, pivot)  # The column has a NaN.

        def swap_rows(x: Array) -> tuple[Array, Array]:
            is_pivot = (rows == pivot)[:, None]
            row = reduce(lambda y, i: jnp.where(is_pivot[i], x[i], y), range(1, order), x[0])
            row = jax.lax.optimization_barrier(row)
            return jnp.where((rows == k)[:, None], row, jnp.where(is_pivot, x[k], x)), row

        swapped, row = swap_rows(matrices)
        factors = jax.lax.optimization_barrier(swapped[:, k] / jnp.where(row[k] == 0, 1, row[k]))
        lower = jnp.where(rows == k, factors[:, None], swapped)
        reduced = jnp.where(rows > k, swapped - factors[:, None] * row, lower)
        matrices = jnp.where((rows > k)[:, None], reduced, swapped)
        return (matrices, swap_rows(permutation)[0]), pivot

    identity = jnp.broadcast_to(rows[:, None], (order, 1, batch_size))
    columns = jnp.asarray(rows[:, 0])
    (lu, permutation), pivots = jax.lax.scan(eliminate_column, (matrices, identity), columns)
    return lu, pivots, permutation[:, 0]

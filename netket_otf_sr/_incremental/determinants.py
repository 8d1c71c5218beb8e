"""The rule for determinants of rows that a configuration selects from a matrix M of weights.

With A the selected rows, the cache has G = M A⁻¹. Replacing k rows multiplies the determinant by a
k × k minor of G, and sorting the rows again gives the fermionic sign.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._incremental.changes import Change
from netket_otf_sr._incremental.orbitals import Orbitals, identify_orbitals
from netket_otf_sr._incremental.structure import BoundModel, Kernel, Model, Structure, take_entries
from netket_otf_sr._tracing.graph import Node
from netket_otf_sr._tracing.internals import get_builtin_call_name

DETERMINANT_FUNCTIONS = "det", "slogdet"
"""JAX's functions, whose calls the graph keeps as single operations."""
GATHERED_BYTES = 256
"""What one determinant's scattered reads cost, as contiguous bytes. Heuristic."""


class _Cache(NamedTuple):
    """Each array has a leading axis over the determinants."""

    sign: Array
    log_modulus: Array
    ratios: Array
    """G, of shape (rows, order)."""
    slots: Array
    """The column of G that belongs to each selected row."""
    counts: Array
    """The number of selected rows before each row."""


class _Replacement(NamedTuple):
    """Pairs of rows, of shape (pairs,). Those that are not `is_used` are 0."""

    removed: Array
    added: Array
    is_used: Array
    is_valid: Array
    """Whether the pairs are the whole change, so that the matrix stays square."""


def match_determinant(model: Model, node: Node) -> Structure | None:
    name = get_builtin_call_name(node.equation)
    if name not in DETERMINANT_FUNCTIONS or not (
        orbitals := identify_orbitals(model, *node.inputs)
    ):
        return None
    matrix = model.graph.types[node.inputs[0]]
    size = orbitals.starts.size * matrix.shape[-1] * matrix.dtype.itemsize
    bind = partial(_create_kernel, node=node, orbitals=orbitals)
    return Structure(
        "a determinant",
        bind,
        table_bytes=size,
        cache_bytes=size,
        evaluate_bytes=GATHERED_BYTES * len(orbitals.starts),
    )


def _create_kernel(bound: BoundModel, node: Node, orbitals: Orbitals) -> Kernel:
    types, space = bound.model.graph.types, bound.model.space
    weights = bound.weights[orbitals.weights].ravel().astype(types[node.inputs[0]].dtype)
    matrices = weights[orbitals.starts[:, :, None] + orbitals.offsets[:, None]]
    rows, indices = jnp.asarray(orbitals.rows), jnp.arange(len(matrices), dtype=jnp.int32)
    # If a site selects a row in several local states, each changed site can replace a row.
    sites_per_pair = 1 if (orbitals.rows >= 0).sum(-1).max() > 1 else 2

    def build(configuration: Array) -> _Cache:
        is_selected = space.get_indices(configuration)[orbitals.sites] == orbitals.states
        return jax.vmap(_build_cache)(matrices, is_selected)

    def evaluate(caches: _Cache, parent: tuple[Array, ...], change: Change) -> list[Array]:
        def compute_determinant(index: Array) -> tuple[Array, Array]:
            replacement = _pair_rows(rows, index, change, sites_per_pair)
            return _compute_determinant(caches, (*parent, index), replacement)[:2]

        sign, log_modulus = jax.vmap(compute_determinant)(indices)
        results = [sign, log_modulus] if len(node.outputs) == 2 else [sign * jnp.exp(log_modulus)]
        return [x.reshape(types[node.outputs[0]].shape) for x in results]

    def update(caches: _Cache, change: Change) -> _Cache:
        replacements = jax.vmap(lambda k: _pair_rows(rows, k, change, sites_per_pair))(indices)
        return jax.vmap(_update_cache)(caches, replacements)

    return Kernel(build, evaluate, update)


def _build_cache(matrix: Array, is_selected: Array) -> _Cache:
    order, totals = matrix.shape[1], jnp.cumsum(is_selected, dtype=jnp.int32)
    counts = totals - is_selected
    targets = jnp.where(is_selected, counts, order)
    selected = jnp.zeros(order, jnp.int32).at[targets].set(jnp.arange(len(matrix), dtype=jnp.int32))
    square = take_entries(matrix, selected)
    sign, log_modulus = jnp.linalg.slogdet(square)
    ratios = jnp.dot(matrix, jnp.linalg.inv(square), precision="highest")
    return _Cache(
        sign, jnp.where(totals[-1] == order, log_modulus, jnp.nan), ratios, counts, counts
    )


def _pair_rows(rows: Array, index: Array, change: Change, sites_per_pair: int) -> _Replacement:
    """Pair the rows that `change` removes from determinant `index` with those that it adds."""
    pair_count = max(1, len(change.sites) // sites_per_pair)

    def list_rows(states: Array) -> tuple[Array, Array]:
        candidates = take_entries(rows, index, change.sites, states)
        packed, count = jnp.zeros(pair_count, jnp.int32), jnp.int32(0)
        for row, is_changed in zip(candidates, change.old != change.new, strict=True):
            is_listed = is_changed & (row >= 0)
            packed = jnp.where(is_listed & (count == np.arange(pair_count)), row, packed)
            count += is_listed
        return packed, count

    (removed, count), (added, added_count) = list_rows(change.old), list_rows(change.new)
    return _Replacement(removed, added, count > np.arange(pair_count), count == added_count)


def _compute_determinant(
    cache: _Cache, index: tuple[Array, ...], replacement: _Replacement
) -> tuple[Array, Array, Array]:
    """Return the new sign and log-modulus of the determinant at `index`, and the minor of G."""
    removed, added, is_used, is_valid = replacement
    slots = take_entries(cache.slots, *index, removed)
    minor = take_entries(cache.ratios, *index, added[:, None], slots)
    minor = jnp.where(is_used[:, None] & is_used, minor, np.eye(len(added), dtype=minor.dtype))
    ratio = minor[0, 0] if len(minor) == 1 else jnp.linalg.det(minor)
    # As for a product of fermionic operators, each row passes the selected rows before it.
    rows = [x[k] for k in range(len(added)) for x in (removed, added)]
    swap_count = sum(
        is_used[k // 2] * sum((x < row for x in rows[:k]), take_entries(cache.counts, *index, row))
        for k, row in enumerate(rows)
    )
    # An exact node gets a tiny amplitude, since callers take an infinite logarithm for an error.
    ratio = jnp.where(ratio == 0, jnp.finfo(ratio.dtype).eps ** 2, ratio)
    sign = take_entries(cache.sign, *index) * jnp.sign(jnp.where(swap_count & 1, -ratio, ratio))
    log_modulus = take_entries(cache.log_modulus, *index) + jnp.log(abs(ratio))
    return sign, jnp.where(is_valid, log_modulus, jnp.nan), minor


def _update_cache(cache: _Cache, replacement: _Replacement) -> _Cache:
    """Apply the Sherman–Morrison–Woodbury formula. An added row takes the removed row's slot."""
    sign, log_modulus, minor = _compute_determinant(cache, (), replacement)
    (removed, added, is_used, _), (ratios, slots, counts) = replacement, cache[2:]
    freed, rows = take_entries(slots, removed), np.arange(len(slots), dtype=np.int32)
    differences = take_entries(ratios, added) - (freed[:, None] == np.arange(ratios.shape[1]))
    differences = jnp.where(is_used[:, None], differences, 0)
    factors = differences / minor if len(minor) == 1 else jnp.linalg.solve(minor, differences)
    columns = ratios.at[:, freed].get(mode="clip", wrap_negative_indices=False)
    for k in range(len(minor)):
        ratios = ratios - columns[:, k, None] * factors[k]
        slots = jnp.where(is_used[k] & (rows == added[k]), freed[k], slots)
        counts = counts + (rows > added[k]) - (rows > removed[k])
    return _Cache(sign, log_modulus, ratios, slots, counts)

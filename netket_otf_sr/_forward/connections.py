"""Sums an operator's matrix elements times ratios of ψ, evaluating only those that contribute."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from netket_otf_sr._forward.complex_parts import Parts, compute_exp
from netket_otf_sr._forward.incremental import (
    CACHE_COPY_COUNT,
    Candidates,
    Evaluator,
    IncrementalPass,
    bind_evaluator,
    get_batch_pass,
)
from netket_otf_sr._forward.passes import ForwardPass, pad_rows
from netket_otf_sr._incremental.changes import list_differences, pack_differences
from netket_otf_sr._incremental.structure import sum_columns, take_entries
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._tracing.cache import releasable_jit

BLOCK_CHUNK_COUNT = 32
"""The connected configurations of a block fill at most this many chunks. Its last chunk is padded,
and larger blocks miss the cache. Heuristic."""
CONNECTION_COPY_COUNT = 4
"""Copies of a connected configuration, with 8 bytes per site, that an operator may hold at once."""


class Operator(Protocol):
    """A pytree that lists the non-zero elements of a matrix's rows."""

    @property
    def max_conn_size(self) -> int:
        """k, the length of the rows below. It is not read under `jit`."""

    def get_conn_padded(self, x: Array) -> tuple[Array, Array]:
        """Map shape (n, sites) to configurations (n, k, sites) and matrix elements (n, k)."""


class LocalSums(NamedTuple):
    """Per sample x. Its local value is `diagonal + off_diagonal`."""

    diagonal: Array
    off_diagonal: Array
    """The sum of the terms O(x, x') ψ(x') / ψ(x) over x' ≠ x."""
    term_norm: Array
    """The Euclidean norm of those terms, or inf if any log ψ is not finite."""
    log_psi: Array


def estimate_connection_bytes(connection_count: int, site_count: int) -> int:
    """Return the memory for listing the connected configurations of one sample."""
    return CONNECTION_COPY_COUNT * 8 * (connection_count + 1) * site_count


@partial(releasable_jit, static_argnums=(0, 1, 2))
def compute_local_sums(
    forward: ForwardPass | IncrementalPass,
    change_size: int,
    block_bytes: int,
    variables: PyTree,
    operator: Operator,
    samples: Array,
    order: Array,
    count: Array,
) -> LocalSums:
    """Compute the sums for the samples with the indices `order[:count]`.

    Args:
        forward: Evaluates log ψ.
        change_size: The most changed sites that an incremental pass handles, or 0 for a full pass.
            A sample with a larger change gets NaN.
        block_bytes: The memory per device for a block of connected configurations.
        variables: The model's.
        operator: Gives the connected configurations.
        samples: Of shape (..., sites).
        order: Flat sample indices, of shape (n,).
        count: It is traced, so one program serves any subset.

    Returns:
        Arrays of shape (n,) on all devices, whose first `count` entries are valid.
    """
    evaluator = bind_evaluator(forward, variables)
    cache_bytes = forward.cache_bytes if isinstance(forward, IncrementalPass) else 0
    forward = get_batch_pass(forward)
    shards = forward.shards
    samples = shards.replicate(jax.lax.collapse(samples, 0, -1))[order]
    connected, elements = jax.eval_shape(lambda x: operator.get_conn_padded(x), samples)
    sample_bytes = estimate_connection_bytes(*connected.shape[1:]) + CACHE_COPY_COUNT * cache_bytes
    max_size = min(
        BLOCK_CHUNK_COUNT * forward.chunk_size // (connected.shape[1] + 1),
        block_bytes // sample_bytes,
    )
    shard_size = len(samples) // shards.count
    block_count = -(-shard_size // max(1, max_size))
    block_size = -(-shard_size // block_count) * shards.count
    # Consecutive samples go to different devices, so that any `count` gives each an equal share.
    blocks = pad_rows(samples, block_size).reshape(block_count, -1, shards.count, samples.shape[1])
    offsets = jnp.arange(block_size).reshape(-1, shards.count).T

    def add_block(index: Array, results: LocalSums) -> LocalSums:
        parents = shards.shard_axis(blocks[index].swapaxes(0, 1))
        sums = _sum_block(
            forward, evaluator, change_size, operator, parents, index * block_size + offsets < count
        )
        return jax.tree.map(lambda x, y: x.at[index].set(y.T), results, sums)

    dtype = jnp.promote_types(elements.dtype, forward.dtype)
    dtypes = dtype, dtype, jnp.finfo(dtype).dtype, forward.dtype
    results = LocalSums(*(jnp.zeros(blocks.shape[:-1], x) for x in dtypes))
    results = jax.lax.fori_loop(0, -(-count // block_size), add_block, results)
    return shards.replicate(jax.tree.map(lambda x: x.ravel()[: len(samples)], results))


def _sum_block(
    forward: ForwardPass,
    evaluator: Evaluator,
    change_size: int,
    operator: Operator,
    parents: Array,
    mask: Array,
) -> LocalSums:
    """For the `parents`, of shape (shards, block, sites), that `mask` selects."""
    connected, elements = jax.tree.map(
        lambda x: x.reshape(*mask.shape, *x.shape[1:]),
        operator.get_conn_padded(jax.lax.collapse(parents, 0, 2)),
    )
    cache = evaluator.build_cache(jax.lax.collapse(parents, 0, 2))
    differences = pack_differences(connected, parents[:, :, None])
    sizes = sum_columns(jax.lax.population_count(differences))
    is_diagonal, mask = sizes == 0, mask[:, :, None]
    is_needed = ~is_diagonal & (elements != 0) & mask

    def describe_candidates(
        parents: Array, connected: Array, differences: Array, indices: Array
    ) -> Candidates:
        """For one shard. `indices` count each parent, and then its connected configurations."""
        parent, column = divmod(indices, connected.shape[1] + 1)
        is_connected, column = column[:, None] > 0, column - 1
        masks = jnp.where(is_connected, take_entries(differences, parent, column), 0)
        sites = list_differences(masks, max(1, change_size))
        old = take_entries(parents, parent[:, None], sites)
        new = take_entries(connected, parent[:, None], column[:, None], sites).astype(old.dtype)
        rows = take_entries(connected, parent, column).astype(old.dtype)
        rows = jnp.where(is_connected, rows, take_entries(parents, parent))
        return Candidates(rows, parent, jnp.maximum(sites, 0), old, jnp.where(sites < 0, old, new))

    def evaluate(indices: Array) -> Parts:
        candidates = jax.vmap(describe_candidates)(parents, connected, differences, indices)
        return evaluator.evaluate(
            cache, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), candidates)
        )

    log_psi = _evaluate_selected(forward, evaluate, jnp.concatenate([mask, is_needed], 2))
    log_ratio = jax.tree.map(lambda x: x[..., 1:] - x[..., :1], log_psi)
    if change_size:
        log_ratio = log_ratio._replace(real=jnp.where(sizes > change_size, jnp.nan, log_ratio.real))
    if forward.single_nodes:
        log_ratio = jax.tree.map(lambda x: x.astype(jnp.float32), log_ratio)
    ratio = compute_exp(log_ratio if forward.dtype.kind == "c" else Parts(log_ratio.real, None))
    terms = jnp.where(is_needed, elements * forward.join_parts(ratio), 0)
    is_finite = jnp.isfinite(log_ratio.real) | ~is_needed
    squares = jnp.where(is_finite, terms.real**2 + terms.imag**2, jnp.inf)
    return LocalSums(
        jnp.where(is_diagonal, elements, 0).astype(terms.dtype).sum(-1),
        terms.sum(-1),
        jnp.sqrt(squares.sum(-1)),
        forward.join_parts(jax.tree.map(lambda x: x[..., 0], log_psi)),
    )


def _evaluate_selected(
    forward: ForwardPass, evaluate: Callable[[Array], Parts], mask: Array
) -> Parts:
    """Return log ψ in the shape (shards, ...) of `mask`, with arbitrary values where it is false.

    Each device packs its selected entries into consecutive chunks. `evaluate` receives their flat
    indices, of shape (shards, chunk size).
    """
    chunk_size, shard_count = forward.chunk_size, len(mask)
    is_selected = mask.reshape(shard_count, -1)
    length = is_selected.shape[1]
    capacity = length + -length % chunk_size
    positions = jnp.cumsum(is_selected, 1, dtype=jnp.int32) - 1

    def invert_positions(targets: Array) -> Array:
        return jnp.zeros(capacity, jnp.int32).at[targets].set(jnp.arange(length, dtype=jnp.int32))

    sources = jax.vmap(invert_positions)(jnp.where(is_selected, positions, capacity))
    take_rows = jax.vmap(partial(jnp.take, axis=0, mode="clip"))

    def add_chunk(index: Array, packed: Parts) -> Parts:
        indices = jax.lax.dynamic_slice_in_dim(sources, index * chunk_size, chunk_size, 1)
        values = evaluate(indices)
        return jax.tree.map(lambda x, y: x.at[:, index].set(y.reshape(len(x), -1)), packed, values)

    zeros = jnp.zeros((shard_count, capacity // chunk_size, chunk_size), jnp.finfo(forward.dtype))
    chunk_count = positions[:, -1].max() // chunk_size + 1
    packed = jax.lax.fori_loop(0, chunk_count, add_chunk, Parts(zeros, zeros))
    return jax.tree.map(
        lambda x: take_rows(x.reshape(shard_count, -1), positions).reshape(mask.shape), packed
    )

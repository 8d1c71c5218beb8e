"""The exact values against which a cheap pass is checked.

They are few, so NumPy packs and sums them. Only the model and the operator are compiled.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._forward.connections import Operator, estimate_connection_bytes
from netket_otf_sr._forward.passes import ForwardPass
from netket_otf_sr._forward.plan import ForwardPlan
from netket_otf_sr._linalg.shards import Shards
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._tracing.cache import releasable_jit


class References(NamedTuple):
    """Evaluates a model in its own precision, near `samples`."""

    plan: ForwardPlan
    variables: PyTree
    operator: Operator
    samples: np.ndarray
    """Of shape (count, sites)."""
    max_group_size: int
    """The most samples whose connected configurations are listed at once."""

    def compute_log_psi(self, configurations: np.ndarray) -> np.ndarray:
        """Evaluate any number of configurations, with one program that fits a thread's samples."""
        forward, threads = self.plan.full, self.plan.threads
        row_count = forward.chunk_size * forward.shards.count
        shape = (
            -(-len(self.samples) // threads.count // row_count),
            row_count,
            self.samples.shape[1],
        )
        round_count = -(-len(configurations) // (shape[0] * row_count * threads.count))
        batches = np.array_split(
            configurations.astype(self.samples.dtype), max(1, round_count) * threads.count
        )
        calls = [
            (self.variables, np.resize(x, shape), np.int32(-(-len(x) // row_count)))
            for x in batches
        ]
        pairs = zip(batches, threads.map(_evaluate_chunks, (forward,), calls), strict=True)
        return np.concatenate([np.asarray(values).ravel()[: len(x)] for x, values in pairs])

    def compute_values(
        self, indices: np.ndarray, log_psi: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the local values at `indices`, and the most sites that each one's terms change.

        `log_psi` is that of all samples.
        """
        sample_bytes = estimate_connection_bytes(self.operator.max_conn_size, self.samples.shape[1])
        size = min(self.max_group_size, max(1, self.plan.request.memory_limit // 2 // sample_bytes))
        results = []
        for group in np.split(indices, range(size, len(indices), size)):
            parents = self.samples[np.resize(group, size)]
            listed = _list_connections(self.plan.full.shards, self.operator, parents)
            connected, elements = (np.asarray(x)[: len(group)] for x in listed)
            sizes = (connected != parents[: len(group), None]).sum(-1) * (elements != 0)
            log_ratios = np.zeros(sizes.shape, log_psi.dtype)
            log_ratios[sizes > 0] = self.compute_log_psi(connected[sizes > 0])
            log_ratios = np.where(sizes > 0, log_ratios - log_psi[group, None], 0)
            results.append(((elements * np.exp(log_ratios)).sum(-1), sizes.max(-1)))
        values, change_sizes = map(np.concatenate, zip(*results, strict=True))
        return values, change_sizes


def fetch_samples(shards: Shards, samples: Array) -> np.ndarray:
    """Copy the samples of all processes to the host, in the shape (count, sites)."""
    replicated = samples if shards.sharding is None else _replicate(shards, samples)
    return np.asarray(replicated).reshape(-1, samples.shape[-1])


_replicate = releasable_jit(Shards.replicate, static_argnums=0)


@partial(releasable_jit, static_argnums=0)
def _list_connections(shards: Shards, operator: Operator, samples: Array) -> tuple[Array, Array]:
    return shards.replicate(operator.get_conn_padded(samples))


@partial(releasable_jit, static_argnums=0)
def _evaluate_chunks(forward: ForwardPass, variables: PyTree, chunks: Array, count: Array) -> Array:
    """Return log ψ of shape (chunks, rows) on all devices, for the first `count` of `chunks`."""
    evaluate = forward.bind(variables)

    def add_chunk(index: Array, results: Array) -> Array:
        log_psi = evaluate(forward.shards.shard_axis(chunks[index]))
        return jax.lax.dynamic_update_index_in_dim(results, forward.join_parts(log_psi), index, 0)

    results = jax.lax.fori_loop(0, count, add_chunk, jnp.zeros(chunks.shape[:2], forward.dtype))
    return forward.shards.replicate(results)

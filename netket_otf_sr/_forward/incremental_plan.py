"""Decides whether a model gets an incremental pass, and builds it."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from netket_otf_sr._forward.construction import (
    ApplyFunction,
    ForwardRequest,
    create_single_pass,
    prefers_batch_minor,
    rewrite_function,
    select_chunk_size,
    trace_batch,
)
from netket_otf_sr._forward.incremental import CACHE_COPY_COUNT, IncrementalPass
from netket_otf_sr._forward.passes import ForwardPass
from netket_otf_sr._incremental.search import get_search
from netket_otf_sr._incremental.structure import Model, Structure
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._tracing.graph import Graph, Node

SINGLE_COST_RATIO = 0.5
"""The time of a pass in single precision, over that in double precision. Heuristic."""
MIN_INCREMENTAL_GAIN = 1.1
"""On two AVX2 cores, an RBM's sampler gained 0.9× at an estimate of 1.0×, and 1.5× at 1.2×."""
CHUNK_OPERATION_COUNT = 10
"""The fused operations that any pass runs per chunk, which bound the gain on a GPU. Heuristic."""


def plan_incremental(
    apply: ApplyFunction,
    variables: PyTree,
    batch: ShapeDtypeStruct,
    request: ForwardRequest,
    signature: Hashable,
    has_single: bool,
) -> tuple[IncrementalPass | None, str]:
    """Return the incremental pass if it is estimated to be the fastest, and the reason.

    Args:
        apply: Maps `variables` and configurations to log ψ.
        variables: A pytree of `jax.ShapeDtypeStruct`.
        batch: The type of the configurations, with shape (count, sites) over all devices.
        request: The options.
        signature: What the model computes for each sample of `batch`.
        has_single: Whether the model has a single-precision pass, which is then the one to beat.
    """
    if request.space is None:
        return None, "the sites have no common small set of states"
    search = get_search(apply, variables, batch.dtype, request.space, request.hardware)
    if search is None or search.signature != signature:
        return None, "the model treats a batch of one configuration differently"
    structures = search.select_structures(request.is_sampling, request.memory_limit // 4)
    if not structures:
        return None, "no rule covers a costly part of the model"
    shard_size = batch.shape[0] // request.part_count
    ratio = SINGLE_COST_RATIO if has_single else 1
    overhead = CHUNK_OPERATION_COUNT * request.hardware.operation_seconds / shard_size
    update_seconds, rest_seconds = search.estimate_seconds(structures, request.is_sampling)
    full_seconds = search.estimate_seconds({}, request.is_sampling)[1]
    gain = (ratio * full_seconds + overhead) / (update_seconds + ratio * rest_seconds + overhead)
    names = " and ".join(dict.fromkeys(x.description for x in structures.values()))
    reason = f"updating {names} gains an estimated {gain:.1f}×"
    cache_count = CACHE_COPY_COUNT * (shard_size if request.is_sampling else 1)
    if cache_count * sum(x.cache_bytes for x in structures.values()) > request.memory_limit // 4:
        return None, f"{reason}, but exceeds memory_limit"
    if gain < MIN_INCREMENTAL_GAIN:
        return None, reason
    # Single precision pays only if the rest takes most of the time.
    request = request._replace(allows_single=has_single and rest_seconds > update_seconds)
    return _create_incremental_pass(search.model, structures, variables, batch, request), reason


def _create_incremental_pass(
    model: Model,
    structures: dict[Node, Structure],
    variables: PyTree,
    batch: ShapeDtypeStruct,
    request: ForwardRequest,
    unread_ids: Sequence[int] = (),
) -> IncrementalPass:
    """`unread_ids` are the outputs of structures that only the phase needs. They are set to 0."""
    graph, ids = model.graph, [v for node in structures for v in node.outputs]
    rest = graph.extract([*graph.inputs[:-1], *unread_ids, *ids, graph.inputs[-1]], graph.outputs)

    def apply_rest(variables: PyTree, *batches: Array) -> Array:
        zeros = [jnp.zeros(graph.types[v].shape, graph.types[v].dtype) for v in unread_ids]
        fixed = *jax.tree.leaves(variables), *zeros
        evaluate = jax.vmap(lambda *x: rest.evaluate([*fixed, *x], rest.outputs)[0].reshape(()))
        return evaluate(*batches[:-1], batches[-1][:, None])

    batches = [ShapeDtypeStruct((1, *graph.types[v].shape), graph.types[v].dtype) for v in ids]

    def trace(size: int, is_batch_minor: bool = False) -> Graph:
        rewritten = rewrite_function(apply_rest, rest, request, is_batch_minor)
        return trace_batch(rewritten, variables, [*batches, batch], size)

    # XLA fuses most of a kernel's arrays away. The configurations count too, as a block holds them.
    kernel_bytes = sum(x.evaluate_bytes for x in structures.values()) // 4 + 8 * batch.shape[1]
    chunk_size = select_chunk_size(trace(batch.shape[0]), request, kernel_bytes)
    # The structures' outputs are transposed only for a rest that takes most of the time.
    is_batch_minor = request.allows_single and prefers_batch_minor(chunk_size, request)
    traced = trace(1 if is_batch_minor else chunk_size, is_batch_minor)
    split = ForwardPass(traced, chunk_size, request.shards, frozenset())  # Complex as two parts.
    forward = create_single_pass(traced, chunk_size, request) or split
    if request.is_sampling and not unread_ids and forward.dtype.kind == "c":
        unread = {ids[k] for k in forward.find_phase_inputs() if k < len(ids)}
        read = {node: x for node, x in structures.items() if not unread.issuperset(node.outputs)}
        if 0 < len(read) < len(structures):
            unread_ids = [v for node in structures if node not in read for v in node.outputs]
            return _create_incremental_pass(model, read, variables, batch, request, unread_ids)
    return IncrementalPass(model, tuple(structures.values()), forward)

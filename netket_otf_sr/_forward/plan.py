"""Chooses and caches the forward passes for a model and a batch."""

from collections.abc import Hashable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from netket_otf_sr._forward.construction import (
    ApplyFunction,
    ForwardRequest,
    create_single_pass,
    prefers_batch_minor,
    rewrite_function,
    select_chunk_size,
    trace_batch,
)
from netket_otf_sr._forward.incremental import IncrementalPass
from netket_otf_sr._forward.incremental_plan import plan_incremental
from netket_otf_sr._forward.passes import ForwardPass
from netket_otf_sr._forward.threads import Threads, select_thread_count
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._plan.graph_cost import estimate_graph_cost
from netket_otf_sr._tracing.cache import evict_if_full
from netket_otf_sr._tracing.graph import Graph
from netket_otf_sr._tracing.internals import cache_until_cleared
from netket_otf_sr._tracing.separability import compute_sample_signature


@dataclass(frozen=True, eq=False)
class ForwardPlan:
    full: ForwardPass
    """In the model's own precision."""
    single: ForwardPass | None
    """None if single precision is not allowed, or gains nothing."""
    incremental: IncrementalPass | None
    incremental_reason: str
    """What the incremental pass updates, or why there is none."""
    seconds: float
    """The estimated time of the model on one device's part of the batch."""
    threads: Threads
    request: ForwardRequest

    @property
    def cheap_passes(self) -> list[ForwardPass | IncrementalPass]:
        """In the order in which they are tried."""
        return [x for x in (self.incremental, self.single) if x]


def get_forward_plan(
    apply: ApplyFunction, variables: PyTree, batch: ShapeDtypeStruct, request: ForwardRequest
) -> ForwardPlan | None:
    """Look up or create the plan.

    Args:
        apply: Maps `variables` and configurations to log ψ.
        variables: Only their shapes and dtypes are read.
        batch: The type of the configurations, with shape (count, sites) over all devices.
        request: The options.

    Returns:
        The plan, or None if the model's graph does not prove that its samples are independent.
    """
    leaves, structure = jax.tree.flatten(variables)
    types = tuple(
        ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in map(jax.typeof, leaves)
    )
    key, cache = (apply, structure, types, batch, request), _get_cache()
    if key not in cache:
        evict_if_full(cache)
        with jax.numpy_rank_promotion("allow"):
            cache[key] = _create_plan(apply, jax.tree.unflatten(structure, types), batch, request)
    return cache[key]


@cache_until_cleared
def _get_cache() -> dict[Hashable, ForwardPlan | None]:
    return {}


def _create_plan(
    apply: ApplyFunction, variables: PyTree, batch: ShapeDtypeStruct, request: ForwardRequest
) -> ForwardPlan | None:
    batch_size = batch.shape[0]
    graph = trace_batch(apply, variables, [batch], batch_size)
    output = graph.types[graph.outputs[0]]
    if output.shape != (batch_size,) or not jnp.issubdtype(output.dtype, jnp.inexact):
        return None
    if batch_size == 1 or (signature := compute_sample_signature(graph)) is None:
        return None
    seconds = estimate_graph_cost(graph, request.hardware)[0] / request.shards.count

    def trace_rewritten(size: int, is_batch_minor: bool = False) -> Graph | None:
        """Return None if the model treats a batch of `size` differently."""
        try:
            traced = graph if size == batch_size else trace_batch(apply, variables, [batch], size)
        except Exception:  # The model needs another batch size, and may raise any error for it.
            return None
        if traced is not graph and compute_sample_signature(traced) != signature:
            return None
        rewritten = rewrite_function(apply, graph, request, is_batch_minor)
        return traced if rewritten is apply else trace_batch(rewritten, variables, [batch], size)

    whole = trace_rewritten(batch_size) or graph
    max_count = request.hardware.max_thread_count if request.shards.count == 1 else 1
    threads = Threads(select_thread_count(whole, max_count))
    request = request._replace(
        thread_count=threads.count, memory_limit=request.memory_limit // threads.count
    )
    chunk_size = select_chunk_size(whole, request)
    if not (chunk_graph := whole if chunk_size == batch_size else trace_rewritten(chunk_size)):
        return None
    fastest = (prefers_batch_minor(chunk_size, request) and trace_rewritten(1, True)) or chunk_graph
    single = create_single_pass(fastest, chunk_size, request)
    # A pass that checks another keeps the model's layout.
    full = ForwardPass(chunk_graph if single else fastest, chunk_size, request.shards)
    incremental = plan_incremental(apply, variables, batch, request, signature, single is not None)
    return ForwardPlan(full, single, *incremental, seconds, threads, request)

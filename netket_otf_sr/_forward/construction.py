"""Traces a function of batches, and derives its forward passes and their chunk size."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
from jax import Array, ShapeDtypeStruct

from netket_otf_sr._forward.passes import ForwardPass
from netket_otf_sr._forward.precision import select_single_nodes
from netket_otf_sr._incremental.changes import Space
from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.shards import Shards
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._plan.liveness import estimate_temporaries
from netket_otf_sr._tracing.graph import Graph
from netket_otf_sr._tracing.rewrites import call_rewritten, call_without_ffts, needs_rewrites

MIN_CHUNK_SIZE = 32
"""In configurations, unless a limit requires fewer. Smaller chunks make poor GEMMs. Heuristic."""
MIN_BATCH_MINOR_SIZE = 16
"""In configurations. A smaller chunk does not fill a vector register."""

ApplyFunction = Callable[[PyTree, Array], Array]


class ForwardRequest(NamedTuple):
    """The resolved options of a plan."""

    allows_single: bool
    is_sampling: bool
    """Whether the passes serve a Markov chain, which reads only |ψ| and is corrected."""
    space: Space | None
    """None if the sites have no common small set of states, as an incremental pass needs."""
    max_chunk_size: int | None
    memory_limit: int
    """In bytes per device. Half is for the model's temporaries."""
    hardware: HardwareProfile
    shards: Shards
    thread_count: int = 1
    """The plan sets it, and divides `memory_limit` among the threads."""

    @property
    def part_count(self) -> int:
        """The parts of a batch that are evaluated at once."""
        return self.shards.count * self.thread_count


def trace_batch(
    function: Callable[..., Array],
    variables: PyTree,
    batches: Sequence[ShapeDtypeStruct],
    size: int,
) -> Graph:
    """Trace `function(variables, *batches)`, with `size` rows in each batch."""
    chunks = [ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) for x in batches]
    graph = Graph.from_jaxpr(jax.make_jaxpr(function)(variables, *chunks), primal_only=True)
    return replace(graph, sample_input_count=len(batches))


def rewrite_function(
    function: Callable[..., Array],
    graph: Graph,
    request: ForwardRequest,
    is_batch_minor: bool = False,
) -> Callable[..., Array]:
    """Replace the FFTs and convolutions that `graph` shows by GEMMs, where those are faster."""
    if not (request.hardware.prefer_gemm_rewrites and needs_rewrites(graph)):
        return function
    # That layout has a rule of its own for convolutions.
    return partial(call_without_ffts if is_batch_minor else call_rewritten, function)


def prefers_batch_minor(chunk_size: int, request: ForwardRequest) -> bool:
    return request.hardware.prefer_batch_minor and chunk_size >= MIN_BATCH_MINOR_SIZE


def create_single_pass(
    graph: Graph, chunk_size: int, request: ForwardRequest
) -> ForwardPass | None:
    """Return None if single precision is not allowed, or would change nothing."""
    nodes = select_single_nodes(graph)
    dtypes = {str(graph.types[v].dtype) for node in nodes for v in node.outputs}
    if not (request.allows_single and dtypes & {"float64", "complex64", "complex128"}):
        return None
    # A chain's correction absorbs the error of a GPU's TF32 products.
    precision = jax.lax.Precision.DEFAULT if request.is_sampling else jax.lax.Precision.HIGHEST
    return ForwardPass(graph, chunk_size, request.shards, nodes, precision)


def select_chunk_size(graph: Graph, request: ForwardRequest, extra_bytes: int = 0) -> int:
    """Split each part of the graph's batch into equal chunks that fit the cache.

    Each sample needs `extra_bytes` beside the graph's temporaries.
    """
    batch_size = graph.types[graph.inputs[-1]].shape[0]
    temporaries = estimate_temporaries(graph)
    sample_bytes = max(1, temporaries.batch_bytes // batch_size + extra_bytes)
    # The largest workspace suits a pass that runs once. This one is reused, so it stays in cache.
    cache_bytes = request.hardware.scratch_bytes[:2][-1]
    max_size = min(
        max(MIN_CHUNK_SIZE, cache_bytes // sample_bytes),
        max(1, (request.memory_limit // 2 - temporaries.fixed_bytes) // sample_bytes),
        request.max_chunk_size or batch_size,
    )
    shard_size = batch_size // request.part_count
    chunk_count = -(-shard_size // 2 ** (max_size.bit_length() - 1))
    return -(-shard_size // chunk_count)

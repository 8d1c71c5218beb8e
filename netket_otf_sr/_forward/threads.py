"""Runs a program on several parts of a batch at once, each on a thread of its own.

XLA's CPU backend divides each operation among the cores. The operations on a chunk that fits the
cache are too short for that, and run about as fast on one core.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import itemgetter

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Wrapped

from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._tracing.graph import Graph, Node
from netket_otf_sr._tracing.internals import BLOCKING_PRIMITIVES, expand_numpy_primitive

MIN_THREAD_BATCH_SIZE = 32
"""Fewer configurations per thread make poor GEMMs. Heuristic."""
_COMPILER_OPTIONS = {"xla_backend_optimization_level": 2}
"""On two AVX2 cores, three samplers compiled 20–30% sooner than at level 3, and ran as fast."""


@dataclass(frozen=True, eq=False)
class Threads:
    count: int = 1
    _programs: dict[tuple, Compiled] = field(default_factory=dict)

    def split(self, tree: PyTree) -> list[PyTree]:
        """Divide the first axis of each array among the threads."""
        if self.count == 1:
            return [tree]
        parts = jax.tree.map(lambda x: np.asarray(x).reshape(self.count, -1, *x.shape[1:]), tree)
        return [jax.tree.map(itemgetter(k), parts) for k in range(self.count)]

    def concatenate(self, trees: Sequence[PyTree], like: Array) -> PyTree:
        """Undo `split`, onto the device of `like`."""
        if self.count == 1:
            return trees[0]
        return jax.device_put(jax.tree.map(lambda *x: np.concatenate(x), *trees), like.sharding)

    def map(self, jitted: Wrapped, static: tuple, calls: Sequence[tuple]) -> list[PyTree]:
        """Return `jitted(*static, *arguments)` for each of `calls`, which have equal types."""
        if self.count == 1:
            return [jitted(*static, *arguments) for arguments in calls]
        # JAX's mesh and configuration are local to a thread, so the calling one compiles.
        leaves, structure = jax.tree.flatten(calls[0])
        types = tuple((jax.typeof(x), getattr(x, "sharding", None)) for x in leaves)
        if (key := (jitted, static, structure, types)) not in self._programs:
            self._programs[key] = jitted.lower(*static, *calls[0]).compile(_COMPILER_OPTIONS)
        program = self._programs[key]
        with ThreadPoolExecutor(self.count) as pool:
            return list(pool.map(lambda x: jax.block_until_ready(program(*x)), calls))


def select_thread_count(graph: Graph, max_count: int) -> int:
    """Return a divisor of the graph's batch size, or 1 if concurrent calls could deadlock."""
    batch_size = graph.types[graph.inputs[-1]].shape[0]
    max_count = 1 if _may_block(graph) else min(max_count, batch_size // MIN_THREAD_BATCH_SIZE)
    return max((k for k in range(1, max_count + 1) if batch_size % k == 0), default=1)


def _may_block(graph: Graph) -> bool:
    def may_block(node: Node) -> bool:
        if node.is_opaque:
            jaxpr = expand_numpy_primitive(node.equation)
            return jaxpr is None or _may_block(Graph.from_jaxpr(jaxpr))
        return node.name in BLOCKING_PRIMITIVES or any(map(_may_block, node.get_bodies()))

    return any(map(may_block, graph.nodes))

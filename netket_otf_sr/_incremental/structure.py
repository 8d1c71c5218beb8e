"""What a rule receives and returns."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add, mul
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._incremental.changes import Change, Space
from netket_otf_sr._incremental.degrees import compute_degrees
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._tracing.graph import Apply, Graph, Node
from netket_otf_sr._tracing.rewrites import apply_rewritten

PROBE_BYTES = 2**24
"""The values that a chunk of probes may compute at once, while tables are built. Heuristic."""
MAX_UNROLLED_COUNT = 40
"""Sums of up to this many terms are unrolled. XLA's CPU backend takes 25 µs for any reduction."""


@dataclass(frozen=True, eq=False)
class Model:
    """A model's graph for one configuration, and what is known of its values."""

    graph: Graph
    """Its inputs are the leaves of the variables, and then a batch of one configuration."""
    space: Space
    is_rewritten: bool
    """Whether convolutions and FFTs become matrix products."""

    @cached_property
    def producers(self) -> dict[int, Node]:
        return {v: node for node in self.graph.nodes for v in node.outputs}

    @cached_property
    def degrees(self) -> dict[int, float]:
        """Its keys are the values that depend on the configuration."""
        return compute_degrees(self.graph, self.producers)

    @cached_property
    def weight_ids(self) -> list[int]:
        """The operands of sample-dependent operations that depend on the variables at most."""
        nodes = [node for node in self.graph.nodes if node.outputs[0] in self.degrees]
        return sorted({v for node in nodes for v in node.inputs} - self.degrees.keys())

    @property
    def input_dtype(self) -> np.dtype:
        return self.graph.types[self.graph.inputs[-1]].dtype

    def count_bytes(self, ids: Sequence[int]) -> int:
        return sum(self.graph.types[v].size * self.graph.types[v].dtype.itemsize for v in ids)

    def extract_graph(self, outputs: Sequence[int], given: Sequence[int] = ()) -> Graph:
        """Return the operations that compute `outputs` from the weights, `given` and the input."""
        return self.graph.extract([*self.weight_ids, *given, self.graph.inputs[-1]], outputs)

    def find_source(self, v: int, primitives: Container[str]) -> int:
        """Follow `v` back through `primitives` whose first operand alone is sample-dependent."""
        while (node := self.producers.get(v)) and node.name in primitives:
            if node.inputs[0] not in self.degrees or self.degrees.keys() & node.inputs[1:]:
                break
            v = node.inputs[0]
        return v


class BoundModel:
    """A model with its weights, which evaluates any of its values."""

    def __init__(self, model: Model, variables: PyTree) -> None:
        self.model, self.apply = model, apply_rewritten if model.is_rewritten else Node.apply
        values = model.graph.evaluate(jax.tree.leaves(variables), model.weight_ids)
        self.weights = dict(zip(model.weight_ids, values, strict=True))

    def evaluate(self, outputs: Sequence[int], configuration: Array) -> list[Array]:
        """Compute `outputs` for one configuration, of shape (sites,)."""
        return self.evaluate_from(outputs, {self.model.graph.inputs[-1]: configuration[None]})

    def evaluate_from(
        self, outputs: Sequence[int], given: Mapping[int, Array], apply: Apply | None = None
    ) -> list[Array]:
        """Compute `outputs` from the weights and the `given` values, by id."""
        given = {**self.weights, **given}
        graph = self.model.graph.extract(list(given), outputs)
        return graph.evaluate(list(given.values()), outputs, apply=apply or self.apply)

    def compute_slopes(self, outputs: Sequence[int]) -> list[tuple[Array, Array]]:
        """Return each value of degree 1 with no feature set, and its increment per feature."""
        probes = self.model.space.create_probes(self.model.input_dtype)
        values = self.map_probes(lambda x: self.evaluate(outputs, x), probes, outputs)
        values = [x.astype(jnp.result_type(x, 1.0)) for x in values]
        return [(x[0], x[1:] - x[0]) for x in values]

    def map_probes(
        self, function: Callable[[Array], PyTree], probes: Array, ids: Sequence[int]
    ) -> PyTree:
        """Map `function`, which costs about as much memory as computing `ids`, in chunks."""
        nodes = self.model.extract_graph(ids).nodes
        size = max(1, PROBE_BYTES // max([1, *(self.model.count_bytes(x.outputs) for x in nodes)]))
        if size >= len(probes):
            return jax.vmap(function)(probes)
        return jax.lax.map(function, probes, batch_size=size)


class Kernel(NamedTuple):
    """The update formulas of one structure, for given weights and a single configuration."""

    build: Callable[[Array], PyTree]
    """Maps a configuration to its cache."""
    evaluate: Callable[[PyTree, tuple[Array, ...], Change], Sequence[Array]]
    """Maps caches, the index of one of them and a change to the structure's outputs. The index is
    () if there is only one cache. The outputs are NaN where the formulas do not hold."""
    update: Callable[[PyTree, Change], PyTree]
    """Maps a cache and a change to the cache of the changed configuration."""


class Structure(NamedTuple):
    """A subgraph that a rule can update. Sizes are in bytes, for a change of two sites."""

    description: str
    bind: Callable[[BoundModel], Kernel]
    """Computes the tables, which depend on the weights alone."""
    table_bytes: int
    cache_bytes: int
    evaluate_bytes: int
    """What `Kernel.evaluate` reads and writes."""
    probe_count: int = 0
    """The tables cost this many evaluations of the subgraph."""


Rule = Callable[[Model, Node], Structure | None]
"""Returns a structure whose outputs are those of the operation, if it can."""


def take_entries(array: Array, *index: Array) -> Array:
    """Return `array[index]` with each index clipped to its bounds."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False) if index else array


def sum_columns(x: Array) -> Array:
    """Sum over the last axis."""
    return x.sum(-1) if x.shape[-1] > MAX_UNROLLED_COUNT else reduce(add, jnp.unstack(x, axis=-1))


def sum_rows(rows: Array, factors: Array) -> Array:
    """Return Σ_k factors[k] · rows[k], unrolled so that XLA fuses it with its operands."""
    return reduce(add, map(mul, factors, rows))

"""Forward passes: a model's graph, evaluated on chunks with its weight-only values hoisted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._forward.batch_minor import vectorize_function
from netket_otf_sr._forward.complex_parts import Parts, Value, convert_to_array
from netket_otf_sr._forward.operations import apply_operation, cast_value, downcast_value
from netket_otf_sr._linalg.shards import Shards
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._plan.liveness import find_dependents
from netket_otf_sr._tracing.downcast import get_single_dtype
from netket_otf_sr._tracing.graph import Graph, Loop, Node

Evaluate = Callable[..., Parts]
"""Maps the sample inputs, such as configurations of shape (batch, sites), to the parts of log ψ."""
Environment = dict[int, Any]


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """One way to evaluate log ψ. It is a static argument of the programs that use it."""

    graph: Graph
    """Its inputs are the leaves of the variables, and then the sample inputs. Those are one chunk,
    or one sample, which is then vectorized with the batch as the last axis."""
    chunk_size: int
    shards: Shards
    single_nodes: frozenset[Node] | None = None
    """The operations to downcast. With None, all run as they were traced."""
    matmul_precision: jax.lax.Precision = jax.lax.Precision.HIGHEST
    """Of the downcast matrix products."""

    @property
    def is_batch_minor(self) -> bool:
        return self.graph.types[self.graph.inputs[-1]].shape[0] != self.chunk_size

    @property
    def dtype(self) -> np.dtype:
        """Of the model's log ψ."""
        return self.graph.types[self.graph.outputs[0]].dtype

    def bind(self, variables: PyTree) -> Evaluate:
        """Compute the values that depend on `variables` alone. Call it outside any loop.

        Returns:
            The function that evaluates a batch, which is sharded and has any size.
        """
        graph = self.graph
        dependent = find_dependents(graph, *graph.sample_inputs)
        weights: Environment = {v: self._load_constant(v) for v in graph.constants}
        weights |= zip(graph.inputs, map(jnp.asarray, jax.tree.leaves(variables)), strict=False)
        weight_nodes = [node for node in graph.nodes if dependent.isdisjoint(node.outputs)]
        self._run_nodes(weight_nodes, weights, {})
        single_ids = {v for node in self.single_nodes or () for v in node.inputs} - dependent
        single_weights = {
            v: cast_value(weights[v], get_single_dtype(graph.types[v].dtype))
            for v in sorted(single_ids)
        }
        sample_nodes = [node for node in graph.nodes if not dependent.isdisjoint(node.outputs)]

        def evaluate_graph(*chunks: Array) -> Parts:
            environment = weights | dict(zip(graph.sample_inputs, chunks, strict=True))
            self._run_nodes(sample_nodes, environment, single_weights)
            log_psi = cast_value(environment[graph.outputs[0]], self.dtype)
            return Parts(*Parts.from_value(log_psi).fill_zeros())

        evaluate_chunk: Evaluate = evaluate_graph
        if self.is_batch_minor:
            types = [graph.types[v] for v in graph.sample_inputs]
            evaluate_chunk = vectorize_function(evaluate_graph, types, self.chunk_size)
        evaluate = partial(_map_chunks, evaluate_chunk, self.chunk_size)
        return evaluate if self.shards.count == 1 else partial(self.shards.map, evaluate)

    def join_parts(self, x: Parts) -> Array:
        """Return `x` in the dtype of log ψ."""
        return convert_to_array(x if self.dtype.kind == "c" else x.fill_zeros()[0], self.dtype)

    def find_phase_inputs(self) -> list[int]:
        """Return the indices of the sample inputs that log |ψ| does not depend on."""
        count, types = (
            self.graph.sample_input_count,
            [self.graph.types[v] for v in self.graph.inputs],
        )
        unsharded = replace(self, chunk_size=types[-1].shape[0], shards=Shards())
        graph = Graph.trace(lambda *x: unsharded.bind(x[:-count])(*x[-count:]).real, *types)
        read_ids = {*graph.outputs, *(v for node in graph.nodes for v in node.inputs)}
        return [k for k, v in enumerate(graph.inputs[-count:]) if v not in read_ids]

    @cached_property
    def _zero_ids(self) -> set[int]:
        """The zero parts of complex constants, and their multiples.

        JAX 0.12 traces the real part of `1j * phase` as `0 * phase`, which XLA would compute.
        """
        zero_ids: set[int] = set()
        for node in self.graph.nodes:
            if node.name in ("real", "imag") and node.inputs[0] in self.graph.constants:
                constant = np.asarray(self.graph.constants[node.inputs[0]])
                zero_ids.update(() if getattr(constant, node.name).any() else node.outputs)
            elif node.name == "mul" and not zero_ids.isdisjoint(node.inputs):
                zero_ids.update(node.outputs)
        return zero_ids

    def _load_constant(self, v: int) -> Value:
        constant, dtype = self.graph.constants[v], self.graph.types[v].dtype
        if self.single_nodes is not None and jnp.issubdtype(dtype, jnp.complexfloating):
            return Parts.from_constant(np.asarray(constant, dtype))
        return jnp.asarray(constant, dtype)

    def _run_nodes(
        self, nodes: Sequence[Node], environment: Environment, single_weights: Environment
    ) -> None:
        """Evaluate top-level `nodes`, and add their results to `environment`."""
        for node in nodes:
            is_single = node in (self.single_nodes or ())
            overrides = single_weights if is_single else {}
            operands: list[Any] = [overrides.get(v, environment[v]) for v in node.inputs]
            if isinstance(node, Loop):
                environment |= self._run_loop(node, operands, is_single)
            elif self.single_nodes is None:
                environment |= zip(node.outputs, node.apply(operands), strict=True)
            elif (v := node.outputs[0]) in self._zero_ids:
                environment[v] = jnp.zeros(self.graph.types[v].shape, self.graph.types[v].dtype)
            else:
                results = apply_operation(
                    self.graph, node, operands, is_single, self.matmul_precision
                )
                environment |= zip(node.outputs, results, strict=True)

    def _run_loop(self, loop: Loop, operands: Sequence[Value], is_single: bool) -> Environment:
        def apply_in_single(node: Node, inputs: Sequence[Any]) -> list[Any]:
            results = apply_operation(self.graph, node, inputs, True, self.matmul_precision)
            return list(map(downcast_value, results))

        pairs = zip(loop.inputs, operands, strict=True)
        if is_single:
            values: Environment = {v: downcast_value(x) for v, x in pairs}
            return loop.run(values, set(), {}, apply_in_single)
        arrays = {v: convert_to_array(x, self.graph.types[v].dtype) for v, x in pairs}
        return loop.run(arrays, set(), {}, Node.apply)


def pad_rows(x: Array, multiple: int) -> Array:
    """Repeat the last row of `x` until its length is divisible by `multiple`."""
    return jnp.concatenate([x, jnp.broadcast_to(x[-1:], (-len(x) % multiple, *x.shape[1:]))])


def _map_chunks(evaluate_chunk: Evaluate, chunk_size: int, *batches: Array) -> Parts:
    if (count := len(batches[0])) == chunk_size:
        return evaluate_chunk(*batches)
    chunks = [pad_rows(x, chunk_size).reshape(-1, chunk_size, *x.shape[1:]) for x in batches]
    results = jax.lax.map(lambda x: evaluate_chunk(*x), chunks)
    return jax.tree.map(lambda x: x.ravel()[:count], results)

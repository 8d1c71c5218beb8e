"""Finds the operations at which a rounding error can make a model's result jump."""

from collections import defaultdict
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._tracing.axis_labels import ELEMENTWISE_PRIMITIVES
from netket_otf_sr._tracing.graph import Graph, Loop, Node
from netket_otf_sr._tracing.internals import is_concrete

_STEP_PRIMITIVES = {"floor", "ceil", "round", "rem", "argmax", "argmin", "sort", "top_k"}
_BRANCH_VALUES = {
    **dict.fromkeys(("lt", "le", "gt", "ge"), (False, True)),
    "sign": (-1, 1),
    "bitcast_convert_type": (-1, 0),  # In `signbit`, which keeps the sign of these integers.
}
"""The results on both sides of an operation's only threshold."""
_SCALAR_PRIMITIVES = ELEMENTWISE_PRIMITIVES - {"sharding_constraint", "reshard"} | {*_BRANCH_VALUES}
BRANCH_TOLERANCE = 1e-6
"""Branches join if their values at the threshold differ by a few float32 roundings at most."""


def find_discontinuities(graph: Graph) -> set[Node]:
    """Return the step functions of floating-point values, less those whose branches join."""
    nodes = [node for node in graph.walk() if not isinstance(node, Loop)]
    steps = {node for node in nodes if any(map(find_discontinuities, node.get_bodies()))}
    # A sign beside the log-modulus is the polar form, as in a log-determinant.
    logarithm_ids = {node.inputs[0] for node in nodes if node.name == "log"}
    polar_ids = {x.inputs[0] for x in nodes if x.name == "abs" and x.outputs[0] in logarithm_ids}
    polar_ids |= {x.outputs[0] for x in nodes if x.name == "sign" and x.inputs[0] in polar_ids}
    branches = []
    for node in nodes:
        if not any(jnp.issubdtype(graph.types[v].dtype, jnp.inexact) for v in node.inputs):
            continue
        dtype = node.params["new_dtype"] if node.name == "convert_element_type" else float
        if node.name in _STEP_PRIMITIVES or jnp.issubdtype(dtype, jnp.integer):
            steps.add(node)
        elif node.name in _BRANCH_VALUES and polar_ids.isdisjoint(node.inputs):
            branches.append(node)
    if branches:
        probe = _ThresholdProbe(graph)
        limits = jax.device_get(jax.jit(lambda: [probe.compute_limits(x) for x in branches])())
        for node, (below, above) in zip(branches, limits, strict=True):
            if not np.allclose(below, above, BRANCH_TOLERANCE, BRANCH_TOLERANCE):
                steps.add(node)
    return steps


class _ThresholdProbe:
    """Evaluates the elementwise operations around a branch on scalars, at its threshold."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.consumers = graph, defaultdict(list)
        self.producers = {v: node for node in graph.walk() for v in node.outputs}
        self.result_ids = set(graph.outputs)
        for node in graph.walk():
            for v in node.inputs:
                self.consumers[v].append(node)
            if isinstance(node, Loop):
                self.result_ids |= {x[2] for x in node.carries} | {v for v, _ in node.stacks}

    def compute_limits(self, branch: Node) -> list[list[Array]]:
        """Return, for each side of the threshold, the values that other operations then read."""
        region, exits = [branch.outputs[0]], set()
        for v in region:
            inner = [x.outputs[0] for x in self.consumers[v] if self._is_scalar(x)]
            if v in self.result_ids or len(inner) < len(self.consumers[v]):
                exits.add(v)
            region += [x for x in dict.fromkeys(inner) if x not in region]
        return [
            [x for flag in (False, True) for x in self._evaluate(branch, side, flag, sorted(exits))]
            for side in _BRANCH_VALUES[branch.name]
        ]

    def _is_scalar(self, node: Node) -> bool:
        is_broadcast = (
            node.name == "broadcast_in_dim" and not self.graph.types[node.inputs[0]].shape
        )
        return is_broadcast or node.name in _SCALAR_PRIMITIVES

    def _evaluate(self, branch: Node, side: int, flag: bool, ids: list[int]) -> list[Array]:
        """Unknown Booleans are `flag`, and other unknown values are arbitrary and distinct."""
        graph, given = self.graph, dict[int, Any]()

        def compute_value(v: int) -> Array:
            node, dtype = self.producers.get(v), graph.types[v].dtype
            if v in given:
                return jnp.asarray(given[v]).astype(dtype)
            if (
                v in graph.constants
                and graph.types[v].size == 1
                and is_concrete(graph.constants[v])
            ):
                return jnp.asarray(graph.constants[v], dtype).reshape(())
            if node and self._is_scalar(node):
                operands = list(map(get_value, node.inputs))
                return operands[0] if node.name == "broadcast_in_dim" else node.apply(operands)[0]
            number = 0.3 + v * 0.618 % 0.5 + (0.4j if dtype.kind == "c" else 0)
            return jnp.asarray(number if jnp.issubdtype(dtype, jnp.inexact) else flag, dtype)

        get_value = cache(compute_value)
        varying, *others = sorted(branch.inputs, key=graph.is_constant)
        given[varying] = get_value(others[0]) if others else 0.0
        given[branch.outputs[0]] = side
        if (part := self.producers.get(varying)) and part.name in ("real", "imag"):
            parts = (given[varying], 0.4)[:: 1 if part.name == "real" else -1]
            given[part.inputs[0]] = parts[0] + 1j * parts[1]
        get_value.cache_clear()
        return list(map(get_value, ids))

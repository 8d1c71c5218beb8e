"""Finds the operations that combine weights with data, and groups the parameters by them.

A weight is a value computed from parameters alone. Data is any value that depends on the sample.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import jax.numpy as jnp
from jax import Array

from netket_otf_sr._jacobian.masks import Mask, find_mask
from netket_otf_sr._jacobian.rules import Layer, match_layer
from netket_otf_sr._linalg.types import Shape
from netket_otf_sr._linalg.vector import Vector
from netket_otf_sr._tracing.graph import Graph, Loop, Node

_Steps = tuple[tuple[tuple[int, ...] | None, Shape], ...]


@dataclass(frozen=True, eq=False)
class Use:
    """An operation that combines a weight with data."""

    weight: int
    leaves: frozenset[int]
    """The indices of the parameter leaves that the weight depends on."""
    primitive: str
    layer: Layer | None
    """None if no rule matches the operation."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Maps a kernel leaf to a layer's matrices by reordering. A bias becomes the last row."""

    layer: Layer
    steps: _Steps
    """From the kernel to the weight: pairs of an optional axis permutation and a new shape."""
    has_bias: bool

    def __call__(self, leaves: Vector) -> list[Array]:
        weight = leaves[0]
        for order, shape in self.steps:
            weight = (weight if order is None else weight.transpose(order)).reshape(shape)
        bias = [x.reshape(1, 1, -1) for x in leaves[1:]]
        return [jnp.concatenate([self.layer.as_matrices(weight), *bias], 1)]


@dataclass(frozen=True, eq=False)
class Group:
    """Parameters that reach the output only through `layers`."""

    leaves: tuple[int, ...]
    layers: tuple[Layer, ...]
    layout: Layout | None
    """None if the weights are transformed, or used in more than one arrangement."""
    mask: Mask | None = None

    @property
    def has_bias(self) -> bool:
        return self.layout is not None and self.layout.has_bias


class ParameterUseAnalysis:
    """The uses of the parameters, which are the first `n_leaves` values of a one-sample graph."""

    def __init__(self, graph: Graph, n_leaves: int) -> None:
        self.graph, self.n_leaves = graph, n_leaves
        self._producer = {v: node for node in graph.walk() for v in node.outputs}
        self._consumers: dict[int, list[Node | None]] = defaultdict(list)
        self._sources = defaultdict(frozenset, {v: frozenset([v]) for v in range(n_leaves)})
        self._data_ids = {graph.inputs[-1]}
        self.uses: list[Use] = []
        self._visit(graph.nodes)
        self._record_escapes(graph.outputs, "the output")

    def get_uses(self, leaf: int) -> list[Use]:
        return [use for use in self.uses if leaf in use.leaves]

    def find_groups(self) -> list[Group]:
        """Group the leaves whose uses are all layers. Leaves that share a use share a group."""
        components: list[set[int]] = []
        covered = {k for k in range(self.n_leaves) if all(u.layer for u in self.get_uses(k))}
        for use in self.uses:
            if members := covered & use.leaves:
                merged = members.union(*(s for s in components if s & members))
                components = [s for s in components if not s & members] + [merged]
        return [self._build_group(sorted(leaves)) for leaves in components]

    def _visit(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if self._data_ids.isdisjoint(node.inputs):
                leaves = frozenset[int]().union(*(self._sources[v] for v in node.inputs))
                self._sources.update(dict.fromkeys(node.outputs, leaves))
                continue
            self._data_ids.update(node.outputs)
            if isinstance(node, Loop):
                self._visit_loop(node)
                continue
            for operand_index, v in enumerate(node.inputs):
                self._consumers[v].append(node)
                if leaves := self._sources[v]:
                    self.uses.append(
                        Use(v, leaves, node.name, self._match_layer(node, operand_index))
                    )

    def _visit_loop(self, loop: Loop) -> None:
        self._data_ids.update(carry[1] for carry in loop.carries)
        for outer, v in loop.slices:
            self._consumers[outer].append(None)
            self._sources[v] = self._sources[outer]
            if outer in self._data_ids:
                self._data_ids.add(v)
        self._visit(loop.nodes)
        carried = [carry[k] for carry in loop.carries for k in (0, 2)]
        self._record_escapes(carried + [v for v, _ in loop.stacks], "scan")

    def _record_escapes(self, values: Sequence[int], consumer_name: str) -> None:
        """Record each weight among `values`, which leave their scope, as a use without a layer."""
        for v in values:
            self._consumers[v].append(None)
            if leaves := self._sources[v]:
                self.uses.append(Use(v, leaves, consumer_name, None))

    def _match_layer(self, node: Node, operand_index: int) -> Layer | None:
        if all(map(self._is_differentiable, (node.inputs[operand_index], node.outputs[0]))):
            return match_layer(self.graph, node, operand_index)
        return None

    def _is_differentiable(self, v: int) -> bool:
        entries = self._get_size(v) * prod(self.graph.steps[v])
        return entries > 0 and jnp.issubdtype(self.graph.types[v].dtype, jnp.inexact)

    def _build_group(self, leaves: Sequence[int]) -> Group:
        layers_by_weight = defaultdict(list)
        for use in self.uses:
            if use.layer and use.leaves.intersection(leaves):
                layers_by_weight[use.weight, use.layer.as_matrices].append(use.layer)
        layers = tuple(
            replace(tied[0], calls=tuple(call for layer in tied for call in layer.calls))
            for tied in layers_by_weight.values()
        )
        origin, steps = self._trace_rearrangement(layers[0].weight)
        if len(layers) > 1 or [origin] != leaves:
            mask = find_mask(self.graph, leaves[0]) if len(leaves) == 1 else None
            return Group(tuple(leaves), layers, None, mask)
        bias = self._find_bias(layers[0], origin)
        return Group((origin, *bias), layers, Layout(layers[0], steps, bool(bias)))

    def _find_bias(self, layer: Layer, kernel: int) -> list[int]:
        """Return the leaf, if any, that is added to the layer's output and used nowhere else."""
        output = layer.calls[0].output
        node, *others = self._consumers[output]
        is_single_product = layer.positions == layer.shape[0] == 1 and not self.graph.steps[output]
        if others or node is None or node.name != "add" or not is_single_product:
            return []
        (addend,) = set(node.inputs) - {output}
        origin, steps = self._trace_rearrangement(addend)
        is_bias = (
            origin < self.n_leaves
            and len(self.get_uses(origin)) == 1
            and all(order is None for order, _ in steps)
            and self._get_size(origin) == self._get_size(node.outputs[0]) == layer.shape[2]
            and self._is_complex(origin) == self._is_complex(kernel)
        )
        return [origin] if is_bias else []

    def _trace_rearrangement(self, v: int) -> tuple[int, _Steps]:
        """Return the origin of `v` before any reordering or promotion, and the `Layout.steps`."""
        steps = []
        while (node := self._producer.get(v)) and self._is_rearrangement(node):
            order = node.params.get("permutation") or node.params.get("dimensions")
            steps.append((None if node.name == "squeeze" else order, self.graph.types[v].shape))
            v = node.inputs[0]
        return v, tuple(reversed(steps))

    def _is_rearrangement(self, node: Node) -> bool:
        if node.name == "convert_element_type":
            before, after = node.inputs[0], node.outputs[0]
            keeps_imag = self._is_complex(after) or not self._is_complex(before)
            return keeps_imag and self._is_differentiable(after)
        is_reshape = node.name in ("reshape", "transpose", "squeeze", "broadcast_in_dim", "copy")
        return is_reshape and self._get_size(node.inputs[0]) == self._get_size(node.outputs[0])

    def _get_size(self, v: int) -> int:
        return prod(self.graph.types[v].shape)

    def _is_complex(self, v: int) -> bool:
        return jnp.issubdtype(self.graph.types[v].dtype, jnp.complexfloating)

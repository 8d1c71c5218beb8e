"""The backward pass of one sample, capturing each layer's inputs and output cotangents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from netket_otf_sr._jacobian.complex_analysis import find_nonzero_parts
from netket_otf_sr._jacobian.layers import Group
from netket_otf_sr._jacobian.model import Inputs
from netket_otf_sr._jacobian.rules import Layer
from netket_otf_sr._linalg import vector
from netket_otf_sr._linalg.types import PyTree, PyTreeDef
from netket_otf_sr._linalg.vector import Vector, cast
from netket_otf_sr._tracing.graph import Graph


class LayerCaptures(NamedTuple):
    """The result of one backward pass. Its leaves are arrays, or the `Parts` of those arrays."""

    inputs: list[list[Any]]
    """Per group and layer: (heads, positions, fan_in)."""
    deltas: list[list[Any]]
    """Per group and layer, the cotangent of the output: (heads, positions, fan_out)."""
    rows: list[Any]
    """Per stored leaf, its gradient."""


@dataclass(frozen=True, eq=False)
class Backward:
    graph: Graph
    """The model on a batch of one sample."""
    groups: Sequence[Group]
    stored: Sequence[int]
    """The indices of the leaves that are differentiated directly."""

    def linearize(
        self, parameters: Vector, state: PyTree, sample: Array
    ) -> Callable[[ArrayLike], LayerCaptures]:
        """Run the forward pass.

        Args:
            parameters: All parameter leaves.
            state: The model's other variables.
            sample: One configuration, of shape (sites,).

        Returns:
            A function that runs the backward pass for a scalar cotangent of log ψ.
        """
        graph = self.graph
        calls = [call for group in self.groups for x in group.layers for call in x.calls]

        def log_psi(stored: Vector, offsets: dict[int, Array]) -> tuple[Array, dict[int, Array]]:
            leaves = vector.replace_leaves(parameters, self.stored, stored)
            arguments = [*leaves, *jax.tree.leaves(state), sample[None]]
            value_ids = [*graph.outputs, *(call.data for call in calls)]
            output, *data = graph.evaluate(arguments, value_ids, offsets)
            return output[0], dict(zip(value_ids[1:], data, strict=True))

        # The cotangent of a zero offset added to a layer's output is that of the output.
        types = {call.output: graph.types[call.output] for call in calls}
        offsets = {v: jnp.zeros(graph.steps[v] + t.shape, t.dtype) for v, t in types.items()}
        stored = vector.select(parameters, self.stored)
        output, pullback, data = jax.vjp(log_psi, stored, offsets, has_aux=True)

        def run_backward(cotangent: ArrayLike) -> LayerCaptures:
            rows, deltas = pullback(cast(jnp.asarray(cotangent), output.dtype))
            return LayerCaptures(
                [[_arrange_inputs(x, data, g.has_bias) for x in g.layers] for g in self.groups],
                [[_arrange_deltas(x, deltas) for x in g.layers] for g in self.groups],
                rows,
            )

        return run_backward

    def find_nonzero_parts(
        self, inputs: Inputs, cotangents: Sequence[complex]
    ) -> list[LayerCaptures]:
        """Return, per cotangent, the planes of each capture that are not structurally zero."""

        def run_backward(inputs: Inputs, cotangent: Array) -> LayerCaptures:
            sample = inputs.flat().samples[0]
            return self.linearize(inputs.parameters, inputs.state, sample)(cotangent)

        graph = Graph.trace(run_backward, inputs, 1j)
        placeholders = [[0] * len(group.layers) for group in self.groups]
        structure: PyTreeDef = jax.tree.structure(
            LayerCaptures(placeholders, placeholders, list(self.stored))
        )
        return [structure.unflatten(find_nonzero_parts(graph, c)) for c in cotangents]


def _arrange_inputs(layer: Layer, data: dict[int, Array], has_bias: bool) -> Array:
    """Concatenate the inputs of all calls along positions. A bias adds a constant input of 1."""
    x = jnp.concatenate([call.as_inputs(data[call.data]) for call in layer.calls], 1)
    return jnp.concatenate([x, jnp.ones((1, 1, 1), x.dtype)], 2) if has_bias else x


def _arrange_deltas(layer: Layer, deltas: dict[int, Array]) -> Array:
    return jnp.concatenate([call.as_outputs(deltas[call.output]) for call in layer.calls], 1)

"""Proves which values of a model are polynomials in the features of its configuration."""

from collections.abc import Mapping
from math import inf

import jax.numpy as jnp

from netket_otf_sr._tracing.axis_labels import ELEMENTWISE_PRIMITIVES
from netket_otf_sr._tracing.graph import Graph, Node

LAYOUT_PRIMITIVES = {
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "rev", "slice", "dynamic_slice"),
    *("split", "unstack", "stack", "concatenate", "tile", "pad", "gather", "copy", "copy_p"),
    *("stop_gradient", "sharding_constraint"),
}
"""Each entry of a result is an entry of a data operand."""
_LINEAR_PRIMITIVES = {
    *LAYOUT_PRIMITIVES,
    *("add", "add_any", "sub", "neg", "div", "select_n", "reduce_sum", "reduce_window_sum"),
    *("cumsum", "fft", "real", "imag", "conj", "complex", "convert_element_type"),
}
"""Linear over the real numbers in their data operands."""
_PRODUCT_PRIMITIVES = {"mul", "dot_general", "conv_general_dilated"}


def get_data_indices(node: Node) -> range:
    """Return the indices of the operands that are no predicate, index or divisor."""
    if node.name in ("gather", "dynamic_slice", "div"):
        return range(1)
    return range(node.name == "select_n", len(node.inputs))


def compute_degrees(graph: Graph, producers: Mapping[int, Node]) -> dict[int, float]:
    """Return the degree of each value that depends on the configuration, or inf if it has none.

    Any function of one site has degree 1. So the analysis also tracks the values of which each
    entry depends on one site. Those with the same source have the same site at each entry.

    Args:
        graph: A model, whose last input is one configuration.
        producers: The operation that defines each value.
    """
    sources, degrees = {graph.inputs[-1]: graph.inputs[-1]}, {graph.inputs[-1]: 1.0}
    for node in graph.nodes:
        if not (operands := {v for v in node.inputs if v in degrees}):
            continue
        has_fixed_layout = operands <= {node.inputs[k] for k in get_data_indices(node)}
        if operands <= sources.keys():
            operand_sources = {sources[v] for v in operands}
            if node.name in ELEMENTWISE_PRIMITIVES and len(operand_sources) == 1:
                sources |= dict.fromkeys(node.outputs, *operand_sources)
            elif (node.name in LAYOUT_PRIMITIVES and has_fixed_layout) or _is_embedding(
                graph, node, producers, degrees
            ):
                sources |= {v: v for v in node.outputs}
        degree = 1 if node.outputs[0] in sources else _combine_degrees(graph, node, degrees)
        degrees |= dict.fromkeys(node.outputs, degree)
    return degrees


def _is_embedding(
    graph: Graph, node: Node, producers: Mapping[int, Node], degrees: Mapping[int, float]
) -> bool:
    """Whether it gathers from weights, with one component of each index that is not fixed."""
    if node.name != "gather" or node.inputs[0] in degrees:
        return False
    indices = node.inputs[1]
    is_joined = indices in producers and producers[indices].name == "concatenate"
    components = producers[indices].inputs if is_joined else [indices]
    widths = [graph.types[v].shape[-1] for v in components if v in degrees]
    return graph.types[indices].shape[-1] == 1 or widths == [1]


def _combine_degrees(graph: Graph, node: Node, degrees: Mapping[int, float]) -> float:
    operands = [degrees.get(v, 0) for v in node.inputs]
    dtype = graph.types[node.outputs[0]].dtype
    is_rounded = not jnp.issubdtype(dtype, jnp.inexact) and (
        node.name == "div" or jnp.issubdtype(graph.types[node.inputs[0]].dtype, jnp.inexact)
    )
    if is_rounded or not jnp.issubdtype(dtype, jnp.number):
        return inf
    if node.name in _PRODUCT_PRIMITIVES:
        return sum(operands)
    if node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2):
        return 2 * operands[0]
    is_fixed = not any(x for k, x in enumerate(operands) if k not in get_data_indices(node))
    return max(operands) if node.name in _LINEAR_PRIMITIVES and is_fixed else inf

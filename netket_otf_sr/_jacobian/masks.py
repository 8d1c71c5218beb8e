"""Finds the entries of a parameter that a constant mask removes, as in an autoregressive layer."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from netket_otf_sr._tracing.graph import Graph
from netket_otf_sr._tracing.internals import evaluate_eagerly, is_concrete

MIN_MASKED_FRACTION = 1 / 8
"""With fewer zero columns, selecting the others costs more than it saves. Heuristic."""


@dataclass(frozen=True, eq=False)
class Mask:
    kept_indices: np.ndarray
    """The flat indices of the leaf's entries that can affect the model."""
    zero_column_count: int
    """The real coordinates of the other entries."""


def find_mask(graph: Graph, leaf: int) -> Mask | None:
    """Return None unless the model only multiplies input `leaf` by constants with many zeros."""
    shape, aliases, factors = graph.types[leaf].shape, {leaf}, []
    for node in graph.walk():
        if aliases.isdisjoint(node.inputs):
            continue
        if node.name in ("convert_element_type", "real", "imag"):
            aliases.update(node.outputs)
            continue
        others = [v for v in node.inputs if v not in aliases]
        if node.name != "mul" or [graph.types[v].shape for v in others] != [shape]:
            return None
        factors += others
    if not (factors and all(map(graph.is_constant, factors)) and is_concrete(graph.constants)):
        return None
    with evaluate_eagerly():
        is_kept = np.any(jax.device_get(jax.jit(lambda: graph.evaluate([], factors))()), 0)
    if not 0 < is_kept.mean() <= 1 - MIN_MASKED_FRACTION:
        return None
    plane_count = 1 + jnp.issubdtype(graph.types[leaf].dtype, jnp.complexfloating)
    return Mask(np.flatnonzero(is_kept).astype(np.int32), plane_count * int(np.sum(~is_kept)))

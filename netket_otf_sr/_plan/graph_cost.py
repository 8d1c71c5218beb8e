"""What one evaluation of a model costs."""

from functools import lru_cache
from math import prod

import jax.numpy as jnp

from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._plan.analysis import nbytes
from netket_otf_sr._tracing.graph import Graph, Loop, Node

LU_FMAS_PER_ENTRY = 500
"""A small LU factorization takes as long as this many of a GEMM's multiply-adds per entry.
Measured for orders 5 and 25 on two AVX2 cores."""


@lru_cache(maxsize=1)
def estimate_graph_cost(graph: Graph, hardware: HardwareProfile) -> tuple[float, float]:
    """Return the seconds that evaluating `graph` takes, and the number of operations it runs.

    The seconds exclude the overhead per operation, which depends on the number of chunks.
    """
    seconds, operation_count = 0.0, 0.0
    for node in graph.walk():
        step_count = prod(graph.steps[node.outputs[0]]) if node.outputs else 0
        nested = (
            []
            if isinstance(node, Loop)
            else [estimate_graph_cost(x, hardware) for x in node.get_bodies()]
        )
        seconds += step_count * (
            _estimate_node_seconds(graph, node, hardware) + sum(cost[0] for cost in nested)
        )
        operation_count += step_count * (1 + sum(cost[1] for cost in nested))
    return seconds, operation_count


def _estimate_node_seconds(graph: Graph, node: Node, hardware: HardwareProfile) -> float:
    output = [graph.types[v] for v in node.outputs]
    seconds = hardware.seconds_per_byte * nbytes(output)
    if node.name in ("dot_general", "conv_general_dilated"):
        shape = graph.types[node.inputs[1]].shape
        if node.name == "dot_general":
            contraction_size = prod(shape[axis] for axis in node.params["dimension_numbers"][0][1])
        else:
            contraction_size = prod(
                shape[axis] for axis in node.params["dimension_numbers"].rhs_spec[1:]
            )
        # In float32 multiply-adds, which scale with the itemsize.
        fma = contraction_size * nbytes(output) / 4 * (1 + 2 * jnp.iscomplexobj(output[0]))
        seconds += hardware.seconds_per_fma * fma
    if node.name == "lu":
        fma = (LU_FMAS_PER_ENTRY + output[0].shape[-1]) * nbytes(output[:1]) / 4
        seconds += hardware.seconds_per_fma * fma
    return seconds

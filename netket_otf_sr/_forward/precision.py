"""Selects the operations of a model that may run in single precision."""

from netket_otf_sr._forward.discontinuities import find_discontinuities
from netket_otf_sr._plan.liveness import find_dependents
from netket_otf_sr._tracing.graph import Graph, Node


def select_single_nodes(graph: Graph) -> frozenset[Node]:
    """Return the top-level operations to downcast.

    Three kinds keep the model's precision. Those on weights alone run once per call. Those that
    give one number per sample cost little, and log ψ is large beside its differences. Those that
    feed a discontinuity would turn a rounding error into a large error on rare configurations.

    Args:
        graph: A model, whose last input is the samples.
    """
    dependent = find_dependents(graph, *graph.sample_inputs)
    batch_size = graph.types[graph.inputs[-1]].shape[0]
    discontinuities = find_discontinuities(graph)
    exact_ids: set[int] = set()
    selected = set()
    for node in reversed(graph.nodes):
        operands = () if node.name == "reduce_sum" else node.inputs
        is_wide = any(graph.types[v].size > batch_size for v in (*operands, *node.outputs))
        is_exact = not discontinuities.isdisjoint(graph.walk([node]))
        if is_exact or not exact_ids.isdisjoint(node.outputs):
            exact_ids.update(node.inputs)
        elif is_wide and not dependent.isdisjoint(node.outputs):
            selected.add(node)
    return frozenset(selected)

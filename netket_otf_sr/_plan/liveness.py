"""The peak size of a graph's intermediate values, if each is freed after its last use."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from netket_otf_sr._tracing.graph import Graph, Loop, Node


class Temporaries(NamedTuple):
    """Peak bytes of the intermediate values of a forward pass."""

    batch_bytes: int
    """Of those that depend on the samples, for the graph's whole batch."""
    fixed_bytes: int
    """Of all others, such as transformed weights."""


def estimate_temporaries(graph: Graph) -> Temporaries:
    """Estimate them for the operations in program order, with none fused.

    Args:
        graph: A model, whose last inputs are the samples.
    """
    dependent = find_dependents(graph, *graph.sample_inputs)
    return Temporaries(
        _estimate_peak_bytes(graph, graph.nodes, dependent.__contains__),
        _estimate_peak_bytes(graph, graph.nodes, lambda v: v not in dependent),
    )


def _estimate_peak_bytes(
    graph: Graph, nodes: Sequence[Node], is_counted: Callable[[int], bool]
) -> int:
    """Of the values that `nodes` define and `is_counted` accepts. Unused ones are never freed."""
    last_uses = {v: index for index, node in enumerate(nodes) for v in node.inputs}
    live: dict[int, int] = {}
    peak = 0
    for index, node in enumerate(nodes):
        outputs = [v for v in node.outputs if is_counted(v) and hasattr(graph.types[v], "shape")]
        live |= {v: graph.types[v].size * graph.types[v].dtype.itemsize for v in outputs}
        if isinstance(node, Loop):
            nested = [_estimate_peak_bytes(graph, node.nodes, is_counted)]
        else:
            bodies = node.get_bodies() if outputs else ()
            nested = [_estimate_peak_bytes(x, x.nodes, lambda _: True) for x in bodies]
        peak = max(peak, sum(live.values()) + max(nested, default=0))
        for v in node.inputs:
            if last_uses[v] == index:
                live.pop(v, None)
    return peak


def find_dependents(graph: Graph, *sources: int) -> set[int]:
    """Return the ids of the values that depend on `sources`, their own included."""
    successors = defaultdict(list)
    for node in graph.walk():
        for operand, result in _list_edges(node):
            successors[operand].append(result)
    dependents, pending = set(), list(sources)
    while pending:
        if (v := pending.pop()) not in dependents:
            dependents.add(v)
            pending += successors[v]
    return dependents


def _list_edges(node: Node) -> Iterator[tuple[int, int]]:
    """The (operand, result) pairs of `node` itself, without those of a loop's body."""
    if not isinstance(node, Loop):
        yield from ((operand, result) for operand in node.inputs for result in node.outputs)
        return
    yield from (*node.slices, *node.stacks)
    for initial, before_step, after_step, final in node.carries:
        yield from ((initial, before_step), (after_step, before_step), (before_step, final))

"""Finds the structures of a model, and selects those that are cheaper to update than to compute."""

from collections.abc import Callable, Hashable
from functools import cache

import jax
import numpy as np

from netket_otf_sr._incremental.changes import Space
from netket_otf_sr._incremental.determinants import DETERMINANT_FUNCTIONS, match_determinant
from netket_otf_sr._incremental.log_cosh import match_log_cosh
from netket_otf_sr._incremental.polynomials import match_linear_map, match_quadratic_form
from netket_otf_sr._incremental.structure import Model, Rule, Structure
from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._plan.graph_cost import estimate_graph_cost
from netket_otf_sr._tracing.cache import evict_if_full
from netket_otf_sr._tracing.graph import Graph, Node
from netket_otf_sr._tracing.internals import cache_until_cleared
from netket_otf_sr._tracing.separability import compute_sample_signature

RULES: tuple[Rule, ...] = match_linear_map, match_quadratic_form, match_log_cosh, match_determinant
BUILD_COST_RATIO = 3
"""The time to build a cache, over that of computing its structure. An inverse takes three times the
arithmetic of a determinant."""
NOMINAL_PARENT_COUNT = 1024
"""The caches that one call builds from its tables. Heuristic: about NetKet's default samples."""


class Search:
    """The structures of one model, which are matched when they are first asked for."""

    def __init__(self, model: Model, signature: Hashable, hardware: HardwareProfile) -> None:
        """`signature` says what the model computes for a batch of one, to compare with others."""
        self.signature = signature
        self.model, self.hardware, self._match = model, hardware, cache(self._match_rules)

    def select_structures(self, is_updated: bool, max_table_bytes: int) -> dict[Node, Structure]:
        """Return the last structures on each path to the output that are worth updating.

        Args:
            is_updated: Whether each evaluation also updates its cache, as in a Markov chain.
            max_table_bytes: The limit on the tables of all structures.
        """
        graph, selected = self.model.graph, {}
        needed = set(graph.outputs)
        for node in reversed(graph.nodes):
            if needed.isdisjoint(node.outputs) or node.outputs[0] not in self.model.degrees:
                continue
            structure = self._match(node)
            if (
                structure
                and structure.table_bytes <= max_table_bytes
                and self._estimate_update(node, structure, is_updated) < self._estimate_full(node)
            ):
                selected[node] = structure
                max_table_bytes -= structure.table_bytes
            else:
                needed.update(node.inputs)
        return dict(reversed(selected.items()))

    def estimate_seconds(
        self, structures: dict[Node, Structure], is_updated: bool
    ) -> tuple[float, float]:
        """Return the time per configuration of updating `structures`, and of the rest."""
        given = [v for node in structures for v in node.outputs]
        rest = self.model.extract_graph(self.model.graph.outputs, given)
        seconds = sum(self._estimate_update(*pair, is_updated) for pair in structures.items())
        return seconds, estimate_graph_cost(rest, self.hardware)[0]

    def _match_rules(self, node: Node) -> Structure | None:
        return next(filter(None, (rule(self.model, node) for rule in RULES)), None)

    def _estimate_full(self, node: Node) -> float:
        return estimate_graph_cost(self.model.extract_graph(node.outputs), self.hardware)[0]

    def _estimate_update(self, node: Node, structure: Structure, is_updated: bool) -> float:
        """Assume that a cache serves one change per site, as in a sweep or a local operator."""
        byte_count = structure.evaluate_bytes + is_updated * structure.cache_bytes
        pass_count = BUILD_COST_RATIO + structure.probe_count / NOMINAL_PARENT_COUNT
        setup_seconds = pass_count * self._estimate_full(node) / self.model.space.site_count
        return byte_count * self.hardware.seconds_per_byte + setup_seconds


def get_search(
    apply: Callable[[PyTree, jax.Array], jax.Array],
    variables: PyTree,
    dtype: np.dtype,
    space: Space,
    hardware: HardwareProfile,
) -> Search | None:
    """Look up or create the search of a model, which its plans for all batch sizes share.

    Args:
        apply: Maps `variables` and configurations to log ψ.
        variables: A pytree of `jax.ShapeDtypeStruct`.
        dtype: Of the configurations.
        space: Their local states.
        hardware: The rates for the estimates.

    Returns:
        The search, or None if the model does not accept a batch of one configuration.
    """
    leaves, structure = jax.tree.flatten(variables)
    key, searches = (apply, structure, tuple(leaves), dtype, space, hardware), _get_cache()
    if key not in searches:
        try:
            jaxpr = jax.make_jaxpr(apply)(
                variables, jax.ShapeDtypeStruct((1, space.site_count), dtype)
            )
        except Exception:  # A model may raise any error for a batch size that it does not expect.
            return None
        graph = Graph.from_jaxpr(jaxpr, primal_only=True, kept_calls=DETERMINANT_FUNCTIONS)
        evict_if_full(searches)
        signature = compute_sample_signature(Graph.from_jaxpr(jaxpr, primal_only=True))
        searches[key] = Search(
            Model(graph, space, hardware.prefer_gemm_rewrites), signature, hardware
        )
    return searches[key]


@cache_until_cleared
def _get_cache() -> dict[Hashable, Search]:
    return {}

"""Identifies which row of a weight each site contributes to a determinant.

Models list their occupied sites in many ways: `nonzero`, `argsort`, `top_k` or a cumulative sum.
None depends on the weights, so the model's own indexing is run on random configurations, with each
weight replaced by its index.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._incremental.degrees import LAYOUT_PRIMITIVES
from netket_otf_sr._incremental.structure import Model

MIN_PROBE_COUNT = 128
PROBES_PER_ROW = 24
"""The least expected number of probes that select a row. None does with probability 4e-11."""


class Orbitals(NamedTuple):
    """A batch of determinants. Each has the rows of its matrix M that are selected, in order."""

    weights: int
    """The id of the array whose entry `starts[d, r] + offsets[d, c]` is M[r, c] for index d."""
    offsets: np.ndarray
    starts: np.ndarray
    sites: np.ndarray
    """Row r of determinant d is selected if site `sites[d, r]` has local state `states[d, r]`."""
    states: np.ndarray
    rows: np.ndarray
    """The inverse: the row for each determinant, site and local state, or −1."""


def identify_orbitals(model: Model, matrices: int) -> Orbitals | None:
    """Describe the value `matrices`, of shape (..., order, order), or its transpose."""
    graph, space = model.graph, model.space
    layouts = LAYOUT_PRIMITIVES - {"pad", "concatenate", "stack"} | {"convert_element_type"}
    gather = model.producers.get(model.find_source(matrices, layouts))
    if gather is None or gather.name != "gather" or gather.inputs[0] in model.degrees:
        return None
    weights, order = graph.types[gather.inputs[0]], graph.types[matrices].shape[-1]
    indexing = graph.extract([gather.inputs[0], graph.inputs[-1]], [matrices])
    used_ids = {v for node in indexing.nodes if node is not gather for v in node.inputs}
    if not (order and used_ids.isdisjoint([*graph.inputs[:-1], gather.inputs[0]])):
        return None

    def locate_entries(configuration: Array) -> tuple[Array, Array, Array]:
        labels = jnp.arange(weights.size).astype(weights.dtype).reshape(weights.shape)
        (entries,) = indexing.evaluate([labels, configuration[None]], [matrices])
        entries = entries.real.astype(jnp.int32).reshape(-1, order, order)
        column, row = entries[:, :, :1], entries[:, :1]
        return column[:, :, 0], row[:, 0], (entries == column + row - row[:, :, :1]).all()

    count = MIN_PROBE_COUNT + PROBES_PER_ROW * space.site_count // order
    probes = space.draw_configurations(count).astype(model.input_dtype)
    *edges, is_outer_sum = jax.device_get(jax.jit(lambda x: jax.lax.map(locate_entries, x))(probes))
    is_active = probes.T[:, None] == np.asarray(space.local_states, probes.dtype)[:, None]
    for starts, crossing in (edges, edges[::-1]):
        offsets = crossing - crossing[:, :, :1]
        if is_outer_sum.all() and (offsets == offsets[0]).all():
            tables = _match_rows(starts, is_active)
            return Orbitals(gather.inputs[0], offsets[0], *tables) if tables else None
    return None


def _match_rows(starts: np.ndarray, is_active: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """Find the site and local state that are active in just the probes that select a row.

    Args:
        starts: The first entry of each selected row, of shape (probes, determinants, order).
        is_active: Of shape (sites, local states, probes).

    Returns:
        The `starts`, `sites`, `states` and `rows` of `Orbitals`, or None.
    """
    pairs = {is_active[pair].tobytes(): pair for pair in np.ndindex(is_active.shape[:2])}
    if len(pairs) < is_active[..., 0].size or not is_active.any(-1).all():
        return None  # The constraint leaves it open which site selects a row.
    rows = np.full((starts.shape[1], *is_active.shape[:2]), -1, np.int32)
    tables: list[list[tuple[int, ...]]] = []
    for index, selected in enumerate(starts.swapaxes(0, 1)):
        steps = np.diff(selected)
        if not ((steps > 0).all() or (steps < 0).all()):
            return None
        tables.append([])
        for row, start in enumerate(np.unique(selected)[:: 1 if (steps > 0).all() else -1]):
            if (pair := pairs.get((selected == start).any(-1).tobytes())) is None:
                return None
            rows[index, *pair] = row
            tables[-1].append((start, *pair))
    row_count = max(map(len, tables))
    padded = [x + [(0, 0, -1)] * (row_count - len(x)) for x in tables]
    return *np.moveaxis(np.array(padded, np.int32), -1, 0), rows

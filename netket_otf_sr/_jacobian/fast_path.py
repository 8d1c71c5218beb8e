"""Builds factored and stored blocks from the captures of per-sample backward passes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from netket_otf_sr._jacobian.backward import Backward, LayerCaptures
from netket_otf_sr._jacobian.blocks.factored import Factored, Factors
from netket_otf_sr._jacobian.blocks.linear_map import Derivative, Rearrangement
from netket_otf_sr._jacobian.blocks.stored import Stored
from netket_otf_sr._jacobian.layers import Group
from netket_otf_sr._jacobian.model import Inputs
from netket_otf_sr._jacobian.transforms import evaluate_weights
from netket_otf_sr._linalg import vector
from netket_otf_sr._linalg.chunks import Chunks
from netket_otf_sr._linalg.hardware import HardwareProfile, full_precision
from netket_otf_sr._linalg.split_complex import SplitComplex, concatenate
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._linalg.vector import Vector
from netket_otf_sr._tracing.rewrites import call_rewritten, has_small_solves

SCRATCH_BYTES_PER_OUTER_ENTRY = 128
"""Workspace per entry of the outer products that pass through a weight's transformation at once.
Heuristic: it keeps a chunk of them in the cache."""

_Rows = dict[tuple[int, ...], list[SplitComplex]]
"""Rows per cotangent, keyed by the indices of their leaves."""
_RowsAndFactors = tuple[_Rows, list[list[Factors]]]


@dataclass(frozen=True, eq=False)
class FastPath:
    backward: Backward
    factored: Sequence[Group]
    """The groups that stay factored. The others are multiplied out into stored rows."""
    cotangents: tuple[complex, ...]
    shapes: Inputs
    """The shapes and dtypes of the inputs."""
    hardware: HardwareProfile

    def blocks(
        self, inputs: Inputs, chunks: Chunks, real_dtype: DTypeLike
    ) -> list[Factored | Stored]:
        """Run the backward passes for `inputs.samples`, of shape (samples, sites).

        Args:
            inputs: The parameters, model state and samples. The weights are unused.
            chunks: How many samples are differentiated at once.
            real_dtype: The dtype of the blocks' arrays.

        Returns:
            The stored blocks, and then the factored ones.
        """
        parameters, state, samples, _ = inputs
        groups, precision = self.backward.groups, self.shapes.weights.dtype
        blocks = [self._create_empty_block(group, parameters, state) for group in groups]
        # The allocator recycles arrays below this size from one step to the next.
        column_bytes = self.shapes.weights.size * precision.itemsize
        max_columns = self.hardware.scratch_bytes[0] // column_bytes

        def process_chunk(samples: Array) -> tuple[list[Stored], dict[int, list[Factors]]]:
            rows, factors = self._differentiate_batch(parameters, state, samples)
            factored = {}
            for g, (group, data) in enumerate(zip(groups, factors, strict=True)):
                block = blocks[g].replace(data=data)
                if group in self.factored and block.cotangent_indices:
                    factored[g] = data
                else:
                    leaves = vector.select(parameters, group.leaves)
                    specs = vector.get_specs_at_precision(leaves, precision)
                    rows[group.leaves] = block.rows(specs)
            stored = _pack_stored_blocks(rows, parameters, max_columns)
            return jax.tree.map(lambda x: x.astype(real_dtype), (stored, factored))

        stored, factored = chunks.map(process_chunk, samples)
        return [*stored, *(blocks[g].replace(data=data) for g, data in factored.items())]

    @cached_property
    def per_sample(self) -> list[Factored | Stored]:
        """The blocks of one sample, with `ShapeDtypeStruct`s as their arrays."""

        def build_blocks(inputs: Inputs) -> list[Factored | Stored]:
            first = inputs._replace(samples=inputs.samples[:1])
            return self.blocks(first, Chunks(1), inputs.weights.dtype)

        return jax.eval_shape(build_blocks, self.shapes)

    @cached_property
    def _differentiate_batch(self) -> Callable[[Vector, PyTree, Array], _RowsAndFactors]:
        parts = self.backward.find_nonzero_parts(self.shapes, self.cotangents)
        differentiate = partial(self._differentiate_sample, parts)
        if self.hardware.prefer_gemm_rewrites and has_small_solves(self.backward.graph):
            differentiate = partial(call_rewritten, differentiate)
        return jax.vmap(jax.jit(differentiate), (None, None, 0))

    @full_precision()
    def _differentiate_sample(
        self, parts: list[LayerCaptures], parameters: Vector, state: PyTree, sample: Array
    ) -> _RowsAndFactors:
        """Return the rows by leaf indices, and the factors per group and layer."""
        precision = self.shapes.weights.dtype
        run_backward = self.backward.linearize(parameters, state, sample)
        captures = [
            jax.tree.map(
                lambda x, planes: SplitComplex.from_array(x, planes).astype(precision),
                run_backward(c),
                nonzero,
            )
            for c, nonzero in zip(self.cotangents, parts, strict=True)
        ]
        rows: _Rows = {
            (leaf,): [capture.rows[index].map(jnp.ravel) for capture in captures]
            for index, leaf in enumerate(self.backward.stored)
        }
        groups = enumerate(self.backward.groups)
        return rows, [_collect_factors(captures, g, group, parameters) for g, group in groups]

    def _create_empty_block(self, group: Group, parameters: Vector, state: PyTree) -> Factored:
        max_entries = self.hardware.scratch_bytes[0] // SCRATCH_BYTES_PER_OUTER_ENTRY
        entries = len(self.cotangents) * sum(prod(layer.shape) for layer in group.layers)
        size = self.shapes.samples.shape[0] if group.layout else max(1, max_entries // entries)
        weight_map = self._create_weight_map(group, parameters, state)
        return Factored(group.leaves, [], weight_map, Chunks(size), group.mask)

    def _create_weight_map(
        self, group: Group, parameters: Vector, state: PyTree
    ) -> Derivative | Rearrangement:
        if group.layout is not None:
            return Rearrangement(group.layout)
        graph, values = self.backward.graph, [layer.weight for layer in group.layers]

        def compute_matrices(leaves: Vector) -> list[Array]:
            arguments = [
                *vector.replace_leaves(parameters, group.leaves, leaves),
                *jax.tree.leaves(state),
            ]
            weights = evaluate_weights(graph, arguments, values, self.hardware.prefer_gemm_rewrites)
            return [layer.as_matrices(w) for layer, w in zip(group.layers, weights, strict=True)]

        return Derivative.from_function(compute_matrices, vector.select(parameters, group.leaves))


class Recomputed(struct.PyTreeNode):
    """A source that recomputes the fast path's blocks from the samples in `data` on each use."""

    path: FastPath = struct.field(pytree_node=False)
    chunks: Chunks = struct.field(pytree_node=False)
    parameters: Vector
    state: PyTree
    data: Array

    def blocks(self, real_dtype: DTypeLike) -> list[Factored | Stored]:
        inputs = self.path.shapes._replace(
            parameters=self.parameters, state=self.state, samples=self.data
        )
        is_global = len(self.data) == self.path.shapes.samples.shape[0]
        return self.path.blocks(inputs, self.chunks if is_global else self.chunks.local, real_dtype)


def _collect_factors(
    captures: list[LayerCaptures], g: int, group: Group, parameters: Vector
) -> list[Factors]:
    """Return the factors of each layer of group `g`, without planes that cannot contribute."""
    has_real_matrix = group.layout and not jnp.iscomplexobj(parameters[group.leaves[0]])
    factors = []
    for k, inputs in enumerate(captures[0].inputs[g]):
        deltas = [capture.deltas[g][k] for capture in captures]
        if has_real_matrix and inputs.im is None:
            deltas = [delta.real for delta in deltas]
        if inputs.is_zero:
            deltas = [SplitComplex() for _ in deltas]
        factors.append(Factors(inputs, deltas))
    return factors


def _pack_stored_blocks(rows: _Rows, parameters: Vector, max_columns: int) -> list[Stored]:
    """Concatenate rows that have the same planes into blocks of under `max_columns` columns."""

    def get_layout(leaves: tuple[int, ...]) -> Hashable:
        return jnp.iscomplexobj(parameters[leaves[0]]), jax.tree.structure(rows[leaves])

    def can_merge(members: list[tuple[int, ...]]) -> bool:
        columns = sum(parameters[k].size for leaves in members for k in leaves)
        return get_layout(members[0]) == get_layout(members[-1]) and columns < max_columns

    bins: list[list[tuple[int, ...]]] = []
    for leaves in rows:
        if members := next((x for x in bins if can_merge([*x, leaves])), None):
            members.append(leaves)
        else:
            bins.append([leaves])
    blocks = []
    for members in bins:
        pieces = zip(*(rows[leaves] for leaves in members), strict=True)
        blocks.append(Stored(sum(members, ()), [concatenate(x, 1) for x in pieces]))
    return blocks

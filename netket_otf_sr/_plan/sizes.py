"""The work and memory that one sample takes, for one way of routing the parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import jax

from netket_otf_sr._jacobian.blocks.factored import Factored
from netket_otf_sr._jacobian.blocks.stored import Stored
from netket_otf_sr._jacobian.fast_path import FastPath
from netket_otf_sr._jacobian.layers import Group
from netket_otf_sr._jacobian.model import OutputStructure
from netket_otf_sr._linalg import vector
from netket_otf_sr._plan.analysis import ModelAnalysis, nbytes

PRODUCT_BYTES = 32
"""Per sample, for its entries in the vectors of a product: two float64 rows, in and out."""
GENERAL_PRODUCT_COPIES = 4
"""The peak of a product on the general path, as a multiple of the residuals of the model's vjp.
An allowance for both precisions and for the cotangents, which `MemoryGuard` checks."""
ROW_ENTRY_BYTES = 6
"""Per entry of a row that is being formed: a float32 value, and half as much for temporaries."""


@dataclass(frozen=True)
class GeneralShape:
    """A placeholder for the general path's block, which holds no per-sample arrays."""

    leaves: tuple[int, ...]
    cotangent_indices: range
    data: None = None


BlockShape = Factored | Stored | GeneralShape


@dataclass(eq=False)
class Sizes:
    """All byte counts are per sample, unless they are of weights."""

    analysis: ModelAnalysis
    mode: OutputStructure
    fast: FastPath | None
    general: tuple[int, ...]
    """The indices of the parameter leaves on the general path."""
    modulus_only: bool = False
    """Whether the rows of the phase are omitted."""

    @property
    def cotangent_indices(self) -> range:
        return range(1 if self.modulus_only else len(self.mode.cotangents))

    @property
    def itemsize(self) -> int:
        return self.analysis.inputs.weights.dtype.itemsize

    @cached_property
    def blocks(self) -> list[BlockShape]:
        """Those of one sample, with shapes in place of arrays."""
        fast = self.fast.per_sample if self.fast else []
        fast = [block.drop_phase() for block in fast] if self.modulus_only else fast
        general = [GeneralShape(self.general, self.cotangent_indices)] if self.general else []
        return [*fast, *general]

    def count_columns(self, blocks: Sequence[BlockShape]) -> int:
        """Return the number of real coordinates of these blocks' parameters."""
        return sum(self._leaf_columns[k] for block in blocks for k in block.leaves)

    @cached_property
    def _leaf_columns(self) -> list[int]:
        return [sum(vector.get_plane_sizes([x])) for x in self.analysis.inputs.parameters]

    @cached_property
    def held_bytes(self) -> int:
        """The size of the factors and stored rows."""
        return nbytes([block.data for block in self.blocks])

    @cached_property
    def expanded_groups(self) -> list[Group]:
        """The layers whose rows are formed during the backward pass."""
        if self.fast is None:
            return []
        return [group for group in self.fast.backward.groups if group not in self.fast.factored]

    @cached_property
    def backward_scratch_bytes(self) -> float:
        """The workspace of the fast path's backward pass."""
        rows = nbytes(
            [self.analysis.inputs.parameters[k] for g in self.expanded_groups for k in g.leaves]
        )
        passes = 1 + len(self.cotangent_indices) / 2
        return (
            max(passes * self.analysis.inlined_activation_bytes, self.analysis.temporary_bytes)
            + self.held_bytes
            + len(self.cotangent_indices) * rows
        )

    def get_row_scratch(self, held: bool) -> float:
        """Return the workspace for forming float32 rows, from `held` or recomputed blocks."""
        general = self.analysis.get_vjp_bytes() + 2 * self.get_weight_bytes(self.general)
        rows = len(self.cotangent_indices) * ROW_ENTRY_BYTES * self.count_columns(self.blocks)
        return (
            rows + (general if self.general else 0) + (0 if held else self.backward_scratch_bytes)
        )

    def get_product_scratch(self, held: bool) -> float:
        """Return the workspace of a product in chunks, with `held` or recomputed blocks."""
        general = self.analysis.get_vjp_bytes(GENERAL_PRODUCT_COPIES) if self.general else 0
        return general + (self.held_bytes if held else self.backward_scratch_bytes) + PRODUCT_BYTES

    @cached_property
    def unchunked_product_scratch(self) -> float:
        """The workspace of a product that takes all samples at once, and so copies no chunk."""
        deltas = [x.deltas for b in self.blocks if isinstance(b, Factored) for x in b.data]
        return (
            (self.analysis.get_vjp_bytes() if self.general else 0) + nbytes(deltas) + PRODUCT_BYTES
        )

    def get_weight_bytes(self, leaves: Sequence[int]) -> int:
        """Return the size of the weights that the model computes from these parameter leaves."""
        if not leaves or (parameter_uses := self.analysis.parameter_uses) is None:
            return nbytes(vector.select(self.analysis.inputs.parameters, leaves))
        weights = {use.weight for use in parameter_uses.uses if use.leaves.intersection(leaves)}
        return sum(
            nbytes(parameter_uses.graph.types[v]) * prod(parameter_uses.graph.steps[v])
            for v in weights
        )


def count_entries(tree: object) -> int:
    """Return the total number of array elements in a pytree."""
    return sum(prod(x.shape) for x in jax.tree.leaves(tree))


def count_product_fma(block: Factored) -> int:
    """Return the number of real multiply-adds in `block.jvp`."""
    total = 0
    for inputs, deltas in block.data:
        if planes := jax.tree.leaves(deltas):
            is_complex = any(x.im is not None for x in [inputs, *deltas])
            total += count_entries(inputs) * planes[0].shape[-1] * (1 + is_complex)
    return total

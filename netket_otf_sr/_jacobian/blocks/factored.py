"""Layers whose Jacobian is stored as factors: g[c, n] = Σₜ inputs[n, t] ⊗ deltas[c][n, t]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from netket_otf_sr._jacobian.blocks.linear_map import Derivative, Rearrangement
from netket_otf_sr._jacobian.masks import Mask
from netket_otf_sr._linalg.chunks import Chunks
from netket_otf_sr._linalg.split_complex import SplitComplex, batched_contract, sum_arrays
from netket_otf_sr._linalg.vector import LeafSpecs


class Factors(NamedTuple):
    inputs: SplitComplex
    """(samples, heads, positions, fan_in)"""
    deltas: list[SplitComplex]
    """Per cotangent, the cotangent of the layer's output: (samples, heads, positions, fan_out)."""

    @property
    def has_larger_fan_out(self) -> bool:
        """Whether each factor has one plane and fan_in < fan_out.

        Elementwise work then moves less memory on the inputs than on the deltas.
        """
        inputs, deltas = ([x.shape[-1] for x in jax.tree.leaves(side)] for side in self)
        return len(inputs) == len(deltas) == 1 and inputs < deltas


class Factored(struct.PyTreeNode):
    """A `Block` with the factors of each layer of one `Group`."""

    leaves: tuple[int, ...] = struct.field(pytree_node=False)
    data: list[Factors]
    matrices: Derivative | Rearrangement
    """The linear map from tangents of the leaves to tangents of each layer's matrices."""
    row_chunks: Chunks = struct.field(pytree_node=False)
    """How many samples' outer products pass through `matrices` at once."""
    mask: Mask | None = struct.field(pytree_node=False, default=None)
    """Marks the columns that are zero for all samples and parameters."""

    @property
    def cotangent_indices(self) -> list[int]:
        by_cotangent = zip(*(layer.deltas for layer in self.data), strict=True)
        return [c for c, deltas in enumerate(by_cotangent) if jax.tree.leaves(deltas)]

    def blocks(self, real_dtype: DTypeLike) -> list["Factored"]:
        return [self.replace(data=jax.tree.map(lambda x: x.astype(real_dtype), self.data))]

    def drop_phase(self) -> "Factored":
        return self.replace(data=[Factors(inputs, deltas[:1]) for inputs, deltas in self.data])

    def jvp(self, z: SplitComplex, leaf_specs: LeafSpecs) -> list[SplitComplex]:
        per_layer = []
        for layer, matrices in zip(self.data, self.matrices.jvp(z, leaf_specs), strict=True):
            inputs, deltas = _group_by_head(layer.inputs), list(map(_group_by_head, layer.deltas))
            if layer.has_larger_fan_out and matrices.im is None:
                terms = [batched_contract(d, matrices, (1, 1)) * inputs for d in deltas]
            else:
                outputs = batched_contract(inputs, matrices, (1, 0))
                terms = [outputs * d for d in deltas]
            per_layer.append([x.map(self._sum_per_sample) for x in terms])
        return [sum_arrays(terms) for terms in zip(*per_layer, strict=True)]

    def vjp(self, w: list[SplitComplex], leaf_specs: LeafSpecs) -> SplitComplex:
        cotangents = []
        for layer in self.data:
            inputs, deltas = layer
            pairs = [(x[:, None, None, None], d) for x, d in zip(w, deltas, strict=True)]
            if layer.has_larger_fan_out and all(x.im is None for x in w):
                terms = [(x * inputs, d) for x, d in pairs]
            else:
                terms = [(inputs, sum_arrays(x * d for x, d in pairs))]
            cotangents.append(
                sum_arrays(
                    batched_contract(_group_by_head(a), _group_by_head(d), (0, 0)) for a, d in terms
                )
            )
        return self.matrices.vjp(cotangents, leaf_specs)

    def rows(self, leaf_specs: LeafSpecs) -> list[SplitComplex]:
        def compute_sample_rows(layers: list[Factors]) -> list[SplitComplex]:
            def compute_row(c: int) -> SplitComplex:
                return self.matrices.vjp(
                    [batched_contract(a, deltas[c], (0, 0)) for a, deltas in layers], leaf_specs
                )

            return [
                compute_row(c) if c in self.cotangent_indices else SplitComplex()
                for c in range(len(layers[0].deltas))
            ]

        return self.row_chunks.map(jax.vmap(compute_sample_rows), self.data)

    @property
    def has_one_position(self) -> bool:
        return len(self.data) == 1 and jax.tree.leaves(self.data)[0].shape[2] == 1

    def sum_squares(self, w: Array, leaf_specs: LeafSpecs) -> tuple[SplitComplex, Array]:
        """Sum the squares of each plane of g. It requires `has_one_position`.

        Args:
            w: Nonnegative sample weights, of shape (samples,).
            leaf_specs: The shapes and dtypes of the block's leaves.

        Returns:
            Σ w[n] g[c, n]² with shape (columns,), and a boolean scalar that says whether it is
            exact for this block's `matrices`.
        """
        ((inputs, deltas),) = self.data
        weighted = [d.map(lambda x: x * jnp.sqrt(w)[:, None, None, None]) for d in deltas]
        rr, ii, ri = _multiply_planes(inputs)
        d_rr, d_ii, d_ri = map(sum_arrays, zip(*map(_multiply_planes, weighted), strict=True))

        def contract_samples(a: SplitComplex, d: SplitComplex) -> SplitComplex:
            return batched_contract(_group_by_head(a), _group_by_head(d), (0, 0))

        cross = contract_samples(ri, d_ri + d_ri)
        re, im = (
            contract_samples(rr, d_rr) + contract_samples(ii, d_ii),
            contract_samples(rr, d_ii) + contract_samples(ii, d_rr),
        )
        return self.matrices.vjp_squares(SplitComplex((re - cross).re, (im + cross).re), leaf_specs)

    def _sum_per_sample(self, x: Array) -> Array:
        """Reduce an array in the layout of `_group_by_head` to shape (samples,)."""
        x = x.reshape(len(x), len(jax.tree.leaves(self.data)[0]), -1)
        return x[0].sum(1) if len(x) == 1 else x.sum((0, 2))


def get_mask(block: object) -> Mask | None:
    return block.mask if isinstance(block, Factored) else None


def _multiply_planes(x: SplitComplex) -> tuple[SplitComplex, SplitComplex, SplitComplex]:
    re, im = SplitComplex(x.re), SplitComplex(x.im)
    return re * re, im * im, re * im


def _group_by_head(x: SplitComplex) -> SplitComplex:
    """Rearrange (samples, heads, positions, features) to (heads, samples·positions, features)."""
    return x.map(lambda a: jax.lax.collapse(a.swapaxes(0, 1), 1, 3))

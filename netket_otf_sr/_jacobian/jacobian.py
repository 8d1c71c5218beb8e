"""The centered, weighted Jacobian Ĵ = √p (J − ⟨J⟩), for which S = ĴᵀĴ in real coordinates.

Output structure, sample weights, centering and chunking are implemented here for all block types.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from netket_otf_sr._jacobian.blocks import Block, Source
from netket_otf_sr._jacobian.blocks.factored import get_mask
from netket_otf_sr._jacobian.coordinates import Coordinates, join_planes
from netket_otf_sr._jacobian.groups import Groups
from netket_otf_sr._jacobian.model import OutputStructure, U, V
from netket_otf_sr._linalg import vector
from netket_otf_sr._linalg.chunks import Chunks, Index
from netket_otf_sr._linalg.split_complex import SplitComplex, concatenate, sum_arrays
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._linalg.vector import LeafSpecs

T = TypeVar("T")


class Jacobian(struct.PyTreeNode):
    """A real linear map from shape (coordinates,) to shape (rows per sample, samples).

    There is one row per cotangent. A holomorphic model has two, the real and imaginary part of its
    complex row. Products have the dtype of `weights`.
    """

    sources: list[Source]
    weights: Array
    """The probabilities p, of shape (samples,)."""
    means: Array
    """⟨J⟩ over all samples, of shape (rows per sample, coordinates)."""
    coordinates: Coordinates = struct.field(pytree_node=False)
    mode: OutputStructure = struct.field(pytree_node=False)
    chunks: Chunks = struct.field(pytree_node=False)
    """The chunking of the samples in a product."""
    row_chunks: Chunks = struct.field(pytree_node=False)
    """The chunking of the samples when rows are formed."""
    centered: bool = struct.field(pytree_node=False, default=True)
    """Whether products subtract `means`, or else average over the samples each time."""
    groups: Groups | None = None
    """If given, ⟨J⟩ is the mean within each sample's group."""

    def with_means(self) -> "Jacobian":
        """Return a copy with `means` computed from `sources` and `weights`."""

        def sum_rows(chunk: Jacobian) -> Array:
            weights, indices = SplitComplex(chunk.weights), chunk.cotangent_indices
            one_hot = [[weights if c == k else SplitComplex() for k in indices] for c in indices]
            return jnp.stack([chunk._vjp(cotangents) for cotangents in one_hot])

        means = self.sum(sum_rows, self.chunks)
        if self.mode.holomorphic:
            re, im = jnp.split(means[0], 2)
            means = jnp.stack([means[0], jnp.concatenate([-im, re])])
        return self.replace(means=means)

    def with_group_means(self) -> "Jacobian":
        """Return a copy whose rows are centered within groups, at one product per group."""
        if (groups := self.groups) is None or groups.means is not None:
            return self
        weights = groups.normalize_weights(self.weights)

        def compute_means(label: Array) -> Array:
            group = self.replace(weights=jnp.where(groups.labels == label, weights, 0))
            return jax.lax.cond(
                group.weights.any(), lambda: group.with_means().means, lambda: self.means
            )

        means = jax.lax.map(compute_means, jnp.arange(groups.count))
        return self.replace(groups=groups.replace(means=means))

    @property
    def cotangent_indices(self) -> range:
        return range(len(self.mode.cotangents))

    @property
    def blocks(self) -> list[Block]:
        return [block for source in self.sources for block in source.blocks(self.weights.dtype)]

    def get_leaf_specs(self, block: Block) -> LeafSpecs:
        """Return the shapes of the block's leaves, with dtypes at the precision of products."""
        leaf_specs = vector.select(self.coordinates.leaf_specs, block.leaves)
        return vector.get_specs_at_precision(leaf_specs, self.weights.dtype)

    def astype(self, real_dtype: DTypeLike) -> "Jacobian":
        """Return a view of the same blocks whose products have `real_dtype`."""
        weights, means = self.weights.astype(real_dtype), self.means.astype(real_dtype)
        return self.replace(weights=weights, means=means)

    def materialize(self, real_dtype: DTypeLike) -> "Jacobian":
        """Return a copy that stores all its blocks in `real_dtype`, and recomputes none."""
        return self.replace(sources=self.astype(real_dtype).blocks)

    def drop_phase(self) -> "Jacobian":
        """Return the Jacobian of log |ψ|. All blocks must be factored or stored."""
        blocks: Any = self.blocks
        sources = [block.drop_phase() for block in blocks]
        return self.replace(sources=sources, means=self.means[:1], mode=OutputStructure((U,)))

    def matvec(self, x: Array) -> Array:
        """Return Ĵ·x."""
        tangent = jnp.stack(self.map(lambda chunk: list(chunk._jvp(x)), self.chunks))
        mean = _dot(self.means, x) if self.centered else _dot(tangent, self.weights)
        y = jnp.sqrt(self.weights) * (tangent - mean[:, None])
        return y if self.groups is None else self.project(y)

    def rmatvec(self, y: Array) -> Array:
        """Return Ĵᵀ·y."""
        w = jnp.sqrt(self.weights) * (y if self.groups is None else self.project(y))
        sums = w.sum(1)
        if not self.centered:
            w = w - self.weights * sums[:, None]

        def multiply_chunk(data: PyTree, w: list[Array]) -> Array:
            return self._with_data(data, self.weights)._vjp(self._split_by_cotangent(w))

        result = self.chunks.sum(multiply_chunk, self._data, list(w))
        return result - _dot(sums, self.means) if self.centered else result

    def gram_matvec(self, x: Array) -> Array:
        """Return ĴᵀĴ·x, in one pass over the chunks if `means` is all that centers it."""
        if not self.centered or self.groups is not None:
            return self.rmatvec(self.matvec(x))
        mean = _dot(self.means, x)

        def multiply_chunk(chunk: Jacobian) -> tuple[Array, Array]:
            chunk = chunk.materialize(self.weights.dtype)
            w = chunk.weights * (chunk._jvp(x) - mean[:, None])
            return chunk._vjp(self._split_by_cotangent(w)), w.sum(1)

        result, sums = self.sum(multiply_chunk, self.chunks)
        return result - _dot(sums, self.means)

    def project(self, y: Array) -> Array:
        """Remove from `y`, of shape (rows, samples), the components that centering annihilates."""
        if self.groups is not None:
            return self.groups.project(y, self.weights)
        root = jnp.sqrt(self.weights)
        return y - root * jnp.sum(root * y, 1, keepdims=True)

    def to_sample_vector(self, values: Array) -> Array:
        """Return y = √p (values − ⟨values⟩) in the layout of `matvec`, for shape (samples,).

        Then Ĵᵀ·y = Re ⟨ΔJᴴ values⟩. The mean is subtracted before `values` are rounded.
        """
        values = values - jnp.sum(self.weights * values)
        if self.groups is not None:
            values = self.groups.subtract_means(values, self.weights)
        cotangents = (U, V) if self.mode.holomorphic else self.mode.cotangents
        parts = jnp.stack([values.real if c == U else values.imag for c in cotangents])
        return self.project(jnp.sqrt(self.weights) * parts.astype(self.weights.dtype))

    def compute_centered_rows(self, block: Block, scale: ArrayLike) -> list[SplitComplex]:
        """Return a block's columns of Ĵ·diag(scale).

        With `groups`, they are centered over all samples unless `with_group_means` was called.

        Args:
            block: One of `self.blocks`.
            scale: A scalar, or an array of shape (coordinates,).

        Returns:
            Per cotangent, the planes of the block's coordinates, of shape (samples, columns).
        """
        root, coordinates = jnp.sqrt(self.weights), self.coordinates
        scale = jnp.broadcast_to(scale, coordinates.size).astype(root.dtype)

        def get_planes(x: Array) -> SplitComplex:
            return coordinates.get_planes(x, block.leaves)

        def center(index: int, rows: SplitComplex) -> SplitComplex:
            rows = coordinates.fill_missing_planes(rows.conj(), block.leaves, jnp.zeros_like(root))
            mean = get_planes(self.means[index])
            if self.groups is not None and self.groups.means is not None:
                mean = jax.vmap(get_planes)(self.groups.means[:, index])[self.groups.labels]
            factors = mean.astype(root.dtype), get_planes(scale)
            return jax.tree.map(lambda x, m, s: (x - m) * s * root[:, None], rows, *factors)

        return [center(*pair) for pair in enumerate(block.rows(self.get_leaf_specs(block)))]

    def compute_rows(
        self,
        blocks: Sequence[Block],
        scale: ArrayLike,
        dtype: DTypeLike,
        omits_masked: bool = False,
    ) -> list[SplitComplex]:
        """Concatenate `compute_centered_rows` over `blocks`, and round the result to `dtype`.

        The columns are complex if the model is holomorphic, and else real coordinates. With
        `omits_masked`, those that a mask makes zero are left out, which does not change ĴĴᴴ.
        """

        def compute_block_rows(block: Block) -> list[SplitComplex]:
            rows = [x.astype(dtype) for x in self.compute_centered_rows(block, scale)]
            mask = get_mask(block) if omits_masked else None
            return [x[:, mask.kept_indices] for x in rows] if mask else rows

        by_block = list(map(compute_block_rows, blocks))
        if self.mode.holomorphic:
            return [concatenate(pieces, 1).conj() for pieces in zip(*by_block, strict=True)]
        return [SplitComplex(join_planes(pieces)) for pieces in zip(*by_block, strict=True)]

    def compute_real_rows(self) -> tuple[Array, Array]:
        """Return Ĵ_u and Ĵ_v, each of shape (samples, coordinates), for any output structure."""
        planes = jax.tree.leaves(self.compute_rows(self.blocks, 1, self.weights.dtype))
        if self.mode.holomorphic:
            re, im = planes
            return jnp.concatenate([re, -im], 1), jnp.concatenate([im, re], 1)
        rows, zero = dict(zip(self.mode.cotangents, planes, strict=True)), 0 * planes[0]
        return rows.get(U, zero), rows.get(V, zero)

    def matrix(self, scale: ArrayLike = 1) -> SplitComplex:
        """Return Ĵ·diag(scale), with the cotangents' rows concatenated."""
        return concatenate(self.compute_rows(self.blocks, scale, self.weights.dtype), 0)

    def get_chunk(self, chunks: Chunks, index: Index) -> "Jacobian":
        """Return the rows of chunk `index`, with zero weights where it overlaps the last one."""
        weights = chunks.take_and_mask_overlap(self.weights, index)
        return self._with_data(chunks.take(self._data, index), weights)

    def map(self, function: Callable[["Jacobian"], T], chunks: Chunks) -> T:
        """Apply `function` to each chunk, and concatenate its results along the sample axis."""
        local, data = self._localize(chunks), (self._data, self.weights)
        return chunks.map(lambda chunk: function(local._with_data(*chunk)), data)

    def sum(self, function: Callable[["Jacobian"], T], chunks: Chunks) -> T:
        """Sum `function` over the chunks. Samples of zero weight must contribute nothing to it."""
        local = self._localize(chunks)
        return chunks.sum(lambda *x: function(local._with_data(*x)), self._data, self.weights)

    def sum_shards(self, function: Callable[["Jacobian"], T]) -> T:
        """As `sum`, with one chunk per device."""
        return self.sum(function, Chunks(len(self.weights), self.chunks.shards))

    def _localize(self, chunks: Chunks) -> "Jacobian":
        """Adapt the chunking to one shard's samples, if `chunks` maps over shards."""
        if not chunks.is_per_shard:
            return self
        return self.replace(chunks=self.chunks.local, row_chunks=self.row_chunks.local)

    @property
    def _data(self) -> PyTree:
        """All arrays that have a leading sample axis, except `weights`."""
        return [source.data for source in self.sources], self.groups and self.groups.labels

    def _with_data(self, data: PyTree, weights: Array) -> "Jacobian":
        arrays, labels = data
        sources = [source.replace(data=x) for source, x in zip(self.sources, arrays, strict=True)]
        groups = self.groups and self.groups.replace(labels=labels)
        return self.replace(sources=sources, weights=weights, groups=groups)

    def _split_by_cotangent(self, y: Sequence[Array] | Array) -> list[SplitComplex]:
        return [SplitComplex(*y)] if self.mode.holomorphic else [SplitComplex(row) for row in y]

    def _jvp(self, x: Array) -> Array:
        """Return J·x, without weights or centering."""
        terms = [
            block.jvp(self.coordinates.get_planes(x, block.leaves), self.get_leaf_specs(block))
            for block in self.blocks
        ]
        sums = [sum_arrays(term[c] for term in terms) for c in self.cotangent_indices]
        rows = [sums[0].re, sums[0].im] if self.mode.holomorphic else [y.re for y in sums]
        return jnp.stack([jnp.zeros_like(self.weights) if y is None else y for y in rows])

    def _vjp(self, w: list[SplitComplex]) -> Array:
        """Return Jᵀ·w, for one array of shape (samples,) per cotangent."""
        w, zero = [x.conj() for x in w], jnp.zeros((), self.weights.dtype)
        pieces = [(b.vjp(w, self.get_leaf_specs(b)).conj(), b.leaves) for b in self.blocks]
        return join_planes([self.coordinates.fill_missing_planes(*x, zero) for x in pieces])


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision="highest")

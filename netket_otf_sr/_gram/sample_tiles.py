"""Fills the tiles of ĴĴᴴ. Each device holds the rows of its own samples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._gram.outer import extract_factors, multiply_factors
from netket_otf_sr._gram.rows import count_columns, split_blocks
from netket_otf_sr._jacobian.blocks import Block
from netket_otf_sr._jacobian.blocks.factored import Factored
from netket_otf_sr._jacobian.jacobian import Jacobian
from netket_otf_sr._linalg import triangle
from netket_otf_sr._linalg.chunks import Chunks, Index
from netket_otf_sr._linalg.shards import Shards
from netket_otf_sr._linalg.split_complex import SplitComplex, inner, stack, sum_arrays
from netket_otf_sr._linalg.triangle import fori_loop, get_packed_index, update_tile


def group_by_shard(shards: Shards, x: Array) -> Array:
    """Reshape (cotangent, sample of a tile, …) to (shard, cotangent, sample, …)."""
    return jax.vmap(shards.split_shard_axis, out_axes=1)(x)


@dataclass(frozen=True)
class SampleTiles:
    """ĴĴᴴ for some cotangents of Ĵ·scale, indexed by (tile, shard, cotangent, sample)."""

    jacobian: Jacobian
    """At the precision of the tiles."""
    scale: Array
    cotangent_indices: range
    tiling: Chunks
    panel_size: int
    """How many tiles' rows are held at once. Those of later tiles are formed again per panel."""
    max_contraction_size: int
    is_outer: Callable[[Block], bool]
    get_row_dtype: Callable[[int], np.dtype]
    """Maps the number of columns to the dtype of the rows."""

    def build(self) -> SplitComplex:
        jacobian = self.jacobian
        size = len(self.cotangent_indices) * self.tiling.get_width(len(jacobian.weights))
        zeros = triangle.create_zeros(
            self._count, size, jacobian.mode.holomorphic, jacobian.weights.dtype
        )
        return self._add_outer_products(self._add_rows(self._shards.shard_axis(zeros, 1)))

    @property
    def is_centered(self) -> bool:
        return not self._shapes[0] and self.jacobian.groups is None

    def _add_rows(self, tiles: SplitComplex) -> SplitComplex:
        """Add the products of rows. Each device multiplies some columns of all samples."""
        count, shards = self._count, self._shards
        if not self._shapes[1]:
            return tiles
        form_rows, panel_size = jax.jit(self._form_rows), min(self.panel_size, count)

        def fill_panel(
            panel_index: Index, carry: tuple[SplitComplex, SplitComplex]
        ) -> tuple[SplitComplex, SplitComplex]:
            first = panel_index * panel_size

            def fill_row(
                i: Index, carry: tuple[SplitComplex, SplitComplex]
            ) -> tuple[SplitComplex, SplitComplex]:
                # The slot after the panel's own takes the rows of each later tile in turn.
                slot = jnp.minimum(i - first, panel_size)
                panel = shards.shard_axis(update_tile(carry[1], slot, form_rows(jnp.int32(i))), 3)

                def add_slice(k: Index, tiles: SplitComplex) -> SplitComplex:
                    def add(j: Index, tiles: SplitComplex) -> SplitComplex:
                        return self._add_tile(
                            tiles, get_packed_index(i, first + j), inner(left, panel[j, k])
                        )

                    left = panel[slot, k]
                    return fori_loop(0, jnp.minimum(slot + 1, panel_size), add, tiles)

                return fori_loop(0, len(jax.tree.leaves(shapes)[0]), add_slice, carry[0]), panel

            return fori_loop(first, count, fill_row, carry)

        slot_count, shapes = min(panel_size + 1, count), form_rows.eval_shape(jnp.int32(0))
        panel = shapes.map(lambda x: jnp.zeros((slot_count, *x.shape), x.dtype))
        return fori_loop(0, -(-count // panel_size), fill_panel, (tiles, panel))[0]

    def _add_outer_products(self, tiles: SplitComplex) -> SplitComplex:
        """Add the outer products. Each device receives the factors of one tile at a time."""
        if not self._shapes[0]:
            return tiles
        factors = extract_factors(
            self.jacobian,
            lambda chunk: self._split_blocks(chunk)[0],
            self.cotangent_indices,
            self.scale,
        )

        def add_column(j: Index, tiles: SplitComplex) -> SplitComplex:
            def add(i: Index, tiles: SplitComplex) -> SplitComplex:
                left = self._shards.shard_axis(self.tiling.take_and_mask_overlap(factors, i))
                tile = sum_arrays(map(partial(multiply_factors, self._shards), left, right))
                tile = tile if self.jacobian.mode.holomorphic else tile.real
                return self._add_tile(tiles, get_packed_index(i, j), tile)

            right = self._shards.replicate(
                self._shards.shard_axis(self.tiling.take_and_mask_overlap(factors, j))
            )
            return fori_loop(j, self._count, add, tiles)

        return fori_loop(0, self._count, add_column, tiles)

    def _add_tile(self, tiles: SplitComplex, index: Index, tile: SplitComplex) -> SplitComplex:
        return self._shards.shard_axis(
            update_tile(tiles, index, tiles[index] + self._shards.shard_axis(tile)), 1
        )

    @property
    def _shards(self) -> Shards:
        return self.tiling.shards

    @property
    def _count(self) -> int:
        return self.tiling.count_chunks(len(self.jacobian.weights))

    def _split_blocks(self, jacobian: Jacobian) -> tuple[list[Factored], list[Block]]:
        return split_blocks(jacobian.blocks, self.cotangent_indices, self.is_outer)

    @cached_property
    def _shapes(self) -> tuple[list[Factored], list[Block]]:
        return jax.eval_shape(self._split_blocks, self.jacobian)

    def _form_rows(self, tile_index: Array) -> SplitComplex:
        def form_chunk_rows(chunk: Jacobian) -> list[SplitComplex]:
            _, blocks = self._split_blocks(chunk)
            dtype = self.get_row_dtype(count_columns(chunk, blocks))
            rows = chunk.compute_rows(blocks, self.scale, dtype, omits_masked=True)
            return rows[self.cotangent_indices.start : self.cotangent_indices.stop]

        tile = self.jacobian.get_chunk(self.tiling, tile_index)
        rows = stack(tile.map(form_chunk_rows, tile.row_chunks), 0)
        rows = rows.map(lambda x: jax.lax.collapse(group_by_shard(self._shards, x), 0, 3))
        return rows.map(self._slice_columns)

    def _slice_columns(self, rows: Array) -> Array:
        """Reshape to (slices, rows, columns), padded with zeros and sharded by columns."""
        shards, columns = self._shards, rows.shape[1]
        count = max(1, ceil(columns / self.max_contraction_size)) if shards.count == 1 else 1
        width = 32 * shards.count * ceil(columns / (32 * shards.count * count))
        rows = shards.shard_axis(
            shards.shard_axis(jnp.pad(rows, [(0, 0), (0, count * width - columns)])), 1
        )
        return rows.reshape(len(rows), count, width).swapaxes(0, 1)

"""Gram matrices as triangles of tiles, for CPUs and for several devices."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from netket_otf_sr._gram import Cost, JacobianShapes, outer
from netket_otf_sr._gram.rows import get_row_dtype, group_coupled_cotangents, split_blocks
from netket_otf_sr._gram.sample_tiles import SampleTiles, group_by_shard
from netket_otf_sr._jacobian.blocks import Block
from netket_otf_sr._jacobian.blocks.factored import Factored
from netket_otf_sr._jacobian.jacobian import Jacobian
from netket_otf_sr._linalg import triangle
from netket_otf_sr._linalg.cholesky import Cholesky
from netket_otf_sr._linalg.chunks import Chunks, Index
from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.shards import SINGLE, Shards
from netket_otf_sr._linalg.split_complex import SplitComplex, inner
from netket_otf_sr._linalg.triangle import fori_loop, get_packed_index, update_tile

ROW_COPY_COUNT = 4
"""Of a tile's rows, on their way into a panel."""
TILE_COPY_COUNT = 12
"""The temporaries of the factorization, in tiles."""
OPERATIONS_PER_TILE = 10
"""Of one step in a loop over tiles."""


@dataclass(frozen=True)
class TileLayout:
    """Converts vectors to one row per tile, indexed by (shard, cotangent, entry), and back."""

    tiling: Chunks
    length: int
    is_complex: bool

    def to_tiles(self, y: Array) -> SplitComplex:
        shards = self.tiling.shards
        planes = SplitComplex(*y[:, None]) if self.is_complex else SplitComplex(y)
        split = shards.replicate(planes).map(
            lambda x: jnp.stack(list(map(self.tiling.split, x)), 1)
        )
        return shards.replicate(split.map(jax.vmap(lambda x: group_by_shard(shards, x).ravel())))

    def from_tiles(self, z: SplitComplex) -> Array:
        shards, rows = self.tiling.shards, []
        size = self.tiling.get_width(self.length) // shards.count
        for plane in jax.tree.leaves(z):
            for y in jnp.unstack(plane.reshape(len(plane), shards.count, -1, size), axis=2):
                rows.append(self.tiling.join(y.reshape(len(y), -1), self.length))
        return shards.shard_axis(shards.replicate(jnp.stack(rows)), 1)


@dataclass(frozen=True)
class TiledFactor:
    cholesky: Cholesky
    layout: TileLayout

    def solve_lower(self, y: Array) -> SplitComplex:
        return self.cholesky.solve_lower(self.layout.to_tiles(y))

    def solve_upper(self, z: SplitComplex) -> Array:
        return self.layout.from_tiles(self.cholesky.solve_upper(z))

    def compute_squared_norm(self, y: Array) -> Array:
        return self.cholesky.compute_squared_norm(self.layout.to_tiles(y))


class TiledMatrix(struct.PyTreeNode):
    tiles: SplitComplex
    layout: TileLayout = struct.field(pytree_node=False)

    def compute_trace(self) -> Array:
        return triangle.get_diagonal(self.tiles).sum()

    def factorize(self, shift: Array, jitter: float = 0.0) -> TiledFactor:
        cholesky = Cholesky.factorize(self.tiles, shift, jitter, self.layout.tiling.shards)
        return TiledFactor(cholesky, self.layout)

    def to_numpy(self) -> np.ndarray:
        layout, (real, *imag) = self.layout, map(np.asarray, jax.tree.leaves(self.tiles))
        order = real.shape[1] // layout.tiling.get_width(layout.length) * layout.length
        # Entries count from 1, so that the tiles' padding goes to a row and column 0.
        labels = np.arange(1, order + 1, dtype=np.int32).reshape(-1, layout.length)
        indices = np.asarray(jax.jit(replace(layout, is_complex=False).to_tiles)(labels).re)
        matrix = np.empty((order + 1, order + 1), np.result_type(real, 1j if imag else 1.0))
        for k, (i, j) in enumerate(zip(*np.tril_indices(len(indices)), strict=True)):
            tile = real[k] + 1j * imag[0][k] if imag else real[k]
            matrix[np.ix_(indices[i], indices[j])] = tile
            matrix[np.ix_(indices[j], indices[i])] = tile.conj().T
        return matrix[1:, 1:]


@dataclass(frozen=True)
class TiledGram:
    """Works in place on one triangle, in real GEMMs. Each device has some rows of every tile."""

    hardware: HardwareProfile
    dtype: np.dtype
    is_exact: bool = False
    """Whether rows keep `dtype`. Otherwise they may be rounded to bfloat16."""
    max_tile_size: int = 1024
    panel_size: int = 2**20
    """How many tiles' rows are held at once."""

    def build_sample_matrix(
        self, jacobian: Jacobian, scale: Array, cotangent_indices: range, use_outer: bool = True
    ) -> tuple[TiledMatrix, bool]:
        length = len(jacobian.weights)
        tiling = self._plan_tiling(length, len(cotangent_indices), jacobian.chunks.shards)
        builder = SampleTiles(
            *(jacobian.astype(self.dtype), scale, cotangent_indices, tiling, self.panel_size),
            max_contraction_size=self.hardware.max_contraction_size,
            is_outer=lambda block: use_outer and _is_outer(block),
            get_row_dtype=partial(get_row_dtype, self.hardware, self.dtype, self.is_exact),
        )
        layout = TileLayout(tiling, length, jacobian.mode.holomorphic)
        return TiledMatrix(builder.build(), layout), builder.is_centered

    def build_parameter_matrix(self, jacobian: Jacobian, scale: Array) -> TiledMatrix:
        is_complex = jacobian.mode.holomorphic
        order = jacobian.coordinates.size // (1 + is_complex)
        tiling = self._plan_tiling(order)
        count, size = tiling.count_chunks(order), tiling.get_width(order)

        def multiply_shard(shard: Jacobian) -> SplitComplex:
            def add_chunk(tiles: SplitComplex, index: Index) -> SplitComplex:
                rows = shard.get_chunk(shard.row_chunks, index).matrix(scale)
                columns = rows.conj().map(lambda x: tiling.split(x.T))

                def add_row(i: Index, tiles: SplitComplex) -> SplitComplex:
                    def add(j: Index, tiles: SplitComplex) -> SplitComplex:
                        return update_tile(
                            tiles,
                            get_packed_index(i, j),
                            tiles[get_packed_index(i, j)] + inner(columns[i], columns[j]),
                        )

                    return fori_loop(0, i + 1, add, tiles)

                return fori_loop(0, count, add_row, tiles)

            zeros = triangle.create_zeros(count, size, is_complex, self.dtype)
            return shard.row_chunks.fold(add_chunk, zeros, len(shard.weights))

        tiles = jacobian.with_group_means().astype(self.dtype).sum_shards(multiply_shard)
        return TiledMatrix(tiles, TileLayout(tiling, order, is_complex))

    def plan_sample_matrix(
        self, shapes: JacobianShapes, available_bytes: float
    ) -> tuple["TiledGram", Cost]:
        hardware, shards, length = self.hardware, shapes.shards, shapes.sample_count
        itemsize, planes = self.dtype.itemsize, shapes.plane_count
        communicate = partial(hardware.estimate_communication_seconds, shards.count)
        seconds = solve_seconds = row_seconds = fixed_bytes = slot_bytes = 0.0
        for cotangent_indices in group_coupled_cotangents(shapes.blocks, shapes.cotangent_indices):
            outer_blocks, row_blocks = split_blocks(shapes.blocks, cotangent_indices, _is_outer)
            tiling = self._plan_tiling(length, len(cotangent_indices), shards)
            count, size = (
                tiling.count_chunks(length),
                len(cotangent_indices) * tiling.get_width(length),
            )
            columns = shapes.count_unmasked_columns(row_blocks)
            row_itemsize = get_row_dtype(hardware, self.dtype, self.is_exact, columns).itemsize
            outer_fma = sum(_count_outer_fma(block, planes) for block in outer_blocks)
            entry_seconds = planes * columns * hardware.get_fma_seconds(row_itemsize)
            entry_seconds += outer_fma * hardware.get_fma_seconds(itemsize)
            cost = self._estimate_cost(count, size, planes, entry_seconds, shards)
            factor_bytes = itemsize * sum(x.size for x in jax.tree.leaves(outer_blocks))
            seconds += cost.seconds + communicate(count, length * factor_bytes)
            solve_seconds += cost.solve_seconds
            fixed_bytes += cost.peak_bytes
            fixed_bytes += factor_bytes * (length // shards.count + (shards.count > 1) * size)
            if row_blocks:
                tile_row_bytes = size * columns * row_itemsize / shards.count
                slot_bytes += tile_row_bytes
                row_seconds += shapes.estimate_row_seconds(row_blocks)
                row_seconds += communicate(count, count * tile_row_bytes)
                seconds += communicate(count**2 / 2, itemsize / 2 * planes * (count * size) ** 2)
                fixed_bytes += itemsize / 4 * shapes.row_scratch_bytes
                fixed_bytes += itemsize / 8 * tiling.size * shapes.block_bytes
        fixed_bytes += ROW_COPY_COUNT * slot_bytes
        panel_size = count
        if slot_bytes and fixed_bytes + count * slot_bytes > available_bytes:
            panel_size = max(1, int((available_bytes - fixed_bytes) // slot_bytes) - 1)
        panel_bytes = min(panel_size + 1, count) * slot_bytes
        seconds += sum(range(count, 0, -panel_size)) / count * row_seconds
        seconds += hardware.allocation_seconds_per_byte * panel_bytes
        cost = Cost(seconds, solve_seconds, fixed_bytes + panel_bytes)
        return replace(self, panel_size=panel_size), cost

    def estimate_parameter_cost(self, shapes: JacobianShapes) -> Cost:
        planes, device_count = shapes.plane_count, shapes.shards.count
        order = shapes.count_columns(shapes.blocks) // planes
        tiling = self._plan_tiling(order)
        fma = planes**2 * len(shapes.cotangent_indices) * shapes.sample_count // device_count
        fma += outer.ELEMENTWISE_COST_IN_FMA * shapes.row_chunk_count
        entry_seconds = fma * self.hardware.get_fma_seconds(self.dtype.itemsize)
        cost = self._estimate_cost(
            tiling.count_chunks(order), tiling.get_width(order), planes, entry_seconds
        )
        seconds = cost.seconds + shapes.estimate_row_seconds(shapes.blocks)
        seconds += self.hardware.estimate_communication_seconds(
            device_count, 1, 2 * cost.peak_bytes
        )
        copies = min(device_count, 2)  # The devices' own sums, and their total.
        scratch_bytes = self.dtype.itemsize / 2 * shapes.row_scratch_bytes
        return Cost(seconds, cost.solve_seconds, copies * cost.peak_bytes + scratch_bytes)

    def _plan_tiling(self, length: int, copies: int = 1, shards: Shards = SINGLE) -> Chunks:
        return triangle.plan_tiling(self.hardware, length, self.max_tile_size, copies, shards)

    def _estimate_cost(
        self, count: int, size: int, planes: int, entry_seconds: float, shards: Shards = SINGLE
    ) -> Cost:
        """Estimate `count` block rows of tiles of order `size`, at `entry_seconds` per entry."""
        hardware, itemsize, tile_count = (
            self.hardware,
            self.dtype.itemsize,
            int(get_packed_index(count, 0)),
        )
        communicate = partial(hardware.estimate_communication_seconds, shards.count)
        entry_seconds += planes**2 * size * (count / 3 + 1) * hardware.get_fma_seconds(itemsize)
        tile_bytes, row_count = itemsize * planes * size**2, size / shards.count
        matrix_bytes = tile_bytes * (tile_count / shards.count + count)
        loop_seconds = OPERATIONS_PER_TILE * hardware.operation_seconds * tile_count
        seconds = tile_count * (row_count + hardware.half_rate_tile_size) * size * entry_seconds
        # Inverting a diagonal tile takes three times the work of factorizing it.
        seconds += itemsize * hardware.cholesky_seconds_per_n3 * planes**2 * count * size**3
        seconds += hardware.allocation_seconds_per_byte * matrix_bytes + loop_seconds * count / 3
        seconds += communicate(tile_count, tile_count * tile_bytes)
        solve_seconds = loop_seconds + communicate(3 * count, 0)
        return Cost(seconds, solve_seconds, matrix_bytes + TILE_COPY_COUNT * tile_bytes)


def _is_outer(block: Block) -> bool:
    if (shape := outer.get_layer_shape(block)) is None:
        return False
    positions, fan_in, fan_out = shape
    fma = positions**2 * (fan_in + fan_out + outer.ELEMENTWISE_COST_IN_FMA)
    return positions == 1 or fma < fan_in * fan_out / 2


def _count_outer_fma(block: Factored, planes: int) -> float:
    positions = jax.tree.leaves(block.data)[0].shape[2]
    return outer.count_fma(block) + positions**2 * planes * outer.ELEMENTWISE_COST_IN_FMA

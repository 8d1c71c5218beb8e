"""Gram matrices as whole arrays, built and factorized by a few large library calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import ceil, inf

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from netket_otf_sr._gram import Cost, JacobianShapes, outer
from netket_otf_sr._gram.rows import (
    count_columns,
    get_row_dtype,
    group_coupled_cotangents,
    split_blocks,
)
from netket_otf_sr._jacobian.blocks import Block
from netket_otf_sr._jacobian.blocks.factored import Factored
from netket_otf_sr._jacobian.jacobian import Jacobian
from netket_otf_sr._linalg.chunks import Chunks, Index
from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.shards import SINGLE
from netket_otf_sr._linalg.split_complex import (
    SplitComplex,
    concatenate,
    inner,
    multiply_by_adjoint,
    sum_arrays,
)
from netket_otf_sr._linalg.vector import get_dtype_at_precision

MAX_BAND_COUNT = 8
"""ĴĴᴴ is built from bands of rows, and 8 make 36 GEMMs with 56% of the full product's work."""
MIN_BAND_SIZE_RATIO = 8
"""A band has at least this multiple of `half_rate_tile_size` rows."""
MAX_PANEL_COUNT = 16
"""Each panel of columns is compiled separately."""
COLUMN_ALIGNMENT = 64
"""Tensor cores reach their full rate on multiples of it."""
MATRIX_COPY_COUNT = 3
"""The lower blocks, the assembled matrix and its factor."""
OUTER_PASS_COUNT = 6
"""An outer product writes and reads two matrices, and updates their sum."""
MIN_OUTER_GAIN = 4
"""Over a full product of rows, which symmetry halves and which holds no further matrices."""
CHOLESKY_COLUMNS_PER_OPERATION = 8
SOLVE_COLUMNS_PER_OPERATION = 32
"""The libraries' factorization and substitution have a sequential part of about this length."""
ROWS_PER_COLUMN = 1 / 8
"""Each chunk passes over all of ĴᴴĴ, so its rows may take this share of that much memory."""


@dataclass(frozen=True)
class DenseFactor:
    lower: Array
    length: int

    def solve_lower(self, y: Array) -> SplitComplex:
        return SplitComplex.from_array(self._substitute(self._to_column(y)))

    def solve_upper(self, z: SplitComplex) -> Array:
        x = z.to_array((len(self.lower), 1), self.lower.dtype)
        x = self._substitute(x, transpose_a=True, conjugate_a=True)
        return jnp.stack(jax.tree.leaves(SplitComplex.from_array(x))).reshape(-1, self.length)

    def compute_squared_norm(self, y: Array) -> Array:
        product = jnp.dot(self._to_column(y)[:, 0].conj(), self.lower, precision="highest")
        return SplitComplex.from_array(product).squared_norm()

    def _to_column(self, y: Array) -> Array:
        return (jax.lax.complex(*y) if jnp.iscomplexobj(self.lower) else y).reshape(-1, 1)

    def _substitute(self, b: Array, **options: bool) -> Array:
        return jax.lax.linalg.triangular_solve(self.lower, b, left_side=True, lower=True, **options)


class DenseMatrix(struct.PyTreeNode):
    array: Array
    """Only its lower triangle need be filled."""
    length: int = struct.field(pytree_node=False)
    """The length of each row of the vectors that it multiplies."""

    def compute_trace(self) -> Array:
        return self.array.diagonal().real.sum()

    def factorize(self, shift: Array, jitter: float = 0.0) -> DenseFactor:
        is_diagonal = jnp.eye(len(self.array), dtype=bool)
        shifted = jnp.where(is_diagonal, (1 + jitter) * self.array + shift, self.array)
        return DenseFactor(jax.lax.linalg.cholesky(shifted, symmetrize_input=False), self.length)

    def to_numpy(self) -> np.ndarray:
        array = np.asarray(self.array)
        matrix = np.conj(array.T)
        np.copyto(matrix, array, where=np.tri(len(array), dtype=bool))
        return matrix


@dataclass(frozen=True)
class DenseGram:
    """Implements `Gram` with loops of static bounds, which a GPU runs without the host."""

    hardware: HardwareProfile
    dtype: np.dtype
    is_exact: bool = False
    """Whether rows keep `dtype`. Otherwise they may be rounded to bfloat16."""
    max_panel_columns: float = inf
    """Blocks are joined into panels of up to this width, whose rows are held at once."""

    def build_sample_matrix(
        self, jacobian: Jacobian, scale: Array, cotangent_indices: range, use_outer: bool = True
    ) -> tuple[DenseMatrix, bool]:
        jacobian, length = jacobian.astype(self.dtype), len(jacobian.weights)

        def split(chunk: Jacobian) -> tuple[list[Factored], list[Block]]:
            return split_blocks(
                chunk.blocks, cotangent_indices, lambda x: use_outer and self._is_outer(x)
            )

        outer_blocks, row_blocks = jax.eval_shape(split, jacobian)
        widths = [count_columns(jacobian, [block]) for block in row_blocks]
        row_dtype = get_row_dtype(self.hardware, self.dtype, self.is_exact, sum(widths))

        def form_rows(panel: slice, chunk: Jacobian) -> list[SplitComplex]:
            rows = chunk.compute_rows(split(chunk)[1][panel], scale, row_dtype, omits_masked=True)
            return [
                x.map(self._pad_columns)
                for x in rows[cotangent_indices.start : cotangent_indices.stop]
            ]

        bounds, products = self._get_band_bounds(length, len(cotangent_indices)), None
        for panel in _group_panels(widths, self.max_panel_columns):
            if products is not None:  # XLA must not hold two panels at once.
                jacobian, products = jax.lax.optimization_barrier((jacobian, products))
            rows = jacobian.map(partial(form_rows, panel), jacobian.row_chunks)
            products = self._add_products(products, rows, bounds)
        matrix = SplitComplex() if products is None else _assemble_lower_blocks(products)
        if outer_blocks:
            factors = outer.extract_factors(
                jacobian, lambda x: split(x)[0], cotangent_indices, scale
            )
            matrix += sum_arrays(outer.multiply_factors(SINGLE, x, x) for x in factors)
        order = len(cotangent_indices) * length
        array = matrix.to_array((order, order), self._get_matrix_dtype(jacobian))
        return DenseMatrix(array, length), not outer_blocks and jacobian.groups is None

    def build_parameter_matrix(self, jacobian: Jacobian, scale: Array) -> DenseMatrix:
        planes = multiply_columns(
            jacobian.with_group_means().astype(self.dtype), scale, slice(None)
        )
        order = len(jax.tree.leaves(planes)[0])
        return DenseMatrix(planes.to_array((order, order), self._get_matrix_dtype(jacobian)), order)

    def plan_sample_matrix(
        self, shapes: JacobianShapes, available_bytes: float
    ) -> tuple["DenseGram", Cost]:
        hardware, itemsize, planes = self.hardware, self.dtype.itemsize, shapes.plane_count
        groups = group_coupled_cotangents(shapes.blocks, shapes.cotangent_indices)
        order = len(groups[0]) * shapes.sample_count
        cost = self._estimate_factor_cost(order, planes)
        seconds, fixed_bytes = len(groups) * cost.seconds, len(groups) * cost.peak_bytes
        # Each chunk's rows exist in the matrix's dtype before they are rounded.
        fixed_bytes += itemsize / 4 * shapes.row_scratch_bytes
        max_columns, panel_bytes = inf, 0.0
        for cotangent_indices in groups:
            outer_blocks, row_blocks = split_blocks(
                shapes.blocks, cotangent_indices, self._is_outer
            )
            seconds += order**2 * sum(self._estimate_outer_seconds(x) for x in outer_blocks)
            if outer_blocks:
                factor_size = sum(x.size for x in jax.tree.leaves(outer_blocks))
                fixed_bytes += itemsize * (shapes.sample_count * factor_size + 4 * order**2)
            widths = [shapes.count_unmasked_columns([block]) for block in row_blocks]
            row_itemsize = get_row_dtype(hardware, self.dtype, self.is_exact, sum(widths)).itemsize
            column_bytes = order * row_itemsize
            slice_columns = min(sum(widths), planes * hardware.max_contraction_size)
            panel_columns = (available_bytes - fixed_bytes) / column_bytes - slice_columns
            if panel_columns < sum(widths):
                max_columns = min(
                    max_columns, max(panel_columns, 2 * sum(widths) / MAX_PANEL_COUNT)
                )
            panels = _group_panels(widths, max_columns)
            widest = max((sum(widths[panel]) for panel in panels), default=0)
            panel_bytes += column_bytes * (widest + slice_columns)
            bounds = self._get_band_bounds(shapes.sample_count, len(cotangent_indices))
            bands = (
                len(cotangent_indices) * (len(bounds) - 1)
                if order >= 2 * self._min_band_size
                else 1
            )
            fma = order**2 * planes * sum(widths) * (bands + 1) / (2 * bands)
            seconds += fma * hardware.get_fma_seconds(row_itemsize)
            seconds += sum(shapes.estimate_row_seconds(row_blocks[panel]) for panel in panels)
        cost = Cost(seconds, len(groups) * cost.solve_seconds, fixed_bytes + panel_bytes)
        return replace(self, max_panel_columns=max_columns), cost

    def estimate_parameter_cost(self, shapes: JacobianShapes) -> Cost:
        planes, itemsize = shapes.plane_count, self.dtype.itemsize
        order = shapes.count_columns(shapes.blocks) // planes
        cost = self._estimate_factor_cost(order, planes)
        fma = planes * order**2 * len(shapes.cotangent_indices) * shapes.sample_count
        seconds = cost.seconds + fma * self.hardware.get_fma_seconds(itemsize)
        seconds += shapes.estimate_row_seconds(shapes.blocks)
        scratch_bytes = itemsize / 2 * shapes.row_scratch_bytes
        return Cost(seconds, cost.solve_seconds, cost.peak_bytes + scratch_bytes)

    def _add_products(
        self,
        products: list[list[SplitComplex]] | None,
        rows: list[SplitComplex],
        bounds: Sequence[int],
    ) -> list[list[SplitComplex]]:
        """Add bands[i]·bandsᴴ[j] for j ≤ i, one slice of the columns of `rows` at a time."""
        columns = jax.tree.leaves(rows)[0].shape[1]
        slices = Chunks(self._get_slice_width(columns))

        def multiply_slice(index: Index) -> list[list[SplitComplex]]:
            def take(start: int, stop: int, x: Array) -> Array:
                return jax.lax.dynamic_slice(
                    x,
                    (jnp.int32(start), jnp.int32(index * slices.size)),
                    (stop - start, slices.size),
                    allow_negative_indices=False,
                )

            bands = [x.map(partial(take, *band)) for x in rows for band in pairwise(bounds)]
            if len(rows) * bounds[-1] < 2 * self._min_band_size:
                bands = [concatenate(bands, 0)]
            return [[inner(a, b) for b in bands[: i + 1]] for i, a in enumerate(bands)]

        if products is None:
            shapes = jax.eval_shape(multiply_slice, jnp.int32(0))
            products = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return slices.fold(
            lambda sums, index: jax.tree.map(jnp.add, sums, multiply_slice(index)),
            products,
            columns,
        )

    def _get_slice_width(self, columns: int) -> int:
        """Padding `columns` to a multiple of this width leaves the width unchanged."""
        unit_count = max(1, ceil(columns / COLUMN_ALIGNMENT))
        slice_count = ceil(unit_count / ceil(self.hardware.max_contraction_size / COLUMN_ALIGNMENT))
        return COLUMN_ALIGNMENT * ceil(unit_count / slice_count)

    def _pad_columns(self, rows: Array) -> Array:
        """Append zero columns up to a whole number of slices."""
        width = self._get_slice_width(rows.shape[1])
        padding = -rows.shape[1] % width if rows.shape[1] else width
        return jnp.concatenate([rows, jnp.zeros((len(rows), padding), rows.dtype)], 1)

    @property
    def _min_band_size(self) -> int:
        return MIN_BAND_SIZE_RATIO * self.hardware.half_rate_tile_size

    def _get_band_bounds(self, length: int, cotangent_count: int) -> list[int]:
        """Return the sample indices at which each cotangent's rows are split."""
        count = max(1, min(length // self._min_band_size, MAX_BAND_COUNT // cotangent_count))
        return [length * k // count for k in range(count + 1)]

    def _get_matrix_dtype(self, jacobian: Jacobian) -> np.dtype:
        return get_dtype_at_precision(complex if jacobian.mode.holomorphic else float, self.dtype)

    def _is_outer(self, block: Block) -> bool:
        if (shape := outer.get_layer_shape(block)) is None or shape[0] > 1:
            return False
        assert isinstance(block, Factored)
        columns = shape[1] * shape[2] * len(jax.tree.leaves(block.data[0].deltas[0]) or [0])
        itemsize = get_row_dtype(self.hardware, self.dtype, self.is_exact, columns).itemsize
        row_seconds = columns * self.hardware.get_fma_seconds(itemsize)
        return MIN_OUTER_GAIN * self._estimate_outer_seconds(block) < row_seconds

    def _estimate_outer_seconds(self, block: Factored) -> float:
        """Return the time per entry of the Gram matrix."""
        itemsize, hardware = self.dtype.itemsize, self.hardware
        seconds = outer.count_fma(block) * hardware.get_fma_seconds(itemsize)
        return seconds + OUTER_PASS_COUNT * itemsize * hardware.seconds_per_byte

    def _estimate_factor_cost(self, order: int, planes: int) -> Cost:
        hardware, matrix_bytes = self.hardware, self.dtype.itemsize * planes * order**2
        ratio = hardware.get_fma_seconds(self.dtype.itemsize) / hardware.seconds_per_fma
        seconds = ratio * hardware.cholesky_seconds_per_n3 * planes**2 * order**3
        seconds += hardware.operation_seconds * order / CHOLESKY_COLUMNS_PER_OPERATION
        seconds += 2 * MATRIX_COPY_COUNT * hardware.seconds_per_byte * matrix_bytes
        solve_seconds = hardware.operation_seconds * order / SOLVE_COLUMNS_PER_OPERATION
        solve_seconds += 2 * hardware.seconds_per_byte * matrix_bytes
        return Cost(seconds, solve_seconds, MATRIX_COPY_COUNT * matrix_bytes)


def multiply_columns(
    jacobian: Jacobian, scale: ArrayLike, column_indices: np.ndarray | slice
) -> SplitComplex:
    """Return both triangles of ĴᴴĴ for Ĵ·diag(scale), in the order of `column_indices`."""

    def multiply(chunk: Jacobian) -> SplitComplex:
        rows = chunk.map(
            lambda x: x.compute_rows(x.blocks, scale, x.weights.dtype), chunk.row_chunks
        )
        columns = concatenate(rows, 0).map(lambda x: x.T[column_indices]).conj()
        return multiply_by_adjoint(columns)

    jacobian, chunks = jacobian.with_group_means(), jacobian.row_chunks
    size = int(ROWS_PER_COLUMN * jacobian.coordinates.size / len(jacobian.means))
    chunks = replace(chunks, size=max(chunks.size, size)).balance_sizes(len(jacobian.weights))
    return jacobian.sum(multiply, chunks)


def _group_panels(widths: Sequence[int], max_columns: float) -> list[slice]:
    """Group consecutive blocks into panels of up to `max_columns`, or of one wider block."""
    starts: list[int] = []
    for index in range(len(widths)):
        if not starts or sum(widths[starts[-1] : index + 1]) > max_columns:
            starts.append(index)
    return [slice(*bounds) for bounds in pairwise([*starts, len(widths)])]


def _assemble_lower_blocks(products: list[list[SplitComplex]]) -> SplitComplex:
    """Join the rows of a block lower triangle into a matrix, with zeros above them."""
    order = sum(len(jax.tree.leaves(row)[0]) for row in products)
    bands = [concatenate(row, 1) for row in products]
    padded = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, order - x.shape[1])]), bands)
    return concatenate(padded, 0)

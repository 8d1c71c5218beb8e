"""A tiled Cholesky factorization whose work is nearly all in real GEMMs.

LAPACK's, as JAX calls it, runs at a fifth of the GEMM rate and copies the factor in each solve.
This one works in place on one triangle. Each device holds and computes some rows of every tile.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
from jax import Array
from threadpoolctl import LibController, ThreadpoolController

from netket_otf_sr._linalg import triangle
from netket_otf_sr._linalg.shards import SINGLE, Shards
from netket_otf_sr._linalg.split_complex import SplitComplex, batched_contract, contract, inner
from netket_otf_sr._linalg.triangle import fori_loop, get_packed_index, update_tile


@dataclass(frozen=True)
class Cholesky:
    """The factor L in L·Lᴴ = G + shift + jitter·diag(G), for a Hermitian G.

    Vectors have the shape (block rows, tile size), and the same planes as G.
    """

    tiles: SplitComplex
    """L in the layout of `triangle`: (tiles, tile size, tile size)."""
    inverses: SplitComplex
    """The inverses of the diagonal tiles. They and the vectors are replicated on each device."""
    shards: Shards

    @staticmethod
    def factorize(
        tiles: SplitComplex, shift: Array, jitter: float = 0.0, shards: Shards = SINGLE
    ) -> "Cholesky":
        """Factorize column by column, sending each tile to the other devices once.

        Args:
            tiles: The lower triangle of G, of shape (tiles, tile size, tile size).
            shift: Added to the diagonal. It broadcasts to (block rows, tile size).
            jitter: The relative increase of the diagonal of G.
            shards: The sharding of each tile's rows.

        Returns:
            The factor. It contains NaN if the shifted matrix is not positive definite.
        """
        count = triangle.count_block_rows(tiles)
        shifts = shards.replicate(shift + jitter * triangle.get_diagonal(tiles))

        def factorize_column(
            j: Array, carry: tuple[SplitComplex, SplitComplex]
        ) -> tuple[SplitComplex, SplitComplex]:
            def subtract_column(k: Array, tiles: SplitComplex) -> SplitComplex:
                def subtract(i: Array, tiles: SplitComplex) -> SplitComplex:
                    product = inner(tiles[get_packed_index(i, k)], right)
                    return store(tiles, i, tiles[get_packed_index(i, j)] - product)

                right = shards.replicate(tiles[get_packed_index(j, k)])
                return fori_loop(j, count, subtract, tiles)

            def divide(i: Array, tiles: SplitComplex) -> SplitComplex:
                return store(tiles, i, inner(tiles[get_packed_index(i, j)], inverse))

            def store(tiles: SplitComplex, i: Array, tile: SplitComplex) -> SplitComplex:
                tiles = update_tile(tiles, get_packed_index(i, j), shards.shard_axis(tile))
                return shards.shard_axis(tiles, 1)

            tiles = fori_loop(0, j, subtract_column, carry[0])
            diagonal_tile = shards.replicate(tiles[get_packed_index(j, j)])
            lower, inverse = shards.replicate(_factor_and_invert(diagonal_tile, shifts[j]))
            tiles = fori_loop(j + 1, count, divide, store(tiles, j, lower))
            return tiles, update_tile(carry[1], j, inverse)

        inverses = tiles.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype))
        tiles, inverses = fori_loop(0, count, factorize_column, (tiles, inverses))
        return Cholesky(tiles, shards.replicate(inverses), shards)

    def solve_lower(self, y: SplitComplex) -> SplitComplex:
        """Return L⁻¹·y."""
        shards = self.shards

        def step(i: Array, y: SplitComplex) -> SplitComplex:
            def add(k: Array, total: SplitComplex) -> SplitComplex:
                product = contract(self.tiles[get_packed_index(i, k)], shards.replicate(y[k]))
                return shards.shard_axis(total + product)

            remainder = y[i] - shards.replicate(fori_loop(0, i, add, y[0].map(jnp.zeros_like)))
            return shards.replicate(update_tile(y, i, contract(self.inverses[i], remainder)))

        return fori_loop(0, self._block_count, step, y)

    def solve_upper(self, y: SplitComplex) -> SplitComplex:
        """Return L⁻ᴴ·y, solved as xᴴL = yᴴ to avoid conjugating the factor."""

        def step(offset: Array, y: SplitComplex) -> SplitComplex:
            j = self._block_count - 1 - offset
            return update_tile(
                y, j, contract(y[j] - self._contract_column(y, j, j + 1), self.inverses[j])
            )

        return fori_loop(0, self._block_count, step, y.conj()).conj()

    def compute_squared_norm(self, y: SplitComplex) -> Array:
        """Return yᴴ·L·Lᴴ·y."""

        def step(j: Array, total: Array) -> Array:
            return total + self._contract_column(y.conj(), j, j).squared_norm()

        return fori_loop(0, self._block_count, step, jnp.zeros((), jax.tree.leaves(y)[0].dtype))

    def _contract_column(self, y: SplitComplex, j: Array, first: Array) -> SplitComplex:
        """Return Σₖ y[k]·L[k, j] over the block rows k ≥ `first`."""
        shards = self.shards

        def add(k: Array, sums: SplitComplex) -> SplitComplex:
            factors = shards.replicate(y[k]), self.tiles[get_packed_index(k, j)]
            row, tile = shards.shard_axis([x.map(shards.split_shard_axis) for x in factors])
            return shards.shard_axis(sums + batched_contract(row, tile, (0, 0)))

        zero = y[0].map(lambda x: jnp.zeros((shards.count, len(x)), x.dtype))
        return shards.replicate(
            fori_loop(first, self._block_count, add, zero).map(lambda x: x.sum(0))
        )

    @property
    def _block_count(self) -> int:
        return triangle.count_block_rows(self.tiles)


@contextmanager
def single_threaded_lapack() -> Iterator[None]:
    """Limit BLAS to one thread, since OpenBLAS's idle threads spin on the cores that XLA needs."""
    # `ThreadpoolController.limit` also describes each library, which takes several times as long.
    thread_counts = [(library, library.get_num_threads()) for library in _find_blas_libraries()]
    try:
        for library, _ in thread_counts:
            library.set_num_threads(1)
        yield
    finally:
        for library, count in thread_counts:
            library.set_num_threads(count)


@cache
def _find_blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _factor_and_invert(tile: SplitComplex, shift: Array) -> tuple[SplitComplex, SplitComplex]:
    dtype = shift.dtype if tile.im is None else jnp.promote_types(shift.dtype, jnp.complex64)
    identity = jnp.eye(len(shift), dtype=dtype)
    matrix = tile.to_array(identity.shape, dtype) + shift * identity
    lower = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    inverse = jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
    return SplitComplex.from_array(lower), SplitComplex.from_array(inverse)

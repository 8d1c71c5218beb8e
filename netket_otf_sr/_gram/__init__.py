"""The Gram matrices ĴĴᴴ (sample space) and ĴᴴĴ (parameter space), behind one interface.

A vector is a real array of shape (k, length). Its k rows are the real and the imaginary part if
the matrix is complex, and otherwise follow each other along the matrix's side.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from netket_otf_sr._gram.rows import count_masked_columns
from netket_otf_sr._jacobian.jacobian import Jacobian
from netket_otf_sr._linalg.shards import Shards
from netket_otf_sr._linalg.split_complex import SplitComplex


class CholeskyFactor(Protocol):
    """L in L·Lᴴ = G + shift + jitter·diag(G)."""

    def solve_lower(self, y: Array) -> SplitComplex:
        """Return L⁻¹·y, in the factor's own layout."""

    def solve_upper(self, z: SplitComplex) -> Array:
        """Return L⁻ᴴ·z, for a `z` in that layout."""

    def compute_squared_norm(self, y: Array) -> Array:
        """Return yᴴ·L·Lᴴ·y."""


class GramMatrix(Protocol):
    """A Hermitian matrix G, as a pytree."""

    def compute_trace(self) -> Array: ...

    def factorize(self, shift: Array, jitter: float = 0.0) -> CholeskyFactor: ...

    def to_numpy(self) -> np.ndarray: ...


@dataclass(frozen=True)
class JacobianShapes:
    """The properties of a Jacobian that cost estimates depend on."""

    blocks: Sequence[Any]
    """The blocks of one sample, with shapes as their arrays."""
    cotangent_indices: range
    plane_count: int
    """2 if the Gram matrix is complex, and else 1."""
    sample_count: int
    shards: Shards
    count_columns: Callable[[Sequence[Any]], int]
    """Maps blocks to their number of real coordinates."""
    estimate_row_seconds: Callable[[Sequence[Any]], float]
    """Maps blocks to the time that forming all their rows once takes."""
    row_chunk_count: int
    row_scratch_bytes: float
    """The workspace for forming one chunk's rows."""
    block_bytes: int
    """The size of one sample's blocks."""

    def count_unmasked_columns(self, blocks: Sequence[Any]) -> int:
        return self.count_columns(blocks) - count_masked_columns(blocks)


class Cost(NamedTuple):
    """The cost of building and factorizing a Gram matrix."""

    seconds: float
    solve_seconds: float
    """The time of each use of the factor."""
    peak_bytes: float


class Gram(Protocol):
    """A hashable configuration that builds Gram matrices."""

    @property
    def dtype(self) -> np.dtype:
        """The matrices' real dtype."""

    def build_sample_matrix(
        self, jacobian: Jacobian, scale: Array, cotangent_indices: range, use_outer: bool = True
    ) -> tuple[GramMatrix, bool]:
        """Build one diagonal block of ĴĴᴴ for Ĵ·diag(scale).

        Args:
            jacobian: Ĵ.
            scale: A scalar, or an array of shape (coordinates,).
            cotangent_indices: The rows of each sample that the block covers.
            use_outer: Whether a factored layer may enter uncentered, as (AAᴴ)∘(δδᴴ).

        Returns:
            The matrix, and whether it is centered. If not, projecting both sides centers it.
        """

    def build_parameter_matrix(self, jacobian: Jacobian, scale: Array) -> GramMatrix:
        """Return ĴᴴĴ for Ĵ·diag(scale), in the order of its coordinates, on every device."""

    def plan_sample_matrix(
        self, shapes: JacobianShapes, available_bytes: float
    ) -> tuple["Gram", Cost]:
        """Return a copy that holds as many rows as fit, and its cost for all cotangents."""

    def estimate_parameter_cost(self, shapes: JacobianShapes) -> Cost: ...

"""The regularized operator S + D in real coordinates, with D diagonal."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from netket_otf_sr._gram.dense import multiply_columns
from netket_otf_sr._jacobian.diagonal import compute_diagonal
from netket_otf_sr._jacobian.jacobian import Jacobian
from netket_otf_sr._linalg.cg import Correction, Termination, clamp_tolerance, run_cg

MIN_RELATIVE_SHIFT = 1e-6
"""Where D vanishes, columns are scaled as if it were this fraction of its mean."""


class System(struct.PyTreeNode):
    jacobian: Jacobian
    shift: Array
    """D: one number, or one per coordinate."""
    diagonal: Array | None = None
    """diag(S), if D depends on it. The solve is then invariant under rescaled parameters."""

    def __call__(self, x: Array) -> Array:
        return self.jacobian.gram_matvec(x) + self.shift * x

    @property
    def has_float32_parameters(self) -> bool:
        return any(jnp.finfo(x.dtype).bits < 64 for x in self.jacobian.coordinates.leaf_specs)

    def transposed(self) -> Self:
        return self

    def to_positive_system(self, b: Array) -> tuple["System", Array]:
        """Return a positive definite system with the same solution, and its right-hand side."""
        return self, b

    def astype(self, real_dtype: DTypeLike) -> "System":
        rest = jax.tree.map(lambda x: x.astype(real_dtype), (self.shift, self.diagonal))
        return System(self.jacobian.astype(real_dtype), *rest)

    def run_cg(
        self, reorthogonalization_count: int, r: Array, termination: Termination
    ) -> Correction:
        squares = 1 if self.diagonal is None else self.get_column_scale() ** 2
        options = clamp_tolerance(termination, r), reorthogonalization_count
        return run_cg(lambda d: (self(d), d), r, r, lambda r: squares * r, *options)

    def to_dense(self, complex_layout: bool) -> Array:
        """Return the matrix, ordered as by `vector.ravel` if complex and else `vector.flatten`."""
        indices = self.jacobian.coordinates.permutation
        half = len(indices) // 2
        indices = indices[:half] if self.jacobian.mode.holomorphic else indices
        re, *im = jax.tree.leaves(multiply_columns(self.jacobian, 1, indices))
        if complex_layout:
            planes = (re, *im) if im else (re[:half, :half], re[half:, :half])
            return self._add_shift(jax.lax.complex(*planes))
        return self._add_shift(jnp.block([[re, -im[0]], [*im, re]]) if im else re)

    def get_dense_diagonal(self) -> Array:
        return self.shift + (
            compute_diagonal(self.jacobian) if self.diagonal is None else self.diagonal
        )

    def get_column_scale(self) -> Array:
        """Return (D / mean D)^−½, bounded where D vanishes. It makes the shift uniform."""
        if self.shift.ndim == 0:
            return jnp.ones_like(self.shift)
        relative = self.shift / self.shift.mean()
        floor: Array | float = MIN_RELATIVE_SHIFT
        if self.diagonal is not None:
            floor *= self.diagonal / self.diagonal.mean()
            floor = jnp.where(self.diagonal > 0, floor, relative <= 0)
        return jnp.where(self.shift.mean() > 0, jax.lax.rsqrt(jnp.maximum(relative, floor)), 1)

    def _add_shift(self, matrix: Array) -> Array:
        shift = self.shift
        if shift.ndim:
            shift = shift[self.jacobian.coordinates.permutation[: len(matrix)]]
        return matrix + shift * jnp.eye(len(matrix), dtype=shift.dtype)

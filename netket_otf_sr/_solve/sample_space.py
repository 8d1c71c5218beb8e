"""Corrections in sample space: (ĴᴴĴ + μ)⁻¹ r = (r − Ĵᴴy) / μ, where (ĴĴᴴ + μ) y = Ĵr.

The columns of Ĵ are first scaled so that D becomes μ. CG finds y from exact products, with a
Cholesky factor of ĴĴᴴ + μ as its preconditioner.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._gram import CholeskyFactor, Gram
from netket_otf_sr._gram.rows import group_coupled_cotangents
from netket_otf_sr._jacobian.jacobian import Jacobian
from netket_otf_sr._linalg.cg import Correction, Termination, run_cg
from netket_otf_sr._linalg.chunks import Index
from netket_otf_sr._linalg.split_complex import SplitComplex, contract
from netket_otf_sr._linalg.triangle import fori_loop, update_tile
from netket_otf_sr._linalg.vector import dot, norm
from netket_otf_sr._solve.system import System

DIAGONAL_JITTER = {"float32": 2e-7, "float64": 4e-16}
"""Times the root of the order, the fraction of the diagonal that outweighs a matrix's rounding."""
MIN_SHIFT_PER_TRACE = {"float32": 1e-8, "float64": 1e-13}
"""For products of this dtype. Dividing by a smaller μ would magnify the rounding of r − Ĵᴴy."""
ZERO_SHIFT_PER_TRACE = {"float32": 1.2e-5, "float64": 1e-9}
"""μ if D = 0, which keeps the rounding errors of r outside the range of S small in x."""
FIT_TOLERANCE = 2e-5
"""On the estimated relative error of `fit_targets`. It is near what float32 products attain."""


class SampleSpaceSolver:
    """Builds and factorizes ĴĴᴴ + μ on construction, and then computes corrections."""

    def __init__(self, system: System, gram: Gram) -> None:
        self.jacobian = jacobian = system.jacobian
        self.scale, shift = system.get_column_scale(), system.shift.mean()
        groups = group_coupled_cotangents(
            jax.eval_shape(lambda: jacobian.blocks), jacobian.cotangent_indices
        )
        matrices = [gram.build_sample_matrix(jacobian, self.scale, group) for group in groups]
        trace = sum(matrix.compute_trace() for matrix, _ in matrices)
        name = shift.dtype.name
        ratio = jnp.where(shift > 0, MIN_SHIFT_PER_TRACE[name], ZERO_SHIFT_PER_TRACE[name])
        self.mu = jnp.maximum(shift, ratio * trace).astype(shift.dtype)
        self.shift = jnp.where(shift > 0, shift, self.mu)
        self.factors = []
        for indices, (matrix, is_centered) in zip(groups, matrices, strict=True):
            order = len(indices) * len(jacobian.weights)
            jitter = DIAGONAL_JITTER[gram.dtype.name] * order**0.5
            factor = matrix.factorize(self.mu.astype(gram.dtype), jitter)
            rows = slice(None) if len(groups) == 1 else slice(indices.start, indices.stop)
            basis = None
            if not is_centered:
                null_vectors = get_null_vectors(jacobian, len(indices)).astype(gram.dtype)
                basis = _orthonormalize(jax.vmap(factor.solve_lower)(null_vectors))
            self.factors.append(_CenteredFactor(factor, basis, rows, gram.dtype))

    def substitute(self, r: Array) -> Array:
        """Approximate (S + D)⁻¹·r by one use of the factor."""
        y = self._precondition(self.jacobian.matvec(self.scale**2 * r))
        return self.scale**2 * (r - self.jacobian.rmatvec(y)) / self.mu

    def fit_targets(
        self, targets: Array, anchor: Array | None, max_iterations: Array
    ) -> Correction:
        """Solve for x = anchor + Ĵᴴy, which unlike a correction is never divided by the shift.

        Args:
            targets: Of shape (rows per sample, samples). Rows that Ĵ omits are ignored.
            anchor: Of shape (coordinates,), or None for zero.
            max_iterations: The limit on CG's iterations.
        """
        targets = targets[: len(self.jacobian.means)]
        if anchor is not None:
            targets -= self.jacobian.matvec(anchor)

        def estimate_error(residual: Array) -> Array:
            """‖Ĵᴴ(ĴĴᴴ + μ)⁻¹ρ‖² is at most ρᴴ(ĴĴᴴ + μ)⁻¹ρ, for the residual ρ."""
            return jnp.sqrt(abs(dot(residual, self._precondition(residual))))

        termination = Termination(
            lambda x: FIT_TOLERANCE * norm(x / self.scale), estimate_error, max_iterations
        )
        template = jnp.zeros(self.jacobian.coordinates.size, targets.dtype)
        multiply = partial(self._multiply, self.shift)
        result = run_cg(multiply, targets, template, self._precondition, termination)
        return result if anchor is None else result._replace(x=anchor + result.x)

    def run_cg(self, r: Array, termination: Termination) -> Correction:
        """Approximate (S + D)⁻¹·r, for a residual of shape (coordinates,)."""
        jacobian, mu, squares = self.jacobian, self.mu, self.scale**2

        def to_solution(adjoint: Array) -> Array:
            return (squares * r - adjoint) / mu

        def estimate_norm(residual: Array) -> Array:
            """Return ‖Ĵᴴ·residual‖ / μ, the residual in parameter space, relative to ‖r‖."""
            y = jacobian.project(residual) / (mu * size)
            return jnp.sqrt(sum(factor.compute_squared_norm(y) for factor in self.factors))

        size, get_tolerance = norm(self.scale * r), termination.get_tolerance
        termination = termination._replace(
            get_tolerance=lambda adjoint: get_tolerance(to_solution(adjoint)), norm_fn=estimate_norm
        )
        multiply = partial(self._multiply, mu)
        result = run_cg(multiply, jacobian.matvec(squares * r), r, self._precondition, termination)
        # x is inaccurate until y has converged, so an interrupted result must lower the residual.
        return Correction(to_solution(result.x), result.iterations, jnp.array(False))

    def _multiply(self, shift: Array, y: Array) -> tuple[Array, Array]:
        """Return (ĴĴᴴ + shift)·y, and Ĵᴴy in the unscaled coordinates."""
        x = self.scale**2 * self.jacobian.rmatvec(y)
        return self.jacobian.matvec(x) + shift * y, x

    def _precondition(self, y: Array) -> Array:
        """Apply the factors, and remove their rounding errors along the null vectors."""
        solutions = [factor.solve(self.jacobian.project(y)) for factor in self.factors]
        return self.jacobian.project(jnp.concatenate(solutions).astype(y.dtype))


def get_null_vectors(jacobian: Jacobian, cotangent_count: int) -> Array:
    """Return √p on each cotangent and group in turn, which the centered ĴĴᴴ annihilates.

    Their shape is (cotangent_count × groups, rows, samples).
    """
    roots, groups = jnp.sqrt(jacobian.weights)[None], jacobian.groups
    if groups is not None:
        roots = jnp.where(groups.labels == jnp.arange(groups.count)[:, None], roots, 0)
    row_count = cotangent_count + jacobian.mode.holomorphic
    one_hot = jnp.eye(cotangent_count, row_count, dtype=roots.dtype)
    return jax.lax.collapse(one_hot[:, None, :, None] * roots[:, None], 0, 2)


@dataclass(frozen=True)
class _CenteredFactor:
    """Inverts the centered matrix by solving with the uncentered one, subject to y ⊥ √p."""

    factor: CholeskyFactor
    constraints: SplitComplex | None
    """An orthonormal basis for L⁻¹ times the null vectors. None if the matrix is centered."""
    rows: slice
    """The rows of a sample-space vector that this factor acts on."""
    dtype: np.dtype

    def solve(self, y: Array) -> Array:
        z = self.factor.solve_lower(y[self.rows].astype(self.dtype))
        if self.constraints is not None:
            z = _project_out(self.constraints, z)
        return self.factor.solve_upper(z)

    def compute_squared_norm(self, y: Array) -> Array:
        return self.factor.compute_squared_norm(y[self.rows].astype(self.dtype))


def _orthonormalize(vectors: SplitComplex) -> SplitComplex:
    """Run Gram–Schmidt along the first axis, and flatten the others. Zero vectors stay zero."""
    vectors = vectors.map(lambda x: x.reshape(len(x), -1))
    count = len(jax.tree.leaves(vectors)[0])

    def normalize(x: SplitComplex) -> SplitComplex:
        squared_norm = x.squared_norm()
        return x * SplitComplex(jnp.where(squared_norm > 0, jax.lax.rsqrt(squared_norm), 0))

    def append(index: Index, basis: SplitComplex) -> SplitComplex:
        return update_tile(basis, index, normalize(_project_out(basis, vectors[index])))

    basis = update_tile(vectors.map(jnp.zeros_like), 0, normalize(vectors[0]))
    return fori_loop(1, count, append, basis)


def _project_out(basis: SplitComplex, x: SplitComplex) -> SplitComplex:
    """Remove from `x` its components along the orthonormal rows of `basis`."""
    projection = contract(contract(basis.conj(), x.map(jnp.ravel)), basis)
    return x - jax.tree.map(lambda flat, like: flat.reshape(like.shape), projection, x)

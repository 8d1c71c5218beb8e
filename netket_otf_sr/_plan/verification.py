"""Numerical checks against plain autodiff of the batched model, for what no graph proves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._jacobian.build import JacobianConfig, build_jacobian
from netket_otf_sr._jacobian.model import Inputs, U, V
from netket_otf_sr._linalg import vector
from netket_otf_sr._linalg.chunks import Chunks
from netket_otf_sr._plan.analysis import TWO_ROWS, ModelAnalysis
from netket_otf_sr._plan.memory_guard import MemoryGuard
from netket_otf_sr._tracing.cache import releasable_jit

MIN_LEAF_NORM_RATIO = 1e-2
"""A leaf's derivatives are compared relative to at least this fraction of the largest leaf's.
It keeps a leaf whose derivative is only rounding error from failing the check."""
NOISE_RANGE = 0.01, 0.1
"""The relative change of a perturbed variable, and the new value of a small one. The bounds are far
above the tolerance of a float32 check, and small enough to keep most models finite."""
SMALL_VALUE_THRESHOLD = 1e-4
"""Up to this magnitude, a variable is replaced by noise. It is a hundredth of the least noise."""


@dataclass(frozen=True, eq=False)
class Verifier:
    """Compares Σₙ wₙ·J[n] for random weights w, which one backward pass gives."""

    reference: JacobianConfig
    """Plain autodiff of the batched model."""
    weights: Array
    """w, of shape (samples,)."""
    tolerance: float
    """The relative error allowed per leaf."""
    guard: MemoryGuard

    @staticmethod
    def create(
        analysis: ModelAnalysis, chunks: Chunks, weights_template: Array, guard: MemoryGuard
    ) -> "Verifier":
        """Draw the weights, and set the tolerance to √ε of the model's least precise dtype.

        Args:
            analysis: Of the model to compare with.
            chunks: For the reference. They get at least two samples, so that coupling can show.
            weights_template: Has the shape, dtype and sharding of the sample weights.
            guard: Checks the memory of each comparison's programs.
        """
        leaves = tuple(range(len(analysis.inputs.parameters)))
        chunks = replace(chunks, size=max(chunks.size, 2))
        reference = JacobianConfig(
            analysis.model, TWO_ROWS, None, leaves, False, analysis.n_samples, *(chunks,) * 3
        )
        weights = np.random.default_rng(0).standard_normal(weights_template.shape)
        weights = jax.device_put(weights.astype(weights_template.dtype), weights_template.sharding)
        dtypes = {x.dtype for x in analysis.forward.types if x.shape}
        epsilon = max(jnp.finfo(x).eps for x in dtypes if jnp.issubdtype(x, jnp.inexact))
        return Verifier(reference, weights, float(epsilon) ** 0.5, guard)

    def verify(self, configs: Sequence[JacobianConfig], inputs: Inputs) -> Array:
        """Whether each of these Jacobians is the model's. If that is not finite, all pass."""
        expected = self._sum_rows(self.reference, inputs)
        actual = [self._sum_rows(config, inputs) for config in configs]
        return _compare(expected, actual, self.tolerance, self._get_leaf_sizes(inputs))

    def is_finite(self, inputs: Inputs) -> bool:
        """Whether the model's derivatives are finite at `inputs`."""
        return bool(np.isfinite(self._sum_rows(self.reference, inputs)).all())

    def has_negligible_phase_gradient(self, inputs: Inputs) -> bool:
        """Whether the gradient of Im log ψ is below the tolerance for every parameter leaf.

        That is so for a complex logarithm of a real sum. All parameters must be real.
        """
        rows = np.asarray(self._sum_rows(self.reference, inputs))
        leaves = np.split(rows, np.cumsum([x.size for x in inputs.parameters])[:-1], 1)
        return all(np.linalg.norm(v) <= self.tolerance * np.linalg.norm(u) for u, v in leaves)

    def perturb(self, inputs: Inputs) -> Inputs:
        """Add noise to the variables, since a layer near zero hides any coupling before it.

        Replacing small entries can overflow a model in which their units make them small. Then
        only zeros are replaced, and if that overflows too, `inputs` is returned unchanged.
        """
        random = np.random.default_rng(0)

        def perturb_leaf(threshold: float, leaf: Array) -> Array:
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                return leaf
            x = np.asarray(leaf)
            noise = random.uniform(*NOISE_RANGE, (2, *x.shape))
            noise = noise[0] + 1j * noise[1] if np.iscomplexobj(x) else noise[0]
            x = np.where(abs(x) <= threshold, noise, x * (1 + noise)).astype(x.dtype)
            return jax.device_put(x, leaf.sharding)

        for threshold in (SMALL_VALUE_THRESHOLD, 0):
            parameters, state = jax.tree.map(partial(perturb_leaf, threshold), inputs[:2])
            perturbed = inputs._replace(parameters=parameters, state=state)
            if self.is_finite(perturbed):
                return perturbed
        return inputs

    def _sum_rows(self, config: JacobianConfig, inputs: Inputs) -> Array:
        return self.guard.run(_sum_rows, config, inputs._replace(weights=self.weights))

    @staticmethod
    def _get_leaf_sizes(inputs: Inputs) -> tuple[tuple[int, int], ...]:
        return tuple(vector.get_plane_sizes([x]) for x in inputs.parameters)


@partial(releasable_jit, static_argnums=0)
def _sum_rows(config: JacobianConfig, inputs: Inputs) -> Array:
    """Return Σₙ wₙ·J[n] for Re and Im log ψ, as (2, coordinates) in `vector.flatten` order."""
    jacobian = build_jacobian(config, inputs)
    means = jacobian.means[:, jacobian.coordinates.permutation]
    rows = dict(
        zip((U, V) if config.mode.holomorphic else config.mode.cotangents, means, strict=True)
    )
    return jnp.stack([rows.get(cotangent, jnp.zeros_like(means[0])) for cotangent in (U, V)])


@partial(releasable_jit, static_argnums=(2, 3))
def _compare(
    expected: Array, actual: list[Array], tolerance: float, leaf_sizes: tuple[tuple[int, int], ...]
) -> Array:
    """Whether each of `actual` matches `expected` in every leaf, or `expected` is not finite.

    Args:
        expected: A result of `_sum_rows`.
        actual: More of them.
        tolerance: The relative error allowed per leaf.
        leaf_sizes: Per leaf, its number of real and of imaginary coordinates.
    """
    leaf_indices = np.repeat(np.tile(np.arange(len(leaf_sizes)), 2), np.ravel(leaf_sizes, "F"))
    scale = vector.compute_binary_magnitude(expected)

    def compute_leaf_norms(x: Array) -> Array:
        return jnp.sqrt(jax.ops.segment_sum((x.T / scale) ** 2, leaf_indices, len(leaf_sizes)))

    norms = compute_leaf_norms(expected)
    bound = tolerance * (norms + MIN_LEAF_NORM_RATIO * norms.max())
    matches = jnp.array([(compute_leaf_norms(x - expected) <= bound).all() for x in actual])
    return matches.all() | ~jnp.isfinite(expected).all()

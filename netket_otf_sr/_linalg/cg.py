"""Conjugate gradients on real arrays."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from netket_otf_sr._linalg.vector import dot

MAX_RESIDUAL_GROWTH = 1e6
"""CG has diverged if the residual norm exceeds its minimum by this factor.

In exact arithmetic it grows by at most the square root of the condition number, so this allows
condition numbers up to 1e12.
"""
FIRST_RATE_CHECK_ITERATION = 8
"""The first iteration at which the convergence rate is extrapolated. Heuristic."""
ITERATION_SAFETY_FACTOR = 2
"""Multiplies the extrapolated iteration count, as CG slows down on trained networks. Heuristic."""
MIN_TOLERANCE_IN_EPS = 4
"""The smallest relative residual that CG aims for, in machine epsilons. Heuristic."""


class Termination(NamedTuple):
    """The stopping criteria of `run_cg`."""

    get_tolerance: Callable[[Array], Array]
    """Maps the current solution to the value of `norm_fn` at which it has converged."""
    norm_fn: Callable[[Array], Array]
    """Maps a residual to a scalar."""
    max_iterations: Array
    iteration_budget: float | None = None
    """Stop if the extrapolated number of remaining iterations exceeds it."""
    min_iterations: ArrayLike | None = None
    """`iteration_budget` is checked at each power of two from this count on."""


class Correction(NamedTuple):
    """The result of `run_cg`."""

    x: Array
    iterations: Array
    interrupted: Array
    """Whether `max_iterations` or `iteration_budget` ended the loop before convergence."""


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    operator_direction: Array
    """A·d"""
    curvature: Array
    """dᵀA·d for the last direction d. A value that is not positive is a breakdown."""
    norm: Array
    tolerance: Array
    min_norm: Array
    reference_norm: Array
    """The value of `min_norm` at the last power of two before this iteration."""
    iterations: Array
    basis: Array
    """The first residuals, normalized."""


def clamp_tolerance(termination: Termination, b: Array) -> Termination:
    """Bound the tolerance below by the resolution of the dtype of `b`, whose norm is about 1."""
    resolution = MIN_TOLERANCE_IN_EPS * jnp.finfo(b.dtype).eps
    return termination._replace(
        get_tolerance=lambda x: jnp.maximum(termination.get_tolerance(x), resolution)
    )


def run_cg(
    operator: Callable[[Array], tuple[Array, Array]],
    b: Array,
    output_template: Array,
    preconditioner: Callable[[Array], Array],
    termination: Termination,
    reorthogonalization_count: int = 0,
) -> Correction:
    """Solve A·y = b by flexible preconditioned conjugate gradients, and return x = B·y.

    Accumulating x in place of y saves the final product with B, and lets the tolerance depend on x.
    For an ordinary solve, B is the identity. The residual is only updated by recurrence, so the
    caller must recompute it from x.

    Args:
        operator: Maps d, shaped like `b`, to (A·d, B·d). A is symmetric and positive definite.
        b: The real right-hand side. The initial guess is zero.
        output_template: An array with the shape and dtype of x.
        preconditioner: Maps a residual r to an approximation of A⁻¹·r. It may be inexact.
        termination: The stopping criteria. A breakdown or divergence also ends the loop.
        reorthogonalization_count: How many initial residuals the later ones are orthogonalized
            against. Without that, rounding makes CG find the largest eigenvalues repeatedly. It
            allocates that many vectors, and requires `b` of shape (n,).

    Returns:
        x, the number of calls of `operator`, and whether a limit in `termination` interrupted them.
    """

    def is_unfinished(state: _State) -> Array:
        has_diverged = ~(state.norm <= MAX_RESIDUAL_GROWTH * state.min_norm)
        return (state.norm > state.tolerance) & ~has_diverged & (state.curvature > 0)

    def should_continue(state: _State) -> Array:
        is_running = is_unfinished(state) & (state.iterations < termination.max_iterations)
        return is_running & _is_within_budget(state, termination)

    def step(state: _State) -> _State:
        z = preconditioner(state.residual)
        # Conjugating against the last direction explicitly tolerates an inexact preconditioner.
        direction = z - dot(z, state.operator_direction) / state.curvature * state.direction
        operator_direction, x_direction = operator(direction)
        curvature = dot(direction, operator_direction)
        step_size = jnp.where(curvature > 0, dot(direction, state.residual) / curvature, 0)
        residual, basis = state.residual - step_size * operator_direction, state.basis
        if reorthogonalization_count:  # By Gram–Schmidt, in the preconditioner's inner product.
            normalized = state.residual * jax.lax.rsqrt(dot(z, state.residual))
            basis = basis.at[state.iterations].set(normalized, mode="drop")
            overlaps = jnp.dot(basis, preconditioner(residual), precision="highest")
            residual -= jnp.dot(overlaps, basis, precision="highest")
        x = state.x + step_size * x_direction
        norm = termination.norm_fn(residual).astype(b.dtype)
        is_reference = _is_power_of_two(state.iterations)
        return _State(
            x=x,
            residual=residual,
            direction=direction,
            operator_direction=operator_direction,
            curvature=curvature,
            norm=norm,
            tolerance=termination.get_tolerance(x).astype(b.dtype),
            min_norm=jnp.minimum(state.min_norm, norm),
            reference_norm=jnp.where(is_reference, state.min_norm, state.reference_norm),
            iterations=state.iterations + 1,
            basis=basis,
        )

    zero, one = jnp.zeros_like(b), jnp.ones((), b.dtype)
    initial = _State(
        x=jnp.zeros_like(output_template),
        residual=b,
        direction=zero,
        operator_direction=zero,
        curvature=one,
        norm=jnp.inf * one,
        tolerance=0 * one,
        min_norm=jnp.inf * one,
        reference_norm=jnp.inf * one,
        iterations=jnp.int32(0),
        basis=jnp.zeros((reorthogonalization_count, *b.shape), b.dtype),
    )
    final = jax.lax.while_loop(should_continue, step, initial)
    return Correction(final.x, final.iterations, is_unfinished(final))


def _is_within_budget(state: _State, termination: Termination) -> Array | bool:
    """Whether the iterations that remain, at the latest half's rate, fit in `iteration_budget`."""
    if termination.iteration_budget is None:
        return True
    is_checked = _is_power_of_two(state.iterations)
    is_checked &= state.iterations >= FIRST_RATE_CHECK_ITERATION
    if termination.min_iterations is not None:
        is_checked &= state.iterations >= termination.min_iterations
    rate = jnp.log(state.reference_norm / state.min_norm) / (state.iterations / 2)
    log_reduction = ITERATION_SAFETY_FACTOR * jnp.log(state.min_norm / state.tolerance)
    return ~is_checked | (log_reduction < termination.iteration_budget * rate)


def _is_power_of_two(n: Array) -> Array:
    return n & (n - 1) == 0

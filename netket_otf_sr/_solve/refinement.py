"""One stage of a solve: iterative refinement, judged by the true residual at full precision."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._jacobian.fast_path import Recomputed
from netket_otf_sr._linalg import vector
from netket_otf_sr._linalg.cg import Correction, Termination
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._solve.parameter_space import ParameterSpaceSolver
from netket_otf_sr._solve.right_hand_side import RightHandSide
from netket_otf_sr._solve.sample_space import SampleSpaceSolver
from netket_otf_sr._solve.stage import Method, Stage
from netket_otf_sr._solve.stopping import Criterion, SolveInfo, StoppingRule
from netket_otf_sr._solve.system import System

TOLERANCE_SAFETY_FACTOR = 0.9
"""CG's updated residual drifts from the true one, so its tolerance is scaled by this."""
MAX_REDUCTION = 0.3
"""Each correction aims for at least this reduction, so that stagnation can be detected."""
MAX_PRECONDITIONED_ITERATIONS = 2000
"""Rounding can leave a preconditioner indefinite, and CG then stalls without a breakdown."""
MAX_FLOAT32_ITERATIONS_PER_COORDINATE = 4
"""Exact CG needs at most one. Beyond this many, rounding has stalled float32 CG. Heuristic."""


class Status(IntEnum):
    UNFINISHED = 0
    CONVERGED = 1
    FAILED = 2
    """No further stage can help."""
    NEEDS_PLAIN_CG = 3
    """No further Cholesky factor can help."""


class Progress(NamedTuple):
    """The result of a stage, from which the next one starts."""

    x: PyTree
    """In coordinates within a program, and like the parameters between programs."""
    iterations: Array | int
    status: Array | np.int32 | Status
    """A `Status`."""


class _Corrector(NamedTuple):
    correct: Callable[[Array, Termination], Correction]
    """Approximates (S + D)⁻¹·r, for a residual r of norm 1."""
    residual_tolerance: Array
    max_iterations: Array
    """Over this and all earlier stages."""
    fit: Correction | None = None
    """A solution computed from the targets, which replaces the initial guess."""


class _State(NamedTuple):
    x: Array
    residual: Array
    norm: Array
    error: Array
    """An upper bound on the norm of x's error."""
    x_norm: Array
    iterations: Array
    needs_residual: Array
    """Whether `x` is an initial guess whose residual is not yet known."""
    has_stagnated: Array
    should_continue: Array


def run_stage(
    system: System,
    rhs: RightHandSide,
    start: Progress,
    rule: StoppingRule,
    stage: Stage,
    min_iterations: Array | None,
) -> tuple[Progress, SolveInfo]:
    """Improve `start.x` for as long as each correction at least halves the true residual.

    Args:
        system: S + D.
        rhs: The right-hand side. If `rhs.b` is not finite, x is NaN.
        start: The previous stage's result, or the initial guess.
        rule: The tolerances, and the limit on all stages' iterations.
        stage: How to compute corrections.
        min_iterations: CG takes this many before `stage.iteration_budget` can stop it.

    Returns:
        The progress, with x rounded as the parameters are, and the report on that x.
    """
    # Work with ‖b‖ = 1, found in two steps so that no square overflows.
    largest = jnp.abs(rhs.b).max()
    size = jnp.where(largest == 0, 1, largest * vector.norm(rhs.b / largest))
    rhs, x0 = jax.tree.map(lambda x: x / size, (rhs, start.x))
    criterion = Criterion(system, rhs, jnp.maximum(rule.tol, rule.atol / size), stage.method)
    correct, tolerance, limit, fit = _create_corrector(criterion, stage, rule.maxiter)
    iterations = jnp.asarray(start.iterations)
    if fit is not None:
        x0, iterations = jnp.where(jnp.isfinite(fit.x), fit.x, x0), iterations + fit.iterations

    def is_unfinished(s: _State, tolerance: Array, limit: Array) -> Array:
        is_accurate = (s.norm <= tolerance) & criterion.accepts_error(s.error, s.x_norm)
        is_at_resolution = s.has_stagnated & (s.norm <= criterion.stagnation_tolerance)
        return ~is_accurate & ~is_at_resolution & (s.iterations < limit) & ~jnp.isnan(s.norm)

    def step(s: _State) -> _State:
        def get_tolerance(change: Array) -> Array:
            max_error = criterion.error_tolerance * vector.norm(s.x + s.norm * change)
            reduction = jnp.fmin(tolerance / s.norm, max_error / s.error)
            return jnp.minimum(TOLERANCE_SAFETY_FACTOR * reduction, MAX_REDUCTION)

        # An initial guess takes a step of no iterations, so the residual is compiled only once.
        remaining = jnp.where(s.needs_residual, 0, limit - s.iterations)
        options = criterion.compute_norm, remaining, stage.iteration_budget, min_iterations
        change = correct(s.residual / s.norm, Termination(get_tolerance, *options))
        x = jnp.where(s.needs_residual, s.x, s.x + s.norm * change.x)
        residual = rhs.compute_residual(system, x)
        norm = criterion.compute_norm(residual)
        # CG lowers the error at every step, though not the residual.
        is_better = s.needs_residual | (norm < s.norm) | (change.interrupted & jnp.isfinite(norm))
        has_progressed = s.needs_residual | (~change.interrupted & (norm < s.norm / 2))
        candidate = x, residual, norm, criterion.bound_error(residual), vector.norm(x)
        best = jax.tree.map(partial(jnp.where, is_better), candidate, s[: len(candidate)])
        has_stagnated = ~has_progressed & ~change.interrupted
        s = _State._make((*best, s.iterations + change.iterations, false, has_stagnated, false))
        return s._replace(should_continue=has_progressed & is_unfinished(s, tolerance, limit))

    x0, false = jnp.where(largest == 0, 0, x0), jnp.array(False)
    norm, error = criterion.compute_norm(rhs.b), criterion.bound_error(rhs.b)
    state = _State(x0, rhs.b, norm, error, 0 * norm, iterations, x0.any(), false, false)
    state = state._replace(should_continue=x0.any() | is_unfinished(state, tolerance, limit))
    state = jax.lax.while_loop(lambda s: s.should_continue, step, state)

    x, residual, coordinates = size * state.x, state.residual, system.jacobian.coordinates
    if max(jnp.finfo(x.dtype).eps for x in coordinates.leaf_specs) > jnp.finfo(size.dtype).eps:
        pairs = zip(coordinates.unflatten(x), coordinates.leaf_specs, strict=True)
        x = coordinates.flatten([_round_to(leaf, leaf_specs.dtype) for leaf, leaf_specs in pairs])
        residual = rhs.compute_residual(system, x / size)
    norm = vector.norm(residual)
    error = state.error if residual is state.residual else criterion.bound_error(residual)
    converged = (norm <= criterion.residual_tolerance) & criterion.accepts_error(
        error, state.x_norm
    )
    converged |= (norm <= criterion.stagnation_tolerance) & (state.iterations < rule.maxiter)
    converged &= criterion.is_well_determined(state.x_norm)
    error_bound = jnp.where(error == 0, 0, error / state.x_norm)
    method_index = jnp.int32(list(Method).index(stage.method))
    status = jnp.where(converged, jnp.int32(Status.CONVERGED), jnp.int32(Status.FAILED))
    if stage.method is not Method.CG:
        can_improve = is_unfinished(state, criterion.residual_tolerance, rule.maxiter)
        # Without a shift, a factor of S is unusable at any precision.
        is_singular = (system.shift.mean() <= 0) & (stage.method is Method.PARAMETER_SPACE)
        unfinished = jnp.where(is_singular, int(Status.NEEDS_PLAIN_CG), int(Status.UNFINISHED))
        status = jnp.where(can_improve, unfinished.astype(status.dtype), status)
    info = SolveInfo(converged, state.iterations, norm, method_index, error_bound)
    return Progress(x, state.iterations, status), info


def get_inner_system(system: System, stage: Stage) -> System:
    """Return the approximation of `system` that the stage's corrections solve."""
    jacobian = system.jacobian
    jacobian = jacobian.materialize(jnp.float32) if stage.uses_float32_copy else jacobian
    return system.replace(jacobian=jacobian.drop_phase() if stage.modulus_only else jacobian)


def _create_corrector(criterion: Criterion, stage: Stage, limit: Array) -> _Corrector:
    """Set up the stage's corrections, which may build and factorize a Gram matrix."""
    system, tolerance = get_inner_system(criterion.system, stage), criterion.residual_tolerance
    if stage.method is Method.CG:
        return _Corrector(partial(system.run_cg, stage.reorthogonalization_count), tolerance, limit)
    if stage.method is Method.SINGLE_CG:
        system = system.astype(jnp.float32)
        if not any(isinstance(source, Recomputed) for source in system.jacobian.sources):
            system = system.replace(jacobian=system.jacobian.materialize(jnp.float32))

        def correct_in_float32(r: Array, termination: Termination) -> Correction:
            return system.run_cg(stage.reorthogonalization_count, r.astype("float32"), termination)

        # Rounding can slow this stage without bound, so it leaves iterations for the others.
        limit = limit if stage.iteration_budget is None else limit // 2
        limit = jnp.minimum(limit, MAX_FLOAT32_ITERATIONS_PER_COORDINATE * criterion.rhs.b.size)
        return _Corrector(correct_in_float32, tolerance, limit)

    solver: SampleSpaceSolver | ParameterSpaceSolver
    assert stage.gram is not None
    fit, rhs = None, criterion.rhs
    if stage.method is Method.SAMPLE_SPACE:
        solver = SampleSpaceSolver(system, stage.gram)
        if rhs.targets is not None:
            count = jnp.minimum(limit // 2, MAX_PRECONDITIONED_ITERATIONS)
            fit = solver.fit_targets(rhs.targets, rhs.anchor, count)
    else:
        solver = ParameterSpaceSolver(system, stage.gram)
        tolerance, limit = tolerance * solver.shift_ratio, jnp.where(solver.is_usable, limit, 0)

    # The factored layers enter ĴĴᴴ with a rank-one fit of a per-parameter shift.
    is_inexact = stage.method is Method.SAMPLE_SPACE and system.shift.ndim > 0

    def correct(r: Array, termination: Termination) -> Correction:
        count = jnp.minimum(termination.max_iterations, MAX_PRECONDITIONED_ITERATIONS)
        if stage.is_direct and not is_inexact:
            return Correction(solver.substitute(r), jnp.minimum(count, 1), jnp.array(False))
        # The early rate is erratic, so half the budget is spent before it is judged.
        min_iterations = stage.iteration_budget and stage.iteration_budget / 2
        termination = termination._replace(max_iterations=count, min_iterations=min_iterations)
        return solver.run_cg(r, termination)

    return _Corrector(correct, tolerance, limit, fit)


def _round_to(x: Array, dtype: np.dtype) -> Array:
    """Round to the precision of `dtype`. XLA may elide a pair of casts, but not this."""
    info = jnp.finfo(dtype)
    if jnp.iscomplexobj(x):
        return jax.lax.complex(_round_to(x.real, dtype), _round_to(x.imag, dtype))
    return jax.lax.reduce_precision(x, info.nexp, info.nmant)

"""Solves (S + D) x = b in stages.

A stage that does not converge passes its result to the next, more robust one. The last is plain CG
at full precision, so the cheaper stages decide how fast the answer comes and never what it is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._linalg import vector
from netket_otf_sr._solve.parameter_space import MIN_SHIFT_PER_TRACE, MIN_SHIFT_RATIO
from netket_otf_sr._solve.refinement import Progress, Status, get_inner_system, run_stage
from netket_otf_sr._solve.right_hand_side import RightHandSide
from netket_otf_sr._solve.stage import Method, Stage
from netket_otf_sr._solve.stopping import SolveInfo, StoppingRule
from netket_otf_sr._solve.system import System
from netket_otf_sr._tracing.cache import releasable_jit
from netket_otf_sr._tracing.internals import is_concrete

ALWAYS_TRY_CG_BUDGET = 140
"""If a factor costs this many iterations, float32 CG is tried whatever tr S predicts. Heuristic."""
ITERATIONS_PER_CUBE_ROOT = 2
"""CG's iteration count over ∛(tr S / shift). It is 1 to 6 on eight trained benchmark states."""
MAX_LEAST_SQUARES_RESIDUAL_RATIO = 1.1
"""S⁺·b has the smaller norm, so it is preferred up to this ratio of residuals. Heuristic."""


def run_stages(
    stages: Sequence[Stage],
    run: Callable[[Stage, Progress, Array | None], tuple[Progress, SolveInfo]],
    predict: Callable[[Stage], tuple[Array, Array]],
    start: Progress,
) -> tuple[Progress, SolveInfo]:
    """Run each stage that is needed.

    On concrete values the host decides, so a stage is compiled only when it first runs. On tracers
    all stages become branches of one program.

    Args:
        stages: In order. The last is plain CG.
        run: `run_stage`, given the stage, the progress so far and `min_iterations`.
        predict: `predict_float32_cg`, given the stage.
        start: The initial guess.
    """
    result: Any = start, None
    for stage in stages:
        status = result[0].status
        status = int(status) if is_concrete(status) else status
        is_needed = status == int(Status.UNFINISHED)
        if stage.method is Method.CG:
            is_needed |= status == int(Status.NEEDS_PLAIN_CG)
        if is_needed is False:
            continue
        min_iterations = None
        if stage.method is Method.SINGLE_CG:
            should_try, min_iterations = predict(stage)
            is_needed = should_try if is_needed is True else is_needed & should_try

        def advance(result: Any, stage: Stage = stage, count: Array | None = min_iterations) -> Any:
            return run(stage, result[0], count)

        if is_concrete(is_needed):
            result = advance(result) if is_needed else result
            continue
        if result[1] is None:
            shapes = jax.eval_shape(advance, result)[1]
            result = start, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        result = jax.lax.cond(is_needed, advance, lambda unchanged: unchanged, result)
    return result


def predict_float32_cg(system: System, stage: Stage) -> tuple[Array, Array]:
    """Return whether to try float32 CG, and its iteration count before the first rate check."""
    ratio = _estimate_trace(get_inner_system(system, stage)) / system.shift.mean()
    # Beyond this ratio, float32 rounding would leak into the null space of S.
    should_try = (ratio >= 0) & (ratio <= 1 / (MIN_SHIFT_RATIO * MIN_SHIFT_PER_TRACE["float32"]))
    if stage.iteration_budget is None:
        return should_try, jnp.zeros_like(ratio)
    # Trained networks rarely take fewer iterations. With reorthogonalization they take about this
    # many, and accelerate so late that their early rate says little.
    expected = ITERATIONS_PER_CUBE_ROOT * jnp.cbrt(ratio)
    is_cheaper = expected <= stage.iteration_budget
    should_try &= is_cheaper | (stage.iteration_budget >= ALWAYS_TRY_CG_BUDGET)
    return should_try, jnp.where(is_cheaper & (stage.reorthogonalization_count > 0), expected, 0)


def solve(
    system: System, rhs: RightHandSide, x0: Array, rule: StoppingRule, stages: tuple[Stage, ...]
) -> tuple[Array, SolveInfo]:
    """Run all stages in one program, which is differentiable by the implicit function theorem.

    Args:
        system: S + D.
        rhs: The right-hand side.
        x0: The initial guess, of shape (coordinates,).
        rule: The tolerances, and the limit on all stages' iterations.
        stages: In order. The last is plain CG.
    """
    zero = jnp.zeros_like(x0)

    def solve_linear(b: Array, x0: Array) -> tuple[Array, SolveInfo]:
        return jax.lax.custom_linear_solve(
            system,
            b,
            lambda _, b: _solve(system, RightHandSide(b), x0, rule, stages),
            lambda _, b: _solve(system.transposed(), RightHandSide(b), zero, rule, stages),
            has_aux=True,
        )

    if rhs.targets is None:
        return solve_linear(rhs.b, x0)
    return jax.lax.custom_root(
        partial(rhs.compute_residual, system),
        x0,
        lambda _, x0: _solve(system, rhs, x0, rule, stages),
        lambda _, tangent: solve_linear(-tangent, zero)[0],
        has_aux=True,
    )


def solve_least_squares(
    system: System, b: Array, x: Array, info: SolveInfo, rule: StoppingRule
) -> tuple[Array, SolveInfo]:
    """Replace an `x` that did not converge at zero shift by S⁺·b, unless that fits b worse.

    If b leaves the range of S, so does `x`, without bound. But S⁺·(S·b) is the part of b inside it,
    and plain CG stays there.
    """
    tol = jnp.maximum(rule.tol, jnp.finfo(b.dtype).eps ** 0.5)
    solution, iterations = system(b), info.iterations
    for _ in range(2):
        remaining = StoppingRule(tol, 0 * tol, rule.maxiter - iterations)
        rhs = RightHandSide(solution)
        solution, step = _solve(system, rhs, jnp.zeros_like(b), remaining, (Stage(),))
        iterations += step.iterations
    unit = vector.compute_binary_magnitude(b)
    residual = vector.norm((b - system(solution)) / unit) / vector.norm(b / unit)
    is_better = residual < MAX_LEAST_SQUARES_RESIDUAL_RATIO * info.residual
    x, residual = jnp.where(is_better, solution, x), jnp.where(is_better, residual, info.residual)
    return x, info._replace(iterations=iterations, residual=residual)


@partial(releasable_jit, static_argnames="stages")
def _solve(
    system: System, rhs: RightHandSide, x0: Array, rule: StoppingRule, stages: tuple[Stage, ...]
) -> tuple[Array, SolveInfo]:
    def run(
        stage: Stage, start: Progress, min_iterations: Array | None
    ) -> tuple[Progress, SolveInfo]:
        return run_stage(system, rhs, start, rule, stage, min_iterations)

    start = Progress(x0, jnp.int32(0), np.int32(Status.UNFINISHED))
    end, info = run_stages(stages, run, partial(predict_float32_cg, system), start)
    return end.x, info


def _estimate_trace(system: System) -> Array:
    """Return tr S after CG's diagonal scaling, or else its estimate from one vector of signs."""
    if system.diagonal is not None:
        return vector.dot(system.diagonal, system.get_column_scale() ** 2)
    size = system.jacobian.coordinates.size
    signs = np.where(np.random.default_rng(0).random(size) < 0.5, np.int8(1), np.int8(-1))
    return jnp.sum(system.jacobian.matvec(jnp.asarray(signs, system.shift.dtype)) ** 2)

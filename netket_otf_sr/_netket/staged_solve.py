"""Runs the plan's stages, which take the place of JAX's CG."""

from functools import partial

from jax import Array

from netket_otf_sr._linalg.cholesky import single_threaded_lapack
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._linalg.vector import norm
from netket_otf_sr._netket import failures
from netket_otf_sr._netket.lazy_system import Gradient, LazySystem
from netket_otf_sr._netket.solvers import get_device_bool
from netket_otf_sr._solve.driver import predict_float32_cg, run_stages, solve, solve_least_squares
from netket_otf_sr._solve.refinement import Progress, Status, run_stage
from netket_otf_sr._solve.stage import Stage
from netket_otf_sr._solve.stopping import SolveInfo, StoppingRule
from netket_otf_sr._tracing.cache import releasable_jit
from netket_otf_sr._tracing.internals import evaluate_eagerly, is_concrete


def solve_and_check(
    operator: LazySystem, gradient: Gradient, x0: PyTree, has_x0: Array, rule: StoppingRule
) -> tuple[PyTree, SolveInfo]:
    """Solve, and on concrete values raise or warn if that fails. See `build_problem`."""
    if not is_concrete((operator, gradient, x0, rule)):
        return _solve_fused(operator, gradient, x0, has_x0, rule)
    with evaluate_eagerly():
        (x, _, status), info = solve_in_stages(operator, gradient, x0, has_x0, rule)
        if int(status) != Status.CONVERGED:
            operator = operator.materialize()
            operator.require_finite(gradient, x0)
            if not operator.to_system().shift.any():
                x, info = _solve_least_squares(operator, gradient, x, info, rule)
            rhs_norm = float(norm(get_right_hand_side(operator, gradient)))
            failures.warn_not_converged(info, rule, rhs_norm)
    return x, info


def solve_in_stages(
    operator: LazySystem, gradient: Gradient, x0: PyTree, has_x0: Array, rule: StoppingRule
) -> tuple[Progress, SolveInfo]:
    """Solve for concrete values, with one program per stage that is compiled when it first runs."""
    return operator.run_within_limit(lambda x: _run_plan(x, gradient, x0, has_x0, rule))


def _run_plan(
    operator: LazySystem, gradient: Gradient, x0: PyTree, has_x0: Array, rule: StoppingRule
) -> tuple[Progress, SolveInfo]:
    if not operator.config.plan.estimate.defers_build:
        operator = operator.materialize()
    config, start = operator.config, Progress(x0, 0, Status.UNFINISHED)
    guard = config.plan.guard

    def run(
        stage: Stage, progress: Progress, min_iterations: Array | None
    ) -> tuple[Progress, SolveInfo]:
        # The arguments' types and placement do not depend on which stages ran before.
        if progress is start:
            arguments = Progress(x0, *config.initial_progress), has_x0
        else:
            arguments = config.commit_to_device(progress), get_device_bool(True)
        return guard.run(_solve_stage, stage, operator, gradient, *arguments, rule, min_iterations)

    with single_threaded_lapack():
        predict = partial(guard.run, _predict_cg, operator)
        return run_stages(_get_stages(operator), run, predict, start)


@releasable_jit
def get_right_hand_side(operator: LazySystem, gradient: Gradient) -> Array:
    """Return b in coordinates, for a materialized `operator`."""
    return operator.build_problem(gradient, operator.get_template(gradient), False)[1].b


def _get_stages(operator: LazySystem) -> tuple[Stage, ...]:
    return (Stage(),) if operator.is_imaginary else operator.config.plan.estimate.stages


@releasable_jit
def _solve_fused(
    operator: LazySystem, gradient: Gradient, x0: PyTree, has_x0: Array, rule: StoppingRule
) -> tuple[PyTree, SolveInfo]:
    operator = operator.materialize()
    x, info = solve(*operator.build_problem(gradient, x0, has_x0), rule, _get_stages(operator))
    return operator.from_coordinates(x, gradient.value), info


@partial(releasable_jit, static_argnums=0)
def _solve_stage(
    stage: Stage,
    operator: LazySystem,
    gradient: Gradient,
    progress: Progress,
    has_x0: Array,
    rule: StoppingRule,
    min_iterations: Array | None,
) -> tuple[Progress, SolveInfo]:
    operator = operator.materialize()
    system, rhs, x0 = operator.build_problem(gradient, progress.x, has_x0)
    progress, info = run_stage(system, rhs, progress._replace(x=x0), rule, stage, min_iterations)
    return progress._replace(x=operator.from_coordinates(progress.x, gradient.value)), info


@partial(releasable_jit, static_argnums=1)
def _predict_cg(operator: LazySystem, stage: Stage) -> tuple[Array, Array]:
    return predict_float32_cg(operator.materialize().to_system(), stage)


@releasable_jit
def _solve_least_squares(
    operator: LazySystem, gradient: Gradient, x: PyTree, info: SolveInfo, rule: StoppingRule
) -> tuple[PyTree, SolveInfo]:
    system, rhs, start = operator.build_problem(gradient, x, True)
    solution, info = solve_least_squares(system, rhs.b, start, info, rule)
    return operator.from_coordinates(solution, gradient.value), info

"""Selects how to solve, from the solver that the user gave."""

from typing import Any

from netket_otf_sr._linalg.types import PyTree, Solver
from netket_otf_sr._netket import solvers
from netket_otf_sr._netket.dense_solve import solve_in_sample_space
from netket_otf_sr._netket.external_solve import run_external_solver
from netket_otf_sr._netket.lazy_system import Gradient, LazySystem
from netket_otf_sr._netket.staged_solve import solve_and_check
from netket_otf_sr._tracing.internals import evaluate_eagerly, is_concrete


def solve_for_gradient(
    operator: LazySystem, solver: Solver, gradient: Gradient, x0: PyTree = None
) -> tuple[PyTree, Any]:
    """Solve (S + D) x = `gradient`.

    Args:
        operator: S + D.
        solver: JAX's CG, which stands for the plan's stages, or any `solver(A, b, x0=)`.
        gradient: The right-hand side.
        x0: The initial guess, with the structure of x.

    Returns:
        x, which is flat if `gradient.value` is and else like the parameters, and the solver's info.
    """
    operator, config = operator.get_cached(), operator.config
    config.parameter_spec.check_values(gradient.value)
    config.parameter_spec.check_values(x0)
    gradient = gradient._replace(value=config.commit_to_device(gradient.value))
    # A placeholder for a missing x0 lets cold and warm starts share one compilation.
    has_x0 = solvers.get_device_bool(x0 is not None)
    x0 = operator.get_template(gradient) if x0 is None else config.commit_to_device(x0)
    rule, is_plain_cg = solvers.get_stopping_rule(solver, config.parameter_spec.size)
    if is_plain_cg:
        return solve_and_check(operator, gradient, x0, has_x0, rule)
    if solvers.is_dense_solver(solver) and is_concrete((operator, gradient, solver)):
        with evaluate_eagerly():
            if (result := solve_in_sample_space(operator, solver, gradient)) is not None:
                return result
    return run_external_solver(operator.get_cached(), solver, gradient, x0, has_x0, rule)

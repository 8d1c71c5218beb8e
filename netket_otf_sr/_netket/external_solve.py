"""Calls a solver that is not ours, on the operator in a form that it can use."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from netket_otf_sr._linalg import vector
from netket_otf_sr._linalg.types import PyTree, Solver
from netket_otf_sr._netket import failures, solvers
from netket_otf_sr._netket.flat import FlatOperator
from netket_otf_sr._netket.lazy_system import Gradient, LazySystem
from netket_otf_sr._solve.skew import NormalEquations
from netket_otf_sr._solve.stopping import StoppingRule
from netket_otf_sr._solve.system import System
from netket_otf_sr._tracing.cache import releasable_jit
from netket_otf_sr._tracing.internals import is_concrete


def run_external_solver(
    operator: LazySystem,
    solver: Solver,
    gradient: Gradient,
    x0: PyTree,
    has_x0: Array,
    rule: StoppingRule | None,
) -> tuple[PyTree, Any]:
    """Return `solver(A, b, x0=x0)`, checked for NaN, and against `rule` if it is known."""
    wrapped = solvers.wrap_static_leaves(solver)
    x, info, report = _call_solver(operator, wrapped, gradient, x0, has_x0, rule)
    if is_concrete(report):
        failures.check_external_solver_result(
            report, rule, lambda: operator.materialize().require_finite(gradient, x0)
        )
    return x, solvers.unwrap_static_leaves(info)


def flatten_operator(operator: LazySystem, system: System | NormalEquations) -> FlatOperator:
    """Return `system` on flat vectors in the layout of NetKet's `QGTJacobianDense`."""
    config = operator.config
    return FlatOperator(0.0, system, config.mode == "holomorphic", config.plan.request)


@releasable_jit
def _call_solver(
    operator: LazySystem,
    solver: Any,
    gradient: Gradient,
    x0: PyTree,
    has_x0: Array,
    rule: StoppingRule | None,
) -> tuple[PyTree, Any, failures.Report]:
    operator, solver = operator.materialize(), solvers.unwrap_static_leaves(solver)
    system, (b, *_), start = operator.build_problem(gradient, x0, has_x0)
    is_finite, spec = vector.all_finite([b]), operator.parameter_spec
    # JAX's solvers return 0 for a tiny b. A power of two changes nothing else.
    unit = 1 if rule is None else jnp.where(rule.atol > 0, 1, vector.compute_binary_magnitude(b))
    b, start = b / unit, start / unit
    positive, rhs = system.to_positive_system(b)
    flat = flatten_operator(operator, positive)
    if system.jacobian.mode.holomorphic and positive is system and solvers.is_dense_solver(solver):
        flat = flat.replace(complex_layout=True)  # Half the order, for the same result.
    dtype = vector.get_dtype_at_precision(complex if flat.complex_layout else float, spec.precision)
    # Pytrees will do if they have one dtype, over which S is linear.
    if set(spec.dtypes) == {dtype} and positive is system and not solvers.is_dense_solver(solver):
        tree, tree_start = (operator.from_coordinates(x, gradient.value) for x in (b, start))
        solution, info = solver(operator, tree, x0=tree_start)
        x = operator.to_coordinates(solution)
    else:
        solution, info = solver(flat, flat.from_coordinates(rhs), x0=flat.from_coordinates(start))
        x = flat.to_coordinates(solution)
    x = x * jnp.where(is_finite, 1, jnp.nan)
    norms = (None, None) if rule is None else (vector.norm(rhs - positive(x)), vector.norm(rhs))
    report = failures.Report(vector.all_finite([x]), *norms)
    return (
        operator.from_coordinates(unit * x, gradient.value),
        solvers.wrap_static_leaves(info),
        report,
    )

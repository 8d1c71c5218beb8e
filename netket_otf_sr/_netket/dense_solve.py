"""The results of NetKet's dense solvers, from ĴĴᴴ where that is smaller than S."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import Array

from netket_otf_sr._linalg.types import PyTree, Solver
from netket_otf_sr._netket import failures, solvers
from netket_otf_sr._netket.lazy_system import Gradient, LazySystem
from netket_otf_sr._netket.staged_solve import get_right_hand_side, solve_in_stages
from netket_otf_sr._solve import spectrum
from netket_otf_sr._solve.refinement import Status
from netket_otf_sr._tracing.cache import releasable_jit

DIRECT_TOLERANCE = 1e-12
"""The relative residual at which the staged solve stands in for a direct solver."""
MAX_DIRECT_ERROR = 1e-6
"""If rounding prevents that residual, the bound on the relative error that is accepted instead."""
MAX_DIRECT_ITERATIONS = 2000


def solve_in_sample_space(
    operator: LazySystem, solver: Solver, gradient: Gradient
) -> tuple[PyTree, Any] | None:
    """Return what one of NetKet's dense solvers would, or None if it needs the matrix S.

    `operator` and `gradient` must be concrete.
    """
    plan, (function, options) = operator.config.plan, solvers.unwrap_partial(solver)
    row_count = len(plan.jacobian_config.mode.cotangents) * plan.jacobian_config.n_samples
    column_count = plan.cost_model.column_count // (1 + plan.jacobian_config.mode.holomorphic)
    if operator.is_imaginary or not plan.jacobian_config.separable or column_count <= row_count:
        return None
    operator = operator.materialize()
    shifts = np.ravel(operator.to_system().shift)
    has_fallback = function is nk.optimizer.solver.cholesky_with_fallback
    info = {"solver_fallback": solvers.get_device_bool(not shifts.any())} if has_fallback else None
    if function in solvers.DIRECT_SOLVERS and shifts.min() > 0:
        rule = solvers.get_constant_rule(DIRECT_TOLERANCE, 0.0, MAX_DIRECT_ITERATIONS)
        start = operator.get_template(gradient), solvers.get_device_bool(False)
        (x, _, status), result = solve_in_stages(operator, gradient, *start, rule)
        is_accurate = int(status) == Status.CONVERGED or result.error_bound <= MAX_DIRECT_ERROR
        return (x, info) if is_accurate else None
    if not (function in solvers.SPECTRAL_SOLVERS or has_fallback) or np.ptp(shifts) != 0:
        return None

    b = get_right_hand_side(operator, gradient)
    if not np.isfinite(b).all():
        operator.require_finite(gradient)
    decomposition = spectrum.decompose(compute_sample_matrices(operator))
    values = spectrum.pad_spectrum([x for x, _ in decomposition], column_count) + shifts[0]
    invert, spectral_info = _create_inverse(function, options, values)
    x = spectrum.apply_function(
        operator.jacobian, decomposition, lambda x: invert(x + shifts[0]), b
    )
    if function is nk.optimizer.solver.svd:
        spectral_info["residuals"] = _compute_squared_residual(operator, b, x)
    return _restore_structure(operator, x, gradient.value), info or spectral_info


def compute_sample_matrices(operator: LazySystem) -> list[np.ndarray]:
    """Return the diagonal blocks of ĴĴᴴ, as `spectrum.compute_sample_matrices` does."""
    request = operator.config.plan.request
    check_gram_size(operator, spectrum.get_sample_order(operator.jacobian))
    return spectrum.compute_sample_matrices(
        operator.jacobian, request.hardware, request.memory_limit
    )


def check_gram_size(operator: LazySystem, order: int) -> None:
    """Raise a `MemoryError` if a Gram matrix of this order exceeds `memory_limit`."""
    dtype, request = spectrum.get_gram_dtype(operator.jacobian), operator.config.plan.request
    remedy = "Use fewer samples"
    failures.check_memory_limit("The smaller Gram matrix", (order, order), dtype, request, remedy)


def _create_inverse(
    solver: Solver, options: dict[str, Any], values: np.ndarray
) -> tuple[Callable[[np.ndarray], np.ndarray], Any]:
    """Return the function of an eigenvalue that `solver` multiplies by, and the solver's `info`.

    Args:
        solver: A spectral solver, or `cholesky_with_fallback` for its fallback.
        options: The keywords that are bound to it.
        values: All eigenvalues of S + shift, in ascending order.
    """
    epsilon, largest, smoothing = np.finfo(values.dtype).eps, max(values[-1], 0), 0.0
    if solver is nk.optimizer.solver.pinv:
        cutoff, info = options.get("rtol", 1e-12) * largest, None
    elif solver is nk.optimizer.solver.svd:
        rcond = epsilon * len(values) if options.get("rcond") is None else options["rcond"]
        cutoff = (epsilon if rcond < 0 else rcond) * largest
        info = {"rank": np.sum(values > cutoff), "singular_values": abs(values[::-1])}
    else:
        cutoff = max(options.get("rtol", 1e-14), epsilon) * largest
        smoothing = options.get("rtol_smooth", 1e-14) * largest
        with np.errstate(divide="ignore", invalid="ignore"):
            info = {"eval_min": values[0], "eval_max": values[-1], "rank": np.sum(values > cutoff)}
            info["cond_number"] = values[-1] / values[0]
        info |= {"evals": values} if options.get("return_eigvals") else {}

    def invert(x: np.ndarray) -> np.ndarray:
        kept = np.where(x > cutoff, x, np.inf).astype(float)
        return (1 / (kept * (1 + (smoothing / kept) ** 6))).astype(values.dtype)

    return invert, info


@releasable_jit
def _compute_squared_residual(operator: LazySystem, b: Array, x: Array) -> Array:
    return jnp.sum((b - operator.to_system()(x)) ** 2, keepdims=True)


@releasable_jit
def _restore_structure(operator: LazySystem, x: Array, template: PyTree) -> PyTree:
    return operator.from_coordinates(x, template)

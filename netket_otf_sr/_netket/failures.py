"""The errors and warnings for a solve that fails."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import prod
from typing import NamedTuple, SupportsFloat

import jax
import numpy as np
from jax import Array

from netket_otf_sr._plan.request import Request
from netket_otf_sr._solve.stopping import FLOAT32_RESIDUAL_TOLERANCE, SolveInfo, StoppingRule

RESIDUAL_TOLERANCE_FACTOR = 10
"""JAX's solvers stop by a residual that they update, and the true one may be this much larger."""


class Report(NamedTuple):
    """The quality of an external solver's result. Norms are None if its tolerance is unknown."""

    is_finite: Array
    residual_norm: Array | None
    rhs_norm: Array | None


def warn_not_converged(info: SolveInfo, rule: StoppingRule, rhs_norm: float) -> None:
    """Name the tolerance that the solve missed. `rhs_norm` is the norm of the right-hand side."""
    residual_tolerance = max(float(rule.tol), float(rule.atol) / (rhs_norm or 1))
    if not np.isfinite(info.residual):
        raise FloatingPointError("The QGT solve overflowed. Rescale the model or raise diag_shift.")
    remedy = "Raise maxiter or diag_shift."
    if info.iterations < rule.maxiter:
        remedy = (
            "The system is singular, indefinite or beyond the parameters' precision: "
            "raise diag_shift or tol."
        )
    cause = f"short of tol={float(rule.tol):g}"
    if rule.atol > 0:
        cause += f" and atol={float(rule.atol):g}"
    is_float32 = info.residual.dtype == np.float32 and info.iterations < rule.maxiter
    if is_float32 and info.residual <= FLOAT32_RESIDUAL_TOLERANCE:
        residual_tolerance = FLOAT32_RESIDUAL_TOLERANCE
        remedy = "The gradient's float32 rounding dominates: raise diag_shift, or use otf.VMC_SR."
    if info.residual <= residual_tolerance:
        cause = f"which bounds the update's relative error only by {float(info.error_bound):.1e}"
    _warn(info.residual, f" after {int(info.iterations)} iterations, {cause}. {remedy}")


def check_external_solver_result(
    report: Report, rule: StoppingRule | None, require_finite_input: Callable[[], None]
) -> None:
    """Raise if the result is not finite, and warn if its true residual misses `rule`."""
    if not report.is_finite:
        require_finite_input()
        raise FloatingPointError(
            "The solver returned NaN or inf for a finite system, as Cholesky does for a singular "
            "one. Raise diag_shift, or use SR's default solver or nk.optimizer.solver.pinv_smooth."
        )
    if rule is not None and report.rhs_norm is not None:
        residual, size = np.asarray(report.residual_norm), float(report.rhs_norm)
        floor = FLOAT32_RESIDUAL_TOLERANCE * size if residual.dtype == np.float32 else 0
        if residual > max(
            RESIDUAL_TOLERANCE_FACTOR * float(rule.tol) * size,
            RESIDUAL_TOLERANCE_FACTOR * float(rule.atol),
            floor,
        ):
            cause = f"short of tol={float(rule.tol):g}"
            remedy = "Raise maxiter or diag_shift, or use SR's default solver."
            _warn(residual / max(size, np.finfo(float).tiny), f", {cause}. {remedy}")


def check_memory_limit(
    name: str,
    shape: Sequence[int],
    dtype: np.dtype,
    request: Request,
    remedy: str = "Use SR's default solver, which does not form it",
) -> None:
    """Raise a `MemoryError` unless the array `name` and one temporary of its size fit."""
    byte_count = 2 * prod(shape) * dtype.itemsize + request.hardware.blas_workspace_bytes
    if byte_count > request.memory_limit:
        raise MemoryError(
            f"{name} is {' × '.join(f'{n:,}' for n in shape)} and takes {byte_count:,} bytes to "
            f"build, above memory_limit={request.memory_limit:,}. {remedy}, or raise memory_limit."
        )


def _warn(residual: SupportsFloat, details: str) -> None:
    message = f"The QGT solve stopped at a relative residual of {float(residual):.1e}{details}"
    # Only one process prints it, but a filter that makes it an error acts on all.
    with nullcontext() if jax.process_index() == 0 else warnings.catch_warnings(record=True):
        warnings.warn(message, RuntimeWarning, stacklevel=8)

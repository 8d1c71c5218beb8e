"""The `linear_solver(A, b)` of NetKet's `VMC_SR`: replaced by the staged solve, or called."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from netket_otf_sr._jacobian.model import OutputStructure, U, V
from netket_otf_sr._linalg.types import PyTree, Solver
from netket_otf_sr._linalg.vector import all_finite
from netket_otf_sr._netket import failures, solvers
from netket_otf_sr._netket.dense_solve import compute_sample_matrices
from netket_otf_sr._netket.external_solve import flatten_operator
from netket_otf_sr._netket.lazy_system import Gradient, LazySystem
from netket_otf_sr._netket.solve import solve_for_gradient
from netket_otf_sr._solve.stopping import SolveInfo
from netket_otf_sr._tracing.cache import releasable_jit

ArrayT = TypeVar("ArrayT", Array, np.ndarray)


class Formulation(NamedTuple):
    """The options of a driver that determine A and b."""

    solver: Solver
    part_count: int
    """The rows of the Jacobian per sample: 1 in mode "real", and 2 in mode "complex"."""
    use_ntk: bool
    on_the_fly: bool
    dtype: np.dtype | None
    """That of A. None is the model's precision."""


class SolverReport(NamedTuple):
    info: Any
    """What NetKet's driver would log as "info"."""
    solve_info: SolveInfo | None


def solve_for_driver(
    formulation: Formulation, proj_reg: ArrayLike | None, operator: LazySystem, gradient: Gradient
) -> tuple[PyTree, SolverReport]:
    """Solve (S + D) x = `gradient`, which must be given by its local values."""
    solver, info = formulation.solver, {}
    function, _ = solvers.unwrap_partial(solver)
    if function in solvers.DIRECT_SOLVERS and _is_positive_definite(operator):
        solver = jax.scipy.sparse.linalg.cg
        if function is nk.optimizer.solver.cholesky_with_fallback:
            info = {"solver_fallback": solvers.get_device_bool(False)}
    elif not solvers.get_stopping_rule(solver, operator.parameter_spec.size)[1]:
        x, info = _call_with_matrix(formulation, proj_reg, operator.materialize(), gradient)
        return x, SolverReport(info, None)
    x, solve_info = solve_for_gradient(operator, solver, gradient)
    return x, SolverReport(info, solve_info)


def _is_positive_definite(operator: LazySystem) -> bool:
    """Whether the shifts make S + D so, apart from parameters on which ψ does not depend."""
    shifts = [jax.tree.leaves(x) for x in (operator.diag_shift, operator.diag_scale)]
    return any(
        leaves and all(np.asarray(x).min(initial=1) > 0 for x in leaves) for leaves in shifts
    )


def _call_with_matrix(
    formulation: Formulation, proj_reg: ArrayLike | None, operator: LazySystem, gradient: Gradient
) -> tuple[PyTree, Any]:
    precision = operator.parameter_spec.precision
    if formulation.dtype is not None and formulation.dtype.itemsize > precision.itemsize:
        operator = replace(operator, jacobian=operator.jacobian.astype(formulation.dtype))
    # NetKet has only uniform shifts, and only for those does ĴĴᵀ determine the solution.
    is_uniform = operator.diag_scale is None and getattr(operator.diag_shift, "shape", None) == ()
    if formulation.use_ntk and is_uniform and operator.config.plan.jacobian_config.separable:
        blocks = compute_sample_matrices(operator)
        x, info, is_finite = _solve_sample_system(formulation, operator, gradient, blocks, proj_reg)
    else:
        x, info, is_finite = _solve_parameter_system(formulation, operator, gradient)
    report = failures.Report(is_finite, None, None)
    failures.check_external_solver_result(report, None, partial(operator.require_finite, gradient))
    return x, info


@partial(releasable_jit, static_argnums=0)
def _solve_parameter_system(
    formulation: Formulation, operator: LazySystem, gradient: Gradient
) -> tuple[PyTree, Any, Array]:
    """Call the solver on S + D, over the real parts and then the imaginary parts."""
    system, rhs, _ = operator.build_problem(gradient, operator.get_template(gradient), False)
    flat, options = flatten_operator(operator, system), {}
    if "dv" in inspect.signature(formulation.solver).parameters:
        options["dv"] = _interleave(operator, formulation, _compute_targets(operator, gradient))
    b = flat.from_coordinates(rhs.b)
    solution, info = _call_solver(formulation, flat.to_dense(), b, **options)
    x = flat.to_coordinates(solution)
    return operator.from_coordinates(x, None), info, all_finite([x, b])


@partial(releasable_jit, static_argnums=0)
def _solve_sample_system(
    formulation: Formulation,
    operator: LazySystem,
    gradient: Gradient,
    blocks: list[Array],
    proj_reg: ArrayLike | None,
) -> tuple[PyTree, Any, Array]:
    """Call the solver on ĴĴᵀ + shift. `blocks` is the result of `compute_sample_matrices`."""
    jacobian, interleave = operator.jacobian, partial(_interleave, operator, formulation)
    sample_count = len(jacobian.weights)
    cotangents = (U, V) if jacobian.mode.holomorphic else jacobian.mode.cotangents
    parts = np.array([(U, V).index(x) for x in cotangents])
    # For each row of ĴĴᵀ that can be nonzero, its index among both parts of all samples.
    rows = (sample_count * parts[:, None] + np.arange(sample_count)).ravel()
    order = interleave(np.arange(2 * sample_count).reshape(2, -1))
    if jacobian.mode.holomorphic:
        (block,) = blocks
        gram = jnp.block([[block.real, -block.imag], [block.imag, block.real]])
    else:
        gram = jax.scipy.linalg.block_diag(*blocks)
    indices = np.full(2 * sample_count, len(rows))
    indices[rows] = np.arange(len(rows))
    take = partial(jnp.take, indices=indices[order], mode="fill", fill_value=0)
    matrix = take(take(gram, axis=0), axis=1)
    matrix += operator.diag_shift * jnp.eye(len(matrix), dtype=matrix.dtype)
    if proj_reg is not None:
        root = interleave(jnp.sqrt(jnp.stack(2 * [jacobian.weights])))
        divisor = 1 if formulation.on_the_fly else formulation.part_count
        matrix += (proj_reg / divisor * jnp.outer(root, root)).astype(matrix.dtype)

    b, x = interleave(_compute_targets(operator, gradient)), 0
    if gradient.previous_update is not None:
        x = (gradient.momentum * operator.to_coordinates(gradient.previous_update)).astype(b.dtype)
        b -= take(jacobian.matvec(x).ravel())
    solution, info = _call_solver(formulation, matrix, b)
    y = jnp.zeros(2 * sample_count, b.dtype).at[order].set(solution)[rows]
    update = x + jacobian.rmatvec(y.reshape(-1, sample_count))
    return operator.from_coordinates(update, None), info, all_finite([update, b])


def _compute_targets(operator: LazySystem, gradient: Gradient) -> Array:
    """Return the real and imaginary parts of 2√p·ΔL, with shape (2, samples)."""
    jacobian = operator.jacobian.replace(mode=OutputStructure((U, V)))
    return jacobian.to_sample_vector(operator.prepare_local_values(gradient))


def _interleave(operator: LazySystem, formulation: Formulation, parts: ArrayT) -> ArrayT:
    """Flatten shape (2, samples) to NetKet's order of rows, which is by sample and then part."""
    return parts[: formulation.part_count, : parts.shape[1] - operator.config.padding].T.ravel()


def _call_solver(
    formulation: Formulation, matrix: Array, b: Array, **options: Array
) -> tuple[Array, Any]:
    """Return the solution in the dtype of `b`, and the solver's info or else an empty dict."""
    dtype = matrix.dtype if formulation.dtype is None else formulation.dtype
    arguments, options = jax.tree.map(lambda x: x.astype(dtype), ((matrix, b), options))
    result = formulation.solver(*arguments, **options)
    x, info = result if isinstance(result, tuple) else (result, None)
    if getattr(x, "size", None) != b.size:
        raise ValueError(
            f"linear_solver must return x or (x, info), where x has the shape {b.shape}, got {x!r}."
        )
    return x.ravel().astype(b.dtype), {} if info is None else info

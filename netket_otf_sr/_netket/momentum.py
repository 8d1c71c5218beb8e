"""One step of SR, SPRING or MARCH, as pure functions of the optimizer's history."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from netket_otf_sr._linalg.types import PyTree, Solver
from netket_otf_sr._linalg.vector import compute_binary_magnitude, norm
from netket_otf_sr._netket import shift
from netket_otf_sr._netket.lazy_system import Gradient, LazySystem
from netket_otf_sr._netket.parameter_spec import require_same_model
from netket_otf_sr._netket.solve import solve_for_gradient
from netket_otf_sr._solve.history import History
from netket_otf_sr._tracing.cache import releasable_jit
from netket_otf_sr._tracing.internals import is_concrete

ScalarOrSchedule: TypeAlias = float | Callable[[int], ArrayLike]
Solve: TypeAlias = Callable[[LazySystem, Gradient], tuple[PyTree, Any]]

RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "momentum": (lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "decay": (lambda x: 0 <= x < 1, "a number from 0 to below 1"),
    "max_norm": (lambda x: x > 0, "a positive number"),
}


class HyperparameterOwner(Protocol):
    """An `SR` or a driver, whose attributes may be schedules."""

    diag_shift: PyTree
    diag_scale: PyTree
    momentum: ScalarOrSchedule | None
    decay: ScalarOrSchedule
    max_norm: ScalarOrSchedule | None

    @property
    def adaptive(self) -> bool: ...


class Hyperparameters(NamedTuple):
    """The arguments of `SR` that follow the shifts, evaluated at one step."""

    momentum: float | None
    decay: float
    max_norm: float | None
    adaptive: bool


class Step(NamedTuple):
    update: PyTree
    info: Any
    """The solver's."""
    history: History | None
    norm: Array | None
    """The update's length before `max_norm` was applied, if that is set."""


def evaluate_schedule(name: str, value: PyTree, step: int | None) -> PyTree:
    """Return `value`, or its result for `step` if it is a function."""
    if callable(value) and step is None:
        raise TypeError(f"{name} is a schedule, so the call needs a step.")
    return value(step) if callable(value) else value


def check_hyperparameter(name: str, value: object) -> float | None:
    """Return `value` as a float or None, or raise if it is outside the range for `name`."""
    is_allowed, allowed = RANGES[name]
    if value is None and name != "decay":
        return None
    if not is_concrete(value):
        raise TypeError(f"{name} is checked on its value, so SR must be called outside jit.")
    number = np.asarray(value)[()]
    if not (isinstance(number, Real) and is_allowed(float(number))):
        raise ValueError(f"{name} must be {allowed}, got {value!r}.")
    return float(number)


def check_hyperparameters(owner: HyperparameterOwner) -> None:
    """Validate the attributes of `owner` that `Hyperparameters` lists, except for schedules."""
    if not isinstance(owner.adaptive, bool):
        raise TypeError(f"adaptive must be True or False, got {owner.adaptive!r}.")
    for name in RANGES:
        if not callable(getattr(owner, name)):
            check_hyperparameter(name, getattr(owner, name))


def evaluate_hyperparameters(owner: HyperparameterOwner, step: int | None) -> Hyperparameters:
    """Return the validated values of the attributes of `owner` at `step`."""
    values = (evaluate_schedule(name, getattr(owner, name), step) for name in RANGES)
    momentum, decay, max_norm = map(check_hyperparameter, RANGES, values)
    assert decay is not None
    return Hyperparameters(momentum, decay, max_norm, owner.adaptive)


def evaluate_shifts(owner: HyperparameterOwner, step: int | None) -> dict[str, PyTree]:
    """Return `owner.diag_shift` and `owner.diag_scale` at `step`, by name."""
    names = "diag_shift", "diag_scale"
    return {name: evaluate_schedule(name, getattr(owner, name), step) for name in names}


def init_history(operator: LazySystem, stored: History | None = None) -> History:
    """Return `stored`, checked against the operator's model, or else the history of no steps."""
    spec = operator.parameter_spec
    if stored is None:
        zeros: Any = np.zeros  # JAX's would compile once for each shape.
        changes = [zeros(shape, spec.precision) for shape in spec.shapes]
        update = list(map(zeros, spec.shapes, spec.dtypes))
        stored = History(spec.names, update, changes, zeros((), spec.precision))
    parameters = dict(zip(spec.names, operator.inputs.parameters, strict=True))
    require_same_model(
        "SR's momentum", dict(zip(stored.names, stored.update, strict=True)), parameters
    )
    if stored.names != spec.names:
        raise ValueError("SR's momentum is for another model: its parameters have another order.")
    changes, count = jax.tree.map(
        lambda x: x.astype(spec.precision), (stored.changes, stored.count)
    )
    return operator.config.commit_to_device(stored.replace(changes=changes, count=count))


def compute_step(
    operator: LazySystem,
    solve: Solve,
    gradient: Gradient,
    history: History | None,
    hyperparameters: Hyperparameters,
) -> Step:
    """Solve (S + D) φ′ = g + momentum·D·φ for the update φ′, and advance the history.

    Args:
        operator: S + D. With `adaptive`, MARCH's weights multiply its `diag_shift`.
        solve: Maps an operator and a right-hand side to the solution and the solver's info.
        gradient: g, without a previous update.
        history: φ and MARCH's sums, from `init_history` or the last step. None for plain SR.
        hyperparameters: For this step.
    """
    momentum, decay, max_norm, adaptive = hyperparameters
    to_scalar, length = operator.parameter_spec.precision.type, None
    if max_norm is not None or operator.diag_scale is not None:
        operator = operator.materialize()  # The Jacobian is needed outside the solve too.
    if history is not None:
        if not is_concrete((operator, gradient)):
            raise TypeError(
                "SR keeps its momentum between calls, so it must be called outside jit."
            )
        previous = operator.parameter_spec.structure.unflatten(history.update)
        gradient = gradient._replace(previous_update=previous, momentum=to_scalar(momentum or 0))
        if adaptive:
            operator = replace(operator, diag_shift=_weight_shift(operator, history))
    update, info = solve(operator, gradient)
    if max_norm is not None:
        update, length = _clip_norm(operator, update, to_scalar(max_norm))
    if history is not None:
        history = _update_history(operator, history, update, to_scalar(decay))
    return Step(update, info, history, length)


def create_solve_function(solver: Solver) -> Solve:
    """Return the argument `solve` of `compute_step`, for a solver that `nk.optimizer.SR` takes."""
    return lambda operator, gradient: solve_for_gradient(operator, solver, gradient)


@releasable_jit
def _weight_shift(operator: LazySystem, history: History) -> PyTree:
    spec = operator.parameter_spec
    pairs = zip(
        shift.split_by_leaf(operator.diag_shift, spec), history.get_shift_weights(), strict=True
    )
    return spec.structure.unflatten([value * weight for value, weight in pairs])


@releasable_jit
def _update_history(
    operator: LazySystem, history: History, update: PyTree, decay: Array
) -> History:
    spec = operator.parameter_spec
    pairs = zip(spec.to_leaves(update), spec.dtypes, strict=True)
    return history.advance([leaf.astype(dtype) for leaf, dtype in pairs], decay)


@releasable_jit
def _clip_norm(operator: LazySystem, update: PyTree, max_norm: Array) -> tuple[PyTree, Array]:
    """Return the update scaled down to `max_norm`, and its length √(φᴴSφ) before that."""
    x = operator.to_coordinates(update)
    unit = compute_binary_magnitude(x)
    length = unit * norm(operator.jacobian.matvec(x / unit))
    scale = jnp.where(length > max_norm, max_norm / length, 1)
    return operator.from_coordinates(scale * x, update), length

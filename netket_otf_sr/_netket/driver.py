"""What `VMC_SR` and `Infidelity_SR` share: their options, their step and their momentum."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import netket as nk
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.types import PyTree, Solver, StateDict
from netket_otf_sr._netket import momentum as momentum_steps
from netket_otf_sr._netket.driver_history import HISTORY_KEYS, restore_history, serialize_history
from netket_otf_sr._netket.internals import (
    UPDATE_KEY,
    Callbacks,
    DriverAdapter,
    get_active_run,
    timed,
    transient_field,
)
from netket_otf_sr._netket.lazy_system import Gradient
from netket_otf_sr._netket.linear_solver import Formulation, solve_for_driver
from netket_otf_sr._netket.losses import Estimate
from netket_otf_sr._netket.momentum import ScalarOrSchedule
from netket_otf_sr._netket.operator import QGT
from netket_otf_sr._netket.reweighting import compute_effective_sample_size
from netket_otf_sr._netket.state import extract_inputs
from netket_otf_sr._plan.request import Request
from netket_otf_sr._solve.history import History
from netket_otf_sr._solve.stopping import SolveInfo

if TYPE_CHECKING:
    from optax import GradientTransformation


class PendingStep(NamedTuple):
    """A step whose update is computed and not yet applied."""

    parameters: list[Array]
    """The leaves at which it was computed."""
    history: History | None
    """The history that follows it."""


class NaturalGradientDriver(DriverAdapter):
    """A subclass defines `_estimate_loss()`. `VMC_SR` documents the arguments."""

    diag_scale: PyTree = transient_field()
    decay: ScalarOrSchedule = transient_field()
    max_norm: ScalarOrSchedule | None = transient_field()
    method: str = transient_field()
    memory_limit: int | None = transient_field()
    hardware: HardwareProfile | None = transient_field()
    solve_info: SolveInfo | None = transient_field()
    seconds: float | None = transient_field()
    norm: Array | None = transient_field()
    _adaptive: bool = transient_field()
    _matrix_dtype: np.dtype | None = transient_field()
    _history: History | None = transient_field()
    """After the latest applied step. None is zero momentum."""
    _pending: PendingStep | None = transient_field()
    _applied_step: int | None = transient_field()
    """The `step_count` at which `run` last applied an update."""
    _log_entries: dict[str, Any] = transient_field()

    def __init__(
        self,
        variational_state: nk.vqs.VariationalState,
        optimizer: "GradientTransformation",
        loss_name: str,
        /,
        *,
        diag_shift: PyTree,
        linear_solver: Solver,
        proj_reg: ScalarOrSchedule | None = None,
        momentum: ScalarOrSchedule | None = None,
        chunk_size_bwd: int | None = None,
        mode: str | None = None,
        use_ntk: bool | None = None,
        on_the_fly: bool | None = None,
        sr_dtype: DTypeLike | None = None,
        callbacks: Callbacks = (),
        linear_solver_fn: Solver | None = None,
        diag_scale: PyTree = None,
        adaptive: bool = False,
        decay: ScalarOrSchedule = 0.995,
        max_norm: ScalarOrSchedule | None = None,
        method: str = "auto",
        memory_limit: int | None = None,
        hardware: HardwareProfile | None = None,
    ) -> None:
        require_state("variational_state", vstate := variational_state)
        if use_ntk is None:
            is_sampled = not isinstance(vstate, nk.vqs.FullSumState)
            use_ntk = is_sampled and vstate.n_parameters > vstate.n_samples
        on_the_fly = use_ntk if on_the_fly is None else on_the_fly
        super().__init__(vstate, optimizer, loss_name, callbacks, use_ntk, on_the_fly)
        if linear_solver_fn is not None:
            message = "linear_solver_fn is deprecated. Pass it as linear_solver."
            warnings.warn(message, FutureWarning, stacklevel=4)
            linear_solver = linear_solver_fn
        if not callable(linear_solver):
            raise TypeError(f"linear_solver must be a function of (A, b), got {linear_solver!r}.")
        self.diag_shift, self.diag_scale, self.proj_reg = diag_shift, diag_scale, proj_reg
        self.momentum, self._adaptive = momentum, adaptive
        self.decay, self.max_norm, self.sr_dtype = decay, max_norm, sr_dtype
        self.linear_solver, self.mode, self.method = linear_solver, mode, method
        self.chunk_size_bwd = vstate.chunk_size if chunk_size_bwd is None else chunk_size_bwd
        self.memory_limit, self.hardware, self._log_entries = memory_limit, hardware, {}
        momentum_steps.check_hyperparameters(self)

    @property
    def adaptive(self) -> bool:
        """Whether the driver runs MARCH. It is fixed, since the serialized state depends on it."""
        return self._adaptive

    @property
    def sr_dtype(self) -> np.dtype | None:
        """The dtype of the matrix that `linear_solver` gets. None is the model's precision."""
        return self._matrix_dtype

    @sr_dtype.setter
    def sr_dtype(self, value: DTypeLike | None) -> None:
        dtype = None if value is None else np.dtype(value)
        if dtype is not None and dtype.name not in ("float32", "float64"):
            raise ValueError(f"sr_dtype must be float32, float64 or None, got {dtype}.")
        self._matrix_dtype = dtype

    @timed
    def compute_loss_and_update(self) -> tuple[nk.stats.Stats, PyTree]:
        """Return the loss's statistics and the update. The momentum advances once it is applied."""
        if self._pending and not self._has_same_parameters() and not get_active_run(self).is_retry:
            self._commit_step()  # The caller has applied the update without `update_parameters`.
        estimate = self._estimate_loss()
        update = self._compute_update(estimate.local_values, estimate.weights)
        self._record_estimate(estimate)
        return estimate.summary.statistics, update

    def update_parameters(self, dp: PyTree) -> None:
        """Apply the optimizer to the update `dp`, and advance the momentum."""
        super().update_parameters(dp)
        self._commit_step()
        self._applied_step = self.step_count if get_active_run(self).is_in_step else None

    def _compute_update(self, local_values: Array, weights: Array | None) -> PyTree:
        """Return the update for the gradient 2 Re ⟨ΔJᴴ local_values⟩, and make the step pending."""
        jax.block_until_ready(local_values)
        start_time, step, is_real = time.perf_counter(), self.step_count, self.mode == "real"
        hyperparameters = momentum_steps.evaluate_hyperparameters(self, step)
        shifts = momentum_steps.evaluate_shifts(self, step)
        options = self.method, self.chunk_size_bwd, self.memory_limit, self.hardware
        needs_diagonal = shifts["diag_scale"] is not None
        request = Request("real" if is_real else None, *options, needs_diagonal=needs_diagonal)
        operator = QGT.create(*extract_inputs(self.state, request, weights), **shifts)
        history = self._history if self._uses_momentum() else None
        # The result of an earlier step needs no validation. A restored history has NumPy arrays.
        if self._uses_momentum() and not (history and isinstance(history.count, Array)):
            history = momentum_steps.init_history(operator, history)
        formulation = Formulation(
            self.linear_solver, 1 if is_real else 2, self.use_ntk, self.on_the_fly, self.sr_dtype
        )
        proj_reg = momentum_steps.evaluate_schedule("proj_reg", self.proj_reg, step)
        solve = partial(solve_for_driver, formulation, proj_reg)
        update, (self.info, self.solve_info), history, self.norm = momentum_steps.compute_step(
            operator, solve, Gradient(local_values=local_values), history, hyperparameters
        )
        jax.block_until_ready(update)
        self._pending = PendingStep(jax.tree.leaves(self.state.parameters), history)
        self.seconds = time.perf_counter() - start_time
        return update

    def _record_estimate(self, estimate: Estimate) -> None:
        """Set the log entries of the pending step."""
        self._log_entries = {"info": self.info}
        if estimate.weights is not None:
            size = compute_effective_sample_size(estimate.weights)
            self._log_entries["effective_sample_size"] = size

    def _get_log_entries(self) -> dict[str, Any]:
        return self._log_entries

    def _commit_step(self) -> None:
        if self._pending:
            self._history, self._pending = self._pending.history, None

    def _uses_momentum(self) -> bool:
        return self.momentum is not None or self.adaptive

    def _has_same_parameters(self) -> bool:
        """Whether there is a pending step, and it was computed at the current parameters."""
        ids = list(map(id, jax.tree.leaves(self.state.parameters)))
        return self._pending is not None and ids == list(map(id, self._pending.parameters))

    def _is_pending(self) -> bool:
        """Whether a resumed run has to repeat the current step, on the same samples."""
        run = get_active_run(self)
        return run.is_pending if run.is_in_step else self._has_same_parameters()

    def _is_uncounted(self) -> bool:
        """Whether an update is applied that `step_count` does not include yet."""
        run = get_active_run(self)
        return run.is_applied if run.is_in_step else self._applied_step == self.step_count

    def _save_entries(self, stored: StateDict) -> None:
        if self._uses_momentum():
            layout = {"is_flat": not self.on_the_fly, "adaptive": self.adaptive}
            stored |= serialize_history(self._history, self.state.parameters, **layout)

    def _load_entries(self, stored: StateDict) -> tuple[StateDict, Callable[[Self], None]]:
        history = restore_history(stored, self.state.parameters)

        def complete(restored: NaturalGradientDriver) -> None:
            restored._history, restored._pending, restored._applied_step = history, None, None

        fields = {key: x for key, x in stored.items() if key not in HISTORY_KEYS}
        return fields | ({UPDATE_KEY: None} if UPDATE_KEY in stored else {}), complete


def require_state(name: str, value: object) -> None:
    """Raise unless `value`, which is the argument `name`, is a variational state."""
    if not isinstance(value, nk.vqs.VariationalState):
        raise TypeError(f"{name} must be a NetKet variational state, got {type(value).__name__}.")

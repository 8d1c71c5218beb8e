"""Stochastic reconfiguration with momentum, as a preconditioner for NetKet's drivers."""

import copy
import time
from collections.abc import Callable
from typing import Any

import jax
import netket as nk
import numpy as np
from flax import serialization

from netket_otf_sr._linalg.types import PyTree, Solver
from netket_otf_sr._netket.constructors import QGTJacobian, QGTOnTheFly
from netket_otf_sr._netket.driver import NaturalGradientDriver
from netket_otf_sr._netket.internals import get_active_run, mark_mutable, timed
from netket_otf_sr._netket.lazy_system import Gradient
from netket_otf_sr._netket.momentum import (
    ScalarOrSchedule,
    check_hyperparameters,
    compute_step,
    create_solve_function,
    evaluate_hyperparameters,
    evaluate_shifts,
    init_history,
)
from netket_otf_sr._netket.momentum_state import MomentumState
from netket_otf_sr._solve.stopping import SolveInfo


class SR:
    """Turns the gradient g into the update φ′ that solves (S + λD) φ′ = g + λμD φ.

    S is the QGT, λ the shift, μ the momentum and φ the previous update. This is plain SR without
    `momentum`, SPRING with it, and MARCH if it is also `adaptive`. Pass it to a driver as its
    `preconditioner`. The momentum is then part of the driver's serialized state.

    SR is due to Sorella (arXiv:cond-mat/9803107), its sample-space form minSR to Chen and Heyl
    (arXiv:2302.01941), SPRING to Goldshlager, Abrahamsen and Lin (arXiv:2401.10190), and MARCH to
    Gu et al. (arXiv:2507.02644).

    Args:
        diag_shift: λ, in any form that the operator takes.
        diag_scale: Adds this multiple of S's diagonal to λD, on both sides.
        momentum: μ, from 0 to 1.
        adaptive: Whether D follows the root of a running mean of `|φ′ − φ|²`. Otherwise D = 1.
        decay: The share of that running mean that each step keeps.
        max_norm: A longer update is scaled down to this length in the QGT's norm, √(φᴴSφ).
        qgt: `QGTOnTheFly`, `QGTJacobian`, or a factory made by either.
        solver: As for `nk.optimizer.SR`.
        **options: For `qgt`.

    Each of the numbers may be a function of the step, such as an optax schedule.

    Attributes:
        info: The solver's report on the latest step.
        seconds: How long that step took here, the QGT's construction included.
        norm: The update's length before `max_norm` was applied, if that is set.

    Example:
        >>> import netket as nk
        >>> import netket_otf_sr as otf
        >>> graph, hilbert = nk.graph.Chain(4), nk.hilbert.Spin(0.5, 4)
        >>> vstate = nk.vqs.MCState(nk.sampler.MetropolisLocal(hilbert), nk.models.RBM())
        >>> _, gradient = vstate.expect_and_grad(nk.operator.Ising(hilbert, graph, h=1.0))
        >>> sr = otf.SR(diag_shift=1e-3, momentum=0.9)
        >>> update = sr(vstate, gradient, step=0)
        >>> bool(sr.info.converged)
        True
    """

    def __init__(
        self,
        *,
        diag_shift: PyTree = 1e-3,
        diag_scale: PyTree = None,
        momentum: ScalarOrSchedule | None = None,
        adaptive: bool = False,
        decay: ScalarOrSchedule = 0.995,
        max_norm: ScalarOrSchedule | None = None,
        qgt: Callable[..., Any] = QGTOnTheFly,
        solver: Solver = jax.scipy.sparse.linalg.cg,
        **options: Any,
    ) -> None:
        if getattr(qgt, "func", qgt) not in (QGTOnTheFly, QGTJacobian):
            raise TypeError(
                f"qgt must be this package's QGTOnTheFly or QGTJacobian, got {qgt!r}. "
                "Other operators work with nk.optimizer.SR."
            )
        if shifts := getattr(qgt, "keywords", {}).keys() & {"diag_shift", "diag_scale"}:
            raise ValueError(f"Give {' and '.join(sorted(shifts))} to SR, and not to its qgt.")
        self.diag_shift, self.diag_scale = diag_shift, diag_scale
        self.momentum, self.adaptive, self.decay = momentum, adaptive, decay
        self.max_norm, self.qgt, self.solver = max_norm, qgt(**options), solver
        check_hyperparameters(self)
        self.info: Any = None
        self.seconds: float | None = None
        self.norm: jax.Array | None = None
        self._momentum_state = MomentumState()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _register_serialization(cls)

    def reset(self) -> None:
        """Set the momentum to zero, and `info`, `seconds` and `norm` to None."""
        self._momentum_state = MomentumState()
        self.info = self.seconds = self.norm = None

    @timed
    def __call__(
        self, vstate: nk.vqs.VariationalState, gradient: PyTree, step: int | None = None
    ) -> PyTree:
        """Return the update. A call that raises leaves the momentum as it was.

        Args:
            vstate: The variational state whose QGT is S.
            gradient: g, as a tree like the parameters or as that tree flattened.
            step: The argument of the schedules. A return to step 0 starts a new run, with zero
                momentum. A repeated step whose update was not applied replaces the earlier call.
        """
        jax.block_until_ready(gradient)
        start_time = time.perf_counter()
        hyperparameters = evaluate_hyperparameters(self, step)
        operator = self.qgt(vstate, **evaluate_shifts(self, step))
        history, initial, run = None, MomentumState(), get_active_run()
        if hyperparameters.momentum is not None or self.adaptive:
            initial = self._momentum_state.select_for_call(vstate, step, run)
            history = init_history(operator, initial.history)
            if initial.is_missing:
                raise ValueError(
                    f"SR does not hold the momentum of this run at step={step}: the run was "
                    "restored without it, or the SR was last used for another variational state "
                    "or a later step. Restore the momentum with load_checkpoint, or call "
                    "driver.preconditioner.reset() to continue from zero momentum."
                )
        solve = create_solve_function(self.solver)
        update, info, history, norm = compute_step(
            operator, solve, Gradient(gradient), history, hyperparameters
        )
        jax.block_until_ready(update)
        self._momentum_state = initial.record_call(history, vstate, step, run)
        self.info, self.norm = info, norm
        self.seconds = time.perf_counter() - start_time
        return update

    def __repr__(self) -> str:
        names = "diag_shift", "diag_scale", "momentum", "adaptive", "decay", "max_norm"
        return f"SR({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def uses_momentum(sr: SR) -> bool:
    """Whether the calls of `sr` depend on earlier ones."""
    return sr.momentum is not None or sr.adaptive


def copy_with_momentum(sr: SR, momentum: MomentumState) -> SR:
    """Return a copy of `sr` that has `momentum`, and no report on a latest step."""
    result = copy.copy(sr)
    result._momentum_state = momentum
    result.info = result.seconds = result.norm = None
    return result


def _register_serialization(cls: type[SR]) -> None:
    """Flax looks up handlers by exact type, so each subclass needs its own."""
    serialization.register_serialization_state(
        cls,
        lambda sr: sr._momentum_state.to_state_dict(),
        lambda sr, stored: copy_with_momentum(sr, MomentumState.from_state_dict(stored)),
    )


_register_serialization(SR)
mark_mutable(SR)


def log_solve(step: int, log: dict[str, Any], driver: nk.driver.AbstractDriver) -> bool:
    """A callback for a driver's `run`. It logs each step's solve under "SR".

    The default solver gives `iterations`, `residual` and `converged`. Our `SR`, `VMC_SR` and
    `Infidelity_SR` add `seconds`, and `norm` if `max_norm` is set.

    Args:
        step: The driver's step count. It is unused.
        log: The step's log entries, to which "SR" is added.
        driver: One of our drivers, or one whose preconditioner uses our QGT.

    Returns:
        True, which lets the run continue.

    Example:
        Pass it to any such driver::

            driver.run(100, out=nk.logging.RuntimeLog(), callback=otf.log_solve)
    """
    if isinstance(driver, NaturalGradientDriver):
        entries, info = {"seconds": driver.seconds, "norm": driver.norm}, driver.solve_info
    else:
        sr = getattr(driver, "preconditioner", None)
        entries = {"seconds": sr.seconds, "norm": sr.norm} if isinstance(sr, SR) else {}
        info = getattr(sr, "info", None)
    if isinstance(info, SolveInfo):
        entries |= {name: getattr(info, name) for name in ("iterations", "residual", "converged")}
    if not entries:
        raise TypeError(
            "log_solve needs a driver whose preconditioner is otf.SR, or nk.optimizer.SR with this "
            "package's QGT and the default solver, or else otf.VMC_SR or otf.Infidelity_SR."
        )
    log["SR"] = {name: np.asarray(x).item() for name, x in entries.items() if x is not None}
    return True

"""Energy minimization by natural gradients, in place of NetKet's `VMC_SR`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import netket as nk
from flax import serialization

from netket_otf_sr._linalg.types import PyTree, Solver, StateDict
from netket_otf_sr._netket import internals
from netket_otf_sr._netket.driver import NaturalGradientDriver
from netket_otf_sr._netket.losses import Estimate, estimate_energy

if TYPE_CHECKING:
    from optax import GradientTransformation


class VMC_SR(NaturalGradientDriver, nk.driver.VMC_SR):
    """Minimizes the energy by the update φ′ that solves (S + λD) φ′ = 2 Re ⟨ΔJᴴ E_loc⟩ + λμD φ.

    It is a subclass of `nk.driver.VMC_SR` with the same arguments, log entries and serialized
    state. The symbols are those of `SR`. The parameters may be real, complex or both. If the
    sampler's `machine_pow` is not 2, the samples are reweighted to `|ψ|²`.

    SR is due to Sorella (arXiv:cond-mat/9803107), its sample-space form minSR to Chen and Heyl
    (arXiv:2302.01941), SPRING to Goldshlager, Abrahamsen and Lin (arXiv:2401.10190), and MARCH to
    Gu et al. (arXiv:2507.02644).

    Args:
        hamiltonian: The operator whose expectation value is minimized.
        optimizer: An optax optimizer, usually `optax.sgd`.
        variational_state: A state with samples, or a `FullSumState`.
        diag_shift: λ, in any form that `QGTOnTheFly` takes, or a function of the step.
        linear_solver: With a positive shift, NetKet's direct solvers stand for the default solve.
            JAX's `cg` does too, and sets its tolerance. Any other `linear_solver(A, b)` is called
            with the dense system that NetKet would pass.

    Keyword Args:
        momentum: As for `SR`, and likewise `adaptive`, `decay`, `max_norm` and `diag_scale`.
        method: As for `QGTOnTheFly`, and likewise `memory_limit` and `hardware`.
        chunk_size_bwd: The `chunk_size` of `QGTOnTheFly`.
        mode: "real" drops the phase of ψ. "complex" keeps it, at no cost if it is constant.
        use_ntk: Whether the A of `linear_solver` has the order of the Jacobian's rows, or else of
            its columns. It does not affect the default solve, and nor do `on_the_fly`, `proj_reg`
            and `sr_dtype`, which is the dtype of A.
        callbacks: Instances of `nk.callbacks.AbstractCallback` that every run calls. Their state
            is serialized with the driver.

    Attributes:
        info: What NetKet's driver would report for `linear_solver` in the latest step.
        solve_info: The default solve's report on that step. None if `linear_solver` was called.
        seconds: How long its update took, without sampling and local values.
        norm: The update's length before `max_norm` was applied, if that is set.

    Example:
        >>> import netket as nk
        >>> import netket_otf_sr as otf
        >>> graph, hilbert = nk.graph.Chain(4), nk.hilbert.Spin(0.5, 4)
        >>> vstate = nk.vqs.MCState(nk.sampler.MetropolisLocal(hilbert), nk.models.RBM())
        >>> ising, sgd = nk.operator.Ising(hilbert, graph, h=1.0), nk.optimizer.Sgd(0.02)
        >>> driver = otf.VMC_SR(ising, sgd, variational_state=vstate, diag_shift=1e-3)
        >>> _ = driver.run(2, show_progress=False)
        >>> bool(driver.solve_info.converged)
        True
    """

    def __init__(
        self,
        hamiltonian: nk.operator.AbstractOperator,
        optimizer: "GradientTransformation",
        *,
        variational_state: nk.vqs.VariationalState,
        diag_shift: PyTree,
        linear_solver: Solver = nk.optimizer.solver.cholesky_with_fallback,
        **options: Any,
    ) -> None:
        options |= {"diag_shift": diag_shift, "linear_solver": linear_solver}
        super().__init__(variational_state, optimizer, "Energy", **options)
        internals.set_hamiltonian(self, hamiltonian)
        internals.set_ema(self, internals.create_ema(self))

    def _estimate_loss(self) -> Estimate:
        return estimate_energy(self.state, internals.get_hamiltonian(self))

    def _record_estimate(self, estimate: Estimate) -> None:
        super()._record_estimate(estimate)
        ema = internals.advance_ema(self, estimate.summary.series)
        entries = {"Energy_ema": ema, "Energy_replicas": estimate.summary.replicas}
        self._log_entries |= {key: x for key, x in entries.items() if x is not None}

    def _commit_step(self) -> None:
        if self._pending:
            internals.set_ema(self, self._log_entries.get("Energy_ema"))
        super()._commit_step()

    def _load_entries(self, stored: StateDict) -> tuple[StateDict, Callable[[Self], None]]:
        """Only short chains have moving statistics, so the saved run may differ in having them."""
        fields, complete_history = super()._load_entries(stored)

        def complete(restored: VMC_SR) -> None:
            complete_history(restored)
            ema, stored_ema = internals.create_ema(restored), stored.get(internals.EMA_KEY)
            if ema is not None and stored_ema is not None:
                ema = serialization.from_state_dict(ema, stored_ema)
            internals.set_ema(restored, ema)

        current_ema = serialization.to_state_dict(internals.get_ema(self))
        return fields | {internals.EMA_KEY: current_ema}, complete

"""Infidelity minimization by natural gradients, in place of NetKet's `Infidelity_SR`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import netket as nk
from flax import serialization
from jax import Array

from netket_otf_sr._linalg.types import PyTree, Solver, StateDict
from netket_otf_sr._netket import internals
from netket_otf_sr._netket.driver import NaturalGradientDriver, require_state
from netket_otf_sr._netket.losses import Estimate, estimate_infidelity
from netket_otf_sr._netket.state import get_replica_count
from netket_otf_sr._netket.stored_state import omit_operator

if TYPE_CHECKING:
    from optax import GradientTransformation


class Infidelity_SR(NaturalGradientDriver, nk.driver.Infidelity_SR):
    """Minimizes 1 − `|⟨ψ|φ⟩|²` / (`⟨ψ|ψ⟩⟨φ|φ⟩`) over ψ, by natural gradients.

    It is a subclass of `nk.driver.Infidelity_SR` with the same arguments, log entries and
    serialized state. Either state is reweighted if its sampler's `machine_pow` is not 2.

    The estimators are NetKet's, which cites Sinibaldi et al. (Quantum 7, 1131) and Gravina et al.
    (Quantum 9, 1803) for them.

    Args:
        target_state: φ, with samples or as a `FullSumState`.
        optimizer: An optax optimizer, usually `optax.sgd`.
        variational_state: ψ, with samples or as a `FullSumState`.
        diag_shift: As for `VMC_SR`, and likewise `linear_solver` and all its keyword arguments.
        operator: A JAX operator U. If it is given, φ is U applied to `target_state`.

    Attributes:
        target_state: φ, with `operator` applied.
        cv_coeff: The coefficient of the control variate in the logged infidelity, or None. It is
            −0.5, and applies if both states have equally many samples.

    The other attributes are those of `VMC_SR`.

    Example:
        >>> import netket as nk
        >>> import netket_otf_sr as otf
        >>> sampler, model = nk.sampler.MetropolisLocal(nk.hilbert.Spin(0.5, 4)), nk.models.RBM()
        >>> vstate, target = nk.vqs.MCState(sampler, model), nk.vqs.MCState(sampler, model)
        >>> sgd = nk.optimizer.Sgd(0.2)
        >>> driver = otf.Infidelity_SR(target, sgd, variational_state=vstate, diag_shift=1e-4)
        >>> _ = driver.run(30, show_progress=False)
        >>> infidelity, update = driver.compute_loss_and_update()
        >>> bool(infidelity.mean < 1e-5)
        True
    """

    def __init__(
        self,
        target_state: nk.vqs.VariationalState,
        optimizer: "GradientTransformation",
        *,
        variational_state: nk.vqs.VariationalState,
        diag_shift: PyTree,
        operator: nk.operator.AbstractOperator | None = None,
        linear_solver: Solver = nk.optimizer.solver.cholesky,
        **options: Any,
    ) -> None:
        options |= {"diag_shift": diag_shift, "linear_solver": linear_solver}
        super().__init__(variational_state, optimizer, "Infidelity", **options)
        require_state("target_state", target_state)
        if target_state.hilbert != variational_state.hilbert:
            raise ValueError(
                f"target_state is on {target_state.hilbert}, but variational_state is on "
                f"{variational_state.hilbert}. They need the same Hilbert space."
            )
        if max(map(get_replica_count, (variational_state, target_state))) > 1:
            raise TypeError("Infidelity_SR needs single states, but one has several replicas.")
        if operator is not None:
            target_state = internals.apply_operator(operator, target_state)
        self.target_state = target_state

    def _estimate_loss(self) -> Estimate:
        self.target_state.reset()
        return estimate_infidelity(self.state, self.target_state, self.cv_coeff)

    def _compute_update(self, local_values: Array, weights: Array | None) -> PyTree:
        """As in NetKet, b and the momentum belong to the fidelity, which is maximized."""
        return _negate(super()._compute_update(local_values, weights))

    def _save_entries(self, stored: StateDict) -> None:
        super()._save_entries(stored)
        stored["target_state"] = omit_operator(stored["target_state"])
        if not self._is_pending():
            internals.skip_current_samples(stored["target_state"], self.target_state)

    def _load_entries(self, stored: StateDict) -> tuple[StateDict, Callable[[Self], None]]:
        fields, complete = super()._load_entries(stored)
        if (target := fields.get("target_state")) is not None:
            variables = serialization.to_state_dict(self.target_state)["variables"]
            variables |= omit_operator(target)["variables"]
            fields["target_state"] = target | {"variables": variables}
        return fields, complete


@jax.jit
def _negate(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.negative, tree)

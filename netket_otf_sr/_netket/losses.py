"""The local values and the statistics of the energy and of the infidelity."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import netket as nk
from jax import Array

from netket_otf_sr._netket.internals import (
    compute_log_values,
    get_all_configurations,
    get_sparse_matrix,
)
from netket_otf_sr._netket.reweighting import Summary, compute_importance_weights, summarize
from netket_otf_sr._netket.samples import flatten_per_sample
from netket_otf_sr._netket.state import get_replica_count


class Estimate(NamedTuple):
    """A loss on the current samples."""

    local_values: Array
    """L in the gradient 2 Re ⟨ΔJᴴ L⟩, with one entry per sample."""
    weights: Array | None
    """The importance weights, of shape (samples,). None if the state's own distribution is |ψ|²."""
    summary: Summary


def estimate_energy(
    vstate: nk.vqs.VariationalState, hamiltonian: nk.operator.AbstractOperator
) -> Estimate:
    """Return the local energies, and the statistics of ⟨H⟩."""
    if isinstance(vstate, nk.vqs.FullSumState):
        psi = vstate.to_array()
        values, mean, variance = _compute_exact_energy(psi, get_sparse_matrix(hamiltonian) @ psi)
        statistics = nk.stats.Stats(mean=mean, error_of_mean=0.0, variance=variance)
        return Estimate(values, None, Summary(statistics, values))
    values = vstate.local_estimators(hamiltonian).data
    if values.shape != vstate.samples.shape[:-1]:
        values = flatten_per_sample("The local energies", values, vstate.samples, "fc")
        values = values.reshape(vstate.samples.shape[:-1])
    weights = compute_importance_weights(vstate)
    return Estimate(values, weights, summarize(values, weights, get_replica_count(vstate)))


def estimate_infidelity(
    vstate: nk.vqs.VariationalState, target: nk.vqs.VariationalState, cv_coeff: float | None
) -> Estimate:
    """Return the local values of the fidelity F, and the statistics of 1 − F.

    With ψ = `vstate` and φ = `target`, they are (φ/ψ)(x)·⟨ψ/φ⟩, where the mean is over |φ|². If
    both states have equally many samples, the statistics come from pairs of samples, with the
    control variate `cv_coeff`·(|F_loc|² − 1) unless `cv_coeff` is None.
    """
    logs, weights = _evaluate_on_samples(vstate, target)
    target_logs, target_weights = _evaluate_on_samples(target, vstate)
    values, infidelities = _compute_local_fidelities(logs, target_logs, target_weights)
    if isinstance(vstate, nk.vqs.FullSumState):
        mean = _compute_weighted_mean(infidelities, weights)
        statistics = nk.stats.Stats(mean=mean, error_of_mean=0.0, variance=0.0)
        return Estimate(values, None, Summary(statistics, infidelities))
    pair_weights = weights
    has_pairs = not isinstance(target, nk.vqs.FullSumState) and len(target_logs[0]) == len(values)
    if has_pairs and cv_coeff is not None:
        infidelities = _compute_pair_infidelities(logs, target_logs, cv_coeff)
        if target_weights is not None:
            pair_weights = target_weights if weights is None else weights * target_weights
    return Estimate(values, weights, summarize(infidelities, pair_weights))


def _evaluate_on_samples(
    vstate: nk.vqs.VariationalState, other: nk.vqs.VariationalState
) -> tuple[tuple[Array, Array], Array | None]:
    """Return the log values of both states on the samples of `vstate`, and their weights."""
    if isinstance(vstate, nk.vqs.FullSumState):
        samples, weights = get_all_configurations(vstate), vstate.probability_distribution()
    else:
        samples, weights = vstate.samples, compute_importance_weights(vstate)
    return (compute_log_values(vstate, samples), compute_log_values(other, samples)), weights


@jax.jit
def _compute_exact_energy(psi: Array, product: Array) -> tuple[Array, Array, Array]:
    """Return the local energies, their mean and their variance, for `product` = H·`psi`."""
    mean = jnp.vdot(psi, product, precision="highest")
    return product / psi, mean, jnp.sum(abs(product - mean * psi) ** 2)


@jax.jit
def _compute_weighted_mean(values: Array, weights: Array | None) -> Array:
    if weights is None:
        return values.mean()
    return jnp.sum(jnp.where(weights == 0, 0, weights * values))


@jax.jit
def _compute_local_fidelities(
    logs: tuple[Array, Array], target_logs: tuple[Array, Array], target_weights: Array | None
) -> tuple[Array, Array]:
    """Return F_loc and 1 − F_loc. The states' norms cancel before `exp`, which they overflow."""
    log_ratios = target_logs[1] - target_logs[0]
    is_sampled = None if target_weights is None else target_weights > 0
    offset = jnp.max(log_ratios.real, where=is_sampled, initial=jnp.finfo(log_ratios.dtype).min)
    mean = _compute_weighted_mean(jnp.exp(log_ratios - offset), target_weights)
    values = jnp.exp(logs[1] - logs[0] + offset) * mean
    return values, 1 - values


@jax.jit
def _compute_pair_infidelities(
    logs: tuple[Array, Array], target_logs: tuple[Array, Array], cv_coeff: float
) -> Array:
    fidelities = jnp.exp((logs[1] - logs[0]) + (target_logs[1] - target_logs[0]))
    return 1 - fidelities.real - cv_coeff * (abs(fidelities) ** 2 - 1)

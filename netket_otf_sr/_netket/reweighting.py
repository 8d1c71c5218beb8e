"""Importance weights for a sampler whose `machine_pow` is not 2, and statistics that use them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import netket as nk
from jax import Array

from netket_otf_sr._netket.internals import compute_log_values
from netket_otf_sr._netket.state import get_replica_count


class Summary(NamedTuple):
    """The estimate of a mean from Markov chains."""

    statistics: nk.stats.Stats
    series: Array
    """Unweighted values, shaped like the input, that have the estimate's mean and error."""
    replicas: dict[str, Array] | None = None
    """Each replica's statistics, of shape (replicas,), under the names that NetKet logs."""


def compute_importance_weights(vstate: nk.vqs.MCState) -> Array | None:
    """Return |ψ|^(2 − machine_pow) of shape (samples,), or None if that is constant.

    They sum to 1, and each replica has an equal part of that sum.
    """
    exponent = 2 - float(vstate.sampler.machine_pow)
    if exponent == 0:
        return None
    log_values = compute_log_values(vstate, vstate.samples)
    return _normalize_powers(log_values, exponent, get_replica_count(vstate))


@jax.jit
def compute_effective_sample_size(weights: Array) -> Array:
    """Return Kish's (Σw)² / Σw², which disregards autocorrelation."""
    return weights.sum() ** 2 / jnp.sum(weights**2)


def summarize(values: Array, weights: Array | None, replica_count: int = 1) -> Summary:
    """Estimate the mean of `values`, of shape (chains, length) or (length,).

    Args:
        values: With replicas, each has an equal, contiguous range of the chains.
        weights: One per entry of `values`, in any normalization. None is uniform.
        replica_count: The estimate is the mean over the replicas' own estimates.
    """
    if weights is None and replica_count == 1:
        return Summary(nk.stats.statistics(values), values)
    return _summarize_replicas(values, weights, replica_count)


@partial(jax.jit, static_argnums=2)
def _normalize_powers(log_values: Array, exponent: float, replica_count: int) -> Array:
    logits = exponent * log_values.real.reshape(replica_count, -1)
    return jax.nn.softmax(logits).ravel() / replica_count


@partial(jax.jit, static_argnums=2)
def _summarize_replicas(values: Array, weights: Array | None, replica_count: int) -> Summary:
    shape = replica_count, -1, values.shape[-1]
    weights = jnp.ones(values.shape, values.real.dtype) if weights is None else weights
    each, deviations = jax.vmap(_linearize_mean)(values.reshape(shape), weights.reshape(shape))
    total = nk.stats.Stats(
        mean=each.mean.mean(),
        error_of_mean=jnp.linalg.norm(each.error_of_mean) / replica_count,
        variance=each.variance.mean(),
        tau_corr=each.tau_corr.mean(),
        R_hat=each.R_hat.max(),
        tau_corr_max=each.tau_corr_max.max(),
    )
    replicas = {"Mean": each.mean, "Variance": each.variance, "Sigma": each.error_of_mean}
    replicas |= {"R_hat": each.R_hat, "TauCorr": each.tau_corr}
    series = total.mean + deviations.reshape(values.shape)
    return Summary(total, series, replicas if replica_count > 1 else None)


def _linearize_mean(values: Array, weights: Array) -> tuple[nk.stats.Stats, Array]:
    """Return the statistics of Σwx / Σw, and each sample's first-order term in its error."""
    weights = (weights / weights.mean()).astype(values.real.dtype)
    values = jnp.where(weights == 0, 0, values)
    mean = jnp.mean(weights * values)
    deviations = weights * (values - mean)
    variance = jnp.mean(weights * abs(values - mean) ** 2)
    return nk.stats.statistics(deviations).replace(mean=mean, variance=variance), deviations

"""Exponential moving statistics of Markov chains, as `nk.stats.OnlineStats` defines them.

NetKet evaluates them by dozens of small JAX programs. On a small model those take longer to compile
and to dispatch than the solve, so these functions use NumPy.
"""

from typing import NamedTuple

import jax
import netket as nk
import numpy as np
from jax.typing import DTypeLike
from numpy.lib.stride_tricks import sliding_window_view


class ChainSums(NamedTuple):
    """Decayed sums per chain. The four over pairs of samples have the shape (chains, lags)."""

    weight: np.ndarray
    """The decayed sample count."""
    mean: np.ndarray
    squared_deviation: np.ndarray
    pair_product: np.ndarray
    pair_earlier: np.ndarray
    pair_later: np.ndarray
    pair_count: np.ndarray
    buffer: np.ndarray
    """The latest real parts, of shape (chains, lags − 1) and padded with leading zeros."""
    buffer_length: np.ndarray
    sample_count: np.ndarray
    """Over all chains, without decay."""


def init_sums(chain_count: int, dtype: DTypeLike, max_lag: int) -> ChainSums:
    """Return the sums of no samples, for values of `dtype` and the lags from 0 to `max_lag`."""

    def create_zeros(dtype: DTypeLike, *shape: int) -> np.ndarray:
        return np.zeros(shape, jax.dtypes.canonicalize_dtype(dtype))

    moments = (create_zeros(x, chain_count) for x in (float, dtype, float))
    windows = (create_zeros(float, chain_count, n) for n in (*4 * [max_lag + 1], max_lag))
    return ChainSums._make((*moments, *windows, create_zeros(np.int32), create_zeros(int)))


@np.errstate(all="ignore")  # A diverged run logs NaN.
def update_sums(sums: ChainSums, series: np.ndarray, decay: float) -> ChainSums:
    """Multiply `sums` by `decay`, and add `series`, of shape (chains, length)."""
    length, max_lag = series.shape[1], sums.buffer.shape[1]
    old_weight, series_mean = decay * sums.weight, series.mean(1)
    change, fraction = series_mean - sums.mean, length / (old_weight + length)
    deviation = (abs(series - series_mean[:, None]) ** 2).sum(1)
    deviation = deviation + old_weight * fraction * abs(change) ** 2

    # At lag k, entry t of the series pairs with entry max_lag + t − k of `history`.
    history, lags = np.hstack([sums.buffer, series.real]), np.arange(max_lag + 1)
    earlier = sliding_window_view(history, length, 1)[:, ::-1]
    unpaired_counts = (lags - sums.buffer_length).clip(0, length)
    prefix_sums = np.hstack([np.zeros((len(series), 1)), history]).cumsum(1)
    pair_sums = (
        np.einsum("ckt,ct->ck", earlier, history[:, max_lag:]),
        prefix_sums[:, length:][:, ::-1] - prefix_sums[:, max_lag::-1],
        prefix_sums[:, -1:] - prefix_sums[:, max_lag + unpaired_counts],
        length - unpaired_counts,
    )
    old_pair_sums = sums.pair_product, sums.pair_earlier, sums.pair_later, sums.pair_count
    updated = (
        old_weight + length,
        sums.mean + fraction * change,
        decay * sums.squared_deviation + deviation,
        *(decay * old + new for old, new in zip(old_pair_sums, pair_sums, strict=True)),
        history[:, length:],
        np.minimum(sums.buffer_length + length, max_lag),
        sums.sample_count + series.size,
    )
    return ChainSums._make(
        np.asarray(new.real if old.dtype.kind != "c" else new, old.dtype)
        for old, new in zip(sums, updated, strict=True)
    )


@np.errstate(all="ignore")
def compute_statistics(sums: ChainSums) -> nk.stats.Stats | None:
    """Return the statistics, or None unless there are several chains whose samples vary."""
    chain_count, total = len(sums.weight), sums.weight.sum()
    pair_count = np.maximum(sums.pair_count, 1)
    covariances = sums.pair_product - sums.pair_earlier * sums.pair_later / pair_count
    covariances = (covariances / pair_count).sum(0)
    within = (sums.squared_deviation / np.maximum(sums.weight, 1)).mean()
    if not (chain_count > 1 and covariances[0] > 0 and within > 0):
        return None
    mean, between = (sums.weight * sums.mean).sum() / total, sums.mean.real.var()
    deviation = sums.squared_deviation + sums.weight * abs(sums.mean - mean) ** 2
    # Geyer's initial monotone sequence, from the sums of adjacent autocorrelations.
    adjacent = (covariances[:-1:2] + covariances[1::2]) / covariances[0]
    tau = 2 * np.minimum.accumulate(adjacent).clip(0).sum() - 1
    return nk.stats.Stats(
        mean=(mean if mean.imag else mean.real).item(),
        error_of_mean=np.sqrt(between / chain_count),
        variance=deviation.sum() / total,
        tau_corr=max(tau, 1.0),
        R_hat=float(np.sqrt(1 - chain_count / total + between / within)),
    )

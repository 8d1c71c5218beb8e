"""Configurations as indicator features, and their differences as lists of changed sites."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_WORD_BITS = 24
"""Float32 sums of this many distinct powers of two are exact."""


class Change(NamedTuple):
    """Arrays of shape (..., size). An entry with `old == new` changes nothing."""

    sites: Array
    old: Array
    """The index of each site's local state before the change."""
    new: Array


@dataclass(frozen=True)
class Space:
    """Configurations in which every site has the same local states.

    A feature is a pair of a site and any local state but the first. It is 1 if the site is in that
    state, and 0 otherwise, so a sum of functions of single sites is linear in the features.
    """

    site_count: int
    local_states: tuple[float, ...]
    constraint: Hashable
    """Equal for spaces that allow the same configurations."""
    draw_configurations: Callable[[int], np.ndarray] = field(compare=False)
    """Maps a count to that many allowed configurations, at random but always the same."""

    @property
    def feature_count(self) -> int:
        return self.site_count * (len(self.local_states) - 1)

    def get_indices(self, values: Array) -> Array:
        """Return the index of each value among the local states."""
        indices = jnp.zeros(values.shape, jnp.int32)
        for index, state in enumerate(np.asarray(self.local_states, values.dtype)[1:], 1):
            indices = jnp.where(values == state, index, indices)
        return indices

    def get_features(self, configuration: Array) -> Array:
        """Map shape (sites,) to Booleans of shape (features,)."""
        return (
            self.get_indices(configuration)[:, None] == np.arange(1, len(self.local_states))
        ).ravel()

    def create_probes(self, dtype: np.dtype) -> Array:
        """Return the configuration with no feature, and then the one with each feature alone."""
        features = jnp.arange(-1, self.feature_count)[:, None]
        sites, indices = divmod(features, len(self.local_states) - 1)
        indices = jnp.where(sites == jnp.arange(self.site_count), indices + 1, 0)
        return jnp.asarray(self.local_states, dtype)[indices]

    def get_feature_changes(self, change: Change) -> tuple[Array, Array]:
        """Return the features that one `change` may alter, and their increments: −1, 0 or 1."""
        if (site_features := len(self.local_states) - 1) == 1:
            return change.sites, change.new - change.old
        indices, signs = jnp.stack([change.old, change.new]), np.array([[-1], [1]], np.int32)
        features = change.sites * site_features + jnp.maximum(indices - 1, 0)
        return features.ravel(), ((indices > 0) * signs * (change.old != change.new)).ravel()


def pack_differences(first: Array, second: Array) -> Array:
    """Return bit masks, of shape (..., words), of the sites at which configurations differ.

    It is a matrix product, which XLA's CPU backend runs several times faster than a reduction.
    """
    words, bits = np.divmod(np.arange(first.shape[-1]), _WORD_BITS)
    powers = np.float32((words[:, None] == np.unique(words)) * 2.0 ** bits[:, None])
    is_different = (first != second).astype(jnp.float32)
    return jnp.dot(is_different, powers, precision="highest").astype(jnp.int32)


def list_differences(masks: Array, size: int) -> Array:
    """Map masks of shape (batch, words) to their last `size` sites, padded with −1."""
    masks, sites = masks.T, []
    offsets = _WORD_BITS * np.arange(len(masks), dtype=np.int32)[:, None]
    for _ in range(size):
        bits = 31 - jax.lax.clz(masks)
        candidates = jnp.where(masks == 0, -1, offsets + bits)
        sites.append(candidates.max(0))
        masks = jnp.where((candidates == sites[-1]) & (masks != 0), masks - (1 << bits), masks)
    return jnp.stack(sites, -1)

"""Metropolis proposals for all chains at once, from uniform random numbers."""

from functools import reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._forward.incremental import Candidates
from netket_otf_sr._incremental.structure import MAX_UNROLLED_COUNT, sum_columns, take_entries

_WORD_BITS = 32

Masks = tuple[Array, ...]
"""What a proposal carries from step to step. Each array has the chains along its last axis."""


class LocalProposal(NamedTuple):
    """Gives a uniformly chosen site another of its values, uniformly chosen too."""

    local_states: Array
    """The values of one site: at least two, in the dtype of the configurations."""

    def compute_masks(self, configurations: Array) -> Masks:
        return ()

    def propose(
        self, configurations: Array, masks: Masks, uniforms: Array
    ) -> tuple[Candidates, Masks, Array]:
        """Return the proposed configurations x', their masks, and q(x | x') / q(x' | x).

        Args:
            configurations: x, of shape (chains, sites).
            masks: Those of x.
            uniforms: Random numbers in [0, 1), of shape (2, chains).
        """
        site_count, state_count = configurations.shape[1], len(self.local_states)
        site = (uniforms[0] * site_count).astype(jnp.int32)[:, None]
        old = jnp.take_along_axis(configurations, site, 1, mode="clip")
        shift = 1 + (uniforms[1] * (state_count - 1)).astype(jnp.int32)
        new = self.local_states[(abs(old - self.local_states) < 0.5).argmax(1) - shift][:, None]
        return _create_candidates(configurations, site, old, new), masks, jnp.ones(())


class ExchangeProposal(NamedTuple):
    """Swaps a pair of sites, chosen in proportion to its weight among those whose values differ.

    Each pair is one bit of a word, whose pairs all have the same weight. Mask b has the pairs whose
    indices among `local_states` differ in bit b, so a swap toggles the pairs at its two sites.
    """

    local_states: Array
    """The values that any site can have, in ascending order."""
    pairs: Array
    """Site indices, of shape (words, bits, 2). The padding (0, 0) never differs."""
    weights: Array
    """Of shape (words,)."""
    incidence: Array
    """The pairs that have each site just once, of shape (words, sites)."""

    @staticmethod
    def from_pairs(
        local_states: np.ndarray, site_count: int, pairs: np.ndarray, weights: np.ndarray
    ) -> "ExchangeProposal":
        """`pairs` has shape (count, 2), and `weights` shape (count,)."""
        levels, groups = np.unique(weights), []
        for weight in levels:
            members = pairs[weights == weight].astype(np.int32)
            padded = np.pad(members, ((0, -len(members) % _WORD_BITS), (0, 0)))
            groups.append(padded.reshape(-1, _WORD_BITS, 2))
        words = np.concatenate(groups)
        incidence = np.zeros((len(words), site_count), np.uint32)
        rows, bits, _ = np.indices(words.shape)
        np.bitwise_xor.at(incidence, (rows, words), (1 << bits).astype(np.uint32))
        arrays = local_states, words, levels.repeat([len(x) for x in groups]), incidence
        return ExchangeProposal._make(arrays)

    def compute_masks(self, configurations: Array) -> Masks:
        """Each has shape (words, chains)."""
        indices = jnp.searchsorted(self.local_states, configurations.T, method="compare_all")
        first, second = (take_entries(indices, self.pairs[..., k]) for k in range(2))
        differences = (first ^ second).astype(jnp.uint32)
        shifts = np.arange(_WORD_BITS, dtype=np.uint32)[:, None]
        return tuple(
            ((differences >> bit & 1) << shifts).sum(1, jnp.uint32)
            for bit in range((len(self.local_states) - 1).bit_length())
        )

    def propose(
        self, configurations: Array, masks: Masks, uniforms: Array
    ) -> tuple[Candidates, Masks, Array]:
        """As `LocalProposal.propose`. It draws a word, and then one of its set bits."""
        totals = self._accumulate_weights(masks)
        is_before = (totals <= uniforms[0] * totals[-1]).astype(jnp.int32)
        word = jnp.minimum(sum_columns(is_before.T), len(self.weights) - 1)
        words = [jnp.take_along_axis(x, word[None], 0, mode="clip")[0] for x in masks]
        bit = _draw_bit(reduce(or_, words), uniforms[1])
        pair = take_entries(self.pairs, word, bit.astype(jnp.int32))
        toggles = reduce(
            jnp.bitwise_xor, (self.incidence.at[:, x].get(mode="clip") for x in pair.T)
        )
        masks = tuple(x ^ toggles * (y >> bit & 1) for x, y in zip(masks, words, strict=True))
        old = jnp.take_along_axis(configurations, pair, 1, mode="clip")
        candidates = _create_candidates(configurations, pair, old, old[:, ::-1])
        return candidates, masks, totals[-1] / self._accumulate_weights(masks)[-1]

    def _accumulate_weights(self, masks: Masks) -> Array:
        """Return the cumulative weight of the differing pairs, of shape (words, chains)."""
        weights = jax.lax.population_count(reduce(or_, masks)) * self.weights[:, None]
        if len(weights) > MAX_UNROLLED_COUNT:
            return weights.cumsum(0)
        return jnp.stack(list(accumulate(weights)))


Proposal = LocalProposal | ExchangeProposal


def _draw_bit(words: Array, uniforms: Array) -> Array:
    """Return the index of a uniformly chosen set bit of each word, by bisection."""
    rank = (uniforms * jax.lax.population_count(words)).astype(jnp.uint32)
    bit = jnp.zeros_like(words)
    for width in (16, 8, 4, 2, 1):
        is_above = jax.lax.population_count(words & (1 << bit + width) - 1) <= rank
        bit += is_above * np.uint32(width)
    return bit


def _create_candidates(configurations: Array, sites: Array, old: Array, new: Array) -> Candidates:
    """The other arguments have shape (chains, changed sites)."""
    indices = np.arange(configurations.shape[1], dtype=np.int32)
    for site, value in zip(sites.T, new.T, strict=True):
        configurations = jnp.where(indices == site[:, None], value[:, None], configurations)
    return Candidates(configurations, None, sites, old, new)

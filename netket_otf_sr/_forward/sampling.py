"""Metropolis sweeps on a cheap density, corrected so that the model's own density is stationary.

This is the surrogate transition method. A sweep of reversible steps on the density p̃ leads from x
to y, and y is accepted with probability min(1, w(y) / w(x)), where w = p / p̃.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._forward.complex_parts import Parts
from netket_otf_sr._forward.incremental import Candidates, IncrementalPass, bind_evaluator
from netket_otf_sr._forward.passes import ForwardPass
from netket_otf_sr._forward.plan import ForwardPlan
from netket_otf_sr._forward.proposals import Masks, Proposal
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._tracing.cache import releasable_jit

MIN_ACCEPTANCE = 0.98
"""A sweep whose correction has a lower mean acceptance is repeated in full precision. Heuristic:
float32 gives over 0.9999 unless the model loses most of its digits."""
MIN_INCREMENTAL_ACCEPTANCE = 0.999
"""The same for updated caches. Their rounding errors depend on the path, so the correction is
exact only while those are negligible."""
MIN_SURROGATE_SWEEP_SIZE = 8
"""In steps. A sweep costs one more cheap pass and one full pass, which a shorter one does not
recover if the cheap pass takes 2/3 of the time."""
_UNIFORM_COUNT = 3
"""The random numbers per Metropolis step: one to accept, and two to propose."""


class Chains(NamedTuple):
    configurations: Array
    """Of shape (chains, sites)."""
    log_density: Array
    """`power` · log |ψ| in the model's precision."""
    accepted_counts: Array
    """Of Metropolis steps, per chain."""


class Schedule(NamedTuple):
    sweep_size: int
    """Metropolis steps per sweep."""
    discard_count: int
    """Sweeps before the first sample."""
    chain_length: int
    """Sweeps that give a sample each."""

    @property
    def sweep_count(self) -> int:
        return self.discard_count + self.chain_length


class _StepState(NamedTuple):
    chains: Chains
    masks: Masks
    cache: PyTree


class Draw(NamedTuple):
    samples: Array
    """Of shape (chains, chain_length, sites)."""
    chains: Chains
    key: Array
    fractions: dict[ForwardPass | IncrementalPass | None, float]
    """The fraction of the sweeps that each surrogate ran."""


class _Progress(NamedTuple):
    chains: Chains
    samples: Array | None
    """None before the first call."""
    sweep_index: Array | np.int32


class _LoopState(NamedTuple):
    progress: _Progress
    is_skipped: Array
    """Whether the next sweep has no steps, and only evaluates the chains' density."""
    is_adequate: Array


def estimate_sweep_bytes(sweep_size: int, chain_count: int) -> int:
    """Return the memory for the random numbers of a sweep."""
    return 8 * _UNIFORM_COUNT * (sweep_size + 1) * chain_count


def list_surrogates(plan: ForwardPlan, sweep_size: int) -> list[ForwardPass | IncrementalPass]:
    """Return the cheap passes, in the order in which they are tried."""
    return plan.cheap_passes if sweep_size >= MIN_SURROGATE_SWEEP_SIZE else []


def sample_chains(
    plan: ForwardPlan,
    schedule: Schedule,
    variables: PyTree,
    proposal: Proposal,
    power: Array,
    key: Array,
    chains: Chains,
) -> Draw:
    """Draw from the density |ψ|^`power`. Only the dtype of `chains.log_density` is read.

    The choice of pass depends only on the arguments, so equal arguments give equal samples. Each
    chain has its own random numbers, whatever the number of threads.
    """
    threads = plan.threads
    fractions: dict[ForwardPass | IncrementalPass | None, float] = {}
    chain_indices = np.split(np.arange(len(chains.configurations), dtype=np.uint32), threads.count)
    groups = [_Progress(x, None, np.int32(0)) for x in threads.split(chains)]
    for surrogate in [*list_surrogates(plan, schedule.sweep_size), None]:
        pairs = zip(chain_indices, groups, strict=True)
        calls = [(variables, proposal, power, key, *pair) for pair in pairs]
        results = threads.map(_run_sweeps, (plan.full, surrogate, schedule), calls)
        groups = [progress for progress, _ in results]
        completed = np.mean([int(x.sweep_index) for x in groups]) / schedule.sweep_count
        fractions[surrogate] = float(completed - sum(fractions.values()))
        if completed == 1:
            break
    samples, chains = threads.concatenate(
        [(x.samples, x.chains) for x in groups], chains.configurations
    )
    return Draw(samples, chains, results[0][1], fractions)


@partial(releasable_jit, static_argnums=(0, 1, 2))
def _run_sweeps(
    full: ForwardPass,
    surrogate: ForwardPass | IncrementalPass | None,
    schedule: Schedule,
    variables: PyTree,
    proposal: Proposal,
    power: Array,
    key: Array,
    chain_indices: Array,
    progress: _Progress,
) -> tuple[_Progress, Array]:
    """Continue the schedule until `surrogate` is inadequate. Return the next call's key too."""
    chains, shards = progress.chains, full.shards
    next_key, key = jax.random.split(key)
    chain_indices = shards.shard_axis(chain_indices)
    evaluate_full, evaluator = full.bind(variables), bind_evaluator(surrogate or full, variables)
    is_incremental = isinstance(surrogate, IncrementalPass)
    min_acceptance = MIN_INCREMENTAL_ACCEPTANCE if is_incremental else MIN_ACCEPTANCE

    def compute_density(log_psi: Parts) -> Array:
        return (power * log_psi.fill_zeros()[0]).astype(chains.log_density.dtype)

    def run_step(state: _StepState, inputs: tuple[Array, Array]) -> tuple[_StepState, Array]:
        (old, old_masks, cache), (uniforms, is_initial) = state, inputs
        proposed, masks, correction = proposal.propose(old.configurations, old_masks, uniforms[1:])
        proposed = _select_candidates(~is_initial, proposed, old.configurations)
        density = compute_density(evaluator.evaluate(cache, proposed))
        is_accepted = ~is_initial & (uniforms[0] < jnp.exp(density - old.log_density) * correction)
        accepted = _select_candidates(is_accepted[:, None], proposed, old.configurations)
        new = Chains(
            accepted.configurations,
            jnp.where(is_accepted | is_initial, density, old.log_density),
            old.accepted_counts + is_accepted,
        )
        masks = jax.tree.map(partial(jnp.where, is_accepted), masks, old_masks)
        return _StepState(new, masks, evaluator.update_cache(cache, accepted)), density

    def draw_uniforms(sweep_index: Array | np.int32, chain_index: Array) -> Array:
        chain_key = jax.random.fold_in(jax.random.fold_in(key, sweep_index), chain_index)
        return jax.random.uniform(chain_key, (schedule.sweep_size + 1, _UNIFORM_COUNT))

    def run_steps(start: Chains, uniforms: Array) -> tuple[Chains, Array]:
        """Return the final chains, and the density that each step evaluated."""
        # Step 0 evaluates p̃ at the start. One copy of the code then gives all values of p̃.
        steps = jnp.arange(0 if surrogate else 1, schedule.sweep_size + 1)
        cache = evaluator.build_cache(start.configurations)
        initial = _StepState(start, proposal.compute_masks(start.configurations), cache)
        end, densities = jax.lax.scan(run_step, initial, (uniforms[-len(steps) :], steps == 0))
        return end.chains, densities

    def skip_steps(start: Chains, uniforms: Array) -> tuple[Chains, Array]:
        return start, jnp.zeros_like(uniforms[:, 0], start.log_density.dtype)

    def run_corrected_steps(
        start: Chains, uniforms: Array, is_skipped: Array
    ) -> tuple[Chains, Array]:
        """Also return whether the surrogate was adequate. If `is_skipped`, only p is evaluated."""
        end, densities = jax.lax.cond(is_skipped, skip_steps, run_steps, start, uniforms)
        exact = compute_density(evaluate_full(end.configurations))
        log_ratio = (exact - end.log_density) - (start.log_density - densities[0])
        acceptance = jnp.where(is_skipped, 1, jnp.exp(jnp.minimum(log_ratio, 0)))
        is_accepted = uniforms[0, 0] < acceptance  # Step 0 has not used these.
        # The correction cannot reveal configurations that an overflow makes unreachable.
        is_adequate = jnp.isfinite(densities).all() & (acceptance.mean() >= min_acceptance)
        end = end._replace(log_density=exact)
        return _select_chains(is_accepted & is_adequate, end, start), is_adequate

    def run_sweep(state: _LoopState) -> _LoopState:
        (start, samples, index), is_skipped, is_adequate = state
        uniforms = jax.vmap(draw_uniforms, (None, 0), -1)(index, chain_indices)
        if surrogate:
            end, is_adequate = run_corrected_steps(start, uniforms, is_skipped)
        else:
            end, _ = run_steps(start, uniforms)
        slot = jnp.maximum(index - schedule.discard_count, 0)
        samples = jax.lax.dynamic_update_index_in_dim(samples, end.configurations, slot, 1)
        progress = _Progress(end, samples, index + (is_adequate & ~is_skipped))
        return _LoopState(progress, jnp.array(False), is_adequate)

    def is_running(state: _LoopState) -> Array:
        return state.is_adequate & (state.progress.sweep_index < schedule.sweep_count)

    if progress.samples is None:
        empty = chains.configurations[:, None].repeat(schedule.chain_length, 1)
        progress = progress._replace(samples=empty)
    if not surrogate:  # Otherwise a skipped sweep does this, without another copy of the model.
        density = compute_density(evaluate_full(chains.configurations))
        progress = progress._replace(chains=chains._replace(log_density=density))
    initial = _LoopState(progress, jnp.array(bool(surrogate)), jnp.array(True))
    chains, samples, index = jax.lax.while_loop(is_running, run_sweep, initial).progress
    chains, samples = shards.shard_axis((chains, samples))
    return _Progress(chains, samples, index), shards.replicate(next_key)


def _select_candidates(mask: Array, candidates: Candidates, parents: Array) -> Candidates:
    """Undo the changes where `mask` is false."""
    return candidates._replace(
        configurations=jnp.where(mask, candidates.configurations, parents),
        new=jnp.where(mask, candidates.new, candidates.old),
    )


def _select_chains(mask: Array, new: Chains, old: Chains) -> Chains:
    return Chains(
        configurations=jnp.where(mask[:, None], new.configurations, old.configurations),
        log_density=jnp.where(mask, new.log_density, old.log_density),
        accepted_counts=jnp.where(mask, new.accepted_counts, old.accepted_counts),
    )

"""Reads what the fast forward passes need from a NetKet state, or finds that they do not apply."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil, inf, prod
from typing import NamedTuple

import jax
import netket as nk
import numpy as np
from jax import Array
from jax.sharding import Sharding

from netket_otf_sr._forward.construction import ForwardRequest
from netket_otf_sr._forward.incremental import IncrementalPass, get_batch_pass
from netket_otf_sr._forward.local_values import list_checked_passes
from netket_otf_sr._forward.passes import ForwardPass
from netket_otf_sr._forward.plan import ForwardPlan, get_forward_plan
from netket_otf_sr._forward.proposals import ExchangeProposal, LocalProposal, Proposal
from netket_otf_sr._forward.sampling import estimate_sweep_bytes, list_surrogates
from netket_otf_sr._incremental.changes import Space
from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._netket.config import commit_arrays, get_layout, resolve_request
from netket_otf_sr._netket.internals import MCStateAdapter, get_apply_function
from netket_otf_sr._plan.request import Request
from netket_otf_sr._tracing.internals import is_compiling, is_concrete

_UNIFORM_SPACES = (
    *(nk.hilbert.Spin, nk.hilbert.Qubit),
    *(nk.hilbert.Fock, nk.hilbert.SpinOrbitalFermions),
)
"""All their sites have the same values. A subclass may define its own way to change one."""
MAX_LOCAL_SIZE = 32
"""The most states per site of an incremental pass, whose code is unrolled over them. Heuristic."""
MAX_EXCHANGED_SIZE = 1024
"""The most states per site of an exchange proposal, which tests for each. Heuristic."""
MIN_SWEEP_SECONDS = 1.5e-4
"""NetKet runs a sweep of the local rule whose model has a shorter estimated time. On two AVX2
cores NetKet's sampler was the faster at 5e-5, and ours at 4e-4."""
MIN_SWEEP_BYTES = 2**24
"""A sweep's random numbers may take this much under any `memory_limit`."""
MIN_CONNECTED_SECONDS = 6e-3
"""NetKet computes local values whose forward passes have a shorter estimated time. On two AVX2
cores its packed kernel was the faster at 3e-3, and as fast at 1e-2."""


class ForwardOptions(NamedTuple):
    precision: str
    memory_limit: float | None
    hardware: HardwareProfile | None


class PlannedModel(NamedTuple):
    plan: ForwardPlan
    variables: PyTree
    replicated: Sharding | None
    """The sharding of `variables`."""


def plan_sampling(vstate: MCStateAdapter) -> tuple[PlannedModel, Proposal] | None:
    """Return None if NetKet must draw the samples."""
    if (proposal := _create_proposal(vstate.sampler)) is None:
        return None
    model = _plan_model(vstate, vstate.sampler_state.σ, is_sampling=True)
    if isinstance(proposal, LocalProposal) and _is_too_small(
        vstate, model, vstate.sampler.sweep_size, MIN_SWEEP_SECONDS
    ):
        return None
    if model is None:
        return None
    request, sampler = model.plan.request, vstate.sampler
    sweep_bytes = estimate_sweep_bytes(sampler.sweep_size, sampler.n_chains // request.part_count)
    if sweep_bytes > max(request.memory_limit // 4, MIN_SWEEP_BYTES):
        return None
    return model, commit_arrays(proposal, model.replicated)


def plan_local_values(vstate: MCStateAdapter, connection_count: float = inf) -> PlannedModel | None:
    """Return None if NetKet must compute local values with `connection_count` terms each."""
    model = _plan_model(vstate, vstate.samples, is_sampling=False)
    return None if _is_too_small(vstate, model, connection_count, MIN_CONNECTED_SECONDS) else model


def describe_forward(vstate: MCStateAdapter) -> dict[str, str]:
    """Return a line on each use of the forward pass."""
    fallback = "NetKet's: the model is tiny, mutable, or not proved to keep samples independent"
    lines = dict.fromkeys(("sampling", "local values"), fallback)
    if _create_proposal(vstate.sampler) is None:
        lines["sampling"] = "NetKet's, for this sampler"
    elif sampling := plan_sampling(vstate):
        plan = sampling[0].plan
        surrogates = list_surrogates(plan, vstate.sampler.sweep_size)
        lines["sampling"] = _describe_pass(plan, surrogates, "corrected after each sweep")
    if not isinstance(vstate.hilbert, nk.hilbert.DiscreteHilbert):
        lines["local values"] = "NetKet's, for this Hilbert space"
    elif model := plan_local_values(vstate):
        lines["local values"] = _describe_pass(
            model.plan, list_checked_passes(model.plan), "checked at each step"
        )
        if _is_too_small(vstate, model, 1, MIN_CONNECTED_SECONDS):
            count = ceil(MIN_CONNECTED_SECONDS / model.plan.seconds)
            lines["local values"] += f"; NetKet's if max_conn_size is under {count:,}"
    return lines


def summarize_passes(
    fractions: Mapping[ForwardPass | IncrementalPass | None, float],
) -> dict[str, float]:
    """Convert the fraction of the work that each cheap pass did to the entries of the log."""
    pairs = [(forward, x) for forward, x in fractions.items() if forward]
    return {
        "single_fraction": sum((x for key, x in pairs if get_batch_pass(key).single_nodes), 0.0),
        "incremental_fraction": sum(
            (x for key, x in pairs if isinstance(key, IncrementalPass)), 0.0
        ),
    }


def _describe_pass(
    plan: ForwardPlan, cheap_passes: Sequence[ForwardPass | IncrementalPass], safeguard: str
) -> str:
    forward = cheap_passes[0] if cheap_passes else plan.full
    batch, is_incremental = get_batch_pass(forward), isinstance(forward, IncrementalPass)
    text = "single precision" if batch.single_nodes else "the model's precision"
    text = f"incremental, with the rest in {text}" if is_incremental else text
    text += f", {safeguard}" if cheap_passes else ""
    text += f", in chunks of {batch.chunk_size:,}"
    text += f" on {plan.threads.count} threads" if plan.threads.count > 1 else ""
    is_skipped = plan.incremental and not is_incremental
    return f"{text} ({'too little work for updates' if is_skipped else plan.incremental_reason})"


def _is_too_small(
    vstate: MCStateAdapter, model: PlannedModel | None, pass_count: float, min_seconds: float
) -> bool:
    """Whether fixed costs outweigh the gain. NetKet would ignore an explicit `memory_limit`."""
    if model is None or vstate.options.memory_limit is not None:
        return False
    return model.plan.seconds * pass_count < min_seconds


def _plan_model(
    vstate: MCStateAdapter, configurations: Array, is_sampling: bool
) -> PlannedModel | None:
    variables, options = vstate.variables, vstate.options
    if vstate.mutable is not False or not is_concrete((variables, configurations)):
        return None
    if is_compiling():  # The checks read results on the host.
        return None
    shards, replicated = get_layout(getattr(configurations, "sharding", None), configurations.shape)
    limits = Request(memory_limit=options.memory_limit, hardware=options.hardware)
    limits = resolve_request(limits, shards, replicated)
    request = ForwardRequest(
        allows_single=options.precision == "auto",
        is_sampling=is_sampling,
        space=_create_space(vstate.hilbert),
        max_chunk_size=vstate.chunk_size,
        memory_limit=limits.memory_limit,
        hardware=limits.hardware,
        shards=shards,
    )
    *batch_shape, site_count = configurations.shape
    batch = jax.ShapeDtypeStruct((prod(batch_shape), site_count), configurations.dtype)
    plan = get_forward_plan(get_apply_function(vstate), variables, batch, request)
    return PlannedModel(plan, commit_arrays(variables, replicated), replicated) if plan else None


def _create_proposal(sampler: nk.sampler.Sampler) -> Proposal | None:
    """Match exact types, since a subclass may adapt, call the model or not be reversible."""
    if type(sampler) is not nk.sampler.MetropolisSampler:
        return None
    rule, hilbert, rules = sampler.rule, sampler.hilbert, nk.sampler.rules
    if not isinstance(hilbert, nk.hilbert.DiscreteHilbert):
        return None
    is_exchange = type(rule) in (rules.ExchangeRule, rules.FermionHopRule) and len(rule.clusters)
    if is_exchange and hilbert.is_finite and 1 < max(hilbert.shape) <= MAX_EXCHANGED_SIZE:
        sites = [0] if _is_uniform(hilbert) else range(hilbert.size)
        states = np.unique(np.concatenate([hilbert.states_at_index(k) for k in sites]))
        pairs = np.asarray(rule.clusters)[:, :2] % hilbert.size
        weights = np.ones(len(pairs)) if rule.probabilities is None else rule.probabilities
        arguments = states.astype(sampler.dtype), hilbert.size, pairs, np.asarray(weights, float)
        return ExchangeProposal.from_pairs(*arguments)
    if type(rule) is rules.LocalRule and _is_uniform(hilbert):
        return LocalProposal._make([np.asarray(hilbert.local_states).astype(sampler.dtype)])
    return None


def _is_uniform(hilbert: nk.hilbert.AbstractHilbert) -> bool:
    return type(hilbert) in _UNIFORM_SPACES and hilbert.is_finite and hilbert.local_size > 1


def _create_space(hilbert: nk.hilbert.AbstractHilbert) -> Space | None:
    if not _is_uniform(hilbert) or hilbert.local_size > MAX_LOCAL_SIZE:
        return None
    states = tuple(np.asarray(hilbert.local_states).tolist())
    return Space(hilbert.size, states, hilbert, partial(_draw_configurations, hilbert))


def _draw_configurations(hilbert: nk.hilbert.AbstractHilbert, count: int) -> np.ndarray:
    return np.asarray(hilbert.random_state(jax.random.key(0), count))

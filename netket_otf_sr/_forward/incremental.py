"""The incremental pass: a model's structures are updated, and the rest is evaluated in full."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._forward.complex_parts import Parts
from netket_otf_sr._forward.passes import ForwardPass
from netket_otf_sr._incremental.changes import Change
from netket_otf_sr._incremental.structure import BoundModel, Model, Structure
from netket_otf_sr._linalg.shards import Shards
from netket_otf_sr._linalg.types import PyTree

CACHE_COPY_COUNT = 3
"""The copies of a cache that may exist at once, while it is built or updated."""


@dataclass(frozen=True, eq=False)
class IncrementalPass:
    """It is a static argument of the programs that use it."""

    model: Model
    structures: Sequence[Structure]
    rest: ForwardPass
    """Its batch is the structures' outputs, and then the configurations."""

    @property
    def cache_bytes(self) -> int:
        """Per configuration."""
        return sum(structure.cache_bytes for structure in self.structures)


class Candidates(NamedTuple):
    """A batch of configurations that each differ from a parent at a few sites."""

    configurations: Array
    parents: Array | None
    """Each one's parent, as an index within its shard. With None, it has the parent's index."""
    sites: Array
    """The changed sites, of shape (batch, size)."""
    old: Array
    """The parent's values there."""
    new: Array


class Evaluator(NamedTuple):
    """Evaluates log ψ near a batch of parents. A full pass has no cache."""

    build_cache: Callable[[Array], PyTree]
    """From the parents, of shape (batch, sites)."""
    evaluate: Callable[[PyTree, Candidates], Parts]
    update_cache: Callable[[PyTree, Candidates], PyTree]
    """Returns the cache of the candidates, which are one per parent."""


def get_batch_pass(forward: ForwardPass | IncrementalPass) -> ForwardPass:
    """Return the pass that gives log ψ, and so has its dtype, chunk size and shards."""
    return forward.rest if isinstance(forward, IncrementalPass) else forward


def bind_evaluator(forward: ForwardPass | IncrementalPass, variables: PyTree) -> Evaluator:
    """Compute the values that depend on `variables` alone. Call it outside any loop."""
    evaluate_batch = get_batch_pass(forward).bind(variables)
    if isinstance(forward, ForwardPass):
        return Evaluator(lambda _: (), lambda _, x: evaluate_batch(x.configurations), lambda *_: ())
    bound, space, shards = (
        BoundModel(forward.model, variables),
        forward.model.space,
        forward.rest.shards,
    )
    kernels = [structure.bind(bound) for structure in forward.structures]

    def get_change(x: Candidates) -> Change:
        return Change(x.sites.astype(np.int32), space.get_indices(x.old), space.get_indices(x.new))

    def build_cache(parent: Array) -> PyTree:
        return [kernel.build(parent) for kernel in kernels]

    def update_cache(cache: PyTree, x: Candidates) -> PyTree:
        return [kernel.update(y, get_change(x)) for kernel, y in zip(kernels, cache, strict=True)]

    def compute_outputs(cache: PyTree, x: Candidates) -> list[Array]:
        parent = () if x.parents is None else (x.parents,)
        pairs = zip(kernels, cache, strict=True)
        return [z for kernel, y in pairs for z in kernel.evaluate(y, parent, get_change(x))]

    def evaluate(cache: PyTree, x: Candidates) -> Parts:
        compute = jax.vmap(compute_outputs, (0 if x.parents is None else None, 0))
        outputs = _map_shards(shards, compute, cache, x)
        # The rest of the model could hide a NaN, as `where(y > 0, y, 0)` does.
        is_invalid = reduce(or_, (jnp.isnan(y).reshape(len(y), -1).any(1) for y in outputs))
        real, imag = evaluate_batch(*outputs, x.configurations).fill_zeros()
        return Parts(jnp.where(is_invalid, jnp.nan, real), imag)

    map_rows = partial(_map_shards, shards)
    return Evaluator(
        partial(map_rows, jax.vmap(build_cache)),
        evaluate,
        partial(map_rows, jax.vmap(update_cache)),
    )


def _map_shards(shards: Shards, function: Callable[..., PyTree], *data: PyTree) -> PyTree:
    return function(*data) if shards.count == 1 else shards.map(function, *data)

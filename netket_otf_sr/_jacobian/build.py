"""Evaluates the Jacobian for one set of parameters and samples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array

from netket_otf_sr._jacobian.blocks import Source
from netket_otf_sr._jacobian.blocks.general import General
from netket_otf_sr._jacobian.coordinates import Coordinates
from netket_otf_sr._jacobian.fast_path import FastPath, Recomputed
from netket_otf_sr._jacobian.jacobian import Jacobian
from netket_otf_sr._jacobian.model import Inputs, OutputStructure
from netket_otf_sr._linalg.chunks import Chunks
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._linalg.vector import Vector
from netket_otf_sr._tracing.cache import releasable_jit


@dataclass(frozen=True, eq=False)
class JacobianConfig:
    """Everything about a Jacobian that is fixed at compile time."""

    model: Callable[[Vector, PyTree, Array], Array]
    mode: OutputStructure
    fast: FastPath | None
    """Computes the factored and stored blocks. None if there are none."""
    general: tuple[int, ...]
    """The indices of the leaves that take the general path."""
    separable: bool
    """Whether the model gives the same derivatives for a sample alone as in a batch."""
    n_samples: int
    chunks: Chunks
    """The chunking of the samples in a product."""
    backward_chunks: Chunks
    """Their chunking in the fast path's backward pass."""
    row_chunks: Chunks
    """Their chunking when rows are formed."""
    held: bool = True
    """Whether the fast path's blocks are kept, or recomputed for each chunk of each product."""

    @property
    def is_one_chunk(self) -> bool:
        """Whether a product takes all samples at once."""
        return self.chunks.count_chunks(self.n_samples) == 1

    def get_coordinates(self, parameters: Vector) -> Coordinates:
        order = [k for block in self.fast.per_sample for k in block.leaves] if self.fast else []
        return Coordinates.from_parameters((*order, *self.general), parameters)


@partial(releasable_jit, static_argnames="config")
def build_jacobian(config: JacobianConfig, inputs: Inputs) -> Jacobian:
    """Evaluate the Jacobian at `inputs`, with the dtype of `inputs.weights`."""
    parameters, state, samples, weights = inputs = inputs.flat()
    sources: list[Source] = []
    if config.fast is not None:
        fast = Recomputed(config.fast, config.backward_chunks, parameters, state, samples)
        sources += fast.blocks(weights.dtype) if config.held else [fast]
    if config.general:
        batches = None if config.separable else config.chunks
        static = config.general, config.model, config.mode.cotangents, batches
        general = General(*static, inputs, (samples, jnp.arange(len(samples))))
        sources.append(general.cache_activations() if config.is_one_chunk else general)
    layout = config.get_coordinates(parameters), config.mode, config.chunks, config.row_chunks
    return Jacobian(sources, weights, weights[:0], *layout).with_means()

"""Layers whose rows are sums of so few a ⊗ δ that ĴĴᴴ is cheapest as (AAᴴ)∘(δδᴴ)."""

from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from netket_otf_sr._jacobian.blocks import Block
from netket_otf_sr._jacobian.blocks.factored import Factored
from netket_otf_sr._jacobian.blocks.linear_map import Rearrangement
from netket_otf_sr._jacobian.jacobian import Jacobian
from netket_otf_sr._linalg.chunks import Index
from netket_otf_sr._linalg.shards import Shards
from netket_otf_sr._linalg.split_complex import SplitComplex, concatenate, inner, stack
from netket_otf_sr._linalg.triangle import fori_loop

ELEMENTWISE_COST_IN_FMA = 80
"""What an entry of an elementwise product costs on a CPU, in the multiply-adds of a GEMM."""


class OuterFactors(struct.PyTreeNode):
    """A layer's factors, with the sample weights and the columns' scale multiplied in."""

    inputs: SplitComplex
    """(samples, positions, fan_in)"""
    deltas: SplitComplex
    """(samples, cotangents, positions, fan_out)"""
    has_real_weights: bool = struct.field(pytree_node=False)


def extract_factors(
    jacobian: Jacobian,
    select: Callable[[Jacobian], list[Factored]],
    cotangent_indices: range,
    scale: Array,
) -> list[OuterFactors]:
    """Return, for all samples, the factors of the blocks that `select` takes from a chunk."""

    def extract(chunk: Jacobian, block: Factored) -> OuterFactors:
        ((inputs, deltas),) = block.data
        by_input, by_output = _fit_rank_one(chunk, block, scale.astype(chunk.weights.dtype))
        a = inputs[:, 0].map(lambda x: x * jnp.sqrt(chunk.weights)[:, None, None] * by_input)
        d = stack([deltas[c][:, 0] for c in cotangent_indices], 1).map(lambda x: x * by_output)
        return OuterFactors(a, d, not jnp.iscomplexobj(chunk.get_leaf_specs(block)[0]))

    return jacobian.map(lambda chunk: [extract(chunk, x) for x in select(chunk)], jacobian.chunks)


def get_layer_shape(block: Block) -> tuple[int, int, int] | None:
    """Return (positions, fan_in, fan_out), if the block is one untransformed matrix."""
    if not (isinstance(block, Factored) and isinstance(block.matrices, Rearrangement)):
        return None
    (_, heads, positions, fan_in), (*_, fan_out) = (
        jax.tree.leaves(x)[0].shape for x in block.data[0]
    )
    return (positions, fan_in, fan_out) if heads == 1 else None


def count_fma(block: Factored) -> int:
    """Count the GEMMs' real multiply-adds per entry of the Gram matrix."""
    ((inputs, deltas),) = block.data
    widths = [
        sum(prod(x.shape[1:]) for x in planes) * len(planes)
        for planes in map(jax.tree.leaves, (inputs, *deltas))
    ]
    return jax.tree.leaves(inputs)[0].shape[2] * (widths[0] + max(widths[1:]))


def multiply_factors(shards: Shards, left: OuterFactors, right: OuterFactors) -> SplitComplex:
    """Return one tile of ĴĴᴴ, indexed by (shard, cotangent, sample) on both sides."""
    width, cotangent_indices, positions, _ = jax.tree.leaves(left.deltas)[0].shape

    def get_position(x: OuterFactors, t: Index) -> tuple[SplitComplex, SplitComplex]:
        deltas = x.deltas[:, :, t].map(lambda d: shards.split_shard_axis(d).swapaxes(1, 2))
        return x.inputs[:, t].map(shards.split_shard_axis), deltas

    def multiply_positions(k: Index) -> SplitComplex:
        def product(a_j: SplitComplex, d_j: SplitComplex) -> SplitComplex:
            return _inner(a_i, a_j)[:, None, :, :, None] * _inner(d_i, d_j)

        a_i, d_i = get_position(left, k // positions)
        a, d = get_position(right, k % positions)
        result = product(a, d)
        if left.has_real_weights and a.im is not None:
            # The rows are Re(a ⊗ δ), and Re x · Re y = Re(x ȳ + x y) / 2.
            result = (result + product(a.conj(), d.conj())).map(lambda x: x / 2)
        return shards.shard_axis(result.map(lambda x: x.reshape(cotangent_indices * width, -1)))

    return fori_loop(
        1, positions**2, lambda k, tile: tile + multiply_positions(k), multiply_positions(0)
    )


def _inner(a: SplitComplex, b: SplitComplex) -> SplitComplex:
    """Return a·bᴴ. For a short contraction, two GEMMs over both planes are faster than four."""
    if len(jax.tree.leaves((a, b))) < 4:
        return inner(a, b)
    return inner(
        concatenate([a.real, SplitComplex(a.im)], -1), concatenate([b, b.times_minus_i()], -1)
    )


def _fit_rank_one(jacobian: Jacobian, block: Factored, scale: Array) -> tuple[ArrayLike, ArrayLike]:
    """Fit the block's `scale` by a factor per input times one per output, in logarithms."""
    if scale.ndim == 0:
        return 1, 1
    logs = jacobian.coordinates.get_planes(jnp.log(scale), block.leaves)
    planes = jax.tree.leaves(block.matrices.jvp(logs, jacobian.get_leaf_specs(block)))
    matrix = jnp.concatenate(planes).mean(0).astype(scale.dtype)
    return jnp.exp(matrix.mean(1)), jnp.exp(matrix.mean(0) - matrix.mean())

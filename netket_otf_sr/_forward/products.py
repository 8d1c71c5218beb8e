"""Dense layers and convolutions as GEMMs, on arrays whose last axis is the batch.

The barriers keep XLA from merging a transposition into a GEMM, which then takes a slower kernel,
and from merging axes in the loop that computes an operand, which it then does not vectorize.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier

from netket_otf_sr._forward.small_matrices import multiply_matrices
from netket_otf_sr._tracing.graph import Node
from netket_otf_sr._tracing.rewrites import list_padding, slice_windows


def bind_weights(node: Node, side: int, weights: Array) -> Callable[[Array], Array] | None:
    """Return a product as a function of its batched operand, or None if no rule covers it.

    Args:
        node: A `dot_general` or a convolution, of one sample.
        side: The index of the operand `weights`, which has no batch axis.
        weights: In the dtype of the result.
    """
    if node.name == "dot_general":
        matrices = _arrange_axes(node, side, weights[..., None], "gfcb")[..., 0]
        return partial(_apply_dense, node, 1 - side, optimization_barrier(matrices))
    if side == 0 or node.params["batch_group_count"] != 1:
        return None
    output_axis, input_axis, *window_axes = node.params["dimension_numbers"].rhs_spec
    kernel = weights.transpose(output_axis, *window_axes, input_axis)
    kernel = kernel.reshape(node.params["feature_group_count"], -1, *kernel.shape[1:])
    return partial(_apply_convolution, node, optimization_barrier(kernel))


def multiply_batches(node: Node, x: Array, y: Array) -> Array:
    """Evaluate a `dot_general` of two batched operands, with the axes of each kind merged."""
    return multiply_matrices(_arrange_axes(node, 0, x, "cgfb"), _arrange_axes(node, 1, y, "cgfb"))


def _apply_dense(node: Node, side: int, matrices: Array, x: Array) -> Array:
    x = _arrange_axes(node, side, x, "gcfb")
    product = _multiply_groups(node, matrices, x).reshape(*matrices.shape[:2], *x.shape[2:])
    return product if side else product.swapaxes(1, 2)


def _apply_convolution(node: Node, kernel: Array, x: Array) -> Array:
    """`kernel` has the shape (groups, fan_out, *window, fan_in)."""
    (sample_axis, feature_axis, *space_axes), _, order = node.params["dimension_numbers"]
    x = x.transpose(feature_axis, sample_axis, *space_axes, x.ndim - 1)
    padding = [(0, 0, 0), (0, 0, 0), *list_padding(node), (0, 0, 0)]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), padding)
    x, window = x.reshape(len(kernel), -1, *x.shape[1:]), kernel.shape[2:-1]
    for k in reversed(range(len(window))):
        axis = x.ndim - 1 - len(window) + k
        x = jnp.stack(slice_windows(node, k, window[k], optimization_barrier(x), axis), 1)
    y = _multiply_groups(node, jax.lax.collapse(kernel, 2), x)
    y = y.reshape(-1, *x.shape[-len(window) - 2 :])
    return jnp.moveaxis(y, range(y.ndim - 1), (order[1], order[0], *order[2:]))


def _multiply_groups(node: Node, matrices: Array, x: Array) -> Array:
    """Multiply the shape (groups, m, k) by one that merges to (groups, k, n)."""
    x = optimization_barrier(x).reshape(len(matrices), matrices.shape[2], -1)
    return jnp.matmul(matrices, x, precision=node.params["precision"])


def _arrange_axes(node: Node, side: int, x: Array, order: str) -> Array:
    """Merge the contracted, group, free and batch axes of an operand into one each, in `order`."""
    contracted, grouped = (axes[side] for axes in node.params["dimension_numbers"])
    free = [k for k in range(x.ndim - 1) if k not in (*contracted, *grouped)]
    axes: dict[str, Sequence[int]] = {"c": contracted, "g": grouped, "f": free, "b": [x.ndim - 1]}
    sizes = [prod(x.shape[k] for k in axes[label]) for label in order]
    return x.transpose([k for label in order for k in axes[label]]).reshape(sizes)

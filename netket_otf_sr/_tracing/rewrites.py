"""Equivalent replacements for primitives that have no layer rule, or that XLA runs slowly."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from operator import sub
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import FftType

from netket_otf_sr._tracing.graph import Apply, Graph, Node

T = TypeVar("T")

MAX_DFT_LENGTH = 1024
"""The most points per axis for which an FFT becomes a matrix product. Heuristic."""
MAX_JOINT_DFT_SIZE = 64
"""The most points for which one product over all axes replaces one per axis. On two AVX2 cores,
a GCNN on 16 sites took 1.2 times as long with one per axis."""
MAX_UNROLLED_SOLVE_ORDER = 8
"""The most rows of a triangular solve that is unrolled. On two AVX2 cores, the gradients of
determinants took 1.4 times as long without it at order 5, and 1.1 times at order 8."""


def call_rewritten(function: Callable[..., T], *arguments: object) -> T:
    """Return `function(*arguments)`, evaluated with the replacements in `_REWRITES`."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _evaluate(Graph.from_jaxpr(jaxpr), *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def needs_rewrites(graph: Graph) -> bool:
    return any(node.name in ("fft", "conv_general_dilated") for node in graph.walk())


def has_small_solves(graph: Graph) -> bool:
    """Whether `graph` has an LU factorization whose derivative's solves can be unrolled."""
    return any(
        (node.name == "lu" and graph.types[node.inputs[0]].shape[-1] <= MAX_UNROLLED_SOLVE_ORDER)
        or any(map(has_small_solves, node.get_bodies()))
        for node in graph.nodes
    )


def has_convolution(graph: Graph) -> bool:
    """Whether `graph` has a convolution, even in a body such as `cond`'s that is not rewritten."""
    return any(
        node.name == "conv_general_dilated" or any(map(has_convolution, node.get_bodies()))
        for node in graph.nodes
    )


def _evaluate(graph: Graph, *arguments: Array) -> list[Array]:
    return graph.evaluate(arguments, graph.outputs, apply=apply_rewritten)


def call_without_ffts(function: Callable[..., Array], *arguments: object) -> Array:
    """Return `function(*arguments)`, evaluated with the replacement of the FFT alone."""

    def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        return _rewrite_fft(node, operands) if node.name == "fft" else node.apply(operands)

    graph = Graph.trace(function, *arguments)
    return graph.evaluate(jax.tree.leaves(arguments), graph.outputs, apply=apply)[0]


def apply_rewritten(node: Node, arguments: Sequence[Array]) -> Sequence[Array]:
    """Evaluate `node`, or its replacement if it has one."""
    return _REWRITES.get(node.name, Node.apply)(node, arguments)


def list_padding(convolution: Node) -> list[tuple[int, int, int]]:
    """Return the configuration of `jax.lax.pad` for each spatial axis of the input."""
    pairs = zip(convolution.params["padding"], convolution.params["lhs_dilation"], strict=True)
    return [(low, high, step - 1) for (low, high), step in pairs]


def slice_windows(convolution: Node, index: int, width: int, x: Array, axis: int) -> list[Array]:
    """Return what each of the kernel's `width` taps reads, along spatial dimension `index`.

    That dimension is `axis` of the padded input `x`.
    """
    stride, dilation = (convolution.params[k][index] for k in ("window_strides", "rhs_dilation"))
    span = x.shape[axis] - (width - 1) * dilation
    starts = range(0, width * dilation, dilation)
    return [jax.lax.slice_in_dim(x, start, start + span, stride, axis) for start in starts]


def _rewrite_fft(node: Node, arguments: Sequence[Array]) -> Sequence[Array]:
    """Multiply by the DFT matrix along each axis.

    XLA's FFT blocks a thread of its pool until the others have done its work, so as many concurrent
    FFTs as there are cores deadlock. Two backward passes on two cores are enough.
    """
    (x,), kind, lengths = arguments, node.params["fft_type"], node.params["fft_lengths"]
    if max(lengths) > MAX_DFT_LENGTH:
        return node.apply(arguments)
    dtype = jnp.promote_types(x.dtype, jnp.complex64)
    if kind in (FftType.FFT, FftType.IFFT) and prod(lengths) <= MAX_JOINT_DFT_SIZE:
        transform = np.fft.fftn if kind == FftType.FFT else np.fft.ifftn
        joint = transform(np.eye(prod(lengths)).reshape(-1, *lengths), axes=range(-len(lengths), 0))
        joint = joint.reshape(len(joint), -1).astype(dtype)
        flat = x.reshape(-1, len(joint))
        return [jnp.dot(flat, joint, precision="highest").reshape(x.shape)]
    for axis, n in enumerate(lengths, -len(lengths)):
        basis = np.eye(x.shape[axis])
        matrix: np.ndarray
        if axis == -1 and kind == FftType.RFFT:
            matrix = np.fft.rfft(basis)
        elif axis == -1 and kind == FftType.IRFFT:
            matrix = np.fft.irfft(basis, n) - 1j * np.fft.irfft(1j * basis, n)
        else:
            matrix = (np.fft.fft if kind in (FftType.FFT, FftType.RFFT) else np.fft.ifft)(basis)
        x = jnp.tensordot(x, matrix.astype(dtype), (axis, 0), precision="highest")
        x = jnp.moveaxis(x, -1, axis)
    return [x.real if kind == FftType.IRFFT else x]


def _rewrite_convolution(node: Node, arguments: Sequence[Array]) -> Sequence[Array]:
    """Multiply the input's patches by the kernel.

    XLA's double-precision and complex convolutions run at a twentieth of the GEMM rate, and
    their per-sample gradients far slower still.
    """
    params = node.params
    dtype = params["preferred_element_type"] or arguments[0].dtype
    if params["batch_group_count"] != 1:
        return node.apply(arguments)
    data_order, kernel_order, output_order = params["dimension_numbers"]
    # Transpose the data to (batch, *space, features) and the kernel to (*window, in, out).
    x = arguments[0].transpose(data_order[0], *data_order[2:], data_order[1]).astype(dtype)
    kernel = arguments[1].transpose(*kernel_order[2:], kernel_order[1], kernel_order[0])
    padding = [(0, 0, 0), *list_padding(node), (0, 0, 0)]
    # Without the barrier, XLA fuses the producer of x into each slice of the window.
    x = jax.lax.optimization_barrier(jax.lax.pad(x, jnp.zeros((), dtype), padding))
    for k, width in enumerate(kernel.shape[:-2]):
        x = jnp.stack(slice_windows(node, k, width, x, k + 1), -2)
    groups, (fan_in, fan_out) = params["feature_group_count"], kernel.shape[-2:]
    output_shape = x.shape[: kernel.ndim - 1]
    patches = x.reshape(prod(output_shape), -1, groups, fan_in)
    kernel = kernel.reshape(-1, fan_in, groups, fan_out // groups).astype(dtype)
    product = partial(jnp.tensordot, axes=2, precision=params["precision"])
    if groups == 1:
        y = product(patches[:, :, 0], kernel[:, :, 0])
    else:
        y = jax.vmap(product, 2, 1)(patches, kernel)
    y = y.reshape(*output_shape, fan_out)
    return [jnp.moveaxis(y, range(y.ndim), (output_order[0], *output_order[2:], output_order[1]))]


def _rewrite_triangular_solve(node: Node, arguments: Sequence[Array]) -> Sequence[Array]:
    """Unroll the substitution, which takes less time than a LAPACK call per small matrix."""
    (a, b), params = arguments, node.params
    if not (params["left_side"] and 0 < (size := a.shape[-1]) <= MAX_UNROLLED_SOLVE_ORDER):
        return node.apply(arguments)
    a = a.conj() if params["conjugate_a"] else a
    a = a.mT if params["transpose_a"] else a
    rows: dict[int, Array] = {}
    for i in range(size)[:: 1 if params["lower"] != params["transpose_a"] else -1]:
        remainder = reduce(sub, (a[..., i, k, None] * x for k, x in rows.items()), b[..., i, :])
        rows[i] = remainder if params["unit_diagonal"] else remainder / a[..., i, i, None]
    return [jnp.stack([rows[i] for i in range(size)], -2)]


_REWRITES: dict[str, Apply] = {
    "fft": _rewrite_fft,
    "conv_general_dilated": _rewrite_convolution,
    "triangular_solve": _rewrite_triangular_solve,
    "custom_linear_solve": lambda node, arguments: node.apply_with_solver(_evaluate, arguments),
}

"""Evaluates a model's transformations of its weights in a form that is fast to transpose.

Every row of the Jacobian passes through that transpose.
"""

from collections.abc import Sequence
from functools import partial, reduce
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._jacobian.rules import gather_labels
from netket_otf_sr._linalg.split_complex import SplitComplex
from netket_otf_sr._tracing.graph import Graph, Node
from netket_otf_sr._tracing.internals import evaluate_eagerly

MAX_UNROLLED_TERMS = 48
"""The most gathers that a sum is unrolled into. Heuristic: it bounds the compilation time."""
MAX_PADDING_RATIO = 2
"""The largest size of an inverse index table, over that of the gather's result. Heuristic."""


def evaluate_weights(
    graph: Graph, arguments: Sequence[Array], values: Sequence[int], use_real_gemm: bool
) -> list[Array]:
    """Evaluate the values of `graph` that depend only on parameters.

    Args:
        graph: The model's graph for one sample.
        arguments: The leaves of the parameters and the model state.
        values: The ids of the values to compute.
        use_real_gemm: Whether a product with a constant complex matrix becomes a real GEMM.

    Returns:
        One array per entry of `values`.
    """
    return graph.evaluate(arguments, values, apply=partial(_apply_node, graph, use_real_gemm))


def _apply_node(
    graph: Graph, use_real_gemm: bool, node: Node, arguments: Sequence[Array]
) -> Sequence[Array]:
    if use_real_gemm and _is_constant_complex_product(graph, node):
        return [_multiply_by_real_gemm(*arguments)]
    if node.name == "gather" and (table := _invert_gather_indices(graph, node)) is not None:
        return [_apply_gather(graph, node, table, arguments[0])]
    return node.apply(arguments)


def _apply_gather(graph: Graph, node: Node, table: np.ndarray, operand: Array) -> Array:
    """Gather with a vjp that is a sum of gathers, since XLA runs a scatter serially.

    On two AVX2 cores, a GCNN's solve took 1.16 times as long without it.
    """
    shape = operand.shape

    def gather(x: Array) -> Array:
        return node.apply([x, *graph.evaluate([], node.inputs[1:])])[0]

    def transpose(_: None, y: Array) -> tuple[Array]:
        total = SplitComplex.from_array(y.ravel()).map(lambda plane: _sum_gathers(plane, table))
        return (total.to_array(shape, y.dtype),)

    linear = jax.custom_vjp(gather)
    linear.defvjp(lambda x: (gather(x), None), transpose)
    return linear(operand)


def _is_constant_complex_product(graph: Graph, node: Node) -> bool:
    if node.name != "dot_general":
        return False
    x, matrix, result = (graph.types[v] for v in (*node.inputs, *node.outputs))
    return (
        node.params["dimension_numbers"] == (((x.ndim - 1,), (0,)), ((), ()))
        and matrix.ndim == 2
        and x.dtype == matrix.dtype == result.dtype
        and jnp.issubdtype(x.dtype, jnp.complexfloating)
        and graph.is_constant(node.inputs[1])
    )


def _multiply_by_real_gemm(x: Array, matrix: Array) -> Array:
    """Compute x @ matrix as one real GEMM, which has three times the rate of a complex one.

    On two AVX2 cores, a GCNN's solve took 1.25 times as long without it.
    """
    real = jnp.block([[matrix.real, matrix.imag], [-matrix.imag, matrix.real]])
    return jax.lax.complex(*jnp.split(jnp.concatenate([x.real, x.imag], -1) @ real, 2, -1))


def _sum_gathers(x: Array, table: np.ndarray) -> Array:
    """Compute Σₖ x[table[k]], unrolled because that is several times faster than a reduction."""
    mode = "fill" if table.max() == len(x) else "promise_in_bounds"
    pieces = np.array_split(table, min(len(table), MAX_UNROLLED_TERMS))
    terms = (x.at[piece.ravel()].get(mode=mode, fill_value=0) for piece in pieces)
    sums = (t if len(t) == table.shape[1] else t.reshape(-1, table.shape[1]).sum(0) for t in terms)
    return reduce(jnp.add, sums)


def _invert_gather_indices(graph: Graph, node: Node) -> np.ndarray | None:
    """Return the flat indices of the results that copy each entry of a gather's operand.

    Returns:
        An array of shape (most copies, operand.size), padded with the result's size. None if the
        indices are not constant, or the padding would exceed `MAX_PADDING_RATIO`.
    """
    if node in _inverse_index_cache:
        return _inverse_index_cache[node]
    operand = graph.types[node.inputs[0]]
    if not jnp.issubdtype(operand.dtype, jnp.inexact) or not graph.is_constant(node.inputs[1]):
        return None

    def compute_origins() -> Array:
        entries = jnp.arange(operand.size).reshape(operand.shape)
        (indices,) = graph.evaluate([], node.inputs[1:])
        return gather_labels(node, entries, indices, node.params["slice_sizes"])

    with evaluate_eagerly():
        origin = np.asarray(jax.jit(compute_origins)()).ravel()
    copies = np.argsort(origin, kind="stable")[np.sum(origin < 0) :]
    counts = np.bincount(origin[copies], minlength=operand.size)
    table = None
    if 0 < counts.max(initial=0) * operand.size <= MAX_PADDING_RATIO * origin.size:
        table = np.full((counts.max(), operand.size), origin.size, np.int32)
        table.T[np.arange(len(table)) < counts[:, None]] = copies
    return _inverse_index_cache.setdefault(node, table)


_inverse_index_cache: WeakKeyDictionary[Node, np.ndarray | None] = WeakKeyDictionary()

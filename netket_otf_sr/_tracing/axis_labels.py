"""Which axes of an operation's operands and results correspond, as subscripts do in `einsum`.

Along axes that share a label, entry i of each result depends only on entry i of each operand, and
in the same way for every i. An axis that the operation mixes has the label None.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

from jax.lax import GatherDimensionNumbers, ScatterDimensionNumbers

from netket_otf_sr._tracing.graph import Graph, Node

Labels = list[Hashable | None]
Shapes = Sequence[tuple[int, ...]]
Params = Mapping[str, Any]
Subscripts = tuple[list[Labels], list[Labels]]
"""The labels of each operand, and of each result."""
Rule = Callable[[Params, Shapes, Shapes], Subscripts | None]
"""Maps the parameters, the operands' shapes and the results' shapes to the labels of both."""


def get_axis_labels(graph: Graph, node: Node) -> Subscripts | None:
    """Return the labels of `node`'s operands and results, or None if no rule covers it."""
    if node.name not in _RULES:
        return None
    shapes = ([graph.types[v].shape for v in side] for side in (node.inputs, node.outputs))
    return _RULES[node.name](node.params, *shapes)


def _label_axes(shape: tuple[int, ...], mixed_axes: Container[int]) -> Labels:
    return [None if k in mixed_axes else k for k in range(len(shape))]


def _label_aligned(get_mixed_axes: Callable[[Params, Shapes], Iterable[int]]) -> Rule:
    """For an operation whose arrays all list their axes in the same order."""

    def rule(params: Params, operands: Shapes, results: Shapes) -> Subscripts:
        mixed = set(get_mixed_axes(params, [*operands, *results]))
        return [_label_axes(x, mixed) for x in operands], [_label_axes(x, mixed) for x in results]

    return rule


def _get_resized_axes(_: Params, shapes: Shapes) -> list[int]:
    sizes = zip(*(shape for shape in shapes if shape), strict=True)
    return [axis for axis, along_axis in enumerate(sizes) if len(set(along_axis)) > 1]


def _get_trailing_axes(shapes: Shapes, count: int) -> range:
    return range(len(shapes[0]) - count, max(map(len, shapes)))


def _label_reduction(name: str) -> Rule:
    """For an operation that removes the axes listed in its parameter `name`."""

    def rule(params: Params, operands: Shapes, results: Shapes) -> Subscripts:
        axes = params[name] if isinstance(params[name], tuple) else (params[name],)
        labels = _label_axes(operands[0], axes)
        return [labels], [[k for k in labels if k is not None]] * len(results)

    return rule


def _label_stack(params: Params, operands: Shapes, results: Shapes) -> Subscripts:
    stacked = _label_axes(results[0], [params["axis"]])
    return [[k for k in stacked if k is not None]] * len(operands), [stacked]


def _label_dot(params: Params, operands: Shapes, _: Shapes) -> Subscripts:
    (contracted, batched), labels = params["dimension_numbers"], []
    free: Labels = []
    for side, shape in enumerate(operands):
        own: Labels = [None if k in contracted[side] else (side, k) for k in range(len(shape))]
        for index, axis in enumerate(batched[side]):
            own[axis] = index
        labels.append(own)
        free += [label for label in own if isinstance(label, tuple)]
    return labels, [[*range(len(batched[0])), *free]]


def _label_convolution(params: Params, operands: Shapes, _: Shapes) -> Subscripts | None:
    if params["batch_group_count"] != 1:
        return None
    data, _, output = params["dimension_numbers"]
    labels: list[Labels] = [
        [0 if k == x[0] else None for k in range(len(x))] for x in (data, output)
    ]
    return [labels[0], [None] * len(operands[1])], [labels[1]]


def _label_indexing(
    shapes: Shapes, numbers: GatherDimensionNumbers | ScatterDimensionNumbers
) -> tuple[Labels, Labels, Labels]:
    """For the operand, the indices, and the windows that are gathered or scattered."""
    operand_shape, index_shape, window_shape = shapes
    window_axes, dropped, indexed, *batching = numbers
    pairs = dict(zip(*batching, strict=True))
    indices: Labels = [("index", k) for k in range(len(index_shape) - 1)]
    operand: Labels = [indices[pairs[k]] if k in pairs else None for k in range(len(operand_shape))]
    windows: Labels = list(indices)
    kept = [k for k in range(len(operand_shape)) if k not in dropped and k not in pairs]
    for axis, window_axis in zip(kept, window_axes, strict=True):
        if axis not in indexed and window_shape[window_axis] == operand_shape[axis]:
            operand[axis] = axis
        windows.insert(window_axis, operand[axis])
    return operand, [*indices, None], windows


def _label_gather(params: Params, operands: Shapes, results: Shapes) -> Subscripts:
    """The indices may be several arrays of one shape, which are the components of each index."""
    shapes = [*operands[:2], *results]
    operand, indices, windows = _label_indexing(shapes, params["dimension_numbers"])
    return [operand, *[indices] * (len(operands) - 1)], [windows]


def _label_scatter(params: Params, operands: Shapes, _: Shapes) -> Subscripts:
    operand, *others = _label_indexing(operands, params["dimension_numbers"])
    return [operand, *([x if x in operand else None for x in y] for y in others)], [operand]


_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy copy_p cos cosh digamma div eq eq_to erf erf_inv erfc
    exp exp2 expm1 floor ge gt imag integer_pow is_finite le le_to lgamma log log1p logistic lt
    lt_to max min mul name ne neg nextafter not one_minus_square or population_count pow real
    reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor
"""
ELEMENTWISE_PRIMITIVES = frozenset(_ELEMENTWISE.split())

_RULE_GROUPS: dict[str, Rule] = {
    _ELEMENTWISE: _label_aligned(lambda *_: ()),
    "slice dynamic_slice dynamic_update_slice split concatenate tile": _label_aligned(
        _get_resized_axes
    ),
    "bitcast_convert_type": _label_aligned(lambda _, shapes: [min(map(len, shapes))]),
    "pad": _label_aligned(lambda p, _: (k for k, x in enumerate(p["padding_config"]) if any(x))),
    "rev": _label_aligned(lambda p, _: p["dimensions"]),
    "sort iota": _label_aligned(lambda p, _: [p["dimension"]]),
    "cumsum cumprod cummax cummin cumlogsumexp": _label_aligned(lambda p, _: [p["axis"]]),
    "fft": _label_aligned(lambda p, shapes: _get_trailing_axes(shapes, len(p["fft_lengths"]))),
    "lu_pivots_to_permutation": _label_aligned(lambda _, shapes: _get_trailing_axes(shapes, 1)),
    "lu cholesky triangular_solve qr eigh svd": _label_aligned(
        lambda _, shapes: _get_trailing_axes(shapes, 2)
    ),
    "reduce_window_sum reduce_window_max reduce_window_min": _label_aligned(
        lambda p, shapes: [
            *_get_resized_axes(p, shapes),
            *(
                k
                for k, size in enumerate(p["window_dimensions"])
                if size > 1 or any(p["padding"][k])
            ),
        ]
    ),
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin": (
        _label_reduction("axes")
    ),
    "squeeze": _label_reduction("dimensions"),
    "unstack": _label_reduction("axis"),
    "stack": _label_stack,
    "transpose": lambda p, operands, _: ([[*range(len(operands[0]))]], [[*p["permutation"]]]),
    "broadcast_in_dim": lambda p, *_: ([[*p["broadcast_dimensions"]]], [[*range(len(p["shape"]))]]),
    "dot_general": _label_dot,
    "conv_general_dilated": _label_convolution,
    "gather": _label_gather,
    "scatter scatter-add scatter_add scatter-mul scatter-min scatter-max": _label_scatter,
}
_RULES = {name: rule for names, rule in _RULE_GROUPS.items() for name in names.split()}

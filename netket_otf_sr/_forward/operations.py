"""Evaluates one operation in a chosen precision, with complex values as `Parts`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._forward import complex_parts
from netket_otf_sr._forward.complex_parts import Parts, Value, convert_to_array
from netket_otf_sr._forward.elementary import compute_sin_cos
from netket_otf_sr._tracing.downcast import cast_to_single, get_single_dtype
from netket_otf_sr._tracing.graph import Graph, Node

_LINEAR_PRIMITIVES = {
    *("add", "add_any", "sub", "neg", "select_n", "reduce_sum", "cumsum", "reshape", "transpose"),
    *("squeeze", "broadcast_in_dim", "rev", "slice", "split", "pad", "concatenate", "stack"),
    *("unstack", "tile", "gather", "dynamic_slice", "dynamic_update_slice", "copy", "copy_p"),
    "stop_gradient",
}
"""Linear in their inexact operands with real coefficients, so they act on each part alone."""
_PRODUCT_PRIMITIVES = {"mul", "dot_general", "conv_general_dilated"}
_POLYMORPHIC_PRIMITIVES = {
    *_LINEAR_PRIMITIVES,
    *_PRODUCT_PRIMITIVES,
    *("div", "abs", "sign", "max", "min", "clamp", "square", "integer_pow", "pow", "sqrt", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sinh", "cosh", "asinh", "erf"),
    *("erfc", "sin", "cos", "tan", "atan", "atan2", "lt", "le", "gt", "ge", "eq", "ne", "iota"),
    *("is_finite", "reduce_max", "reduce_min", "reduce_prod", "cumprod", "reduce_window_sum"),
    *("reduce_window_max", "lu", "fft", "convert_element_type", "optimization_barrier"),
}
"""They accept either precision. Any other primitive runs with the dtypes it was traced with."""
_DTYPE_PARAMETERS = {"dtype", "new_dtype", "preferred_element_type", "out_dtype"}

_COMPLEX_RULES: dict[str, Callable[..., Value]] = {
    "real": lambda x: x.fill_zeros()[0],
    "imag": lambda x: x.fill_zeros()[1],
    "complex": lambda x, y: Parts(*jnp.broadcast_arrays(x.real, y.real)),
    "conj": complex_parts.conjugate,
    "abs": lambda x: jnp.hypot(*x.fill_zeros()),
    "square": lambda x: complex_parts.multiply(x, x),
    "div": complex_parts.divide,
    "exp": complex_parts.compute_exp,
    "log": complex_parts.compute_log,
    "log1p": complex_parts.compute_log1p,
    "cosh": complex_parts.compute_cosh,
    "sinh": complex_parts.compute_sinh,
    "tanh": complex_parts.compute_tanh,
}
_REAL_RULES: dict[str, Callable[[Array], Array]] = {
    "sin": lambda x: compute_sin_cos(x)[0],
    "cos": lambda x: compute_sin_cos(x)[1],
}


def cast_value(x: Value, dtype: np.dtype) -> Value:
    """Return `x` in the precision of `dtype`, and as `Parts` if that is complex."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return x
    x = Parts.from_value(x) if dtype.kind == "c" else x
    return jax.tree.map(lambda part: part.astype(jnp.finfo(dtype).dtype), x)


def apply_operation(
    graph: Graph,
    node: Node,
    operands: Sequence[Value],
    is_single: bool,
    matmul_precision: jax.lax.Precision,
) -> Sequence[Value]:
    """Evaluate `node`.

    Args:
        graph: The graph that contains `node`.
        node: Any operation but a loop.
        operands: In any precision.
        is_single: Whether to compute in single precision where the primitive allows it.
        matmul_precision: For the matrix products that `is_single` downcasts.

    Returns:
        The results, with complex ones as `Parts`.
    """
    if node.name == "reduce_sum":
        # XLA's CPU backend would merge whole layers into the reduction, as one slow library call.
        operands = jax.tree.map(jax.lax.optimization_barrier, operands)
    traced_dtypes = [graph.types[v].dtype for v in (*node.inputs, *node.outputs)]
    is_complex = any(jnp.issubdtype(x, jnp.complexfloating) for x in traced_dtypes)
    is_supported = node.name in _POLYMORPHIC_PRIMITIVES or node.name in _COMPLEX_RULES
    dtypes = [get_single_dtype(x) if is_single and is_supported else x for x in traced_dtypes]
    operands = [cast_value(x, dtype) for x, dtype in zip(operands, dtypes, strict=False)]
    changes: dict[str, Any] = {}
    if dtypes != traced_dtypes:
        changes = {k: get_single_dtype(node.params[k]) for k in _DTYPE_PARAMETERS & {*node.params}}
        if "precision" in node.params:
            changes["precision"] = matmul_precision, matmul_precision
    if is_complex and (results := _apply_to_parts(node, operands, dtypes[-1], changes)):
        return results
    if not is_complex and node.name in _REAL_RULES:
        return [_REAL_RULES[node.name](*operands)]  # type: ignore[arg-type]
    arrays = [convert_to_array(x, dtype) for x, dtype in zip(operands, dtypes, strict=False)]
    outputs = node.apply(arrays, **changes)
    return [cast_value(x, x.dtype) for x in outputs]


def downcast_value(x: Value) -> Value:
    """Return `x` in single precision, with no part omitted, as the carry of a loop needs."""
    if isinstance(x, Parts) or jnp.iscomplexobj(x):
        x = Parts(*Parts.from_value(x).fill_zeros())
    return jax.tree.map(cast_to_single, x)


def _apply_to_parts(
    node: Node, operands: Sequence[Value], dtype: np.dtype, changes: dict[str, Any]
) -> Sequence[Value] | None:
    """Evaluate an operation with results of `dtype` in real arithmetic, if a rule covers it."""
    real_dtype = jnp.finfo(dtype).dtype if dtype.kind == "c" else dtype
    changes = changes | {k: real_dtype for k in _DTYPE_PARAMETERS if node.params.get(k) is not None}
    if node.name in _COMPLEX_RULES:
        return [_COMPLEX_RULES[node.name](*map(Parts.from_value, operands))]
    if node.name == "convert_element_type" and dtype.kind == "c":
        return [cast_value(operands[0], dtype)]
    if node.name in _PRODUCT_PRIMITIVES:
        x, y = (Parts.from_value(cast_value(x, dtype)) for x in operands)
        return [complex_parts.multiply(x, y, lambda *pair: node.apply(pair, **changes)[0])]
    if node.name in _LINEAR_PRIMITIVES and not isinstance(node.params.get("fill_value"), complex):
        real, imag = map(partial(_apply_to_part, node, operands), range(2))
        return [Parts(real and real[k], imag and imag[k]) for k in range(len(node.outputs))]
    return None


def _apply_to_part(node: Node, operands: Sequence[Value], index: int) -> Any:
    """Return part `index` of each result of a linear operation, or None if they are all zero."""
    if all(x[index] is None for x in operands if isinstance(x, Parts)):
        return None
    return node.apply([x.fill_zeros()[index] if isinstance(x, Parts) else x for x in operands])

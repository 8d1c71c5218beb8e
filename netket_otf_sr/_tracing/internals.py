"""Wrappers for the JAX APIs that may change between releases. No other module uses those."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax._src import util
from jax.experimental import multihost_utils
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.tree_util import Partial
from jax.typing import ArrayLike

T = TypeVar("T")
Equation = core.JaxprEqn
Jaxpr: TypeAlias = Any
"""An open or closed jaxpr. The classes differ between releases."""
Aval: TypeAlias = Any
"""The abstract value of an array or a mutable array, with `shape` and `dtype`."""
_TRANSPARENT_CALLS = {
    "jit": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "remat2": "jaxpr",
}
"""Primitives that only call a jaxpr, and the parameter that holds it. Others stay opaque, so
custom derivatives keep their meaning."""

_LAPACK_PRIMITIVES = {"lu", "cholesky", "triangular_solve", "qr", "eigh", "svd"}
BLOCKING_PRIMITIVES = {"fft", *(_LAPACK_PRIMITIVES if jax.__version_info__ < (0, 11, 2) else ())}
"""On a CPU they block a thread of XLA's pool until others have done their work, so as many
concurrent calls as there are cores deadlock."""

_HOST_TYPES = np.ndarray, np.generic, int, float, complex


def is_concrete(tree: object) -> bool:
    return not any(map(_is_tracer_type, map(type, jax.tree_util.tree_leaves(tree))))


@cache
def _is_tracer_type(leaf_type: type) -> bool:
    return issubclass(leaf_type, jax.core.Tracer)


def is_compiling() -> bool:
    """Whether operations are being traced rather than run, as inside `jit`."""
    return not is_concrete(jnp.negative(0))


def evaluate_eagerly() -> AbstractContextManager:
    """Return a context in which operations on concrete arrays run at once, even inside `jit`."""
    return jax.core.eval_context()


def cache_until_cleared(function: Callable[[], T]) -> Callable[[], T]:
    """As `functools.cache`, except that `jax.clear_caches()` drops the result."""
    return util.cache(trace_context_in_key=False)(function)


def gather_from_processes(x: np.ndarray) -> np.ndarray:
    """Concatenate each process's `x` along the first axis."""
    with evaluate_eagerly():
        return multihost_utils.process_allgather(x, tiled=True)


def broadcast_from_first_process(x: ArrayLike) -> np.ndarray:
    return multihost_utils.broadcast_one_to_all(x)


def is_forward_only(error: ValueError) -> bool:
    """Whether reverse mode failed on a `while_loop`. JAX has no error type for that."""
    return "while_loop" in str(error)


def get_wrapped_function(function: Partial) -> Callable[..., Any]:
    """Return the callable given to `Partial`, which wraps a `functools.partial` in a shim."""
    inner: Any = function.func
    shim_type: Any = type(Partial(partial(int)).func)
    return inner.fun if isinstance(inner, shim_type) else inner


def unpack_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Return the open jaxpr and its constants, which JAX 0.10 and 0.11 store differently."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_literal(operand: object) -> bool:
    return isinstance(operand, core.Literal)


def get_ref_indices(equation: Equation) -> list[int]:
    """Return the indices of the operands that are mutable arrays."""
    return [k for k, v in enumerate(equation.invars) if is_ref(v.aval)]


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def get_called_jaxpr(equation: Equation, primal_only: bool = False) -> Jaxpr | None:
    """Return the jaxpr of a transparent call such as `jit`, or None for other equations.

    With `primal_only`, a call with a custom derivative counts as transparent.
    """
    if primal_only and equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return equation.params["call_jaxpr"]
    return equation.params.get(_TRANSPARENT_CALLS.get(equation.primitive.name, ""))


def get_nested_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    return core.jaxprs_in_params(equation.params)


def has_remat(jaxpr: Jaxpr) -> bool:
    """Whether `jax.checkpoint` is used in it, at any depth."""
    return any(
        x.primitive.name == "remat2" or any(map(has_remat, get_nested_jaxprs(x)))
        for x in jaxpr.eqns
    )


def hides_operations(equation: Equation) -> bool:
    """Whether it may run operations that `get_nested_jaxprs` does not list."""
    return equation.primitive.name == "call_hi_primitive"


def bind(
    equation: Equation, arguments: Sequence[Array], changes: Mapping[str, Any]
) -> Sequence[Array]:
    """Evaluate `equation` on `arguments`, with `changes` overriding its parameters."""
    primitive, params = equation.primitive, {**equation.params, **changes}
    if primitive.name in ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive"):
        # A jaxpr stores constants as NumPy or Python values, but the user's rule expects arrays.
        with evaluate_eagerly():
            arguments = [jnp.asarray(x) if isinstance(x, _HOST_TYPES) else x for x in arguments]
    with equation.ctx.manager:
        result = primitive.bind(*arguments, **primitive.get_bind_params(params))
    return result if primitive.multiple_results else [result]


def get_rewritten_solver_params(
    equation: Equation, rewrite: Callable[[Jaxpr], Callable]
) -> dict[str, Any]:
    """Return the parameters that make a `custom_linear_solve` run `rewrite(solver's jaxpr)`."""
    old = equation.params["jaxprs"]
    solver = jax.make_jaxpr(rewrite(old.solve))(*old.solve.in_avals)
    return {"jaxprs": type(old)(old.matvec, old.vecmat, solver, old.transpose_solve)}


def has_builtin_jvp(equation: Equation) -> bool:
    """Whether the rule of a `custom_jvp_call` is defined in JAX's own source."""
    return _is_builtin(equation.params["jvp_jaxpr_fun"])


def get_builtin_call_name(equation: Equation) -> str | None:
    """Return the name of the function if `equation` calls a jitted one of JAX's own."""
    if equation.primitive.name == "jit" and _is_builtin(unpack_jaxpr(equation.params["jaxpr"])[0]):
        return equation.params["name"]
    return None


def _is_builtin(function: Any) -> bool:
    source = function.debug_info.func_filename or ""
    return Path(source).is_relative_to(Path(jax.__file__).parent)


def expand_numpy_primitive(equation: Equation) -> Jaxpr | None:
    """Return the jaxpr of a function such as `jnp.nonzero`, one operation in JAX 0.12, or None."""
    if not type(equation.params.get("_prim")).__module__.startswith("jax._src.numpy"):
        return None
    expand = partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*(v.aval for v in equation.invars))


def get_solver_jaxprs(equation: Equation, operands: Sequence[T]) -> list[tuple[Jaxpr, list[T]]]:
    """Return each jaxpr of a `custom_linear_solve`, with the `operands` that it receives."""
    ends = np.cumsum([0, *equation.params["const_lengths"]])
    return [
        (jaxpr, [*operands[ends[k] : ends[k + 1]], *operands[ends[-1] :]])
        for k, jaxpr in enumerate(equation.params["jaxprs"])
        if jaxpr is not None
    ]


def count_scan_operands(equation: Equation) -> tuple[int, int]:
    """Return the numbers of constants and carries of a `scan`, inferred from operand ranks."""
    body = equation.params["jaxpr"]
    n_slices, n_stacks = (
        sum(v.aval.ndim > aval.ndim for v, aval in zip(*sides, strict=True))
        for sides in ((equation.invars, body.in_avals), (equation.outvars, body.out_avals))
    )
    n_carries = len(equation.outvars) - n_stacks
    return len(equation.invars) - n_slices - n_carries, n_carries


@dataclass(frozen=True)
class Unknown:
    """A linear operand in a transpose rule, which has a type but no value."""

    type: ShapeDtypeStruct


def define_zero_primitive(
    name: str,
    get_types: Callable[..., Sequence[ShapeDtypeStruct]],
    jvp: Callable[..., tuple[Sequence[Array], Sequence[Array | None]]],
    transpose: Callable[..., Sequence[Array | None]] | None = None,
) -> Callable[..., list[Array]]:
    """Define a primitive that evaluates to zeros, and has its batch axes first under `vmap`.

    Args:
        name: The primitive's name.
        get_types: Maps (*operands, **params) to the types of the results.
        jvp: Maps (operands, tangents, **params) to (results, their tangents). A zero tangent is
            None on both sides.
        transpose: Maps (cotangents, *operands, **params) to a cotangent or None per operand. Linear
            operands are passed as `Unknown`.

    Returns:
        The function that binds the primitive.
    """
    primitive = core.Primitive(name)

    def create_zeros(*operands: Array, **params: Any) -> list[Array]:
        return [jnp.zeros(x.shape, x.dtype) for x in get_types(*operands, **params)]

    def evaluate_abstractly(*operands: Aval, **params: Any) -> list[Aval]:
        return [jax.core.ShapedArray(x.shape, x.dtype) for x in get_types(*operands, **params)]

    primitive.multiple_results = True
    primitive.def_impl(create_zeros)
    primitive.def_abstract_eval(evaluate_abstractly)
    mlir.register_lowering(primitive, mlir.lower_fun(create_zeros))
    batching.primitive_batchers[primitive] = partial(_batch_rule, primitive)
    ad.primitive_jvps[primitive] = partial(_jvp_rule, jvp)
    if transpose:
        ad.primitive_transposes[primitive] = partial(_transpose_rule, transpose)
    return primitive.bind


def _batch_rule(
    primitive: core.Primitive, operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    with jax.ensure_compile_time_eval():  # Operands that are concrete stay concrete under jit.
        operands = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    results = primitive.bind(*operands, **params)
    return results, [0] * len(results)


def _jvp_rule(
    jvp: Callable, operands: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    tangents = [None if isinstance(t, ad.Zero) else t for t in tangents]
    values, output_tangents = jvp(operands, tangents, **params)
    pairs = zip(values, output_tangents, strict=True)
    return values, [ad.Zero(jax.typeof(x)) if t is None else t for x, t in pairs]


def _transpose_rule(
    transpose: Callable, cotangents: Sequence[Array], *operands: Any, **params: Any
) -> Any:
    marked = (
        Unknown(ShapeDtypeStruct(x.aval.shape, x.aval.dtype)) if ad.is_undefined_primal(x) else x
        for x in operands
    )
    return transpose(list(map(ad.instantiate_zeros, cotangents)), *marked, **params)

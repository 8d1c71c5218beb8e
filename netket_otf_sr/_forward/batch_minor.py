"""Vectorizes a function of one sample, with the batch as the last axis of every array.

A model's own last axes are short, so its normalizations, attention and gathers waste a CPU's vector
units. In this layout, every operation acts on contiguous vectors of samples.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from netket_otf_sr._forward.products import bind_weights, multiply_batches
from netket_otf_sr._forward.small_matrices import MAX_LU_ORDER, factorize_lu
from netket_otf_sr._plan.liveness import find_dependents
from netket_otf_sr._tracing.axis_labels import ELEMENTWISE_PRIMITIVES
from netket_otf_sr._tracing.graph import Graph, Loop, Node
from netket_otf_sr._tracing.internals import Aval

T = TypeVar("T")
Environment = dict[int, Array]

_ELEMENTWISE_PRIMITIVES = ELEMENTWISE_PRIMITIVES - {"reshard", "sharding_constraint"}
_AXIS_PRIMITIVES = {
    *("squeeze", "concatenate", "split", "stack", "unstack", "rev", "optimization_barrier"),
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"),
    *("cumsum", "cumprod", "cummax", "cummin", "argmax", "argmin"),
}
"""Their parameters only name axes, counted from the first, so they hold with a further axis."""


def vectorize_function(
    function: Callable[..., T], types: Sequence[Aval], batch_size: int
) -> Callable[..., T]:
    """Return `function` for batches. Call it outside any loop, since it rearranges the weights.

    Args:
        function: Maps arrays with one row to a pytree of arrays of shape (1,).
        types: Of its arguments.
        batch_size: The rows of each argument of the result.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    graph = Graph.from_jaxpr(jaxpr)
    interpreter = _Interpreter(graph, batch_size)

    def evaluate(*batches: Array) -> T:
        columns = (jnp.moveaxis(x, 0, -1)[None] for x in batches)
        environment = graph.constants | dict(zip(graph.inputs, columns, strict=True))
        interpreter.run_nodes(graph.nodes, environment)
        results = [interpreter.add_batch_axis(v, environment[v])[0] for v in graph.outputs]
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return evaluate


class _Interpreter:
    """Evaluates one sample's graph. A batched value has one more axis than its type."""

    def __init__(self, graph: Graph, batch_size: int) -> None:
        self.types, self.batch_size = graph.types, batch_size
        self.dependent_ids = find_dependents(graph, *graph.inputs)
        self.layers = {
            node: self._bind_weights(node, side, graph.constants[v])
            for node in filter(self._is_product, graph.walk())
            for side, v in enumerate(node.inputs)
            if v in graph.constants and node.outputs[0] in self.dependent_ids
        }

    def run_nodes(self, nodes: Sequence[Node], environment: Environment) -> None:
        """Evaluate `nodes`, and add their results to `environment`."""
        for node in nodes:
            if isinstance(node, Loop):
                environment |= self._run_loop(node, environment)
            else:
                results = self._apply_node(node, [environment[v] for v in node.inputs])
                environment |= zip(node.outputs, results, strict=True)

    def add_batch_axis(self, v: int, x: Array) -> Array:
        """Return `x`, the value with id `v`, as a batched one."""
        if self._is_batched(v, x):
            return x
        shape = self.types[v].shape
        return jax.lax.broadcast_in_dim(x, (*shape, self.batch_size), range(len(shape)))

    def _is_batched(self, v: int, x: Array) -> bool:
        return jnp.ndim(x) > len(self.types[v].shape)

    def _is_product(self, node: Node) -> bool:
        types = [self.types[v] for v in (*node.inputs, *node.outputs)]
        return (
            node.name in ("dot_general", "conv_general_dilated")
            and jnp.issubdtype(types[-1].dtype, jnp.inexact)
            and all(x.size for x in types)
        )

    def _bind_weights(
        self, node: Node, side: int, weights: ArrayLike
    ) -> Callable[[Array], Array] | None:
        return bind_weights(node, side, jnp.asarray(weights, self.types[node.outputs[0]].dtype))

    def _run_loop(self, loop: Loop, environment: Environment) -> Environment:
        def read_carries(values: Environment, index: int) -> Environment:
            """Key each carry's value `index` by its id within a step."""
            return {
                c[1]: self.add_batch_axis(c[1], values[c[index]])
                if c[1] in self.dependent_ids
                else values[c[index]]
                for c in loop.carries
            }

        def run_step(carried: Environment, sliced: Environment) -> tuple[Environment, Environment]:
            self.run_nodes(loop.nodes, local := environment | sliced | carried)
            return read_carries(local, 2), {outer: local[v] for v, outer in loop.stacks}

        sliced = {v: environment[outer] for outer, v in loop.slices}
        options = {name: loop.params[name] for name in ("length", "reverse", "unroll")}
        carried, stacked = jax.lax.scan(run_step, read_carries(environment, 0), sliced, **options)
        return stacked | {c[3]: carried[c[1]] for c in loop.carries}

    def _apply_node(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        pairs = list(zip(node.inputs, operands, strict=True))
        is_batched = [self._is_batched(v, x) for v, x in pairs]
        if not any(is_batched):
            return node.apply(operands)
        output = self.types[node.outputs[0]]
        shape = *output.shape, self.batch_size
        if node.name in _ELEMENTWISE_PRIMITIVES:
            arrays = [self.add_batch_axis(v, x) for v, x in pairs]
            return node.apply([jnp.broadcast_to(x, shape) for x in arrays])
        if node.name in _AXIS_PRIMITIVES:
            return node.apply([self.add_batch_axis(v, x) for v, x in pairs])
        if self._is_product(node) and not all(is_batched):
            side = is_batched.index(False)
            if layer := self.layers.get(node) or self._bind_weights(node, side, operands[side]):
                return [layer(operands[1 - side].astype(output.dtype)).reshape(shape)]
        elif self._is_product(node) and node.name == "dot_general":
            x, y = (z.astype(output.dtype) for z in operands)
            return [multiply_batches(node, x, y).reshape(shape)]
        if not any(is_batched[1:]) and (results := _apply_to_first(node, operands, shape)):
            return results
        axes = [-1 if flag else None for flag in is_batched]
        return jax.vmap(lambda *x: node.apply(x), axes, -1)(*operands)


def _apply_to_first(
    node: Node, operands: Sequence[Array], shape: tuple[int, ...]
) -> Sequence[Array] | None:
    """Apply a rule, if there is one, for a batched first operand and a first result of `shape`."""
    x, params, size = operands[0], node.params, shape[-1]
    match node.name:
        case "reshape" if params["dimensions"] is None:
            return [x.reshape(shape)]
        case "transpose":
            return [x.transpose(*params["permutation"], x.ndim - 1)]
        case "broadcast_in_dim":
            axes = *params["broadcast_dimensions"], len(shape) - 1
            return [jax.lax.broadcast_in_dim(x, shape, axes)]
        case "slice":
            starts, limits = (*params["start_indices"], 0), (*params["limit_indices"], size)
            return [jax.lax.slice(x, starts, limits, params["strides"] and (*params["strides"], 1))]
        case "pad":
            return node.apply(operands, padding_config=(*params["padding_config"], (0, 0, 0)))
        case "gather":
            numbers = params["dimension_numbers"]
            numbers = numbers._replace(offset_dims=(*numbers.offset_dims, len(shape) - 1))
            sizes = *params["slice_sizes"], size
            return node.apply(operands, dimension_numbers=numbers, slice_sizes=sizes)
        case "lu" if x.dtype.kind == "f" and 0 < x.shape[-2] == x.shape[-3] <= MAX_LU_ORDER:
            leading, order = x.shape[:-3], x.shape[-2]
            lu, *indices = factorize_lu(jnp.moveaxis(x, (-3, -2), (0, 1)).reshape(order, order, -1))
            lu = jnp.moveaxis(lu.reshape(order, order, *leading, size), (0, 1), (-3, -2))
            return [lu, *(jnp.moveaxis(y.reshape(order, *leading, size), 0, -2) for y in indices)]
    return None

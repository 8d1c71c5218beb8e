"""Rules for values that are linear or quadratic in the features z of a configuration."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from netket_otf_sr._incremental.changes import Change
from netket_otf_sr._incremental.degrees import get_data_indices
from netket_otf_sr._incremental.structure import (
    BoundModel,
    Kernel,
    Model,
    Structure,
    sum_rows,
    take_entries,
)
from netket_otf_sr._tracing.graph import Node


def match_linear_map(model: Model, node: Node) -> Structure | None:
    """Match y = y₀ + z·T. A change adds rows of T to the cached y."""
    if not _has_degree(model, node, 1):
        return None
    (output,), space, size = node.outputs, model.space, model.count_bytes(node.outputs)

    def bind(bound: BoundModel) -> Kernel:
        ((_, slopes),) = bound.compute_slopes([output])

        def update(value: Array, change: Change) -> Array:
            features, increments = space.get_feature_changes(change)
            return value + sum_rows(take_entries(slopes, features), increments)

        return Kernel(
            lambda x: bound.evaluate([output], x)[0],
            lambda values, parent, change: [update(take_entries(values, *parent), change)],
            update,
        )

    count = space.feature_count
    return Structure(
        "a linear map",
        bind,
        table_bytes=count * size,
        cache_bytes=size,
        evaluate_bytes=4 * size,
        probe_count=count,
    )


def match_quadratic_form(model: Model, node: Node) -> Structure | None:
    """Match y = y₀ + g·z + ½ z·Hz. The cache has y and the local fields g + Hz."""
    if not _has_degree(model, node, 2):
        return None
    (output,), space, size = node.outputs, model.space, model.count_bytes(node.outputs)
    nodes = [x for x in model.extract_graph([output]).nodes if model.degrees[x.outputs[0]] == 2]
    operands = sorted({v for x in nodes for v in x.inputs if model.degrees.get(v) == 1})

    def bind(bound: BoundModel) -> Kernel:
        gradient, hessian = _compute_derivatives(bound, output, operands)

        def build(configuration: Array) -> tuple[Array, Array]:
            features = space.get_features(configuration).astype(hessian.real.dtype)
            fields = gradient + jnp.tensordot(features, hessian, 1, precision="highest")
            return bound.evaluate([output], configuration)[0], fields

        def evaluate(
            cache: Sequence[Array], parent: tuple[Array, ...], change: Change
        ) -> list[Array]:
            (value, fields), (features, increments) = cache, space.get_feature_changes(change)
            couplings = sum_rows(take_entries(hessian, features[:, None], features), increments)
            slopes = take_entries(fields, *parent, features) + couplings / 2
            return [take_entries(value, *parent) + sum_rows(slopes, increments)]

        def update(cache: Sequence[Array], change: Change) -> tuple[Array, Array]:
            features, increments = space.get_feature_changes(change)
            fields = cache[1] + sum_rows(take_entries(hessian, features), increments)
            return evaluate(cache, (), change)[0], fields

        return Kernel(build, evaluate, update)

    count = space.feature_count
    operand_bytes = 8 * sum(model.graph.types[v].size for v in operands)
    return Structure(
        "a quadratic form",
        bind,
        table_bytes=count * (count * size + operand_bytes),
        cache_bytes=count * size,
        evaluate_bytes=8 * size,
        probe_count=count * size,  # A Hessian product per feature and entry takes about 8 passes.
    )


def _has_degree(model: Model, node: Node, degree: int) -> bool:
    v, *others = node.outputs
    is_inexact = jnp.issubdtype(model.graph.types[v].dtype, jnp.inexact)
    return model.degrees[v] == degree and is_inexact and not others


def _compute_derivatives(
    bound: BoundModel, output: int, operands: Sequence[int]
) -> tuple[Array, Array]:
    """Return g and H of the value `output`, with its own axes last.

    Args:
        bound: The model.
        output: The id of a value of degree 2.
        operands: The ids of the values of degree 1 that it is computed from.
    """
    graph, tables = bound.model.graph, bound.compute_slopes(operands)
    dtype, count = graph.types[output].dtype, bound.model.space.feature_count
    real_dtype = jnp.finfo(dtype).dtype

    def convert_operand(x: Array, v: int) -> Array:
        is_inexact = jnp.issubdtype(graph.types[v].dtype, jnp.inexact)
        return jnp.asarray(x, graph.types[v].dtype if is_inexact else real_dtype)

    def apply(node: Node, arguments: Sequence[Array]) -> Sequence[Array]:
        """Run integer arithmetic in floating point, so that it has derivatives."""
        if jnp.issubdtype(graph.types[node.outputs[0]].dtype, jnp.inexact):
            return bound.apply(node, arguments)
        data = get_data_indices(node)
        arguments = [
            jnp.asarray(x, real_dtype) if k in data else x for k, x in enumerate(arguments)
        ]
        names = {"new_dtype", "preferred_element_type"} & node.params.keys()
        return node.apply(arguments, **dict.fromkeys(names, real_dtype))

    def compute_parts(features: Array) -> Array:
        given = {
            v: convert_operand(offset + jnp.tensordot(features, slopes, 1), v)
            for v, (offset, slopes) in zip(operands, tables, strict=True)
        }
        (y,) = bound.evaluate_from([output], given, apply)
        return jnp.stack([y.real, y.imag] if dtype.kind == "c" else [y])

    def join_parts(parts: Array) -> Array:
        return jnp.moveaxis(jax.lax.complex(*parts) if dtype.kind == "c" else parts[0], -1, 0)

    def compute_gradient(features: Array) -> Array:
        return join_parts(jax.jacrev(compute_parts)(features))

    with jax.default_matmul_precision("highest"):
        gradient, multiply = jax.linearize(compute_gradient, jnp.zeros(count, real_dtype))
    return gradient, bound.map_probes(multiply, jnp.eye(count, dtype=real_dtype), [output])

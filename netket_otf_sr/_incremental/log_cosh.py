"""The rule for a sum of log cosh θ, or a product of cosh θ, where θ is linear in the features.

Every such term is a·log(1 + exp(sθ)) + bθ + c. With 1 + exp(sθ) cached as a multiple of q + p, a
change of θ only multiplies p by rows of a table, and the sum of logarithms is that of a product.
"""

from functools import reduce
from math import log, prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._incremental.changes import Change
from netket_otf_sr._incremental.degrees import LAYOUT_PRIMITIVES
from netket_otf_sr._incremental.structure import (
    BoundModel,
    Kernel,
    Model,
    Structure,
    sum_columns,
    take_entries,
)
from netket_otf_sr._tracing.axis_labels import ELEMENTWISE_PRIMITIVES
from netket_otf_sr._tracing.graph import Node

UNROLLED_FACTOR_COUNT = 8
"""XLA's CPU backend vectorizes an unrolled product, which takes 2/3 of a reduction's time."""
FACTORS_PER_BYTE = 4
"""Times the size of a float, it is the most factors of one product. That stays in range if they
average between 2⁻³² and 2³² in float64, or 2⁻⁸ and 2⁸ in float32."""
FIT_POINT_COUNT = 512
FIT_TOLERANCE = 1000
"""In roundings of θ. Complex points near a zero of cosh lose up to two digits."""


class _Term(NamedTuple):
    """The function `weight` · log(1 + exp(`scale` · θ)) + `slope` · θ + `offset`."""

    scale: int
    weight: complex
    slope: complex
    offset: complex


class _Cache(NamedTuple):
    linear: Array
    """The part of each sum outside the logarithm, of shape (sums,)."""
    fixed: Array
    """q, which is real, of shape (sums, terms)."""
    varying: Array
    """p, of the same shape."""


def match_log_cosh(model: Model, node: Node) -> Structure | None:
    """Match any way to write the term, as it is identified by its values."""
    if node.name not in ("reduce_sum", "reduce_prod"):
        return None
    types, is_product = model.graph.types, node.name == "reduce_prod"
    terms = model.find_source(node.inputs[0], LAYOUT_PRIMITIVES - {"pad", "concatenate", "stack"})
    angles = _find_argument(model, terms)
    if angles is None or angles == terms or types[angles].shape != types[terms].shape:
        return None
    if not jnp.issubdtype(types[angles].dtype, jnp.inexact):
        return None
    loses_branch = types[angles].dtype.kind == "c" and not is_product
    if loses_branch and not _is_periodic(model, node.outputs[0]):
        return None
    if (term := _fit_term(model, angles, terms, is_product)) is None:
        return None
    size = types[node.inputs[0]].size * types[angles].dtype.itemsize
    return Structure(
        "a sum of log cosh",
        lambda bound: _create_kernel(bound, node, angles, terms, term),
        table_bytes=4 * model.space.feature_count * size,
        cache_bytes=2 * size,
        evaluate_bytes=3 * size,
        probe_count=model.space.feature_count,
    )


def _create_kernel(bound: BoundModel, node: Node, angles: int, terms: int, term: _Term) -> Kernel:
    """`angles` and `terms` are the ids of θ and of its function, which `node` reduces."""
    space, output = bound.model.space, bound.model.graph.types[node.outputs[0]]
    limits = jnp.finfo(bound.model.graph.types[angles].dtype)
    term_count = bound.model.graph.types[node.inputs[0]].size // output.size
    group_count = -(-term_count // (FACTORS_PER_BYTE * limits.dtype.itemsize))

    def arrange_angles(x: Array) -> Array:
        """Lay out θ as the terms are, in the shape (sums, terms)."""
        (x,), axes = bound.evaluate_from(node.inputs, {terms: x}), node.params["axes"]
        return jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(output.size, term_count)

    def pad_terms(x: Array, value: int) -> Array:
        width = -term_count % (group_count * UNROLLED_FACTOR_COUNT)
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width)], constant_values=value)

    slopes = jax.vmap(arrange_angles)(bound.compute_slopes([angles])[0][1])
    slopes = jnp.concatenate([-slopes, jnp.zeros_like(slopes[:1]), slopes])
    linear_table = term.slope * slopes.sum(-1)
    # A factor this large could restore a p that has underflowed.
    is_in_range = abs(term.scale * slopes.real) < log(limits.max) / 8
    factor_table = pad_terms(jnp.where(is_in_range, jnp.exp(term.scale * slopes), jnp.nan), 1)

    def build(configuration: Array) -> _Cache:
        x = arrange_angles(*bound.evaluate([angles], configuration))
        shifts = term.scale * jnp.maximum(x.real, 0)
        linear = (term.slope * x + term.weight * shifts).sum(-1) + term_count * term.offset
        fixed, varying = jnp.exp(-shifts), jnp.exp(term.scale * x - shifts)
        return _Cache(linear, pad_terms(fixed, 1), pad_terms(varying, 0))

    def update(cache: _Cache, change: Change) -> _Cache:
        (linear, fixed, varying), count = cache, space.feature_count
        for feature, increment in zip(*space.get_feature_changes(change), strict=True):
            row = jnp.where(increment == 0, count, feature + (increment > 0) * (count + 1))
            linear = linear + take_entries(linear_table, row)
            varying = varying * take_entries(factor_table, row)
        return _Cache(linear, fixed, varying)

    def evaluate(caches: _Cache, parent: tuple[Array, ...], change: Change) -> list[Array]:
        linear, fixed, varying = update(_Cache(*(take_entries(x, *parent) for x in caches)), change)
        factors = reduce(jnp.multiply, jnp.split(fixed + varying, UNROLLED_FACTOR_COUNT, -1))
        factors = jax.lax.optimization_barrier(factors)  # XLA would fuse it into the reduction.
        products = factors.reshape(output.size, group_count, -1).prod(-1)
        logarithms = jnp.where(products == 0, jnp.nan, jnp.log(abs(products)))
        logarithms = sum_columns(logarithms)
        if jnp.iscomplexobj(products):
            logarithms = jax.lax.complex(logarithms, jnp.angle(jnp.sign(products).prod(-1)))
        total = linear + term.weight * logarithms
        total = jnp.exp(total) if node.name == "reduce_prod" else total
        total = total if output.dtype.kind == "c" else total.real
        return [total.astype(output.dtype).reshape(output.shape)]

    return Kernel(build, evaluate, update)


def _find_argument(model: Model, v: int) -> int | None:
    """Return the last value of degree 1 of which `v` is a fixed elementwise function."""
    pending = {v}
    while len(pending) > 1 or model.degrees[max(pending)] != 1:
        pending.remove(v := max(pending))  # An operand's id is below that of its result.
        node = model.producers.get(v)
        if node is None or node.name not in (*ELEMENTWISE_PRIMITIVES, "bitcast_convert_type"):
            return None
        if not all(x in model.degrees or model.graph.is_constant(x) for x in node.inputs):
            return None
        pending |= model.degrees.keys() & node.inputs
    return pending.pop()


@np.errstate(all="ignore")  # The model's own formula may overflow at large points.
def _fit_term(model: Model, angles: int, terms: int, is_product: bool) -> _Term | None:
    """Fit the coefficients at small real points, and verify them at points of all sizes."""
    shape, dtype = model.graph.types[angles].shape, model.graph.types[angles].dtype
    rng, size = np.random.default_rng(0), (-(-FIT_POINT_COUNT // prod(shape)), *shape)

    def draw_points(max_exponent: int) -> np.ndarray:
        return rng.choice([-1, 1], size) * 10 ** rng.uniform(-3, max_exponent, size)

    wide = draw_points(3) + (1j * draw_points(2) if dtype.kind == "c" else 0)
    points = np.concatenate([rng.uniform(-3, 3, size), wide]).astype(dtype)
    graph = model.graph.extract([angles], [terms])
    (values,) = jax.jit(jax.vmap(lambda x: graph.evaluate([x], [terms])))(points)
    points, values = (np.asarray(x, complex).reshape(2, -1) for x in (points, values))
    values = np.log(values) if is_product else values
    if not np.isfinite(values[0]).all():
        return None
    for scale in (2, 1):
        positive = np.where(points.real > 0, scale * points, 0)
        softplus = positive + np.log1p(np.exp(scale * points - 2 * positive))
        basis = np.stack([softplus, points, np.ones_like(points)], -1)
        coefficients = np.linalg.lstsq(basis[0], values[0])[0]
        errors = values - basis @ coefficients
        errors = np.expm1(errors) if dtype.kind == "c" else errors
        tolerance = FIT_TOLERANCE * np.finfo(dtype).eps * (1 + abs(points))
        if ((abs(errors) <= tolerance) | ~np.isfinite(values)).all():
            is_real = abs(coefficients.imag) <= FIT_TOLERANCE * np.finfo(dtype).eps
            pairs = zip(coefficients.tolist(), is_real, strict=True)
            return _Term(scale, *(x.real if real else x for x, real in pairs))
    return None


def _is_periodic(model: Model, v: int) -> bool:
    """Whether ψ is unchanged if entries of the complex value `v` gain multiples of 2πi."""
    ambiguous = {v}  # Complex values up to 2πi, and real ones up to 2π.
    for node in model.graph.nodes:
        if ambiguous.isdisjoint(node.inputs) or node.name == "real":
            continue
        is_complex = model.graph.types[node.inputs[-1]].dtype.kind == "c"
        if node.name in (("exp",) if is_complex else ("sin", "cos")):
            continue
        if node.name == "convert_element_type":
            is_preserved = is_complex and node.params["new_dtype"].kind == "c"
        elif node.name == "complex":
            is_preserved = node.inputs[0] not in ambiguous
        else:
            linear = "add", "add_any", "sub", "neg", "reduce_sum", "select_n", "conj", "imag"
            is_preserved = node.name in (*linear, *LAYOUT_PRIMITIVES)
        if not is_preserved:
            return False
        ambiguous.update(node.outputs)
    (output,) = model.graph.outputs
    return output not in ambiguous or model.graph.types[output].dtype.kind == "c"

"""Complex arrays held as two real planes, either of which may be known to be zero.

XLA multiplies real matrices about three times faster per flop than complex ones on a CPU, and a
plane that is absent costs nothing: real inputs to a complex layer halve its work.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Flag
from functools import partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class Parts(Flag):
    """The planes of an array that may be nonzero."""

    ZERO = 0
    REAL = 1
    IMAG = 2
    BOTH = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitComplex:
    """The array re + i·im. A plane that is None is structurally zero."""

    re: Array | None = None
    im: Array | None = None

    @staticmethod
    def from_array(x: Array, parts: Parts = Parts.BOTH) -> "SplitComplex":
        """Split `x`, keeping the given planes."""
        has_imag = Parts.IMAG in parts and jnp.iscomplexobj(x)
        return SplitComplex(x.real if Parts.REAL in parts else None, x.imag if has_imag else None)

    def to_array(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """Join the planes. A real `dtype` takes the real plane alone."""
        real = jnp.finfo(dtype).dtype
        re, im = (
            jnp.zeros(shape, real) if x is None else x.astype(real).reshape(shape)
            for x in (self.re, self.im)
        )
        return jax.lax.complex(re, im) if jnp.issubdtype(dtype, jnp.complexfloating) else re

    def map(self, linear: Callable[[Array], Array]) -> "SplitComplex":
        """Apply a real linear map to both planes."""
        return jax.tree.map(linear, self)

    def astype(self, real_dtype: DTypeLike) -> "SplitComplex":
        return self.map(lambda x: x.astype(real_dtype))

    def conj(self) -> "SplitComplex":
        return SplitComplex(self.re, (-self).im)

    def times_minus_i(self) -> "SplitComplex":
        return SplitComplex(self.im, (-self).re)

    def squared_norm(self, axis: int | tuple[int, ...] | None = None) -> Any:
        return sum(jnp.sum(plane**2, axis) for plane in jax.tree.leaves(self))

    @property
    def real(self) -> "SplitComplex":
        return SplitComplex(self.re)

    @property
    def is_zero(self) -> bool:
        return self.re is None and self.im is None

    def __getitem__(self, index: object) -> "SplitComplex":
        return self.map(lambda x: x[index])

    def __neg__(self) -> "SplitComplex":
        return self.map(jnp.negative)

    def __add__(self, other: "SplitComplex") -> "SplitComplex":
        return SplitComplex(_add_planes(self.re, other.re), _add_planes(self.im, other.im))

    def __sub__(self, other: "SplitComplex") -> "SplitComplex":
        return self + -other

    def __mul__(self, other: "SplitComplex") -> "SplitComplex":
        return _apply_bilinear(jnp.multiply, self, other)


def contract(a: SplitComplex, b: SplitComplex, axes: tuple[int, int] = (-1, 0)) -> SplitComplex:
    """Contract axis `axes[0]` of `a` with `axes[1]` of `b`, in float32 or above and never TF32."""
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves((a, b)))
    options: dict[str, Any] = {"precision": "highest", "preferred_element_type": dtype}
    return _apply_bilinear(partial(jnp.tensordot, axes=([axes[0]], [axes[1]]), **options), a, b)


def batched_contract(a: SplitComplex, b: SplitComplex, axes: tuple[int, int]) -> SplitComplex:
    """Map `contract` over the first axis of both operands, which `axes` do not count."""
    if all(len(plane) == 1 for plane in jax.tree.leaves((a, b))):
        return contract(a[0], b[0], axes)[None]
    return jax.vmap(partial(contract, axes=axes))(a, b)


def inner(a: SplitComplex, b: SplitComplex) -> SplitComplex:
    """Return a·bᴴ, contracting the last axis of both."""
    return contract(a, b.conj(), (-1, -1))


def multiply_by_adjoint(a: SplitComplex) -> SplitComplex:
    """Return a·aᴴ for a matrix `a`, in half the GEMMs of `inner` if it has both planes.

    The real part is symmetric and the imaginary part antisymmetric, so their sum determines both.
    """
    if a.re is None or a.im is None:
        return inner(a, a)
    total = inner(SplitComplex(a.re + a.im), a.real)
    total += inner(SplitComplex(a.im - a.re), SplitComplex(a.im))
    return SplitComplex(
        total.map(lambda x: (x + x.T) / 2).re, total.map(lambda x: (x - x.T) / 2).re
    )


def sum_arrays(terms: Iterable[SplitComplex]) -> SplitComplex:
    return reduce(add, terms, SplitComplex())


def concatenate(pieces: Sequence[SplitComplex], axis: int) -> SplitComplex:
    """Join pieces that all have the same planes."""
    return jax.tree.map(lambda *planes: jnp.concatenate(planes, axis), *pieces)


def stack(pieces: Sequence[SplitComplex], axis: int) -> SplitComplex:
    """Stack pieces of one shape, with zeros for a plane that only some of them have."""

    def stack_planes(planes: list[Array | None]) -> Array | None:
        template = next((x for x in planes if x is not None), None)
        if template is None:
            return None
        return jnp.stack([jnp.zeros_like(template) if x is None else x for x in planes], axis)

    return SplitComplex(stack_planes([p.re for p in pieces]), stack_planes([p.im for p in pieces]))


def _add_planes(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a + b


def _apply_bilinear(
    multiply: Callable[[Array, Array], Array], a: SplitComplex, b: SplitComplex
) -> SplitComplex:
    def multiply_planes(x: Array | None, y: Array | None) -> Array | None:
        return None if x is None or y is None else multiply(x, y)

    by_re = SplitComplex(multiply_planes(a.re, b.re), multiply_planes(a.re, b.im))
    return (
        by_re
        - SplitComplex(multiply_planes(a.im, b.im))
        + SplitComplex(None, multiply_planes(a.im, b.re))
    )

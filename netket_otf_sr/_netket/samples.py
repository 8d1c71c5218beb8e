"""Samples with their weights and groups, validated and in the form that the Jacobian takes."""

from collections.abc import Callable
from functools import partial
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from netket_otf_sr._jacobian.groups import Groups
from netket_otf_sr._jacobian.model import Inputs
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._netket.config import QGTConfig, get_config
from netket_otf_sr._plan.request import Request
from netket_otf_sr._tracing.internals import evaluate_eagerly, is_concrete

MIN_GROUP_CAPACITY = 8
"""Programs are compiled for a power of two of groups, and for at least this many."""


class Samples(NamedTuple):
    configurations: Array
    """Of shape (..., sites)."""
    weights: Array | None = None
    """Non-negative, of shape (samples,), and not yet normalized. None is uniform."""
    groups: Groups | None = None
    padding: int = 0
    """The number of trailing samples that only make the shards equal."""


def create_samples(
    configurations: Array,
    weights: ArrayLike | None,
    labels: ArrayLike | None,
    group_count: int | None = None,
) -> Samples:
    """Validate the user's `weights` and group `labels`. Invalid tracers give weights of NaN."""
    groups = None
    if weights is not None:
        weights = flatten_per_sample("weights", weights, configurations, "biuf")
        is_valid = _are_valid_weights(weights)
        if is_concrete(is_valid) and not is_valid:
            raise ValueError(
                "weights must be finite and non-negative, and not all zero. "
                f"They range from {weights.min()} to {weights.max()}."
            )
        weights = weights if is_concrete(is_valid) else jnp.where(is_valid, weights, jnp.nan)
    if labels is not None:
        labels = flatten_per_sample("groups", labels, configurations, "biu")
        groups = Groups(labels.astype(np.int32), _get_group_capacity(labels, group_count))
        if not is_concrete(labels):
            is_valid = (labels >= 0) & (labels < group_count)
            weights = jnp.where(is_valid, 1.0 if weights is None else weights, jnp.nan)
    return Samples(configurations, weights, groups)


def flatten_per_sample(name: str, values: ArrayLike, configurations: Array, kinds: str) -> Any:
    """Return `values` with shape (samples,). `kinds` lists the NumPy dtype kinds to accept."""
    array = values if isinstance(values, Array) else np.asarray(values)
    shapes = configurations.shape[:-1], (prod(configurations.shape[:-1]),)
    if array.shape not in shapes:
        raise ValueError(
            f"{name} must have one entry per sample, in the shape "
            f"{' or '.join(map(str, dict.fromkeys(shapes)))}, got {array.shape}."
        )
    if array.dtype.kind not in kinds:
        expected = {"u": "integers", "f": "real numbers", "c": "numbers"}[kinds[-1]]
        raise TypeError(f"{name} must be {expected}, got the dtype {array.dtype}.")
    return array if array.ndim == 1 else array.ravel()


def prepare_inputs(
    apply_fun: Callable[[PyTree, Array], Array],
    parameters: PyTree,
    model_state: PyTree,
    samples: Samples,
    request: Request,
) -> tuple[QGTConfig, Inputs, Groups | None]:
    """Return the plan, and the arrays from which the Jacobian is built."""
    configurations, weights, groups, padding = samples
    request = request._replace(group_count=groups.count) if groups else request
    inputs = Inputs(parameters, model_state, configurations, None)
    get = partial(get_config, apply_fun, request=request, padding=padding)
    if weights is None:
        config, inputs = get(inputs)
    else:
        substituted, weights = _normalize_weights(configurations, weights)
        if is_concrete((configurations, substituted)):
            substituted = jax.device_put(substituted, configurations.sharding)
        config, prepared = get(inputs._replace(samples=substituted, weights=weights))
        if not config.plan.jacobian_config.separable:  # The model would see the substitutes.
            config, prepared = get(inputs._replace(weights=weights))
        inputs = prepared
    return config, inputs, groups


def _are_valid_weights(weights: Array) -> Array:
    return (weights.min() >= 0) & (weights.max() > 0) & (weights.max() < np.inf)


def _get_group_capacity(labels: Any, group_count: int | None) -> int:
    if not (group_count is None or (isinstance(group_count, Integral) and group_count > 0)):
        raise ValueError(f"group_count must be a positive integer or None, got {group_count!r}.")
    if is_concrete(labels):
        with evaluate_eagerly():
            low, high = int(labels.min()), int(labels.max())
        if low < 0 or high >= (group_count or len(labels)):
            raise ValueError(
                f"groups must be labels from 0 to {(group_count or len(labels)) - 1}. "
                f"They range from {low} to {high}."
            )
        group_count = group_count or high + 1
    elif group_count is None:
        raise TypeError("groups is a tracer, so compute_natural_gradient needs group_count.")
    return max(MIN_GROUP_CAPACITY, 1 << (int(group_count) - 1).bit_length())


@jax.jit
def _normalize_weights(configurations: Array, weights: Array) -> tuple[Array, Array]:
    """Also substitute the samples of zero weight, at which log ψ may have no derivative."""
    weights = weights.astype(float)
    weights = weights / weights.max()
    substitute = jax.lax.collapse(configurations, 0, -1)[jnp.argmax(weights)]
    is_zero = (weights == 0).reshape(*configurations.shape[:-1], 1)
    return jnp.where(
        is_zero, substitute[(None,) * (is_zero.ndim - 1)], configurations
    ), weights / weights.sum()

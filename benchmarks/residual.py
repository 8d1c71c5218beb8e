"""An update's true residual and error, by code that shares nothing with the implementations."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.workloads import CACHE, Problem
from netket_otf_sr._linalg.types import PyTree

MAX_OWN_RESIDUAL, MAX_PEER_RESIDUAL = 1e-5, 1e-4
MAX_JACOBIAN_BYTES = 2**29
"""For the direct solve."""


def compute_true_residual(problem: Problem, update: PyTree) -> float:
    """‖(S + shift) x − gradient‖ / ‖gradient‖, from real-valued autodiff."""
    return create_residual_fn(problem)(update)


def create_residual_fn(problem: Problem) -> Callable[..., float]:
    """`compute_true_residual` as a function of the update and optionally of another gradient."""
    point = _to_real(problem.state.parameters)

    def compute_centered_log_psi(coordinates: jax.Array, samples: jax.Array) -> jax.Array:
        log_psi = problem.log_psi(_from_real(problem, coordinates), samples)
        parts = jnp.stack([log_psi.real, log_psi.imag])
        return (parts - parts.mean(1, keepdims=True)) / log_psi.size**0.5

    @jax.jit
    def compute_residual(
        point: jax.Array, samples: jax.Array, b: jax.Array, x: PyTree
    ) -> jax.Array:
        function, x = partial(compute_centered_log_psi, samples=samples), _to_real(x)
        with jax.default_matmul_precision("highest"):  # A GPU's default is TF32.
            (product,) = jax.vjp(function, point)[1](jax.jvp(function, (point,), (x,))[1])
        return jnp.linalg.norm(product + problem.workload.shift * x - b) / jnp.linalg.norm(b)

    return lambda x, gradient=problem.gradient: float(
        compute_residual(point, problem.samples, _to_real(gradient), jax.device_get(x))
    )


def compute_error(name: str, problem: Problem, update: PyTree) -> float:
    """Relative to a direct float64 solve, which is cached. NaN if that solve does not fit."""
    path = CACHE / f"{name}-solution.npy"
    if not path.exists():
        column_bytes = sum(x.nbytes for x in jax.tree.leaves(problem.gradient))
        if 2 * len(problem.samples) * column_bytes > MAX_JACOBIAN_BYTES:
            return np.nan
        CACHE.mkdir(exist_ok=True)
        with jax.default_matmul_precision("highest"):
            np.save(path, _solve_directly(problem))
    expected = np.load(path)
    return float(np.linalg.norm(_to_real(update) - expected) / np.linalg.norm(expected))


def compute_distance(actual: PyTree, expected: PyTree) -> float:
    """‖actual − expected‖ / ‖expected‖."""
    x, y = (np.concatenate(list(map(np.ravel, jax.tree.leaves(z)))) for z in (actual, expected))
    return float(np.linalg.norm(x - y) / np.linalg.norm(y))


def _solve_directly(problem: Problem) -> jax.Array:
    """Solve with the smaller Gram matrix, for the gradient that the implementations receive."""
    point, b = _to_real(problem.state.parameters), _to_real(problem.gradient)
    # The imaginary parts of real parameters are not coordinates.
    is_used = _to_real(
        jax.tree.map(lambda x: 0 * x + 1 + np.iscomplexobj(x) * 1j, problem.gradient)
    )
    (used,) = np.nonzero(is_used)

    def compute_parts(coordinates: jax.Array, sample: jax.Array) -> jax.Array:
        log_psi = problem.state.model.apply(
            {"params": _from_real(problem, coordinates)}, sample[None]
        )
        return jnp.stack([log_psi.real, log_psi.imag]).ravel().astype(float)

    @jax.jit
    def solve(point: jax.Array, samples: jax.Array, b: jax.Array) -> jax.Array:
        def compute_rows(sample: jax.Array) -> jax.Array:
            pullback = jax.vjp(partial(compute_parts, sample=sample), point)[1]
            return jnp.stack([pullback(row)[0][used] for row in jnp.eye(2)])

        rows = jax.lax.map(compute_rows, samples, batch_size=64)
        rows = (rows - rows.mean(0)).reshape(-1, len(used)) / len(samples) ** 0.5
        is_tall, shift = len(rows) > len(used), problem.workload.shift
        gram = rows.T @ rows if is_tall else rows @ rows.T
        factor = jax.scipy.linalg.cho_factor(gram + shift * jnp.eye(len(gram)))
        x = jnp.zeros_like(b)
        for _ in range(3):  # Iterative refinement
            r = b - (rows @ x) @ rows - shift * x
            y = jax.scipy.linalg.cho_solve(factor, r if is_tall else rows @ r)
            x += y if is_tall else (r - y @ rows) / shift
        return x

    return jnp.zeros_like(b).at[used].set(solve(point, problem.samples, b[used]))


def _from_real(problem: Problem, coordinates: jax.Array) -> PyTree:
    parameters = problem.state.parameters
    return jax.tree.map(_join, parameters, ravel_pytree(_split(parameters))[1](coordinates))


def _split(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.stack([x.real, x.imag]).astype(float), tree)


def _join(template: jax.Array, parts: jax.Array) -> jax.Array:
    return parts[0] + 1j * parts[1] if jnp.iscomplexobj(template) else parts[0]


@jax.jit
def _to_real(tree: PyTree) -> jax.Array:
    return ravel_pytree(_split(tree))[0]

"""Recognizes JAX's and NetKet's solvers, and passes any solver's options through `jit`."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import Array
from jax.scipy.sparse.linalg import bicgstab, cg, gmres
from jax.typing import ArrayLike

from netket_otf_sr._linalg.types import PyTree, Solver
from netket_otf_sr._solve.stopping import StoppingRule
from netket_otf_sr._tracing.internals import evaluate_eagerly, is_concrete

_NETKET = nk.optimizer.solver
SPECTRAL_SOLVERS = _NETKET.pinv_smooth, _NETKET.pinv, _NETKET.svd
DIRECT_SOLVERS = _NETKET.cholesky, _NETKET.cholesky_with_fallback, _NETKET.LU, _NETKET.solve


def unwrap_partial(solver: Solver) -> tuple[Solver, dict[str, Any]]:
    """Return the function behind any partials that bind only keywords, and those keywords.

    NetKet's partials bind the function that its decorator wraps. The result is the decorated one.
    """
    options: dict[str, Any] = {}
    while hasattr(solver, "func") and not getattr(solver, "args", ()):
        options = dict(getattr(solver, "keywords", {})) | options
        solver = solver.func
    known = (x for x in SPECTRAL_SOLVERS + DIRECT_SOLVERS if solver is x.__wrapped__)
    return next(known, solver), options


def is_dense_solver(solver: Solver) -> bool:
    """Whether it is one of NetKet's solvers that call `to_dense`."""
    function, _ = unwrap_partial(solver)
    return any(function is x for x in SPECTRAL_SOLVERS + DIRECT_SOLVERS)


def get_stopping_rule(solver: Solver, size: int) -> tuple[Any, bool]:
    """Return the rule of one of JAX's solvers or None, and whether that is all it adds to CG."""
    function, options = unwrap_partial(solver)
    if not any(function is known for known in (cg, gmres, bicgstab)):
        return None, False
    options = {name: value for name, value in options.items() if value is not None}
    options = {"tol": 1e-5, "atol": 0.0, "maxiter": 10 * size} | options
    values = [options.pop(name) for name in StoppingRule._fields]
    rule = get_constant_rule(*map(float, values)) if is_concrete(values) else _create_rule(*values)
    return rule, function is cg and not options


@lru_cache(maxsize=64)
def get_constant_rule(tol: float, atol: float, maxiter: float) -> StoppingRule:
    """It is kept on the device, since copying a number there takes as long as a small product."""
    with evaluate_eagerly():
        return _create_rule(tol, atol, int(min(maxiter, np.iinfo(np.int32).max)))


@cache
def get_device_bool(value: bool) -> Array:
    with evaluate_eagerly():
        return jnp.asarray(value)


def _create_rule(tol: ArrayLike, atol: ArrayLike, maxiter: ArrayLike) -> StoppingRule:
    return StoppingRule(*(jnp.asarray(*x) for x in ((tol, float), (atol, float), (maxiter, "i4"))))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _StaticLeaf:
    value: object


def wrap_static_leaves(tree: PyTree) -> PyTree:
    """Mark integers, strings and functions as static, so that they cross `jit` unchanged."""
    return jax.tree.map(
        lambda x: _StaticLeaf(x) if isinstance(x, int | str) or callable(x) else x, tree
    )


def unwrap_static_leaves(tree: PyTree) -> PyTree:
    def is_wrapped(x: object) -> bool:
        return isinstance(x, _StaticLeaf)

    return jax.tree.map(lambda x: x.value if is_wrapped(x) else x, tree, is_leaf=is_wrapped)

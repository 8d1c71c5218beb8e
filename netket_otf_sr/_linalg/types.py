"""Type aliases for values that JAX has no static type for."""

from collections.abc import Callable
from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""Nested containers of arrays."""
PyTreeDef: TypeAlias = Any
"""A `jax.tree_util.PyTreeDef`, which type checkers cannot resolve."""
Shape: TypeAlias = tuple[int, ...]
StateDict: TypeAlias = dict[str, Any]
"""A Flax state dict: nested dictionaries of arrays, numbers and strings."""
Solver: TypeAlias = Callable[..., Any]
"""Maps (A, b, **options) to (x, info), as the solvers of JAX and NetKet do."""

"""Checks each compiled program against `memory_limit` before it first runs."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
from jax.stages import Wrapped

from netket_otf_sr._linalg.types import PyTreeDef
from netket_otf_sr._tracing.internals import is_compiling, is_concrete

Signature: TypeAlias = tuple[PyTreeDef, tuple[object, ...]]

REPLANNING_MARGIN = 0.8
"""Scales the next plan's budget, so that a small overrun does not cost several compilations."""
MAX_SCALED_REPLAN_COUNT = 2
"""After this many rejected plans with a scaled budget, the smallest plan is tried."""


@dataclass(frozen=True)
class Budget:
    """The bound on the planner's own estimate of a plan's peak memory.

    It starts as `memory_limit`, and shrinks each time that the compiler contradicts the estimate.
    A `byte_count` of 0 stands for the smallest plan.
    """

    byte_count: int
    replan_count: int = 0


class MemoryOverrun(MemoryError):
    """A compiled program needs more than `memory_limit`. Plan again within `next_budget`."""

    def __init__(self, next_budget: Budget) -> None:
        super().__init__("A compiled program exceeds memory_limit.")
        self.next_budget = next_budget


@dataclass(eq=False)
class MemoryGuard:
    """The compiler's figures for the programs of one plan. All sizes are per device."""

    limit: int
    budget: Budget
    estimated_bytes: int
    """The planner's estimate of the peak, or its budget until it has selected a plan."""
    peak_bytes: int = 0
    """The largest figure among the accepted programs."""
    _held_bytes: dict[Wrapped, int] = field(default_factory=dict)
    """By program, the size of its result that stays allocated."""
    _accepted: set[tuple[Wrapped, Signature]] = field(default_factory=set)

    def run(self, program: Wrapped, *arguments: object, copies: int = 0) -> Any:
        """Return `program(*arguments)`, unless it would exceed the limit.

        The first call with each signature compiles ahead of time, and JAX reuses that executable.
        Under a JAX transformation there is no separate executable, and so no check.

        Args:
            program: A function returned by `jax.jit`.
            arguments: Its arguments, whose own size is not counted.
            copies: If the result stays allocated while later programs run, the number of such
                results that exist during this call. It is 2 if the previous step's is still held.

        Raises:
            MemoryOverrun: The program exceeds the limit, and a smaller plan may fit.
            MemoryError: The program exceeds the limit, and its plan is the smallest.
        """
        key = program, _get_signature(arguments)
        if key not in self._accepted and is_concrete(arguments) and not is_compiling():
            self._check(program, arguments, copies)
            self._accepted.add(key)
        return program(*arguments)

    def _check(self, program: Wrapped, arguments: tuple[object, ...], copies: int) -> None:
        statistics = program.lower(*arguments).compile().memory_analysis()
        if statistics is None:  # The backend has no such analysis.
            return
        result_bytes = statistics.output_size_in_bytes
        result_bytes += sum(size for x, size in self._held_bytes.items() if x is not program)
        required_bytes = max(copies, 1) * result_bytes + statistics.temp_size_in_bytes
        if required_bytes > self.limit and self.budget.byte_count:
            overrun = MemoryOverrun(self._shrink_budget(required_bytes))
            raise overrun
        if required_bytes > self.limit:
            raise MemoryError(
                f"No plan fits in memory_limit={self.limit:,} bytes; the compiler needs "
                f"{required_bytes:,} for the smallest."
            )
        self.peak_bytes = max(self.peak_bytes, required_bytes)
        if copies:
            self._held_bytes[program] = statistics.output_size_in_bytes

    def _shrink_budget(self, required_bytes: int) -> Budget:
        """Assume that the estimates of other plans are too low by the same factor."""
        count = self.budget.replan_count
        ratio = REPLANNING_MARGIN * self.limit / required_bytes
        byte_count = int(ratio * self.estimated_bytes) if count < MAX_SCALED_REPLAN_COUNT else 0
        return Budget(byte_count, count + 1)


def _get_signature(arguments: tuple[object, ...]) -> Signature:
    """Return what selects an executable: the pytree structure, array types and static values."""

    def describe_leaf(x: Any) -> object:
        if hasattr(x, "shape"):
            return x.shape, x.dtype
        return type(x) if isinstance(x, int | float | complex) else x

    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple(map(describe_leaf, leaves))

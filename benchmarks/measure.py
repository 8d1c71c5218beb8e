"""Timers and memory readings within one process."""

import re
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import nan
from pathlib import Path
from typing import Any

import jax

OUT_OF_MEMORY_PATTERN = "(?i)out of memory|RESOURCE_EXHAUSTED"
ROUND_COUNT, ROUND_SECONDS = 3, 0.15
"""Warm calls alternate in rounds. In each, a call is repeated for this long."""
MAX_WARM_SECONDS = 1.5
"""A call that has been timed for this long takes no part in further rounds."""
MAX_COMPILE_FRACTION, MAX_ATTEMPTS = 0.03, 3
"""A warm call that spends a larger fraction of its time compiling is repeated."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    first_call: float
    peak_gib: float
    residual: float
    error: float = nan
    """Relative to a direct solve."""


def time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    """Return (seconds, result)."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def time_execution(call: Callable[[], Any], timeout: float = 0) -> tuple[float, Any]:
    """Return (a lower bound on the seconds of a warm call, result), from one first call.

    The bound is the longest interval in which JAX neither traces nor compiles, to within about
    0.1 s of overhead. If an interval reaches a nonzero `timeout`, SIGALRM ends the process.
    """
    start, intervals = time.perf_counter(), []

    def end_interval(*_: Any, **__: Any) -> None:
        nonlocal start
        signal.setitimer(signal.ITIMER_REAL, 0)
        if start is not None:
            intervals.append(time.perf_counter() - start)
        start = None

    def start_interval(*_: Any, **__: Any) -> None:
        nonlocal start
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, timeout)

    with _observe_compilation(end_interval, start_interval):
        start_interval()
        try:
            result = jax.block_until_ready(call())
        finally:
            end_interval()
    return max(intervals), result


def time_round(call: Callable[[], Any]) -> list[float]:
    """Return the seconds of each warm call in one round."""
    times: list[float] = []
    durations: list[float] = []
    attempt_count = 0
    with _observe_compilation(lambda *_, **__: None, lambda _, x, **__: durations.append(x)):
        while sum(times) < ROUND_SECONDS:
            durations.clear()
            seconds, attempt_count = time_call(call)[0], attempt_count + 1
            if sum(durations) <= MAX_COMPILE_FRACTION * seconds or attempt_count >= MAX_ATTEMPTS:
                times.append(seconds)
    return times


def alternate_rounds(timers: Mapping[str, Callable[[], list[float]]]) -> dict[str, float]:
    """Return the median of each timer's rounds. They alternate, so that all see the same load."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(ROUND_COUNT):
        for name, timer in timers.items():
            if sum(times[name]) < MAX_WARM_SECONDS:
                time.sleep(0.05)  # The previous call's BLAS threads may still spin.
                times[name] += timer()
    return {name: statistics.median(x) for name, x in times.items()}


def time_alternately(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Return the median warm seconds of calls in this process."""
    return alternate_rounds({name: partial(time_round, call) for name, call in calls.items()})


def describe_failure(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "not installed"
    if isinstance(error, MemoryError) or re.search(OUT_OF_MEMORY_PATTERN, str(error)):
        return "out of memory"
    return f"refused ({type(error).__name__})"


def read_memory_gib(field: str) -> float:
    """Read VmRSS, or its peak VmHWM. `getrusage` would include the parent's peak."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 2**20


@contextmanager
def _observe_compilation(on_start: Callable, on_end: Callable) -> Iterator[None]:
    """JAX reports a scalar when it starts to trace, lower or compile, and then the duration."""
    jax.monitoring.register_scalar_listener(on_start)
    jax.monitoring.register_event_duration_secs_listener(on_end)
    try:
        yield
    finally:
        jax.monitoring.unregister_scalar_listener(on_start)
        jax.monitoring.unregister_event_duration_listener(on_end)

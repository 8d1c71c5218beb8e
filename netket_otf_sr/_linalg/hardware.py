"""All that depends on the kind of device: its rates, and the sizes and algorithms that suit it."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from math import inf
from numbers import Real
from pathlib import Path

import jax


@dataclass(frozen=True)
class HardwareProfile:
    """The rates and sizes by which plans are ranked. They never change an update's accuracy.

    Example:
        After ``python -m netket_otf_sr profile.json`` has measured the machine::

            hardware = otf.HardwareProfile.load("profile.json")
            sr = nk.optimizer.SR(qgt=otf.QGTOnTheFly(hardware=hardware))
    """

    seconds_per_fma: float
    """Per real multiply-add of a float32 GEMM."""
    float64_cost_ratio: float
    """The time of a float64 GEMM over that of a float32 one."""
    bfloat16_cost_ratio: float
    """The same for bfloat16. Below 1, long rows of the Jacobian are rounded to it."""
    narrow_cost_ratio: float
    """The time per multiply-add of a product with a layer's factors, over that of a large GEMM."""
    seconds_per_byte: float
    """Of an array that an operation reads or writes."""
    allocation_seconds_per_byte: float
    """For writing to a large, newly allocated array."""
    communication_seconds_per_byte: float
    """For sending to another device."""
    operation_seconds: float
    """The overhead of any operation."""
    collective_seconds: float
    """The overhead of an operation that involves all devices."""
    cholesky_seconds_per_n3: float
    """The time of the library's float32 Cholesky factorization, over the cube of its order."""

    max_dense_order: float
    """On one device, Gram matrices up to this order are dense, and larger ones tiled."""
    max_fused_seconds: float
    """A step up to this long builds its Jacobian and solves in one compiled program."""
    half_rate_tile_size: int
    """At this size, a tile's GEMM takes twice as long as its arithmetic."""
    tile_sizes: tuple[int, ...]
    """The upper bounds on a tile's size to try. Smaller tiles are slower, but hold fewer rows."""
    max_contraction_size: int
    """The most columns per GEMM of a Gram matrix."""
    scratch_bytes: tuple[int, ...]
    """The workspaces per chunk to try, in descending order. 0 stands for a single sample."""
    blas_workspace_bytes: int
    """What the BLAS library is given for a GEMM, whatever its size."""
    max_row_chunk_size: int
    """The most samples whose rows are formed at once."""
    min_factoring_gain: float
    """A layer with several positions is factored if its rows are this many times its factors."""
    prefer_gemm_rewrites: bool
    """Whether GEMMs beat XLA's own convolutions, FFTs and small solves on a batch."""
    prefer_batch_minor: bool
    """Whether a forward pass is faster with the samples along the last axis of its arrays."""
    max_thread_count: int
    """On one device, this many threads may share the chains and the local values."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_sequence = field.type == tuple[int, ...]
            numbers = tuple(value) if is_sequence and isinstance(value, list | tuple) else (value,)
            kind = Real if field.type is float else int
            is_valid = numbers and all(isinstance(x, kind) and float(x) >= 0 for x in numbers)
            if not is_valid or (field.name in _POSITIVE_FIELDS and not all(numbers)):
                raise ValueError(f"HardwareProfile has an invalid {field.name}: {value!r}.")
            if is_sequence:
                object.__setattr__(self, field.name, numbers)

    @staticmethod
    def get_default() -> "HardwareProfile":
        """The built-in profile for JAX's default backend."""
        if jax.default_backend() != "cpu":
            return GPU
        # Processes must make the same plan, whatever their processors.
        return CPU if jax.process_count() > 1 or _has_bfloat16() else CPU_WITHOUT_BFLOAT16

    @staticmethod
    def load(path: str | os.PathLike) -> "HardwareProfile":
        """Read a JSON object of fields. Those that it omits have their default values."""
        try:
            return replace(HardwareProfile.get_default(), **json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a hardware profile: {error}") from error

    def save(self, path: str | os.PathLike) -> None:
        """Write the fields that differ from the default profile's, as JSON."""
        default = asdict(self.get_default())
        changed = {name: x for name, x in asdict(self).items() if x != default[name]}
        Path(path).write_text(json.dumps(changed, indent=2) + "\n", "utf-8")

    def get_fma_seconds(self, itemsize: int) -> float:
        """Per real multiply-add of a GEMM on numbers of `itemsize` bytes."""
        ratios = {2: self.bfloat16_cost_ratio, 4: 1, 8: self.float64_cost_ratio}
        return self.seconds_per_fma * ratios[itemsize]

    def estimate_communication_seconds(
        self, device_count: int, collective_count: float, byte_count: float
    ) -> float:
        seconds = self.collective_seconds * collective_count
        return (device_count > 1) * (seconds + self.communication_seconds_per_byte * byte_count)


_POSITIVE_FIELDS = {
    *("seconds_per_fma", "seconds_per_byte", "half_rate_tile_size", "tile_sizes"),
    *("max_contraction_size", "max_row_chunk_size", "max_thread_count"),
}
_CORE_COUNT = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
"""The cores that this process may use."""
_MAX_THREAD_COUNT = 32
"""OpenBLAS has a fixed number of buffers for its callers. Heuristic."""

CPU = HardwareProfile(
    seconds_per_fma=5e-12,
    float64_cost_ratio=2,
    bfloat16_cost_ratio=0.5,
    narrow_cost_ratio=1,
    seconds_per_byte=2.5e-11,
    allocation_seconds_per_byte=3e-10,
    communication_seconds_per_byte=5e-10,
    operation_seconds=2e-6,
    collective_seconds=5e-5,
    cholesky_seconds_per_n3=7.5e-12,
    max_dense_order=512,  # Up to here tiles are no faster, and their loops compile slowly.
    max_fused_seconds=1e-2,
    half_rate_tile_size=64,
    tile_sizes=(1024, 128, 16),
    max_contraction_size=3072,  # XLA repacks its operands, and larger ones miss the cache.
    scratch_bytes=(2**25, 2**22, 2**19, 0),  # A workspace over 32 MiB is paged in at each call.
    blas_workspace_bytes=0,
    max_row_chunk_size=1024,
    min_factoring_gain=1,
    prefer_gemm_rewrites=True,
    prefer_batch_minor=True,
    max_thread_count=min(_CORE_COUNT, _MAX_THREAD_COUNT),
)
"""Fitted on two Zen 5 cores, except for the rates between devices."""

CPU_WITHOUT_BFLOAT16 = replace(
    CPU,
    seconds_per_fma=1.3e-11,
    bfloat16_cost_ratio=1.6,
    narrow_cost_ratio=2.5,
    cholesky_seconds_per_n3=1e-11,
    min_factoring_gain=1.5,
)
"""With the arithmetic's rates measured on two AVX2 cores."""

GPU = HardwareProfile(
    seconds_per_fma=4e-14,
    float64_cost_ratio=1,
    bfloat16_cost_ratio=0.07,
    narrow_cost_ratio=1,
    seconds_per_byte=4e-13,
    allocation_seconds_per_byte=4e-13,
    communication_seconds_per_byte=2e-11,
    operation_seconds=5e-6,
    collective_seconds=3e-5,
    cholesky_seconds_per_n3=1.5e-14,
    max_dense_order=inf,
    max_fused_seconds=inf,
    half_rate_tile_size=256,
    tile_sizes=(8192, 2048, 256, 16),
    max_contraction_size=8192,  # Tensor cores truncate, so the error of a longer sum is biased.
    scratch_bytes=(2**32, 2**31, 2**30, 2**28, 2**26, 2**22, 0),
    blas_workspace_bytes=2**25,  # XLA's choice from Hopper on. Older cards get less.
    max_row_chunk_size=16384,
    min_factoring_gain=1,
    prefer_gemm_rewrites=False,
    prefer_batch_minor=False,
    max_thread_count=1,
)
"""Assumed from the nominal rates of an H100 on a 400 Gbit/s link."""


@cache
def _has_bfloat16() -> bool:
    return any("avx512_bf16" in file.read_text() for file in Path("/proc").glob("cpuinfo"))


@contextmanager
def full_precision() -> Iterator[None]:
    """For tracing a model or its derivatives, whose products a GPU would otherwise run in TF32."""
    with jax.default_matmul_precision("highest"):
        yield

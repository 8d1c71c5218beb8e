"""The options that a plan depends on."""

from typing import Any, NamedTuple

from netket_otf_sr._linalg.shards import SINGLE, Shards
from netket_otf_sr._solve.stage import Method

METHODS: dict[str, Method | None] = {
    "auto": None,
    **{method.name.lower(): method for method in Method},
    "general": None,
}
"""The solver that each value of the option `method` forces, if any."""


class Request(NamedTuple):
    """The arguments of `QGTOnTheFly` and `QGTJacobian`. Planning needs their defaults resolved."""

    mode: str | None = None
    method: str = "auto"
    chunk_size: int | None = None
    memory_limit: Any = None
    """In bytes per device."""
    hardware: Any = None
    """A `HardwareProfile`."""
    centered: bool = True
    stores_rows: bool = False
    needs_diagonal: bool = False
    group_count: int = 0
    """The maximum number of groups, or 0 if all samples are centered together."""
    shards: Shards = SINGLE

    @property
    def holomorphic(self) -> bool:
        return self.mode == "holomorphic"

    @property
    def forced_method(self) -> Method | None:
        return METHODS[self.method]

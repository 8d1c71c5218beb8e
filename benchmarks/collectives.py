"""The collective operations of a compiled program."""

import re
from math import prod
from typing import NamedTuple

import jax

KINDS = "all-reduce", "reduce-scatter", "all-gather", "all-to-all", "collective-permute"
INSTRUCTION = re.compile(rf"%([\w.-]+) = (.*?) ({'|'.join(KINDS)})(?:-start)?\(")
ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    entries: int
    """The size of its largest result."""
    bytes: int
    """The total over its results on one device."""


def parse_collectives(compiled: jax.stages.Compiled) -> dict[str, Collective]:
    """Return the program's collectives by instruction name."""
    collectives = {}
    for name, types, kind in INSTRUCTION.findall(compiled.as_text()):
        arrays = [
            (prod(int(n) for n in shape.split(",") if n), int(bits or 8) // 8)
            for bits, shape in ARRAY.findall(types)
        ]
        collectives[name] = Collective(kind, max(arrays)[0], sum(n * size for n, size in arrays))
    return collectives

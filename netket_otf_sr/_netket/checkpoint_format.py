"""The bytes of a checkpoint: Flax's msgpack, which from format 2 on ends in its own SHA-256."""

import hashlib

import jax
from flax import serialization

from netket_otf_sr._linalg.types import StateDict

CHECKSUM_KEY = "sha256"
CHECKSUM_SIZE = hashlib.sha256().digest_size


def encode_checkpoint(entries: StateDict) -> bytes:
    """Serialize `entries` and, as the last entry, the checksum of all preceding bytes."""
    entries = jax.tree.map(lambda x: x, entries) | {CHECKSUM_KEY: bytes(CHECKSUM_SIZE)}
    # Only `in_place` preserves the order of the keys. It modifies the copy made above.
    body = memoryview(serialization.msgpack_serialize(entries, in_place=True))[:-CHECKSUM_SIZE]
    return b"".join([body, hashlib.sha256(body).digest()])


def decode_checkpoint(data: bytes, name: str) -> StateDict:
    """Return the entries in `data`. Errors refer to it as `name`."""
    try:
        entries = serialization.msgpack_restore(data)
        is_valid = "variables" in entries["driver"]["state"] and "format" in entries["sr"]
        has_checksum = len(entries) > 2 or entries["sr"]["format"] == 2
    except MemoryError:
        raise
    except Exception:  # Arbitrary bytes make msgpack and NumPy raise many types of exception.
        is_valid = has_checksum = False
    if has_checksum:
        checksum = hashlib.sha256(memoryview(data)[:-CHECKSUM_SIZE]).digest()
        is_valid &= checksum == entries.get(CHECKSUM_KEY)
    if not is_valid:
        raise ValueError(f"{name} is damaged, or was not written by save_checkpoint.")
    return entries

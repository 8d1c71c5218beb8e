"""How a Jacobian's blocks enter a Gram matrix, in either implementation."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from netket_otf_sr._jacobian.blocks import Block
from netket_otf_sr._jacobian.blocks.factored import Factored, get_mask
from netket_otf_sr._jacobian.jacobian import Jacobian
from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.vector import get_plane_sizes

MIN_BFLOAT16_COLUMNS = 2048
"""Spread over this many columns, rounding errors cost few iterations on the benchmark."""


def get_row_dtype(
    hardware: HardwareProfile, dtype: np.dtype, is_exact: bool, column_count: int
) -> np.dtype:
    """Return bfloat16 if it is faster, else `dtype`. Rounded rows keep the matrix positive."""
    is_faster = column_count >= MIN_BFLOAT16_COLUMNS and hardware.bfloat16_cost_ratio < 1
    return np.dtype(jnp.bfloat16) if is_faster and not is_exact else dtype


def count_columns(jacobian: Jacobian, blocks: Sequence[Block]) -> int:
    """Return the real coordinates of these blocks that enter ĴĴᴴ."""
    total = sum(sum(get_plane_sizes(jacobian.get_leaf_specs(block))) for block in blocks)
    return total - count_masked_columns(blocks)


def count_masked_columns(blocks: Sequence[Block]) -> int:
    return sum(mask.zero_column_count for mask in map(get_mask, blocks) if mask)


def split_blocks(
    blocks: Sequence[Block], cotangent_indices: range, is_outer: Callable[[Block], bool]
) -> tuple[list[Factored], list[Block]]:
    """Split the blocks of these cotangents into those used as outer products and as rows."""
    used = [block for block in blocks if set(block.cotangent_indices) & set(cotangent_indices)]
    outer_blocks = [block for block in used if isinstance(block, Factored) and is_outer(block)]
    return outer_blocks, [block for block in used if not is_outer(block)]


def group_coupled_cotangents(blocks: Sequence[Block], cotangent_indices: range) -> list[range]:
    """Return the diagonal blocks of ĴĴᴴ: two if no parameter changes both modulus and phase."""
    if any(len(block.cotangent_indices) > 1 for block in blocks):
        return [cotangent_indices]
    return [range(c, c + 1) for c in cotangent_indices]

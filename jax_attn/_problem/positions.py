"""The positions of queries (p) and keys (j), which windows, causal masks and ALiBi read. By default, their indices."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.grid import Grid, Span
from jax_attn._problem.operands import Arrays, Operand, saturating_add
from jax_attn._problem.option import Block, Option

OFFSETS = Operand("offsets", "b", np.int32)
QUERY_POSITIONS = Operand("query_positions", "bt", np.int32)
KEY_POSITIONS = Operand("key_positions", "bs", np.int32)


@dataclass(frozen=True)
class Placement(Option):
    """Says where the tokens are. A call has at most one, and only if another of its options needs positions."""


@dataclass(frozen=True)
class Offsets(Placement):
    """Query i is at p = i + offset. That serves either alignment, caches, sequence shards and ring steps."""

    argument = "`query_offset` or bottom-right alignment"
    operands = (OFFSETS,)

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        return {OFFSETS: saturating_add(arrays[OFFSETS], block.first_query - block.first_key)}


@dataclass(frozen=True)
class Positions(Placement):
    """Each query and each key has an explicit position, in any order."""

    argument = "`query_positions`"
    operands = (QUERY_POSITIONS, KEY_POSITIONS)
    registers_per_score = 0.5


def relative_positions(grid: Grid) -> tuple[Span, Span]:
    """Returns p and j, shifted by a common amount, so that only their difference is meaningful.

    An offset cannot say more, because `at_block` folds a block's first key into it.
    """
    if QUERY_POSITIONS in grid:
        return grid.span(QUERY_POSITIONS), grid.span(KEY_POSITIONS)
    offset = grid[OFFSETS] if OFFSETS in grid else jnp.int32(0)
    queries, keys = grid.queries, grid.keys
    return Span(offset, offset), Span(keys.least - queries.greatest, keys.greatest - queries.least)


def excess(a: Array, b: Array) -> Array:
    """Returns max(a - b, 0) as uint32, which holds the distance between any two int32."""
    return jnp.maximum(a, b).astype(np.uint32) - b.astype(np.uint32)

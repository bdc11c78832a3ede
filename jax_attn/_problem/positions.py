"""Where queries and keys are: p and j, which windows, causal masks and ALiBi read. By default they are the indices."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.grid import Grid, Span
from jax_attn._problem.operands import Arrays, Operand, saturating_add
from jax_attn._problem.option import Block, Option


@dataclass(frozen=True)
class Placement(Option):
    """A call has at most one, and only if another of its options needs positions."""


@dataclass(frozen=True)
class Offsets(Placement):
    """Query i is at p = i + offset. That serves either alignment, caches, sequence shards and ring steps."""

    argument = "`query_offset` or bottom-right alignment"
    operands = (Operand("offsets", "b", np.int32),)

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        return {"offsets": saturating_add(arrays["offsets"], block.first_query - block.first_key)}


@dataclass(frozen=True)
class Positions(Placement):
    """Each query and each key has its own, in any order."""

    argument = "`query_positions`"
    operands = (Operand("query_positions", "bt", np.int32), Operand("key_positions", "bs", np.int32))
    registers_per_score = 0.5


def relative_positions_in(grid: Grid) -> tuple[Span, Span]:
    """p and j, less some amount that is the same for both, so that only their difference has a meaning.

    An offset cannot say more: in a block, it is moved by the distance between the first query and the first key.
    """
    if "query_positions" in grid:
        return grid.span("query_positions"), grid.span("key_positions")
    offset = grid["offsets"] if "offsets" in grid else jnp.int32(0)
    queries, keys = grid.queries, grid.keys
    return Span(offset, offset), Span(keys.least - queries.greatest, keys.greatest - queries.least)


def excess(a: Array, b: Array) -> Array:
    """By how much `a` is above `b`, or 0. It is uint32, which holds the distance between any two int32."""
    return jnp.maximum(a, b).astype(np.uint32) - b.astype(np.uint32)

"""Which keys a query sees. A score is visible if every mask of the call says so."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.option import Block, Mask
from jax_attn._problem.positions import excess, relative_positions

UNLIMITED = 2**32 - 1  # No two positions are further apart.

QUERY_LENGTHS = Operand("query_lengths", "b", np.int32)
KEY_LENGTHS = Operand("key_lengths", "b", np.int32)
LEFT_SIDES = Operand("lefts", "b", np.uint32)
RIGHT_SIDES = Operand("rights", "b", np.uint32)
QUERY_SEGMENTS = Operand("query_segments", "bt", np.int32)
KEY_SEGMENTS = Operand("key_segments", "bs", np.int32)
DENSE_MASK = Operand("mask", "bnts", np.bool_, is_large=True)


@dataclass(frozen=True)
class QueryLengths(Mask):
    """Each example's number of queries, from 0 to T. Unlike other masks, a length also keeps NaN out of products."""

    argument = "`query_seq_lengths`"
    operands = (QUERY_LENGTHS,)

    def visible(self, grid: Grid) -> Array:
        return grid.queries.least < grid[QUERY_LENGTHS]

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        return {QUERY_LENGTHS: (arrays[QUERY_LENGTHS] - block.first_query).clip(0, block.queries)}


@dataclass(frozen=True)
class KeyLengths(Mask):
    """Each example's number of keys, from 0 to S."""

    argument = "`key_value_seq_lengths`"
    operands = (KEY_LENGTHS,)

    def visible(self, grid: Grid) -> Array:
        return grid.keys.least < grid[KEY_LENGTHS]

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        return {KEY_LENGTHS: (arrays[KEY_LENGTHS] - block.first_key).clip(0, block.keys)}


@dataclass(frozen=True)
class Left(Mask):
    """The left edge of a sliding window: a query at position p sees the keys at positions j >= p - side."""

    side: int = UNLIMITED
    argument = "`local_window_size`"
    needs_positions = True

    @property
    def tuning_key(self) -> str:
        return super().tuning_key + f" {self.side}" * (not self.operands)

    def constants(self) -> dict[str, np.generic]:
        return {"left": np.uint32(self.side)}

    def visible(self, grid: Grid) -> Array:
        p, j = relative_positions(grid)
        return excess(p.least, j.greatest) <= (grid[LEFT_SIDES] if self.operands else np.uint32(self.side))


@dataclass(frozen=True)
class Right(Mask):
    """The right edge: a query at position p sees the keys at positions j <= p + side. A causal mask has a side of 0."""

    side: int = UNLIMITED
    argument = "`local_window_size`"
    needs_positions = True

    @property
    def tuning_key(self) -> str:
        return "causal" if self.side == 0 else super().tuning_key + f" {self.side}" * (not self.operands)

    def constants(self) -> dict[str, np.generic]:
        return {"right": np.uint32(self.side)}

    def visible(self, grid: Grid) -> Array:
        p, j = relative_positions(grid)
        return excess(j.least, p.greatest) <= (grid[RIGHT_SIDES] if self.operands else np.uint32(self.side))


@dataclass(frozen=True)
class TracedLeft(Left):
    """The side is an operand. The field `side` stays unlimited, since nothing is known of it while tracing."""

    argument = "a traced `local_window_size`"
    operands = (LEFT_SIDES,)


@dataclass(frozen=True)
class TracedRight(Right):
    argument = "a traced `local_window_size`"
    operands = (RIGHT_SIDES,)


@dataclass(frozen=True)
class Segments(Mask):
    """A query sees the keys that have its id."""

    argument = "segment ids"
    operands = (QUERY_SEGMENTS, KEY_SEGMENTS)
    registers_per_score = 0.5

    def visible(self, grid: Grid) -> Array:
        queries, keys = grid.span(QUERY_SEGMENTS), grid.span(KEY_SEGMENTS)
        return (queries.least <= keys.greatest) & (keys.least <= queries.greatest)


@dataclass(frozen=True)
class DenseMask(Mask):
    argument = "`mask`"
    tuning_key = ""  # The key has the shape of its operand instead.
    operands = (DENSE_MASK,)
    registers_per_score = 0.125

    def visible(self, grid: Grid) -> Array:
        return grid.span(DENSE_MASK).greatest

"""Which keys a query sees. A score is visible if every mask of the call says so."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.option import Block, Mask
from jax_attn._problem.positions import excess, relative_positions_in

UNLIMITED = 2**32 - 1  # No two positions are further apart.


@dataclass(frozen=True)
class QueryLengths(Mask):
    """From 0 to T. Unlike other masks, a length also keeps what lies beyond it out of every product."""

    argument = "`query_seq_lengths`"
    operands = (Operand("query_lengths", "b", np.int32),)

    def visible(self, grid: Grid) -> Array:
        return grid.queries.least < grid["query_lengths"]

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        return {"query_lengths": (arrays["query_lengths"] - block.first_query).clip(0, block.queries)}


@dataclass(frozen=True)
class KeyLengths(Mask):
    """From 0 to S."""

    argument = "`key_value_seq_lengths`"
    operands = (Operand("key_lengths", "b", np.int32),)

    def visible(self, grid: Grid) -> Array:
        return grid.keys.least < grid["key_lengths"]

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        return {"key_lengths": (arrays["key_lengths"] - block.first_key).clip(0, block.keys)}


@dataclass(frozen=True)
class Left(Mask):
    """p - side <= j."""

    side: int = UNLIMITED
    argument = "`local_window_size`"
    needs_positions = True

    @property
    def label(self) -> str:
        return super().label + f" {self.side}" * (not self.operands)

    def constants(self) -> dict[str, np.generic]:
        return {"left": np.uint32(self.side)}

    def visible(self, grid: Grid) -> Array:
        p, j = relative_positions_in(grid)
        return excess(p.least, j.greatest) <= (grid["lefts"] if self.operands else np.uint32(self.side))


@dataclass(frozen=True)
class Right(Mask):
    """j <= p + side. A causal mask is a side of 0."""

    side: int = UNLIMITED
    argument = "`local_window_size`"
    needs_positions = True

    @property
    def label(self) -> str:
        return "causal" if self.side == 0 else super().label + f" {self.side}" * (not self.operands)

    def constants(self) -> dict[str, np.generic]:
        return {"right": np.uint32(self.side)}

    def visible(self, grid: Grid) -> Array:
        p, j = relative_positions_in(grid)
        return excess(j.least, p.greatest) <= (grid["rights"] if self.operands else np.uint32(self.side))


@dataclass(frozen=True)
class TracedLeft(Left):
    """The side is an operand. Its constant stays unlimited, which is all that can be said while tracing."""

    argument = "a traced `local_window_size`"
    operands = (Operand("lefts", "b", np.uint32),)


@dataclass(frozen=True)
class TracedRight(Right):
    argument = "a traced `local_window_size`"
    operands = (Operand("rights", "b", np.uint32),)


@dataclass(frozen=True)
class Segments(Mask):
    """A query sees the keys that have its id."""

    argument = "segment ids"
    operands = (Operand("query_segments", "bt", np.int32), Operand("key_segments", "bs", np.int32))
    registers_per_score = 0.5

    def visible(self, grid: Grid) -> Array:
        queries, keys = grid.span("query_segments"), grid.span("key_segments")
        return (queries.least <= keys.greatest) & (keys.least <= queries.greatest)


@dataclass(frozen=True)
class DenseMask(Mask):
    argument = "`mask`"
    label = ""  # Its operand's shape says it.
    operands = (Operand("mask", "bnts", np.bool_, is_large=True),)
    registers_per_score = 0.125

    def visible(self, grid: Grid) -> Array:
        return grid.span("mask").greatest

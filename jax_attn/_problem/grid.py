"""The score matrix, as masks and score changes see it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.operands import Arrays, Operand


class Span(NamedTuple):
    """An interval for each tile: the least and the greatest value that something takes in it."""

    least: Array
    greatest: Array


@dataclass(frozen=True)
class Grid:
    """The score matrix cut into tiles, of one score each unless `tile` says otherwise.

    Every array here has the axes [*B, N, tiles of queries, tiles of keys], with size 1 where it does not vary.
    Queries and keys are numbered within the call, and so from 0 again in a block that has become a call of its own.
    """

    operands: Arrays  # Not yet reduced to tiles. A table has its own axes in place of the last two.
    first_queries: Array
    first_keys: Array
    dtype: np.dtype  # Of the scores.
    tile: tuple[int, int] = (1, 1)

    def __getitem__(self, operand: Operand) -> Array:
        return self.operands[operand]

    def __contains__(self, operand: Operand) -> bool:
        return operand in self.operands

    @property
    def queries(self) -> Span:
        return Span(self.first_queries, self.first_queries + (self.tile[0] - 1))

    @property
    def keys(self) -> Span:
        return Span(self.first_keys, self.first_keys + (self.tile[1] - 1))

    def span(self, operand: Operand) -> Span:
        """The range, within each tile, of an operand that has a value for each query or for each key."""
        x = self[operand]
        if self.tile == (1, 1):
            return Span(x, x)
        rows, columns = (1 if size == 1 else step for size, step in zip(x.shape[-2:], self.tile, strict=True))
        tiled = jnp.reshape(x, (*x.shape[:-2], x.shape[-2] // rows, rows, x.shape[-1] // columns, columns))
        return Span(tiled.min(axis=(-3, -1)), tiled.max(axis=(-3, -1)))

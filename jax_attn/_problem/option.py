"""What an option is. Each is one hashable value, and the layers above ask it for all that they need to know."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import Arrays, Operand, Types

if TYPE_CHECKING:
    from jax_attn._problem.rows import Rows


class Block(NamedTuple):
    """Part of the score matrix: a device's shard, or a step of a ring."""

    first_query: Array | int
    first_key: Array | int
    queries: int
    keys: int


@dataclass(frozen=True)
class Option:
    """Its fields are what is known while tracing. Each has a default, with which a kernel that lacks it is compiled."""

    argument: ClassVar[str]  # How users ask for it, with the arguments' names in backticks.
    operands: ClassVar[tuple[Operand, ...]] = ()
    results: ClassVar[tuple[Operand, ...]] = ()  # More that the forward pass returns. rows.py merges their parts.

    needs_positions: ClassVar[bool] = False  # Whether it reads j - p, from `relative_positions_in`.
    bakes_positions: ClassVar[bool] = False  # Whether its operands are made from p and j.
    is_forward_only: ClassVar[bool] = False  # Whether backward kernels have no use for it.
    # What it costs a CUDA thread beside the score itself: 0.5 for a word of each token, and less for a few steps.
    # It selects the tiles, so raise it if the kernels spill.
    registers_per_score: ClassVar[float] = 0

    @property
    def label(self) -> str:
        """Its part of `Problem.label`: the class's name as words, and any field that changes the work."""
        return re.sub("(?<=.)(?=[A-Z])", "-", type(self).__name__).lower()

    def constants(self) -> dict[str, np.generic]:
        """The numbers that kernels get, by name. They are arguments, so another value needs no other kernel."""
        return {}

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        """Those of its operands that change when `block` becomes a call of its own. All are already cut to size."""
        return {}

    def gradients_from_rows(self, types: Types) -> dict[str, Callable[["Rows"], Array]]:
        """Those of its gradients that take no kernel, since they follow from per-row quantities alone."""
        return {}


@dataclass(frozen=True)
class Mask(Option):
    def visible(self, grid: Grid) -> Array:
        """For single scores, whether each is visible. For larger tiles, False only where no score can be."""
        raise NotImplementedError


@dataclass(frozen=True)
class ScoreChange(Option):
    is_additive: ClassVar[bool] = False  # Whether it adds a term, which may be of any size.
    has_derivative: ClassVar[bool] = False  # Whether it has one other than 1, which backward kernels must then keep.

    def apply(self, scores: Array, grid: Grid) -> Array:
        raise NotImplementedError

    def apply_where(self, visible: Array, scores: Array, grid: Grid) -> Array:
        """So that NaN in a hidden score reaches no gradient."""
        return self.apply(jnp.where(visible, scores, 0), grid)

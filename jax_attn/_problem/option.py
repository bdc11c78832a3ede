"""What an option is. Each is one hashable value, and the layers above ask it for all that they need to know."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import Arrays, Operand, Shapes

if TYPE_CHECKING:
    from jax_attn._problem.rows import RowStatistics

RowGradient = Callable[["RowStatistics"], Array]  # Computes a gradient from per-row quantities alone.


class Block(NamedTuple):
    """A rectangle of the score matrix that runs as a call of its own: a device's shard, or one step of a ring."""

    first_query: Array | int
    first_key: Array | int
    queries: int
    keys: int


@dataclass(frozen=True)
class Option:
    """Its fields are what is known while tracing. Each needs a default, for kernels of calls that lack it."""

    argument: ClassVar[str]  # How error messages refer to it, with the arguments' names in backticks.
    operands: ClassVar[tuple[Operand, ...]] = ()
    results: ClassVar[tuple[Operand, ...]] = ()  # Further results of the forward pass. rows.py merges their parts.

    needs_positions: ClassVar[bool] = False  # Whether it reads key position - query position: see `relative_positions`.
    is_forward_only: ClassVar[bool] = False  # Whether backward kernels have no use for it.
    whole_axes: ClassVar[str] = ""  # The letters of the axes that no mesh may split.
    # The registers that it costs a CUDA thread for each score: 0.5 for one word per token, and less for a few
    # operations. It selects the tiles, so raise it if the kernels spill.
    registers_per_score: ClassVar[float] = 0

    @property
    def tuning_key(self) -> str:
        """Its part of `Problem.tuning_key`, which is stored: the class's name, and any field that changes the work."""
        return re.sub("(?<=.)(?=[A-Z])", "-", type(self).__name__).lower()

    def constants(self) -> dict[str, np.generic]:
        """The numbers that kernels get, by name. They are run-time arguments, so a new value needs no new kernel."""
        return {}

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """The call's sizes that the shapes of the query, the keys and the values do not show."""
        return {}

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        """Returns the operands that change when `block` becomes a call of its own. `arrays` are already cut to it."""
        return {}

    def gradients_from_rows(self, shapes: Shapes) -> dict[Operand, RowGradient]:
        """For each operand whose gradient follows from the row statistics without a kernel, how to compute that."""
        return {}


OptionValues = dict[Option, tuple[Array, ...]]  # Each option with its arrays, in the order of its `operands`.


@dataclass(frozen=True)
class Mask(Option):
    def visible(self, grid: Grid) -> Array:
        """On a grid of single scores, whether each is visible. On larger tiles, False only where no score can be."""
        raise NotImplementedError


@dataclass(frozen=True)
class ScoreChange(Option):
    is_additive: ClassVar[bool] = False  # Whether it adds a term to the score, which may be of any size.
    has_derivative: ClassVar[bool] = False  # Whether d new score / d score is not 1, so backward kernels must keep it.

    def apply(self, scores: Array, grid: Grid) -> Array:
        raise NotImplementedError

    def apply_where(self, visible: Array, scores: Array, grid: Grid) -> Array:
        """Like `apply`, but NaN in a hidden score reaches no gradient."""
        return self.apply(jnp.where(visible, scores, 0), grid)

"""`score_mod` and `mask_mod` as options. Each holds a program, and lists the hoisted operands that it reads."""

import functools
import math
from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.program import bounds, lowering
from jax_attn._mods.program.ir import READS, Program, Step, eval_step
from jax_attn._problem import Arrays, Operand, Option, Shapes
from jax_attn._problem.grid import Grid, Span
from jax_attn._problem.option import Block, Mask, ScoreChange


@dataclass(frozen=True)
class Mod(Option):
    """A user's compiled function. Its operands were computed from the tokens' positions, and booleans are int32.

    In a "per_diagonal" operand, query i and key s read the entry s - i + origin. Only `origin` changes in a block.
    """

    name: ClassVar[str]
    origin: ClassVar[Operand]
    reads_at_once: ClassVar[int] = 1  # How many operands of a token cost as many registers as one.
    program: Program = field(default_factory=Program)
    operands: tuple[Operand, ...] = ()  # type: ignore[misc]

    @functools.cached_property
    def operands_by_name(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in self.operands}

    def reads(self) -> dict[Operand, str]:
        """Each operand that the program reads, with the operation that reads it."""
        return {self.operands_by_name[name]: read for name, read in self.program.reads().items()}

    @property
    def registers_per_score(self) -> float:  # type: ignore[override]
        steps = self.program.steps
        words = {read: sum(0.5 if x.type == "bool" else 1 for x in steps if x.operation == read) for read in READS}
        along_one_axis = max(words["per_query"], words["per_key"]) + words["per_diagonal"]
        length = len(lowering.forward(self.program, expand=False).steps)  # Differentiating the call leaves it as it is.
        return 0.5 * math.ceil(along_one_axis / self.reads_at_once) + math.ceil(words["entry"]) + length // 32

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        if self.origin not in arrays:
            return {}
        return {self.origin: arrays[self.origin] + jnp.int32(block.first_key - block.first_query)}

    def describe(self, shapes: Shapes) -> list[str]:
        """The program's listing, for `explain`."""
        operands = {each.name: f"{shapes[each].dtype}{list(shapes[each].shape)}" for each in self.reads()}
        lines = lowering.forward(self.program, expand=False).lines(operands)
        return [f"{self.name}, as the kernel runs it:", *(f"  {line}" for line in lines)]

    def _evaluate(self, grid: Grid, scores: Array | None = None, is_visible: Array | None = None) -> Array:
        """Runs the program on a grid of single scores. Gradients come only from where `is_visible`, if given."""

        def compute(_: int, step: Step, inputs: list[Array]) -> Array:
            if step.operation not in ("score", *READS):
                return eval_step(step, inputs, grid.dtype)
            x = scores if step.operation == "score" else grid[self.operands_by_name[step.detail]]
            assert x is not None
            if step.operation == "per_diagonal":
                x = bounds.take(x, self._first_diagonals(grid))
            elif step.operation == "entry":
                rank = grid.first_keys.ndim - 2
                x = bounds.take(x.reshape(*x.shape[:rank], math.prod(x.shape[rank:])), inputs[0])
            if is_visible is not None and step.type == "float":
                return jnp.where(is_visible, x, jax.lax.stop_gradient(x))
            return x != 0 if step.type == "bool" else x

        return self.program.run(compute)[0]

    def _first_diagonals(self, grid: Grid) -> Array:
        return grid.keys.least - grid.queries.greatest + grid[self.origin]


@dataclass(frozen=True)
class ScoreMod(Mod, ScoreChange):
    name = "score_mod"
    origin = Operand("score_mod_origin", "b", np.int32)
    argument = "`score_mod`"
    is_additive = True

    @property
    def has_derivative(self) -> bool:  # type: ignore[override]
        steps, (_, slope) = lowering.with_slope(self.program)
        return steps[slope].operation != "literal" or steps[slope].value != 1

    def apply_where(self, visible: Array, scores: Array, grid: Grid) -> Array:
        """At a hidden score the function and its derivatives may be NaN. It also hides a score by returning -inf."""
        visible = visible & (self._evaluate(grid, scores) != -jnp.inf)
        return jnp.broadcast_to(self._evaluate(grid, scores, visible), scores.shape)


@dataclass(frozen=True)
class MaskMod(Mod, Mask):
    name = "mask_mod"
    origin = Operand("mask_mod_origin", "b", np.int32)
    argument = "`mask_mod`"
    reads_at_once = 2  # Each value soon becomes one bit.

    def visible(self, grid: Grid) -> Array:
        return self._evaluate(grid) if grid.tile == (1, 1) else self.span(grid).greatest

    def span(self, grid: Grid) -> Span:
        """For each tile, whether all of it is certain to be visible, and whether any of it may be."""

        def compute(_: int, step: Step, inputs: list[Span]) -> Span:
            if step.operation not in READS:
                return bounds.bound_step(step, inputs, np.dtype(grid.dtype))
            operand = self.operands_by_name[step.detail]
            if step.operation == "entry":
                flat = Span(*(jnp.expand_dims(end, range(grid.first_keys.ndim - end.ndim)) for end in inputs[0]))
                span = bounds.bound_entries(grid[operand], flat, inputs[1:])
            elif step.operation == "per_diagonal":
                span = bounds.bound_windows(grid[operand], self._first_diagonals(grid), sum(grid.tile) - 1)
            else:
                span = grid.span(operand)
            return Span(*(end.astype(bool) for end in span)) if step.type == "bool" else span

        return self.program.run(compute)[0]

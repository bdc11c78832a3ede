"""Users' own functions, as options: a program, and the operands that XLA has computed for it."""

import functools
import math
from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.program import bounds, lowering
from jax_attn._mods.program.steps import READS, Program, Step, apply
from jax_attn._problem.grid import Grid, Span
from jax_attn._problem.operands import Arrays, Operand, Shapes
from jax_attn._problem.option import Block, Mask, Option, ScoreChange


@dataclass(frozen=True)
class Function(Option):
    """Positions are baked into its operands, so only a table of diagonals changes its meaning in a block.

    There, query i and key s read the entry s - i + origin. Boolean operands are int32.
    """

    name: ClassVar[str]
    reads_at_once: ClassVar[int] = 1  # How many operands of a token cost as many registers as one.
    program: Program = field(default_factory=Program)
    operands: tuple[Operand, ...] = ()  # type: ignore[misc]
    origin: ClassVar[Operand]

    def operand_named(self, name: str) -> Operand:
        """The operand that a step of the program refers to."""
        return self._operands_by_name[name]

    @functools.cached_property
    def _operands_by_name(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in self.operands}

    def reads(self) -> dict[Operand, str]:
        """Each operand that the program reads, with the operation that reads it."""
        return {self.operand_named(name): read for name, read in self.program.reads().items()}

    @property
    def registers_per_score(self) -> float:  # type: ignore[override]
        steps = self.program.steps
        words = {
            read: sum(0.5 if step.kind == "bool" else 1 for step in steps if step.operation == read) for read in READS
        }
        along_one_axis = max(words["per_query"], words["per_key"]) + words["per_diagonal"]
        length = len(lowering.value_of(self.program).steps)  # The same once the call has been differentiated.
        return 0.5 * math.ceil(along_one_axis / self.reads_at_once) + math.ceil(words["entry"]) + length // 32

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        if self.origin not in arrays:
            return {}
        return {self.origin: arrays[self.origin] + jnp.int32(block.first_key - block.first_query)}

    def describe(self, types: Shapes) -> list[str]:
        """For people."""
        operands = {each.name: f"{types[each].dtype}{list(types[each].shape)}" for each in self.reads()}
        return [
            f"{self.name}, as the kernel runs it:",
            *(f"  {line}" for line in lowering.value_of(self.program).lines(operands)),
        ]

    def _evaluate(self, grid: Grid, scores: Array | None = None, live: Array | None = None) -> Array:
        """For single scores. Gradients come only from those that are `live`."""

        def compute(_: int, step: Step, inputs: list[Array]) -> Array:
            if step.operation not in ("score", *READS):
                return apply(step, inputs, grid.dtype)
            x = self._read(step, inputs, grid) if step.detail else scores
            assert x is not None
            if live is not None and step.kind == "float":
                return jnp.where(live, x, jax.lax.stop_gradient(x))
            return x != 0 if step.kind == "bool" else x

        return self.program.run(compute)[0]

    def _read(self, step: Step, inputs: list[Array], grid: Grid) -> Array:
        x = grid[self.operand_named(step.detail)]
        if step.operation == "per_diagonal":
            return bounds.take(x, self._first_diagonals(grid))
        if step.operation == "entry":
            rank = grid.first_keys.ndim - 2
            return bounds.take(x.reshape(*x.shape[:rank], math.prod(x.shape[rank:])), inputs[0])
        return x

    def _first_diagonals(self, grid: Grid) -> Array:
        return grid.keys.least - grid.queries.greatest + grid[self.origin]


@dataclass(frozen=True)
class ScoreMod(Function, ScoreChange):
    name = "score_mod"
    origin = Operand("score_mod_origin", "b", np.int32)
    argument = "`score_mod`"
    is_additive = True

    @property
    def has_derivative(self) -> bool:  # type: ignore[override]
        return not lowering.has_slope_one(self.program)

    def apply_where(self, visible: Array, scores: Array, grid: Grid) -> Array:
        """The function may make anything of a hidden score, and of its derivatives there. It may also hide one."""
        live = visible & (self._evaluate(grid, scores) != -jnp.inf)
        return jnp.broadcast_to(self._evaluate(grid, scores, live), scores.shape)


@dataclass(frozen=True)
class MaskMod(Function, Mask):
    name = "mask_mod"
    origin = Operand("mask_mod_origin", "b", np.int32)
    argument = "`mask_mod`"
    reads_at_once = 2  # Each soon becomes one bit.

    def visible(self, grid: Grid) -> Array:
        return self._evaluate(grid) if grid.tile == (1, 1) else self.span(grid).greatest

    def span(self, grid: Grid) -> Span:
        """For each tile, whether all of it is certain to be visible, and whether any of it may be."""

        def compute(_: int, step: Step, inputs: list[Span]) -> Span:
            if step.operation == "entry":
                flat = Span(*(jnp.expand_dims(end, range(grid.first_keys.ndim - end.ndim)) for end in inputs[0]))
                span = bounds.of_entries(grid[self.operand_named(step.detail)], flat, inputs[1:])
            elif step.operation == "per_diagonal":
                span = bounds.of_windows(
                    grid[self.operand_named(step.detail)], self._first_diagonals(grid), sum(grid.tile) - 1
                )
            elif step.operation in READS:
                span = grid.span(self.operand_named(step.detail))
            else:
                return bounds.bound(step, inputs, np.dtype(grid.dtype))
            return Span(*(end.astype(bool) for end in span)) if step.kind == "bool" else span

        return self.program.run(compute)[0]

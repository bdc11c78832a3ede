"""From q.k to the score. Changes apply in the order of `READERS` in _api/readers.py, which both kernels repeat."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import Operand, Shapes
from jax_attn._problem.option import RowGradient, ScoreChange
from jax_attn._problem.positions import excess, relative_positions

SCALES = Operand("scales", "b", np.float32, has_gradient=True)
BIAS = Operand("bias", "bnts", has_gradient=True, is_large=True)
SLOPES = Operand("slopes", "bn", np.float32, has_gradient=True)


@dataclass(frozen=True)
class Scale(ScoreChange):
    """A constant, positive scale of ordinary size. Kernels fold it into their exponentials, and it has no gradient."""

    factor: float = 1.0
    argument = "`scale`"
    tuning_key = ""

    def constants(self) -> dict[str, np.generic]:
        return {"scale": np.float32(self.factor)}

    def apply(self, scores: Array, grid: Grid) -> Array:
        return scores * self.factor


@dataclass(frozen=True)
class TracedScale(ScoreChange):
    """A scale that is an operand, and may have any sign and size. A call has either this or `Scale`."""

    argument = "a traced or non-positive `scale`"
    operands = (SCALES,)

    def apply(self, scores: Array, grid: Grid) -> Array:
        return scores * grid[SCALES]


@dataclass(frozen=True)
class SoftCap(ScoreChange):
    cap: float = 1.0
    argument = "`logits_soft_cap`"
    has_derivative = True

    def constants(self) -> dict[str, np.generic]:
        return {"soft_cap": np.float32(self.cap), "inverse_soft_cap": np.float32(1 / self.cap)}

    def apply(self, scores: Array, grid: Grid) -> Array:
        return self.squash(scores)

    def squash(self, scores: Array) -> Array:
        return self.cap * jnp.tanh(scores / self.cap)


@dataclass(frozen=True)
class Bias(ScoreChange):
    """Adds an array to the scores. It is float32, bfloat16 or float16, whatever the query's dtype."""

    argument = "`bias`"
    tuning_key = ""  # The key has the shape of its operand instead.
    operands = (BIAS,)
    is_additive = True

    def apply(self, scores: Array, grid: Grid) -> Array:
        return scores + grid[BIAS].astype(scores.dtype)

    def gradients_from_rows(self, shapes: Shapes) -> dict[Operand, RowGradient]:
        return {BIAS: lambda rows: rows.d_all_scores[..., None]} if shapes[BIAS].shape[-1] == 1 else {}


@dataclass(frozen=True)
class Alibi(ScoreChange):
    argument = "`alibi_slopes`"
    operands = (SLOPES,)
    needs_positions = True
    registers_per_score = 0.25
    is_additive = True

    def apply(self, scores: Array, grid: Grid) -> Array:
        (p, _), (j, _) = relative_positions(grid)
        return scores - grid[SLOPES] * (excess(p, j) + excess(j, p)).astype(scores.dtype)

"""From q.k to the score. Changes apply in the order of `READERS` in _api/options.py, which both kernels repeat."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import Operand, Types
from jax_attn._problem.option import ScoreChange
from jax_attn._problem.positions import excess, relative_positions_in
from jax_attn._problem.rows import Rows


@dataclass(frozen=True)
class Scale(ScoreChange):
    """Positive, and of an ordinary size. Kernels make it part of their products, and need no derivative of it."""

    factor: float = 1.0
    argument = "`scale`"
    label = ""

    def constants(self) -> dict[str, np.generic]:
        return {"scale": np.float32(self.factor)}

    def apply(self, scores: Array, grid: Grid) -> Array:
        return scores * self.factor


@dataclass(frozen=True)
class TracedScale(ScoreChange):
    """Of any sign and size. A call has either this or `Scale`."""

    argument = "a traced or non-positive `scale`"
    operands = (Operand("scales", "b", np.float32, has_gradient=True),)

    def apply(self, scores: Array, grid: Grid) -> Array:
        return scores * grid["scales"]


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
    """In float32, bfloat16 or float16, whatever the query's dtype."""

    argument = "`bias`"
    label = ""  # Its operand's shape says it.
    operands = (Operand("bias", "bnts", has_gradient=True, is_large=True),)
    is_additive = True

    def apply(self, scores: Array, grid: Grid) -> Array:
        return scores + grid["bias"].astype(scores.dtype)

    def gradients_from_rows(self, types: Types) -> dict[str, Callable[[Rows], Array]]:
        return {"d_bias": lambda rows: rows.d_all_scores[..., None]} if types["bias"].shape[-1] == 1 else {}


@dataclass(frozen=True)
class Alibi(ScoreChange):
    argument = "`alibi_slopes`"
    operands = (Operand("slopes", "bn", np.float32, has_gradient=True),)
    needs_positions = True
    registers_per_score = 0.25
    is_additive = True

    def apply(self, scores: Array, grid: Grid) -> Array:
        (p, _), (j, _) = relative_positions_in(grid)
        return scores - grid["slopes"] * (excess(p, j) + excess(j, p)).astype(scores.dtype)

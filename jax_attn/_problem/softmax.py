"""The options that act on a whole row."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.operands import REMAINDER, Arrays, Operand, Types
from jax_attn._problem.option import Block, Option
from jax_attn._problem.rows import Rows


@dataclass(frozen=True)
class Sinks(Option):
    """One more logit in each row, with no value."""

    argument = "`sinks`"
    operands = (Operand("sinks", "bn", np.float32, has_gradient=True),)
    is_forward_only = True

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        """The sink goes with the first key, so that a row's blocks count it once."""
        return {"sinks": jnp.where(block.first_key == 0, arrays["sinks"], -jnp.inf)}

    def gradients_from_rows(self, types: Types) -> dict[str, Callable[[Rows], Array]]:
        return {"d_sinks": lambda rows: rows.d_sink.sum(axis=-1)}

    @staticmethod
    def weights(arrays: Arrays) -> Array:
        """[*B,N,T]: what the sink adds to each row's sum of weights, with the statistics held fixed."""
        sinks, row_sum = arrays["sinks"][..., None], arrays["row_sum"]
        return jnp.exp(jnp.where(row_sum == 0, -jnp.inf, sinks - arrays["row_max"])) / jnp.where(
            row_sum == 0, 1, row_sum
        )


@dataclass(frozen=True)
class MaxLogit(Option):
    """Returns each row's largest visible score, or -inf. Unlike `row_max`, it leaves the sink out."""

    argument = "`return_max_logit`"
    results = (Operand("max_logit", "bnt", np.float32),)
    is_forward_only = True


@dataclass(frozen=True)
class OutputRemainder(Option):
    """Returns what must be added to a 16-bit output to undo its rounding, and that of the weights that made it.

    A score's gradient is `weight * (d_output . value - d_output . output)`. The two products nearly cancel where one
    key dominates or the values share a large mean, so an error of one rounding in the output can outweigh the result.
    With the remainder, the output is divided by the sum of the weights as they were rounded, so that whatever the
    values have in common cancels exactly. The output itself does not change.

    Differentiation adds this option to a call that has `Config.precise_gradients`.
    """

    argument = "`precise_gradients`"
    label = ""
    results = (REMAINDER,)
    is_forward_only = True

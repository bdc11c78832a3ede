"""The options that act on a whole row."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.operands import REMAINDER, ROW_MAX, ROW_SUM, Arrays, Operand, Shapes
from jax_attn._problem.option import Block, Option, RowGradient

SINKS = Operand("sinks", "bn", np.float32, has_gradient=True)
MAX_LOGIT = Operand("max_logit", "bnt", np.float32)


@dataclass(frozen=True)
class Sinks(Option):
    """One more logit in each row, with no value."""

    argument = "`sinks`"
    operands = (SINKS,)
    is_forward_only = True

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        """The sink goes with the first key, so that a row's blocks count it once."""
        return {SINKS: jnp.where(block.first_key == 0, arrays[SINKS], -jnp.inf)}

    def gradients_from_rows(self, shapes: Shapes) -> dict[Operand, RowGradient]:
        return {SINKS: lambda rows: rows.d_sink.sum(axis=-1)}

    @staticmethod
    def weights(arrays: Arrays) -> Array:
        """[*B,N,T]: what the sink adds to each row's sum of weights, with the statistics held fixed."""
        sinks, row_sum = arrays[SINKS][..., None], arrays[ROW_SUM]
        return jnp.exp(jnp.where(row_sum == 0, -jnp.inf, sinks - arrays[ROW_MAX])) / jnp.where(row_sum == 0, 1, row_sum)


@dataclass(frozen=True)
class MaxLogit(Option):
    """Returns each row's largest visible score, or -inf. Unlike `row_max`, it leaves the sink out."""

    argument = "`return_max_logit`"
    results = (MAX_LOGIT,)
    is_forward_only = True


@dataclass(frozen=True)
class BatchInvariant(Option):
    """Each row is summed in an order that follows from its keys' indices alone, whatever the call's other rows are."""

    argument = "`batch_invariant`"
    whole_axes = "s"  # Merging the shards of a row's keys would round it differently.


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
    tuning_key = ""
    results = (REMAINDER,)
    is_forward_only = True

"""The options that act on a whole row."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.operands import Arrays, Operand, Types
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
class PreciseGradients(Option):
    """Spares the backward pass's `delta`, which is d_output . output, two roundings of 16-bit inputs.

    The output is float32. And where weights are rounded to multiply the values, it is divided by the sum of the rounded
    weights, so that whatever all values have in common passes through exactly.
    """

    argument = "`precise_gradients`"
    is_forward_only = True

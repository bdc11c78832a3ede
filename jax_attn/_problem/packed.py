"""Packed (varlen) sequences, which lie end to end along one example's length axes."""

from dataclasses import dataclass

import numpy as np

from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.option import Block, Option

QUERY_BOUNDS = Operand("query_bounds", "b0", np.int32)
KEY_BOUNDS = Operand("key_bounds", "b0", np.int32)


@dataclass(frozen=True)
class SequenceBounds(Option):
    """Sequence n has the queries from `query_bounds[n]` up to `query_bounds[n + 1]`, and likewise the keys.

    It changes no result, because the call's `Segments`, lengths and `Placement` say the same token by token. So plain
    JAX can ignore it, while a kernel can use it in their place, and begin its tiles where the sequences begin.
    """

    argument = "`cu_seqlens_q`"
    operands = (QUERY_BOUNDS, KEY_BOUNDS)

    def at_block(self, arrays: Arrays, block: Block) -> Arrays:
        """A bound may then lie outside the block."""
        return {
            QUERY_BOUNDS: arrays[QUERY_BOUNDS] - block.first_query,
            KEY_BOUNDS: arrays[KEY_BOUNDS] - block.first_key,
        }

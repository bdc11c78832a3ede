"""Sparse attention: each query attends only to the keys in a list of its own.

`_backends/gathered.py` defines these options, by gathering each query's keys.
"""

from dataclasses import dataclass

import numpy as np

from jax_attn._problem.operands import Operand, Shapes
from jax_attn._problem.option import Option

# The axis c has a list's entries. All query heads of a key head share a list, and with size 1 on k, all heads do.
INDICES = Operand("indices", "btkc", np.int32, is_large=True)
ENTRY_WEIGHTS = Operand("entry_weights", "btkc", np.float32)


@dataclass(frozen=True)
class ChosenKeys(Option):
    """Entry e names the keys from `e * block_size` up to `(e + 1) * block_size`, as far as there are such keys.

    A key that is named twice counts twice. The call's masks hide chosen keys as they hide any, and a key or value that
    a query has not chosen, or cannot see, never enters that query's products.
    """

    block_size: int = 1
    argument = "`indices`"
    operands = (INDICES,)
    whole_axes = "sc"

    @property
    def tuning_key(self) -> str:
        return f"chosen blocks of {self.block_size}"

    def constants(self) -> dict[str, np.generic]:
        return {"block_size": np.int32(self.block_size)}

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        return {"c": shapes[INDICES].shape[-1]}

    def keys_per_query(self, shapes: Shapes) -> int:
        """How many keys a list has room for."""
        return shapes[INDICES].shape[-1] * self.block_size


@dataclass(frozen=True)
class EntryWeights(Option):
    """Returns each entry's attention weight, summed over its keys and over the query heads of each key head."""

    argument = "`return_weights`"
    results = (ENTRY_WEIGHTS,)
    is_forward_only = True


@dataclass(frozen=True)
class ValuesInKeys(Option):
    """Says that `VALUE` was sliced from the first features of `KEY`, as in MLA, so a kernel need not load it.

    Unlike `storage.Latent`, it changes no shape, and can be differentiated. JAX adds the gradients of the two arrays,
    so a first-order backward kernel may return their sum as that of the keys, and zeros as that of the values.
    """

    argument = "`value_head_dim`"

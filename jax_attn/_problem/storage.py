"""How a cache holds its keys and values, and how a batch holds its queries. These options are for inference.

They change where arrays lie and never what attention means: `_backends/unpacked.py` defines them by a plain call for
each example. The keys and values may then have any of `STORED_DTYPES`, whatever the query's is.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.operands import Operand, Types
from jax_attn._problem.option import Option

QUANTISED_DTYPES = (np.dtype(np.int8), np.dtype(jnp.float8_e4m3fn))
STORED_DTYPES = (*map(np.dtype, (np.float32, jnp.bfloat16, np.float16)), *QUANTISED_DTYPES)


@dataclass(frozen=True)
class Storage(Option):
    whole_axes: ClassVar[str] = ""  # Those that no mesh may split.

    def stored_axes(self, axes: str) -> str:
        """Of the keys, the values or their scales, from those that they would have without it."""
        return axes

    def sizes(self, types: Types) -> dict[str, int]:
        """Those of the call that the query, the keys and the values do not show."""
        return {}


@dataclass(frozen=True)
class Stored(Storage):
    """Every call that reads a cache as it is stored has this one."""

    argument = "a cache as it is stored"

    def constants(self) -> dict[str, np.generic]:
        return {"is_stored": np.bool_(True)}


@dataclass(frozen=True)
class Pages(Storage):
    """Key j lies in slot `page_table[j // size] * size + j % size` of a pool, whose axis is p.

    Keys that lie before the first query's window count as freed: their slots and their entries may hold anything.
    """

    size: int = 1
    argument = "`page_table`"
    operands = (Operand("page_table", "b0", np.int32),)
    whole_axes = "ps"

    @property
    def label(self) -> str:
        return f"pages of {self.size}"

    def constants(self) -> dict[str, np.generic]:
        return {"page_size": np.int32(self.size)}

    def stored_axes(self, axes: str) -> str:
        return axes.replace("s", "p")

    def sizes(self, types: Types) -> dict[str, int]:
        return {"s": types["page_table"].shape[-1] * self.size}


@dataclass(frozen=True)
class Layers(Storage):
    """The cache has a leading axis l, of which one entry is read."""

    argument = "`layer`"
    operands = (Operand("layers", "b", np.int32),)
    whole_axes = "l"

    def stored_axes(self, axes: str) -> str:
        return "l" + axes


@dataclass(frozen=True)
class KeyScales(Storage):
    """What stored keys are multiplied by. Its last axis, u, has size 1, and so may any other but k."""

    argument = "`key_scales`"
    operands = (Operand("key_scales", "bsku", np.float32, is_large=True),)


@dataclass(frozen=True)
class ValueScales(Storage):
    argument = "`value_scales`"
    operands = (Operand("value_scales", "bsku", np.float32, is_large=True),)


@dataclass(frozen=True)
class Latent(Storage):
    """The values are the first `width` features of the keys. The operands `value` and `key` are one array."""

    width: int = 0
    argument = "`value_head_dim`"

    @property
    def label(self) -> str:
        return f"latent {self.width}"

    def constants(self) -> dict[str, np.generic]:
        return {"latent_width": np.int32(self.width)}

    def sizes(self, types: Types) -> dict[str, int]:
        return {"v": self.width}


@dataclass(frozen=True)
class Ragged(Storage):
    """The examples along the last batch axis share one query and one set of results, in rows of their own.

    Query i of an example is row `query_starts + i`, up to its `QueryLengths`. Other rows of the results hold anything.
    The starts never fall. What a user's function has for each query lies in the same rows, and the examples share it.
    """

    argument = "`query_starts`"
    operands = (Operand("query_starts", "b", np.int32),)
    whole_axes = "t"

    def sizes(self, types: Types) -> dict[str, int]:
        *_, examples = shape = types["query_starts"].shape
        return {f"b{len(shape) - 1}": examples}


def owners_of(starts: Array, count: int) -> Array:
    """For each of `count` rows, the last example that starts at or before it, or else 0. `starts` never fall."""
    starting_here = jnp.zeros(count + 1, np.int32).at[starts].add(1, mode="drop")
    return (starting_here[:count].cumsum(dtype=np.int32) - 1).clip(0)

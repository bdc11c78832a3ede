"""How a cache holds its keys and values, and how a batch holds its queries. These options are for inference.

They change where arrays lie and never what attention means: `_backends/unpacked.py` defines them by a plain call for
each example. The keys and values may then have any of `STORED_DTYPES`, whatever the query's is.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.operands import KEY, VALUE, Operand, Shapes
from jax_attn._problem.option import Option
from jax_attn._problem.rows import AnyArray

QUANTISED_DTYPES = (np.dtype(np.int8), np.dtype(jnp.float8_e4m3fn))
STORED_DTYPES = (*map(np.dtype, (np.float32, jnp.bfloat16, np.float16)), *QUANTISED_DTYPES)

PAGE_TABLE = Operand("page_table", "b0", np.int32)
LAYER_INDICES = Operand("layers", "b", np.int32)
KEY_SCALES = Operand("key_scales", "bsku", np.float32, is_large=True)
VALUE_SCALES = Operand("value_scales", "bsku", np.float32, is_large=True)
QUERY_STARTS = Operand("query_starts", "b", np.int32)
SCALES_OF = {KEY: KEY_SCALES, VALUE: VALUE_SCALES}


@dataclass(frozen=True)
class Storage(Option):
    def stored_axes(self, axes: str) -> str:
        """The axes of the keys, the values or their scales, given the axes that they would have without it."""
        return axes


@dataclass(frozen=True)
class Stored(Storage):
    """Marks a call that reads a KV cache in its stored form. Every call with another `Storage` option has it."""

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
    operands = (PAGE_TABLE,)
    whole_axes = "ps"

    @property
    def tuning_key(self) -> str:
        return f"pages of {self.size}"

    def constants(self) -> dict[str, np.generic]:
        return {"page_size": np.int32(self.size)}

    def stored_axes(self, axes: str) -> str:
        return axes.replace("ks", "sk").replace("s", "p")  # A pool is never heads-first.

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        return {"s": shapes[PAGE_TABLE].shape[-1] * self.size}


@dataclass(frozen=True)
class Layers(Storage):
    """The cache has a leading axis l, of which one entry is read."""

    argument = "`layer`"
    operands = (LAYER_INDICES,)
    whole_axes = "l"

    def stored_axes(self, axes: str) -> str:
        return "l" + axes


@dataclass(frozen=True)
class KeyScales(Storage):
    """What stored keys are multiplied by. Its last axis, u, has size 1, and so may any other but k."""

    argument = "`key_scales`"
    operands = (KEY_SCALES,)


@dataclass(frozen=True)
class ValueScales(Storage):
    argument = "`value_scales`"
    operands = (VALUE_SCALES,)


@dataclass(frozen=True)
class Latent(Storage):
    """The values are the first `width` features of the keys, as in MLA. `VALUE` and `KEY` are then one array."""

    width: int = 0
    argument = "`value_head_dim`"

    @property
    def tuning_key(self) -> str:
        return f"latent {self.width}"

    def constants(self) -> dict[str, np.generic]:
        return {"latent_width": np.int32(self.width)}

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        return {"v": self.width}


@dataclass(frozen=True)
class Ragged(Storage):
    """Varlen queries: the examples of the last batch axis lie end to end in one query array, and in one output.

    Query i of an example is row `query_starts + i`, up to its `QueryLengths`. Other rows of the results hold anything.
    The starts never fall. What a user's function has for each query lies in the same rows, and the examples share it.
    """

    argument = "`query_starts`"
    operands = (QUERY_STARTS,)
    whole_axes = "t"

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        *_, examples = shape = shapes[QUERY_STARTS].shape
        return {f"b{len(shape) - 1}": examples}


def with_latent_values(arrays: dict[Operand, AnyArray]) -> dict[Operand, AnyArray]:
    """For made-up operands of a `Latent` call: replaces the values and their scales by the keys and theirs."""
    return arrays | {own: arrays[key] for own, key in ((VALUE, KEY), (VALUE_SCALES, KEY_SCALES)) if own in arrays}


def owners_of(starts: Array, count: int) -> Array:
    """For each of `count` rows, the last example that starts at or before it, or else 0. `starts` never fall."""
    starting_here = jnp.zeros(count + 1, np.int32).at[starts].add(1, mode="drop")
    return (starting_here[:count].cumsum(dtype=np.int32) - 1).clip(0)

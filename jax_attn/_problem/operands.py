"""The arrays that a pass takes and returns, and what their axes mean.

Axes are written as letters: b batch (any number of axes, at least one), t queries, s keys, n query heads, k key/value
heads, d head dim, v value head dim; l, p and u, which storage.py defines; and c, which sparse.py does. Digits are the
axes of a user's look-up table, which have any size and are never sharded.

Every array but the query may have size 1 on a batch axis, and an option's operand on its head axis too. It is then
shared along that axis without a copy, and its gradient is summed over it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.typing import DTypeLike


@dataclass(frozen=True)
class Operand:
    """Identifies one array of a pass. Passes exchange dictionaries with these as keys, as in `arrays[QUERY]`."""

    name: str  # What the C++ and CUDA kernels call it.
    axes: str  # In batch-major order. `Config.axes_of` gives the order in a call's layout.
    dtype: DTypeLike | None = None  # Set if kernels take only one. float32 stands for float64 beside a float64 query.
    has_gradient: bool = False
    is_large: bool = False  # If so, kernels read it in place where it is shared. Small operands are broadcast first.
    keeps_shape: bool = False  # If so, it is not broadcast either, although it has no say in how a call is sharded.
    gradient_of: "Operand | None" = field(default=None, repr=False)
    tangent_of: "Operand | None" = field(default=None, repr=False)

    def __hash__(self) -> int:
        return hash(self.name)

    def __lt__(self, other: "Operand") -> bool:
        """JAX sorts the keys of a dictionary to flatten it."""
        return self.name < other.name

    @functools.cached_property
    def gradient(self) -> "Operand":
        """The gradient with respect to this array, which has the same shape and dtype."""
        return replace(self, name=f"d_{self.name}", gradient_of=self, tangent_of=None)

    def tangent(self, direction: int | None = 1) -> "Operand":
        """Its tangent along one of a pass's numbered directions; or for None, its derivative along all of them."""
        return replace(self, name=tangent_name(self.name, direction), gradient_of=None, tangent_of=self)

    @property
    def wrt(self) -> "Operand":
        """The operand that this is the gradient with respect to. One that is not a gradient returns itself."""
        return self.gradient_of or self

    @property
    def primal(self) -> "Operand":
        """The operand that this is a tangent of. One that is not a tangent returns itself."""
        return self.tangent_of or self

    @property
    def is_keyed(self) -> bool:
        """Whether it has a row for each key and key head, as a KV cache does."""
        return "sk" in self.axes

    @property
    def is_table(self) -> bool:
        return self.axes[-1].isdigit()


def tangent_name(name: str, direction: int | None = 1) -> str:
    """What the kernels call the tangent of an array or a variable."""
    return f"t{direction or ''}_{name}"


class Shaped(Protocol):
    """An array, or an abstract value that stands for one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


Arrays = dict[Operand, Array]
Shapes = Mapping[Operand, Shaped]
Avals = Mapping[Operand, ShapedArray]  # JAX's abstract values, which also have a sharding.

QUERY = Operand("query", "btnd", has_gradient=True, is_large=True)
KEY = Operand("key", "bskd", has_gradient=True, is_large=True)
VALUE = Operand("value", "bskv", has_gradient=True, is_large=True)
INPUTS = (QUERY, KEY, VALUE)

# What a forward pass returns. A weight is `exp(score - row_max) / row_sum`, and both statistics count the sink. They
# stay apart because the log-sum-exp would round the sum away under a huge bias. A row with nothing to attend to has 0
# for both, so that nothing which is kept for the backward pass alarms `jax.debug_infs`.
OUTPUT = Operand("output", "btnv")
ROW_MAX = Operand("row_max", "bnt", np.float32)
ROW_SUM = Operand("row_sum", "bnt", np.float32)
RESULTS = (OUTPUT, ROW_MAX, ROW_SUM)
# What rounding to 16 bits took from the output. It is bfloat16 even beside float16, in whose range it would underflow.
REMAINDER = Operand("output_remainder", "btnv", jnp.bfloat16)
OUTPUT_PARTS = (OUTPUT, REMAINDER)
LOG_SUM_EXP = Operand("log_sum_exp", "bnt", np.float32)  # Users get it, and passes only its derivatives.


def accumulation_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def upcast(arrays: Arrays) -> Arrays:
    """Casts every float array to the accumulation dtype, so that no part of a sum is rounded to 16 bits."""
    wide = accumulation_dtype(arrays[QUERY].dtype)
    return {operand: x.astype(wide) if jnp.issubdtype(x.dtype, jnp.floating) else x for operand, x in arrays.items()}


def sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of broadcasting from `shape`: sums `x` over the broadcast axes, in at least float32."""
    axes = [axis for axis, size in enumerate(shape) if size == 1 and x.shape[axis] != 1]
    return x.sum(axes, accumulation_dtype(x.dtype), keepdims=True) if axes else x


def saturating_add(values: Array, addend: Array | int) -> Array:
    """Returns the int32 nearest to each exact sum."""
    limits, addend = np.iinfo(np.int32), jnp.asarray(addend, jnp.int32)
    return values.clip(limits.min - jnp.minimum(addend, 0), limits.max - jnp.maximum(addend, 0)) + addend

"""A call's arrays, and what their axes mean.

An array's axes are written as letters: b batch (any number of axes, at least one), t queries, s keys, n query heads,
k key/value heads, d head dim, v value head dim; and l, p and u as storage.py says. Capitals are their sizes, but
for Dv. Digits are a table's own axes, which have any size and are never split.

Every array but the query may have size 1 on a batch axis, and an option's on its head axis too. It is then shared along
that axis, and its gradient is summed. The gradient of `name` is called `d_name`, and has the same shape and dtype.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

Arrays = dict[str, Array]
Types = Mapping[str, Any]  # Arrays, or anything else that has a shape and a dtype.


class Operand(NamedTuple):
    name: str
    axes: str
    dtype: DTypeLike | None = None  # Where kernels take only one. float32 stands for float64 beside a float64 query.
    has_gradient: bool = False
    is_large: bool = False  # Kernels read it in place where it is shared. The others are broadcast for them.
    keeps_shape: bool = False  # Whether it is not broadcast either, though it has no say in how a call is divided.

    @property
    def is_table(self) -> bool:
        return self.axes[-1].isdigit()


INPUTS = (
    Operand("query", "btnd", has_gradient=True, is_large=True),
    Operand("key", "bskd", has_gradient=True, is_large=True),
    Operand("value", "bskv", has_gradient=True, is_large=True),
)

# What a forward pass returns. A weight is `exp(score - row_max) / row_sum`, and both statistics count the sink. They
# stay apart because the log-sum-exp would round the sum away under a huge bias. A row with nothing to attend to has 0
# for both, so that nothing which is kept for the backward pass alarms `jax.debug_infs`.
RESULTS = (Operand("output", "btnv"), Operand("row_max", "bnt", np.float32), Operand("row_sum", "bnt", np.float32))
# What 16-bit rounding took from the output. It is bfloat16 beside float16 too, in whose range it would underflow.
REMAINDER = Operand("output_remainder", "btnv", jnp.bfloat16)
OUTPUT_PARTS = ("output", REMAINDER.name)  # A pass that takes the output may take the remainder with it.
LOG_SUM_EXP = Operand("log_sum_exp", "bnt", np.float32)  # No pass returns it, but a backward one takes its gradient.

# What a backward pass pulls back, and what a tangent pass returns.
COTANGENTS = ("d_output", "d_log_sum_exp")
TANGENT_RESULTS = (Operand("t_output", "btnv"), Operand("t_log_sum_exp", "bnt", np.float32))


def accumulation_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widened(arrays: Arrays) -> Arrays:
    """A pass's arrays with no float narrower than float32, so that no part of a sum is rounded to 16 bits."""
    wide = accumulation_dtype(arrays["query"].dtype)
    return {name: x.astype(wide) if jnp.issubdtype(x.dtype, jnp.floating) else x for name, x in arrays.items()}


def sum_to(x: Array, shape: tuple[int, ...]) -> Array:
    """The gradient of an array of `shape` from that of its broadcast form, summed in at least float32."""
    axes = [axis for axis, size in enumerate(shape) if size == 1 and x.shape[axis] != 1]
    return x.sum(axes, accumulation_dtype(x.dtype), keepdims=True) if axes else x


def saturating_add(values: Array, addend: Array | int) -> Array:
    """The int32 nearest to each exact sum."""
    limits, addend = np.iinfo(np.int32), jnp.asarray(addend, jnp.int32)
    return values.clip(limits.min - jnp.minimum(addend, 0), limits.max - jnp.maximum(addend, 0)) + addend

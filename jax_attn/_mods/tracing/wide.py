"""64-bit values in a 32-bit kernel. Under `enable_x64`, ids are int64 and timestamps are float64.

Each is read as a high and a low word, where the kernel compares two of them or takes their difference.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def needs_two_words(name: str, dtype: np.dtype, float_dtype: np.dtype) -> bool:
    """Whether a kernel that computes in `float_dtype` applies this primitive to two values of `dtype` word by word."""
    if dtype == np.float64 and float_dtype != dtype:
        return name in (*COMPARISONS, "add", "sub")
    return dtype == np.int64 and name in COMPARISONS


def word_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"{dtype.kind}4")


def high_word(x: Array) -> Array:
    return (x >> 32 if x.dtype == np.int64 else x).astype(word_dtype(x.dtype))


def low_word(x: Array) -> Array:
    if x.dtype == np.int64:
        return (x - 2**31).astype(np.int32)
    rest = lax.stop_gradient(x - lax.reduce_precision(x, 8, 23))
    return jnp.where(jnp.isfinite(rest), rest, 0).astype(np.float32)


def apply_to_words(name: str, a_high: Array, a_low: Array, b_high: Array, b_low: Array) -> Array:
    primitive = getattr(lax, name)
    if name in COMPARISONS:
        return lax.select(a_high == b_high, primitive(a_low, b_low), primitive(a_high, b_high))
    return primitive(a_high, b_high) + primitive(a_low, b_low)

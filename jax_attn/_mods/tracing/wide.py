"""64-bit values in a 32-bit kernel. Under `enable_x64`, ids are int64 and timestamps are float64.

Each is read as a high and a low word, where the kernel compares two of them or takes their difference.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def is_split(name: str, dtype: np.dtype, floats: np.dtype) -> bool:
    """Whether an operation on two values of `dtype` goes by words, in a kernel that computes in `floats`."""
    if dtype == np.float64 and floats != dtype:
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


def by_words(name: str) -> Callable[..., Array]:
    """The operation, as a function of both words of one value and then of the other."""
    return functools.partial(_compared if name in COMPARISONS else _combined, getattr(lax, name))


def _compared(compare: Callable[..., Array], a_high: Array, a_low: Array, b_high: Array, b_low: Array) -> Array:
    return lax.select(a_high == b_high, compare(a_low, b_low), compare(a_high, b_high))


def _combined(combine: Callable[..., Array], a_high: Array, a_low: Array, b_high: Array, b_low: Array) -> Array:
    return combine(a_high, b_high) + combine(a_low, b_low)

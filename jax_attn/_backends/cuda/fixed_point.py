"""Sums that kernels keep as 64-bit integers, so that the order of their atomic additions does not matter."""

import numpy as np
from jax import Array


def to_float(words: Array) -> Array:
    """Converts int64 values, given as pairs of uint32 on the last axis, since JAX may have no 64-bit types."""
    # Reading the low word as signed avoids cancellation between the two words of a small negative sum.
    low, high = (words[..., word].view(np.int32) for word in (0, 1))
    return (high + (low < 0).astype(np.int32)).astype(np.float32) * 2.0**32 + low.astype(np.float32)

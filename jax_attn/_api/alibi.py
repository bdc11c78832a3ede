"""The standard ALiBi slopes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import checks


def alibi_slopes(num_heads: int) -> Array:
    """Returns the standard slopes of ALiBi (Press, Smith and Lewis, 2022), for the `alibi_slopes` argument.

    If `num_heads` is a power of two, slope `h` is `2 ** (-8 * h / num_heads)`, counting from 1. Otherwise it follows
    BLOOM: first the slopes for the next lower power of two, and then slopes 1, 3, 5, ... for the next higher one.

    Args:
        num_heads: The number of query heads.

    Returns:
        `[num_heads]` float32 slopes.
    """
    heads = checks.integer("num_heads", num_heads)
    if heads < 1:
        raise ValueError(f"`num_heads` must be at least 1, got {heads}.")
    below = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, below + 1), np.arange(heads - below) + 0.5])
    return jnp.asarray(2 ** (-8 * steps / below), jnp.float32)

"""The dropout pattern, which every implementation derives in the same way.

Each query and each key of each head draws one random word; a score's fate is a hash of its two words. The words are
ordinary arrays, linear in size, so the pattern survives any layout, tiling, sharding or ring order, and a kernel can
evaluate it in whichever orientation it holds the scores. The CPU and CUDA kernels repeat `keep` and nothing else.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def draw_noise(rng: Array, shape: tuple[int, ...], lengths: tuple[int, int], broadcast: bool) -> tuple[Array, Array]:
    """The queries' and the keys' words, for `shape` = (*batch, heads)."""
    drawn = () if broadcast else shape
    query_noise, key_noise = (
        jnp.broadcast_to(jax.random.bits(side, (*drawn, length), jnp.uint32), (*shape, length))
        for side, length in zip(jax.random.split(rng), lengths, strict=True)
    )
    return query_noise, key_noise


def threshold(rate: float) -> np.uint32:
    """Hashes below this are dropped."""
    return np.uint32(int(rate * 2**32))


def keep(query_word: Array, key_word: Array, rate: float) -> Array:
    """Whether a weight survives. Only the top bits matter to the comparison, so the hash ends with a multiplication."""
    bits = (query_word ^ key_word) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(0x85EBCA77)
    return bits >= threshold(rate)

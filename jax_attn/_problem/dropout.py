"""The dropout pattern, which every implementation derives in the same way.

Each query and each key of each head draws one random word; a score's fate is a hash of its two words. The words are
ordinary arrays, linear in size, so the pattern survives any layout, tiling, sharding or ring order, and a kernel can
evaluate it in whichever orientation it holds the scores. The CPU and CUDA kernels repeat `keep` and nothing else.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import Operand
from jax_attn._problem.option import Option

QUERY_NOISE = Operand("query_noise", "bnt", np.uint32)
KEY_NOISE = Operand("key_noise", "bns", np.uint32)


@dataclass(frozen=True)
class Dropout(Option):
    rate: float = 0.0
    argument = "dropout"
    operands = (QUERY_NOISE, KEY_NOISE)
    registers_per_score = 0.5

    def constants(self) -> dict[str, np.generic]:
        return {"drop_below": np.uint32(int(self.rate * 2**32)), "survivor_scale": np.float32(1 / (1 - self.rate))}

    def keep(self, query_word: Array, key_word: Array) -> Array:
        """Whether a weight survives. Only the top bits matter to the comparison, so the hash ends with a product."""
        bits = (query_word ^ key_word) * np.uint32(0x9E3779B1)
        bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(0x85EBCA77)
        return bits >= jnp.asarray(self.constants()["drop_below"])

    def apply(self, weights: Array, grid: Grid) -> Array:
        return jnp.where(self.keep(grid[QUERY_NOISE], grid[KEY_NOISE]), weights / (1 - self.rate), 0)


def draw_noise(
    rng: Array, shape: tuple[int, ...], lengths: tuple[int, int], broadcast: bool, rows: NamedSharding | None = None
) -> tuple[Array, Array]:
    """Draws the queries' and the keys' words, for `shape` = (*batch, heads). `rows` is the former's sharding."""

    def draw(rng: Array, length: int, sharding: NamedSharding | None) -> Array:
        if broadcast:
            return jnp.expand_dims(jax.random.bits(rng, (length,), jnp.uint32), range(len(shape)))
        return jax.random.bits(rng, (*shape, length), jnp.uint32, out_sharding=sharding)

    query_rng, key_rng = jax.random.split(rng)
    all_keys = rows and rows.update(spec=jax.P(*tuple(rows.spec)[:-1], None))
    return draw(query_rng, lengths[0], rows), draw(key_rng, lengths[1], all_keys)

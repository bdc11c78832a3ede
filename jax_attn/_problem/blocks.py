"""A block of the score matrix is an attention problem of its own, once positions count from its corner."""

import jax.numpy as jnp
from jax import Array

from jax_attn._core.passes import Arrays
from jax_attn._problem.integers import saturating_add
from jax_attn._problem.problem import Config, axes_of


def from_corner(config: Config, block: Arrays, first_query: Array | int, first_key: Array | int) -> Arrays:
    """`block`, whose arrays are already cut to size, with its lengths and offsets made its own."""
    block = dict(block)
    for side, letter, first in (("query", "t", first_query), ("key", "s", first_key)):
        if (name := f"{side}_lengths") in block:
            block[name] = (block[name] - first).clip(0, block[side].shape[sequence_axis(side, config, letter)])
    if config.left is not None or config.right is not None or "slopes" in block:
        shape = block["query"].shape
        zeros = jnp.zeros(shape[1:-2] if config.time_major else shape[:-3], jnp.int32)
        block["offsets"] = saturating_add(block.get("offsets", zeros), jnp.asarray(first_query - first_key, jnp.int32))
    return block


def sequence_axis(name: str, config: Config, letter: str) -> int:
    """Where the array `name` has its queries ("t") or its keys ("s"), whatever the number of batch axes."""
    axes = axes_of(name, config)
    return 0 if axes[0] == letter else axes.index(letter) - len(axes)

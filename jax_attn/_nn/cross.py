"""What a cross cache's `cache_index` records: each example's length, and whether a mask hid some of its keys.

The cache has no variable for a mask, so the index is negative where the keys came with one that hid some:

    n >= 0                 n keys, all shown
    -(capacity + n)        the cache is full, and the mask showed its first n keys
    -n, for n <= capacity  n keys, under any other mask; a later call must bring a mask again

No key is dropped, so a later call with a mask of its own can show any of them.
"""

import jax.numpy as jnp
from jax import Array

from jax_attn._nn.layout import Layout


def index_of(lengths: Array, is_shown: Array, capacity: int, layout: Layout) -> Array:
    """For `lengths` new keys, with a mask that `is_shown` summarises for each slot."""
    slots = layout.count_from(0, capacity)
    is_shown &= slots < layout.over_tokens(lengths)
    shown = is_shown.sum(layout.length_axis, dtype=jnp.int32)
    is_prefix = (is_shown == (slots < layout.over_tokens(shown))).all(layout.length_axis) & (shown > 0)
    masked = jnp.where(is_prefix & (lengths == capacity), -(capacity + shown), -lengths)
    return jnp.where((shown == lengths) | (lengths > capacity), lengths, masked)


def stored_lengths(index: Array, capacity: int) -> Array:
    return jnp.where(index < 0, jnp.minimum(-index, capacity), index)


def shown_lengths(index: Array, capacity: int) -> tuple[Array, Array]:
    """For a call with no mask: how many keys it sees, and whether it lacks the mask that would say which."""
    return jnp.where(index < 0, (-index - capacity).clip(0), index), (index < 0) & (index >= -capacity)

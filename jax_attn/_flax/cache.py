"""The key/value cache. Its names, shapes and meaning are a stored format: see docs/generation.md."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._flax.cache_write import write
from jax_attn._flax.layout import Layout


class Cache(NamedTuple):
    """The fields are named as the modules' variables are, and as Flax's."""

    cached_key: Array  # [*B,capacity,K,D] or [capacity,*B,K,D], after normalisation and rotary embedding.
    cached_value: Array
    cache_index: Array  # [*B] int32: how many tokens each example has been given. Flax's one scalar works too.


def empty_like(key: Array, value: Array, time_major: bool) -> Cache:
    """With the dtype and sharding of `key` and `value`, and their length as its capacity."""
    length_axis = Layout.of(key.shape, time_major).length_axis
    index = jnp.zeros_like(key[..., :0], jnp.int32).sum(axis=(length_axis, -2, -1), dtype=jnp.int32)
    return Cache(jnp.zeros_like(key), jnp.zeros_like(value), index)


def append(cache: Cache, key: Array, value: Array, lengths: Array | int, layout: Layout) -> Cache:
    """Writes each example's first `lengths` tokens after its last. What does not fit is counted, but not written."""
    for name, buffer, new in (("keys", cache.cached_key, key), ("values", cache.cached_value, value)):
        if buffer.ndim != new.ndim or buffer.shape != (*layout.per_token(layout.length(buffer)), *new.shape[-2:]):
            raise ValueError(
                f"The cache holds {name} of shape {buffer.shape} and cannot take new ones of shape {new.shape}: with "
                f"`time_major={layout.time_major}`, only axis {layout.length_axis} may differ. "
                "Initialise the cache for this batch."
            )
    filled = cache.cache_index + lengths
    _require_room(lengths if isinstance(filled, jax.core.Tracer) else filled, layout.length(cache.cached_key))
    return Cache(
        write(cache.cached_key, key, cache.cache_index, lengths, layout),
        write(cache.cached_value, value, cache.cache_index, lengths, layout),
        filled,
    )


def spoil_overflowed(x: Array, cache: Cache, layout: Layout) -> Array:
    """NaN for the examples that have outgrown the cache: under `jit` nothing can be raised."""
    overflowed = layout.over_tokens(cache.cache_index > layout.length(cache.cached_key))
    return jnp.where(jnp.expand_dims(overflowed, range(overflowed.ndim, x.ndim)), jnp.nan, x)


def _require_room(needed: Array | int, capacity: int) -> None:
    if not isinstance(needed, jax.core.Tracer) and (most := np.max(np.asarray(needed), initial=0)) > capacity:
        raise ValueError(
            f"The cache has room for {capacity} tokens, and this call needs room for {most}. "
            "Initialise it for the longest prompt plus all the tokens to be generated."
        )

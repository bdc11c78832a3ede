"""The key/value cache. Its names, shapes and meaning are a stored format: see docs/generation.md."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from jax_attn._flax.cache_write import write
from jax_attn._flax.layout import Layout


class Cache(NamedTuple):
    """The fields are named as the modules' variables are, and as Flax's."""

    cached_key: Array  # [*B,capacity,K,D] or [capacity,*B,K,D], after normalisation and rotary embedding.
    cached_value: Array
    cache_index: Array  # [*B] int32: how many tokens each example has been given. Flax's one scalar works too.


def empty(key: Array, value: Array, time_major: bool) -> Cache:
    """Around two buffers, whose length is its capacity. The index is sharded as their batch is."""
    if not jnp.issubdtype(key.dtype, jnp.floating) or key.dtype.itemsize < 2:
        raise TypeError(
            f"Attention runs in the cache's `dtype`, so that cannot be {key.dtype}. Use bfloat16, float16 or float32."
        )
    index = jnp.zeros(Layout.of(key.shape, time_major).batch, jnp.int32)
    sharding = jax.typeof(key).sharding if isinstance(key, jax.core.Tracer) else key.sharding
    if isinstance(sharding, NamedSharding) and any(sharding.spec):
        spec = (*sharding.spec, *[None] * key.ndim)[time_major:][: index.ndim]
        index = jax.device_put(index, sharding.update(spec=jax.P(*spec)))
    return Cache(key, value, index)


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
    _require_room(filled, lengths, layout.length(cache.cached_key))
    return Cache(
        write(cache.cached_key, key, cache.cache_index, lengths, layout),
        write(cache.cached_value, value, cache.cache_index, lengths, layout),
        filled,
    )


def spoil_overflowed(cache: Cache, capacity: int, x: Array, layout: Layout) -> Array:
    """NaN for the examples that have outgrown the cache: under `jit` nothing can be raised."""
    overflowed = layout.over_tokens(cache.cache_index > capacity)
    return jnp.where(jnp.expand_dims(overflowed, range(overflowed.ndim, x.ndim)), jnp.nan, x)


def _require_room(filled: Array, lengths: Array | int, capacity: int) -> None:
    """Under `jit` all that is known is the size of a chunk without padding."""
    if isinstance(filled, jax.core.Tracer):
        most = lengths if isinstance(lengths, int) else 0
    else:
        most = int(filled.max(initial=0))
    if not jax.export.is_symbolic_dim(capacity) and most > capacity:
        raise ValueError(
            f"The cache has room for {capacity} tokens, and this call needs room for {most}. "
            "Initialise it for the longest prompt plus all the tokens to be generated."
        )

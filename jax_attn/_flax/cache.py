"""The key/value cache. Its names, shapes and meaning are a stored format: see docs/generation.md."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
    capacity, tokens = layout.length(cache.cached_key), layout.length(key)
    filled = cache.cache_index + lengths
    _require_room(lengths if isinstance(filled, jax.core.Tracer) else filled, capacity)

    # A scatter, because `dynamic_update_slice` would shift a padded chunk back over old tokens to make it fit.
    is_token = layout.count_from(0, tokens) < layout.over_tokens(lengths)
    slots = layout.count_from(jnp.zeros(layout.batch, jnp.int32) + cache.cache_index, tokens)
    slots = jnp.where(is_token, slots, capacity)
    return Cache(_write(cache.cached_key, key, slots, layout), _write(cache.cached_value, value, slots, layout), filled)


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


def _write(buffer: Array, new: Array, slots: Array, layout: Layout) -> Array:
    batch_axes = tuple(axis for axis in range(slots.ndim) if axis != layout.length_axis)
    axes = lax.ScatterDimensionNumbers(
        update_window_dims=(slots.ndim, slots.ndim + 1),
        inserted_window_dims=(layout.length_axis,),
        scatter_dims_to_operand_dims=(layout.length_axis,),
        operand_batching_dims=batch_axes,
        scatter_indices_batching_dims=batch_axes,
    )
    return lax.scatter(buffer, slots[..., None], new.astype(buffer.dtype), axes, mode="drop")

"""A cross-attention cache, which holds the keys and values that each example was given last.

It has no variable for a mask. So where a module's keys came with a mask that hid some, `cache_index` is negative:

    n >= 0                 n keys, all shown
    -(capacity + n)        the cache is full, and the mask showed its first n keys
    -n, for n <= capacity  n keys, under any other mask; a later call must bring a mask again
    below -2 * capacity    a mistake: `truncate` was given a negative length

No key is dropped, so a later call with a mask of its own can show any of them.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from jax_attn._api.keywords import POSITIONAL_OPTIONS
from jax_attn._kv_cache import dense
from jax_attn._kv_cache.layer_cache import CacheRead, Chunk, LayerCache, mask_covers, raise_if_known
from jax_attn._problem import meshes


def append(cache: LayerCache, key: Array, value: Array, lengths: Array | int) -> LayerCache:
    """Replaces the keys and values of each example whose length is not 0."""
    filled = dense.append(cache.set(cache_index=jnp.zeros_like(cache.index)), key, value, lengths)
    return filled.set(cache_index=jnp.where(filled.index == 0, cache.index, filled.index))


def record_padding(cache: LayerCache, is_shown: Array, chunk: Chunk) -> LayerCache:
    """Encodes in the index which of the chunk's keys a mask showed. `is_shown` has an entry for each slot."""
    axes, capacity, lengths, axis = cache.axes, cache.capacity, chunk.key_lengths, cache.axes.layout.token_axis
    is_shown &= axes.is_below(lengths, capacity)
    shown = is_shown.sum(axis, dtype=jnp.int32)
    is_prefix = (is_shown == axes.is_below(shown, capacity)).all(axis) & (shown > 0)
    encoded = jnp.where(is_prefix & (lengths == capacity), -(capacity + shown), -lengths)
    return cache.set(cache_index=jnp.where((shown == lengths) | (lengths > capacity), cache.index, encoded))


def read(cache: LayerCache, query: Array, chunk: Chunk, options: Mapping[str, object]) -> CacheRead:
    index, capacity = cache.index, cache.capacity
    if options.get("causal_alignment", "top_left") != "top_left":
        raise ValueError("A cross cache cannot apply `causal_alignment`. Place the queries with `query_offset`.")
    if chunk.padded_keys:
        dense.require_mask_over_slots(options, chunk.padded_keys, capacity)
    elif "key_value_seq_lengths" in options:
        raise ValueError("A cross cache has its own lengths. Pass `key_value_seq_lengths` only along with `inputs_k`.")

    # If no example has a key, most likely the cache was never filled.
    is_invalid = (index > capacity) | (index < -2 * capacity) | (meshes.replicated(index) == 0).all()
    if mask_covers(options, capacity):
        lengths = jnp.where(index < 0, jnp.minimum(-index, capacity), index)
    else:
        lengths = jnp.where(index < 0, (-index - capacity).clip(0), index)
        lacks_mask = (index < 0) & (index >= -capacity)
        raise_if_known(
            lacks_mask,
            "got their keys with a `mask` that a cross cache cannot keep. Pass that `mask` with each call, or pad "
            "`inputs_k` on the right and pass `key_value_seq_lengths` along with it.",
        )
        is_invalid |= lacks_mask
    return {**options, "key_value_seq_lengths": lengths}, is_invalid


def require_query_positions(options: Mapping[str, object], has_rope: bool = False) -> None:
    """For a call that brings no keys. The cache does not count queries, so one that needs positions must give them."""
    needs_positions = has_rope or options.get("is_causal") or options.keys() & POSITIONAL_OPTIONS
    if needs_positions and not options.keys() & {"query_offset", "query_positions"}:
        raise ValueError(
            "This call depends on its queries' positions, which a cross cache does not count. Pass `query_offset`."
        )

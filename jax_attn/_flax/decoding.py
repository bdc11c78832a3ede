"""A decoding call, for each kind of cache: how its tokens join the cache, and how its queries then attend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import integers
from jax_attn._api.serving import append
from jax_attn._api.serving.places import Places, Pool
from jax_attn._flax import placement
from jax_attn._flax.cache import Cache, require_room
from jax_attn._flax.layout import Layout
from jax_attn._flax.placement import TokenPlaces
from jax_attn._sharding import meshes

Options = dict[str, Any]


class Tokens(NamedTuple):
    """A call's, after the rotary embedding."""

    query: Array
    key: Array
    value: Array
    place: TokenPlaces
    layout: Layout


class Step(NamedTuple):
    cache: Cache  # With the call's tokens.
    options: Options  # For attending over the whole cache, in place of those that described the new tokens.
    is_spoiled: Array  # [*B]: whether an example needs a token that the cache lacks.


def step(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> Step:
    """`function` is the layer's `attention_fn`."""
    cache.require_fit(tokens.key, tokens.value, tokens.layout)
    if "query_segment_ids" in options and "key_value_segment_ids" not in options:
        raise ValueError("The cache keeps no segment ids. Pass `key_value_segment_ids`, one for each of its slots.")
    found = _KINDS[cache.spec.kind](function, cache, tokens, options)
    if cache.layer is None:
        return found
    return found._replace(is_spoiled=found.is_spoiled | (cache.layer < 0) | (cache.layer >= len(cache.buffers[0])))


def _dense(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> Step:
    query, key, value, place, layout = tokens
    cache, capacity = cache.appended(key, value, place.new_keys, layout), cache.capacity(layout)
    options = placement.over_cache(function, options, query, cache.index, capacity, place, layout)
    return Step(cache, options, cache.index > capacity)


def _paged(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> Step:
    query, key, value, place, layout = tokens
    if len(layout.batch) != 1:
        raise ValueError(
            f"A paged cache needs exactly one batch axis, and the inputs have {layout.batch}. Reshape them."
        )
    filled, capacity = cache.index + place.new_keys, cache.capacity(layout)
    require_room(filled, place.new_keys, capacity)
    key, value = (jnp.swapaxes(x, 0, 1) if layout.time_major else x for x in (key, value))
    places = Places.of("the keys", key, cache.page_table, filled, None, place.new_keys)
    pool = Pool(None, *cache.buffers[0].shape[-4:-2])
    cache = cache.written(key, value, append.places_in(pool, places, key.shape[:2])).with_own(cache_index=filled)
    are_sound, lengths = places.sound_lengths(pool)
    return Step(cache, placement.over_cache(function, options, query, lengths, capacity, place, layout), ~are_sound)


def _cross(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> Step:
    _, key, value, place, layout = tokens
    if layout.length(key):
        cache = cache.with_own(cache_index=jnp.zeros_like(cache.index)).appended(key, value, place.new_keys, layout)
    elif "key_value_seq_lengths" in options:
        raise ValueError("A cross cache has its own lengths. Pass `key_value_seq_lengths` only along with `inputs_k`.")
    # With no keys at all, most likely none were ever given.
    is_spoiled = (cache.index > cache.capacity(layout)) | (meshes.replicated(cache.index) == 0).all()
    return Step(cache, options | {"key_value_seq_lengths": cache.index}, is_spoiled)


def _rolling(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> Step:
    """Token n lies in slot n % capacity. Attention goes by the positions that the slots record."""
    query, key, value, place, layout = tokens
    axis, count, capacity, before = layout.length_axis, layout.length(key), cache.capacity(layout), cache.index
    if count > capacity:
        raise ValueError(
            f"The rolling cache has {capacity} slots, and this call has {count} tokens. Pass fewer at a time."
        )
    of_queries, of_keys = (
        integers.clamp(integers.as_integers("query_positions", x))
        for x in placement.attention_positions(query, key, place, options, layout)
    )
    numbers, filled, slots = layout.count_from(before, count), before + place.new_keys, layout.count_from(0, capacity)
    cache = cache.written(key, value, layout.places(numbers % capacity, place.new_keys))

    # For each slot, which of this call's tokens it takes. One from beyond a lowered index no longer counts.
    source = (slots - layout.over_tokens(before)) % capacity
    is_new, old_tokens, old_positions = (
        source < layout.over_tokens(place.new_keys),
        *map(cache.own, ("slot_tokens", "slot_positions")),
    )
    was_held = jnp.maximum(slots, old_tokens) < layout.over_tokens(before)
    lost = jnp.where(is_new & was_held, old_positions + 1, 0).max(axis)
    kept_from = jnp.maximum(jnp.where(before == 0, 0, cache.own("kept_from")), lost)
    positions = jnp.where(is_new, _at(of_keys, source, axis), old_positions)
    slot_tokens = jnp.where(is_new, layout.over_tokens(before) + source, old_tokens)
    cache = cache.with_own(cache_index=filled, slot_tokens=slot_tokens, slot_positions=positions, kept_from=kept_from)

    def by_key(x: Array) -> Array:
        return jnp.moveaxis(x, axis, -1)[..., None, None, :]

    mask = options.get("mask", np.ones(1, bool))
    mask = jnp.expand_dims(mask, range(len(layout.batch) + 3 - jnp.ndim(mask)))
    if mask.shape[-1] == count and count not in (1, capacity):  # It is among the call's own tokens.
        mask = _at(mask, by_key(source), -1) | ~by_key(is_new)
    placed = {
        "query_positions": of_queries,
        "key_value_positions": positions,
        "key_value_seq_lengths": filled,
        "mask": mask & by_key(slot_tokens < layout.over_tokens(filled)),
    } | ({"query_seq_lengths": place.queries} if isinstance(place.queries, Array) else {})
    kept = {name: x for name, x in options.items() if name not in ("query_offset", "causal_alignment")}

    is_query = layout.count_from(0, layout.length(query)) < layout.over_tokens(place.queries)
    reaches_back = is_query & (of_queries - _left_side(options) < layout.over_tokens(kept_from))
    return Step(cache, kept | placed, (kept_from > 0) & reaches_back.any(axis))


def _at(x: Array, indices: Array, axis: int) -> Array:
    """Any axis but that one may have size 1 in either."""
    return meshes.by_propagation(_taken, jax.typeof(indices).sharding.spec, x, indices, static=(axis,))


def _taken(axis: int, x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices, axis, mode="clip")


def _left_side(options: Options) -> Array:
    window: Any = options.get("local_window_size")
    left = window[0] if isinstance(window, tuple | list) or np.ndim(window) else window
    if left is None:
        raise ValueError(
            "A rolling cache forgets old tokens, so each call needs a `local_window_size` with a left side."
        )
    left = jnp.asarray(left if isinstance(left, Array) else min(left, 2**30))
    return jnp.where(left < 0, 2**30, left.clip(max=min(2**30, jnp.iinfo(left.dtype).max)).astype(np.int32))


_KINDS = {"dense": _dense, "paged": _paged, "cross": _cross, "rolling": _rolling}

"""A decoding call, for each kind of cache: how its tokens join the cache, and how its queries then attend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_attn._api import integers
from jax_attn._api.serving import append
from jax_attn._api.serving.places import Places, Pool
from jax_attn._flax import delegate, placement, rolling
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


class DecodingStep(NamedTuple):
    cache: Cache  # With the call's tokens.
    options: Options  # For attending over the whole cache, in place of those that described the new tokens.
    is_spoiled: Array  # [*B]: whether an example needs a token that the cache lacks.


def step(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
    """`function` is the layer's `attention_fn`."""
    cache.require_fit(tokens.key, tokens.value, tokens.layout)
    cache.require_spec(tokens.layout)
    if "query_segment_ids" in options and "key_value_segment_ids" not in options:
        raise ValueError("The cache keeps no segment ids. Pass `key_value_segment_ids`, one for each of its slots.")
    found = _KINDS[cache.spec.kind](function, cache, tokens, options)
    if cache.layer is None:
        return found
    return found._replace(is_spoiled=found.is_spoiled | (cache.layer < 0) | (cache.layer >= len(cache.buffers[0])))


def _dense(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
    query, key, value, place, layout = tokens
    cache, capacity = cache.appended(key, value, place.new_keys, layout), cache.capacity(layout)
    options = placement.over_cache(function, options, query, cache.index, capacity, place, layout)
    return DecodingStep(cache, options, cache.index > capacity)


def _paged(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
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
    return DecodingStep(
        cache, placement.over_cache(function, options, query, lengths, capacity, place, layout), ~are_sound
    )


def _cross(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
    _, key, value, place, layout = tokens
    if layout.length(key):
        cache = cache.with_own(cache_index=jnp.zeros_like(cache.index)).appended(key, value, place.new_keys, layout)
    elif "key_value_seq_lengths" in options:
        raise ValueError("A cross cache has its own lengths. Pass `key_value_seq_lengths` only along with `inputs_k`.")
    # With no keys at all, most likely none were ever given.
    is_spoiled = (cache.index > cache.capacity(layout)) | (meshes.replicated(cache.index) == 0).all()
    if delegate.names(function, "causal_alignment"):
        return DecodingStep(cache, options | {"key_value_seq_lengths": cache.index}, is_spoiled)
    is_filled = layout.by_key(layout.count_from(0, cache.capacity(layout)) < layout.over_tokens(cache.index))
    kept = {name: x for name, x in options.items() if name != "key_value_seq_lengths"}
    return DecodingStep(cache, kept | {"mask": is_filled & layout.as_mask(options.get("mask", True))}, is_spoiled)


def _rolling(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
    """Attention goes by the positions that the slots record."""
    query, key, value, place, layout = tokens
    rolling.require_fit(options, layout.length(key), cache.capacity(layout))
    of_queries, of_keys = (
        integers.clamp(integers.as_integers("query_positions", x))
        for x in placement.attention_positions(query, key, place, options, layout)
    )
    turn = rolling.Turn.of(cache, place.new_keys, layout)
    cache = turn.applied(key, value, of_keys)
    placed = {
        "query_positions": of_queries,
        "key_value_positions": cache.own("slot_positions"),
        "key_value_seq_lengths": cache.index,
        "mask": turn.mask_of_slots(cache, options.get("mask", True), layout.length(key)),
    } | ({"query_seq_lengths": place.queries} if isinstance(place.queries, Array) else {})
    kept = {name: x for name, x in options.items() if name not in ("query_offset", "causal_alignment")}

    is_query = layout.count_from(0, layout.length(query)) < layout.over_tokens(place.queries)
    reaches_back = of_queries - rolling.left_side(options) < layout.over_tokens(cache.own("kept_from"))
    is_spoiled = (cache.own("kept_from") > 0) & (is_query & reaches_back).any(layout.length_axis)
    return DecodingStep(cache, kept | placed, is_spoiled)


_KINDS = {"dense": _dense, "paged": _paged, "cross": _cross, "rolling": _rolling}

"""A decoding call, for each kind of cache: how its tokens join the cache, and how its queries then attend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import checks
from jax_attn._kv_cache import append
from jax_attn._kv_cache.places import Places, Pool
from jax_attn._nn import cross, delegate, placement, rolling
from jax_attn._nn.cache import Cache, require_room
from jax_attn._nn.layout import Layout
from jax_attn._nn.placement import TokenPlaces
from jax_attn._problem import meshes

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
    is_spoiled: Array  # [*B]: whether an example needs something that the cache lacks.


def step(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
    """`function` is the layer's `attention_fn`."""
    cache.require_fit(tokens.key, tokens.value, tokens.layout)
    cache.require_spec(tokens.layout)
    if "query_segment_ids" in options and "key_value_segment_ids" not in options:
        raise ValueError("The cache keeps no segment ids. Pass `key_value_segment_ids`, one for each of its slots.")
    if cache.spec.kind != "cross":
        _refuse(cache.index < 0, "have a negative `cache_index`. Take back no more tokens than they were given.")
    found = _KINDS[cache.spec.kind](function, cache, tokens, options)
    if cache.layer is None:
        return found
    return found._replace(is_spoiled=found.is_spoiled | (cache.layer < 0) | (cache.layer >= len(cache.buffers[0])))


def _dense(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
    query, key, value, place, layout = tokens
    _require_mask_over_slots(options, layout.length(key), cache.capacity(layout))
    cache, capacity = cache.appended(key, value, place.new_keys, layout), cache.capacity(layout)
    options = placement.over_cache(function, options, query, cache.index, capacity, place, layout)
    return DecodingStep(cache, options, (cache.index < 0) | (cache.index > capacity))


def _paged(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
    query, key, value, place, layout = tokens
    if len(layout.batch) != 1:
        raise ValueError(
            f"A paged cache needs exactly one batch axis, and the inputs have {layout.batch}. Reshape them."
        )
    filled, capacity = cache.index_after(place.new_keys), cache.capacity(layout)
    _require_mask_over_slots(options, layout.length(key), capacity)
    require_room(filled, place.new_keys, capacity)
    key, value = (jnp.swapaxes(x, 0, 1) if layout.time_major else x for x in (key, value))
    places = Places.of("the keys", key, cache.page_table, filled, None, place.new_keys)
    pool = Pool(None, *cache.buffers[0].shape[-4:-2])
    cache = cache.written(key, value, append.places_in(pool, places, key.shape[:2])).with_own(cache_index=filled)
    are_sound, lengths = places.sound_lengths(pool, placement.lookback(options, place))
    lacks_page = ~are_sound & (place.new_keys + place.queries > 0)
    _refuse(lacks_page, f"need a page that is not in the pool. Give them entries of `page_table` below {pool.pages}.")
    options = placement.over_cache(function, options, query, lengths, capacity, place, layout)
    return DecodingStep(cache, options, lacks_page | (filled < 0))


def _cross(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
    _, key, value, place, layout = tokens
    capacity = cache.capacity(layout)
    has_key_mask = _mask_covers(options, capacity)
    if layout.length(key):
        _require_mask_over_slots(options, layout.length(key), capacity)
        filled = cache.with_own(cache_index=jnp.zeros_like(cache.index)).appended(key, value, place.new_keys, layout)
        index = filled.index
        if has_key_mask:
            index = cross.index_of(index, _shown_keys(_mask(options, tokens, capacity), tokens), capacity, layout)
        cache = filled.with_own(cache_index=jnp.where(filled.index == 0, cache.index, index))
    elif "key_value_seq_lengths" in options:
        raise ValueError("A cross cache has its own lengths. Pass `key_value_seq_lengths` only along with `inputs_k`.")

    # With no keys at all, most likely none were ever given.
    is_spoiled = (cache.index > capacity) | (meshes.replicated(cache.index) == 0).all()
    if has_key_mask:
        lengths = cross.stored_lengths(cache.index, capacity)
    else:
        lengths, lacks_mask = cross.shown_lengths(cache.index, capacity)
        _refuse(
            lacks_mask,
            "got their keys with a `mask` that a cross cache cannot keep. Pass that `mask` with each call, or pad "
            "`inputs_k` on the right and pass `key_value_seq_lengths` along with it.",
        )
        is_spoiled |= lacks_mask

    if delegate.names(function, "causal_alignment"):
        return DecodingStep(cache, options | {"key_value_seq_lengths": lengths}, is_spoiled)
    is_filled = layout.by_key(layout.count_from(0, capacity) < layout.over_tokens(lengths))
    kept = {name: x for name, x in options.items() if name != "key_value_seq_lengths"}
    return DecodingStep(cache, kept | {"mask": is_filled & layout.as_mask(options.get("mask", True))}, is_spoiled)


def _rolling(function: Callable[..., Any], cache: Cache, tokens: Tokens, options: Options) -> DecodingStep:
    """Attention goes by the positions that the slots record."""
    query, key, value, place, layout = tokens
    rolling.require_fit(options, layout.length(key), cache.capacity(layout))
    if (left := placement.left_side(options)) is None:
        raise ValueError(
            "A rolling cache forgets old tokens, so each call needs a `local_window_size` with a left side."
        )
    options = options | rolling.checked_positions(options)
    of_queries, of_keys = placement.attention_positions(query, key, place, options, layout)
    update = rolling.RingBufferUpdate.of(cache, place.new_keys, layout)
    if _mask_covers(options, layout.length(key)):
        mask = update.mask_over_slots(_mask(options, tokens, layout.length(key)))
    else:
        mask = _mask(options, tokens, cache.capacity(layout))
    cache = update.applied(key, value, of_keys, _shown_keys(mask, tokens) if mask.shape[-1] != 1 else True)
    placed = {
        "query_positions": of_queries,
        "key_value_positions": cache.own("slot_positions"),
        "key_value_seq_lengths": cache.index,
        "mask": mask & rolling.held_slots(cache, layout),
    } | ({"query_seq_lengths": place.queries} if isinstance(place.queries, Array) else {})
    kept = {name: x for name, x in options.items() if name not in ("query_offset", "causal_alignment")}

    is_query = layout.count_from(0, layout.length(query)) < layout.over_tokens(place.queries)
    lacks_token = is_query & rolling.reaches_lost_token(cache, of_queries, left, layout)
    return DecodingStep(cache, kept | placed, lacks_token.any(layout.length_axis) | (cache.index < 0))


def _mask_covers(options: Options, keys: int) -> bool:
    """Whether the call has a mask, with a key axis of that size."""
    return np.shape(options.get("mask", True))[-1:] == (keys,)


def _mask(options: Options, tokens: Tokens, keys: int) -> Array:
    """The call's, over so many `keys`, with all the axes of a mask."""
    query, layout, mask = tokens.query, tokens.layout, options.get("mask", True)
    scores = (*layout.batch, query.shape[-2], layout.length(query), keys)
    checks.broadcastable("mask", np.shape(mask), scores, "[batch, heads, queries, keys]")
    return layout.as_mask(mask)


def _shown_keys(mask: Array, tokens: Tokens) -> Array:
    """For each key, whether `mask` shows it to some head of some query. Queries beyond their length have no say."""
    layout, queries = tokens.layout, tokens.place.queries
    if mask.shape[-2] != 1 and isinstance(queries, Array):
        is_query = layout.count_from(0, mask.shape[-2]) < layout.over_tokens(queries)
        mask &= layout.by_key(is_query | layout.over_tokens(queries == 0)).mT
    return jnp.moveaxis(mask.any(axis=(-3, -2)) | (mask.shape[-2] == 0), -1, layout.length_axis)


def _require_mask_over_slots(options: Options, tokens: int, capacity: int) -> None:
    if _mask_covers(options, tokens) and tokens not in (1, capacity):
        raise ValueError(
            f"`mask` covers this call's {tokens} keys, but must cover the cache's {capacity} slots. For padding, pad "
            "on the right and pass `key_value_seq_lengths`, or pass a mask over the slots with every call."
        )


def _refuse(is_wrong: Array, fault: str) -> None:
    """Raises for the examples that are wrong, if that is known. Under `jit`, the caller gives them NaN."""
    if not isinstance(is_wrong, jax.core.Tracer) and is_wrong.any():
        raise ValueError(f"{int(is_wrong.sum())} of the examples {fault}")


_KINDS = {"dense": _dense, "paged": _paged, "cross": _cross, "rolling": _rolling}

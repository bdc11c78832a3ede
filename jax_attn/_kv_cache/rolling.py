"""A rolling cache: a ring buffer in which token n lies in slot n % capacity, and each slot records its position."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api import integers
from jax_attn._api.integers import INT32
from jax_attn._api.keywords import CommonOptions
from jax_attn._kv_cache.layer_cache import CacheRead, Chunk, LayerCache, mask_covers, window_left
from jax_attn._kv_cache.spec import SCALES
from jax_attn._problem import meshes

_PADDING = INT32.max  # In `slot_tokens`. No index ever passes it, so the slot stays hidden.
# The common options that are right when a key's index is its slot, or that `read` translates.
OPTIONS = {"scale", "alibi_slopes", "logits_soft_cap", "sinks", "score_mod", "mask_mod", "local_window_size"}
OPTIONS |= {"query_seq_lengths", "query_positions", "query_segment_ids", "query_offset"}
OPTIONS |= {"key_value_seq_lengths", "key_value_positions", "key_value_segment_ids"}
OPTIONS |= {"implementation", "reproducible", "precise_gradients"}


def append(cache: LayerCache, key: Array, value: Array, lengths: Array | int, positions: Array | None) -> LayerCache:
    """Overwrites each example's oldest tokens. `positions` are by default the tokens' numbers."""
    axes, capacity, size, axis = cache.axes, cache.capacity, cache.axes.length(key), cache.axes.layout.token_axis
    _require_fit(size, capacity)
    source, is_new = _tokens_by_slot(cache, cache.index, lengths)
    first = axes.expand_to_tokens(cache.index)
    old_tokens, old_positions = cache.get("slot_tokens"), cache.get("slot_positions")

    # To overwrite padding is no loss, nor to overwrite a token that was taken back.
    is_lost = is_new & (jnp.maximum(axes.count_from(0, capacity), old_tokens) < first)
    had_lost, last_lost = _last_lost(cache)
    had_lost &= cache.index != 0
    newly_lost = jnp.where(is_lost, old_positions, INT32.min).max(axis)
    last_lost = jnp.maximum(jnp.where(had_lost, last_lost, INT32.min), newly_lost)
    kept_from = jnp.where(last_lost < 0, last_lost, last_lost.clip(max=INT32.max - 1) + 1)

    slots = jnp.where(axes.is_below(lengths, size), axes.count_from(cache.index, size) % capacity, -1)
    new_positions = first + source if positions is None else _take(positions, source, axis)
    return cache.write(*_with_finite_values(cache, key, value), slots).set(
        cache_index=cache.index_after(lengths),
        slot_tokens=jnp.where(is_new, first + source, old_tokens),
        slot_positions=jnp.where(is_new, new_positions, old_positions),
        kept_from=jnp.where(had_lost | is_lost.any(axis), kept_from, 0),
    )


def record_padding(cache: LayerCache, is_shown: Array, chunk: Chunk) -> LayerCache:
    """Hides for good those of the chunk's tokens that a mask did not show. `is_shown` has an entry for each slot."""
    _, is_new = _tokens_by_slot(cache, chunk.first_key, chunk.key_lengths)
    return cache.set(slot_tokens=jnp.where(is_new & ~is_shown, _PADDING, cache.get("slot_tokens")))


def read(cache: LayerCache, query: Array, chunk: Chunk, options: Mapping[str, object]) -> CacheRead:
    """Attention goes by the positions that the slots record, and a mask hides padding and tokens taken back."""
    if unlisted := {name for name in CommonOptions.__annotations__ if options.get(name, False) is not False} - OPTIONS:
        raise NotImplementedError(f"A rolling cache cannot serve `{min(unlisted)}`. Use a dense or a paged one.")
    axes, mask = cache.axes, mask_over_slots(cache, query, chunk, options)
    positions = _query_positions(cache, chunk, options)
    if (left := window_left(options)) is None:
        raise ValueError("A rolling cache forgets old tokens, so a call needs a `local_window_size` with a left side.")
    kept = {name: x for name, x in options.items() if name not in ("query_offset", "causal_alignment")}
    placed = {
        "query_positions": positions,
        "key_value_positions": cache.get("slot_positions"),
        "key_value_seq_lengths": cache.index,
        "mask": mask & axes.as_key_mask(cache.get("slot_tokens") < axes.expand_to_tokens(cache.index)),
    }

    has_lost, last_lost = map(axes.expand_to_tokens, _last_lost(cache))
    first_in_window = jnp.maximum(positions, INT32.min + left.clip(0)) - left.clip(0)  # It must not wrap around.
    lacks_token = has_lost & ((left < 0) | (first_in_window <= last_lost))
    lacks_token &= axes.is_below(chunk.query_lengths, axes.length(query))
    return kept | placed, lacks_token.any(axes.layout.token_axis)


def mask_over_slots(cache: LayerCache, query: Array, chunk: Chunk, options: Mapping[str, Any]) -> Array:
    """The call's mask with the slots as its key axis. One over just the chunk's keys shows all earlier tokens."""
    axes, mask, size = cache.axes, options.get("mask", True), chunk.padded_keys
    if not mask_covers(options, size):
        return axes.checked_mask(mask, query, cache.capacity)
    if size == cache.capacity != 1:
        raise ValueError(f"With {size} slots and as many new tokens, `mask` could be of either. Pass fewer at a time.")
    source, is_new = map(axes.as_key_mask, _tokens_by_slot(cache, chunk.first_key, chunk.key_lengths))
    return _take(axes.checked_mask(mask, query, size), source, -1) | ~is_new


def checked_positions(cache: LayerCache, name: str, given: object, length: int | None) -> Array:
    """A per-token array of int32, as the slots record them."""
    return cache.axes.checked_positions(name, integers.within_int32(name, integers.as_integers(name, given)), length)


def _query_positions(cache: LayerCache, chunk: Chunk, options: Mapping[str, object]) -> Array:
    """Those that the call gives, or else those that were recorded with the last tokens."""
    axes, size = cache.axes, chunk.padded_queries
    if "key_value_positions" in options:
        raise ValueError("A rolling cache keeps the `positions` given to `append`. Leave `key_value_positions` out.")
    if "query_positions" in options:
        if "query_offset" in options:
            raise ValueError("`query_positions` place the queries already. Leave `query_offset` out.")
        return checked_positions(cache, "query_positions", options["query_positions"], size)
    _require_fit(size, cache.capacity)
    numbers, axis = axes.count_from(chunk.first_query, size), axes.layout.token_axis
    slots = numbers.clip(0) % cache.capacity  # Queries that outnumber the tokens count back from the first one.
    offset = axes.checked_per_example("query_offset", options.get("query_offset", 0))
    positions = _take(cache.get("slot_positions"), slots, axis) + numbers.clip(max=0) + axes.expand_to_tokens(offset)
    # After `truncate`, a later token may have taken the slot. The least position then marks the query as invalid.
    return jnp.where(_take(cache.get("slot_tokens"), slots, axis) > numbers.clip(0), INT32.min, positions)


def _tokens_by_slot(cache: LayerCache, first: Array | int, lengths: Array | int) -> tuple[Array, Array]:
    """For each slot: which token of a chunk that starts at token `first` lies there, and whether it has so many."""
    source = cache.axes.count_from(-first, cache.capacity) % cache.capacity
    return source, source < cache.axes.expand_to_tokens(lengths)


def _last_lost(cache: LayerCache) -> tuple[Array, Array]:
    """Whether a token was overwritten, and the greatest such position. `kept_from` adds 1 unless that is negative."""
    stored = cache.get("kept_from")
    return stored != 0, jnp.where(stored > 0, stored - 1, stored)


def _with_finite_values(cache: LayerCache, key: Array, value: Array) -> tuple[Array, Array]:
    """Turns a value that is not finite into zeros, and its key into NaN, so that only queries that see it get NaN.

    Slots are hidden by a mask, which hides NaN in a key, but in a value only multiplies it by 0.
    """
    if SCALES[1] not in cache.variables:
        value = value.astype(cache.buffers[1].dtype)  # This may overflow.
    is_finite = jnp.isfinite(value).all(axis=-1, keepdims=True)
    return jnp.where(is_finite, key, jnp.nan), jnp.where(is_finite, value, 0)


def _require_fit(tokens: int, slots: int) -> None:
    if tokens > slots:
        raise ValueError(f"The rolling cache has {slots} slots, and this call has {tokens} tokens. Pass fewer at once.")


def _take(x: Array, indices: Array, axis: int) -> Array:
    """`take_along_axis` with the sharding of the indices. Any other axis may have size 1 in either array."""
    spec = jax.typeof(indices).sharding.spec
    return meshes.by_propagation(jnp.take_along_axis, spec, x, indices, axis=axis, mode="clip")

"""Where a call's tokens lie in their sequence: for the rotary embedding, and for attending over a cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import integers
from jax_attn._api.keywords import POSITIONAL_OPTIONS
from jax_attn._nn import delegate
from jax_attn._nn.cache import Cache
from jax_attn._nn.layout import Layout
from jax_attn._problem.masks import UNLIMITED


class TokenPlaces(NamedTuple):
    """Where a call's tokens lie in each example's sequence."""

    first_query: Array | int
    first_key: Array | int
    queries: Array | int  # Without padding.
    new_keys: Array | int
    positions_are_of_slots: bool  # Whether `key_value_positions` covers a cache's slots, or else this call's keys.


def places_of(query: Array, key: Array, cache: Cache | None, options: dict[str, Any], layout: Layout) -> TokenPlaces:
    query_lengths, key_lengths = options.get("query_seq_lengths"), options.get("key_value_seq_lengths")
    queries = layout.lengths("query_seq_lengths", query_lengths, query)
    keys = layout.lengths("key_value_seq_lengths", key_lengths, key)
    if cache is not None and cache.spec.kind == "cross":
        return places_of(query, key, None, options, layout)  # Its keys are a sequence of their own.
    if cache is not None and layout.length(query) == layout.length(key):
        queries, keys = keys if query_lengths is None else queries, queries if key_lengths is None else keys
    keeps_no_positions = cache is not None and cache.spec.kind != "rolling"
    if keeps_no_positions and "query_positions" in options and "key_value_positions" not in options:
        raise ValueError("The cache keeps no positions. Pass `key_value_positions`, one for each of its slots.")
    if cache is not None and options.get("causal_alignment", "bottom_right") != "bottom_right":
        raise ValueError(
            f"`causal_alignment` is {options['causal_alignment']!r}, but a cache aligns bottom-right. Leave it out."
        )

    first_key = 0 if cache is None else cache.index
    bottom_right = cache is not None or options.get("causal_alignment") == "bottom_right"
    first_query = first_key + keys - queries if bottom_right else 0
    if "query_offset" in options:
        first_query = first_query + layout.per_example("query_offset", options["query_offset"])
    return TokenPlaces(first_query, first_key, queries, keys, keeps_no_positions)


def require_place_across(options: dict[str, Any], is_rotary: bool, has_keys: bool) -> None:
    """A cross cache does not count the queries, so a call that goes by their positions must give those."""
    if options.get("causal_alignment", "top_left") != "top_left":
        raise ValueError("A cross cache cannot apply `causal_alignment`. Place the queries with `query_offset`.")
    goes_by_positions = is_rotary or options.get("is_causal") or POSITIONAL_OPTIONS & options.keys()
    if goes_by_positions and not has_keys and not {"query_offset", "query_positions"} & options.keys():
        raise ValueError(
            "This call depends on its queries' positions, which a cross cache does not count. Pass `query_offset`."
        )


def left_side(options: dict[str, Any]) -> Array | None:
    """Of the window, if it has one. A negative one is unlimited."""
    window: Any = options.get("local_window_size")
    left = window[0] if isinstance(window, tuple | list) or np.ndim(window) else window
    left = min(left, integers.INT32.max) if isinstance(left, int) else left
    return None if left is None else integers.clamp(integers.as_integers("local_window_size", left))


def lookback(options: dict[str, Any], place: TokenPlaces) -> Array | int:
    """How many cached tokens before the call's new keys its queries may see."""
    if (left := left_side(options)) is None or options.keys() & {"query_offset", "query_positions"}:
        return UNLIMITED
    earlier_queries = jnp.maximum(place.queries - place.new_keys, 0).astype(np.uint32)
    return jnp.where(left < 0, np.uint32(UNLIMITED), left.astype(np.uint32) + earlier_queries)


def attention_positions(
    query: Array, key: Array, place: TokenPlaces, options: dict[str, Any], layout: Layout
) -> tuple[Array, Array]:
    """Of the queries and of the new keys."""
    queries, keys = layout.length(query), layout.length(key)
    if "query_positions" not in options:
        return layout.count_from(place.first_query, queries), layout.count_from(place.first_key, keys)
    of_queries = layout.checked_per_token("query_positions", options["query_positions"], queries)
    of_keys = options.get("key_value_positions", options["query_positions"])
    if not place.positions_are_of_slots and keys:
        return of_queries, layout.checked_per_token("key_value_positions", of_keys, keys)
    of_slots = layout.checked_per_token("key_value_positions", of_keys, None)
    slots = layout.count_from(place.first_key, keys)
    return of_queries, jnp.take_along_axis(of_slots, slots, layout.length_axis, mode="clip")


def rotary_positions(
    query: Array, key: Array, place: TokenPlaces, given: ArrayLike | None, options: dict[str, Any], layout: Layout
) -> tuple[Array, Array]:
    """Likewise: `given`, or else those that attention uses."""
    queries, keys = layout.length(query), layout.length(key)
    if given is None:
        return attention_positions(query, key, place, options, layout)
    if queries != keys:
        raise ValueError(
            f"`input_positions` serves queries and keys alike, but there are {queries} queries and {keys} keys. "
            "Place the queries with `query_offset` or `causal_alignment` instead."
        )
    positions = layout.checked_per_token("input_positions", given, queries)
    return positions, positions


def over_cache(
    function: Callable[..., Any],
    options: dict[str, Any],
    query: Array,
    filled: Array,
    capacity: int,
    place: TokenPlaces,
    layout: Layout,
) -> dict[str, Any]:
    """The options for attending over a cache whose slots are in order, from those that described the new tokens."""
    lengths = {"key_value_seq_lengths": filled}
    if isinstance(place.queries, Array):
        lengths["query_seq_lengths"] = place.queries
    if "query_positions" in options:
        return options | lengths
    if delegate.names(function, "causal_alignment") or POSITIONAL_OPTIONS & options.keys():
        return options | lengths | {"causal_alignment": "bottom_right"}

    # A function that knows nothing of positions gets a mask, as it does from Flax.
    shape = (*layout.batch, 1, layout.length(query), capacity)
    rows, slots = (jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis) for axis in (-2, -1))
    filled, first_query = (
        jnp.broadcast_to(x, layout.batch)[..., None, None, None] for x in (filled, place.first_query)
    )
    visible = slots < filled
    if options.get("is_causal"):
        visible &= slots <= first_query + rows
    placing = ("query_seq_lengths", "key_value_seq_lengths", "causal_alignment", "query_offset", "is_causal")
    kept = {name: x for name, x in options.items() if name not in placing}
    if "is_causal" in delegate.bound(function):
        kept["is_causal"] = False  # Left in force, it would align top-left and show a step only the first key.
    return kept | {"mask": visible & options.get("mask", True)}

"""The bookkeeping of a rolling cache, in which token n lies in slot n % capacity."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import integers
from jax_attn._api.integers import INT32
from jax_attn._nn.cache import SCALES, Cache
from jax_attn._nn.layout import Layout
from jax_attn._problem import meshes

_PADDING = INT32.max  # In `slot_tokens`. No index ever passes it, so the slot stays hidden.


class RingBufferUpdate(NamedTuple):
    """Which slots one call's tokens take."""

    before: Cache
    layout: Layout
    lengths: Array | int  # How many of the tokens each example stores.
    source: Array  # For each slot, which of the tokens it takes, if there are so many.

    @classmethod
    def of(cls, cache: Cache, lengths: Array | int, layout: Layout) -> "RingBufferUpdate":
        capacity = cache.capacity(layout)
        return cls(cache, layout, lengths, layout.count_from(-cache.index, capacity) % capacity)

    @property
    def is_new(self) -> Array:
        return self.source < self.layout.over_tokens(self.lengths)

    def mask_over_slots(self, mask: Array) -> Array:
        """From one whose key axis is the call's own tokens. It shows all earlier ones."""
        return _at(mask, self.layout.by_key(self.source), -1) | ~self.layout.by_key(self.is_new)

    def applied(self, key: Array, value: Array, positions: Array, is_shown: Array | bool) -> Cache:
        """`is_shown` says of each slot whether the call's mask shows it. A new token that it does not is padding."""
        cache, layout, lengths, source = self
        capacity, axis, first = cache.capacity(layout), layout.length_axis, layout.over_tokens(cache.index)
        old_tokens, old_positions = cache.own("slot_tokens"), cache.own("slot_positions")

        # Padding is no loss, nor is a token from beyond a lowered index.
        is_lost = self.is_new & (jnp.maximum(layout.count_from(0, capacity), old_tokens) < first)
        had_lost, last_lost = _last_lost(cache)
        had_lost &= cache.index != 0
        last_lost = jnp.maximum(
            jnp.where(had_lost, last_lost, INT32.min), jnp.where(is_lost, old_positions, INT32.min).max(axis)
        )

        slots = layout.count_from(cache.index, layout.length(key)) % capacity
        return cache.written(*_with_finite_values(cache, key, value), layout.places(slots, lengths)).with_own(
            cache_index=cache.index_after(lengths),
            slot_tokens=jnp.where(self.is_new, jnp.where(is_shown, first + source, _PADDING), old_tokens),
            slot_positions=jnp.where(self.is_new, _at(positions, source, axis), old_positions),
            kept_from=_kept_from(had_lost | is_lost.any(axis), last_lost),
        )


def _kept_from(has_lost: Array, last_lost: Array) -> Array:
    """The greatest position that was overwritten, as it is stored: 0 is none, so those from 0 on move up by one."""
    return jnp.where(has_lost, jnp.where(last_lost < 0, last_lost, last_lost.clip(max=INT32.max - 1) + 1), 0)


def _last_lost(cache: Cache) -> tuple[Array, Array]:
    """The inverse of `_kept_from`."""
    stored = cache.own("kept_from")
    return stored != 0, jnp.where(stored > 0, stored - 1, stored)


def _with_finite_values(cache: Cache, key: Array, value: Array) -> tuple[Array, Array]:
    """A value that is not finite becomes zeros, and its key NaN, so it spoils only the queries that see it.

    Slots are hidden by a mask, which hides NaN in a key, but in a value only multiplies it by 0.
    """
    if SCALES[1] not in cache.variables:
        value = value.astype(cache.buffers[1].dtype)  # This may overflow.
    is_finite = jnp.isfinite(value).all(axis=-1, keepdims=True)
    return jnp.where(is_finite, key, jnp.nan), jnp.where(is_finite, value, 0)


def held_slots(cache: Cache, layout: Layout) -> Array:
    """A mask that hides padding, and tokens that were taken back."""
    return layout.by_key(cache.own("slot_tokens") < layout.over_tokens(cache.index))


def reaches_lost_token(cache: Cache, positions: Array, left: Array, layout: Layout) -> Array:
    """For each query at these `positions`, whether a window with this `left` side may hold an overwritten token."""
    has_lost, last_lost = map(layout.over_tokens, _last_lost(cache))
    first_in_window = jnp.maximum(positions, INT32.min + left.clip(0)) - left.clip(0)  # It must not wrap around.
    return has_lost & ((left < 0) | (first_in_window <= last_lost))


def require_fit(options: dict[str, Any], tokens: int, slots: int) -> None:
    sizes = f"The rolling cache has {slots} slots, and this call has {tokens} tokens"
    if tokens > slots:
        raise ValueError(f"{sizes}. Pass fewer at a time.")
    if np.shape(options.get("mask", ()))[-1:] == (slots,) and tokens == slots != 1:
        raise ValueError(f"{sizes}, so `mask` could be of either. Pass fewer at a time.")
    if "key_value_positions" in options and "query_positions" not in options:
        raise ValueError("`key_value_positions` needs `query_positions`. Pass both.")
    if "query_offset" in options and "query_positions" in options:
        raise ValueError("`query_positions` place the queries already. Leave `query_offset` out.")


def checked_positions(options: dict[str, Any]) -> dict[str, Array]:
    """Those that the call gives, in int32."""
    names = options.keys() & {"query_positions", "key_value_positions"}
    return {name: integers.within_int32(name, integers.as_integers(name, options[name])) for name in sorted(names)}


def _at(x: Array, indices: Array, axis: int) -> Array:
    """Any axis but that one may have size 1 in either."""
    return meshes.by_propagation(_taken, jax.typeof(indices).sharding.spec, x, indices, static=(axis,))


def _taken(axis: int, x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices, axis, mode="clip")

"""The bookkeeping of a rolling cache, in which token n lies in slot n % capacity."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._flax.cache import Cache
from jax_attn._flax.layout import Layout
from jax_attn._sharding import meshes

_FAR = 2**30  # A window that is as good as unbounded, and that a position can be taken from.


class Turn(NamedTuple):
    """How one call's tokens go round the slots."""

    before: Cache
    layout: Layout
    lengths: Array | int  # How many of the tokens are not padding.
    source: Array  # For each slot, which of the tokens it takes, if there are so many.

    @classmethod
    def of(cls, cache: Cache, lengths: Array | int, layout: Layout) -> "Turn":
        capacity = cache.capacity(layout)
        return cls(cache, layout, lengths, layout.count_from(-cache.index, capacity) % capacity)

    @property
    def is_new(self) -> Array:
        return self.source < self.layout.over_tokens(self.lengths)

    def applied(self, key: Array, value: Array, positions: Array) -> Cache:
        cache, layout, lengths, source = self
        capacity, axis, first = cache.capacity(layout), layout.length_axis, layout.over_tokens(cache.index)
        old_tokens, old_positions = cache.own("slot_tokens"), cache.own("slot_positions")

        # A token from beyond a lowered index is no loss.
        was_held = jnp.maximum(layout.count_from(0, capacity), old_tokens) < first
        lost = jnp.where(self.is_new & was_held, old_positions + 1, 0).max(axis)

        slots = layout.count_from(cache.index, layout.length(key)) % capacity
        return cache.written(key, value, layout.places(slots, lengths)).with_own(
            cache_index=cache.index + lengths,
            slot_tokens=jnp.where(self.is_new, first + source, old_tokens),
            slot_positions=jnp.where(self.is_new, _at(positions, source, axis), old_positions),
            kept_from=jnp.maximum(jnp.where(cache.index == 0, 0, cache.own("kept_from")), lost),
        )

    def mask_of_slots(self, after: Cache, mask: ArrayLike, tokens: int) -> Array:
        """It hides what was taken back. A `mask` among the call's own `tokens` shows all earlier ones."""
        layout = self.layout
        mask = layout.as_mask(mask)
        if mask.shape[-1] == tokens != 1:
            mask = _at(mask, layout.by_key(self.source), -1) | ~layout.by_key(self.is_new)
        return mask & layout.by_key(after.own("slot_tokens") < layout.over_tokens(after.index))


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


def left_side(options: dict[str, Any]) -> Array:
    window: Any = options.get("local_window_size")
    left = window[0] if isinstance(window, tuple | list) or np.ndim(window) else window
    if left is None:
        raise ValueError(
            "A rolling cache forgets old tokens, so each call needs a `local_window_size` with a left side."
        )
    left = jnp.asarray(left if isinstance(left, Array) else min(left, _FAR))
    return jnp.where(left < 0, _FAR, left.clip(max=min(_FAR, jnp.iinfo(left.dtype).max)).astype(np.int32))


def _at(x: Array, indices: Array, axis: int) -> Array:
    """Any axis but that one may have size 1 in either."""
    return meshes.by_propagation(_taken, jax.typeof(indices).sharding.spec, x, indices, static=(axis,))


def _taken(axis: int, x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices, axis, mode="clip")

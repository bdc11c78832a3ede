"""Where the length and batch axes of a layer's arrays are, and how its results are sharded."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_attn._api import checks, integers


class Layout(NamedTuple):
    """The axes of arrays [*batch, length, heads, dim], or [length, *batch, heads, dim] if `time_major`."""

    batch: tuple[int, ...]
    time_major: bool

    @classmethod
    def of(cls, shape: tuple[int, ...], time_major: bool) -> "Layout":
        return cls(shape[1:-2] if time_major else shape[:-3], time_major)

    @property
    def length_axis(self) -> int:
        return 0 if self.time_major else len(self.batch)

    def length(self, x: Array) -> int:
        return x.shape[self.length_axis]

    def per_token(self, length: int) -> tuple[int, ...]:
        return (length, *self.batch) if self.time_major else (*self.batch, length)

    def over_tokens(self, per_example: Array | int) -> Array:
        """One value for each example, or one for all, with the rank of a per-token array."""
        values = jnp.asarray(per_example)
        return jnp.expand_dims(jnp.expand_dims(values, range(len(self.batch) - values.ndim)), self.length_axis)

    def count_from(self, first: Array | int, length: int) -> Array:
        """first, first + 1, ... along the length axis."""
        steps = jnp.arange(length, dtype=jnp.int32)
        return self.over_tokens(first) + steps.reshape(Layout((1,) * len(self.batch), self.time_major).per_token(-1))

    def by_key(self, per_token: Array) -> Array:
        """With the axes of a mask: [*batch, 1, 1, length]."""
        return jnp.moveaxis(per_token, self.length_axis, -1)[..., None, None, :]

    def as_mask(self, mask: Any) -> Array:
        """With all the axes of one."""
        return jnp.expand_dims(mask, range(len(self.batch) + 3 - jnp.ndim(mask)))

    def places(self, slots: Array, lengths: Array | int) -> tuple[Array, ...]:
        """For each token, an index along every leading axis of a buffer. Padding gets the slot -1."""
        shape = self.per_token(self.length(slots))
        indices = [jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape))]
        indices[self.length_axis] = jnp.where(indices[self.length_axis] < self.over_tokens(lengths), slots, -1)
        return tuple(indices)

    def per_example(self, name: str, values: Any, *bounds: int) -> Array:
        """Checked int32 values that broadcast to the batch, clamped as `dot_product_attention` clamps them."""
        values = integers.as_integers(name, values)
        checks.broadcastable(name, values.shape, self.batch, "[batch]")
        return integers.clamp(values, *bounds)

    def checked_per_token(self, name: str, values: Any, length: int | None) -> Array:
        """Real values with the rank of a per-token array. A `length` of None takes any."""
        values = checks.real_array(name, values)
        if self.time_major and values.ndim == 1:
            values = jnp.expand_dims(values, range(1, 1 + len(self.batch)))
        if length is None:
            length = values.shape[0 if self.time_major else -1] if values.ndim else 1
        axes = "[length, batch]" if self.time_major else "[batch, length]"
        aligned = checks.broadcastable(name, values.shape, self.per_token(length), axes)
        if aligned[self.length_axis] != length:
            raise ValueError(f"`{name}` needs one position for each of {length} tokens, got {values.shape}.")
        return values.reshape(aligned)

    def lengths(self, name: str, values: Any, x: Array) -> Array | int:
        """How many of the tokens in `x` are not padding."""
        return self.length(x) if values is None else self.per_example(name, values, 0, self.length(x))


def sharding_after_contracting(x: Array, axes: int) -> NamedSharding | None:
    """For a projection of the last `axes` axes. On an Explicit mesh, JAX wants to be told if those are sharded."""
    sharding = jax.typeof(x).sharding
    spec = tuple(sharding.spec)
    return sharding.update(spec=PartitionSpec(*spec[:-axes], None)) if any(spec[-axes:]) else None

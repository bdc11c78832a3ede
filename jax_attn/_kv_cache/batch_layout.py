"""Index arithmetic on arrays that have one entry for each example or each token, in any layout."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks, integers
from jax_attn._problem import Layout


class BatchLayout(NamedTuple):
    """A layout with a call's batch shape. Per-token arrays are [*batch, length], or if time-major [length, *batch]."""

    layout: Layout
    batch: tuple[int, ...]

    @classmethod
    def from_shape(cls, shape: Sequence[int], layout: Layout) -> Self:
        """`shape` is that of queries, keys or values."""
        return cls(layout, layout.batch_shape(shape))

    def length(self, x: Array) -> int:
        """The number of tokens in queries, keys or values, padding included."""
        return x.shape[self.layout.length_axis]

    def expand_to_tokens(self, per_example: Array | int) -> Array:
        """Gives one value for each example, or one for all, the rank of a per-token array."""
        values = jnp.asarray(per_example)
        return jnp.expand_dims(jnp.expand_dims(values, range(len(self.batch) - values.ndim)), self.layout.token_axis)

    def count_from(self, first: Array | int, length: int) -> Array:
        """A per-token array that holds first, first + 1, ... for each example."""
        steps = jnp.arange(length, dtype=jnp.int32).reshape(self.layout.token_shape((1,) * len(self.batch), -1))
        return self.expand_to_tokens(first) + steps

    def is_below(self, lengths: Array | int, length: int) -> Array:
        """A per-token array that is True for each example's first `lengths` tokens."""
        return self.count_from(0, length) < self.expand_to_tokens(lengths)

    def as_key_mask(self, per_token: Array) -> Array:
        """Gives a per-token array the axes of a mask over keys: [*batch, 1, 1, length]."""
        return jnp.moveaxis(per_token, self.layout.token_axis, -1)[..., None, None, :]

    def checked_mask(self, mask: ArrayLike, query: Array, keys: int) -> Array:
        """A mask over so many `keys`, with all the axes of [*batch, heads, queries, keys]."""
        scores = (*self.batch, query.shape[self.layout.head_axis], self.length(query), keys)
        return jnp.reshape(mask, checks.broadcastable("mask", jnp.shape(mask), scores, "[batch, heads, queries, keys]"))

    def checked_per_example(self, name: str, given: object, *bounds: int) -> Array:
        """int32 values that broadcast to the batch, clamped as `dot_product_attention` clamps them."""
        values = integers.as_integers(name, given)
        checks.broadcastable(name, values.shape, self.batch, "[batch]")
        return integers.clamp(values, *bounds)

    def checked_lengths(self, name: str, given: object, length: int) -> Array | int:
        """How many of each example's `length` tokens are not padding. None means all."""
        return length if given is None else self.checked_per_example(name, given, 0, length)

    def checked_positions(self, name: str, given: object, length: int | None) -> Array:
        """Real numbers with the rank of a per-token array. A `length` of None accepts any length."""
        values, axis = checks.real_array(name, given), self.layout.token_axis
        if axis == 0 and values.ndim == 1:
            values = jnp.expand_dims(values, range(1, 1 + len(self.batch)))
        if length is None:
            length = values.shape[axis] if values.ndim else 1
        axes = "[length, batch]" if axis == 0 else "[batch, length]"
        aligned = checks.broadcastable(name, values.shape, self.layout.token_shape(self.batch, length), axes)
        if aligned[axis] != length:
            raise ValueError(f"`{name}` needs one position for each of {length} tokens, got {values.shape}.")
        return values.reshape(aligned)


def align_with_results(
    per_example: Array, results: Sequence[Array], layout: Layout, has_max_logit: bool
) -> list[Array]:
    """Reshapes a [*batch] array to broadcast against each of attention's results."""
    batch_end = results[0].ndim - (3 - layout.batch_axis)  # The log-sum-exp and weights begin with the output's axes.
    axes_after_batch = [x.ndim - batch_end for x in results]
    if has_max_logit:
        axes_after_batch[-1] = 1
    pairs = zip(results, axes_after_batch, strict=True)
    return [per_example.reshape(((1,) * x.ndim + per_example.shape + (1,) * after)[-x.ndim :]) for x, after in pairs]


def checked_floats(name: str, given: object) -> Array:
    if not jnp.issubdtype((x := checks.array(name, given)).dtype, jnp.floating):
        raise TypeError(f"`{name}` must have a floating-point dtype, got {x.dtype}. Cast it, say to float32.")
    return x

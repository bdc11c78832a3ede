"""The order of the axes in queries, keys, values and outputs."""

import enum
import math
from collections.abc import Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

Axis = TypeVar("Axis")


class Layout(enum.Enum):
    """Made once, from the arguments `time_major` and `heads_first`. All other code asks it where an axis is.

    A value spells the order of the batch axes (b, of which there may be any number), the sequence (t) and the heads
    (n). The head dim is always last. An axis that follows the batch axes has a negative index, which holds at any rank.
    """

    BATCH_MAJOR = "btn"
    TIME_MAJOR = "tbn"
    HEADS_FIRST = "bnt"

    def __str__(self) -> str:
        """For error messages."""
        return f"[{', '.join(self.ordered('*batch', 'length', 'heads'))}, head dim]"

    @property
    def keywords(self) -> dict[str, bool]:
        """The arguments of `dot_product_attention` that ask for this layout."""
        return {"time_major": self is Layout.TIME_MAJOR, "heads_first": self is Layout.HEADS_FIRST}

    def ordered(self, batch: Axis, length: Axis, heads: Axis) -> tuple[Axis, ...]:
        """Something for each of the three axes, such as its name, in this layout's order."""
        return tuple({"b": batch, "t": length, "n": heads}[letter] for letter in self.value)

    @property
    def batch_axis(self) -> int:
        """The index of the first batch axis."""
        return self.value.index("b")

    @property
    def length_axis(self) -> int:
        return 0 if self is Layout.TIME_MAJOR else self.value.index("t") - 4

    @property
    def head_axis(self) -> int:
        return self.value.index("n") - 4

    @property
    def token_axis(self) -> int:
        """The sequence axis of an array that has one number for each token, such as segment ids or positions."""
        return 0 if self is Layout.TIME_MAJOR else -1

    def shape(self, batch: Sequence[int], length: int, heads: int, dim: int) -> tuple[int, ...]:
        sizes = {"b": batch, "t": (length,), "n": (heads,)}
        return (*(size for letter in self.value for size in sizes[letter]), dim)

    def token_shape(self, batch: Sequence[int], length: int) -> tuple[int, ...]:
        """The shape of an array that has one number for each token."""
        return (length, *batch) if self is Layout.TIME_MAJOR else (*batch, length)

    def batch_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape[self.batch_axis : len(shape) - 3 + self.batch_axis])

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The batch, sequence and head strides, in elements, of a dense array that has one batch axis."""
        return tuple(math.prod(shape[self.value.index(letter) + 1 :]) for letter in "btn")

    def to_batch_major(self, x: Array) -> Array:
        """Transposes `x` to [*B,T,N,D]."""
        return jnp.moveaxis(x, self.length_axis, -3)

    def from_batch_major(self, x: Array) -> Array:
        return jnp.moveaxis(x, -3, self.length_axis)

    def from_heads_first(self, x: Array) -> Array:
        """Transposes [*B,N,T,D] to this layout."""
        return jnp.moveaxis(x, -2, self.length_axis)

    def to_rows(self, x: Array) -> Array:
        """Transposes an array that has the query's axes without the head dim to [*B,N,T], like the row statistics."""
        return jnp.moveaxis(x, min(self.length_axis + 1, 0), -1)

    def from_rows(self, x: Array) -> Array:
        return jnp.moveaxis(x, -1, min(self.length_axis + 1, 0))

    def broadcast_rows(self, per_row: Array) -> Array:
        """Gives a [*B,N,T] array the query's axes, with a head dim of 1."""
        return self.from_rows(per_row)[..., None]

    def broadcast_examples(self, per_example: Array) -> Array:
        """Gives a [*B] array the query's axes, with size 1 on all but the batch axes."""
        return jnp.expand_dims(per_example, (self.length_axis, self.head_axis, -1))

    def zero_beyond(self, x: Array, lengths: Array | None) -> Array:
        """Zeroes the tokens beyond each example's length. Masking only the scores would let 0 * NaN through."""
        if lengths is None:
            return x
        positions = jnp.arange(x.shape[self.length_axis], dtype=jnp.int32)
        positions = positions.reshape(self.shape([1] * lengths.ndim, positions.shape[0], 1, 1))
        return jnp.where(positions < self.broadcast_examples(lengths), x, 0)

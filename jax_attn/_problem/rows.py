"""Per-row quantities: how parts of a row are merged, and what the backward pass derives from its statistics."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_attn._problem.operands import OUTPUT_PARTS, REMAINDER, Arrays, Types, accumulation_dtype

# Takes an array and its first batch axis. It reduces over the parts of the keys, and keeps the rank.
Reduce = Callable[[Array, int], Array]


def by_row(x: Array, time_major: bool) -> Array:
    """[*B,N,T], from an array that is laid out like the query without its last axis."""
    return jnp.moveaxis(x, 0 if time_major else -2, -1)


def by_position(x: Array, time_major: bool) -> Array:
    """Undoes `by_row`."""
    return jnp.moveaxis(x, -1, 0 if time_major else -2)


def row_dots(a: Array, b: Array, time_major: bool) -> Array:
    """[*B,N,T] dot products of two arrays that are laid out like the query."""
    wide = accumulation_dtype(a.dtype)
    return by_row((a.astype(wide) * b.astype(wide)).sum(axis=-1), time_major)


def log_sum_exp(row_max: Array, row_sum: Array) -> Array:
    """Its whole gradient goes to `row_sum`, the maximum being a mere origin."""
    is_empty = row_sum == 0
    return jnp.where(is_empty, -jnp.inf, jax.lax.stop_gradient(row_max) + jnp.log(jnp.where(is_empty, 1, row_sum)))


def unrounded_output(arrays: Types) -> Array:
    """The output as precisely as `arrays` have it: in float32 if they have its remainder."""
    if REMAINDER.name not in arrays:
        return arrays["output"]
    return arrays["output"].astype(jnp.float32) + arrays[REMAINDER.name].astype(jnp.float32)


def with_rounded_output(results: Arrays, dtype: DTypeLike) -> Arrays:
    """Rounds a wide output to `dtype`. If the results have a remainder, that gains what the rounding took."""
    wide = results["output"]
    results = results | {"output": wide.astype(dtype)}
    if REMAINDER.name not in results:
        return results
    # XLA may skip a cast to 16 bits and back, but not `reduce_precision`.
    lost = wide - jax.lax.reduce_precision(wide, jnp.finfo(wide.dtype).nexp, jnp.finfo(dtype).nmant)
    return results | {REMAINDER.name: (lost + results[REMAINDER.name].astype(wide.dtype)).astype(REMAINDER.dtype)}


def split_output(wide: Array, dtype: DTypeLike) -> Arrays:
    """The output in `dtype` and the remainder that add up to `wide`."""
    return with_rounded_output({"output": wide, REMAINDER.name: jnp.zeros_like(wide)}, dtype)


def apart_from_output(arrays: Arrays) -> Arrays:
    return {name: x for name, x in arrays.items() if name not in OUTPUT_PARTS}


def merge_parts(parts: Arrays, time_major: bool, largest: Reduce, total: Reduce) -> Arrays:
    """The results of a forward pass, from those over parts of the keys. The output is at least float32."""
    row_max = jnp.where(parts["row_sum"] == 0, -jnp.inf, parts["row_max"])
    origin = largest(jax.lax.stop_gradient(row_max), 0)
    origin = jnp.where(origin == -jnp.inf, 0, origin)
    weights = parts["row_sum"] * jnp.exp(row_max - origin)
    row_sum = total(weights, 0)
    fractions = by_position(weights / jnp.where(row_sum == 0, 1, row_sum), time_major)[..., None]
    merged = {
        name: total(fractions * x.astype(fractions.dtype), int(time_major))
        for name, x in parts.items()
        if name in OUTPUT_PARTS
    }
    merged |= {"row_max": origin, "row_sum": row_sum}
    return merged | {name: largest(x, 0) for name, x in parts.items() if name not in merged}


def merge_stacked(parts: Arrays, time_major: bool) -> Arrays:
    """`merge_parts`, where the parts lie along the first batch axis."""
    reducers = (functools.partial(reduce, keepdims=True) for reduce in (jnp.max, jnp.sum))
    merged = merge_parts(parts, time_major, *reducers)
    return {name: x.squeeze(int(time_major and name in OUTPUT_PARTS)) for name, x in merged.items()}


def merge_two(first: Arrays, second: Arrays, time_major: bool) -> Arrays:
    def stacked(name: str) -> Array:
        return jnp.stack(
            [first[name], second[name].astype(first[name].dtype)], int(time_major and name in OUTPUT_PARTS)
        )

    return merge_stacked({name: stacked(name) for name in first}, time_major)


def without_output(arrays: Arrays, time_major: bool) -> Arrays:
    """The arrays of a backward pass, in which the output matters only through one number a row."""
    if "output" not in arrays:
        return arrays
    alignment = row_dots(arrays["d_output"], unrounded_output(arrays), time_major)
    return apart_from_output(arrays) | {"d_log_sum_exp": arrays.get("d_log_sum_exp", 0) - alignment}


def normalised_tangents(sums: Arrays, arrays: Arrays, time_major: bool) -> Arrays:
    """The results of a tangent pass with these `arrays`, from those of the pass without their output."""
    if "output" not in arrays:
        return sums
    growth = by_position(sums["t_log_sum_exp"], time_major)[..., None]
    t_output = sums["t_output"] - growth * unrounded_output(arrays).astype(growth.dtype)
    return sums | {"t_output": t_output.astype(arrays["output"].dtype)}


@dataclass(frozen=True)
class Rows:
    """What follows from the arrays of a backward pass, each as [*B,N,T]. XLA computes only what is asked for.

    A weight is `exp(score - row_max - log_sum)`, and its score's gradient `weight * (d_output . value - delta)`, with
    dropout applied to the product. A row that sees no key, or lies beyond its length, has `row_max` 0, `log_sum` +inf
    and `delta` 0, so that its weights and gradients vanish by themselves.
    """

    arrays: Arrays
    time_major: bool

    @property
    def row_max(self) -> Array:
        return jnp.where(self._is_idle, 0, self.arrays["row_max"])

    @property
    def log_sum(self) -> Array:
        return jnp.where(self._is_idle, jnp.inf, jnp.log(self.arrays["row_sum"]))

    @property
    def delta(self) -> Array:
        return jnp.where(self._is_idle, 0, self._delta_with_sink)

    @property
    def d_sink(self) -> Array:
        """What each row adds to its sink's gradient."""
        row_max, row_sum = self.arrays["row_max"], self.arrays["row_sum"]
        if "sinks" not in self.arrays:
            return jnp.zeros_like(row_sum)
        weight = jnp.exp(self.arrays["sinks"][..., None] - row_max) / row_sum
        return jnp.where(row_sum == 0, 0, -weight * self._delta_with_sink)

    @property
    def d_all_scores(self) -> Array:
        """The sum of the gradients of a row's scores. In this form it does not cancel."""
        return jnp.where(self._is_idle, 0, self.arrays.get("d_log_sum_exp", 0) - self.d_sink)

    def dots(self, a: Array, b: Array) -> Array:
        """`row_dots`, but 0 beyond the lengths, whatever lies there."""
        return jnp.where(self.is_within_length, row_dots(a, b, self.time_major), 0)

    @property
    def _delta_with_sink(self) -> Array:
        # A row's sum of weight * d_weight is d_output . output, so it takes no second look at the keys.
        arrays = self.arrays
        alignment = self.dots(arrays["d_output"], unrounded_output(arrays)) if "output" in arrays else 0
        return alignment - arrays.get("d_log_sum_exp", jnp.zeros_like(arrays["row_sum"]))

    @property
    def _is_idle(self) -> Array:
        return (self.arrays["row_sum"] == 0) | ~self.is_within_length

    @property
    def is_within_length(self) -> Array:
        if "query_lengths" not in self.arrays:
            return jnp.ones((), bool)
        shape = self.arrays["row_sum"].shape
        rows = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        return rows < self.arrays["query_lengths"][..., None, None]

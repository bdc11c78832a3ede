"""Per-row quantities: merging attention over parts of the keys, and what derivatives need of the row statistics."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_attn._problem.derivatives import D_LOG_SUM_EXP, D_OUTPUT, T_LOG_SUM_EXP, T_OUTPUT
from jax_attn._problem.layout import Layout
from jax_attn._problem.masks import QUERY_LENGTHS
from jax_attn._problem.operands import (
    OUTPUT,
    OUTPUT_PARTS,
    REMAINDER,
    ROW_MAX,
    ROW_SUM,
    Arrays,
    Operand,
    accumulation_dtype,
)
from jax_attn._problem.softmax import SINKS

AnyArray = TypeVar("AnyArray", Array, np.ndarray)


def row_dots(a: Array, b: Array, layout: Layout) -> Array:
    """The [*B,N,T] dot products, over the head dim, of two arrays that are laid out like the query."""
    wide = accumulation_dtype(a.dtype)
    return layout.to_rows((a.astype(wide) * b.astype(wide)).sum(axis=-1))


def log_sum_exp(row_max: Array, row_sum: Array) -> Array:
    """The maximum is only a shift for stability, so the whole gradient goes to `row_sum`."""
    is_empty = row_sum == 0
    return jnp.where(is_empty, -jnp.inf, jax.lax.stop_gradient(row_max) + jnp.log(jnp.where(is_empty, 1, row_sum)))


def unrounded_output(arrays: Mapping[Operand, AnyArray]) -> AnyArray:
    """The output, plus its remainder in float32 if `arrays` have one."""
    if REMAINDER not in arrays:
        return arrays[OUTPUT]
    return arrays[OUTPUT].astype(jnp.float32) + arrays[REMAINDER].astype(jnp.float32)


def round_output(results: Arrays, dtype: DTypeLike) -> Arrays:
    """Rounds a float32 output to `dtype`. If the results have a remainder, the rounding error is added to it."""
    wide = results[OUTPUT]
    results = results | {OUTPUT: wide.astype(dtype)}
    if REMAINDER not in results:
        return results
    # XLA may skip a cast to 16 bits and back, but not `reduce_precision`.
    lost = wide - jax.lax.reduce_precision(wide, jnp.finfo(wide.dtype).nexp, jnp.finfo(dtype).nmant)
    return results | {REMAINDER: (lost + results[REMAINDER].astype(wide.dtype)).astype(REMAINDER.dtype)}


def split_output(wide: Array, dtype: DTypeLike) -> Arrays:
    """Returns an output in `dtype` and a remainder that add up to `wide`."""
    return round_output({OUTPUT: wide, REMAINDER: jnp.zeros_like(wide)}, dtype)


def drop_output(arrays: Arrays) -> Arrays:
    return {operand: x for operand, x in arrays.items() if operand not in OUTPUT_PARTS}


def merge_parts(parts: Sequence[Arrays], layout: Layout, mesh_axes: Sequence[Hashable] = ()) -> Arrays:
    """Merges the forward pass's results over parts of the keys, as in split-KV. The output is at least float32.

    Inside `shard_map`, the other devices along `mesh_axes` have further parts.
    """

    def largest(arrays: Iterable[Array]) -> Array:
        own = functools.reduce(jnp.maximum, arrays)
        return jax.lax.pmax(own, mesh_axes) if mesh_axes else own

    def total(arrays: Iterable[Array]) -> Array:
        own = functools.reduce(jnp.add, arrays)
        return jax.lax.psum(own, mesh_axes) if mesh_axes else own

    maxima = [jnp.where(part[ROW_SUM] == 0, -jnp.inf, part[ROW_MAX]) for part in parts]
    row_max = largest(map(jax.lax.stop_gradient, maxima))
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    weights = [part[ROW_SUM] * jnp.exp(own - row_max) for part, own in zip(parts, maxima, strict=True)]
    row_sum = total(weights)
    fractions = [layout.broadcast_rows(each / jnp.where(row_sum == 0, 1, row_sum)) for each in weights]
    merged = {ROW_MAX: row_max, ROW_SUM: row_sum}
    for operand in (each for each in parts[0] if each not in (ROW_MAX, ROW_SUM)):
        arrays = [part[operand] for part in parts]
        terms = (fraction * x.astype(fraction.dtype) for fraction, x in zip(fractions, arrays, strict=True))
        merged[operand] = total(terms) if operand in OUTPUT_PARTS else largest(arrays)
    return merged


def fold_output_into_cotangent(arrays: Arrays, layout: Layout) -> Arrays:
    """A backward pass needs the output only for each row's d_output . output. This moves that into `D_LOG_SUM_EXP`."""
    if OUTPUT not in arrays:
        return arrays
    delta = row_dots(arrays[D_OUTPUT], unrounded_output(arrays), layout)
    return drop_output(arrays) | {D_LOG_SUM_EXP: arrays.get(D_LOG_SUM_EXP, 0) - delta}


def normalise_tangents(sums: Arrays, arrays: Arrays, layout: Layout) -> Arrays:
    """Completes the `sums` of a tangent pass that ran without the output, by the change in each row's normaliser."""
    if OUTPUT not in arrays:
        return sums
    growth = layout.broadcast_rows(sums[T_LOG_SUM_EXP])
    t_output = sums[T_OUTPUT] - growth * unrounded_output(arrays).astype(growth.dtype)
    return sums | {T_OUTPUT: t_output.astype(arrays[OUTPUT].dtype)}


@dataclass(frozen=True)
class RowStatistics:
    """The [*B,N,T] quantities that follow from the arrays of a backward pass. XLA computes only those that are used.

    A weight is `exp(score - row_max - log_sum)`, and its score's gradient `weight * (d_output . value - delta)`, with
    dropout applied to the product. A row that sees no key, or lies beyond its length, has `row_max` 0, `log_sum` +inf
    and `delta` 0, so that its weights and gradients vanish without a mask.
    """

    arrays: Arrays
    layout: Layout

    @property
    def row_max(self) -> Array:
        return jnp.where(self._is_empty, 0, self.arrays[ROW_MAX])

    @property
    def log_sum(self) -> Array:
        return jnp.where(self._is_empty, jnp.inf, jnp.log(self.arrays[ROW_SUM]))

    @property
    def delta(self) -> Array:
        return jnp.where(self._is_empty, 0, self._unmasked_delta)

    @property
    def d_sink(self) -> Array:
        """What each row adds to its sink's gradient."""
        row_max, row_sum = self.arrays[ROW_MAX], self.arrays[ROW_SUM]
        if SINKS not in self.arrays:
            return jnp.zeros_like(row_sum)
        weight = jnp.exp(self.arrays[SINKS][..., None] - row_max) / row_sum
        return jnp.where(row_sum == 0, 0, -weight * self._unmasked_delta)

    @property
    def d_all_scores(self) -> Array:
        """The sum of the gradients of a row's scores, in a form that does not suffer cancellation."""
        return jnp.where(self._is_empty, 0, self.arrays.get(D_LOG_SUM_EXP, 0) - self.d_sink)

    def dots(self, a: Array, b: Array) -> Array:
        """`row_dots`, but 0 beyond the query lengths, even where the arrays hold NaN."""
        return jnp.where(self._is_within_length, row_dots(a, b, self.layout), 0)

    @property
    def _unmasked_delta(self) -> Array:
        # A row's sum of weight * d_weight equals d_output . output, so it needs no second pass over the keys.
        arrays = self.arrays
        from_output = self.dots(arrays[D_OUTPUT], unrounded_output(arrays)) if OUTPUT in arrays else 0
        return from_output - arrays.get(D_LOG_SUM_EXP, jnp.zeros_like(arrays[ROW_SUM]))

    @property
    def _is_empty(self) -> Array:
        return (self.arrays[ROW_SUM] == 0) | ~self._is_within_length

    @property
    def _is_within_length(self) -> Array:
        if QUERY_LENGTHS not in self.arrays:
            return jnp.ones((), bool)
        shape = self.arrays[ROW_SUM].shape
        rows = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        return rows < self.arrays[QUERY_LENGTHS][..., None, None]

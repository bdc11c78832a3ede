"""Where a paged call's tokens lie: in the rows of the call, in their sequences, and in the pool.

Bad integers raise in `require_valid_batch` if they are known. Traced ones cannot, so they are clamped to safe values,
and `PagedBatch.are_valid` flags the sequences that are to get NaN.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import checks, eager_calls, integers
from jax_attn._problem import meshes
from jax_attn._problem.masks import UNLIMITED
from jax_attn._problem.positions import excess
from jax_attn._problem.storage import owners_of


class PoolShape(NamedTuple):
    """The leading sizes of an array of pages."""

    layers: int | None
    pages: int
    page_size: int

    @classmethod
    def from_pages(cls, name: str, x: Array, has_layers: bool) -> Self:
        if x.ndim != 4 + has_layers or 0 in x.shape:
            axes = f"[{'layers, ' * has_layers}pages, page size, heads, head dim]"
            raise ValueError(
                f"{'With' if has_layers else 'Without'} `layer`, `{name}` must have the shape {axes}, with no empty "
                f"axis; got {x.shape}."
            )
        pool = cls(x.shape[0] if has_layers else None, *x.shape[-4:-2])
        if isinstance(slots := pool.pages * pool.page_size, int) and slots > integers.INT32.max:
            raise ValueError(f"`{name}` has {slots:,} slots in a layer, and int32 must count them. Use several pools.")
        return pool

    def missing_pages(self, table: Any, begins: Any, ends: Any) -> Any:
        """[B, pages]: the entries that name no page, though they hold some of their sequence's tokens `begins:ends`.

        It takes NumPy arrays or JAX arrays.
        """
        firsts = self.page_size * table.__array_namespace__().arange(table.shape[1], dtype=np.int32)[None]
        is_needed = (firsts < ends[:, None]) & (firsts > begins[:, None] - self.page_size)
        return is_needed & ((table < 0) | (table >= self.pages))


def checked_layer(name: str, given: object, layers: int) -> Array:
    """Returns an int32 scalar. One that is not traced must lie within the stack."""
    layer = integers.as_integers(name, given)
    if layer.ndim:
        raise ValueError(f"`{name}` must be one integer, got shape {layer.shape}.")
    if (known := integers.if_known(layer)) is not None and not 0 <= known < layers:
        raise ValueError(f"`{name}` is {known}, but the cache has {layers} layers. Count them from 0.")
    eager_calls.defer_check(lambda: jnp.asarray((layer < 0) | (layer >= layers)))
    return integers.clamp(layer)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedBatch:
    """The sequences of a paged call. A row is one entry along the token axis of its queries or new tokens."""

    pool: PoolShape = field(metadata={"static": True})
    page_table: Array  # [B, pages], as it was given.
    lengths: Array  # [B], not negative. Each includes the sequence's rows in this call, which are its last tokens.
    rows: Array  # [B]: how many rows each sequence has.
    layer: Array | None = None  # A scalar, if the pool has layers.
    starts: Array | None = None  # [B]: where its rows begin in a varlen call. No two sequences have a row in common.
    has_bad_starts: Array | None = None  # [B]: whether its rows were out of order, outside the call, or another's too.

    @classmethod
    def from_arguments(cls, name: str, x: Array, pool: PoolShape, given: Mapping[str, object]) -> Self:
        """`given` has the arguments of the call, and `x` is the one called `name`, which has its rows."""
        query_starts, query_lengths = given["query_starts"], given.get("query_seq_lengths")
        table = integers.clamp(integers.as_integers("page_table", given["page_table"]))
        if table.ndim != 2 or table.shape[1] == 0:
            raise ValueError(f"`page_table` must have the shape [sequences, pages], with a page; got {table.shape}.")
        batch = table.shape[:1]
        layer = None if pool.layers is None else checked_layer("layer", given["layer"], pool.layers)

        def per_sequence(name: str, given: object, highest: int = integers.INT32.max) -> Array:
            values = integers.as_integers(name, given)
            checks.broadcastable(name, values.shape, batch, "[sequences]")
            return jnp.broadcast_to(integers.clamp(values, 0, highest), batch)

        lengths = per_sequence("key_value_seq_lengths", given["key_value_seq_lengths"])
        if query_starts is None:
            if x.ndim != 4 or x.shape[:1] != batch:
                raise ValueError(
                    f"`{name}` must have the shape [sequences, tokens, heads, head dim], with the {batch[0]} sequences "
                    f"of `page_table`; got {x.shape}. For [tokens, heads, head dim], pass `query_starts`."
                )
            rows = x.shape[1] if query_lengths is None else query_lengths
            return cls(pool, table, lengths, per_sequence("query_seq_lengths", rows, x.shape[1]), layer)

        bounds = integers.clamp(integers.as_integers("query_starts", query_starts))
        if query_lengths is not None:
            raise ValueError("`query_starts` already gives each sequence its rows. Leave `query_seq_lengths` out.")
        if x.ndim != 3 or bounds.shape != (batch[0] + 1,):
            raise ValueError(
                f"With `query_starts`, `{name}` must have the shape [tokens, heads, head dim], and `query_starts` one "
                f"entry more than the {batch[0]} sequences of `page_table`; got {x.shape} and {bounds.shape}."
            )
        own_rows, starts, has_bad_starts = _disjoint_rows(meshes.replicated(bounds), len(x))
        return cls(pool, meshes.replicated(table), meshes.replicated(lengths), own_rows, layer, starts, has_bad_starts)

    def readable_lengths(self, lookback: Array | int) -> tuple[Array, Array]:
        """Returns whether the pool has every page that each sequence needs; and its length if so, or else 0.

        A sequence needs the call's own tokens, and the `lookback` tokens before them.
        """
        spec = jax.P(jax.typeof(self.page_table).sharding.spec[0])
        return meshes.by_propagation(_readable_lengths, (spec, spec), self, jnp.asarray(lookback, np.uint32))

    def are_valid(self, lookback: Array | int, rows_are_tokens: bool) -> Array:
        """[B]: whether a sequence's pages, length, starts and layer are valid.

        One with no rows needs no pages. With `rows_are_tokens` its length must count its rows, which queries that are
        not causal can do without. On Explicit axes, call it within `meshes.by_propagation`.
        """
        is_served, _ = _readable_lengths(self, jnp.asarray(lookback, np.uint32))
        if rows_are_tokens:
            is_served &= self.lengths >= self.rows
        if self.layer is not None and self.pool.layers:
            is_served &= (self.layer >= 0) & (self.layer < self.pool.layers)
        is_served |= self.rows == 0
        return is_served if self.has_bad_starts is None else is_served & ~self.has_bad_starts

    def locate_rows(self, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
        """For each row, [tokens] or [B,T]: its sequence, its position there, and whether it has a sequence."""
        row = jax.lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
        if self.starts is None:
            sequence = jax.lax.broadcasted_iota(np.int32, shape, 0)
            return sequence, (self.lengths - self.rows)[:, None] + row, row < self.rows[:, None]
        if not self.starts.size:
            return row, row, row < 0
        sequence = owners_of(self.starts, *shape)
        row, rows = row - self.starts[sequence], self.rows[sequence]
        return sequence, self.lengths[sequence] - rows + row, (row >= 0) & (row < rows)

    def pages_and_slots(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """For each row of the call: its page, which is out of range if it has none, and its slot in that page."""
        return meshes.by_propagation(_pages_and_slots, (jax.P(), jax.P()), self, shape=shape)


def _pages_and_slots(batch: PagedBatch, shape: tuple[int, ...]) -> tuple[Array, Array]:
    if not batch.page_table.size:
        return jnp.full(shape, -1, np.int32), jnp.zeros(shape, np.int32)
    sequence, position, is_owned = batch.locate_rows(shape)
    entry = batch.page_table.at[sequence, position // batch.pool.page_size]
    page = entry.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where(is_owned, page, -1), position % batch.pool.page_size


def _disjoint_rows(bounds: Array, rows: int) -> tuple[Array, Array, Array]:
    """Returns `rows`, `starts` and `has_bad_starts` for `query_starts`. Contested rows go to the earlier sequence."""
    starts, ends = bounds[:-1], bounds[1:]
    is_in_order = (starts >= 0) & (starts <= ends) & (ends <= rows)
    has_rows = is_in_order & (starts < ends)
    earlier_end = jax.lax.cummax(jnp.pad(jnp.where(has_rows, ends, 0), (1, 0))[:-1])
    later_start = jax.lax.cummin(jnp.append(jnp.where(has_rows, starts, rows), rows)[1:], reverse=True)
    overlaps = has_rows & ((starts < earlier_end) | (ends > later_start))
    starts = jnp.maximum(jnp.where(has_rows, starts, 0), earlier_end)
    return jnp.where(has_rows, ends - starts, 0).clip(0), starts, ~is_in_order | overlaps


def _readable_lengths(batch: PagedBatch, lookback: Array) -> tuple[Array, Array]:
    table, lengths, pool = batch.page_table, batch.lengths, batch.pool
    begins = excess((lengths - batch.rows).clip(0).astype(np.uint32), lookback).astype(np.int32)
    are_valid = ~pool.missing_pages(table, begins, lengths).any(axis=1) & (lengths <= table.shape[1] * pool.page_size)
    return are_valid, jnp.where(are_valid, lengths, 0)


def require_valid_batch(
    given: Mapping[str, object], batch: PagedBatch, call_rows: int, lookback: int | None, rows_are_tokens: bool
) -> None:
    """Checks whichever of the arguments in `given` are known. Their types and shapes have been checked already.

    `call_rows` is the length of the call's token axis. `lookback` is None if it is traced. See `PagedBatch.are_valid`.
    """
    eager_calls.defer_check(lambda: ~batch.are_valid(UNLIMITED if lookback is None else lookback, rows_are_tokens))
    (sequences, entries), pool = batch.page_table.shape, batch.pool
    table, lengths = (_known(given[name]) for name in ("page_table", "key_value_seq_lengths"))
    rows = _rows_of_each_sequence(given, call_rows) if isinstance(call_rows, int) else None  # It may be symbolic.
    if lengths is None or rows is None or not all(isinstance(size, int) for size in (sequences, entries, *pool[1:])):
        return
    lengths, rows = (np.broadcast_to(x, sequences).clip(0) for x in (lengths, rows))

    for at in np.flatnonzero(rows_are_tokens & (lengths < rows)):
        raise ValueError(
            f"`key_value_seq_lengths` gives sequence {at} a length of {lengths[at]}, but this call has {rows[at]} of "
            "its tokens. Count them in the length. For padding or an idle sequence, pass `query_seq_lengths`."
        )
    for at in np.flatnonzero((rows > 0) & (lengths > entries * pool.page_size)):
        raise ValueError(
            f"`key_value_seq_lengths` gives sequence {at} a length of {lengths[at]}, but `page_table` has room for "
            f"{entries * pool.page_size} tokens, in pages of {pool.page_size}. Widen the table."
        )
    if table is None or lookback is None:
        return
    is_missing = pool.missing_pages(table, lengths - rows - lookback, lengths) & (rows > 0)[:, None]
    for at, entry in np.argwhere(is_missing):
        raise ValueError(
            f"`page_table[{at}, {entry}]` is {table[at, entry]}, but this call needs that page, and the pool's are "
            f"numbered from 0 to {pool.pages - 1}. Give the sequence a page there."
        )


def _rows_of_each_sequence(given: Mapping[str, object], call_rows: int) -> np.ndarray | None:
    if given["query_starts"] is None:
        rows = _known(call_rows if given.get("query_seq_lengths") is None else given["query_seq_lengths"])
        return None if rows is None else rows.clip(0, call_rows)
    if (starts := _known(given["query_starts"])) is None:
        return None
    for at in np.flatnonzero((np.diff(starts, prepend=0) < 0) | (starts > call_rows)):
        raise ValueError(
            f"`query_starts` must never fall, and must lie from 0 to the call's {call_rows} rows; but entry {at} is "
            f"{starts[at]}. For a sequence with no rows, repeat the entry before."
        )
    return np.diff(starts)


def _known(value: object) -> np.ndarray | None:
    """The values clamped to int32, as the kernels see them, but in int64 so that no difference wraps around."""
    found = integers.if_known(value)
    return None if found is None else found.astype(float).clip(integers.INT32.min, integers.INT32.max).astype(np.int64)

"""The values that XLA computes outside the kernel, since they do not mix queries and keys.

Each is an array with the axes [*B, N, L, ...], of size 1 where it does not vary. Those are its frame, and the rest are
its own. L runs over the queries, the keys or the diagonals, whichever it is computed for.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

POSITIONS = frozenset({"query", "key"})


@dataclass(eq=False)
class Outside:
    shape: tuple[int, ...]
    dtype: Any
    compute: Callable[..., Array] | None = None  # From its inputs' arrays. The function's arguments have none.
    inputs: tuple["Outside", ...] = ()
    reads: frozenset[str] = frozenset()  # Those arguments.
    # How much it grows when query and key both grow by 1, where that is a constant. With 0 it follows key - query.
    shift: int | None = 0
    literal: Any = None  # Its value, if that is a known scalar.
    may_be_learned: bool = False  # Whether it follows from a float array that the function closes over.
    heads_alike: int = 0  # So many consecutive heads have the same value, from head 0 on. With 0, all do.
    element_of: tuple["Outside", int] | None = None  # A vector that it is taken from, and its flat index there.

    @property
    def side(self) -> str | None:
        """The step that would read it; or None if it mixes queries and keys, and so cannot be outside."""
        if self.reads >= POSITIONS:
            return "per_diagonal" if self.shift == 0 else None
        return "per_query" if "query" in self.reads else "per_key" if "key" in self.reads else "per_head"


class Frame:
    """Makes values, and computes them."""

    def __init__(self, batch: tuple[int, ...], heads: int, reproducible: bool) -> None:
        self.rank, self._reproducible = len(batch) + 2, reproducible
        self._elements: dict[Outside, list[Outside]] = {}
        self._shapes = {"batch": (*batch, 1, 1), "head": (*[1] * len(batch), heads, 1)}
        self.arguments = {
            name: Outside(
                (),
                np.dtype(np.int32),
                reads=frozenset({name}),
                shift=int(name in POSITIONS),
                heads_alike=int(name == "head"),
            )
            for name in ("batch", "head", "query", "key")
        }

    def arrays(self, positions: Mapping[str, Callable[[], Array]]) -> Callable[[Outside], Array]:
        """What computes values along one L, whose queries and keys have these `positions`.

        They may also name some "head", which then stand for all.
        """

        @functools.cache
        def array_of(value: Outside) -> Array:
            if value.compute:
                return value.compute(*map(array_of, value.inputs))
            (name,) = value.reads
            if name in positions:
                return positions[name]()
            return jnp.arange(math.prod(self._shapes[name]), dtype=np.int32).reshape(self._shapes[name])

        return array_of

    def constant(self, value: Any) -> Outside:
        aval, is_literal = jax.typeof(value), isinstance(value, np.ndarray) and value.ndim == 0
        return Outside(
            aval.shape,
            aval.dtype,
            lambda: jnp.expand_dims(value, range(self.rank)),
            literal=value[()] if is_literal else None,
            may_be_learned=not is_literal and _is_float(aval),
        )

    def each(self, function: Callable[..., Array], result: Any, inputs: Iterable[Outside], **known: Any) -> Outside:
        """`function` of each example's, head's and position's own values. `result` has its shape and dtype."""
        return _following(result, functools.partial(self._mapped, function), *inputs, **known)

    def elements(self, vector: Outside) -> list[Outside]:
        """In row-major order."""

        def unstacked(x: Array) -> Any:
            return jnp.unstack(x.reshape(*x.shape[: self.rank], math.prod(vector.shape)), axis=-1)

        if vector not in self._elements:
            columns, scalar = _following(vector, unstacked, vector), jax.ShapeDtypeStruct((), vector.dtype)
            self._elements[vector] = [
                _following(scalar, operator.itemgetter(at), columns, element_of=(vector, at))
                for at in range(math.prod(vector.shape))
            ]
        return self._elements[vector]

    def along(self, table: Outside, axis: int, index: Outside) -> Outside:
        """`table` at an index of one axis, which is clamped."""
        own = table.shape[:axis] + table.shape[axis + 1 :]
        (name, *_), size = index.reads or ("",), table.shape[axis]
        is_whole = index is self.arguments.get(name) and size == math.prod(self._shapes[name])

        def compute(rows: Array, index: Array) -> Array:
            if is_whole and name not in table.reads:  # The axis joins the frame, and so keeps its sharding.
                frame = jnp.broadcast_shapes(rows.shape[: self.rank], index.shape)
                return jnp.moveaxis(rows, self.rank + axis, 0 if name == "batch" else self.rank - 2).reshape(
                    frame + own
                )
            return self._rows(jnp.moveaxis(rows, self.rank + axis, self.rank), clamped(size, index))

        return _following(jax.ShapeDtypeStruct(own, table.dtype), compute, table, index)

    def table_to_index(self, table: Outside, indices: dict[int, Any]) -> tuple[Outside, dict[int, Any]]:
        """What to look up in place of `table` at these indices, by axis. Only a ragged call needs another."""
        return table, indices

    def at(self, table: Outside, axes: list[int], flat: Outside) -> Outside:
        """`table` at an index that counts through several of its axes, and lies within them."""
        own = tuple(size for axis, size in enumerate(table.shape) if axis not in axes)

        def compute(rows: Array, flat: Array) -> Array:
            rows = jnp.moveaxis(rows, [self.rank + axis for axis in axes], range(self.rank, self.rank + len(axes)))
            entries = math.prod(table.shape[axis] for axis in axes)
            return self._rows(rows.reshape(*rows.shape[: self.rank], entries, *own), flat)

        return _following(jax.ShapeDtypeStruct(own, table.dtype), compute, table, flat)

    def _rows(self, table: Array, index: Array) -> Array:
        if _is_float(table) and table.dtype.itemsize < 4:  # Its gradient would be summed in 16 bits.
            return self._rows(table.astype(np.float32), index).astype(table.dtype)
        if not (self._reproducible and _is_float(table) and index.size):
            return self._mapped(lambda table, index: table.at[index].get(mode="clip"), table, index)
        *frame, entries = table.shape[: self.rank + 1]
        index = jnp.arange(math.prod(frame), dtype=np.int32).reshape(frame) * entries + index
        own = table.shape[self.rank + 1 :]
        return _take_in_order(table.reshape(-1, *own), index.reshape(-1)).reshape(index.shape + own)

    def _mapped(self, function: Callable[..., Array], *arrays: Array) -> Array:
        varies = [[size != 1 for size in x.shape[: self.rank]] for x in arrays]
        mapped = [axis for axis in range(self.rank) if any(own[axis] for own in varies)]
        for axis in reversed(mapped):
            function = jax.vmap(function, [0 if own[axis] else None for own in varies])
        bare = (
            x.squeeze([axis for axis in range(self.rank) if not own[axis]])
            for x, own in zip(arrays, varies, strict=True)
        )
        return jnp.expand_dims(function(*bare), [axis for axis in range(self.rank) if axis not in mapped])


def clamped(size: int, index: Array) -> Array:
    """int32, from integers of any type."""
    if index.dtype.itemsize < 4 or jax.export.is_symbolic_dim(size):
        index = index.astype(np.int32)
    return jnp.clip(index, 0, size - 1).astype(np.int32)


def _following(result: Any, compute: Callable[..., Array], *inputs: Outside, **known: Any) -> Outside:
    reads = frozenset().union(*(each.reads for each in inputs))
    known = {"shift": 0 if all(each.shift == 0 for each in inputs) else None} | known
    known["heads_alike"] = math.gcd(*(each.heads_alike for each in inputs))
    is_learned = _is_float(result) and any(each.may_be_learned for each in inputs)
    return Outside(result.shape, result.dtype, compute, inputs, reads, may_be_learned=is_learned, **known)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _take_in_order(table: Array, index: Array) -> Array:
    """`table[index]`, whose gradient is summed in a fixed order. On a GPU, XLA would scatter it with atomic additions.

    Once the indices are sorted, each entry is read once, and a scan hands it on. The gradient is that scan's transpose.
    """
    order = jnp.argsort(index)
    ranked = index[order]
    is_first = (ranked != jnp.roll(ranked, 1)).at[0].set(True)
    firsts = table.at[jnp.where(is_first, ranked, len(table))].get(mode="fill", fill_value=0)

    def later(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return a[0] | b[0], jnp.where(b[0], b[1], a[1])

    _, rows = jax.lax.associative_scan(later, (jnp.expand_dims(is_first, range(1, table.ndim)), firsts))
    return rows[jnp.argsort(order)]

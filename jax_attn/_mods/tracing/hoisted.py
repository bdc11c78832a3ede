"""Values that are hoisted out of the kernel. They do not mix queries and keys, so XLA computes them in linear memory.

Each becomes an array with the leading axes [*B, N, L], of size 1 where it does not vary, and then the value's own axes.
L runs over the queries, the keys or the diagonals, whichever the value depends on.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.jaxprs import is_float
from jax_attn._problem import CallShape, Shaped, meshes
from jax_attn._problem.option import OptionValues
from jax_attn._problem.positions import Offsets, Positions

ARGUMENTS = ("batch", "head", "query", "key")  # Of the user's function, apart from the score.
POSITIONS = frozenset({"query", "key"})

Coordinates = Mapping[str, Array]  # The values of some of `ARGUMENTS`, with the leading axes [*B, N, L].
ShardPositions = Callable[[int], Array]  # From the length of a ring's shard, its tokens' places in the whole sequence.


@dataclass(eq=False)
class Hoisted:
    """A node of a lazy expression graph. `Hoister.evaluator` computes the ones that the program turns out to read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    compute: Callable[..., Any] | None = None  # Takes the arrays of `inputs`. It is None for one of `ARGUMENTS`.
    inputs: tuple["Hoisted", ...] = ()
    depends_on: frozenset[str] = frozenset()  # A subset of `ARGUMENTS`.
    # How much it grows when query and key both grow by 1, if that is a constant. 0 means a function of key - query.
    shift: int | None = 0
    literal: Any = None  # Its value, if that is a known scalar.
    may_be_learned: bool = False  # Whether it depends on a float array that the user's function closes over.
    head_group: int = 0  # It is constant within each group of so many consecutive heads. 0 means across all heads.
    element_of: tuple["Hoisted", int] | None = None  # The vector that it was taken from, and its flat index there.

    @property
    def read(self) -> str | None:
        """The IR operation that would read it; or None if it mixes queries and keys, and so cannot be hoisted."""
        if self.depends_on >= POSITIONS:
            return "per_diagonal" if self.shift == 0 else None
        return "per_query" if "query" in self.depends_on else "per_key" if "key" in self.depends_on else "per_head"


Scalar = Hoisted | int  # A scalar of the user's function is either hoisted, or the number of a step of the program.


class Hoister:
    """Creates the hoisted values of one call, and evaluates them at its tokens' positions."""

    def __init__(
        self, call: CallShape, options: OptionValues, reproducible: bool, shard: ShardPositions | None
    ) -> None:
        self.call, self._options, self._reproducible, self._shard_positions = call, options, reproducible, shard
        self.rank = len(call.batch) + 2  # The number of leading axes.
        self.has_diagonals = Positions() not in options
        self._elements: dict[Hoisted, list[Hoisted]] = {}
        self._shapes = {"batch": (*call.batch, 1, 1), "head": (*[1] * len(call.batch), call.heads, 1)}
        self.arguments = {name: _argument(name) for name in ARGUMENTS}

    # Evaluation.

    @functools.cached_property
    def queries(self) -> Coordinates:
        return {"query": self._token_positions("query", self.call.queries)}

    @functools.cached_property
    def keys(self) -> Coordinates:
        return {"key": self._token_positions("key", self.call.keys)}

    def diagonals(self, depend_on_batch: bool) -> tuple[Coordinates, Array]:
        """Returns one pair of positions on each diagonal, and the origins that `Mod` describes."""
        last_query = self.call.queries - 1
        distances = jnp.arange(self.call.queries + self.call.keys, dtype=np.int32) - last_query
        indices = {"query": jnp.maximum(-distances, 0), "key": jnp.maximum(distances, 0)}
        origins = self.call.shared_by_batch(jnp.asarray(last_query, np.int32))
        return {name: self._add_offsets(name, x) for name, x in indices.items()}, origins

    def _token_positions(self, name: str, length: int) -> Array:
        if Positions() in self._options:
            return self._with_leading_axes(self._options[Positions()][name == "key"])
        if self._shard_positions:
            return self._add_offsets(name, self._shard_positions(length // jax.lax.axis_size(self.call.ring_axes)))
        return self._add_offsets(name, jnp.arange(length, dtype=np.int32))

    def _add_offsets(self, name: str, indices: Array) -> Array:
        indices, offsets = self._with_leading_axes(indices), self._options.get(Offsets())
        return indices + self._with_leading_axes(offsets[0][..., None]) if offsets and name == "query" else indices

    def _with_leading_axes(self, x: Array) -> Array:
        return jnp.expand_dims(meshes.replicated(x), (*range(self.rank - 1 - x.ndim), -2))

    def evaluator(self, coordinates: Coordinates) -> Callable[[Hoisted], Array]:
        """Returns a function that computes values at `coordinates`. By default they cover all examples and heads."""

        @functools.cache
        def evaluate(value: Hoisted) -> Array:
            if value.compute:
                return value.compute(*map(evaluate, value.inputs))
            (name,) = value.depends_on
            if name in coordinates:
                return coordinates[name]
            return jnp.arange(math.prod(self._shapes[name]), dtype=np.int32).reshape(self._shapes[name])

        return evaluate

    # New values.

    def constant(self, value: Array | np.ndarray) -> Hoisted:
        aval, literal = jax.typeof(value), value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else None
        compute = functools.partial(jnp.expand_dims, value, range(self.rank))
        return Hoisted(
            aval.shape, aval.dtype, compute, literal=literal, may_be_learned=literal is None and is_float(aval)
        )

    def map(self, function: Callable[..., Array], result: Shaped, inputs: Iterable[Hoisted]) -> Hoisted:
        """Applies `function` at each example, head and position. `result` has the shape and dtype that it returns."""
        return _derive(result, functools.partial(self._vmap, function), *inputs)

    def map_elementwise(self, function: Callable[..., Array], result: Shaped, inputs: Iterable[Hoisted]) -> Hoisted:
        """`map`, for a function of scalars that broadcasts axes of size 1 by itself. It is traced much faster."""
        return _derive(result, function, *inputs)

    def elements(self, vector: Hoisted) -> list[Hoisted]:
        """Splits a vector into its scalars, in row-major order."""

        def unstack(x: Array) -> tuple[Array, ...]:
            return jnp.unstack(x.reshape(*x.shape[: self.rank], math.prod(vector.shape)), axis=-1)

        if vector not in self._elements:
            columns, scalar = _derive(vector, unstack, vector), jax.ShapeDtypeStruct((), vector.dtype)
            self._elements[vector] = [
                replace(_derive(scalar, operator.itemgetter(at), columns), element_of=(vector, at))
                for at in range(math.prod(vector.shape))
            ]
        return self._elements[vector]

    def take(self, table: Hoisted, axis: int, index: Hoisted) -> Hoisted:
        """Indexes one axis of `table`, and clamps the index."""
        shape = table.shape[:axis] + table.shape[axis + 1 :]
        (name, *_), size = index.depends_on or ("",), table.shape[axis]
        is_whole_axis = index is self.arguments.get(name) and size == math.prod(self._shapes[name])

        def compute(rows: Array, index: Array) -> Array:
            if is_whole_axis and name not in table.depends_on:  # It becomes a leading axis, and so keeps its sharding.
                leading = jnp.broadcast_shapes(rows.shape[: self.rank], index.shape)
                rows = jnp.moveaxis(rows, self.rank + axis, 0 if name == "batch" else self.rank - 2)
                return rows.reshape(leading + shape)
            return self._gather(jnp.moveaxis(rows, self.rank + axis, self.rank), clamp_index(size, index))

        return _derive(jax.ShapeDtypeStruct(shape, table.dtype), compute, table, index)

    def take_flat(self, table: Hoisted, axes: list[int], index: Hoisted) -> Hoisted:
        """Indexes several `axes` of `table` at once, by an in-range index into their flattened product."""
        shape = tuple(size for axis, size in enumerate(table.shape) if axis not in axes)

        def compute(rows: Array, index: Array) -> Array:
            rows = jnp.moveaxis(rows, [self.rank + axis for axis in axes], range(self.rank, self.rank + len(axes)))
            entries = math.prod(table.shape[axis] for axis in axes)
            return self._gather(rows.reshape(*rows.shape[: self.rank], entries, *shape), index)

        return _derive(jax.ShapeDtypeStruct(shape, table.dtype), compute, table, index)

    def prepare_look_up(self, table: Hoisted, indices: dict[int, Scalar]) -> tuple[Hoisted, dict[int, Scalar]]:
        """Lets a ragged call substitute an equivalent table, and its indices by axis."""
        return table, indices

    def _gather(self, table: Array, index: Array) -> Array:
        """Indexes the first axis after the leading ones."""
        if is_float(table) and table.dtype.itemsize < 4:  # Its gradient would be summed in 16 bits.
            return self._gather(table.astype(np.float32), index).astype(table.dtype)
        if not (self._reproducible and is_float(table) and index.size):
            return self._vmap(lambda table, index: table.at[index].get(mode="clip"), table, index)
        (*leading, entries), shape = table.shape[: self.rank + 1], table.shape[self.rank + 1 :]
        index = jnp.arange(math.prod(leading), dtype=np.int32).reshape(leading) * entries + index
        return _reproducible_take(table.reshape(-1, *shape), index.reshape(-1)).reshape(index.shape + shape)

    def _vmap(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Maps `function` over the leading axes, without broadcasting an array along those where it has size 1."""
        shared = [[axis for axis in range(self.rank) if x.shape[axis] == 1] for x in arrays]
        unmapped = [axis for axis in range(self.rank) if all(axis in axes for axes in shared)]
        for axis in sorted(set(range(self.rank)) - set(unmapped), reverse=True):
            function = jax.vmap(function, [None if axis in axes else 0 for axes in shared])
        return jnp.expand_dims(function(*map(jnp.squeeze, arrays, shared)), unmapped)


def clamp_index(size: int, index: Array) -> Array:
    """Returns int32, for integers of any type."""
    if index.dtype.itemsize < 4 or jax.export.is_symbolic_dim(size):
        index = index.astype(np.int32)
    return jnp.clip(index, 0, size - 1).astype(np.int32)


def _argument(name: str) -> Hoisted:
    shift, head_group = int(name in POSITIONS), int(name == "head")
    return Hoisted((), np.dtype(np.int32), depends_on=frozenset({name}), shift=shift, head_group=head_group)


def _derive(result: Shaped, compute: Callable[..., object], *inputs: Hoisted) -> Hoisted:
    """The value `compute(*inputs)`, with what can be inferred about it for any such function."""
    value = Hoisted(result.shape, result.dtype, compute, inputs, frozenset().union(*(x.depends_on for x in inputs)))
    value.shift = 0 if all(x.shift == 0 for x in inputs) else None
    value.may_be_learned = is_float(result) and any(x.may_be_learned for x in inputs)
    value.head_group = math.gcd(*(x.head_group for x in inputs))
    return value


def _reproducible_take(table: Array, index: Array) -> Array:
    """`table[index]`, whose gradient is summed in a fixed order. On a GPU, XLA would scatter it with atomic additions.

    Once the indices are sorted, each entry is read once, and a scan hands it on. The gradient is that scan's transpose.
    """
    order = jnp.argsort(index)
    ranked = index[order]
    is_first = (ranked != jnp.roll(ranked, 1)).at[0].set(True)
    firsts = table.at[jnp.where(is_first, ranked, len(table))].get(mode="fill", fill_value=0)

    def fill_forward(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return a[0] | b[0], jnp.where(b[0], b[1], a[1])

    _, rows = jax.lax.associative_scan(fill_forward, (jnp.expand_dims(is_first, range(1, table.ndim)), firsts))
    return rows[jnp.argsort(order)]

"""Hoisted values in a ragged (varlen) call, in memory that does not grow with sequences times rows.

The sequences share one set of rows, so a value for each query or each diagonal has a batch axis of size 1, and `batch`
varies along L. Such `Coordinates` also have "sequence": the [L] index of the sequence that each entry belongs to.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.tracing.hoisted import POSITIONS, Coordinates, Hoisted, Hoister, Scalar
from jax_attn._problem import CallShape, meshes
from jax_attn._problem.option import OptionValues
from jax_attn._problem.positions import Offsets
from jax_attn._problem.storage import Ragged, owners_of


class RaggedHoister(Hoister):
    def __init__(self, call: CallShape, options: OptionValues) -> None:
        super().__init__(call, options, reproducible=False, shard=None)
        # The row of each sequence's first query, and that query's position.
        (self._starts,), (self._offsets,) = options[Ragged()], options[Offsets()]

    @functools.cached_property
    def queries(self) -> Coordinates:
        owners = owners_of(self._starts, self.call.queries)
        positions = jnp.arange(self.call.queries, dtype=np.int32) + _take(self._offsets - self._starts, owners)
        return {"query": positions[None, None], "sequence": owners}

    def diagonals(self, depend_on_batch: bool) -> tuple[Coordinates, Array]:
        """A sequence's distances, key - query, run from 1 - keys up to its rows less 1.

        All sequences share one such run, unless the values `depend_on_batch`: then their own runs lie end to end.
        """
        runs, keys = self._starts.size if depend_on_batch else 1, self.call.keys
        if isinstance(entries := runs * keys + self.call.queries, int) and entries > np.iinfo(np.int32).max:
            raise ValueError(
                f"A function of `batch` and `key - query` needs {entries:,} values here, which int32 cannot count. "
                "Narrow `page_table`, or pass fewer sequences in a call."
            )
        firsts = jnp.arange(runs, dtype=np.int32) * keys + (self._starts if depend_on_batch else 0)
        owners = owners_of(firsts, entries)
        distances = (jnp.arange(entries, dtype=np.int32) - _take(firsts, owners) - (keys - 1))[None, None]
        coordinates = {"query": jnp.maximum(-distances, 0), "key": jnp.maximum(distances, 0), "sequence": owners}
        return coordinates, firsts + (keys - 1) - self._offsets

    def evaluator(self, coordinates: Coordinates) -> Callable[[Hoisted], Array]:
        per_sequence = super().evaluator(coordinates)

        @functools.cache
        def evaluate(value: Hoisted) -> Array:
            if value.depends_on & POSITIONS and value.compute:
                return value.compute(*map(evaluate, value.inputs))
            x = per_sequence(value)
            return x if x.shape[0] == 1 else _take(meshes.replicated(x), coordinates["sequence"]).swapaxes(0, 2)

        return evaluate if "sequence" in coordinates else per_sequence

    def prepare_look_up(self, table: Hoisted, indices: dict[int, Scalar]) -> tuple[Hoisted, dict[int, Scalar]]:
        """A table that depends on `batch` would be copied for each row. So all are stacked, and indexed by `batch`."""
        by_query = any(not isinstance(index, Hoisted) or "query" in index.depends_on for index in indices.values())
        sequences = self._starts.size
        if "batch" not in table.depends_on or not by_query or sequences == 0:
            return table, indices

        def stack(x: Array) -> Array:
            return jnp.moveaxis(jnp.broadcast_to(x, (sequences, *x.shape[1:])), 0, self.rank - 1)[None]

        shape, depends_on = (sequences, *table.shape), table.depends_on - {"batch"}
        stacked = replace(table, shape=shape, compute=stack, inputs=(table,), depends_on=depends_on)
        return stacked, {0: self.arguments["batch"]} | {axis + 1: index for axis, index in indices.items()}


def _take(x: Array, owners: Array) -> Array:
    """`x[owners]`, also in a call that has no sequences."""
    return x[owners] if x.shape[0] != 0 else jnp.zeros((*owners.shape, *x.shape[1:]), x.dtype)

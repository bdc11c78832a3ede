"""What XLA computes for a user's function in a ragged call, in memory that does not grow with sequences times rows.

The sequences share one set of rows, so what is computed for each query or each diagonal has a batch axis of size 1.
Along those axes `batch` varies as the positions do.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.tracing.outside import POSITIONS, Frame, Outside
from jax_attn._problem import meshes
from jax_attn._problem.shapes import CallShape
from jax_attn._problem.storage import owners_of

# For each entry of an axis: its "query" and its "key", as [1,1,L]; and its "sequence", as [L].
Along = dict[str, Callable[[], Array]]


class RaggedFrame(Frame):
    def __init__(self, sizes: CallShape, starts: Array, offsets: Array) -> None:
        """Each sequence's first query lies in row `starts`, and has the position `offsets`."""
        super().__init__(sizes.batch, sizes.heads, reproducible=False)
        self._rows_in_call, self._keys, self._starts, self._offsets = sizes.queries, sizes.keys, starts, offsets

    def along_rows(self) -> Along:
        owners = owners_of(self._starts, self._rows_in_call)
        positions = jnp.arange(self._rows_in_call, dtype=np.int32) + _of_owners(self._offsets - self._starts, owners)
        return {"query": lambda: positions[None, None], "sequence": lambda: owners}

    def along_diagonals(self, reads_batch: bool) -> tuple[Along, Array]:
        """Also each sequence's origin, as `Function` defines it.

        A sequence's distances, key - query, run from 1 - keys up to its rows less 1. All sequences share one such run.
        But if the values read `batch`, each has a run of its own, and these lie end to end.
        """
        runs = self._starts.size if reads_batch else 1
        if isinstance(entries := runs * self._keys + self._rows_in_call, int) and entries > np.iinfo(np.int32).max:
            raise ValueError(
                f"A function of `batch` and `key - query` needs {entries:,} values here, which int32 cannot count. "
                "Narrow `page_table`, or pass fewer sequences in a call."
            )
        firsts = jnp.arange(runs, dtype=np.int32) * self._keys + (self._starts if reads_batch else 0)
        owners = functools.cache(lambda: owners_of(firsts, entries))

        def position(sign: int) -> Array:
            """Any one pair of positions stands for its diagonal."""
            distances = jnp.arange(entries, dtype=np.int32) - _of_owners(firsts, owners()) - (self._keys - 1)
            return jnp.maximum(sign * distances, 0)[None, None]

        along: Along = {"query": lambda: position(-1), "key": lambda: position(1), "sequence": owners}
        return along, firsts + (self._keys - 1) - self._offsets

    def arrays(self, positions: Mapping[str, Callable[[], Array]]) -> Callable[[Outside], Array]:
        for_each_sequence = super().arrays(positions)
        if "sequence" not in positions:
            return for_each_sequence

        @functools.cache
        def array_of(value: Outside) -> Array:
            if value.reads & POSITIONS and value.compute:
                return value.compute(*map(array_of, value.inputs))
            x = for_each_sequence(value)
            return x if x.shape[0] == 1 else _of_owners(meshes.replicated(x), positions["sequence"]()).swapaxes(0, 2)

        return array_of

    def table_to_index(self, table: Outside, indices: dict[int, Any]) -> tuple[Outside, dict[int, Any]]:
        """A table of each sequence's own would be copied for each row. So it becomes one, with `batch` as an index."""
        follows_query = any(not isinstance(index, Outside) or "query" in index.reads for index in indices.values())
        sequences = self._starts.size
        if "batch" not in table.reads or not follows_query or sequences == 0:
            return table, indices

        def stack(x: Array) -> Array:
            return jnp.moveaxis(jnp.broadcast_to(x, (sequences, *x.shape[1:])), 0, self.rank - 1)[None]

        shape, reads = (sequences, *table.shape), table.reads - {"batch"}
        stacked = replace(table, shape=shape, compute=stack, inputs=(table,), reads=reads)
        return stacked, {0: self.arguments["batch"]} | {axis + 1: index for axis, index in indices.items()}


def _of_owners(x: Array, owners: Array) -> Array:
    """`x[owners]`, also in a call that has no sequences."""
    return x[owners] if x.shape[0] != 0 else jnp.zeros((*owners.shape, *x.shape[1:]), x.dtype)

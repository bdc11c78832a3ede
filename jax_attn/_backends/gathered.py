"""The definition of `ChosenKeys` in plain JAX: the two products of attention, on each query's own copy of its keys.

Scores are [*B,N,T,C], where C is the number of keys that a list has room for.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem import Arrays, Config
from jax_attn._problem.grid import Grid
from jax_attn._problem.sparse import INDICES, ChosenKeys


@dataclass(frozen=True)
class KeyLists:
    config: Config
    sizes: dict[str, int]
    block_size: int
    grid: Grid  # Its columns are the places in a list. Its head axis has size 1, or a row for each key head.
    is_visible: Array  # [*B,K,T,C]

    @classmethod
    def of(cls, config: Config, arrays: Arrays) -> "KeyLists | None":
        """None if the call is not sparse."""
        if (chosen := config.find(ChosenKeys)) is None:
            return None
        sizes, block = config.sizes(arrays), chosen.block_size
        entries = jnp.swapaxes(config.layout.to_batch_major(arrays[INDICES]), -3, -2)[..., None]
        is_entry = (entries >= 0) & (entries < (sizes["s"] + (block - 1)) // block)
        first = jnp.where(is_entry, entries, 0) * block
        within = jnp.arange(block, dtype=np.int32).reshape((1,) * (entries.ndim - 1) + (block,))
        exists = is_entry & (within < sizes["s"] - first)
        keys, exists = (
            x.reshape(*x.shape[:-2], sizes["c"] * block) for x in (jnp.where(exists, first + within, 0), exists)
        )

        grid = config.grid(arrays, jnp.arange(sizes["t"], dtype=np.int32), jnp.arange(0, dtype=np.int32))
        of_keys = {x: _take(grid[x], keys, -1) for x in grid.operands if x.axes.endswith("s")}
        grid = replace(grid, operands=grid.operands | of_keys, first_keys=keys)
        is_visible = exists & config.visible(grid)
        shape = (*is_visible.shape[:-3], sizes["k"], *is_visible.shape[-2:])
        return cls(config, sizes, block, grid, jnp.broadcast_to(is_visible, shape))

    @property
    def visible_scores(self) -> Array:
        return self.is_visible.repeat(self._group_size, axis=-3)

    def products(self, query: Array, key: Array) -> Array:
        """query . key for each place in each list."""
        query = self.config.layout.to_batch_major(query)
        grouped = query.reshape(*query.shape[:-2], self.sizes["k"], self._group_size, query.shape[-1])
        scores = self._einsum("...ktgd,...ktcd->...ktgc", jnp.swapaxes(grouped, -4, -3), self._gather(key))
        return jnp.swapaxes(scores, -3, -2).reshape(*scores.shape[:-4], self.sizes["n"], *self.is_visible.shape[-2:])

    def weighted_values(self, weights: Array, value: Array) -> Array:
        """Returns [*B,N,T,Dv]."""
        grouped = jnp.swapaxes(self._grouped(weights), -3, -2)
        output = self._einsum("...ktgc,...ktcv->...ktgv", grouped, self._gather(value))
        return jnp.swapaxes(output, -3, -2).reshape(*weights.shape[:-1], value.shape[-1])

    def entry_weights(self, weights: Array) -> Array:
        """Sums the weights over each entry's keys and over each group of heads, into the layout of the indices."""
        by_key = self._grouped(weights).sum(axis=-3)
        by_entry = by_key.reshape(*by_key.shape[:-1], self.sizes["c"], self.block_size).sum(axis=-1)
        return self.config.layout.from_heads_first(by_entry)

    @property
    def _group_size(self) -> int:
        return self.sizes["n"] // self.sizes["k"]

    def _grouped(self, scores: Array) -> Array:
        return scores.reshape(*scores.shape[:-3], self.sizes["k"], self._group_size, *scores.shape[-2:])

    def _einsum(self, subscripts: str, a: Array, b: Array) -> Array:
        with jax.default_matmul_precision(self.config.precision):
            return jnp.einsum(subscripts, a.astype(b.dtype), b)

    def _gather(self, x: Array) -> Array:
        """Returns keys or values as [*B,K,T,C,D], with zeros for those that are not visible.

        They are at least float32, so that the gradients of a key's many copies are summed without rounding.
        """
        *batch, key_heads, queries, places = self.is_visible.shape
        keys = jnp.broadcast_to(self.grid.first_keys, self.is_visible.shape)
        by_head = jnp.swapaxes(self.config.layout.to_batch_major(x), -3, -2).astype(self.grid.dtype)
        rows = _take(by_head, keys.reshape(*batch, key_heads, queries * places, 1), -2)
        rows = rows.reshape(*rows.shape[:-2], queries, places, x.shape[-1])
        return jnp.where(self.is_visible[..., None], rows, 0)


def _take(x: Array, keys: Array, axis: int) -> Array:
    """`take_along_axis`. Where there are no keys at all, it reads zeros."""
    if x.shape[axis] == 0:
        x = x.sum(axis, x.dtype, keepdims=True)
    return jnp.take_along_axis(x, keys, axis, mode="clip")

"""Prepares calls that read a cache's keys and values as they are stored: paged, quantised, stacked or latent."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api import arguments, checks, shapes, sparse, top_keys
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import with_defaults
from jax_attn._kv_cache.layer_cache import LayerCache
from jax_attn._kv_cache.sparse import LIST_OPTIONS
from jax_attn._kv_cache.spec import SCALES
from jax_attn._problem import CallShape, Layout, storage
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.option import OptionValues


class StoredKV(NamedTuple):
    """Keys and values as they are stored. Each array has the query's batch axes, or size 1 there.

    With a `layer`, the keys, the values and their scales have a leading axis of layers.
    """

    key: Array  # Laid out as for `dot_product_attention`; a pool needs `merge_page_axes` before it is run.
    value: Array | int  # For MLA, an integer: how many of the key's leading features are the value.
    key_scales: Array | None  # Laid out as the keys, with a head dim of 1. Any axis but the heads may have size 1.
    value_scales: Array | None
    layer: Array | None  # A scalar within the stack.
    page_table: Array | None  # [*B, pages], within the pool.
    page_size: int
    query_starts: Array | None = None  # [B], for a varlen query of [1, tokens, N, D].

    @classmethod
    def of(cls, cache: LayerCache) -> Self:
        """A cache without batch axes gets one."""
        layout, key, value = cache.axes.layout, cache.buffers[0], cache.buffers[-1]

        def with_batch_axis(x: Array) -> Array:
            if cache.page_table is not None:
                return jnp.swapaxes(merge_page_axes(x), -3, -4) if layout is Layout.TIME_MAJOR else merge_page_axes(x)
            return x if cache.axes.batch else jnp.expand_dims(x, layout.batch_axis - 4)

        scales = [with_batch_axis(cache.variables[x][..., None]) if x in cache.variables else None for x in SCALES]
        key, value = with_batch_axis(key), with_batch_axis(value)
        stored = cls(key, value, scales[0], scales[1], cache.layer, cache.page_table, cache.buffers[0].shape[-3])
        if cache.spec.latent_dim is None:
            return stored
        return stored._replace(value=cache.spec.latent_dim, value_scales=stored.key_scales)

    def prepare_call(self, query: Array, keywords: Mapping[str, object]) -> PreparedCall:
        """`keywords` are those of `dot_product_attention`, or `LIST_OPTIONS`. The query has at least one batch axis."""
        given = with_defaults(None, None, None, **{name: x for name, x in keywords.items() if name not in LIST_OPTIONS})
        layout = checks.layout(given["time_major"], given["heads_first"])
        sizes = self._call_shape(query, layout)
        options = self._storage_options(sizes)
        if "indices" in keywords:
            options |= sparse.read_lists(keywords, sizes, self._key_heads(layout))
        arrays = {QUERY: query, KEY: self.key, VALUE: self.key if isinstance(self.value, int) else self.value}
        return arguments.prepare_options(given, arrays, sizes, options)

    def prepare_ranking(
        self, query: Array, keywords: Mapping[str, object], layout: Layout, added_axes: int
    ) -> PreparedCall:
        """`keywords` are those of `top_keys`. The query has at least one batch axis, counting its `added_axes`."""
        sizes = self._call_shape(query, layout)
        options = self._replace(value=self.key, value_scales=None)._storage_options(sizes)
        return top_keys.prepare_ranking(keywords, {QUERY: query, KEY: self.key}, sizes, options, added_axes)

    def _key_heads(self, layout: Layout) -> int:
        return self.key.shape[layout.head_axis if self.page_table is None else -2]

    def _call_shape(self, query: Array, layout: Layout) -> CallShape:
        sizes = shapes.call_shape(query, query, layout)
        key_heads, key_dim = self._key_heads(layout), self.key.shape[-1]
        if query.shape[-1] != key_dim or sizes.heads % key_heads or not sizes.heads:
            keys, whose = ("the cached keys", "their") if self.page_table is None else ("`key_pages`", "its")
            raise ValueError(
                f"`query` must have the head dim of {keys}, {key_dim}, and a multiple of {whose} heads, {key_heads}; "
                f"got {query.shape} for {layout}."
            )
        if self.page_table is None:
            sizes = replace(sizes, keys=self.key.shape[self.layer is not None :][layout.length_axis])
        else:
            sizes = replace(sizes, keys=self.page_table.shape[-1] * self.page_size)
        return sizes if self.query_starts is None else replace(sizes, batch=self.query_starts.shape)

    def _storage_options(self, sizes: CallShape) -> OptionValues:
        scales = [x if x is None else x.astype(sizes.accumulation_dtype) for x in (self.key_scales, self.value_scales)]
        operands = {
            storage.Pages(self.page_size): self.page_table,
            storage.Layers(): None if self.layer is None else sizes.shared_by_batch(self.layer),
            storage.KeyScales(): scales[0],
            storage.ValueScales(): scales[1],
            storage.Ragged(): self.query_starts,
        }
        options: OptionValues = {storage.Stored(): ()}
        options |= {option: (x,) for option, x in operands.items() if x is not None}
        if isinstance(self.value, int):
            options[storage.Latent(self.value)] = ()
        return options


def merge_page_axes(x: Array) -> Array:
    """Reshapes pages, [*layers, P, Z, K, D], to one example's slots, [*layers, 1, P * Z, K, D]."""
    (*layers, pages, page_size, heads, dim), sharding = x.shape, jax.typeof(x).sharding
    spec = tuple(sharding.spec)
    merged = sharding.update(spec=jax.P(*spec[:-4], None, None, *spec[-2:])) if any(spec) else None
    return jax.lax.reshape(x, (*layers, 1, pages * page_size, heads, dim), out_sharding=merged)

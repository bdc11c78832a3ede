"""Appending to a cache of any kind, and attending to it. `KVCache` and the Flax modules both come here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api import arguments, checks, shapes, sparse
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import dot_product_attention, with_defaults
from jax_attn._api.running import run_call
from jax_attn._api.top_keys import top_keys
from jax_attn._kv_cache import blocks, cross, dense, rolling
from jax_attn._kv_cache.batch_layout import align_with_results
from jax_attn._kv_cache.layer_cache import CacheRead, Chunk, LayerCache, raise_if_known
from jax_attn._kv_cache.sparse import LIST_OPTIONS
from jax_attn._kv_cache.spec import SCALES
from jax_attn._problem import Layout, Option, storage
from jax_attn._problem.operands import KEY, QUERY, VALUE

_READERS = {"dense": dense.read, "paged": dense.read, "rolling": rolling.read, "cross": cross.read}
_NEGATIVE_INDEX = "have a negative `cache_index`. Take back no more tokens than they were given."


def append_chunk(
    cache: LayerCache, key: Array, value: Array, lengths: Array | int, positions: Array | None = None
) -> LayerCache:
    """Returns the cache with each example's first `lengths` tokens. Only a rolling cache keeps `positions`."""
    if cache.spec.kind == "cross":
        return cross.append(cache, key, value, lengths)
    raise_if_known(cache.index < 0, _NEGATIVE_INDEX)
    if cache.spec.kind == "rolling":
        return rolling.append(cache, key, value, lengths, positions)
    return dense.append(cache, key, value, lengths)


def attend_to_buffers(cache: LayerCache, query: Array, options: Mapping[str, Any]) -> list[Array]:
    """Runs jax_attn's kernels on the buffers where they lie, with `options` that describe the whole cache."""
    layout, key, value = cache.axes.layout, cache.buffers[0], cache.buffers[-1]
    if cache.is_plain:
        attention = sparse.sparse_attention if "indices" in options else dot_product_attention
        return jax.tree.leaves(attention(query, key, value, **options))

    def with_batch_axis(x: Array) -> Array:
        if cache.page_table is not None:
            return jnp.swapaxes(merge_page_axes(x), -3, -4) if layout is Layout.TIME_MAJOR else merge_page_axes(x)
        return x if cache.axes.batch else jnp.expand_dims(x, layout.batch_axis - 4)

    scales = [with_batch_axis(cache.variables[name][..., None]) if name in cache.variables else None for name in SCALES]
    key, value, page_size = with_batch_axis(key), with_batch_axis(value), key.shape[-3]
    stored = StoredKV(key, value, scales[0], scales[1], cache.layer, cache.page_table, page_size)
    if cache.spec.latent_dim is not None:
        stored = stored._replace(value=cache.spec.latent_dim, value_scales=stored.key_scales)
    query = query if cache.axes.batch else jnp.expand_dims(query, layout.batch_axis)
    config, arrays, output_spec = stored.prepare_call(query, options)
    return jax.tree.leaves(run_call(config, replace(output_spec, added_axes=int(not cache.axes.batch)), arrays))


def attend_to_cache(
    cache: LayerCache,
    query: Array,
    chunk: Chunk,
    options: Mapping[str, object],
    kernel: Callable[[LayerCache, Array, dict[str, object]], Sequence[Array]] = attend_to_buffers,
    is_invalid: Array | bool = False,
) -> list[Array]:
    """Returns the output and whatever else `options` ask for, with NaN for each example that the cache cannot serve.

    `options` are those of `dot_product_attention`, or `LIST_OPTIONS`, that are not None. The cache already holds the
    chunk's keys. `kernel` does the attention itself, and `is_invalid` flags further examples that are to get NaN.
    """
    over_cache, is_unserved = _read(cache, query, chunk, options)
    output, *statistics = kernel(cache, _in_stored_dtype(cache, query), over_cache)
    results, has_max_logit = [output.astype(query.dtype), *statistics], bool(options.get("return_max_logit"))
    flags = align_with_results(is_unserved | is_invalid, results, cache.axes.layout, has_max_logit)
    return [jnp.where(flag, jnp.nan, x) for flag, x in zip(flags, results, strict=True)]


def rank_cached_keys(
    cache: LayerCache, query: Array, chunk: Chunk, options: Mapping[str, object], is_invalid: Array | bool
) -> tuple[Array, Array]:
    """As `attend_to_cache`, for `top_keys`. An example that the cache cannot serve gets empty lists, scored NaN."""
    over_cache, is_unserved = _read(cache, query, chunk, options)
    if cache.has_plain_keys:
        query, key = _in_stored_dtype(cache, query), cache.buffers[0]
    else:
        cache = replace(cache, variables=blocks.refusing_derivatives(cache.variables))
        key = blocks.read_key_block(cache, 0, cache.capacity, query)
    indices, scores = cast(Callable[..., tuple[Array, Array]], top_keys)(query, key, **over_cache)
    (flag,) = align_with_results(is_unserved | is_invalid, [scores], cache.axes.layout, has_max_logit=False)
    return jnp.where(flag, -1, indices), jnp.where(flag, jnp.nan, scores)


def _read(cache: LayerCache, query: Array, chunk: Chunk, options: Mapping[str, object]) -> CacheRead:
    is_invalid: Array | bool = False
    if "query_segment_ids" in options and "key_value_segment_ids" not in options:
        raise ValueError("The cache keeps no segment ids. Pass `key_value_segment_ids`, one for each of its slots.")
    if cache.spec.kind != "cross":
        if (alignment := options.get("causal_alignment", "bottom_right")) != "bottom_right":
            raise ValueError(f"`causal_alignment` is {alignment!r}, but a cache aligns bottom-right. Leave it out.")
        raise_if_known(is_negative := cache.index < 0, _NEGATIVE_INDEX)
        is_invalid |= is_negative
    if cache.layer is not None:
        is_invalid |= (cache.layer < 0) | (cache.layer >= len(cache.buffers[0]))
    if isinstance(chunk.query_lengths, Array):
        options = {**options, "query_seq_lengths": chunk.query_lengths}
    over_cache, is_unserved = _READERS[cache.spec.kind](cache, query, chunk, options)
    return over_cache, is_unserved | is_invalid


def _in_stored_dtype(cache: LayerCache, query: Array) -> Array:
    """Casting the query costs next to nothing; casting the cache would cost its whole capacity."""
    stored = cache.buffers[0].dtype
    return query.astype(stored) if stored.itemsize > 1 else query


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

    def prepare_call(self, query: Array, keywords: Mapping[str, object]) -> PreparedCall:
        """`keywords` are those of `dot_product_attention`, or `LIST_OPTIONS`. The query has at least one batch axis."""
        given = with_defaults(None, None, None, **{name: x for name, x in keywords.items() if name not in LIST_OPTIONS})
        layout = checks.layout(given["time_major"], given["heads_first"])
        sizes = shapes.call_shape(query, query, layout)
        key_heads, key_dim = self.key.shape[layout.head_axis if self.page_table is None else -2], self.key.shape[-1]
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
        if self.query_starts is not None:
            sizes = replace(sizes, batch=self.query_starts.shape)

        scales = [x if x is None else x.astype(sizes.accumulation_dtype) for x in (self.key_scales, self.value_scales)]
        operands = {
            storage.Pages(self.page_size): self.page_table,
            storage.Layers(): None if self.layer is None else sizes.shared_by_batch(self.layer),
            storage.KeyScales(): scales[0],
            storage.ValueScales(): scales[1],
            storage.Ragged(): self.query_starts,
        }
        options: dict[Option, tuple[Array, ...]] = {storage.Stored(): ()}
        options |= {option: (x,) for option, x in operands.items() if x is not None}
        if isinstance(self.value, int):
            options[storage.Latent(self.value)] = ()
        if "indices" in keywords:
            options |= sparse.read_lists(keywords, sizes, key_heads)
        arrays = {QUERY: query, KEY: self.key, VALUE: self.key if isinstance(self.value, int) else self.value}
        return arguments.prepare_options(given, arrays, sizes, options)


def merge_page_axes(x: Array) -> Array:
    """Reshapes pages, [*layers, P, Z, K, D], to one example's slots, [*layers, 1, P * Z, K, D]."""
    (*layers, pages, page_size, heads, dim), sharding = x.shape, jax.typeof(x).sharding
    spec = tuple(sharding.spec)
    merged = sharding.update(spec=jax.P(*spec[:-4], None, None, *spec[-2:])) if any(spec) else None
    return jax.lax.reshape(x, (*layers, 1, pages * page_size, heads, dim), out_sharding=merged)

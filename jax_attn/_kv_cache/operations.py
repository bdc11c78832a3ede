"""Appending to a cache of any kind, and attending to it. `KVCache` and the Flax modules both come here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api import sparse
from jax_attn._api.attention import dot_product_attention
from jax_attn._api.running import run_call
from jax_attn._api.top_keys import run_ranking, top_keys
from jax_attn._kv_cache import cross, dense, rolling
from jax_attn._kv_cache.batch_layout import align_with_results
from jax_attn._kv_cache.layer_cache import CacheRead, Chunk, LayerCache, raise_if_known
from jax_attn._kv_cache.stored_kv import StoredKV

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
    if cache.is_plain:
        attention = sparse.sparse_attention if "indices" in options else dot_product_attention
        return jax.tree.leaves(attention(query, *cache.buffers, **options))
    query, added_axes = _with_batch_axis(cache, query)
    config, arrays, output_spec = StoredKV.of(cache).prepare_call(query, options)
    return jax.tree.leaves(run_call(config, replace(output_spec, added_axes=added_axes), arrays))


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
    indices, scores = _rank_buffer(cache, _in_stored_dtype(cache, query), over_cache)
    (flag,) = align_with_results(is_unserved | is_invalid, [scores], cache.axes.layout, has_max_logit=False)
    return jnp.where(flag, -1, indices), jnp.where(flag, jnp.nan, scores)


def _rank_buffer(cache: LayerCache, query: Array, options: Mapping[str, Any]) -> tuple[Array, Array]:
    if cache.has_plain_keys:
        return top_keys(query, cache.buffers[0], **options)
    query, added_axes = _with_batch_axis(cache, query)
    config, arrays, output_spec = StoredKV.of(cache).prepare_ranking(query, options, cache.axes.layout, added_axes)
    return run_ranking(config, output_spec, arrays)


def _with_batch_axis(cache: LayerCache, query: Array) -> tuple[Array, int]:
    """Returns the query with at least one batch axis, and the number of axes that were added."""
    return (query, 0) if cache.axes.batch else (jnp.expand_dims(query, cache.axes.layout.batch_axis), 1)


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

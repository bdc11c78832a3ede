"""Appending to a cache of any kind, and attending to it. `KVCache` and the Flax modules both come here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api.attention import dot_product_attention, with_defaults
from jax_attn._api.running import run_call
from jax_attn._kv_cache import cross, dense, rolling
from jax_attn._kv_cache.batch_layout import align_with_results
from jax_attn._kv_cache.layer_cache import Chunk, LayerCache, raise_if_known
from jax_attn._kv_cache.stored import StoredKV, merge_page_axes
from jax_attn._kv_cache.variables import SCALES
from jax_attn._problem import Layout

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
    layout, (key, value) = cache.axes.layout, cache.buffers
    if cache.is_plain:
        return jax.tree.leaves(dot_product_attention(query, key, value, **options))
    heads, key_heads = query.shape[layout.head_axis], key.shape[layout.head_axis if cache.page_table is None else -2]
    if query.shape[-1] != key.shape[-1] or heads % key_heads or not heads:
        raise ValueError(
            f"`query` must have the head dim of the cached keys, {key.shape[-1]}, and a multiple of their {key_heads} "
            f"heads; got {query.shape} for {layout}."
        )

    def with_batch_axis(x: Array) -> Array:
        if cache.page_table is not None:
            return jnp.swapaxes(merge_page_axes(x), -3, -4) if layout is Layout.TIME_MAJOR else merge_page_axes(x)
        return x if cache.axes.batch else jnp.expand_dims(x, layout.batch_axis - 4)

    scales = [with_batch_axis(cache.variables[name][..., None]) if name in cache.variables else None for name in SCALES]
    key, value, page_size = with_batch_axis(key), with_batch_axis(value), key.shape[-3]
    stored = StoredKV(key, value, scales[0], scales[1], cache.layer, cache.page_table, page_size)
    query = query if cache.axes.batch else jnp.expand_dims(query, layout.batch_axis)
    config, arrays, output_spec = stored.prepare_call(query, with_defaults(None, None, None, **options))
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

    `options` are those of `dot_product_attention` that are not None. The cache already holds the chunk's keys.
    `kernel` does the attention itself, and `is_invalid` flags further examples that are to get NaN.
    """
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
    read = _READERS[cache.spec.kind](cache, query, chunk, options)

    # Casting the query costs next to nothing; casting the cache would cost its whole capacity.
    stored = cache.buffers[0].dtype
    output, *statistics = kernel(cache, query.astype(stored) if stored.itemsize > 1 else query, read.options)
    results, has_max_logit = [output.astype(query.dtype), *statistics], bool(options.get("return_max_logit"))
    return poison_invalid_rows(results, read.is_invalid | is_invalid, cache.axes.layout, has_max_logit)


def poison_invalid_rows(results: list[Array], is_invalid: Array, layout: Layout, has_max_logit: bool) -> list[Array]:
    """Attention's results with NaN for each invalid example: a traced value cannot raise."""
    flags = align_with_results(is_invalid, results, layout, has_max_logit)
    return [jnp.where(flag, jnp.nan, x) for flag, x in zip(flags, results, strict=True)]

"""Dense and paged caches, which keep every token: token n of an example lies in its slot n."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import eager_calls
from jax_attn._kv_cache.layer_cache import CacheRead, Chunk, LayerCache, mask_covers, raise_if_known, window_left
from jax_attn._kv_cache.page_table import PagedBatch, PoolShape
from jax_attn._problem.masks import UNLIMITED


def append(cache: LayerCache, key: Array, value: Array, lengths: Array | int) -> LayerCache:
    """Puts each example's first `lengths` tokens after its last. What does not fit is counted, but not written."""
    axes, size, index = cache.axes, cache.axes.length(key), cache.index_after(lengths)
    cache.require_room(index, lengths)
    if cache.page_table is None:
        slots = axes.count_from(cache.index, size)
        slots = slots if isinstance(lengths, int) else jnp.where(axes.is_below(lengths, size), slots, -1)
        return cache.write(key, value, slots).set(cache_index=index)

    batch = _paged_batch(cache, index, lengths)

    def lacks_page() -> Array:
        return ~batch.readable_lengths(0)[0] & (batch.rows > 0)

    if not eager_calls.defer_check(lacks_page) and not isinstance(index, jax.core.Tracer):
        _require_pages(lacks_page(), batch.pool.pages)
    pages, slots = (jnp.moveaxis(x, 1, axes.layout.token_axis) for x in batch.pages_and_slots((*axes.batch, size)))
    return cache.write(key, value, slots, pages).set(cache_index=index)


def read(cache: LayerCache, query: Array, chunk: Chunk, options: Mapping[str, object]) -> CacheRead:
    if "query_positions" in options and "key_value_positions" not in options:
        raise ValueError("The cache keeps no positions. Pass `key_value_positions`, one for each of its slots.")
    require_mask_over_slots(options, chunk.padded_keys, cache.capacity)
    lengths = cache.index
    cache.require_room(lengths, 0)
    if cache.page_table is None:
        is_invalid = lengths > cache.capacity
    else:
        batch = _paged_batch(cache, lengths, chunk.key_lengths)
        has_pages, lengths = batch.readable_lengths(_lookback(chunk, options))
        is_invalid = ~has_pages & (chunk.key_lengths + chunk.query_lengths > 0)
        _require_pages(is_invalid, batch.pool.pages)
    alignment = {} if "query_positions" in options else {"causal_alignment": "bottom_right"}
    return {**options, **alignment, "key_value_seq_lengths": lengths}, is_invalid


def require_mask_over_slots(options: Mapping[str, object], tokens: int, capacity: int) -> None:
    if mask_covers(options, tokens) and tokens not in (1, capacity):
        raise ValueError(
            f"`mask` covers this call's {tokens} keys, but must cover the cache's {capacity} slots. For padding, pad "
            "on the right and pass lengths (to a module, `key_value_seq_lengths`), or always mask the slots."
        )


def _paged_batch(cache: LayerCache, lengths: Array, rows: Array | int) -> PagedBatch:
    assert cache.page_table is not None
    lengths, rows = (jnp.broadcast_to(jnp.asarray(x, np.int32), cache.axes.batch) for x in (lengths.clip(0), rows))
    return PagedBatch(PoolShape(None, *cache.buffers[0].shape[-4:-2]), cache.page_table, lengths, rows)


def _require_pages(lacks_page: Array, pages: int) -> None:
    raise_if_known(lacks_page, f"need a page that is not in the pool. Give them entries of `page_table` below {pages}.")


def _lookback(chunk: Chunk, options: Mapping[str, object]) -> Array | int:
    """How many cached tokens before the chunk's keys its queries may see."""
    if (left := window_left(options)) is None or options.keys() & {"query_offset", "query_positions"}:
        return UNLIMITED
    earlier_queries = jnp.maximum(chunk.query_lengths - chunk.key_lengths, 0).astype(np.uint32)
    return jnp.where(left < 0, np.uint32(UNLIMITED), left.astype(np.uint32) + earlier_queries)

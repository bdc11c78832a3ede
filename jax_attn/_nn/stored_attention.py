"""In the place of `attention_fn`, for a cache that is not simply keys and values: paged, quantised, or of a stack."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_attn._api.running import run_call
from jax_attn._kv_cache import stores
from jax_attn._kv_cache.paged import as_slots
from jax_attn._nn import delegate
from jax_attn._nn.cache import SCALES, Cache
from jax_attn._nn.layout import Layout


def attend(function: Callable[..., Any], query: Array, cache: Cache, options: dict[str, Any], layout: Layout) -> Any:
    """`function` is the layer's `attention_fn`, which must ask for nothing beyond the `options`."""
    what = "A paged, quantised or stacked cache is read by jax_attn's own kernels"
    given = delegate.as_own_arguments(what, function, options)

    def as_stored(x: Array) -> Array:
        if cache.page_table is not None:
            return jnp.swapaxes(as_slots(x), -3, -4) if layout.time_major else as_slots(x)
        return x if layout.batch else jnp.expand_dims(x, -3 if layout.time_major else -4)

    scales = (as_stored(cache.variables[name][..., None]) if name in cache.variables else None for name in SCALES)
    key, value = map(as_stored, cache.buffers)
    store = stores.Store(
        key, value, next(scales), next(scales), cache.layer, cache.page_table, cache.buffers[0].shape[-3]
    )
    query = query if layout.batch else jnp.expand_dims(query, int(layout.time_major))
    config, arrays, returns = stores.prepare(query, store, given)
    return run_call(config, replace(returns, added_axes=int(not layout.batch)), arrays)

"""Copies a block of consecutive tokens out of a dense or a paged cache."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._kv_cache.layer_cache import LayerCache
from jax_attn._kv_cache.spec import SCALES
from jax_attn._problem import Layout, meshes


def read_key_block(cache: LayerCache, first: Array | int, size: int, query: Array) -> Array:
    """The keys of `size` tokens from number `first` on, with the dtype and the batch sharding of `query`.

    They are in the cache's layout, and no longer quantised. Those beyond an example's length may hold anything.
    They have no derivative, so the caller must refuse one.
    """
    layout, of_query = cache.axes.layout, tuple(jax.typeof(query).sharding.spec)
    spec = jax.P(*[None] * layout.batch_axis, *of_query[layout.batch_axis :][: len(cache.axes.batch)])
    tokens = first + jnp.arange(size, dtype=jnp.int32)

    def gather(buffer: Array) -> Array:
        return meshes.by_propagation(_gather, spec, buffer, tokens, cache.layer, cache.page_table, layout=layout)

    keys = gather(cache.buffers[0])
    if SCALES[0] in cache.variables:
        keys = keys.astype(jnp.float32) * gather(cache.variables[SCALES[0]][..., None])
    return keys.astype(query.dtype)


@functools.partial(jax.jit, static_argnames="layout", inline=True)  # So that an eager call copies only the block.
def _gather(buffer: Array, tokens: Array, layer: Array | None, page_table: Array | None, layout: Layout) -> Array:
    # XLA's CPU backend would convert a whole buffer of narrow floats to gather from it, so this gathers bits. The
    # barrier keeps the cast to bits fused with the gather. If XLA moved it out of a loop, it would copy the buffer.
    buffer, tokens = jax.lax.optimization_barrier((buffer, tokens))
    bits = buffer.view(f"uint{8 * buffer.dtype.itemsize}")
    stack, entry = (bits[None], 0) if layer is None else (bits, layer)
    if page_table is None:
        axes_before_length = [slice(None)] * (layout.length_axis % (stack.ndim - 1))
        block = jnp.moveaxis(stack.at[entry, *axes_before_length, tokens].get(mode="clip"), 0, layout.length_axis)
    else:
        page_size = stack.shape[2]
        pages = jnp.take(page_table, tokens // page_size, axis=1, mode="clip")
        block = layout.from_batch_major(stack.at[entry, pages, tokens[None] % page_size].get(mode="clip"))
    return block.view(buffer.dtype)

"""Per-tile summaries of the masks that are arrays. XLA computes them, so that kernels can skip tiles cheaply.

In decoding that would cost more launches than it is worth, and attention/mask_summaries.cuh computes them instead.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.cuda.tiles import Tiles, ceil_div, round_up


def tile_min_max(values: Array, tile: int) -> Array:
    """The minimum and maximum of each tile of segment ids or positions, as [B, tiles, 2]."""
    batch, length = values.shape
    tiled = jnp.pad(values, ((0, 0), (0, -length % tile)), mode="edge").reshape(batch, ceil_div(length, tile), tile)
    return jnp.stack([tiled.min(axis=-1), tiled.max(axis=-1)], axis=-1)


def overlapping_tiles(query_ids: Array, key_ids: Array, tiles: Tiles) -> Array:
    """For each query tile, the first and the end of the key tiles whose segment ids overlap its own; and then the same
    for each key tile. The shape is [B, query tiles + key tiles, 2]."""
    queries, keys = tile_min_max(query_ids, tiles.positions)[:, :, None], tile_min_max(key_ids, tiles.keys)[:, None]
    overlaps = (queries[..., 0] <= keys[..., 1]) & (keys[..., 0] <= queries[..., 1])

    def span(axis: int) -> Array:
        index = jax.lax.broadcasted_iota(np.int32, overlaps.shape, axis)
        first = index.min(axis, where=overlaps, initial=overlaps.shape[axis])
        return jnp.stack([first, (index + 1).max(axis, where=overlaps, initial=0)], axis=-1)

    return jnp.concatenate([span(2), span(1)], axis=1)


def coverage(mask: Array, tiles: Tiles) -> Array:
    """Each tile's `Coverage` (see mask.cuh), as [B, N / packed heads, query tiles, key tiles]. Size-1 axes stay."""
    window: tuple[int, ...] = (1, tiles.packed_heads, tiles.positions, tiles.keys)
    window = tuple(min(step, size) for step, size in zip(window, mask.shape, strict=True))
    codes = jnp.where(mask, jnp.uint8(1), jnp.uint8(2))
    codes = jnp.pad(codes, [(0, -size % step) for size, step in zip(mask.shape, window, strict=True)])
    tiled = codes.reshape(
        [part for size, step in zip(codes.shape, window, strict=True) for part in (size // step, step)]
    )
    return jax.lax.reduce_or(tiled, axes=(1, 3, 5, 7))


def pack_bits(mask: Array, tiles: Tiles) -> Array:
    """The mask as `MaskBits` reads it (bias_and_mask_loads.cuh): uint32 [B, N, rows, words, 4]. Size-1 axes stay."""
    mask, tile = (mask.swapaxes(2, 3), tiles.queries) if tiles.is_transposed else (mask, tiles.keys)
    *leading, columns = mask.shape
    if columns == 1:
        mask = jnp.broadcast_to(mask, (*leading, 128))
    else:  # A thread reads one word beyond those that it needs.
        mask = jnp.pad(mask, [(0, 0)] * 3 + [(0, round_up(round_up(columns, tile), 128) + 128 - columns)])
    by_lane = mask.reshape(*leading, -1, 16, 4, 2)
    if tiles.summarises_masks:  # XLA gives a reduction a launch of its own, but fuses these with the concatenation.
        bits = (by_lane[..., bit // 2, :, bit % 2].astype(np.uint32) << bit for bit in range(32))
        return functools.reduce(jnp.bitwise_or, bits)
    column_group, odd = (jax.lax.broadcasted_iota(np.uint32, by_lane.shape, axis) for axis in (4, 6))
    return jax.lax.reduce_or(by_lane.astype(np.uint32) << (2 * column_group + odd), axes=(4, 6))

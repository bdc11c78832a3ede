"""What XLA makes of the masks that are arrays, for one size of tile, so that kernels need read little of them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.cuda.tiles import Tiles, ceil_div, round_up


def spans(values: Array, tile: int) -> Array:
    """[B, tiles, 2]: the least and the greatest of each tile's values."""
    batch, length = values.shape
    tiled = jnp.pad(values, ((0, 0), (0, -length % tile)), mode="edge").reshape(batch, ceil_div(length, tile), tile)
    return jnp.stack([tiled.min(axis=-1), tiled.max(axis=-1)], axis=-1)


def coverage(mask: Array, tiles: Tiles) -> Array:
    """`Coverage` of mask.cuh, as [B, N / packed heads, query tiles, key tiles], with the mask's size-1 axes kept."""
    window: tuple[int, ...] = (1, tiles.packed_heads, tiles.positions, tiles.keys)
    window = tuple(min(step, size) for step, size in zip(window, mask.shape, strict=True))
    codes = jnp.where(mask, jnp.uint8(1), jnp.uint8(2))
    codes = jnp.pad(codes, [(0, -size % step) for size, step in zip(mask.shape, window, strict=True)])
    tiled = codes.reshape(
        [part for size, step in zip(codes.shape, window, strict=True) for part in (size // step, step)]
    )
    return jax.lax.reduce_or(tiled, axes=(1, 3, 5, 7))


def bits(mask: Array, tiles: Tiles) -> Array:
    """What `MaskBits` of per_score.cuh reads, as uint32 [B, N, rows, words, 4], with the mask's size-1 axes kept."""
    mask, tile = (mask.swapaxes(2, 3), tiles.queries) if tiles.is_transposed else (mask, tiles.keys)
    *leading, columns = mask.shape
    if columns == 1:
        mask = jnp.broadcast_to(mask, (*leading, 128))
    else:  # A thread reads one word beyond those that it needs.
        mask = jnp.pad(mask, [(0, 0)] * 3 + [(0, round_up(round_up(columns, tile), 128) + 128 - columns)])
    by_lane = mask.reshape(*leading, -1, 16, 4, 2)
    eights, odd = (jax.lax.broadcasted_iota(np.uint32, by_lane.shape, axis) for axis in (4, 6))
    return jax.lax.reduce_or(by_lane.astype(np.uint32) << (2 * eights + odd), axes=(4, 6))

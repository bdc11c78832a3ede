"""Tile-by-tile summaries of the masks that are data, from which kernels tell empty and full tiles at a glance."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._backends.cuda.tiles import Tiles, ceil_div


def id_spans(ids: Array, tile: int) -> Array:
    """[B, tiles, 2]: the least and the greatest segment id in each tile."""
    batch, length = ids.shape
    tiled = jnp.pad(ids, ((0, 0), (0, -length % tile)), mode="edge").reshape(batch, ceil_div(length, tile), tile)
    return jnp.stack([tiled.min(axis=-1), tiled.max(axis=-1)], axis=-1)


def mask_coverage(mask: Array, tiles: Tiles) -> Array:
    """[B, N / fold, query tiles, key tiles], with the mask's size-1 axes kept: mask.cuh's `Coverage` of each tile."""
    window: tuple[int, ...] = (1, tiles.fold, tiles.queries, tiles.keys)
    window = tuple(min(step, size) for step, size in zip(window, mask.shape, strict=True))
    codes = jnp.where(mask, jnp.uint8(1), jnp.uint8(2))
    codes = jnp.pad(codes, [(0, -size % step) for size, step in zip(mask.shape, window, strict=True)])
    tiled = codes.reshape(
        [part for size, step in zip(codes.shape, window, strict=True) for part in (size // step, step)]
    )
    return jax.lax.reduce_or(tiled, axes=(1, 3, 5, 7))

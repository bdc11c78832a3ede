"""The lengths, positions and masks of a sample, batch-major.

In the first example they hide nothing but what the window does, so that the scores at the tiles' corners count. The
second has documents, padding and a dense mask. A third has the extremes: no keys, and the ends of int32.
"""

import numpy as np

from jax_attn._core.verification.sample_calls import Purpose, SampleSizes
from jax_attn._problem.masks import (
    DENSE_MASK,
    KEY_LENGTHS,
    KEY_SEGMENTS,
    LEFT_SIDES,
    QUERY_LENGTHS,
    QUERY_SEGMENTS,
    RIGHT_SIDES,
    Right,
)
from jax_attn._problem.operands import Operand
from jax_attn._problem.option import ScoreChange
from jax_attn._problem.positions import KEY_POSITIONS, OFFSETS, QUERY_POSITIONS
from jax_attn._problem.storage import QUERY_STARTS, Ragged

HostArrays = dict[Operand, np.ndarray]

_INT32 = np.iinfo(np.int32)
_FAR = 1 << 16  # Beyond every sample's window.


def masks_for(sizes: SampleSizes, rng: np.random.Generator, with_empty_example: bool) -> HostArrays:
    """Of every option, for the caller to choose from."""
    found = _lengths(sizes, with_empty_example)
    query_ids, key_ids = _segments(sizes)
    found |= {QUERY_SEGMENTS: query_ids, KEY_SEGMENTS: key_ids, DENSE_MASK: _dense_mask(sizes, rng, query_ids, key_ids)}
    found |= _positions(sizes, rng, query_ids, key_ids)

    found[OFFSETS] = found[KEY_LENGTHS] - found[QUERY_LENGTHS]  # The queries are the last tokens.
    found[OFFSETS][0] *= sizes.purpose is Purpose.LONG_WALK
    if not with_empty_example:
        found[OFFSETS][2:] = -(sizes.queries + sizes.right + 5)  # Every key lies ahead of every query.
    narrowing = 1 + np.arange(sizes.batch) * (sizes.purpose is Purpose.FULL_TILES)
    widening = 7 * np.arange(sizes.batch)
    return found | {LEFT_SIDES: sizes.left // narrowing + widening, RIGHT_SIDES: sizes.right // narrowing + widening}


def _lengths(sizes: SampleSizes, with_empty_example: bool) -> HostArrays:
    """The second example ends one token before a tile does, or one token into a tile."""
    config, tile = sizes.config, sizes.use.tile
    queries, keys = np.full(sizes.batch, sizes.queries), np.full(sizes.batch, sizes.keys)
    if QUERY_LENGTHS in sizes.use.problem.shapes:
        shorter = 2 * tile.queries - 1 if sizes.purpose is Purpose.FULL_TILES else sizes.queries - 1
        queries[1] = np.clip(shorter, 1, sizes.queries)
    if KEY_LENGTHS in sizes.use.problem.shapes:
        shorter = (
            2 * tile.keys - 1 if sizes.purpose is Purpose.FULL_TILES else (sizes.keys - 2) // tile.keys * tile.keys + 1
        )
        keys[1] = np.clip(shorter, 1, sizes.keys)
        keys[2:] *= not with_empty_example
    if config.find(Ragged):  # The examples divide the rows between them.
        queries[1:] = max(1, sizes.queries // 8)
        queries[0] = sizes.queries - queries[1:].sum()
    return {QUERY_LENGTHS: queries, KEY_LENGTHS: keys, QUERY_STARTS: queries.cumsum() - queries}


def _segments(sizes: SampleSizes) -> tuple[np.ndarray, np.ndarray]:
    tile = sizes.use.tile
    queries, keys = (np.zeros((sizes.batch, length), np.int32) for length in (sizes.queries, sizes.keys))
    if sizes.purpose is Purpose.LONG_WALK:
        # Only a few tiles belong to the document of the other axis. In the first example, 64 in a row do not.
        walked, step = (queries, tile.queries) if sizes.walks_queries else (keys, tile.keys)
        walked[:] = 1
        walked[0, : step // 2 + 1] = walked[0, 65 * step :] = 0
        walked[1, 3 * step : 5 * step + 1] = walked[1, 34 * step + step // 2 : 37 * step] = 0
        return queries, keys
    document = max(tile.queries, tile.keys) * 2 // 3
    queries[1:], keys[1:] = np.arange(sizes.queries) // document, np.arange(sizes.keys) // document
    if sizes.batch > 2:
        queries[2], keys[2] = (np.where(ids[2] % 2, _INT32.min, _INT32.max) for ids in (queries, keys))
    return queries, keys


def _positions(sizes: SampleSizes, rng: np.random.Generator, query_ids: np.ndarray, key_ids: np.ndarray) -> HostArrays:
    tile, config = sizes.use.tile, sizes.config
    queries, keys = (np.tile(np.arange(length), (sizes.batch, 1)) for length in (sizes.queries, sizes.keys))
    if sizes.purpose is Purpose.LONG_WALK:  # The window hides what the segments do.
        hidden_side = _FAR if config.find(Right) else -_FAR
        queries, keys = queries % tile.queries - hidden_side * query_ids, keys % tile.keys + hidden_side * key_ids
        return {QUERY_POSITIONS: queries, KEY_POSITIONS: keys}

    keys[1] = np.roll(keys[1], tile.keys // 2)  # As in a rolling cache.
    if sizes.batch > 2 and not any(change.is_additive for change in config.find_all(ScoreChange)):
        for each in (queries, keys):  # Their differences do not fit int32.
            each[2] = np.where(rng.random(each.shape[1]) < 0.5, _INT32.min + each[2], _INT32.max - each[2])
    return {QUERY_POSITIONS: queries, KEY_POSITIONS: keys}


def _dense_mask(sizes: SampleSizes, rng: np.random.Generator, query_ids: np.ndarray, key_ids: np.ndarray) -> np.ndarray:
    """Each head's tiles are empty, full or half visible at random. One sample shares the axes that the call's does."""
    tile, given = sizes.use.tile, sizes.use.problem.shapes.get(DENSE_MASK)
    if given is None:
        return np.ones((), bool)
    if sizes.purpose is Purpose.LONG_WALK:
        return query_ids[:, None, :, None] == key_ids[:, None, None, :]
    shape = (sizes.batch, sizes.heads, sizes.queries, sizes.keys)
    down, across = np.arange(sizes.queries) // tile.queries, np.arange(sizes.keys) // tile.keys
    groups = np.arange(sizes.heads) // tile.least_group  # Packed heads share their tiles.
    shares = rng.choice([0, 0.5, 0.5, 1], (sizes.batch, groups[-1] + 1, down[-1] + 1, across[-1] + 1))
    shares[0] = 1
    mask = rng.random(shape, np.float32) < shares[np.ix_(np.arange(sizes.batch), groups, down, across)]
    if sizes.purpose is Purpose.SPARSE_TILES:
        return mask[..., : 1 if given.shape[-2] == 1 else None, : 1 if given.shape[-1] == 1 else None]
    return mask

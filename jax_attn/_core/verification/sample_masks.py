"""The lengths, positions and masks of a sample, batch-major.

In the first example they hide nothing but what the window does, so that the scores at the tiles' corners count. The
second has documents, padding and a dense mask. The third, if any, has the extremes: no keys, and the ends of int32.
"""

import numpy as np

from jax_attn._core.verification.sample_specs import HostArrays, SampleSpec, Scenario
from jax_attn._problem import masks
from jax_attn._problem.option import ScoreChange
from jax_attn._problem.passes import BackwardPass
from jax_attn._problem.positions import KEY_POSITIONS, OFFSETS, QUERY_POSITIONS
from jax_attn._problem.sparse import ChosenKeys
from jax_attn._problem.storage import QUERY_STARTS, Pages, Ragged

_INT32 = np.iinfo(np.int32)
_FAR = 1 << 16  # Beyond every sample's window.


def draw_masks(spec: SampleSpec, rng: np.random.Generator, with_empty_example: bool) -> HostArrays:
    """Returns the operands of every mask, of which the caller keeps those that its call has."""
    (left, right), examples = spec.window, np.arange(spec.batch)
    query_lengths, key_lengths = _lengths(spec, with_empty_example)
    query_ids, key_ids = _segments(spec)
    offsets = key_lengths - query_lengths  # The queries are the last tokens.
    offsets[0] *= spec.scenario is Scenario.LONG_LOOP
    if spec.config.find(Pages) and spec.scenario is Scenario.SPARSE_TILES:
        offsets[1] = max(offsets[1], left + 18)  # So that its window leaves keys behind, which count as freed.
    if not with_empty_example:
        offsets[2:] = -(spec.queries + right + 5)  # Every key lies ahead of every query.
    narrowing = 1 + examples * (spec.scenario is Scenario.FULL_TILES)
    return {
        masks.QUERY_LENGTHS: query_lengths,
        masks.KEY_LENGTHS: key_lengths,
        masks.QUERY_SEGMENTS: query_ids,
        masks.KEY_SEGMENTS: key_ids,
        masks.DENSE_MASK: _dense_mask(spec, rng, query_ids, key_ids),
        masks.LEFT_SIDES: left // narrowing + 7 * examples,
        masks.RIGHT_SIDES: right // narrowing + 7 * examples,
        QUERY_STARTS: query_lengths.cumsum() - query_lengths,
        OFFSETS: offsets,
    } | _positions(spec, rng, query_ids, key_ids)


def _lengths(spec: SampleSpec, with_empty_example: bool) -> tuple[np.ndarray, np.ndarray]:
    """The second example ends one token before a tile does, or one token into a tile."""
    tile, shapes, is_full = spec.kernel.tile, spec.kernel.problem.shapes, spec.scenario is Scenario.FULL_TILES
    queries, keys = np.full(spec.batch, spec.queries), np.full(spec.batch, spec.keys)
    if masks.QUERY_LENGTHS in shapes:
        queries[1] = np.clip(2 * tile.queries - 1 if is_full else spec.queries - 1, 1, spec.queries)
    if masks.KEY_LENGTHS in shapes:
        keys[1] = np.clip(2 * tile.keys - 1 if is_full else (spec.keys - 2) // tile.keys * tile.keys + 1, 1, spec.keys)
        keys[2:] *= not with_empty_example
    if spec.config.find(Pages) and spec.scenario is Scenario.LONG_LOOP and not spec.skips_by_data:
        keys[1] = tile.keys + 1  # Pages are split by length, so the first example gets all the splits, and this none.
    if spec.config.find(Ragged):  # The examples divide the rows between them.
        queries[1:] = max(1, spec.queries // 8)
        queries[0] = spec.queries - queries[1:].sum()
    return queries, keys


def _segments(spec: SampleSpec) -> tuple[np.ndarray, np.ndarray]:
    tile = spec.kernel.tile
    queries, keys = (np.zeros((spec.batch, length), np.int32) for length in (spec.queries, spec.keys))
    if spec.config.find(ChosenKeys):  # Lists have no order, so the documents need none.
        queries[1:], keys[1:] = np.arange(spec.queries) % 2, np.arange(spec.keys) % 3 // 2
        return queries, keys
    if spec.scenario is Scenario.LONG_LOOP:
        # Few of the main loop's tiles share a document with the other axis. In the first example, 64 in a row do not.
        ids, step = (queries, tile.queries) if isinstance(spec.kernel.pass_, BackwardPass) else (keys, tile.keys)
        ids[:] = 1
        ids[0, : step // 2 + 1] = ids[0, 65 * step :] = 0
        ids[1, 3 * step : 5 * step + 1] = ids[1, 34 * step + step // 2 : 37 * step] = 0
        ids[1, 52 * step - 1 : 52 * step] = 0  # If the row has this tile, its summary must notice its last token.
        return queries, keys
    document = max(tile.queries, tile.keys) * 2 // 3
    queries[1:], keys[1:] = np.arange(spec.queries) // document, np.arange(spec.keys) // document
    if spec.batch > 2:
        queries[2], keys[2] = (np.where(ids[2] % 2, _INT32.min, _INT32.max) for ids in (queries, keys))
    return queries, keys


def _positions(spec: SampleSpec, rng: np.random.Generator, query_ids: np.ndarray, key_ids: np.ndarray) -> HostArrays:
    tile, config = spec.kernel.tile, spec.config
    queries, keys = (np.tile(np.arange(length), (spec.batch, 1)) for length in (spec.queries, spec.keys))
    if spec.scenario is Scenario.LONG_LOOP:  # The window hides what the segments do.
        hidden_side = _FAR if config.find(masks.Right) else -_FAR
        queries, keys = queries % tile.queries - hidden_side * query_ids, keys % tile.keys + hidden_side * key_ids
        return {QUERY_POSITIONS: queries, KEY_POSITIONS: keys}

    keys[1] = np.roll(keys[1], tile.keys // 2)  # As in a rolling cache.
    if spec.batch > 2 and not any(change.is_additive for change in config.find_all(ScoreChange)):
        for each in (queries, keys):  # Their differences do not fit int32.
            each[2] = np.where(rng.random(each.shape[1]) < 0.5, _INT32.min + each[2], _INT32.max - each[2])
    return {QUERY_POSITIONS: queries, KEY_POSITIONS: keys}


def _dense_mask(spec: SampleSpec, rng: np.random.Generator, query_ids: np.ndarray, key_ids: np.ndarray) -> np.ndarray:
    """Each head's tiles are empty, full or half visible at random. One scenario broadcasts as the call does."""
    tile, real = spec.kernel.tile, spec.kernel.problem.shapes.get(masks.DENSE_MASK)
    if real is None:
        return np.ones((), bool)
    if spec.scenario is Scenario.LONG_LOOP:
        return query_ids[:, None, :, None] == key_ids[:, None, None, :]
    shape = (spec.batch, spec.heads, spec.queries, spec.keys)
    down, across = np.arange(spec.queries) // tile.queries, np.arange(spec.keys) // tile.keys
    groups = np.arange(spec.heads) // tile.least_group  # Packed heads share their tiles.
    densities = rng.choice([0, 0.5, 0.5, 1], (spec.batch, groups[-1] + 1, down[-1] + 1, across[-1] + 1))
    densities[0] = 1
    mask = rng.random(shape, np.float32) < densities[np.ix_(np.arange(spec.batch), groups, down, across)]
    if spec.scenario is Scenario.SPARSE_TILES:
        return mask[..., : 1 if real.shape[-2] == 1 else None, : 1 if real.shape[-1] == 1 else None]
    return mask

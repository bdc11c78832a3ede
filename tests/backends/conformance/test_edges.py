"""Every kind of edge, one score before a tile's corner, on it, and one after, for the tiles that each backend uses.

One score more or less among a hundred would drown in the rounding of random inputs. So here scores are nearly equal,
which makes the log-sum-exp count each row's keys; and the cotangent makes dV count each key's queries.
"""

import itertools
import re

import jax.numpy as jnp
import numpy as np
import pytest

from support.harness import check, details, make_inputs
from support.random_cases import visible_scores

AROUND = (-1, 0, 1)
FAR = 1000  # A side of a window that hides nothing.

pytestmark = pytest.mark.parametrize(
    "dims",
    [(64, 64), *(pytest.param(dims, marks=pytest.mark.sweep) for dims in [(128, 128), (192, 128), (256, 256)])],
    ids=str,
)


def tiles_of(backend, inputs):
    """The (queries, keys) of each pass's tile. The CPU kernels' are fixed, and `xla` gets those too."""
    found = re.findall(r"tiles of (\d+) queries x (\d+) keys", details(inputs))
    assert bool(found) == backend.is_cuda
    return sorted({(int(queries), int(keys)) for queries, keys in found}) or [(64, 64)]


def counting_inputs(dims, batch, queries, keys, heads=1, **options):
    inputs = make_inputs(batch, queries, keys, heads, 1, *dims, dtype=jnp.bfloat16) | options
    inputs["query"] /= 16
    keys_seen = visible_scores(inputs).sum(axis=-1).swapaxes(1, 2)[..., None]
    one_hot = np.arange(queries)[:, None, None] % dims[1] == np.arange(dims[1])
    inputs["d_output"] = np.broadcast_to(keys_seen * one_hot, inputs["d_output"].shape).astype(jnp.bfloat16)
    return inputs


def check_at_corners(backend, dims, examples_for, **static):
    """One call, with all the examples that `examples_for(tile, size)` gives for each tile as their arrays' values."""

    def call(tiles, size):
        examples = [example for tile in tiles for example in examples_for(tile, size)]
        options = {name: np.array([example[name] for example in examples]) for name in examples[0]}
        return counting_inputs(dims, len(examples), size, size, **options, **static)

    tiles = tiles_of(backend, call([(16, 16)], 200))
    inputs = call(tiles, max(map(max, tiles)) + 18)
    assert set(tiles_of(backend, inputs)) == set(tiles)
    check(backend, inputs)


@pytest.mark.parametrize("reproducible", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.quick_on("cuda_sm80", "cuda_sm90")
def test_band_and_lengths(backend, dims, reproducible):
    def examples(tile, size):
        queries, keys = tile
        whole = {"query_offset": 0, "query_seq_lengths": size, "key_value_seq_lengths": size}
        for step in AROUND:
            # A tile's first and last diagonals, as values of key - query, meet each side of the window.
            for diagonal, side in itertools.product((1 - queries, keys - 1), (-FAR, FAR)):
                yield whole | {"query_offset": diagonal + step + side}
            # So do the array's own.
            yield from (whole | {"query_offset": sign * (size + FAR + step)} for sign in (-1, 1))
            yield whole | {"query_seq_lengths": queries + step}
            yield whole | {"key_value_seq_lengths": keys + step}

    check_at_corners(backend, dims, examples, local_window_size=(FAR, FAR), reproducible=reproducible)


def test_lengths_beside_a_bias(backend, dims):
    """The bias is NaN beyond the lengths, so it is there that a length must cut the rows too."""

    def examples(tile, size):
        bias = np.zeros((1, size, size), np.float32)
        for step in AROUND:
            yield {"query_seq_lengths": tile[0] + step, "key_value_seq_lengths": size, "bias": bias}
            yield {"query_seq_lengths": size, "key_value_seq_lengths": tile[1] + step, "bias": bias}

    check_at_corners(backend, dims, examples)


def test_segments(backend, dims):
    def examples(tile, size):
        for query_step, key_step in itertools.product(AROUND, repeat=2):
            query_ids, key_ids = np.arange(size) >= tile[0] + query_step, np.arange(size) >= tile[1] + key_step
            yield {"query_segment_ids": query_ids.astype(np.int32), "key_value_segment_ids": key_ids.astype(np.int32)}

    check_at_corners(backend, dims, examples)


@pytest.mark.parametrize("order", [1, -1], ids=["rising", "falling"])
def test_positions(backend, dims, order):
    """As for the band. With falling positions, a tile's least is at its end, and the sides change places."""

    def examples(tile, size):
        for step, diagonal, side in itertools.product(AROUND, (1 - tile[0], tile[1] - 1), (-FAR, FAR)):
            indices = np.arange(size, dtype=np.int32)
            yield {
                "query_positions": order * (indices + diagonal + step + side),
                "key_value_positions": order * indices,
            }

    check_at_corners(backend, dims, examples, local_window_size=(FAR, FAR))


def test_one_score_of_a_dense_mask(backend, dims):
    """It alone differs from the rest, in each of the four tiles that meet at a corner."""

    def examples(tile, size):
        for query, key in itertools.product((tile[0] - 1, tile[0]), (tile[1] - 1, tile[1])):
            alone = (np.arange(size)[:, None] == query) & (np.arange(size) == key)
            yield from ({"mask": mask[None]} for mask in (alone, ~alone))

    check_at_corners(backend, dims, examples)


def test_the_ends_of_the_arrays(backend, dims):
    steps = (*AROUND, 16)  # At 16, an array ends with a warp's rows, inside a tile.
    far = np.array([FAR])
    for tile, step in itertools.product(tiles_of(backend, counting_inputs(dims, 1, 200, 200)), steps):
        # Twice a small tile, since shorter arrays would get another kernel.
        sizes = [size * -(-128 // size) + step for size in tile]
        # With no mask a wider tile may suit these keys better, so the second call has one that hides nothing.
        calls = (counting_inputs(dims, 1, *sizes, **mask) for mask in ({}, {"is_causal": True, "query_offset": far}))
        check(backend, next(inputs for inputs in calls if tile in tiles_of(backend, inputs)))


@pytest.mark.parametrize(
    ("ends", "window"),
    [((512, 1024), {}), ((512 + 600,), {"local_window_size": (599, 0), "causal_alignment": "bottom_right"})],
    ids=["last key", "first key"],
)
def test_splits_of_the_keys(backend, dims, ends, window):
    """A decoding step, whose visible keys end at the end of a tile, and with that of a split.

    The CPU kernel's splits end at multiples of 512. Those on CUDA are equal shares of the visible tiles.
    """
    lengths = np.array([end + step for end in ends for step in AROUND])
    inputs = counting_inputs(dims, len(lengths), 1, 1600, 2, key_value_seq_lengths=lengths, **window)
    assert "split" in details(inputs) or backend.implementation in ("xla", "blockwise")
    check(backend, inputs)

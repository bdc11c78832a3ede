"""Long calls, in which the CPU kernels find from segment ids and positions which tiles they need not even ask about."""

import numpy as np
import pytest

from jax_attn._extension import native
from support.harness import make_inputs, run
from support.threads import check_on_threads

LENGTH = 1100
TOKENS = np.arange(LENGTH, dtype=np.int32)
sweep = pytest.mark.sweep


def documents(*parts):
    """From pairs of an id and the token after the last that has it."""
    ids, ends = zip(*parts, strict=True)
    return np.repeat(np.array(ids, np.int32), np.diff([0, *ends]))


def segment_ids():
    """In no order, with one that comes back, and one that no key has. Some documents end just beyond a tile."""
    queries = [
        documents((9, 129), (-4, 191), (0, 320), (5, 448), (2**31 - 1, 833), (3, 1000), (0, LENGTH)),
        documents((1, 65), (2, 640), (3, 641), (4, LENGTH)),
    ]
    keys = [np.where(queries[0] == 5, 6, queries[0]), queries[1][::-1]]
    return {"query_segment_ids": np.stack(queries), "key_value_segment_ids": np.stack(keys)}


def positions():
    """Sorted, and as in a rolling cache."""
    keys = np.stack([TOKENS, np.roll(TOKENS, 300)])
    return {"query_positions": np.stack([TOKENS] * 2), "key_value_positions": keys, "local_window_size": (65, 1)}


def both():
    restarting = np.stack([TOKENS % 300, TOKENS // 2])
    return segment_ids() | {"query_positions": restarting, "key_value_positions": restarting, "is_causal": True}


@pytest.mark.parametrize("masks", [segment_ids, positions, pytest.param(both, marks=sweep)])
def test_documents_and_positions_in_any_order(masks):
    check_on_threads(make_inputs(2, LENGTH, heads=1, dim=8, dtype=np.float32) | masks(), (1, 64))


@pytest.mark.slow
def test_a_head_with_few_steps_keeps_the_order_of_a_bias_gradient():
    """Beyond its first block the third example has no step, yet the fourth must not overtake the slow second."""
    inputs = make_inputs(4, LENGTH, heads=1, dim=32, dtype=np.float32)
    inputs["bias"] = np.zeros((LENGTH, LENGTH), np.float32)
    inputs["query_seq_lengths"] = np.array([64, LENGTH, LENGTH, 64])
    inputs["key_value_seq_lengths"] = np.array([LENGTH, LENGTH, 1, LENGTH])
    results = set()
    for threads in (1, 3, 7):
        native.cpu.assume_threads(threads)
        results.add(run(inputs)["d_bias"].tobytes())
    assert len(results) == 1


@sweep
def test_a_million_tokens_give_what_their_documents_give_as_a_batch():
    batch = make_inputs(4096, 256, heads=1, dim=8, dtype=np.float32)
    ids = np.random.default_rng(0).permutation(4096).astype(np.int32).repeat(256)[None]
    joined = {name: x.reshape(1, -1, 1, 8) for name, x in batch.items()} | {"query_segment_ids": ids}
    expected = run(batch | {"is_causal": True})
    for name, x in run(joined | {"is_causal": True}).items():
        np.testing.assert_array_equal(x.reshape(expected[name].shape), expected[name], name)

"""Positions and window sides that are arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import assert_matches_reference, check, make_inputs, run
from support.layouts import BATCH_MAJOR, TIME_MAJOR

BF16 = jnp.bfloat16
SLOPES = np.array([0.25, 0.03], np.float32)
LOW, HIGH = np.iinfo(np.int32).min, np.iinfo(np.int32).max


@pytest.mark.parametrize("queries", [1, 70])
def test_a_rolling_cache_is_as_good_as_one_in_order(backend, queries):
    options = {"is_causal": True, "local_window_size": (99, 0), "alibi_slopes": SLOPES}
    inputs = make_inputs(2, queries, 200, key_heads=1, dtype=BF16) | options
    slots = np.roll(np.arange(200, dtype=np.int32), 77)
    positions = {"query_positions": np.tile(slots.max() + 1 + np.arange(-queries, 0, dtype=np.int32), (2, 1))}
    rolled = {"key": inputs["key"][:, slots], "value": inputs["value"][:, slots], "key_value_positions": slots[None]}
    got = run(inputs | positions | rolled, layout=TIME_MAJOR if queries > 1 else BATCH_MAJOR)
    got |= {name: got[name][:, np.argsort(slots)] for name in ("d_key", "d_value")}
    assert_matches_reference(backend, got, inputs | {"causal_alignment": "bottom_right"})


def test_packed_rows_count_from_each_documents_start(backend):
    """The keys' positions are the queries' by default."""
    options = {"is_causal": True, "alibi_slopes": SLOPES}
    inputs, tokens = make_inputs(queries=150, dtype=BF16), np.arange(150, dtype=np.int32)[None]
    got = run(inputs | options | {"query_positions": tokens % 50, "query_segment_ids": tokens // 50})
    got, alone = (
        {name: x.reshape(3, 50, *x.shape[2:]) if x.ndim > 1 else x for name, x in arrays.items()}
        for arrays in (got, inputs)
    )
    assert_matches_reference(backend, got, alone | options)


@pytest.mark.parametrize("window", [(HIGH, 2**32 - 2), np.array([-1, HIGH], np.int32)], ids=["static", "traced"])
def test_positions_at_the_ends_of_int32_do_not_wrap(backend, window):
    ends = np.array([[LOW, LOW + 1, -1, 0, 1, HIGH - 1, HIGH]], np.int32)
    options = {"query_positions": ends, "local_window_size": window, "alibi_slopes": np.float32([2**-31, 2**-30])}
    check(backend, make_inputs(queries=7, dtype=BF16) | options)


def test_layers_with_different_windows_run_under_one_scan(backend):
    inputs, windows = make_inputs(queries=150, dtype=BF16), np.array([[0, 0], [17, 3], [64, -1], [-1, 70]], np.int32)

    def scanned(query, key, value, **options):
        def layer(_, sides):
            return None, jax_attn.dot_product_attention(query, key, value, local_window_size=sides, **options)

        return jax.tree.map(lambda x: x[:, 0], jax.lax.scan(layer, None, windows)[1])

    got = run(inputs | {"d_output": inputs["d_output"].repeat(4, axis=0)}, function=scanned)
    for n, sides in enumerate(windows):
        static = tuple(None if side < 0 else int(side) for side in sides)
        layer = {name: got[name][n : n + 1] for name in ("output", "log_sum_exp")}
        assert_matches_reference(backend, layer, inputs | {"local_window_size": static})


def test_vmap_gives_each_example_its_own_window(backend):
    inputs, sides = make_inputs(3, 100, dtype=BF16), np.array([5, 0, 70], np.int32)

    def mapped(query, key, value, **options):
        def one(side, *arrays):
            return jax_attn.dot_product_attention(*arrays, local_window_size=side, is_causal=True, **options)

        return jax.vmap(one)(sides, query, key, value)

    mask = np.stack([np.tri(100, dtype=bool) & ~np.tri(100, k=-side - 1, dtype=bool) for side in sides])[:, None]
    assert_matches_reference(backend, run(inputs, function=mapped), inputs | {"mask": mask})

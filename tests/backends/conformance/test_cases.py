"""Kinds of fault that users of attention libraries report. Each runs on every backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import assert_matches_reference, check, check_equal_huge_scores, make_inputs, run
from support.layouts import TIME_MAJOR

BF16 = jnp.bfloat16
GRADIENTS = ("d_query", "d_key", "d_value")


def visible_keys(queries, keys, **options):
    """[T,S]: which keys each query gives weight to, read off with V = identity."""
    query, key = jnp.zeros((queries, 1, 64), BF16), jnp.zeros((keys, 1, 64), BF16)
    weights = jax_attn.dot_product_attention(query, key, jnp.eye(keys, 64, dtype=BF16)[:, None], **options)
    return np.asarray(weights[:, 0, :keys]) > 0


def assert_identical(got, expected):
    assert got.keys() == expected.keys()
    for name in got:
        np.testing.assert_array_equal(got[name], expected[name], err_msg=name, strict=True)


@pytest.mark.parametrize("by", ["mask", "bias"])
def test_an_empty_row_gives_zeros(backend, by):
    keep = np.broadcast_to(np.arange(6)[:, None] < 5, (6, 10))
    hidden = keep if by == "mask" else np.where(keep, 0, -np.inf).astype(np.float32)
    got = check(backend, make_inputs(queries=6, keys=10, dtype=BF16) | {by: hidden})
    assert not got["output"][:, 5].any() and not got["d_query"][:, 5].any()
    assert (got["log_sum_exp"][:, 5] == -np.inf).all()


@pytest.mark.parametrize("huge", [np.finfo(np.float32).min, -1e9])
def test_a_huge_finite_bias_gives_the_mean_of_the_values(backend, huge):
    inputs = make_inputs(queries=3, dtype=np.float16)
    inputs["d_output"][:, 1:] = 0
    got = run(inputs | {"bias": np.array([[huge] * 3, [0] * 3, [0] * 3], np.float32)})
    np.testing.assert_allclose(got["output"][:, 0], inputs["value"].astype(float).mean(axis=1), atol=2e-3)
    np.testing.assert_allclose(got["d_value"], np.repeat(inputs["d_output"][:, :1] / 3, 3, axis=1), atol=2e-3)
    assert all(np.isfinite(x).all() for x in got.values())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": np.asarray(0.3, np.float32)},
        pytest.param({"logits_soft_cap": 3e9}, marks=pytest.mark.sweep),
        pytest.param({"alibi_slopes": np.float32([0.3, 0.1]), "scale": 0.3}, marks=pytest.mark.sweep),
    ],
    ids=["plain", "traced scale", "cap", "alibi"],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_equal_huge_scores_give_the_mean_of_the_values(backend, sign, options):
    check_equal_huge_scores(sign, **options)


@pytest.mark.parametrize("size", [30, 5000])
def test_huge_scores_beside_ordinary_ones(backend, size):
    """Every third row is all but one-hot. At the smaller size its maximum starts ordinary, and outgrows that."""
    inputs = make_inputs(queries=150, keys=300, heads=1, dtype=BF16)
    inputs["query"][:, ::3] *= size
    inputs["key"][:, 200:] *= size
    check(backend, inputs)


def test_a_dirty_cache_is_as_good_as_a_clean_one(backend):
    inputs = make_inputs(4, 1, 128, dtype=BF16) | {"key_value_seq_lengths": np.array([32, 64, 96, 48], np.int32)}
    inputs["reproducible"] = True
    assert_identical(check(backend, inputs), run(inputs))


def test_gradients_beyond_a_length_are_written_as_zeros(backend):
    lengths = np.array([944], np.int32)
    inputs = make_inputs(queries=946, heads=1, dtype=BF16)
    got = check(backend, inputs | {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths})
    assert not any(got[name][:, 944:].any() for name in GRADIENTS)


@pytest.mark.parametrize("shape", [(2, 5, 0), (2, 0, 5), (0, 5, 5)], ids=["S=0", "T=0", "B=0"])
def test_empty_axes_give_zeros_and_launch_nothing(backend, shape):
    inputs = make_inputs(*shape, dtype=BF16) | {"is_causal": True, "bias": np.ones((2, 1, 1), np.float32)}
    got = run(inputs)
    assert got["output"].shape == inputs["query"].shape
    assert (got.pop("log_sum_exp") == -np.inf).all()
    assert not any(x.any() for x in got.values())
    program = jax.jit(jax_attn.dot_product_attention).lower(inputs["query"], inputs["key"], inputs["value"])
    assert "custom_call" not in program.as_text()


def test_sinks_alone_decide_the_log_sum_exp_without_keys(backend):
    inputs = make_inputs(2, 3, 0, dtype=BF16) | {"sinks": np.array([0.5, -2], np.float32)}
    check(backend, inputs | {"d_log_sum_exp": np.ones((2, 3, 2), np.float32)})


def test_key_lengths_alone_match_the_equivalent_mask(backend):
    lengths = np.array([1, 20, 32, 7], np.int32)
    inputs = make_inputs(4, 32, dtype=BF16)
    mask = (np.arange(32) < lengths[:, None])[:, None, None]
    assert_matches_reference(backend, run(inputs | {"key_value_seq_lengths": lengths}), inputs | {"mask": mask})
    check(backend, inputs | {"mask": mask})


def test_packed_documents_are_as_if_alone(backend):
    inputs = make_inputs(queries=128, dtype=BF16)
    got = run(inputs | {"is_causal": True, "query_segment_ids": np.repeat(np.array([[5, -3]], np.int32), 64, axis=1)})
    as_a_batch = {name: x.reshape(2, 64, *x.shape[2:]) for name, x in inputs.items()} | {"is_causal": True}
    assert_matches_reference(backend, {name: x.reshape(2, 64, *x.shape[2:]) for name, x in got.items()}, as_a_batch)


@pytest.mark.parametrize("shape", [dict(queries=192, dim=16), dict(queries=16, keys=17, heads=5, dim=19)], ids=str)
def test_sizes_off_the_tile_are_right_on_every_run(backend, shape):
    inputs = make_inputs(**shape, dtype=np.float16) | {"reproducible": True}
    assert_identical(check(backend, inputs), run(inputs))


@pytest.mark.parametrize(
    ("shape", "bias_shape", "bias_dtype"),
    [
        (dict(batch=8, queries=128, heads=4), (1, 4, 128, 128), np.float32),
        (dict(batch=2, queries=64, heads=8), (2, 8, 64, 64), BF16),
    ],
    ids=["shared", "full"],
)
def test_the_bias_gradient_has_the_shape_and_dtype_of_the_bias(backend, shape, bias_shape, bias_dtype):
    bias = np.random.default_rng(1).standard_normal(bias_shape).astype(bias_dtype)
    got = check(backend, make_inputs(**shape, dim=32, dtype=BF16) | {"bias": bias})
    assert (got["d_bias"].shape, got["d_bias"].dtype) == (bias.shape, bias.dtype)


def test_decoding_gives_the_rows_of_the_causal_pass(backend):
    inputs = make_inputs(queries=12, heads=4, key_heads=2, dtype=BF16)

    def step(_, position):
        query = jax.lax.dynamic_slice_in_dim(inputs["query"], position, 1, axis=1)
        options = dict(is_causal=True, causal_alignment="bottom_right", key_value_seq_lengths=position + 1)
        return None, jax_attn.dot_product_attention(query, inputs["key"], inputs["value"], **options)[:, 0]

    rows = jax.lax.scan(step, None, jnp.arange(12))[1]
    assert_matches_reference(backend, {"output": np.asarray(rows).swapaxes(0, 1)}, inputs | {"is_causal": True})


def test_chunked_prefill_sees_the_past_and_its_own_chunk(backend):
    seen = visible_keys(4, 8, is_causal=True, causal_alignment="bottom_right")
    np.testing.assert_array_equal(seen, np.tri(4, 8, 4))


def test_more_queries_than_keys_leave_the_first_rows_empty(backend):
    seen = visible_keys(5, 2, is_causal=True, causal_alignment="bottom_right")
    np.testing.assert_array_equal(seen, [[0, 0], [0, 0], [0, 0], [1, 0], [1, 1]])


def test_bottom_right_positions_come_from_the_lengths(backend):
    inputs, slopes = make_inputs(queries=8, dtype=BF16), np.array([0.5, 0.25], np.float32)
    inputs |= {"query_seq_lengths": 3, "key_value_seq_lengths": 6}
    got = run(inputs | {"alibi_slopes": slopes, "causal_alignment": "bottom_right"})
    distance = np.abs(np.array([3, 4, 5, 0, 0, 0, 0, 0])[:, None] - np.arange(8))
    del got["d_alibi_slopes"]
    assert_matches_reference(backend, got, inputs | {"bias": -slopes[:, None, None] * distance})


@pytest.mark.parametrize("left", [3, 2**31 - 1])
def test_a_window_includes_its_edge(backend, left):
    seen = visible_keys(10, 10, is_causal=True, local_window_size=(left, 0))
    np.testing.assert_array_equal(seen, np.tri(10) - np.tri(10, k=-min(left, 10) - 1))


def test_hostile_lengths_and_offsets_are_harmless(backend):
    low, high = np.iinfo(np.int32).min, np.iinfo(np.int32).max
    inputs = make_inputs(6, 70, 90, heads=1, dtype=BF16) | {
        "query_seq_lengths": np.array([high, low, 70, 69, high, 1], np.int32),
        "key_value_seq_lengths": np.array([high, 90, -1, high, 89, high], np.int32),
        "query_offset": np.array([high, 0, 5, low, low, high - 100], np.int32),
        "local_window_size": (2**31 - 1, 2**31 + 20),
    }
    check(backend, inputs)


def test_the_log_sum_exp_has_a_gradient(backend):
    inputs = make_inputs(queries=20, dtype=BF16)
    query, key, value = inputs["query"], inputs["key"], inputs["value"]

    def loss(query, key):
        return jax_attn.dot_product_attention(query, key, value, return_residual=True)[1].mean()

    got = dict(zip(GRADIENTS, jax.jit(jax.grad(loss, (0, 1)))(query, key), strict=False))
    assert all(x.any() for x in got.values())
    cotangents = {"d_output": np.zeros_like(query), "d_log_sum_exp": np.full((1, 20, 2), 1 / 40, np.float32)}
    assert_matches_reference(backend, got, inputs | cotangents)


def test_merged_chunks_of_keys_give_the_whole(backend):
    def in_two_chunks(query, key, value, **options):
        parts = [
            jax_attn.dot_product_attention(
                query, key[:, at : at + 20], value[:, at : at + 20], query_offset=-at, **options
            )
            for at in (0, 20)
        ]
        return jax_attn.merge_attention(*zip(*parts, strict=True))

    inputs = make_inputs(queries=40, dtype=BF16) | {"is_causal": True}
    # The merge gets the chunks' outputs in 16 bits, so its gradients are those of a rounded output.
    assert_matches_reference(backend, run(inputs, function=in_two_chunks), inputs | {"precise_gradients": False})


def test_single_positions_pass_the_gradient_straight_through(backend):
    inputs = make_inputs(37, 1, heads=16, dim=128, dtype=BF16)
    got = check(backend, inputs)
    np.testing.assert_array_equal(got["output"], inputs["value"])
    np.testing.assert_array_equal(got["d_value"], inputs["d_output"])
    assert max(np.abs(got[name]).max() for name in ("d_query", "d_key")) < 1e-5


def test_dropout_is_replayed_in_the_backward_pass(backend):
    options = {"is_causal": True, "dropout_rate": 0.3, "dropout_rng": jax.random.key(1)}
    inputs = make_inputs(queries=128, dim=64, value_dim=128, dtype=BF16) | options
    identity = np.broadcast_to(np.eye(128, dtype=BF16)[:, None], (1, 128, 2, 128))

    def pattern(**changes):
        return run(inputs | {"value": identity} | changes)["output"].swapaxes(1, 2) != 0

    keep = pattern()
    assert abs(keep[..., np.tri(128, dtype=bool)].mean() - 0.7) < 0.02
    assert_matches_reference(backend, run(inputs), inputs | {"keep": keep})
    assert (pattern(dropout_rng=jax.random.key(2)) != keep).mean() > 0.15


def test_training_evaluation_and_both_layouts_agree_to_the_bit(backend):
    bias = np.random.default_rng(1).standard_normal((2, 70, 70), np.float32)
    inputs = make_inputs(2, 70, value_dim=32, dtype=BF16) | {"bias": bias, "reproducible": True}
    training = run(inputs)
    evaluation = jax.jit(jax_attn.dot_product_attention)(inputs["query"], inputs["key"], inputs["value"], bias)
    np.testing.assert_array_equal(evaluation, training["output"])
    assert_identical(run(inputs, layout=TIME_MAJOR), training)


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_nan_within_the_lengths_is_not_hidden(backend, dtype):
    """This is the NaN that GPUs make. Rounding it to TF32 by an addition would give 0."""
    if dtype not in backend.dtypes:
        pytest.skip("this family has no such kernel")
    inputs = make_inputs(queries=20, dtype=dtype)
    inputs["key"][0, 7, 1, 3] = np.uint32(0x7FFFFFFF).view(np.float32)
    got = run(inputs)
    assert np.isnan(got["output"][:, :, 1]).all() and np.isnan(got["d_query"][:, :, 1]).all()
    assert not np.isnan(got["output"][:, :, 0]).any()

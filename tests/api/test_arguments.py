"""Wrong arguments are refused by name, and unambiguous ones are accepted in any form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import make_inputs
from support.layouts import HEADS_FIRST, LAYOUTS

attend = jax_attn.dot_product_attention
ARRAYS = {name: x for name, x in make_inputs(2, 6, 8, 4, 2, 8, dtype=np.float32).items() if name != "d_output"}
IDS = {"query_segment_ids": np.zeros((2, 6), int), "key_value_segment_ids": np.zeros((2, 8), int)}
POSITIONS = {"query_positions": range(6), "key_value_positions": range(8)}


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"query": "text"}, TypeError, "`query` must be an array, got str"),
        ({"value": None}, TypeError, "`value` must be an array, got NoneType"),
        ({"query": zeros(2, 6, 4, 8, dtype=int)}, TypeError, "`query` must have a floating-point dtype, got int32"),
        ({"key": zeros(2, 8, 2, 8, dtype=np.float16)}, TypeError, "`key` is float16 but `query` is float32"),
        ({"key": zeros(3, 8, 2, 8)}, ValueError, r"`key` must have the batch axes of `query`.*\(3, 8, 2, 8\)"),
        ({"key": zeros(2, 8, 2, 4)}, ValueError, "`key` must have the head dim of `query`"),
        ({"value": zeros(2, 7, 2, 8)}, ValueError, "`value` must have the length and heads of `key`"),
        ({"query": zeros(2, 6, 3, 8)}, ValueError, "heads of `query` must be a multiple"),
        ({"value": zeros(2, 8, 2, 0)}, ValueError, "`value` must have shape .* nonzero"),
        ({"time_major": True}, ValueError, r"`time_major=True` the layout is \[length"),
        ({"heads_first": True}, ValueError, r"`heads_first=True` the layout is \[\*batch, heads, length"),
        ({"heads_first": "yes"}, TypeError, "`heads_first` must be True or False, got 'yes'"),
        ({"heads_first": True, "time_major": True}, ValueError, "`time_major` is .* `heads_first` is .* only one"),
        ({"time_major": "yes"}, TypeError, "`time_major` must be True or False, got 'yes'"),
        ({"bias": zeros(2, 6, 8)}, ValueError, r"`bias` has shape \(2, 6, 8\), .* \(2, 4, 6, 8\)"),
        ({"bias": zeros(8, dtype=np.complex64)}, TypeError, "`bias` must hold real numbers"),
        ({"bias": zeros(6, 8, dtype=bool)}, TypeError, "`bias`, the fourth argument.*`mask=`"),
        ({"bias": zeros(6, 8, dtype=np.int32)}, TypeError, "`bias`.*int32 is that of a mask"),
        ({"mask": zeros(6, 8)}, TypeError, "`mask` must be boolean.*`bias`"),
        ({"mask": zeros(2, 8, dtype=bool)}, ValueError, r"`mask` has shape \(2, 8\)"),
        ({"scale": [1.0, 2.0]}, ValueError, "`scale` must be a scalar"),
        ({"scale": float("nan")}, ValueError, "`scale` must be finite"),
        ({"is_causal": None}, TypeError, "`is_causal` must be True or False"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, r"`query_seq_lengths` has shape \(3,\)"),
        ({"key_value_seq_lengths": [1.0, 2.0]}, TypeError, "`key_value_seq_lengths` must hold integers"),
        ({"query_offset": [[1], [2, 3]]}, TypeError, "`query_offset` must be an integer or a rectangular"),
        ({"local_window_size": -1}, ValueError, "`local_window_size` cannot be negative.*None"),
        ({"local_window_size": (3, -1)}, ValueError, "`local_window_size` cannot be negative"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "`local_window_size` must be one integer or a pair"),
        ({"local_window_size": 2.5}, TypeError, "`local_window_size` must be an integer"),
        ({"value": zeros(3, 8, 2, 8)}, ValueError, "`value` must have the batch axes of `query`, or size 1"),
        ({"query": zeros(1, 6, 4, 8)}, ValueError, "`key` must have the batch axes of `query`"),
        ({"query_positions": range(6)}, ValueError, "`key_value_positions` is needed"),
        ({"key_value_positions": range(8)}, ValueError, "needs `query_positions`"),
        (POSITIONS | {"query_positions": zeros(2, 6)}, TypeError, "`query_positions` must hold integers"),
        (POSITIONS | {"key_value_positions": range(7)}, ValueError, "`key_value_positions` must have shape"),
        (POSITIONS | {"query_positions": [2**31] * 6}, ValueError, "`query_positions` must fit int32"),
        (POSITIONS | {"query_offset": 1}, ValueError, "`query_offset` and `causal_alignment` have nothing to place"),
        (POSITIONS | {"causal_alignment": "bottom_right"}, ValueError, "have nothing to place"),
        ({"precise_gradients": "yes"}, TypeError, "`precise_gradients` must be True or False"),
        ({"implementation": "flash"}, ValueError, "`implementation` must be one of .*'cuda_sm90'.*got 'flash'"),
        ({"causal_alignment": "right"}, ValueError, "`causal_alignment` must be one of 'top_left', 'bottom_right'"),
        ({"query_segment_ids": zeros(2, 6, dtype=int)}, ValueError, "`key_value_segment_ids` is needed"),
        ({"key_value_segment_ids": zeros(2, 8, dtype=int)}, ValueError, "needs `query_segment_ids`"),
        (IDS | {"query_segment_ids": zeros(6, 2, dtype=int)}, ValueError, r"`query_segment_ids` must have shape"),
        (IDS | {"query_segment_ids": zeros(2, 6)}, TypeError, "`query_segment_ids` must hold integers"),
        ({"alibi_slopes": zeros(2)}, ValueError, r"`alibi_slopes` has shape \(2,\)"),
        ({"sinks": zeros(3)}, ValueError, r"`sinks` has shape \(3,\)"),
        ({"logits_soft_cap": 0}, ValueError, "`logits_soft_cap` must be positive"),
        ({"dropout_rate": 1.0}, ValueError, "`dropout_rate` must be at least 0 and below 1"),
        ({"dropout_rate": 0.1}, ValueError, "needs a `dropout_rng`"),
        ({"dropout_rate": 0.1, "dropout_rng": 7}, TypeError, "`dropout_rng` must be a JAX random key"),
        ({"dropout_rate": 0.1, "dropout_rng": zeros(3, 2, dtype=np.uint32)}, ValueError, "must be a single key"),
        ({"return_residual": 2}, TypeError, "`return_residual` must be True or False"),
        ({"reproducible": "no"}, TypeError, "`reproducible` must be True or False"),
    ],
)
def test_a_wrong_argument_is_named_while_tracing(wrong, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: attend(**ARRAYS | wrong))


@pytest.mark.parametrize("name", ["is_causal", "return_max_logit", "logits_soft_cap", "dropout_rate"])
def test_a_traced_static_option_is_refused(name):
    with pytest.raises(TypeError, match=f"`{name}` selects the kernel.*static_argnames"):
        jax.eval_shape(lambda value: attend(**ARRAYS, **{name: value}), 1)


@pytest.mark.parametrize("window", [2.0, np.ones((2, 2), int)])
def test_a_traced_side_must_be_one_integer(window):
    with pytest.raises(TypeError, match="Each side of `local_window_size` must be one integer"):
        jax.eval_shape(lambda window: attend(**ARRAYS, local_window_size=window), window)


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"key_value_seq_lengths": [3, 5]}, {"key_value_seq_lengths": np.array([3, 5], np.int32)}),
        ({"key_value_seq_lengths": np.uint8(3)}, {"key_value_seq_lengths": np.array([3, 3], np.int32)}),
        ({"key_value_seq_lengths": np.array([2**32 + 1, 2**63], np.uint64)}, {}),
        ({"query_seq_lengths": jnp.array([2**31 + 2, 4], jnp.uint32)}, {"query_seq_lengths": [6, 4]}),
        ({"query_offset": 2**32, "is_causal": np.True_}, {}),
        ({"local_window_size": [np.int8(2), 1]}, {"local_window_size": (2, 1)}),
        ({"local_window_size": np.array([2, 2])}, {"local_window_size": 2}),
        ({"local_window_size": (jnp.int8(-1), jnp.uint32(2))}, {"local_window_size": (None, 2)}),
        ({"local_window_size": jnp.array([1, -3], jnp.int16)}, {"local_window_size": (1, None)}),
        ({"local_window_size": (10**30, None)}, {}),
        ({"scale": np.float16(0.5), "logits_soft_cap": np.int64(3)}, {"scale": 0.5, "logits_soft_cap": 3.0}),
        ({"sinks": [0, 1, 2, 3]}, {"sinks": np.arange(4, dtype=np.float32)}),
        ({"bias": np.arange(8.0)}, {"bias": np.arange(8, dtype=np.float32)}),
        (
            {"dropout_rate": 0.5, "dropout_rng": np.array([0, 3], np.uint32)},
            {"dropout_rate": 0.5, "dropout_rng": jax.random.key(3)},
        ),
        (
            {"query_segment_ids": [0, 0, 0, 2**32, 2**32, 2**32], "key_value_segment_ids": [2**32, 0] * 4},
            {"query_segment_ids": [0, 0, 0, 1, 1, 1], "key_value_segment_ids": [1, 0] * 4},
        ),
        (
            {"query_segment_ids": jnp.full(6, -1), "key_value_segment_ids": jnp.full(8, 2**32 - 1, jnp.uint32)},
            {"key_value_seq_lengths": 0},
        ),
    ],
)
def test_other_spellings_mean_the_same(given, plain):
    got, expected = jax.jit(lambda: (attend(**ARRAYS, **given), attend(**ARRAYS, **plain)))()
    np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_batch_axis_may_be_absent(layout):
    def convert(x):
        return x.swapaxes(0, 1) if layout == HEADS_FIRST else x

    results = attend(*(convert(x[1]) for x in ARRAYS.values()), **layout.keywords, return_residual=True)
    output, log_sum_exp = map(convert, results)
    expected = attend(**ARRAYS, return_residual=True)
    np.testing.assert_array_equal(output, expected[0][1], strict=True)
    np.testing.assert_array_equal(log_sum_exp, expected[1][1], strict=True)


def test_the_slopes_get_a_gradient_only_where_it_is_wanted():
    def total(slopes, query):
        return (attend(**ARRAYS | {"query": query}, alibi_slopes=slopes) ** 2).sum()

    def kernel_arguments(argnums):
        return jax.jit(jax.grad(total, argnums)).lower(jax_attn.alibi_slopes(4), ARRAYS["query"]).as_text()

    assert "d_slopes" in kernel_arguments(0) and "d_slopes" not in kernel_arguments(1)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", ["query_positions", "key_value_positions"])
def test_a_traced_position_beyond_int32_gives_nan_for_its_example(name, layout):
    x = np.random.default_rng(0).standard_normal((3, 3, 1, 8), np.float32)
    within = np.arange(9, dtype=np.uint32).reshape(3, 3)
    beyond = np.where(within == 4, np.uint32(2**31), within)

    def attend_at(positions):
        positions = {"query_positions": within, "key_value_positions": within} | {name: positions}
        inputs = [layout.convert("query", x) if layout == HEADS_FIRST else x] * 3
        output = jax_attn.dot_product_attention(*inputs, alibi_slopes=[0.5], **layout.keywords, **positions)
        return layout.convert("output", output)

    got = np.asarray(jax.jit(attend_at)(beyond))
    assert np.isnan(got[1]).all()
    np.testing.assert_array_equal(got[::2], attend_at(within)[::2])

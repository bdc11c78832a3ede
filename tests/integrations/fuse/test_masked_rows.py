"""Rows in which a model's fill does not hide the masked keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import fusing
from support.fusing import BATCH, INPUTS, LENGTH, assert_fused, attention, causal, normal, output_of, scores_of

pytestmark = pytest.mark.interface

LOWEST = float(np.finfo(np.float32).min)
IS_TOKEN = (np.arange(LENGTH) >= np.array([[0], [7]]))[:, None, None]


def left_padded():
    """The first 7 rows of the second sequence are masked whole."""
    return causal() & IS_TOKEN


def padding_bias(fill):
    return np.where(IS_TOKEN, 0, fill).astype(np.float32)


@pytest.mark.parametrize("fill", [-1e9, LOWEST, -1e4, -20.0])
def test_a_row_that_is_masked_whole_is_the_mean_of_the_values(fill):
    function = attention(lambda s: jnp.where(left_padded(), s, fill))
    assert_fused(function, *INPUTS)
    np.testing.assert_allclose(jax_attn.fuse(function)(*INPUTS)[1, 3], INPUTS[2][1].mean(axis=0), atol=1e-6)


def test_a_window_that_runs_past_the_last_key():
    window = attention(lambda s: jnp.where(jnp.arange(LENGTH)[:, None] - jnp.arange(30) < 10, s, -1e9))
    assert assert_fused(window, INPUTS[0], *(x[:, :30] for x in INPUTS[1:])) == {"local_window_size"}


def test_a_sum_over_the_visible_keys_alone_stays():
    def function(query, key, value):
        exponentials = jnp.exp(scores_of(query, key))
        return output_of(exponentials / exponentials.sum(axis=-1, keepdims=True, where=causal()), value)

    with pytest.warns(UserWarning, match="leaves out keys that have weight"):
        fusing.assert_same(function, *INPUTS, tolerance=1e-6)


CASES = {
    "added": lambda s: s + jnp.where(left_padded(), 0, -1e9),
    "added twice": lambda s: s + jnp.where(causal(), 0, LOWEST) + jnp.where(jnp.asarray(IS_TOKEN), 0, LOWEST),
    "two fills": lambda s: jnp.where(causal(), jnp.where(IS_TOKEN, s, -1e9), -1e30),
    "a bias as low as the fill": lambda s: jnp.where(causal(), s + padding_bias(-1e9), -1e9),
    "a bias below the fill": lambda s: jnp.where(causal(), s + padding_bias(-np.inf), LOWEST),
    "a bias after the fill": lambda s: jnp.where(left_padded(), s, -1e9) + 64 * (np.arange(LENGTH) % 2),
    "a floor": lambda s: jnp.maximum(s + jnp.where(left_padded(), 0, -np.inf), LOWEST),
    "scores below the fill": lambda s: jnp.where(causal(), s + padding_bias(-1003), -1e3),
    "a bias that lifts the fill": lambda s: jnp.where(causal(), s, -1e3) + np.where(np.arange(LENGTH) == 9, 1e3, 0),
    "a fill that a negative factor raises": lambda s: jnp.where(causal(), s, -1e9) * -1,
}


@pytest.mark.parametrize("name", CASES)
def test_hidden_keys_keep_their_weight_where_nothing_is_far_higher(name):
    assert_fused(attention(CASES[name]), *INPUTS, tolerance=2e-4)  # Near -1000, a score has four decimals.


def test_large_scores_overcome_an_added_fill():
    query, key, value = INPUTS
    function = attention(lambda s: s + jnp.where(causal(), 0, -1e3))
    inputs = 30 * query, 30 * key, value
    fused, original = (jax.jit(each)(*inputs) for each in (jax_attn.fuse(function), function))
    assert fusing.largest_error(fused, original) < 1e-3
    assert fusing.largest_error(jax.jit(fusing.masked_attention)(*inputs), original) > 0.5


@pytest.mark.parametrize(
    "weights",
    [
        lambda s: jax.nn.softmax(jnp.where(left_padded(), s, -np.inf)),
        lambda s: jax.nn.softmax(s + padding_bias(-np.inf) + jnp.where(causal(), 0, -np.inf)),
        lambda s: jax.nn.softmax(jnp.where(left_padded(), s, -np.inf)) * left_padded(),
        lambda s: (e := jnp.exp(jnp.where(left_padded(), s, -1e9))) / e.sum(axis=-1, keepdims=True),
        lambda s: (e := jnp.exp(s - s.max(axis=-1, keepdims=True)) * left_padded()) / e.sum(axis=-1, keepdims=True),
    ],
    ids=["select", "bias", "multiplied afterwards", "no shift", "multiplied before the sum"],
)
def test_zero_divided_by_zero_stays_nan(weights):
    def function(query, key, value):
        return output_of(weights(scores_of(query, key)), value)

    fused, original = jax.jit(jax_attn.fuse(function))(*INPUTS), jax.jit(function)(*INPUTS)
    assert np.isnan(original[1, :7]).all() and fusing.largest_error(fused, original) < 1e-5


@pytest.mark.parametrize(
    ("fill", "bias"), [(-1e9, None), (-np.inf, None), (-3e4, None), (-1e9, padding_bias(-1e9))], ids=str
)
def test_the_same_mask_after_the_softmax(fill, bias):
    mask = left_padded if bias is None else causal
    function = attention(
        lambda s: jnp.where(mask(), s if bias is None else s + bias, fill),
        lambda weights: jnp.where(mask(), weights, 0),
    )
    assert_fused(function, *INPUTS)


@pytest.mark.parametrize(
    "after", [causal, lambda: causal().T, lambda: left_padded() & causal().T], ids=["fewer", "other", "more"]
)
def test_another_mask_after_the_softmax_stays(after):
    function = attention(lambda s: jnp.where(left_padded(), s, -1e9), lambda weights: jnp.where(after(), weights, 0))
    with pytest.warns(UserWarning, match="a mask is applied after the softmax"):
        fusing.assert_same(function, *INPUTS, tolerance=0)


@pytest.mark.parametrize("sink", [0.5, -1e9, -np.inf])
def test_a_sink_competes_with_the_fill(sink):
    def function(query, key, value, sinks):
        scores = jnp.where(left_padded(), scores_of(query, key), -1e9)
        row = jnp.concatenate([scores, jnp.broadcast_to(sinks, (*scores.shape[:3], 1))], axis=-1)
        return output_of(jax.nn.softmax(row)[..., :-1], value)

    assert "sinks" in assert_fused(function, *INPUTS, np.full((BATCH, 1, 1, 1), sink, np.float32))


def test_a_low_bias_rounds_16_bit_scores_away():
    bias = jnp.asarray(np.where(normal(BATCH, 1, LENGTH, 1) > 0, 0, -1e4) + np.zeros(LENGTH), jnp.bfloat16)
    inputs = [jnp.asarray(x, jnp.bfloat16) for x in INPUTS]
    function = attention(lambda s: s + bias)
    assert fusing.largest_error(jax_attn.fuse(function)(*inputs), function(*inputs)) < 0.02


def written_out(fill, shift, total, factor=1):
    def function(query, key, value):
        scores = jnp.where(left_padded(), scores_of(query, key), fill)
        exponentials = jnp.exp(factor * scores - jax.lax.stop_gradient(shift(scores.max(axis=-1, keepdims=True))))
        return output_of(exponentials / total(exponentials.sum(axis=-1, keepdims=True)), value)

    return function


@pytest.mark.parametrize("total", [lambda x: x + 1e-9, lambda x: jnp.maximum(x, 1e-9)], ids=["added", "floor"])
def test_an_epsilon_in_the_sum_is_dropped_only_where_the_sum_is_at_least_one(total):
    assert_fused(written_out(-1e9, lambda x: x, total), *INPUTS)
    assert_fused(written_out(-np.inf, lambda x: jnp.where(jnp.isfinite(x), x, 0), total), *INPUTS)
    for shift, factor in ((lambda x: jnp.maximum(x, 0), 1), (lambda x: x, 2)):
        with pytest.warns(UserWarning, match="an epsilon"):
            fusing.assert_same(written_out(-1e9, shift, total, factor), *INPUTS, tolerance=1e-6)


@pytest.mark.parametrize("fill", [-3.0, -1e4])
def test_a_shift_before_a_fill_that_may_not_hide_stays(fill):
    function = attention(lambda s: jnp.where(causal(), s - s.max(axis=-1, keepdims=True), fill))
    with pytest.warns(UserWarning, match="a maximum over their row"):
        fusing.assert_same(function, *INPUTS, tolerance=1e-6)


def test_a_shift_between_two_masks_stays():
    """It lifts the first mask's fill above the second's."""

    def change(scores):
        scores = jnp.where(jnp.arange(LENGTH)[:, None] > 5, scores, -1e9)
        return jnp.where(causal(), scores - scores.max(axis=-1, keepdims=True), -1e9)

    with pytest.warns(UserWarning, match="a maximum over their row"):
        fusing.assert_same(attention(change), *INPUTS, tolerance=1e-6)

"""Dropout keeps its rate and its key, but not its pattern."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import fusing
from support.fusing import BATCH, HEADS, INPUTS, LENGTH, attention

pytestmark = pytest.mark.interface

SHAPE, RATE, KEY = (BATCH, HEADS, LENGTH, LENGTH), 0.25, jax.random.key(0)
ZEROS = np.zeros_like(INPUTS[0])
ONE_HOT = np.broadcast_to(np.eye(LENGTH, dtype=np.float32)[:, None], (BATCH, LENGTH, HEADS, LENGTH))


def dropping(key, shape=SHAPE):
    return lambda weights: jnp.where(jax.random.bernoulli(key, 1 - RATE, shape), weights / (1 - RATE), 0)


def fused_weights(function, key=KEY):
    """The weights, as multiples of those without dropout. With one-hot values, they are the output."""
    fused = jax_attn.fuse(lambda key: function(key)(ZEROS, ZEROS, ONE_HOT))
    assert fused.explain(key).sites[0].options[-1] == "dropout_rate"
    return np.moveaxis(np.asarray(jax.jit(fused)(key)), 2, 1) * LENGTH


SPELLINGS = {
    "where": (dropping, 1 / (1 - RATE)),
    "negated": (lambda key: lambda x: jnp.where(jax.random.bernoulli(key, RATE, SHAPE), 0, x), 1),
    "multiplier": (lambda key: lambda x: x * (jax.random.bernoulli(key, 1 - RATE, SHAPE) / (1 - RATE)), 1 / (1 - RATE)),
    "uniform": (lambda key: lambda x: 2 * x * (jax.random.uniform(key, SHAPE) >= RATE), 2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_rate_the_scale_and_the_key_are_kept(name):
    drop, kept = SPELLINGS[name]
    first, again, other = (fused_weights(lambda key: attention(after=drop(key)), jax.random.key(x)) for x in (0, 0, 1))
    np.testing.assert_allclose(first[first != 0], kept, rtol=1e-5)
    assert abs((first == 0).mean() - RATE) < 0.015
    assert (first == again).all() and (first != other).mean() > 0.3


@pytest.mark.parametrize("shared", [(), (0,), (1,), (0, 1)], ids=str)
def test_sequences_and_heads_share_a_pattern_just_where_they_did(shared):
    shape = [1 if axis in shared else size for axis, size in enumerate(SHAPE)]
    weights = fused_weights(lambda key: attention(after=dropping(key, shape)))
    assert ((weights[0] == weights[1]).all(), (weights[:, 0] == weights[:, 1]).all()) == (0 in shared, 1 in shared)


def test_further_batch_axes_get_patterns_of_their_own():
    def function(key):
        zeros, one_hot = (jnp.stack([x, x]) for x in (ZEROS, ONE_HOT))
        weights = jax.nn.softmax(jnp.einsum("abtnd,absnd->abnts", zeros, zeros))
        return jnp.einsum("abnts,absnd->abntd", dropping(key, (2, *SHAPE))(weights), one_hot)

    first, second = jax.jit(jax_attn.fuse(function))(KEY)
    assert (first != second).mean() > 0.3


def test_under_vmap_each_example_keeps_its_own_key():
    def function(keys):
        return jax.vmap(lambda key: attention(after=dropping(key))(ZEROS + jax.random.uniform(key), ZEROS, ONE_HOT))(
            keys
        )

    first, other, same = jax.jit(jax_attn.fuse(function))(jax.vmap(jax.random.key)(np.array([0, 1, 0])))
    assert (first == same).all() and (first != other).mean() > 0.3


def test_gradients_and_masked_rows_use_the_outputs_pattern():
    mask = fusing.causal() & (np.arange(LENGTH) > 5)
    query, key, value = INPUTS
    fused = jax_attn.fuse(attention(lambda s: jnp.where(mask, s, -1e9), dropping(KEY)))
    is_kept = np.moveaxis(np.asarray(fused(query, key, ONE_HOT)), 2, 1) > 0
    assert abs(is_kept[:, :, :6].mean() - (1 - RATE)) < 0.04
    expected = attention(lambda s: jnp.where(mask, s, -1e9), lambda x: x * is_kept / (1 - RATE))
    results = (fusing.results_and_gradients(each, query, key, value) for each in (fused, expected))
    assert fusing.largest_error(*results) < 1e-5


def with_pattern_returned(query, key, value):
    is_kept = jax.random.bernoulli(KEY, 0.5, SHAPE)
    return attention(after=lambda x: x * is_kept)(query, key, value) + is_kept.sum()


def with_own_rule(*inputs, function=None):
    function = function or attention(after=dropping(KEY))
    with_rule = jax.custom_vjp(function)
    with_rule.defvjp(lambda *x: (function(*x), x), lambda x, cotangent: jax.vjp(function, *x)[1](cotangent))
    return with_rule(*inputs)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (with_pattern_returned, "also used elsewhere"),
        (with_own_rule, "must keep its pattern"),
        (jax.grad(lambda *x: jnp.square(jax.checkpoint(attention(after=dropping(KEY)))(*x)).sum()), "differentiated"),
        (attention(after=dropping(KEY, (BATCH, HEADS, 1, LENGTH))), "for several queries"),
        (lambda *x: attention(after=lambda w: w * jax.random.bernoulli(KEY, abs(x[0]).mean(), SHAPE))(*x), "rate"),
    ],
    ids=["returned", "custom rule", "recomputed", "whole keys", "traced rate"],
)
def test_a_pattern_that_matters_or_that_kernels_lack_stays(function, reason):
    with pytest.warns(UserWarning, match=reason):
        fusing.assert_same(function, *INPUTS, tolerance=1e-6)


def test_a_rule_keeps_its_pattern_beside_an_attention_that_is_fused():
    def two_layers(query, key, value):
        return attention(after=dropping(KEY))(attention()(query, key, value), key, value)

    sites = fusing.assert_same(lambda *inputs: with_own_rule(*inputs, function=two_layers), *INPUTS)
    assert [site.implementation for site in sites] == ["cpu", None]


def test_random_numbers_before_the_softmax_are_an_ordinary_mask():
    function = attention(lambda s: jnp.where(jax.random.bernoulli(KEY, 0.7, SHAPE), s, -1e9))
    assert fusing.assert_fused(function, *INPUTS) == {"mask"}

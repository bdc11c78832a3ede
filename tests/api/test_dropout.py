"""The statistics of the dropout pattern. That every backend follows it is part of the conformance suite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._problem import dropout


def pattern(rate, shape=(2, 2), length=1024, seed=0):
    queries, keys = dropout.draw_noise(jax.random.key(seed), shape, (length, length), broadcast=False)
    return np.asarray(dropout.Dropout(rate).keep(queries[..., None], keys[..., None, :]))


def sigmas(events, probability):
    """How many standard deviations each mean along the last axis is from what independent events would give."""
    return (events.mean(axis=-1) - probability) / np.sqrt(probability * (1 - probability) / events.shape[-1])


@pytest.mark.parametrize("rate", [2**-12, 0.1, 0.5, 0.999])
def test_the_rate(rate):
    assert abs(int(dropout.Dropout(rate).constants()["drop_below"]) / 2**32 - rate) < 2**-16
    assert abs(sigmas(~pattern(rate).ravel(), rate)) < 4


@pytest.mark.parametrize("axis", [-1, -2], ids=["rows", "columns"])
def test_each_row_and_column_has_the_spread_of_independent_draws(axis):
    spread = sigmas(np.moveaxis(pattern(0.3), axis, -1), 0.7)
    assert abs(spread.std() - 1) < 0.05 and np.abs(spread).max() < 5


def test_rows_are_uncorrelated():
    signs = pattern(0.5, shape=())[:256].astype(np.float32) * 2 - 1
    correlations = (signs @ signs.T)[np.triu_indices(256, 1)] / np.sqrt(1024)
    assert abs(correlations.std() - 1) < 0.05 and np.abs(correlations).max() < 5.5


def test_the_corners_of_a_rectangle_are_independent():
    """The four words of a rectangle XOR to zero, which a linear hash would let through."""
    keep = pattern(0.5)
    parity = keep[..., ::2, ::2] ^ keep[..., 1::2, ::2] ^ keep[..., ::2, 1::2] ^ keep[..., 1::2, 1::2]
    assert abs(sigmas(parity.ravel(), 0.5)) < 4


@pytest.mark.parametrize("broadcast", [False, True])
def test_examples_and_heads_share_a_pattern_only_when_asked(broadcast):
    zeros, identity = jnp.zeros((2, 32, 3, 32)), jnp.broadcast_to(jnp.eye(32)[:, None], (2, 32, 3, 32))
    options = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0), "broadcast_dropout": broadcast}
    weights = np.asarray(jax_attn.dot_product_attention(zeros, zeros, identity, **options)).swapaxes(1, 2)
    assert set(weights.ravel()) == {0, 2 / 32}
    assert len(np.unique(weights.reshape(6, -1), axis=0)) == (1 if broadcast else 6)

"""What programs do to `jax.nn`'s attention still works under the patch, and on the plain call."""

import contextlib
import logging

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.experimental import checkify, jet

import jax_attn
from patching.random_calls import Draw

pytestmark = pytest.mark.interface
DRAW = Draw(0, dtypes=("float32",))
X, BIAS, MASK = DRAW.normal(2, 5, 2, 4), DRAW.normal(2, 5, 5), DRAW.mask((2, 1, 5, 5))


def assert_close(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * np.abs(theirs).max())


def taylor_series(function, order=2):
    series = [np.cos(X * term) for term in range(order)]
    return jax.jit(lambda x: jet.jet(function, (x,), (series,)))(X)


@pytest.mark.filterwarnings("ignore:.*derivatives above order")
@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_jet_of_the_plain_call(order):
    def series_of(attention):
        return taylor_series(lambda x: attention(x, x * x, x, is_causal=True), order)

    assert_close(series_of(jax_attn.dot_product_attention), series_of(jax.nn.dot_product_attention))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "order"),
    [
        (lambda x: jax.nn.dot_product_attention(x, x, x, BIAS * x[0, 0, 0, 0], MASK), 2),
        (jax.grad(lambda x: (nn.dot_product_attention(x, x, x, mask=MASK) ** 2).sum()), 1),
    ],
    ids=["bias and mask", "gradient"],
)
def test_jet_under_the_patch(function, order):
    with jax_attn.patch(report=True) as patch:
        got = taylor_series(function, order)
    assert [call.implementation for call in patch.calls] == ["cpu"]
    assert_close(got, taylor_series(function, order))


@pytest.mark.slow
def test_checkify_finds_no_fault_in_a_row_that_is_masked_whole():
    checked = jax.jit(
        checkify.checkify(lambda x: jax.nn.dot_product_attention(x, x, x, mask=MASK), checkify.all_checks)
    )
    with jax_attn.patch():
        error, got = checked(X)
    assert error.get() is None and not MASK.any(axis=-1).all()
    assert_close(got, checked(X)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("context", "attention"),
    [(jax_attn.patch, nn.dot_product_attention), (contextlib.nullcontext, jax_attn.flax_attention_fn)],
    ids=["patch", "flax_attention_fn"],
)
def test_a_repeated_eager_call_compiles_nothing(context, attention, caplog):
    def compiles_of_calls(seed):
        x, mask = X + seed, np.roll(MASK, seed, axis=-1).astype(np.float32)
        dropout = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(seed)}
        caplog.clear()
        with context(), jax.log_compiles(), caplog.at_level(logging.WARNING):
            attention(x[:, :1], x, x, mask=mask[:, :, :1])
            attention(x, x, x, BIAS + seed, mask)
            jax.grad(lambda x: attention(x, x, x, mask=mask, **dropout).sum())(x)
        return [message for message in caplog.messages if message.startswith("Compiling")]

    jax.clear_caches()
    assert compiles_of_calls(0) and compiles_of_calls(1) == []

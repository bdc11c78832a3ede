"""What programs do to `jax.nn`'s attention still works under the patch, and on the plain call."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.experimental import checkify, jet

import jax_attn
from support.compilations import compilations
from support.random_library_calls import Draw

pytestmark = pytest.mark.interface
DRAW = Draw(0, dtypes=("float32",))
X, BIAS, MASK = DRAW.normal(2, 5, 2, 4), DRAW.normal(2, 5, 5), DRAW.mask((2, 1, 5, 5))


def assert_close(got, expected, tolerance=2e-5):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def written_out(query, key, value, bias=0, mask=True):
    """The libraries' attention. In some versions of JAX, `jet` fails in `jax.nn.softmax` itself."""
    scores = jnp.where(mask, jnp.einsum("btnd,bsnd->bnts", query, key) / 2 + bias, -1e30)
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return jnp.einsum("bnts,bsnd->btnd", weights / weights.sum(axis=-1, keepdims=True), value)


def taylor_series(function, order, x=X):
    series = [np.cos(x * term) for term in range(order)]
    return jax.jit(lambda x: jet.jet(function, (x,), (series,)))(x)


def test_jet_of_the_plain_call():
    def series_of(attention):
        return taylor_series(lambda x: attention(x, x * x, x), 2)

    assert_close(series_of(jax_attn.dot_product_attention), series_of(written_out))


@pytest.mark.slow
def test_jet_of_an_order_that_no_kernel_has():
    """In float64, since the terms of a third derivative cancel."""

    def series_of(attention):
        return taylor_series(lambda x: attention(x, x * x, x), 3, X.astype(np.float64))

    with jax.enable_x64(), jax_attn.use_implementation("blockwise"):
        assert_close(series_of(jax_attn.dot_product_attention), series_of(written_out), 1e-11)


def with_a_bias_and_a_mask(attention):
    return taylor_series(lambda x: attention(x, x, x, BIAS * x[0, 0, 0, 0], MASK), 2)


def of_a_gradient(attention):
    return taylor_series(jax.grad(lambda x: (attention(x, x, x, mask=MASK) ** 2).sum()), 1)


@pytest.mark.slow
@pytest.mark.parametrize("series_of", [with_a_bias_and_a_mask, of_a_gradient])
def test_jet_under_the_patch(series_of):
    with jax_attn.patch(report=True) as patch:
        got = series_of(jax.nn.dot_product_attention)
    assert [call.implementation for call in patch.calls] == ["cpu"]
    assert_close(got, series_of(written_out))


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
def test_a_repeated_eager_call_compiles_nothing(context, attention):
    def compiles_of_calls(seed):
        x, mask = X + seed, np.roll(MASK, seed, axis=-1).astype(np.float32)
        dropout = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(seed)}
        with context(), compilations() as names:
            attention(x[:, :1], x, x, mask=mask[:, :, :1])
            attention(x, x, x, BIAS + seed, mask)
            jax.grad(lambda x: attention(x, x, x, mask=mask, **dropout).sum())(x)
        return names

    jax.clear_caches()
    assert compiles_of_calls(0) and compiles_of_calls(1) == []

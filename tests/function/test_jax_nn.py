"""A call that works with `jax.nn.dot_product_attention` works here, apart from the documented differences."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from harness import make_inputs

pytestmark = pytest.mark.interface

RNG = np.random.default_rng(0)
INPUTS = make_inputs(2, 12, 16, heads=4, key_heads=2, dim=8, dtype=np.float32)
ARRAYS = [INPUTS[name] for name in ("query", "key", "value")]
OPTIONS = {
    "plain": {},
    "scale": {"scale": 0.7},
    "causal": {"is_causal": True},
    "bias": {"bias": RNG.standard_normal((1, 4, 12, 16), np.float32)},
    "mask": {"mask": (RNG.random((2, 1, 12, 16)) < 0.6) | np.eye(12, 16, dtype=bool)},
    "lengths": {"query_seq_lengths": np.array([12, 5], np.int32), "key_value_seq_lengths": np.array([3, 16], np.int32)},
    "window": {"local_window_size": (3, 2)},
    "causal window": {"local_window_size": 4, "is_causal": True},
}


def test_the_signature_begins_like_that_of_jax_nn():
    ours, theirs = (inspect.signature(f.dot_product_attention).parameters for f in (jax_attn, jax.nn))
    for name, parameter in theirs.items():
        assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default)
    assert list(ours)[:5] == list(theirs)[:5]


@pytest.mark.parametrize("name", OPTIONS)
def test_outputs_and_gradients_agree(name):
    def results(library):
        output, pull_back = jax.vjp(lambda *arrays: library.dot_product_attention(*arrays, **OPTIONS[name]), *ARRAYS)
        return output, *pull_back(INPUTS["d_output"])

    with jax.default_matmul_precision("highest"), jax.default_device(jax.devices("cpu")[0]):
        ours, theirs = jax.jit(lambda: (results(jax_attn), results(jax.nn)))()
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, atol=3e-6, strict=True)


def test_the_residual_agrees():
    with jax.default_device(jax.devices("cpu")[0]):
        ours, theirs = (f.dot_product_attention(*ARRAYS, return_residual=True)[1] for f in (jax_attn, jax.nn))
    np.testing.assert_allclose(ours, theirs, atol=2e-6, strict=True)


@pytest.fixture
def handed_on(monkeypatch):
    """Stands in for cuDNN with `jax.nn`'s own plain implementation, and records what was asked for."""
    real, calls = jax.nn.dot_product_attention, []

    def stand_in(*arrays, implementation=None, **options):
        calls.append(implementation)
        return real(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "window"])
def test_cudnn_is_handed_every_option(handed_on, name):
    got = jax.jit(lambda: jax_attn.dot_product_attention(*ARRAYS, implementation="cudnn", **OPTIONS[name]))()
    assert handed_on == ["cudnn"]
    np.testing.assert_allclose(
        got, jax.jit(lambda: jax.nn.dot_product_attention(*ARRAYS, **OPTIONS[name]))(), atol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"sinks": np.zeros(4)}, "`sinks`"),
        ({"logits_soft_cap": 3}, "`logits_soft_cap`"),
        ({"is_causal": True, "causal_alignment": "bottom_right"}, "bottom-right"),
        ({"local_window_size": 2}, "`local_window_size`"),
        ({"dropout_rate": 0.1, "dropout_rng": np.zeros(2, np.uint32)}, "dropout"),
    ],
)
def test_cudnn_refuses_what_it_would_drop(options, named):
    with pytest.raises(NotImplementedError, match=f"does not offer .*{named}"):
        jax_attn.dot_product_attention(*ARRAYS, implementation="cudnn", **options)


def test_cudnn_refuses_to_differentiate_the_log_sum_exp(handed_on):
    def loss(query, use):
        return jax_attn.dot_product_attention(query, *ARRAYS[1:], implementation="cudnn", return_residual=True)[
            use
        ].sum()

    assert jax.eval_shape(lambda query: jax.grad(loss)(query, 0), ARRAYS[0]).dtype == jnp.float32
    with pytest.raises(NotImplementedError, match="cannot differentiate the log-sum-exp"):
        jax.eval_shape(lambda query: jax.grad(loss)(query, 1), ARRAYS[0])

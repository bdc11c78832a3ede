"""A call that works with `jax.nn.dot_product_attention` works here, apart from the documented differences."""

import inspect

import jax
import numpy as np
import pytest

import jax_attn
from support.harness import make_inputs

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

"""Each library's own layer, with and without the patch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from support.layers import assert_close, normal

pytestmark = pytest.mark.slow
HEADS, FEATURES, KEY = 4, 128, jax.random.key(0)
X, MASK = normal(2, 12, FEATURES), normal(2, 12, 12) + 9 * np.eye(12) > 0


class Layer(NamedTuple):
    apply: Callable[..., Any]  # Of the parameters, the input, a [B,T,S] mask or None, and whether it trains.
    parameters: Any


def of_jax_nn(rate, dtype):
    def apply(scale, x, mask, trains):
        x = (x * scale).astype(dtype).reshape(*x.shape[:2], HEADS, -1)
        return jax.nn.dot_product_attention(x / 4, x, x, mask=mask if mask is None else mask[:, None])

    return Layer(apply, jnp.ones(FEATURES))


def of_linen(rate, dtype):
    layer = nn.MultiHeadAttention(HEADS, dropout_rate=rate, dtype=dtype)

    def apply(parameters, x, mask, trains):
        mask = mask if mask is None else mask[:, None]
        return layer.apply(parameters, x, mask=mask, deterministic=not trains, rngs={"dropout": KEY})

    return Layer(apply, jax.jit(functools.partial(layer.init, deterministic=True))(KEY, X))


def of_nnx(rate, dtype):
    layer = nnx.MultiHeadAttention(HEADS, FEATURES, dropout_rate=rate, dtype=dtype, keep_rngs=False, rngs=nnx.Rngs(0))
    graph, state = nnx.split(layer)

    def apply(state, x, mask, trains):
        mask = mask if mask is None else mask[:, None]
        return nnx.merge(graph, state)(x, mask=mask, deterministic=not trains, decode=False, rngs=nnx.Rngs(1))

    return Layer(apply, state)


def of_equinox(rate, dtype):
    layer = eqx.nn.MultiheadAttention(HEADS, FEATURES, dropout_p=rate, dtype=dtype, key=KEY)
    parameters, rest = eqx.partition(layer, eqx.is_array)

    def apply(parameters, x, mask, trains):
        layer = eqx.combine(parameters, rest)
        return jax.vmap(lambda x, mask: layer(x, x, x, mask, key=KEY, inference=not trains))(x.astype(dtype), mask)

    return Layer(apply, parameters)


def of_keras(rate, dtype, grouped=False):
    settings = {"dropout": rate, "seed": 0, "dtype": "float32" if dtype == np.float32 else "mixed_bfloat16"}
    keras.utils.set_random_seed(0)
    if grouped:
        layer = keras.layers.GroupQueryAttention(FEATURES // HEADS, HEADS, 2, **settings)
    else:
        layer = keras.layers.MultiHeadAttention(HEADS, FEATURES // HEADS, **settings)
    layer.build((None, None, FEATURES), (None, None, FEATURES))
    state = [each.value for each in layer.non_trainable_variables]

    def apply(parameters, x, mask, trains):
        options = {"attention_mask": mask, "use_causal_mask": mask is None, "training": trains}
        return layer.stateless_call(parameters, state, x, x, **options)[0]

    return Layer(apply, [each.value for each in layer.trainable_variables])


LAYERS = {"jax.nn": of_jax_nn, "flax.linen": of_linen, "flax.nnx": of_nnx, "equinox": of_equinox, "keras": of_keras}
LAYERS["keras, grouped"] = functools.partial(of_keras, grouped=True)
every_layer = pytest.mark.parametrize("name", LAYERS)


def derivatives_of(layer, mask):
    def apply(parameters, x):
        return layer.apply(parameters, x, mask, False)

    def all_three(x):
        output, pull_back = jax.vjp(apply, layer.parameters, x)
        return output, pull_back(jnp.cos(output)), jax.jvp(functools.partial(apply, layer.parameters), (x,), (x**2,))[1]

    return jax.jit(all_three)


@every_layer
@pytest.mark.parametrize(
    ("rate", "mask", "dtype"),
    [
        (0.25, MASK, np.float32),
        pytest.param(0.0, None, np.float32, marks=pytest.mark.sweep),
        pytest.param(0.25, None, jnp.bfloat16, marks=pytest.mark.sweep),
        pytest.param(0.0, MASK, jnp.bfloat16, marks=pytest.mark.sweep),
    ],
    ids=["masked", "no dropout", "bfloat16", "masked bfloat16"],
)
def test_results_dtypes_and_derivatives_stay(name, rate, mask, dtype):
    function = derivatives_of(LAYERS[name](rate, dtype), mask)
    expected = function(X)
    with jax_attn.patch(report=True) as patch:
        got = function(X)
    library = "jax.nn" if name.startswith("keras") and not rate else name.partition(",")[0]
    assert {(call.library, call.implementation) for call in patch.calls} == {(library, "cpu")}
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours, theirs, 1e-5 if dtype == np.float32 else 4e-2)


@every_layer
def test_a_gradient_at_4k_tokens_needs_little_memory(name):
    layer, x = LAYERS[name](0.1, np.float32), jax.ShapeDtypeStruct((1, 4096, FEATURES), np.float32)
    gradient = jax.jit(jax.grad(lambda parameters, x: (layer.apply(parameters, x, None, True) ** 2).sum(), (0, 1)))

    def mebibytes():
        return gradient.lower(layer.parameters, x).compile().memory_analysis().temp_size_in_bytes / 2**20

    with jax_attn.patch():
        patched = mebibytes()
    plain = mebibytes()
    print(f"{name}: {plain:.0f} MiB, and {patched:.0f} MiB when patched")
    assert patched < 32 and plain > 700


@pytest.mark.parametrize("name", list(LAYERS)[1:])
def test_dropout_has_the_layers_rate(name):
    """With equal tokens, the noise in the output shows the rate whatever the pattern."""
    layer, x = LAYERS[name](0.3, np.float32), np.broadcast_to(X[:1, :1], (1, 256, FEATURES))
    mask = np.ones((1, 256, 256), bool)
    noise = jax.jit(
        lambda: jnp.std(layer.apply(layer.parameters, x, mask, True) - layer.apply(layer.parameters, x, mask, False))
    )
    with jax_attn.patch():
        ours = noise()
    assert ours != noise() and 0.85 < ours / noise() < 1.15


def test_a_keras_model_trains_and_draws_new_seeds():
    inputs = keras.Input((12, FEATURES))
    attention = keras.layers.MultiHeadAttention(HEADS, 8, dropout=0.1)
    model = keras.Model(inputs, attention(inputs, inputs))
    model.compile("adam", "mse")
    seed = np.array(attention.non_trainable_variables[0])
    with jax_attn.patch(report=True) as patch:
        losses = [model.train_on_batch(X, X) for _ in range(3)]
    assert losses[-1] < losses[0] and [call.implementation for call in patch.calls] == ["cpu"]
    assert (np.array(attention.non_trainable_variables[0]) - seed).tolist() == [0, 3]


def test_keras_keeps_a_call_that_wants_its_scores():
    layer = keras.layers.MultiHeadAttention(HEADS, 8)
    with jax_attn.patch(), pytest.warns(UserWarning, match="keras's own.*return_attention_scores"):
        assert layer(X, X, return_attention_scores=True)[1].shape == (2, HEADS, 12, 12)


class WithItsOwnSoftmax(keras.layers.MultiHeadAttention):
    class Sharper(keras.layers.Softmax):
        def call(self, inputs, mask=None):
            return super().call(4 * inputs, mask)

    def _build_attention(self, rank):
        super()._build_attention(rank)
        self._softmax = self.Sharper()


class WithItsOwnScores(keras.layers.MultiHeadAttention):
    def _compute_attention(self, *arguments, **options):
        output, scores = super()._compute_attention(*arguments, **options)
        return output * scores.max(), scores


@pytest.mark.parametrize(
    ("kind", "axes"), [(keras.layers.MultiHeadAttention, (0,)), (WithItsOwnSoftmax, None), (WithItsOwnScores, None)]
)
def test_a_keras_layer_that_attends_in_its_own_way_is_left_alone(kind, axes):
    layer, x = kind(2, 4, dropout=0.1, attention_axes=axes), jnp.asarray(X[..., :8])
    layer.build(x.shape, x.shape)
    apply = jax.jit(lambda x: layer(x, x))
    with jax_attn.patch(), pytest.warns(UserWarning, match="leaves a call to keras"):
        got = apply(x)
    np.testing.assert_array_equal(got, apply(x))

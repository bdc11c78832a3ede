"""Layers from linen, NNX, Haiku, Equinox and Keras, with their state."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from support.fusing import LENGTH, assert_fused, causal, largest_error, masked_attention, normal

pytestmark = pytest.mark.slow

X, KEY = normal(2, LENGTH, 32), jax.random.key(0)
IS_TOKEN = np.arange(LENGTH) < np.array([[LENGTH], [25]])


class LinenStack(nn.Module):
    @nn.compact
    def __call__(self, x, is_token):
        mask = nn.combine_masks(nn.make_causal_mask(is_token), nn.make_attention_mask(is_token, is_token))

        def layer(attention, x, _):
            return x + attention(x, mask=mask), None

        scanned = nn.scan(nn.remat(layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return scanned(nn.MultiHeadAttention(4), x, None)[0]


def test_linen_under_scan_and_remat():
    model = LinenStack()
    options = assert_fused(model.apply, jax.jit(model.init)(KEY, X, IS_TOKEN), X, IS_TOKEN, tolerance=2e-4)
    assert options == {"is_causal", "mask_mod"}


def test_haiku():
    def forward(x):
        return hk.MultiHeadAttention(4, 8, w_init=hk.initializers.VarianceScaling())(x, x, x, causal()[None, None])

    model = hk.transform(forward)
    assert assert_fused(
        lambda parameters, x: model.apply(parameters, None, x), model.init(KEY, X), X, tolerance=2e-4
    ) == {"is_causal"}


def test_equinox_with_one_head_under_vmap():
    layer = eqx.nn.MultiheadAttention(4, 32, dropout_p=0.5, key=KEY)

    def function(layer, x):
        return jax.vmap(lambda x: layer(x, x, x, causal(), inference=True))(x).sum()

    gradients = (eqx.filter_jit(eqx.filter_grad(each))(layer, X) for each in (jax_attn.fuse(function), function))
    assert largest_error(*gradients) < 1e-5
    (site,) = jax_attn.fuse(layer).explain(X[0], X[0], X[0], key=KEY).sites
    assert site.options == ("dropout_rate",)


def test_equinox_state():
    class Cached(eqx.Module):
        keys: eqx.nn.StateIndex

        def __init__(self):
            self.keys = eqx.nn.StateIndex(jnp.ones((2, LENGTH, 1, 32)))

        def __call__(self, x, state):
            return masked_attention(x, state.get(self.keys), x), state.set(self.keys, x)

    def run(fuse):
        model, state = eqx.nn.make_with_state(Cached)()
        return fuse(model)(jnp.asarray(X[:, :, None]), state)

    assert largest_error(run(jax_attn.fuse), run(lambda f: f)) < 1e-5


@pytest.mark.parametrize("method", ["call", "stateless_call"])
def test_keras_with_its_seeds_and_statistics(method):
    def make():
        keras.utils.set_random_seed(0)
        inputs = keras.Input(X.shape[1:])
        attention = keras.layers.MultiHeadAttention(4, 8, dropout=0.5)
        return keras.Model(inputs, attention(*[keras.layers.BatchNormalization()(inputs)] * 2, use_causal_mask=True))

    def run(fuse, training):
        model = make()
        if method == "call":
            return fuse(model)(X, training=training), [each.value for each in model.non_trainable_variables]
        values = ([x.value for x in each] for each in (model.trainable_variables, model.non_trainable_variables))
        return fuse(model.stateless_call)(*values, X, training=training)

    assert largest_error(run(jax_attn.fuse, False), run(lambda f: f, False)) < 1e-5
    assert largest_error(run(jax_attn.fuse, True)[1], run(lambda f: f, True)[1], floor=0) < 1e-5
    model = make()
    assert jax_attn.fuse(model).explain(X, training=True).sites[0].options == ("is_causal", "dropout_rate")
    assert largest_error(*([x.value for x in each.variables] for each in (model, make()))) == 0


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_keras_layers_mask_reaches_the_next_layer(wrap):
    keras.utils.set_random_seed(0)
    attention, padded = keras.layers.MultiHeadAttention(4, 8), X * IS_TOKEN[..., None]

    def pooled(layer, inputs):
        x = keras.layers.Masking()(inputs)
        return keras.layers.GlobalAveragePooling1D()(layer(x, x))

    expected = pooled(attention, padded)
    assert largest_error(wrap(functools.partial(pooled, jax_attn.fuse(attention)))(padded), expected) < 1e-5


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.dropout = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs)

    def __call__(self, x):
        return self.attention(self.dropout(self.norm(x)), mask=causal())

    def with_new_attributes(self, x):
        self.mean = nnx.Intermediate(x.mean())
        self.dropout.rate = 0.25
        return self(x)


WAYS = {
    "module": lambda fuse, model: fuse(model)(X),
    "method": lambda fuse, model: fuse(model.with_new_attributes)(X),
    "argument": lambda fuse, model: fuse(lambda x, models: models["one"](x))(X, models={"one": model, "same": model}),
    "partial": lambda fuse, model: fuse(functools.partial(Stateful.__call__, model))(X),
    "inside nnx.jit": lambda fuse, model: nnx.jit(fuse(Stateful.with_new_attributes))(model, X),
    "around nnx.jit": lambda fuse, model: fuse(nnx.jit(Stateful.__call__))(model, X),
    "gradient": lambda fuse, model: nnx.jit(nnx.grad(fuse(lambda model: jnp.sin(model(X)).sum())))(model),
}


@pytest.mark.parametrize("way", WAYS)
def test_nnx_state_is_updated_as_it_was(way):
    def run(fuse):
        model = Stateful()
        mean = model.norm.mean
        results = [WAYS[way](fuse, model) for _ in range(2)]
        assert model.norm.mean is mean
        return (results, nnx.state(model, nnx.Not(nnx.RngKey))), model.dropout.rate

    (fused, rate), (original, expected_rate) = run(jax_attn.fuse), run(lambda f: f)
    assert largest_error(fused, original, floor=0.1) < 1e-5 and rate == expected_rate


def test_an_nnx_model_that_changes_nothing_may_be_closed_over_by_jax_jit():
    model = Stateful()
    model.eval()
    assert largest_error(jax.jit(jax_attn.fuse(model))(X), model(X)) < 1e-5


def test_a_returned_nnx_model_is_the_one_that_was_given():
    models = [Stateful()]
    model = models[0]
    assert jax_attn.fuse(lambda models: (models[0](X), models[0]))(models)[1] is model is models[0]


def test_explain_changes_no_nnx_state():
    model = Stateful()
    assert jax_attn.fuse(model.with_new_attributes).explain(X).sites[0].implementation == "cpu"
    assert model.dropout.rate == 0.5 and not model.norm.mean[...].any() and not hasattr(model, "mean")


def test_nnx_decodes_with_its_own_cache():
    def run(fuse):
        layer = nnx.MultiHeadAttention(4, 32, decode=True, rngs=nnx.Rngs(0))
        layer.init_cache((2, 6, 32))
        return [fuse(layer)(X[:, at : at + 1]) for at in range(3)], nnx.state(layer, nnx.Cache)

    assert largest_error(run(jax_attn.fuse), run(lambda f: f)) < 1e-5

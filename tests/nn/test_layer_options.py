"""The constructor's gate, norms, biases, RoPE coordinates and defaults for the call, against plain JAX."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from support import plain_layers
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, compiled, normal

X, TOKENS = normal(2, 6, FEATURES), normal(2, 6, HEADS, 4)
ANGLES = np.arange(6)[:, None] * np.array([1, 0.1])
COORDINATES = 5 * normal(2, 6, 3, seed=2)
DEFAULTS = {"is_causal": True, "local_window_size": (2, 0), "logits_soft_cap": 1.5, "scale": 0.9}
AS_REFERENCE = {"left": 2, "cap": 1.5, "scale": 0.9}
GEMMA = {"qk_norm": "rms", "value_norm": True, "norm_epsilon": 0.3, "key_is_value": True, "use_bias": False}


@pytest.mark.parametrize(
    ("flavour", "layout"),
    [(Linen, "time_major"), (Nnx, "heads_first"), pytest.param(Nnx, "time_major", marks=pytest.mark.sweep)],
)
def test_every_option_at_once_in_training_and_decoding(flavour, layout):
    def turn(x):
        return x.swapaxes(0, 1) if layout == "time_major" else x

    settings = {"num_kv_heads": 2, "output_gate": True, "use_out_bias": True, "rope_theta": 100, "rope_axes": (2, 0)}
    layer = flavour(**GEMMA, **DEFAULTS, **settings, **{layout: True})
    parameters, angles = layer.parameters(turn(X)), COORDINATES[..., [2, 0]] * np.array([1, 0.1])

    def reference(parameters, x):
        return plain_layers.multi_head(parameters, x, angles, epsilon=0.3, value_norm=True, **AS_REFERENCE)[0]

    def ours(parameters, x):
        return turn(layer(parameters, turn(x), input_positions=turn(COORDINATES)))

    def with_gradients(function):
        output, pull_back = jax.vjp(function, parameters, X)
        return output, pull_back(X)

    got, expected = (jax.jit(with_gradients, static_argnums=0)(function) for function in (ours, reference))
    for pair in zip(got, expected, strict=True):
        assert_close(*pair)
    cache, decode = layer.empty_cache(turn(X)), jax.jit(layer.decode)
    for tokens in (slice(3), slice(3, 6)):
        output, cache = decode(parameters, cache, turn(X[:, tokens]), input_positions=turn(COORDINATES[:, tokens]))
        assert_close(turn(output), expected[0][:, tokens])


@both_flavours
def test_without_input_positions_every_pair_reads_the_tokens_position(flavour):
    layer = flavour(rope_theta=100, rope_axes=np.array([1, 2]), output_gate=True, use_out_bias=False)
    parameters, cache, decode = layer.parameters(X), layer.empty_cache(X), jax.jit(layer.decode)
    expected = jax.jit(plain_layers.multi_head)(parameters, X, ANGLES)[0]
    for tokens in (slice(3), slice(3, 6)):
        output, cache = decode(parameters, cache, X[:, tokens])
        assert_close(output, expected[:, tokens])


@both_flavours
def test_norm_epsilon_reaches_the_layer_norm(flavour):
    """It is the same as scaling the norm's input."""
    layer = flavour(normalize_qk=True, norm_epsilon=1e-2, use_bias=False)
    parameters = layer.parameters(X)
    shrunk = parameters | {name: {"kernel": parameters[name]["kernel"] / 100} for name in ("query", "key")}
    assert_close(jax.jit(layer)(parameters, X), jax.jit(flavour(normalize_qk=True, use_bias=False))(shrunk, X))


def test_the_new_sublayers_leave_flaxs_initial_values_alone():
    ours = jax_attn.nnx.MultiHeadAttention(HEADS, FEATURES, output_gate=True, value_norm=True, rngs=nnx.Rngs(0))
    state = nnx.to_pure_dict(nnx.state(ours))
    assert not np.array_equal(state.pop("gate")["kernel"], state["query"]["kernel"])
    assert_close(state, nnx.to_pure_dict(nnx.state(nnx.MultiHeadAttention(HEADS, FEATURES, rngs=nnx.Rngs(0)))), 0)


@both_flavours
def test_a_call_overrides_each_default_or_switches_it_off(flavour):
    layer = flavour("DotProductAttention", **DEFAULTS)
    off = {"is_causal": False, "local_window_size": (None, None), "logits_soft_cap": math.inf, "scale": 0.5}
    cases = [
        (dict.fromkeys(DEFAULTS), AS_REFERENCE),
        ({"local_window_size": (1, 0), "logits_soft_cap": 3.0}, {"left": 1, "cap": 3.0, "scale": 0.9}),
        (off, {"is_causal": False}),
    ]
    for options, expected in cases:
        reference = functools.partial(plain_layers.reference(plain_layers.attention), **expected)
        assert_close(compiled(layer)({}, TOKENS, TOKENS, TOKENS, **options), jax.jit(reference)(*[TOKENS] * 3))


@both_flavours
def test_what_attention_fn_is_given(flavour):
    seen = []

    def spy(query, key, value, **options):
        seen.append({name: x for name, x in options.items() if name in (*DEFAULTS, "batch_invariant") and x})
        seen[-1] |= {name: x for name, x in options.items() if name == "precise_gradients"}
        return value

    def given(settings, attention_fn=spy, **options):
        layer = flavour("DotProductAttention", attention_fn=attention_fn, **settings)
        jax.eval_shape(lambda: layer({}, TOKENS, TOKENS, TOKENS, **options))
        return seen.pop()

    every = DEFAULTS | {"batch_invariant": True}
    off = {"is_causal": False, "local_window_size": (None, None), "logits_soft_cap": math.inf, "batch_invariant": False}
    assert given(every) == every
    assert given({}, precise_gradients=False) == {"precise_gradients": False}
    assert given(every, **off) == {"scale": 0.9}
    assert given({}, functools.partial(spy, **every)) == every
    assert given({}, functools.partial(spy, **every), **off) == {"scale": 0.9}


@both_flavours
def test_an_encoder_takes_the_defaults(flavour):
    def program(attention_kwargs, **options):
        layer = flavour("TransformerEncoderLayer", mlp_features=8, attention_kwargs=attention_kwargs)
        return jax.jit(functools.partial(layer, **options)).lower(layer.parameters(X), X).as_text()

    assert program(DEFAULTS) == program({}, **DEFAULTS) != program({})


@pytest.mark.parametrize("kind", ["MultiHeadAttention", "DotProductAttention", "LatentAttention"])
def test_arrays_as_settings_do_not_become_nnx_state(kind):
    arrays = {"rope_axes": np.array([1, 0]), "local_window_size": np.array([2, 0]), "rope_frequencies": np.ones(2)}
    arrays |= {"scale": jnp.float32(0.5), "logits_soft_cap": np.array(2.0), "is_causal": np.array(True)}
    module = Nnx(kind, **arrays, **plain_layers.LATENT if kind == "LatentAttention" else {}).module
    assert not nnx.state(module, nnx.Not(nnx.Param))
    assert (module.rope_axes, module.local_window_size, module.scale) == ((1, 0), (2, 0), 0.5)


def test_a_cross_attention_layer_that_is_not_causal_still_refuses_a_dense_cache():
    layer = Nnx(is_causal=False)
    with pytest.raises(ValueError, match="looks like cross-attention"):
        jax.eval_shape(layer.decode, layer.parameters(), layer.empty_cache(X), X[:, :1], X)


ROTARY = {"rope_theta": 100, "rope_axes": (0, 1)}


@both_flavours
@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"norm_epsilon": 1e-5}, {}, "`norm_epsilon` needs a norm"),
        ({"norm_epsilon": -1, "value_norm": True}, {}, "`norm_epsilon` cannot be negative"),
        ({"value_norm": "layer"}, {}, "`value_norm` must be True or False"),
        ({"output_gate": "silu"}, {}, "`output_gate` must be True or False"),
        ({"key_is_value": True, "value_head_dim": 3}, {}, "`value_head_dim` must be the head dim"),
        ({"key_is_value": True}, {"inputs_k": X, "inputs_v": -X}, "Leave `inputs_v` out"),
        ({"rope_axes": (0, 1)}, {}, "need a rotary embedding"),
        (ROTARY | {"rope_axes": (0, 1, 2)}, {}, "`rope_axes` needs an entry for each of the 2 rotated pairs"),
        (ROTARY | {"rope_axes": (0, -1)}, {}, "`rope_axes` must name a coordinate"),
        (ROTARY, {"input_positions": COORDINATES[..., 0]}, r"`input_positions` must have the shape \(2, 6, 2\)"),
        (ROTARY, {"input_positions": np.zeros((3, 2, 6))}, r"`input_positions\[..., 0\]` has shape \(3, 2\)"),
        ({"rope_theta": 100}, {"input_positions": COORDINATES}, r"`input_positions` has shape \(2, 6, 3\)"),
        ({}, {"output_gate": True}, "`output_gate` is an argument of the layer's constructor"),
        ({"logits_soft_cap": 2.0, "attention_fn": nn.dot_product_attention}, {}, "does not take `logits_soft_cap`"),
        (
            {"scale": 1.0, "attention_fn": functools.partial(jax_attn.flax_attention_fn, scale=2.0)},
            {},
            "Both the layer",
        ),
        ({"cache_spec": jax_attn.CacheSpec(latent_dim=2), "decode": True}, {}, "is for `LatentAttention` or `KVCache`"),
    ],
)
def test_errors(flavour, settings, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layer = flavour(**settings)
        jax.eval_shape(lambda: layer(layer.parameters(X), X, **options))

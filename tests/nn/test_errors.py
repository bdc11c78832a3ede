"""Bad input is refused by name."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from support.layers import FEATURES, Linen, Nnx, both_flavours, normal

X = normal(2, 6, FEATURES)
HEADS = normal(2, 6, 4, 4)
ROTARY = {"rope_theta": 1e4}
ADDITIVE = np.triu(np.full((6, 6), -np.inf, np.float32), 1)


def refused(message, function, *arguments, **keywords):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        jax.eval_shape(lambda: function(*arguments, **keywords))


@both_flavours
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_heads": 0}, "`num_heads` must be at least 1, got 0"),
        ({"num_heads": 3}, "num_heads"),
        ({"num_kv_heads": 3}, "num_kv_heads"),
        ({"value_head_dim": 2.0}, "`value_head_dim` must be an integer"),
        ({"time_major": "yes"}, "`time_major` must be True or False"),
        ({"rope_theta": 0}, "`rope_theta` must be positive"),
        ({"rope_dim": 2}, "Set `rope_theta`"),
        ({"rope_interleaved": True}, "Set `rope_theta`"),
        (ROTARY | {"rope_dim": 3}, "`rope_dim` must be even"),
        (ROTARY | {"rope_dim": 6}, "`rope_dim` must be even and from 2 to the head dim, 4"),
        (ROTARY | {"rope_frequencies": [1.0]}, "takes the place of `rope_theta`"),
        ({"rope_frequencies": [1.0, 1.0, 1.0]}, "`rope_frequencies` must be 1 to 2 finite numbers"),
    ],
)
def test_bad_settings(flavour, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        flavour(**settings).parameters(X)


@both_flavours
@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"causal": True}, "Unknown argument `causal`"),
        ({}, {"time_major": True}, "`time_major` is an argument of the layer's constructor"),
        ({}, {"mask": np.ones((2, 6), bool)}, r"`mask` has shape \(2, 6\)"),
        ({}, {"mask": ADDITIVE}, "`mask` holds -inf, so it looks additive"),
        ({}, {"mask": ADDITIVE.clip(-1e4).astype(jnp.bfloat16)}, "Pass it as `bias`"),
        ({}, {"mask": ADDITIVE.clip(-100).astype(np.int32)}, "`mask` holds -100, so it looks additive"),
        ({}, {"input_positions": np.arange(6)}, "no rotary embedding uses it"),
        (ROTARY, {"input_positions": np.arange(5)}, r"`input_positions` has shape \(5,\)"),
        (ROTARY, {"input_positions": np.zeros((2, 1))}, "one position for each of 6 tokens"),
        ({"dropout_rate": -0.1}, {"deterministic": False, "key": jax.random.key(0)}, "`dropout_rate` must be"),
        ({"attention_fn": nn.dot_product_attention}, {"logits_soft_cap": 5}, "does not take `logits_soft_cap`"),
        ({"attention_fn": nn.dot_product_attention, "time_major": True}, {}, "does not take `time_major`"),
    ],
)
def test_bad_calls(flavour, settings, options, message):
    refused(message, flavour("DotProductAttention", **settings), {}, HEADS, HEADS, HEADS, **options)


def assert_only_the_second_example_is_nan(attend, batch_axes):
    """`attend` takes a mask, and gives results whose examples lie along the `batch_axes`."""
    keeps = np.broadcast_to(ADDITIVE == 0, (2, 1, 6, 6))
    mixed = np.stack([keeps[0], ADDITIVE[None]]).astype(np.float32)
    results = (jax.device_get(jax.tree.leaves(jax.jit(attend)(mask))) for mask in (mixed, keeps))
    for got, expected, axis in zip(*results, batch_axes, strict=True):
        np.testing.assert_allclose(np.take(got, 0, axis), np.take(expected, 0, axis), atol=1e-6, equal_nan=False)
        assert np.isnan(np.take(got, 1, axis)).all()


@pytest.mark.parametrize(
    ("options", "batch_axes"),
    [
        ({}, [0]),
        ({"return_max_logit": True}, [0, 0]),
        ({"time_major": True, "return_residual": True, "return_max_logit": True}, [1, 1, 0]),
    ],
)
def test_a_traced_additive_mask_gives_nan_for_its_example(options, batch_axes):
    x = HEADS.swapaxes(0, batch_axes[0])
    attend = functools.partial(jax_attn.flax_attention_fn, x, x, x, None, **options)
    assert_only_the_second_example_is_nan(attend, batch_axes)


@pytest.mark.slow
@both_flavours
def test_and_so_it_does_in_a_layer_its_gradient_and_a_decoding_call(flavour):
    layer = flavour()
    parameters, cache = layer.parameters(X), layer.empty_cache(X)

    def attend(mask):
        output, pull_back = jax.vjp(lambda x: layer(parameters, x, mask=mask), X)
        d_input = pull_back(np.ones_like(X))[0]
        return output, d_input.sum(axis=(1, 2)), layer.decode(parameters, cache, X, mask=mask)[0]

    assert_only_the_second_example_is_nan(attend, [0, 0, 0])


def test_bad_inputs():
    layer = Nnx()
    parameters = layer.parameters()
    refused(r"`inputs_k` has shape \(2, 6, 3\)", layer, parameters, X, X[..., :3])
    refused("`inputs_v` was given without `inputs_k`", layer, parameters, X, None, X)
    refused("`inputs_v`, the third argument, is boolean", layer, parameters, X, X, X > 0)
    refused("must share their batch axes", layer, parameters, X[:1], X)
    refused("must share their batch axes", layer.decode, parameters, layer.empty_cache(X), X, X[:1])
    refused("serves queries and keys alike", Nnx(**ROTARY), parameters, X, X[:, :3], input_positions=np.arange(6))
    refused("`inputs_kv` stands for both", Linen(), parameters, X, X, inputs_kv=X)
    turned = Nnx(attention_fn=functools.partial(jax_attn.flax_attention_fn, time_major=True))
    refused("Set it on the layer alone", turned, parameters, X)


@pytest.mark.parametrize("flavour", [Linen, Nnx])
@pytest.mark.parametrize(
    ("kind", "flag"),
    [
        *(("MultiHeadAttention", flag) for flag in ("normalize_qk", "use_bias", "decode", "broadcast_dropout")),
        ("DotProductAttention", "deterministic"),
        *(("TransformerEncoder", flag) for flag in ("norm_first", "final_norm", "use_bias")),
    ],
)
def test_a_flag_takes_only_truth_values(flavour, kind, flag):
    def use():
        layer = flavour(kind, **{flag: "rms"}, **{"mlp_features": 4, "num_layers": 1} if "Encoder" in kind else {})
        inputs = (HEADS,) * 3 if kind == "DotProductAttention" else (X,)
        return layer(layer.parameters(*inputs), *inputs)

    refused(f"`{flag}` must be True or False, got 'rms'", use)


def test_what_a_fused_kernel_cannot_call_is_refused_by_name():
    einsums = dict.fromkeys(["qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"], lambda: jnp.einsum)
    for layer in (Linen(**einsums), Linen(library=nn, attention_fn=jax_attn.flax_attention_fn, **einsums)):
        refused("cannot call `qk_attn_weights_einsum`", layer.parameters, X)
    refused("unexpected keyword argument 'causal'", jax_attn.flax_attention_fn, HEADS, HEADS, HEADS, causal=True)


def test_dropout_needs_a_mode_and_a_key():
    layer = jax_attn.nnx.DotProductAttention(dropout_rate=0.1)
    refused("needs `deterministic`", layer, HEADS, HEADS, HEADS)
    refused("Pass `rngs` or `dropout_rng`", layer, HEADS, HEADS, HEADS, deterministic=False)


@both_flavours
@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        (HEADS[:1], {}, "Initialise the cache for this batch"),
        (HEADS[..., :2], {}, r"cannot take new ones of shape \(2, 6, 4, 2\)"),
        (HEADS, {"causal_alignment": "top_left"}, "a cache aligns bottom-right"),
        (HEADS, {"query_segment_ids": np.zeros((2, 6), int)}, "The cache keeps no segment ids"),
        (HEADS, {"query_seq_lengths": [1, 2, 3]}, r"`query_seq_lengths` has shape \(3,\)"),
    ],
)
def test_bad_decoding_calls(flavour, heads, options, message):
    layer = flavour("DotProductAttention")
    refused(message, layer.decode, {}, layer.empty_cache(HEADS, HEADS, HEADS), heads, heads, heads, **options)


def test_bad_caches():
    layer = jax_attn.nnx.DotProductAttention()
    refused("Call `init_cache` first", layer, HEADS, HEADS, HEADS, decode=True)
    refused("Include the capacity", layer.init_cache, (4, 4))
    for dtype in (jnp.int32, jnp.float8_e5m2):
        refused("A cache's `dtype` cannot be", layer.init_cache, HEADS.shape, dtype=dtype)
    layer.init_cache(HEADS.shape)
    layer.decode = None
    refused("has a cache, so it needs `decode`", layer, HEADS, HEADS, HEADS)
    with pytest.raises(TypeError, match="both `batch_size` and `max_length`"):
        nnx.view(Nnx().module, max_length=4)
    refused(r"mutable=\['cache'\]", Linen("DotProductAttention", decode=True), {}, HEADS, HEADS, HEADS)


@both_flavours
def test_bad_encoders(flavour):
    with pytest.raises(ValueError, match="`num_layers` must be at least 1"):
        flavour("TransformerEncoder", mlp_features=8, num_layers=0).parameters(X)
    layer = flavour("TransformerEncoderLayer", mlp_features=8)
    parameters = layer.parameters(X)
    refused("no log-sum-exp", layer, parameters, X, return_residual=True)
    refused("every layer the same pattern", layer, parameters, X, dropout_rng=jax.random.key(0))
    refused("Unknown argument `src_key_padding_mask`", layer, parameters, X, src_key_padding_mask=X[..., 0] > 0)

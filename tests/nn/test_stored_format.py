"""Users store these trees, and every later release must open them. Add to this file; never change an expectation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_attn
from support import layers, plain_layers
from support.layers import Linen, Nnx, assert_close, both_flavours, compiled, described, normal

pytestmark = pytest.mark.interface

X = normal(2, 7, 16)
WIDE = {"qkv_features": 24, "out_features": 5, "num_kv_heads": 2, "value_head_dim": 3, "rope_theta": 1e4}
ENCODER_LAYER = {
    "attention/query/kernel": "float32[16,4,4]",
    "attention/query/bias": "float32[4,4]",
    "attention/key/kernel": "float32[16,4,4]",
    "attention/key/bias": "float32[4,4]",
    "attention/value/kernel": "float32[16,4,4]",
    "attention/value/bias": "float32[4,4]",
    "attention/out/kernel": "float32[4,4,16]",
    "attention/out/bias": "float32[16]",
    "attention_norm/scale": "float32[16]",
    "attention_norm/bias": "float32[16]",
    "mlp_in/kernel": "float32[16,32]",
    "mlp_in/bias": "float32[32]",
    "mlp_out/kernel": "float32[32,16]",
    "mlp_out/bias": "float32[16]",
    "mlp_norm/scale": "float32[16]",
    "mlp_norm/bias": "float32[16]",
}
STACKED = {Linen: "layers_{}", Nnx: "layers/{}"}


@both_flavours
@pytest.mark.parametrize("time_major", [False, True])
def test_attention_parameters(flavour, time_major, others_may_promote):
    layer = flavour(**WIDE, normalize_qk=True, time_major=time_major, dtype=jnp.float16, param_dtype=jnp.bfloat16)
    assert described(layer.parameters(X)) == {
        "query/kernel": "bfloat16[16,4,6]",
        "query/bias": "bfloat16[4,6]",
        "key/kernel": "bfloat16[16,2,6]",
        "key/bias": "bfloat16[2,6]",
        "value/kernel": "bfloat16[16,2,3]",
        "value/bias": "bfloat16[2,3]",
        "out/kernel": "bfloat16[4,3,5]",
        "out/bias": "bfloat16[5]",
        "query_ln/scale": "bfloat16[6]",
        "key_ln/scale": "bfloat16[6]",
    }


@both_flavours
@pytest.mark.parametrize(("time_major", "index"), [(False, "int32[2]"), (True, "int32[7]")])
def test_cache(flavour, time_major, index):
    expected = {"cached_key": "float16[2,7,2,6]", "cached_value": "float16[2,7,2,3]", "cache_index": index}
    settings = {"time_major": time_major, "dtype": jnp.float16}
    layer = flavour(**WIDE, **settings)
    cache = layer.empty_cache(X)
    assert described(cache) == expected
    assert described(jax.eval_shape(layer.decode, layer.parameters(X), cache, X)[1]) == expected
    heads = normal(2, 7, 4, 6), normal(2, 7, 2, 6), normal(2, 7, 2, 3)
    assert described(flavour("DotProductAttention", **settings).empty_cache(*heads)) == expected


def test_linens_init_leaves_the_cache_empty():
    heads = normal(2, 7, 2, 4)
    variables = jax.jit(jax_attn.linen.DotProductAttention(decode=True).init)(np.uint32([0, 0]), heads, heads, heads)
    assert [np.asarray(x).any() for x in variables["cache"].values()] == [False] * 3


def test_slot_n_holds_token_n_with_its_key_already_rotated():
    layer = Linen("DotProductAttention", rope_theta=100)
    key, value = normal(2, 7, 2, 4), normal(2, 7, 2, 4, seed=1)
    _, cache = compiled(layer.decode)({}, layer.empty_cache(key, key, value), key, key, value)
    rotated = layers.rotate(key, np.arange(7), [1, 0.1])
    assert_close(cache, {"cached_key": rotated, "cached_value": value, "cache_index": np.array([7, 7])})


@both_flavours
@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_parameters(flavour, norm_first):
    settings = {"mlp_features": 32, "norm_first": norm_first}
    assert described(flavour("TransformerEncoderLayer", **settings).parameters(X)) == ENCODER_LAYER

    stack = {f"{STACKED[flavour].format(n)}/{name}": x for n in range(2) for name, x in ENCODER_LAYER.items()}
    final = {"norm/scale": "float32[16]", "norm/bias": "float32[16]"} if norm_first else {}
    encoder = flavour("TransformerEncoder", num_layers=2, final_norm=norm_first, **settings)
    assert described(encoder.parameters(X)) == stack | final


@both_flavours
def test_encoder_cache(flavour):
    cache = flavour("TransformerEncoder", num_layers=2, mlp_features=32).empty_cache(X)
    each = {"cached_key": "float32[2,7,4,4]", "cached_value": "float32[2,7,4,4]", "cache_index": "int32[2]"}
    assert described(cache) == {
        f"{STACKED[flavour].format(n)}/attention/{name}": x for n in range(2) for name, x in each.items()
    }


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_nnx_modules_hold_nothing_else_but_dropout_streams(rate):
    def others(module):
        return described(nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.Param))))

    def streams(*owners):
        stream = {"rngs/key": "key<fry>[]", "rngs/count": "uint32[]"} if rate else {}
        return {owner + name: x for owner in owners for name, x in stream.items()}

    rotary = {"rope_frequencies": np.ones(2)}
    assert others(Nnx(dropout_rate=rate, value_head_dim=3, **rotary).module) == streams("")
    assert others(Nnx("DotProductAttention", dropout_rate=rate, **rotary).module) == streams("")
    encoder = Nnx("TransformerEncoder", mlp_features=32, num_layers=1, dropout_rate=rate).module
    assert others(encoder) == streams("layers/0/attention/", "layers/0/dropout/")


@pytest.mark.slow
@both_flavours
def test_a_stored_rolling_cache_goes_on_decoding(flavour):
    """Its three slots have been given four tokens, so a window that reaches the first gives NaN."""
    layer = flavour("DotProductAttention", cache_spec=jax_attn.CacheSpec("rolling", slots=3))
    heads, order = normal(1, 5, 2, 4), np.int32([[3, 1, 2]])
    layer.empty_cache(heads, heads, heads)
    cache = {"cached_key": heads[:, order[0]], "cached_value": heads[:, order[0]], "cache_index": np.int32([4])}
    cache |= {"slot_tokens": order, "slot_positions": order, "kept_from": np.int32([1])}

    @jax.jit
    def decode(cache, x, left):
        return layer.decode({}, cache, x, x, x, local_window_size=(left, 0))[0]

    expected = layers.attend(heads, heads, heads, local_window_size=(2, 0))
    assert_close(decode(cache, heads[:, 4:], 2), expected[:, 4:])
    rewound = cache | {"cache_index": np.int32([3])}
    assert_close(decode(rewound, heads[:, 3:4], 2), expected[:, 3:4])
    assert np.isnan(decode(rewound, heads[:, 3:4], 3)).all()


@both_flavours
def test_a_heads_first_cache(flavour):
    def variables(*spec, **sizes):
        layer = flavour(**WIDE, heads_first=True, cache_spec=jax_attn.CacheSpec(*spec, **sizes))
        assert described(layer.parameters(X)) == described(flavour(**WIDE).parameters(X))
        return described(layer.empty_cache(X))

    index = {"cache_index": "int32[2]"}
    assert variables() == index | {"cached_key": "float32[2,2,7,6]", "cached_value": "float32[2,2,7,3]"}
    assert variables("paged", page_size=4) == index | {
        "key_pages": "float32[4,4,2,6]",
        "value_pages": "float32[4,4,2,3]",
    }
    assert variables("rolling", np.int8, slots=5) == index | {
        "cached_key": "int8[2,2,5,6]",
        "cached_value": "int8[2,2,5,3]",
        "key_scales": "float32[2,2,5]",
        "value_scales": "float32[2,2,5]",
        "slot_tokens": "int32[2,5]",
        "slot_positions": "int32[2,5]",
        "kept_from": "int32[2]",
    }


@pytest.mark.parametrize("spec", [jax_attn.CacheSpec(), jax_attn.CacheSpec("rolling", np.int8, slots=9)], ids=str)
def test_kv_cache_holds_the_same_variables_as_a_module(spec):
    layer, heads = Linen("DotProductAttention", cache_spec=spec), normal(2, 7, 2, 4)
    decode = compiled(layer.decode)
    _, expected = decode({}, layer.empty_cache(heads, heads, heads), heads, heads, -heads, local_window_size=(2, 0))
    cache = jax.jit(lambda x: jax_attn.KVCache.create(x.shape, spec=spec).append(x, -x))(heads)
    assert described(cache.variables) == described(expected)
    assert_close(cache.variables, expected, 0)
    assert described(cache.last_chunk) == {"size": "int32[2]", "padding": "int32[2]"}


@both_flavours
def test_parameters_of_the_gate_and_of_layers_with_fewer_projections(flavour):
    settings = WIDE | {"value_head_dim": None, "qk_norm": "rms", "value_norm": True, "key_is_value": True}
    assert described(flavour(**settings, output_gate=True, use_out_bias=False).parameters(X)) == {
        "query/kernel": "float32[16,4,6]",
        "query/bias": "float32[4,6]",
        "key/kernel": "float32[16,2,6]",
        "key/bias": "float32[2,6]",
        "gate/kernel": "float32[16,4,6]",
        "gate/bias": "float32[4,6]",
        "out/kernel": "float32[4,6,5]",
        "query_ln/scale": "float32[6]",
        "key_ln/scale": "float32[6]",
    }
    owner = Linen(**WIDE)
    _, shared = jax.eval_shape(lambda: owner(owner.parameters(X), X, return_kv=True))
    reader = flavour(**WIDE, use_shared_kv=True, qk_norm="rms", output_gate=True, use_bias=False, use_out_bias=True)
    assert described(reader.parameters(X, shared_kv=layers.zeros(shared))) == {
        "query/kernel": "float32[16,4,6]",
        "gate/kernel": "float32[16,4,3]",
        "out/kernel": "float32[4,3,5]",
        "out/bias": "float32[5]",
        "query_ln/scale": "float32[6]",
    }


@both_flavours
def test_latent_attention_parameters(flavour):
    common = {
        "kv_down/kernel": "float32[16,16]",
        "kv_ln/scale": "float32[12]",
        "key_up/kernel": "float32[12,4,3]",
        "value_up/kernel": "float32[12,4,5]",
    }
    layer = flavour("LatentAttention", **plain_layers.LATENT)
    assert described(layer.parameters(X)) == common | {
        "query/kernel": "float32[16,4,7]",
        "out/kernel": "float32[4,5,16]",
    }
    settings = {"q_lora_rank": 6, "use_bias": True, "output_gate": True, "out_features": 9}
    assert described(flavour("LatentAttention", **plain_layers.LATENT, **settings).parameters(X)) == common | {
        "query_down/kernel": "float32[16,6]",
        "query_down/bias": "float32[6]",
        "query_ln/scale": "float32[6]",
        "query_up/kernel": "float32[6,4,7]",
        "kv_down/bias": "float32[16]",
        "gate/kernel": "float32[16,4,5]",
        "out/kernel": "float32[4,5,9]",
        "out/bias": "float32[9]",
    }


@both_flavours
def test_a_latent_cache(flavour):
    def variables(*spec, **sizes):
        layer = flavour("LatentAttention", **plain_layers.LATENT, cache_spec=jax_attn.CacheSpec(*spec, **sizes))
        found = described(layer.empty_cache(X))
        own = jax_attn.KVCache.create((2, 7, 1, 16), spec=jax_attn.CacheSpec(*spec, **sizes, latent_dim=12))
        assert described(own.variables) == found and found.pop("cache_index") == "int32[2]"
        return found

    assert variables() == {"cached_key": "float32[2,7,1,16]"}
    assert variables("dense", np.int8) == {"cached_key": "int8[2,7,1,16]", "key_scales": "float32[2,7,1]"}
    assert variables("paged", np.int8, page_size=4) == {"key_pages": "int8[4,4,1,16]", "key_scales": "float32[4,4,1]"}


def test_a_latent_slot_holds_the_normalised_latent_and_then_the_rotated_key():
    layer = Linen("LatentAttention", **plain_layers.LATENT)
    parameters = layer.parameters(X)
    _, cache = jax.jit(layer.decode)(parameters, layer.empty_cache(X), X)
    assert_close(cache["cached_key"], jax.jit(plain_layers.latent_key)(parameters, X))

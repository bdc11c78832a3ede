"""The modules with batch and heads sharded, from training to decoding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import jax_attn
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, compiled, normal

pytestmark = pytest.mark.interface

X = normal(4, 6, FEATURES)
LENGTHS = np.array([6, 2, 5, 3], np.int32)
BY_HEADS = jax.P("data", None, "model", None)
both_kinds = pytest.mark.parametrize(
    "kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.sweep)], ids=str
)


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind), devices=jax.devices("cpu")[:4])


def sharded(mesh, parameters):
    """Tensor parallelism: heads and the MLP's hidden features are split."""

    def place(path, x):
        owner, name = (key.key for key in path[-2:])
        if owner in ("query", "key", "value", "mlp_in"):
            spec = jax.P(None, "model") if name == "kernel" else jax.P("model")
        else:
            spec = jax.P("model") if name == "kernel" else jax.P()
        return jax.device_put(x, NamedSharding(mesh, spec))

    return jax.tree.map_with_path(place, parameters)


def run_without_gathering(mesh, function, *arguments):
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*arguments).compile()
        assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
        return program(*arguments)


@pytest.mark.sweep
@both_flavours
@both_kinds
def test_an_encoder_layer_trains_without_gathering(flavour, kind):
    attention = {"num_kv_heads": 2, "rope_theta": 100}
    layer, mesh = flavour("TransformerEncoderLayer", mlp_features=8, attention_kwargs=attention), make_mesh(kind)
    parameters = layer.parameters(X)

    @jax.value_and_grad
    def loss(parameters, x, lengths):
        return (layer(parameters, x, is_causal=True, key_value_seq_lengths=lengths) * x).mean()

    batch = jax.device_put((X, LENGTHS), NamedSharding(mesh, jax.P("data")))
    got = run_without_gathering(mesh, loss, sharded(mesh, parameters), *batch)
    assert_close(got, jax.jit(loss)(parameters, X, LENGTHS))


@both_kinds
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.sweep)])
def test_a_sharded_cache_stays_where_it_is(kind, dtype):
    layer, mesh = Nnx(num_kv_heads=2, rope_theta=100, dtype=dtype), make_mesh(kind)
    parameters = layer.parameters()

    def prefill(parameters, cache, x, lengths):
        return layer.decode(parameters, cache, x, query_seq_lengths=lengths)

    expected = jax.jit(prefill)(parameters, layer.empty_cache(normal(4, 9, FEATURES)), X, LENGTHS)
    layer.module.init_cache((4, 9, FEATURES), sharding=NamedSharding(mesh, BY_HEADS))
    cache = nnx.to_pure_dict(nnx.state(layer.module, nnx.Cache))
    batch = jax.device_put((X, LENGTHS), NamedSharding(mesh, jax.P("data")))
    got = run_without_gathering(mesh, prefill, sharded(mesh, parameters), cache, *batch)
    assert_close(got, expected, 1e-5 if dtype == "float32" else 2e-2)
    for name, x in got[1].items():
        assert x.sharding.is_equivalent_to(cache[name].sharding, x.ndim), name
    assert cache["cached_key"].addressable_shards[0].data.shape == (2, 9, 1, 4)


@pytest.mark.sweep
@pytest.mark.parametrize("cache_from", ["init", "one device"])
def test_linen_decodes_in_a_scan_on_an_explicit_mesh(cache_from):
    layer, mesh = Linen(), make_mesh(AxisType.Explicit)
    parameters, empty = layer.parameters(X), jax.device_get(layer.empty_cache(X))

    def decode(parameters, x):
        def step(cache, token):
            return layer.decode(parameters, cache, token)[::-1]

        cache = layer.decode(parameters, {}, x)[1] if cache_from == "init" else empty
        return jax.lax.scan(step, cache, x.swapaxes(0, 1)[:, :, None])[1][:, :, 0].swapaxes(0, 1)

    with jax.set_mesh(mesh):
        got = jax.jit(decode)(sharded(mesh, parameters), jax.device_put(X, jax.P("data")))
    assert_close(got, compiled(layer)(parameters, X, is_causal=True))


def test_sharding_metadata_reaches_every_parameter():
    split = nn.with_partitioning(nn.initializers.ones, (None, "model", None))
    model = jax_attn.linen.MultiHeadAttention(HEADS, value_head_dim=3, kernel_init=split)
    specs = nn.get_partition_spec(jax.eval_shape(model.init, jax.random.key(0), X))["params"]
    assert specs["value"]["kernel"] == jax.P(None, "model", None)

    metadata = {
        "kernel_metadata": {"out_sharding": (None, "model", None)},
        "out_kernel_metadata": {"out_sharding": ("model", None, None)},
        "kernel_init": lambda key, shape, dtype: jnp.ones(shape, dtype),
    }
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        layer = jax_attn.nnx.MultiHeadAttention(HEADS, FEATURES, value_head_dim=3, rngs=nnx.Rngs(0), **metadata)
    shards = [part.kernel[...].addressable_shards[0].data.shape for part in (layer.query, layer.value, layer.out)]
    assert shards == [(16, 2, 4), (16, 2, 3), (2, 3, 16)]


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("cache_kind", ["rolling", "cross"])
def test_a_sharded_cache_keeps_the_padding_of_a_mask(kind, cache_kind):
    spec = jax_attn.CacheSpec(cache_kind, jnp.bfloat16, slots=8 if cache_kind == "rolling" else None)
    layer, mesh = Nnx(cache_spec=spec), make_mesh(kind)
    parameters, window = layer.parameters(), {"local_window_size": (2, 0)} if cache_kind == "rolling" else {}

    def prompt_and_step(parameters, cache, x, lengths):
        is_token = jnp.arange(6)[None] < lengths[:, None]
        mask = is_token[:, None, :, None] & is_token[:, None, None]
        _, cache = layer.decode(parameters, cache, x, x, mask=mask, query_seq_lengths=lengths + 1, **window)
        return layer.decode(parameters, cache, x[:, :1], **window)

    expected = jax.jit(prompt_and_step)(parameters, layer.empty_cache(X), X, LENGTHS)
    layer.module.init_cache(X.shape, sharding=NamedSharding(mesh, BY_HEADS))
    cache = nnx.to_pure_dict(nnx.state(layer.module, nnx.Cache))
    batch = jax.device_put((X, LENGTHS), NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        output, _ = jax.jit(prompt_and_step)(sharded(mesh, parameters), cache, *batch)
    assert_close(output, expected[0], 2e-2)

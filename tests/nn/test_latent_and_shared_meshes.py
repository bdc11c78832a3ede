"""`LatentAttention`, shared keys, the gate and RoPE coordinates on meshes, against the same layers on one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import jax_attn
from jax_attn import CacheSpec
from jax_attn._nn import latent_decoding
from support.layers import FEATURES, Linen, Nnx, assert_close, normal
from support.plain_layers import LATENT

pytestmark = [pytest.mark.interface, pytest.mark.slow]

X, COORDINATES, LENGTHS = normal(2, 8, FEATURES), 5 * normal(2, 8, 2), np.int32([8, 5])
SETTINGS = {"is_causal": True, "output_gate": True, "rope_theta": 100, "rope_axes": (1, 0)}
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


@pytest.fixture(autouse=True)
def short_chunks_are_expanded(monkeypatch):
    """With these sizes, from 7 tokens on."""
    monkeypatch.setattr(latent_decoding, "_PROJECTION_COST", 1)


def make_mesh(kind):
    return jax.make_mesh((2, 2, 2), ("data", "model", "context"), axis_types=(kind,) * 3)


def sharded(parameters, features=None):
    """Tensor parallelism over the heads. `features` is the mesh axis for FSDP."""

    def place(path, x):
        spec = jax.P("model", None, features) if path[-2].key == "out" else jax.P(features, "model")
        return jax.device_put(x, spec if x.ndim == 3 else jax.P())

    return jax.tree.map_with_path(place, parameters)


def latent_model(flavour, **settings):
    layer = flavour("LatentAttention", **LATENT, q_lora_rank=6, **SETTINGS, **settings)
    return layer, layer.parameters(X)


def sharing_model(flavour, batch_invariant=False, **settings):
    settings |= SETTINGS | {"use_bias": False, "batch_invariant": batch_invariant}
    owner = flavour(num_kv_heads=2, key_is_value=True, value_norm=True, **settings)
    reader = flavour(use_shared_kv=True, **settings)

    def model(parameters, x, **options):
        y, shared = owner(parameters, x, return_kv=True, **options)
        return reader({name: parameters[name] for name in ("query", "gate", "out")}, y, shared_kv=shared, **options)

    return model, owner.parameters(X)


@pytest.mark.parametrize(
    ("make", "flavour", "kind", "method", "settings"),
    [
        (latent_model, Nnx, EXPLICIT, "zigzag", {}),
        (sharing_model, Linen, EXPLICIT, "ulysses", {}),
        sweep(latent_model, Linen, AUTO, "ulysses", {"batch_invariant": True}),
        sweep(latent_model, Linen, EXPLICIT, "ring", {"batch_invariant": True, "heads_first": True}),
        sweep(latent_model, Nnx, AUTO, None, {}),
        sweep(latent_model, Nnx, EXPLICIT, None, {"batch_invariant": True}),
        sweep(sharing_model, Nnx, AUTO, "zigzag", {}),
    ],
)
def test_training(make, flavour, kind, method, settings):
    def gradients(model, parameters, x, coordinates):
        return jax.value_and_grad(lambda p: jnp.sin(model(p, x, input_positions=coordinates)).sum())(parameters)

    model, parameters = make(flavour, **settings)
    expected = jax.jit(functools.partial(gradients, model))(parameters, X, COORDINATES)
    with jax.set_mesh(make_mesh(kind)):
        model, _ = make(flavour, **settings, context_parallel=method, context_axis=method and "context")
        inputs = jax.device_put((X, COORDINATES), jax.P("data", method and "context"))
        got = jax.jit(functools.partial(gradients, model))(sharded(parameters), *inputs)
    for pair in zip(got, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("kind", "spec", "features"),
    [
        (EXPLICIT, CacheSpec(), None),
        sweep(AUTO, CacheSpec(), None),
        sweep(EXPLICIT, CacheSpec(dtype=np.int8), "context"),
        sweep(EXPLICIT, CacheSpec("paged", page_size=5), None),
    ],
    ids=str,
)
def test_a_latent_cache_stays_where_it_is(kind, spec, features):
    layer, parameters = latent_model(Nnx, cache_spec=spec)
    where = {"page_table": np.arange(8).reshape(2, 4)} if spec.kind == "paged" else {}

    def prefill_and_step(parameters, cache, x, lengths):
        cache = cache | {"cache_index": cache["cache_index"] + 3}  # So that the prefill reads two blocks.
        first, cache = layer.decode(parameters, cache, x, query_seq_lengths=lengths, **where)
        return first, *layer.decode(parameters, cache, x[:, :1], **where)

    expected = jax.jit(prefill_and_step)(parameters, layer.empty_cache(normal(2, 20, FEATURES)), X, LENGTHS)
    with jax.set_mesh(mesh := make_mesh(kind)):
        layer.module.init_cache((2, 20, FEATURES), sharding=NamedSharding(mesh, jax.P(None if where else "data")))
        cache = nnx.to_pure_dict(nnx.state(layer.module, nnx.Cache))
        arguments = sharded(parameters, features), cache, *jax.device_put((X, LENGTHS), jax.P("data"))
        program = jax.jit(prefill_and_step).lower(*arguments).compile()
        got = program(*arguments)
    assert where or features or not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    assert_close(got[:2], expected[:2])
    for name, x in got[2].items():
        assert where or x.sharding.is_equivalent_to(cache[name].sharding, x.ndim), name


@pytest.mark.sweep
@pytest.mark.parametrize("transformation", ["shard_map", "vmap", "export"])
def test_a_latent_prefill_under(transformation):
    layer, parameters = latent_model(Linen)

    def prefill(x, lengths):
        cache = layer.decode(parameters, {}, jnp.concatenate([x, x], axis=-2))[1]
        cache["cache_index"] += lengths
        return layer.decode(parameters, cache, x)[0]

    expected = jax.jit(prefill)(X, LENGTHS)
    if transformation == "vmap":
        got = jax.jit(jax.vmap(prefill))(X, LENGTHS)
    elif transformation == "export":
        shapes = jax.export.symbolic_args_specs((X, LENGTHS), ("b, t, _", "b"))
        checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in custom_calls(prefill)]
        got = jax.export.export(jax.jit(prefill), disabled_checks=checks)(*shapes).call(X, LENGTHS)
    else:
        split = jax.shard_map(prefill, mesh=make_mesh(AUTO), in_specs=jax.P("data"), out_specs=jax.P("data"))
        got = jax.jit(split)(X, LENGTHS)
    assert_close(got, expected)


def custom_calls(function):
    return set(re.findall(r"custom_call @(\w+)", jax.jit(function).lower(X, LENGTHS).as_text()))


@pytest.mark.sweep
@pytest.mark.parametrize("make", [latent_model, sharing_model])
def test_a_ring_inside_shard_map(make):
    ring = functools.partial(jax_attn.ring_attention, axis_name="context")
    model, parameters = make(Nnx, batch_invariant=make is latent_model)
    split, _ = make(Nnx, batch_invariant=make is latent_model, attention_fn=ring)
    tokens = jax.P(None, "context")
    run = jax.shard_map(split, mesh=make_mesh(AUTO), in_specs=(jax.P(), tokens), out_specs=tokens)
    assert_close(jax.jit(run)(parameters, X), jax.jit(model)(parameters, X))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [EXPLICIT, AUTO], ids=str)
def test_a_shared_cache_is_read_where_it_is(kind):
    settings = SETTINGS | {"local_window_size": (3, 0), "use_bias": False}
    owner = Nnx(num_kv_heads=2, cache_spec=CacheSpec("rolling", slots=12), **settings)
    reader, parameters = Nnx(use_shared_kv=True, **settings), owner.parameters()

    def prefill(parameters, cache, x, lengths):
        (y, shared), _ = owner.decode(parameters, cache, x, query_seq_lengths=lengths, return_kv=True)
        return reader({name: parameters[name] for name in ("query", "gate", "out")}, y, shared_kv=shared)

    expected = jax.jit(prefill)(parameters, owner.empty_cache(X), X, LENGTHS)
    with jax.set_mesh(mesh := make_mesh(kind)):
        owner.module.init_cache(X.shape, sharding=NamedSharding(mesh, jax.P("data", None, "model")))
        cache = nnx.to_pure_dict(nnx.state(owner.module, nnx.Cache))
        got = jax.jit(prefill)(sharded(parameters), cache, *jax.device_put((X, LENGTHS), jax.P("data")))
    assert_close(got, expected)

"""Quantised, rolling, paged, stacked and cross caches, against the full pass in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from jax_attn import CacheSpec
from support import layers
from support.generation import FREQUENCIES, PLACED, SETTINGS, UNEVEN, X, full_pass, generate
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, described, normal

slow, sweep = pytest.mark.slow, pytest.mark.sweep
TABLE = np.random.default_rng(0).permutation(12).reshape(3, 4)
# Each with the options of its calls, and its tolerance.
CACHES = {
    "int8": (CacheSpec(dtype=np.int8), {}, 1e-2),
    "float8": (CacheSpec(dtype=jnp.float8_e4m3fn), {}, 6e-2),
    "rolling": (CacheSpec("rolling", slots=7), {}, 1e-5),
    "rolling int8": (CacheSpec("rolling", np.int8, slots=7), {}, 1e-2),
    "paged": (CacheSpec("paged", page_size=3), {"page_table": TABLE}, 1e-5),
    "paged bfloat16": (CacheSpec("paged", jnp.bfloat16, page_size=3), {"page_table": TABLE}, 2e-2),
    "paged int8": (CacheSpec("paged", np.int8, slots=36, page_size=3), {"page_table": TABLE}, 1e-2),
}
QUICK = [("rolling", Linen, False), ("paged int8", Nnx, True)]


@pytest.mark.parametrize(
    ("name", "flavour", "time_major"),
    [
        case if case in QUICK else pytest.param(*case, marks=sweep)
        for case in ((name, flavour, turned) for name in CACHES for flavour in (Linen, Nnx) for turned in (False, True))
    ],
)
def test_uneven_chunks_and_steps_equal_the_full_pass(name, flavour, time_major):
    spec, options, tolerance = CACHES[name]
    layer = flavour(time_major=time_major, cache_spec=spec, **SETTINGS)
    parameters = layer.parameters(X)
    outputs, cache = generate(layer, parameters, X, UNEVEN, time_major=time_major, **PLACED, **options)
    assert_close(outputs, full_pass(parameters, UNEVEN, **PLACED), tolerance)
    assert cache["cache_index"].tolist() == [10, 10, 6]


@both_flavours
def test_the_stored_formats(flavour):
    def variables(*arguments, **keywords):
        return described(flavour(cache_spec=CacheSpec(*arguments, **keywords), **SETTINGS).empty_cache(X))

    index, dense = {"cache_index": "int32[3]"}, {"cached_key": "float32[3,10,2,4]", "cached_value": "float32[3,10,2,3]"}
    assert variables() == index | dense
    assert variables("paged", page_size=4) == index | {
        "key_pages": "float32[9,4,2,4]",
        "value_pages": "float32[9,4,2,3]",
    }
    assert variables("rolling", np.int8, slots=6) == index | {
        "cached_key": "int8[3,6,2,4]",
        "cached_value": "int8[3,6,2,3]",
        "key_scales": "float32[3,6,2]",
        "value_scales": "float32[3,6,2]",
        "slot_tokens": "int32[3,6]",
        "slot_positions": "int32[3,6]",
        "kept_from": "int32[3]",
    }


def test_what_the_slots_hold():
    """A later release must read these very numbers."""
    layer = Nnx("DotProductAttention", cache_spec=CacheSpec("rolling", np.int8, slots=3))
    keys = np.float32([[n + 1, -(n + 1) / 4] for n in range(4)]).reshape(1, 4, 1, 2)
    cache = layer.empty_cache(keys, keys)
    for chunk in np.split(keys, 2, axis=1):
        _, cache = jax.jit(functools.partial(layer.decode, local_window_size=(1, 0)))({}, cache, chunk, chunk, chunk)
    assert cache["cached_key"].squeeze().tolist() == [[127, -32]] * 3
    np.testing.assert_allclose(cache["key_scales"].squeeze(), np.array([4, 2, 3]) / 127, rtol=1e-6)
    assert cache["slot_tokens"].tolist() == cache["slot_positions"].tolist() == [[3, 1, 2]]
    assert (cache["cache_index"].tolist(), cache["kept_from"].tolist()) == ([4], [1])


@slow
def test_a_rolling_cache_that_has_lost_a_key_gives_nan_and_its_row_can_be_used_again():
    layer, schedule = Nnx(cache_spec=CacheSpec("rolling", slots=5), **SETTINGS), [(4, 2, 4), (3, 2, 2)]
    parameters = layer.parameters(X)
    outputs, cache = generate(layer, parameters, X, schedule, **PLACED)
    expected = full_pass(parameters, schedule, **PLACED)
    assert np.isnan(outputs[0, 4:7]).all()
    assert_close((outputs[0, :4], outputs[1:]), (expected[0, :4], expected[1:]))

    cache["cache_index"] *= 0
    schedule = [(2, 2, 2)] * 5
    assert_close(
        generate(layer, parameters, X, schedule, cache=cache, **PLACED)[0], full_pass(parameters, schedule, **PLACED)
    )


@pytest.mark.parametrize("kind", ["rolling", "dense"])
@slow
def test_tree_decoding_under_a_window(kind):
    """Seven tokens, then a tree of drafts, and then, once those are taken back, one of its branches."""
    layer = Nnx(cache_spec=CacheSpec(kind, slots=7 if kind == "rolling" else 11), **SETTINGS)
    parameters, drafts = layer.parameters(X), normal(3, 4, FEATURES, seed=1)
    _, cache = generate(layer, parameters, X, [(4, 4, 4), (3, 3, 3)], **PLACED)
    branches = [[0], [1], [0, 2], [0, 2, 3]]
    mask = np.array([[draft in branch for draft in range(4)] for branch in branches])
    places = {"query_positions": 6 + np.array([len(branch) for branch in branches])}
    if kind == "dense":
        places["key_value_positions"] = np.concatenate([np.arange(7), places["query_positions"]])
        mask = np.pad(mask, ((0, 0), (7, 0)), constant_values=True)
    decode = jax.jit(functools.partial(layer.decode, parameters, **PLACED))
    outputs, cache = decode(cache, drafts, mask=mask, **places)

    def last_of(branch):
        tokens = np.concatenate([X[:, :7], drafts[:, branch]], axis=1)
        return layers.multi_head(parameters, tokens, FREQUENCIES, is_causal=True, **PLACED)[:, -1]

    assert_close(outputs, np.stack([last_of(branch) for branch in branches], axis=1))
    outputs, _ = decode(cache | {"cache_index": cache["cache_index"] - 4}, drafts[:, :1])
    assert_close(outputs[:, 0], last_of([0]))


class LinenBlock(nn.Module):
    spec: CacheSpec

    @nn.compact
    def __call__(self, x, number, options):
        attention = jax_attn.linen.MultiHeadAttention(HEADS, decode=True, cache_spec=self.spec, name="a", **SETTINGS)
        return x + attention(x, cache_layer=number, local_window_size=(3, 0), **options), None


def scanned(flavour, spec, capacity):
    """The stacked parameters and caches of three layers, and their decoding step."""
    layer = flavour(cache_spec=spec, **SETTINGS)
    one = layer.parameters(X), layer.empty_cache(np.zeros((3, capacity, FEATURES), np.float32))
    parameters, cache = jax.tree.map(lambda x: jnp.stack([x] * 3), one)
    parameters = layers.randomised(parameters)

    def in_linen(cache, x, **options):
        stack = nn.scan(
            LinenBlock, variable_axes={"params": 0}, variable_carry="cache", split_rngs={}, in_axes=(0, nn.broadcast)
        )
        variables = {"params": {"a": parameters}, "cache": {"a": cache}}
        (x, _), changed = stack(spec).apply(variables, x, jnp.arange(3), options, mutable=["cache"])
        return x, changed["cache"]["a"]

    def in_nnx(cache, x, **options):
        @nnx.scan(in_axes=(nnx.Carry, nnx.StateAxes({nnx.Param: 0, nnx.Cache: nnx.Carry}), 0), out_axes=nnx.Carry)
        def stack(x, layer, number):
            return x + layer(x, decode=True, cache_layer=number, local_window_size=(3, 0), **options)

        module = layer.holding(parameters, cache)
        return stack(x, module, jnp.arange(3)), nnx.to_pure_dict(nnx.state(module, nnx.Cache))

    return parameters, cache, jax.jit(in_linen if flavour is Linen else in_nnx, donate_argnums=0)


@pytest.mark.parametrize("name", ["dense", *(pytest.param(name, marks=sweep) for name in CACHES)])
@both_flavours
@slow
def test_a_scan_over_layers_is_right_and_copies_no_cache(flavour, name):
    spec, options, tolerance = CACHES.get(name, (CacheSpec(), {}, 1e-5))
    parameters, cache, step = scanned(flavour, spec, 10)
    outputs, expected = [], X[:, :9].astype(float)
    for chunk in np.split(X[:, :9], 3, axis=1):
        output, cache = step(cache, chunk, **options)
        outputs.append(output)
    for own in (jax.tree.map(lambda x, at=at: x[at], parameters) for at in range(3)):
        expected = expected + layers.multi_head(own, expected, FREQUENCIES, is_causal=True, local_window_size=(3, 0))
    assert_close(np.concatenate(outputs, axis=1), expected, 3 * tolerance)

    if spec.slots is None:
        _, cache, step = scanned(flavour, spec, 2**15)
        temporaries = step.lower(cache, X[:, :1], **options).compile().memory_analysis().temp_size_in_bytes
        assert temporaries < min(x.nbytes for x in cache.values() if x.ndim > 2) / 30


@pytest.mark.parametrize("dtype", [None, pytest.param(np.int8, marks=sweep)])
@both_flavours
def test_a_cross_cache_is_projected_once(flavour, dtype):
    layer, encoded, lengths = (
        flavour(cache_spec=CacheSpec("cross", dtype)),
        normal(3, 20, FEATURES, seed=1),
        np.array([20, 7, 0]),
    )
    parameters = layer.parameters(X, encoded)
    expected = jax.jit(layer)(parameters, X, encoded, key_value_seq_lengths=lengths)
    decode, empty = jax.jit(layer.decode), layer.empty_cache(*[encoded] * (2 if flavour is Linen else 1))
    first, cache = decode(parameters, empty, X[:, :4], encoded, key_value_seq_lengths=lengths)
    spoiled = parameters | {name: jax.tree.map(lambda x: x * np.nan, parameters[name]) for name in ("key", "value")}
    second, _ = decode(spoiled, cache, X[:, 4:])
    assert_close(np.concatenate([first, second], axis=1), expected, 1e-2 if dtype else 1e-5)
    assert np.isnan(decode(parameters, empty, X[:, 4:])[0]).all()


@pytest.mark.parametrize(
    ("settings", "options"),
    [({"rope_theta": 1e4}, {"query_offset": 4}), ({"attention_fn": nn.dot_product_attention}, {})],
)
@slow
@pytest.mark.usefixtures("others_may_promote")
def test_a_cross_cache_with_positions_or_a_function_of_ones_own(settings, options):
    layer, encoded = Nnx(cache_spec=CacheSpec("cross", slots=9), **settings), normal(3, 6, FEATURES, seed=1)
    parameters = layer.parameters(X, encoded)
    _, cache = jax.jit(layer.decode)(parameters, layer.empty_cache(encoded), X[:, :4], encoded)
    output, _ = jax.jit(layer.decode)(parameters, cache, X[:, 4:], **options)
    assert_close(output, jax.jit(layer)(parameters, X, encoded)[:, 4:])


@pytest.mark.parametrize("name", ["dense", "rolling int8"])
def test_linen_makes_its_cache_where_its_input_is(name):
    layer = jax_attn.linen.DotProductAttention(decode=True, cache_spec=CACHES.get(name, [None])[0])
    attend, x = functools.partial(layer.apply, mutable=["cache"], **PLACED), normal(2, 4, HEADS, 4)

    def generate(x):
        def step(cache, token):
            return attend(cache, token, token, token)[::-1]

        return jax.lax.scan(step, attend({}, x, x, x)[1], x.swapaxes(0, 1)[:, :, None])[1]

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(generate, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P(None, "data"))
    assert jax.eval_shape(mapped, x).shape == (4, 2, 1, HEADS, 4)
    placed = [jax.device_put(x, jax.devices()[1])] * 3
    assert {device.id for x in jax.tree.leaves(attend({}, *placed)[1]) for device in x.devices()} == {1}


def test_a_subclass_keeps_its_own_attributes():
    layer = jax_attn.nnx.MultiHeadAttention(HEADS, FEATURES, decode=True, rngs=nnx.Rngs(0))
    layer.key_scales = nnx.Param(jnp.ones(2))
    layer.init_cache(X.shape)
    assert nnx.eval_shape(lambda layer: layer(X), layer).shape == X.shape and isinstance(layer.key_scales, nnx.Param)


@pytest.mark.parametrize("spec", [CacheSpec(dtype=jnp.bfloat16), CacheSpec(slots=100)])
def test_a_cache_of_another_spec_is_refused(spec):
    layer = Linen(cache_spec=spec)
    with pytest.raises(ValueError, match="Initialise it to match"):
        jax.eval_shape(lambda: layer.decode(layer.parameters(X), Linen().empty_cache(X), X[:, :3]))


ROLLING = {"cache_spec": CacheSpec("rolling", slots=3)}


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"cache_spec": CacheSpec("paged")}, {}, "needs a `page_table`"),
        ({}, {"page_table": TABLE}, "no other `cache_spec` takes one"),
        ({"cache_spec": CacheSpec("rolling", slots=4)}, {}, "needs a `local_window_size`"),
        ({"cache_spec": CacheSpec("rolling", slots=2)}, PLACED, "2 slots, and this call has 3"),
        (ROLLING, {"mask": np.eye(3, dtype=bool)}, "could be of either"),
        (ROLLING, {"key_value_positions": np.arange(3)}, "needs `query_positions`"),
        (ROLLING, {"query_positions": np.arange(3), "query_offset": 1}, "Leave `query_offset` out"),
        ({"cache_spec": CacheSpec("cross"), "rope_theta": 1e4}, {}, "Pass `query_offset`"),
        ({"cache_spec": CacheSpec("cross")}, {"alibi_slopes": np.ones(HEADS)}, "Pass `query_offset`"),
        ({"cache_spec": CacheSpec("cross")}, {"causal_alignment": "bottom_right"}, "cannot apply"),
        ({}, {"cache_layer": 3}, "`cache_layer` is 3"),
        ({}, {"cache_layer": 0}, "cannot take new ones"),
        (
            {"cache_spec": CacheSpec(dtype=np.int8), "attention_fn": nn.dot_product_attention},
            {},
            "`attention_fn` cannot be",
        ),
        ({"cache_spec": CacheSpec(dtype=np.int8)}, {"sow_weights": True}, "`sow_weights`"),
        ({"cache_spec": CacheSpec("cross")}, {"key_value_seq_lengths": 2}, "its own lengths"),
    ],
)
def test_errors(settings, options, message):
    layer = Nnx(**settings)
    parameters, cache = layer.parameters(X), layer.empty_cache(X)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        jax.eval_shape(lambda: layer.decode(parameters, cache, X[:, :3], **options))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "ring"}, "`kind` must be one of"),
        ({"kind": "rolling"}, "needs `slots`"),
        ({"slots": 0}, "`slots` must be at least 1"),
        ({"page_size": 4}, "is for `kind='paged'`"),
        ({"dtype": np.int16}, "cannot be int16"),
    ],
)
def test_a_bad_spec(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CacheSpec(**arguments)

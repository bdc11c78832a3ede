"""Layers that split their sequence, against the same layer on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import NamedSharding, P

import jax_attn
from support.layers import FEATURES, Linen, Nnx, assert_close, both_flavours, normal
from support.meshes import AUTO, EXPLICIT, Program, make_mesh, sweep

slow = pytest.mark.slow
METHODS = ("ring", "zigzag", "ulysses")
X, TABLE = normal(2, 32, FEATURES), jnp.asarray(normal(4, 9))
LENGTHS, DOCUMENTS = np.array([32, 21]), np.arange(64).reshape(2, 32) // 11
SETTINGS = {"rope_theta": 100.0, "num_kv_heads": 2, "dropout_rate": 0.2, "broadcast_dropout": False}


def relative(score, batch, head, query, key):
    return score + TABLE[head, (key - query).clip(-4, 4) + 4] * (1 + batch).astype(score.dtype)


OPTIONS = {
    "documents": {"is_causal": True, "local_window_size": (9, 0), "query_seq_lengths": LENGTHS},
    "functions": {"score_mod": relative, "mask_mod": lambda b, h, q, k: (k <= q) | (k < 3 + h), "sinks": TABLE[:, 0]},
    "statistics": {"alibi_slopes": TABLE[:, 1] ** 2, "return_residual": True, "return_max_logit": True},
    "dense": {"mask": normal(2, 1, 32, 32) < 1, "bias": normal(4, 32, 32)},
}


def both_passes(layer, options, parameters, x, documents):
    def attend(parameters, x):
        rest = {"query_segment_ids": documents, "key_value_seq_lengths": LENGTHS, "deterministic": False}
        return layer(parameters, x, key=jax.random.key(1), **options | rest)

    results, pull_back = jax.vjp(attend, parameters, x)
    return results, pull_back(jax.tree.map(jnp.cos, results))


def by_heads(path, x):
    return P() if "out" in str(path) and x.ndim == 1 else P(*[None] * (x.ndim - 2) * ("out" not in str(path)), "model")


QUICK = [("zigzag", AUTO, Linen, "documents"), ("ulysses", EXPLICIT, Nnx, "functions")]
CASES = [
    (method, kind, flavour, name)
    for method in METHODS
    for kind, flavour in ((AUTO, Linen), (EXPLICIT, Nnx))
    for name in OPTIONS
    if name != "dense" or method == "ulysses"
]


@pytest.mark.parametrize(
    ("method", "kind", "flavour", "name"),
    [pytest.param(*case, marks=slow if case in QUICK else sweep) for case in CASES],
)
@pytest.mark.parametrize("shape", [(2, 2, 2), pytest.param((2, 4, 1), marks=sweep)], ids=str)
def test_it_gives_what_one_device_does_and_gathers_nothing(method, kind, flavour, name, shape):
    time_major = shape[1] == 4
    settings = SETTINGS | {"time_major": time_major}
    if (method, kind, shape[2]) == ("ulysses", AUTO, 2):
        settings["num_kv_heads"] = 4  # The layer cannot see that they are split already.
    whole, split = flavour(**settings), flavour(context_parallel=method, context_axis="context", **settings)
    tokens, spec = (
        ((X.swapaxes(0, 1), DOCUMENTS.T), P("context", "data"))
        if time_major
        else ((X, DOCUMENTS), P("data", "context"))
    )
    parameters = whole.parameters(tokens[0])
    expected = jax.jit(functools.partial(both_passes, whole, OPTIONS[name]))(parameters, *tokens)

    with jax.set_mesh(make_mesh(kind, **dict(zip(("data", "context", "model"), shape, strict=True)))):
        placed = jax.device_put(parameters, jax.tree.map_with_path(by_heads, parameters)), *jax.device_put(tokens, spec)
        compiled = jax.jit(functools.partial(both_passes, split, OPTIONS[name])).lower(*placed).compile()
        got = compiled(*placed)
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(*(jax.tree.map(lambda x: np.nan_to_num(x, neginf=0), each) for each in (ours, theirs)))
    collectives = Program(compiled.as_text()).collectives
    assert "all-gather" not in collectives
    assert "collective-permute" in collectives


@both_flavours
@slow
def test_an_encoder_splits_an_input_that_arrives_whole(flavour):
    sizes = {"mlp_features": 8, "num_layers": 2, "attention_kwargs": {"rope_theta": 100.0}}
    whole = flavour("TransformerEncoder", **sizes)
    split = flavour("TransformerEncoder", context_parallel="zigzag", context_axis=("a", "b"), **sizes)
    parameters = split.parameters(X[:, :1])  # With no mesh, and a length that none could split.
    expected = jax.jit(functools.partial(whole, is_causal=True))(parameters, X)
    with jax.set_mesh(make_mesh(EXPLICIT if flavour is Linen else AUTO, a=2, b=2)):
        got = jax.jit(functools.partial(split, is_causal=True))(parameters, X)
    assert_close(got, expected)
    assert got.sharding.shard_shape(got.shape) == (2, 8, FEATURES)


def inside_shard_map(layer, **options):
    apply = functools.partial(layer, layer.parameters(X), is_causal=True, **options)
    return jax.shard_map(apply, mesh=make_mesh(AUTO, ring=4), in_specs=P(None, "ring"), out_specs=P(None, "ring"))


@pytest.mark.parametrize(("flavour", "zigzag"), [(Nnx, True), pytest.param(Linen, False, marks=sweep)])
@slow
def test_a_rotary_layer_around_a_ring_knows_its_positions(flavour, zigzag):
    ring = functools.partial(jax_attn.ring_attention, axis_name="ring", zigzag=zigzag)
    order = jax_attn.to_zigzag(np.arange(32), 4, axis=0) if zigzag else np.arange(32)
    whole = flavour(rope_theta=100.0)
    layer = flavour(rope_theta=100.0, attention_fn=ring)
    layer.parameters = whole.parameters
    expected = jax.jit(functools.partial(whole, is_causal=True, query_offset=2))(whole.parameters(X), X)
    assert_close(jax.jit(inside_shard_map(layer, query_offset=2))(X[:, order]), np.asarray(expected)[:, order])


def test_a_ring_that_the_layer_cannot_see_needs_positions():
    @functools.partial(jax.jit, static_argnames="is_causal")
    def hidden(query, key, value, is_causal):
        return jax_attn.ring_attention(query, key, value, axis_name="ring", mask=None, is_causal=is_causal)

    layer = Nnx(rope_theta=100.0, attention_fn=hidden)
    jax.eval_shape(inside_shard_map(Nnx(attention_fn=hidden)), X)  # What that traces must not hide the error.
    with pytest.raises(ValueError, match="Pass it `input_positions`"):
        jax.eval_shape(inside_shard_map(layer), X)
    assert jax.eval_shape(inside_shard_map(layer, input_positions=np.arange(8)), X).shape == X.shape
    with pytest.raises(ValueError, match="already split by a `shard_map`"):
        jax.eval_shape(inside_shard_map(Nnx(context_parallel="ring", context_axis="ring")), X)


@slow
def test_flaxs_own_linen_layer_around_a_ring_keeps_its_dropout():
    def apply(attention_fn, x):
        layer = nn.MultiHeadAttention(2, dropout_rate=0.5, attention_fn=attention_fn, deterministic=False)
        return layer.apply(parameters, x, dropout_rng=jax.random.key(1))

    parameters = jax.jit(nn.MultiHeadAttention(2).init)(jax.random.key(0), X)
    ring = functools.partial(apply, functools.partial(jax_attn.ring_attention, axis_name="ring"))
    split = jax.shard_map(ring, mesh=make_mesh(AUTO, ring=2), in_specs=P(None, "ring"), out_specs=P(None, "ring"))
    with jax.numpy_rank_promotion("allow"):
        assert_close(jax.jit(split)(X), jax.jit(functools.partial(apply, jax_attn.flax_attention_fn))(X))


@slow
def test_the_linen_encoder_drops_as_on_one_device():
    whole = jax_attn.linen.TransformerEncoderLayer(4, 8, dropout_rate=0.3, deterministic=False)
    rngs = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    expected, variables = jax.device_get(jax.jit(whole.init_with_output)(rngs, X))
    split = whole.clone(context_parallel="ring", context_axis="context")
    with jax.set_mesh(make_mesh(EXPLICIT, data=2, context=2)):
        got = jax.jit(split.apply)(variables, jax.device_put(X, P("data", "context")), rngs=rngs)
    assert_close(got, expected)


def test_one_token_on_one_device():
    layer = Nnx(context_parallel="ring", context_axis="context")
    with jax.set_mesh(make_mesh(AUTO, context=1)):
        assert jax.eval_shape(layer, layer.parameters(X), X[:, :1]).shape == (2, 1, FEATURES)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"context_parallel": "spiral"}, {}, "`context_parallel` must be one of"),
        ({"context_axis": None}, {}, "go together"),
        ({"context_axis": "model"}, {}, "distinct axes of the mesh"),
        ({"context_parallel": "zigzag"}, {}, "a multiple of 16 tokens"),
        ({"context_parallel": "ulysses"}, {}, "a multiple of 8 heads"),
        ({}, {"mask": np.ones((24, 24), bool)}, "takes no `mask`"),
        ({}, {"sow_weights": True}, "cannot apply `sow_weights`"),
        ({"attention_fn": nn.dot_product_attention}, {}, "`attention_fn` cannot be"),
    ],
)
def test_errors(settings, options, message):
    x = jax.device_put(X[:, :24], NamedSharding(make_mesh(AUTO, context=8), P()))
    with pytest.raises((ValueError, NotImplementedError), match=message):
        layer = Nnx(**{"context_parallel": "ring", "context_axis": "context"} | settings)
        jax.eval_shape(functools.partial(layer, layer.parameters(X), **options), x)


def test_decoding_says_that_it_cannot_split():
    layer = Nnx(context_parallel="ring", context_axis="context")
    with pytest.raises(ValueError, match="shard the cache instead"):
        jax.eval_shape(layer.decode, layer.parameters(X), layer.empty_cache(X), X)

"""A layer that reads another's keys and values, and its cache, against plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from jax_attn import CacheSpec
from support import plain_layers
from support.kv_caches import LAYOUTS
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, normal, randomised, zeros

X, Y = normal(2, 2, 7, FEATURES)  # The inputs of the layer that shares, and of the one that reads.
ANGLES = np.arange(7)[:, None] * np.array([1, 0.1])
SETTINGS = {"rope_theta": 100, "qk_norm": "rms", "value_head_dim": 3, "is_causal": True, "local_window_size": (2, 0)}
TABLE = np.array([[3, 0], [1, 2]])
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


def make_pair(flavour, cache_spec=None, **settings):
    """Both layers, and their parameters."""
    owner = flavour(num_kv_heads=2, value_norm=True, cache_spec=cache_spec, **SETTINGS | settings)
    parameters = owner.parameters(X)
    own = {name: parameters[name] for name in ("out", "query", "query_ln")}
    return owner, flavour(use_shared_kv=True, **SETTINGS | settings), (parameters, randomised(own))


def reference(parameters, x, y, **options):
    shared = plain_layers.multi_head(parameters[0], x, ANGLES, value_norm=True)[1]
    return plain_layers.multi_head(parameters[1], y, ANGLES, shared=shared, **{"left": 2} | options)[0]


@pytest.mark.parametrize("flavour", [Nnx, sweep(Linen)])
def test_gradients_reach_the_keys_through_scan_and_remat(flavour):
    owner, reader, parameters = make_pair(flavour)

    def ours(parameters, x, y):
        _, shared = jax.checkpoint(functools.partial(owner, return_kv=True))(parameters[0], x)

        @jax.checkpoint
        def read(shared, y):
            return reader(parameters[1], y, shared_kv=shared, return_kv=True)[::-1]

        return jax.lax.scan(read, shared, jnp.stack([x, y]))[1][1]

    def with_gradients(function):
        output, pull_back = jax.vjp(function, parameters, X, Y)
        return output, pull_back(X)

    assert_close(*(jax.jit(with_gradients, static_argnums=0)(function) for function in (ours, reference)))


@pytest.mark.parametrize(
    ("flavour", "layout", "spec"),
    [
        (Nnx, "batch-major", CacheSpec()),
        (Linen, "time-major", CacheSpec("rolling", slots=6)),
        (Nnx, "heads-first", CacheSpec("paged", page_size=4)),
        sweep(Linen, "heads-first", CacheSpec("rolling", np.int8, slots=6)),
        sweep(Linen, "time-major", CacheSpec("paged", np.int8, page_size=4)),
    ],
    ids=str,
)
def test_it_reads_the_cache_and_takes_over_the_padding(flavour, layout, spec):
    def turn(x):
        return x.swapaxes(0, 1) if layout == "time-major" else x

    owner, reader, parameters = make_pair(flavour, spec, **LAYOUTS[layout])
    where = {"page_table": TABLE} if spec.kind == "paged" else {}

    @jax.jit
    def step(cache, x, y, last_y, lengths):
        (_, shared), cache = owner.decode(
            parameters[0], cache, turn(x), query_seq_lengths=lengths, return_kv=True, **where
        )
        assert all(any(x is y for y in jax.tree.leaves(shared)) for x in cache.values())  # Nothing is copied.
        outputs = [reader(parameters[1], turn(own), shared_kv=shared) for own in (y, last_y)]
        return *map(turn, outputs), cache

    cache, starts, expected = (
        owner.empty_cache(turn(X)),
        np.zeros(2, int),
        np.asarray(jax.jit(reference)(parameters, X, Y)),
    )
    rows, tolerance = np.arange(2)[:, None], 3e-2 if spec.dtype else 1e-5
    for lengths in np.array([[4, 2], [3, 4]]):
        tokens, is_real = (starts[:, None] + np.arange(4)).clip(max=6), np.arange(4) < lengths[:, None]
        x, last = np.where(is_real[..., None], X[rows, tokens], np.nan), (starts + lengths - 1)[:, None]
        output, of_last, cache = step(cache, x, Y[rows, tokens], Y[rows, last], lengths)
        assert_close(np.asarray(output)[is_real], expected[rows, tokens][is_real], tolerance)
        assert_close(of_last, expected[rows, last], tolerance)  # A prefill needs only each prompt's last query.
        starts += lengths


def test_it_reads_one_layer_of_a_stacked_cache_with_input_positions():
    owner, reader, parameters = make_pair(Nnx, rope_axes=(1, 1))
    stack = jax.tree.map(lambda x: np.stack([x, x]), owner.empty_cache(X))
    at = np.stack([np.zeros(7), np.arange(7) + 5], axis=-1)  # Scores depend only on differences of positions.

    @jax.jit
    def step(stack):
        (_, shared), _ = owner.decode(parameters[0], stack, X, cache_layer=1, input_positions=at, return_kv=True)
        return reader(parameters[1], Y[:, 4:], shared_kv=shared, input_positions=at[4:])

    assert_close(step(stack), jax.jit(reference)(parameters, X, Y)[:, 4:])


def test_it_reads_a_cross_cache():
    owner, reader, parameters = make_pair(Nnx, CacheSpec("cross"), is_causal=None, local_window_size=None)

    @jax.jit
    def step(cache, **options):
        (_, shared), _ = owner.decode(parameters[0], cache, Y[:, :1], X, return_kv=True)
        return reader(parameters[1], Y[:, 2:], shared_kv=shared, **options)

    expected = jax.jit(functools.partial(reference, is_causal=False, left=None))(parameters, X, Y)
    assert_close(step(owner.empty_cache(X), query_offset=2), expected[:, 2:])
    with pytest.raises(ValueError, match="Pass `query_offset`"):
        step(owner.empty_cache(X))


def test_dot_product_attention_shares_too_and_the_kv_comes_last():
    heads = normal(3, 2, 7, 2, 4)
    layer = Linen("DotProductAttention", rope_theta=100)

    @jax.jit
    def run(query, key, value):
        *expected, shared = layer({}, query, key, value, return_residual=True, return_kv=True)
        return layer({}, query, shared_kv=shared, return_residual=True), tuple(expected)

    assert_close(*run(*heads), 0)
    with pytest.raises(TypeError, match="either `key` and `value`, or"):
        layer({}, heads[0])


class LinenModel(nn.Module):
    decode: bool = False

    @nn.compact
    def __call__(self, x):
        def layer(name, **settings):
            return jax_attn.linen.MultiHeadAttention(HEADS, decode=self.decode, name=name, **SETTINGS, **settings)

        def read(reader, x, shared):
            return x + reader(x, shared_kv=shared), None

        x, shared = layer("owner")(x, return_kv=True)
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "in_axes": nn.broadcast}
        return nn.scan(nn.remat(read), length=2, **axes)(layer("readers", use_shared_kv=True), x, shared)[0]


def test_a_linen_model_has_one_cache_and_decodes_as_it_trains():
    shapes = jax.eval_shape(LinenModel(decode=True).init, jax.random.key(0), X)
    assert shapes["cache"].keys() == {"owner"} and shapes["params"]["readers"].keys() == {"query", "query_ln", "out"}
    variables = {"params": randomised(shapes["params"])}
    expected = jax.jit(LinenModel().apply)(variables, X)
    variables["cache"] = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes["cache"])
    step = jax.jit(functools.partial(LinenModel(decode=True).apply, mutable=["cache"]))
    for tokens in (slice(3), slice(3, 6)):
        output, changed = step(variables, X[:, tokens])
        variables |= changed
        assert_close(output, expected[:, tokens])


def test_an_nnx_view_gives_the_reader_no_cache():
    owner, reader, _ = make_pair(Nnx)
    view = nnx.view(nnx.List([owner.module, reader.module]), decode=True, batch_size=2, max_length=7)
    assert nnx.state(view, nnx.Cache).keys() == {0}


@both_flavours
@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"shared_kv": None}, "With `use_shared_kv`, pass `shared_kv`"),
        ({}, {"shared_kv": (X, X)}, "`shared_kv` must be what a layer's call returns"),
        ({"use_shared_kv": False}, {}, "construct it with `use_shared_kv=True`"),
        ({}, {"inputs_k": X}, "leave `inputs_k` out"),
        ({}, {"cache_layer": 0}, "but so does `shared_kv`"),
        ({}, {"inputs_q": Y[:1]}, "has the batch axes"),
        ({}, {"inputs_q": Y[:, :1], "key_value_seq_lengths": 3}, "Leave `key_value_seq_lengths` out"),
        ({"value_norm": True}, {}, "Set `value_norm` on the one that does"),
        ({"key_is_value": True, "value_head_dim": None}, {}, "Set `key_is_value` on the one that does"),
        ({"cache_spec": CacheSpec()}, {}, "Set `cache_spec` on the one that does"),
        ({"num_kv_heads": 1}, {}, r"are \(2, 4, 3\), but this layer's are \(1, 4, 3\)"),
        ({"value_head_dim": 4}, {}, r"but this layer's are \(2, 4, 4\)"),
        ({"heads_first": True}, {}, "the same `time_major` and `heads_first`"),
        ({"context_parallel": "ring", "context_axis": "x"}, {}, "cannot apply `context_parallel`"),
    ],
)
def test_errors(flavour, settings, options, message, shared_cache):
    with pytest.raises((ValueError, TypeError), match=message):
        reader, arguments = flavour(**SETTINGS | {"use_shared_kv": True} | settings), {"shared_kv": shared_cache}
        jax.eval_shape(lambda: reader(make_pair(flavour)[2][1], **{"inputs_q": Y} | arguments | options))


@pytest.fixture(scope="module")
def shared_cache():
    owner, _, parameters = make_pair(Nnx)
    (_, shared), _ = jax.eval_shape(
        functools.partial(owner.decode, return_kv=True), parameters[0], owner.empty_cache(X), X
    )
    return zeros(shared)

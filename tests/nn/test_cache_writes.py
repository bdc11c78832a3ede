"""Writing to a cache under JAX's transformations, and outside `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_attn
from jax_attn import CacheSpec
from jax_attn._kv_cache.writer import write_tokens
from jax_attn._problem.layout import Layout
from support.compilations import nothing_is_compiled
from support.layers import FEATURES, Linen, Nnx, assert_close, normal

slow, sweep = pytest.mark.slow, pytest.mark.sweep
NARROW = ["bfloat16", pytest.param("float16", marks=slow), pytest.param("float8_e4m3fn", marks=slow)]


def small_integers(*shape, seed=0):
    """Every narrow float holds these exactly, and the sums and products below."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float32)


@pytest.mark.interface
@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_write_transforms_as_a_float32_one_does(dtype):
    slots = np.int32([[2, -1, 0], [3, 9, 3]])  # Two are out of range, and one is written twice.

    def results(dtype, buffer, rows):
        def write(buffer, rows, slots):
            pool, zeros = buffer.astype(dtype)[None], jnp.zeros_like(slots)
            return write_tokens(Layout.BATCH_MAJOR, pool, rows, slots, zeros, None)[0].astype(np.float32)

        def loss(rows):
            def step(buffer, call):
                buffer = write(buffer, *call)
                return buffer, (buffer**2).sum() / 2

            return jax.lax.scan(step, buffer, (rows, slots))[1].sum()

        one = functools.partial(write, slots=slots[0])
        return {
            "forward": jax.jvp(one, (buffer, rows[0]), (-buffer, rows[1])),
            "reverse": jax.vjp(one, buffer, rows[0])[1](buffer),
            "second, through a scan": jax.grad(lambda at: (jax.grad(loss)(at) * rows).sum())(rows),
            "vmap": jax.vmap(write, (None, 0, 0))(buffer, rows, slots),
            "vmap of the buffer": jax.vmap(one, (1, None))(jnp.stack([buffer, -buffer], axis=1), rows[0]),
            "gradient of vmap": jax.grad(lambda x: jax.vmap(one, (None, 0))(buffer, x).sum())(rows),
        }

    arrays = small_integers(4, 5), small_integers(2, 3, 5, seed=1)
    got, expected = (jax.jit(functools.partial(results, each))(*arrays) for each in (dtype, "float32"))
    assert all(np.any(x) for x in jax.tree.leaves(expected))
    assert_close(got, expected, 0)


@pytest.mark.parametrize("dtype", NARROW[:2])
def test_the_gradient_through_append_to_pages(dtype):
    def loss(tokens):
        pages = jnp.zeros((3, 2, 1, 4), dtype)
        pages = jax_attn.append_to_pages(pages, tokens, page_table=[[2, 0]], key_value_seq_lengths=[4])
        return (pages.astype(np.float32) * weights).sum()

    weights = small_integers(3, 2, 1, 4)
    assert_close(jax.jit(jax.grad(loss))(normal(1, 3, 1, 4))[0], weights[[2, 0, 0], [1, 0, 1]], 0)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("scales", [np.float32(0.1), np.zeros((1, 2, 1), np.float32)], ids=["fixed", "per token"])
def test_quantised_pages_refuse_a_derivative(dtype, scales):
    def loss(tokens):
        places = {"page_table": [[0]], "key_value_seq_lengths": [2]}
        pages, _ = jax_attn.append_to_pages(jnp.zeros((1, 2, 1, 4), dtype), tokens, scales=scales, **places)
        return pages.astype(np.float32).sum()

    tokens = normal(1, 2, 1, 4)
    with pytest.raises(NotImplementedError, match=r"no derivative.*stop_gradient"):
        jax.eval_shape(jax.grad(loss), tokens)
    assert jax.eval_shape(jax.grad(lambda x: loss(jax.lax.stop_gradient(x))), tokens).shape == tokens.shape


@slow
@pytest.mark.parametrize("spec", [CacheSpec(), pytest.param(CacheSpec("rolling", slots=4), marks=sweep)], ids=str)
def test_a_second_derivative_through_a_scan_of_steps(spec):
    layer, x = Linen("DotProductAttention", cache_spec=spec, dtype=jnp.bfloat16), normal(2, 3, 1, 4)
    empty = layer.empty_cache(x, x, x)

    def in_steps(x):
        def step(cache, token):
            return layer.decode({}, cache, token, token, token, local_window_size=(3, 0))[::-1]

        return jax.lax.scan(step, empty, x.swapaxes(0, 1)[:, :, None])[1]

    def product(function):
        gradient = jax.grad(lambda x: jnp.sin(function(x).astype(np.float32)).sum())
        return jax.jit(jax.grad(lambda at: (gradient(at) * x).sum()))(x)

    assert_close(product(in_steps), product(lambda x: layer({}, x, x, x, is_causal=True)), 2e-2)


def decode_eagerly(flavour, kind, dtype, sharding=None):
    layer = flavour(cache_spec=CacheSpec(kind, dtype, slots=32), rope_theta=None if kind == "cross" else 100)
    longest = normal(2, 16, FEATURES)
    parameters, cache = layer.parameters(longest), layer.empty_cache(*[longest] * (2 if flavour is Linen else 1))
    if sharding:
        cache = jax.device_put(cache, sharding)
    options = {"rolling": {"local_window_size": (3, 0)}, "paged": {"page_table": [[1], [0]]}}.get(kind, {})

    def step(cache, n):
        x = jax.device_put(normal(2, 1, FEATURES, seed=n), sharding)
        _, cache = layer.decode(parameters, cache, x, x, key_value_seq_lengths=[n % 2, 1], **options)
        return layer.decode(parameters, cache, x, **options)[1]

    cache = step(cache, 0)
    with nothing_is_compiled():
        step(step(cache, 1), 2)


def eager_cases():
    kinds, dtypes = ("dense", "rolling", "paged", "cross"), ("bfloat16", "float32", "float16", "int8", "float8_e4m3fn")
    for n, (kind, dtype) in enumerate((kind, dtype) for kind in kinds for dtype in dtypes):
        in_ci = dtype == "bfloat16" or (kind, dtype) == ("dense", "float8_e4m3fn")
        yield pytest.param((Nnx, Linen)[n % 2], kind, dtype, marks=slow if in_ci else sweep)


@pytest.mark.parametrize(("flavour", "kind", "dtype"), list(eager_cases()))
def test_eager_decoding_compiles_once(flavour, kind, dtype):
    decode_eagerly(flavour, kind, dtype)


@sweep
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("kind", ["dense", "rolling", "cross"])
def test_eager_decoding_on_a_mesh_compiles_once(kind, axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    with jax.set_mesh(mesh):
        decode_eagerly(Linen, kind, "bfloat16", NamedSharding(mesh, jax.P("data")))


@slow
@pytest.mark.parametrize("flavour", [Linen, Nnx], ids=["linen", "nnx"])
def test_an_eager_encoder_with_dropout_compiles_once(flavour):
    settings = {"mlp_features": 8, "num_layers": 1, "dropout_rate": 0.1, "attention_kwargs": {"rope_theta": 100}}
    encoder, x = flavour("TransformerEncoder", **settings), normal(2, 1, FEATURES)
    call = functools.partial(encoder, encoder.parameters(x), x, deterministic=False)
    call(key=jax.random.key(0), key_value_seq_lengths=[1, 1])
    with nothing_is_compiled():
        call(key=jax.random.key(1), key_value_seq_lengths=[0, 1])

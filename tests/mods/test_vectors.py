"""Long vectors in a function: products that become features of Q and K, and those that the kernel computes itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._api.arguments import prepare
from jax_attn._api.attention import with_defaults
from jax_attn._problem.operands import KEY
from support import harness
from support.harness import BLOCKWISE, SM80, SM90, XLA, Backend, make_inputs
from support.layouts import BATCH_MAJOR, HEADS_FIRST, TIME_MAJOR

CPU = Backend("cpu")
TOKENS, HEADS, DIM = 20, 4, 8
slow, sweep = pytest.mark.slow, pytest.mark.sweep


def tables(features, dtype=np.float32):
    """[2, heads, tokens, features]: for the queries, and for the keys."""
    return (np.random.default_rng(1).standard_normal((2, HEADS, TOKENS, features)) * features**-0.25).astype(dtype)


def inputs_for(score_mod, features=9, dtype=np.float32, **options):
    inputs = make_inputs(2, TOKENS, heads=HEADS, key_heads=2, dim=DIM, dtype=dtype)
    return inputs | {"score_mod": score_mod, "learned": tables(features)} | options


def check(backend, inputs, **layout):
    """Beside bfloat16 a product has 16 bits and not 24, so the log-sum-exp is held to those in a test of its own."""
    got = harness.run(harness.poison_beyond_lengths(inputs), **layout)
    if inputs["query"].dtype == jnp.bfloat16 and "score_mod" in inputs:
        del got["log_sum_exp"]
    harness.assert_matches_reference(backend, got, inputs)


def key_shape(inputs):
    """The heads and the head dim of the keys that kernels get."""
    arguments = {name: x for name, x in inputs.items() if name != "d_output"}
    return jax.eval_shape(lambda: prepare(harness.taking_learned(with_defaults)(**arguments)).arrays[KEY]).shape[-2:]


def product(w, score, batch, head, query, key):
    return score + w[0, head, query] @ w[1, 0, key]


# Each with the key heads and the features that it adds.
WAYS = {
    "dot": (product, 2, 9),
    "sum": (lambda w, s, b, h, q, k: s - (w[1, b, k] * w[0, h, q]).sum() / 3, 2, 9),
    "for each key head": (lambda w, s, b, h, q, k: jnp.einsum("f,f", w[0, h, q], w[1, h // 2, k]) + s, 2, 9),
    "for each query head": (lambda w, s, b, h, q, k: s + w[0, h, q] @ w[1, h, k], 4, 9),
    "learned factors": (lambda w, s, b, h, q, k: s + w[0, h, 0, 0] * (w[0, 0, q] @ w[1, 0, k]) * w[0, 1, k, 1], 2, 9),
    "two, and more after": (
        lambda w, s, b, h, q, k: jnp.tanh(s + w[0, 0, q] @ w[1, 0, k] + w[0, h, q - k, 0] - w[0, 1, q] @ w[1, 1, k]),
        2,
        18,
    ),
    "not added": (lambda w, s, b, h, q, k: s + jnp.tanh(w[0, h, q] @ w[1, 0, k]), 2, 0),
    "the score is used twice": (lambda w, s, b, h, q, k: s + w[0, h, q] @ w[1, 0, k] + jnp.sin(s), 2, 0),
    "the product is used twice": (lambda w, s, b, h, q, k: (s + (x := w[0, h, q] @ w[1, 0, k])) * jnp.cos(x), 2, 0),
    "subtracted from": (lambda w, s, b, h, q, k: w[0, h, q] @ w[1, 0, k] - s, 2, 0),
    "by distance": (lambda w, s, b, h, q, k: s + w[0, h, q] @ w[1, 0, jnp.clip(k - q, -4, 4)], 2, 0),
    "a matrix": (lambda w, s, b, h, q, k: s + (w[0, :2, q] @ w[1, 0, k]).max(), 2, 0),
}


@pytest.mark.parametrize("name", WAYS)
def test_only_a_product_that_is_added_to_the_score_becomes_features(name):
    score_mod, key_heads, features = WAYS[name]
    assert key_shape(inputs_for(score_mod)) == (key_heads, DIM + features)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "dot" else slow if at < 7 else sweep) for at, name in enumerate(WAYS)],
)
def test_ways_to_write_one(name):
    check(CPU, inputs_for(WAYS[name][0], is_causal=True, key_value_seq_lengths=np.array([20, 11])))


@pytest.mark.parametrize(
    ("backend", "features", "dtype"),
    [
        pytest.param(CPU, 128, jnp.bfloat16, marks=slow),
        pytest.param(SM80, 24, jnp.bfloat16, marks=slow),
        *(pytest.param(each, 64, jnp.bfloat16, marks=sweep) for each in (XLA, BLOCKWISE, SM90)),
        *(pytest.param(CPU, *each, marks=sweep) for each in [(576, jnp.bfloat16), (128, np.float32), (12, np.float16)]),
    ],
    ids=str,
)
def test_sizes_and_dtypes(backend, features, dtype):
    with backend.active():
        check(backend, inputs_for(product, features, dtype))


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"logits_soft_cap": 1.5},
        {"scale": np.array(0, np.float32), "dtype": jnp.bfloat16, "query_seq_lengths": np.array([20, 7])},
        {"bias": np.where(np.eye(TOKENS), -np.inf, 1).astype(np.float32)[None, None], "layout": TIME_MAJOR},
        {"layout": HEADS_FIRST},
    ],
    ids=lambda options: next(iter(options)),
)
def test_beside_other_options(options):
    inputs = inputs_for(product, **options)
    check(CPU, inputs, layout=inputs.pop("layout", BATCH_MAJOR))


@pytest.mark.parametrize(
    ("dtype", "table_dtype", "scale"),
    [
        (jnp.bfloat16, np.float32, 0.3),
        pytest.param(jnp.bfloat16, jnp.bfloat16, 0.3, marks=slow),
        pytest.param(jnp.bfloat16, np.float32, jnp.float32(0.3), marks=slow),
        pytest.param(np.float16, np.float16, 2.0**-14, marks=slow),
    ],
)
def test_tables_keep_their_precision_beside_16_bit_inputs(dtype, table_dtype, scale):
    """The log-sum-exp is float32, and so shows the scores themselves."""
    inputs, w = inputs_for(None, dtype=dtype), (4 * tables(16)).astype(table_dtype)
    query, key, value = (inputs[name] for name in ("query", "key", "value"))

    def score_mod(w, score, batch, head, query, key):
        return score + jnp.dot(w[0, head, query], w[1, 0, key], preferred_element_type=np.float32)

    attend = functools.partial(harness.attention, score_mod=score_mod, return_residual=True, scale=scale)
    _, got = jax.jit(attend)(query, key, value, learned=w)
    scores = float(scale) * np.einsum("btnd,bsnd->btns", query.astype(float), key.astype(float).repeat(2, axis=2))
    scores += np.einsum("ntf,sf->tns", w[0].astype(float), w[1, 0].astype(float))
    np.testing.assert_allclose(got, np.logaddexp.reduce(scores, axis=-1), rtol=0, atol=2**-15 * abs(scores).max())


@slow
def test_nan_in_a_table_reaches_a_result_only_where_its_token_is_visible():
    inputs = inputs_for(product, mask=np.broadcast_to(np.arange(TOKENS) != 3, (1, 1, 1, TOKENS)))
    expected, spoiled = harness.run(inputs), tables(9)
    spoiled[1, 0, 3, 4] = np.nan
    jax.tree.map(np.testing.assert_array_equal, harness.run(inputs | {"learned": spoiled}), expected)
    spoiled[0, 1, 5, 0] = np.nan
    is_nan = np.isnan(harness.run(inputs | {"learned": spoiled})["output"])
    assert is_nan[:, 5, 1].all() and is_nan.sum() == is_nan[:, 5, 1].size


def test_cuda_leaves_the_derivatives_of_a_long_unrolled_product_to_blockwise():
    with SM80.active():
        details = harness.details(inputs_for(product, 33, logits_soft_cap=2.0))
    assert "up to 64 floats for a score, and these read 66" in details


@slow
def test_with_pages():
    inputs, w = inputs_for(None), jnp.asarray(tables(12))
    query, key, value = inputs["query"][:, -3:], inputs["key"], inputs["value"]
    options = {"score_mod": functools.partial(product, w), "key_value_seq_lengths": np.array([20, 13])}
    pages = (x.reshape(10, 4, 2, DIM)[::-1] for x in (key, value))
    got = jax.jit(functools.partial(jax_attn.paged_attention, page_table=9 - np.arange(10).reshape(2, 5), **options))(
        query, *pages
    )
    positions = options["key_value_seq_lengths"][:, None] + np.arange(-3, 0)
    bias = np.einsum("nbtf,sf->bnts", np.asarray(w)[0][:, positions], np.asarray(w)[1, 0])
    options |= {"score_mod": None, "is_causal": True, "causal_alignment": "bottom_right"}
    np.testing.assert_allclose(got, jax_attn.dot_product_attention(query, key, value, bias, **options), atol=2e-6)


@pytest.mark.parametrize("where", ["Explicit", "ring"])
@slow
def test_on_a_mesh(where):
    inputs = inputs_for(WAYS["for each query head"][0], is_causal=True)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    spec = jax.P("x", None, "y") if where == "Explicit" else jax.P(None, "x")

    def loss(arrays, attention):
        return jnp.sin(attention(*arrays[:3], learned=arrays[3], score_mod=inputs["score_mod"], is_causal=True)).sum()

    def ring(*arrays, learned, **options):
        attention = functools.partial(harness.taking_learned(jax_attn.ring_attention), axis_name="x", **options)
        local = jax.shard_map(lambda w, *each: attention(*each, learned=w), out_specs=spec)
        return local(learned, *arrays)

    arrays = [inputs[name] for name in ("query", "key", "value", "learned")]
    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    expected = gradient(arrays, harness.attention)
    with jax.set_mesh(mesh):
        got = gradient(jax.device_put(arrays, [spec] * 3 + [jax.P()]), ring if where == "ring" else harness.attention)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), got, expected)


@slow
def test_memory_is_linear():
    def temporaries(tokens):
        def loss(x, w):
            return harness.attention(x, x, x, learned=w, score_mod=product).sum()

        types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1, tokens, 2, 64), (2, 2, tokens, 64)])
        return jax.jit(jax.grad(loss, (0, 1))).lower(*types).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16384) < 4.1 * temporaries(4096)


@pytest.mark.parametrize(
    ("backend", "chosen"),
    [
        (CPU, 16),
        pytest.param(CPU, 100, marks=sweep),
        *(pytest.param(each, 16, marks=sweep) for each in (XLA, SM80, SM90)),
    ],
    ids=str,
)
def test_any_of_many_chosen_blocks(backend, chosen):
    rng = np.random.default_rng(0)
    blocks = jnp.asarray(rng.integers(2 * chosen, size=(2, 35, chosen), dtype=np.int32))

    def mask_mod(batch, head, query, key):
        return (blocks[head, query // 2] == key // 4).any()

    with backend.active():
        check(backend, make_inputs(1, 70, 8 * chosen, dim=DIM, dtype=jnp.bfloat16) | {"mask_mod": mask_mod})

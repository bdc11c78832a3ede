"""Cached generation against the full causal pass in NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_attn
from support import layers
from support.generation import FREQUENCIES, PLACED, SETTINGS, UNEVEN, X, full_pass, generate
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, compiled, normal


@pytest.mark.parametrize(
    ("flavour", "time_major"),
    [(Linen, False), (Nnx, True), *(pytest.param(*x, marks=pytest.mark.sweep) for x in [(Linen, True), (Nnx, False)])],
)
def test_uneven_chunked_prefill_and_steps_equal_the_full_pass(flavour, time_major):
    layer = flavour(time_major=time_major, **SETTINGS)
    parameters = layer.parameters(X)
    outputs, cache = generate(layer, parameters, X, UNEVEN, time_major=time_major, **PLACED)
    assert_close(outputs, full_pass(parameters, UNEVEN, **PLACED))
    assert cache["cache_index"].tolist() == [10, 10, 6]


@pytest.mark.slow
def test_generation_on_every_implementation(backend):
    layer = Nnx(dtype=jnp.float16, **SETTINGS)
    parameters = layer.parameters(X)
    assert_close(generate(layer, parameters, X, UNEVEN, **PLACED)[0], full_pass(parameters, UNEVEN, **PLACED), 3e-3)


@pytest.mark.parametrize("time_major", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_bfloat16_cache_holds_exactly_the_tokens_given(time_major):
    def turn(x):
        return np.moveaxis(x, 2, 0) if time_major else x

    layer = Nnx("DotProductAttention", dtype=jnp.bfloat16, time_major=time_major)
    old, new = (normal(2, 2, length, 1, 4, seed=length).astype(jnp.bfloat16) for length in (6, 3))
    layer.empty_cache(turn(old))
    starts, counts = np.array([[0, 4], [5, 6]], np.int32), np.array([[3, 2], [2, 0]])
    cache = {"cached_key": turn(old), "cached_value": turn(-old), "cache_index": starts}
    _, cache = compiled(layer.decode)({}, cache, turn(new), turn(new), turn(-new), key_value_seq_lengths=counts)

    expected = old.copy()
    expected[0, 0, :3], expected[0, 1, 4:], expected[1, 0, 5] = new[0, 0], new[0, 1, :2], new[1, 0, 0]
    assert_close(
        cache, {"cached_key": turn(expected), "cached_value": turn(-expected), "cache_index": starts + counts}, 0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_gradients_flow_through_the_cache(dtype, tolerance):
    layer = Linen(dtype=dtype, **SETTINGS)
    parameters, cache = layer.parameters(X), layer.empty_cache(X)

    def in_chunks(parameters):
        first, filled = layer.decode(parameters, cache, X[:, :6])
        return jnp.concatenate([first, layer.decode(parameters, filled, X[:, 6:])[0]], axis=1)

    def gradients(function):
        return jax.jit(jax.grad(lambda parameters: (function(parameters).astype(X.dtype) * X).sum()))(parameters)

    assert_close(gradients(in_chunks), gradients(lambda parameters: layer(parameters, X, is_causal=True)), tolerance)


def test_a_rewound_cache_forgets_what_lies_beyond_its_index():
    layer, steps = Nnx(**SETTINGS), [(2, 2, 2)] * 5
    parameters = layer.parameters(X)
    spoilt = np.where(np.arange(10)[:, None] < 4, X, np.nan)
    _, cache = generate(layer, parameters, spoilt, steps)
    outputs, _ = generate(layer, parameters, X, steps[:3], cache=cache | {"cache_index": np.full(3, 4, np.int32)})
    assert_close(outputs[:, 4:], full_pass(parameters, steps)[:, 4:])


def test_a_prefix_may_be_bidirectional_and_a_mask_covers_the_slots():
    layer = Linen(**SETTINGS)
    parameters, mask = layer.parameters(X), np.arange(10) != 1
    output, _ = compiled(layer.decode)(parameters, layer.empty_cache(X), X[:, :5], is_causal=False, mask=mask)
    assert_close(output, layers.multi_head(parameters, X[:, :5], FREQUENCIES, mask=mask[:5]))


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(nnx.dot_product_attention, is_causal=True),
        functools.partial(jax_attn.flax_attention_fn, causal_alignment="bottom_right"),
        pytest.param(nn.dot_product_attention, marks=pytest.mark.sweep),
        pytest.param(jax_attn.dot_product_attention, marks=pytest.mark.sweep),
    ],
    ids=["nnx-bound-causal", "bound-alignment", "linen", "plain"],
)
def test_another_attention_fn_can_use_the_cache(function):
    layer, schedule = Linen(attention_fn=function, rope_theta=100), [(3, 1, 2), (2, 3, 3)]
    parameters = layer.parameters(X)
    assert_close(generate(layer, parameters, X, schedule)[0], full_pass(parameters, schedule))


@both_flavours
def test_flaxs_own_layer_decodes_through_flax_attention_fn(flavour):
    function = functools.partial(jax_attn.flax_attention_fn, **PLACED)
    layer, steps = flavour(library=nn if flavour is Linen else nnx, attention_fn=function), [(1, 1, 1)] * 10
    parameters, causal = layer.parameters(X), {"is_causal": True} if flavour is Nnx else {}
    assert_close(generate(layer, parameters, X, steps, **causal)[0], full_pass(parameters, steps, None, **PLACED))


@both_flavours
def test_a_cache_that_flax_filled_can_be_continued(flavour):
    theirs, ours = flavour(library=nn if flavour is Linen else nnx), flavour()
    parameters = theirs.parameters(X)
    first, cache = generate(theirs, parameters, X, [(1, 1, 1)] * 4)
    ours.empty_cache(X)
    rest, _ = generate(ours, parameters, X, [(6, 5, 6)], cache=cache)
    assert_close(first + rest, full_pass(parameters, [(10, 9, 10)], None))


@pytest.mark.parametrize("batch", [(), (3, 1)])
def test_a_view_makes_its_cache_and_decodes_in_a_scan(batch):
    layer = Nnx(**SETTINGS)
    parameters, x = layer.parameters(), X.reshape(*batch, 10, FEATURES) if batch else X[0]
    decoder = nnx.view(layer.holding(parameters), decode=True, batch_size=batch, max_length=10)
    scan = nnx.scan(lambda decoder, token: (decoder, decoder(token)), in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    _, outputs = scan(decoder, np.moveaxis(x[..., None, :], -3, 0))
    outputs = np.asarray(outputs).reshape(10, -1, FEATURES).swapaxes(0, 1)
    assert_close(outputs, full_pass(parameters, [(10, 10, 10)])[: len(outputs)])


def test_only_the_examples_that_outgrow_the_cache_turn_to_nan_under_jit():
    layer, schedule = Linen(**SETTINGS), [(3, 3, 1), (3, 2, 3), (1, 0, 3)]
    parameters = layer.parameters(X)
    outputs, cache = generate(layer, parameters, X, schedule, capacity=5)
    expected = full_pass(parameters, schedule)
    expected[0, 3:7], expected[2, 4:7] = np.nan, np.nan
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    assert cache["cache_index"].tolist() == [7, 5, 7]


def test_outgrowing_the_cache_raises_where_it_can_be_known():
    layer, heads = jax_attn.nnx.DotProductAttention(decode=True), normal(1, 3, 1, 4)
    layer.init_cache((1, 2, 1, 4))
    with pytest.raises(ValueError, match="room for 2 tokens, and this call needs room for 3"):
        nnx.jit(lambda layer: layer(heads, heads, heads))(layer)
    layer.cache_index.set_value(jnp.array([2]))
    with pytest.raises(ValueError, match="room for 2 tokens, and this call needs room for 3"):
        layer(*[heads[:, :1]] * 3)
    assert layer.cache_index[...].tolist() == [2]


@pytest.mark.parametrize(
    ("flavour", "dtype", "time_major", "batch"),
    [
        (Nnx, "float32", False, 2),
        (Linen, "bfloat16", False, 1),
        *(
            pytest.param(Nnx, dtype, time_major, batch, marks=pytest.mark.sweep)
            for dtype in ("float32", "bfloat16", "float16")
            for time_major in (False, True)
            for batch in (1, 3)
        ),
    ],
)
def test_a_step_touches_the_donated_cache_only_to_write_its_token(flavour, dtype, time_major, batch):
    def inputs(length):
        return jax.ShapeDtypeStruct((length, batch, FEATURES) if time_major else (batch, length, FEATURES), dtype)

    layer = flavour(dtype=dtype, time_major=time_major, rope_theta=100)
    cache = layer.empty_cache(inputs(4099))
    step = jax.jit(layer.decode, donate_argnums=1).lower(layer.parameters(inputs(1)), cache, inputs(1))
    program = step.compile({"xla_backend_optimization_level": 3})
    assert program.memory_analysis().alias_size_in_bytes >= 2 * cache["cached_key"].nbytes
    assert program.memory_analysis().temp_size_in_bytes < cache["cached_key"].nbytes / 8
    assert not re.search(r"4099\S* (copy|transpose)\(", program.as_text())


def test_a_step_gives_the_kernel_lengths_and_no_mask():
    seen = {}

    def record(query, key, value, causal_alignment, **options):
        seen.update(options, causal_alignment=causal_alignment)
        return query

    layer = Linen(attention_fn=record)
    jax.eval_shape(layer.decode, layer.parameters(X), layer.empty_cache(X), X[:, :1])
    assert seen.pop("key_value_seq_lengths").shape == (3,)
    assert seen == {"is_causal": True, "causal_alignment": "bottom_right"}


@pytest.mark.parametrize(
    ("settings", "given", "expected"),
    [
        ({"dtype": jnp.bfloat16}, None, jnp.bfloat16),
        ({"param_dtype": jnp.float16}, None, jnp.float16),
        ({}, jnp.bfloat16, jnp.bfloat16),
    ],
)
def test_the_cache_takes_the_layers_dtype_and_leaves_the_outputs_alone(settings, given, expected, others_may_promote):
    def step(x):
        layer = jax_attn.nnx.MultiHeadAttention(HEADS, FEATURES, rngs=nnx.Rngs(0), **settings)
        layer.init_cache(X.shape, given)
        return layer(x, decode=True), layer(x, decode=False), layer.cached_key[...]

    cached, plain, keys = jax.eval_shape(step, X)
    assert (cached.dtype, keys.dtype) == (plain.dtype, expected)


def test_cross_attention_under_a_decoding_view_is_refused_and_its_remedy_works():
    layer = jax_attn.nnx.MultiHeadAttention(HEADS, FEATURES, rngs=nnx.Rngs(0))
    view, tokens = nnx.view(layer, decode=True, batch_size=3, max_length=32), X[:, :4]
    step = nnx.jit(lambda layer, decode: layer(tokens, X, decode=decode), static_argnums=1)
    assert_close(step(view, False), step(layer, False))
    with pytest.raises(ValueError, match=r"4 queries but 10 keys.*`decode=False`"):
        step(view, None)


@both_flavours
@pytest.mark.parametrize("kind", ["MultiHeadAttention", "DotProductAttention"])
def test_more_keys_than_queries_join_a_cache_only_on_request(flavour, kind):
    layer = flavour(kind)
    inputs = [X] if kind == "MultiHeadAttention" else [normal(3, 10, 4, 4)] * 3
    parameters, cache = layer.parameters(*inputs), layer.empty_cache(*inputs)

    def trace(**options):
        jax.eval_shape(lambda: layer.decode(parameters, cache, inputs[0][:, :1], *inputs[-2:], **options))

    for lengths in ({}, {"key_value_seq_lengths": 7}, {"query_seq_lengths": 1}):
        with pytest.raises(ValueError, match="cross-attention"):
            trace(**lengths)
        for is_causal in (True, False):
            trace(is_causal=is_causal, **lengths)

"""What the modules offer beyond Flax's, against NumPy."""

import functools
import inspect

import jax
import numpy as np
import pytest
from flax import linen as nn

import jax_attn
from jax_attn._nn.call import CallOptions
from support import layers, reference
from support.layers import FEATURES, HEADS, Linen, Nnx, assert_close, both_flavours, compiled, normal

X = normal(2, 6, FEATURES)
QUERY, KEY, VALUE = normal(2, 6, 4, 8), normal(2, 6, 2, 8, seed=1), normal(2, 6, 2, 5, seed=2)
EVERY_OPTION = {
    "mask": normal(2, 1, 6, 6, seed=4) > -1.5,
    "bias": normal(1, HEADS, 6, 6),
    "scale": 0.7,
    "is_causal": True,
    "query_seq_lengths": np.array([6, 4]),
    "key_value_seq_lengths": np.array([5, 6]),
    "local_window_size": (2, 0),
    "causal_alignment": "bottom_right",
    "query_offset": np.array([1, -1]),
    "query_segment_ids": np.array([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1]]),
    "key_value_segment_ids": np.array([[0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1]]),
    "alibi_slopes": np.float32([0.5, 0.25, 0.125, 0.0625]),
    "logits_soft_cap": 2.0,
    "sinks": normal(HEADS),
}


def test_every_option_of_the_function_has_a_place_in_the_modules():
    function = inspect.signature(jax_attn.dot_product_attention).parameters.keys()
    for library in (jax_attn.linen, jax_attn.nnx):
        module = library.DotProductAttention
        named = {*inspect.signature(module.__init__).parameters, *inspect.signature(module.__call__).parameters}
        assert function <= named | CallOptions.__annotations__.keys()


@both_flavours
def test_every_option_at_once_in_each_layout(flavour):
    settings = {"num_kv_heads": 2, "value_head_dim": 3}
    layer = flavour(**settings)
    parameters = layer.parameters(X)
    output = compiled(layer)(parameters, X, **EVERY_OPTION)
    assert_close(output, layers.multi_head(parameters, X, **EVERY_OPTION))

    turned = {name: x.T if "segment" in name else x for name, x in EVERY_OPTION.items()}
    time_major = compiled(flavour(time_major=True, **settings))(parameters, X.swapaxes(0, 1), **turned)
    assert_close(np.swapaxes(time_major, 0, 1), output, 1e-6)


@both_flavours
def test_dot_product_attention_has_no_variables_and_returns_the_log_sum_exp(flavour):
    layer = flavour("DotProductAttention")
    assert layer.parameters(QUERY, KEY, VALUE) == {}
    got = compiled(layer)({}, QUERY, KEY, VALUE, is_causal=True, return_residual=True)
    expected = reference.attention(QUERY, KEY, VALUE, np.zeros(got[0].shape), is_causal=True).values
    assert_close(got, (expected["output"], expected["log_sum_exp"]))


STEPS = np.arange(6)
SCATTERED = np.array([[0, 1, 2, 0, 1, 2], [900, 3, 5, 5, 70, 1]])
FULL = 100.0 ** -(np.arange(4) / 4)

# Settings and options; then the frequencies, and the positions of the queries and the keys.
ROTARY = {
    "halves": ({"rope_theta": 100}, {}, FULL, STEPS, STEPS),
    "partly-interleaved": ({"rope_theta": 100, "rope_dim": 4, "rope_interleaved": True}, {}, [1, 0.1], STEPS, STEPS),
    "frequencies": (
        {"rope_frequencies": np.array([0.5, 0.25, 2])},
        {"input_positions": SCATTERED},
        [0.5, 0.25, 2],
        SCATTERED,
        SCATTERED,
    ),
    "shared-positions": ({"rope_theta": 100}, {"input_positions": 2 * STEPS}, FULL, 2 * STEPS, 2 * STEPS),
    "bottom-right": (
        {"rope_theta": 100},
        {"causal_alignment": "bottom_right", "query_seq_lengths": np.array([2, 5]), "query_offset": 3},
        FULL,
        STEPS + np.array([[7], [4]]),
        STEPS,
    ),
}


@pytest.mark.parametrize("case", ROTARY)
@pytest.mark.parametrize(("flavour", "time_major"), [(Nnx, True), pytest.param(Linen, False, marks=pytest.mark.sweep)])
def test_rotary_embeddings(flavour, time_major, case):
    settings, options, frequencies, *positions = ROTARY[case]
    interleaved = settings.get("rope_interleaved", False)
    query, key = (layers.rotate(x, at, frequencies, interleaved) for x, at in zip((QUERY, KEY), positions, strict=True))

    def turn(x):
        return x.swapaxes(0, 1) if time_major and x.ndim > 1 else x

    turned = {name: turn(x) if name == "input_positions" else x for name, x in options.items()}
    layer = flavour("DotProductAttention", time_major=time_major, **settings)
    with jax.numpy_rank_promotion("raise"):
        got = compiled(layer)({}, turn(QUERY), turn(KEY), turn(VALUE), **turned)
    assert_close(turn(np.asarray(got)), layers.attend(query, key, VALUE, **options))


@both_flavours
def test_training_and_evaluation_give_identical_outputs(flavour):
    layer = flavour()

    def loss(parameters):
        output = layer(parameters, X, bias=EVERY_OPTION["bias"])
        return output.sum(), output

    parameters = layer.parameters(X)
    np.testing.assert_array_equal(jax.jit(jax.grad(loss, has_aux=True))(parameters)[1], jax.jit(loss)(parameters)[1])


@pytest.mark.parametrize(
    ("precision", "ambient"),
    [
        (None, None),
        ("fastest", "default"),
        (jax.lax.Precision.HIGHEST, "highest"),
        (("default", "high"), "high"),
        (jax.lax.DotAlgorithmPreset.F32_F32_F32, "F32_F32_F32"),
    ],
)
def test_precision_reaches_the_kernel(precision, ambient):
    def program(function):
        return str(jax.make_jaxpr(function)(QUERY, KEY, VALUE))

    for function in (
        functools.partial(Nnx("DotProductAttention", precision=precision), {}),
        functools.partial(jax_attn.flax_attention_fn, precision=precision),
    ):
        with jax_attn.use_implementation("xla"):
            got = program(function)
            with jax.default_matmul_precision(ambient):
                assert got == program(jax_attn.dot_product_attention)
            assert (got == program(jax_attn.dot_product_attention)) == (precision is None)


def test_options_bound_to_the_function_are_defaults_that_a_call_overrides():
    bound = functools.partial(jax_attn.flax_attention_fn, is_causal=True, query_offset=2)
    layer = Nnx("DotProductAttention", attention_fn=bound, rope_theta=100)
    query, key = layers.rotate(QUERY, STEPS + 2, FULL), layers.rotate(KEY, STEPS, FULL)
    assert_close(
        compiled(layer)({}, QUERY, KEY, VALUE), layers.attend(query, key, VALUE, is_causal=True, query_offset=2)
    )
    assert_close(compiled(layer)({}, QUERY, KEY, VALUE, is_causal=False), layers.attend(query, key, VALUE))


def test_a_linen_function_of_any_keywords_is_given_the_mask():
    layer = Linen(
        attention_fn=lambda query, key, value, **keywords: nn.dot_product_attention(query, key, value, **keywords)
    )
    parameters, mask = layer.parameters(X), np.tril(np.ones((6, 6)))
    assert_close(compiled(layer)(parameters, X, mask=mask), layers.multi_head(parameters, X, is_causal=True))


@both_flavours
@pytest.mark.parametrize("time_major", [False, True])
def test_positions_place_the_rotary_embedding_too_and_keys_may_be_shared(flavour, time_major):
    positions = {"query_positions": np.array([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])}
    positions["key_value_positions"] = np.array([[0, 2, 4, 6, 8, 1]])
    options = {"is_causal": True, "local_window_size": np.array(4), "return_max_logit": True}
    turn = (lambda x: np.swapaxes(x, 0, 1)) if time_major else np.asarray
    layer = flavour("DotProductAttention", rope_frequencies=[1, 0.1], time_major=time_major)
    arrays, turned = (QUERY, KEY[:1], VALUE[:1]), {name: turn(x) for name, x in positions.items()}
    output, largest = compiled(layer)({}, *map(turn, arrays), **turned, **options, precise_gradients=False)

    query, key = (layers.rotate(x, at, [1, 0.1]) for x, at in zip(arrays, positions.values(), strict=False))
    truth = reference.attention(query, key, VALUE[:1], np.zeros((2, 6, 4, 5)), **positions, **options).values
    assert_close((turn(output), largest), (truth["output"], truth["max_logit"]))


@both_flavours
@pytest.mark.parametrize("time_major", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_cache_takes_the_positions_of_its_slots(flavour, time_major):
    """Two tokens of a tree, at the same depth."""
    turn = (lambda x: np.swapaxes(x, 0, 1)) if time_major else np.asarray
    layer, positions = flavour(rope_frequencies=[1, 0.1], time_major=time_major), np.tile([0, 1, 2, 3, 4, 4], (2, 1))
    mask, parameters = (
        np.tri(6, dtype=bool) & ~((np.arange(6)[:, None] == 5) & (np.arange(6) == 4)),
        layer.parameters(X),
    )
    options = {"local_window_size": (2, 0), "return_max_logit": True}
    expected, _ = layer(parameters, turn(X), mask=mask, query_positions=turn(positions), **options)

    _, cache = layer.decode(parameters, layer.empty_cache(turn(X)), turn(X[:, :4]))
    step = functools.partial(layer.decode, parameters, cache, turn(X[:, 4:]), query_positions=turn(positions[:, 4:]))
    (output, largest), _ = step(mask=mask[4:], key_value_positions=turn(positions), **options)
    assert_close(turn(output), turn(expected)[:, 4:])
    assert largest.shape == (2, HEADS)
    with pytest.raises(ValueError, match="The cache keeps no positions"):
        step()


@both_flavours
def test_shared_keys_turn_by_each_examples_own_positions(flavour):
    layer, positions = flavour("DotProductAttention", rope_dim=4, rope_theta=100), np.arange(12).reshape(2, 6) ** 2
    shared, copied = ([x[:1].repeat(count, axis=0) for x in (KEY, VALUE)] for count in (1, 2))
    assert_close(*(layer({}, QUERY, *keys, input_positions=positions) for keys in (shared, copied)))

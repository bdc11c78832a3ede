"""What a cache must remember between calls: padding, overwritten tokens, and examples that sit a call out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from jax_attn import CacheSpec
from support import layers
from support.layers import FEATURES, Linen, Nnx, assert_close, both_flavours, normal

slow = pytest.mark.slow
X, ENCODED = normal(2, 5, FEATURES), normal(2, 4, FEATURES, seed=1)
HEADS = normal(2, 5, 2, 4)
IS_TOKEN = np.array([[False, False, True, True, True], [True] * 5])  # The first example is padded on the left.
WINDOW = {"local_window_size": (3, 0)}
PROMPT = IS_TOKEN[:, :4]
PROMPT_MASKS = {
    "keys": PROMPT[:, None, None],
    "make_attention_mask": PROMPT[:, None, :, None] & PROMPT[:, None, None],
    "slots": np.pad(PROMPT, ((0, 0), (0, 2)), constant_values=True)[:, None, None],
}


def rolling(flavour, slots, **options):
    """An empty cache, and a function from a cache and tokens to the output and the next cache."""
    layer = flavour("DotProductAttention", cache_spec=CacheSpec("rolling", slots=slots))

    @jax.jit
    def decode(cache, x, **more):
        return layer.decode({}, cache, x, x, x, **options, **more)

    return layer.empty_cache(HEADS, HEADS, HEADS), decode


@pytest.mark.parametrize(
    ("flavour", "mask"),
    [(Linen, "keys"), *(pytest.param(Nnx, name, marks=slow) for name in PROMPT_MASKS)],
)
def test_padding_stays_hidden_in_a_rolling_cache(flavour, mask):
    cache, decode = rolling(flavour, 6, **WINDOW)
    padded = np.where(IS_TOKEN[..., None, None], HEADS, np.nan)
    _, cache = decode(cache, padded[:, :4], mask=PROMPT_MASKS[mask])
    expected = layers.attend(HEADS, HEADS, HEADS, is_causal=True, mask=IS_TOKEN[:, None, None], **WINDOW)
    assert_close(decode(cache, HEADS[:, 4:])[0], expected[:, 4:])


@slow
def test_padding_stays_hidden_when_it_comes_a_token_at_a_time():
    cache, decode = rolling(Nnx, 4, **WINDOW)
    expected = layers.attend(HEADS, HEADS, HEADS, is_causal=True, mask=IS_TOKEN[:, None, None], **WINDOW)
    for n in range(5):
        output, cache = decode(cache, HEADS[:, n : n + 1], mask=IS_TOKEN[:, None, None, n : n + 1])
        assert_close(output, expected[:, n : n + 1])


@slow
def test_only_real_queries_say_which_tokens_are_padding():
    cache, decode = rolling(Nnx, 6, **WINDOW)
    mask = np.where(np.arange(4)[:, None] < 3, PROMPT[:, None, None], True)
    _, cache = decode(cache, HEADS[:, :4], mask=mask, query_seq_lengths=np.array([3, 3]))
    expected = layers.attend(HEADS, HEADS, HEADS, is_causal=True, mask=IS_TOKEN[:, None, None], **WINDOW)
    assert_close(decode(cache, HEADS[:, 3:])[0], expected[:, 3:])


@both_flavours
@pytest.mark.parametrize("spec", [CacheSpec(), CacheSpec(dtype=np.int8), CacheSpec("paged", page_size=5)], ids=str)
def test_other_caches_refuse_a_mask_over_the_calls_tokens(flavour, spec):
    layer, prompt = flavour("DotProductAttention", cache_spec=spec), [HEADS[:, :4]] * 3
    options = {"mask": PROMPT_MASKS["keys"], "page_table": [[0], [1]] if spec.kind == "paged" else None}
    cache = layer.empty_cache(HEADS, HEADS, HEADS)
    with pytest.raises(ValueError, match=r"must cover the cache's 5 slots.*`key_value_seq_lengths`"):
        jax.eval_shape(lambda: layer.decode({}, cache, *prompt, **options))


def test_a_lost_key_gives_nan_at_any_position():
    empty, decode = rolling(Linen, 2, **WINDOW)
    for first in (-10, -3, -1, 0, -(2**31), 2**31 - 4):
        cache, are_nan = empty, []
        for n in range(4):
            output, cache = decode(cache, HEADS[:, n : n + 1], query_positions=np.int32([first + n]))
            are_nan.append(np.isnan(output).mean())
        assert are_nan == [0, 0, 1, 1], first


def test_a_rolling_cache_refuses_positions_that_would_wrap_around():
    layer = Nnx("DotProductAttention", cache_spec=CacheSpec("rolling", slots=8))
    decode = functools.partial(layer.decode, query_positions=2**31 - 2 + np.arange(5), **WINDOW)
    with pytest.raises(ValueError, match="`query_positions` must fit int32"):
        jax.eval_shape(decode, {}, layer.empty_cache(HEADS, HEADS, HEADS), HEADS, HEADS, HEADS)


@slow
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("implementation", ["cpu", pytest.param("xla", marks=pytest.mark.sweep)])
def test_nan_that_was_taken_back_from_a_rolling_cache_has_no_effect(implementation, dtype):
    layer = Nnx("DotProductAttention", cache_spec=CacheSpec("rolling", dtype, slots=4))
    decode = jax.jit(functools.partial(layer.decode, {}, local_window_size=(1, 0), implementation=implementation))
    chunk = HEADS[:, :3]
    _, cache = decode(layer.empty_cache(HEADS, HEADS, HEADS), chunk, chunk, chunk)
    spoiled, cache = decode(cache, chunk, chunk, chunk * np.nan)
    assert np.isnan(spoiled).all()
    one = HEADS[:, 3:4]
    output, _ = decode(cache | {"cache_index": cache["cache_index"] - 3}, one, one, one)
    assert_close(output, layers.attend(HEADS, HEADS, HEADS, local_window_size=(1, 0))[:, 3:4], 6e-2)


@slow
@pytest.mark.parametrize("kind", ["dense", "rolling", "paged"])
def test_taking_back_too_many_tokens_is_an_error_or_nan(kind):
    layer = Nnx("DotProductAttention", cache_spec=CacheSpec(kind, slots=32))
    decode = functools.partial(layer.decode, {}, page_table=[[0], [1]] if kind == "paged" else None, **WINDOW)
    cache = layer.empty_cache(HEADS, HEADS, HEADS) | {"cache_index": np.int32([-1, 0])}
    with pytest.raises(ValueError, match="1 of the examples have a negative `cache_index`"):
        decode(cache, HEADS, HEADS, HEADS)
    decode = jax.jit(decode)
    for _ in range(2):
        output, cache = decode(cache, HEADS, HEADS, HEADS)
        assert np.isnan(output).mean(axis=(1, 2, 3)).tolist() == [1, 0]


@slow
def test_a_missing_page_is_an_error_or_nan_unless_its_example_sits_the_call_out():
    layer = Nnx("DotProductAttention", cache_spec=CacheSpec("paged", page_size=5))
    decode = functools.partial(layer.decode, {}, page_table=[[-1], [1]])
    cache = layer.empty_cache(HEADS, HEADS, HEADS)
    with pytest.raises(ValueError, match=r"not in the pool.*`page_table` below 2"):
        decode(cache, HEADS, HEADS, HEADS)
    assert np.isnan(jax.jit(decode)(cache, HEADS, HEADS, HEADS)[0]).mean(axis=(1, 2, 3)).tolist() == [1, 0]
    output, _ = decode(cache | {"cache_index": np.int32([2, 0])}, HEADS, HEADS, HEADS, query_seq_lengths=[0, 5])
    assert not np.asarray(output[0]).any()


@slow
@pytest.mark.parametrize(("queries", "left", "is_freed"), [(1, 2, True), (1, 3, False), (2, 1, True), (2, 2, False)])
def test_a_page_before_the_window_may_be_freed(queries, left, is_freed):
    layer = Nnx("DotProductAttention", cache_spec=CacheSpec("paged", page_size=2))
    decode, table = jax.jit(functools.partial(layer.decode, {}, is_causal=True)), np.arange(6).reshape(2, 3)
    _, cache = decode(layer.empty_cache(HEADS, HEADS, HEADS), *[HEADS[:, :4]] * 3, page_table=table)
    options = {"page_table": np.where(table % 3 == 0, -1, table), "local_window_size": (left, 0)}
    output, _ = decode(cache, HEADS[:, -queries:], HEADS[:, 4:], HEADS[:, 4:], **options)
    if is_freed:
        assert_close(output, layers.attend(HEADS, HEADS, HEADS, local_window_size=(left, 0))[:, -queries:])
    else:
        assert np.isnan(output).all()


def cross(flavour, **settings):
    """Functions for a decoding call and for the full pass, and an empty cache."""
    layer = flavour(cache_spec=CacheSpec("cross"), **settings)
    parameters, cache = layer.parameters(X, ENCODED), layer.empty_cache(*[ENCODED] * (2 if flavour is Linen else 1))
    return functools.partial(layer.decode, parameters), jax.jit(functools.partial(layer, parameters)), cache


@pytest.mark.parametrize("flavour", [Nnx, pytest.param(Linen, marks=slow)])
def test_a_length_of_0_leaves_a_cross_cache_as_it_is(flavour):
    decode, full_pass, cache = cross(flavour)
    decode, others = jax.jit(decode), normal(2, 4, FEATURES, seed=2)
    _, cache = decode(cache, X, ENCODED, key_value_seq_lengths=np.array([4, 3]))
    first, cache = decode(cache, X, others, key_value_seq_lengths=np.array([0, 4]))
    expected = full_pass(X, np.stack([ENCODED[0], others[1]]))
    assert_close((first, decode(cache, X)[0]), (expected, expected))


@slow
@pytest.mark.parametrize(("flavour", "settings"), [(Linen, {}), (Nnx, {"attention_fn": nn.dot_product_attention})])
@pytest.mark.usefixtures("others_may_promote")
def test_a_cross_cache_under_every_key_mask(flavour, settings):
    """Padding on the right is kept. After any other mask, a call must bring one, and then that one decides."""
    eager, full_pass, empty = cross(flavour, **settings)
    decode, everything = jax.jit(eager), np.ones((2, 1, 1, 4), bool)
    for shown in list(np.ndindex(2, 2, 2, 2))[1:]:
        mask = np.array([shown, [1] * 4], bool)[:, None, None]
        expected = full_pass(X, ENCODED, mask=mask)
        first, cache = decode(empty, X, ENCODED, mask=mask)
        assert_close((first, decode(cache, X, mask=mask)[0]), (expected, expected))
        assert_close(decode(cache, X, mask=everything)[0], full_pass(X, ENCODED, mask=everything))
        output = np.asarray(decode(cache, X)[0])
        if list(shown) == sorted(shown, reverse=True):
            assert_close(output, expected)
        else:
            assert np.isnan(output[0]).all()
            assert_close(output[1], expected[1])
            with pytest.raises(ValueError, match="Pass that `mask` with each call"):
                eager(cache, X)


@slow
def test_a_mask_and_lengths_together_in_a_cross_cache():
    decode, full_pass, empty = cross(Nnx)
    decode, mask = jax.jit(decode), np.array([[1, 1, 1, 0], [1, 0, 0, 0]], bool)[:, None, None]
    _, cache = decode(empty, X, ENCODED, mask=mask, key_value_seq_lengths=np.array([2, 3]))
    expected = full_pass(X, ENCODED, key_value_seq_lengths=np.array([2, 3]))
    assert_close(decode(cache, X, mask=np.ones(4, bool))[0], expected)
    output, _ = decode(cache, X)
    assert_close(output[0], expected[0])
    assert np.isnan(output[1]).all()

"""What masks and biases become, and that they are then never built."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_attn
from support import fusing
from support.checked_kernels import kernels_of
from support.fusing import BATCH, HEADS, INPUTS, LENGTH, assert_fused, attention, causal, normal, output_of, scores_of

pytestmark = pytest.mark.interface


def queries(scores):
    return jnp.arange(scores.shape[-2])[:, None]


def keys(scores):
    return jnp.arange(scores.shape[-1])


def ids(scores, size):
    """[batch, length] ids that the program computes, and `fuse` cannot know."""
    return jnp.cumsum(keys(scores) % jnp.array([[size], [size + 2]]) == 0, axis=1)


def hiding(mask, fill=-1e9):
    return lambda scores: jnp.where(mask(scores), scores, fill)


def t5_bias(scores):
    distance = keys(scores) - queries(scores)
    bucket = jnp.minimum(jnp.log1p(abs(distance).astype(np.float32)).astype(np.int32), 3) + 4 * (distance > 0)
    return jnp.asarray(normal(8, HEADS))[bucket].transpose(2, 0, 1)


def after_a_prefix(scores):
    """The first 5 keys are visible unless they are padding, the next 2 always, and the rest causally."""
    batch, _, length, _ = scores.shape
    parts = (ids(scores, 2)[:, None, :5] > 1, jnp.ones((1, 1, 2), bool), causal(length)[None, :, 7:])
    return jnp.concatenate([jnp.broadcast_to(x, (batch, length, x.shape[-1])) for x in parts], axis=-1)[:, None]


def segments(scores):
    return ids(scores, 9)[:, None, :, None] == ids(scores, 9)[:, None, None]


# All of these take linear memory.
COMPUTED = {
    "tril": (hiding(lambda s: causal(s.shape[-1])), "is_causal"),
    "float tril": (hiding(lambda s: jnp.tril(jnp.ones(s.shape[-2:])) != 0), "is_causal"),
    "triu of -inf": (lambda s: s + jnp.triu(jnp.full(s.shape[-2:], -jnp.inf), 1), "is_causal"),
    "ones and zeros": (lambda s: s - 1e10 * (1 - jnp.tri(s.shape[-1])), "is_causal"),
    "added -1e4": (lambda s: s + jnp.where(causal(s.shape[-1]), 0, -1e4), "is_causal"),
    "scaled afterwards": (lambda s: hiding(lambda s: keys(s) <= queries(s))(s) / jnp.sqrt(8), "is_causal"),
    "slice of a larger one": (hiding(lambda s: causal(5000)[: s.shape[-2], : s.shape[-1]]), "is_causal"),
    "window": (hiding(lambda s: abs(keys(s) - queries(s)) <= 5), "local_window_size"),
    "lengths": (hiding(lambda s: keys(s) < ids(s, 2)[:, -1, None, None, None]), "key_value_seq_lengths"),
    "query lengths": (hiding(lambda s: queries(s) <= ids(s, 2)[:, -1, None, None, None]), "query_seq_lengths"),
    "segments": (hiding(segments), "query_segment_ids key_value_segment_ids"),
    "padding": (hiding(lambda s: (ids(s, 9) > 1)[:, None, None]), "mask"),
    "earlier chunks": (hiding(lambda s: keys(s) // 8 <= queries(s) // 8), "mask_mod"),
    "outer product": (
        hiding(lambda s: jnp.einsum("bt,bs->bts", *[1.0 * (ids(s, 9) > 1)] * 2)[:, None] > 0),
        "mask_mod",
    ),
    "stacked masks": (
        hiding(lambda s: jnp.stack([causal(s.shape[-1]), keys(s) + 3 > queries(s)]).all(0)),
        "is_causal local_window_size",
    ),
    "after a prefix": (hiding(after_a_prefix), "mask_mod"),
    "rows by position": (hiding(lambda s: causal(s.shape[-1]).T[3 * ids(s, 2)][:, None]), "mask_mod"),
    "counted ones": (hiding(lambda s: (x := jnp.ones(s.shape[-2:], np.int32)).cumsum(0) >= x.cumsum(1)), "is_causal"),
    "shifted first": (lambda s: hiding(lambda s: causal(s.shape[-1]))(s - s.max(axis=-1, keepdims=True)), "is_causal"),
    "one-hot buckets": (
        lambda s: s + jnp.einsum("kn,tsk->nts", normal(8, HEADS), jax.nn.one_hot(keys(s) - queries(s), 8)),
        "score_mod",
    ),
    "cap": (lambda s: 3 * jnp.tanh(s / 3), "logits_soft_cap"),
    "alibi": (lambda s: s + normal(HEADS, 1, 1) * abs(keys(s) - queries(s)) / 50, "score_mod"),
    "t5": (lambda s: s + t5_bias(s), "score_mod"),
    "bias of the keys": (lambda s: s + jnp.sin(keys(s)), "bias"),
    "a high fill": (hiding(lambda s: causal(s.shape[-1]), -4.0), "score_mod"),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_what_is_computed_from_indices_becomes_an_option_or_a_function(name):
    change, options = COMPUTED[name]
    assert assert_fused(attention(change), *INPUTS) == set(options.split())


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPUTED)
def test_and_is_never_built(name):
    length = 4096
    x = jax.ShapeDtypeStruct((BATCH, length, HEADS, 4), np.float32)
    loss = jax_attn.fuse(lambda *inputs: jnp.square(attention(COMPUTED[name][0])(*inputs)).sum())
    assert fusing.temporary_bytes(jax.grad(loss, (0, 1, 2)), x, x, x) < length**2 / 2


def test_a_causal_model_runs_the_very_call_that_one_would_write():
    def kernel_calls(function):
        lines = jax.jit(function).lower(*INPUTS).as_text().splitlines()
        return [line.partition("backend_config")[2] for line in lines if "custom_call" in line]

    by_hand = kernel_calls(lambda *inputs: jax_attn.dot_product_attention(*inputs, is_causal=True, scale=0.25))
    assert kernel_calls(jax_attn.fuse(fusing.masked_attention)) == by_hand != []


def test_arrays_with_an_entry_for_each_score_get_their_gradients():
    def function(query, key, value, pairs, per_key):
        mask = normal(BATCH, 1, LENGTH, LENGTH) > 0
        return attention(lambda s: jnp.where(mask & causal(), s + pairs + per_key, -1e9))(query, key, value)

    options = assert_fused(function, *INPUTS, normal(HEADS, LENGTH, LENGTH), normal(BATCH, 1, 1, LENGTH))
    assert options == {"bias", "score_mod", "mask", "is_causal"}  # The sum of the biases would be larger than either.


def test_a_bias_of_minus_infinity_still_passes_through_a_cap():
    bias = np.where(normal(LENGTH, LENGTH) > 0, 0, -np.inf).astype(np.float32)
    assert assert_fused(attention(lambda s: jnp.tanh(s + bias)), *INPUTS) == {"bias", "score_mod"}


def test_a_mask_that_kernels_cannot_compute_is_built():
    with jax.enable_x64():
        assert assert_fused(attention(hiding(lambda s: queries(s) * keys(s) % 3 == 0)), *INPUTS) == {"mask"}
        assert assert_fused(fusing.masked_attention, *INPUTS) == {"is_causal"}


@pytest.mark.parametrize(
    ("spread", "sizes"),
    [
        (lambda x: jnp.repeat(x[:, :, :2], 2, axis=2), "batch=2, heads=4, kv_heads=2"),
        (lambda x: jnp.broadcast_to(x[:, :, :1], x.shape), "batch=2, heads=4, kv_heads=1"),
        (lambda x: jnp.tile(x[:, :, :2], (1, 1, 2, 1)), "batch=4, heads=2, kv_heads=2"),
        (lambda x: jnp.repeat(x[:, ::2], 2, axis=1), "batch=2, heads=4, kv_heads=4"),
        (lambda x: jnp.broadcast_to(x[..., :1], x.shape), "batch=2, heads=4, kv_heads=4"),
    ],
    ids=["repeated heads", "one head", "tiled heads", "repeated keys", "repeated features"],
)
def test_repeated_heads_are_not_copied(spread, sizes):
    (site,) = fusing.assert_same(lambda q, k, v: attention()(q, spread(k), spread(v)), *INPUTS)
    assert sizes in site.shape


@pytest.mark.parametrize("axes", ["btnd", "bntd", "tbnd"])
def test_no_layout_is_transposed(axes):
    def function(query, key, value):
        scores = jnp.einsum(f"{axes},{axes.replace('t', 's')}->bnts", query, key)
        return jnp.einsum(f"bnts,{axes.replace('t', 's')}->{axes}", jax.nn.softmax(scores), value)

    inputs = [np.einsum(f"btnd->{axes}", x) for x in INPUTS]
    assert_fused(function, *inputs)
    assert fusing.temporary_bytes(jax_attn.fuse(function), *inputs) < INPUTS[0].nbytes / 2


@pytest.mark.parametrize("constant", ["query", "key", "value"])
def test_an_input_may_be_a_constant(constant):
    def function(query, key, value):
        ramp = jnp.broadcast_to(jnp.arange(LENGTH, dtype=np.float32)[:, None, None], value.shape)
        constants = {"query": jnp.zeros(query.shape), "key": ramp / LENGTH, "value": ramp}
        return attention()(**{"query": query, "key": key, "value": value, constant: constants[constant]})

    assert_fused(function, *INPUTS)


@pytest.mark.parametrize("axes", ["bskd", "bksd"])
def test_a_decoding_step_does_not_transpose_its_cache(axes):
    def function(query, key, value):
        scores = jnp.where(jnp.arange(1000) < 900, jnp.einsum(f"bkgd,{axes}->bkgs", query, key), -1e9)
        return jnp.einsum(f"bkgs,{axes}->bkgd", jax.nn.softmax(scores), value)

    cache = np.einsum(f"bskd->{axes}", normal(2, 1000, 3, 16))
    assert_fused(function, normal(2, 3, 4, 16), cache, cache)
    assert fusing.temporary_bytes(jax_attn.fuse(function), normal(2, 3, 4, 16), cache, cache) < cache.nbytes / 2


def test_a_softmax_over_two_axes_of_an_image():
    def function(*inputs):
        query, key, value = (x.reshape(BATCH, 5, 8, HEADS, -1) for x in inputs)
        scores = jnp.einsum("bxynd,buvnd->bnxyuv", query, key) - abs(jnp.arange(8)[:, None, None] - jnp.arange(8))
        return jnp.einsum("bnxyuv,buvnd->bxynd", jax.nn.softmax(scores, (4, 5)), value)

    assert_fused(function, *INPUTS)


def test_a_sum_of_two_products_is_one_with_more_features():
    def function(query, key, value):
        rotary = jnp.einsum("btnd,bsd->bnts", query[..., :6], value[:, :, 0, :6])
        return output_of(jax.nn.softmax(jnp.einsum("btnd,bsnd->bnts", query, key) + rotary), value)

    assert assert_fused(function, *INPUTS) == set()


def test_a_product_that_is_also_used_alone_is_not_joined():
    def function(query, key, value):
        first, second = (jnp.einsum("btnd,bsnd->bnts", x / 4, key) for x in (query, value))
        return output_of(jax.nn.softmax((first + second) * jnp.tanh(first) * jnp.tanh(second)), value)

    assert_fused(function, *INPUTS)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("widens", ["scores", "everything"])
def test_16_bits_are_no_less_accurate_than_before(dtype, widens):
    def function(query, key, value):
        scores = jnp.where(causal(), scores_of(query, key).astype(np.float32), -1e9)
        weights = jax.nn.softmax(scores)
        return output_of(weights.astype(value.dtype) if widens == "scores" else weights, value)

    inputs = [jnp.asarray(x, dtype) for x in INPUTS]
    (site,) = jax_attn.fuse(function).explain(*inputs).sites
    assert site.shape.startswith(np.dtype(dtype).name if widens == "scores" else "float32")
    exact = fusing.results_and_gradients(function, *(x.astype(np.float32) for x in inputs))
    fused, original = (
        jax.tree.map(np.float32, fusing.results_and_gradients(each, *inputs))
        for each in (jax_attn.fuse(function), function)
    )
    assert fusing.largest_error(fused, exact) <= 1.5 * fusing.largest_error(original, exact)


def test_the_products_precision_reaches_the_choice_of_kernel():
    def function(query, key, value, precision):
        scores = jnp.einsum("btnd,bsnd->bnts", query, key, precision=precision)
        return output_of(jax.nn.softmax(scores), value)

    with jax_attn.use_implementation(None, arch="sm_80"):
        usual, highest = (
            [each.name for each in kernels_of(jax_attn.fuse(functools.partial(function, precision=precision)), *INPUTS)]
            for precision in (None, lax.Precision.HIGHEST)
        )
    assert usual and highest == [f"{name}_split_tf32" for name in usual]


def test_a_branch_on_the_scores_does_not_hide_their_other_uses():
    assert_fused(attention(lambda scores: jnp.where(2 * scores > 1, 0.5, scores)), *INPUTS)

    def function(query, key, value):
        first, second = (jnp.einsum("btnd,bsnd->bnts", x / 4, key) for x in (query, value))
        return output_of(jax.nn.softmax(jnp.where(first + second > 0, 0.5, first * second)), value)

    assert_fused(function, *INPUTS)

"""Rows that a mask or a bias hides whole keep the library's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType

import jax_attn
from support.harness import SM80, SM90
from support.random_library_calls import NO_DROPS, Draw, assert_the_patch_changes_nothing

LENGTH = 40  # More keys than fit one word of a packed mask.
IS_TOKEN = np.arange(LENGTH) >= np.array([[0], [35]])  # The second example is padded on the left.
PADDING = IS_TOKEN[:, None, :, None] & IS_TOKEN[:, None, None, :]
KEY = jax.random.key(0)


def inputs_of(dtype=np.float32):
    draw = Draw(0, dtypes=(dtype,))
    return {name: draw.normal(2, LENGTH, 2, 8) for name in ("query", "key", "value")}


def additive(is_kept, hidden, dtype=np.float32):
    return np.where(is_kept, 0, float(hidden)).astype(dtype)


def by_linen(inputs, fixed):
    return nn.dot_product_attention(**inputs, **fixed)


def by_linen_with_dropout(inputs, fixed):
    return nn.dot_product_attention(**inputs, **fixed, dropout_rate=NO_DROPS, dropout_rng=KEY)


def by_causal_jax_nn(inputs, fixed):
    return jax.nn.dot_product_attention(**inputs, **fixed, is_causal=True, return_residual=True)


@pytest.mark.interface
def test_a_padded_query_gets_the_mean_of_the_values():
    inputs, mask = inputs_of(), nn.make_attention_mask(IS_TOKEN, IS_TOKEN)
    with jax_attn.patch():
        output = jax.jit(by_linen)(inputs, {"mask": mask})
    np.testing.assert_allclose(output[1, 0], inputs["value"][1].mean(axis=0), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "dtype", "bias", "fixed"),
    [
        (by_causal_jax_nn, np.float32, additive(IS_TOKEN[:, None, None], np.finfo(np.float32).min), {}),
        (by_linen, np.float32, additive(PADDING, np.finfo(np.float32).min), {"mask": np.tri(LENGTH)}),
        (by_linen, np.float32, additive(PADDING, -np.inf), {"mask": np.tri(LENGTH)}),
        (by_linen, jnp.bfloat16, additive(PADDING, -1e4, jnp.bfloat16), {}),
        (by_linen, np.float32, None, {"bias": PADDING, "mask": PADDING}),
        (by_linen, np.float32, None, {"mask": additive(PADDING, -1e9)}),
    ],
    ids=["hidden keys win", "hidden keys tie", "-inf", "rounded away", "boolean bias", "additive mask"],
)
def test_a_bias_and_a_mask_mean_what_they_do_in_the_library(function, dtype, bias, fixed):
    inputs = inputs_of(dtype) | ({} if bias is None else {"bias": bias})
    assert_the_patch_changes_nothing(function, inputs, fixed, dtype)


@pytest.mark.slow
def test_each_padded_query_has_its_own_dropout():
    """With the identity for values, the output is the weights."""
    inputs = inputs_of() | {"value": np.broadcast_to(np.eye(LENGTH, dtype=np.float32)[:, None], (2, LENGTH, 2, LENGTH))}
    attention = jax.jit(lambda: nn.dot_product_attention(**inputs, mask=PADDING, dropout_rate=0.25, dropout_rng=KEY))
    with jax_attn.patch():
        weights = np.asarray(attention())[1, :35]
    is_kept = weights != 0
    np.testing.assert_allclose(weights[is_kept], 1 / LENGTH / 0.75, rtol=1e-5)
    assert 0.7 < is_kept.mean() < 0.8 and len(np.unique(is_kept[:, 0], axis=0)) == 35
    assert (is_kept[:, 0] == is_kept[:, 1]).all()  # As `broadcast_dropout` says.


@pytest.mark.parametrize(
    "axis_type",
    [pytest.param(AxisType.Explicit, marks=pytest.mark.slow), pytest.param(AxisType.Auto, marks=pytest.mark.sweep)],
    ids=["explicit", "auto"],
)
@pytest.mark.parametrize("function", [by_linen, by_linen_with_dropout, by_causal_jax_nn])
def test_on_a_mesh(function, axis_type):
    inputs, fixed = inputs_of(), {"mask": PADDING}
    if function is by_causal_jax_nn:
        fixed |= {"bias": additive(IS_TOKEN[:, None, None], -np.inf), "key_value_seq_lengths": np.int32([9, 38])}
    expected = jax.jit(function)(inputs, fixed)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)), jax_attn.patch():
        got = jax.jit(function)(
            jax.device_put(inputs, jax.P("data", None, "model")), jax.device_put(fixed, jax.P("data"))
        )
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-5), got, expected)


@pytest.mark.sweep
@pytest.mark.parametrize("gpu", [SM80, SM90], ids=str)
@pytest.mark.parametrize("hidden", [None, -np.inf, jnp.finfo(jnp.bfloat16).min])
def test_on_the_cuda_kernels(gpu, hidden):
    inputs = inputs_of(jnp.bfloat16)
    if hidden is not None:
        inputs["bias"] = additive(IS_TOKEN[:, None, None], hidden, jnp.bfloat16)
    mask = PADDING if hidden is None else np.tri(LENGTH)
    with gpu.active():
        assert_the_patch_changes_nothing(
            by_linen_with_dropout, inputs, {"mask": mask}, jnp.bfloat16, gpu.implementation
        )


@pytest.mark.slow
@pytest.mark.parametrize("function", [by_linen, by_linen_with_dropout, by_causal_jax_nn])
def test_they_take_linear_memory(function):
    """One byte for each score of one head would be 64 MiB."""
    inputs = dict.fromkeys(("query", "key", "value"), jax.ShapeDtypeStruct((1, 8192, 2, 8), np.float32))
    fixed = {"mask": jax.ShapeDtypeStruct((1, 1, 1, 8192), bool)}
    if function is by_causal_jax_nn:
        inputs["bias"] = jax.ShapeDtypeStruct((1, 2, 1, 8192), np.float32)
    gradient = jax.jit(jax.grad(lambda *arguments: (jax.tree.leaves(function(*arguments))[0] ** 2).sum()))
    with jax_attn.patch():
        assert gradient.lower(inputs, fixed).compile().memory_analysis().temp_size_in_bytes < 16 * 2**20


@pytest.mark.interface
def test_a_bias_and_a_mask_of_symbolic_lengths():
    batch, length = jax.export.symbolic_shape("b, t")
    inputs = dict.fromkeys(("query", "key", "value"), jax.ShapeDtypeStruct((batch, length, 2, 8), np.float32))
    fixed = {name: jax.ShapeDtypeStruct((batch, 1, 1, length), kind) for name, kind in (("mask", bool), ("bias", "f"))}
    with jax_attn.patch(report=True) as patch:
        assert jax.eval_shape(by_causal_jax_nn, inputs, fixed)[0].shape == inputs["query"].shape
    assert [call.implementation for call in patch.calls] == ["cpu"]


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_a_call_without_scores(batch, queries, keys):
    query, key = (np.ones((batch, length, 2, 8), np.float32) for length in (queries, keys))
    bias = np.zeros((batch, 1, queries, keys), np.float32)
    with jax_attn.patch():
        output = jax.jit(jax.nn.dot_product_attention)(query, key, key, bias, bias == 0)
    np.testing.assert_array_equal(output, np.zeros_like(query))


def test_an_eager_call_does_not_alarm_debug_infs():
    def total(inputs):
        return jax.nn.dot_product_attention(**inputs, mask=PADDING).sum()

    inputs = inputs_of()
    with jax.debug_infs(), jax_attn.patch():
        assert np.isfinite(total(inputs)) and np.isfinite(jax.grad(total)(inputs)["value"]).all()

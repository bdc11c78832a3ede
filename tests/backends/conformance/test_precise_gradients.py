"""`precise_gradients`: as accurate as unfused attention, in little memory, and with no change to the output."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import derivatives, reference
from support.hard_gradients import dominant_key, large_means, relative_error
from support.harness import (
    assert_matches_reference,
    check,
    make_inputs,
    on_backends,
    on_the_kernels,
    poison_beyond_lengths,
    run,
)

BF16 = jnp.bfloat16
GRADIENTS = ("d_query", "d_key", "d_value")
DROPOUT = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
hard_cases = pytest.mark.parametrize("case", [dominant_key, large_means])


def assert_matches_with_d_query_last(backend, got, inputs, request, *, misses_on):
    """On a GPU, dQ is an expected miss for the family `misses_on`. It is checked last, so it hides no other's."""
    assert got["output"].dtype == inputs["query"].dtype
    assert_matches_reference(backend, {name: x for name, x in got.items() if name != "d_query"}, inputs)
    if backend.platform == "cuda" and backend.implementation == misses_on:
        request.applymarker(pytest.mark.xfail(reason="tensor cores truncate their sums", raises=AssertionError))
    assert_matches_reference(backend, {"d_query": got["d_query"]}, inputs)


@hard_cases
def test_gradients_are_nearly_as_good_as_those_of_jax_nn(backend, case):
    inputs = case()
    truth = reference.attention(**inputs).values
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=inputs["is_causal"])
        pull_back = jax.vjp(attend, inputs["query"], inputs["key"], inputs["value"])[1]
        theirs = dict(zip(GRADIENTS, pull_back(jnp.asarray(inputs["d_output"])), strict=True))
    ours = check(backend, inputs)
    for name in GRADIENTS:
        error, allowed = (relative_error(each[name], truth[name]) for each in (ours, theirs))
        print(f"{name}: {error:.2%} off, and {allowed:.2%} with jax.nn")
        assert error <= 2 * allowed, name


@on_the_kernels
@hard_cases
def test_the_rule_of_accuracy_rejects_gradients_from_a_rounded_output(backend, case):
    inputs = case()
    got = run(inputs | {"precise_gradients": False})
    truth = reference.attention(**inputs).values
    print(*(f"{name}: {relative_error(got[name], truth[name]):.2%} off" for name in GRADIENTS), sep="\n")
    for name in ("d_query", "d_key")[: 2 if case is dominant_key else 1]:
        with pytest.raises(AssertionError, match=name):
            assert_matches_reference(backend, {name: got[name]}, inputs)


@pytest.mark.parametrize(
    "inputs",
    [
        dominant_key() | DROPOUT | {"sinks": np.array([2, -1], np.float32)},
        large_means(np.float16, 1, 1600) | {"key_value_seq_lengths": np.array([1593], np.int32)},
        large_means(np.float16, 9, 9),
    ],
    ids=["dropout and sinks", "splits", "tiny"],
)
def test_every_kernel_keeps_a_remainder_and_the_same_output(backend, inputs, request):
    differentiated = run(poison_beyond_lengths(inputs))
    arguments = {name: x for name, x in inputs.items() if name != "d_output"}
    output, log_sum_exp = jax_attn.dot_product_attention(**arguments, return_residual=True)
    np.testing.assert_array_equal(output, differentiated["output"], strict=True)
    np.testing.assert_array_equal(log_sum_exp, differentiated["log_sum_exp"])
    misses_on = "cuda_sm90" if inputs["key"].shape[1] > 1000 else None
    assert_matches_with_d_query_last(backend, differentiated, inputs, request, misses_on=misses_on)


@on_backends("cuda_sm80")
@hard_cases
def test_tf32_products_get_precise_gradients_too(backend, case, request):
    """Queries and keys need no rounding here, which would hide the others."""
    inputs = case(np.float32)
    inputs |= {name: reference.round_to_tf32(inputs[name]) for name in ("query", "key")}
    misses_on = "cuda_sm80" if case is dominant_key else None
    assert_matches_with_d_query_last(backend, run(inputs), inputs, request, misses_on=misses_on)


@hard_cases
def test_tangents(backend, case):
    inputs = case()
    error = relative_error(*(f(inputs, ["jvp"])["jvp output"] for f in (derivatives.run, derivatives.expected)))
    assert error < 0.01


@pytest.mark.filterwarnings("ignore:jax_attn runs derivatives above")
@pytest.mark.parametrize("order", ["vjp-of-vjp", pytest.param("jvp-of-jvp", marks=pytest.mark.sweep)])
@on_backends("cpu", "blockwise", "cuda_sm80", "cuda_sm90")
def test_second_derivatives_are_within_a_rounding(backend, order):
    inputs = large_means()
    got, expected = derivatives.run(inputs, [order]), derivatives.expected(inputs, [order])
    for name in got:
        assert relative_error(got[name], expected[name]) < 2.0**-8, name


def test_the_gradients_that_a_single_key_cancels_are_only_rounding_noise(backend):
    """A known limit of docs/reference/accuracy.md: naive attention is exact here."""
    dtype, dim = backend.dtypes[-1], 128
    inputs = make_inputs(1, 1024, 1, heads=1, dim=dim, dtype=dtype)
    rounding = 2.0**-10 if backend.has_tf32 else 2.0**-23  # float16's and TF32's
    got, sizes = run(inputs), reference.attention(**inputs).sizes
    for name in ("d_query", "d_key"):
        assert np.abs(got[name]).max() <= dim**0.5 * rounding * sizes[name].max(), name

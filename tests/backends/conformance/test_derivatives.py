"""Each order of derivative against plain JAX in float64, with empty rows and with NaN beyond the lengths."""

import numpy as np
import pytest

from support.accuracy import slopes_may_miss
from support.derivative_inputs import with_all_that_is_learned, with_lengths
from support.derivatives import FIRST, SECOND, THIRD, check
from support.harness import make_inputs
from support.random_cases import random_case
from support.random_programs import LEARNED, random_score_mod

sweep = pytest.mark.sweep
beyond_the_kernels = pytest.mark.filterwarnings("ignore:jax_attn runs derivatives above")


def most_exact(backend):
    return backend.dtypes[-1]


def check_in_its_dtype(backend, inputs, orders):
    """A precise second derivative in 16 bits would leave nothing to the CUDA kernels. It has tests of its own."""
    check(backend, inputs | {"precise_gradients": False}, orders)


def expect_a_miss(request, reason):
    """For a known limit of docs/reference/accuracy.md."""
    request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


@pytest.mark.quick_on("cuda_sm80")
def test_forward_mode(backend):
    check(backend, with_lengths(most_exact(backend)), FIRST)


def test_forward_mode_with_all_that_is_learned(backend):
    check(backend, with_all_that_is_learned(most_exact(backend)), FIRST)


@beyond_the_kernels
def test_second_derivatives(backend):
    check_in_its_dtype(backend, with_lengths(most_exact(backend)), SECOND)


@pytest.mark.slow
@beyond_the_kernels
def test_second_derivatives_with_all_that_is_learned(backend, request):
    if backend.implementation == "blockwise":
        expect_a_miss(request, "distances multiply the rounding in the output's second derivative along the slopes")
    check_in_its_dtype(backend, with_all_that_is_learned(most_exact(backend)), SECOND)


@pytest.mark.slow
@beyond_the_kernels
def test_third_derivatives(backend):
    check_in_its_dtype(backend, with_lengths(most_exact(backend), 20, 30, sinks=np.array([0.5, -1], np.float32)), THIRD)


@sweep
@beyond_the_kernels
def test_third_derivatives_with_all_that_is_learned(backend):
    with slopes_may_miss(backend.implementation == "cpu"):
        check_in_its_dtype(backend, with_all_that_is_learned(most_exact(backend), 20, 30), THIRD)


@sweep
@beyond_the_kernels
@pytest.mark.parametrize(("sizes", "orders"), [((70, 90), SECOND), ((20, 30), THIRD)], ids=["second", "third"])
def test_higher_derivatives_with_all_but_the_slopes_learned(backend, sizes, orders):
    inputs = with_all_that_is_learned(most_exact(backend), *sizes)
    check_in_its_dtype(backend, inputs | {"alibi_slopes": inputs["alibi_slopes"].tolist()}, orders)


@pytest.mark.slow
@beyond_the_kernels
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=sweep) for seed in range(1, 24))])
def test_random_combination(backend, seed, request):
    if (backend.implementation, seed) == ("blockwise", 21):
        expect_a_miss(request, "a gradient of a gradient with two or three keys at head dim 256")
    inputs, layout = random_case(100 + seed, dtypes=backend.dtypes)
    if "alibi_slopes" in inputs and not inputs["precise_gradients"]:  # Their second derivative needs precise gradients.
        inputs["alibi_slopes"] = inputs["alibi_slopes"].tolist()
    check(backend, inputs, ("jvp", SECOND[seed % len(SECOND)]), layout=layout)


@pytest.mark.slow
@beyond_the_kernels
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=sweep) for seed in range(1, 8))])
def test_random_functions(backend, seed):
    inputs = make_inputs(2, 70, 90, dim=16, dtype=most_exact(backend), seed=seed)
    inputs["learned"] = np.random.default_rng(seed).standard_normal((2, LEARNED), np.float32)
    check_in_its_dtype(
        backend, inputs | {"score_mod": random_score_mod(seed, 2, 200)}, ("jvp", SECOND[seed % len(SECOND)])
    )

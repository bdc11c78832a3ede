"""At the highest matmul precision, the CUDA kernels meet float32's rule of accuracy, on tensor cores that truncate."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_attn
from support import derivatives, pools
from support.derivative_inputs import with_all_that_is_learned
from support.harness import HARDWARE, SPLIT_TF32, assert_matches_reference, check, make_inputs, run
from support.invariance import Scenario
from support.random_cases import random_case

sweep = pytest.mark.sweep
BACKENDS = [SPLIT_TF32, *(dataclasses.replace(each, is_highest=True) for each in HARDWARE[:1])]
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("backend", BACKENDS, ids=str, indirect=True)]


def seeds(quick, count):
    return pytest.mark.parametrize("seed", [x if x == quick else pytest.param(x, marks=sweep) for x in range(count)])


@seeds(6, 12)
def test_random_options(backend, seed, request):
    if seed == 0:
        reason = "with 10 queries of 8 features, roundings do not average out: see docs/reference/accuracy.md"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    inputs, layout = random_case(seed, dims=(8, 19, 32, 64, 128), dtypes=backend.dtypes)
    check(backend, inputs, layout=layout)


@pytest.mark.parametrize("dim", [16, pytest.param(256, marks=sweep)])
def test_long_sums_of_one_sign_do_not_drift(backend, dim):
    """Each truncation would err in the same direction. Batch invariance keeps the keys in one split."""
    inputs = {name: abs(x) for name, x in make_inputs(1, 72, 1000, heads=1, dim=dim, dtype=np.float32).items()}
    got = run(inputs | {"batch_invariant": True})
    del got["d_query"]  # Its large terms cancel here, which is a known limit of docs/reference/accuracy.md.
    assert_matches_reference(backend, got, inputs)


def test_derivatives_of_all_that_is_learned(backend):
    derivatives.check(backend, with_all_that_is_learned(np.float32), derivatives.FIRST)


def test_a_soft_cap(backend):
    """The cap multiplies the absolute error of its tanh."""
    inputs = make_inputs(1, 40, 70, heads=1, dim=16, dtype=np.float32)
    check(backend, inputs | {"logits_soft_cap": 50.0, "scale": 0.5})


@pytest.mark.parametrize("stored", [np.int8, pytest.param(None, marks=sweep)])
def test_pages(backend, stored):
    pool = pools.Pool([300, 45], [1, 20], dtype=np.float32, dim=16, stored=stored, scales="tokens")
    for name in ("key", "value") if stored else ():  # With these scales, the stored numbers no longer fit TF32.
        pool.arguments[f"{name}_scales"] *= np.float32(1 + 2**-12)
        pool.dense[name] *= np.float32(1 + 2**-12)
    pool.check(backend, ragged=True)


@sweep
def test_batch_invariance(backend):
    Scenario(0, longest=100, cuts=1, dtype=np.float32).check()


def test_infinities_and_nan_spread_as_in_float32(backend):
    """The low part of an infinity would be NaN, and its product with another number's could have the wrong sign."""
    inputs = make_inputs(1, 8, 40, heads=3, dim=16, dtype=np.float32)
    query, key, value = 1e4 * abs(inputs["query"]), inputs["key"] / 1e4, inputs["value"]
    query[0, 0, :, 3], key[0, 7, :, 3] = 1, -np.inf  # That key is hidden.
    key[0, 9, :, 4] = np.finfo(np.float32).min  # So is this one, though it would round to an infinite TF32.
    value[0, 5, 0, 2], value[0, 6, 0, 9] = np.inf, -np.inf
    value[0, 5, 1, 2] = key[0, 3, 2, 1] = np.uint32(0x7FFFFFFF).view(np.float32)  # The NaN that GPUs make.

    with np.errstate(all="ignore"):
        weights = np.exp(np.einsum("btnd,bsnd->bnts", query.astype(float), key) / 4)
        expected = np.einsum("bnts,bsnd->btnd", weights / weights.sum(-1, keepdims=True), value)
    assert np.isinf(expected[:, :, 0]).sum() == 16 and not np.isnan(expected[:, :, 0]).any()
    np.testing.assert_allclose(jax.jit(jax_attn.dot_product_attention)(query, key, value), expected, atol=1e-6)

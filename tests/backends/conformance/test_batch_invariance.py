"""With `batch_invariant=True`, a token has the same bits however its sequence is cut, paged, packed and batched."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import check, make_inputs, on_backends
from support.invariance import Scenario, assert_same_bits
from support.random_cases import random_case

sweep = pytest.mark.sweep
pytestmark = on_backends("cpu", "cuda_sm80")


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=sweep) for seed in range(2, 24))])
def test_random_cuts_pages_and_batches(backend, seed):
    Scenario(seed, longest=200 if backend.arch else 1300, cuts=1 if backend.arch else 3).check()


@pytest.mark.parametrize("stored", [np.int8, pytest.param(jnp.float8_e4m3fn, marks=sweep)])
def test_a_quantised_cache_is_read_alike_in_any_chunks(backend, stored):
    tokens = 150 if backend.arch else 600
    inputs = make_inputs(1, tokens, heads=4, key_heads=2, dim=32, dtype=jnp.bfloat16)
    empty = jax_attn.KVCache.create(inputs["key"].shape, dtype=stored)

    @jax.jit
    def step(cache, query, key, value):
        cache = cache.append(key, value)
        return cache, cache.attend(query, batch_invariant=True, return_residual=True)

    def in_chunks(*ends):
        cache, parts = empty, []
        for begin, end in itertools.pairwise((0, *ends)):
            cache, results = step(cache, *(inputs[name][:, begin:end] for name in ("query", "key", "value")))
            parts.append(results)
        return [np.concatenate(each, axis=1) for each in zip(*parts, strict=True)]

    assert_same_bits(in_chunks(tokens - 2, tokens - 1, tokens), in_chunks(tokens))


def test_a_neighbour_with_huge_scores_changes_nothing(backend):
    inputs = make_inputs(1, 16, 100, dim=16, dtype=jnp.bfloat16)
    calm = inputs.pop("query")
    wild = calm * np.where(np.arange(16) % 8 < 7, 1, 1e6).astype(calm.dtype)[:, None, None]
    options = {"batch_invariant": True, "return_residual": True}
    found = [jax_attn.dot_product_attention(query, inputs["key"], inputs["value"], **options) for query in (calm, wild)]
    assert_same_bits(*([x[:, :7] for x in each] for each in found))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=sweep) for seed in range(1, 12))])
def test_results_and_gradients_are_right(backend, seed):
    inputs, layout = random_case(200 + seed, longest=200 if backend.arch else 1000)
    for name in ("query_segment_ids", "key_value_segment_ids", "dropout_rate"):
        inputs.pop(name, None)
    check(backend, inputs | {"batch_invariant": True}, layout=layout)


def test_no_sequences_give_zeros(backend):
    x = np.ones((5, 2, 16), jnp.bfloat16)
    assert not jax_attn.varlen_attention(x, x, x, [0], batch_invariant=True).any()

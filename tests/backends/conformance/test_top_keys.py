"""`top_keys` and its first derivatives against NumPy, on each implementation."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn._backends import blockwise
from jax_attn._backends import ranking as plain_jax
from support import ranking
from support.harness import on_backends
from support.layouts import LAYOUTS
from support.ranking import check, every_mask, ranking_inputs, with_cotangent, with_nan_where_unseen

pytestmark = [
    on_backends("cpu", "cuda_sm80", "blockwise", "xla"),
    pytest.mark.filterwarnings("ignore:`top_keys` runs on `blockwise`.*only the CPU has a kernel for its derivatives"),
]
sweep = pytest.mark.sweep


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=sweep) for seed in range(2, 30))])
def test_random_rankings(backend, seed):
    inputs, layout = ranking.random_ranking_case(seed)
    check(with_cotangent(with_nan_where_unseen(inputs)), layout)


@pytest.mark.quick_on("blockwise")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_mask_over_several_chunks(backend, layout, monkeypatch):
    monkeypatch.setattr(plain_jax, "_CHUNK_ON_CPU", 2 * 6 * 150 * 16)
    monkeypatch.setattr(plain_jax, "_CHUNK_ELSEWHERE", 2 * 2 * 150 * 40)
    monkeypatch.setattr(blockwise, "_MOST_GATHERED", 20 * 32 * 16)
    inputs = ranking_inputs(heads=6, key_heads=2, dtype=jnp.bfloat16, block_size=1 + 2 * LAYOUTS.index(layout))
    check(with_cotangent(with_nan_where_unseen(inputs | every_mask(inputs))), layout)


@pytest.mark.quick_on("blockwise")
@pytest.mark.parametrize("layout", [LAYOUTS[0], *(pytest.param(x, marks=sweep) for x in LAYOUTS[1:])], ids=str)
def test_keys_as_a_cache_stores_them(backend, layout):
    inputs, from_a_cache = ranking.cached_case("paged", "int8", layers=2, queries=3, heads=6, key_heads=2)
    check(inputs, layout, from_a_cache)


@pytest.mark.parametrize("block_size", [1, 4])
def test_nan_comes_first_the_zeros_tie_and_minus_infinity_is_left_out(backend, block_size):
    scores = [-0.0, -np.inf, 0.0, -1, np.inf, -np.nan, 5, np.nan, *[-np.inf] * 4, -0.0, -3e38, np.nan, 3e38, -2]
    inputs = {"query": np.ones((1, 1, 1, 1), np.float32), "key": np.float32(scores).reshape(1, -1, 1, 1)}
    indices = ranking.compiled(inputs := inputs | {"count": 14, "block_size": block_size})()["indices"]
    wanted = [5, 7, 14, 4, 15, 6, 0, 2, 12, 3, 16, 13] if block_size == 1 else [1, 3, 0, 4]
    assert indices.ravel().tolist() == wanted + [-1] * (14 - len(wanted))
    check(inputs)


def test_a_blocks_gradient_goes_to_the_first_of_its_best_keys(backend):
    inputs = ranking_inputs(1, 3, 300, count=2, block_size=100, relu=False)
    check(with_cotangent(inputs | {"key": np.tile(inputs["key"][:, :3], (1, 100, 1, 1))}))


def test_nan_passes_the_relu_and_reaches_only_the_queries_that_see_it(backend):
    inputs = ranking_inputs(1, 70, 70, is_causal=True)
    inputs["key"][0, 40, 0, 3] = np.nan
    got = ranking.compiled(inputs)()
    assert (np.isnan(got["scores"]).any(axis=(0, 2, 3)) == (np.arange(70) >= 40)).all()
    ranking.assert_equal(got, ranking.expected(inputs))


@pytest.mark.parametrize("relu", [True, pytest.param(False, marks=sweep)])
def test_normal_values(backend, relu):
    inputs = ranking.with_normal_values(ranking_inputs(1, 80, 400, 8, dim=72, relu=relu, count=50, is_causal=True))
    ranking.assert_best_up_to_rounding(ranking.compiled(inputs)(), inputs, 2.0 ** -(12 if backend.has_tf32 else 24))

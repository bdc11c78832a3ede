"""Decoding from pages: what the kernel loads, how it divides the work, and what ptxas says of it."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cuda import kv_cache
from jax_attn._backends.cuda.sm80 import Sm80
from jax_attn._backends.cuda.sm90 import Sm90
from jax_attn._problem.masks import KEY_LENGTHS, QUERY_LENGTHS
from jax_attn._problem.storage import QUERY_STARTS
from support import pools
from support.cuda.paged_calls import LATENT, paged_arguments, paged_launch, paged_problem
from support.harness import SM80
from support.pools import FLOAT8, INT8, Pool

sweep = pytest.mark.sweep
BF16 = jnp.bfloat16


@pytest.mark.parametrize(
    ("more", "bytes_of_a_token"),
    [
        ({"heads": 6, "stored": INT8, "scales": "tokens"}, 2 * 64),
        pytest.param({"heads": 16}, 2 * 64 * 2, marks=sweep),
        pytest.param({"heads": 14, "page_size": 5}, 2 * 64 * 2, marks=sweep),
        pytest.param({"heads": 64, **LATENT}, 576 * 2, marks=sweep),
    ],
    ids=str,
)
@pytest.mark.parametrize("ragged", [True, pytest.param(False, marks=sweep)])
@pytest.mark.slow
def test_each_cached_byte_is_loaded_once(more, bytes_of_a_token, ragged):
    """Besides the cache, the kernel loads only the queries, once for each split of the keys."""
    pool = Pool([127, 50, 1], [1, 1, 1], dtype=BF16, **more)
    with SM80.active() as launches:
        pools.run(pool.ragged(spare_rows=0) if ragged else pool.padded())
    ((_, report),) = launches
    assert report.copied_bytes == pool.lengths.sum() * bytes_of_a_token + pool.dense["query"].nbytes


CALLS = {
    "decode": {},
    "int8": {"stored": INT8},
    "float8": {"stored": FLOAT8},
    "with prefill": {"rows": 4096},
    "int8 with prefill": {"rows": 4096, "stored": INT8},
    "a group of 7": {"heads": 28, "key_heads": 4, "rows": 512},
    "latent": {"heads": 128, **LATENT},
    "latent in float8": {"heads": 16, "stored": FLOAT8, **LATENT},
}


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        (arch, name) if (arch, name) == ("sm_90", "int8") else pytest.param(arch, name, marks=sweep)
        for arch in ("sm_80", "sm_86", "sm_90")
        for name in CALLS
    ],
)
def test_nothing_spills(arch, name):
    launch = paged_launch(arch, implementation="cuda_sm80", **CALLS[name])
    assert (launch.kernel.spill_bytes, launch.kernel.stack_bytes) == (0, 0)


@pytest.mark.parametrize(
    "lengths",
    [[32768] + [300] * 63, [32768] + [0] * 63, [1000] * 64, list(range(0, 32768, 512))],
    ids=["one long", "one", "equal", "rising"],
)
def test_work_tiles_follow_the_real_lengths(lengths):
    """On an H100, no work tile has many more keys than its fair share, or than the shortest useful split."""
    problem, lengths = paged_problem("sm_90"), np.int32(lengths)
    tiles, ones = Sm80.forward_kernel.tiles_for(problem), np.ones(64, np.int32)
    schedule = kv_cache._varlen_schedule(
        problem, {KEY_LENGTHS: lengths, QUERY_LENGTHS: ones, QUERY_STARTS: ones.cumsum(dtype=np.int32) - 1}, tiles
    )
    assert tiles.splits * problem.key_heads >= 132 and schedule["work_tile_ends"][-1] <= kv_cache.max_work_tiles(
        problem, tiles
    )
    assert (lengths / np.asarray(schedule["example_splits"])).max() <= max(1.01 * lengths.sum() / tiles.splits, 128)


def test_a_batch_that_would_leave_multiprocessors_idle_is_split():
    """The partial results of so many wide heads fit only 16 splits, but each sequence needs only a few."""
    problem, ones = paged_problem("sm_90", sequences=32, heads=128, **LATENT), np.ones(32, np.int32)
    tiles = Sm90.forward_kernel.tiles_for(problem)
    arrays = {KEY_LENGTHS: 4096 * ones, QUERY_LENGTHS: ones, QUERY_STARTS: ones.cumsum(dtype=np.int32) - 1}
    work_tiles = kv_cache._varlen_schedule(problem, arrays, tiles)["work_tile_ends"][-1]
    assert tiles.splits == 16 and 132 // 2 <= work_tiles <= kv_cache.max_work_tiles(problem, tiles)


@pytest.mark.parametrize(
    ("call", "family", "detail"),
    [
        ({}, "cuda_sm80", "fills 4 of a tile's 128 rows"),
        ({"rows": 256}, "cuda_sm80", "fills 16 of a tile's 128 rows"),
        ({"rows": 2048}, "cuda_sm90", "4 heads in a tile, keys split 4 ways, pages loaded by TMA 16 keys at a time"),
        ({"rows": 8192, "heads": 28, "key_heads": 4, "page_size": 256}, "cuda_sm90", "7 heads in a tile"),
        ({"rows": 8192, "page_size": 1}, "cuda_sm90", "copied by a warpgroup"),
        ({"rows": 8192, "stored": INT8}, "cuda_sm90", "copied by a warpgroup"),
        ({"rows": 8192, "stored": np.float32}, "cuda_sm80", "more than 16 bits"),
        ({"rows": 8192, "dim": 512}, "cuda_sm80", "except for a latent cache, head dims go up to 256"),
        ({"heads": 128, **LATENT}, "cuda_sm90", "64 queries x 64 keys.*64 heads in a tile, 2 warps for each row"),
        ({"heads": 16, **LATENT}, "cuda_sm80", "fills 16 of a tile's 64 rows"),
        ({"heads": 16, "rows": 256, **LATENT}, "cuda_sm90", "16 heads in a tile"),
    ],
    ids=str,
)
def test_hopper_uses_wgmma_where_the_rows_fill_its_tiles(call, family, detail):
    arguments = paged_arguments(**call)
    arrays = [arguments.pop(name) for name in ("query", "key_pages", "value_pages")]
    found = jax_attn.explain(*arrays, **arguments, arch="sm_90")
    assert found.implementation == family and re.search(detail, " ".join([*found.details, *found.passed_over.values()]))

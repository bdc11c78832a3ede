"""Decoding from pages: what the kernel loads, how it divides the work, and what ptxas says of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn._backends.cuda import kv_cache
from jax_attn._backends.cuda.gpus import capability_of
from jax_attn._backends.cuda.plan import find_launches
from jax_attn._backends.cuda.sm80 import Sm80
from jax_attn._core.device_pass import runner_for
from jax_attn._kv_cache import paged
from jax_attn._problem.masks import KEY_LENGTHS, QUERY_LENGTHS
from jax_attn._problem.passes import FORWARD
from jax_attn._problem.problem import Problem, Target
from jax_attn._problem.storage import QUERY_STARTS
from support import pools
from support.harness import SM80
from support.pools import FLOAT8, INT8, Pool

sweep = pytest.mark.sweep
BF16 = jnp.bfloat16
LATENT = {"dim": 576, "value_dim": 512, "key_heads": 1, "latent": True}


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


def traced(
    arch, use, *, dtype=BF16, stored=BF16, rows=None, heads=32, key_heads=8, dim=128, value_dim=None, latent=False
):
    """The jaxpr of `use(config, arrays, target)`, for 64 sequences of up to 32,768 tokens."""
    pages = jax.ShapeDtypeStruct((4096, 16, key_heads, dim), stored)
    arrays = {"query": jax.ShapeDtypeStruct((rows or 64, heads, dim), dtype), "key_pages": pages}
    arrays |= {"value_pages": None if latent else pages, "page_table": jax.ShapeDtypeStruct((64, 2048), np.int32)}
    arrays |= {
        name: jax.ShapeDtypeStruct((size,), np.int32)
        for name, size in [("query_starts", 65), ("key_value_seq_lengths", 64)]
    }
    if np.dtype(stored).itemsize == 1:
        arrays |= dict.fromkeys(
            ("key_scales", "value_scales")[: 2 - latent], jax.ShapeDtypeStruct(pages.shape[:3], np.float32)
        )

    def call(arrays):
        config, arrays, _ = paged.prepare(paged.bind_arguments(**arrays, value_head_dim=value_dim))[0]
        return use(config, arrays, Target("cuda", capability_of(arch)))

    return jax.make_jaxpr(call)(arrays)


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
    (launch,) = find_launches(
        traced(arch, lambda config, arrays, target: runner_for(target)(config, FORWARD, arrays), **CALLS[name])
    )
    assert (launch.kernel.spill_bytes, launch.kernel.stack_bytes) == (0, 0)


@pytest.mark.parametrize(
    "lengths",
    [[32768] + [300] * 63, [32768] + [0] * 63, [1000] * 64, list(range(0, 32768, 512))],
    ids=["one long", "one", "equal", "rising"],
)
def test_work_tiles_follow_the_real_lengths(lengths):
    """On an H100, no work tile has many more keys than its fair share, or than the shortest useful split."""
    problems = []
    traced("sm_90", lambda config, arrays, target: problems.append(Problem.create(config, target, arrays)))
    (problem,), lengths = problems, np.int32(lengths)
    tiles, ones = Sm80.forward_kernel.tiles_for(problem), np.ones(64, np.int32)
    schedule = kv_cache._varlen_schedule(
        problem, {KEY_LENGTHS: lengths, QUERY_LENGTHS: ones, QUERY_STARTS: ones.cumsum(dtype=np.int32) - 1}, tiles
    )
    assert tiles.splits * problem.key_heads >= 132 and schedule["work_tile_ends"][-1] <= kv_cache.max_work_tiles(
        problem, tiles
    )
    assert (lengths / np.asarray(schedule["example_splits"])).max() <= max(1.01 * lengths.sum() / tiles.splits, 128)

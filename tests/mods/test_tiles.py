"""A `mask_mod`'s interval bounds on each tile are never too narrow, and for the recipes they are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn._api.attention import prepare_call
from jax_attn._backends import mod_operands
from jax_attn._problem.problem import Problem, Target
from support import dense
from support.harness import recipes
from support.random_programs import random_mask

TRUE, FALSE = 1, 2


def tile_coverage(mask_mod, batch, heads, queries, keys, tile, offsets=0):
    """Returns each tile's TRUE and FALSE bits: those that the bounds allow, and those of the dense mask."""

    @jax.jit
    def bounded(offsets):
        query, key = (jnp.zeros((batch, length, heads, 8)) for length in (queries, keys))
        config, arrays, _ = prepare_call(query, key, key, mask_mod=mask_mod, query_offset=offsets)
        return mod_operands.coverage(Problem.create(config, Target("cpu"), arrays), arrays, tile)

    offsets = np.broadcast_to(np.int32(offsets), batch)
    p, j = np.broadcast_arrays(np.arange(queries)[:, None] + offsets[:, None, None, None], np.arange(keys))
    actual = np.where(dense.mask(mask_mod, heads, p, j), TRUE, FALSE)
    for axis, step in zip((2, 3), tile, strict=True):
        actual = np.bitwise_or.reduceat(actual, np.arange(0, actual.shape[axis], step), axis)
    return np.broadcast_to(bounded(offsets), actual.shape), actual


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(12, 300))]
)
def test_the_bounds_of_random_masks_are_never_too_narrow(seed):
    tile = [(2, 3), (8, 8), (16, 5), (64, 64)][seed // 2 % 4]
    possible, actual = tile_coverage(random_mask(seed, 2, 200), 2, 2, 150, 197, tile, offsets=[-7, 40])
    assert not (actual & ~possible).any()


@pytest.mark.parametrize("name", recipes.masks(6))
def test_the_bounds_of_the_recipes_are_exact(name):
    possible, actual = tile_coverage(recipes.masks(32)[name], 1, 1, 1024, 1024, (32, 16))
    assert FALSE in actual
    np.testing.assert_array_equal(possible, actual)


blocks = jnp.asarray(np.random.default_rng(0).random((4, 4)) < 0.5).repeat(64, 0).repeat(64, 1)
heights = jnp.linspace(0, 9, 256)
OTHERS = {
    "a table of booleans": lambda batch, head, query, key: blocks[query, key],
    "a table of blocks": lambda batch, head, query, key: (
        blocks[::64, ::64].astype(np.int32)[query // 64, key // 64] > 0
    ),
    "floats": lambda batch, head, query, key: jnp.exp(-((heights[query] - heights[key]) ** 2)) > 0.1,
    "a quotient": lambda batch, head, query, key: (query + key) // 100 < 2 + head,
    "a remainder": lambda batch, head, query, key: (query + key) % 300 < 150,
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_bounds_of_tables_and_arithmetic_are_exact(name):
    possible, actual = tile_coverage(OTHERS[name], 1, 2, 256, 256, (16, 16))
    assert {TRUE, FALSE} <= set(actual.flat)
    np.testing.assert_array_equal(possible, actual)

"""The ranking pass of `top_keys` on CUDA. For each chunk of queries, sm80/key_scores.cu sums the products over the
heads, and XLA masks those scores and selects among them."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import blockwise, ranking
from jax_attn._backends.cuda import gpus, source
from jax_attn._backends.cuda.launches import LaunchBuilder
from jax_attn._backends.cuda.plan import find_launches
from jax_attn._backends.cuda.tiles import Tiles, ceil_div, round_up
from jax_attn._problem import Arrays, Config, Operand, Problem
from jax_attn._problem.kernel_use import KernelUse, TileShape
from jax_attn._problem.operands import INPUTS
from jax_attn._problem.passes import RANKING, TopKeysPass
from jax_attn._problem.ranking import HEAD_WEIGHTS, Relu

# The kernel's other arrays. For each of its tiles, whether to compute it; and its result.
WANTED_TILES = Operand("wanted_tiles", "01", np.bool_)
KEY_SCORES = Operand("key_scores", "bkts", np.float32)

_BLOCK_QUERIES = 32
# Keys in a tile and heads in a step, in order of preference. Chosen for their registers and shared memory; never timed.
_TILE_SIZES = ((128, 64), (64, 32), (64, 16))
_WIDEST_HEAD = 256


def refusals(problem: Problem) -> list[str]:
    is_too_wide = f"head dims go up to {_WIDEST_HEAD}, and this is {problem.head_dim}"
    return gpus.refusals(problem) or [is_too_wide] * (problem.head_dim > _WIDEST_HEAD)


def run(problem: Problem, pass_: TopKeysPass, arrays: Arrays) -> Arrays:
    if _is_one_gemm(problem):
        return ranking.run_in_chunks(problem, pass_, arrays)
    return ranking.rank_in_chunks(problem, arrays, problem.key_heads, functools.partial(_scores_of_chunk, problem))


def describe(problem: Problem) -> str:
    scores = "one GEMM by XLA" if _is_one_gemm(problem) else f"mma.sync, in tiles of {_tiles_for(problem).keys} keys"
    return f"for each chunk of queries, the scores on {scores}, and then `lax.top_k`"


def _is_one_gemm(problem: Problem) -> bool:
    """Whether the scores need no sum over the heads after their products, so that there is nothing to fuse."""
    return not problem.config.find(Relu) or problem.heads == problem.key_heads


def _tiles_for(problem: Problem) -> Tiles:
    dim = round_up(problem.head_dim, 16)

    def tiles(keys: int, heads: int) -> Tiles:
        shared_bytes = (keys + 2 * heads) * dim * problem.dtype.itemsize
        return Tiles(queries=heads, keys=keys, head_dim=dim, value_dim=dim, threads=128, shared_bytes=shared_bytes)

    candidates = (tiles(*sizes) for sizes in _TILE_SIZES[problem.needs_split_tf32 :])
    return next(each for each in candidates if each.shared_bytes <= gpus.gpu_of(problem).shared_bytes)


def _scores_of_chunk(whole: Problem, config: Config, chunk: Arrays) -> Array:
    """[B,K,T,S]. Where a whole tile is hidden, it holds whatever the memory did."""
    arrays = {operand: chunk[operand] for operand in INPUTS}
    problem = Problem.create(replace(config, options=()), whole.target, arrays)
    tiles = _tiles_for(problem)
    queries = blockwise.Tiling.create("t", problem.query_length, _BLOCK_QUERIES)
    keys = blockwise.Tiling.create("s", problem.key_length, tiles.keys)
    arrays[WANTED_TILES] = blockwise.may_be_visible(config, chunk, queries, keys)
    arrays[HEAD_WEIGHTS] = chunk.get(HEAD_WEIGHTS, jnp.ones(config.full_shape(HEAD_WEIGHTS, chunk), np.float32))

    # The launch is traced separately, so that its kernel can be verified before it enters the program.
    launch = jax.jit(functools.partial(_launch, problem), inline=True)
    if whole.gate:
        (kernel,) = (each.kernel for each in find_launches(launch.trace(arrays).jaxpr))
        tile = TileShape(_BLOCK_QUERIES, tiles.keys)
        whole.gate(KernelUse(kernel.name, kernel.digest, problem, arrays, RANKING, tile, _launch))
    return launch(arrays)[KEY_SCORES]


def _launch(problem: Problem, arrays: Arrays) -> Arrays:
    tiles, group_size = _tiles_for(problem), problem.heads // problem.key_heads
    batch, key_heads, queries = problem.batch, problem.key_heads, problem.query_length
    padded_group = round_up(group_size, 8)
    weights = arrays[HEAD_WEIGHTS].reshape(batch, key_heads, group_size, queries).swapaxes(2, 3)

    launch = LaunchBuilder(problem, arrays, tiles)
    launch.parameters |= {
        "weights": launch.plan.input(jnp.pad(weights, [(0, 0)] * 3 + [(0, padded_group - group_size)])),
        "wanted_tiles": launch.plan.input(arrays[WANTED_TILES]),
        "scores": launch.plan.output((batch, key_heads, queries, problem.key_length)),
    }
    prelude = [source.constants("padded_group", padded_group), source.constants("block_queries", _BLOCK_QUERIES)]
    blocks = batch * key_heads * ceil_div(queries, _BLOCK_QUERIES) * tiles.key_tiles(problem)
    return {KEY_SCORES: launch.run(source.Source("sm80", "key_scores", prelude="\n".join(prelude)), blocks)["scores"]}

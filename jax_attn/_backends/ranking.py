"""The definition of `top_keys` and of its derivatives in plain JAX, and both over chunks of queries."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._backends import blockwise, reference
from jax_attn._backends.gathered import KeyLists
from jax_attn._problem import Arrays, Config, Problem
from jax_attn._problem.operands import KEY, QUERY, upcast
from jax_attn._problem.passes import RankingPass, TopKeysPass
from jax_attn._problem.ranking import (
    BEST_KEYS,
    BEST_SCORES,
    HEAD_WEIGHTS,
    KEY_FACTOR,
    QUERY_FACTOR,
    RESULT_OF,
    SCORE_FACTOR,
    Factors,
    Relu,
    TopKeys,
)

# How many products of a query and a key one chunk may hold.
_CHUNK_ON_CPU, _CHUNK_ELSEWHERE = 2**23, 2**26

Scorer = Callable[[Config, Arrays], Array]  # Returns the scores as [*B,K,T,S]. The hidden ones may be anything.


def _rank(scorer: Scorer, config: Config, arrays: Arrays) -> Arrays:
    """The ranking pass, with every score in memory."""
    (top,) = config.find_all(TopKeys)
    scores = jnp.where(config.visible(reference.whole_grid(config, arrays)), scorer(config, arrays), -jnp.inf)
    count = (scores.shape[-1] + top.block_size - 1) // top.block_size
    by_block = _padded(scores, count * top.block_size, -jnp.inf).reshape(*scores.shape[:-1], count, top.block_size)
    best = by_block.max(axis=-1)
    # `top_k` goes by the bits, and would put -0 below 0 and some NaN below everything.
    best = jnp.where(jnp.isnan(best), jnp.nan, jnp.where(best == 0, 0, best))
    best, keys = lax.top_k(_padded(best, jax.core.max_dim(count, top.count), -jnp.inf), top.count)
    if top.block_size > 1:
        within = lax.argmax(by_block, by_block.ndim - 1, np.int32)
        keys = keys * top.block_size + jnp.take_along_axis(within, keys, -1, mode="clip")
    results = {BEST_KEYS: jnp.where(best == -jnp.inf, -1, keys), BEST_SCORES: best}
    return {result: config.layout.from_heads_first(x) for result, x in results.items()}


def _scores(config: Config, arrays: Arrays) -> Array:
    arrays = upcast(arrays)
    layout, sizes, weights = config.layout, config.sizes(arrays), arrays.get(HEAD_WEIGHTS)

    def sum_over_group(x: Array, axis: int) -> Array:
        return x.reshape(*x.shape[:axis], sizes["k"], sizes["n"] // sizes["k"], *x.shape[axis + 1 :]).sum(axis)

    if config.find(Relu):
        terms = jnp.maximum(reference.products(config, arrays[QUERY], arrays[KEY]), 0)
        return sum_over_group(terms if weights is None else terms * weights[..., None], -3)
    # One product then serves the whole group.
    query = arrays[QUERY] if weights is None else arrays[QUERY] * layout.broadcast_rows(weights)
    return reference.products(config, sum_over_group(query, layout.head_axis), arrays[KEY])


def _padded(x: Array, length: int, filler: float) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])], constant_values=filler)


def _factor_gradient(config: Config, arrays: Arrays) -> Arrays:
    """The factor pass, with each query's own copy of its keys in memory."""
    (factors,) = config.find_all(Factors)
    lists = KeyLists.of(config, arrays)
    assert lists is not None
    gate = lists.visible_scores
    if config.find(Relu):
        gate &= ~(lists.products(arrays[QUERY], arrays[KEY]) <= 0)

    def scores(factors: Arrays) -> Array:
        return lists.entry_weights(jnp.where(gate, lists.products(factors[QUERY_FACTOR], factors[KEY_FACTOR]), 0))

    missing = factors.missing
    if missing == SCORE_FACTOR:
        return {missing: scores(arrays)}
    shape = arrays[KEY].shape if missing == KEY_FACTOR else config.full_shape(missing, arrays)
    like = jax.ShapeDtypeStruct(shape, arrays[SCORE_FACTOR].dtype)
    (gradient,) = jax.linear_transpose(lambda x: scores(arrays | {missing: x}), like)(arrays[SCORE_FACTOR])
    return {RESULT_OF[missing]: gradient}


def run_whole(problem: Problem, pass_: TopKeysPass, arrays: Arrays) -> Arrays:
    """The `xla` implementation."""
    definition = functools.partial(_rank, _scores) if isinstance(pass_, RankingPass) else _factor_gradient
    return definition(problem.config, upcast(reference.gather_examples(problem, arrays)))


def run_in_chunks(problem: Problem, pass_: TopKeysPass, arrays: Arrays) -> Arrays:
    """The `blockwise` implementation."""
    if not isinstance(pass_, RankingPass):
        return blockwise.sum_over_blocks(problem, arrays, _factor_gradient)
    return rank_in_chunks(problem, arrays, problem.heads if problem.config.find(Relu) else problem.key_heads, _scores)


def rank_in_chunks(problem: Problem, arrays: Arrays, heads: int, scorer: Scorer) -> Arrays:
    """`scorer` holds so many `heads` of a chunk's products in memory."""
    room = _CHUNK_ON_CPU if problem.target.platform == "cpu" else _CHUNK_ELSEWHERE
    per_query = problem.batch * heads * problem.key_length
    most = max(room // per_query, 1) if isinstance(per_query, int) else 1
    queries = blockwise.Tiling.create("t", problem.query_length, most)
    arrays = reference.gather_examples(problem, arrays)
    return blockwise.in_whole_rows(problem.config, arrays, queries, functools.partial(_rank, scorer))

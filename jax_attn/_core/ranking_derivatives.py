"""The JVP and transpose rules of the passes of `top_keys`. `Factors` explains why one pass serves every order."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core import primitive, terms
from jax_attn._problem import Arrays, Avals, Config, Layout
from jax_attn._problem.masks import QUERY_LENGTHS
from jax_attn._problem.meshes import by_propagation
from jax_attn._problem.operands import INPUTS, KEY, QUERY, accumulation_dtype
from jax_attn._problem.passes import FACTOR
from jax_attn._problem.ranking import (
    BEST_KEYS,
    BEST_SCORES,
    FACTORS,
    HEAD_WEIGHTS,
    KEY_FACTOR,
    QUERY_FACTOR,
    SCORE_FACTOR,
    Factors,
    Relu,
)
from jax_attn._problem.sparse import INDICES, ChosenKeys


def jvp_of_ranking(config: Config, arrays: Arrays, tangents: Arrays, results: Arrays) -> Arrays:
    """The scores are bilinear in the weighted queries and the keys. The masks have done their work by now."""

    def factors(varied: Arrays) -> Arrays:
        given = arrays | varied
        weighted = by_propagation(
            _weighted_queries,
            jax.typeof(given[QUERY]).sharding.spec,
            {operand: given[operand] for operand in (QUERY, HEAD_WEIGHTS, QUERY_LENGTHS) if operand in given},
            layout=config.layout,
        )
        return {QUERY_FACTOR: weighted, KEY_FACTOR: given[KEY]}

    moves = {QUERY_FACTOR: QUERY in tangents or HEAD_WEIGHTS in tangents, KEY_FACTOR: KEY in tangents}
    point, direction = jax.jvp(factors, ({operand: arrays[operand] for operand in tangents},), (tangents,))
    point |= {operand: arrays[operand] for operand in INPUTS} | {INDICES: results[BEST_KEYS]}
    found = jvp_of_factor_pass(config, point, {factor: x for factor, x in direction.items() if moves[factor]})
    return {BEST_SCORES: found[SCORE_FACTOR]} if found else {}


def _weighted_queries(arrays: Arrays, layout: Layout) -> Array:
    """Beyond the query lengths, both the queries and the weights may hold NaN."""
    lengths = arrays.get(QUERY_LENGTHS)
    query = layout.zero_beyond(arrays[QUERY], lengths).astype(accumulation_dtype(arrays[QUERY].dtype))
    if HEAD_WEIGHTS not in arrays:
        return query
    return query * layout.zero_beyond(layout.broadcast_rows(arrays[HEAD_WEIGHTS]), lengths)


def jvp_of_factor_pass(config: Config, arrays: Arrays, tangents: Arrays) -> Arrays:
    """The product rule."""
    parts = [_run_factor_pass(config, arrays | {factor: x}) for factor, x in tangents.items() if factor in FACTORS]
    return jax.tree.map(lambda *xs: functools.reduce(jnp.add, xs), *parts) if parts else {}


def transpose_of_factor_pass(config: Config, arrays: Arrays, avals: Avals, cotangents: Arrays) -> Arrays:
    """The cotangent of the result takes the result's place among the factors, and the linear factor is left out."""
    if not cotangents:
        return {}
    found = _run_factor_pass(config, arrays | cotangents)
    return {factor: terms.as_cotangent(found[factor], aval) for factor, aval in avals.items()}


def _run_factor_pass(config: Config, arrays: Arrays) -> Arrays:
    factors = Factors(tuple(factor for factor in FACTORS if factor in arrays))
    return primitive.run(replace(config, options=(ChosenKeys(), factors, *config.find_all(Relu))), FACTOR, arrays)

"""The JVP and transpose rules of the passes of `top_keys`. `Factors` explains why one pass serves every order."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._core import primitive, terms
from jax_attn._problem import Arrays, Avals, Config, Layout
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
    RESULT_OF,
    SCORE_FACTOR,
    Factors,
    Relu,
)
from jax_attn._problem.sparse import INDICES, ChosenKeys


def jvp_of_ranking(config: Config, arrays: Arrays, tangents: Arrays, results: Arrays) -> Arrays:
    """The scores are bilinear in the weighted queries and the keys. The masks have done their work by now."""
    query = jax.typeof(arrays[QUERY])

    def beside_the_query(function: Callable[..., Array], x: Array) -> Array:
        """Shapes and shards `x` as the query, with a head dim of 1. `function` must be linear: in a partial
        `shard_map`, JAX cannot take residuals out of `by_propagation`."""
        spec = jax.P(*query.sharding.spec[:-1])
        return by_propagation(function, spec, x, layout=config.layout, shape=(*query.shape[:-1], 1))

    has_keys = beside_the_query(_has_keys, results[BEST_KEYS])

    def fixed_without_keys(x: Array) -> Array:
        """A query without keys may hold NaN, as padding does, and so may its weights. The factor pass skips it, and
        this keeps NaN out of its gradients. Zeroing `x` would too, but with a copy."""
        return jnp.where(has_keys, x, jax.lax.stop_gradient(x))

    def factors(varied: Arrays) -> Arrays:
        given = arrays | varied
        weighted = fixed_without_keys(given[QUERY]).astype(accumulation_dtype(given[QUERY].dtype))
        if HEAD_WEIGHTS in given:
            weighted *= fixed_without_keys(beside_the_query(_for_each_query, given[HEAD_WEIGHTS]))
        return {QUERY_FACTOR: weighted, KEY_FACTOR: given[KEY]}

    moves = {QUERY_FACTOR: QUERY in tangents or HEAD_WEIGHTS in tangents, KEY_FACTOR: KEY in tangents}
    point, direction = jax.jvp(factors, ({operand: arrays[operand] for operand in tangents},), (tangents,))
    point |= {operand: arrays[operand] for operand in INPUTS} | {INDICES: results[BEST_KEYS]}
    found = jvp_of_factor_pass(config, point, {factor: x for factor, x in direction.items() if moves[factor]})
    return {BEST_SCORES: found[SCORE_FACTOR]} if found else {}


def _has_keys(best_keys: Array, layout: Layout, shape: tuple[int, ...]) -> Array:
    group_size = shape[layout.head_axis] // best_keys.shape[layout.head_axis]
    return (best_keys >= 0).any(axis=-1, keepdims=True).repeat(group_size, layout.head_axis)


def _for_each_query(weights: Array, layout: Layout, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(layout.broadcast_rows(weights), shape)


def jvp_of_factor_pass(config: Config, arrays: Arrays, tangents: Arrays) -> Arrays:
    """The product rule."""
    parts = [_run_factor_pass(config, arrays | {factor: x}) for factor, x in tangents.items() if factor in FACTORS]
    return jax.tree.map(lambda *xs: functools.reduce(jnp.add, xs), *parts) if parts else {}


def transpose_of_factor_pass(config: Config, arrays: Arrays, avals: Avals, cotangents: Arrays) -> Arrays:
    """The cotangent of the result takes the result's place among the factors, and the linear factor is left out."""
    if not cotangents:
        return {}
    arrays = arrays | {factor: cotangents[result] for factor, result in RESULT_OF.items() if result in cotangents}
    if KEY_FACTOR in avals:  # Under `vmap`, a tangent may have examples where the keys are shared.
        aval = avals[KEY_FACTOR]
        if (shape := jnp.broadcast_shapes(aval.shape, arrays[KEY].shape)) != arrays[KEY].shape:
            arrays[KEY] = by_propagation(jnp.broadcast_to, aval.sharding.spec, arrays[KEY], shape=shape)
    found = _run_factor_pass(config, arrays)
    return {factor: terms.as_cotangent(found[RESULT_OF[factor]], aval) for factor, aval in avals.items()}


def _run_factor_pass(config: Config, arrays: Arrays) -> Arrays:
    factors = Factors(tuple(factor for factor in FACTORS if factor in arrays))
    return primitive.run(replace(config, options=(ChosenKeys(), factors, *config.find_all(Relu))), FACTOR, arrays)

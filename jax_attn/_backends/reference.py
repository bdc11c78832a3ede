"""The `xla` implementation: attention's definition in plain JAX. Any platform and dtype, in quadratic memory."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_attn._backends import unpacked
from jax_attn._backends.backend import Backend
from jax_attn._backends.gathered import KeyLists
from jax_attn._problem import Arrays, Config, Layout, Operand, Pass, Problem
from jax_attn._problem.derivatives import D_LOG_SUM_EXP, D_OUTPUT, T_LOG_SUM_EXP, T_OUTPUT, mixed_derivative
from jax_attn._problem.dropout import Dropout
from jax_attn._problem.grid import Grid
from jax_attn._problem.masks import KEY_LENGTHS, QUERY_LENGTHS
from jax_attn._problem.operands import KEY, OUTPUT, QUERY, REMAINDER, ROW_MAX, ROW_SUM, VALUE, accumulation_dtype
from jax_attn._problem.option import ScoreChange
from jax_attn._problem.rows import RowStatistics, round_output
from jax_attn._problem.softmax import MAX_LOGIT, SINKS, OutputRemainder
from jax_attn._problem.sparse import ENTRY_WEIGHTS, EntryWeights
from jax_attn._problem.storage import Storage


def forward(config: Config, arrays: Arrays) -> Arrays:
    """The forward pass, over any batch axes. JAX can differentiate it to any order, in either mode."""
    scores = _scores(config, arrays)
    sinks = arrays[SINKS][..., None] if SINKS in arrays else jnp.array(-jnp.inf, scores.dtype)
    max_logit = jax.lax.stop_gradient(scores).max(axis=-1, initial=-jnp.inf)
    row_max = jnp.maximum(max_logit, jax.lax.stop_gradient(sinks))
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    weights = jnp.exp(scores - row_max[..., None])
    row_sum = weights.sum(axis=-1) + jnp.exp(sinks - row_max)
    weights /= jnp.where(row_sum == 0, 1, row_sum)[..., None]
    dtype = arrays[VALUE].dtype
    output = _weighted_values(config, arrays, weights, dtype)
    results = {OUTPUT: output, ROW_MAX: row_max, ROW_SUM: row_sum, MAX_LOGIT: max_logit}
    if config.find(EntryWeights) and (lists := KeyLists.of(config, arrays)):
        results[ENTRY_WEIGHTS] = lists.entry_weights(weights)
    if config.find(OutputRemainder):
        results[REMAINDER] = _precise_weighted_values(config, arrays, weights) - output
    results = round_output(results, dtype)
    return {result: results[result] for result in config.results}


def _scores(config: Config, arrays: Arrays) -> Array:
    """What the softmax is taken over, as [*B,N,T,S], with -inf where a key is not visible.

    In sparse attention the last axis has the keys in each query's list.
    """
    layout = config.layout
    query = layout.zero_beyond(arrays[QUERY], arrays.get(QUERY_LENGTHS))
    key = layout.zero_beyond(arrays[KEY], arrays.get(KEY_LENGTHS))
    if lists := KeyLists.of(config, arrays):
        scores, grid, visible = lists.products(query, key), lists.grid, lists.visible_scores
    else:
        scores, grid = products(config, query, key), whole_grid(config, arrays)
        visible = config.visible(grid)
    for change in config.find_all(ScoreChange):
        scores = change.apply_where(visible, scores, grid)
    return jnp.where(visible & (scores != -jnp.inf), scores, -jnp.inf)


def products(config: Config, query: Array, key: Array) -> Array:
    layout, at = config.layout, config.layout.head_axis
    heads, key_heads = query.shape[at], key.shape[at]
    grouped = query.reshape(*query.shape[:at], key_heads, heads // key_heads, *query.shape[at + 1 :])
    scores = _einsum(config, f"{_axes(layout, 't', 'kg')}d,{_axes(layout, 's', 'k')}d->...kgts", grouped, key)
    return scores.reshape(*scores.shape[:-4], heads, *scores.shape[-2:])


def _weighted_values(config: Config, arrays: Arrays, weights: Array, dtype: DTypeLike) -> Array:
    """dropout(weights) @ value, in the call's layout. The factors are in `dtype`, and the sums at least float32."""
    layout = config.layout
    if dropout := config.find(Dropout):
        weights = dropout.apply(weights, whole_grid(config, arrays))
    value = layout.zero_beyond(arrays[VALUE], arrays.get(KEY_LENGTHS)).astype(dtype)
    lists, weights = KeyLists.of(config, arrays), weights.astype(dtype)
    output = lists.weighted_values(weights, value) if lists else _mix(config, weights, value)
    return layout.zero_beyond(layout.from_heads_first(output), arrays.get(QUERY_LENGTHS))


def _mix(config: Config, weights: Array, value: Array) -> Array:
    """weights @ value, as [*B,N,T,Dv]."""
    (*batch, heads, queries, keys), key_heads = weights.shape, value.shape[config.layout.head_axis]
    grouped = weights.reshape(*batch, key_heads, heads // key_heads, queries, keys)
    spec = tuple(jax.typeof(grouped).sharding.spec)  # Where Explicit axes split the keys, JAX asks how to add them up.
    subscripts = f"...kgts,{_axes(config.layout, 's', 'k')}v->...kgtv"
    output = _einsum(config, subscripts, grouped, value, jax.P(*spec[:-1]) if spec[-1] else None)
    return output.reshape(*batch, heads, queries, value.shape[-1])


def _precise_weighted_values(config: Config, arrays: Arrays, weights: Array) -> Array:
    """With float32 factors. As in the kernels, d_output . value then stays float32 until `delta` is subtracted."""
    return _weighted_values(config, arrays, weights, accumulation_dtype(arrays[VALUE].dtype))


def whole_grid(config: Config, arrays: Arrays) -> Grid:
    sizes = config.sizes(arrays)
    return config.grid(arrays, jnp.arange(sizes["t"], dtype=jnp.int32), jnp.arange(sizes["s"], dtype=jnp.int32))


def _axes(layout: Layout, length: str, heads: str) -> str:
    """The einsum subscripts of all axes but the head dim."""
    return "".join(layout.ordered("...", length, heads))


def _einsum(config: Config, subscripts: str, a: Array, b: Array, spec: jax.P | None = None) -> Array:
    if config.layout is Layout.HEADS_FIRST:  # XLA may then transpose a factor, which on a CPU fails in bfloat16.
        a, b = (x.astype(accumulation_dtype(x.dtype)) for x in (a, b))
    with jax.default_matmul_precision(config.precision):
        return jnp.einsum(subscripts, a, b, preferred_element_type=accumulation_dtype(a.dtype), out_sharding=spec)


def _recompute_weights(config: Config, arrays: Arrays) -> Array:
    statistics = RowStatistics(arrays, config.layout)
    return jnp.exp(_scores(config, arrays) - statistics.row_max[..., None] - statistics.log_sum[..., None])


def _row_sums(config: Config, arrays: Arrays) -> Arrays:
    """With the statistics held fixed, each row's sums over the keys: of its weighted values, and of its weights."""
    weights = _recompute_weights(config, arrays)
    return {T_OUTPUT: _precise_weighted_values(config, arrays, weights), T_LOG_SUM_EXP: weights.sum(axis=-1)}


def negative_delta(config: Config, arrays: Arrays) -> Arrays:
    """What `D_OUTPUT` adds to the log-sum-exp's cotangent: minus each row's sum of weight * d_weight."""
    weights = _recompute_weights(config, arrays)
    (d_weights,) = jax.vjp(functools.partial(_precise_weighted_values, config, arrays), weights)[1](arrays[D_OUTPUT])
    return {D_LOG_SUM_EXP: -(weights * d_weights).sum(axis=-1)}


def tangent(config: Config, arrays: Arrays) -> Arrays:
    """The tangent pass of any order, without `OUTPUT`."""
    return mixed_derivative(functools.partial(_row_sums, config), config.directions)(arrays)


def backward(config: Config, arrays: Arrays, wrt: tuple[Operand, ...]) -> Arrays:
    """The backward pass of any order."""

    def loss(arrays: Arrays) -> Array:
        sums = _row_sums(config, arrays)
        cotangents = {T_OUTPUT: arrays[D_OUTPUT], T_LOG_SUM_EXP: -RowStatistics(arrays, config.layout).delta}
        return jnp.add(*((x * cotangents[result].astype(x.dtype)).sum() for result, x in sums.items()))

    inner, outer = ([each for each in config.directions if each.is_inner is side] for side in (True, False))

    def gradients(arrays: Arrays) -> Arrays:
        found = jax.grad(lambda varied: mixed_derivative(loss, inner)(arrays | varied))({x: arrays[x] for x in wrt})
        return {operand.gradient: x for operand, x in found.items()}

    return mixed_derivative(gradients, outer)(arrays)


class Xla(Backend):
    """Lets the definition stand in for a kernel, in the blocks of a ring and for a stored cache."""

    name = "xla"

    def drawbacks(self, problem: Problem) -> list[str]:
        return ["`xla` is slower than the kernels, and needs quadratic memory"]

    def describe(self, problem: Problem, pass_: Pass) -> list[str]:
        return ["plain JAX, which holds every score in memory"]

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        if problem.config.find(Storage):
            return unpacked.forward(self.forward, problem, arrays)
        return forward(problem.config, gather_examples(problem, arrays))

    def tangent(self, problem: Problem, arrays: Arrays) -> Arrays:
        return tangent(problem.config, gather_examples(problem, arrays))

    def backward(self, problem: Problem, arrays: Arrays, wrt: tuple[Operand, ...]) -> Arrays:
        return backward(problem.config, gather_examples(problem, arrays), wrt)

    def sums_shared_keys(self, problem: Problem) -> bool:
        return True


def gather_examples(problem: Problem, arrays: Arrays) -> Arrays:
    """Gives every operand one example or all of the call's, so that plain broadcasting lines them up."""
    return arrays | {operand: problem.for_each_example(operand, arrays[operand]) for operand in problem.shapes}

"""Attention in plain JAX: the readable definition. It serves every platform and dtype, in quadratic memory."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_attn._backends import unpacked
from jax_attn._backends.backend import Backend
from jax_attn._problem.config import Config
from jax_attn._problem.dropout import Dropout
from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import REMAINDER, Arrays, accumulation_dtype
from jax_attn._problem.option import ScoreChange
from jax_attn._problem.problem import Problem
from jax_attn._problem.rows import Rows, with_rounded_output
from jax_attn._problem.softmax import OutputRemainder
from jax_attn._problem.storage import Storage
from jax_attn._problem.tangents import Tangents, along_all
from jax_attn._problem.tuning import Direction


def attend(config: Config, arrays: Arrays) -> Arrays:
    """The forward pass, over any batch axes. JAX can differentiate it to any order, in either mode."""
    scores = _scores(config, arrays)
    sinks = arrays["sinks"][..., None] if "sinks" in arrays else jnp.array(-jnp.inf, scores.dtype)

    max_logit = jax.lax.stop_gradient(scores).max(axis=-1, initial=-jnp.inf)
    row_max = jnp.maximum(max_logit, jax.lax.stop_gradient(sinks))
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    weights = jnp.exp(scores - row_max[..., None])
    row_sum = weights.sum(axis=-1) + jnp.exp(sinks - row_max)
    weights /= jnp.where(row_sum == 0, 1, row_sum)[..., None]

    dtype = arrays["value"].dtype
    output = _mix_values(config, arrays, weights, dtype)
    results = {"output": output, "row_max": row_max, "row_sum": row_sum, "max_logit": max_logit}
    if config.find(OutputRemainder):
        results[REMAINDER.name] = _mix_precisely(config, arrays, weights) - output
    results = with_rounded_output(results, dtype)
    return {result.name: results[result.name] for result in config.results}


def _scores(config: Config, arrays: Arrays) -> Array:
    """What the softmax is taken over, as [*B,N,T,S], with -inf where a key is not visible."""
    query = _within(config, arrays["query"], arrays.get("query_lengths"))
    key = _within(config, arrays["key"], arrays.get("key_lengths"))
    grouped = query.reshape(*query.shape[:-2], key.shape[-2], query.shape[-2] // key.shape[-2], query.shape[-1])
    scores = _product(config, "...tkgd,...skd->...kgts", grouped, key)
    scores = scores.reshape(*scores.shape[:-4], query.shape[-2], *scores.shape[-2:])

    grid = _grid(config, arrays)
    visible = config.visible(grid)
    for change in config.every(ScoreChange):
        scores = change.apply_where(visible, scores, grid)
    return jnp.where(visible & (scores != -jnp.inf), scores, -jnp.inf)


def _mix_values(config: Config, arrays: Arrays, weights: Array, dtype: DTypeLike) -> Array:
    """dropout(weights) @ value, in the caller's layout. The factors are in `dtype`, and the sums are wide."""
    if dropout := config.find(Dropout):
        weights = dropout.apply(weights, _grid(config, arrays))
    value = _within(config, arrays["value"], arrays.get("key_lengths")).astype(dtype)
    *batch, heads, queries, keys = weights.shape
    grouped = weights.reshape(*batch, value.shape[-2], heads // value.shape[-2], queries, keys).astype(dtype)
    spec = tuple(jax.typeof(grouped).sharding.spec)  # Where Explicit axes split the keys, JAX asks how to add them up.
    output = _product(config, "...kgts,...skv->...kgtv", grouped, value, jax.P(*spec[:-1]) if spec[-1] else None)
    output = output.reshape(*batch, heads, queries, value.shape[-1]).swapaxes(-3, -2)
    output = zero_beyond(output, arrays.get("query_lengths"))
    return jnp.moveaxis(output, -3, 0) if config.time_major else output


def _grid(config: Config, arrays: Arrays) -> Grid:
    sizes = config.sizes(arrays)
    return config.grid(arrays, jnp.arange(sizes["t"], dtype=jnp.int32), jnp.arange(sizes["s"], dtype=jnp.int32))


def _product(config: Config, subscripts: str, a: Array, b: Array, spec: jax.P | None = None) -> Array:
    with jax.default_matmul_precision(config.precision):
        return jnp.einsum(subscripts, a, b, preferred_element_type=accumulation_dtype(a.dtype), out_sharding=spec)


def _within(config: Config, x: Array, lengths: Array | None) -> Array:
    """`x` batch-major, with zeros beyond the lengths: masking the scores alone would let 0 * NaN through."""
    return zero_beyond(jnp.moveaxis(x, 0, -3) if config.time_major else x, lengths)


def zero_beyond(x: Array, lengths: Array | None) -> Array:
    """Of a batch-major array with a head dim."""
    if lengths is None:
        return x
    positions = jnp.expand_dims(jnp.arange(x.shape[-3], dtype=jnp.int32), (*range(x.ndim - 3), -2, -1))
    return jnp.where(positions < lengths[..., None, None, None], x, 0)


def _weights_again(config: Config, arrays: Arrays) -> Array:
    """From the forward pass's statistics."""
    rows = Rows(arrays, config.time_major)
    return jnp.exp(_scores(config, arrays) - rows.row_max[..., None] - rows.log_sum[..., None])


def _mix_precisely(config: Config, arrays: Arrays, weights: Array) -> Array:
    """As in the kernels, d_output . value then stays float32 until `delta` has been subtracted from it."""
    return _mix_values(config, arrays, weights, accumulation_dtype(arrays["value"].dtype))


def _row_sums(config: Config, arrays: Arrays) -> Arrays:
    """With the statistics held fixed, each row's sums over the keys: of its weighted values, and of its weights."""
    weights = _weights_again(config, arrays)
    return {"t_output": _mix_precisely(config, arrays, weights), "t_log_sum_exp": weights.sum(axis=-1)}


def through_the_output(config: Config, arrays: Arrays) -> Arrays:
    """What `d_output` adds to the log-sum-exp's cotangent: minus each row's sum of weight * d_weight."""
    weights = _weights_again(config, arrays)
    (d_weights,) = jax.vjp(functools.partial(_mix_precisely, config, arrays), weights)[1](arrays["d_output"])
    return {"d_log_sum_exp": -(weights * d_weights).sum(axis=-1)}


def tangent(config: Config, arrays: Arrays) -> Arrays:
    """The tangent pass of any order, without `output`."""
    return along_all(functools.partial(_row_sums, config), config.every(Tangents))(arrays)


def backward(config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
    """The backward pass of any order."""

    def loss(arrays: Arrays) -> Array:
        found = _row_sums(config, arrays)
        cotangents = {"t_output": arrays["d_output"], "t_log_sum_exp": -Rows(arrays, config.time_major).delta}
        return jnp.add(*((x * cotangents[name].astype(x.dtype)).sum() for name, x in found.items()))

    inner, outer = ([each for each in config.every(Tangents) if each.is_inner is side] for side in (True, False))

    def gradients(arrays: Arrays) -> Arrays:
        def of_wanted(varied: Arrays) -> Array:
            return along_all(loss, inner)(arrays | {name.removeprefix("d_"): x for name, x in varied.items()})

        return jax.grad(of_wanted)({name: arrays[name.removeprefix("d_")] for name in wanted})

    return along_all(gradients, outer)(arrays)


class Xla(Backend):
    """Lets the definition stand in for a kernel, in the blocks of a ring and for a stored cache."""

    name = "xla"

    def drawbacks(self, problem: Problem) -> list[str]:
        return ["it is slower than the kernels, and needs quadratic memory"]

    def describe(self, problem: Problem, direction: Direction) -> list[str]:
        return ["plain JAX, which holds every score in memory"]

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        if problem.config.find(Storage):
            return unpacked.forward(self.forward, problem, arrays)
        return attend(problem.config, with_own_examples(problem, arrays))

    def tangent(self, problem: Problem, arrays: Arrays) -> Arrays:
        return tangent(problem.config, with_own_examples(problem, arrays))

    def sums_shared_keys(self, problem: Problem) -> bool:
        return True

    def backward(self, problem: Problem, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
        return backward(problem.config, with_own_examples(problem, arrays), wanted)


def with_own_examples(problem: Problem, arrays: Arrays) -> Arrays:
    return arrays | {name: problem.for_each_example(name, arrays[name]) for name in problem.shapes}

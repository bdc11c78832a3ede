"""The forward and backward passes on one device: all that the implementations have in common.

They flatten the batch axes, settle empty inputs, and compute the gradients that follow from per-row quantities alone.
"""

import math

import jax.numpy as jnp
from jax import Array

from jax_attn._core import choice
from jax_attn._problem.problem import (
    Config,
    Forward,
    Operands,
    Problem,
    RowSources,
    Target,
    Upstream,
    accumulation_dtype,
    axes_of,
)

Arrays = dict[str, Array]


def forward(config: Config, target: Target, arrays: Arrays) -> Arrays:
    """From the fields of `Operands` to those of `Forward`."""
    problem = Problem.of(config, target, operands_in(arrays))
    implementation = choice.choose(problem)
    operands = operands_in(_flatten_batch(config, arrays))
    result = _attend_to_nothing(problem, operands) if _is_empty(problem) else implementation.forward(problem, operands)
    return {name: _unflatten_batch(problem, name, x) for name, x in result._asdict().items()}


def backward(config: Config, target: Target, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
    """From the fields of `Operands` and `Forward`, `d_output` and perhaps `d_log_sum_exp`, to the gradients.

    A caller that makes many calls for the same rows leaves `output` out, having put its part into `d_log_sum_exp`.
    """
    problem = Problem.of(config, target, operands_in(arrays))
    flat = _flatten_batch(config, arrays)
    operands = operands_in(flat)
    row_max, log_sum = flat["row_max"], flat["log_sum"]

    # A row's sum of weight * d_weight is d_output . output, so it takes no second look at the keys.
    alignment = _row_dot(problem, operands, flat["d_output"], flat["output"]) if "output" in flat else 0
    empty = log_sum == -jnp.inf
    delta = jnp.where(empty, 0, alignment - flat.get("d_log_sum_exp", 0))
    sink_weight = jnp.zeros_like(delta)
    if operands.sinks is not None:
        sink_weight = jnp.where(empty, 0, jnp.exp(operands.sinks[..., None] - row_max - log_sum))

    gradients = {"d_sinks": -(sink_weight * delta).sum(axis=-1)}
    if _is_empty(problem):
        gradients |= {name: jnp.zeros_like(flat[name.removeprefix("d_")]) for name in wanted if name != "d_sinks"}
    else:
        idle = empty | ~_within_length(problem, operands)
        statistics = jnp.where(idle, 0, row_max), jnp.where(idle, jnp.inf, log_sum), jnp.where(idle, 0, delta)
        sources = RowSources(flat.get("output"), row_max, log_sum, flat.get("d_log_sum_exp"))
        upstream = Upstream(flat["d_output"], *statistics, sources)
        bias_per_key = "d_bias" in wanted and flat["bias"].shape[-1] != 1
        fused = choice.choose(problem).backward(problem, operands, upstream, bias_per_key)
        gradients |= {f"d_{name}": x for name, x in fused._asdict().items() if x is not None}

        if "d_bias" in wanted and not bias_per_key:
            # A row's scores get alignment - delta * (1 - sink_weight) in all. This form does not cancel.
            per_row = jnp.where(idle, 0, flat.get("d_log_sum_exp", 0) + sink_weight * delta)
            gradients["d_bias"] = problem.sum_to_bias(per_row[..., None])
        if operands.scale is not None:
            gradients["d_scale"] = _row_dot(problem, operands, operands.query, fused.query).sum(axis=-1)
            gradients["d_query"] = fused.query * jnp.expand_dims(operands.scale, (int(not config.time_major), 3))

    return {name: _like(gradients[name], arrays[name.removeprefix("d_")]) for name in wanted}


def operands_in(arrays: Arrays) -> Operands:
    return Operands(**{name: x for name, x in arrays.items() if name in Operands._fields})


def _is_empty(problem: Problem) -> bool:
    return 0 in (problem.batch, problem.query_length, problem.key_length)


def _attend_to_nothing(problem: Problem, operands: Operands) -> Forward:
    output = jnp.zeros((*operands.query.shape[:-1], problem.value_dim), problem.dtype)
    zeros = jnp.zeros((problem.batch, problem.heads, problem.query_length), accumulation_dtype(problem.dtype))
    sinks = zeros - jnp.inf if operands.sinks is None else zeros + operands.sinks[..., None]
    return Forward(output, jnp.where(sinks == -jnp.inf, 0, sinks), jnp.where(sinks == -jnp.inf, sinks, 0))


def _within_length(problem: Problem, operands: Operands) -> Array:
    """Broadcastable to [B,N,T]."""
    if operands.query_lengths is None:
        return jnp.ones((), bool)
    return jnp.arange(problem.query_length, dtype=jnp.int32)[None, None] < operands.query_lengths[:, None, None]


def _row_dot(problem: Problem, operands: Operands, a: Array, b: Array) -> Array:
    """[B,N,T] dot products of two arrays laid out like the query; 0 beyond the lengths, whatever lies there."""
    wide = accumulation_dtype(problem.dtype)
    dots = (a.astype(wide) * b.astype(wide)).sum(axis=-1)
    dots = dots.transpose((1, 2, 0) if problem.config.time_major else (0, 2, 1))
    return jnp.where(_within_length(problem, operands), dots, 0)


def _like(gradient: Array, operand: Array) -> Array:
    return gradient.astype(operand.dtype).reshape(operand.shape)


def _flatten_batch(config: Config, arrays: Arrays) -> Arrays:
    def flatten(x: Array, axes: str) -> Array:
        first = axes.index("b")
        end = first + x.ndim - len(axes) + 1
        return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])

    return {name: flatten(x, axes_of(name, config)) for name, x in arrays.items()}


def _unflatten_batch(problem: Problem, name: str, x: Array) -> Array:
    first = axes_of(name, problem.config).index("b")
    return x.reshape(*x.shape[:first], *problem.batch_shape, *x.shape[first + 1 :])

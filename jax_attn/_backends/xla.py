"""Attention in plain JAX: the readable definition. It serves every platform and dtype, in quadratic memory."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._problem import dropout
from jax_attn._problem.integers import saturating_add
from jax_attn._problem.problem import Config, Forward, Gradients, Operands, Problem, Upstream, accumulation_dtype


def attend(config: Config, operands: Operands) -> Forward:
    """The forward pass, over any batch axes. JAX can differentiate it to any order, in either mode."""
    scores = _scores(config, operands, _logits(config, operands))
    sinks = jnp.full((), -jnp.inf, scores.dtype) if operands.sinks is None else operands.sinks[..., None]

    row_max = jax.lax.stop_gradient(jnp.maximum(scores.max(axis=-1, initial=-jnp.inf), sinks))
    empty = row_max == -jnp.inf
    row_max = jnp.where(empty, 0, row_max)
    weights = jnp.exp(scores - row_max[..., None])
    total = jnp.where(empty, 1, weights.sum(axis=-1) + jnp.exp(sinks - row_max))

    output = _mix_values(config, operands, weights / total[..., None])
    return Forward(output, row_max, jnp.where(empty, -jnp.inf, jnp.log(total)))


def _logits(config: Config, operands: Operands) -> Array:
    """q.k, as [*B,N,T,S]."""
    query = _within(config, operands.query, operands.query_lengths)
    key = _within(config, operands.key, operands.key_lengths)
    grouped = query.reshape(*query.shape[:-2], key.shape[-2], query.shape[-2] // key.shape[-2], query.shape[-1])
    logits = _product(config, "...tkgd,...skd->...kgts", grouped, key)
    return logits.reshape(*logits.shape[:-4], query.shape[-2], *logits.shape[-2:])


def _scores(config: Config, operands: Operands, logits: Array) -> Array:
    """What the softmax is taken over, with -inf where a key is not visible."""
    return _finish_scores(config, operands, logits * _scale(config, operands))


def _scale(config: Config, operands: Operands) -> Array | float:
    return jnp.asarray(operands.scale)[..., None, None] if config.scale is None else config.scale


def _finish_scores(config: Config, operands: Operands, scores: Array) -> Array:
    i, j = _indices(scores, -2), _indices(scores, -1)
    offset = jnp.zeros((), jnp.int32) if operands.offsets is None else operands.offsets[..., None, None, None]

    if config.soft_cap is not None:
        scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
    if operands.bias is not None:
        scores += operands.bias.astype(scores.dtype)
    if operands.slopes is not None:
        scores -= operands.slopes[..., None, None] * jnp.abs(offset.astype(scores.dtype) + (i - j).astype(scores.dtype))

    visible = scores != -jnp.inf
    if operands.query_lengths is not None:
        visible &= i < operands.query_lengths[..., None, None, None]
    if operands.key_lengths is not None:
        visible &= j < operands.key_lengths[..., None, None, None]
    if config.left is not None:
        visible &= j - i >= saturating_add(offset, -config.left)
    if config.right is not None:
        visible &= j - i <= saturating_add(offset, config.right)
    if operands.query_segments is not None and operands.key_segments is not None:
        visible &= operands.query_segments[..., None, :, None] == operands.key_segments[..., None, None, :]
    if operands.mask is not None:
        visible &= operands.mask
    return jnp.where(visible, scores, -jnp.inf)


def _mix_values(config: Config, operands: Operands, weights: Array) -> Array:
    """dropout(weights) @ value, in the caller's layout."""
    if operands.query_noise is not None and operands.key_noise is not None:
        keep = dropout.keep(operands.query_noise[..., None], operands.key_noise[..., None, :], config.dropout_rate)
        weights = jnp.where(keep, weights / (1 - config.dropout_rate), 0)
    value = _within(config, operands.value, operands.key_lengths)
    *batch, heads, queries, keys = weights.shape
    grouped = weights.reshape(*batch, value.shape[-2], heads // value.shape[-2], queries, keys).astype(value.dtype)
    output = _product(config, "...kgts,...skv->...tkgv", grouped, value).astype(value.dtype)
    output = _zero_beyond(output.reshape(*batch, queries, heads, value.shape[-1]), operands.query_lengths)
    return jnp.moveaxis(output, -3, 0) if config.time_major else output


def _product(config: Config, subscripts: str, a: Array, b: Array) -> Array:
    with jax.default_matmul_precision(config.precision):
        return jnp.einsum(subscripts, a, b, preferred_element_type=accumulation_dtype(a.dtype))


def _within(config: Config, x: Array, lengths: Array | None) -> Array:
    """`x` batch-major, with zeros beyond the lengths: masking the scores alone would let 0 * NaN through."""
    return _zero_beyond(jnp.moveaxis(x, 0, -3) if config.time_major else x, lengths)


def _zero_beyond(x: Array, lengths: Array | None) -> Array:
    if lengths is None:
        return x
    return jnp.where(_indices(x, -3) < lengths[..., None, None, None], x, 0)


def _indices(x: Array, axis: int) -> Array:
    """0, 1, 2, ... along one axis of `x`, with size 1 on the others."""
    shape = [size if index == x.ndim + axis else 1 for index, size in enumerate(x.shape)]
    return jnp.arange(x.shape[axis], dtype=jnp.int32).reshape(shape)


# The rest lets the definition stand in for a kernel, where the automatic choice finds none.


def refusals(problem: Problem) -> list[str]:
    return []


def describe(problem: Problem) -> list[str]:
    return ["plain JAX, which holds every score in memory"]


def forward(problem: Problem, operands: Operands) -> Forward:
    return attend(problem.config, _with_own_examples(problem, operands))


def backward(problem: Problem, operands: Operands, upstream: Upstream, bias_gradient: bool) -> Gradients:
    config = problem.config

    def finish_scores(scaled: Array, bias: Array | None) -> Array:
        return _finish_scores(config, _with_own_examples(problem, operands._replace(bias=bias)), scaled)

    def logits_of(query: Array, key: Array) -> Array:
        return _logits(config, operands._replace(query=query, key=key))

    def mix_values(weights: Array, value: Array) -> Array:
        return _mix_values(config, operands._replace(value=value), weights)

    scale = _scale(config, operands)
    logits, through_logits = jax.vjp(logits_of, operands.query, operands.key)
    scores, through_scores = jax.vjp(finish_scores, logits * scale, operands.bias)
    weights = jnp.exp(scores - upstream.row_max[..., None] - upstream.log_sum[..., None])
    d_weights, d_value = jax.vjp(mix_values, weights, operands.value)[1](upstream.d_output)
    d_scaled, d_bias = through_scores(weights * (d_weights - upstream.delta[..., None]))
    d_query, d_key = through_logits(d_scaled * scale)
    if config.scale is None:
        d_query = through_logits(d_scaled)[0].astype(logits.dtype)
    return Gradients(d_query, d_key, d_value, d_bias if bias_gradient else None)


def _with_own_examples(problem: Problem, operands: Operands) -> Operands:
    """Flattening the batch axes loses how a partly broadcast bias or mask lines up with them."""
    for name in ("bias", "mask"):
        x = getattr(operands, name)
        if x is not None and x.shape[0] not in (1, problem.batch):
            operands = operands._replace(**{name: x[problem.examples_of(name)]})
    return operands

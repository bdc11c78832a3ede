"""A pass on one device: all that the implementations have in common.

It flattens the batch axes, settles empty inputs, and computes the gradients that follow from per-row quantities alone.
"""

import functools
import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jax_attn._backends import xla
from jax_attn._core import choice, shared_keys, tuned
from jax_attn._core.tuned import Way
from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays, sum_to
from jax_attn._problem.problem import Problem, Target
from jax_attn._problem.rows import Rows
from jax_attn._problem.signature import Pass, is_forward
from jax_attn._problem.tuning import Direction


def on(target: Target) -> Pass:
    def run(config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays:
        if 0 in config.sizes(arrays).values():
            return _without_scores(config, arrays, outputs)
        way = _way_of(Problem.of(config, target, arrays), outputs)
        return shared_keys.run_packed(functools.partial(_by_backend, way, target), config, arrays, outputs)

    return run


def _way_of(call: Problem, outputs: tuple[str, ...]) -> Way:
    direction: Direction = "forward" if is_forward(outputs) else "backward"
    way = tuned.way_of(call, direction, choice.choose(tuned.as_given_to_a_backend(call, direction)))
    if call.config.watcher:
        call.config.watcher(call, outputs)
    elif way.warning:
        choice.warn_once(way.warning)
    return way


def _without_scores(config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays:
    if is_forward(outputs):
        return xla.attend(config, arrays)
    zeros = {name: jnp.zeros_like(arrays[name.removeprefix("d_")]) for name in outputs}
    return zeros | _from_rows(config, arrays, outputs)


def _by_backend(way: Way, target: Target, config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays:
    problem = replace(Problem.of(config, target, arrays), settings=way.settings)
    if is_forward(outputs):
        results = way.backend.forward(problem, _flattened(config, arrays))
        return {name: results[name].reshape(config.full_shape(name, arrays)) for name in outputs}

    gradients = _from_rows(config, arrays, outputs)
    if wanted := tuple(name for name in outputs if name not in gradients):
        run: Pass = functools.partial(_backward_kernel, way, target)
        if not way.backend.sums_shared_keys(problem):
            run = functools.partial(shared_keys.run_in_groups, run)
        needed = config.keeping(lambda option: not option.is_forward_only)
        gradients |= run(needed, needed.own(arrays), wanted)
    return gradients


def _backward_kernel(way: Way, target: Target, config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
    problem = replace(Problem.of(config, target, arrays), settings=way.settings)
    found = way.backend.backward(problem, _flattened(config, arrays), wanted)
    return {name: _like(_unflattened(problem, name, found[name]), arrays[name.removeprefix("d_")]) for name in wanted}


def _from_rows(config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
    rows = Rows(arrays, config.time_major)
    return {
        name: _like(gradient_from(rows), arrays[name.removeprefix("d_")])
        for name, gradient_from in config.gradients_from_rows(arrays).items()
        if name in wanted
    }


def _like(gradient: Array, operand: Array) -> Array:
    return sum_to(gradient, operand.shape).astype(operand.dtype)


def _flattened(config: Config, arrays: Arrays) -> Arrays:
    """With one batch axis, and the small arrays at their full size."""
    batch_rank = arrays["query"].ndim - 3

    def flatten(name: str, x: Array) -> Array:
        if not (config.operand(name).is_large or config.operand(name).keeps_shape):
            x = jnp.broadcast_to(x, config.full_shape(name, arrays))
        first = config.axis_of(name, "b")
        end = first + batch_rank
        return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])

    return {name: flatten(name, x) for name, x in arrays.items()}


def _unflattened(problem: Problem, name: str, gradient: Array) -> Array:
    """It has either the call's examples, or its operand's."""
    first = problem.config.axis_of(name, "b")
    batch = problem.batch_shape("query" if gradient.shape[first] == problem.batch else name.removeprefix("d_"))
    return gradient.reshape(*gradient.shape[:first], *batch, *gradient.shape[first + 1 :])

"""A pass on one device: all that the implementations have in common.

It flattens the batch axes, settles empty inputs, and computes what follows from per-row quantities alone.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._backends import reference
from jax_attn._core import choice, fallback, shared_keys, tuned
from jax_attn._core.fallback import Results, Served
from jax_attn._core.tuned import Way
from jax_attn._problem.config import Config
from jax_attn._problem.kernel_use import Gate
from jax_attn._problem.operands import INPUTS, REMAINDER, Arrays, sum_to
from jax_attn._problem.problem import Problem, Target
from jax_attn._problem.rows import Rows, apart_from_output, by_position, normalised_tangents, unrounded_output
from jax_attn._problem.signature import Pass, forward, is_forward, is_tangent
from jax_attn._problem.softmax import Sinks
from jax_attn._problem.storage import Storage
from jax_attn._problem.tangents import Tangents, along_all
from jax_attn._problem.tuning import Direction


def on(target: Target, gate: Gate | None = None) -> Pass:
    """With a `gate`, each GPU kernel must pass it, or else gives way to the next in line."""

    def run(config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays:
        if is_tangent(outputs) and "output" in arrays:
            return normalised_tangents(run(config, apart_from_output(arrays), outputs), arrays, config.time_major)
        if REMAINDER.name in outputs and config.implementation == choice.CUDNN.name:
            return _with_remainder_for_cudnn(run, config, arrays)
        if is_forward(outputs):
            return _with_scores(target, gate, config, arrays, outputs) or _without_keys(config, arrays)

        found = _from_rows(config, arrays, outputs)
        wanted = outputs if is_tangent(outputs) else tuple(name for name in outputs if name not in found)
        of_keys = _with_scores(target, gate, config, arrays, wanted) or {
            name: _zeros(config, arrays, name) for name in wanted
        }
        return found | {name: x + found[name] if name in found else x for name, x in of_keys.items()}

    return run


def _with_remainder_for_cudnn(run: Pass, config: Config, arrays: Arrays) -> Arrays:
    """cuDNN returns only a rounded output, so the remainder takes a second forward pass, on the automatic choice."""
    results = forward(run, config.without_remainder(), arrays)
    precise = forward(run, replace(config, implementation=None), arrays)
    remainder = unrounded_output(precise) - results["output"].astype(jnp.float32)
    # cuDNN need not give zeros for a row without keys, and its backward pass must get what its forward pass gave.
    has_keys = by_position(precise["row_sum"] != 0, config.time_major)[..., None]
    return results | {REMAINDER.name: jnp.where(has_keys, remainder, 0).astype(REMAINDER.dtype)}


def _with_scores(target: Target, gate: Gate | None, config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays:
    """Empty if there are none, or if some direction moves none of them."""
    needed = _for_the_pass(config, outputs)
    if 0 in config.sizes(arrays).values() or not outputs or not all(each.operands for each in needed.every(Tangents)):
        return {}
    call = replace(Problem.of(config, target, arrays), gate=gate)
    served = first_admitted(_way_of(call, outputs), call, outputs, lambda way: run_by(way, call, outputs, arrays))
    return fallback.results_of(served, call)


def first_admitted(
    first: Way, call: Problem, outputs: tuple[str, ...], run: Callable[[Way], Results]
) -> Served[Results]:
    """`run(first)`; or if the call's gate vetoes a kernel, `run` of the next in line for this pass."""
    return fallback.first_admitted(first, _for_choosing(call, outputs), _kind_of(outputs), run)


def run_by(way: Way, call: Problem, outputs: tuple[str, ...], arrays: Arrays) -> Arrays:
    needed = _for_the_pass(call.config, outputs)
    return shared_keys.run_packed(functools.partial(_by_backend, way, call), needed, needed.own(arrays), outputs)


def _for_the_pass(config: Config, outputs: tuple[str, ...]) -> Config:
    return config if is_forward(outputs) else config.for_derivative_kernels()


def _direction_of(outputs: tuple[str, ...]) -> Direction:
    return "forward" if is_forward(outputs) else "backward"


def _kind_of(outputs: tuple[str, ...]) -> choice.Kind:
    return "forward" if is_forward(outputs) else "tangent" if is_tangent(outputs) else "backward"


def _without_tangents(call: Problem) -> Problem:
    plain = Problem.of(call.config.without_tangents(), call.target, call.shapes)
    return replace(plain, has_row_gradient=call.has_row_gradient)


def _for_choosing(call: Problem, outputs: tuple[str, ...]) -> Problem:
    return tuned.as_given_to_a_backend(_without_tangents(call), _direction_of(outputs))


def _without_keys(config: Config, arrays: Arrays) -> Arrays:
    """The forward pass of a call that has no scores."""
    if config.find(Storage):  # It always has slots, so it has no queries.
        return {
            name: jnp.zeros(config.full_shape(name, arrays), config.result_dtype(name, arrays["query"].dtype))
            for name, *_ in config.results
        }
    return reference.attend(config, arrays)


def _as_called(call: Problem) -> Problem:
    """In the dtype that the caller has, for which the implementation was named or is chosen."""
    if (dtype := call.config.widened_from) is None:
        return call
    return replace(call, shapes=call.shapes | {name: call.shapes[name].update(dtype=dtype) for name, *_ in INPUTS})


def _way_of(call: Problem, outputs: tuple[str, ...]) -> Way:
    config = call.config
    default = choice.choose(_for_choosing(_as_called(call), outputs), _kind_of(outputs))
    is_tunable = not config.directions and config.widened_from is None
    if is_tunable:
        way = tuned.way_of(call, _direction_of(outputs), default)
    else:
        order = config.directions + (_kind_of(outputs) == "backward")
        order = order if config.widened_from is None else max(order, 2)
        way = tuned.way_of_derivative(_without_tangents(call), order, default)
    if call.config.watcher and is_tunable:
        call.config.watcher(call, outputs)
    elif way.warning:
        choice.warn_once(way.warning)
    return way


def _by_backend(way: Way, call: Problem, config: Config, arrays: Arrays, outputs: tuple[str, ...]) -> Arrays:
    problem = replace(Problem.of(config, call.target, arrays), settings=way.settings, gate=call.gate)
    if is_forward(outputs) or is_tangent(outputs):
        results = (way.backend.forward if is_forward(outputs) else way.backend.tangent)(
            problem, _flattened(config, arrays)
        )
        return {name: results[name].reshape(config.full_shape(name, arrays)) for name in outputs}

    # No kernel has the gradients that the first order takes from the rows.
    gradients = {}
    if of_rows := tuple(name for name in outputs if name in config.gradients_from_rows(arrays)):
        gradients = _backward_kernel(Way(choice.BLOCKWISE), call, config, arrays, of_rows)
    if wanted := tuple(name for name in outputs if name not in gradients):
        run: Pass = functools.partial(_backward_kernel, way, call)
        if not way.backend.sums_shared_keys(problem):
            run = functools.partial(shared_keys.run_in_groups, run)
        gradients |= run(config, arrays, wanted)
    return gradients


def _backward_kernel(way: Way, call: Problem, config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
    problem = replace(Problem.of(config, call.target, arrays), settings=way.settings, gate=call.gate)
    found = way.backend.backward(problem, _flattened(config, arrays), wanted)
    return {name: _like(_unflattened(problem, name, found[name]), arrays[name.removeprefix("d_")]) for name in wanted}


def _from_rows(config: Config, arrays: Arrays, wanted: tuple[str, ...]) -> Arrays:
    """What takes no look at the keys: whole gradients, and the sink's part of a tangent."""
    if "output" in arrays:
        rows = Rows(arrays, config.time_major)
        return {
            name: _like(gradient_from(rows), arrays[name.removeprefix("d_")])
            for name, gradient_from in config.gradients_from_rows(arrays).items()
            if name in wanted
        }
    if is_tangent(wanted) and config.find(Sinks):
        return {"t_log_sum_exp": along_all(Sinks.weights, config.every(Tangents))(arrays)}
    if "d_sinks" not in wanted:
        return {}
    loss = along_all(lambda arrays: (Sinks.weights(arrays) * arrays["d_log_sum_exp"]).sum(), config.every(Tangents))
    return {"d_sinks": jax.grad(lambda sinks: loss(arrays | {"sinks": sinks}))(arrays["sinks"])}


def _zeros(config: Config, arrays: Arrays, name: str) -> Array:
    if name.startswith("d_"):
        return jnp.zeros_like(arrays[name.removeprefix("d_")])
    return jnp.zeros(config.full_shape(name, arrays), arrays["row_sum"].dtype)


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
    batch = problem.batch_shape(None if gradient.shape[first] == problem.batch else name.removeprefix("d_"))
    return gradient.reshape(*gradient.shape[:first], *batch, *gradient.shape[first + 1 :])

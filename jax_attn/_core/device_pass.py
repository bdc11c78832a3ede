"""Runs a pass on one device, and does all that the implementations have in common.

It handles empty inputs, computes what follows from per-row quantities alone, chooses a kernel, and flattens the batch
axes for it.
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
from jax_attn._core.fallback import Admission, Result
from jax_attn._core.tuned import KernelChoice
from jax_attn._problem import Arrays, Config, Operand, Pass, Problem, Runner, Target, rows
from jax_attn._problem.derivatives import D_LOG_SUM_EXP, T_LOG_SUM_EXP, TANGENT_RESULTS, Tangents, mixed_derivative
from jax_attn._problem.kernel_use import Gate
from jax_attn._problem.operands import INPUTS, OUTPUT, QUERY, REMAINDER, ROW_SUM, sum_to
from jax_attn._problem.passes import FORWARD, BackwardPass, ForwardPass, TangentPass
from jax_attn._problem.softmax import SINKS, OutputRemainder, Sinks
from jax_attn._problem.storage import Storage


def runner_for(target: Target, gate: Gate | None = None) -> Runner:
    """With a `gate`, each GPU kernel is verified first, and one that fails is replaced by the next best."""

    def run(config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
        if isinstance(pass_, ForwardPass):
            if config.find(OutputRemainder) and config.implementation == choice.CUDNN.name:
                return _cudnn_forward_with_remainder(run, config, arrays)
            results = _run_kernel(target, gate, config, pass_, arrays)
            return _forward_without_scores(config, arrays) if results is None else results
        if isinstance(pass_, TangentPass) and OUTPUT in arrays:  # Kernels give only the sums: see `TangentPass`.
            return rows.normalise_tangents(run(config, pass_, rows.drop_output(arrays)), arrays, config.layout)

        assert isinstance(pass_, TangentPass | BackwardPass)  # ranking.py runs the others.
        from_rows = _derivatives_from_rows(config, pass_, arrays)
        if isinstance(pass_, BackwardPass):
            pass_ = BackwardPass(tuple(operand for operand in pass_.wrt if operand.gradient not in from_rows))
        from_keys = _run_kernel(target, gate, config, pass_, arrays)
        from_keys = _zero_derivatives(config, pass_, arrays) if from_keys is None else from_keys
        return from_rows | {each: x + from_rows[each] if each in from_rows else x for each, x in from_keys.items()}

    return run


def _cudnn_forward_with_remainder(run: Runner, config: Config, arrays: Arrays) -> Arrays:
    """cuDNN returns only a rounded output, so the remainder takes a second forward pass, on the automatic choice."""
    results = run(config.without(OutputRemainder), FORWARD, arrays)
    precise = run(replace(config, implementation=None), FORWARD, arrays)
    remainder = rows.unrounded_output(precise) - results[OUTPUT].astype(jnp.float32)
    # cuDNN need not give zeros for a row without keys, and its backward pass must get what its forward pass gave.
    has_keys = config.layout.broadcast_rows(precise[ROW_SUM] != 0)
    return results | {REMAINDER: jnp.where(has_keys, remainder, 0).astype(REMAINDER.dtype)}


def _run_kernel(target: Target, gate: Gate | None, config: Config, pass_: Pass, arrays: Arrays) -> Arrays | None:
    """Returns None if there is no work: for empty inputs, a pass with no results, or all-zero tangents."""
    has_tangents = all(direction.operands for direction in tuned.config_for(config, pass_).directions)
    if 0 in config.sizes(arrays).values() or not pass_.results(config) or not has_tangents:
        return None
    call = replace(Problem.create(config, target, arrays), gate=gate)
    admission = run_with_fallback(_choose(call, pass_), call, pass_, lambda kernel: run_on(kernel, call, pass_, arrays))
    return fallback.result_of(admission, call)


def _choose(call: Problem, pass_: Pass) -> KernelChoice:
    """The choice before verification: the tuning file's if it has one, and else the default."""
    config, as_called = call.config, call
    if (dtype := config.upcast_from) is not None:  # The implementation was named or is chosen for the caller's dtype.
        as_called = replace(call, shapes=call.shapes | {x: call.shapes[x].update(dtype=dtype) for x in INPUTS})
    default = choice.choose(tuned.backend_problem(_without_tangents(as_called), pass_), pass_)
    is_tunable = not config.directions and dtype is None
    if is_tunable:
        kernel = tuned.choose_kernel(call, pass_, default)
    else:
        order = max(len(config.directions) + isinstance(pass_, BackwardPass), 0 if dtype is None else 2)
        kernel = tuned.choose_for_tangents(_without_tangents(call), order, default)
    if config.watcher and is_tunable:
        config.watcher(call, pass_)
    elif kernel.warning:
        choice.warn_once(kernel.warning)
    return kernel


def run_with_fallback(
    first: KernelChoice, call: Problem, pass_: Pass, run: Callable[[KernelChoice], Result]
) -> Admission[Result]:
    """Calls `run(first)`; or if the call's gate vetoes that kernel, `run` on the next best for this pass."""
    return fallback.first_admitted(first, tuned.backend_problem(_without_tangents(call), pass_), pass_, run)


def _without_tangents(call: Problem) -> Problem:
    plain = Problem.create(call.config.without(Tangents), call.target, call.shapes)
    return replace(plain, has_lse_cotangent=call.has_lse_cotangent)


def run_on(kernel: KernelChoice, call: Problem, pass_: Pass, arrays: Arrays) -> Arrays:
    """Runs the pass on the chosen implementation."""
    config = tuned.config_for(call.config, pass_)
    run = functools.partial(_run_packed_pass, kernel, call)
    with jax.named_scope(pass_.name):
        return shared_keys.run_packed(run, config, pass_, config.select(arrays))


def _run_packed_pass(kernel: KernelChoice, call: Problem, config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
    run: Runner = functools.partial(_call_backend, kernel, call)
    if not isinstance(pass_, BackwardPass):
        return run(config, pass_, arrays)

    # In a first derivative, the gradients from the rows are done by now. In a higher one, no kernel has them.
    gradients, from_rows = {}, config.gradients_from_rows(arrays)
    if wrt := tuple(operand for operand in pass_.wrt if operand in from_rows):
        gradients = _call_backend(KernelChoice(choice.BLOCKWISE), call, config, BackwardPass(wrt), arrays)
    if wrt := tuple(operand for operand in pass_.wrt if operand not in from_rows):
        if not kernel.backend.sums_shared_keys(Problem.create(config, call.target, arrays)):
            run = functools.partial(shared_keys.run_in_groups, run)
        gradients |= run(config, BackwardPass(wrt), arrays)
    return gradients


def _call_backend(kernel: KernelChoice, call: Problem, config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
    problem = replace(Problem.create(config, call.target, arrays), settings=kernel.settings, gate=call.gate)
    flat = flatten_batch(config, arrays)
    if isinstance(pass_, BackwardPass):
        found = kernel.backend.backward(problem, flat, pass_.wrt)
        return {x.gradient: _sum_like(unflatten_batch(problem, x, found[x.gradient]), arrays[x]) for x in pass_.wrt}
    found = (kernel.backend.forward if isinstance(pass_, ForwardPass) else kernel.backend.tangent)(problem, flat)
    return {result: found[result].reshape(config.full_shape(result, arrays)) for result in pass_.results(config)}


def _forward_without_scores(config: Config, arrays: Arrays) -> Arrays:
    if not config.find(Storage):
        return reference.forward(config, arrays)
    # A stored cache always has slots, so it is the queries that are missing, and the results are empty.
    dtype = arrays[QUERY].dtype
    return {x: jnp.zeros(config.full_shape(x, arrays), config.result_dtype(x, dtype)) for x in config.results}


def _derivatives_from_rows(config: Config, pass_: TangentPass | BackwardPass, arrays: Arrays) -> Arrays:
    """Returns what needs no pass over the keys: some whole gradients, and the sink's part of a tangent."""
    if isinstance(pass_, TangentPass):
        return {T_LOG_SUM_EXP: mixed_derivative(Sinks.weights, config.directions)(arrays)} if config.find(Sinks) else {}
    if OUTPUT in arrays:
        statistics = rows.RowStatistics(arrays, config.layout)
        return {
            operand.gradient: _sum_like(gradient_from(statistics), arrays[operand])
            for operand, gradient_from in config.gradients_from_rows(arrays).items()
            if operand in pass_.wrt
        }
    if SINKS not in pass_.wrt:
        return {}
    loss = mixed_derivative(lambda arrays: (Sinks.weights(arrays) * arrays[D_LOG_SUM_EXP]).sum(), config.directions)
    return {SINKS.gradient: jax.grad(lambda sinks: loss(arrays | {SINKS: sinks}))(arrays[SINKS])}


def _zero_derivatives(config: Config, pass_: TangentPass | BackwardPass, arrays: Arrays) -> Arrays:
    if isinstance(pass_, BackwardPass):
        return {operand.gradient: jnp.zeros_like(arrays[operand]) for operand in pass_.wrt}
    return {result: jnp.zeros(config.full_shape(result, arrays), arrays[ROW_SUM].dtype) for result in TANGENT_RESULTS}


def _sum_like(gradient: Array, x: Array) -> Array:
    return sum_to(gradient, x.shape).astype(x.dtype)


def flatten_batch(config: Config, arrays: Arrays) -> Arrays:
    """Gives each array one batch axis, and broadcasts the small ones to their full size."""
    batch_rank = arrays[QUERY].ndim - 3

    def flatten(operand: Operand, x: Array) -> Array:
        if not (operand.is_large or operand.keeps_shape):
            x = jnp.broadcast_to(x, config.full_shape(operand, arrays))
        first = config.axis_of(operand, "b")
        end = first + batch_rank
        return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])

    return {operand: flatten(operand, x) for operand, x in arrays.items()}


def unflatten_batch(problem: Problem, operand: Operand, gradient: Array) -> Array:
    """A backend's gradient has either the call's examples or only the operand's own."""
    first = problem.config.axis_of(operand, "b")
    batch = problem.batch_shape(None if gradient.shape[first] == problem.batch else operand)
    return gradient.reshape(*gradient.shape[:first], *batch, *gradient.shape[first + 1 :])

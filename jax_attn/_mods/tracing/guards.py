"""Keeps hidden scores out of the gradients of hoisted values.

XLA computes a value for every token and diagonal, also where the function has no meaning. The gradient there is 0, and
would become NaN where it met a slope that is not finite.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jax_attn._mods.jaxprs import CUSTOM_RULE_CALLS, avals, is_float
from jax_attn._mods.program.ir import LAX_OPERATIONS
from jax_attn._mods.tracing.hoisted import Hoisted

Operation = Callable[..., Array]

_WITH_BOUNDED_SLOPES = {"add", "sub", "neg", "abs", "sign", "min", "max", "floor", "ceil", "stop_gradient"}
_ELEMENTWISE = (LAX_OPERATIONS - _WITH_BOUNDED_SLOPES) | {"integer_pow", "square", "lgamma", "digamma", "erf_inv"}


def guard_gradient(equation: JaxprEqn, operation: Operation, inputs: Sequence[Hoisted]) -> Operation:
    """Wraps `operation`, which gives one result of the equation, so that a gradient of 0 stays 0."""
    name, in_avals, out_avals = equation.primitive.name, avals(equation.invars), avals(equation.outvars)
    is_learned = [each.may_be_learned for each in inputs]
    if not any(is_learned) or not all(map(is_float, out_avals)):
        return operation
    if name in _ELEMENTWISE or (name in CUSTOM_RULE_CALLS and not any(aval.shape for aval in in_avals + out_avals)):
        return functools.partial(_safe_elementwise, operation, is_learned)
    return functools.partial(_safe_dot, operation) if name == "dot_general" else operation


def _safe_elementwise(operation: Operation, is_learned: Sequence[bool], *arrays: Array) -> Array:
    """An element passes no gradient to an input where its value, or its slope along that input, is not finite."""
    arrays = tuple(jnp.broadcast_arrays(*arrays))
    constants = jax.lax.stop_gradient(arrays)
    learned = {at: x for at, x in enumerate(constants) if is_learned[at]}
    value, pull_back = jax.vjp(
        lambda learned: operation(*(learned.get(at, x) for at, x in enumerate(constants))), learned
    )
    (slopes,) = pull_back(jnp.ones_like(value))
    is_smooth = {at: jnp.isfinite(value) & jnp.isfinite(slope) for at, slope in slopes.items()}
    is_any_smooth = functools.reduce(jnp.logical_or, is_smooth.values())

    # Where no input is smooth, ones stand in for all, so that derivatives of every order are finite.
    safe = [jnp.where(is_any_smooth, x, jnp.ones_like(x)) for x in constants]
    inputs = (jnp.where(is_smooth[at], arrays[at], x) if at in is_smooth else x for at, x in enumerate(safe))
    return jnp.where(is_any_smooth, operation(*inputs), value)


def _safe_dot(product: Operation, *factors: Array) -> Array:
    """A matrix product, whose non-finite factors and results pass no gradient."""
    value = product(*jax.lax.stop_gradient(factors))
    return jnp.where(jnp.isfinite(value), product(*(jnp.where(jnp.isfinite(x), x, 0) for x in factors)), value)

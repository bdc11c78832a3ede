"""Keeps hidden scores out of the gradients of what XLA computes outside the kernel.

XLA computes a value for every token and diagonal, also where the function has no meaning. The gradient there is 0, and
would become NaN where it met a slope that is not finite.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._mods.program.builder import WITH_RULES, Equation
from jax_attn._mods.program.steps import AS_IN_LAX
from jax_attn._mods.tracing.outside import Outside

Operation = Callable[..., Array]

_WITH_BOUNDED_SLOPES = {"add", "sub", "neg", "abs", "sign", "min", "max", "floor", "ceil", "stop_gradient"}
_ELEMENTWISE = (AS_IN_LAX - _WITH_BOUNDED_SLOPES) | {"integer_pow", "square", "lgamma", "digamma", "erf_inv"}


def guarded(equation: Equation, operation: Operation, inputs: Sequence[Outside]) -> Operation:
    """`operation` gives one result of the equation."""
    name, variables = equation.primitive.name, (*equation.invars, *equation.outvars)
    is_learned = [each.may_be_learned for each in inputs]
    if not any(is_learned) or not all(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in equation.outvars):
        return operation
    if name in _ELEMENTWISE or (name in WITH_RULES and not any(var.aval.shape for var in variables)):
        return functools.partial(_where_smooth, operation, is_learned)
    return functools.partial(_of_finite_factors, operation) if name == "dot_general" else operation


def _where_smooth(operation: Operation, is_learned: Sequence[bool], *arrays: Array) -> Array:
    """An element passes no gradient to an input where its value, or its slope along that input, is not finite."""
    arrays = tuple(jnp.broadcast_arrays(*arrays))
    fixed = jax.lax.stop_gradient(arrays)
    learned = {at: x for at, x in enumerate(fixed) if is_learned[at]}
    plain, pull_back = jax.vjp(lambda learned: operation(*(learned.get(at, x) for at, x in enumerate(fixed))), learned)
    (slopes,) = pull_back(jnp.ones_like(plain))
    is_smooth = {at: jnp.isfinite(plain) & jnp.isfinite(slope) for at, slope in slopes.items()}
    is_any_smooth = functools.reduce(jnp.logical_or, is_smooth.values())

    # Where no input is smooth, ones stand in for all, so that derivatives of every order are finite.
    tame = [jnp.where(is_any_smooth, x, jnp.ones_like(x)) for x in fixed]
    inputs = (jnp.where(is_smooth[at], arrays[at], x) if at in is_smooth else x for at, x in enumerate(tame))
    return jnp.where(is_any_smooth, operation(*inputs), plain)


def _of_finite_factors(product: Operation, *factors: Array) -> Array:
    plain = product(*jax.lax.stop_gradient(factors))
    return jnp.where(jnp.isfinite(plain), product(*(jnp.where(jnp.isfinite(x), x, 0) for x in factors)), plain)

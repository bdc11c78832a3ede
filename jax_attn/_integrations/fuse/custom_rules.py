"""Gives a rewritten function the custom derivative rule of the original, with any attention in that rule fused too.

The rule is reached by differentiating the original, and only with respect to what JAX asks for. The arrays that it
closed over are among its operands now, and a derivative with respect to those is an error.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

Function = Callable[..., list[Array]]
Fuse = Callable[[Callable[..., Any]], Callable[..., Any]]


def _of_some(function: Function, operands: Sequence[Array]) -> Callable[[Mapping[int, Array]], list[Array]]:
    return lambda varied: function(*(varied.get(at, x) for at, x in enumerate(operands)))


def with_jvp(function: Function, original: Function, fuse: Fuse) -> Function:
    def rule(primals: Sequence[Array], tangents: Sequence[Array | SymbolicZero]) -> tuple[list[Array], list[Array]]:
        nonzero = {at: x for at, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
        return fuse(jax.jvp)(_of_some(original, primals), ({at: primals[at] for at in nonzero},), (nonzero,))

    result = jax.custom_jvp(function)
    result.defjvp(rule, symbolic_zeros=True)
    return result


def with_vjp(function: Function, original: Function, fuse: Fuse) -> Function:
    def forward(*primals: CustomVJPPrimal) -> tuple[list[Array], tuple[Callable, list[None]]]:
        varied = {at: x.value for at, x in enumerate(primals) if x.perturbed}
        results, pull_back = fuse(jax.vjp)(_of_some(original, [x.value for x in primals]), varied)
        return results, (pull_back, [None] * len(primals))

    def backward(saved: tuple[Callable, list[None]], cotangents: list[Any]) -> tuple[Array | None, ...]:
        pull_back, operands = saved
        (gradients,) = pull_back([ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in cotangents])
        return tuple(gradients.get(at) for at in range(len(operands)))

    result = jax.custom_vjp(function)
    result.defvjp(forward, backward, symbolic_zeros=True)
    return result


BY_PRIMITIVE = {"custom_jvp_call": with_jvp, "custom_vjp_call": with_vjp}

"""What only derivative passes have: cotangents, tangent results, and the directions of differentiation."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._problem.operands import LOG_SUM_EXP, OUTPUT, Arrays, Operand
from jax_attn._problem.option import Option

Key = TypeVar("Key")
Result = TypeVar("Result")

COTANGENTS = D_OUTPUT, D_LOG_SUM_EXP = OUTPUT.gradient, LOG_SUM_EXP.gradient  # What a backward pass takes.
TANGENT_RESULTS = T_OUTPUT, T_LOG_SUM_EXP = OUTPUT.tangent(None), LOG_SUM_EXP.tangent(None)


@dataclass(frozen=True)
class Tangents(Option):
    """One direction. Its operands are the nonzero tangents, which examples may share differently from the primals.

    A call's directions are numbered from 1, and differentiated in that order. A backward pass takes its gradient after
    those that are `is_inner`. The order matters only where a `score_mod` has a custom derivative rule, which need not
    be the derivative of any function.
    """

    number: int = 1
    is_inner: bool = False
    operands: tuple[Operand, ...] = ()  # type: ignore[misc]
    argument = "forward-mode derivatives"
    tuning_key = ""

    @property
    def primals(self) -> tuple[Operand, ...]:
        """The operands that have a tangent."""
        return tuple(operand.primal for operand in self.operands)


def jvp_along(
    function: Callable[[dict[Key, Array]], Result], tangent_key: Callable[[Key, int], Key], direction: int
) -> Callable[[dict[Key, Array]], tuple[Result, Result]]:
    """Returns the JVP of `function`. That finds the tangent of `arrays[key]`, if any, under its `tangent_key`."""

    def jvp(arrays: dict[Key, Array]) -> tuple[Result, Result]:
        keys = [key for key in arrays if tangent_key(key, direction) in arrays]
        pairs = [jnp.broadcast_arrays(arrays[key], arrays[tangent_key(key, direction)]) for key in keys]
        primals, tangents = ([pair[side] for pair in pairs] for side in (0, 1))
        return jax.jvp(lambda *varied: function(arrays | dict(zip(keys, varied, strict=True))), primals, tangents)

    return jvp


def mixed_derivative(
    function: Callable[[Arrays], Result], directions: Iterable[Tangents]
) -> Callable[[Arrays], Result]:
    """Returns the derivative of `function` along each of the `directions` in turn."""

    def differentiate(inner: Callable[[Arrays], Result], direction: Tangents) -> Callable[[Arrays], Result]:
        return lambda arrays: jvp_along(inner, Operand.tangent, direction.number)(arrays)[1]

    return functools.reduce(differentiate, directions, function)

"""The directions along which a pass is differentiated."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.option import Option


@dataclass(frozen=True)
class Tangents(Option):
    """One direction. Its operands are the tangents that are not 0, and examples may share them in their own ways.

    A call's directions are numbered from 1. Along the second, the tangent of `key` is called `t2_key`.
    They are taken in that order, and a backward pass takes its gradient after those that are `inner`. The order matters
    only where a `score_mod` has its own rule of derivation, which need not be any function's derivative.
    """

    number: int = 1
    is_inner: bool = False
    operands: tuple[Operand, ...] = ()  # type: ignore[misc]
    label = ""

    @property
    def moving(self) -> tuple[str, ...]:
        """The names of the arrays that have a tangent."""
        return tuple(primal_of(operand.name) for operand in self.operands)


def tangent_of(name: str, number: int = 1) -> str:
    return f"t{number}_{name}"


def primal_of(name: str) -> str:
    """Any other name stays as it is."""
    return re.sub(r"^(t\d+_)+", "", name)


def along(function: Callable[[Arrays], Any], number: int) -> Callable[[Arrays], tuple[Any, Any]]:
    """What gives the results of `function` and their tangents along one direction, whose own are among the arrays."""

    def with_tangents(arrays: Arrays) -> tuple[Any, Any]:
        names = [name for name in arrays if tangent_of(name, number) in arrays]
        pairs = [jnp.broadcast_arrays(arrays[name], arrays[tangent_of(name, number)]) for name in names]
        primals, tangents = ([pair[side] for pair in pairs] for side in (0, 1))
        return jax.jvp(lambda *varied: function(arrays | dict(zip(names, varied, strict=True))), primals, tangents)

    return with_tangents


def along_all(function: Callable[[Arrays], Any], directions: Iterable[Tangents]) -> Callable[[Arrays], Any]:
    """The mixed derivative of `function` along the `directions`, in turn."""

    def derivative(inner: Callable[[Arrays], Any], direction: Tangents) -> Callable[[Arrays], Any]:
        return lambda arrays: along(inner, direction.number)(arrays)[1]

    return functools.reduce(derivative, directions, function)

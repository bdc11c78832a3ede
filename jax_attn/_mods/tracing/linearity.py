"""Decides from its jaxpr whether a function is linear in some of its arguments. Where it cannot tell, it says no."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_attn._mods.program.builder import CALLS, IDENTITIES, Equation

# Linear in all their float operands together. Any others are indices or conditions.
_LINEAR = {
    *IDENTITIES,
    *("add", "add_any", "sub", "neg", "select_n", "convert_element_type", "reduce_precision", "reduce_sum", "cumsum"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "stack", "unstack", "split", "tile"),
    *("pad", "slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add"),
    *("sharding_constraint", "reshard", "psum", "psum_invariant"),
}
# Linear in the operand at any one of these places, while the others are constant.
_PRODUCTS = {"mul": (0, 1), "dot_general": (0, 1), "conv_general_dilated": (0, 1), "div": (0,)}


class Dependence(enum.Enum):
    """Of a value on the arguments in question."""

    ZERO = enum.auto()
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()


def is_linear(jaxpr: Any, constant_arguments: int) -> bool:
    """In the arguments after so many. A constant term makes it affine, which does not count."""
    inputs = [
        Dependence.CONSTANT if at < constant_arguments else Dependence.LINEAR for at in range(len(jaxpr.in_avals))
    ]
    return set(_of_results(jaxpr, inputs)) <= {Dependence.LINEAR, Dependence.ZERO}


def _of_results(jaxpr: Any, inputs: Sequence[Dependence]) -> list[Dependence]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Dependence:
        if isinstance(var, core.Literal):
            return Dependence.CONSTANT if np.any(var.val) else Dependence.ZERO
        return known.get(var, Dependence.CONSTANT)

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _of_equation(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _of_equation(equation: Equation, inputs: list[Dependence]) -> list[Dependence]:
    name = equation.primitive.name
    varying = [at for at, each in enumerate(inputs) if each in (Dependence.LINEAR, Dependence.OTHER)]
    if name in CALLS:
        return _of_results(equation.params[CALLS[name]], inputs)
    if name == "cond" and 0 not in varying:
        branches = (_of_results(branch, inputs[1:]) for branch in equation.params["branches"])
        return list(map(_of_sum, zip(*branches, strict=True)))

    result = Dependence.OTHER if varying else Dependence.CONSTANT
    if Dependence.OTHER not in inputs and all(_is_float(var) for var in equation.outvars):
        if name in _LINEAR:
            floats = [each for each, var in zip(inputs, equation.invars, strict=True) if _is_float(var)]
            result = _of_sum(floats or inputs)
        elif name in _PRODUCTS and len(varying) == 1 and varying[0] in _PRODUCTS[name]:
            result = Dependence.LINEAR
        elif name in _PRODUCTS and not varying and any(inputs[at] is Dependence.ZERO for at in _PRODUCTS[name]):
            result = Dependence.ZERO
    return [result] * len(equation.outvars)


def _of_sum(terms: Iterable[Dependence]) -> Dependence:
    kinds = set(terms) - {Dependence.ZERO}
    return Dependence.OTHER if len(kinds) > 1 else next(iter(kinds), Dependence.ZERO)


def _is_float(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.floating)

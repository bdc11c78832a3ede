"""Decides from its jaxpr whether a function is linear in some of its arguments. Where it cannot tell, it says no."""

import enum
from collections.abc import Iterable, Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jax_attn._mods.jaxprs import CALLS, IDENTITIES, avals, is_float, open_jaxpr

# Linear in all their float operands together. Any others are indices or conditions.
_LINEAR = {
    *IDENTITIES,
    *("add", "add_any", "sub", "neg", "select_n", "convert_element_type", "reduce_precision", "reduce_sum", "cumsum"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "stack", "unstack", "split", "tile"),
    *("pad", "slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add"),
    *("sharding_constraint", "reshard", "psum", "psum_invariant"),
}
# Linear in the operand at any one of these indices, while the others are constant.
_PRODUCTS = {"mul": (0, 1), "dot_general": (0, 1), "conv_general_dilated": (0, 1), "div": (0,)}


class Dependence(enum.Enum):
    """How a value depends on the arguments in which the function should be linear."""

    ZERO = enum.auto()
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()


def is_linear(jaxpr: ClosedJaxpr, constants: int) -> bool:
    """Whether it is linear in all but its first `constants` arguments. An affine function is not."""
    inputs = [Dependence.CONSTANT] * constants + [Dependence.LINEAR] * (len(jaxpr.in_avals) - constants)
    return set(_analyse_jaxpr(open_jaxpr(jaxpr), inputs)) <= {Dependence.LINEAR, Dependence.ZERO}


def _analyse_jaxpr(jaxpr: Jaxpr, inputs: Sequence[Dependence]) -> list[Dependence]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Var | Literal) -> Dependence:
        if isinstance(var, Literal):
            return Dependence.CONSTANT if np.any(var.val) else Dependence.ZERO
        return known.get(var, Dependence.CONSTANT)

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _analyse_equation(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _analyse_equation(equation: JaxprEqn, inputs: list[Dependence]) -> list[Dependence]:
    name = equation.primitive.name
    varying = [at for at, each in enumerate(inputs) if each in (Dependence.LINEAR, Dependence.OTHER)]
    if name in CALLS:
        return _analyse_jaxpr(open_jaxpr(equation.params[CALLS[name]]), inputs)
    if name == "cond" and 0 not in varying:
        branches = (_analyse_jaxpr(open_jaxpr(branch), inputs[1:]) for branch in equation.params["branches"])
        return list(map(_analyse_sum, zip(*branches, strict=True)))

    result = Dependence.OTHER if varying else Dependence.CONSTANT
    if Dependence.OTHER not in inputs and all(map(is_float, avals(equation.outvars))):
        if name in _LINEAR:
            floats = [each for each, aval in zip(inputs, avals(equation.invars), strict=True) if is_float(aval)]
            result = _analyse_sum(floats or inputs)
        elif name in _PRODUCTS and len(varying) == 1 and varying[0] in _PRODUCTS[name]:
            result = Dependence.LINEAR
        elif name in _PRODUCTS and not varying and any(inputs[at] is Dependence.ZERO for at in _PRODUCTS[name]):
            result = Dependence.ZERO
    return [result] * len(equation.outvars)


def _analyse_sum(terms: Iterable[Dependence]) -> Dependence:
    nonzero = set(terms) - {Dependence.ZERO}
    return Dependence.OTHER if len(nonzero) > 1 else next(iter(nonzero), Dependence.ZERO)

"""Reads and runs the equations of a jaxpr."""

from collections.abc import Iterable
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, Literal, Var

from jax_attn._problem import Shaped, meshes

# Primitives, by name. A call is listed with the parameter that holds its jaxpr.
CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
CUSTOM_RULE_CALLS = {"custom_jvp_call": "custom_jvp", "custom_vjp_call": "custom_vjp"}  # With the public name.
IDENTITIES = ("copy", "name", "pvary")


def avals(variables: Iterable[Var | Literal]) -> list[ShapedArray]:
    return [cast(ShapedArray, var.aval) for var in variables]


def is_float(x: Shaped) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def is_from_jax(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    """Whether it was traced from one of JAX's own functions."""
    return jax.__path__[0] in (open_jaxpr(jaxpr).debug_info.func_src_info or "")


def eval_equation(equation: JaxprEqn, *arrays: Array) -> list[Array]:
    inputs, outputs = ([Var(var.aval) for var in each] for each in (equation.invars, equation.outvars))
    debug_info = DebugInfo("jax_attn", equation.primitive.name, None, None)
    alone = Jaxpr((), inputs, outputs, [equation.replace(invars=[*inputs], outvars=outputs)], debug_info=debug_info)
    varying = (meshes.varying_as([aval], x) for aval, x in zip(avals(inputs), arrays, strict=True))
    return jax.core.eval_jaxpr(alone, (), *varying)

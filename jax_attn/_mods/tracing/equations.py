"""Runs one equation of a jaxpr by itself."""

from typing import cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from jax_attn._mods.program.builder import Equation
from jax_attn._problem import meshes


def results_of(equation: Equation, *arrays: Array) -> list[Array]:
    inputs, outputs = ([core.Var(var.aval) for var in each] for each in (equation.invars, equation.outvars))
    debug_info = core.DebugInfo("jax_attn", equation.primitive.name, None, None)
    alone = core.Jaxpr((), inputs, outputs, [equation.replace(invars=inputs, outvars=outputs)], debug_info=debug_info)
    return jax.core.eval_jaxpr(
        alone, (), *(meshes.varying_as([cast(ShapedArray, var.aval)], x) for var, x in zip(inputs, arrays, strict=True))
    )


def result_of(equation: Equation, number: int, *arrays: Array) -> Array:
    return results_of(equation, *arrays)[number]

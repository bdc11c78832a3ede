"""Runs jaxprs outside `jit` as one program each, which all those share that differ only in their numbers."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from jax_attn._mods.jaxprs import CUSTOM_RULE_CALLS, open_jaxpr
from jax_attn._mods.tracing.closures import Opaque

Runner = Callable[[Sequence[Array]], list[Array]]


@dataclass(frozen=True)
class ComparableJaxpr:
    """Equal to another if the two compute the same from their constants and inputs."""

    jaxpr: Jaxpr = field(compare=False)
    structure: Hashable


def comparable(jaxpr: Jaxpr) -> ComparableJaxpr:
    """Raises `Opaque` if the jaxpr has side effects, hidden constants, or a derivative rule, which is Python code."""
    return ComparableJaxpr(jaxpr, _structure(jaxpr))


def _structure(jaxpr: Jaxpr) -> Hashable:
    if jaxpr.effects or any(each.primitive.name in CUSTOM_RULE_CALLS for each in jaxpr.eqns):
        raise Opaque
    variables = [*jaxpr.constvars, *jaxpr.invars, *(var for each in jaxpr.eqns for var in each.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}

    def read(atoms: Sequence[Var | Literal]) -> Hashable:
        return tuple((x.aval, np.asarray(x.val).tobytes()) if isinstance(x, Literal) else numbers[x] for x in atoms)

    equations = [(x.primitive, x.ctx, read(x.invars), _parameter(tuple(x.params.items()))) for x in jaxpr.eqns]
    return len(jaxpr.constvars), tuple(var.aval for var in variables), tuple(equations), read(jaxpr.outvars)


def _parameter(x: object) -> Hashable:
    if isinstance(x, Jaxpr | ClosedJaxpr):
        if open_jaxpr(x).constvars:
            raise Opaque
        return _structure(open_jaxpr(x))
    if isinstance(x, tuple):
        return tuple(map(_parameter, x))
    return (type(x), np.asarray(x).tobytes()) if isinstance(x, float | np.generic | np.ndarray) else x


def runner(jaxpr: ClosedJaxpr) -> Runner:
    """Returns a function that evaluates the jaxpr. A result that is one of the inputs is not copied."""
    try:
        return _as_shared_program(jaxpr)
    except Opaque:
        return lambda inputs: jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *inputs)


def _as_shared_program(closed: ClosedJaxpr) -> Runner:
    """Turns the constants and the literals into inputs, so that other values need no other program."""
    jaxpr, numbers = closed.jaxpr, dict[Var, object](zip(closed.jaxpr.constvars, closed.consts, strict=True))

    def as_variable(atom: Var | Literal) -> Var:
        if not isinstance(atom, Literal):
            return atom
        numbers[var := Var(atom.aval)] = np.array(atom.val, jax.typeof(atom.val).dtype)
        return var

    equations = [each.replace(invars=list(map(as_variable, each.invars))) for each in jaxpr.eqns]
    results, given = list(map(as_variable, jaxpr.outvars)), [*numbers, *jaxpr.invars]
    computed = [var for var in results if var not in given]
    debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    program = _compiled(comparable(Jaxpr((), given, computed, equations, jaxpr.effects, debug_info)))
    places = list(map([*given, *computed].index, results))
    with jax.ensure_compile_time_eval():
        on_device = jax.device_put(list(numbers.values()))

    def run(inputs: Sequence[Array]) -> list[Array]:
        values = [*on_device, *inputs]
        values += program(*values) if computed else []
        return [values[place] for place in places]

    return run


@functools.lru_cache(maxsize=256)
def _compiled(program: ComparableJaxpr) -> Callable[..., list[Array]]:
    def hoisted_values(*inputs: Array) -> list[Array]:
        return jax.core.eval_jaxpr(program.jaxpr, (), *inputs)

    return jax.jit(hoisted_values, inline=True)

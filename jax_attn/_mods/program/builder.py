"""Makes a program from jaxprs of scalars."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_attn._mods.program.steps import AS_IN_LAX, Kind, Program, Step

Equation = Any  # Of a jaxpr. JAX's annotations give its variables no shape or dtype.

CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}  # With the parameter to run.
WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
IDENTITIES = ("copy", "name", "pvary")

_RENAMED = {name: name for name in (*AS_IN_LAX, "and", "or", "xor", "not", "clamp")} | {"add_any": "add"}
_MIRRORED = {"gt": "lt", "ge": "le"}
_STAYS_IN_ITS_TYPE = {"min", "max", "clamp", "and", "or", "xor", "sign", "floor", "ceil", "stop_gradient"}
_CAN_LEAVE_ITS_TYPE = set(_RENAMED) - _STAYS_IN_ITS_TYPE


class Unsupported(Exception):
    """Its text completes "kernels cannot compute"."""


def kind_of(dtype: Any) -> Kind:
    """Narrower integers are held as "int", with their own values."""
    if dtype == np.bool_:
        return "bool"
    if jnp.issubdtype(dtype, jnp.floating):
        return "float"
    if jnp.issubdtype(dtype, jnp.integer) and np.dtype(dtype).itemsize <= 4:
        return "uint" if dtype == np.uint32 else "int"
    raise Unsupported(
        f"with {dtype} values; cast them to {'int32' if jnp.issubdtype(dtype, jnp.integer) else 'float32'}"
    )


def _power(exponent: int, x: Any) -> Any:
    if exponent <= 1:
        return x if exponent == 1 else _power(-exponent, 1 / x) if exponent else jnp.ones_like(x)
    half = _power(exponent // 2, x)
    return half * half * x if exponent % 2 else half * half


def _power_by_traced_integer(x: Any, exponent: Any) -> Any:
    """As in JAX, 0 ** 0 has a slope of 0. With a float for the exponent it would be NaN."""
    is_zero = exponent == 0
    return jnp.where(is_zero, jnp.ones_like(x), jax.lax.pow(x, jnp.where(is_zero, 1, exponent).astype(x.dtype)))


def _chosen(which: Any, *cases: Any) -> Any:
    return functools.reduce(
        lambda rest, at: jax.lax.select(which >= at, cases[at], rest), range(1, len(cases)), cases[0]
    )


def _half_away_from_zero(x: Any) -> Any:
    x = jax.lax.stop_gradient(x)
    nearest = jnp.round(x)
    return jnp.where(abs(x - nearest) == 0.5, x + 0.5 * jnp.sign(x), nearest)


def _spelled_out(equation: Equation) -> Callable[..., Any] | None:
    """The same in simpler operations, for those that have no step of their own."""
    params, dtypes = equation.params, [var.aval.dtype for var in equation.invars]
    match equation.primitive.name:
        case "integer_pow":
            return functools.partial(_power, params["y"])
        case "square":
            return functools.partial(_power, 2)
        case "one_minus_square":
            return lambda x: (1 + x) * (1 - x)
        case "polynomial":
            return lambda x, *coefficients: functools.reduce(lambda rest, each: rest * x + each, coefficients[::-1])
        case "select_n" if dtypes[0] != np.bool_:
            return _chosen
        case "round" if params["rounding_method"] == jax.lax.RoundingMethod.AWAY_FROM_ZERO:
            return _half_away_from_zero
        case "pow" if dtypes[0] != dtypes[1]:
            return _power_by_traced_integer
    return None


class Builder:
    """Its values are the numbers of steps. A step that it already has is not added again."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[Step, int] = {}

    def program(self, *results: int) -> Program:
        return Program(tuple(self.steps)).of(results)

    def needed_for(self, *results: int) -> list[int]:
        """The steps that these need, and themselves, in order."""
        return sorted(Program(tuple(self.steps)).sources(results, lambda step: step.inputs))

    def emit(self, operation: str, kind: Kind, *inputs: int, detail: str = "", rule: Program | None = None) -> int:
        known = [self.steps[each].value if self.steps[each].operation == "literal" else None for each in inputs]
        neutral = {"mul": 1, "add": 0}.get(operation)
        if neutral is not None and neutral in known:
            return inputs[1 - known.index(neutral)]
        if operation == "select" and (known[0] is not None or inputs[1] == inputs[2]):
            return inputs[1 if known[0] else 2]
        if operation == "convert" and self.steps[inputs[0]].kind == kind:
            return inputs[0]
        step = Step(operation, kind, inputs, detail, rule)
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def literal(self, value: Any, kind: Kind) -> int:
        return self.emit("literal", kind, detail=repr(float(value) if kind == "float" else int(value)))

    def repeat(self, step: Step, inputs: Sequence[int]) -> int:
        """A step of another program, on these inputs."""
        return self.emit(step.operation, step.kind, *inputs, detail=step.detail, rule=step.rule)

    def inline(self, program: Program, score: int) -> int:
        """The result of a user's function for this score."""
        return program.run(lambda _, step, inputs: score if step.operation == "score" else self.repeat(step, inputs))[0]

    def call(self, function: Callable[..., Any], types: Sequence[Any], *inputs: Any) -> list[Any]:
        """The results of a JAX function, whose arguments have these `types`."""
        return self.run(jax.make_jaxpr(function)(*types), *inputs)

    def run(self, jaxpr: Any, *inputs: Any) -> list[Any]:
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.constvars, map(self.constant, constants), strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Any:
            dtype = var.aval.dtype
            return self.constant(np.asarray(var.val, dtype)) if isinstance(var, core.Literal) else values[var]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self.equation(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def constant(self, value: Any) -> Any:
        return self.literal(value, kind_of(value.dtype))

    def equation(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in IDENTITIES:
            return inputs
        if name in CALLS or name in WITH_RULES:
            return self.run(equation.params[CALLS.get(name, "call_jaxpr")], *inputs)
        return [self.elementwise(equation, inputs)]

    def as_step(self, value: Any) -> int:
        return value

    def elementwise(self, equation: Equation, inputs: list[Any]) -> Any:
        """One element of the result, from one of each input."""
        name = equation.primitive.name
        if function := _spelled_out(equation):
            return self.call(function, [jax.ShapeDtypeStruct((), var.aval.dtype) for var in equation.invars], *inputs)[
                0
            ]
        if name not in (*_RENAMED, *_MIRRORED, "select_n", "round", "convert_element_type"):
            raise Unsupported(f"`{name}`")

        steps, dtype = list(map(self.as_step, inputs)), equation.outvars[0].aval.dtype
        kind = kind_of(dtype)
        if name == "convert_element_type":
            return self._converted(steps[0], dtype)
        if name == "select_n":
            return self.emit("select", kind, steps[0], steps[-1], steps[1])
        if name in _MIRRORED:
            return self.emit(_MIRRORED[name], kind, *reversed(steps))
        if name.startswith("shift_right") and dtype.itemsize < 4:
            steps[0] = self._narrowed(steps[0], np.dtype(f"{'u' if 'logical' in name else 'i'}{dtype.itemsize}"))
        step = self.emit(_RENAMED.get(name, name), kind, *steps)
        return self._narrowed(step, dtype) if name in _CAN_LEAVE_ITS_TYPE else step

    def _converted(self, step: int, dtype: np.dtype) -> int:
        source, kind = self.steps[step].kind, kind_of(dtype)
        if kind == "bool" and source != "bool":
            return self.emit("ne", kind, step, self.literal(0, source))
        step = self.emit("convert", kind, step)
        if source == "float" and kind == "int" and dtype.itemsize < 4:  # Floats saturate, where integers wrap.
            step = self.emit("max", kind, step, self.literal(jnp.iinfo(dtype).min, kind))
            return self.emit("min", kind, step, self.literal(jnp.iinfo(dtype).max, kind))
        return self._narrowed(step, dtype)

    def _narrowed(self, step: int, dtype: np.dtype) -> int:
        """Rounded or wrapped to a type of under 32 bits."""
        if dtype.itemsize >= 4 or dtype == np.bool_:
            return step
        if dtype in (jnp.bfloat16, jnp.float16):
            return self.emit(f"to_{dtype.name}", "float", step)
        if kind_of(dtype) == "float":
            raise Unsupported(f"with {dtype} values; cast them to float32")
        limits = jnp.iinfo(dtype)
        if limits.min == 0:
            return self.emit("and", "int", step, self.literal(limits.max, "int"))
        spare = self.literal(32 - limits.bits, "int")
        return self.emit("shift_right_arithmetic", "int", self.emit("shift_left", "int", step, spare), spare)

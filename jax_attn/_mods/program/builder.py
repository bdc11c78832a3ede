"""Builds a program, step by step or from jaxprs of scalars."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import DTypeLike

from jax_attn._mods.jaxprs import CALLS, CUSTOM_RULE_CALLS, IDENTITIES, avals, open_jaxpr
from jax_attn._mods.program.ir import LAX_OPERATIONS, ROUNDINGS, Program, ScalarType, Step, Value
from jax_attn._problem import Shaped

_OPERATION_OF = {name: name for name in (*LAX_OPERATIONS, "and", "or", "xor", "not", "clamp")} | {"add_any": "add"}
_SWAPPED_COMPARISONS = {"gt": "lt", "ge": "le"}
# Kernels compute in 32 bits. The results of these primitives fit a narrower type whenever their inputs do.
_EXACT = {"min", "max", "clamp", "and", "or", "xor", "sign", "floor", "ceil", "stop_gradient", "round"}
_RIGHT_SHIFTS = {"shift_right_logical": "u", "shift_right_arithmetic": "i"}  # The NumPy kind that each reads bits as.


class Unsupported(Exception):
    """Its message completes the sentence "kernels cannot compute ..."."""


def scalar(dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype)


def scalar_type(dtype: np.dtype) -> ScalarType:
    """The type in which a kernel holds `dtype`. Narrower integers are widened to "int"."""
    if dtype == np.bool_:
        return "bool"
    if jnp.issubdtype(dtype, jnp.floating):
        return "float"
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    if is_integer and dtype.itemsize <= 4:
        return "uint" if dtype == np.uint32 else "int"
    raise Unsupported(f"with {dtype} values; cast them to {'int32' if is_integer else 'float32'}")


def _power(exponent: int, x: Array) -> Array:
    if exponent <= 1:
        return x if exponent == 1 else _power(-exponent, 1 / x) if exponent else jnp.ones_like(x)
    half = _power(exponent // 2, x)
    return half * half * x if exponent % 2 else half * half


def _power_by_traced_integer(x: Array, exponent: Array) -> Array:
    """As in JAX, 0 ** 0 has a slope of 0. With a float for the exponent it would be NaN."""
    is_zero = exponent == 0
    return jnp.where(is_zero, jnp.ones_like(x), jax.lax.pow(x, jnp.where(is_zero, 1, exponent).astype(x.dtype)))


def _select_by_index(index: Array, result: Array, *others: Array) -> Array:
    for number, case in enumerate(others, 1):
        result = jax.lax.select(index >= number, case, result)
    return result


def _round_half_away_from_zero(x: Array) -> Array:
    x = jax.lax.stop_gradient(x)
    nearest = jnp.round(x)
    return jnp.where(abs(x - nearest) == 0.5, x + 0.5 * jnp.sign(x), nearest)


def _decomposition(equation: JaxprEqn) -> Callable[..., Array] | None:
    """For a primitive that the IR lacks, a function that computes it from simpler ones."""
    params, dtypes = equation.params, [aval.dtype for aval in avals(equation.invars)]
    match equation.primitive.name:
        case "integer_pow" | "square":
            return functools.partial(_power, params.get("y", 2))
        case "one_minus_square":
            return lambda x: (1 + x) * (1 - x)
        case "polynomial":
            return lambda x, *coefficients: functools.reduce(lambda rest, each: rest * x + each, coefficients[::-1])
        case "select_n" if dtypes[0] != np.bool_:
            return _select_by_index
        case "round" if params["rounding_method"] == jax.lax.RoundingMethod.AWAY_FROM_ZERO:
            return _round_half_away_from_zero
        case "pow" if dtypes[0] != dtypes[1]:
            return _power_by_traced_integer
    return None


class Builder(Generic[Value]):
    """Collects steps, which it refers to by number. It folds trivial ones, and eliminates common subexpressions.

    It also interprets jaxprs. There a variable holds a step's number, or any other `Value` that a subclass defines.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[Step, int] = {}

    def program(self, *results: int) -> Program:
        return Program(tuple(self.steps)).extract(results)

    def emit(
        self, operation: str, type_: ScalarType, *inputs: int, detail: str = "", rule: Program | None = None
    ) -> int:
        known = [self.steps[each].value if self.steps[each].operation == "literal" else None for each in inputs]
        neutral = {"mul": 1, "add": 0}.get(operation)
        if neutral is not None and neutral in known:
            return inputs[1 - known.index(neutral)]
        if operation == "select" and (known[0] is not None or inputs[1] == inputs[2]):
            return inputs[1 if known[0] else 2]
        if operation == "convert" and self.steps[inputs[0]].type == type_:
            return inputs[0]
        step = Step(operation, type_, inputs, detail, rule)
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def literal(self, value: float, type_: ScalarType = "float") -> int:
        return self.emit("literal", type_, detail=repr(float(value) if type_ == "float" else int(value)))

    def input(self, name: str) -> int:
        """A float that the kernel gives the program at each score, such as "score" or "gradient"."""
        return self.emit("score", "float", detail=name)

    def copy_step(self, step: Step, inputs: Sequence[int]) -> int:
        """Emits a step of another program, on new inputs."""
        return self.emit(step.operation, step.type, *inputs, detail=step.detail, rule=step.rule)

    def call(
        self, function: Callable[..., object], shapes: Sequence[Shaped], *inputs: Value | int
    ) -> list[Value | int]:
        """Traces a JAX function for arguments of these `shapes`, and interprets it on `inputs`."""
        return self.run(jax.make_jaxpr(function)(*shapes), *inputs)

    def run(self, closed: Jaxpr | ClosedJaxpr, *inputs: Value | int) -> list[Value | int]:
        jaxpr, constants = open_jaxpr(closed), map(self.constant, getattr(closed, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(var: Var | Literal) -> Value | int:
            return (
                self.constant(np.asarray(var.val, avals([var])[0].dtype)) if isinstance(var, Literal) else values[var]
            )

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self.equation(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def constant(self, value: Any) -> Value | int:
        return self.literal(value, scalar_type(value.dtype))

    def as_step(self, value: Value | int) -> int:
        return cast(int, value)

    def equation(self, equation: JaxprEqn, inputs: list[Value | int]) -> list[Value | int]:
        name = equation.primitive.name
        if name in IDENTITIES:
            return inputs
        if name in CALLS or name in CUSTOM_RULE_CALLS:
            return self.run(equation.params[CALLS.get(name, "call_jaxpr")], *inputs)
        return [self.elementwise(equation, *inputs)]

    def elementwise(self, equation: JaxprEqn, *inputs: Value | int) -> Value | int:
        """Computes one element of the equation's result, from one element of each input."""
        name = equation.primitive.name
        if function := _decomposition(equation):
            return self.call(function, [scalar(aval.dtype) for aval in avals(equation.invars)], *inputs)[0]
        if name not in (*_OPERATION_OF, *_SWAPPED_COMPARISONS, "select_n", "round", "convert_element_type"):
            raise Unsupported(f"`{name}`")

        steps, dtype = list(map(self.as_step, inputs)), avals(equation.outvars)[0].dtype
        type_ = scalar_type(dtype)
        if name == "convert_element_type":
            return self._convert(steps[0], dtype)
        if name == "select_n":
            return self.emit("select", type_, steps[0], steps[-1], steps[1])
        if name in _SWAPPED_COMPARISONS:
            return self.emit(_SWAPPED_COMPARISONS[name], type_, *reversed(steps))
        if name in _RIGHT_SHIFTS and dtype.itemsize < 4:
            steps[0] = self._narrow(steps[0], np.dtype(f"{_RIGHT_SHIFTS[name]}{dtype.itemsize}"))
        step = self.emit(_OPERATION_OF.get(name, name), type_, *steps)
        return step if name in _EXACT else self._narrow(step, dtype)

    def _convert(self, step: int, dtype: np.dtype) -> int:
        source, target = self.steps[step].type, scalar_type(dtype)
        if target == "bool" and source != "bool":
            return self.emit("ne", target, step, self.literal(0, source))
        step = self.emit("convert", target, step)
        if source == "float" and target == "int" and dtype.itemsize < 4:  # Floats saturate, where integers wrap.
            step = self.emit("max", target, step, self.literal(jnp.iinfo(dtype).min, target))
            return self.emit("min", target, step, self.literal(jnp.iinfo(dtype).max, target))
        return self._narrow(step, dtype)

    def _narrow(self, step: int, dtype: np.dtype) -> int:
        """Rounds or wraps a 32-bit value to one that `dtype` can hold."""
        if dtype.itemsize >= 4 or dtype == np.bool_:
            return step
        for rounding, target in ROUNDINGS.items():
            if dtype == target:
                return self.emit(rounding, "float", step)
        if scalar_type(dtype) == "float":
            raise Unsupported(f"with {dtype} values; cast them to float32")
        limits = jnp.iinfo(dtype)
        if limits.min == 0:
            return self.emit("and", "int", step, self.literal(limits.max, "int"))
        spare = self.literal(32 - limits.bits, "int")
        return self.emit("shift_right_arithmetic", "int", self.emit("shift_left", "int", step, spare), spare)

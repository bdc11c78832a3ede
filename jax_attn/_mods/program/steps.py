"""What a program is, what it means in plain JAX, and how it reads."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

Kind = Literal["bool", "int", "uint", "float"]  # The integers have 32 bits. Floats have the scores' precision.

# The steps that read an operand, whose name is their `detail`. An entry's first input counts through its flat table.
READS = ("per_head", "per_query", "per_key", "per_diagonal", "entry")
ADDITIONS = tuple(f"add_{read}" for read in READS)  # In a backward program: to the gradient of what that would read.
LEAVES = ("literal", "score", *READS)

# The steps that stand for a `custom_jvp` or a `custom_vjp`. Each has the value of its first input, and the derivative:
# - "with_rule": that its `rule` gives;
# - "with_derivative_of": of its second input;
# - "with_refused_rule": none. Its `detail` says why, and calls that differentiate its other inputs raise that.
CUSTOM_DERIVATIVES = ("with_rule", "with_derivative_of", "with_refused_rule")
_PIECEWISE_CONSTANT = ("stop_gradient", "with_refused_rule", "sign", "floor", "ceil", "round")


class Step(NamedTuple):
    operation: str  # One of `LEAVES`, `OPERATIONS` or `CUSTOM_DERIVATIVES`, or "convert".
    kind: Kind  # Of its result.
    inputs: tuple[int, ...] = ()  # The numbers of earlier steps.
    detail: str = ""  # A name, or a literal as text: that tells 0.0 from -0.0, and makes NaN equal itself.
    # The JVP rule of a "with_rule" step: a program whose results are the primal output and its tangent. Its leaves are
    # "argument" and "tangent", with the place of one of the step's inputs as their `detail`, and "result", which is the
    # step itself. It is a whole program rather than a slope, so that a `where` in it stops NaN as it does in JAX.
    rule: "Program | None" = None

    @property
    def differentiable_inputs(self) -> tuple[int, ...]:
        """Those whose tangents may reach it."""
        if self.kind != "float" or self.operation in _PIECEWISE_CONSTANT:
            return ()
        return self.inputs[1:] if self.operation in CUSTOM_DERIVATIVES else self.inputs

    @property
    def value(self) -> float | int | bool:
        """Of a literal."""
        return float(self.detail) if self.kind == "float" else (bool if self.kind == "bool" else int)(int(self.detail))


class Program(NamedTuple):
    steps: tuple[Step, ...] = ()
    results: tuple[int, ...] = ()

    def reads(self) -> dict[str, str]:
        """The name of each operand that it reads, or whose gradient it adds to, with the operation that reads it."""
        steps = (step for step in self.steps if step.operation in (*READS, *ADDITIONS))
        return {step.detail: step.operation.removeprefix("add_") for step in steps}

    def additions(self) -> tuple[str, ...]:
        """The names of the operands whose gradients it adds to."""
        return tuple(dict.fromkeys(step.detail for step in self.steps if step.operation in ADDITIONS))

    def sources(self, results: Iterable[int], inputs_of: Callable[[Step], Iterable[int]]) -> set[int]:
        """The steps that `inputs_of` leads to from these `results`, which are among them."""
        found = set(results)
        for number in reversed(range(len(self.steps))):
            found.update(inputs_of(self.steps[number]) if number in found else ())
        return found

    def of(self, results: Sequence[int]) -> "Program":
        """With these results, and only the steps that they need."""
        needed = self.sources(results, lambda step: step.inputs)
        places = {number: place for place, number in enumerate(sorted(needed))}
        kept = (self.steps[number] for number in places)
        steps = tuple(step._replace(inputs=tuple(places[each] for each in step.inputs)) for step in kept)
        return Program(steps, tuple(places[each] for each in results))

    def without_table_bounds(self) -> "Program":
        """Its look-ups lose the index along each axis, which serves only to bound a table's entries in a tile."""
        steps = (step._replace(inputs=step.inputs[:1]) if step.operation == "entry" else step for step in self.steps)
        return Program(tuple(steps)).of(self.results)

    def run(self, compute: Callable[[int, Step, list[Any]], Any]) -> list[Any]:
        """Its results, where `compute` gives a step's value from its number, itself and its inputs' values."""
        values: list[Any] = []
        for number, step in enumerate(self.steps):
            values.append(compute(number, step, [values[each] for each in step.inputs]))
        return [values[each] for each in self.results]

    def lines(self, operands: Mapping[str, str]) -> Iterator[str]:
        """For people. `operands` has a few words on each."""
        names: list[str] = []
        for number, step in enumerate(self.steps):
            if step.operation in ("literal", "score"):
                names.append(str(step.value) if step.detail else step.operation)
                continue
            inputs = [names[each] for each in step.inputs]
            arguments = [operands[step.detail], *inputs[:1]] if step.operation in READS else inputs
            names.append(f"v{number}")
            yield f"v{number} = {step.kind if step.operation == 'convert' else step.operation}({', '.join(arguments)})"
        yield f"return {', '.join(names[each] for each in self.results)}"


@jax.custom_jvp
def _with_derivative_of(value: Array, other: Array) -> Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (_with_derivative_of(*primals), tangents[1]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_rule(rule: Program, *inputs: Array) -> Array:
    return inputs[0]


def _jvp_by_rule(rule: Program, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    result = _with_rule(rule, *primals)

    def run(program: Program, given: dict[int, Array]) -> Array:
        def compute(_: int, step: Step, inputs: list[Array]) -> Array:
            if step.operation == "argument":
                return primals[int(step.detail)]
            if step.operation == "tangent":
                return given.get(int(step.detail), jnp.zeros_like(result))
            return result if step.operation == "result" else apply(step, inputs, result.dtype)

        return _typed_as(result, program.run(compute)[0])

    # The rule is linear in the tangents, so it is its own JVP. JAX then leaves out the terms of those that are zero.
    moving = {at: x for at, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
    zeros = {at: jnp.zeros_like(primals[at]) for at in moving}
    _, tangent = jax.jvp(functools.partial(run, rule.of(rule.results[1:])), (zeros,), (moving,))
    return _with_derivative_of(result, run(rule.of(rule.results[:1]), {})), tangent


_with_rule.defjvp(_jvp_by_rule, symbolic_zeros=True)


def _typed_as(other: Array, x: Array) -> Array:
    """`x`, broadcast against `other`, and inside `shard_map` varying wherever that does."""
    return jnp.where(True, x, jnp.zeros_like(other, x.dtype))


def _rounded_to(dtype: Any, x: Array) -> Array:
    return x.astype(dtype).astype(x.dtype)


AS_IN_LAX = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "min", "max", "floor", "ceil", "is_finite"),
    *("eq", "ne", "lt", "le", "shift_left", "shift_right_arithmetic", "shift_right_logical", "stop_gradient"),
    *("sqrt", "rsqrt", "cbrt", "pow", "exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
OPERATIONS: dict[str, Callable[..., Array]] = {name: getattr(lax, name) for name in AS_IN_LAX} | {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "round": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "select": jnp.where,
    "to_bfloat16": functools.partial(_rounded_to, jnp.bfloat16),
    "to_float16": functools.partial(_rounded_to, jnp.float16),
    "clamp": lambda *inputs: lax.clamp(*jnp.broadcast_arrays(*inputs)),
}


def dtype_of(kind: Kind, floats: Any = np.float32) -> np.dtype:
    return np.dtype({"bool": np.bool_, "int": np.int32, "uint": np.uint32, "float": floats}[kind])


def apply(step: Step, inputs: Sequence[Array], floats: Any = np.float32) -> Array:
    """The value of a step that reads nothing but its inputs."""
    if step.operation == "literal":
        return jnp.asarray(dtype_of(step.kind, floats).type(step.value))
    if step.operation == "convert":
        return lax.convert_element_type(inputs[0], dtype_of(step.kind, floats))
    if step.operation == "with_refused_rule":
        return lax.stop_gradient(inputs[0])
    if step.operation in CUSTOM_DERIVATIVES:
        value = functools.reduce(lambda value, other: _typed_as(other, value), inputs)
        if step.rule:
            return _with_rule(step.rule, value, *inputs[1:])
        return _with_derivative_of(value, _typed_as(value, inputs[1]))
    return OPERATIONS[step.operation](*inputs)

"""The IR: a program is a list of scalar steps in SSA form. Here too is each step's meaning in plain JAX."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

ScalarType = Literal["bool", "int", "uint", "float"]  # The integers have 32 bits. Floats have the scores' precision.
Value = TypeVar("Value")

# The leaves are the steps that read an operand, and "score", which is an input such as the score or its gradient. A
# leaf's `detail` names what it reads. "entry" is a table look-up, whose first input is the index into the flat table.
READS = ("per_head", "per_query", "per_key", "per_diagonal", "entry")
LEAVES = ("score", *READS)
# The transpose of each read: it adds its first input to the gradient of the element that the read would load.
ACCUMULATION_OF = {read: f"add_{read}" for read in READS}
ACCUMULATIONS = {accumulation: read for read, accumulation in ACCUMULATION_OF.items()}
ROUNDINGS = {"to_bfloat16": np.dtype(jnp.bfloat16), "to_float16": np.dtype(jnp.float16)}

# The steps that stand for a `custom_jvp` or a `custom_vjp`. Each has the value of its first input, and the derivative:
# - "with_rule": that its `rule` gives;
# - "with_derivative_of": of its second input;
# - "with_refused_rule": none. Differentiating its other inputs raises an error, whose message is its `detail`.
CUSTOM_DERIVATIVES = ("with_rule", "with_derivative_of", "with_refused_rule")
_PIECEWISE_CONSTANT = ("stop_gradient", "with_refused_rule", "sign", "floor", "ceil", "round")


class Step(NamedTuple):
    operation: str  # "literal", "convert", or one of `LEAVES`, `ACCUMULATIONS`, `OPERATIONS` and `CUSTOM_DERIVATIVES`.
    type: ScalarType  # Of its result.
    inputs: tuple[int, ...] = ()  # The numbers of earlier steps.
    detail: str = ""  # A name, or a literal as text: that tells 0.0 from -0.0, and makes NaN equal itself.
    # The JVP rule of a "with_rule" step: a program whose results are the primal output and its tangent. Its leaves are
    # "argument" and "tangent", with the index of one of the step's inputs as their `detail`, and "result", which is the
    # step itself. It is a whole program rather than a slope, so that a `where` in it stops NaN as it does in JAX.
    rule: "Program | None" = None

    @property
    def differentiable_inputs(self) -> tuple[int, ...]:
        if self.type != "float" or self.operation in _PIECEWISE_CONSTANT:
            return ()
        return self.inputs[1:] if self.operation in CUSTOM_DERIVATIVES else self.inputs

    @property
    def value(self) -> float | int | bool:
        """The value of a "literal" step."""
        return float(self.detail) if self.type == "float" else (bool if self.type == "bool" else int)(int(self.detail))


class Program(NamedTuple):
    steps: tuple[Step, ...] = ()
    results: tuple[int, ...] = ()

    def reads(self) -> dict[str, str]:
        """The name of each operand that it reads, or whose gradient it adds to, with the operation that reads it."""
        reads = ((step.detail, ACCUMULATIONS.get(step.operation, step.operation)) for step in self.steps)
        return {name: read for name, read in reads if read in READS}

    def accumulated_operands(self) -> tuple[str, ...]:
        """The names of the operands whose gradients it adds to."""
        return tuple(dict.fromkeys(step.detail for step in self.steps if step.operation in ACCUMULATIONS))

    def extract(self, results: Sequence[int]) -> "Program":
        """Returns the program that has these results, without its dead steps."""
        renumbered = {number: new for new, number in enumerate(dependencies(self.steps, results))}
        kept = (self.steps[number] for number in renumbered)
        steps = tuple(step._replace(inputs=tuple(renumbered[each] for each in step.inputs)) for step in kept)
        return Program(steps, tuple(renumbered[each] for each in results))

    def without_table_bounds(self) -> "Program":
        """Drops each look-up's per-axis indices, which serve only to bound a table's entries in a tile."""
        steps = (step._replace(inputs=step.inputs[:1]) if step.operation == "entry" else step for step in self.steps)
        return Program(tuple(steps)).extract(self.results)

    def run(self, compute: Callable[[int, Step, list[Value]], Value]) -> list[Value]:
        """Interprets the program, and returns its results. `compute` gets a step's number, the step and its inputs."""
        values: list[Value] = []
        for number, step in enumerate(self.steps):
            values.append(compute(number, step, [values[each] for each in step.inputs]))
        return [values[each] for each in self.results]

    def lines(self, operands: Mapping[str, str]) -> Iterator[str]:
        """A readable listing. `operands` has the text to print for each operand's name."""
        names: list[str] = []
        for number, step in enumerate(self.steps):
            if step.operation in ("literal", "score"):
                names.append(str(step.value) if step.operation == "literal" else step.detail)
                continue
            inputs = [names[each] for each in step.inputs]
            arguments = [operands[step.detail], *inputs[:1]] if step.operation in READS else inputs
            names.append(f"v{number}")
            yield f"v{number} = {step.type if step.operation == 'convert' else step.operation}({', '.join(arguments)})"
        yield f"return {', '.join(names[each] for each in self.results)}"


def dependencies(
    steps: Sequence[Step], results: Iterable[int], edges: Callable[[int], Iterable[int]] | None = None
) -> list[int]:
    """The sorted numbers of `results` and all the steps that they need. `edges` overrides what one step needs."""
    needed = set(results)
    for number in reversed(range(len(steps))):
        if number in needed:
            needed.update(edges(number) if edges else steps[number].inputs)
    return sorted(needed)


@jax.custom_jvp
def _with_derivative_of(value: Array, other: Array) -> Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (_with_derivative_of(*primals), tangents[1]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_rule(rule: Program, *inputs: Array) -> Array:
    return inputs[0]


@functools.partial(_with_rule.defjvp, symbolic_zeros=True)
def _rule_jvp(rule: Program, primals: Sequence[Array], tangents: Sequence[Array | SymbolicZero]) -> tuple[Array, Array]:
    result = _with_rule(rule, *primals)

    def run(program: Program, given: dict[int, Array]) -> Array:
        def compute(_: int, step: Step, inputs: list[Array]) -> Array:
            if step.operation == "argument":
                return primals[int(step.detail)]
            if step.operation == "tangent":
                return given.get(int(step.detail), jnp.zeros_like(result))
            return result if step.operation == "result" else eval_step(step, inputs, result.dtype)

        return _broadcast_against(program.run(compute)[0], result)

    # The rule is linear in the tangents, so it is its own JVP. JAX then leaves out the terms of those that are zero.
    nonzero = {at: x for at, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
    zeros = {at: jnp.zeros_like(primals[at]) for at in nonzero}
    _, tangent = jax.jvp(functools.partial(run, rule.extract(rule.results[1:])), (zeros,), (nonzero,))
    return _with_derivative_of(result, run(rule.extract(rule.results[:1]), {})), tangent


def _broadcast_against(x: Array, other: Array) -> Array:
    """Inside `shard_map`, the result also varies along every mesh axis that `other` does."""
    return jnp.where(True, x, jnp.zeros_like(other, x.dtype))


LAX_OPERATIONS = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "min", "max", "floor", "ceil", "is_finite"),
    *("eq", "ne", "lt", "le", "shift_left", "shift_right_arithmetic", "shift_right_logical", "stop_gradient"),
    *("sqrt", "rsqrt", "cbrt", "pow", "exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in LAX_OPERATIONS},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{name: lambda x, dtype=dtype: x.astype(dtype).astype(x.dtype) for name, dtype in ROUNDINGS.items()},
    "round": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "select": jnp.where,
    "clamp": lambda *inputs: lax.clamp(*jnp.broadcast_arrays(*inputs)),
}


def dtype_of(type_: ScalarType, float_dtype: DTypeLike = np.float32) -> np.dtype:
    return np.dtype({"bool": np.bool_, "int": np.int32, "uint": np.uint32}.get(type_, float_dtype))


def eval_step(step: Step, inputs: Sequence[Array], float_dtype: DTypeLike = np.float32) -> Array:
    """Computes a step that is not a leaf."""
    if step.operation == "literal":
        return jnp.asarray(dtype_of(step.type, float_dtype).type(step.value))
    if step.operation == "convert":
        return lax.convert_element_type(inputs[0], dtype_of(step.type, float_dtype))
    if step.operation == "with_refused_rule":
        return lax.stop_gradient(inputs[0])
    if step.operation in CUSTOM_DERIVATIVES:
        value = functools.reduce(_broadcast_against, inputs)
        if step.rule:
            return _with_rule(step.rule, value, *inputs[1:])
        return _with_derivative_of(value, _broadcast_against(inputs[1], value))
    return OPERATIONS[step.operation](*inputs)

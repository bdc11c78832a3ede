"""Follows the rules of `jax.custom_jvp` and `jax.custom_vjp` within a `score_mod`.

Kernels scale, split and reorder tangents and cotangents, so only a linear rule can give JAX's result. Any other is
refused, but only when a derivative passes through it.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_attn._mods.options import ScoreMod
from jax_attn._mods.program.builder import Builder, Equation, Unsupported
from jax_attn._mods.program.derivatives import score_sources
from jax_attn._mods.program.steps import READS, Program
from jax_attn._mods.tracing import linearity, vectors
from jax_attn._mods.tracing.equations import results_of
from jax_attn._mods.tracing.guards import Operation, guarded
from jax_attn._mods.tracing.outside import Outside
from jax_attn._problem.config import Config

if TYPE_CHECKING:
    from jax_attn._mods.tracing.splitter import Splitter

# A rule may call a second function with a rule, and that rule a third, without end. Each order of derivative uses one.
_DEEPEST = 4
_CLOSURE = "has no derivative along a value that the function closes over; make that an argument"


class _RefusedRule(Exception):
    """Its text completes "the rule"."""


class _RuleCall(NamedTuple):
    """A call whose rule is being traced."""

    body: str
    inputs: list[Any]
    result: int | None  # The step that stands for the call within its own rule, if it returns a single float.


class CustomRules:
    def __init__(self, splitter: "Splitter", are_followed: bool) -> None:
        self._splitter, self._are_followed = splitter, are_followed
        self._calls: list[_RuleCall] = []

    def outside(self, equation: Equation, operation: Operation, inputs: Sequence[Outside]) -> Operation:
        """For a call that XLA computes. `operation` gives one of its results."""
        varied = _varied(equation, inputs)
        if not self._are_followed or not varied:
            return operation
        try:
            _jvp(equation, varied)
        except _RefusedRule as error:
            # A tangent is the same for all the scores that share a value, but a cotangent here is their sum.
            if equation.primitive.name == "custom_jvp_call" or not any(each.reads for each in inputs):
                return operation
            refuse = functools.partial(without_derivative, _message(equation, error, self._splitter.line))
            return lambda *arrays: operation(*map(refuse, arrays))
        return guarded(equation, operation, inputs)

    def in_kernel(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        """The results of a call that the kernel computes."""
        splitter, line = self._splitter, self._splitter.line
        varied = _varied(equation, inputs)
        is_followed = self._are_followed and varied and len(self._calls) < _DEEPEST
        if is_followed:
            inputs = _with_closure_refused(equation, inputs, line)
        with self._following(self._are_followed and not is_followed):
            results = splitter.within(equation.params["call_jaxpr"], *inputs)
        floats = [at for at, var in enumerate(equation.outvars) if _is_float(var)]
        if not is_followed or not floats:
            return results

        values = self._steps([results[at] for at in floats])
        try:
            steps = self._with_rules(equation, inputs, varied, values)
        except _RefusedRule as error:
            if self._calls:
                raise
            reason = _message(equation, error, line)
            sources = self._steps([x for at, x in enumerate(inputs) if at in varied or not isinstance(x, Outside)])
            steps = [splitter.emit("with_refused_rule", "float", value, *sources, detail=reason) for value in values]
        for at, result in zip(floats, _grouped(steps, [equation.outvars[at] for at in floats]), strict=True):
            results[at] = result
        return results

    def _with_rules(self, equation: Equation, inputs: list[Any], varied: list[int], values: list[int]) -> list[int]:
        """A step for each of the `values`, which are the elements of the call's float results."""
        splitter, captured = self._splitter, equation.params["num_consts"]
        if not all(isinstance(x, Outside) for x in inputs[:captured]):
            raise _RefusedRule(_CLOSURE)
        body = f"{_name_of(equation)} {equation.params['call_jaxpr']}"
        call = _RuleCall(body, [each for x in inputs[captured:] for each in np.array(x, object).flat], None)
        if self._calls and self._calls[-1].result is not None and self._calls[-1][:2] == call[:2]:
            return [self._calls[-1].result]
        if len(values) == 1:
            call = call._replace(result=splitter.emit("result", "float", detail=str(len(self._calls))))

        arguments = self._steps([inputs[at] for at in varied])
        tangents = [splitter.emit("tangent", "float", argument) for argument in arguments]
        self._calls.append(call)
        try:
            found = splitter.call(
                _jvp(equation, varied),
                [var.aval for var in (*equation.invars, *(equation.invars[at] for at in varied))],
                *inputs,
                *_grouped(tangents, [equation.invars[at] for at in varied]),
            )
            outputs = self._steps(found)
            boundary = {*arguments, *(each for each in call.inputs if isinstance(each, int))}
            rules = [
                _extracted(splitter, pair, boundary, call.result)
                for pair in zip(outputs[: len(values)], outputs[len(values) :], strict=True)
            ]
        except Unsupported as error:
            raise _RefusedRule(f"needs what kernels cannot compute: {error}") from None
        finally:
            self._calls.pop()

        return [
            splitter.emit("with_rule", "float", value, *own, rule=rule)
            for value, (rule, own) in zip(values, rules, strict=True)
        ]

    def _steps(self, values: Sequence[Any]) -> list[int]:
        """Of all their elements."""
        return [self._splitter.as_step(each) for value in values for each in self._splitter.elements(value).flat]

    @contextlib.contextmanager
    def _following(self, are_followed: bool) -> Iterator[None]:
        before, self._are_followed = self._are_followed, are_followed
        try:
            yield
        finally:
            self._are_followed = before


def _jvp(equation: Equation, varied: list[int]) -> Callable[..., list[Array]]:
    """From the call's inputs and the `varied` ones' tangents, to its float results and then their tangents."""
    count, floats = len(equation.invars), [at for at, var in enumerate(equation.outvars) if _is_float(var)]
    is_reverse = equation.primitive.name == "custom_vjp_call"

    def by_the_rule(*arrays: Array) -> tuple[Any, Callable[..., Any]]:
        """The results, and the rule as a function of tangents or of cotangents alone."""

        def function(*moving: Array) -> list[Array]:
            given = dict(enumerate(arrays)) | dict(zip(varied, moving, strict=True))
            results = results_of(equation, *given.values())
            return [results[at] for at in floats]

        primals = tuple(arrays[at] for at in varied)
        if is_reverse:
            return jax.vjp(function, *primals)
        return None, lambda tangents: jax.jvp(function, primals, tuple(tangents))

    def rule(*arrays: Array) -> Any:
        found = by_the_rule(*arrays[:count])[1](list(arrays[count:]))
        return found if is_reverse else found[1]

    seeds = [equation.outvars[at] for at in floats] if is_reverse else [equation.invars[at] for at in varied]
    try:
        jaxpr = jax.make_jaxpr(rule)(*(var.aval for var in (*equation.invars, *seeds)))
    except Exception as error:  # As in JAX, a faulty rule does no harm until it is used.
        raise _RefusedRule(f"raised {error!r}") from None
    if not linearity.is_linear(jaxpr, count):
        raise _RefusedRule(f"is not linear in its {'cotangent' if is_reverse else 'tangent'}")

    def jvp(*arrays: Array) -> list[Array]:
        results, linear = by_the_rule(*arrays[:count])
        if is_reverse:
            return [*results, *jax.linear_transpose(linear, results)(arrays[count:])[0]]
        return jax.tree.leaves(linear(arrays[count:]))

    return jvp


def _extracted(
    builder: Builder, results: Sequence[int], boundary: set[int], result: int | None
) -> tuple[Program, list[int]]:
    """A rule as a program of its own, and the steps that are its arguments after the first.

    Those are the operands that it reads, and the steps of the `boundary`, which the call was given.
    """
    rule, arguments, numbers = Builder(), list[int](), dict[int, int]()

    def place_of(number: int) -> str:
        if number not in arguments:
            arguments.append(number)
        return str(1 + arguments.index(number))

    def is_argument(number: int) -> bool:
        return number in boundary or builder.steps[number].operation in READS

    needed, waiting = set[int](), list(results)
    while waiting:
        if (number := waiting.pop()) not in needed:
            needed.add(number)
            waiting += () if is_argument(number) else builder.steps[number].inputs
    for number in sorted(needed):
        step = builder.steps[number]
        if is_argument(number):
            numbers[number] = rule.emit("argument", step.kind, detail=place_of(number))
        elif step.operation == "tangent":
            numbers[number] = rule.emit("tangent", "float", detail=place_of(step.inputs[0]))
        elif number == result:
            numbers[number] = rule.emit("result", "float")
        else:
            numbers[number] = rule.repeat(step, [numbers[each] for each in step.inputs])
    if result in builder.needed_for(*arguments):
        raise Unsupported("a look-up at an index that follows from the function's own result")
    return rule.program(*(numbers[each] for each in results)), arguments


def _with_closure_refused(equation: Equation, inputs: list[Any], line: str) -> list[Any]:
    """A rule gives no derivative along what its function closes over."""
    refuse = functools.partial(without_derivative, _message(equation, _RefusedRule(_CLOSURE), line))
    return [
        replace(x, compute=refuse, inputs=(x,))
        if at < equation.params["num_consts"] and isinstance(x, Outside) and x.may_be_learned
        else x
        for at, x in enumerate(inputs)
    ]


def _varied(equation: Equation, inputs: Sequence[Any]) -> list[int]:
    """The places of the function's own arguments that may have a tangent."""
    own = range(equation.params["num_consts"], len(inputs))
    return [
        at
        for at in own
        if _is_float(equation.invars[at]) and (not isinstance(inputs[at], Outside) or inputs[at].may_be_learned)
    ]


def _is_float(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.floating)


def _grouped(steps: Sequence[int], variables: Sequence[Any]) -> list[Any]:
    """A value for each of the variables, from all their elements."""
    rest, shapes = iter(steps), [var.aval.shape for var in variables]
    return [vectors.of(itertools.islice(rest, math.prod(shape)), shape) for shape in shapes]


def _name_of(equation: Equation) -> str:
    """The function's, with its file and line."""
    return equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info or "a function"


def _message(equation: Equation, error: _RefusedRule, line: str) -> str:
    return (
        f"`score_mod` cannot be differentiated through its `{equation.primitive.name.removesuffix('_call')}` "
        f"{_name_of(equation)}, which it calls at {line}: the rule {error}.\n"
        "A rule here may add tangents or cotangents, and multiply, divide or select them by what follows from the "
        "primal values. Apply any other, such as gradient clipping, to whole arrays outside `score_mod`."
    )


def refusals(config: Config) -> dict[str, str]:
    """For each array whose tangent would reach a refused rule, the reason."""
    reasons: dict[str, str] = {}
    for program in (function.program for function in config.find_all(ScoreMod)):
        differentiated = functools.partial(program.sources, inputs_of=lambda step: step.differentiable_inputs)
        for refused in (program.steps[at] for at in sorted(differentiated(program.results))):
            for at in differentiated(refused.inputs[1:]) if refused.operation == "with_refused_rule" else ():
                step = program.steps[at]
                names = [each.name for each in score_sources(config)] if step.operation == "score" else [step.detail]
                reasons |= dict.fromkeys(names, refused.detail)
    return reasons


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(reason: str, x: Array) -> Array:
    """`x`, which raises `NotImplementedError` if it is differentiated."""
    return x


def _refuse(reason: str, primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
    if not isinstance(tangents[0], SymbolicZero):
        raise NotImplementedError(reason)
    return without_derivative(reason, primals[0]), tangents[0]


without_derivative.defjvp(_refuse, symbolic_zeros=True)

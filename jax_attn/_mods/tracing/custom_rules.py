"""Follows the rules of `jax.custom_jvp` and `jax.custom_vjp` within a `score_mod`.

Kernels scale, split and reorder tangents and cotangents, so only a linear rule can give JAX's result. Any other is
refused, but only when a derivative passes through it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jax_attn._mods.jaxprs import CUSTOM_RULE_CALLS, avals, eval_equation, is_float
from jax_attn._mods.options import ScoreMod
from jax_attn._mods.program.builder import Builder, Unsupported
from jax_attn._mods.program.derivatives import score_sources
from jax_attn._mods.program.ir import READS, Program, Step, dependencies
from jax_attn._mods.tracing import linearity, vectors
from jax_attn._mods.tracing.guards import Operation, guard_gradient
from jax_attn._mods.tracing.hoisted import Hoisted, Scalar
from jax_attn._mods.tracing.lookups import TracedValue
from jax_attn._problem import Arrays, Config, Operand, Shaped
from jax_attn._problem.option import OptionValues

if TYPE_CHECKING:
    from jax_attn._mods.tracing.partial_eval import PartialEvaluator

# A rule may call a second function with a rule, and that rule a third, without end. Each order of derivative uses one.
_MAX_DEPTH = 4
_CLOSURE = "has no derivative along a value that the function closes over; make that an argument"


class _RefusedRule(Exception):
    """Its message completes the sentence "the rule ..."."""


class _RuleCall(NamedTuple):
    """A call whose rule is being traced."""

    body: str
    inputs: list[Scalar]
    result: int | None  # The step that stands for the call within its own rule, if it returns a single float.


class CustomRules:
    def __init__(self, evaluator: "PartialEvaluator", is_enabled: bool) -> None:
        self._evaluator, self._is_enabled = evaluator, is_enabled
        self._stack: list[_RuleCall] = []

    def guard_hoisted_call(self, equation: JaxprEqn, operation: Operation, inputs: Sequence[Hoisted]) -> Operation:
        """`guard_gradient` for a call with a rule, which XLA computes. `operation` gives one of its results."""
        wrt = _differentiable_arguments(equation, inputs)
        if not self._is_enabled or not wrt:
            return operation
        try:
            _jvp(equation, wrt)
        except _RefusedRule as error:
            # A tangent is the same for all the scores that share a value, but a cotangent here is their sum.
            if equation.primitive.name == "custom_jvp_call" or not any(each.depends_on for each in inputs):
                return operation
            refuse = functools.partial(_without_derivative, _message(equation, error, self._evaluator.line))
            return lambda *arrays: operation(*map(refuse, arrays))
        return guard_gradient(equation, operation, inputs)

    def emit_call(self, equation: JaxprEqn, inputs: list[TracedValue]) -> list[TracedValue]:
        """Emits a call with a rule that the kernel computes, and returns its results."""
        evaluator, line, was_enabled = self._evaluator, self._evaluator.line, self._is_enabled
        wrt = _differentiable_arguments(equation, inputs)
        is_followed = was_enabled and wrt and len(self._stack) < _MAX_DEPTH
        if is_followed:
            inputs = _refuse_closure(equation, inputs, line)
        self._is_enabled = was_enabled and not is_followed  # This rule replaces any within the function's body.
        try:
            results = evaluator.run_nested(equation.params["call_jaxpr"], *inputs)
        finally:
            self._is_enabled = was_enabled
        floats = _float_results(equation)
        if not is_followed or not floats:
            return results

        values = self._flatten(results[at] for at in floats)
        try:
            steps = self._attach_rules(equation, inputs, wrt, values)
        except _RefusedRule as error:
            if self._stack:
                raise
            reason = _message(equation, error, line)
            sources = self._flatten(x for at, x in enumerate(inputs) if at in wrt or not isinstance(x, Hoisted))
            steps = [evaluator.emit("with_refused_rule", "float", value, *sources, detail=reason) for value in values]
        with_rules = dict(zip(floats, _unflatten(steps, floats.values()), strict=True))
        return [with_rules.get(at, result) for at, result in enumerate(results)]

    def _attach_rules(
        self, equation: JaxprEqn, inputs: list[TracedValue], wrt: list[int], values: list[int]
    ) -> list[int]:
        """Returns a "with_rule" step for each of the `values`, which are the elements of the call's float results."""
        evaluator, captured, in_avals = self._evaluator, equation.params["num_consts"], avals(equation.invars)
        if not all(isinstance(x, Hoisted) for x in inputs[:captured]):
            raise _RefusedRule(_CLOSURE)
        body = f"{_function_name(equation)} {equation.params['call_jaxpr']}"
        call = _RuleCall(body, [each for x in inputs[captured:] for each in np.array(x, object).flat], None)
        if self._stack and self._stack[-1].result is not None and self._stack[-1][:2] == call[:2]:
            return [self._stack[-1].result]  # The rule calls its own function, on the same arguments.
        if len(values) == 1:
            call = call._replace(result=evaluator.emit("result", "float", detail=str(len(self._stack))))

        arguments, tangent_avals = self._flatten(inputs[at] for at in wrt), [in_avals[at] for at in wrt]
        tangents = _unflatten([evaluator.emit("tangent", "float", each) for each in arguments], tangent_avals)
        self._stack.append(call)
        try:
            outputs = self._flatten(evaluator.call(_jvp(equation, wrt), in_avals + tangent_avals, *inputs, *tangents))
            boundary = {*arguments, *(each for each in call.inputs if isinstance(each, int))}
            pairs = zip(outputs[: len(values)], outputs[len(values) :], strict=True)
            rules = [_outline(evaluator.steps, pair, boundary, call.result) for pair in pairs]
        except Unsupported as error:
            raise _RefusedRule(f"needs what kernels cannot compute: {error}") from None
        finally:
            self._stack.pop()
        return [
            evaluator.emit("with_rule", "float", value, *rule_arguments, rule=rule)
            for value, (rule, rule_arguments) in zip(values, rules, strict=True)
        ]

    def _flatten(self, values: Iterable[TracedValue]) -> list[int]:
        """Returns a step for each element of each value."""
        return [self._evaluator.as_step(each) for value in values for each in self._evaluator.elements(value).flat]


def _unflatten(steps: Sequence[int], shapes: Iterable[Shaped]) -> list[TracedValue]:
    rest = iter(steps)
    return [vectors.create(itertools.islice(rest, math.prod(each.shape)), each.shape) for each in shapes]


def _jvp(equation: JaxprEqn, wrt: list[int]) -> Callable[..., list[Array]]:
    """Returns a function from the call's inputs and the tangents of `wrt`, to its float results and their tangents."""
    in_avals, floats = avals(equation.invars), _float_results(equation)
    count, is_vjp = len(in_avals), equation.primitive.name == "custom_vjp_call"

    def apply_rule(arrays: Sequence[Array]) -> tuple[Any, Any]:
        """`arrays` are the inputs and then the seeds of the rule: tangents, or cotangents for a `custom_vjp`."""

        def function(*primals: Array) -> list[Array]:
            inputs = dict(enumerate(arrays[:count])) | dict(zip(wrt, primals, strict=True))
            results = eval_equation(equation, *inputs.values())
            return [results[at] for at in floats]

        primals = [arrays[at] for at in wrt]
        return jax.vjp(function, *primals) if is_vjp else jax.jvp(function, primals, list(arrays[count:]))

    def linear_part(*arrays: Array) -> Sequence[Array]:
        return apply_rule(arrays)[1](list(arrays[count:])) if is_vjp else apply_rule(arrays)[1]

    try:
        jaxpr = jax.make_jaxpr(linear_part)(*in_avals, *(floats.values() if is_vjp else (in_avals[at] for at in wrt)))
    except Exception as error:  # As in JAX, a faulty rule does no harm until it is used.
        raise _RefusedRule(f"raised {error!r}") from None
    if not linearity.is_linear(jaxpr, count):
        raise _RefusedRule(f"is not linear in its {'cotangent' if is_vjp else 'tangent'}")

    def jvp(*arrays: Array) -> list[Array]:
        results, derivative = apply_rule(arrays)
        return [*results, *(jax.linear_transpose(derivative, results)(arrays[count:])[0] if is_vjp else derivative)]

    return jvp


def _outline(
    steps: list[Step], results: Sequence[int], boundary: set[int], result: int | None
) -> tuple[Program, list[int]]:
    """Cuts a traced rule out of `steps`, as a program of its own. Also returns its arguments after the first.

    Those are the operands that it reads, and the steps of the `boundary`, which the call was given.
    """
    rule, arguments, numbers = Builder[int](), dict[int, str](), dict[int, int]()

    def argument_index(number: int) -> str:
        return arguments.setdefault(number, str(1 + len(arguments)))

    def is_argument(number: int) -> bool:
        return number in boundary or steps[number].operation in READS

    for number in dependencies(steps, results, lambda at: () if is_argument(at) else steps[at].inputs):
        step = steps[number]
        if is_argument(number):
            numbers[number] = rule.emit("argument", step.type, detail=argument_index(number))
        elif step.operation == "tangent":
            numbers[number] = rule.emit("tangent", "float", detail=argument_index(step.inputs[0]))
        elif number == result:
            numbers[number] = rule.emit("result", "float")
        else:
            numbers[number] = rule.copy_step(step, [numbers[each] for each in step.inputs])
    if result in dependencies(steps, arguments):
        raise Unsupported("a look-up at an index that follows from the function's own result")
    return rule.program(*(numbers[each] for each in results)), list(arguments)


def _refuse_closure(equation: JaxprEqn, inputs: list[TracedValue], line: str) -> list[TracedValue]:
    """Makes what the function closes over raise when it is differentiated, since the rule cannot cover that."""
    refuse = functools.partial(_without_derivative, _message(equation, _RefusedRule(_CLOSURE), line))
    return [
        replace(x, compute=refuse, inputs=(x,))
        if at < equation.params["num_consts"] and isinstance(x, Hoisted) and x.may_be_learned
        else x
        for at, x in enumerate(inputs)
    ]


def _differentiable_arguments(equation: JaxprEqn, inputs: Sequence[TracedValue]) -> list[int]:
    """The indices of the function's own arguments that may have a tangent."""
    arguments = list(enumerate(zip(inputs, avals(equation.invars), strict=True)))[equation.params["num_consts"] :]
    return [at for at, (x, aval) in arguments if is_float(aval) and (not isinstance(x, Hoisted) or x.may_be_learned)]


def _float_results(equation: JaxprEqn) -> dict[int, Shaped]:
    return {at: aval for at, aval in enumerate(avals(equation.outvars)) if is_float(aval)}


def _function_name(equation: JaxprEqn) -> str:
    """The name comes with the function's file and line."""
    return equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info or "a function"


def _message(equation: JaxprEqn, error: _RefusedRule, line: str) -> str:
    return (
        f"`score_mod` cannot be differentiated through its `{CUSTOM_RULE_CALLS[equation.primitive.name]}` "
        f"{_function_name(equation)}, which it calls at {line}: the rule {error}.\n"
        "A rule here may add tangents or cotangents, and multiply, divide or select them by what follows from the "
        "primal values. Apply any other, such as gradient clipping, to whole arrays outside `score_mod`."
    )


def refuse_derivatives(arrays: Arrays, options: OptionValues) -> tuple[Arrays, OptionValues]:
    """Makes each of the call's arrays raise when it is differentiated, if its tangent would reach a refused rule."""
    config, reasons = Config(tuple(options)), dict[str, str]()
    steps, results = (config.find(ScoreMod) or ScoreMod()).program

    def differentiated(numbers: Iterable[int]) -> Iterable[Step]:
        return (steps[at] for at in dependencies(steps, numbers, lambda at: steps[at].differentiable_inputs))

    for refused in (step for step in differentiated(results) if step.operation == "with_refused_rule"):
        for step in differentiated(refused.inputs[1:]):
            names = [each.name for each in score_sources(config)] if step.operation == "score" else [step.detail]
            reasons |= dict.fromkeys(names, refused.detail)

    def guard(operand: Operand, x: Array) -> Array:
        return _without_derivative(reasons[operand.name], x) if operand.name in reasons else x

    pairs = {option: zip(option.operands, values, strict=True) for option, values in options.items()}
    options = {option: tuple(guard(*pair) for pair in own) for option, own in pairs.items()}
    return {operand: guard(operand, x) for operand, x in arrays.items()}, options


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(reason: str, x: Array) -> Array:
    return x


@functools.partial(_without_derivative.defjvp, symbolic_zeros=True)
def _raise_on_tangent(reason: str, primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
    if not isinstance(tangents[0], SymbolicZero):
        raise NotImplementedError(reason)
    return _without_derivative(reason, primals[0]), tangents[0]

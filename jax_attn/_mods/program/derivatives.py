"""Programs for the tangents of scores, and for those of their gradients. JAX finds them.

Such a program has several inputs for each score, which are "score" steps with a name as their `detail`. The tangent of
an input or of an operand has that one's name with the prefix of its direction.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_attn._mods.options import ScoreMod
from jax_attn._mods.program.builder import Builder
from jax_attn._mods.program.lowering import KernelBuilder
from jax_attn._mods.program.steps import LEAVES, READS, Program, Step, apply
from jax_attn._problem.config import Config
from jax_attn._problem.operands import KEY, QUERY, Operand, tangent_name
from jax_attn._problem.option import ScoreChange
from jax_attn._problem.scores import SCALES, SoftCap
from jax_attn._problem.tangents import jvp_along

Moving = tuple[tuple[str, ...], ...]  # For each direction, the inputs and operands that have a tangent.

Variables = dict[str, Array]  # The values of a program's leaves, by name.
_SCALAR = jax.ShapeDtypeStruct((), np.float32)


def score_sources(config: Config) -> set[Operand]:
    """The operands that make the score which a `score_mod` gets."""
    changes = (change for change in config.find_all(ScoreChange) if not isinstance(change, ScoreMod))
    return {QUERY, KEY, *(operand for change in changes for operand in change.operands)}


def moves_score(config: Config, moving: Collection[Operand]) -> bool:
    """Otherwise its tangent must be left out. A tangent of 0 would become NaN at an infinite slope."""
    return not score_sources(config).isdisjoint(moving)


def after_derivative(config: Config, moving: Collection[Operand]) -> Config:
    """The call that gives the primal results, once JAX has differentiated this one along the `moving` arrays.

    JAX then takes the primal output of a `custom_jvp` or `custom_vjp` from its rule. The values are the same. But a
    second derivative goes through that output, which need not have the derivative that the rule declares.
    """
    leaves = frozenset({*(operand.name for operand in moving), *["score"] * moves_score(config, moving)})
    options = (
        replace(option, program=with_primals_of_rules(option.program, leaves))
        if isinstance(option, ScoreMod)
        else option
        for option in config.options
    )
    return replace(config, options=tuple(options))


@functools.lru_cache(256)
def with_primals_of_rules(program: Program, moving: frozenset[str]) -> Program:
    """`after_derivative` for a program, along some leaves. It keeps every step, so that it reads the same operands."""
    builder, has_tangent = Builder(), set[int]()

    def primal_output(rule: Program, arguments: list[int], result: int) -> int:
        def inlined(_: int, step: Step, inputs: list[int]) -> int:
            if step.operation == "argument":
                return arguments[int(step.detail)]
            return result if step.operation == "result" else builder.repeat(step, inputs)

        return rule.of(rule.results[:1]).run(inlined)[0]

    def rewritten(number: int, step: Step, inputs: list[int]) -> int:
        is_moving_leaf = step.operation in LEAVES and (step.detail or step.operation) in moving
        if is_moving_leaf or has_tangent.intersection(step.differentiable_inputs):
            has_tangent.add(number)
        result = builder.repeat(step, inputs)
        if step.rule and number in has_tangent and (primal := primal_output(step.rule, inputs, result)) != result:
            return builder.emit("with_derivative_of", "float", inputs[0], primal)
        return result

    results = program.run(rewritten)
    return Program(tuple(builder.steps), tuple(results))


def of_score_changes(config: Config, with_scale: bool) -> Program:
    """The score, from the "product" of a query and a key, and the "addend" that the bias and ALiBi make.

    The product already has the scale, unless the program is one `with_scale`, which must be traced.
    """
    builder = Builder()
    score = builder.emit("score", "float", detail="product")
    if with_scale:
        score = builder.emit("mul", "float", score, builder.emit("per_head", "float", detail=SCALES.name))
    if cap := config.find(SoftCap):
        (score,) = builder.call(cap.squash, [_SCALAR], score)
    score = builder.emit("add", "float", score, builder.emit("score", "float", detail="addend"))
    function = config.find(ScoreMod)
    return builder.program(builder.inline(function.program, score) if function else score)


def of_function(function: ScoreMod) -> Program:
    """The new score, from the old "score"."""
    builder = Builder()
    return builder.program(builder.inline(function.program, builder.emit("score", "float", detail="score")))


@functools.lru_cache(256)
def tangents(program: Program, moving: Moving) -> Program:
    """Its results are the derivatives along the first direction; and if there is a second, along that and along both.

    They may be anything at a hidden score.
    """
    leaves = _Leaves(program, moving)
    function: Callable[[Variables], Any] = leaves.evaluate
    for number in range(1, len(moving) + 1):
        function = jvp_along(function, tangent_name, number)
    return leaves.builder.program(*leaves.traced(function)[1:])


@functools.lru_cache(256)
def gradient_tangents(program: Program, moving: tuple[str, ...], wanted: tuple[str, ...], is_inner: bool) -> Program:
    """From a score's "gradient" and the tangent of that, back through the program.

    Its results add to the tangents of the `wanted` operands' gradients, as those of `lowering.backward` do to the
    gradients. The last three are the product's gradient, the tangent of that, and the tangent of the addend's, which
    are 0 unless those inputs are `wanted` too. `is_inner` is the direction's.
    """
    leaves = _Leaves(program, ((*moving, "gradient"),), "gradient")
    builder = leaves.builder
    floats = [name for name, at in leaves.own.items() if builder.steps[at].detail in wanted]

    def pulled_back(function: Callable[[Variables], Any], values: Variables, cotangent: Any) -> tuple[Array, ...]:
        primals = (values[name] for name in floats)
        return jax.vjp(lambda *each: function(values | dict(zip(floats, each, strict=True))), *primals)[1](cotangent)

    def gradients(values: Variables) -> tuple[Array, ...]:
        return pulled_back(leaves.evaluate, values, values["gradient"])

    def tangent_first(values: Variables) -> tuple[tuple[Array, ...], ...]:
        cotangents = (values[tangent_name("gradient")], values["gradient"])
        return gradients(values), pulled_back(jvp_along(leaves.evaluate, tangent_name, 1), values, cotangents)

    zero = builder.literal(0, "float")
    are_zero = (builder.emit("eq", "bool", leaves.all[name], zero) for name in ("gradient", tangent_name("gradient")))
    is_hidden = builder.emit("and", "bool", *are_zero)
    steps = leaves.traced(tangent_first if is_inner else jvp_along(gradients, tangent_name, 1))
    found = [builder.emit("select", "float", is_hidden, zero, each) for each in steps]
    plain, moved = (dict(zip(floats, half, strict=True)) for half in (found[: len(floats)], found[len(floats) :]))
    reads = ((builder.steps[leaves.own[name]], amount) for name, amount in moved.items() if amount != zero)
    additions = [
        builder.emit(f"add_{read.operation}", "float", amount, *read.inputs, detail=read.detail)
        for read, amount in reads
        if read.operation in READS
    ]
    return builder.program(
        *additions, plain.get("product", zero), moved.get("product", zero), moved.get("addend", zero)
    )


class _Leaves:
    """A program's leaves and their tangents, as steps of a new program, by the names that `along` goes by."""

    def __init__(self, program: Program, moving: Sequence[Sequence[str]], *more_inputs: str) -> None:
        self._program, self.builder = program, KernelBuilder()
        numbers = self.builder.copy(program)
        # An operand may be read at several indices.
        self._names = {
            at: f"{step.detail} {at}" if step.operation in READS else step.detail
            for at, step in enumerate(program.steps)
            if step.operation in LEAVES[1:]
        }
        self.own = {name: numbers[at] for at, name in self._names.items()}
        self.all = self.own | {name: self.builder.emit("score", "float", detail=name) for name in more_inputs}
        for number, names in enumerate(moving, 1):
            for name, step in [(name, self.builder.steps[at]) for name, at in self.all.items()]:
                if step.detail in names:
                    detail = tangent_name(step.detail, number)
                    self.all[tangent_name(name, number)] = self.builder.emit(
                        step.operation, "float", *step.inputs, detail=detail
                    )

    def evaluate(self, values: Variables) -> Array:
        return self._program.run(
            lambda at, step, inputs: values[self._names[at]] if at in self._names else apply(step, inputs)
        )[0]

    def traced(self, function: Callable[[Variables], Any]) -> list[int]:
        """The steps that give the leaves of its result."""
        numbers = tuple(self.all.values())

        def flat(*values: Array) -> list[Array]:
            return jax.tree.leaves(function(dict(zip(self.all, values, strict=True))))

        return self.builder.call(flat, self.builder.types(numbers), *numbers)

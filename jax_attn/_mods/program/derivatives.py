"""Programs for the tangents of scores, and for the tangents of their gradients. JAX derives both.

They have several inputs at each score. The tangent of an input or of an operand is named by `tangent_name`.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from jax import Array

from jax_attn._mods.options import ScoreMod
from jax_attn._mods.program.builder import Builder, scalar
from jax_attn._mods.program.ir import LEAVES, Program, Step
from jax_attn._mods.program.lowering import KernelBuilder, Leaves, Variables, vjp
from jax_attn._problem import Config, Operand
from jax_attn._problem.derivatives import jvp_along
from jax_attn._problem.operands import KEY, QUERY, tangent_name
from jax_attn._problem.option import ScoreChange
from jax_attn._problem.scores import SCALES, SoftCap


def score_sources(config: Config) -> set[Operand]:
    """The operands that make the score which a `score_mod` gets."""
    changes = (change for change in config.find_all(ScoreChange) if not isinstance(change, ScoreMod))
    return {QUERY, KEY, *(operand for change in changes for operand in change.operands)}


def score_depends_on(config: Config, operands: Collection[Operand]) -> bool:
    """If it does not, the score's tangent must be left out: a tangent of 0 would become NaN at an infinite slope."""
    return not score_sources(config).isdisjoint(operands)


def config_for_primals(config: Config, wrt: Collection[Operand]) -> Config:
    """The call that gives the primal results, when JAX differentiates this one with respect to `wrt`.

    JAX then takes the primal output of a `custom_jvp` or `custom_vjp` from its rule. The values are the same. But a
    second derivative goes through that output, which need not have the derivative that the rule declares.
    """
    if not (mod := config.find(ScoreMod)):
        return config
    leaves = frozenset({*(operand.name for operand in wrt), *["score"] * score_depends_on(config, wrt)})
    new = replace(mod, program=use_primals_of_rules(mod.program, leaves))
    return replace(config, options=tuple(new if option is mod else option for option in config.options))


@functools.lru_cache(256)
def use_primals_of_rules(program: Program, wrt: frozenset[str]) -> Program:
    """`config_for_primals` for a program and its leaves `wrt`. It keeps every step, and so reads the same operands."""
    builder, has_tangent = Builder[int](), set[int]()

    def primal_output(rule: Program, arguments: list[int], result: int) -> int:
        def inline(_: int, step: Step, inputs: list[int]) -> int:
            if step.operation == "argument":
                return arguments[int(step.detail)]
            return result if step.operation == "result" else builder.copy_step(step, inputs)

        return rule.extract(rule.results[:1]).run(inline)[0]

    def rewrite(number: int, step: Step, inputs: list[int]) -> int:
        if (step.operation in LEAVES and step.detail in wrt) or has_tangent.intersection(step.differentiable_inputs):
            has_tangent.add(number)
        result = builder.copy_step(step, inputs)
        if step.rule and number in has_tangent and (primal := primal_output(step.rule, inputs, result)) != result:
            return builder.emit("with_derivative_of", "float", inputs[0], primal)
        return result

    results = program.run(rewrite)
    return Program(tuple(builder.steps), tuple(results))


def score_program(config: Config, with_scale: bool) -> Program:
    """The final score, from the "product" of a query and a key, and the "addend" that the bias and ALiBi make.

    The product already includes the scale, unless `with_scale`: the program then reads the traced scale as an operand.
    """
    builder = Builder[int]()
    score = builder.input("product")
    if with_scale:
        score = builder.emit("mul", "float", score, builder.emit("per_head", "float", detail=SCALES.name))
    if cap := config.find(SoftCap):
        (score,) = builder.call(cap.squash, [scalar(np.float32)], score)
    score = builder.emit("add", "float", score, builder.input("addend"))
    if mod := config.find(ScoreMod):
        (score,) = mod.program.run(
            lambda _, step, x: score if step.operation == "score" else builder.copy_step(step, x)
        )
    return builder.program(score)


@functools.lru_cache(256)
def tangents(program: Program, directions: tuple[tuple[str, ...], ...]) -> Program:
    """Returns a program for the derivative along the first direction; and with two, along the second and along both.

    A direction lists the inputs and operands that have a tangent. The results may be anything at a hidden score.
    """
    builder = KernelBuilder()
    leaves = Leaves(builder, program)
    steps = leaves.steps
    function: Callable[[Variables], object] = leaves.evaluate
    for number, direction in enumerate(directions, 1):
        function, steps = jvp_along(function, tangent_name, number), _add_tangents(builder, steps, direction, number)
    return builder.program(*leaves.trace(function, steps)[1:])


@functools.lru_cache(256)
def gradient_tangents(program: Program, direction: tuple[str, ...], wrt: tuple[str, ...], is_inner: bool) -> Program:
    """Returns the JVP of a backward program. It takes the final score's "gradient", and the tangent of that.

    Its first results accumulate the tangents of the gradients of the operands `wrt`. The last three are the product's
    gradient, its tangent, and the tangent of the addend's gradient: 0 unless those inputs are in `wrt` too.
    `is_inner` says that the direction is differentiated before the gradient is taken.
    """
    builder = KernelBuilder()
    leaves, t_gradient = Leaves(builder, program), tangent_name("gradient")
    inputs = _add_tangents(builder, leaves.steps | {"gradient": builder.input("gradient")}, (*direction, "gradient"), 1)
    names = [name for name, at in leaves.steps.items() if builder.steps[at].detail in wrt]

    def gradients(values: Variables) -> list[Array]:
        return vjp(leaves.evaluate, values, names, values["gradient"])

    def vjp_of_jvp(values: Variables) -> tuple[list[Array], list[Array]]:
        jvp = jvp_along(leaves.evaluate, tangent_name, 1)
        return gradients(values), vjp(jvp, values, names, (values[t_gradient], values["gradient"]))

    zero = builder.literal(0)
    are_zero = (builder.emit("eq", "bool", inputs[name], zero) for name in ("gradient", t_gradient))
    is_hidden = builder.emit("and", "bool", *are_zero)
    steps = leaves.trace(vjp_of_jvp if is_inner else jvp_along(gradients, tangent_name, 1), inputs)
    steps = [builder.emit("select", "float", is_hidden, zero, each) for each in steps]
    primal, tangent = (dict(zip(names, half, strict=True)) for half in (steps[: len(names)], steps[len(names) :]))
    last = (primal.get("product", zero), tangent.get("product", zero), tangent.get("addend", zero))
    return builder.program(*leaves.accumulate(tangent, wrt), *last)


def _add_tangents(
    builder: KernelBuilder, leaves: Mapping[str, int], direction: Sequence[str], number: int
) -> dict[str, int]:
    """Returns the `leaves`, and for each that reads something in `direction`, one that reads its tangent."""
    steps = dict(leaves)
    for name, at in leaves.items():
        if (step := builder.steps[at]).detail in direction:
            tangent = step._replace(type="float", detail=tangent_name(step.detail, number))
            steps[tangent_name(name, number)] = builder.copy_step(tangent, step.inputs)
    return steps

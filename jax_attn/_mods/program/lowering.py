"""Lowers a program to the operations that kernels have: for the forward pass, and with JAX's first derivatives."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import jax
from jax import Array

from jax_attn._mods.program.builder import Builder, scalar
from jax_attn._mods.program.expansions import EXPANSIONS
from jax_attn._mods.program.ir import (
    ACCUMULATION_OF,
    CUSTOM_DERIVATIVES,
    LEAVES,
    READS,
    Program,
    ScalarType,
    dtype_of,
    eval_step,
)

Variables = dict[str, Array]  # The values of a program's leaves, by name.
Result = TypeVar("Result")


class KernelBuilder(Builder[int]):
    """Drops what only derivatives and bounds need. With `expand`, it also rewrites the operations that kernels lack."""

    def __init__(self, expand: bool = True) -> None:
        super().__init__()
        self._expand = expand

    def emit(
        self, operation: str, type_: ScalarType, *inputs: int, detail: str = "", rule: Program | None = None
    ) -> int:
        if operation in ("stop_gradient", *CUSTOM_DERIVATIVES):
            return inputs[0]
        if operation in EXPANSIONS and self._expand:
            return self.call_on_steps(EXPANSIONS[operation], *inputs)[0]
        return super().emit(operation, type_, *inputs[: 1 if operation == "entry" else None], detail=detail)

    def call_on_steps(self, function: Callable[..., object], *inputs: int) -> list[int]:
        return self.call(function, [scalar(dtype_of(self.steps[each].type)) for each in inputs], *inputs)


class Leaves:
    """Copies a program into a builder, and presents it to JAX as a function of its leaves, to be differentiated."""

    def __init__(self, builder: KernelBuilder, program: Program) -> None:
        self._builder, self._program = builder, program
        whole = Program(program.steps, tuple(range(len(program.steps))))
        numbers = whole.run(lambda _, step, inputs: builder.copy_step(step, inputs))
        # An operand may be read at several indices, so each read has a name of its own.
        leaves = ((at, step) for at, step in enumerate(program.steps) if step.operation in LEAVES)
        self._names = {at: f"{step.detail} {at}" if step.operation in READS else step.detail for at, step in leaves}
        self.steps = {name: numbers[at] for at, name in self._names.items()}  # In the builder, as is `result`.
        self.result = numbers[program.results[0]]

    def evaluate(self, values: Variables) -> Array:
        names = self._names
        return self._program.run(lambda at, step, x: values[names[at]] if at in names else eval_step(step, x))[0]

    def trace(self, function: Callable[[Variables], object], inputs: Mapping[str, int]) -> list[int]:
        """Emits `function` of the leaves and further `inputs`. Returns the steps of its flattened result."""
        steps = {**self.steps, **inputs}
        return self._builder.call_on_steps(lambda *x: function(dict(zip(steps, x, strict=True))), *steps.values())

    def gradients(self, cotangent: int) -> dict[str, int]:
        """Emits the gradient of each float leaf, given the `cotangent` of the program's result."""
        wrt = [name for name, at in self.steps.items() if self._builder.steps[at].type == "float"]
        steps = self.trace(lambda values: vjp(self.evaluate, values, wrt, values["gradient"]), {"gradient": cotangent})
        return dict(zip(wrt, steps, strict=True))

    def accumulate(self, gradients: Mapping[str, int], wrt: tuple[str, ...]) -> list[int]:
        """Emits the steps that add these leaves' `gradients` to those of the operands `wrt`."""
        builder = self._builder
        reads = ((builder.steps[self.steps[name]], x) for name, x in gradients.items() if x != builder.literal(0))
        return [
            builder.emit(ACCUMULATION_OF[read.operation], "float", gradient, *read.inputs, detail=read.detail)
            for read, gradient in reads
            if read.operation in READS and read.detail in wrt
        ]


def vjp(
    function: Callable[[Variables], Result], values: Variables, wrt: Iterable[str], cotangent: Result
) -> list[Array]:
    primals = {name: values[name] for name in wrt}
    _, pull_back = jax.vjp(lambda *x: function(values | dict(zip(primals, x, strict=True))), *primals.values())
    return list(pull_back(cotangent))


@functools.lru_cache(256)
def forward(program: Program, expand: bool = True) -> Program:
    builder = KernelBuilder(expand)
    return builder.program(Leaves(builder, program).result)


@functools.lru_cache(256)
def with_slope(program: Program) -> Program:
    """Returns a program for the new score, and d new score / d score, which may be anything at a hidden score."""
    builder = KernelBuilder()
    one, leaves = builder.literal(1), Leaves(builder, program)
    return builder.program(leaves.result, leaves.gradients(one).get("score", builder.literal(0)))


@functools.lru_cache(256)
def backward(program: Program, wrt: tuple[str, ...]) -> Program:
    """Returns a program that takes the new score's "gradient", which is 0 at a hidden score.

    Its first results accumulate the gradients of the operands `wrt`. Its last is the gradient of the old score.
    """
    builder = KernelBuilder()
    cotangent, zero = builder.input("gradient"), builder.literal(0)
    is_hidden, leaves = builder.emit("eq", "bool", cotangent, zero), Leaves(builder, program)
    gradients = {
        name: gradient if gradient == cotangent else builder.emit("select", "float", is_hidden, zero, gradient)
        for name, gradient in leaves.gradients(cotangent).items()
    }
    return builder.program(*leaves.accumulate(gradients, wrt), gradients.get("score", zero))

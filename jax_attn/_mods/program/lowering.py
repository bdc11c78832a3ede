"""The programs that kernels run: in the operations that they have, and with the derivatives that JAX finds."""

import functools
from typing import Any

import jax
from jax import Array

from jax_attn._mods.program.builder import Builder
from jax_attn._mods.program.expansions import EXPANSIONS
from jax_attn._mods.program.steps import CUSTOM_DERIVATIVES, LEAVES, Kind, Program, apply, dtype_of


class KernelBuilder(Builder):
    """It writes only the operations that kernels have."""

    def __init__(self, expands: bool = True) -> None:
        super().__init__()
        self._expands = expands

    def emit(self, operation: str, kind: Kind, *inputs: int, detail: str = "", rule: Program | None = None) -> int:
        if operation in ("stop_gradient", *CUSTOM_DERIVATIVES):
            return inputs[0]
        if operation in EXPANSIONS and self._expands:
            return self.call(EXPANSIONS[operation], self.types(inputs), *inputs)[0]
        return super().emit(operation, kind, *inputs[: 1 if operation == "entry" else None], detail=detail)

    def copy(self, program: Program) -> list[int]:
        """The new number of each step."""
        everything = program._replace(results=tuple(range(len(program.steps))))
        return everything.run(lambda _, step, inputs: self.repeat(step, inputs))

    def pull_back(self, program: Program, cotangent: int) -> dict[int, int]:
        """From the new number of each float leaf to its gradient's."""
        numbers = self.copy(program)
        leaves = [at for at, step in enumerate(program.steps) if step.operation in LEAVES[1:]]
        floats = [at for at in leaves if program.steps[at].kind == "float"]

        def gradients(cotangent: Array, *values: Array) -> list[Array]:
            def result(*varied: Array) -> Any:
                given = dict(zip(leaves, values, strict=True)) | dict(zip(floats, varied, strict=True))
                return program.run(lambda at, step, inputs: given[at] if at in given else apply(step, inputs))[0]

            return list(jax.vjp(result, *(values[leaves.index(at)] for at in floats))[1](cotangent))

        inputs = (cotangent, *(numbers[at] for at in leaves))
        found = self.call(gradients, self.types(inputs), *inputs)
        return {numbers[at]: gradient for at, gradient in zip(floats, found, strict=True)}

    def types(self, numbers: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((), dtype_of(self.steps[each].kind)) for each in numbers]


@functools.lru_cache(256)
def value_of(program: Program) -> Program:
    """Without what only derivatives and bounds need."""
    builder = KernelBuilder(expands=False)
    return builder.program(builder.copy(program)[program.results[0]])


@functools.lru_cache(256)
def forward(program: Program) -> Program:
    builder = KernelBuilder()
    return builder.program(builder.copy(program)[program.results[0]])


@functools.lru_cache(256)
def with_slope(program: Program) -> Program:
    """Its results are the new score, and its derivative by the old one. That may be anything at a hidden score."""
    builder = KernelBuilder()
    slopes = builder.pull_back(program, builder.literal(1, "float"))
    slope = slopes.get(builder.emit("score", "float"), builder.literal(0, "float"))
    return builder.program(builder.copy(program)[program.results[0]], slope)


def has_slope_one(program: Program) -> bool:
    steps, (_, slope) = with_slope(program)
    return steps[slope].operation == "literal" and steps[slope].value == 1


@functools.lru_cache(256)
def backward(program: Program, wanted: tuple[str, ...]) -> Program:
    """From the new score's "gradient", to the gradients of the `wanted` operands and then of the old score.

    For each step that reads such an operand, say "per_key", there is a result "add_per_key" that adds its first input
    to the gradient of the element which was read. "add_entry" has the flat index as its second.
    """
    builder = KernelBuilder()
    cotangent, zero = builder.emit("score", "float", detail="gradient"), builder.literal(0, "float")
    is_hidden = builder.emit("eq", "bool", cotangent, zero)
    gradients = {
        leaf: gradient if gradient == cotangent else builder.emit("select", "float", is_hidden, zero, gradient)
        for leaf, gradient in builder.pull_back(program, cotangent).items()
    }
    reads = ((builder.steps[leaf], gradient) for leaf, gradient in gradients.items() if gradient != zero)
    additions = [
        builder.emit(f"add_{read.operation}", "float", gradient, *read.inputs, detail=read.detail)
        for read, gradient in reads
        if read.detail in wanted
    ]
    return builder.program(*additions, gradients.get(builder.emit("score", "float"), zero))

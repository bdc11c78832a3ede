"""Programs as the instructions that csrc/cpu/program.h describes."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._extension import native
from jax_attn._problem.program.steps import Program, Step

_TYPES = {"float": 0, "int": 1, "bool": 1, "uint": 2}


def _detail(step: Step) -> int:
    """A literal's bits, or an operand's number."""
    if step.operation != "literal":
        return int(step.detail.rpartition("_")[2] or 0)
    return int(np.float32(step.value).view(np.int32) if step.kind == "float" else np.int64(step.value).astype(np.int32))


def assembled(program: Program) -> Array:
    """int32 [1, 1, instructions, 7]. A register is used again once its value is not needed, so few fill the cache."""
    steps, result = program.steps, program.results[-1]
    last_use = {each: number for number, step in enumerate(steps) for each in (number, *step.inputs)}
    last_use[result] = len(steps)
    registers: list[int] = []
    instructions = []
    for number, step in enumerate(steps):
        taken = {register for each, register in enumerate(registers) if last_use[each] >= number}
        registers.append(next(register for register in itertools.count() if register not in taken))
        source, operation = steps[step.inputs[0]].kind if step.inputs else step.kind, step.operation
        if operation == "convert":
            operation = f"to_{step.kind}"
        inputs = [*(registers[each] for each in step.inputs), 0, 0, 0][:3]
        instructions.append(
            [native.cpu.OPERATIONS.index(operation), _TYPES[source], registers[-1], *inputs, _detail(step)]
        )
    instructions.append([native.cpu.OPERATIONS.index("result"), 0, 0, registers[result], 0, 0, 0])
    return jnp.asarray(np.array([[instructions]], np.int32))

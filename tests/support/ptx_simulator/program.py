"""Matches a kernel's opcodes with the executor's definitions, and encodes it for executor/program.cc."""

import ctypes
import dataclasses
import functools
import re

import numpy as np

from support.ptx_simulator import ptx
from support.ptx_simulator.build import executor
from support.ptx_simulator.errors import SimulatorError


@dataclasses.dataclass(frozen=True)
class Program:
    """What a launch needs of a kernel. Instructions are kept as arrays and strings, which the collector skips."""

    kernel: ptx.Kernel  # Without its instructions.
    words: np.ndarray
    opcodes: list[str]  # Each once.
    opcode_indices: np.ndarray
    lines: np.ndarray
    texts: list[str]

    def locate(self, index):
        return _locate(self.lines[index], self.texts[index])


def _locate(line, text):
    text = re.sub(r"\{([^,}]+),(?:[^,}]+,){4,}([^,}]+)\}", r"{\1, ...,\2}", " ".join(text.split()))
    return f"line {line} `{text}`"


@functools.cache
def patterns():
    """The pattern of each definition in the executor. A dot stands for itself; the rest is a regular expression."""
    function = executor().simulator_pattern
    function.restype = ctypes.c_char_p
    found = []
    while pattern := function(len(found)):
        found.append(re.compile(pattern.decode().replace(".", r"\.")))
    return found


@functools.cache
def definition(opcode):
    """The index of the definition that matches the whole opcode, or None."""
    matches = [index for index, pattern in enumerate(patterns()) if pattern.fullmatch(opcode)]
    assert len(matches) < 2, f"{opcode} is defined twice"
    return matches[0] if matches else None


@functools.lru_cache(maxsize=64)
def load(text, entry):
    kernel = ptx.parse(text, entry)
    instructions = kernel.instructions
    examples = {instruction.opcode: instruction for instruction in reversed(instructions)}
    if unknown := [_locate(each.line, each.text) for opcode, each in examples.items() if definition(opcode) is None]:
        raise SimulatorError(
            f"{entry}: unknown opcode (docs/internals/simulator.md says how to add one) at\n  " + "\n  ".join(unknown)
        )
    opcodes = {opcode: index for index, opcode in enumerate(examples)}

    words = [kernel.registers, len(kernel.constants)]
    words += [value - (value >> 63 << 64) for value in kernel.constants]
    words += [len(opcodes), *map(definition, opcodes), len(instructions)]
    for index, (_, _, opcode, guard, operands, writes) in enumerate(instructions):
        words += (opcodes[opcode], index in kernel.labels, writes)
        words += (guard.registers[0], guard.negated) if guard else (0, 0)
        words.append(len(operands))
        for registers, displacement, negated in operands:
            words += (displacement, negated, registers[0] in kernel.predicates, len(registers), *registers)
    return Program(
        kernel=dataclasses.replace(kernel, instructions=[]),
        words=np.array(words, np.int64),
        opcodes=list(opcodes),
        opcode_indices=np.array([opcodes[instruction.opcode] for instruction in instructions], np.int64),
        lines=np.array([instruction.line for instruction in instructions]),
        texts=[instruction.text for instruction in instructions],
    )

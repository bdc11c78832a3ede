"""Finds the instructions of a Hopper cubin that touch the registers of an HGMMA, the SASS of wgmma, while it runs.

The simulator shows that the PTX waits where it must. This shows the same of the code that ptxas made from it, after it
has chosen registers and moved instructions. Which registers an instruction reads and writes comes from nvdisasm's chart
of life ranges, so no operand's width is guessed here. Predicates are not evaluated: each may be true or false.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

from cuda import pathfinder

_LABEL = re.compile(r"([\w.$]+):")
_INSTRUCTION = re.compile(r"/\*(\w+)\*/\s+((@!?U?P\w+\s+)?([A-Z][\w.]*)\s*(.*?))\s*;")
_TARGET = re.compile(r"`\(([\w.$]+)\)")
_REGISTER = re.compile(r"\bR(\d+)")
_PRODUCT = re.compile(
    r"HGMMA\.64x(?P<width>\d+)x16\.F32(\.BF16)? R(?P<d>\d+), (R(?P<a>\d+), )?gdesc\[UR\d+\](\.tnsp[AB])*, "
    r"(R(?P=d)|RZ)(, !?UP[T\d])?(, gsb0)?"
)
_EMPTY_COMMIT = "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0"
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x([0-9a-f]+)")
_UNMODELLED_JUMPS = ("BRX", "BRXU", "JMP", "JMX", "JMXU", "RTT")
_RECONVERGENCE = ("BSSY", "WARPSYNC")  # These name a label, and do not jump to it.


class UnknownSassError(Exception):
    """The listing holds something that this analysis does not understand, and so cannot vouch for."""


class Instruction(NamedTuple):
    address: str
    text: str
    guarded: bool
    opcode: str
    operands: str
    reads: frozenset[int]
    writes: frozenset[int]

    @property
    def family(self):
        return self.opcode.partition(".")[0]

    @property
    def unguarded_text(self):
        return f"{self.opcode} {self.operands}"

    def __str__(self):
        return f"{self.address} `{self.text}`"


class Product(NamedTuple):
    """The registers that an HGMMA holds until a wait covers it."""

    accumulator: frozenset[int]
    a: frozenset[int]  # Empty where A is in shared memory.


class Hazard(NamedTuple):
    instruction: Instruction
    violation: str
    hgmma: Instruction

    def __str__(self):
        return f"{self.instruction} {self.violation} of {self.hgmma}"


def nvdisasm():
    """The path of nvdisasm, or None if it is not installed."""
    return pathfinder.find_nvidia_binary_utility("nvdisasm")


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        options = ["--print-code", "--print-life-ranges", "--life-range-mode", "narrow"]
        return subprocess.check_output([nvdisasm(), *options, file.name], text=True)


def chart_columns(listing):
    """Maps each column of nvdisasm's life-range chart to its register, whose number is written vertically above it."""
    rows = re.findall(r"^ *// \|([ #\d]*\d[ \d]*)\|.*\n", listing.partition(".global")[0], re.MULTILINE)
    if len(re.findall(r"\.section\b", listing)) != 1 or not rows:
        raise UnknownSassError("expected one kernel, with a chart of life ranges")
    numbers = ("".join(digits).strip(" #") for digits in zip(*rows, strict=True))
    return {column: int(number) for column, number in enumerate(numbers) if number}


def _parse_instruction(code, chart, columns):
    match = _INSTRUCTION.fullmatch(code)
    if not match:
        raise UnknownSassError(f"cannot parse `{code}`")
    address, text, guard, opcode, operands = match.groups()
    marks = chart.partition("|")[2].partition("|")[0]
    reads, writes = (frozenset(columns[at.start()] for at in re.finditer(kind, marks)) for kind in ("[vx]", "[x^]"))
    instruction = Instruction(address, text, bool(guard), opcode, operands, reads, writes)
    if not {int(number) for number in _REGISTER.findall(operands)} <= reads | writes:
        raise UnknownSassError(f"{instruction} names a register that the chart does not mark")
    return instruction


def parse(listing):
    """The instructions, and the index of the one that follows each label."""
    columns, instructions, labels = chart_columns(listing), [], {}
    for line in listing.splitlines():
        code, _, chart = (part.strip() for part in line.partition("//"))
        if label := _LABEL.fullmatch(code):
            labels[label[1]] = len(instructions)
        elif code and not code.startswith("."):  # A dot begins a directive.
            instructions.append(_parse_instruction(code, chart, columns))
    return instructions, labels


def successors_in(instructions, labels):
    """For each instruction, those that may run next. A return may go to the instruction after any call."""
    after_calls = [index + 1 for index, instruction in enumerate(instructions) if instruction.family == "CALL"]

    def successors(index, instruction):
        family, target = instruction.family, _TARGET.search(instruction.operands)
        if family in ("BRA", "CALL") and target and target[1] in labels:
            jumps, conditional = [labels[target[1]]], instruction.operands != target[0]
        elif family == "RET":
            jumps, conditional = after_calls, "," in instruction.operands
        elif family == "EXIT":
            jumps, conditional = [], bool(instruction.operands)
        elif family in ("BRA", "CALL", *_UNMODELLED_JUMPS) or (target and family not in _RECONVERGENCE):
            raise UnknownSassError(f"cannot tell where {instruction} leads")
        else:
            jumps, conditional = [], True
        return [*jumps, index + 1] if conditional or instruction.guarded else jumps

    return [successors(index, instruction) for index, instruction in enumerate(instructions)]


def product_of(instruction):
    """The registers that an HGMMA holds while it is in flight, or None for any other instruction."""
    if not instruction.family.endswith("GMMA") or instruction.unguarded_text == _EMPTY_COMMIT:
        return None
    match = _PRODUCT.fullmatch(instruction.unguarded_text)
    if not match:
        raise UnknownSassError(f"{instruction} has an unknown shape")
    accumulator = frozenset(int(match["d"]) + i for i in range(int(match["width"]) // 2))
    a = frozenset(int(match["a"]) + i for i in range(4)) if match["a"] else frozenset()
    if instruction.writes != accumulator or not a <= instruction.reads <= a | accumulator:
        raise UnknownSassError(f"the chart gives {instruction} other registers than its shape does")
    return Product(accumulator, a)


def _groups_left_running(instruction):
    """How many of the latest groups a wait leaves in flight, or None if the instruction is not sure to wait."""
    if instruction.family != "WARPGROUP" or instruction.opcode == "WARPGROUP.ARRIVE":
        return None
    match = _WAIT.fullmatch(instruction.unguarded_text)
    if not match:
        raise UnknownSassError(f"{instruction} is an unknown kind of wait")
    return None if instruction.guarded else int(match[1], 16)


def _commits(instruction):
    """Whether the instruction is sure to close a group."""
    return instruction.family == "HGMMA" and instruction.operands.endswith("gsb0") and not instruction.guarded


def _reachable_in_flight(start, instructions, successors, waits):
    """The instructions that may run while the HGMMA at `start` is in flight, along any path."""
    max_closed = 1 + max((wait for wait in waits if wait is not None), default=0)  # No wait tells higher counts apart.
    # A state is an instruction about to run, and the number of groups closed so far, from the HGMMA's own on.
    pending, seen = [(index, int(_commits(instructions[start]))) for index in successors[start]], set()
    while pending:
        index, closed = state = pending.pop()
        if index == len(instructions):
            raise UnknownSassError("a path runs past the last instruction")
        if state in seen or (waits[index] is not None and closed > waits[index]):
            continue
        seen.add(state)
        closed = min(closed + _commits(instructions[index]), max_closed)
        pending += [(following, closed) for following in successors[index]]
    return sorted({index for index, _ in seen})


def _violations(instruction, own_product, held):
    reads, writes = instruction.reads, instruction.writes
    if own_product and own_product.accumulator == held.accumulator:  # Products into one accumulator queue up.
        reads, writes = own_product.a, writes - held.accumulator
    if reads & held.accumulator:
        yield "reads the accumulator"
    if writes & held.accumulator:
        yield "writes the accumulator"
    if writes & held.a:
        yield "writes an A register"


def hazards(listing):
    """Every pair of an instruction and an HGMMA in flight whose registers it misuses."""
    instructions, labels = parse(listing)
    successors = successors_in(instructions, labels)
    products = [product_of(instruction) for instruction in instructions]
    waits = [_groups_left_running(instruction) for instruction in instructions]
    if not any(products):
        raise UnknownSassError("the kernel has no HGMMA")
    return [
        Hazard(instructions[index], violation, instructions[start])
        for start, held in enumerate(products)
        if held
        for index in _reachable_in_flight(start, instructions, successors, waits)
        for violation in _violations(instructions[index], products[index], held)
    ]

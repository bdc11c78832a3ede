"""Parses one entry of a PTX module into numbered registers, constants and instructions."""

import dataclasses
import math
import re
import struct
from typing import NamedTuple

from support.ptx_simulator.errors import SimulatorError

# The first registers of every kernel, in the order of `Special` in executor/program.h. `_` discards a result.
SPECIAL_REGISTERS = [
    "_",
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%lanemask_lt", "%lanemask_le", "%lanemask_gt", "%lanemask_ge", "%dynamic_smem_size"),
    "%clock_hi",
]
RESERVED_SHARED_BYTES = 1024  # The driver keeps the first KiB of a block's shared memory.
CONSTANT_WINDOW = 4 << 56  # Generic addresses of module-level tables; see `Space` in executor/program.h.

_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|\.(?:loc|file)\s[^\n]*|\.pragma\s+"[^"]*"\s*;', re.DOTALL)
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|(?:@(!?)([%\w$]+)\s+)?([.\w:]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_NAME = re.compile(r"[^\s,|{}]+")
_DISPLACED = re.compile(r"\s*([^\s+,-]+)\s*(?:\+?\s*(-?\s*\w+))?\s*(?:,(.*))?", re.DOTALL)
_VARIABLE = re.compile(
    r"(?:\.align\s+(?P<align>\d+)\s+)?\.[a-z]+(?P<bits>\d+)\s+(?:\.ptr\s*(?:\.\w+\s*)?\.align\s+\d+\s+)?"
    r"(?P<name>[\w$%]+)\s*(?P<extents>(?:\[\d*\])*)\s*(?:=(?P<values>[^;]*))?"
)
_MODULE_VARIABLE = re.compile(r"^\s*(?:\.(?:extern|visible|weak)\s+)?\.(shared|global|const)\s+([^;]*);", re.MULTILINE)
_NO_DESTINATION = re.compile(r"bra|brx|nanosleep|bar(?!.*\.red)|setmaxnreg|.*wait_group")


class Operand(NamedTuple):
    """A register, a vector of them, or an address and its coordinates. Constant i is the register ~i."""

    registers: list[int]
    displacement: int = 0
    negated: bool = False


class Instruction(NamedTuple):
    line: int
    text: str
    opcode: str
    guard: Operand | None
    operands: list[Operand]
    writes: bool  # Whether the first operand is a destination.


@dataclasses.dataclass
class Kernel:
    name: str
    target: str
    directives: dict[str, list[int]]  # .maxntid and its like.
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    labels: set[int] = dataclasses.field(default_factory=set)  # Indices of the instructions that carry one.
    registers: int = len(SPECIAL_REGISTERS)
    predicates: set[int] = dataclasses.field(default_factory=set)
    constants: dict[int, int] = dataclasses.field(default_factory=dict)  # Value to index.
    tables: bytearray = dataclasses.field(default_factory=bytearray)  # Module-level .const and .global variables.
    sizes: dict[str, int] = dataclasses.field(
        default_factory=lambda: {"param": 0, "local": 0, "shared": RESERVED_SHARED_BYTES}
    )
    parameter_alignment: int = 1
    parameters: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # The offset and size of each.


def _literal(text, opcode=""):
    text = text.replace(" ", "").removesuffix("U")
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    if "." in text:
        return int.from_bytes(struct.pack("<d" if opcode.endswith("f64") else "<f", float(text)), "little")
    return int(text, 8 if re.fullmatch(r"-?0\d+", text) else 0)


def round_up(value, multiple):
    return -(-value // multiple) * multiple


class _Parser:
    """A scope is a tuple of dictionaries, innermost first, from a name to the registers that it stands for."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.module = {name: [index] for index, name in enumerate(SPECIAL_REGISTERS)}
        self.module["WARP_SZ"] = [self.constant(32)]
        self.dynamic_shared = []

    def constant(self, value):
        constants = self.kernel.constants
        return ~constants.setdefault(value % 2**64, len(constants))

    def declare_variable(self, space, text, names):
        kernel, variable = self.kernel, _VARIABLE.fullmatch(text.strip())
        if not variable:
            raise SimulatorError(f"{kernel.name}: cannot parse the .{space} variable `{text.strip()}`")
        width = int(variable["bits"]) // 8
        alignment = int(variable["align"] or width)
        size = width * math.prod(int(extent) for extent in re.findall(r"\d+", variable["extents"]))
        if space == "shared" and variable["extents"] == "[]":
            self.dynamic_shared.append((variable["name"], alignment))
        elif space in kernel.sizes:
            address = round_up(kernel.sizes[space], alignment)
            kernel.sizes[space] = address + size
            names[variable["name"]] = [self.constant(address)]
            if space == "param":
                kernel.parameters.append((address, size))
                kernel.parameter_alignment = max(kernel.parameter_alignment, alignment)
        else:
            kernel.tables += bytes(-len(kernel.tables) % alignment)
            names[variable["name"]] = [self.constant(CONSTANT_WINDOW + len(kernel.tables))]
            values = [_literal(value) % 256**width for value in _NAME.findall(variable["values"] or "")]
            kernel.tables += b"".join(value.to_bytes(width, "little") for value in values).ljust(size, b"\0")

    def declare_registers(self, text, names):
        first = self.kernel.registers
        for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", re.sub(r"\.\w+", "", text)):
            for each in [f"{name}{index}" for index in range(int(count))] if count else [name]:
                names[each] = [self.kernel.registers]
                self.kernel.registers += 1
        if ".pred" in text:
            self.kernel.predicates.update(range(first, self.kernel.registers))

    def place_dynamic_shared(self):
        sizes = self.kernel.sizes
        sizes["shared"] = round_up(sizes["shared"], max((align for _, align in self.dynamic_shared), default=1))
        self.module.update({name: [self.constant(sizes["shared"])] for name, _ in self.dynamic_shared})

    def resolve(self, name, scope, opcode):
        for names in scope:
            if name in names:
                return names[name]
        return [self.constant(_literal(name, opcode))]

    def resolve_all(self, text, scope, opcode):
        return [register for name in _NAME.findall(text) for register in self.resolve(name, scope, opcode)]

    def operand(self, text, scope, opcode):
        if text[0] == "[":
            base, displacement, coordinates = _DISPLACED.fullmatch(text[1:-1]).groups("")
            return Operand(self.resolve_all(f"{base},{coordinates}", scope, opcode), _literal(displacement or "0"))
        if text[0] == "{" or "|" in text:
            return Operand(self.resolve_all(text, scope, opcode))
        return Operand(self.resolve(text.strip("! \t\n"), scope, opcode), 0, text[0] == "!")

    def statements(self, text, position):
        """Declares the body's names, and returns its instructions as text: a label may follow its first use."""
        scope, statements, branch_tables = (self.module,), [], []
        line, counted, label = 1, 0, None
        while match := _STATEMENT.match(text, position):
            position = match.end()
            brace, new_label, negated, guard, opcode, rest = match.groups()
            if brace:
                scope = ({}, *scope) if brace == "{" else scope[1:]
                if len(scope) == 1:
                    for name, targets, where in branch_tables:
                        where[0][name] = self.resolve_all(targets, where, "")
                    return statements
            elif new_label:
                label = new_label
                scope[0][label] = [self.constant(len(statements))]
                self.kernel.labels.add(len(statements))
            elif opcode.startswith(".reg"):
                self.declare_registers(f"{opcode} {rest}", scope[0])
            elif opcode in (".local", ".shared"):
                self.declare_variable(opcode[1:], rest, scope[0])
            elif opcode == ".branchtargets":
                branch_tables.append((label, rest, scope))
            else:
                line += text.count("\n", counted, match.start(5))
                counted = match.start(5)
                statements.append((line, match[0], negated, guard, opcode, rest, scope))
        raise SimulatorError(f"{self.kernel.name}: cannot parse the PTX from `{text[position:].strip()[:80]}`")

    def instruction(self, line, text, negated, guard, opcode, rest, scope):
        try:
            operands = [self.operand(operand, scope, opcode) for operand in _OPERAND.findall(rest)]
            guard = guard and Operand(self.resolve(guard, scope, opcode), 0, bool(negated))
        except (ValueError, AttributeError):
            raise SimulatorError(
                f"{self.kernel.name}: line {line} `{' '.join(text.split())}`: an operand is undeclared or not modelled"
            ) from None
        writes = bool(operands) and rest[0] != "[" and not _NO_DESTINATION.match(opcode)
        return Instruction(line, text, opcode, guard, operands, writes)


def initial_bytes(ptx, name):
    """What a module-level variable holds when the module is loaded, or None if there is none of that name."""
    for variable in _MODULE_VARIABLE.finditer(_COMMENT.sub("", ptx)):
        if _VARIABLE.fullmatch(variable[2].strip())["name"] == name:
            parser = _Parser(Kernel(name, "", {}))
            parser.declare_variable(variable[1], variable[2], {})
            return parser.kernel.tables
    return None


def parse(ptx, entry):
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx)
    header = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)([^{{]*)", text)
    if not header:
        entries = re.findall(r"\.entry\s+([\w$]+)", text)
        raise SimulatorError(f"the PTX has no entry named {entry!r}; it has {entries}")
    directives = {
        name: [int(value) for value in re.findall(r"\d+", values)]
        for name, values in re.findall(r"\.(\w+)([\d\s,]*)", header[2])
    }
    kernel = Kernel(entry, re.search(r"\.target\s+(\w+)", text)[1], directives)
    parser = _Parser(kernel)
    for variable in _MODULE_VARIABLE.finditer(text, 0, header.start()):
        inside_a_function = text.count("{", 0, variable.start()) > text.count("}", 0, variable.start())
        if not inside_a_function:
            parser.declare_variable(variable[1], variable[2], parser.module)
    for parameter in re.findall(r"\.param\s+([^,]*)", header[1]):
        parser.declare_variable("param", parameter, parser.module)
    statements = parser.statements(text, header.end())
    parser.place_dynamic_shared()
    kernel.instructions = [parser.instruction(*statement) for statement in statements]
    return kernel

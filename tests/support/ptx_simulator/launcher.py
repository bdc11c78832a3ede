"""Checks a launch as the driver would, runs it in the executor, and reports what it counted."""

import collections
import ctypes
import dataclasses
import math
import re
from typing import NamedTuple

import numpy as np

from support.ptx_simulator import program as programs
from support.ptx_simulator import ptx as parser
from support.ptx_simulator.build import executor
from support.ptx_simulator.errors import SimulatorError

_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
_REGISTER_FILE = 65536


class BankConflicts(NamedTuple):
    opcode: str
    executions: int
    excess_wavefronts: int  # Summed over the executions; 0 where the line is free of conflicts.


@dataclasses.dataclass(frozen=True)
class Report:
    """Counts over the whole grid.

    Attributes:
        instructions: Whole opcode to the warp instructions executed. A wgmma counts once for each of its four warps.
        bank_conflicts: PTX line number to its counts, for every executed line whose lanes address shared memory.
        unordered_additions: Floating-point atomic additions to global memory that nothing orders after an earlier one
            to the same element. With none, no schedule can change a sum.
        added_bytes, added_sectors: What threads add to floats in global memory, and how many 32-byte sectors each warp
            instruction touches for that.
        copied_bytes: What `cp.async` reads from global memory.
    """

    instructions: collections.Counter[str]
    bank_conflicts: dict[int, BankConflicts]
    unordered_additions: int
    added_bytes: int
    added_sectors: int
    copied_bytes: int


class _Request(ctypes.Structure):
    """`Request` in executor/machine.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("words", "regions", "counters")),
        *((name, ctypes.c_char_p) for name in ("opcodes", "parameters", "tables")),
        *((name, ctypes.c_uint64 * 3) for name in ("grid", "block")),
        *((name, ctypes.c_uint64) for name in ("region_count", "parameter_bytes", "table_bytes", "local_bytes")),
        *((name, ctypes.c_uint64) for name in ("shared_start", "shared_end", "dynamic_bytes", "registers")),
        *((name, ctypes.c_uint64) for name in ("seed", "resident_blocks", "shuffles_blocks", "truncates_sums")),
        *((name, ctypes.c_uint64) for name in ("unordered_additions", "added_bytes", "added_sectors", "copied_bytes")),
    )


def _entry_registers(directives):
    """The registers of a thread at entry, as ptxas derives them for a kernel with setmaxnreg; 0 if it cannot."""
    if "maxnreg" in directives:
        return directives["maxnreg"][0]
    if bound := directives.get("maxntid") or directives.get("reqntid"):
        threads = parser.round_up(math.prod(bound), 128) * directives.get("minnctapersm", [1])[0]
        return min(_REGISTER_FILE // threads // 8 * 8, 256)
    return 0


def _refusals(kernel, grid, block, shared_bytes, parameters, registers):
    """Yields each reason for which the driver would refuse the launch."""
    threads, directives = math.prod(block), kernel.directives
    if not all(1 <= extent <= most for extent, most in zip(grid, (2**31 - 1, 65535, 65535), strict=True)):
        yield f"grid {grid} is outside (1, 1, 1) to (2**31 - 1, 65535, 65535)"
    if threads > 1024 or not all(1 <= extent <= most for extent, most in zip(block, (1024, 1024, 64), strict=True)):
        yield f"block {block} is empty, or exceeds 1024 threads or (1024, 1024, 64)"
    if threads > math.prod(directives.get("maxntid", block)):
        yield f"block {block} exceeds .maxntid {directives['maxntid']}"
    if [*directives.get("reqntid", block), 1, 1][:3] != list(block):
        yield f"block {block} differs from .reqntid {directives['reqntid']}"
    if math.prod(directives.get("reqnctapercluster", [1])) > 1:
        yield "clusters are not modelled"
    if registers and parser.round_up(registers, 8) * parser.round_up(threads, 32) > _REGISTER_FILE:
        yield f"{threads} threads of {registers} registers exceed the {_REGISTER_FILE} of a multiprocessor"
    shared = kernel.sizes["shared"] - parser.RESERVED_SHARED_BYTES + shared_bytes
    limit = 1024 * _SHARED_KIB[int(re.search(r"\d+", kernel.target)[0])]
    if shared_bytes < 0 or shared > limit:
        yield f"{shared} bytes of shared memory are outside the 0 to {limit} of {kernel.target}"
    size = kernel.sizes["param"]
    if not size <= len(parameters) <= parser.round_up(size, kernel.parameter_alignment):
        yield f"the kernel takes {size} bytes of parameters, and got {len(parameters)}"


def _regions(memory):
    for index, array in enumerate(memory):
        if not (array.flags.c_contiguous or array.flags.f_contiguous):
            raise SimulatorError(f"memory[{index}] is not contiguous; pass the array that it is a view of")
    return np.array([(array.ctypes.data, array.nbytes, array.flags.writeable) for array in memory], np.uint64)


def _report(program, counters, request):
    executions, shared_executions, excess = counters.T
    totals = np.bincount(program.opcode_indices, executions, len(program.opcodes))
    conflicts = {}
    for index in np.flatnonzero(shared_executions):
        line = int(program.lines[index])  # Inline assembly can put several instructions on one.
        opcode, count, wavefronts = conflicts.get(line, (program.opcodes[program.opcode_indices[index]], 0, 0))
        conflicts[line] = BankConflicts(opcode, count + int(shared_executions[index]), wavefronts + int(excess[index]))
    counts = {opcode: int(total) for opcode, total in zip(program.opcodes, totals, strict=True) if total}
    totals = request.unordered_additions, request.added_bytes, request.added_sectors, request.copied_bytes
    return Report(collections.Counter(counts), conflicts, *totals)


def launch(ptx, entry, *, grid, block, shared_bytes, parameters, memory, seed=0, registers=None, truncates_sums=False):
    """Runs one kernel to its end, and returns a `Report`.

    Args:
        ptx: The module's text.
        entry: The kernel's name.
        grid: Blocks along x, y and z.
        block: Threads along x, y and z.
        shared_bytes: Dynamic shared memory.
        parameters: The parameter space, laid out with PTX's alignment rules.
        memory: The NumPy arrays that make up global memory. Device addresses are their host addresses.
        seed: Picks the schedule. Blocks start in index order under an even seed, and in any under an odd one.
            From one to four are resident at once: 1 + seed // 2 % 4.
        registers: A thread's registers at entry, as ptxas reports them. By default the launch bounds give them.
        truncates_sums: Whether matrix products truncate as tensor cores do. That is several times slower.

    Raises:
        SimulatorError: The launch or the kernel is faulty. The message says where.
    """
    program = programs.load(ptx, entry)
    kernel = program.kernel
    if refusals := list(_refusals(kernel, grid, block, shared_bytes, parameters, registers)):
        raise SimulatorError(f"{entry}: {'; '.join(refusals)}")
    regions = _regions(memory)
    counters = np.zeros((len(program.lines), 3), np.int64)
    request = _Request(
        words=program.words.ctypes.data,
        regions=regions.ctypes.data,
        counters=counters.ctypes.data,
        opcodes=" ".join(program.opcodes).encode(),
        parameters=bytes(parameters),
        tables=bytes(kernel.tables),
        grid=tuple(grid),
        block=tuple(block),
        region_count=len(regions),
        parameter_bytes=kernel.sizes["param"],
        table_bytes=len(kernel.tables),
        local_bytes=kernel.sizes["local"],
        shared_start=parser.RESERVED_SHARED_BYTES,
        shared_end=kernel.sizes["shared"] + shared_bytes,
        dynamic_bytes=shared_bytes,
        registers=parser.round_up(registers or _entry_registers(kernel.directives), 8),
        truncates_sums=truncates_sums,
        seed=seed,
        resident_blocks=1 + seed // 2 % 4,
        shuffles_blocks=seed % 2,
    )
    run = executor().simulator_run
    run.restype = ctypes.c_char_p
    if fault := run(ctypes.byref(request)):
        message = re.sub(r"<@(\d+)>", lambda mark: program.locate(int(mark[1])), fault.decode())
        raise SimulatorError(f"{entry}: {message}")
    return _report(program, counters, request)

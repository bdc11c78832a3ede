"""The programs of a CPU pass, as the instructions that csrc/cpu/program.h describes, and their operands."""

import itertools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import mod_operands
from jax_attn._extension import native
from jax_attn._mods.options import MaskMod, Mod, ScoreMod
from jax_attn._mods.program import derivatives, lowering
from jax_attn._mods.program.ir import Program, Step
from jax_attn._problem import Arrays, Operand, Problem
from jax_attn._problem.scores import BIAS, SCALES, SLOPES, SoftCap
from jax_attn._problem.storage import Ragged

_TYPES = {"float": 0, "int": 1, "bool": 1, "uint": 2}


class PassPrograms:
    """The programs that one pass runs, and their arguments. The kernels call the nth operand `operand_n`."""

    def __init__(self, problem: Problem, wrt: tuple[Operand, ...] = ()) -> None:
        """`wrt` has the operands that a backward pass differentiates with respect to."""
        config, self._problem = problem.config, problem
        # By the kernels' name for it: each program, and the tiles that its last results are stored in.
        self._programs = {
            mod.name: (lowering.forward(mod.program), ("score",) * isinstance(mod, ScoreMod))
            for mod in config.find_all(Mod)
        }
        directions, mod = [each.primals for each in config.directions], config.find(ScoreMod)
        self.has_scale = bool(directions) and SCALES in itertools.chain(wrt, *directions)  # Programs then apply it.
        if mod and wrt and not directions:
            self._programs["change_gradients"] = (lowering.backward(mod.program, _names(wrt)), ("gradient",))
        elif directions and (mod or self.has_scale or config.find(SoftCap)):
            self._add_tangents(derivatives.score_program(config, self.has_scale), wrt)

        programs = [program for program, _ in self._programs.values()]
        self._operands = list(dict.fromkeys(name for program in programs for name in program.reads()))
        learned = dict.fromkeys(name for program in programs for name in program.accumulated_operands())
        self.learned = tuple(config.operands_by_name[name] for name in learned)  # Programs sum their gradients.

    def _add_tangents(self, score: Program, wrt: tuple[Operand, ...]) -> None:
        config = self._problem.config

        def leaves(operands: tuple[Operand, ...], *inputs: str) -> tuple[str, ...]:
            """The names of `operands`, and of these program `inputs` if the score depends on any of them."""
            return _names(operands) + inputs * derivatives.score_depends_on(config, operands)

        directions = tuple(
            leaves(each.primals, "product", "t1_product", *["addend"] * bool({BIAS, SLOPES} & {*each.primals}))
            for each in config.directions
        )
        results, backward = ("t1_score", "t2_score", "t2_t1_score")[: 2 ** len(directions) - 1], {}
        if wrt:
            (direction,), wrt_leaves = config.directions, leaves(wrt, "product", "addend")
            program = derivatives.gradient_tangents(score, directions[0], wrt_leaves, direction.is_inner)
            backward["change_gradients"] = (program, ("d_product", "t1_d_product", "t1_d_addend"))
            if not direction.is_inner:
                score = derivatives.use_primals_of_rules(score, frozenset(wrt_leaves))
        self._programs |= {"change_tangents": (derivatives.tangents(score, directions), results), **backward}

    def argument(self, operand: Operand) -> str:
        return f"operand_{self._operands.index(operand.name)}"

    def inputs(self, arrays: Arrays) -> dict[str, Array]:
        """Returns every input buffer of the pass, by the kernels' name for it."""
        problem = self._problem
        hoisted = {operand for mod in problem.config.find_all(Mod) for operand in mod.operands}
        inputs = {x.name: array for x, array in arrays.items() if x.primal not in hoisted and x.tangent_of != SCALES}
        numbers = {name: number for number, name in enumerate(self._operands)}
        inputs |= {name: _assemble(program, numbers, stored) for name, (program, stored) in self._programs.items()}
        operands = mod_operands.operands(problem, (each for each, _ in self._programs.values()), arrays)
        inputs |= {self.argument(operand): x for operand, x in operands.items()}
        firsts = mod_operands.first_entries(problem, arrays)
        inputs |= {f"{self.argument(operand)}_firsts": x for operand, x in firsts.items() if operand in operands}
        if problem.config.find(MaskMod):
            inputs["mask_mod_tiles"] = tiles = mod_operands.coverage(problem, arrays, (native.cpu.TILE,) * 2)
            if problem.config.find(Ragged):
                first_tiles = mod_operands.first_tiles(problem, arrays, native.cpu.TILE)
                inputs["mask_mod_tiles_firsts"] = first_tiles * tiles.shape[-1]
        return inputs


def _names(operands: Sequence[Operand]) -> tuple[str, ...]:
    return tuple(operand.name for operand in operands)


def _immediate(step: Step, operands: Mapping[str, int]) -> int:
    """An instruction's immediate: a literal's bits, an input tile's number, or an operand's number."""
    if step.operation == "literal":
        value = step.value
        return int(np.float32(value).view(np.int32) if step.type == "float" else np.int64(value).astype(np.int32))
    if step.operation == "score":
        return native.cpu.TILES.index(step.detail)
    return operands[step.detail] if step.detail else 0


def _assemble(program: Program, operands: Mapping[str, int], stored: Sequence[str] = ()) -> Array:
    """Returns int32 [1, 1, instructions, 7]. The program's last results are written to the tiles named in `stored`.

    Registers are reused once their values are dead, so that they take little of the cache.
    """
    steps, opcode = program.steps, native.cpu.OPERATIONS.index
    last_use = {each: number for number, step in enumerate(steps) for each in (number, *step.inputs)}
    last_use |= dict.fromkeys(program.results[-max(len(stored), 1) :], len(steps))
    registers: list[int] = []
    instructions = []
    for number, step in enumerate(steps):
        live = {register for each, register in enumerate(registers) if last_use[each] >= number}
        registers.append(next(register for register in itertools.count() if register not in live))
        source = steps[step.inputs[0]].type if step.inputs else step.type
        operation = f"to_{step.type}" if step.operation == "convert" else step.operation
        inputs = [*(registers[each] for each in step.inputs), 0, 0, 0][:3]
        instructions.append([opcode(operation), _TYPES[source], registers[-1], *inputs, _immediate(step, operands)])
    for tile, result in zip(reversed(stored), reversed(program.results), strict=False):
        instructions.append([opcode("store"), 0, 0, registers[result], 0, 0, native.cpu.TILES.index(tile)])
    instructions.append([opcode("result"), 0, 0, registers[program.results[-1]], 0, 0, 0])
    return jnp.asarray(np.array([[instructions]], np.int32))

"""The programs of a CPU pass, as the instructions that csrc/cpu/program.h describes, and their operands."""

import itertools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import functions, ragged_functions
from jax_attn._extension import native
from jax_attn._mods.options import Function, MaskMod, ScoreMod
from jax_attn._mods.program import derivatives, lowering
from jax_attn._mods.program.steps import Program, Step
from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.problem import Problem
from jax_attn._problem.scores import BIAS, SCALES, SLOPES, SoftCap
from jax_attn._problem.storage import Ragged

_TYPES = {"float": 0, "int": 1, "bool": 1, "uint": 2}


class Programs:
    """The arguments of one pass. The kernels call the nth operand of any of its programs `operand_n`."""

    def __init__(self, problem: Problem, wrt: tuple[Operand, ...] = ()) -> None:
        """A backward pass says which operands it differentiates with respect to."""
        config, self._problem = problem.config, problem
        self._programs = {
            function.name: (lowering.forward(function.program), ("score",) * isinstance(function, ScoreMod))
            for function in config.find_all(Function)
        }
        moving = [each.primals for each in config.directions]
        self.has_scale = bool(moving) and SCALES in itertools.chain(wrt, *moving)
        function = config.find(ScoreMod)
        if function and wrt and not moving:
            self._programs["change_gradients"] = (lowering.backward(function.program, _names(wrt)), ("gradient",))
        elif moving and (function or self.has_scale or config.find(SoftCap)):
            self._add_derivatives(derivatives.of_score_changes(config, self.has_scale), moving, wrt)

        self._operands = list(dict.fromkeys(name for each, _ in self._programs.values() for name in each.reads()))
        learned = dict.fromkeys(name for each, _ in self._programs.values() for name in each.additions())
        self.learned = tuple(config.operands_by_name[name] for name in learned)

    def _add_derivatives(self, changes: Program, moving: list[tuple[Operand, ...]], wrt: tuple[Operand, ...]) -> None:
        config = self._problem.config

        def with_scores(names: tuple[Operand, ...], *scores: str) -> tuple[str, ...]:
            return _names(names) + scores * derivatives.moves_score(config, names)

        inputs = tuple(
            with_scores(names, "product", "t1_product", *["addend"] * (BIAS in names or SLOPES in names))
            for names in moving
        )
        results = ("t1_score", "t2_score", "t2_t1_score")[: 2 ** len(moving) - 1]
        of_gradients = {}
        if wrt:
            (direction,) = config.directions
            wanted = with_scores(wrt, "product", "addend")
            program = derivatives.gradient_tangents(changes, inputs[0], wanted, direction.is_inner)
            of_gradients["change_gradients"] = (program, ("d_product", "t1_d_product", "t1_d_addend"))
            if not direction.is_inner:
                changes = derivatives.with_primals_of_rules(changes, frozenset(wanted))
        self._programs |= {"change_tangents": (derivatives.tangents(changes, inputs), results), **of_gradients}

    def argument(self, operand: Operand) -> str:
        return f"operand_{self._operands.index(operand.name)}"

    def inputs(self, arrays: Arrays) -> dict[str, Array]:
        """All of the pass's, from its own `arrays`."""
        problem = self._problem
        of_functions = {operand for function in problem.config.find_all(Function) for operand in function.operands}
        inputs = {
            name.name: x
            for name, x in arrays.items()
            if name.primal not in of_functions and (name == SCALES or name.primal != SCALES)
        }
        numbers = {name: number for number, name in enumerate(self._operands)}
        inputs |= {name: assembled(program, numbers, stored) for name, (program, stored) in self._programs.items()}
        operands = functions.operands(problem, (each for each, _ in self._programs.values()), arrays)
        inputs |= {self.argument(name): x for name, x in operands.items()}
        firsts = ragged_functions.first_entries(problem, arrays)
        inputs |= {f"{self.argument(name)}_firsts": x for name, x in firsts.items() if name in operands}
        if problem.config.find(MaskMod):
            inputs["mask_mod_tiles"] = tiles = functions.coverage(problem, arrays, (native.cpu.TILE,) * 2)
            if problem.config.find(Ragged):
                first_tiles = ragged_functions.first_tiles(problem, arrays, native.cpu.TILE)
                inputs["mask_mod_tiles_firsts"] = first_tiles * tiles.shape[-1]
        return inputs


def _names(operands: Sequence[Operand]) -> tuple[str, ...]:
    return tuple(operand.name for operand in operands)


def _detail(step: Step, operands: Mapping[str, int]) -> int:
    """A literal's bits, a tile's number, or an operand's."""
    if step.operation == "literal":
        value = step.value
        return int(np.float32(value).view(np.int32) if step.kind == "float" else np.int64(value).astype(np.int32))
    if step.operation == "score":
        return native.cpu.TILES.index(step.detail or "score")
    return operands[step.detail] if step.detail else 0


def assembled(program: Program, operands: Mapping[str, int], stored: Sequence[str] = ()) -> Array:
    """int32 [1, 1, instructions, 7]. Its last results are `stored` in these tiles.

    A register is used again once its value is not needed, so few fill the cache.
    """
    steps, number_of = program.steps, native.cpu.OPERATIONS.index
    last_use = {each: number for number, step in enumerate(steps) for each in (number, *step.inputs)}
    last_use |= dict.fromkeys(program.results[-max(len(stored), 1) :], len(steps))
    registers: list[int] = []
    instructions = []
    for number, step in enumerate(steps):
        taken = {register for each, register in enumerate(registers) if last_use[each] >= number}
        registers.append(next(register for register in itertools.count() if register not in taken))
        source = steps[step.inputs[0]].kind if step.inputs else step.kind
        operation = f"to_{step.kind}" if step.operation == "convert" else step.operation
        inputs = [*(registers[each] for each in step.inputs), 0, 0, 0][:3]
        instructions.append([number_of(operation), _TYPES[source], registers[-1], *inputs, _detail(step, operands)])
    for tile, result in zip(reversed(stored), reversed(program.results), strict=False):
        instructions.append([number_of("store"), 0, 0, registers[result], 0, 0, native.cpu.TILES.index(tile)])
    instructions.append([number_of("result"), 0, 0, registers[program.results[-1]], 0, 0, 0])
    return jnp.asarray(np.array([[instructions]], np.int32))

"""Users' functions as C++ for attention/function.cuh, and their operands as a kernel's parameters."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import functions, ragged_functions
from jax_attn._backends.cuda.parameters import Absent, Buffer, Parameter, Strided
from jax_attn._backends.cuda.tiles import Tiles, round_up
from jax_attn._mods.options import Function, MaskMod
from jax_attn._mods.program import lowering
from jax_attn._mods.program.steps import ADDITIONS, READS, Program, Step
from jax_attn._problem.operands import QUERY, Arrays
from jax_attn._problem.problem import Problem
from jax_attn._problem.storage import Ragged

_TYPES = {"float": "float", "int": "int", "uint": "unsigned", "bool": "bool"}
_OPERATORS = {"and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}

BINS = 33  # As in attention/learned_sums.cuh.
_SPREAD_OVER, _MOST_COPIES = 2**18, 1024  # A gradient is copied until it has about so many words.

# A thread loads each element of a vector by itself. Beyond these numbers of operands, the kernel's parameters outgrow
# their 32 KiB, and the kernel for learned gradients takes many minutes to compile.
_MOST_OPERANDS, _MOST_LEARNED_OPERANDS = 512, 64


def refusals(problem: Problem, is_derivative: bool = False) -> list[str]:
    operands = [operand for function in problem.config.find_all(Function) for operand in function.operands]
    count = sum(operand.has_gradient for operand in operands) if is_derivative else len(operands)
    most, what = (_MOST_LEARNED_OPERANDS, "floats") if is_derivative else (_MOST_OPERANDS, "values")
    return [f"for this pass, functions may read up to {most} {what} for a score, and these read {count}"] * (
        count > most
    )


def source(problem: Problem) -> str:
    """The call's functions."""
    text = []
    for function in problem.config.find_all(Function):
        is_mask = isinstance(function, MaskMod)
        head = (
            "bool mask_mod(const Parameters& p, At<P> at)"
            if is_mask
            else "Changed score_mod(const Parameters& p, At<P> at, float score)"
        )
        text += [
            '#include "attention/function.cuh"',
            "template <class P>",
            f"DEVICE {head} {{",
            *_body(problem, _program_of(function), "  "),
            "}",
        ]
    return "\n".join(text)


def gradient_source(problem: Problem, program: Program) -> str:
    """What sm80/function_gradient.cu calls for each tile, from a backward program."""
    text = ['#include "attention/learned_sums.cuh"', "template <class P>"]
    text.append("DEVICE void add_score_mod_gradients(const Parameters& p, LearnedSums<P>& sums) {")
    for step in (step for step in program.steps if step.operation in ADDITIONS):
        returns = "Addition" if len(step.inputs) > 1 else "float"
        text.append(
            f"  sums.{step.operation}(p.d_{step.detail}, [&](At<P> at, float score, float gradient) -> {returns} {{"
        )
        text += [*_body(problem, program.of(step.inputs), "    "), "  });"]
    return "\n".join([*text, "}"])


def tangent_source(problem: Problem, program: Program) -> str:
    """What attention/score_tangent.cuh calls for each score."""
    head = "DEVICE float score_mod_tangent(const Parameters& p, At<P> at, float score, float t1_score) {"
    return "\n".join(["template <class P>", head, *_body(problem, program, "  "), "}"])


def _program_of(function: Function) -> Program:
    return (lowering.forward if isinstance(function, MaskMod) else lowering.with_slope)(function.program)


def _body(problem: Problem, program: Program, indent: str) -> Iterator[str]:
    for number, step in enumerate(program.steps):
        yield f"{indent}const {_TYPES[step.kind]} v{number} = {_expression(problem, step)};"
    results = ", ".join(f"v{each}" for each in program.results)
    yield f"{indent}return {{{results}}};" if len(program.results) > 1 else f"{indent}return {results};"


def _expression(problem: Problem, step: Step) -> str:
    operation, inputs = step.operation, [f"v{each}" for each in step.inputs]
    if operation == "literal":
        if step.kind != "float":
            return str(int(step.value))
        with np.errstate(over="ignore"):
            return f"__uint_as_float({np.float32(step.value).view(np.uint32):#x}) /* {step.value:.9g} */"
    if operation in READS:
        is_per_head = (
            problem.shapes[problem.config.operands_by_name[step.detail]].shape[problem.shapes[QUERY].ndim - 3] > 1
        )
        operand = f"p.{step.detail}"
        if ragged_functions.is_shared(problem, operation):
            operand = f"at.own_part({operand}, {operand}_firsts)"
        return f"at.template {operation}<{str(is_per_head).lower()}>({', '.join([operand, *inputs])})"
    if operation in _OPERATORS:
        return f" {_OPERATORS[operation]} ".join(inputs)
    if operation == "select":
        return "{} ? {} : {}".format(*inputs)
    if operation == "convert":
        return inputs[0] if step.kind == "float" else f"op::to_{step.kind}({inputs[0]})"
    return f"op::{operation}({', '.join(inputs)})" if inputs else step.detail or operation


def padding(problem: Problem, tiles: Tiles) -> functions.Padding:
    """Up to whole tiles. Packed heads may leave one more query in a tile's last rows."""
    if problem.config.find(Ragged):  # An example's tiles may begin anywhere.
        return tiles.positions + 1, tiles.keys
    queries, keys = problem.query_length, problem.key_length
    return round_up(queries, tiles.positions) + 1 - queries, round_up(keys, tiles.keys) - keys


def parameters(
    problem: Problem, arrays: Arrays, tiles: Tiles, add: Callable[[Array], Buffer], *more: Program
) -> dict[str, Parameter]:
    """The operands of the call's functions, and of `more` programs. `add` makes an input of an array."""
    programs = [*map(_program_of, problem.config.find_all(Function)), *more]
    operands = functions.operands(problem, programs, arrays, padding(problem, tiles))
    found: dict[str, Parameter] = {name.name: _rows(problem, tiles, add(x), x.shape) for name, x in operands.items()}
    firsts = ragged_functions.first_entries(problem, arrays)
    found |= {f"{name.name}_firsts": add(x) for name, x in firsts.items() if name in operands}
    found["mask_mod_first_tiles"] = Absent(np.int32)
    if problem.config.find(Ragged) and problem.config.find(MaskMod):
        found["mask_mod_first_tiles"] = add(ragged_functions.first_tiles(problem, arrays, tiles.positions))
    return found


def coverage(problem: Problem, arrays: Arrays, tiles: Tiles) -> Array:
    """As `summaries.coverage` has it for a dense mask."""
    codes = functions.coverage(problem, arrays, (tiles.positions, tiles.keys))
    heads = min(tiles.packed_heads, codes.shape[1])
    return jax.lax.reduce_or(codes.reshape(len(codes), -1, heads, *codes.shape[2:]), (2,))


def sums_for(problem: Problem, tiles: Tiles, operand: Strided, add: Callable[..., Buffer]) -> Strided:
    """Zeros for the gradient of an operand, as attention/learned_sums.cuh has them. `add` makes an output."""
    assert isinstance(operand.data, Buffer)
    shape, bins = operand.data.shape, BINS if problem.config.reproducible else 1
    copies = 1 << max(min(_SPREAD_OVER // (math.prod(shape) * bins), _MOST_COPIES), 1).bit_length() - 1
    buffer = add((*shape, bins, copies, 1 + problem.config.reproducible), np.uint32, zeroed=True)
    return _rows(problem, tiles, buffer, shape, copies=copies, per_entry=bins * copies)


def total_of(sums: Array) -> Array:
    """[B, N, entries] from what `sums_for` gave."""
    if sums.shape[-1] == 1:
        return sums.view(np.float32).sum(axis=(3, 4, 5))
    # With the low word taken as signed, a small negative sum does not cancel.
    low, high = (sums[..., word].view(np.int32) for word in (0, 1))
    by_bin = ((high + (low < 0).astype(np.int32)).astype(np.float32) * 2.0**32 + low.astype(np.float32)).sum(axis=-1)
    halves = np.exp2(4 * np.arange(BINS - 1) - 75).astype(np.float32)[None, None, None]  # A unit may be below float32.
    return jnp.where(
        by_bin[..., -1] == 0, (jax.lax.optimization_barrier(by_bin[..., :-1] * halves) * halves).sum(axis=-1), jnp.nan
    )


def _rows(
    problem: Problem, tiles: Tiles, data: Buffer | Absent, shape: tuple[int, ...], per_entry: int = 1, **more: Any
) -> Strided:
    examples, heads, entries = shape
    return Strided(
        data,
        batch=heads * entries * per_entry * (examples > 1),
        head=entries * per_entry * (heads > 1),
        last=entries - 1,
        main_diagonal=problem.query_length + padding(problem, tiles)[0] - 1,
        **more,
    )

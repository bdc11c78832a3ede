"""Compiles a `score_mod` or `mask_mod` to C++ for attention/mod_interface.cuh, and makes parameters of its operands."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import mod_operands
from jax_attn._backends.cuda import fixed_point
from jax_attn._backends.cuda.parameters import Arguments, Buffer, NullPointer, Strided
from jax_attn._backends.cuda.plan import Plan
from jax_attn._backends.cuda.tiles import Tiles, round_up
from jax_attn._mods.options import MaskMod, Mod
from jax_attn._mods.program import lowering
from jax_attn._mods.program.ir import ACCUMULATIONS, READS, Program, Step
from jax_attn._problem import Arrays, Problem
from jax_attn._problem.operands import QUERY
from jax_attn._problem.storage import Ragged

_TYPES = {"float": "float", "int": "int", "uint": "unsigned", "bool": "bool"}
_OPERATORS = {"and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_CONTEXT = "ModContext<Coords> context"
_MASK_MOD = f"bool mask_mod(const Parameters& p, {_CONTEXT})"
_SCORE_MOD = f"ScoreWithDerivative score_mod(const Parameters& p, {_CONTEXT}, float score)"
_SCORE_MOD_TANGENT = f"float score_mod_tangent(const Parameters& p, {_CONTEXT}, float score, float t1_score)"

_BINS = 33  # As in attention/mod_gradients.cuh.
_TARGET_WORDS, _MAX_COPIES = 2**18, 1024  # A small gradient gets copies, to spread its atomics over this many words.

# A thread loads each element of a vector by itself. Beyond these numbers of operands, the kernel's parameters outgrow
# their 32 KiB, and the kernel for learned gradients takes many minutes to compile.
_MAX_OPERANDS, _MAX_LEARNED_OPERANDS = 512, 64


def refusals(problem: Problem, is_derivative: bool = False) -> list[str]:
    operands = [operand for function in problem.config.find_all(Mod) for operand in function.operands]
    count = sum(operand.has_gradient for operand in operands) if is_derivative else len(operands)
    most, what = (_MAX_LEARNED_OPERANDS, "floats") if is_derivative else (_MAX_OPERANDS, "values")
    reason = f"for this pass, functions may read up to {most} {what} for a score, and these read {count}"
    return [reason] if count > most else []


def source(problem: Problem) -> str:
    """The C++ functions `score_mod` and `mask_mod`, for those that the call has."""
    text = []
    for function in problem.config.find_all(Mod):
        signature = _MASK_MOD if isinstance(function, MaskMod) else _SCORE_MOD
        text += ['#include "attention/mod_interface.cuh"', _define(problem, signature, _lower(function))]
    return "\n".join(text)


def gradient_source(problem: Problem, program: Program) -> str:
    """The C++ function that sm80/function_gradient.cu calls for each tile, from a backward program."""
    text = ['#include "attention/mod_gradients.cuh"', "template <class Coords>"]
    text.append("DEVICE void add_score_mod_gradients(const Parameters& p, ModGradientReducer<Coords>& reducer) {")
    for step in (step for step in program.steps if step.operation in ACCUMULATIONS):
        returns = "TableGradientTerm" if len(step.inputs) > 1 else "float"
        term = f"[&]({_CONTEXT}, float score, float gradient) -> {returns}"
        text.append(f"  reducer.{step.operation}(p.d_{step.detail}, {term} {{")
        text += [*_statements(problem, program.extract(step.inputs), "    "), "  });"]
    return "\n".join([*text, "}"])


def tangent_source(problem: Problem, program: Program) -> str:
    """The C++ function that attention/score_tangent.cuh calls for each score."""
    return _define(problem, _SCORE_MOD_TANGENT, program)


def _define(problem: Problem, signature: str, program: Program) -> str:
    return "\n".join(["template <class Coords>", f"DEVICE {signature} {{", *_statements(problem, program, "  "), "}"])


def _lower(function: Mod) -> Program:
    return (lowering.forward if isinstance(function, MaskMod) else lowering.with_slope)(function.program)


def _statements(problem: Problem, program: Program, indent: str) -> Iterator[str]:
    for number, step in enumerate(program.steps):
        yield f"{indent}const {_TYPES[step.type]} v{number} = {_expression(problem, step)};"
    results = ", ".join(f"v{each}" for each in program.results)
    yield f"{indent}return {{{results}}};" if len(program.results) > 1 else f"{indent}return {results};"


def _expression(problem: Problem, step: Step) -> str:
    operation, inputs = step.operation, [f"v{each}" for each in step.inputs]
    if operation == "literal":
        if step.type != "float":
            return str(int(step.value))
        with np.errstate(over="ignore"):
            return f"__uint_as_float({np.float32(step.value).view(np.uint32):#x}) /* {step.value:.9g} */"
    if operation in READS:
        shape = problem.shapes[problem.config.operands_by_name[step.detail]].shape
        operand, is_per_head = f"p.{step.detail}", shape[problem.shapes[QUERY].ndim - 3] > 1
        if mod_operands.shares_one_row(problem, operation):
            operand = f"context.ragged_slice({operand}, {operand}_starts)"
        return f"context.template {operation}<{str(is_per_head).lower()}>({', '.join([operand, *inputs])})"
    if operation in _OPERATORS:
        return f" {_OPERATORS[operation]} ".join(inputs)
    if operation == "select":
        return "{} ? {} : {}".format(*inputs)
    if operation == "convert":
        return inputs[0] if step.type == "float" else f"op::to_{step.type}({inputs[0]})"
    return f"op::{operation}({', '.join(inputs)})" if inputs else step.detail


def padding(problem: Problem, tiles: Tiles) -> mod_operands.Padding:
    """How many queries and keys pad the operands to whole tiles. With pack-GQA, a tile may read one more query."""
    if problem.config.find(Ragged):  # An example's tiles may begin anywhere.
        return tiles.positions + 1, tiles.keys
    queries, keys = problem.query_length, problem.key_length
    return round_up(queries, tiles.positions) + 1 - queries, round_up(keys, tiles.keys) - keys


def parameters(problem: Problem, arrays: Arrays, tiles: Tiles, plan: Plan, *derived: Program) -> Arguments:
    """The operands that the call's mods read, and those that the derivative programs `derived` read."""
    programs = [*map(_lower, problem.config.find_all(Mod)), *derived]
    operands = mod_operands.operands(problem, programs, arrays, padding(problem, tiles))
    found: Arguments = {each.name: _strided(problem, tiles, plan.input(x), x.shape) for each, x in operands.items()}
    starts = mod_operands.first_entries(problem, arrays)
    found |= {f"{each.name}_starts": plan.input(x) for each, x in starts.items() if each in operands}
    found["mask_mod_first_tiles"] = NullPointer(np.int32)
    if problem.config.find(Ragged) and problem.config.find(MaskMod):
        found["mask_mod_first_tiles"] = plan.input(mod_operands.first_tiles(problem, arrays, tiles.positions))
    return found


def coverage(problem: Problem, arrays: Arrays, tiles: Tiles) -> Array:
    """Classifies each tile under the `mask_mod`, in the format of `mask_summaries.coverage`."""
    codes = mod_operands.coverage(problem, arrays, (tiles.positions, tiles.keys))
    heads = min(tiles.packed_heads, codes.shape[1])
    return jax.lax.reduce_or(codes.reshape(len(codes), -1, heads, *codes.shape[2:]), (2,))


def gradient_accumulator(problem: Problem, tiles: Tiles, operand: Strided, plan: Plan) -> Strided:
    """A zeroed accumulator for an operand's gradient, laid out as attention/mod_gradients.cuh describes."""
    assert isinstance(operand.data, Buffer)
    shape, bins = operand.data.shape, _BINS if problem.config.reproducible else 1
    copies = 1 << max(min(_TARGET_WORDS // (math.prod(shape) * bins), _MAX_COPIES), 1).bit_length() - 1
    buffer = plan.output((*shape, bins, copies, 1 + problem.config.reproducible), np.uint32, zeroed=True)
    return _strided(problem, tiles, buffer, shape, copies=copies, per_entry=bins * copies)


def reduce_accumulator(sums: Array) -> Array:
    """Reduces a `gradient_accumulator` over its copies and bins, to the gradient as [B, N, entries]."""
    if sums.shape[-1] == 1:
        return sums.view(np.float32).sum(axis=(3, 4, 5))
    by_bin = fixed_point.to_float(sums).sum(axis=-1)
    # Bin i counts units of 2**(8i - 150). That may underflow float32, so it is applied as two equal factors.
    root = np.exp2(4 * np.arange(_BINS - 1) - 75).astype(np.float32)[None, None, None]
    total = (jax.lax.optimization_barrier(by_bin[..., :-1] * root) * root).sum(axis=-1)
    return jnp.where(by_bin[..., -1] == 0, total, jnp.nan)


def _strided(
    problem: Problem, tiles: Tiles, data: Buffer, shape: tuple[int, ...], per_entry: int = 1, **more: int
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

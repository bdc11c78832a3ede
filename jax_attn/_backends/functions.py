"""What the kernels of both platforms get for a user's function, beside its program."""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._backends import ragged_functions
from jax_attn._mods.options import Function, MaskMod, ScoreMod
from jax_attn._mods.program.steps import Program
from jax_attn._problem.operands import Arrays, Operand
from jax_attn._problem.problem import Problem
from jax_attn._problem.storage import Ragged

Padding = tuple[int, int]  # So many queries and keys beyond the call's, which kernels may then read.


def operands(problem: Problem, programs: Iterable[Program], arrays: Arrays, padding: Padding = (0, 0)) -> Arrays:
    """Those that one of the `programs` reads, as [B or 1, N or 1, entries]."""
    by_name = problem.config.operands_by_name
    names = [by_name[name] for program in programs for name in program.reads()]
    return {name: _laid_out(problem, arrays, padding, name, arrays[name]) for name in names}


def _laid_out(problem: Problem, arrays: Arrays, padding: Padding, name: Operand, x: Array) -> Array:
    """An operand or its tangent. Diagonals are cut to the call's own: its last query and first key read the first."""
    primal, x = name.primal, problem.for_each_example(name, x)
    function = next((each for each in problem.config.find_all(Function) if primal in each.operands), None)
    if function is None:
        return x[:, None, None]  # A traced scale.
    if ragged_functions.is_shared(problem, read := function.reads()[primal]):
        x = ragged_functions.in_one_row(problem, name, arrays[name])
    elif read == "per_diagonal":
        first = arrays[function.origin][0] - (problem.query_length - 1)
        x = lax.dynamic_slice_in_dim(x, first, problem.query_length + problem.key_length - 1, axis=2)
    x = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    ends = {"per_query": (0, padding[0]), "per_key": (0, padding[1]), "per_diagonal": padding}.get(read, (0, 0))
    return jnp.pad(x, ((0, 0), (0, 0), ends))


def gradients(
    problem: Problem, arrays: Arrays, wrt: tuple[Operand, ...], sums: Arrays, padding: Padding = (0, 0)
) -> Arrays:
    """The gradients of `score_mod`'s operands in `wrt`. `sums` has the nonzero ones, laid out as by `operands`."""

    def one(name: Operand) -> Array:
        if name not in sums:
            return jnp.zeros_like(arrays[name])
        own = problem.for_each_example(name, arrays[name])
        return jax.vjp(lambda x: _laid_out(problem, arrays, padding, name, x), own)[1](sums[name])[0]

    names = (name for function in problem.config.find_all(ScoreMod) for name in function.reads())
    return {name.gradient: one(name) for name in (*names, *sums) if name in wrt}


def coverage(problem: Problem, arrays: Arrays, tile: tuple[int, int]) -> Array:
    """uint8 [B or 1, N or 1, query tiles, key tiles] for `mask_mod`: 1 where it may be True, plus 2 where False.

    A ragged call has one example, whose tiles of queries are those of `ragged_functions.first_tiles`.
    """
    (mask,) = problem.config.find_all(MaskMod)
    config, lengths = (
        problem.config.filter_options(lambda option: option is mask),
        (problem.query_length, problem.key_length),
    )
    counts = [(length + step - 1) // step for length, step in zip(lengths, tile, strict=True)]

    def in_whole_tiles(name: Operand) -> Array:
        axes = name.axes
        x = problem.for_each_example(name, arrays[name])
        if name == mask.origin:
            return x[:1]
        if axes[-1] not in "ts":
            return x
        side = "ts".index(axes[-1])
        return x.take(jnp.arange(counts[side] * tile[side], dtype=np.int32), axis=2, mode="clip")

    own = {operand: in_whole_tiles(operand) for operand in mask.operands}
    if is_ragged := problem.config.find(Ragged):
        own, counts[0] = ragged_functions.tiles_as_examples(problem, arrays, own, tile[0]), 1
    first_queries, first_keys = (
        step * jnp.arange(count, dtype=np.int32) for count, step in zip(counts, tile, strict=True)
    )
    # XLA would fold a constant mask's tiles while it compiles, which takes it a thousand times as long.
    own = lax.optimization_barrier(own)
    always, ever = mask.span(config.grid(arrays | own, first_queries, first_keys, tile))
    codes = ever.astype(np.uint8) + 2 * (~always).astype(np.uint8)
    examples = ragged_functions.count_tiles(problem, tile[0]) if is_ragged else 1
    codes = jnp.broadcast_to(codes, jnp.broadcast_shapes(codes.shape, (examples, 1, *counts)))
    return codes.swapaxes(0, 2) if is_ragged else codes

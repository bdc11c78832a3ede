"""What CPU and CUDA kernels get for a `score_mod` or `mask_mod`: its operands, and a mask's coverage of the tiles.

In a ragged (varlen) call, the examples share the "per_query" and "per_diagonal" operands, and the coverage. Kernels
then get one row of each for all examples, and the offset of each example's first entry in it.
"""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._mods.options import MaskMod, Mod, ScoreMod
from jax_attn._mods.program.ir import Program
from jax_attn._problem import Arrays, Operand, Problem
from jax_attn._problem.masks import QUERY_LENGTHS
from jax_attn._problem.operands import QUERY
from jax_attn._problem.storage import QUERY_STARTS, Ragged, owners_of

Padding = tuple[int, int]  # How many queries and keys beyond the call's a kernel may read.


def operands(problem: Problem, programs: Iterable[Program], arrays: Arrays, padding: Padding = (0, 0)) -> Arrays:
    """Returns the operands that any of the `programs` reads, as [B or 1, N or 1, entries]."""
    read = [problem.config.operands_by_name[name] for program in programs for name in program.reads()]
    return {operand: _to_kernel_layout(problem, arrays, padding, operand, arrays[operand]) for operand in read}


def _to_kernel_layout(problem: Problem, arrays: Arrays, padding: Padding, operand: Operand, x: Array) -> Array:
    """Takes an operand or a tangent. Diagonals are cut so that the call's last query and first key read entry 0."""
    x = problem.for_each_example(operand, x)
    mod = next((each for each in problem.config.find_all(Mod) if operand.primal in each.operands), None)
    if mod is None:
        return x[:, None, None]  # A traced scale.
    if shares_one_row(problem, read := mod.reads()[operand.primal]):
        x = _to_one_row(problem, operand, arrays[operand])
    elif read == "per_diagonal":
        first = arrays[mod.origin][0] - (problem.query_length - 1)
        x = lax.dynamic_slice_in_dim(x, first, problem.query_length + problem.key_length - 1, axis=2)
    x = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    ends = {"per_query": (0, padding[0]), "per_key": (0, padding[1]), "per_diagonal": padding}.get(read, (0, 0))
    return jnp.pad(x, ((0, 0), (0, 0), ends))


def gradients(
    problem: Problem, arrays: Arrays, wrt: tuple[Operand, ...], sums: Arrays, padding: Padding = (0, 0)
) -> Arrays:
    """Returns the gradients of `score_mod`'s operands in `wrt`. `sums` has the nonzero ones, in the kernels' layout."""

    def gradient(operand: Operand) -> Array:
        if operand not in sums:
            return jnp.zeros_like(arrays[operand])
        primal = problem.for_each_example(operand, arrays[operand])
        return jax.vjp(lambda x: _to_kernel_layout(problem, arrays, padding, operand, x), primal)[1](sums[operand])[0]

    read = (operand for mod in problem.config.find_all(ScoreMod) for operand in mod.reads())
    return {operand.gradient: gradient(operand) for operand in (*read, *sums) if operand in wrt}


def coverage(problem: Problem, arrays: Arrays, tile: tuple[int, int]) -> Array:
    """uint8 [B or 1, N or 1, query tiles, key tiles]: bit 0 if `mask_mod` may be True in a tile, bit 1 if False.

    A ragged call has one example here, whose query tiles are the list that `first_tiles` describes.
    """
    (mask,), lengths = problem.config.find_all(MaskMod), (problem.query_length, problem.key_length)
    counts = [(length + step - 1) // step for length, step in zip(lengths, tile, strict=True)]

    def pad_to_tiles(operand: Operand) -> Array:
        x = problem.for_each_example(operand, arrays[operand])
        if (side := "ts".find(operand.axes[-1])) >= 0:
            return x.take(jnp.arange(counts[side] * tile[side], dtype=np.int32), axis=2, mode="clip")
        return x[:1] if operand == mask.origin else x

    padded, examples = {operand: pad_to_tiles(operand) for operand in mask.operands}, 1
    if is_ragged := problem.config.find(Ragged):
        examples = math.prod(problem.batch_shape(QUERY)) * problem.query_length // tile[0] + problem.batch
        padded, counts[0] = _tiles_as_examples(problem, arrays, padded, tile[0], examples), 1
    first_queries, first_keys = (step * jnp.arange(n, dtype=np.int32) for n, step in zip(counts, tile, strict=True))
    # XLA would fold a constant mask's tiles while it compiles, which takes it a thousand times as long.
    arrays, config = arrays | lax.optimization_barrier(padded), problem.config.filter_options(lambda x: x is mask)
    always, ever = mask.span(config.grid(arrays, first_queries, first_keys, tile))
    codes = ever.astype(np.uint8) + 2 * (~always).astype(np.uint8)
    codes = jnp.broadcast_to(codes, jnp.broadcast_shapes(codes.shape, (examples, 1, *counts)))
    return codes.swapaxes(0, 2) if is_ragged else codes


def shares_one_row(problem: Problem, read: str) -> bool:
    """Whether the examples share one row of the operands that the IR operation `read` reads."""
    return read in ("per_query", "per_diagonal") and problem.config.find(Ragged) is not None


def _to_one_row(problem: Problem, operand: Operand, x: Array) -> Array:
    """Returns [1, N or 1, entries]. Under `vmap`, the entries of the mapped calls lie end to end."""
    shape = x.shape[1:]
    x = jnp.broadcast_to(x.reshape(*problem.batch_shape(operand), *shape), (*problem.batch_shape(QUERY), *shape))
    return jnp.moveaxis(x, -2, 0).reshape(1, shape[0], -1)


def first_entries(problem: Problem, arrays: Arrays) -> Arrays:
    """int32 [B] for each operand in a shared row: what a kernel adds to the index that a dense call would read."""
    offsets = {}
    for mod in problem.config.find_all(Mod):
        for operand, read in mod.reads().items():
            if shares_one_row(problem, read):
                first = arrays[QUERY_STARTS] if read == "per_query" else arrays[mod.origin] - (problem.query_length - 1)
                offsets[operand] = problem.examples_of(QUERY) * arrays[operand].shape[-1] + first
    return offsets


def first_tiles(problem: Problem, arrays: Arrays, tile: int) -> Array:
    """int32 [B]: where each ragged example's query tiles begin, in a list with room for every partial last tile."""
    starts = problem.examples_of(QUERY) * problem.query_length + arrays[QUERY_STARTS]
    return starts // tile + jnp.arange(problem.batch, dtype=np.int32)


def _tiles_as_examples(problem: Problem, arrays: Arrays, per_example: Arrays, tile: int, count: int) -> Arrays:
    """Returns `mask_mod`'s operands for a call in which each of that list's `count` tiles is an example of its own.

    `per_example` supplies the operands that are not in a shared row, with one example or all.
    """
    (mask,), firsts = problem.config.find_all(MaskMod), first_tiles(problem, arrays, tile)
    owners = owners_of(firsts, count)
    first_queries = (jnp.arange(owners.size, dtype=np.int32) - firsts[owners]) * tile
    # A sequence's last query stands in for those beyond it, which would only make its last tile look mixed.
    queries = first_queries[:, None] + jnp.arange(tile, dtype=np.int32)[None]
    queries = jnp.minimum(queries, arrays[QUERY_LENGTHS][owners, None] - 1)

    per_tile = {operand: x if x.shape[0] == 1 else x[owners] for operand, x in per_example.items()}
    entries = first_entries(problem, arrays)
    for operand, read in mask.reads().items():
        if read == "per_query":
            row = _to_one_row(problem, operand, arrays[operand])[0]
            per_tile[operand] = row.take(entries[operand][owners, None] + queries, axis=1, mode="clip").swapaxes(0, 1)
        elif read == "per_diagonal":
            per_tile[operand] = _to_one_row(problem, operand, arrays[operand])
            per_tile[mask.origin] = entries[operand][owners] + (problem.query_length - 1) - first_queries
    return per_tile

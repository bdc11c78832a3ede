"""The operands of users' functions in a ragged call, as the kernels of both platforms get them.

The examples share what a function has for each query and each diagonal, and the classes of a mask's tiles. Kernels get
one row of each for all examples, with each example's first entry in it.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.options import Function, MaskMod
from jax_attn._problem.masks import QUERY_LENGTHS
from jax_attn._problem.operands import QUERY, Arrays, Operand
from jax_attn._problem.problem import Problem
from jax_attn._problem.storage import QUERY_STARTS, Ragged, owners_of


def is_shared(problem: Problem, read: str) -> bool:
    """Whether the examples share one row of the operands that are `read` in this way."""
    return read in ("per_query", "per_diagonal") and problem.config.find(Ragged) is not None


def in_one_row(problem: Problem, name: Operand, x: Array) -> Array:
    """[1, N or 1, entries]. Under `vmap`, the entries of the mapped calls lie end to end."""
    own = x.shape[1:]
    x = jnp.broadcast_to(x.reshape(*problem.batch_shape(name), *own), (*problem.batch_shape(QUERY), *own))
    return jnp.moveaxis(x, -2, 0).reshape(1, own[0], -1)


def first_entries(problem: Problem, arrays: Arrays) -> Arrays:
    """int32 [B] for each shared operand: what a kernel adds to the index that it would read in a dense call."""
    found = {}
    for function in problem.config.find_all(Function):
        for name, read in function.reads().items():
            if is_shared(problem, read):
                is_diagonal = read == "per_diagonal"
                own = arrays[function.origin] - (problem.query_length - 1) if is_diagonal else arrays[QUERY_STARTS]
                found[name] = problem.examples_of(QUERY) * arrays[name].shape[-1] + own
    return found


def first_tiles(problem: Problem, arrays: Arrays, tile: int) -> Array:
    """int32 [B]: where each example's tiles of queries begin, in a list that leaves room for each one's last."""
    starts = problem.examples_of(QUERY) * problem.query_length + arrays[QUERY_STARTS]
    return starts // tile + jnp.arange(problem.batch, dtype=np.int32)


def count_tiles(problem: Problem, tile: int) -> int:
    """The length of that list."""
    return math.prod(problem.batch_shape(QUERY)) * problem.query_length // tile + problem.batch


def tiles_as_examples(problem: Problem, arrays: Arrays, of_examples: Arrays, tile: int) -> Arrays:
    """The operands of `mask_mod` for a call in which each tile of that list is an example, with `tile` queries.

    `of_examples` has those that are not shared, with one example or all.
    """
    (mask,), firsts = problem.config.find_all(MaskMod), first_tiles(problem, arrays, tile)
    owners = owners_of(firsts, count_tiles(problem, tile))
    first_queries = (jnp.arange(owners.size, dtype=np.int32) - firsts[owners]) * tile
    # A sequence's last query stands in for those beyond it, which would only make its last tile look mixed.
    queries = first_queries[:, None] + jnp.arange(tile, dtype=np.int32)[None]
    queries = jnp.minimum(queries, arrays[QUERY_LENGTHS][owners, None] - 1)

    found = {name: x if x.shape[0] == 1 else x[owners] for name, x in of_examples.items()}
    entries = first_entries(problem, arrays)
    for name, read in mask.reads().items():
        if read == "per_query":
            row = in_one_row(problem, name, arrays[name])[0]
            found[name] = row.take(entries[name][owners, None] + queries, axis=1, mode="clip").swapaxes(0, 1)
        elif read == "per_diagonal":
            found[name] = in_one_row(problem, name, arrays[name])
            found[mask.origin] = entries[name][owners] + (problem.query_length - 1) - first_queries
    return found

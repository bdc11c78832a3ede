"""How the `Storage` options reach a forward kernel: as `Options::Storage`, and as what rows.cuh and stored.cuh read."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.cuda.binding import Carrier
from jax_attn._backends.cuda.parameters import Absent, Parameter, Strided
from jax_attn._backends.cuda.tiles import Tiles, lists_jobs, shortest_split
from jax_attn._problem.masks import KEY_LENGTHS, QUERY_LENGTHS, Left
from jax_attn._problem.operands import KEY, QUERY, VALUE, Arrays, Operand
from jax_attn._problem.problem import Problem
from jax_attn._problem.storage import (
    LAYER_INDICES,
    PAGE_TABLE,
    QUERY_STARTS,
    SCALES_OF,
    STORED_DTYPES,
    KeyScales,
    Latent,
    Layers,
    Pages,
    Ragged,
    Storage,
    ValueScales,
    owners_of,
)


def refusals(problem: Problem) -> list[str]:
    if not problem.config.find(Storage):
        return []
    reasons = ["they read no float64 cache"] * any(problem.shapes[x].dtype not in STORED_DTYPES for x in (KEY, VALUE))
    if problem.head_dim % 8 or problem.value_dim % 8:
        reasons.append("they read a cache in place only if its head dims are multiples of 8")
    for operand, scales in SCALES_OF.items():
        if scales in problem.shapes and problem.batch_shape(scales) != problem.batch_shape(operand):
            reasons.append(f"`vmap` must map the {operand.name}s and their scales alike")
    return reasons


def flags(problem: Problem) -> dict[str, Any]:
    config = problem.config
    found = {kind.__name__: config.find(kind) is not None for kind in (Layers, KeyScales, ValueScales, Latent, Ragged)}
    return found | {"page_size": pages.size if (pages := config.find(Pages)) else 0, "lists_jobs": lists_jobs(problem)}


def array(problem: Problem, name: Operand, x: Array | None, inputs: Carrier) -> Strided:
    """Keys, values or their scales, in place. An axis of size 1 is shared."""
    if x is None:
        return Strided(Absent(np.float32), batch=0, row=0, head=0, layer=0)
    axes = problem.config.axes_of(name).replace("p", "s")
    strides = {axis: math.prod(x.shape[at + 1 :]) * (x.shape[at] > 1) for at, axis in enumerate(axes)}
    x = problem.as_pages(name, x) if name in (KEY, VALUE) else x
    return Strided(inputs.input(x), batch=strides["b"], row=strides["s"], head=strides["k"], layer=strides.get("l", 0))


def parameters(problem: Problem, arrays: Arrays, tiles: Tiles, inputs: Carrier) -> dict[str, Parameter]:
    """All but the keys and the values. Where a page is not in the pool, the caller has cut its length."""
    config, small = problem.config, {}
    if config.find(Layers):
        small["layers"] = arrays[LAYER_INDICES].clip(0, len(arrays[KEY]) - 1)
    if config.find(Ragged):
        small |= {"query_starts": arrays[QUERY_STARTS], "query_examples": problem.examples_of(QUERY)}
    if lists_jobs(problem):
        small |= _jobs(problem, arrays, tiles)
    names = ("layers", "query_starts", "query_examples", "job_ends", "example_splits", "row_splits")
    return {
        **{name: inputs.small(small[name]) if name in small else Absent(np.int32) for name in names},
        **{each.name: array(problem, each, arrays.get(each), inputs) for each in SCALES_OF.values()},
        "page_table": inputs.input(arrays[PAGE_TABLE]) if config.find(Pages) else Absent(np.int32),
    }


def most_jobs(problem: Problem, tiles: Tiles) -> int:
    """For each set of packed heads: as many as `_jobs` can list."""
    per_query = tiles.query_tiles(problem)
    if problem.config.find(Ragged):  # Each example may leave a tile nearly empty.
        sequences = problem.batch_shape()[-1]
        query_tiles = problem.batch // sequences * min(per_query + sequences - 1, problem.query_length)
    else:
        query_tiles = problem.batch * per_query
    return min(query_tiles * tiles.splits, query_tiles + tiles.splits)


def _jobs(problem: Problem, arrays: Arrays, tiles: Tiles) -> dict[str, Array]:
    """`tiles.splits` jobs are shared out by the lengths, and each tile has one in any case, also to write its zeros."""
    rows = (
        arrays[QUERY_LENGTHS]
        if problem.config.find(Ragged)
        else jnp.full(problem.batch, problem.query_length, np.int32)
    )
    query_tiles = (rows + (tiles.positions - 1)) // tiles.positions
    window = min((problem.config.find(Left) or Left()).side + tiles.positions, problem.key_length)
    keys = jnp.minimum(arrays[KEY_LENGTHS], window).astype(np.float32)
    share = (query_tiles.astype(np.float32) * keys).sum() / tiles.splits
    splits = jnp.ceil(keys / jnp.maximum(share, shortest_split(tiles.queries))).astype(np.int32).clip(1, tiles.splits)

    row_splits = _of_each_row(problem, arrays, splits)
    return {"job_ends": jnp.cumsum(query_tiles * splits), "example_splits": splits, "row_splits": row_splits}


def _of_each_row(problem: Problem, arrays: Arrays, splits: Array) -> Array:
    """For the merge: the splits of each row of the results, and 0 for one that no example has."""
    if not problem.config.find(Ragged):
        return jnp.repeat(splits, problem.query_length)
    starts = problem.examples_of(QUERY) * problem.query_length + arrays[QUERY_STARTS]
    owners = owners_of(starts, math.prod(problem.batch_shape(QUERY)) * problem.query_length)
    row = jnp.arange(owners.size, dtype=np.int32) - starts[owners]
    return jnp.where((row >= 0) & (row < arrays[QUERY_LENGTHS][owners]), splits[owners], 0)

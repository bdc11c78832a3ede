"""The constants and parameters by which the forward kernel reads a paged, quantised, stacked or ragged KV cache."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.cuda.heuristics import shortest_split, uses_varlen_schedule, varlen_shares
from jax_attn._backends.cuda.parameters import Arguments, Buffer, NullPointer, SmallArray, Strided, TensorMap
from jax_attn._backends.cuda.plan import Plan
from jax_attn._backends.cuda.tiles import Tiles
from jax_attn._problem import Arrays, Operand, Problem, storage
from jax_attn._problem.masks import KEY_LENGTHS, QUERY_LENGTHS, Left
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.storage import Latent, Layers, Pages, Ragged, Storage


def refusals(problem: Problem) -> list[str]:
    if not problem.config.find(Storage):
        return []
    is_readable = all(problem.shapes[x].dtype in storage.STORED_DTYPES for x in (KEY, VALUE))
    reasons = [] if is_readable else ["they read no float64 cache"]
    if problem.head_dim % 8 or problem.value_dim % 8:
        reasons.append("they read a cache in place only if its head dims are multiples of 8")
    for operand, scales in storage.SCALES_OF.items():
        if scales in problem.shapes and problem.batch_shape(scales) != problem.batch_shape(operand):
            reasons.append(f"`vmap` must map the {operand.name}s and their scales alike")
    return reasons


def flags(problem: Problem) -> dict[str, object]:
    """The members of the kernel's `Options::Storage`."""
    kinds, pages = (Layers, storage.KeyScales, storage.ValueScales, Latent, Ragged), problem.config.find(Pages)
    found: dict[str, object] = {kind.__name__: problem.config.find(kind) is not None for kind in kinds}
    return found | {"page_size": pages.size if pages else 0, "varlen_schedule": uses_varlen_schedule(problem)}


def strided(problem: Problem, operand: Operand, x: Array | None, plan: Plan) -> Strided:
    """The cache's keys, values or scales as a parameter, without a copy. An axis of size 1 is broadcast."""
    if x is None:
        return Strided(NullPointer(np.float32), batch=0, row=0, head=0, layer=0)
    axes = problem.config.axes_of(operand).replace("p", "s")
    strides = {axis: math.prod(x.shape[at + 1 :]) * (x.shape[at] > 1) for at, axis in enumerate(axes)}
    x = problem.as_pages(operand, x) if operand in (KEY, VALUE) else x
    return Strided(plan.input(x), batch=strides["b"], row=strides["s"], head=strides["k"], layer=strides.get("l", 0))


def tensor_map(
    problem: Problem, operand: Operand, shape: tuple[int, ...], tensor: Strided, rows: int, columns: int
) -> TensorMap:
    """How TMA reads the cache's keys or values, in boxes of `rows` slots and one panel of a tile of `columns`."""
    assert isinstance(tensor.data, Buffer)
    axes, itemsize = problem.config.axes_of(operand).replace("p", "s"), tensor.data.dtype.itemsize
    order = [axes.index(axis) for axis in "skbl" if axis in axes]  # As in ptx/tma.cuh.
    swizzle = math.gcd(128, columns * itemsize)
    return TensorMap(
        tensor.data,
        dims=(problem.head_dim if operand == KEY else problem.value_dim, *(shape[at] for at in order)),
        strides=[math.prod(shape[at + 1 :]) * itemsize for at in order],
        box=(swizzle // itemsize, rows, *[1] * (len(order) - 1)),
        swizzle=swizzle,
    )


def parameters(problem: Problem, arrays: Arrays, tiles: Tiles, plan: Plan) -> Arguments:
    """The cache's parameters other than keys and values. The caller has cut any length that reaches an invalid page."""
    config, small = problem.config, {}
    if config.find(Layers):
        small["layers"] = arrays[storage.LAYER_INDICES].clip(0, len(arrays[KEY]) - 1)
    if config.find(Ragged):
        small |= {"query_starts": arrays[storage.QUERY_STARTS], "query_examples": problem.examples_of(QUERY)}
    if uses_varlen_schedule(problem):
        small |= _varlen_schedule(problem, arrays, tiles)
    names = ("layers", "query_starts", "query_examples", "work_tile_ends", "example_splits", "row_splits")
    return {
        **{name: SmallArray(small[name]) if name in small else NullPointer(np.int32) for name in names},
        **{each.name: strided(problem, each, arrays.get(each), plan) for each in storage.SCALES_OF.values()},
        "page_table": plan.input(arrays[storage.PAGE_TABLE]) if config.find(Pages) else NullPointer(np.int32),
    }


def max_work_tiles(problem: Problem, tiles: Tiles) -> int:
    """An upper bound on the work tiles of `_varlen_schedule`, for each set of packed heads. It sizes the grid."""
    per_example = tiles.query_tiles(problem)
    if problem.config.find(Ragged):  # Each example may leave a tile nearly empty.
        sequences = problem.batch_shape()[-1]
        query_tiles = problem.batch // sequences * min(per_example + sequences - 1, problem.query_length)
    else:
        query_tiles = problem.batch * per_example
    return min(query_tiles * tiles.splits, query_tiles + varlen_shares(problem, tiles))


def _varlen_schedule(problem: Problem, arrays: Arrays, tiles: Tiles) -> dict[str, Array]:
    """Splits each sequence by its length, up to `tiles.splits` ways. Every query tile has work, if only for zeros."""
    is_ragged = problem.config.find(Ragged)
    rows = arrays[QUERY_LENGTHS] if is_ragged else jnp.full(problem.batch, problem.query_length, np.int32)
    query_tiles = (rows + (tiles.positions - 1)) // tiles.positions
    window = min((problem.config.find(Left) or Left()).side + tiles.positions, problem.key_length)
    keys = jnp.minimum(arrays[KEY_LENGTHS], window).astype(np.float32)
    fair_share = (query_tiles.astype(np.float32) * keys).sum() / varlen_shares(problem, tiles)
    keys_per_split = jnp.maximum(fair_share, shortest_split(tiles.queries))
    splits = jnp.ceil(keys / keys_per_split).astype(np.int32).clip(1, tiles.splits)
    row_splits = _splits_per_row(problem, arrays, splits)
    return {"work_tile_ends": jnp.cumsum(query_tiles * splits), "example_splits": splits, "row_splits": row_splits}


def _splits_per_row(problem: Problem, arrays: Arrays, splits: Array) -> Array:
    """The number of splits to merge for each row of the results, which is 0 for a row of no sequence."""
    if not problem.config.find(Ragged):
        return jnp.repeat(splits, problem.query_length)
    starts = problem.examples_of(QUERY) * problem.query_length + arrays[storage.QUERY_STARTS]
    owners = storage.owners_of(starts, math.prod(problem.batch_shape(QUERY)) * problem.query_length)
    row = jnp.arange(owners.size, dtype=np.int32) - starts[owners]
    return jnp.where((row >= 0) & (row < arrays[QUERY_LENGTHS][owners]), splits[owners], 0)

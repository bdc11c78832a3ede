"""The definition of the `Storage` options in plain JAX: one example at a time becomes a call that has none."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._problem import Arrays, Operand, Problem, blocks
from jax_attn._problem.masks import LEFT_SIDES, QUERY_LENGTHS, Left
from jax_attn._problem.operands import KEY, QUERY, VALUE, accumulation_dtype
from jax_attn._problem.positions import OFFSETS, excess
from jax_attn._problem.storage import (
    KEY_SCALES,
    LAYER_INDICES,
    PAGE_TABLE,
    QUERY_STARTS,
    SCALES_OF,
    Layers,
    Pages,
    Ragged,
    Storage,
)

Forward = Callable[[Problem, Arrays], Arrays]

_ROWS_AT_ONCE = 256  # A ragged example runs in blocks of this many rows, so that it costs only its own rows.


def forward(inner: Forward, problem: Problem, arrays: Arrays) -> Arrays:
    """Runs `inner`, a backend's forward pass, on each example in turn."""
    config = problem.config
    plain = config.without(Storage)

    def one_example(example: Array, totals: Arrays) -> Arrays:
        def number_in(operand: Operand) -> Array:
            has_all = arrays[operand].shape[config.axis_of(operand, "b")] == problem.batch
            return example if has_all else problem.examples_of(operand)[example]

        def one_of(operand: Operand, x: Array, number: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, number, 1, config.axis_of(operand, "b"))

        call = {x: one_of(x, arrays[x], number_in(x)) for x in plain.operands if x not in (KEY, VALUE)}
        call |= {x: config.layout.from_batch_major(_read(problem, arrays, x, example)[None]) for x in (KEY, VALUE)}
        own, number = Problem.create(plain, problem.target, call), number_in(QUERY)
        if config.find(Ragged):
            so_far = {operand: one_of(operand, total, number) for operand, total in totals.items()}
            results = _in_own_rows(inner, own, call, arrays[QUERY_STARTS][example], so_far)
        else:
            results = inner(own, call)
        return {
            operand: lax.dynamic_update_slice_in_dim(total, results[operand], number, config.axis_of(operand, "b"))
            for operand, total in totals.items()
        }

    return lax.fori_loop(0, problem.batch, one_example, jax.tree.map(jnp.zeros_like, problem.results()))


def with_plain_keys(problem: Problem, arrays: Arrays) -> tuple[Problem, Arrays]:
    """For `top_keys`, which has no values: the same call, with the keys copied out of the cache. Examples that read the
    same keys, as under `vmap` over queries, share a copy."""
    plain, layout = problem.config.without(Storage), problem.config.layout
    read = [KEY, KEY_SCALES, PAGE_TABLE, LAYER_INDICES]
    read += [OFFSETS, LEFT_SIDES] if problem.config.find(Pages) and problem.config.find(Left) else []
    batch = jnp.broadcast_shapes(*(problem.batch_shape(operand) for operand in read if operand in problem.shapes))
    examples = jnp.arange(problem.batch, dtype=np.int32).reshape(problem.batch_shape())
    examples = lax.slice(examples, [0] * len(batch), batch)
    keys = jax.vmap(lambda example: _read(problem, arrays, KEY, example))(examples.ravel())
    like = jax.ShapeDtypeStruct(layout.shape(batch, *keys.shape[1:]), keys.dtype)
    shapes = {operand: like if operand in (KEY, VALUE) else problem.shapes[operand] for operand in plain.operands}
    arrays = arrays | dict.fromkeys((KEY, VALUE), layout.from_batch_major(keys))
    return replace(problem, config=plain, shapes=shapes), {operand: arrays[operand] for operand in shapes}


def _in_own_rows(inner: Forward, problem: Problem, call: Arrays, start: Array, totals: Arrays) -> Arrays:
    """Writes the results of one example of a ragged call into its rows of `totals`, which begin at `start`."""
    config, rows = problem.config, call[QUERY_LENGTHS][0]
    size = jax.core.min_dim(problem.query_length, _ROWS_AT_ONCE)

    def one_block(number: Array, totals: Arrays) -> Arrays:
        first = jnp.minimum(start + number * size, problem.query_length - size)  # The last is moved back to fit.
        of_block, block = config.at_block(blocks.cut(config, call, "t", first, size), first - start, 0)
        results = inner(Problem.create(of_block, problem.target, block), block)

        def kept(operand: Operand, old: Array) -> Array:
            query = lax.broadcasted_iota(np.int32, old.shape, config.axis_of(operand, "t") % old.ndim) + (first - start)
            return jnp.where((query >= 0) & (query < rows), results[operand], old)

        parts = {operand: kept(operand, old) for operand, old in blocks.cut(config, totals, "t", first, size).items()}
        return blocks.paste(config, totals, "t", first, parts)

    return lax.fori_loop(0, (rows + (size - 1)) // size, one_block, totals)


def _read(problem: Problem, arrays: Arrays, operand: Operand, example: Array) -> Array:
    """Gathers one example's keys or values from the cache, as [S,K,D], dequantised to the query's dtype."""
    config, keys = problem.config, jnp.arange(problem.key_length, dtype=np.int32)
    slots = keys
    if pages := config.find(Pages):
        slots = arrays[PAGE_TABLE][example, keys // pages.size] * pages.size + keys % pages.size
    indices_of_slots: dict[str, Array | int | slice] = {
        "l": arrays[LAYER_INDICES][example] if config.find(Layers) else 0,
        "s": slots,
        "p": slots,
    }

    def rows(operand: Operand) -> Array:
        indices = indices_of_slots | {"b": problem.examples_of(operand)[example]}
        index = tuple(indices.get(axis, slice(None)) for axis in config.axes_of(operand))  # It selects [S,K,D].
        return arrays[operand].at[index].get(mode="clip").astype(accumulation_dtype(problem.dtype))

    found = rows(operand)[..., : problem.head_dim if operand == KEY else problem.value_dim]
    if SCALES_OF[operand] in arrays:
        found *= rows(SCALES_OF[operand])
    if pages and (window := config.find(Left)) and OFFSETS in arrays:  # Pages before it may have been freed.
        side = arrays[LEFT_SIDES][example] if window.operands else np.uint32(window.side)
        found = jnp.where((excess(arrays[OFFSETS][example], keys) <= side)[:, None, None], found, 0)
    return found.astype(problem.dtype)

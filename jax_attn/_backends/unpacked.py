"""The definition of the `Storage` options in plain JAX: one example at a time becomes a call that has none."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._problem import blocks
from jax_attn._problem.masks import LEFT_SIDES, QUERY_LENGTHS, Left
from jax_attn._problem.operands import KEY, QUERY, VALUE, Arrays, Operand, accumulation_dtype
from jax_attn._problem.positions import OFFSETS, excess
from jax_attn._problem.problem import Problem
from jax_attn._problem.storage import LAYER_INDICES, PAGE_TABLE, QUERY_STARTS, SCALES_OF, Layers, Pages, Ragged, Storage

Forward = Callable[[Problem, Arrays], Arrays]

_ROWS_AT_ONCE = 256  # Of a ragged call. An example takes a call for so many of its own, and not one for all rows.


def forward(inner: Forward, problem: Problem, arrays: Arrays) -> Arrays:
    """The results of `inner`, a backend's forward pass."""
    config = problem.config
    plain = config.without(Storage)

    def one_example(example: Array, totals: Arrays) -> Arrays:
        def number_in(name: Operand) -> Array:
            has_all = arrays[name].shape[config.axis_of(name, "b")] == problem.batch
            return example if has_all else problem.examples_of(name)[example]

        def one_of(name: Operand, x: Array, number: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, number, 1, config.axis_of(name, "b"))

        call = {
            name: one_of(name, arrays[name], number_in(name)) for name in plain.operands if name not in (KEY, VALUE)
        }
        call |= {name: _read(problem, arrays, name, example) for name in (KEY, VALUE)}
        own, number = Problem.create(plain, problem.target, call), number_in(QUERY)
        if config.find(Ragged):
            so_far = {name: one_of(name, total, number) for name, total in totals.items()}
            results = _in_own_rows(inner, own, call, arrays[QUERY_STARTS][example], so_far)
        else:
            results = inner(own, call)
        return {
            name: lax.dynamic_update_slice_in_dim(total, results[name], number, config.axis_of(name, "b"))
            for name, total in totals.items()
        }

    return lax.fori_loop(
        0, problem.batch, one_example, {name: jnp.zeros_like(x) for name, x in problem.results().items()}
    )


def _in_own_rows(inner: Forward, problem: Problem, call: Arrays, start: Array, totals: Arrays) -> Arrays:
    """`totals`, with the results of one example of a ragged call in its rows, which begin at `start`."""
    config, rows = problem.config, call[QUERY_LENGTHS][0]
    size = jax.core.min_dim(problem.query_length, _ROWS_AT_ONCE)

    def one_block(number: Array, totals: Arrays) -> Arrays:
        first = jnp.minimum(start + number * size, problem.query_length - size)  # The last is moved back to fit.
        of_block, block = config.at_block(blocks.cut(config, call, "t", first, size), first - start, 0)
        results = inner(Problem.create(of_block, problem.target, block), block)

        def kept(name: Operand, old: Array) -> Array:
            query = lax.broadcasted_iota(np.int32, old.shape, config.axis_of(name, "t") % old.ndim) + (first - start)
            return jnp.where((query >= 0) & (query < rows), results[name], old)

        parts = {name: kept(name, old) for name, old in blocks.cut(config, totals, "t", first, size).items()}
        return blocks.paste(config, totals, "t", first, parts)

    return lax.fori_loop(0, (rows + (size - 1)) // size, one_block, totals)


def _read(problem: Problem, arrays: Arrays, name: Operand, example: Array) -> Array:
    """An example's keys or values, in order and in the query's dtype."""
    config, keys = problem.config, jnp.arange(problem.key_length, dtype=np.int32)
    slots = keys
    if pages := config.find(Pages):
        slots = arrays[PAGE_TABLE][example, keys // pages.size] * pages.size + keys % pages.size
    places: dict[str, Array | int | slice] = {
        "l": arrays[LAYER_INDICES][example] if config.find(Layers) else 0,
        "s": slots,
        "p": slots,
    }

    def rows(name: Operand) -> Array:
        indices = places | {"b": problem.examples_of(name)[example]}
        index = tuple(
            indices.get(axis, slice(None)) for axis in config.axes_of(name)
        )  # It gives [S,K,D] in any layout.
        return arrays[name].at[index].get(mode="clip").astype(accumulation_dtype(problem.dtype))

    found = rows(name)[..., : problem.head_dim if name == KEY else problem.value_dim]
    if SCALES_OF[name] in arrays:
        found *= rows(SCALES_OF[name])
    if pages and (window := config.find(Left)) and OFFSETS in arrays:  # Pages before it may have been freed.
        side = arrays[LEFT_SIDES][example] if window.operands else np.uint32(window.side)
        found = jnp.where((excess(arrays[OFFSETS][example], keys) <= side)[:, None, None], found, 0)
    return config.layout.from_batch_major(found.astype(problem.dtype)[None])

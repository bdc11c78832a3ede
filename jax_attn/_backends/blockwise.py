"""The definition in plain JAX, a block of scores at a time: any pass, on any platform and dtype, in linear memory.

No array is padded. The last block of an axis is moved back to fit, and what it then repeats is masked.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import reference, unpacked
from jax_attn._backends.backend import Backend
from jax_attn._problem import Arrays, Config, Operand, Pass, Problem, blocks, rows
from jax_attn._problem.blocks import Accumulate
from jax_attn._problem.derivatives import D_LOG_SUM_EXP
from jax_attn._problem.grid import Grid
from jax_attn._problem.operands import OUTPUT, ROW_MAX, ROW_SUM, upcast
from jax_attn._problem.option import Mask
from jax_attn._problem.softmax import OutputRemainder, Sinks
from jax_attn._problem.sparse import ChosenKeys
from jax_attn._problem.storage import Storage

# A block's side. On a CPU a few heads' scores then stay in the cache. The other is an estimate, never measured.
_SIDE_ON_CPU, _SIDE_ELSEWHERE = 256, 512
_MOST_GATHERED = 2**23  # In sparse attention: the elements of keys and values that a block copies, for each key head.

_REPEATED_QUERIES, _REPEATED_KEYS = Operand("repeated_queries", "b", np.int32), Operand("repeated_keys", "b", np.int32)


@dataclass(frozen=True)
class _Repeats(Mask):
    """Hides the first queries and keys of a block that was moved back to fit, since the block before has them."""

    operands = (_REPEATED_QUERIES, _REPEATED_KEYS)

    def visible(self, grid: Grid) -> Array:
        return (grid.queries.least >= grid[_REPEATED_QUERIES]) & (grid.keys.least >= grid[_REPEATED_KEYS])


@dataclass(frozen=True)
class Tiling:
    """The queries (letter t) or the keys (letter s), divided into blocks."""

    letter: str
    length: int
    size: int
    count: int

    @classmethod
    def create(cls, letter: str, length: int, most: int) -> "Tiling":
        return cls(letter, length, jax.core.min_dim(length, most), (length + most - 1) // most)

    def first(self, number: Array) -> Array:
        return jnp.minimum(number * self.size, self.length - self.size)

    def repeated(self, number: Array) -> Array:
        return (number * self.size - self.first(number))[None]

    def firsts(self) -> Array:
        return self.first(jnp.arange(self.count, dtype=np.int32))


class Blockwise(Backend):
    name = "blockwise"

    def drawbacks(self, problem: Problem) -> list[str]:
        return ["`blockwise` is slower than the kernels"]

    def describe(self, problem: Problem, pass_: Pass) -> list[str]:
        queries, keys = _tilings(problem, {})
        columns = "their chosen" if problem.config.find(ChosenKeys) else keys.size
        return [f"plain JAX, over blocks of {queries.size} queries x {columns} keys"]

    def sums_shared_keys(self, problem: Problem) -> bool:
        return True

    def forward(self, problem: Problem, arrays: Arrays) -> Arrays:
        if problem.config.find(Storage):
            return unpacked.forward(self.forward, problem, arrays)
        wanted = problem.config.results
        config, arrays = problem.config.without(OutputRemainder), reference.gather_examples(problem, arrays)
        if config.find(ChosenKeys):
            results = in_whole_rows(config, arrays, _tilings(problem, {})[0], _upcast_forward)
            results |= rows.split_output(results[OUTPUT], problem.dtype)
            return {result: results[result] for result in wanted}

        # Attention to no keys is where the totals start: it counts the sinks, once.
        start = reference.forward(config, upcast(blocks.cut(config, arrays, "s", 0, 0)))
        problem = replace(problem, config=config.without(Sinks))
        results = _over_blocks(problem, problem.config.select(arrays), _online_softmax_step, start)
        results[OUTPUT] /= config.layout.broadcast_rows(jnp.where(results[ROW_SUM] == 0, 1, results[ROW_SUM]))
        results |= rows.split_output(results[OUTPUT], problem.dtype)
        return {result: results[result] for result in wanted}

    def tangent(self, problem: Problem, arrays: Arrays) -> Arrays:
        return sum_over_blocks(problem, arrays, reference.tangent)

    def backward(self, problem: Problem, arrays: Arrays, wrt: tuple[Operand, ...]) -> Arrays:
        if OUTPUT in arrays and problem.config.has_all_keys:
            # `delta` takes a sweep of its own. From the output, its rounding errors would not cancel the scores'.
            arrays = rows.drop_output(arrays)
            found = sum_over_blocks(problem, arrays, reference.negative_delta)
            arrays[D_LOG_SUM_EXP] = arrays.get(D_LOG_SUM_EXP, 0) + found[D_LOG_SUM_EXP]
        return sum_over_blocks(problem, arrays, functools.partial(reference.backward, wrt=wrt))


def _tilings(problem: Problem, totals: Arrays) -> tuple[Tiling, Tiling]:
    """Chooses the block sizes. Few queries get more keys, and no block is smaller than a table's gradient."""
    side = _SIDE_ON_CPU if problem.target.platform == "cpu" else _SIDE_ELSEWHERE
    if chosen := problem.config.find(ChosenKeys):  # A list may name any key, so only the queries are divided.
        gathered = chosen.keys_per_query(problem.shapes) * (problem.head_dim + problem.value_dim)
        most = min(side, max(_MOST_GATHERED // gathered, 1)) if isinstance(gathered, int) else 1
        return Tiling.create("t", problem.query_length, most), Tiling("s", problem.key_length, problem.key_length, 1)
    areas = (totals[operand].size // (problem.batch * problem.heads) for operand in _global_totals(problem, totals))
    side = max([side, *(math.isqrt(area) for area in areas if isinstance(area, int))])
    queries = Tiling.create("t", problem.query_length, side)
    stretch = min(side // queries.size, 8) if isinstance(queries.size, int) else 1
    return queries, Tiling.create("s", problem.key_length, side * stretch)


def _global_totals(problem: Problem, totals: Arrays) -> list[Operand]:
    """The totals that every block adds to, since they vary along neither the queries nor the keys."""
    return [operand for operand in totals if not set("ts") & set(problem.config.axes_of(operand))]


def _upcast_forward(config: Config, arrays: Arrays) -> Arrays:
    return reference.forward(config, upcast(arrays))


def in_whole_rows(config: Config, arrays: Arrays, queries: Tiling, run: Callable[[Config, Arrays], Arrays]) -> Arrays:
    """Calls `run` on blocks that have all the keys of their queries, so that nothing is merged."""

    def one_block(number: Array, totals: Arrays) -> Arrays:
        first = queries.first(number)
        block = blocks.cut(config, arrays, "t", first, queries.size)
        return blocks.paste(config, totals, "t", first, run(*config.at_block(block, first, 0)))

    shapes = jax.eval_shape(lambda arrays: run(config, arrays), arrays)
    return jax.lax.fori_loop(0, queries.count, one_block, jax.tree.map(jnp.zeros_like, shapes))


def _online_softmax_step(config: Config, block: Arrays, totals: Arrays) -> Arrays:
    """Merges a block into the totals. Their output stays unnormalised, to save one rounding for each block."""
    part = reference.forward(config, block)
    old_max, new_max = (jnp.where(each[ROW_SUM] == 0, -jnp.inf, each[ROW_MAX]) for each in (totals, part))
    row_max = jnp.maximum(old_max, new_max)
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    decay, weight = jnp.exp(old_max - row_max), jnp.exp(new_max - row_max) * part[ROW_SUM]
    output = totals[OUTPUT] * config.layout.broadcast_rows(decay) + part[OUTPUT] * config.layout.broadcast_rows(weight)
    merged = {OUTPUT: output, ROW_MAX: row_max, ROW_SUM: totals[ROW_SUM] * decay + weight}
    return merged | {operand: jnp.maximum(x, part[operand]) for operand, x in totals.items() if operand not in merged}


def sum_over_blocks(problem: Problem, arrays: Arrays, part: Callable[[Config, Arrays], Arrays]) -> Arrays:
    def add(config: Config, block: Arrays, totals: Arrays) -> Arrays:
        return jax.tree.map(jnp.add, totals, part(config, block))

    arrays = reference.gather_examples(problem, arrays)
    shapes = jax.eval_shape(lambda arrays: part(problem.config, upcast(arrays)), arrays)
    return _over_blocks(problem, arrays, add, jax.tree.map(jnp.zeros_like, shapes), _global_totals(problem, shapes))


def _over_blocks(
    problem: Problem, arrays: Arrays, accumulate: Accumulate, totals: Arrays, long_sums: Sequence[Operand] = ()
) -> Arrays:
    """Returns `totals` after `accumulate` has seen every block that may have a visible score.

    Every block adds to the `long_sums`, so each row of blocks is summed apart, which loses fewer bits.
    """
    config, (queries, keys) = problem.config, _tilings(problem, totals)
    is_wanted = may_be_visible(config, arrays, queries, keys)

    def within(axis: Tiling, number: Array, arrays: Arrays, totals: Arrays, body: Callable[..., Arrays]) -> Arrays:
        first = axis.first(number)
        found = body(*(blocks.cut(config, each, axis.letter, first, axis.size) for each in (arrays, totals)))
        return blocks.paste(config, totals, axis.letter, first, found)

    def one_row(row: Array, arrays: Arrays, totals: Arrays) -> Arrays:
        def one_block(column: Array, arrays: Arrays, totals: Arrays) -> Arrays:
            own, block = config.at_block(upcast(arrays), queries.first(row), keys.first(column))
            repeats = {_REPEATED_QUERIES: queries.repeated(row), _REPEATED_KEYS: keys.repeated(column)}
            return accumulate(replace(own, options=(*own.options, _Repeats())), block | repeats, totals)

        def step(column: Array, totals: Arrays) -> Arrays:
            return within(keys, column, arrays, totals, functools.partial(one_block, column))

        return blocks.loop_where(is_wanted[row], step, totals)

    def step(row: Array, totals: Arrays) -> Arrays:
        afresh = {operand: jnp.zeros_like(totals[operand]) for operand in long_sums}
        found = within(queries, row, arrays, totals | afresh, functools.partial(one_row, row))
        return found | {operand: totals[operand] + found[operand] for operand in long_sums}

    return blocks.loop_where(is_wanted.any(axis=1), step, totals)


def may_be_visible(config: Config, arrays: Arrays, queries: Tiling, keys: Tiling) -> Array:
    """[query blocks, key blocks]: whether any example or head may see a score there. A dense mask is not read."""
    config = config.filter_options(lambda option: not any(operand.is_large for operand in option.operands))
    arrays = dict(arrays)
    for operand in (operand for mask in config.options for operand in mask.operands):
        for axis in (axis for axis in (queries, keys) if operand.axes[-1] == axis.letter):
            tokens = axis.firsts()[:, None] + jnp.arange(axis.size, dtype=np.int32)[None]
            arrays[operand] = arrays[operand].take(tokens.reshape(-1), axis=-1, mode="clip")
    visible = config.visible(config.grid(arrays, queries.firsts(), keys.firsts(), (queries.size, keys.size)))
    return jnp.broadcast_to(visible.any(axis=(0, 1)), (queries.count, keys.count))

"""The order of a launch's blocks, chosen by a model of how busy it keeps the multiprocessors.

Heads are scheduled in sections, each with its longest tiles first (attention/tile_scheduler.cuh). A small section's
data fits the L2 cache. But under a causal mask the last section's long tiles then start late, and the GPU idles while
they finish. So sections are sized for the cache, and enlarged only if that tail is too long.
"""

import functools
import heapq
from typing import NamedTuple

from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.tiles import Tiles, ceil_div
from jax_attn._problem import Problem
from jax_attn._problem.masks import Left, Right
from jax_attn._problem.positions import Placement
from jax_attn._problem.sparse import ChosenKeys

_TARGET_OCCUPANCY = 0.95
_PARTIAL_SUMS_THRESHOLD = 0.92  # Above this occupancy, dividing a GQA group would cost more than it gains.
_OVERHEAD_STEPS = 2  # The cost of a block's prologue and epilogue, in iterations of its main loop.
_MANY_WAVES = 64  # With more waves of blocks than this, the tail is negligible in any order.


class BlockOrder(NamedTuple):
    section_heads: int
    occupancy: float  # The share of the time for which the average slot, a place for one resident block, is busy.


def forward(problem: Problem, tiles: Tiles) -> BlockOrder:
    if problem.config.find(ChosenKeys):  # The blocks that gather the same keys run together.
        return BlockOrder(problem.heads // problem.key_heads // tiles.packed_heads, 1.0)
    per_key_head = problem.key_length * (problem.head_dim + problem.value_dim) * problem.dtype.itemsize
    streamed = max(1, per_key_head * problem.key_heads * tiles.packed_heads // problem.heads)
    left, right = _window_sides(problem)
    steps = _tiles_in_band(problem.query_length, tiles.positions, problem.key_length, tiles.keys, left, right)
    heads = problem.batch * problem.heads // tiles.packed_heads
    return _best_order(problem, tiles, heads, steps[::-1] if problem.config.find(Right) else steps, streamed)


def backward(problem: Problem, tiles: Tiles, heads_per_block: int) -> BlockOrder:
    per_query = (problem.head_dim + problem.value_dim) * problem.dtype.itemsize + 4 * problem.head_dim
    left, right = _window_sides(problem)
    steps = _tiles_in_band(problem.key_length, tiles.keys, problem.query_length, tiles.queries, right, left)
    steps = tuple(heads_per_block * count for count in (steps[::-1] if problem.config.reproducible else steps))
    heads = problem.batch * problem.heads // heads_per_block
    return _best_order(problem, tiles, heads, steps, heads_per_block * problem.query_length * per_query)


def heads_per_block(problem: Problem, tiles: Tiles) -> int:
    """How many heads of a GQA group one backward block takes: the most that still keep the GPU busy."""
    if tiles.heads_per_block:
        return tiles.heads_per_block
    occupancies = {}
    for heads in group_divisors(problem, tiles):
        occupancies[heads] = backward(problem, tiles, heads).occupancy
        if occupancies[heads] >= _PARTIAL_SUMS_THRESHOLD:
            return heads
    return _first_near_best(occupancies)


def group_divisors(problem: Problem, tiles: Tiles) -> list[int]:
    """The values of `heads_per_block`, largest first, whose partial sums of dK and dV take little memory."""
    group, few_blocks = problem.heads // problem.key_heads, 4 * gpu_of(problem).multiprocessors

    def is_small(heads: int) -> bool:
        blocks = problem.batch * problem.heads // heads * tiles.key_tiles(problem)
        return heads == group or blocks <= few_blocks or problem.key_length <= heads * problem.query_length

    return [heads for heads in range(group, 0, -1) if group % heads == 0 and is_small(heads)]


def _window_sides(problem: Problem) -> tuple[int, int]:
    """How many keys a query sees before and after its own index. With offsets or positions, assumes bottom-right."""
    config = problem.config
    offset = problem.key_length - problem.query_length if config.find(Placement) else 0
    return (config.find(Left) or Left()).side - offset, (config.find(Right) or Right()).side + offset


def _tiles_in_band(
    length: int, tile: int, other_length: int, other_tile: int, back: int, ahead: int
) -> tuple[int, ...]:
    """For each tile along one axis, the number of tiles along the other that the band touches."""
    return tuple(
        max(0, ceil_div(min(first + tile + ahead, other_length), other_tile) - max(first - back, 0) // other_tile)
        for first in range(0, length, tile)
    )


def _best_order(problem: Problem, tiles: Tiles, heads: int, steps: tuple[int, ...], streamed_bytes: int) -> BlockOrder:
    gpu = gpu_of(problem)
    slots = gpu.multiprocessors * tiles.blocks_per_multiprocessor(gpu)
    heads_in_l2 = 1 << (max(1, gpu.l2_bytes * 2 // 3 // streamed_bytes).bit_length() - 1)
    if heads * len(steps) > _MANY_WAVES * slots:
        return BlockOrder(min(heads_in_l2, heads), 1.0)
    return _smallest_busy_section(heads, steps, slots, min(heads_in_l2, heads))


@functools.cache
def _smallest_busy_section(heads: int, steps: tuple[int, ...], slots: int, section: int) -> BlockOrder:
    occupancies = {section: _occupancy(heads, steps, slots, section)}
    while occupancies[section] < _TARGET_OCCUPANCY and section < heads:
        section = min(2 * section, heads)
        occupancies[section] = _occupancy(heads, steps, slots, section)
    if occupancies[section] < _TARGET_OCCUPANCY:
        section = _first_near_best(occupancies)
    return BlockOrder(section, occupancies[section])


def _first_near_best(occupancies: dict[int, float]) -> int:
    return next(key for key, occupancy in occupancies.items() if occupancy >= 0.99 * max(occupancies.values()))


def _occupancy(heads: int, steps: tuple[int, ...], slots: int, section: int) -> float:
    """Simulates a launch in which each block in turn takes the slot that is free first."""
    free_at = [0] * slots
    for first in range(0, heads, section):
        for count in steps:
            for _ in range(min(section, heads - first)):
                heapq.heapreplace(free_at, free_at[0] + count + _OVERHEAD_STEPS)
    return heads * sum(steps) / slots / max(free_at)

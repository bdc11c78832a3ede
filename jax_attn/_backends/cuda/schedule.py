"""The order of a launch's blocks, chosen by a model of how busy it keeps the multiprocessors.

Heads go in sections, and within a section the longest tiles go first (attention/schedule.cuh). A small section keeps
what its blocks stream in the L2 cache. But under a causal mask the last section's long tiles then start late, and the
GPU idles while they finish. So a section is as small as the cache wants, unless that tail needs a larger one.
"""

import functools
import heapq
from typing import NamedTuple

from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.tiles import Tiles, ceil_div
from jax_attn._problem.masks import Left, Right
from jax_attn._problem.positions import Placement
from jax_attn._problem.problem import Problem

_BUSY_ENOUGH = 0.95
_WORTH_PARTIAL_SUMS = 0.92  # Above this occupancy, they would cost more than the tail.
_STEPS_TO_START = 2  # What a block's prologue and epilogue cost.
_MANY_WAVES = 64  # With more blocks than this for each slot, the tail is negligible in any order.


class Order(NamedTuple):
    section: int  # In heads.
    occupancy: float  # The share of the launch's time for which the average slot is busy.


def forward(problem: Problem, tiles: Tiles) -> Order:
    per_key_head = problem.key_length * (problem.head_dim + problem.value_dim) * problem.dtype.itemsize
    streamed = max(1, per_key_head * problem.key_heads * tiles.packed_heads // problem.heads)
    left, right = _reach(problem)
    steps = _steps(problem.query_length, tiles.positions, problem.key_length, tiles.keys, left, right)
    heads = problem.batch * problem.heads // tiles.packed_heads
    return _order(problem, tiles, heads, steps[::-1] if problem.config.find(Right) else steps, streamed)


def backward(problem: Problem, tiles: Tiles, heads_per_block: int) -> Order:
    per_query = (problem.head_dim + problem.value_dim) * problem.dtype.itemsize + 4 * problem.head_dim
    left, right = _reach(problem)
    steps = _steps(problem.key_length, tiles.keys, problem.query_length, tiles.queries, right, left)
    steps = tuple(heads_per_block * count for count in (steps[::-1] if problem.config.reproducible else steps))
    heads = problem.batch * problem.heads // heads_per_block
    return _order(problem, tiles, heads, steps, heads_per_block * problem.query_length * per_query)


def heads_per_block(problem: Problem, tiles: Tiles) -> int:
    """For the backward pass: as many of a key head's group as keep the GPU busy, since fewer cost partial sums."""
    if tiles.heads_per_block:
        return tiles.heads_per_block
    occupancies = {}
    for heads in group_divisors(problem, tiles):
        occupancies[heads] = backward(problem, tiles, heads).occupancy
        if occupancies[heads] >= _WORTH_PARTIAL_SUMS:
            return heads
    return _first_near_best(occupancies)


def group_divisors(problem: Problem, tiles: Tiles) -> list[int]:
    """The largest first. Partial sums must be those of a few waves of blocks, or have no more rows than the query."""
    group, few_blocks = problem.heads // problem.key_heads, 4 * gpu_of(problem).multiprocessors

    def is_small(heads: int) -> bool:
        blocks = problem.batch * problem.heads // heads * tiles.key_tiles(problem)
        return heads == group or blocks <= few_blocks or problem.key_length <= heads * problem.query_length

    return [heads for heads in range(group, 0, -1) if group % heads == 0 and is_small(heads)]


def _reach(problem: Problem) -> tuple[int, int]:
    """How far a query sees, back and ahead from its index. Queries that are placed at run time are taken to be last."""
    config = problem.config
    offset = problem.key_length - problem.query_length if config.find(Placement) else 0
    return (config.find(Left) or Left()).side - offset, (config.find(Right) or Right()).side + offset


def _steps(length: int, tile: int, other_length: int, other_tile: int, back: int, ahead: int) -> tuple[int, ...]:
    """For each tile along one axis, how many it meets along the other."""
    return tuple(
        max(0, ceil_div(min(first + tile + ahead, other_length), other_tile) - max(first - back, 0) // other_tile)
        for first in range(0, length, tile)
    )


def _order(problem: Problem, tiles: Tiles, heads: int, steps: tuple[int, ...], streamed_bytes: int) -> Order:
    gpu = gpu_of(problem)
    slots = gpu.multiprocessors * tiles.blocks_per_multiprocessor(gpu)
    cached = 1 << (max(1, gpu.l2_bytes * 2 // 3 // streamed_bytes).bit_length() - 1)
    if heads * len(steps) > _MANY_WAVES * slots:
        return Order(min(cached, heads), 1.0)
    return _smallest_busy_section(heads, steps, slots, min(cached, heads))


@functools.cache
def _smallest_busy_section(heads: int, steps: tuple[int, ...], slots: int, section: int) -> Order:
    occupancies = {section: _occupancy(heads, steps, slots, section)}
    while occupancies[section] < _BUSY_ENOUGH and section < heads:
        section = min(2 * section, heads)
        occupancies[section] = _occupancy(heads, steps, slots, section)
    if occupancies[section] < _BUSY_ENOUGH:
        section = _first_near_best(occupancies)
    return Order(section, occupancies[section])


def _first_near_best(occupancies: dict[int, float]) -> int:
    return next(key for key, occupancy in occupancies.items() if occupancy >= 0.99 * max(occupancies.values()))


def _occupancy(heads: int, steps: tuple[int, ...], slots: int, section: int) -> float:
    """Each block in turn goes to the slot that is free first."""
    free_at = [0] * slots
    for first in range(0, heads, section):
        for count in steps:
            for _ in range(min(section, heads - first)):
                heapq.heapreplace(free_at, free_at[0] + count + _STEPS_TO_START)
    return heads * sum(steps) / slots / max(free_at)

"""Tiles of the mma.sync kernels: each pass's candidates, best first, and whether one fits the registers.

The candidates' order is inherited from FlashAttention-2's tuning, not measured. The register budgets are the largest
at which ptxas spills nothing.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_attn._backends.cuda.binding import has_derivative
from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.tiles import (
    Tiles,
    heads_to_pack,
    key_splits,
    largest_divisor,
    other_splits,
    registers_per_score,
    round_up,
    sum_rows,
)
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.problem import Problem
from jax_attn._problem.storage import Latent, Ragged, Storage

# (queries, keys, warps)
FORWARD = (
    *((128, keys, 4) for keys in (128, 96, 64, 48, 32)),
    *((128, keys, 8) for keys in (64, 32)),
    *((64, keys, 4) for keys in (64, 32, 16)),
)
WIDE = ((64, 32, 4), (64, 16, 4), (32, 32, 2), (32, 16, 2), (16, 16, 1))  # For head dims above 256.
# (queries, keys), with a warp for every 16 queries
TANGENT = (*itertools.product((128, 64), (64, 32)), (64, 16), (32, 32), (32, 16), (16, 32), (16, 16))
# (queries, keys), always with eight warps
BACKWARD = ((128, 128), (64, 128), (64, 64), (32, 64), (16, 64), (32, 32), (16, 32), (16, 16))
# (queries, keys, warps)
BIAS_GRADIENT = ((128, 64, 8), (64, 64, 4), (64, 32, 4), (32, 32, 4), (16, 16, 1))

SHORT = 64  # Up to this many queries, the forward pass is bound by reading K and V.


class WarpGrid(NamedTuple):
    """How many warps divide a product's rows, and its columns."""

    down: int
    across: int


@dataclass(frozen=True, kw_only=True)
class ScoreGradientTiles(Tiles):
    scores: WarpGrid


@dataclass(frozen=True, kw_only=True)
class MmaBackwardTiles(Tiles):
    stages: int  # Of Q and dO.
    sum_rows: int
    scores: WarpGrid
    query_gradient: WarpGrid
    query_gradient_columns: int  # How many are computed at a time.
    key_gradient: WarpGrid
    value_gradient: WarpGrid

    chosen = ("queries", "keys", "stages", "heads_per_block")


def forward(problem: Problem) -> Iterator[Tiles]:
    gpu, itemsize, group = gpu_of(problem), problem.dtype.itemsize, problem.heads // problem.key_heads
    head_dim, value_dim, value_warps = _forward_dims(problem)
    held_value_dim = head_dim if problem.config.find(Latent) else value_dim
    # A ragged batch is tiled for its average sequence, but a long one goes on in further tiles.
    is_ragged = problem.config.find(Ragged) is not None
    length = min(problem.query_length // problem.batch_shape()[-1] or 1, SHORT) if is_ragged else problem.query_length
    shapes = FORWARD if max(head_dim, value_dim) <= 256 else WIDE
    if length <= SHORT:
        wanted = length * (group if problem.config.find(Storage) else largest_divisor(group, SHORT // length))
        rows = min(max(16, _power_of_two_above(wanted)), SHORT)
        heights = (rows,) if shapes is FORWARD else [each for each in (64, 32, 16) if each <= rows]
        shapes = tuple((rows, keys, rows // 16) for rows in heights for keys in (64, 32, 16) if keys * itemsize >= 64)

    def packed_heads(queries: int) -> int:
        if length > SHORT:
            return heads_to_pack(problem, queries)
        # Each byte of a stored cache is read once for all its heads, even if they then leave a tile's last rows over.
        return largest_divisor(group, queries if problem.config.find(Storage) else queries // length)

    def shared_bytes(queries: int, keys: int) -> int:
        return itemsize * (queries * head_dim + keys * (head_dim + held_value_dim))

    def useful_warps(queries: int, keys: int, warps: int) -> int:
        """Eight warps on a multiprocessor hide each other's latencies; failing that, as many as can be had."""
        return min(8, warps * value_warps * gpu.blocks_per_multiprocessor(shared_bytes(queries, keys)))

    def candidate(queries: int, keys: int, warps: int) -> Tiles:
        room = gpu.multiprocessors * useful_warps(queries, keys, warps) // (warps * value_warps)
        return Tiles(
            queries=queries,
            keys=keys,
            head_dim=head_dim,
            value_dim=value_dim,
            threads=32 * warps * value_warps,
            shared_bytes=shared_bytes(queries, keys),
            packed_heads=packed_heads(queries),
            splits=key_splits(problem, room, queries, packed_heads(queries)),
            value_warps=value_warps,
        )

    ranked = [candidate(*shape) for shape in sorted(shapes, key=lambda shape: -useful_warps(*shape))]
    ranked.sort(key=lambda tiles: -tiles.packed_heads * (length <= SHORT))
    yield from ranked
    yield from (replace(tiles, splits=splits) for tiles in ranked[:2] for splits in other_splits(tiles.splits))


def forward_fits(problem: Problem, tiles: Tiles) -> bool:
    per_row = tiles.value_dim + tiles.value_warps * tiles.keys * (1 + registers_per_score(problem))
    return tiles.queries * per_row <= tiles.threads * min(_budget(problem), 168)


def tangent(problem: Problem) -> Iterator[Tiles]:
    head_dim, value_dim, value_warps = _forward_dims(problem)
    copies = {name: 1 + (name.tangent() in problem.shapes) for name in (QUERY, KEY, VALUE)}
    for queries, keys in _least_padded_first(problem, TANGENT[2 * (value_warps > 1) :]):
        elements = (copies[QUERY] * queries + copies[KEY] * keys) * head_dim + copies[VALUE] * keys * value_dim
        yield Tiles(
            queries=queries,
            keys=keys,
            head_dim=head_dim,
            value_dim=value_dim,
            threads=2 * queries * value_warps,
            shared_bytes=elements * problem.dtype.itemsize,
            value_warps=value_warps,
        )


def tangent_fits(problem: Problem, tiles: Tiles) -> bool:
    """The options' operands may have tangents too. The narrowest tile serves even if it spills."""
    per_row = tiles.value_dim + tiles.value_warps * tiles.keys * 2 * (1 + registers_per_score(problem))
    return tiles.keys == 16 or tiles.queries * per_row <= tiles.threads * min(_budget(problem), 168)


def backward(problem: Problem) -> Iterator[MmaBackwardTiles]:
    head_dim, value_dim = _backward_dims(problem)
    warps, d_query_columns = 8, 128 if head_dim >= 256 else head_dim
    for (queries, keys), stages in itertools.product(_least_padded_first(problem, BACKWARD), (2, 1)):
        elements = (keys + stages * queries) * (head_dim + value_dim) + 2 * queries * keys
        yield MmaBackwardTiles(
            queries=queries,
            keys=keys,
            head_dim=head_dim,
            value_dim=value_dim,
            threads=32 * warps,
            shared_bytes=elements * problem.dtype.itemsize,
            stages=stages,
            sum_rows=sum_rows(problem),
            scores=_warp_grid(queries, keys, warps),
            query_gradient=_warp_grid(queries, d_query_columns, warps),
            query_gradient_columns=d_query_columns,
            key_gradient=_warp_grid(keys, head_dim, warps),
            value_gradient=_warp_grid(keys, value_dim, warps),
        )


def backward_fits(problem: Problem, tiles: MmaBackwardTiles) -> bool:
    def per_thread(elements: float, warps: WarpGrid) -> float:
        return elements / (32 * warps.down * warps.across)

    kept = per_thread(tiles.keys * tiles.head_dim, tiles.key_gradient)
    kept += per_thread(tiles.keys * tiles.value_dim, tiles.value_gradient)
    scores = per_thread(
        tiles.queries * tiles.keys * (2 + has_derivative(problem) + registers_per_score(problem)), tiles.scores
    )
    d_queries = per_thread(tiles.queries * tiles.query_gradient_columns, tiles.query_gradient)
    return kept + max(scores, d_queries) <= _budget(problem)


def bias_gradient(problem: Problem) -> Iterator[ScoreGradientTiles]:
    head_dim, value_dim = _backward_dims(problem)
    for queries, keys, warps in _least_padded_first(problem, BIAS_GRADIENT):
        yield ScoreGradientTiles(
            queries=queries,
            keys=keys,
            head_dim=head_dim,
            value_dim=value_dim,
            threads=32 * warps,
            shared_bytes=(queries + keys) * (head_dim + value_dim) * problem.dtype.itemsize,
            scores=_warp_grid(queries, keys, warps),
        )


def function_gradient(problem: Problem) -> Iterator[ScoreGradientTiles]:
    """With room for a float32 tile of scores."""
    for tiles in bias_gradient(problem):
        yield replace(tiles, shared_bytes=tiles.shared_bytes + 4 * tiles.queries * (tiles.keys + 1))


def _budget(problem: Problem) -> int:
    """Accumulator registers for each thread. TF32 needs twice the registers for its operands."""
    return 160 if problem.dtype.itemsize == 4 else 196


def _forward_dims(problem: Problem) -> tuple[int, int, int]:
    """As they are held in shared memory, and how many warps divide a row of the output."""
    head_dim, value_dim = (round_up(dim, 8 * problem.dtype.itemsize) for dim in (problem.head_dim, problem.value_dim))
    if value_dim <= 256:
        return head_dim, value_dim, 1
    value_dim = round_up(value_dim, 128)
    return max(round_up(head_dim, 64), value_dim) if problem.config.find(Latent) else head_dim, value_dim, 2


def _backward_dims(problem: Problem) -> tuple[int, int]:
    """Padded so that two or four warps can divide the columns."""
    head_dim, value_dim = (
        round_up(dim, 32 if dim <= 128 else 64 if dim <= 256 else 128) for dim in (problem.head_dim, problem.value_dim)
    )
    return head_dim, value_dim


def _least_padded_first(problem: Problem, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Those that would be mostly padding go last."""
    queries, keys = (max(32, _power_of_two_above(size)) for size in (problem.query_length, problem.key_length))
    return sorted(shapes, key=lambda shape: shape[0] > queries or shape[1] > keys)


def _warp_grid(rows: int, columns: int, warps: int) -> WarpGrid:
    """As many warps as possible, with parts as square as possible: those read the least shared memory."""
    grids = (
        WarpGrid(down, across)
        for down in (8, 4, 2, 1)
        for across in (1, 2, 4, 8)
        if down * across <= warps and rows % (16 * down) == 0 and columns % (16 * across) == 0
    )
    return min(grids, key=lambda grid: (-grid.down * grid.across, rows // grid.down + columns // grid.across))


def _power_of_two_above(size: int) -> int:
    return 1 << (size - 1).bit_length()

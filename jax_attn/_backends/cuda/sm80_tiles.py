"""Tiles of the mma.sync kernels: each pass's candidates, best first, and whether one fits the registers.

The candidates' order is inherited from FlashAttention-2's tuning, not measured. The register budgets are the largest
at which ptxas spills nothing.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jax_attn._backends.cuda import heuristics
from jax_attn._backends.cuda.binding import has_derivative
from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.tiles import (
    Tiles,
    dq_block_rows,
    has_latent_values,
    largest_divisor,
    registers_per_score,
    round_up,
)
from jax_attn._problem import Problem
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.softmax import BatchInvariant
from jax_attn._problem.storage import Ragged, Storage

# (queries, keys, warps)
FORWARD = (
    *((128, keys, 4) for keys in (128, 96, 64, 48, 32)),
    *((128, keys, 8) for keys in (64, 32)),
    *((64, keys, 4) for keys in (64, 32, 16)),
)
WIDE = ((64, 32, 4), (64, 16, 4), (32, 32, 2), (32, 16, 2), (16, 16, 1))  # For the widest heads.
# (queries, keys), with a warp for every 16 queries
TANGENT = (*itertools.product((128, 64), (64, 32)), (64, 16), (32, 32), (32, 16), (16, 32), (16, 16))
# (queries, keys), always with eight warps
BACKWARD = ((128, 128), (64, 128), (64, 64), (32, 64), (16, 64), (32, 32), (16, 32), (16, 16))
# (queries, keys, warps)
BIAS_GRADIENT = ((128, 64, 8), (64, 64, 4), (64, 32, 4), (32, 32, 4), (16, 16, 1))

SHORT = 64  # Up to this many queries, the forward pass is bound by reading K and V.


@dataclass(frozen=True)
class WarpGrid:
    """How many warps divide a GEMM result's rows, and how many its columns."""

    rows: int
    columns: int

    def per_thread(self, elements: float) -> float:
        """How many of a result's elements each thread of these warps holds."""
        return elements / (32 * self.rows * self.columns)


@dataclass(frozen=True, kw_only=True)
class ScoreGradientTiles(Tiles):
    scores: WarpGrid


@dataclass(frozen=True, kw_only=True)
class MmaBackwardTiles(Tiles):
    stages: int  # The buffers for Q and for dO.
    dq_block_rows: int
    scores: WarpGrid
    query_gradient: WarpGrid
    query_gradient_columns: int  # How many columns of dQ one GEMM computes.
    key_gradient: WarpGrid
    value_gradient: WarpGrid

    chosen = ("queries", "keys", "stages", "heads_per_block")


def forward(problem: Problem) -> Iterator[Tiles]:
    itemsize, group = problem.dtype.itemsize, problem.heads // problem.key_heads
    head_dim, _, value_warps = _forward_dims(problem)
    # A ragged batch's tiles are sized for its average sequence. A longer one takes several tiles.
    is_ragged = problem.config.find(Ragged) is not None
    length = min(problem.query_length // problem.batch_shape()[-1] or 1, SHORT) if is_ragged else problem.query_length
    shapes = FORWARD if head_dim <= 256 and value_warps == 1 else WIDE
    if length <= SHORT:
        wanted = length * (group if problem.config.find(Storage) else largest_divisor(group, SHORT // length))
        rows = min(max(16, _next_power_of_two(wanted)), SHORT)
        heights = (rows,) if shapes is FORWARD else [each for each in (64, 32, 16) if each <= rows]
        shapes = tuple((rows, keys, rows // 16) for rows in heights for keys in (64, 32, 16) if keys * itemsize >= 64)
    if problem.config.find(BatchInvariant):
        # Fewer rows come last, for the heads whose usual tiles do not fit with so many keys.
        smaller = ((rows, 0, rows // 16) for rows in (64, 32, 16) if rows < shapes[-1][0])
        keys = _invariant_keys(problem)
        shapes = tuple(dict.fromkeys((rows, keys, warps) for rows, _, warps in (*shapes, *smaller)))

    def packed_heads(queries: int) -> int:
        if length > SHORT:
            return heuristics.heads_to_pack(problem, queries)
        # With a KV cache, as many heads as fit are packed, even if rows are left over, so that it is read only once.
        return largest_divisor(group, queries if problem.config.find(Storage) else queries // length)

    ranked = [forward_candidate(problem, *shape, packed_heads(shape[0])) for shape in shapes]
    ranked.sort(key=lambda tiles: -_useful_warps(problem, tiles))
    ranked.sort(key=lambda tiles: -tiles.packed_heads * (length <= SHORT))
    yield from ranked
    for tiles in ranked[:2]:
        yield from (replace(tiles, splits=splits) for splits in heuristics.splits_to_tune(tiles.splits))


def forward_candidate(
    problem: Problem, queries: int, keys: int, row_warps: int, packed_heads: int, kind: type[Tiles] = Tiles
) -> Tiles:
    """Forward tiles of this shape, with as many splits as fill the GPU."""
    head_dim, value_dim, value_warps = _forward_dims(problem)
    value_buffer_dim = head_dim if has_latent_values(problem) else value_dim
    tiles = kind(
        queries=queries,
        keys=keys,
        head_dim=head_dim,
        value_dim=value_dim,
        threads=32 * row_warps * value_warps,
        shared_bytes=problem.dtype.itemsize * (queries * head_dim + keys * (head_dim + value_buffer_dim)),
        packed_heads=packed_heads,
        value_warps=value_warps,
        summarises_masks=problem.query_length <= SHORT,
    )
    resident = gpu_of(problem).multiprocessors * _useful_warps(problem, tiles) // (row_warps * value_warps)
    return replace(tiles, splits=heuristics.key_splits(problem, resident, queries, packed_heads))


def _useful_warps(problem: Problem, tiles: Tiles) -> int:
    """The warps resident on a multiprocessor, up to the eight that suffice to hide latencies."""
    return min(8, tiles.threads // 32 * gpu_of(problem).blocks_per_multiprocessor(tiles.shared_bytes))


def _invariant_keys(problem: Problem) -> int:
    """The keys in a batch-invariant tile. A row's rounding depends on them, so only the head's size may choose them."""
    row_bytes = max(problem.head_dim, problem.value_dim) * problem.dtype.itemsize
    return 64 if row_bytes <= 256 else 32 if row_bytes <= 1152 else 16


def forward_fits(problem: Problem, tiles: Tiles) -> bool:
    if is_too_large_to_split(problem, tiles, scores_per_thread=48):
        return False
    per_row = tiles.value_dim + tiles.value_warps * tiles.keys * (1 + registers_per_score(problem))
    splits_32_rows = problem.needs_split_tf32 and tiles.queries == tiles.threads  # In each warp.
    budget = 112 if splits_32_rows else min(accumulator_registers(problem), 168)
    return tiles.queries * per_row <= tiles.threads * budget


def tangent(problem: Problem) -> Iterator[Tiles]:
    head_dim, value_dim, value_warps = _forward_dims(problem)
    copies = {each: 1 + (each.tangent() in problem.shapes) for each in (QUERY, KEY, VALUE)}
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
    """Counts the options' registers twice, for their tangents. The narrowest tile is accepted even if it spills."""
    if is_too_large_to_split(problem, tiles, scores_per_thread=16):
        return False
    per_row = tiles.value_dim + tiles.value_warps * tiles.keys * 2 * (1 + registers_per_score(problem))
    return tiles.keys == 16 or tiles.queries * per_row <= tiles.threads * min(accumulator_registers(problem), 168)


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
            dq_block_rows=dq_block_rows(problem),
            scores=warp_grid(queries, keys, warps),
            query_gradient=warp_grid(queries, d_query_columns, warps),
            query_gradient_columns=d_query_columns,
            key_gradient=warp_grid(keys, head_dim, warps),
            value_gradient=warp_grid(keys, value_dim, warps),
        )


def backward_fits(problem: Problem, tiles: MmaBackwardTiles) -> bool:
    if is_too_large_to_split(problem, tiles, scores_per_thread=16):
        return False

    persistent = tiles.key_gradient.per_thread(tiles.keys * tiles.head_dim)
    persistent += tiles.value_gradient.per_thread(tiles.keys * tiles.value_dim)
    per_score = 2 + has_derivative(problem) + registers_per_score(problem)
    scores = tiles.scores.per_thread(tiles.queries * tiles.keys * per_score)
    d_queries = tiles.query_gradient.per_thread(tiles.queries * tiles.query_gradient_columns)
    return persistent + max(scores, d_queries) <= accumulator_registers(problem)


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
            scores=warp_grid(queries, keys, warps),
        )


def score_gradient_fits(problem: Problem, tiles: ScoreGradientTiles) -> bool:
    return not is_too_large_to_split(problem, tiles, scores_per_thread=16)


def function_gradient(problem: Problem) -> Iterator[ScoreGradientTiles]:
    """The tiles of `bias_gradient`, plus shared memory for a float32 tile of scores."""
    for tiles in bias_gradient(problem):
        yield replace(tiles, shared_bytes=tiles.shared_bytes + 4 * tiles.queries * (tiles.keys + 1))


def accumulator_registers(problem: Problem) -> int:
    """The registers that a thread has for accumulators. TF32 leaves fewer, since its operands are twice as large."""
    return 160 if problem.dtype.itemsize == 4 else 196


def is_too_large_to_split(problem: Problem, tiles: Tiles, scores_per_thread: int) -> bool:
    """Split TF32 also holds low parts and partial sums, and ptxas keeps more of them the larger the tile."""
    return problem.needs_split_tf32 and tiles.queries * tiles.keys > scores_per_thread * tiles.threads


def _forward_dims(problem: Problem) -> tuple[int, int, int]:
    """D and Dv as padded in shared memory, and the number of warps that divide the output's columns."""
    head_dim, value_dim = (round_up(dim, 8 * problem.dtype.itemsize) for dim in (problem.head_dim, problem.value_dim))
    if value_dim <= (192 if problem.needs_split_tf32 else 256):
        return head_dim, value_dim, 1
    value_dim = round_up(value_dim, 128)
    return max(round_up(head_dim, 64), value_dim) if has_latent_values(problem) else head_dim, value_dim, 2


def _backward_dims(problem: Problem) -> tuple[int, int]:
    """D and Dv, padded so that two or four warps can divide the columns."""
    head_dim, value_dim = (
        round_up(dim, 32 if dim <= 128 else 64 if dim <= 256 else 128) for dim in (problem.head_dim, problem.value_dim)
    )
    return head_dim, value_dim


def _least_padded_first(problem: Problem, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Moves the tile shapes that would be mostly padding to the end."""
    queries, keys = (max(32, _next_power_of_two(size)) for size in (problem.query_length, problem.key_length))
    return sorted(shapes, key=lambda shape: shape[0] > queries or shape[1] > keys)


def warp_grid(rows: int, columns: int, warps: int) -> WarpGrid:
    """Uses as many warps as possible, with parts as square as possible, which read the least shared memory."""
    grids = (
        WarpGrid(down, across)
        for down in (8, 4, 2, 1)
        for across in (1, 2, 4, 8)
        if down * across <= warps and rows % (16 * down) == 0 and columns % (16 * across) == 0
    )
    return min(grids, key=lambda grid: (-grid.rows * grid.columns, rows // grid.rows + columns // grid.columns))


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()

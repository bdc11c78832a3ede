"""Tiles of the mma.sync kernels: the first candidate that fits the registers and the device's shared memory.

The candidates' order is inherited from FlashAttention-2's tuning, not measured. The register budgets are the largest
at which ptxas spills nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.tiles import Tiles, has_work_per_score, key_splits, largest_divisor, round_up
from jax_attn._problem.problem import Problem

# (queries, keys, warps)
FORWARD = (
    *((128, keys, 4) for keys in (128, 96, 64, 48, 32)),
    *((128, keys, 8) for keys in (64, 32)),
    *((64, keys, 4) for keys in (64, 32, 16)),
)
# (queries, keys), always with eight warps
BACKWARD = ((128, 128), (64, 128), (64, 64), (32, 64), (16, 64), (32, 32), (16, 32), (16, 16))
# (queries, keys, warps)
BIAS_GRADIENT = ((128, 64, 8), (64, 64, 4), (64, 32, 4), (32, 32, 4), (16, 16, 1))

SHORT = 64  # Up to this many queries, the forward pass is bound by reading K and V.


class Split(NamedTuple):
    """How many warps divide a product's rows, and its columns."""

    down: int
    across: int


@dataclass(frozen=True, kw_only=True)
class ForwardTiles(Tiles):
    split_keys: bool


@dataclass(frozen=True, kw_only=True)
class BiasGradientTiles(Tiles):
    scores: Split


@dataclass(frozen=True, kw_only=True)
class BackwardTiles(Tiles):
    stages: int  # Of Q and dO.
    scores: Split
    query_gradient: Split
    query_gradient_columns: int  # How many are computed at a time.
    key_gradient: Split
    value_gradient: Split


def forward(problem: Problem) -> tuple[ForwardTiles, int]:
    """The tiles, and between how many blocks each row of tiles is split."""
    gpu, itemsize = gpu_of(problem), problem.dtype.itemsize
    head_dim, value_dim = (round_up(dim, 8 * itemsize) for dim in (problem.head_dim, problem.value_dim))

    def shared_bytes(queries: int, keys: int) -> int:
        return itemsize * (queries * head_dim + keys * (head_dim + value_dim))

    def resident_warps(queries: int, keys: int, warps: int) -> int:
        return warps * gpu.blocks_per_multiprocessor(shared_bytes(queries, keys))

    def fits_registers(queries: int, keys: int, warps: int) -> bool:
        per_score = 2 if problem.config.dropout_rate else 1.5 if has_work_per_score(problem) else 1
        return queries * (value_dim + keys * per_score) <= 32 * warps * min(_budget(problem), 168)

    fold, candidates = 1, FORWARD
    if problem.query_length <= SHORT:
        fold = largest_divisor(problem.heads // problem.key_heads, SHORT // problem.query_length)
        rows = max(16, _power_of_two_above(problem.query_length * fold))
        candidates = tuple((rows, keys, rows // 16) for keys in (64, 32, 16) if keys * itemsize >= 64)
    # Eight warps on a multiprocessor hide each other's latencies; failing that, as many as can be had.
    queries, keys, warps = max(
        (tile for tile in candidates if fits_registers(*tile)), key=lambda tile: min(resident_warps(*tile), 8)
    )

    blocks = problem.batch * problem.heads // fold * round_up(problem.query_length, queries) // queries
    room = gpu.multiprocessors * min(resident_warps(queries, keys, warps), 8) // warps
    splits = key_splits(problem, blocks, room, queries)
    tiles = ForwardTiles(
        queries=queries,
        keys=keys,
        head_dim=head_dim,
        value_dim=value_dim,
        threads=32 * warps,
        shared_bytes=shared_bytes(queries, keys),
        fold=fold,
        split_keys=splits > 1,
    )
    return tiles, splits


def backward(problem: Problem) -> BackwardTiles:
    head_dim, value_dim = _backward_dims(problem)
    warps, d_query_columns = 8, 128 if head_dim == 256 else head_dim

    def candidate(queries: int, keys: int, stages: int) -> BackwardTiles:
        elements = (keys + stages * queries) * (head_dim + value_dim) + 2 * queries * keys
        return BackwardTiles(
            queries=queries,
            keys=keys,
            head_dim=head_dim,
            value_dim=value_dim,
            threads=32 * warps,
            shared_bytes=elements * problem.dtype.itemsize,
            stages=stages,
            scores=_split(queries, keys, warps),
            query_gradient=_split(queries, d_query_columns, warps),
            query_gradient_columns=d_query_columns,
            key_gradient=_split(keys, head_dim, warps),
            value_gradient=_split(keys, value_dim, warps),
        )

    def fits(tiles: BackwardTiles) -> bool:
        def per_thread(elements: float, split: Split) -> float:
            return elements / (32 * split.down * split.across)

        kept = per_thread(tiles.keys * head_dim, tiles.key_gradient)
        kept += per_thread(tiles.keys * value_dim, tiles.value_gradient)
        scores = per_thread(tiles.queries * tiles.keys * (3 if has_work_per_score(problem) else 2), tiles.scores)
        d_queries = per_thread(tiles.queries * d_query_columns, tiles.query_gradient)
        return kept + max(scores, d_queries) <= _budget(problem) and _fits_problem(tiles, problem)

    return next(filter(fits, (candidate(queries, keys, stages) for queries, keys in BACKWARD for stages in (2, 1))))


def bias_gradient(problem: Problem) -> BiasGradientTiles:
    head_dim, value_dim = _backward_dims(problem)
    candidates = (
        BiasGradientTiles(
            queries=queries,
            keys=keys,
            head_dim=head_dim,
            value_dim=value_dim,
            threads=32 * warps,
            shared_bytes=(queries + keys) * (head_dim + value_dim) * problem.dtype.itemsize,
            scores=_split(queries, keys, warps),
        )
        for queries, keys, warps in BIAS_GRADIENT
    )
    return next(tiles for tiles in candidates if _fits_problem(tiles, problem))


def _budget(problem: Problem) -> int:
    """Accumulator registers for each thread. TF32 needs twice the registers for its operands."""
    return 160 if problem.dtype.itemsize == 4 else 192


def _backward_dims(problem: Problem) -> tuple[int, int]:
    """Padded so that two or four warps can divide the columns."""
    head_dim, value_dim = (round_up(dim, 32 if dim <= 128 else 64) for dim in (problem.head_dim, problem.value_dim))
    return head_dim, value_dim


def _fits_problem(tiles: Tiles, problem: Problem) -> bool:
    """Within shared memory, and not mostly padding."""
    return (
        tiles.shared_bytes <= gpu_of(problem).shared_bytes
        and tiles.queries <= max(32, _power_of_two_above(problem.query_length))
        and tiles.keys <= max(32, _power_of_two_above(problem.key_length))
    )


def _split(rows: int, columns: int, warps: int) -> Split:
    """As many warps as possible, with parts as square as possible: those read the least shared memory."""
    splits = (
        Split(down, across)
        for down in (8, 4, 2, 1)
        for across in (1, 2, 4, 8)
        if down * across <= warps and rows % (16 * down) == 0 and columns % (16 * across) == 0
    )
    return min(splits, key=lambda split: (-split.down * split.across, rows // split.down + columns // split.across))


def _power_of_two_above(size: int) -> int:
    return 1 << (size - 1).bit_length()

"""Tiles of the wgmma kernels: one table of choices, and what follows from a choice.

The table is inherited from FlashAttention-3's tuning where its kernels are alike.
docs/reference/performance.md says how much of it is measured, and `python -m jax_attn tune --defaults` measures all.
Where a call's options leave no registers for the table's choice, it gets the next that fits.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_attn._backends.cuda import heuristics
from jax_attn._backends.cuda.binding import has_derivative
from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.sm80_tiles import SHORT
from jax_attn._backends.cuda.tiles import Tiles, ceil_div, dq_block_rows, registers_per_score, round_up
from jax_attn._problem import Problem
from jax_attn._problem.dropout import Dropout
from jax_attn._problem.masks import KeyLengths, QueryLengths
from jax_attn._problem.operands import KEY, VALUE
from jax_attn._problem.option import Mask
from jax_attn._problem.storage import SCALES_OF, Pages, Ragged, Storage

DIMS = (64, 96, 128, 192, 256)  # A head dim is padded, in shared memory only, to the next of these.

# The registers that ptxas can give to a consumer thread's accumulators, by the number of consumer warpgroups.
_ACCUMULATOR_REGISTERS = {2: 220, 3: 128}
_COPYING_REGISTERS = 8  # What each consumer thread gives up, for a producer that copies K and V with its own threads.


class Forward(NamedTuple):
    queries: int  # 64 for each consumer warpgroup, or for both if they divide a wide latent cache's columns.
    keys: int
    ping_pong: bool = True
    rescale_early: bool = False  # Whether O is rescaled while the next Q K^T runs, instead of before it is issued.
    stages: int = 2


class Backward(NamedTuple):
    queries: int  # 64. With 128 keys it may also be 128.
    keys: int  # 128 for sm90/backward.cu, and fewer for sm90/backward_wide.cu.
    stages: int = 2


class Choices(NamedTuple):
    forward: Forward
    unmasked_forward: Forward  # For calls that skip no tile, where a wider tile wastes nothing.
    backward: Backward


# By (head dim, value head dim). A problem takes the first row that is wide enough in both.
TABLE = {
    (64, 64): Choices(Forward(192, 128), Forward(192, 128), Backward(128, 128)),
    (96, 96): Choices(Forward(128, 128), Forward(128, 176), Backward(64, 128)),
    (128, 128): Choices(Forward(128, 128), Forward(128, 176), Backward(64, 128)),
    (192, 128): Choices(Forward(128, 128, False), Forward(128, 128, False), Backward(64, 128)),
    (192, 192): Choices(Forward(128, 112, False, True), Forward(128, 112, False, True), Backward(64, 96)),
    (256, 256): Choices(Forward(128, 80, False, True), Forward(128, 80, False, True), Backward(64, 80)),
}
# For a latent cache that is wider than the table. Two stages of 64 keys and 576 features just fit beside the queries.
WIDE_LATENT = (Forward(64, 64, ping_pong=False), Forward(64, 32, ping_pong=False, stages=4))


@dataclass(frozen=True, kw_only=True)
class WarpSpecialisedTiles(Tiles):
    stages: int
    producer_registers: int
    consumer_registers: int


@dataclass(frozen=True, kw_only=True)
class ForwardTiles(WarpSpecialisedTiles):
    ping_pong: bool
    rescale_early: bool
    output_via_shared: bool  # Whether TMA stores O from shared memory, or threads from their registers.
    kv_by_tma: bool  # Whether TMA loads K and V, or the producer's threads copy them. See sm90/kv_loader.cuh.
    kv_box_rows: int  # The keys that one TMA load brings. They never straddle a page.

    chosen = (*Forward._fields, "packed_heads", "splits")

    def __str__(self) -> str:
        in_boxes = f", pages loaded by TMA {self.kv_box_rows} keys at a time" * (self.kv_box_rows < self.keys)
        return super().__str__() + (in_boxes if self.kv_by_tma else ", the cache copied by a warpgroup")


@dataclass(frozen=True, kw_only=True)
class BackwardTiles(WarpSpecialisedTiles):
    threads: int = 384
    producer_registers: int = 24
    consumer_registers: int = 240
    dq_block_rows: int
    dq_via_shared: bool  # Whether TMA adds dQ from shared memory, or threads from their registers.

    chosen = (*Backward._fields, "heads_per_block")


@dataclass(frozen=True, kw_only=True)
class TransposedTiles(BackwardTiles):
    """The tiles of sm90/backward.cu."""

    serial_scores: bool  # Whether dP starts only after S is rounded, to reuse its registers.
    score_stages: int  # The buffers for dS.

    @property
    def is_transposed(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class WideTiles(BackwardTiles):
    """The tiles of sm90/backward_wide.cu."""

    output_stages: int  # The buffers for dO.
    query_gradient_slices: int


def _table_row(problem: Problem) -> Choices:
    return next(row for (dim, value), row in TABLE.items() if problem.head_dim <= dim and problem.value_dim <= value)


def is_wide(problem: Problem) -> bool:
    """Whether a head dim exceeds the table's. Only the forward kernel serves that, and only for a latent cache."""
    return max(problem.head_dim, problem.value_dim) > DIMS[-1]


def forward(problem: Problem) -> Iterator[ForwardTiles]:
    """The table's choice, then narrower tiles for options that need registers, then others for the tuner."""
    best, choices = (WIDE_LATENT[0], WIDE_LATENT) if is_wide(problem) else _forward_choices(problem)
    yield from (_forward_tiles(problem, choice) for choice in dict.fromkeys(choices))
    for splits in heuristics.splits_to_tune(_forward_tiles(problem, best).splits):
        yield _forward_tiles(problem, best, splits)


def _forward_choices(problem: Problem) -> tuple[Forward, Sequence[Forward]]:
    """The table's choice for calls that skip tiles, and every choice in order of preference."""
    row = _table_row(problem)
    best = row.forward
    skips_tiles = any(not isinstance(mask, QueryLengths | KeyLengths) for mask in problem.config.find_all(Mask))
    padded, widely_padded = (round_up(problem.key_length, choice.keys) for choice in (best, row.unmasked_forward))
    is_wider = not skips_tiles and not problem.config.find(Pages) and widely_padded <= 1.04 * padded
    if not _tma_reads_kv(problem) or _has_short_sequences(problem):
        best = best._replace(queries=128)
    choices = [row.unmasked_forward._replace(queries=best.queries)] * is_wider + [best]
    choices += [best._replace(queries=128, keys=keys) for keys in range(best.keys, max(best.keys // 2, 48) - 17, -16)]
    key_counts = [best.keys + more for more in (-32, -16, 0, 16, 32, 48)]
    choices += [best._replace(queries=queries, keys=keys) for queries in (128, 192) for keys in key_counts]
    choices += itertools.starmap(Forward, itertools.product([best.queries], [best.keys], *[(False, True)] * 2, (2, 3)))
    if not _tma_reads_kv(problem):  # Each of the producer's 128 threads looks up one key, and needs many registers.
        choices = [choice for choice in choices if choice.queries == 128 and choice.keys <= 128]
    return best, choices


def forward_fits(problem: Problem, tiles: ForwardTiles) -> bool:
    """Whether the registers hold O, a tile of scores, and the previous tile's weights in 16 bits."""
    needed = tiles.value_dim / tiles.value_warps / 2 + tiles.keys / 2 * (1.5 + registers_per_score(problem))
    return needed <= _ACCUMULATOR_REGISTERS[tiles.threads // 128 - 1] - _COPYING_REGISTERS * (not tiles.kv_by_tma)


def _tma_reads_kv(problem: Problem) -> bool:
    """TMA converts nothing, and its boxes must begin at multiples of the swizzle's period, which is 8 rows."""
    pages = problem.config.find(Pages)
    is_as_used = all(
        problem.shapes[x].dtype == problem.dtype and SCALES_OF[x] not in problem.shapes for x in (KEY, VALUE)
    )
    return not problem.config.find(Storage) or (is_as_used and (pages is None or pages.size % 8 == 0))


def _has_short_sequences(problem: Problem) -> bool:
    """Whether some sequences may be decoding from a KV cache."""
    config = problem.config
    return bool(config.find(Ragged) or (config.find(Storage) and problem.query_length <= SHORT))


def _forward_tiles(problem: Problem, choice: Forward, splits: int | None = None) -> ForwardTiles:
    gpu, pages, by_tma = gpu_of(problem), problem.config.find(Pages), _tma_reads_kv(problem)
    pack = heuristics.heads_to_pack_for_a_cache if _has_short_sequences(problem) else heuristics.heads_to_pack
    packed_heads = pack(problem, choice.queries)
    splits = splits or heuristics.key_splits(problem, gpu.multiprocessors, choice.queries, packed_heads)

    if is_wide(problem):  # The values are part of the key tile, and the weights pass through shared memory.
        value_dim, value_warps = round_up(problem.value_dim, 128), 2
        head_dim = max(round_up(problem.head_dim, 64), value_dim)
        needed = 2 * (choice.queries + choice.stages * choice.keys) * head_dim + 128 * (choice.keys + 8) + 256
    else:
        (head_dim, value_dim), value_warps = _padded_dims(problem), 1
        needed = 2 * (choice.queries * head_dim + choice.stages * choice.keys * (head_dim + value_dim)) + 256
    output_bytes = 2 * choice.queries * value_dim
    has_own_box = splits == packed_heads == value_warps == 1 and not problem.config.find(Ragged)
    output_via_shared = has_own_box and needed + output_bytes <= gpu.shared_bytes
    warpgroups = choice.queries // 64 * value_warps
    given_up = 0 if by_tma else _COPYING_REGISTERS
    return ForwardTiles(
        **choice._asdict(),
        head_dim=head_dim,
        value_dim=value_dim,
        threads=128 * (1 + warpgroups),
        shared_bytes=needed + output_via_shared * output_bytes,
        producer_registers=32 if warpgroups == 3 else 40 + 2 * given_up,
        consumer_registers=160 if warpgroups == 3 else 232 - given_up,
        packed_heads=packed_heads,
        splits=splits,
        value_warps=value_warps,
        output_via_shared=output_via_shared,
        kv_by_tma=by_tma,
        kv_box_rows=math.gcd(choice.keys, pages.size) if pages else choice.keys,
    )


def backward(problem: Problem) -> Iterator[BackwardTiles]:
    """The table's choice, then tiles that need fewer registers, then others for the tuner."""
    best = _table_row(problem).backward
    choices = [best, Backward(64, 128), *(Backward(64, keys) for keys in (96, 80, 64, 48))]
    choices += [best._replace(stages=3), Backward(128, 128)]
    for choice in dict.fromkeys(choices):
        yield (_transposed_tiles if choice.keys == 128 else _wide_tiles)(problem, choice)


def backward_fits(problem: Problem, tiles: BackwardTiles) -> bool:
    if isinstance(tiles, WideTiles):
        scores = tiles.keys / 4 * (2 + has_derivative(problem) + registers_per_score(problem))
        needed = _slab_registers(tiles.head_dim, tiles.value_dim, tiles.keys)
        return needed + max(scores, tiles.head_dim / 4 / tiles.query_gradient_slices) <= _ACCUMULATOR_REGISTERS[2]
    assert isinstance(tiles, TransposedTiles)
    if tiles.serial_scores and problem.config.find(Dropout):
        return False  # With serial scores, dV starts before dropout is applied.
    return _transposed_registers(problem, tiles.queries, tiles.serial_scores) <= _ACCUMULATOR_REGISTERS[2]


def _transposed_registers(problem: Problem, queries: int, serial: bool) -> float:
    """A thread's registers for dK and dV, plus the larger of those for the scores and for dQ."""
    head_dim, value_dim = _padded_dims(problem)
    options = registers_per_score(problem)
    per_score = has_derivative(problem) + (max(1.5, 1 + options) if serial else 2 + options)
    return (head_dim + value_dim) / 2 + max(queries / 2 * per_score, queries * head_dim / 256)


def _slab_registers(head_dim: int, value_dim: int, keys: int) -> int:
    return ceil_div(head_dim + value_dim, 128) * keys // 2


def _transposed_tiles(problem: Problem, choice: Backward) -> TransposedTiles:
    head_dim, value_dim = _padded_dims(problem)
    score_bytes = 2 * choice.queries * choice.keys
    needed = 2 * (choice.keys + choice.stages * choice.queries) * (head_dim + value_dim) + score_bytes
    needed, via_shared, second_stage = _add_optional(problem, choice, needed, head_dim, score_bytes)
    is_tight = _transposed_registers(problem, 64, serial=False) > _ACCUMULATOR_REGISTERS[2]
    return TransposedTiles(
        **choice._asdict(),
        head_dim=head_dim,
        value_dim=value_dim,
        shared_bytes=needed,
        dq_block_rows=dq_block_rows(problem),
        dq_via_shared=via_shared,
        serial_scores=is_tight and choice.queries == 64,
        score_stages=1 + second_stage,
    )


def _wide_tiles(problem: Problem, choice: Backward) -> WideTiles:
    head_dim, value_dim = (round_up(dim, 64) for dim in _padded_dims(problem))
    d_output_bytes = 2 * 64 * value_dim
    needed = 2 * (choice.keys * (head_dim + value_dim + 2 * 64) + choice.stages * 64 * head_dim) + d_output_bytes
    needed, via_shared, second_stage = _add_optional(problem, choice, needed, head_dim, d_output_bytes)
    is_tight = _slab_registers(head_dim, value_dim, choice.keys) + head_dim // 4 > _ACCUMULATOR_REGISTERS[2]
    return WideTiles(
        **choice._asdict(),
        head_dim=head_dim,
        value_dim=value_dim,
        shared_bytes=needed,
        dq_block_rows=dq_block_rows(problem),
        dq_via_shared=via_shared,
        output_stages=1 + second_stage,
        query_gradient_slices=2 if is_tight and head_dim == 256 else 1,
    )


def _add_optional(problem: Problem, choice: Backward, needed: int, head_dim: int, stage: int) -> tuple[int, bool, bool]:
    """Adds a dQ tile and then `stage` bytes to `needed` shared bytes, as far as they fit. Also says which fitted."""
    limit, d_query_bytes = gpu_of(problem).shared_bytes, 4 * choice.queries * head_dim
    needed += 12 * choice.stages * choice.queries + 256  # Statistics and barriers.
    has_d_query = dq_block_rows(problem) == 16 and needed + d_query_bytes <= limit
    needed += has_d_query * d_query_bytes
    has_stage = needed + stage <= limit
    return needed + has_stage * stage, has_d_query, has_stage


def _padded_dims(problem: Problem) -> tuple[int, int]:
    head_dim, value_dim = (min(d for d in DIMS if d >= dim) for dim in (problem.head_dim, problem.value_dim))
    return head_dim, value_dim

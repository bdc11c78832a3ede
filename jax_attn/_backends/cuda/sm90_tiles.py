"""Tiles of the wgmma kernels: one table of choices, and what follows from a choice.

The table is inherited from FlashAttention-3's tuning where its kernels are alike, and otherwise is the largest tile at
which ptxas spills nothing. None of it is measured; scripts/tune_sm90.py prints a measured one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jax_attn._backends.cuda.binding import has_derivative
from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.tiles import Tiles, ceil_div, key_splits, registers_per_score
from jax_attn._problem.dropout import Dropout
from jax_attn._problem.problem import Problem

DIMS = (64, 96, 128, 192, 256)  # A head dim is padded, in shared memory only, to the next of these.

_ACCUMULATORS = 216  # Of a consumer's 240 registers, as many as ptxas can give to wgmma.


class Forward(NamedTuple):
    queries: int  # 64 for each consumer warpgroup.
    keys: int
    ping_pong: bool = True
    rescale_early: bool = False  # Whether O is rescaled under the next Q K^T, and not ahead of it.
    stages: int = 2


class Backward(NamedTuple):
    queries: int  # 64 or 128, and so are the keys.
    keys: int
    stages: int = 2


class Tuning(NamedTuple):
    """The small choices leave room for options that need registers for each score, such as a bias or dropout."""

    forward: Forward
    small_forward: Forward
    backward: Backward
    small_backward: Backward


# By (head dim, value head dim). A problem takes the first row that is wide enough in both.
TABLE = {
    (64, 64): Tuning(Forward(192, 128), Forward(128, 96), Backward(128, 128), Backward(64, 128)),
    (96, 96): Tuning(Forward(128, 128), Forward(128, 96), Backward(64, 128), Backward(64, 128)),
    (128, 128): Tuning(Forward(128, 128), Forward(128, 64), Backward(64, 128), Backward(64, 128)),
    (192, 128): Tuning(Forward(128, 128, False), Forward(128, 64, False), Backward(64, 128), Backward(64, 64)),
    (192, 192): Tuning(
        Forward(128, 112, False, True), Forward(128, 64, False, True), Backward(64, 64), Backward(64, 64)
    ),
    (256, 256): Tuning(
        Forward(128, 80, False, True), Forward(128, 32, False, True), Backward(64, 64), Backward(64, 64)
    ),
}


@dataclass(frozen=True, kw_only=True)
class SpecialisedTiles(Tiles):
    stages: int
    producer_registers: int
    consumer_registers: int

    @property
    def consumer_groups(self) -> int:
        return self.threads // 128 - 1


@dataclass(frozen=True, kw_only=True)
class ForwardTiles(SpecialisedTiles):
    ping_pong: bool
    rescale_early: bool
    stages_output: bool  # Whether O leaves by TMA, or straight from the registers.


@dataclass(frozen=True, kw_only=True)
class BackwardTiles(SpecialisedTiles):
    serial_scores: bool  # Whether dP waits for S's registers. See `Feed` in sm90/backward.cu.
    score_stages: int
    stages_query_gradient: bool

    def warpgroup_columns(self, rows: int, columns: int) -> int:
        """How many columns of a result each consumer warpgroup takes, as `WarpgroupTile` in sm90/backward.cu."""
        return columns * (rows // 64) // self.consumer_groups


def row_of(problem: Problem) -> Tuning:
    return next(row for (dim, value), row in TABLE.items() if problem.head_dim <= dim and problem.value_dim <= value)


def forward(problem: Problem) -> Iterator[ForwardTiles]:
    row = row_of(problem)
    for choice in (row.small_forward,) if registers_per_score(problem) else (row.forward, row.small_forward):
        yield _forward_tiles(problem, choice)


def backward(problem: Problem) -> Iterator[BackwardTiles]:
    row = row_of(problem)
    for choice in (row.small_backward,) if registers_per_score(problem) else (row.backward, row.small_backward):
        yield _backward_tiles(problem, choice)
    yield _backward_tiles(problem, Backward(64, 64))


def backward_fits(problem: Problem, tiles: BackwardTiles) -> bool:
    if tiles.serial_scores and problem.config.find(Dropout):
        return False  # There dV starts before the weights are dropped.
    # A change's derivative is a third array of scores, beside dK and dV.
    needed = (tiles.head_dim + tiles.value_dim + 3 * tiles.queries) // 2
    return not (has_derivative(problem) and tiles.keys == 128 and needed > _ACCUMULATORS)


def _forward_tiles(problem: Problem, choice: Forward) -> ForwardTiles:
    gpu = gpu_of(problem)
    head_dim, value_dim = _padded_dims(problem)
    blocks = problem.batch * problem.heads * ceil_div(problem.query_length, choice.queries)
    splits = key_splits(problem, blocks, gpu.multiprocessors, choice.queries)

    needed = 2 * (choice.queries * head_dim + choice.stages * choice.keys * (head_dim + value_dim)) + 256
    output_bytes = 2 * choice.queries * value_dim
    is_narrow = splits == 1 and problem.config.result_dtype("output", problem.dtype) == problem.dtype
    stages_output = is_narrow and needed + output_bytes <= gpu.shared_bytes
    groups = choice.queries // 64
    return ForwardTiles(
        **choice._asdict(),
        head_dim=head_dim,
        value_dim=value_dim,
        threads=128 * (1 + groups),
        shared_bytes=needed + stages_output * output_bytes,
        producer_registers=32 if groups == 3 else 40,
        consumer_registers=160 if groups == 3 else 232,
        splits=splits,
        stages_output=stages_output,
    )


def _backward_tiles(problem: Problem, choice: Backward) -> BackwardTiles:
    """What shared memory has to spare goes first to dQ, and then to a second stage of the scores."""
    limit = gpu_of(problem).shared_bytes
    head_dim, value_dim = _padded_dims(problem)
    kept = (head_dim + value_dim) // 2  # Registers for dK and dV, at 128 keys.

    score_bytes = 2 * choice.queries * choice.keys * (2 if choice.keys == 64 else 1)
    d_query_bytes = 4 * choice.queries * head_dim
    needed = 2 * (choice.keys + choice.stages * choice.queries) * (head_dim + value_dim) + score_bytes
    needed += 12 * choice.stages * choice.queries + 256  # Statistics and barriers.
    stages_query_gradient = needed + d_query_bytes <= limit
    needed += stages_query_gradient * d_query_bytes
    score_stages = 2 if needed + score_bytes <= limit else 1
    return BackwardTiles(
        **choice._asdict(),
        head_dim=head_dim,
        value_dim=value_dim,
        threads=384,
        shared_bytes=needed + (score_stages - 1) * score_bytes,
        producer_registers=24,
        consumer_registers=240,
        serial_scores=choice.keys == 128 and kept + choice.queries > _ACCUMULATORS,
        score_stages=score_stages,
        stages_query_gradient=stages_query_gradient,
    )


def _padded_dims(problem: Problem) -> tuple[int, int]:
    head_dim, value_dim = (min(d for d in DIMS if d >= dim) for dim in (problem.head_dim, problem.value_dim))
    return head_dim, value_dim

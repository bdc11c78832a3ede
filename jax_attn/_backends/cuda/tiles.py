"""What the tiles of every kernel have in common."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from jax_attn._backends.cuda.gpus import Gpu
from jax_attn._problem.operands import OUTPUT
from jax_attn._problem.problem import Problem
from jax_attn._problem.scores import BIAS
from jax_attn._problem.storage import Pages
from jax_attn._problem.tuning import Settings

_MOST_SPLITS, _MOST_PARTIAL_BYTES = 128, 128 << 20
_MOST_REGISTERS_PER_SCORE = 1.5  # Beyond that, some head dims would have no tile. A long function may then spill.


@dataclass(frozen=True, kw_only=True)
class Tiles:
    queries: int  # Rows of the tile, if it packs heads.
    keys: int
    head_dim: int  # As held in shared memory: padded with zeros.
    value_dim: int
    threads: int
    shared_bytes: int
    packed_heads: int = 1  # Pack-GQA: how many query heads of one key head have their rows in a tile.
    splits: int = 1  # Split-KV: between how many blocks each row of tiles is divided, at most.
    value_warps: int = 1  # On mma.sync, between how many warps each row of the output is divided.
    heads_per_block: int = 0  # How many heads of a group a backward block sums over. 0 leaves it to the schedule.
    section_heads: int = 0  # Likewise, how many heads the order of the blocks takes at a time.

    # The fields that tell a pass's candidates apart. The tuning file stores them by these names.
    chosen: ClassVar[tuple[str, ...]] = ("queries", "keys", "threads", "packed_heads", "splits")

    def __str__(self) -> str:
        return (
            f"tiles of {self.queries} queries x {self.keys} keys, {self.threads} threads, "
            f"{self.shared_bytes:,} bytes of shared memory"
            + f", {self.packed_heads} heads in a tile" * (self.packed_heads > 1)
            + f", {self.value_warps} warps for each row" * (self.value_warps > 1)
            + f", keys split {self.splits} ways" * (self.splits > 1)
            + f", {self.heads_per_block} of a group's heads in a block" * (self.heads_per_block > 0)
        )

    def settings(self) -> Settings:
        return Settings.create(**{name: getattr(self, name) for name in self.chosen})

    def constants(self) -> dict[str, Any]:
        """The members of the kernel's `Tiles`. How the work is divided is an argument, and needs no new kernel."""
        fields = dataclasses.asdict(self)
        del fields["heads_per_block"], fields["section_heads"]
        return fields | {"split_keys": fields.pop("splits") > 1}

    @property
    def is_transposed(self) -> bool:
        """Whether the kernel's scores have a row for each key."""
        return False

    @property
    def positions(self) -> int:
        """How many of a head's queries a tile holds."""
        return self.queries // self.packed_heads

    def blocks_per_multiprocessor(self, gpu: Gpu) -> int:
        """The kernels take nearly all the registers that a thread may have."""
        return max(1, min(gpu.blocks_per_multiprocessor(self.shared_bytes), 256 // self.threads))

    def query_tiles(self, problem: Problem) -> int:
        return ceil_div(problem.query_length, self.positions)

    def key_tiles(self, problem: Problem) -> int:
        return ceil_div(problem.key_length, self.keys)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def largest_divisor(number: int, at_most: int) -> int:
    """At least 1."""
    return max(divisor for divisor in range(1, max(at_most, 1) + 1) if number % divisor == 0)


def sum_rows(problem: Problem) -> int:
    """The height of the blocks of dQ's sums, in attention/query_gradient.cuh."""
    return next(rows for rows in (1, 4, 16) if rows >= min(problem.query_length, 16))


def heads_to_pack(problem: Problem, rows: int) -> int:
    """How many heads share tiles of so many rows: several only where that saves a tenth of the tiles."""

    def tiles_per_head(packed: int) -> float:
        return ceil_div(problem.query_length * packed, rows) / packed

    group = problem.heads // problem.key_heads
    best = min((packed for packed in (1, 2, 4, 8) if group % packed == 0), key=tiles_per_head)
    return best if tiles_per_head(best) < 0.9 * tiles_per_head(1) else 1


def key_splits(problem: Problem, room: int, rows: int, packed_heads: int) -> int:
    """Between how many blocks each row of tiles is split, where the device has `room` for so many blocks.

    Only to occupy idle multiprocessors, and so that each block has enough keys to outweigh its partial result.
    """
    blocks = problem.heads // packed_heads
    most = min(problem.key_length // shortest_split(rows), _MOST_SPLITS)
    if lists_jobs(problem):  # One sequence may have nearly all the keys.
        most = min(most, _MOST_PARTIAL_BYTES // max(4 * problem.results()[OUTPUT].size, 1))
    else:
        blocks *= problem.batch * ceil_div(problem.query_length * packed_heads, rows)
    return max(1, min(room // max(blocks, 1), most))


def shortest_split(rows: int) -> int:
    return max(4 * rows, 128)


def lists_jobs(problem: Problem) -> bool:
    """Whether the forward pass divides its work by the sequences' real lengths."""
    return problem.config.find(Pages) is not None


def other_splits(splits: int) -> list[int]:
    """What is worth timing beside `key_splits`."""
    return [] if splits == 1 else sorted({1, ceil_div(splits, 4), ceil_div(splits, 2), min(2 * splits, _MOST_SPLITS)})


def registers_per_score(problem: Problem) -> float:
    """What the options need beside the score itself.

    They apply one after another, so the dearest counts. But a bias is on its way while the others apply.
    """
    needed = max((option.registers_per_score for option in problem.config.options), default=0)
    if bias := problem.shapes.get(BIAS):
        queries, keys = bias.shape[-2:]
        needed += 0.5 if 1 in (queries, keys) or (bias.dtype.itemsize == 2 and keys % 2 == 0) else 1
    return min(needed, _MOST_REGISTERS_PER_SCORE)

"""The tile configuration that every kernel has."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from jax_attn._backends.cuda.gpus import Gpu
from jax_attn._problem import Problem, Settings
from jax_attn._problem.scores import BIAS
from jax_attn._problem.sparse import ValuesInKeys
from jax_attn._problem.storage import Latent

_MAX_REGISTERS_PER_SCORE = 1.5  # Beyond that, some head dims would have no tile. A long function may then spill.


@dataclass(frozen=True, kw_only=True)
class Tiles:
    queries: int  # The tile's rows. With pack-GQA they are divided among the packed heads.
    keys: int
    head_dim: int  # This and `value_dim` are as in shared memory, where they are padded with zeros.
    value_dim: int
    threads: int
    shared_bytes: int
    packed_heads: int = 1  # Pack-GQA: how many query heads of one key head have their rows in a tile.
    splits: int = 1  # Split-KV: the most blocks that divide one query tile's keys.
    value_warps: int = 1  # How many warps divide the columns of the output.
    summarises_masks: bool = False  # Whether the kernel itself, and not XLA, summarises the masks that are arrays.
    heads_per_block: int = 0  # How many heads of a group a backward block sums over. 0 leaves it to the schedule.
    section_heads: int = 0  # The heads in a section of the block order (schedule.py). 0 leaves it to the schedule.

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

    def constants(self) -> dict[str, object]:
        """The members of the kernel's `Tiles`. Scheduling choices are run-time parameters, and need no new kernel."""
        fields = dataclasses.asdict(self)
        del fields["heads_per_block"], fields["section_heads"]
        return fields | {"split_kv": fields.pop("splits") > 1}

    @property
    def is_transposed(self) -> bool:
        """Whether the kernel holds the scores transposed, with a row for each key."""
        return False

    @property
    def positions(self) -> int:
        """How many query positions a tile covers."""
        return self.queries // self.packed_heads

    def blocks_per_multiprocessor(self, gpu: Gpu) -> int:
        """How many blocks are resident at once, assuming that each thread takes nearly all 255 registers."""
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
    """The largest divisor of `number` that is at most `at_most`, or 1."""
    return max(divisor for divisor in range(1, max(at_most, 1) + 1) if number % divisor == 0)


def has_latent_values(problem: Problem) -> bool:
    """Whether the values are the keys' first features, so that a tile of keys holds them too."""
    return any(map(problem.config.find, (Latent, ValuesInKeys)))


def dq_block_rows(problem: Problem) -> int:
    """The rows in each block of the dQ accumulator, which attention/query_gradient.cuh describes."""
    return next(rows for rows in (1, 4, 16) if rows >= min(problem.query_length, 16))


def registers_per_score(problem: Problem) -> float:
    """The registers that the options need for each score, besides the score itself.

    Options apply one after another, so the largest need counts. A bias adds to that, since it loads during the others.
    """
    needed = max((option.registers_per_score for option in problem.config.options), default=0)
    if bias := problem.shapes.get(BIAS):
        queries, keys = bias.shape[-2:]
        needed += 0.5 if 1 in (queries, keys) or (bias.dtype.itemsize == 2 and keys % 2 == 0) else 1
    return min(needed, _MAX_REGISTERS_PER_SCORE)

"""What the tiles of every kernel have in common."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from jax_attn._problem.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Tiles:
    queries: int
    keys: int
    head_dim: int  # As held in shared memory: padded with zeros.
    value_dim: int
    threads: int
    shared_bytes: int
    packed_heads: int = 1  # Pack-GQA: how many query heads of one key head have their rows in a tile.
    splits: int = 1  # Split-KV: between how many blocks each row of tiles is divided.

    def __str__(self) -> str:
        return (
            f"tiles of {self.queries} queries x {self.keys} keys, {self.threads} threads, "
            f"{self.shared_bytes:,} bytes of shared memory"
            + f", {self.packed_heads} heads in a tile" * (self.packed_heads > 1)
            + f", keys split {self.splits} ways" * (self.splits > 1)
        )

    def constants(self) -> dict[str, Any]:
        """The members of the kernel's `Tiles`. The number of splits is an argument, so that it needs no new kernel."""
        fields = dataclasses.asdict(self)
        return fields | {"split_keys": fields.pop("splits") > 1}

    def query_tiles(self, problem: Problem) -> int:
        return ceil_div(problem.query_length, self.queries)

    def key_tiles(self, problem: Problem) -> int:
        return ceil_div(problem.key_length, self.keys)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def largest_divisor(number: int, at_most: int) -> int:
    """At least 1."""
    return max(divisor for divisor in range(1, max(at_most, 1) + 1) if number % divisor == 0)


def key_splits(problem: Problem, blocks: int, room: int, queries: int) -> int:
    """Between how many blocks each of `blocks` rows of tiles is split, where the device has `room` for so many blocks.

    Only to occupy idle multiprocessors, and so that each block has enough keys to outweigh its partial result.
    """
    return max(1, min(room // max(blocks, 1), problem.key_length // max(4 * queries, 128), 128))


def registers_per_score(problem: Problem) -> float:
    """What the options need beside the score itself. They apply one after another, so the dearest counts."""
    return max((option.registers_per_score for option in problem.config.options), default=0)

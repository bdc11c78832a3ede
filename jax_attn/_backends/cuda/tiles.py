"""What the tiles of every kernel have in common. Each field becomes a constant in the kernel's `Tiles`."""

from dataclasses import dataclass

from jax_attn._problem.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Tiles:
    queries: int
    keys: int
    head_dim: int  # As held in shared memory: padded with zeros.
    value_dim: int
    threads: int
    shared_bytes: int
    fold: int = 1  # How many query heads share the rows of a tile.

    def __str__(self) -> str:
        return (
            f"tiles of {self.queries} queries x {self.keys} keys, {self.threads} threads, "
            f"{self.shared_bytes:,} bytes of shared memory"
        )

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


def has_work_per_score(problem: Problem) -> bool:
    """Whether an option needs registers for each score, beside the score itself."""
    shapes = problem.shapes
    operands = (shapes.bias, shapes.mask, shapes.query_segments, shapes.slopes, shapes.query_noise)
    return problem.config.soft_cap is not None or any(operand is not None for operand in operands)

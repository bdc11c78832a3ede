"""Tiles of the sparse kernels, best first. Their rows are heads of one query, and their columns places in its list.

A key is loaded once for each tile of heads, so the candidates with the most heads come first. Their order is reasoned,
not measured.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax_attn._backends.cuda import chosen_keys, heuristics, sm80_tiles
from jax_attn._backends.cuda.binding import has_derivative
from jax_attn._backends.cuda.sm80_tiles import WarpGrid, warp_grid
from jax_attn._backends.cuda.tiles import Tiles, ceil_div, has_latent_values, largest_divisor, round_up
from jax_attn._problem import Problem

_ROWS = (128, 64, 32, 16)
_KEYS = (32, 16)  # Each lane of a warp holds one of a tile's keys.
_MAX_THREADS = 256  # Each may then have 255 registers.


@dataclass(frozen=True, kw_only=True)
class SparseTiles(Tiles):
    """They all have `summarises_masks`, since they look at each chosen key's segment id and need nothing from XLA."""

    def __str__(self) -> str:
        return (
            f"tiles of {self.packed_heads} of a query's heads in {self.queries} rows x {self.keys} gathered keys, "
            f"{self.threads} threads, {self.shared_bytes:,} bytes of shared memory"
            + f", lists split {self.splits} ways"
            * (self.splits > 1)
        )

    @property
    def positions(self) -> int:
        return 1

    def key_tiles(self, problem: Problem) -> int:
        return ceil_div(chosen_keys.places(problem), self.keys)


@dataclass(frozen=True, kw_only=True)
class SparseBackwardTiles(SparseTiles):
    scores: WarpGrid
    query_gradient: WarpGrid
    key_gradient: WarpGrid
    key_gradient_columns: int  # How many columns of dK or dV one GEMM computes.


def forward(problem: Problem) -> Iterator[Tiles]:
    candidates = (
        sm80_tiles.forward_candidate(problem, rows, keys, rows // 16, heads, SparseTiles)
        for (rows, heads), keys in itertools.product(_rows_and_heads(problem), _KEYS)
    )
    for tiles in (replace(each, summarises_masks=True) for each in candidates if each.threads <= _MAX_THREADS):
        yield tiles
        if tiles.keys == _KEYS[0]:
            yield from (replace(tiles, splits=splits) for splits in heuristics.splits_to_tune(tiles.splits))


def entry_weights(problem: Problem, forward_tiles: Tiles) -> Tiles:
    """The forward kernel's rows and keys. Without the values, they need less shared memory than there."""
    rows, keys, warps = forward_tiles.queries, forward_tiles.keys, forward_tiles.queries // 16
    shared_bytes = (rows + keys) * forward_tiles.head_dim * problem.dtype.itemsize + 4 * warps * keys
    return replace(forward_tiles, threads=32 * warps, shared_bytes=shared_bytes, splits=1, value_warps=1)


def backward(problem: Problem) -> Iterator[SparseBackwardTiles]:
    is_latent = has_latent_values(problem)
    # Latent values are read from the keys' tile, whose panels must then be as wide as theirs.
    head_dim, value_dim = (
        round_up(dim, 64 if is_latent or dim > 128 else 32) for dim in (problem.head_dim, problem.value_dim)
    )
    columns = math.gcd(head_dim, value_dim, 64)
    for (rows, heads), keys in itertools.product(_rows_and_heads(problem), _KEYS):
        warps = 4 if rows * head_dim <= 32 * 128 else 8
        elements = rows * (head_dim + value_dim + 2 * keys) + keys * (head_dim + value_dim * (not is_latent))
        yield SparseBackwardTiles(
            queries=rows,
            keys=keys,
            head_dim=head_dim,
            value_dim=value_dim,
            threads=32 * warps,
            shared_bytes=elements * problem.dtype.itemsize,
            packed_heads=heads,
            summarises_masks=True,
            scores=warp_grid(rows, keys, warps),
            query_gradient=warp_grid(rows, head_dim, warps),
            key_gradient=warp_grid(keys, columns, warps),
            key_gradient_columns=columns,
        )


def backward_fits(problem: Problem, tiles: SparseBackwardTiles) -> bool:
    if sm80_tiles.is_too_large_to_split(problem, tiles, scores_per_thread=8):
        return False
    d_queries = tiles.query_gradient.per_thread(tiles.queries * tiles.head_dim)
    scores = tiles.scores.per_thread(tiles.queries * tiles.keys * (2 + has_derivative(problem)))
    d_keys = tiles.key_gradient.per_thread(tiles.keys * tiles.key_gradient_columns)
    return d_queries + max(scores, d_keys) <= sm80_tiles.accumulator_registers(problem)


def _rows_and_heads(problem: Problem) -> list[tuple[int, int]]:
    """Each tile height with the most heads of a group that it holds, unless those would fit a lower tile."""
    heights = ((rows, largest_divisor(problem.heads // problem.key_heads, rows)) for rows in _ROWS)
    return [(rows, heads) for rows, heads in heights if rows == _ROWS[-1] or 2 * heads > rows]

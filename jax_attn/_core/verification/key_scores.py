"""The test cases for the scoring kernel of `top_keys`. Their numbers are small integers, so every sum is exact."""

from dataclasses import dataclass

import numpy as np

from jax_attn._backends.cuda.ranking import KEY_SCORES, WANTED_TILES
from jax_attn._core.verification import comparison
from jax_attn._core.verification.comparison import Deviation
from jax_attn._core.verification.sample_specs import HostArrays
from jax_attn._problem import Problem
from jax_attn._problem.kernel_use import KernelUse
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.ranking import HEAD_WEIGHTS

_BATCH = _KEY_HEADS = 2


@dataclass(frozen=True)
class KeyScoresCase:
    problem: Problem
    inputs: HostArrays
    expected: np.ndarray
    is_wanted: np.ndarray  # [T,S]
    description = "full, cut and skipped tiles, and a key of NaN"

    def deviation_of(self, got: HostArrays) -> Deviation:
        scores, expected = got[KEY_SCORES][..., self.is_wanted], self.expected[..., self.is_wanted]
        are_nan = np.isnan(scores) & np.isnan(expected)
        error = comparison.relative_error(np.where(are_nan, 0, scores), np.where(are_nan, 0, expected))
        return Deviation(error, KEY_SCORES.name, comparison.tolerance(np.float32, "cpu"))


def cases_for(kernel: KernelUse) -> list[KeyScoresCase]:
    """They have the same shapes, and are so many that the last is a CUDA graph's replay."""
    return [_draw(kernel, seed) for seed in range(comparison.RUNS_UNTIL_REPLAY)]


def _draw(kernel: KernelUse, seed: int) -> KeyScoresCase:
    call, tile, rng = kernel.problem, kernel.tile, np.random.default_rng(seed)
    queries, keys, group = tile.queries + 3, 2 * tile.keys - 1, call.heads // call.key_heads
    query = rng.integers(-3, 4, (_BATCH, _KEY_HEADS, group, queries, call.head_dim)).astype(np.float32)
    key_batch = 1 if call.is_shared(KEY) else _BATCH
    key = rng.integers(-3, 4, (key_batch, _KEY_HEADS, keys, call.head_dim)).astype(np.float32)
    key[0, 0, seed, -1] = np.nan
    weights = rng.integers(-2, 4, query.shape[:-1]).astype(np.float32)
    with np.errstate(invalid="ignore"):
        expected = (weights[..., None] * np.maximum(query @ key[:, :, None].swapaxes(-1, -2), 0)).sum(axis=2)

    def as_input(heads_first: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(heads_first, -2, call.config.layout.length_axis), call.dtype)

    wanted_tiles = np.arange(4).reshape(2, 2) != seed + 1
    inputs = {
        QUERY: as_input(query.reshape(_BATCH, -1, queries, call.head_dim)),
        KEY: as_input(key),
        VALUE: as_input(key),
        HEAD_WEIGHTS: weights.reshape(_BATCH, -1, queries),
        WANTED_TILES: wanted_tiles,
    }
    is_wanted = wanted_tiles.repeat(tile.queries, axis=0).repeat(tile.keys, axis=1)[:queries, :keys]
    return KeyScoresCase(Problem.create(call.config, call.target, inputs), inputs, expected, is_wanted)

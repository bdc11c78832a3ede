"""The arrays of a sample, made on the host so that they cost no compilation.

Queries and keys are small multiples of a quarter. So their products are exact, on any tensor core and in any order of
summation, and the tolerance is left for the weights' rounding alone.

Two features of the queries and keys are special. One raises the scores at the tiles' corners, until a single one
that is wrongly hidden or shown changes its row by far more than the tolerance. The other moves whole rows far from 0.
"""

from dataclasses import dataclass, replace

import numpy as np

from jax_attn._core.verification.sample_calls import Purpose, SampleSizes
from jax_attn._core.verification.sample_functions import function_operands
from jax_attn._core.verification.sample_masks import HostArrays, masks_for
from jax_attn._core.verification.sample_storage import as_stored
from jax_attn._mods.options import ScoreMod
from jax_attn._problem.dropout import KEY_NOISE, QUERY_NOISE, Dropout
from jax_attn._problem.layout import Layout
from jax_attn._problem.masks import KEY_LENGTHS, QUERY_LENGTHS
from jax_attn._problem.operands import D_LOG_SUM_EXP, D_OUTPUT, KEY, QUERY, VALUE, Operand
from jax_attn._problem.problem import Problem
from jax_attn._problem.scores import BIAS, SCALES, SLOPES
from jax_attn._problem.softmax import SINKS, OutputRemainder, Sinks
from jax_attn._problem.storage import Latent, Pages, Ragged, Storage, ValueScales

_CORNER_KEY, _CORNER_SCORE = 8, 6
_SHIFT_KEY = 12
# Beside such scores, a key of zeros that should be hidden takes all the weight. And cuDNN has given NaN for them.
_LOW_SHIFT = -120
_HIGH_SHIFT = 600  # Just beyond what the kernels fuse with the scale.
_ATTEMPTS_WITH_SIGNS = 9  # Later ones have positive scores, for a function that needs those.


@dataclass(frozen=True)
class Sample:
    sizes: SampleSizes
    arrays: HostArrays  # In the call's layout and dtypes.
    special_features: tuple[int, ...]  # Their gradients are huge, or sums that cancel.

    @property
    def problem(self) -> Problem:
        """Planned for two multiprocessors, so that each persistent block takes several jobs."""
        return Problem.create(self.sizes.config, replace(self.sizes.use.problem.target, multiprocessors=2), self.arrays)


def has_constant_value(sizes: SampleSizes) -> bool:
    """Whether the values' last feature is 1, which the output and its remainder must then add up to exactly."""
    config = sizes.config
    return bool(config.find(OutputRemainder)) and not any(map(config.find, (Dropout, Sinks, Latent, ValueScales)))


def draw_sample(sizes: SampleSizes, seed: int, attempt: int = 0, is_extreme: bool = False) -> Sample:
    """An extreme one has huge scores, and an example without keys."""
    rng, problem, config = np.random.default_rng([seed, attempt]), sizes.use.problem, sizes.config
    found = masks_for(sizes, rng, with_empty_example=is_extreme) | function_operands(sizes, rng, attempt)
    found |= _per_head(sizes, rng) | _inputs(sizes, rng, attempt)
    special_features = _add_special_features(sizes, rng, found, is_extreme)
    if BIAS in problem.shapes:
        found[BIAS] = _bias(sizes, rng)
    for operand in (operand for direction in config.directions for operand in direction.operands):
        found[operand] = _tangent(rng, found, operand, special_features, is_extreme)
    _poison_beyond_lengths(sizes, found)
    if config.find(Storage):
        found |= as_stored(sizes, rng, found[KEY], found[VALUE])

    dtypes = {name: x.dtype for name, x in problem.shapes.items()}
    if sizes.walks_queries:
        dtypes[D_OUTPUT] = problem.dtype
        # Without this, a row's score gradients sum to 0, and those of slopes and of functions' operands would cancel.
        if config.find(ScoreMod) or SLOPES.gradient in sizes.use.pass_.results(config):
            dtypes[D_LOG_SUM_EXP] = np.dtype(np.float32)
    arrays = {name: _in_layout(sizes, name, found[name].astype(dtype)) for name, dtype in dtypes.items()}
    return Sample(sizes, arrays, special_features)


def _on_grid(rng: np.random.Generator, shape: tuple[int, ...], steps: int) -> np.ndarray:
    """Normal values below 4, in so many steps to the unit."""
    return (steps * rng.standard_normal(shape, np.float32)).round().clip(1 - 4 * steps, 4 * steps - 1) / steps


def _per_head(sizes: SampleSizes, rng: np.random.Generator) -> HostArrays:
    shape = (sizes.batch, sizes.heads)
    return {
        SCALES: sizes.applied_scale * np.array([1, 0.5, -1])[: sizes.batch],
        SLOPES: 2.0 ** -rng.integers(2, 6, shape),
        SINKS: 4 + _on_grid(rng, shape, 4),
        QUERY_NOISE: rng.integers(2**32, size=(*shape, sizes.queries)),
        KEY_NOISE: rng.integers(2**32, size=(*shape, sizes.keys)),
        D_LOG_SUM_EXP: rng.uniform(1, 8, (*shape, sizes.queries)),
    }


def _inputs(sizes: SampleSizes, rng: np.random.Generator, attempt: int) -> HostArrays:
    problem, config = sizes.use.problem, sizes.config
    # Kernels get head dims that are padded to multiples of 8, so the padding may hold numbers too.
    head_dim, value_dim = (dim + -dim % 8 for dim in (problem.head_dim, problem.value_dim))
    rows = (1 if config.find(Ragged) else sizes.batch, sizes.queries, sizes.heads)

    def columns(name: Operand) -> tuple[int, ...]:
        is_shared = problem.is_shared(name) and not config.find(Pages)
        return (1 if is_shared else sizes.batch, sizes.keys, sizes.key_heads)

    found = {
        QUERY: _on_grid(rng, (*rows, head_dim), 4),
        KEY: _on_grid(rng, (*columns(KEY), head_dim), 4),
        VALUE: _on_grid(rng, (*columns(VALUE), value_dim), 32),
        D_OUTPUT: _on_grid(rng, (*rows, value_dim), 32),
    }
    if has_constant_value(sizes):
        found[VALUE][..., -1] = 1
    if attempt >= _ATTEMPTS_WITH_SIGNS:
        found |= {name: abs(found[name]) for name in (QUERY, KEY)}
    return found


def _add_special_features(
    sizes: SampleSizes, rng: np.random.Generator, found: HostArrays, is_extreme: bool
) -> tuple[int, ...]:
    config, tile, query, key = sizes.config, sizes.use.tile, found[QUERY], found[KEY]
    # Latent values are the keys' first features.
    first = min(sizes.use.problem.value_dim, query.shape[-1] - 2) if config.find(Latent) else 0
    corner, shift = map(int, rng.choice(np.arange(first, query.shape[-1]), 2, replace=False))

    def is_at_an_edge(length: int, step: int) -> np.ndarray:
        """Two tokens on either side, since the window's edges pass between those."""
        index = np.arange(length)[:, None]
        return ((index + 2) % step < 4) | (index >= length - 2)

    query[..., corner] = is_at_an_edge(sizes.queries, tile.queries) * _CORNER_SCORE / (_CORNER_KEY * sizes.scale)
    key[..., corner] = is_at_an_edge(sizes.keys, tile.keys) * _CORNER_KEY
    if config.find(ScoreMod):
        query[..., shift], key[..., shift] = 1 / 8, 1 / 4  # No score is then a round number, where a function may jump.
        return corner, shift

    rows, unit = query.shape[:-1], 1 / (_SHIFT_KEY * sizes.scale)
    key[..., shift], query[..., shift] = _SHIFT_KEY, (rng.random(rows) < 0.3) * _LOW_SHIFT * unit
    if is_extreme:
        # The first example has no high rows, so that its warps meet the huge negative ones alone.
        query[1:, ..., shift][rng.random(query[1:].shape[:-1]) < 0.1] = _HIGH_SHIFT * unit
        if sizes.has_huge_scores:
            is_huge = rng.random(rows) < max(0.05, 2 / sizes.heads / sizes.queries)
            query[is_huge] = 0
            query[is_huge, shift] = -3 * 2.0 ** (14 if sizes.use.problem.dtype == np.float16 else 24)
    return corner, shift


def _bias(sizes: SampleSizes, rng: np.random.Generator) -> np.ndarray:
    """Whether it varies along the queries, and along the keys, is part of the cubin."""
    queries, keys = sizes.use.problem.shapes[BIAS].shape[-2:]
    leading = (sizes.batch, sizes.heads) if sizes.purpose is Purpose.FULL_TILES else (1, 1)
    bias = _on_grid(rng, (*leading, sizes.queries if queries > 1 else 1, sizes.keys if keys > 1 else 1), 4)
    bias[1:][rng.random(bias[1:].shape) < 0.02] = -np.inf
    return bias


def _tangent(
    rng: np.random.Generator, found: HostArrays, name: Operand, special_features: tuple[int, ...], is_extreme: bool
) -> np.ndarray:
    primal = name.primal
    if primal == SCALES:  # It multiplies whole scores.
        return found[SCALES] / 16 * (not is_extreme)
    if primal == SLOPES:  # It multiplies distances, of which float16 could not hold every multiple.
        return found[SLOPES] / 16
    tangent = _on_grid(rng, found[primal].shape, 4)
    if primal in (QUERY, KEY):
        tangent[..., special_features] = 0
    return tangent


def _poison_beyond_lengths(sizes: SampleSizes, found: HostArrays) -> None:
    """With NaN, in each example's own arrays. Kernels promise that it reaches no result."""
    for axis, lengths in (("t", found[QUERY_LENGTHS]), ("s", found[KEY_LENGTHS])):
        for name, x in found.items():
            if name.primal not in (QUERY, KEY, VALUE, D_OUTPUT, BIAS) or len(x) != sizes.batch:
                continue
            axes = name.axes
            if axis in axes and x.shape[axes.index(axis)] > 1:
                for example, length in enumerate(lengths):
                    np.moveaxis(x, axes.index(axis), 1)[example, length:] = np.nan


def _in_layout(sizes: SampleSizes, name: Operand, x: np.ndarray) -> np.ndarray:
    config = sizes.config
    batch_major = replace(config, layout=Layout.BATCH_MAJOR).axes_of(name)
    return np.ascontiguousarray(x.transpose([batch_major.index(axis) for axis in config.axes_of(name)]))

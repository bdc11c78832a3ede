"""The arrays of a sample, made on the host so that they cost no compilation.

Queries and keys are small multiples of a quarter. So their products are exact, on any tensor core and in any order of
summation, and the tolerance is left for the weights' rounding alone. For split TF32 they also get low parts, which
leave the products exact.

Two features of the queries and keys are special. One raises the scores at the tiles' corners, until a single one
that is wrongly hidden or shown changes its row by far more than the tolerance. The other moves whole rows far from 0.
"""

from dataclasses import dataclass, replace

import numpy as np

from jax_attn._backends.cuda.tiles import has_latent_values
from jax_attn._core.verification.sample_lists import draw_lists
from jax_attn._core.verification.sample_masks import draw_masks
from jax_attn._core.verification.sample_mods import draw_mod_operands
from jax_attn._core.verification.sample_specs import HostArrays, SampleSpec, Scenario
from jax_attn._core.verification.sample_storage import to_stored_form
from jax_attn._mods.options import ScoreMod
from jax_attn._problem import Config, Layout, Operand, Problem
from jax_attn._problem.derivatives import D_LOG_SUM_EXP, D_OUTPUT
from jax_attn._problem.dropout import KEY_NOISE, QUERY_NOISE, Dropout
from jax_attn._problem.masks import KEY_LENGTHS, QUERY_LENGTHS
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.passes import BackwardPass
from jax_attn._problem.scores import BIAS, SCALES, SLOPES
from jax_attn._problem.softmax import SINKS, OutputRemainder, Sinks
from jax_attn._problem.sparse import INDICES, ChosenKeys, ValuesInKeys
from jax_attn._problem.storage import Pages, Ragged, Storage, ValueScales

_CORNER_KEY, _SHIFT_KEY = 8, 12  # The keys' values of the two special features.
_CORNER_SCORE = 6
# Beside such scores, a key of zeros that should be hidden takes all the weight. And cuDNN has given NaN for them.
_LOW_SHIFT = -120
_HIGH_SHIFT = 600  # Just beyond what the kernels fuse with the scale.
_LOW_PART = 2.0**-12  # Added to a number of magnitude 1/2 or more, it is beyond TF32's last bit.
_ATTEMPTS_WITH_SIGNS = 9  # Later attempts have only positive scores, for a function that needs those.


@dataclass(frozen=True)
class Sample:
    spec: SampleSpec
    arrays: HostArrays  # In the call's layout and dtypes.
    special_features: tuple[int, ...]  # Not compared: their gradients are huge, or sums that cancel.

    @property
    def problem(self) -> Problem:
        """The target has two SMs, so that each persistent thread block processes several tiles."""
        target = replace(self.spec.kernel.problem.target, multiprocessors=2)
        return Problem.create(self.spec.config, target, self.arrays)


def has_constant_value(spec: SampleSpec) -> bool:
    """Whether the values' last feature is 1, which the output and its remainder must then add up to exactly."""
    config, is_latent = spec.config, has_latent_values(spec.kernel.problem)
    return bool(config.find(OutputRemainder)) and not (
        is_latent or any(map(config.find, (Dropout, Sinks, ValueScales)))
    )


def draw_sample(spec: SampleSpec, seed: int, attempt: int = 0, is_extreme: bool = False) -> Sample:
    """An extreme sample has huge scores, and an example without keys."""
    rng, problem, config = np.random.default_rng([seed, attempt]), spec.kernel.problem, spec.config
    arrays = draw_masks(spec, rng, with_empty_example=is_extreme) | draw_mod_operands(spec, rng, attempt)
    arrays |= _draw_per_head(spec, rng) | _draw_inputs(spec, rng, attempt)
    special_features = _add_special_features(spec, rng, arrays, is_extreme)
    if BIAS in problem.shapes:
        arrays[BIAS] = _draw_bias(spec, rng)
    for operand in (operand for direction in config.directions for operand in direction.operands):
        arrays[operand] = _draw_tangent(rng, arrays, operand, special_features, is_extreme)
    if spec.is_split_tf32:
        _add_low_parts(rng, arrays, special_features)
    _poison_beyond_lengths(spec, arrays)
    if config.find(ChosenKeys):
        arrays[INDICES] = draw_lists(spec, rng, arrays)
    if config.find(ValuesInKeys):
        arrays[VALUE] = arrays[KEY][..., : arrays[VALUE].shape[-1]]
    if config.find(Storage):
        arrays |= to_stored_form(spec, rng, arrays)

    dtypes = {operand: x.dtype for operand, x in problem.shapes.items()}
    if isinstance(spec.kernel.pass_, BackwardPass):
        dtypes[D_OUTPUT] = problem.dtype
        # Without this, a row's score gradients sum to 0, and those of slopes and of functions' operands would cancel.
        if config.find(ScoreMod) or SLOPES.gradient in spec.kernel.pass_.results(config):
            dtypes[D_LOG_SUM_EXP] = np.dtype(np.float32)
    arrays = {operand: _to_layout(config, operand, arrays[operand].astype(dtype)) for operand, dtype in dtypes.items()}
    return Sample(spec, arrays, special_features)


def _rounded_normal(rng: np.random.Generator, shape: tuple[int, ...], steps: int) -> np.ndarray:
    """Normal values of magnitude below 4, rounded to multiples of 1 / `steps`."""
    return (steps * rng.standard_normal(shape, np.float32)).round().clip(1 - 4 * steps, 4 * steps - 1) / steps


def _draw_per_head(spec: SampleSpec, rng: np.random.Generator) -> HostArrays:
    shape = (spec.batch, spec.heads)
    return {
        SCALES: spec.applied_scale * np.array([1, 0.5, -1])[: spec.batch],
        SLOPES: 2.0 ** -rng.integers(2, 6, shape),
        SINKS: 4 + _rounded_normal(rng, shape, 4),
        QUERY_NOISE: rng.integers(2**32, size=(*shape, spec.queries)),
        KEY_NOISE: rng.integers(2**32, size=(*shape, spec.keys)),
        D_LOG_SUM_EXP: rng.uniform(1, 8, (*shape, spec.queries)),
    }


def _draw_inputs(spec: SampleSpec, rng: np.random.Generator, attempt: int) -> HostArrays:
    problem, config = spec.kernel.problem, spec.config
    # Kernels get head dims that are padded to multiples of 8, so the padding may hold numbers too.
    head_dim, value_dim = (dim + -dim % 8 for dim in (problem.head_dim, problem.value_dim))
    rows = (1 if config.find(Ragged) else spec.batch, spec.queries, spec.heads)

    def kv_shape(operand: Operand) -> tuple[int, ...]:
        is_shared = problem.is_shared(operand) and not config.find(Pages)
        return (1 if is_shared else spec.batch, spec.keys, spec.key_heads)

    arrays = {
        QUERY: _rounded_normal(rng, (*rows, head_dim), 4),
        KEY: _rounded_normal(rng, (*kv_shape(KEY), head_dim), 4),
        VALUE: _rounded_normal(rng, (*kv_shape(VALUE), value_dim), 32),
        D_OUTPUT: _rounded_normal(rng, (*rows, value_dim), 32),
    }
    if has_constant_value(spec):
        arrays[VALUE][..., -1] = 1
    if attempt >= _ATTEMPTS_WITH_SIGNS:
        arrays |= {operand: abs(arrays[operand]) for operand in (QUERY, KEY)}
    return arrays


def _add_special_features(
    spec: SampleSpec, rng: np.random.Generator, arrays: HostArrays, is_extreme: bool
) -> tuple[int, int]:
    config, tile, query, key = spec.config, spec.kernel.tile, arrays[QUERY], arrays[KEY]
    # Latent values are the keys' first features.
    first = min(spec.kernel.problem.value_dim, query.shape[-1] - 2) if has_latent_values(spec.kernel.problem) else 0
    corner, shift = map(int, rng.choice(np.arange(first, query.shape[-1]), 2, replace=False))

    def is_at_an_edge(length: int, step: int) -> np.ndarray:
        """True for two tokens on either side of a tile boundary, since the window's edges pass between those."""
        index = np.arange(length)[:, None]
        return ((index + 2) % step < 4) | (index >= length - 2)

    query[..., corner] = is_at_an_edge(spec.queries, tile.queries) * _CORNER_SCORE / (_CORNER_KEY * spec.scale)
    key[..., corner] = is_at_an_edge(spec.keys, tile.keys) * _CORNER_KEY
    if config.find(ScoreMod):
        query[..., shift], key[..., shift] = 1 / 8, 1 / 4  # No score is then a round number, where a function may jump.
        return corner, shift

    rows, unit = query.shape[:-1], 1 / (_SHIFT_KEY * spec.scale)
    key[..., shift], query[..., shift] = _SHIFT_KEY, (rng.random(rows) < 0.3) * _LOW_SHIFT * unit
    if is_extreme:
        # The first example has no high rows, so that its warps meet the huge negative ones alone.
        query[1:, ..., shift][rng.random(query[1:].shape[:-1]) < 0.1] = _HIGH_SHIFT * unit
        if spec.has_huge_scores:
            is_huge = rng.random(rows) < max(0.05, 2 / spec.heads / spec.queries)
            query[is_huge] = 0
            query[is_huge, shift] = -3 * 2.0 ** (14 if spec.kernel.problem.dtype == np.float16 else 24)
    return corner, shift


def _add_low_parts(rng: np.random.Generator, arrays: HostArrays, special_features: tuple[int, int]) -> None:
    """Gives the operands of the products bits that TF32 lacks, so that a kernel which drops them is found out.

    Queries get them in the even features and keys in the odd ones, so no two low parts meet in a score. A row that is
    moved far from 0 has no room for such bits in its scores, and takes part in neither.
    """
    features = np.arange(arrays[QUERY].shape[-1])
    is_ordinary, is_odd = ~np.isin(features, special_features), features % 2 == 1
    is_moved = abs(arrays[QUERY][..., special_features[1], None]) > 1
    arrays[QUERY] *= ~(is_moved & is_ordinary & is_odd)
    chosen = {QUERY: is_ordinary & ~is_odd & ~is_moved, KEY: is_ordinary & is_odd}
    for operand, x in arrays.items():
        if operand.primal in (QUERY, KEY, VALUE, D_OUTPUT):
            x += _LOW_PART * rng.choice([-1, 1], x.shape) * (chosen.get(operand, True) & (abs(x) >= 1 / 2))


def _draw_bias(spec: SampleSpec, rng: np.random.Generator) -> np.ndarray:
    """It is broadcast along the queries or the keys if the real bias is, since that is part of the cubin."""
    queries, keys = spec.kernel.problem.shapes[BIAS].shape[-2:]
    leading = (spec.batch, spec.heads) if spec.scenario is Scenario.FULL_TILES else (1, 1)
    bias = _rounded_normal(rng, (*leading, spec.queries if queries > 1 else 1, spec.keys if keys > 1 else 1), 4)
    bias[1:][rng.random(bias[1:].shape) < 0.02] = -np.inf
    return bias


def _draw_tangent(
    rng: np.random.Generator, arrays: HostArrays, operand: Operand, special_features: tuple[int, ...], is_extreme: bool
) -> np.ndarray:
    primal = operand.primal
    if primal == SCALES:  # It multiplies whole scores.
        return arrays[SCALES] / 16 * (not is_extreme)
    if primal == SLOPES:  # It multiplies distances, of which float16 could not hold every multiple.
        return arrays[SLOPES] / 16
    tangent = _rounded_normal(rng, arrays[primal].shape, 4)
    if primal in (QUERY, KEY):
        tangent[..., special_features] = 0
    return tangent


def _poison_beyond_lengths(spec: SampleSpec, arrays: HostArrays) -> None:
    """Writes NaN there, in the arrays that examples do not share. Kernels promise that it reaches no result."""
    for axis, lengths in (("t", arrays[QUERY_LENGTHS]), ("s", arrays[KEY_LENGTHS])):
        for operand, x in arrays.items():
            if operand.primal not in (QUERY, KEY, VALUE, D_OUTPUT, BIAS) or len(x) != spec.batch:
                continue
            if (at := operand.axes.find(axis)) >= 0 and x.shape[at] > 1:
                for example, length in enumerate(lengths):
                    np.moveaxis(x, at, 1)[example, length:] = np.nan


def _to_layout(config: Config, operand: Operand, x: np.ndarray) -> np.ndarray:
    batch_major = replace(config, layout=Layout.BATCH_MAJOR).axes_of(operand)
    return np.ascontiguousarray(x.transpose([batch_major.index(axis) for axis in config.axes_of(operand)]))

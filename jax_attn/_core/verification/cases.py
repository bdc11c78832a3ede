"""Samples, each with what the reference makes of it and a way to judge a kernel's results."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core.verification import comparison, reference
from jax_attn._core.verification.comparison import Deviation
from jax_attn._core.verification.sample_arrays import Sample, draw_sample, has_constant_value
from jax_attn._core.verification.sample_calls import Purpose, SampleSizes
from jax_attn._core.verification.sample_masks import HostArrays
from jax_attn._mods.options import Function, MaskMod, ScoreMod
from jax_attn._problem.masks import KEY_LENGTHS
from jax_attn._problem.operands import (
    KEY,
    OUTPUT,
    QUERY,
    REMAINDER,
    ROW_MAX,
    ROW_SUM,
    T_LOG_SUM_EXP,
    T_OUTPUT,
    VALUE,
    Arrays,
    Operand,
    Shapes,
)
from jax_attn._problem.passes import Pass
from jax_attn._problem.problem import Problem
from jax_attn._problem.rows import unrounded_output
from jax_attn._problem.scores import SLOPES
from jax_attn._problem.softmax import MAX_LOGIT
from jax_attn._problem.storage import Latent

_ATTEMPTS = 12  # At making up a function's operands.
_LARGEST_RESULT = 3e4  # float16 must hold it.
_NUDGE = 2.0**-16  # More than a kernel's approximations of a function are off by.
_CONSTANT_VALUE_TOLERANCE = 2.0**-13  # Several times what truncated sums of a sample's weights can lose.
# The reference runs a few times, so its compilation is what costs.
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 1, "xla_gpu_autotune_level": 0}
_FREE_OF_THE_VALUES = {ROW_MAX, ROW_SUM, MAX_LOGIT, VALUE.gradient, T_OUTPUT, T_LOG_SUM_EXP}  # Or may be.

Evaluate = Callable[[HostArrays], tuple[HostArrays, HostArrays, float]]


@dataclass(frozen=True)
class SampleCase:
    sample: Sample
    inputs: HostArrays  # The sample's arrays, and the forward pass's results where the kernel takes those.
    expected: HostArrays

    def deviation_of(self, got: HostArrays) -> Deviation:
        sizes, dtype = self.sample.sizes, comparison.coarsest_type(self.sample.problem)
        worst = comparison.worst_deviation(self.judged(got), self.judged(self.expected), dtype, "cuda")
        if has_constant_value(sizes) and sizes.purpose is Purpose.FULL_TILES and not worst.is_wrong:
            error = comparison.relative_error(unrounded_output(got)[..., -1], self.expected[OUTPUT][..., -1])
            constant = Deviation(error, "the output of equal values", _CONSTANT_VALUE_TOLERANCE)
            return constant if constant.is_wrong else worst
        return worst

    def judged(self, results: HostArrays) -> HostArrays:
        return {
            name: np.delete(x, self.sample.special_features, -1) if name in (QUERY.gradient, KEY.gradient) else x
            for name, x in results.items()
        }


class NanCase(SampleCase):
    """Every value is NaN. That must reach each result that depends on one, and still nothing beyond a length."""

    def deviation_of(self, got: HostArrays) -> Deviation:
        """`expected` is for the sample as it was."""
        for name in got.keys() - _FREE_OF_THE_VALUES - {REMAINDER}:
            sizes = abs(self.expected[name])
            if not np.isnan(got[name].astype(np.float32)[sizes > 1e-3 * sizes.max()]).all():
                return Deviation(np.inf, f"{name.name}, which lost a NaN", 1)
        if KEY.gradient in got and KEY_LENGTHS in self.inputs and not self.sample.problem.is_shared(KEY):
            layout = self.sample.sizes.config.layout
            d_key = np.moveaxis(got[KEY.gradient], (layout.batch_axis, layout.length_axis), (0, 1))
            if any(rows[length:].any() for rows, length in zip(d_key, self.inputs[KEY_LENGTHS], strict=True)):
                return Deviation(np.inf, "d_key beyond the lengths", 1)
        return Deviation(0, "NaN", 1)


def input_types(sizes: SampleSizes) -> tuple[Problem, Shapes]:
    """Of every case of these sizes."""
    sample = draw_sample(sizes, seed=0)
    problem, statistics = sample.problem, reference.statistics_for(sizes.use.pass_)
    results = {name: x.update(dtype=np.float32) for name, x in problem.results().items() if name in statistics}
    return problem, sample.arrays | results


def cases_for(sizes: SampleSizes) -> list[SampleCase]:
    """One program runs them all. The smallest sample has three, so that the last is a graph's replay."""
    of_sample = functools.partial(_reference, draw_sample(sizes, seed=0).problem, sizes.use.pass_)
    program = jax.jit(of_sample, compiler_options=_QUICK_TO_COMPILE)

    def evaluate(arrays: HostArrays) -> tuple[HostArrays, HostArrays, float]:
        arrays = arrays | {QUERY: arrays[QUERY].astype(np.float32)}  # As it is once it has been nudged.
        return jax.device_get(program(jax.device_put(arrays, reference.device())))

    ordinary = _sound_case(evaluate, functools.partial(draw_sample, sizes, 0))
    if sizes.purpose is not Purpose.SPARSE_TILES:
        return [ordinary]
    extreme = _sound_case(evaluate, functools.partial(draw_sample, sizes, 1, is_extreme=True))
    return [extreme, _with_nan_values(ordinary), ordinary]


def _reference(problem: Problem, pass_: Pass, arrays: Arrays) -> tuple[Arrays, Arrays, Array]:
    """`reference.of_pass`, and the share of the scores that a `mask_mod` leaves."""
    config, share = problem.config, jnp.float32(0.5)
    if mask := config.find(MaskMod):
        queries, keys = (jnp.arange(length, dtype=np.int32) for length in (problem.query_length, problem.key_length))
        share = mask.visible(config.grid(arrays, queries, keys)).astype(np.float32).mean()
    return *reference.of_pass(problem, pass_, arrays), share


def _sound_case(evaluate: Evaluate, draw: Callable[[int], Sample]) -> SampleCase:
    """Preferably one in which a `mask_mod` both hides and shows much."""
    fallback = None
    for case, visible_share in _sound_draws(evaluate, draw):
        if 0.1 < visible_share < 0.9:
            return case
        if visible_share > 0:
            fallback = fallback or case
    if fallback is None:
        raise ValueError("with made-up operands, its function hides every score, or is not finite or not smooth")
    return fallback


def _sound_draws(evaluate: Evaluate, draw: Callable[[int], Sample]) -> Iterator[tuple[SampleCase, float]]:
    """Those whose results are finite, and barely move when the inputs are nudged as a rounding would."""
    for attempt in range(_ATTEMPTS):
        sample = draw(attempt)
        statistics, expected, visible_share = evaluate(sample.arrays)
        case = SampleCase(sample, _below_tf32(sample.arrays) | statistics, expected)
        functions = sample.sizes.config.find_all(Function)
        if not functions:
            yield case, visible_share
            return
        names = [name for function in functions for name in function.reads()]
        if not _fit_their_types(case.judged(expected), float32_results={name.gradient for name in (*names, SLOPES)}):
            continue
        names += [QUERY] if sample.sizes.config.find(ScoreMod) else []
        deviation = case.deviation_of(evaluate(_nudged(sample.arrays, names))[1])
        if deviation.severity() <= 1 / 4:
            yield case, visible_share


def _fit_their_types(results: HostArrays, float32_results: set[Operand]) -> bool:
    """The maximum of an empty row is rightly infinite."""
    return all(
        abs(x).max() < (np.inf if name in float32_results else _LARGEST_RESULT)
        for name, x in results.items()
        if name not in (MAX_LOGIT, ROW_MAX)
    )


def _nudged(arrays: HostArrays, names: list[Operand]) -> HostArrays:
    rng = np.random.default_rng(0)
    floats = {
        name: arrays[name].astype(np.float32) for name in names if jnp.issubdtype(arrays[name].dtype, jnp.floating)
    }
    return arrays | {
        name: x * (1 + _NUDGE * rng.choice([-1, 1], x.shape)).astype(x.dtype) for name, x in floats.items()
    }


def _below_tf32(arrays: HostArrays) -> HostArrays:
    """A kernel that rounds float32 to TF32 finds the sample's numbers again. One that truncates does not."""
    wide = {name: arrays[name] for name in (QUERY, KEY) if arrays[name].dtype == arrays[QUERY].dtype == np.float32}
    return arrays | {name: x * np.float32(1 - 2.0**-14) for name, x in wide.items()}


def _with_nan_values(case: SampleCase) -> SampleCase:
    if case.inputs[VALUE].dtype == np.int8 or case.sample.sizes.config.find(Latent):
        return case
    names = [name for name in (VALUE, OUTPUT) if name in case.inputs]
    return NanCase(
        case.sample, case.inputs | {name: np.full_like(case.inputs[name], np.nan) for name in names}, case.expected
    )

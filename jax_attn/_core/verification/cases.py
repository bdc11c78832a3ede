"""Test cases for a kernel: each is a sample, the reference's results for it, and a way to compare with those."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends.cuda.tiles import has_latent_values
from jax_attn._core.verification import comparison, reference
from jax_attn._core.verification.comparison import Deviation
from jax_attn._core.verification.sample_arrays import Sample, draw_sample, has_constant_value
from jax_attn._core.verification.sample_specs import HostArrays, SampleSpec, Scenario
from jax_attn._mods.options import MaskMod, Mod, ScoreMod
from jax_attn._problem import Arrays, Pass, Problem, Shapes
from jax_attn._problem.masks import KEY_LENGTHS
from jax_attn._problem.operands import KEY, OUTPUT, QUERY, REMAINDER, ROW_MAX, ROW_SUM, VALUE
from jax_attn._problem.rows import unrounded_output
from jax_attn._problem.scores import SLOPES
from jax_attn._problem.softmax import MAX_LOGIT
from jax_attn._problem.sparse import ENTRY_WEIGHTS

_ATTEMPTS = 12  # At drawing operands for a user's function.
_LARGEST_RESULT = 3e4  # So that float16 can hold every result.
_NUDGE = 2.0**-16  # A relative perturbation, which is more than a kernel's approximations of a function are off by.
_FLOAT32_NUDGE = 2.0**-23  # For split TF32, whose functions are accurate to float32's last bits.
_CONSTANT_VALUE_TOLERANCE = 2.0**-13  # Several times what truncated sums of a sample's weights can lose.
# The reference runs a few times, so its compilation is what costs.
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 1, "xla_gpu_autotune_level": 0}
_MAY_IGNORE_VALUES = {ROW_MAX, ROW_SUM, MAX_LOGIT, ENTRY_WEIGHTS, REMAINDER, VALUE.gradient}  # As may tangents.

Evaluate = Callable[[HostArrays], tuple[HostArrays, HostArrays, float]]  # `_reference`, compiled for one sample.


@dataclass(frozen=True)
class SampleCase:
    sample: Sample
    inputs: HostArrays  # The sample's arrays, and the forward pass's results where the kernel takes those.
    expected: HostArrays

    @property
    def description(self) -> str:
        return self.sample.spec.scenario.value

    def deviation_of(self, got: HostArrays) -> Deviation:
        spec, dtype = self.sample.spec, comparison.coarsest_dtype(self.sample.problem)
        worst = comparison.worst_deviation(
            self.comparable(got), self.comparable(self.expected), dtype, "cuda", spec.is_split_tf32
        )
        if has_constant_value(spec) and spec.scenario is Scenario.FULL_TILES and not worst.is_wrong:
            error = comparison.relative_error(unrounded_output(got)[..., -1], self.expected[OUTPUT][..., -1])
            constant = Deviation(error, "the output of equal values", _CONSTANT_VALUE_TOLERANCE)
            return constant if constant.is_wrong else worst
        return worst

    def comparable(self, results: HostArrays) -> HostArrays:
        return {
            operand: np.delete(x, self.sample.special_features, -1) if operand in (QUERY.gradient, KEY.gradient) else x
            for operand, x in comparison.with_latent_gradient(self.sample.spec.config, results).items()
        }


class NanCase(SampleCase):
    """Every value is NaN. That must reach each result that depends on one, and still nothing beyond a length."""

    def deviation_of(self, got: HostArrays) -> Deviation:
        """`expected` holds the results for the sample without NaN, which show where a result depends on the values."""
        for operand in (operand for operand in got if operand not in _MAY_IGNORE_VALUES and not operand.tangent_of):
            magnitudes = abs(self.expected[operand])
            if not np.isnan(got[operand].astype(np.float32)[magnitudes > 1e-3 * magnitudes.max()]).all():
                return Deviation(np.inf, f"{operand.name}, which lost a NaN", 1)
        if KEY.gradient in got and KEY_LENGTHS in self.inputs and not self.sample.problem.is_shared(KEY):
            layout = self.sample.spec.config.layout
            d_key = np.moveaxis(got[KEY.gradient], (layout.batch_axis, layout.length_axis), (0, 1))
            if any(rows[length:].any() for rows, length in zip(d_key, self.inputs[KEY_LENGTHS], strict=True)):
                return Deviation(np.inf, "d_key beyond the lengths", 1)
        return Deviation(0, "NaN", 1)


def input_shapes(spec: SampleSpec) -> tuple[Problem, Shapes]:
    """The problem and the shapes of the inputs, which all of a spec's cases share."""
    sample = draw_sample(spec, seed=0)
    problem, taken = sample.problem, reference.forward_results_for(spec.kernel.pass_)
    results = {operand: x.update(dtype=np.float32) for operand, x in problem.results().items() if operand in taken}
    return problem, sample.arrays | results


def cases_for(spec: SampleSpec) -> list[SampleCase]:
    """One program runs them all. The smallest sample has three cases, so that the last is a CUDA graph's replay."""
    run_reference = functools.partial(_reference, draw_sample(spec, seed=0).problem, spec.kernel.pass_)
    program = jax.jit(run_reference, compiler_options=_QUICK_TO_COMPILE)

    def evaluate(arrays: HostArrays) -> tuple[HostArrays, HostArrays, float]:
        arrays = arrays | {QUERY: arrays[QUERY].astype(np.float32)}  # As if nudged, so that both compile once.
        return jax.device_get(program(jax.device_put(arrays, reference.device())))

    ordinary = _well_conditioned_case(evaluate, functools.partial(draw_sample, spec, 0))
    if spec.scenario is not Scenario.SPARSE_TILES:
        return [ordinary]
    extreme = _well_conditioned_case(evaluate, functools.partial(draw_sample, spec, 1, is_extreme=True))
    return [extreme, _with_nan_values(ordinary), ordinary]


def _reference(problem: Problem, pass_: Pass, arrays: Arrays) -> tuple[Arrays, Arrays, Array]:
    """Returns what `reference.run_pass` does, and the fraction of the scores that a `mask_mod` leaves visible."""
    config, visible_fraction = problem.config, jnp.float32(0.5)
    if mask := config.find(MaskMod):
        queries, keys = (jnp.arange(length, dtype=np.int32) for length in (problem.query_length, problem.key_length))
        visible_fraction = mask.visible(config.grid(arrays, queries, keys)).astype(np.float32).mean()
    return *reference.run_pass(problem, pass_, arrays), visible_fraction


def _well_conditioned_case(evaluate: Evaluate, draw: Callable[[int], Sample]) -> SampleCase:
    """Draws samples until one can test a user's function: preferably one in which a `mask_mod` hides and shows much."""
    fallback = None
    for sample in map(draw, range(_ATTEMPTS)):
        forward_results, expected, visible_fraction = evaluate(sample.arrays)
        inputs = sample.arrays if sample.spec.is_split_tf32 else _below_tf32(sample.arrays)
        case = SampleCase(sample, inputs | forward_results, expected)
        if not sample.spec.config.find(Mod):
            return case
        if _is_well_conditioned(evaluate, case) and visible_fraction > 0:
            if 0.1 < visible_fraction < 0.9:
                return case
            fallback = fallback or case
    if fallback is None:
        raise ValueError("with made-up operands, its function hides every score, or is not finite or not smooth")
    return fallback


def _is_well_conditioned(evaluate: Evaluate, case: SampleCase) -> bool:
    """Whether the results fit their dtypes, and barely move when the inputs are nudged as a rounding would."""
    config = case.sample.spec.config
    operands = [operand for mod in config.find_all(Mod) for operand in mod.reads()]
    for result, x in case.comparable(case.expected).items():
        limit = np.inf if result.gradient_of in (*operands, SLOPES) else _LARGEST_RESULT  # Those are float32.
        if result not in (MAX_LOGIT, ROW_MAX) and not abs(x).max() < limit:  # An empty row's maximum may be -inf.
            return False
    operands += [QUERY] if config.find(ScoreMod) else []
    rng, arrays = np.random.default_rng(0), dict(case.sample.arrays)
    nudge = _FLOAT32_NUDGE if case.sample.spec.is_split_tf32 else _NUDGE
    for operand in (operand for operand in operands if jnp.issubdtype(arrays[operand].dtype, jnp.floating)):
        x = arrays[operand].astype(np.float32)
        arrays[operand] = x * (1 + nudge * rng.choice([-1, 1], x.shape)).astype(x.dtype)
    return case.deviation_of(evaluate(arrays)[1]).severity() <= 1 / 4


def _below_tf32(arrays: HostArrays) -> HostArrays:
    """Shrinks float32 Q and K a little. Rounding to TF32 then restores their values, and truncation does not."""
    wide = {x: arrays[x] for x in (QUERY, KEY) if arrays[x].dtype == arrays[QUERY].dtype == np.float32}
    return arrays | {operand: x * np.float32(1 - 2.0**-14) for operand, x in wide.items()}


def _with_nan_values(case: SampleCase) -> SampleCase:
    if case.inputs[VALUE].dtype == np.int8 or has_latent_values(case.sample.problem):
        return case
    poisoned = {operand: np.full_like(x, np.nan) for operand, x in case.inputs.items() if operand in (VALUE, OUTPUT)}
    return NanCase(case.sample, case.inputs | poisoned, case.expected)

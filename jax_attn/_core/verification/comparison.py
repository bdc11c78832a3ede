"""How verification, `check`, `tune` and the benchmark tell a wrong result from rounding.

It takes NumPy arrays or JAX's, and leaves them where they are. The test suite holds the kernels to a tighter rule.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_attn._mods.options import ScoreMod
from jax_attn._mods.program.ir import ROUNDINGS
from jax_attn._problem import Config, Operand, Problem
from jax_attn._problem.operands import KEY, OUTPUT, QUERY, REMAINDER, ROW_MAX, ROW_SUM, VALUE
from jax_attn._problem.rows import AnyArray, unrounded_output
from jax_attn._problem.scores import BIAS
from jax_attn._problem.sparse import ValuesInKeys

Tree = TypeVar("Tree")

# XLA launches a program's kernels directly at first, then captures a CUDA graph, and only then surely replays that.
RUNS_UNTIL_REPLAY = 3
ALWAYS_CAPTURE = {"xla_gpu_graph_min_graph_size": 1}  # A compiler option, for programs of few kernels.

# Where a row has one key, these gradients cancel to 0. Their error is then measured against another result's size.
_FALLBACK_SCALES = {QUERY.gradient: OUTPUT, KEY.gradient: VALUE.gradient, BIAS.gradient: OUTPUT}


class Deviation(NamedTuple):
    error: float
    result: str  # The name of the result that has this error.
    allowed: float

    @property
    def is_wrong(self) -> bool:
        return not self.error <= self.allowed

    def severity(self) -> float:
        return self.error / self.allowed

    def __str__(self) -> str:
        return f"error {self.error:.1e} in {self.result}, {self.allowed:.1e} allowed"


def tolerance(dtype: DTypeLike, platform: str, is_split_tf32: bool = False) -> float:
    """Four roundings of the type that products are made in. In float32 the long sums cost more than the products.

    Tensor cores truncate their float32 sums, which after 10,000 terms is still below a fifth of the least of these.
    Split TF32 keeps its long sums outside them, and is held to float32's tolerance.
    """
    if np.dtype(dtype) != np.float32:
        return 4 * float(jnp.finfo(dtype).eps)
    if platform == "cpu" or is_split_tf32:
        return 2e-5
    return tolerance(jnp.float16 if platform == "cuda" else jnp.bfloat16, platform)


def coarsest_dtype(problem: Problem) -> np.dtype:
    """The call's dtype, or a less precise one that its `score_mod` rounds to."""
    operations = {step.operation for each in problem.config.find_all(ScoreMod) for step in each.program.steps}
    rounded = [dtype for rounding, dtype in ROUNDINGS.items() if rounding in operations]
    return max([problem.dtype, *rounded], key=lambda each: float(jnp.finfo(each).eps))


def results_to_check(run: Callable[[], Tree]) -> list[Tree]:
    """Returns the results of a program's first run, and on a GPU also those of a CUDA graph's replay."""
    first = run()
    if next(iter(jax.tree.leaves(first)[0].devices())).platform == "cpu":
        return [first]
    return [first, [run() for _ in range(RUNS_UNTIL_REPLAY - 1)][-1]]


def with_latent_gradient(config: Config, results: Mapping[Operand, AnyArray]) -> dict[Operand, AnyArray]:
    """Adds the gradient of values that were sliced from the keys to the keys', since a kernel may have done so."""
    results = dict(results)
    if config.find(ValuesInKeys) and VALUE.gradient in results:
        d_key, d_value = results[KEY.gradient], results.pop(VALUE.gradient)
        padding = [(0, whole - part) for whole, part in zip(d_key.shape, d_value.shape, strict=True)]
        results[KEY.gradient] = d_key + d_key.__array_namespace__().pad(d_value, padding).astype(d_key.dtype)
    return results


def worst_deviation(
    got: Mapping[Operand, AnyArray],
    expected: Mapping[Operand, AnyArray],
    dtype: DTypeLike,
    platform: str,
    is_split_tf32: bool = False,
) -> Deviation:
    """Compares each result in `got`, of a call in `dtype`, and returns the one that is worst for its tolerance.

    A row's maximum and sum count as its log-sum-exp, and the remainder as its sum with the output.
    """
    deviations = []
    for result in [result for result in got if result != ROW_MAX]:
        allowed = max(tolerance(each, platform, is_split_tf32) for each in (dtype, got[result].dtype))
        if result == REMAINDER:
            error = relative_error(unrounded_output(got), expected[OUTPUT])
            deviations.append(Deviation(error, result.name, tolerance(dtype, platform)))
        elif result == ROW_SUM:
            deviations.append(Deviation(_error_of_log_sum_exp(got, expected), "log_sum_exp", allowed))
        else:
            fallback_scale = expected.get(_FALLBACK_SCALES.get(result, result))
            error = relative_error(got[result], expected[result], fallback_scale)
            deviations.append(Deviation(error, result.name, allowed))
    return max(deviations, key=Deviation.severity)


@np.errstate(all="ignore")  # Unwritten memory may hold anything.
def relative_error(got: AnyArray, expected: AnyArray, fallback_scale: AnyArray | None = None) -> float:
    """The larger of the errors in the maximum norm, which sees one bad element, and the Euclidean, which sees many.

    Where `expected` is negligible beside the array `fallback_scale`, the error is relative to that.
    """
    xp = got.__array_namespace__()

    def norms(x: AnyArray) -> np.ndarray:
        return np.array([float(abs(x).max()), math.sqrt(float((x * x).mean()))])

    got = got.astype(expected.dtype)
    agree = got == expected  # As -inf does with itself.
    errors, sizes = norms(xp.where(agree, 0, got - expected)), norms(xp.where(xp.isinf(expected), 0, expected))
    if (
        fallback_scale is not None
        and fallback_scale is not expected
        and sizes[0] <= 1e-4 * (larger := norms(fallback_scale))[0]
    ):
        sizes = larger
    return _nan_to_inf(float((errors / np.maximum(sizes, 1e-30)).max()))


@np.errstate(all="ignore")
def _error_of_log_sum_exp(got: Mapping[Operand, AnyArray], expected: Mapping[Operand, AnyArray]) -> float:
    """The absolute error, which is the weights' relative one. Forming each log-sum-exp first would round it away."""
    xp = got[ROW_SUM].__array_namespace__()
    errors = (got[ROW_MAX] - expected[ROW_MAX]) + xp.log(got[ROW_SUM] / expected[ROW_SUM])
    are_empty = (got[ROW_SUM] == 0) & (expected[ROW_SUM] == 0)
    return _nan_to_inf(float(abs(xp.where(are_empty, 0, errors)).max()))


def _nan_to_inf(error: float) -> float:
    return math.inf if math.isnan(error) else error

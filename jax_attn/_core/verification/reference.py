"""The reference of verification, `check`, `tune` and the benchmark: the definition in plain JAX, on widened inputs.

It shares no code with any kernel. The tests hold it, in turn, to a definition of their own in NumPy.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._core import passes
from jax_attn._problem.operands import Arrays
from jax_attn._problem.problem import Problem, Target
from jax_attn._problem.signature import forward, is_forward, is_tangent
from jax_attn._problem.storage import QUANTISED_DTYPES

Tree = TypeVar("Tree")

IMPLEMENTATION: Final = "xla"
_MOST_SCORES_AT_ONCE = 2**25  # With more, the same definition is applied a block at a time.


def device() -> jax.Device:
    """For small inputs: the CPU, unless JAX_PLATFORMS leaves none."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def in_float64(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """The results, on the host, of a function of small host arrays whose attention calls name `IMPLEMENTATION`."""
    with jax.enable_x64(), jax.default_device(device()):
        return jax.device_get(function(*_widened(arguments, np.float64)))


def of_pass(problem: Problem, outputs: tuple[str, ...], arrays: Arrays) -> tuple[Arrays, Arrays]:
    """The forward pass's output and statistics, which the other passes take; and the results that are named.

    They are float32, which is the precision of every kernel's scores.
    """
    scores = problem.batch * problem.heads * problem.query_length * problem.key_length
    implementation = IMPLEMENTATION if scores <= _MOST_SCORES_AT_ONCE else "blockwise"
    config = replace(problem.config, precision="highest", implementation=implementation, winners=(), watcher=None)
    run, arrays = passes.on(Target(problem.target.platform)), _widened(arrays, np.float32)

    plain = config.without_tangents()
    results = forward(run, plain, {operand.name: arrays[operand.name] for operand in plain.operands})
    if is_forward(outputs):
        return {}, results
    statistics = {name: results[name] for name in statistics_for(outputs)}
    return statistics, run(config, arrays | statistics, outputs)


def statistics_for(outputs: tuple[str, ...]) -> tuple[str, ...]:
    """The forward pass's results that a kernel with these outputs takes."""
    return () if is_forward(outputs) else ("row_max", "row_sum") + ("output",) * (not is_tangent(outputs))


def _widened(tree: Tree, dtype: Any) -> Tree:
    return jax.tree.map(functools.partial(_widen, dtype), tree)


def _widen(dtype: Any, x: Any) -> Any:
    is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
    return x.astype(dtype) if is_float and x.dtype not in QUANTISED_DTYPES else x

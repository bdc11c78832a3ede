"""Holds a candidate's results to the definition's, at the call's full size and without leaving the device."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._backends import xla
from jax_attn._core import passes
from jax_attn._problem import rows
from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays
from jax_attn._problem.problem import Problem
from jax_attn._problem.signature import forward
from jax_attn._problem.storage import Stored
from jax_attn._tools import mismatch

_SCORES_AT_ONCE = 2**25

# Where a row has one key, these gradients are differences of equal terms. Those are about as large as another result.
_YARDSTICKS = {"d_query": "output", "d_key": "d_value", "d_bias": "output"}


def reference(call: Problem, arrays: Arrays, gradients: tuple[str, ...]) -> Arrays:
    """In float32: by `xla`, over a few queries at a time, or for a stored cache by `blockwise`."""
    config = replace(call.config, precision="highest")
    if config.find(Stored):
        plain = replace(config, implementation="blockwise", winners=())
        operands = {name: arrays[name] for name in call.shapes} | {"query": arrays["query"].astype(np.float32)}
        return _comparable(jax.jit(functools.partial(forward, passes.on(call.target), plain))(operands))
    step = max(1, _SCORES_AT_ONCE // (call.batch * call.heads * call.key_length))
    by_query = {name for name, x in arrays.items() if config.sizes_in(name, x.shape).get("t") == call.query_length}

    parts: dict[str, list[Array]] = {}
    sums: Arrays = {}
    for first in range(0, call.query_length, step):
        size = min(step, call.query_length - first)
        some = {
            name: lax.dynamic_slice_in_dim(arrays[name], first, size, config.axis_of(name, "t")) for name in by_query
        }
        for name, x in _of_block(config, gradients, arrays | some, first).items():
            if name.startswith("d_") and name.removeprefix("d_") not in by_query:
                sums[name] = sums.get(name, 0) + x
            else:
                parts.setdefault(name, []).append(x)
    return sums | {name: jnp.concatenate(each, config.axis_of(name, "t")) for name, each in parts.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_block(config: Config, gradients: tuple[str, ...], arrays: Arrays, first_query: Array) -> Arrays:
    arrays = {name: x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for name, x in arrays.items()}
    config, arrays = config.at_block(arrays, first_query.astype(np.int32), 0)

    def attend(varied: Arrays) -> tuple[Array, Arrays]:
        results = xla.attend(config, arrays | {name.removeprefix("d_"): x for name, x in varied.items()})
        return results["output"], _comparable(results)

    varied = {name: arrays[name.removeprefix("d_")] for name in gradients}
    _, pull_back, results = jax.vjp(attend, varied, has_aux=True)
    return results | pull_back(arrays["d_output"])[0]


def fault_in(call: Problem, results: Arrays, expected: Arrays) -> str:
    """Empty if they are right. The measure and the tolerance are those of `mismatch`."""
    for name, got in _comparable(results).items():
        error = float(_error(got, expected[name], expected[_YARDSTICKS.get(name, name)]))
        allowed = max(mismatch.tolerance(dtype.name, call.target.platform) for dtype in (call.dtype, got.dtype))
        if not error <= allowed:
            return f"WRONG: error {error:.1e} in {name}, {allowed:.1e} allowed"
    return ""


def _comparable(results: Arrays) -> Arrays:
    """Finite, and with the rows' statistics as the one number on which implementations must agree."""
    if "row_sum" not in results:
        return results
    found = {name: x for name, x in results.items() if name not in ("row_max", "row_sum")}
    found["log_sum_exp"] = rows.log_sum_exp(results["row_max"], results["row_sum"])
    return {name: x if name == "output" else jnp.where(x == -jnp.inf, 0, x) for name, x in found.items()}


@jax.jit
def _error(got: Array, expected: Array, yardstick: Array) -> Array:
    def sizes(x: Array) -> Array:
        return jnp.stack([jnp.abs(x).max(), jnp.sqrt(jnp.square(x).mean())])

    size = jnp.where(sizes(expected)[0] > 1e-4 * sizes(yardstick)[0], sizes(expected), sizes(yardstick))
    errors = sizes(got.astype(expected.dtype) - expected) / jnp.maximum(size, 1e-30)
    return jnp.where(jnp.isfinite(got).all(), errors.max(), np.inf)

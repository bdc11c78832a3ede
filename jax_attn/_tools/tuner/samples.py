"""Made-up arrays for a call, and what the definition makes of them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._backends import xla
from jax_attn._problem import rows
from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays
from jax_attn._problem.problem import Problem
from jax_attn._problem.scores import Scale

_DOCUMENTS = 4
_SCORES_AT_ONCE = 2**25  # In the reference.

# The scale's gradient is one sum that may cancel, so it has no size by which to judge its error.
CHECKED_GRADIENTS = ("d_query", "d_key", "d_value", "d_bias")


def _along(shape: tuple[int, ...], axis: int = -1) -> Array:
    return lax.broadcasted_iota(np.int32, shape, axis % len(shape))


def _lengths(longest: int, shape: tuple[int, ...]) -> Array:
    """Nearly full, and all different."""
    return longest - (_along(shape) + 1) * (longest // 16) // shape[-1]


def _lag(call: Problem) -> int:
    """The queries are the last tokens."""
    return max(call.key_length - call.query_length, 0)


# By operand: its values, from the call and its shape. All others are random.
_TYPICAL: dict[str, Callable[[Problem, tuple[int, ...]], Any]] = {
    "query_lengths": lambda call, shape: _lengths(call.query_length, shape),
    "key_lengths": lambda call, shape: _lengths(call.key_length, shape),
    "offsets": lambda call, shape: _lag(call),
    "query_positions": lambda call, shape: _along(shape) + _lag(call),
    "key_positions": lambda call, shape: _along(shape),
    "query_segments": lambda call, shape: (_along(shape) + _lag(call)) // -(-call.key_length // _DOCUMENTS),
    "key_segments": lambda call, shape: _along(shape) // -(-call.key_length // _DOCUMENTS),
    "lefts": lambda call, shape: call.key_length // 4,
    "rights": lambda call, shape: 0,
    "mask": lambda call, shape: (
        _along(shape) <= (_along(shape, -2) + _lag(call) if shape[-2] > 1 else shape[-1] * 7 // 8)
    ),
    "scales": lambda call, shape: call.head_dim**-0.5,
    "slopes": lambda call, shape: jnp.exp2(-8 * (_along(shape) + 1).astype(np.float32) / shape[-1]),
}


def arrays_for(call: Problem) -> Arrays:
    """The operands, and `d_output`. Under a large scale the queries are small, as they are in a model."""
    types = call.shapes | {"d_output": jax.ShapeDtypeStruct(call.config.full_shape("output", call.shapes), call.dtype)}

    def one(seed: int, name: str) -> Array:
        shape, dtype, key = types[name].shape, types[name].dtype, jax.random.key(seed, impl="rbg")
        if name in _TYPICAL:
            return jnp.broadcast_to(jnp.asarray(_TYPICAL[name](call, shape), dtype), shape)
        if dtype == np.uint32:
            return jax.random.bits(key, shape, dtype)
        scale = call.config.find(Scale) if name == "query" else None
        size = min(1, call.head_dim**-0.5 / scale.factor) if scale else 1
        return (size * jax.random.normal(key, shape, np.float32)).astype(dtype)

    return jax.jit(lambda: {name: one(seed, name) for seed, name in enumerate(types)})()


def comparable(results: Arrays) -> Arrays:
    """Finite, and with the rows' statistics as the one number on which implementations must agree."""
    if "row_sum" not in results:
        return {name: x for name, x in results.items() if name in CHECKED_GRADIENTS}
    found = {name: x for name, x in results.items() if name not in ("row_max", "row_sum")}
    found["log_sum_exp"] = rows.log_sum_exp(results["row_max"], results["row_sum"])
    return {name: x if name == "output" else jnp.where(x == -jnp.inf, 0, x) for name, x in found.items()}


def reference(call: Problem, arrays: Arrays, with_gradients: bool) -> Arrays:
    """By `xla` in float32, over a few queries at a time."""
    config = replace(call.config, precision="highest")
    step = max(1, _SCORES_AT_ONCE // (call.batch * call.heads * call.key_length))
    by_query = {name for name, x in arrays.items() if config.sizes_in(name, x.shape).get("t") == call.query_length}

    parts: dict[str, list[Array]] = {}
    sums: Arrays = {}
    for first in range(0, call.query_length, step):
        size = min(step, call.query_length - first)
        some = {
            name: lax.dynamic_slice_in_dim(arrays[name], first, size, config.axis_of(name, "t")) for name in by_query
        }
        for name, x in _of_block(config, with_gradients, arrays | some, first).items():
            if name.startswith("d_") and name.removeprefix("d_") not in by_query:
                sums[name] = sums.get(name, 0) + x
            else:
                parts.setdefault(name, []).append(x)
    return sums | {name: jnp.concatenate(each, config.axis_of(name, "t")) for name, each in parts.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_block(config: Config, with_gradients: bool, arrays: Arrays, first_query: Array) -> Arrays:
    arrays = {name: x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for name, x in arrays.items()}
    config, arrays = config.at_block(arrays, first_query.astype(np.int32), 0)

    def attend(varied: Arrays) -> tuple[Array, Arrays]:
        results = xla.attend(config, arrays | {name.removeprefix("d_"): x for name, x in varied.items()})
        return results["output"], comparable(results)

    varied = {name: arrays[name[2:]] for name in CHECKED_GRADIENTS if with_gradients and name[2:] in arrays}
    _, pull_back, results = jax.vjp(attend, varied, has_aux=True)
    return results | pull_back(arrays["d_output"])[0]

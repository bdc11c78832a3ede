"""`implementation="cudnn"`: the call is handed on to `jax.nn`, for the options that it has."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_attn._problem.config import Config
from jax_attn._problem.masks import DenseMask, KeyLengths, Left, QueryLengths, Right
from jax_attn._problem.operands import Arrays, Types
from jax_attn._problem.scores import Bias, Scale

_OFFERED = (Scale, Bias, DenseMask, QueryLengths, KeyLengths, Left, Right)


def refusals(config: Config, types: Types) -> list[str]:
    query, key, value = (types[name].shape for name in ("query", "key", "value"))
    has_window = any(type(option) in (Left, Right) for option in config.options)
    lacks = {option.argument: type(option) not in _OFFERED for option in config.options} | {
        "`time_major`": config.time_major,
        "several batch axes": len(query) > 4,
        "keys or values that the batch shares": not config.time_major and not query[:-3] == key[:-3] == value[:-3],
        "a value head dim that differs from the key's": value[-1] != key[-1],
        "a `local_window_size` that is not causal": has_window and config.find(Right) != Right(0),
        "`reproducible`": config.reproducible,
    }
    return [f"`jax.nn` does not offer {option} on cuDNN" for option, used in lacks.items() if used]


def attend(config: Config, arrays: Arrays, return_residual: bool) -> Arrays:
    """The output and, if asked for, the [B,N,T] log-sum-exp."""
    query, scale, left = arrays["query"], config.find(Scale), config.find(Left)

    def lengths(name: str) -> Array | None:
        return jnp.broadcast_to(arrays[name], query.shape[:1]) if name in arrays else None

    function = inspect.unwrap(jax.nn.dot_product_attention)  # `patch` would send the call back here.
    result = function(
        query,
        arrays["key"],
        arrays["value"],
        arrays.get("bias"),
        arrays.get("mask"),
        scale=scale and scale.factor,
        is_causal=config.find(Right) is not None,
        query_seq_lengths=lengths("query_lengths"),
        key_value_seq_lengths=lengths("key_lengths"),
        local_window_size=left and (min(left.side, query.shape[1]), 0),
        implementation="cudnn",
        return_residual=return_residual,
    )
    if not return_residual:
        return {"output": result}
    output, log_sum_exp = _guarded(result[0], result[1].astype(jnp.float32).swapaxes(1, 2))
    return {"output": output, "log_sum_exp": log_sum_exp}


@jax.custom_vjp
def _guarded(output: Array, log_sum_exp: Array) -> tuple[Array, Array]:
    """`jax.nn` silently drops the log-sum-exp's gradient. The output comes along so that this rule is reached."""
    return output, log_sum_exp


def _refuse_gradient(_: None, cotangents: tuple[Any, Any]) -> tuple[Any, None]:
    d_output, d_log_sum_exp = cotangents
    if not isinstance(d_log_sum_exp, SymbolicZero):
        raise NotImplementedError(
            "`implementation='cudnn'` cannot differentiate the log-sum-exp. "
            "Pass `implementation=None`, or wrap the log-sum-exp in `jax.lax.stop_gradient`."
        )
    return d_output, None


_guarded.defvjp(lambda *primals: (tuple(x.value for x in primals), None), _refuse_gradient, symbolic_zeros=True)

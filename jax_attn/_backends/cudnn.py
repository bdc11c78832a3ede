"""`implementation="cudnn"`: the call is handed on to `jax.nn`, for the options that it has."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_attn._problem.problem import Config, Operands


def refusals(config: Config, operands: Operands) -> list[str]:
    causal = config.right == 0
    lacks = {
        "`time_major`": config.time_major,
        "several batch axes": operands.query.ndim > 4,
        "a value head dim that differs from the key's": operands.value.shape[-1] != operands.key.shape[-1],
        "a traced or non-positive `scale`": config.scale is None,
        "`query_offset` or bottom-right alignment": operands.offsets is not None,
        "a `local_window_size` that is not causal": not causal and (config.left, config.right) != (None, None),
        "segment ids": operands.query_segments is not None,
        "`alibi_slopes`": operands.slopes is not None,
        "`logits_soft_cap`": config.soft_cap is not None,
        "`sinks`": operands.sinks is not None,
        "dropout": config.dropout_rate > 0,
        "`reproducible`": config.reproducible,
    }
    return [f"`jax.nn` does not offer {option} on cuDNN" for option, used in lacks.items() if used]


def attend(config: Config, operands: Operands, return_residual: bool) -> tuple[Array, Array | None]:
    """The output and, if asked for, the [B,N,T] log-sum-exp."""
    function: Any = jax.nn.dot_product_attention  # Its overloads need a literal `return_residual`.
    result = function(
        operands.query,
        operands.key,
        operands.value,
        operands.bias,
        operands.mask,
        scale=config.scale,
        is_causal=config.right == 0,
        query_seq_lengths=operands.query_lengths,
        key_value_seq_lengths=operands.key_lengths,
        local_window_size=None if config.left is None else (min(config.left, operands.query.shape[1]), 0),
        implementation="cudnn",
        return_residual=return_residual,
    )
    if not return_residual:
        return result, None
    return _guarded(result[0], result[1].astype(jnp.float32).swapaxes(1, 2))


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

"""JAX's two primitives for cuDNN's attention. They are private, so they are looked up only when a call needs them.

`jax.nn` offers neither pass alone: it rounds the log-sum-exp, and its backward pass follows its own forward pass.
The primitives here also leave partitioning to the caller.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_attn._problem import Layout


class CudnnCall(NamedTuple):
    """The arguments of both passes. Arrays have one batch axis, and are batch-major or heads-first."""

    query: Array
    key: Array
    value: Array
    bias: Array | None = None  # [B or 1, N or 1, T, S]
    lengths: tuple[Array, Array] | None = None  # Of the queries and of the keys, each [B] and at least 1.
    scale: float = 1.0
    is_causal: bool = False
    window: int | None = None  # How many keys a causal query sees, including the one at its own position.
    layout: Layout = Layout.BATCH_MAJOR


def _module() -> ModuleType:
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


def version() -> int | None:
    """cuDNN's version, such as 91900 for 9.19; or None if JAX finds no cuDNN."""
    try:
        return _module().check_cudnn_version()
    except (RuntimeError, ImportError, AttributeError):
        return None


@functools.cache
def incompatibility() -> str | None:
    """Why the installed JAX's primitives cannot be called as they are here, or None if they can."""

    def both_passes(x: Array) -> tuple[Array, ...]:
        call = CudnnCall(x, x, x)
        return backward(call, *forward(call), x, wants_d_bias=False)

    try:
        jax.eval_shape(both_passes, jax.ShapeDtypeStruct((1, 8, 1, 8), jnp.bfloat16))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        return f"jax {jax.__version__} has changed its interface to cuDNN ({error}). Upgrade jax_attn"
    return None


def masking_bias(dtype: DTypeLike) -> Array:
    """The large negative number that masks a score in cuDNN's bias, in place of -inf."""
    return _module().get_large_negative_number(dtype)


def forward(call: CudnnCall) -> tuple[Array, Array]:
    """The output, and the float32 log-sum-exp as [B,N,T]."""
    output, log_sum_exp = _bind(_module()._dot_product_attention_fwd_impl, call, False, is_training=True)
    return output, log_sum_exp


def backward(
    call: CudnnCall, output: Array, log_sum_exp: Array, d_output: Array, *, wants_d_bias: bool
) -> tuple[Array, ...]:
    """The gradients of the query, the key, the value and, if it is wanted, the bias."""
    more = {"activation": log_sum_exp, "fwd_output": output, "grad_output": d_output}
    return tuple(_bind(_module()._dot_product_attention_bwd_impl, call, wants_d_bias, **more))


def _bind(function: Callable[..., list[Array]], call: CudnnCall, wants_d_bias: bool, **more: object) -> list[Array]:
    kinds, absent = _module().MaskType, jnp.zeros(0, call.query.dtype)
    unpadded, padded = (kinds.CAUSAL, kinds.PADDING_CAUSAL) if call.is_causal else (kinds.NO_MASK, kinds.PADDING)
    query_lengths, key_lengths = call.lengths or (absent, absent)
    if "score_mod" in inspect.signature(function).parameters:  # From jax 0.12.
        more |= {"score_mod": None, "score_mod_args": ()}
    return function(
        query=call.query,
        key=call.key,
        value=call.value,
        bias=absent if call.bias is None else call.bias,
        q_seqlen=query_lengths,
        kv_seqlen=key_lengths,
        **dict.fromkeys(("q_offsets", "kv_offsets", "page_table_k", "page_table_v"), absent),
        scale=call.scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(call.bias is not None, wants_d_bias),
        mask_type=padded if call.lengths else unpadded,
        layout=_module().AttentionLayout[f"{call.layout.value.upper()}H"].value,
        sliding_window_length=call.window,
        **more,
    )

"""The public function."""

from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import arguments, checks
from jax_attn._api.defaults import Name
from jax_attn._backends import cudnn
from jax_attn._core import autodiff, choice
from jax_attn._sharding import explicit

Integers = ArrayLike | Sequence[int] | Sequence[Sequence[int]]
Window = int | tuple[int | None, int | None]
Alignment = Literal["top_left", "bottom_right"]


class Options(TypedDict, total=False):
    """The keyword arguments of `dot_product_attention` that leave its return type alone."""

    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: Integers | None
    key_value_seq_lengths: Integers | None
    local_window_size: Window | None
    implementation: Name | None
    time_major: bool
    causal_alignment: Alignment
    query_offset: Integers | None
    query_segment_ids: Integers | None
    key_value_segment_ids: Integers | None
    alibi_slopes: ArrayLike | Sequence[float] | None
    logits_soft_cap: float | None
    sinks: ArrayLike | Sequence[float] | None
    dropout_rate: float
    dropout_rng: Array | None
    broadcast_dropout: bool
    reproducible: bool


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[Options],
) -> Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: bool,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]: ...
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: Integers | None = None,
    key_value_seq_lengths: Integers | None = None,
    local_window_size: Window | None = None,
    implementation: Name | None = None,
    return_residual: bool = False,
    time_major: bool = False,
    causal_alignment: Alignment = "top_left",
    query_offset: Integers | None = None,
    query_segment_ids: Integers | None = None,
    key_value_segment_ids: Integers | None = None,
    alibi_slopes: ArrayLike | Sequence[float] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | Sequence[float] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    reproducible: bool = False,
) -> Array | tuple[Array, Array]:
    """Fused scaled dot-product attention: `jax.nn.dot_product_attention`, with more options, in linear memory.

    B is the batch (absent, one axis or several), T and S the query and key lengths, N and K the query and key/value
    heads, D and Dv the head dims. Query head n reads key/value head `n // (N // K)`. For query i and key j::

        p       = i + query_offset + (kv_length - q_length if causal_alignment == "bottom_right" else 0)
        score   = scale * q.k
        score   = cap * tanh(score / cap)            with logits_soft_cap
        score  += bias - slope * |p - j|
        visible = i < q_length and j < kv_length and mask and equal segment ids and score > -inf
                  and j <= p                         with is_causal
                  and p - left <= j <= p + right     with local_window_size
        output  = dropout(softmax over the visible keys and the sink) @ value

    Unlike in `jax.nn`, a row with no visible key gives zeros; nothing beyond a length, not even NaN, reaches a result;
    the log-sum-exp is float32 and differentiable; and forward-mode or second derivatives need `implementation="xla"`.

    Args:
        query: [B,T,N,D].
        key: [B,S,K,D], of the query's dtype.
        value: [B,S,K,Dv], of the query's dtype.
        bias: added to the scores. Broadcastable to [B,N,T,S], and never expanded in memory.
        mask: boolean, True where a query may attend. Broadcastable to [B,N,T,S].
        scale: by default `D ** -0.5`. It may be traced, and then has a gradient.
        is_causal: whether a query sees only the keys up to its own position.
        query_seq_lengths: [B] or a scalar, clamped to T. Later rows give zeros.
        key_value_seq_lengths: [B] or a scalar, clamped to S.
        local_window_size: how many keys a query sees on the (left, right) of its position, or one number for both.
            None leaves a side unlimited.
        implementation: "cuda", "cuda_sm80", "cuda_sm90", "cpu", "xla" or "cudnn". None takes the fastest that can
            serve the call, and warns if that is "xla". See `explain` and `use_implementation`.
        return_residual: whether to return the log-sum-exp too.
        time_major: whether query, key, value, segment ids and both results have the length axis first, as [T,B,N,D].
        causal_alignment: "top_left" puts the first query at the first key; "bottom_right" the last at the last, by
            their lengths. It places causal masks, windows and ALiBi.
        query_offset: [B] or a scalar, added to each query's position.
        query_segment_ids: [B,T] integers in any order. A query sees only the keys with its id.
        key_value_segment_ids: [B,S]; by default the query's.
        alibi_slopes: [N] or [B,N] constants; see `jax_attn.alibi_slopes`.
        logits_soft_cap: a positive bound on the scaled products.
        sinks: [N] logits that join each row's softmax and have no value.
        dropout_rate: the probability of dropping a weight.
        dropout_rng: a JAX key, needed with a nonzero rate. It gives the same pattern on every implementation.
        broadcast_dropout: whether all examples and heads share one pattern.
        reproducible: whether CUDA must give bit-identical gradients from run to run. The CPU kernels always do.

    Returns:
        The output, [B,T,N,Dv]; with `return_residual`, a pair of it and the log-sum-exp, [B,T,N].

    Raises:
        ValueError, TypeError: for an argument of the wrong shape, type or value.
        NotImplementedError: if a named implementation cannot serve the call.
    """
    return_residual = checks.flag("return_residual", return_residual)
    config, operands, row_shape = arguments.prepare(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        time_major=time_major,
        causal_alignment=causal_alignment,
        query_offset=query_offset,
        query_segment_ids=query_segment_ids,
        key_value_segment_ids=key_value_segment_ids,
        alibi_slopes=alibi_slopes,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        reproducible=reproducible,
    )
    with jax.named_scope("jax_attn"):
        if config.implementation == "cudnn":
            if reasons := cudnn.refusals(config, operands):
                raise choice.unserved(config, {"cudnn": "; ".join(reasons)})
            output, log_sum_exp = cudnn.attend(config, operands, return_residual)
        elif config.implementation == "xla":
            output, row_max, log_sum = explicit.attend_in_plain_jax(config, operands)
            log_sum_exp = row_max + log_sum
        else:
            output, log_sum_exp = autodiff.attend(config, operands)

        output = output.reshape(*row_shape, output.shape[-1])
        if not return_residual:
            return output
        assert log_sum_exp is not None
        return output, jnp.moveaxis(log_sum_exp, -1, 0 if config.time_major else -2).reshape(row_shape)

"""`dot_product_attention`, the main public function."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import arguments
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.defaults import Name
from jax_attn._api.keywords import Alignment, AttentionOptions, Integers, MaskFunction, ScoreFunction, Window
from jax_attn._api.running import AttentionResult, run_call


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    return_max_logit: Literal[False] = False,
    **options: Unpack[AttentionOptions],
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
    return_max_logit: Literal[False] = False,
    **options: Unpack[AttentionOptions],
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
    return_max_logit: Literal[False] = False,
    **options: Unpack[AttentionOptions],
) -> Array | tuple[Array, Array]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: bool = False,
    return_max_logit: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[Array, ...]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: bool = False,
    return_max_logit: bool = False,
    **options: Unpack[AttentionOptions],
) -> AttentionResult: ...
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
    query_positions: Integers | None = None,
    key_value_positions: Integers | None = None,
    return_max_logit: bool = False,
    precise_gradients: bool = True,
    score_mod: ScoreFunction | None = None,
    mask_mod: MaskFunction | None = None,
    heads_first: bool = False,
) -> AttentionResult:
    """Fused scaled dot-product attention: `jax.nn.dot_product_attention`, with more options, in linear memory.

    B is the batch (absent, one axis or several), T and S the query and key lengths, N and K the query and key/value
    heads, D and Dv the head dims. Query head n reads key/value head `n // (N // K)`. For example b, query i and
    key s::

        p       = i + query_offset + (kv_length - q_length if causal_alignment == "bottom_right" else 0)
        j       = s                                  or both from query_positions and key_value_positions
        score   = scale * q.k
        score   = cap * tanh(score / cap)            with logits_soft_cap
        score  += bias - slope * |p - j|
        score   = score_mod(score, b, n, p, j)
        visible = i < q_length and s < kv_length and mask and equal segment ids and score > -inf
                  and mask_mod(b, n, p, j)
                  and j <= p                         with is_causal
                  and p - left <= j <= p + right     with local_window_size
        output  = dropout(softmax over the visible keys and the sink) @ value

    Unlike in `jax.nn`, a row with no visible key gives zeros; nothing beyond a length, not even NaN, reaches a result;
    and the log-sum-exp is float32 and differentiable. Derivatives of any order, in either mode, take linear memory.

    Args:
        query: [B,T,N,D].
        key: [B,S,K,D], of the query's dtype. Examples share it along a batch axis of size 1.
        value: [B,S,K,Dv], likewise.
        bias: added to the scores. Broadcastable to [B,N,T,S], and never expanded in memory.
        mask: boolean, True where a query may attend. Broadcastable to [B,N,T,S].
        scale: by default `D ** -0.5`. It may be traced, and then has a gradient.
        is_causal: whether a query sees only the keys up to its own position.
        query_seq_lengths: [B] or a scalar, clamped to T. Later rows give zeros.
        key_value_seq_lengths: [B] or a scalar, clamped to S.
        local_window_size: how many keys a query sees on the (left, right) of its position, or one number for both.
            None leaves a side unlimited. A side may be traced, and is then unlimited if it is negative.
        implementation: "cuda", "cuda_sm80", "cuda_sm90", "cpu", "blockwise", "xla" or "cudnn". None takes fused kernels
            where any can serve the call, and else "blockwise" with a warning. See `explain` and `use_implementation`.
        return_residual: whether to return the log-sum-exp too.
        time_major: whether query, key, value, segment ids, positions, the output and the log-sum-exp have the length
            axis first, as [T,B,N,D].
        causal_alignment: "top_left" puts the first query at the first key; "bottom_right" the last at the last, by
            their lengths. It places causal masks, windows, ALiBi and the two functions.
        query_offset: [B] or a scalar, added to each query's position.
        query_segment_ids: [B,T] integers in any order. A query sees only the keys with its id.
        key_value_segment_ids: [B,S]; by default the query's.
        alibi_slopes: [N] or [B,N]; see `jax_attn.alibi_slopes`. They may be learned.
        logits_soft_cap: a positive bound on the scaled products.
        sinks: [N] logits that join each row's softmax and have no value.
        dropout_rate: the probability of dropping a weight.
        dropout_rng: a JAX key, needed with a nonzero rate. It gives the same pattern on every implementation.
        broadcast_dropout: whether all examples and heads share one pattern.
        reproducible: whether CUDA must give bit-identical gradients from run to run. The CPU kernels always do.
        query_positions: [B,T] integers in any order, for causal masks, windows, ALiBi and the two functions.
        key_value_positions: [B,S]; by default the query's.
        return_max_logit: whether to return each head's largest visible score too. It has no gradient.
        precise_gradients: for 16-bit inputs, whether derivatives are as accurate as unfused attention's. False saves
            two bytes for each element of the output while differentiating, and starts from the rounded output, as other
            fused kernels do. The output is the same either way.
        score_mod: a JAX function of the scalars (score, batch, head, query, key) that gives the new score. It is
            compiled into the kernels. It may close over any arrays and index them, and float ones get gradients.
        mask_mod: likewise, of (batch, head, query, key), and True where a query may attend. Empty tiles are skipped.
        heads_first: whether query, key, value and the output are [B,N,T,D], as in PyTorch, and the log-sum-exp
            [B,N,T]. Nothing is transposed.

    Returns:
        The output, [B,T,N,Dv]. If more is asked for, a tuple: the output, then with `return_residual` the
        log-sum-exp, [B,T,N], then with `return_max_logit` the largest scores, [B,N].

    Raises:
        ValueError, TypeError: for an argument of the wrong shape, type or value.
        NotImplementedError: if a named implementation cannot serve the call, or a function cannot be compiled or
            differentiated.
    """
    config, arrays, output_spec = arguments.prepare(locals())
    return run_call(config, output_spec, arrays)


def with_defaults(*positional: object, **named: object) -> dict[str, Any]:
    """Every argument of a call of `dot_product_attention`, by name."""
    bound = inspect.signature(dot_product_attention).bind(*positional, **named)
    bound.apply_defaults()
    return bound.arguments


def prepare_call(*positional: object, **named: object) -> PreparedCall:
    """Checks the arguments of a call of `dot_product_attention`, without running it."""
    return arguments.prepare(with_defaults(*positional, **named))

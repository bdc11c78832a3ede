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
    batch_invariant: bool = False,
) -> AttentionResult:
    """Fused scaled dot-product attention: `softmax(scale * query @ key.T + bias) @ value`, in linear memory.

    It takes the arguments of `jax.nn.dot_product_attention`, and more. Options combine freely. It works eagerly
    and under `jit`, `grad`, `jvp`, `vmap`, `scan`, `checkpoint` and `shard_map`, and with JAX's strict promotion,
    `debug_nans`, `debug_infs` and `checkify`. Under `vmap`, a key, value or bias with `in_axes=None` is not copied.

    In the shapes below, `batch` may be absent, or be several axes. Lengths, offsets, positions and segment ids may be
    traced, and may have any integer dtype. Gradients reach `query`, `key`, `value`, `bias`, `sinks`, `alibi_slopes`, a
    traced `scale`, and the float arrays that `score_mod` closes over.

    Args:
        query: `[batch, q_len, heads, head_dim]`.
        key: `[batch, kv_len, kv_heads, head_dim]`, with the query's dtype. `kv_heads` must divide `heads`: use fewer
            for grouped-query attention (GQA), or one for multi-query attention (MQA). Query head `n` reads KV head
            `n // (heads // kv_heads)`. A batch axis of size 1 is broadcast without a copy.
        value: `[batch, kv_len, kv_heads, value_dim]`. `value_dim` may differ from `head_dim`, as in MLA.
        bias: Floats to add to the scores, broadcastable to `[batch, heads, q_len, kv_len]`. It is never expanded in
            memory. A boolean or integer array raises an error, because it is probably meant as `mask`.
        mask: Booleans, broadcastable to `[batch, heads, q_len, kv_len]`. True lets the query attend to the key.
        scale: The factor for `query @ key.T`. The default is `head_dim ** -0.5`. It may be traced.
        is_causal: If True, a query attends only to keys at its own position or before.
        query_seq_lengths: The number of queries that are not padding, as `[batch]` or a scalar. Padding is on the
            right, and its output is zero. Lengths are clamped to between 0 and `q_len`.
        key_value_seq_lengths: The number of keys that are not padding, as `[batch]` or a scalar. Padding is on the
            right, and no query attends to it. Lengths are clamped to between 0 and `kv_len`.
        local_window_size: A sliding window, `(left, right)`: how many keys a query sees on each side of its own
            position. One number sets both sides, and None leaves a side unlimited. A side may be a JAX array, traced
            or not, and then a negative value means unlimited. A negative Python number raises an error.
        implementation: `"cuda"`, `"cuda_sm80"`, `"cuda_sm90"`, `"cpu"`, `"blockwise"`, `"xla"` or `"cudnn"`. The
            default, None, picks a fused kernel. If no kernel supports the call, it warns and uses `"blockwise"`. See
            [Implementations][implementations-and-hardware].
        return_residual: If True, also return the log-sum-exp (LSE) of each query's scores. It is differentiable.
        time_major: If True, the length axis comes first, as in `[q_len, batch, heads, head_dim]`. This applies to
            query, key, value, segment ids, positions, the output and the log-sum-exp. Nothing is transposed.
        causal_alignment: Where the queries lie among the keys. `"top_left"` puts the first query at the first key.
            `"bottom_right"` puts the last query at the last key, not counting padding, as decoding needs. It affects
            the causal mask, the window, ALiBi, `score_mod` and `mask_mod`.
        query_offset: A number to add to every query's position, as `[batch]` or a scalar. Positions are clamped to
            the range of int32.
        query_segment_ids: `[batch, q_len]` integers that say which packed sequence (document) each query belongs to.
            A query attends only to keys with the same id. The ids may come in any order.
        key_value_segment_ids: `[batch, kv_len]`, the same for the keys. The default is `query_segment_ids`.
        alibi_slopes: `[heads]` or `[batch, heads]`. Each score is lowered by its head's slope times the distance
            between query and key. [`jax_attn.alibi_slopes(heads)`][jax_attn.alibi_slopes] returns the standard values.
        logits_soft_cap: A positive number `cap`, which replaces each scaled product `x` by `cap * tanh(x / cap)`, as
            in Gemma 2. The bias is added afterwards.
        sinks: `[heads]` attention sinks, as in gpt-oss. A sink is one more logit in each softmax. It takes some of the
            weight, and adds nothing to the output.
        dropout_rate: The probability of dropping an attention weight. It must be below 1.
        dropout_rng: A JAX random key, required if `dropout_rate` is not 0. The same key drops the same weights on
            every implementation, in every layout and, under `jit`, on every mesh. Inside `shard_map`, each shard gets
            a different pattern.
        broadcast_dropout: If True, all sequences and heads share one dropout pattern.
        reproducible: If True, gradients on CUDA are bit-identical each time a compiled program runs. CPU gradients
            always are. To get the same bits after compiling again, also set `XLA_FLAGS=--xla_gpu_autotune_level=0`,
            because XLA's autotuner can reorder the sums that surround the kernels.
        query_positions: `[batch, q_len]` integers that give each query's position explicitly, in any order. They
            replace `query_offset` and `causal_alignment`. A position outside int32 raises an error or, if it is
            traced, gives NaN for its sequence.
        key_value_positions: `[batch, kv_len]`, the same for the keys. The default is `query_positions`.
        return_max_logit: If True, also return each head's largest unmasked score, as QK-clip needs. Sinks do not
            count. It is `-inf` if every score is masked, and it has no gradient.
        precise_gradients: If True, derivatives of bfloat16 and float16 inputs are as accurate as those of unfused
            attention. False saves two bytes per output element during training, and gives the larger errors of other
            fused kernels. The output is the same either way. See [Precise gradients][precise-gradients].
        score_mod: A function `(score, batch, head, q_idx, kv_idx) -> score` that changes each score, as in
            FlexAttention. Its arguments are scalars. See [Custom masks and scores][custom-masks-and-scores].
        mask_mod: A function `(batch, head, q_idx, kv_idx) -> bool` of scalar indices. True lets the query attend to
            the key.
        heads_first: If True, query, key, value and the output are `[batch, heads, length, dim]`, as in PyTorch, and
            the log-sum-exp is `[batch, heads, q_len]`. Segment ids and positions keep their shapes. Nothing is
            transposed. It cannot be combined with `time_major`.
        batch_invariant: If True, each query's output and log-sum-exp have the same bits whatever else is in the batch,
            and whether the token is trained on, prefilled in chunks or decoded. See
            [Batch invariance][batch-invariance].

    Returns:
        The output, `[batch, q_len, heads, value_dim]`. A query that can attend to no key gives zeros. If a `return_*`
            flag is set, the result is a tuple in this order: the output; the float32 log-sum-exp,
            `[batch, q_len, heads]`, if asked for; the float32 largest scores, `[batch, heads]`, if asked for.

    Raises:
        ValueError: If an argument has a wrong shape or value.
        TypeError: If an argument has a wrong type or dtype.
        NotImplementedError: If the named `implementation` does not support the call, or if `score_mod` or `mask_mod`
            cannot be compiled or differentiated.
    """
    config, arrays, output_spec = arguments.prepare(locals())
    return run_call(config, output_spec, arrays)


_SIGNATURE = inspect.signature(dot_product_attention)


def with_defaults(*positional: object, **named: object) -> dict[str, Any]:
    """Every argument of a call of `dot_product_attention`, by name."""
    bound = _SIGNATURE.bind(*positional, **named)
    bound.apply_defaults()
    return bound.arguments


def prepare_call(*positional: object, **named: object) -> PreparedCall:
    """Checks the arguments of a call of `dot_product_attention`, without running it."""
    return arguments.prepare(with_defaults(*positional, **named))

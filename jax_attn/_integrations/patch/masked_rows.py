"""Reproduces another library's results for fully masked rows, where `dot_product_attention` gives zeros.

The libraries mask a key by giving it a very low but finite score. It gets no weight as long as the row has a far higher
score, so nearly every row equals what the kernels compute. The log-sum-exp reveals the other rows, which are replaced.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api.attention import dot_product_attention
from jax_attn._integrations.kernels import mean_of_values
from jax_attn._problem import Layout, meshes

Arguments = dict[str, Any]  # For `dot_product_attention`.

# A bias this low is an additive mask. Added to it in 16 bits, a row's scores are rounded away.
_ROUNDS_SCORES_AWAY = -1e3


class LibraryScores(NamedTuple):
    """How a library represents the logits of its softmax."""

    dtype: np.dtype  # The dtype after the bias is added.
    hidden: float  # The logit of a masked key.


def attention_like_library(scores: LibraryScores | None, arguments: Arguments) -> Array | tuple[Array, Array]:
    """`dot_product_attention`, with the library's fully masked rows. If `scores` is None they stay zeros."""
    if scores is None or not _may_have_masked_rows(arguments):
        return dot_product_attention(**arguments)
    added_axes = range(4 - jnp.ndim(arguments["query"]))
    batched = arguments | {name: _with_four_axes(arguments[name]) for name in ("query", "key", "value")}
    with jax.debug_infs(False):  # The log-sum-exp of such a row is -inf until it is replaced.
        results = _replace_masked_rows(scores, batched | {"return_residual": True})
    output, log_sum_exp = (x.squeeze(added_axes) for x in results)
    return (output, log_sum_exp) if arguments.get("return_residual") else output


def _with_four_axes(x: ArrayLike) -> Array:
    return jnp.expand_dims(x, range(4 - jnp.ndim(x)))


def _may_have_masked_rows(arguments: Arguments) -> bool:
    queries, keys = ((1, 1, *jnp.shape(arguments[name]))[-3] for name in ("query", "key"))
    causes = ["bias", "mask", "key_value_seq_lengths"]
    if queries != keys:  # Otherwise a window, like a causal mask, shows each query its own key.
        causes.append("local_window_size")
    if arguments.get("return_residual"):  # A row beyond the query length has zero output in `jax.nn` too.
        causes.append("query_seq_lengths")
    has_scores = keys != 0 and 0 not in jnp.shape(arguments["query"])
    return has_scores and any(arguments.get(name) is not None for name in causes)


def _replace_masked_rows(scores: LibraryScores, arguments: Arguments) -> tuple[Array, Array]:
    output, log_sum_exp = dot_product_attention(**arguments)
    if (lengths := arguments.get("query_seq_lengths")) is None:
        is_query = jnp.asarray(True)
    else:  # Rows beyond the query length keep their zeros.
        is_query = _length_mask(lengths, output.shape[-3])[..., None]

    if arguments.get("bias") is None:
        is_empty = log_sum_exp == -jnp.inf
        uniform = _uniform_attention(arguments, is_empty & is_query)
        replaced = jnp.where((is_empty & is_query)[..., None], uniform, output.astype(uniform.dtype))
        return replaced.astype(output.dtype), jnp.where(is_empty, scores.hidden, log_sum_exp)

    is_narrow = scores.dtype.itemsize < 4
    if is_narrow or _hides_keys(arguments):
        is_masked = (log_sum_exp < (_ROUNDS_SCORES_AWAY if is_narrow else scores.hidden / 2)) & is_query
        new_output, new_log_sum_exp = _attention_with_finite_mask(scores, arguments, is_masked)
        output = jnp.where(is_masked[..., None], new_output, output)
        log_sum_exp = jnp.where(is_masked, new_log_sum_exp, log_sum_exp)
    log_sum_exp = jnp.where(is_query, log_sum_exp, scores.hidden)
    # The softmax of a row that is -inf throughout is NaN.
    return output * jnp.where(log_sum_exp == -jnp.inf, jnp.nan, 1).astype(output.dtype)[..., None], log_sum_exp


def _hides_keys(arguments: Arguments) -> bool:
    masks = (arguments.get(name) for name in ("mask", "key_value_seq_lengths", "local_window_size"))
    return bool(arguments.get("is_causal")) or any(x is not None for x in masks)


def _length_mask(lengths: ArrayLike, size: int) -> Array:
    """Returns a [B, size] mask of the positions within each length."""
    lengths = jnp.asarray(lengths).reshape(-1, 1)
    return jnp.arange(size, dtype=lengths.dtype)[None] < lengths


def _uniform_attention(arguments: Arguments, rows: Array) -> Array:
    """The output for `rows` in which all keys have the same score: the mean of the values, after any dropout."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    if arguments.get("dropout_rate"):
        zeros = {"query": jnp.zeros_like(query[..., :1]), "key": jnp.zeros_like(key[..., :1])}
        return _unmasked_attention(rows, arguments | zeros)[0]
    return mean_of_values(value, query.shape[-2], Layout.BATCH_MAJOR)


def _unmasked_attention(rows: Array, arguments: Arguments, **options: Any) -> tuple[Array, Array]:
    """Attends over all keys where `rows` [*B,T,N] is true. Segment ids let the kernels skip the other queries."""
    masks = ("mask", "is_causal", "local_window_size", "query_seq_lengths", "key_value_seq_lengths")
    return dot_product_attention(
        **{name: x for name, x in arguments.items() if name not in masks},
        query_segment_ids=rows.any(axis=-1).astype(jnp.int32),
        key_value_segment_ids=jnp.ones(arguments["key"].shape[-3], jnp.int32),
        **options,
    )


def _attention_with_finite_mask(scores: LibraryScores, arguments: Arguments, rows: Array) -> tuple[Array, Array]:
    """For `rows` whose bias is so low that masked keys get weight. A `score_mod` rounds and masks like the library."""
    batch_shape, keys = arguments["query"].shape[:-3], arguments["key"].shape[-3]
    masks = [] if arguments.get("mask") is None else [jnp.atleast_1d(arguments["mask"])]
    if (lengths := arguments.get("key_value_seq_lengths")) is not None:
        masks.append(_length_mask(lengths, keys)[:, None, None])
    tables = [(mask.shape, _pack_bits(meshes.replicated(mask))) for mask in masks]  # JAX cannot index a sharded axis.
    window = arguments.get("local_window_size")
    left, right = (None, None) if window is None else np.broadcast_to(window, 2).tolist()
    right = 0 if arguments.get("is_causal") else right

    # A bias of -inf would hide its key before `score_mod` could raise its score, so it passes the kernel as +inf.
    bias = jnp.where(arguments["bias"] == -jnp.inf, jnp.inf, arguments["bias"])

    def score_mod(score: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
        index = (*jnp.unravel_index(batch, batch_shape), head, query, key)
        is_visible = jnp.asarray(True)
        for shape, table in tables:
            *row, column = (0 if size == 1 else at for size, at in zip(shape, index[-len(shape) :], strict=True))
            is_visible &= (table[*row, column // 32] >> column % 32) & 1 == 1
        if left is not None:
            is_visible &= query - key <= left
        if right is not None:
            is_visible &= key - query <= right
        score = jnp.where(score == jnp.inf, -jnp.inf, score).astype(scores.dtype).astype(score.dtype)
        return jnp.where(is_visible, score, scores.hidden)

    return _unmasked_attention(rows, arguments | {"bias": bias}, score_mod=score_mod)


def _pack_bits(mask: Array) -> Array:
    """Packs 32 keys into each int32, the word that kernels read. `jnp.packbits` refuses symbolic lengths."""
    *rows, keys = mask.shape
    words = keys // 32 + 1
    padded = jnp.pad(mask, [*[(0, 0)] * len(rows), (0, 32 * words - keys)]).reshape(*rows, words, 32)
    shifts = jax.lax.broadcasted_iota(jnp.int32, padded.shape, padded.ndim - 1)
    return (padded.astype(jnp.int32) << shifts).sum(axis=-1, dtype=jnp.int32)

"""`varlen_attention`: sequences that are packed end to end, as one example with a segment for each sequence."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import arguments, checks, eager_calls, integers
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import with_defaults
from jax_attn._api.defaults import Name
from jax_attn._api.keywords import Integers, MaskFunction, ScoreFunction, Window
from jax_attn._api.packed_tokens import label_tokens
from jax_attn._api.result_types import attention_function
from jax_attn._api.running import AttentionResult, run_call
from jax_attn._problem.masks import Segments
from jax_attn._problem.option import OptionValues
from jax_attn._problem.packed import SequenceBounds


class VarlenOptions(TypedDict, total=False):
    scale: ArrayLike | None
    is_causal: bool
    local_window_size: Window | None
    alibi_slopes: ArrayLike | Sequence[float] | None
    logits_soft_cap: float | None
    sinks: ArrayLike | Sequence[float] | None
    dropout_rate: float
    dropout_rng: Array | None
    score_mod: ScoreFunction | None
    mask_mod: MaskFunction | None
    return_residual: bool
    return_max_logit: bool
    reproducible: bool
    batch_invariant: bool
    precise_gradients: bool
    heads_first: bool
    implementation: Name | None


@attention_function
def varlen_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = None,
    **options: Unpack[VarlenOptions],
) -> AttentionResult:
    """Attention within each of several sequences that are packed end to end, like `flash_attn_varlen_func`.

    Each sequence's last query is at its last key, for the causal mask, the window, ALiBi and the indices that a
    `score_mod` or `mask_mod` gets. The arrays may be longer than the sequences, to keep their shapes fixed under `jit`.
    Queries after the last sequence give zeros, and NaN after it reaches no result. All derivatives work.

    Args:
        query: `[q_tokens, heads, head_dim]`.
        key: `[kv_tokens, kv_heads, head_dim]`.
        value: `[kv_tokens, kv_heads, value_dim]`.
        cu_seqlens_q: `[sequences + 1]` cumulative lengths, from 0, which may be traced. Sequence `b` has the queries
            from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`. Repeat an entry for a sequence with no queries.
        cu_seqlens_k: The same for the keys and values. The default is `cu_seqlens_q`.
        **options: These options of [`dot_product_attention`][jax_attn.dot_product_attention]: `scale`, `is_causal`,
            `local_window_size`, `alibi_slopes`, `logits_soft_cap`, `sinks`, `dropout_rate`, `dropout_rng`,
            `score_mod`, `mask_mod`, `return_residual`, `return_max_logit`, `reproducible`, `batch_invariant`,
            `precise_gradients`, `heads_first` and `implementation`. They act as on a padded batch: `alibi_slopes` may
            be `[sequences, heads]`, and a function gets the sequence's number and indices within that sequence. Dropout
            has another pattern than in a batch.

    Returns:
        The output, `[q_tokens, heads, value_dim]`. If asked for, a tuple of that, the log-sum-exp as
            `[q_tokens, heads]`, and the largest score of each head over all sequences, as `[heads]`.

    Raises:
        ValueError: If the cumulative lengths do not start at 0, fall, or pass the end of their array. If they are
            traced, the output is NaN instead.
    """
    given = {"query": query, "key": key, "value": value, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return eager_calls.run(_attend_to_packed, **given, **options)


def _attend_to_packed(**given: object) -> AttentionResult:
    config, arrays, output_spec = prepare(**given)
    return run_call(config, output_spec, arrays)


def prepare(*positional: object, **named: object) -> PreparedCall:
    """Checks the arguments of a call of `varlen_attention`, without running it."""
    given = inspect.signature(varlen_attention).bind(*positional, **named).arguments
    options: dict[str, Any] = dict(given.get("options", {}))
    if unknown := options.keys() - (known := VarlenOptions.__annotations__).keys():
        name = min(unknown)
        remedy = (
            "No longest length is needed" if name.startswith("max_seqlen") else f"Its options are {', '.join(known)}"
        )
        raise TypeError(f"`varlen_attention` takes no `{name}`. {remedy}.")
    layout = checks.layout(False, options.get("heads_first", False))
    query, key, value = (_checked_tokens(name, given[name]) for name in ("query", "key", "value"))
    queries, keys = (x.shape[layout.length_axis] for x in (query, key))
    query_bounds, key_bounds = _checked_bounds(given, queries, keys)

    # Where queries and keys have the same bounds, their indices serve as positions, which kernels mask faster.
    is_invariant = checks.flag("batch_invariant", options.get("batch_invariant", False))
    has_positions = given.get("cu_seqlens_k") is not None or is_invariant
    tokens = label_tokens(queries, keys, has_positions, *map(integers.clamp, (query_bounds, key_bounds)))
    options |= {"query_seq_lengths": tokens.query_bounds[-1], "key_value_seq_lengths": tokens.key_bounds[-1]}
    if has_positions:
        options |= {"query_positions": tokens.query_positions, "key_value_positions": tokens.key_positions}
    options = _with_slopes_of_sequences(options, query_bounds.shape[0] - 1, query.shape[layout.head_axis])
    options |= {name: tokens.with_own_indices(options.get(name)) for name in ("score_mod", "mask_mod")}
    if integers.if_known((query_bounds, key_bounds)) is None and not eager_calls.defer_check(lambda: ~tokens.is_valid):
        options["sinks"] = _poisoning_sinks(options.get("sinks"), tokens.is_valid)

    own: OptionValues = {
        Segments(): (tokens.query_sequences[None], tokens.key_sequences[None]),
        SequenceBounds(): (tokens.query_bounds[None], tokens.key_bounds[None]),
    }
    return arguments.prepare(with_defaults(query, key, value, **options), options=own)


def _checked_tokens(name: str, given: object) -> Array:
    if (x := checks.array(name, given)).ndim != 3:
        raise ValueError(
            f"`{name}` must have the shape [tokens, heads, head dim], with the sequences end to end; got {x.shape}. "
            "For a padded batch, call `dot_product_attention` with its lengths. For several packed rows, use `vmap`."
        )
    return x


def _checked_bounds(given: Mapping[str, object], queries: int, keys: int) -> list[integers.IntegerArray]:
    """Returns the cumulative lengths of the queries and of the keys. Traced values cannot be checked here."""
    found: list[integers.IntegerArray] = []
    key_name = "cu_seqlens_q" if given.get("cu_seqlens_k") is None else "cu_seqlens_k"
    for name, array, tokens in (("cu_seqlens_q", "query", queries), (key_name, "key", keys)):
        bounds = integers.as_integers(name, given[name])
        if bounds.ndim != 1 or bounds.shape[0] == 0 or bounds.shape != (found or [bounds])[0].shape:
            raise ValueError(
                f"`{name}` must have the shape [sequences + 1], the same for queries and keys; got {bounds.shape}. "
                "Pass 0, and then the end of each sequence."
            )
        if (known := integers.if_known(bounds)) is not None:
            is_too_long = isinstance(tokens, int) and int(known[-1]) > tokens  # A symbolic size cannot be compared.
            if known[0] != 0 or (known[1:] < known[:-1]).any() or is_too_long:
                raise ValueError(
                    f"`{name}` must start at 0, never fall, and end within the {tokens} tokens of `{array}`; got "
                    f"{known}. Pass 0 and the running total of the lengths, and repeat the last entry to pad it."
                )
        found.append(bounds)
    return found


def _with_slopes_of_sequences(options: dict[str, Any], sequences: int, heads: int) -> dict[str, Any]:
    """Kernels have one ALiBi slope for each example and head. So those that differ by sequence become a `score_mod`."""
    if options.get("alibi_slopes") is None:
        return options
    slopes = checks.real_array("alibi_slopes", options["alibi_slopes"])
    shape = checks.broadcastable("alibi_slopes", slopes.shape, (sequences, heads), "[sequences, heads]")
    if slopes.ndim == 2 and options.get("batch_invariant"):
        raise NotImplementedError(
            "`alibi_slopes` for each sequence round differently here than in a batch, so they cannot be "
            "`batch_invariant`. Pass slopes of shape [heads], or write ALiBi as a `score_mod` in every call."
        )
    if shape[0] == 1:
        return options
    slopes, users_mod = jnp.broadcast_to(slopes, (sequences, heads)), options.get("score_mod")

    def with_alibi(score: Array, sequence: Array, head: Array, q_idx: Array, kv_idx: Array) -> Array:
        score -= slopes[sequence, head].astype(score.dtype) * abs(q_idx - kv_idx).astype(score.dtype)
        return score if users_mod is None else users_mod(score, sequence, head, q_idx, kv_idx)

    return options | {"alibi_slopes": None, "score_mod": with_alibi}


def _poisoning_sinks(sinks: object, is_valid: Array) -> Array:
    """Sinks that make the output NaN unless `is_valid`. That takes no pass over an array, and -inf is no sink."""
    sinks = jnp.float32(-np.inf) if sinks is None else checks.real_array("sinks", sinks)
    return jnp.where(is_valid, sinks if jnp.issubdtype(sinks.dtype, jnp.floating) else sinks.astype(float), np.nan)

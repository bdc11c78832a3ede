"""`dot_product_attention` behind the calling convention of Flax's `attention_fn`."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import DotAlgorithmPreset, Precision, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_attn._api import checks, defaults
from jax_attn._api.attention import dot_product_attention
from jax_attn._api.keywords import Alignment, Integers
from jax_attn._api.result_types import attention_function
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache.batch_layout import BatchLayout, align_with_results
from jax_attn._problem import Layout, meshes
from jax_attn._problem.operands import accumulation_dtype

# Additive masks hide keys with -inf, the dtype's minimum, -1e9, -1e4 or, in Swin, -100.
_ADDITIVE = -100


@attention_function
def flax_attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    # Linen passes only the keywords that a signature names, so all of its own are named, even to be refused.
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    input_positions: Array | None = None,
    causal_alignment: Alignment | None = None,
    query_offset: Integers | None = None,
    **options: Any,
) -> AttentionResult:
    """Fused attention for the `attention_fn` argument of Flax's own layers, in linen and NNX.

    It takes the arguments of Flax's `dot_product_attention`. Arguments that are not listed below are those of
    [`dot_product_attention`][jax_attn.dot_product_attention]. Bind any of its options with `functools.partial`.

    Flax's layers do not tell this function when they are decoding. So it treats a single query with a mask as a
    decoding step, and places that query at the last unmasked key. This makes causal masks, windows and ALiBi correct
    with Flax's cache. To place the query yourself, bind `causal_alignment` or `query_offset`.

    Args:
        mask: As in Flax, it may have any dtype, and nonzero means attend. Entries of -100 or below mean that it is
            an additive mask, which belongs in `bias`. That raises an error or, if the mask is traced, gives NaN.
        deterministic: If True, dropout is off.
        dtype: The dtype to compute in. The default is the common dtype of query, key and value.
        precision: Overrides `jax.default_matmul_precision`.
        module: A module to sow the attention weights into. They are computed separately, in quadratic memory, with a
            warning.
        force_fp32_for_softmax: Has no effect, because the softmax is always float32.
        qk_attn_weights_einsum: Must be None. A fused kernel cannot call it.
        attn_weights_value_einsum: Must be None too.
        input_positions: Must be None. For RoPE, use this library's modules.
        **options: Further options of `dot_product_attention`.
    """
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise NotImplementedError(
            "A fused kernel cannot call `qk_attn_weights_einsum` or `attn_weights_value_einsum`. "
            "Leave them out, or pass `attention_fn=flax.linen.dot_product_attention`."
        )
    if input_positions is not None:
        raise ValueError(
            "`input_positions` was given, but no rotary embedding uses it. "
            "Set `rope_theta` on a module of `jax_attn.nnx` or `jax_attn.linen`, or leave it out."
        )
    checks.optional_flags({"deterministic": deterministic, "force_fp32_for_softmax": force_fp32_for_softmax})
    query, key, value = promote(query, key, value, dtype=dtype)
    keeps = boolean_mask(mask)
    layout = checks.layout(options.get("time_major", False), options.get("heads_first", False))
    if causal_alignment is None and query_offset is None and keeps is not None:
        options = _decoding_options(query, key, keeps, layout, options.get("query_positions") is not None) | options
    else:
        options |= {"causal_alignment": causal_alignment or "top_left", "query_offset": query_offset}

    with matmul_precision(precision):
        if module is not None:
            nnx = sys.modules.get("flax.nnx")  # An NNX module has imported it. For linen, it need not be importable.
            collection = nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
            module.sow(collection, "attention_weights", _weights(query, key, bias, keeps, layout, options))
        if not deterministic:
            options |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng}
        result = dot_product_attention(query, key, value, bias, keeps, broadcast_dropout=broadcast_dropout, **options)
    results, structure = jax.tree.flatten(result)
    return jax.tree.unflatten(structure, poison_if_additive(mask, results, layout, options))


def promote(query: Array, key: Array, value: Array, *, dtype: DTypeLike | None) -> tuple[Array, Array, Array]:
    query, key, value = checks.array("query", query), checks.array("key", key), checks.array("value", value)
    dtype = checks.common_dtype(query, key, value) if dtype is None else dtype
    return query.astype(dtype), key.astype(dtype), value.astype(dtype)


def matmul_precision(precision: PrecisionLike) -> contextlib.AbstractContextManager[object]:
    """Makes a layer's `precision` the ambient one, which is where attention functions look for it."""
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, DotAlgorithmPreset):
        return jax.default_matmul_precision("default" if precision.name == "DEFAULT" else precision.name)
    if isinstance(precision, str):
        return jax.default_matmul_precision("default" if precision == "fastest" else precision)
    if isinstance(precision, jax.lax.DotAlgorithm):
        raise NotImplementedError(f"`precision` cannot be {precision}. Pass a `Precision` or a `DotAlgorithmPreset`.")
    sides = precision if isinstance(precision, tuple | list) else (precision,)
    return jax.default_matmul_precision(max(map(Precision, sides), key=lambda side: side.value).name.lower())


def boolean_mask(mask: ArrayLike | None) -> Array | None:
    """Flax's masks have any dtype, and nonzero keeps. That would turn an additive mask inside out, so one is refused.

    A traced mask cannot be read, so its results need `poison_if_additive`.
    """
    if mask is None:
        return None
    with jax.ensure_compile_time_eval():
        values = checks.array("mask", mask)
        is_known = not isinstance(values, jax.core.Tracer) and _is_signed(values.dtype)
        if is_known and (lowest := float(values.min(initial=0))) <= _ADDITIVE:
            raise ValueError(
                f"`mask` holds {lowest:g}, so it looks additive, but here every nonzero entry keeps its key. "
                "Pass it as `bias`, or pass `mask == 0`."
            )
    return values.astype(bool)


def poison_if_additive(
    mask: ArrayLike | None, results: Sequence[Array], layout: Layout, options: Mapping[str, object]
) -> list[Array]:
    """The `results` of attention with these `options`, as NaN in each example whose traced mask is additive."""
    if not isinstance(mask, jax.core.Tracer) or not _is_signed(mask.dtype):
        return list(results)
    lowest = jax.lax.stop_gradient(mask).min(axis=tuple(range(mask.ndim)[-3:]), initial=0)
    factor = jnp.where(lowest <= _ADDITIVE, jnp.nan, 1)  # Unlike a `where` on the results, it reaches gradients too.
    factors = align_with_results(factor, results, layout, bool(options.get("return_max_logit")))
    return [meshes.elementwise(jnp.multiply, x, own.astype(x.dtype)) for x, own in zip(results, factors, strict=True)]


def _is_signed(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.signedinteger)


def _decoding_options(query: Array, key: Array, mask: Array, layout: Layout, has_positions: bool) -> dict[str, object]:
    """The options that put one query at the last visible key, and spare the kernel the empty rest of the cache."""
    if layout is Layout.TIME_MAJOR or min(query.ndim, key.ndim) < 3 or query.shape[layout.length_axis] != 1:
        return {}
    keys = key.shape[layout.length_axis]
    shown = BatchLayout.from_shape(query.shape, layout).checked_mask(mask, query, keys).any(axis=(-3, -2))
    ends = jnp.expand_dims(jnp.arange(keys, dtype=jnp.int32) + 1, range(shown.ndim - 1))
    filled = jnp.where(shown, ends, 0).max(axis=-1, initial=0)
    return {"causal_alignment": "top_left" if has_positions else "bottom_right", "key_value_seq_lengths": filled}


def _weights(
    query: Array, key: Array, bias: ArrayLike | None, mask: Array | None, layout: Layout, options: dict[str, Any]
) -> Array:
    """The [*B,N,T,S] weights before dropout. They are the gradient of the log-sum-exp with respect to the scores."""
    if (options.get("implementation") or defaults.current().implementation) != "xla":
        warnings.warn(
            "jax_attn falls back to `xla` for `sow_weights`, which is slower and needs quadratic memory: a fused "
            "kernel never holds the weights.\nPass `implementation='xla'` to accept that without this warning.",
            stacklevel=1,
        )
    options = options | {"implementation": "xla", "return_residual": True, "return_max_logit": False}
    options["batch_invariant"] = False  # That concerns the output, which the kernels compute.

    length_axis, wide = layout.length_axis, accumulation_dtype(query.dtype)

    def log_sum_exp(scores: Array) -> Array:
        if bias is not None:
            given, axes = checks.array("bias", bias), "[batch, heads, queries, keys]"
            scores += given.astype(wide).reshape(checks.broadcastable("bias", given.shape, scores.shape, axes))
        return dot_product_attention(query, key, key, scores, mask, **options)[1]

    rows = jnp.moveaxis(jnp.zeros_like(query[..., :1], wide), length_axis, -2)
    total, pull_back = jax.vjp(log_sum_exp, rows + jnp.zeros((*[1] * (rows.ndim - 1), key.shape[length_axis]), wide))
    return pull_back(jnp.ones_like(total))[0].astype(query.dtype)

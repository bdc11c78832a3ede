"""Readers: each checks some arguments of `dot_product_attention`, and yields the options that they ask for."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import checks, integers, shapes
from jax_attn._api.keywords import Arguments
from jax_attn._problem import CallShape, Option, dropout, masks, meshes, positions, scores, softmax
from jax_attn._problem.operands import saturating_add

# Each option comes with its arrays, in the order of its `operands`.
ReadOptions = Iterator[tuple[Option, tuple[Array, ...]]]


def _read_scale(given: Arguments, call: CallShape) -> ReadOptions:
    scale: Any = given["scale"]
    if scale is None:
        is_symbolic = jax.export.is_symbolic_dim(call.head_dim)
        scale = (jnp.asarray(call.head_dim).astype(call.accumulation_dtype) if is_symbolic else call.head_dim) ** -0.5
    is_number = not isinstance(scale, Array) and np.ndim(scale) == 0
    if is_number and 2.0**-64 < (scale := checks.number("scale", scale)) < 2.0**64:
        yield scores.Scale(scale), ()
        return
    scale = checks.real_array("scale", scale)
    if scale.size != 1:
        raise ValueError(f"`scale` must be a scalar, got shape {scale.shape}. Multiply `query` by it instead.")
    yield scores.TracedScale(), (call.shared_by_batch(scale.astype(call.accumulation_dtype)),)


def _read_soft_cap(given: Arguments, call: CallShape) -> ReadOptions:
    if given["logits_soft_cap"] is None:
        return
    cap = checks.number("logits_soft_cap", given["logits_soft_cap"])
    if not 2.0**-32 < cap < 2.0**32:
        raise ValueError(f"`logits_soft_cap` must be positive, between 2**-32 and 2**32; got {cap}. None is no cap.")
    yield scores.SoftCap(cap), ()


def _read_bias(given: Arguments, call: CallShape) -> ReadOptions:
    if given["bias"] is None:
        return
    bias = checks.array("bias", given["bias"])
    if bias.dtype == jnp.bool or (bias.ndim and jnp.issubdtype(bias.dtype, jnp.integer)):
        raise TypeError(
            f"`bias`, the fourth argument, is added to the scores, but its dtype {bias.dtype} is that of a mask, whose "
            "zeros would hide no key. Pass a mask as `mask=`, in booleans; or cast a bias to a float."
        )
    if bias.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        bias = checks.real_array("bias", bias).astype(call.accumulation_dtype)
    yield scores.Bias(), (shapes.per_score(call, "bias", bias),)


def _read_alibi(given: Arguments, call: CallShape) -> ReadOptions:
    if given["alibi_slopes"] is not None:
        yield scores.Alibi(), (shapes.per_head(call, "alibi_slopes", given["alibi_slopes"]),)


def _read_lengths_and_positions(given: Arguments, call: CallShape) -> ReadOptions:
    lengths: list[Array | int] = [call.queries, call.keys]
    if (value := given["query_seq_lengths"]) is not None:
        lengths[0] = queries = shapes.per_example(call, "query_seq_lengths", value, 0, call.queries)
        yield masks.QueryLengths(), (queries,)
    if (value := given["key_value_seq_lengths"]) is not None:
        lengths[1] = keys = shapes.per_example(call, "key_value_seq_lengths", value, 0, call.keys)
        yield masks.KeyLengths(), (keys,)

    alignment = checks.one_of("causal_alignment", given["causal_alignment"], ("top_left", "bottom_right"))
    if explicit := shapes.per_token(call, "positions", given["query_positions"], given["key_value_positions"]):
        if given["query_offset"] is not None or alignment != "top_left":
            raise ValueError(
                "`query_positions` says where each query is, so `query_offset` and `causal_alignment` have nothing to "
                "place. Leave them out, or add the offset to the positions."
            )
        names = ("query_positions", "key_value_positions")
        yield positions.Positions(), tuple(map(integers.within_int32, names, explicit))
    else:
        yield from _offsets(given["query_offset"], lengths if alignment == "bottom_right" else [0, 0], call)


def _offsets(offset: object, ends: list[Array | int], call: CallShape) -> ReadOptions:
    """Yields the position of each example's first query: `offset`, once query `ends[0]` is put at key `ends[1]`."""
    if offset is None and not any(isinstance(end, Array) for end in ends) and ends[0] == ends[1]:
        return
    query, key = (end if isinstance(end, Array) else call.shared_by_batch(jnp.asarray(end, jnp.int32)) for end in ends)
    shift = meshes.elementwise(jnp.subtract, key, query)
    if offset is not None:
        shift = meshes.elementwise(saturating_add, shapes.per_example(call, "query_offset", offset), shift)
    yield positions.Offsets(), (shift,)


def _read_window(given: Arguments, call: CallShape) -> ReadOptions:
    window: Any = given["local_window_size"]
    is_pair = isinstance(window, tuple | list) or getattr(window, "ndim", 0) > 0
    if is_pair and len(window) != 2:
        raise ValueError(f"`local_window_size` must be one integer or a pair (left, right), got {window!r}.")
    left, right = (_side(side, window) for side in (window if is_pair else (window, window)))
    if checks.flag("is_causal", given["is_causal"]):
        right = 0
    for side, static, traced in ((left, masks.Left, masks.TracedLeft), (right, masks.Right, masks.TracedRight)):
        if isinstance(side, Array):
            yield traced(), (call.shared_by_batch(side),)
        elif side < masks.UNLIMITED:
            yield static(side), ()


def _side(side: Any, window: object) -> Array | int:
    """One side of the window. A JAX array cannot be None, nor always be checked, so a negative one is unlimited."""
    if side is None:
        return masks.UNLIMITED
    if isinstance(side, jax.core.Tracer) or jax.export.is_symbolic_dim(side):
        side = jnp.asarray(side)
        if side.ndim or not jnp.issubdtype(side.dtype, jnp.integer):
            raise TypeError(f"Each side of `local_window_size` must be one integer, got {jax.typeof(side)}.")
        within = side.clip(0, min(masks.UNLIMITED, jnp.iinfo(side.dtype).max)) if side.dtype.itemsize == 8 else side
        return jnp.where(side < 0, np.uint32(masks.UNLIMITED), within.astype(np.uint32))
    number = checks.integer("local_window_size", side)
    if number < 0 and not isinstance(side, Array):
        raise ValueError(f"`local_window_size` cannot be negative, got {window!r}. Use None for an unlimited side.")
    return masks.UNLIMITED if number < 0 else number


def _read_segments(given: Arguments, call: CallShape) -> ReadOptions:
    if ids := shapes.per_token(call, "segment_ids", given["query_segment_ids"], given["key_value_segment_ids"]):
        yield masks.Segments(), integers.relabel(*ids, call.ring_axes)


def _read_mask(given: Arguments, call: CallShape) -> ReadOptions:
    if given["mask"] is None:
        return
    mask = checks.array("mask", given["mask"])
    if mask.dtype != jnp.bool:
        raise TypeError(
            f"`mask` must be boolean, with True where a query may attend; got dtype {mask.dtype}. "
            "Pass an additive mask as `bias`, and one of zeros and ones as `mask != 0`."
        )
    yield masks.DenseMask(), (shapes.per_score(call, "mask", mask),)


def _read_softmax(given: Arguments, call: CallShape) -> ReadOptions:
    if given["sinks"] is not None:
        yield softmax.Sinks(), (shapes.per_head(call, "sinks", given["sinks"]),)
    if checks.flag("return_max_logit", given["return_max_logit"]):
        yield softmax.MaxLogit(), ()


def _read_batch_invariance(given: Arguments, call: CallShape) -> ReadOptions:
    if not checks.flag("batch_invariant", given["batch_invariant"]):
        return
    if checks.number("dropout_rate", given["dropout_rate"]):
        raise ValueError(
            "The dropped weights depend on the batch, so `batch_invariant` cannot go with dropout. Leave one out."
        )
    if given["query_segment_ids"] is not None:
        raise NotImplementedError(
            "With `query_segment_ids`, a sequence's bits depend on where in its row it lies, so the call cannot be "
            "`batch_invariant`. Call `varlen_attention`, or give each sequence a row of its own and pass its length."
        )
    yield softmax.BatchInvariant(), ()


def _read_dropout(given: Arguments, call: CallShape) -> ReadOptions:
    rate = checks.number("dropout_rate", given["dropout_rate"])
    broadcast = checks.flag("broadcast_dropout", given["broadcast_dropout"])
    if not 0 <= rate < 1:
        raise ValueError(f"`dropout_rate` must be at least 0 and below 1, got {rate}.")
    if rate == 0:
        return
    if given["dropout_rng"] is None:
        raise ValueError(f"`dropout_rate={rate}` needs a `dropout_rng`. Pass a key, or a rate of 0 when evaluating.")
    rng = checks.random_key("dropout_rng", given["dropout_rng"])
    if not broadcast:  # Otherwise examples or heads on different devices of a `shard_map` would drop alike.
        rng = meshes.key_for_each_shard(rng, checks.array("query", given["query"]), call.ring_axes)
    shape, lengths = (*call.batch, call.heads), (call.queries, call.keys)
    yield dropout.Dropout(rate), dropout.draw_noise(rng, shape, lengths, broadcast, call.row_sharding)


# Score changes apply in this order.
READERS: tuple[Callable[[Arguments, CallShape], ReadOptions], ...] = (
    _read_scale,
    _read_soft_cap,
    _read_bias,
    _read_alibi,
    _read_lengths_and_positions,
    _read_window,
    _read_segments,
    _read_mask,
    _read_softmax,
    _read_batch_invariance,
    _read_dropout,
)

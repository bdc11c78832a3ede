"""Readers: each checks some arguments of `dot_product_attention`, and yields the options that they ask for."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import checks, integers
from jax_attn._api.shapes import Sizes
from jax_attn._problem import dropout, masks, meshes, positions, scores, softmax
from jax_attn._problem.operands import saturating_add
from jax_attn._problem.option import Option

Given = Mapping[str, Any]
Found = Iterator[tuple[Option, tuple[Array, ...]]]  # Each with its operands, in the order in which it declares them.


def _scale(given: Given, sizes: Sizes) -> Found:
    scale = given["scale"]
    if scale is None:
        is_symbolic = jax.export.is_symbolic_dim(sizes.head_dim)
        scale = (jnp.asarray(sizes.head_dim).astype(sizes.wide) if is_symbolic else sizes.head_dim) ** -0.5
    is_number = not isinstance(scale, Array) and np.ndim(scale) == 0
    if is_number and 2.0**-64 < (scale := checks.number("scale", scale)) < 2.0**64:
        yield scores.Scale(scale), ()
        return
    scale = checks.real_array("scale", scale)
    if scale.size != 1:
        raise ValueError(f"`scale` must be a scalar, got shape {scale.shape}. Multiply `query` by it instead.")
    yield scores.TracedScale(), (sizes.for_all(scale.astype(sizes.wide)),)


def _soft_cap(given: Given, sizes: Sizes) -> Found:
    if given["logits_soft_cap"] is None:
        return
    cap = checks.number("logits_soft_cap", given["logits_soft_cap"])
    if not 2.0**-32 < cap < 2.0**32:
        raise ValueError(f"`logits_soft_cap` must be positive, between 2**-32 and 2**32; got {cap}. None is no cap.")
    yield scores.SoftCap(cap), ()


def _bias(given: Given, sizes: Sizes) -> Found:
    if given["bias"] is None:
        return
    bias = checks.array("bias", given["bias"])
    if bias.dtype == jnp.bool or (bias.ndim and jnp.issubdtype(bias.dtype, jnp.integer)):
        raise TypeError(
            f"`bias`, the fourth argument, is added to the scores, but its dtype {bias.dtype} is that of a mask, whose "
            "zeros would hide no key. Pass a mask as `mask=`, in booleans; or cast a bias to a float."
        )
    if bias.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        bias = checks.real_array("bias", bias).astype(sizes.wide)
    yield scores.Bias(), (sizes.per_score("bias", bias),)


def _alibi(given: Given, sizes: Sizes) -> Found:
    if given["alibi_slopes"] is not None:
        yield scores.Alibi(), (sizes.per_head("alibi_slopes", given["alibi_slopes"]),)


def _lengths_and_positions(given: Given, sizes: Sizes) -> Found:
    lengths: list[Any] = []
    for mask, name, size in (
        (masks.QueryLengths(), "query_seq_lengths", sizes.queries),
        (masks.KeyLengths(), "key_value_seq_lengths", sizes.keys),
    ):
        lengths.append(size if given[name] is None else sizes.per_example(name, given[name], 0, size))
        if given[name] is not None:
            yield mask, (lengths[-1],)

    alignment = checks.one_of("causal_alignment", given["causal_alignment"], ("top_left", "bottom_right"))
    if explicit := sizes.per_token("positions", given["query_positions"], given["key_value_positions"]):
        if given["query_offset"] is not None or alignment != "top_left":
            raise ValueError(
                "`query_positions` says where each query is, so `query_offset` and `causal_alignment` have nothing to "
                "place. Leave them out, or add the offset to the positions."
            )
        names = ("query_positions", "key_value_positions")
        yield positions.Positions(), tuple(map(integers.within_int32, names, explicit))
    else:
        yield from _offsets(given["query_offset"], lengths if alignment == "bottom_right" else [0, 0], sizes)


def _offsets(offset: Any, ends: list[Any], sizes: Sizes) -> Found:
    """The position of each example's first query: `offset`, once query `ends[0]` is put at key `ends[1]`."""
    if offset is None and not any(isinstance(end, Array) for end in ends) and ends[0] == ends[1]:
        return
    query, key = (end if isinstance(end, Array) else sizes.for_all(jnp.asarray(end, jnp.int32)) for end in ends)
    shift = meshes.elementwise(jnp.subtract, key, query)
    if offset is not None:
        shift = meshes.elementwise(saturating_add, sizes.per_example("query_offset", offset), shift)
    yield positions.Offsets(), (shift,)


def _window(given: Given, sizes: Sizes) -> Found:
    window = given["local_window_size"]
    is_pair = isinstance(window, tuple | list) or getattr(window, "ndim", 0) > 0
    if is_pair and len(window) != 2:
        raise ValueError(f"`local_window_size` must be one integer or a pair (left, right), got {window!r}.")
    left, right = (_side(side, window) for side in (window if is_pair else (window, window)))
    if checks.flag("is_causal", given["is_causal"]):
        right = 0
    for side, static, traced in ((left, masks.Left, masks.TracedLeft), (right, masks.Right, masks.TracedRight)):
        if isinstance(side, Array):
            yield traced(), (sizes.for_all(side),)
        elif side < masks.UNLIMITED:
            yield static(side), ()


def _side(side: Any, window: Any) -> Array | int:
    """A JAX array cannot be None, nor always be checked, so there a negative side is unlimited."""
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


def _segments(given: Given, sizes: Sizes) -> Found:
    if ids := sizes.per_token("segment_ids", given["query_segment_ids"], given["key_value_segment_ids"]):
        yield masks.Segments(), integers.relabel(*ids, sizes.ring)


def _mask(given: Given, sizes: Sizes) -> Found:
    if given["mask"] is None:
        return
    mask = checks.array("mask", given["mask"])
    if mask.dtype != jnp.bool:
        raise TypeError(
            f"`mask` must be boolean, with True where a query may attend; got dtype {mask.dtype}. "
            "Pass an additive mask as `bias`, and one of zeros and ones as `mask != 0`."
        )
    yield masks.DenseMask(), (sizes.per_score("mask", mask),)


def _softmax(given: Given, sizes: Sizes) -> Found:
    if given["sinks"] is not None:
        yield softmax.Sinks(), (sizes.per_head("sinks", given["sinks"]),)
    if checks.flag("return_max_logit", given["return_max_logit"]):
        yield softmax.MaxLogit(), ()


def _dropout(given: Given, sizes: Sizes) -> Found:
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
        rng = meshes.key_for_each_shard(rng, checks.array("query", given["query"]), sizes.ring)
    shape, lengths = (*sizes.batch, sizes.heads), (sizes.queries, sizes.keys)
    yield dropout.Dropout(rate), dropout.draw_noise(rng, shape, lengths, broadcast, sizes.rows)


# Score changes apply in this order.
READERS: tuple[Callable[[Given, Sizes], Found], ...] = (
    _scale,
    _soft_cap,
    _bias,
    _alibi,
    _lengths_and_positions,
    _window,
    _segments,
    _mask,
    _softmax,
    _dropout,
)

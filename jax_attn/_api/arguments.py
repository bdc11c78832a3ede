"""From the public arguments to one `Config` and one `Operands`. Nothing below this layer checks them again."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jax_attn._api import checks, defaults
from jax_attn._problem import dropout, integers
from jax_attn._problem.problem import Config, Operands, accumulation_dtype
from jax_attn._sharding import explicit, meshes

# No two positions are further apart, so a wider window side is the same as an unlimited one.
_UNLIMITED = 2**33


class Call(NamedTuple):
    config: Config
    operands: Operands
    row_shape: tuple[int, ...]  # The caller's query shape without the head dim: the shape of the log-sum-exp.


@dataclass(frozen=True)
class _Sizes:
    batch: tuple[int, ...]
    queries: int
    keys: int
    heads: int
    rows: NamedSharding | None  # How [*batch, heads, queries] is sharded over Explicit mesh axes.
    ring: tuple[Any, ...] = ()  # The mesh axes over which `queries` and `keys` are spread, the arrays being shards.


def prepare(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: Any = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    implementation: Any = None,
    time_major: Any = False,
    causal_alignment: Any = "top_left",
    query_offset: Any = None,
    query_segment_ids: Any = None,
    key_value_segment_ids: Any = None,
    alibi_slopes: Any = None,
    logits_soft_cap: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_rng: Any = None,
    broadcast_dropout: Any = False,
    reproducible: Any = False,
    _ring: tuple[Any, ...] = (),
) -> Call:
    """Checks the arguments of `dot_product_attention` and brings them to canonical form."""
    time_major = checks.flag("time_major", time_major)
    query = checks.array("query", query)
    row_shape = query.shape[:-1]
    query, key, value, sizes = _inputs(query, checks.array("key", key), checks.array("value", value), time_major)
    shards = jax.lax.axis_size(_ring)
    sizes = replace(sizes, queries=sizes.queries * shards, keys=sizes.keys * shards, ring=_ring)
    wide = accumulation_dtype(query.dtype)

    left, right = _band(is_causal, local_window_size)
    query_lengths = _lengths("query_seq_lengths", query_seq_lengths, sizes, sizes.queries)
    key_lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, sizes, sizes.keys)
    offsets = _offsets(query_offset, causal_alignment, query_lengths, key_lengths, sizes)
    slopes = _per_head("alibi_slopes", alibi_slopes, sizes, wide)
    uses_positions = left is not None or right is not None or slopes is not None
    static_scale, scale = _scale(scale, query.shape[-1], sizes, wide)
    dropout_rate, query_noise, key_noise = _noise(dropout_rate, dropout_rng, broadcast_dropout, sizes)
    query_segments, key_segments = _segments(query_segment_ids, key_value_segment_ids, sizes, time_major)
    ambient = defaults.current()

    config = Config(
        scale=static_scale,
        left=left,
        right=right,
        soft_cap=_soft_cap(logits_soft_cap),
        dropout_rate=dropout_rate,
        time_major=time_major,
        reproducible=checks.flag("reproducible", reproducible),
        precision=jax.config.jax_default_matmul_precision,  # type: ignore[attr-defined]
        implementation=checks.one_of("implementation", implementation, defaults.NAMES) or ambient.implementation,
        arch=ambient.arch,
    )
    operands = Operands(
        query=query,
        key=key,
        value=value,
        bias=_bias(bias, sizes, wide),
        mask=_mask(mask, sizes),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        offsets=offsets if uses_positions else None,
        query_segments=query_segments,
        key_segments=key_segments,
        slopes=jax.lax.stop_gradient(slopes),
        sinks=_per_head("sinks", sinks, sizes, wide),
        scale=scale,
        query_noise=query_noise,
        key_noise=key_noise,
    )
    return Call(config, operands, row_shape)


def _inputs(query: Array, key: Array, value: Array, time_major: bool) -> tuple[Array, Array, Array, _Sizes]:
    """Query, key and value, each with the same batch axes, of which there is at least one."""
    given = {"query": query, "key": key, "value": value}
    layout = "[length, *batch, heads, head dim]" if time_major else "[*batch, length, heads, head dim]"
    for name, x in given.items():
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"`{name}` must have a floating-point dtype, got {x.dtype}. Cast it, say to float32.")
        if x.dtype != query.dtype:
            raise TypeError(f"`{name}` is {x.dtype} but `query` is {query.dtype}. Cast all three to one dtype.")
        if x.ndim < (3 if time_major else 1) or 0 in x.shape[-2:]:
            raise ValueError(f"`{name}` must have shape {layout} with nonzero heads and head dim, got {x.shape}.")

    rank = max(4, query.ndim, key.ndim, value.ndim)
    first = int(time_major)
    query, key, value = (jnp.expand_dims(x, range(first, first + rank - x.ndim)) for x in given.values())
    batch_axes, length_axis = (slice(1, -2), 0) if time_major else (slice(0, -3), -3)

    def require(holds: bool, need: str) -> None:
        if not holds:
            shapes = ", ".join(f"`{name}` {x.shape}" for name, x in given.items())
            raise ValueError(f"{need}. With `time_major={time_major}` the layout is {layout}; got {shapes}.")

    require(key.shape[batch_axes] == query.shape[batch_axes], "`key` must have the batch axes of `query`")
    require(key.shape[-1] == query.shape[-1], "`key` must have the head dim of `query`")
    require(value.shape[:-1] == key.shape[:-1], "`value` must have the shape of `key`, apart from the head dim")
    require(query.shape[-2] % key.shape[-2] == 0, "The heads of `query` must be a multiple of those of `key`")
    rows = explicit.row_sharding(query, key, time_major)
    sizes = _Sizes(query.shape[batch_axes], query.shape[length_axis], key.shape[length_axis], query.shape[-2], rows)
    return query, key, value, sizes


def _band(is_causal: Any, window: Any) -> tuple[int | None, int | None]:
    """How far a query sees to its left and to its right."""
    is_pair = isinstance(window, tuple | list) or getattr(window, "ndim", 0) > 0
    if is_pair and len(window) != 2:
        raise ValueError(f"`local_window_size` must be one integer or a pair (left, right), got {window!r}.")

    def reach(side: Any) -> int | None:
        if side is None:
            return None
        side = checks.integer("local_window_size", side)
        if side < 0:
            raise ValueError(f"`local_window_size` cannot be negative, got {window!r}. Use None for an unlimited side.")
        return side if side < _UNLIMITED else None

    left, right = map(reach, window if is_pair else (window, window))
    return left, 0 if checks.flag("is_causal", is_causal) else right


def _per_example(name: str, values: Any, sizes: _Sizes, *bounds: int) -> Array:
    values = integers.as_integers(name, values)
    checks.broadcastable(name, values.shape, sizes.batch, "[batch]")
    return meshes.broadcast(integers.clamp(values, *bounds), sizes.batch, sizes.rows)


def _lengths(name: str, lengths: Any, sizes: _Sizes, axis_size: int) -> Array | None:
    return None if lengths is None else _per_example(name, lengths, sizes, 0, axis_size)


def _offsets(
    offset: Any, alignment: Any, query_lengths: Array | None, key_lengths: Array | None, sizes: _Sizes
) -> Array | None:
    """The position of each example's first query, with the alignment folded in; None when all are 0."""
    shift: Any = 0  # An int, an array, or under `jax.export` a symbolic size.
    if checks.one_of("causal_alignment", alignment, ("top_left", "bottom_right")) == "bottom_right":
        keys = sizes.keys if key_lengths is None else key_lengths
        shift = keys - (sizes.queries if query_lengths is None else query_lengths)
        if jax.export.is_symbolic_dim(shift):
            shift = jnp.full(sizes.batch, jnp.asarray(shift), jnp.int32)
    if offset is not None:
        return integers.saturating_add(_per_example("query_offset", offset, sizes), shift)
    if isinstance(shift, int):
        return jnp.full(sizes.batch, shift, jnp.int32) if shift else None
    return jnp.asarray(shift)


def _segments(query_ids: Any, key_ids: Any, sizes: _Sizes, time_major: bool) -> tuple[Array | None, Array | None]:
    if query_ids is None:
        if key_ids is not None:
            raise ValueError("`key_value_segment_ids` needs `query_segment_ids` to be compared with. Pass both.")
        return None, None
    if key_ids is None and sizes.queries != sizes.keys:
        raise ValueError(
            f"`key_value_segment_ids` is needed: it defaults to `query_segment_ids`, but there are {sizes.queries} "
            f"queries and {sizes.keys} keys."
        )

    def batch_major(name: str, ids: Any, length: int) -> Array | np.ndarray:
        ids, length = integers.as_integers(name, ids), length // jax.lax.axis_size(sizes.ring)
        needed = (length, *sizes.batch) if time_major else (*sizes.batch, length)
        axes = "[length, batch]" if time_major else "[batch, length]"
        if ids.ndim == 0 or ids.shape[0 if time_major else -1] != length:
            raise ValueError(f"`{name}` must have shape {axes} = {needed}, got {ids.shape}.")
        xp = ids.__array_namespace__()
        if ids.ndim > 1:
            checks.broadcastable(name, ids.shape, needed, axes)
        return xp.broadcast_to(xp.moveaxis(ids, 0, -1) if time_major else ids, (*sizes.batch, length))

    query_ids = batch_major("query_segment_ids", query_ids, sizes.queries)
    key_ids = query_ids if key_ids is None else batch_major("key_value_segment_ids", key_ids, sizes.keys)
    return integers.relabel(query_ids, key_ids, sizes.ring)


def _per_score(name: str, values: Array, sizes: _Sizes) -> Array:
    needed = (*sizes.batch, sizes.heads, sizes.queries, sizes.keys)
    return values.reshape(checks.broadcastable(name, values.shape, needed, "[batch, heads, queries, keys]"))


def _bias(bias: Any, sizes: _Sizes, wide: np.dtype) -> Array | None:
    if bias is None:
        return None
    bias = checks.array("bias", bias)
    if bias.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        # `jax.nn` adds a boolean bias as zeros and ones, so that is accepted too.
        bias = (bias if bias.dtype == jnp.bool else checks.real_array("bias", bias)).astype(wide)
    return _per_score("bias", bias, sizes)


def _mask(mask: Any, sizes: _Sizes) -> Array | None:
    if mask is None:
        return None
    mask = checks.array("mask", mask)
    if mask.dtype != jnp.bool:
        raise TypeError(
            f"`mask` must be boolean, with True where a query may attend; got dtype {mask.dtype}. "
            "Pass an additive mask as `bias`, and one of zeros and ones as `mask != 0`."
        )
    return _per_score("mask", mask, sizes)


def _per_head(name: str, values: Any, sizes: _Sizes, wide: np.dtype) -> Array | None:
    if values is None:
        return None
    values = checks.real_array(name, values)
    checks.broadcastable(name, values.shape, (*sizes.batch, sizes.heads), "[batch, heads]")
    return meshes.broadcast(values.astype(wide), (*sizes.batch, sizes.heads), sizes.rows)


def _scale(scale: Any, head_dim: int, sizes: _Sizes, wide: np.dtype) -> tuple[float | None, Array | None]:
    """The scale as a constant or else as an operand. Kernels rely on a constant one being positive and ordinary."""
    if scale is None:
        return head_dim**-0.5, None
    if not isinstance(scale, Array) and np.ndim(scale) == 0:
        scale = checks.number("scale", scale)
        if 2.0**-64 < scale < 2.0**64:
            return scale, None
    scale = checks.real_array("scale", scale)
    if scale.size != 1:
        raise ValueError(f"`scale` must be a scalar, got shape {scale.shape}. Multiply `query` by it instead.")
    return None, _per_head("scale", scale.reshape(()), sizes, wide)


def _soft_cap(cap: Any) -> float | None:
    if cap is None:
        return None
    cap = checks.number("logits_soft_cap", cap)
    if not 2.0**-32 < cap < 2.0**32:
        raise ValueError(f"`logits_soft_cap` must be positive, between 2**-32 and 2**32; got {cap}. None is no cap.")
    return cap


def _noise(rate: Any, rng: Any, broadcast: Any, sizes: _Sizes) -> tuple[float, Array | None, Array | None]:
    rate = checks.number("dropout_rate", rate)
    broadcast = checks.flag("broadcast_dropout", broadcast)
    if not 0 <= rate < 1:
        raise ValueError(f"`dropout_rate` must be at least 0 and below 1, got {rate}.")
    if rate == 0:
        return 0.0, None, None
    if rng is None:
        raise ValueError(f"`dropout_rate={rate}` needs a `dropout_rng`. Pass a key, or a rate of 0 when evaluating.")
    rng = checks.random_key("dropout_rng", rng)
    shape, lengths = (*sizes.batch, sizes.heads), (sizes.queries, sizes.keys)
    return rate, *dropout.draw_noise(rng, shape, lengths, broadcast, sizes.rows)

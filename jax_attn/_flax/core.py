"""All that lies between a layer's projections: rotary embedding, the cache, and the call of `attention_fn`."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypedDict

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._api.attention import Alignment, Integers, Window
from jax_attn._api.defaults import Name
from jax_attn._flax import cache as caching
from jax_attn._flax import delegate, rotary
from jax_attn._flax.attention_fn import boolean, matmul_precision, promote
from jax_attn._flax.cache import Cache
from jax_attn._flax.layout import Layout


class CallOptions(TypedDict, total=False):
    """The arguments of `jax_attn.dot_product_attention` that a layer takes with each call. None leaves one out."""

    bias: ArrayLike | None
    scale: ArrayLike | None
    query_seq_lengths: Integers | None
    key_value_seq_lengths: Integers | None
    local_window_size: Window | None
    implementation: Name | None
    return_residual: bool
    causal_alignment: Alignment | None
    query_offset: Integers | None
    query_segment_ids: Integers | None
    key_value_segment_ids: Integers | None
    alibi_slopes: ArrayLike | Sequence[float] | None
    logits_soft_cap: float | None
    sinks: ArrayLike | Sequence[float] | None
    reproducible: bool


class Call(NamedTuple):
    """The arguments that the calls of all the attention modules share."""

    mask: ArrayLike | None
    is_causal: bool | None
    input_positions: ArrayLike | None
    sow_weights: bool
    options: CallOptions


class Layer(Protocol):
    """The attributes that all the attention modules have."""

    dtype: Any
    precision: Any
    time_major: bool
    dropout_rate: float
    broadcast_dropout: bool
    rope_theta: float | None
    rope_dim: int | None
    rope_frequencies: Sequence[float] | None
    rope_interleaved: bool

    @property
    def attention_fn(self) -> Callable[..., Any]: ...


class Attended(NamedTuple):
    output: Array
    log_sum_exp: Array | None
    cache: Cache | None

    def result(self, project: Callable[[Array], Array] = lambda x: x) -> Any:
        """What the layer returns."""
        return project(self.output) if self.log_sum_exp is None else (project(self.output), self.log_sum_exp)


def default_inputs(inputs_q: Array, inputs_k: Array | None, inputs_v: Array | None) -> tuple[Array, Array, Array]:
    if inputs_k is None and inputs_v is not None:
        raise ValueError("`inputs_v` was given without `inputs_k`. If they are the same, pass it as `inputs_k` alone.")
    inputs_k = inputs_q if inputs_k is None else inputs_k
    return inputs_q, inputs_k, inputs_k if inputs_v is None else inputs_v


def positive(name: str, size: int) -> int:
    if (size := checks.integer(name, size)) < 1:
        raise ValueError(f"`{name}` must be at least 1, got {size}.")
    return size


def rotary_of(layer: Layer, head_dim: int) -> rotary.Rotary | None:
    return rotary.configured(head_dim, layer.rope_theta, layer.rope_dim, layer.rope_frequencies, layer.rope_interleaved)


def attend(
    layer: Layer,
    inputs: tuple[Array, Array, Array],
    call: Call,
    dropout_rng: Array | None,
    cache: Cache | None,
    *,
    hooks: Mapping[str, Any] | None = None,
    always_passed: Collection[str] = (),
) -> Attended:
    """Attends over the query, key and value in `inputs`, with dropout if there is a `dropout_rng`.

    With a `cache`, the keys and values join it first. `hooks` are further keywords that `attention_fn` must take, and
    `always_passed` names those that it finds in its `**kwargs` even when they ask for nothing.
    """
    query, key, value = promote(*inputs, dtype=layer.dtype)
    layout = _layout(query, key, value, checks.flag("time_major", layer.time_major))
    dtype = query.dtype
    needed = _requested(layer, call, cache is not None)
    needed |= {name: x for name, x in {"mask": boolean(call.mask), **(hooks or {})}.items() if x is not None}
    if call.sow_weights:
        needed["module"] = layer
    if dropout_rng is not None:
        needed.update(
            dropout_rng=dropout_rng, dropout_rate=layer.dropout_rate, broadcast_dropout=layer.broadcast_dropout
        )

    embed = rotary_of(layer, query.shape[-1])
    if embed is not None or cache is not None:
        place = _place(query, key, cache, needed, layout)
    if embed is not None:
        query_positions, key_positions = _positions(query, key, place, call.input_positions, layout)
        query, key = embed(query, query_positions), embed(key, key_positions)
    elif call.input_positions is not None:
        needed["input_positions"] = call.input_positions

    if cache is not None:
        _warn_of_cross_attention(layer, call, needed, layout.length(query), layout.length(key))
        cache = caching.append(cache, key, value, place.new_keys, layout)
        # Casting the query costs next to nothing; casting the cache would cost its whole capacity.
        query, key, value = query.astype(cache.cached_key.dtype), cache.cached_key, cache.cached_value
        needed = _over_cache(layer.attention_fn, needed, query, cache, place, layout)

    offered = _offered(layer, query, dropout_rng)
    with matmul_precision(layer.precision):
        result = delegate.call(layer.attention_fn, (query, key, value), needed, offered, always_passed)
    if cache is not None:
        result = jax.tree.map(lambda x: caching.spoil_overflowed(x, cache, layout), result)
    output, log_sum_exp = result if isinstance(result, tuple) else (result, None)
    return Attended(output.astype(dtype), log_sum_exp, cache)


def _layout(query: Array, key: Array, value: Array, time_major: bool) -> Layout:
    layouts = {Layout.of(x.shape, time_major) for x in (query, key, value)}
    if len(layouts) > 1 or min(query.ndim, key.ndim) < 3 or key.shape[:-1] != value.shape[:-1]:
        axes = "[length, *batch, heads, head dim]" if time_major else "[*batch, length, heads, head dim]"
        raise ValueError(
            f"Queries, keys and values must share their batch axes, and keys and values their length and heads. With "
            f"`time_major={time_major}` they are {axes}; got {query.shape}, {key.shape} and {value.shape}."
        )
    return layouts.pop()


def _requested(layer: Layer, call: Call, decoding: bool) -> dict[str, Any]:
    """The options that ask for something: the call's, or else those that `functools.partial` binds to the function."""
    for name in call.options:
        if name in Layer.__annotations__:
            raise TypeError(f"`{name}` is an argument of the layer's constructor, not of its call.")
        if name not in CallOptions.__annotations__:
            raise TypeError(f"Unknown argument `{name}`. Beyond Flax's: {', '.join(CallOptions.__annotations__)}.")
    bound = delegate.bound(layer.attention_fn)
    if bound.get("time_major", layer.time_major) != layer.time_major:
        raise ValueError("`attention_fn` binds a `time_major` that is not the layer's. Set it on the layer alone.")

    called = {**call.options, "is_causal": call.is_causal}
    requested: dict[str, Any] = {"is_causal": decoding, "time_major": layer.time_major}
    for source in (bound, called):
        requested |= {
            name: x for name in ("is_causal", *CallOptions.__annotations__) if (x := source.get(name)) is not None
        }
    flags = ("is_causal", "time_major", "return_residual", "reproducible")
    return {name: x for name, x in requested.items() if name not in flags or checks.flag(name, x) or name in bound}


def _warn_of_cross_attention(layer: Layer, call: Call, options: Mapping[str, Any], queries: int, keys: int) -> None:
    """`nnx.view(model, decode=True)` reaches every layer, also those whose keys are the same at each step."""
    says_causality = call.is_causal is not None or "is_causal" in delegate.bound(layer.attention_fn)
    if queries != keys and not says_causality and not {"query_seq_lengths", "key_value_seq_lengths"} & options.keys():
        warnings.warn(
            f"A decoding layer got {queries} queries but {keys} keys, which looks like cross-attention. The keys will "
            "be appended to the cache at every call, and masked causally. For cross-attention, turn `decode` off: in "
            "NNX pass `decode=False` to this call. If the keys are meant to join the cache, pass `is_causal`.",
            stacklevel=1,
        )


def _offered(layer: Layer, query: Array, dropout_rng: Array | None) -> dict[str, Any]:
    """The keywords that Flax always passes, with the values that ask for nothing further."""
    return {
        "mask": None,
        "is_causal": False,
        "causal_alignment": "top_left",
        "dropout_rng": None,
        "dropout_rate": 0.0,
        "broadcast_dropout": layer.broadcast_dropout,
        "deterministic": dropout_rng is None,
        "dtype": query.dtype,
        "precision": layer.precision,
        "module": None,
        "force_fp32_for_softmax": getattr(layer, "force_fp32_for_softmax", False),
    }


class _Place(NamedTuple):
    """Where a call's tokens lie in each example's sequence."""

    first_query: Array | int
    first_key: Array | int
    queries: Array | int  # Without padding.
    new_keys: Array | int


def _place(query: Array, key: Array, cache: Cache | None, options: dict[str, Any], layout: Layout) -> _Place:
    query_lengths, key_lengths = options.get("query_seq_lengths"), options.get("key_value_seq_lengths")
    queries = layout.lengths("query_seq_lengths", query_lengths, query)
    keys = layout.lengths("key_value_seq_lengths", key_lengths, key)
    if cache is not None and layout.length(query) == layout.length(key):
        queries, keys = keys if query_lengths is None else queries, queries if key_lengths is None else keys
    if cache is not None and options.get("causal_alignment", "bottom_right") != "bottom_right":
        raise ValueError(
            f"`causal_alignment` is {options['causal_alignment']!r}, but a cache aligns bottom-right. Leave it out."
        )

    first_key = 0 if cache is None else cache.cache_index
    bottom_right = cache is not None or options.get("causal_alignment") == "bottom_right"
    first_query = first_key + keys - queries if bottom_right else 0
    if "query_offset" in options:
        first_query = first_query + layout.per_example("query_offset", options["query_offset"])
    return _Place(first_query, first_key, queries, keys)


def _positions(query: Array, key: Array, place: _Place, given: ArrayLike | None, layout: Layout) -> tuple[Array, Array]:
    """The rotary positions of the queries and of the new keys."""
    queries, keys = layout.length(query), layout.length(key)
    if given is None:
        return layout.count_from(place.first_query, queries), layout.count_from(place.first_key, keys)
    if queries != keys:
        raise ValueError(
            f"`input_positions` serves queries and keys alike, but there are {queries} queries and {keys} keys. "
            "Place the queries with `query_offset` or `causal_alignment` instead."
        )
    positions = checks.real_array("input_positions", given)
    if layout.time_major and positions.ndim == 1:
        positions = jnp.expand_dims(positions, range(1, 1 + len(layout.batch)))
    axes = "[length, batch]" if layout.time_major else "[batch, length]"
    aligned = checks.broadcastable("input_positions", positions.shape, layout.per_token(queries), axes)
    if aligned[layout.length_axis] != queries:
        raise ValueError(f"`input_positions` needs one position for each of {queries} tokens, got {positions.shape}.")
    return positions, positions


def _over_cache(
    function: Callable[..., Any], options: dict[str, Any], query: Array, cache: Cache, place: _Place, layout: Layout
) -> dict[str, Any]:
    """The options for attending over the whole cache, in place of those that described the new tokens."""
    if "query_segment_ids" in options and "key_value_segment_ids" not in options:
        raise ValueError("The cache keeps no segment ids. Pass `key_value_segment_ids`, one for each of its slots.")
    if delegate.names(function, "causal_alignment") or {"local_window_size", "alibi_slopes"} & options.keys():
        lengths = {} if isinstance(place.queries, int) else {"query_seq_lengths": place.queries}
        return options | lengths | {"key_value_seq_lengths": cache.cache_index, "causal_alignment": "bottom_right"}

    # A function that knows nothing of positions gets a mask, as it does from Flax.
    shape = (*layout.batch, 1, layout.length(query), layout.length(cache.cached_key))
    rows, slots = (jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis) for axis in (-2, -1))
    filled, first_query = (
        jnp.broadcast_to(x, layout.batch)[..., None, None, None] for x in (cache.cache_index, place.first_query)
    )
    visible = slots < filled
    if options.get("is_causal"):
        visible &= slots <= first_query + rows
    placing = ("query_seq_lengths", "key_value_seq_lengths", "causal_alignment", "query_offset", "is_causal")
    kept = {name: x for name, x in options.items() if name not in placing}
    if "is_causal" in delegate.bound(function):
        kept["is_causal"] = False  # Left in force, it would align top-left and show a step only the first key.
    return kept | {"mask": visible & options.get("mask", True)}

"""All that lies between a layer's projections: rotary embedding, the cache, and the call of `attention_fn`."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._api.keywords import Alignment, CommonOptions, Integers
from jax_attn._nn import decoding, delegate, placement, rotary, split_sequence, stored_attention
from jax_attn._nn.attention_fn import matmul_precision, promote
from jax_attn._nn.cache import Cache, checked_spec
from jax_attn._nn.cache_spec import CacheSpec
from jax_attn._nn.layout import Layout
from jax_attn._nn.mask import boolean, poison_if_additive
from jax_attn._parallel.context.attention import Method, context_of
from jax_attn._parallel.ring.attention import after_local_rotation

QkNorm = Literal["layer", "rms"]

# Of every module's constructor.
FLAGS = (
    "broadcast_dropout",
    "decode",
    "deterministic",
    "final_norm",
    "force_fp32_for_softmax",
    "norm_first",
    "normalize_qk",
    "use_bias",
)


class CallOptions(CommonOptions, total=False):
    """The arguments of `jax_attn.dot_product_attention` that a layer takes with each call. None leaves one out."""

    bias: ArrayLike | None
    causal_alignment: Alignment | None
    return_residual: bool
    return_max_logit: bool


class LayerOptions(CallOptions, total=False):
    """With those that say where a decoding call's cache is, and those that override the layer's rotary embedding."""

    page_table: Integers | None
    cache_layer: ArrayLike | None
    rope_theta: ArrayLike | None
    rope_frequencies: ArrayLike | Sequence[float] | None
    rope_scale: ArrayLike | None


class LayerCall(NamedTuple):
    """The arguments that the calls of all the attention modules share."""

    mask: ArrayLike | None
    is_causal: bool | None
    input_positions: ArrayLike | None
    sow_weights: bool
    options: LayerOptions

    def cache_of(self, layer: "Layer", find: Callable[[str], Any]) -> Cache:
        """`find` gives the value of one of the layer's cache variables, or None."""
        return Cache.of(
            checked_spec(layer.cache_spec), find, self.options.get("cache_layer"), self.options.get("page_table")
        )


# The query, key and value. A call that reads a cross cache has only the first.
Inputs = tuple[Array, Array, Array] | tuple[Array]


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
    rope_scale: float | None
    cache_spec: CacheSpec | None
    context_parallel: Method | None
    context_axis: Any

    @property
    def attention_fn(self) -> Callable[..., Any]: ...


class Attended(NamedTuple):
    output: Array
    more: Sequence[Array]  # The log-sum-exp and the largest scores, where they were asked for.
    cache: Cache | None

    def result(self, project: Callable[[Array], Array] = lambda x: x) -> Any:
        """What the layer returns."""
        return (project(self.output), *self.more) if self.more else project(self.output)


def default_inputs(inputs_q: Array, inputs_k: Array | None, inputs_v: Array | None) -> tuple[Array, Array, Array]:
    if inputs_k is None and inputs_v is not None:
        raise ValueError("`inputs_v` was given without `inputs_k`. If they are the same, pass it as `inputs_k` alone.")
    if inputs_v is not None and jnp.result_type(inputs_v) == jnp.bool:
        raise TypeError("`inputs_v`, the third argument, is boolean. If it is a mask, pass it as `mask=`.")
    inputs_k = inputs_q if inputs_k is None else inputs_k
    return inputs_q, inputs_k, inputs_k if inputs_v is None else inputs_v


def reads_cross_cache(layer: Layer, decode: Any, inputs_k: Array | None) -> bool:
    """Whether a call takes its keys and values from the cache alone, and projects none."""
    return bool(decode) and inputs_k is None and checked_spec(layer.cache_spec).kind == "cross"


def without_cross(spec: CacheSpec | None) -> CacheSpec | None:
    if checked_spec(spec).kind == "cross":
        raise ValueError("A cross `cache_spec` saves projections, and `DotProductAttention` has none. Leave it out.")
    return spec


def require_no_cache(call: LayerCall) -> None:
    for name in ("page_table", "cache_layer"):
        if call.options.get(name) is not None:
            raise ValueError(f"`{name}` says where the cache is, but this call does not decode. Leave it out.")


def positive(name: str, size: int) -> int:
    if (size := checks.integer(name, size)) < 1:
        raise ValueError(f"`{name}` must be at least 1, got {size}.")
    return size


def check_flags(layer: Any, **of_call: Any) -> None:
    """Those that the layer has, and those of a call."""
    checks.optional_flags({name: getattr(layer, name, None) for name in FLAGS})
    checks.optional_flags(of_call)


def qk_norm_of(qk_norm: Any, normalize_qk: Any) -> QkNorm | None:
    if checks.one_of("qk_norm", qk_norm, (None, *get_args(QkNorm))) == "rms" and normalize_qk:
        raise ValueError("`normalize_qk=True` means `qk_norm='layer'`. Leave it out for `qk_norm='rms'`.")
    return "layer" if normalize_qk else qk_norm


def rotary_of(layer: Layer, head_dim: int, options: LayerOptions) -> rotary.Rotary | None:
    """A call's base or frequencies replace both of the layer's."""
    theta, frequencies, scale = options.get("rope_theta"), options.get("rope_frequencies"), options.get("rope_scale")
    dim = layer.rope_dim if frequencies is None else None
    if theta is None and frequencies is None:
        theta, frequencies = layer.rope_theta, layer.rope_frequencies
    elif frequencies is None and layer.rope_frequencies is not None:
        dim = 2 * len(layer.rope_frequencies)
    scale = layer.rope_scale if scale is None else scale
    return rotary.configured(head_dim, theta, dim, frequencies, layer.rope_interleaved, scale)


def attend(
    layer: Layer,
    inputs: Inputs,
    call: LayerCall,
    dropout_rng: Array | None,
    cache: Cache | None,
    *,
    hooks: Mapping[str, Any] | None = None,
    always_passed: Collection[str] = (),
    is_initializing: bool = False,
) -> Attended:
    """Attends over the query, key and value in `inputs`, with dropout if there is a `dropout_rng`.

    With a `cache`, the keys and values join it first. `hooks` are further keywords that `attention_fn` must take, and
    `always_passed` names those that it finds in its `**kwargs` even when they ask for nothing. A call that
    `is_initializing` may have any length and no mesh, so its sequence is not split.
    """
    query, key, value = promote(*_with_keys(inputs, cache, layer.time_major), dtype=layer.dtype)
    layout = _layout(query, key, value, checks.flag("time_major", layer.time_major), cache is not None)
    dtype = query.dtype
    results: Sequence[Array]
    needed = _requested(layer, call, cache is not None and cache.spec.kind != "cross")
    needed |= {name: x for name, x in {"mask": boolean(call.mask), **(hooks or {})}.items() if x is not None}
    if call.sow_weights:
        needed["module"] = layer
    if dropout_rng is not None:
        needed.update(
            dropout_rng=dropout_rng, dropout_rate=layer.dropout_rate, broadcast_dropout=layer.broadcast_dropout
        )

    embed = rotary_of(layer, query.shape[-1], call.options)
    counts_tokens = embed is not None and call.input_positions is None and "query_positions" not in needed
    is_ring = split_sequence.is_ring(layer.attention_fn)
    if embed is not None or cache is not None:
        place = placement.places_of(query, key, cache, needed, layout)
    if embed is not None:
        if counts_tokens and is_ring:
            positions = split_sequence.positions_in_a_ring(layer.attention_fn, query, key, needed, layout)
        else:
            positions = placement.rotary_positions(query, key, place, call.input_positions, needed, layout)
        query, key = embed(query, positions[0]), embed(key, positions[1])
    elif call.input_positions is not None:
        needed["input_positions"] = call.input_positions

    def attended(results: Sequence[Array], cache: Cache | None) -> Attended:
        output, *more = poison_if_additive(call.mask, results, needed)
        return Attended(output.astype(dtype), more, cache)

    context = context_of(layer.context_parallel, layer.context_axis)
    if cache is None and context and not is_initializing:
        with matmul_precision(layer.precision):
            results = jax.tree.leaves(split_sequence.attend(context, layer.attention_fn, (query, key, value), needed))
        return attended(results, None)
    if cache is None:
        with after_local_rotation() if counts_tokens and not is_ring else contextlib.nullcontext():
            results = _results(layer, (query, key, value), needed, dropout_rng, () if is_ring else always_passed)
        return attended(results, None)

    if context or is_ring:
        what = "`context_parallel`" if context else "a ring as its `attention_fn`"
        raise ValueError(f"A decoding call cannot apply {what}. Leave it out, and shard the cache instead.")
    if cache.spec.kind == "cross":
        placement.require_place_across(needed, embed is not None, has_keys=len(inputs) == 3)
    else:
        _refuse_cross_attention(layer, call, layout.length(query), layout.length(key))
    tokens = decoding.Tokens(query, key, value, place, layout)
    cache, needed, is_spoiled = decoding.step(layer.attention_fn, cache, tokens, needed)
    # Casting the query costs next to nothing; casting the cache would cost its whole capacity.
    query = query.astype(cache.buffers[0].dtype if cache.buffers[0].dtype.itemsize > 1 else dtype)
    if cache.is_plain:
        results = _results(layer, (query, *cache.buffers), needed, dropout_rng, always_passed)
    else:
        with matmul_precision(layer.precision):
            results = jax.tree.leaves(stored_attention.attend(layer.attention_fn, query, cache, needed, layout))
    layouts = [layout] * len(results)
    if needed.get("return_max_logit"):
        layouts[-1] = layout._replace(time_major=False)  # Its batch axes come first.
    return attended(list(map(functools.partial(_spoiled, is_spoiled), results, layouts)), cache)


def _results(
    layer: Layer,
    inputs: tuple[Array, Array, Array],
    needed: dict[str, Any],
    dropout_rng: Array | None,
    always_passed: Collection[str],
) -> Sequence[Array]:
    with matmul_precision(layer.precision):
        result = delegate.call(
            layer.attention_fn, inputs, needed, _offered(layer, inputs[0], dropout_rng), always_passed
        )
    return result if isinstance(result, tuple) else (result,)


def _spoiled(is_spoiled: Array, x: Array, layout: Layout) -> Array:
    """With NaN for those examples: under `jit` nothing can be raised."""
    is_spoiled = layout.over_tokens(is_spoiled)
    return jnp.where(jnp.expand_dims(is_spoiled, range(is_spoiled.ndim, x.ndim)), jnp.nan, x)


def _with_keys(inputs: Inputs, cache: Cache | None, time_major: bool) -> tuple[Array, Array, Array]:
    """A call that has none gets empty ones."""
    if len(inputs) == 3:
        return inputs
    if cache is None:
        raise ValueError("There is no cross cache yet. The call that makes it needs `inputs_k`.")
    (query,), no_tokens = inputs, Layout.of(inputs[0].shape, time_major).per_token(0)
    key, value = (jnp.zeros((*no_tokens, *x.shape[-2:]), query.dtype) for x in cache.buffers)
    return query, key, value


def _layout(query: Array, key: Array, value: Array, time_major: bool, has_cache: bool) -> Layout:
    layout, *others = (Layout.of(x.shape, time_major) for x in (query, key, value))

    def fits(other: Layout) -> bool:
        if has_cache or len(other.batch) != len(layout.batch):
            return other == layout
        return all(own in (1, full) for own, full in zip(other.batch, layout.batch, strict=True))

    if (
        min(query.ndim, key.ndim, value.ndim) < 3
        or not all(map(fits, others))
        or (layout.length(key), key.shape[-2]) != (layout.length(value), value.shape[-2])
    ):
        axes = "[length, *batch, heads, head dim]" if time_major else "[*batch, length, heads, head dim]"
        raise ValueError(
            "Queries, keys and values must share their batch axes, and keys and values their length and heads. Without "
            f"a cache, keys and values may have size 1 on a batch axis. With `time_major={time_major}` they are "
            f"{axes}; got {query.shape}, {key.shape} and {value.shape}."
        )
    return layout


def _requested(layer: Layer, call: LayerCall, is_causal: bool) -> dict[str, Any]:
    """The options that ask for something: the call's, or else those that `functools.partial` binds to the function."""
    for name in call.options:
        if name in Layer.__annotations__.keys() - LayerOptions.__annotations__.keys():
            raise TypeError(f"`{name}` is an argument of the layer's constructor, not of its call.")
        if name not in LayerOptions.__annotations__:
            raise TypeError(f"Unknown argument `{name}`. Beyond Flax's: {', '.join(LayerOptions.__annotations__)}.")
    bound = delegate.bound(layer.attention_fn)
    if bound.get("time_major", layer.time_major) != layer.time_major:
        raise ValueError("`attention_fn` binds a `time_major` that is not the layer's. Set it on the layer alone.")

    called = {**call.options, "is_causal": call.is_causal}
    requested: dict[str, Any] = {"is_causal": is_causal, "time_major": layer.time_major}
    for source in (bound, called):
        requested |= {
            name: x for name in ("is_causal", *CallOptions.__annotations__) if (x := source.get(name)) is not None
        }
    flags = ("is_causal", "time_major", *(name for name, kind in CallOptions.__annotations__.items() if kind is bool))
    return {name: x for name, x in requested.items() if name not in flags or checks.flag(name, x) or name in bound}


def _refuse_cross_attention(layer: Layer, call: LayerCall, queries: int, keys: int) -> None:
    """`nnx.view(model, decode=True)` reaches every layer, also those whose keys are the same at each step."""
    says_causality = call.is_causal is not None or "is_causal" in delegate.bound(layer.attention_fn)
    if queries != keys and 0 not in (queries, keys) and not says_causality:
        raise ValueError(
            f"A decoding layer got {queries} queries but {keys} keys, which looks like cross-attention. The keys would "
            "be appended to the cache at every call, and masked causally. For cross-attention, give the layer "
            "`cache_spec=CacheSpec('cross')`, or do not decode in it: in NNX, pass `decode=False` to this call. If the "
            "keys are meant to join the cache, pass `is_causal`."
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

"""A module's decoding call: Flax's conventions for masks, positions and `attention_fn`, on top of the KV cache."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_attn._api.keywords import POSITIONAL_OPTIONS
from jax_attn._kv_cache import cross, operations, rolling
from jax_attn._kv_cache.cache import KVCache, select_layer
from jax_attn._kv_cache.layer_cache import Chunk, LayerCache, mask_covers
from jax_attn._kv_cache.spec import ROLLING, buffer_names, scale_names
from jax_attn._nn import positions
from jax_attn._nn.call import ModuleCall
from jax_attn._nn.latent_decoding import attend_to_latent_cache
from jax_attn._nn.positions import Rope
from jax_attn._nn.settings import layout_of, spec_of
from jax_attn._nn.shared_kv import OpenedKV
from jax_attn._parallel.context.attention import context_of
from jax_attn._parallel.ring.attention import ring_attention
from jax_attn._problem.storage import QUANTISED_DTYPES


def decode(
    call: ModuleCall, variables: dict[str, Array], inputs: Sequence[Array], options: dict[str, Any], rope: Rope | None
) -> tuple[list[Array], LayerCache, Chunk]:
    """Appends the keys and values among the `inputs`, and attends to the cache. Returns the results and the cache."""
    query, key, value = inputs
    cache = _open_cache(call, variables, key, value)
    axes, is_cross = cache.axes, cache.spec.kind == "cross"  # A cross cache's keys are a sequence of their own.
    queries, keys, key_positions = axes.length(query), axes.length(key), None
    _refuse_context_parallelism(call)
    if not is_cross:
        _refuse_cross_attention(call, queries, keys)
    elif keys == 0:
        cross.require_query_positions(options, has_rope=rope is not None)

    chunk = positions.locate_chunk(axes, queries, keys, options, None if is_cross else cache.index)
    if rope is not None:
        query, key = positions.rotate_chunk(rope, axes, chunk, (query, key), options, call.input_positions, cache)
    if cache.spec.kind == "rolling":
        key_positions = positions.key_positions(axes, chunk, _rolling_positions(cache, options), cache)
        options = _with_query_positions(cache, chunk, options)
    if not is_cross or keys:
        cache = operations.append_chunk(cache, key, value, chunk.key_lengths, key_positions)
        cache = _record_padding(cache, query, chunk, options) if "mask" in options else cache
    return _attend(call, cache, query, chunk, options), cache, chunk


def read_shared_cache(
    call: ModuleCall, shared: OpenedKV, query: Array, options: dict[str, object], rope: Rope | None
) -> list[Array]:
    """Attends to another layer's cache, from the last of the tokens that the other layer has just appended."""
    cache = shared.cache
    assert cache is not None
    axes, queries, placing = cache.axes, cache.axes.length(query), dict(options)
    _refuse_context_parallelism(call)
    if query.ndim != len(axes.batch) + 3 or axes.layout.batch_shape(query.shape) != axes.batch:
        raise ValueError(f"`shared_kv` has the batch axes {axes.batch}, but the queries have shape {query.shape}.")
    if cache.spec.kind == "cross":
        cross.require_query_positions(options, has_rope=rope is not None)
    else:
        if (lengths := placing.pop("key_value_seq_lengths", None)) is not None:
            if queries != shared.new_tokens:
                raise ValueError("`shared_kv` has the lengths of its cache. Leave `key_value_seq_lengths` out.")
            placing.setdefault("query_seq_lengths", lengths)  # In self-attention, either length stands for both.
        if shared.lengths is not None or "query_seq_lengths" in placing:
            placing["key_value_seq_lengths"] = shared.new_tokens if shared.lengths is None else shared.lengths

    chunk = positions.locate_chunk(axes, queries, shared.new_tokens, placing, shared.first_key)
    if rope is not None:
        (query,) = positions.rotate_chunk(rope, axes, chunk, (query,), options, call.input_positions)
    if cache.spec.kind == "rolling":
        options = _with_query_positions(cache, chunk, options)
    return _attend(call, cache, query, chunk, options)


def _attend(call: ModuleCall, cache: LayerCache, query: Array, chunk: Chunk, options: dict[str, object]) -> list[Array]:
    if call.latent is not None:
        call.require_replaceable(options, "A latent cache is read by jax_attn's own kernels")
        return attend_to_latent_cache(call.latent, cache, query, chunk, options)
    kernel = functools.partial(_run_attention_fn, call, chunk)
    return operations.attend_to_cache(cache, query, chunk, options, kernel)


def _refuse_context_parallelism(call: ModuleCall) -> None:
    context = context_of(call.module.context_parallel, call.module.context_axis)
    if context or call.has_attention_fn(ring_attention):
        what = "`context_parallel`" if context else "a ring as its `attention_fn`"
        raise ValueError(f"A decoding call cannot apply {what}. Leave it out, and shard the cache instead.")


def _open_cache(call: ModuleCall, variables: dict[str, Array], key: Array, value: Array) -> LayerCache:
    """Checks the module's cache `variables` against its `cache_spec` and the call's new keys and values."""
    spec, layout = spec_of(call.module), layout_of(call.module)
    keys = variables.get(buffer_names(spec)[0])
    expected = {*buffer_names(spec), "cache_index", *ROLLING * (spec.kind == "rolling")}
    if keys is None or variables.keys() != expected | set(scale_names(spec) * (keys.dtype in QUANTISED_DTYPES)):
        raise ValueError(
            f"The cache has the variables {', '.join(variables)}, which are not those of the layer's `cache_spec`, "
            f"{spec}. Initialise it again."
        )
    page_table, layer = call.options.get("page_table"), call.options.get("cache_layer")
    cache = select_layer(KVCache(variables, {}, spec, layout), key.shape, page_table, layer, "cache_layer")
    cache.require_fit(key, value)
    size = ("page_size", keys.shape[-3]) if spec.kind == "paged" else ("slots", cache.capacity)
    for name, found in (("dtype", keys.dtype), size):
        if (wanted := getattr(spec, name)) is not None and found != wanted:
            raise ValueError(f"The cache has {name}={found}, but `cache_spec` is {spec}. Initialise it to match.")
    return cache


def _refuse_cross_attention(call: ModuleCall, queries: int, keys: int) -> None:
    """`nnx.view(model, decode=True)` reaches every layer, also those whose keys are the same at each step."""
    says_causality = call.is_causal is not None or call.module.is_causal or "is_causal" in call.bound_keywords
    if queries != keys and 0 not in (queries, keys) and not says_causality:
        raise ValueError(
            f"A decoding layer got {queries} queries but {keys} keys, which looks like cross-attention. The keys would "
            "be appended to the cache at every call, and masked causally. For cross-attention, give the layer "
            "`cache_spec=CacheSpec('cross')`, or do not decode in it: in NNX, pass `decode=False` to this call. If the "
            "keys are meant to join the cache, pass `is_causal`."
        )


def _rolling_positions(cache: LayerCache, options: Mapping[str, object]) -> dict[str, Array]:
    """The explicit positions among the options, in int32 as a rolling cache records them."""
    if "key_value_positions" in options and "query_positions" not in options:
        raise ValueError("`key_value_positions` needs `query_positions`. Pass both.")
    names = sorted(options.keys() & {"query_positions", "key_value_positions"})
    return {name: rolling.checked_positions(cache, name, options[name], None) for name in names}


def _with_query_positions(cache: LayerCache, chunk: Chunk, options: Mapping[str, object]) -> dict[str, object]:
    """The options for a rolling cache, in which `query_positions` alone places the queries."""
    given = _rolling_positions(cache, options)
    used = "key_value_positions" if given else "query_offset"
    placed = {"query_positions": positions.query_positions(cache.axes, chunk, given)}
    return {name: x for name, x in options.items() if name != used} | placed


def _record_padding(cache: LayerCache, query: Array, chunk: Chunk, options: Mapping[str, Any]) -> LayerCache:
    """Rolling and cross caches remember as padding the new keys that the mask hides from every query and head."""
    axes = cache.axes
    if cache.spec.kind == "rolling":
        mask, record = rolling.mask_over_slots(cache, query, chunk, options), rolling.record_padding
    elif cache.spec.kind == "cross" and mask_covers(options, cache.capacity):
        mask, record = axes.checked_mask(options["mask"], query, cache.capacity), cross.record_padding
    else:
        return cache
    if mask.shape[-1] != cache.capacity:  # It hides whole queries, and says nothing of the keys.
        return cache
    if mask.shape[-2] != 1 and isinstance(lengths := chunk.query_lengths, Array):  # Padded queries have no say.
        mask &= axes.as_key_mask(axes.is_below(lengths, mask.shape[-2]) | axes.expand_to_tokens(lengths == 0)).mT
    is_shown = mask.any(axis=(-3, -2)) | (mask.shape[-2] == 0)
    return record(cache, jnp.moveaxis(is_shown, -1, axes.layout.token_axis), chunk)


def _run_attention_fn(
    call: ModuleCall, chunk: Chunk, cache: LayerCache, query: Array, options: dict[str, object]
) -> list[Array]:
    if not cache.is_plain:
        call.require_replaceable(options, "A paged, quantised or stacked cache is read by jax_attn's own kernels")
        return operations.attend_to_buffers(cache, query, options)
    needs_positions = cache.spec.kind != "cross" and options.keys() & {"query_positions", *POSITIONAL_OPTIONS}
    if not needs_positions and "causal_alignment" not in inspect.signature(call.module.attention_fn).parameters:
        options = _with_mask_for_lengths(cache, query, chunk, options)
        if cache.spec.kind != "cross" and "is_causal" in call.bound_keywords:
            options["is_causal"] = False  # Left in force, it would align top-left and show a step only the first key.
    return call.call_attention_fn((query, *cache.buffers), options)


def _with_mask_for_lengths(cache: LayerCache, query: Array, chunk: Chunk, options: dict[str, Any]) -> dict[str, object]:
    """A function that knows nothing of positions gets a mask of the slots that each query sees, as from Flax."""
    axes, replaced = cache.axes, ["key_value_seq_lengths"]
    visible = axes.as_key_mask(axes.is_below(options["key_value_seq_lengths"], cache.capacity))
    if cache.spec.kind != "cross":
        replaced += ["query_seq_lengths", "causal_alignment", "query_offset", "is_causal"]
        rows = axes.as_key_mask(axes.count_from(chunk.first_query, axes.length(query))).mT
        visible &= (axes.as_key_mask(axes.count_from(0, cache.capacity)) <= rows) | (not options.get("is_causal"))
    mask = visible & axes.checked_mask(options.get("mask", True), query, cache.capacity)
    return {name: x for name, x in options.items() if name not in replaced} | {"mask": mask}

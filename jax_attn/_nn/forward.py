"""All that lies between a module's projections: RoPE, the KV cache, context parallelism and `attention_fn`."""

import contextlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api.attention import with_defaults
from jax_attn._kv_cache import cross
from jax_attn._kv_cache.batch_layout import BatchLayout
from jax_attn._kv_cache.layer_cache import LayerCache
from jax_attn._nn import decoding, delegate, positions
from jax_attn._nn.attention_fn import matmul_precision, promote
from jax_attn._nn.call import ModuleCall
from jax_attn._nn.mask import poison_if_additive
from jax_attn._nn.positions import Rope
from jax_attn._nn.settings import layout_of, spec_of
from jax_attn._parallel.context import attention as context_parallel
from jax_attn._parallel.ring.attention import after_local_rotation, ring_attention
from jax_attn._problem import Layout


def run_attention(
    call: ModuleCall, inputs: Sequence[Array], variables: dict[str, Array]
) -> tuple[list[Array], dict[str, Array]]:
    """Returns the output with any further results, and the cache's new variables.

    `inputs` are the query, key and value, or for a call that only reads a cross cache the query. `variables` are
    those of the cache, or empty if the call does not decode.
    """
    module, layout = call.module, layout_of(call.module)
    inputs = promote(*(inputs if len(inputs) == 3 else _with_no_keys(inputs[0], variables, layout)), dtype=module.dtype)
    axes = _checked_axes(*inputs, layout, may_share_keys=not variables)
    options = call.attention_options(layout, is_causal=bool(variables) and spec_of(module).kind != "cross")
    rope = positions.module_rope(module, inputs[0].shape[-1], call.options)
    if rope is None and call.input_positions is not None:
        options["input_positions"] = call.input_positions

    with matmul_precision(module.precision):
        if variables:
            cache = decoding.open_cache(call, variables, *inputs[1:])
            results, cache = _attend_with_cache(call, inputs, options, rope, cache)
            variables = cache.variables
        else:
            results = _attend_without_cache(call, inputs, options, rope, axes)
    output, *statistics = poison_if_additive(call.mask, results, layout, options)
    return [output.astype(inputs[0].dtype), *statistics], variables


def _attend_without_cache(
    call: ModuleCall, inputs: Sequence[Array], options: dict[str, object], rope: Rope | None, axes: BatchLayout
) -> list[Array]:
    (query, key, value), module = inputs, call.module
    is_ring = delegate.without_partial(module.attention_fn) is ring_attention
    queries, keys = axes.length(query), axes.length(key)
    counts_tokens = rope is not None and call.input_positions is None and "query_positions" not in options
    if rope is not None:
        if counts_tokens and is_ring:
            at = positions.ring_positions(axes, queries, keys, options, module.attention_fn)
        else:
            chunk = positions.locate_chunk(axes, queries, keys, options)
            at = positions.token_positions(axes, queries, chunk, options, None, call.input_positions)
        query, key = rope(query, at[0]), rope(key, at[1])

    context = context_parallel.context_of(module.context_parallel, module.context_axis)
    if context and not call.is_initializing:
        delegate.require_replaceable(module.attention_fn, options, "`context_parallel` runs jax_attn's own kernels")
        return jax.tree.leaves(context_parallel.split_attention(context, with_defaults(query, key, value, **options)))
    with after_local_rotation() if counts_tokens and not is_ring else contextlib.nullcontext():
        return delegate.call_attention_fn(module, (query, key, value), options, () if is_ring else call.always_passed)


def _attend_with_cache(
    call: ModuleCall, inputs: Sequence[Array], options: dict[str, object], rope: Rope | None, cache: LayerCache
) -> tuple[list[Array], LayerCache]:
    (query, key, value), module, axes = inputs, call.module, cache.axes
    queries, keys = axes.length(query), axes.length(key)
    context = context_parallel.context_of(module.context_parallel, module.context_axis)
    if context or delegate.without_partial(module.attention_fn) is ring_attention:
        what = "`context_parallel`" if context else "a ring as its `attention_fn`"
        raise ValueError(f"A decoding call cannot apply {what}. Leave it out, and shard the cache instead.")
    if cache.spec.kind != "cross":
        decoding.refuse_cross_attention(call, queries, keys)
    elif keys == 0:
        cross.require_query_positions(options, has_rope=rope is not None)

    chunk = positions.locate_chunk(axes, queries, keys, options, cache)
    if rope is not None:
        at = positions.token_positions(axes, queries, chunk, options, cache, call.input_positions)
        query, key = rope(query, at[0]), rope(key, at[1])
    return decoding.decode(call, cache, (query, key, value), chunk, options)


def _with_no_keys(query: Array, variables: Mapping[str, Array], layout: Layout) -> list[Array]:
    """The query, with keys and values of length 0 that fit the cross cache."""
    if "cached_key" not in variables:
        raise ValueError("There is no cross cache yet. The call that makes it needs `inputs_k`.")
    stored = [variables[name].shape for name in ("cached_key", "cached_value")]
    shapes = [layout.shape(layout.batch_shape(query.shape), 0, x[layout.head_axis], x[-1]) for x in stored]
    return [query, *(jnp.zeros(shape, query.dtype) for shape in shapes)]


def _checked_axes(query: Array, key: Array, value: Array, layout: Layout, may_share_keys: bool) -> BatchLayout:
    axes = BatchLayout.from_shape(query.shape, layout)

    def has_batch(x: Array) -> bool:
        sizes = zip(layout.batch_shape(x.shape), axes.batch, strict=True)
        return x.ndim == query.ndim >= 3 and all(own == full or (may_share_keys and own == 1) for own, full in sizes)

    shared = (layout.length_axis, layout.head_axis)
    if not (has_batch(key) and has_batch(value) and all(key.shape[axis] == value.shape[axis] for axis in shared)):
        raise ValueError(
            "Queries, keys and values must share their batch axes, and keys and values their length and heads. Without "
            f"a cache, keys and values may have size 1 on a batch axis. Here they are {layout}; got {query.shape}, "
            f"{key.shape} and {value.shape}."
        )
    return axes

"""All that lies between a module's projections: RoPE, the KV cache, context parallelism and `attention_fn`."""

import contextlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api.attention import with_defaults
from jax_attn._kv_cache.batch_layout import BatchLayout
from jax_attn._nn import decoding, positions
from jax_attn._nn.attention_fn import matmul_precision, poison_if_additive, promote
from jax_attn._nn.call import ModuleCall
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
            results, variables = decoding.decode(call, variables, inputs, options, rope)
        else:
            results = _attend_without_cache(call, inputs, options, rope, axes)
    output, *statistics = poison_if_additive(call.mask, results, layout, options)
    return [output.astype(inputs[0].dtype), *statistics], variables


def _attend_without_cache(
    call: ModuleCall, inputs: Sequence[Array], options: dict[str, object], rope: Rope | None, axes: BatchLayout
) -> list[Array]:
    (query, key, value), module = inputs, call.module
    is_ring = call.has_attention_fn(ring_attention)
    queries, keys = axes.length(query), axes.length(key)
    counts_tokens = rope is not None and call.input_positions is None and "query_positions" not in options
    if rope is not None:
        if counts_tokens and is_ring:
            at = positions.ring_positions(axes, queries, keys, options, call.bound_keywords)
        else:
            chunk = positions.locate_chunk(axes, queries, keys, options)
            at = positions.token_positions(axes, chunk, options, None, call.input_positions)
        query, key = rope(query, at[0]), rope(key, at[1])

    context = context_parallel.context_of(module.context_parallel, module.context_axis)
    if context and not call.is_initializing:
        call.require_replaceable(options, "`context_parallel` runs jax_attn's own kernels")
        return jax.tree.leaves(context_parallel.split_attention(context, with_defaults(query, key, value, **options)))
    with after_local_rotation() if counts_tokens and not is_ring else contextlib.nullcontext():
        return (call._replace(always_passed=()) if is_ring else call).call_attention_fn((query, key, value), options)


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

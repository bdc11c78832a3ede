"""All that lies between a module's projections: RoPE, the KV cache, context parallelism and `attention_fn`."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api import checks
from jax_attn._api.attention import with_defaults
from jax_attn._api.result_types import as_result
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache.batch_layout import BatchLayout
from jax_attn._nn import decoding, positions
from jax_attn._nn.attention_fn import matmul_precision, poison_if_additive, promote
from jax_attn._nn.call import ModuleCall
from jax_attn._nn.positions import Rope
from jax_attn._nn.settings import layout_of, spec_of
from jax_attn._nn.shared_kv import SharedKV, open_shared, share_cache, share_heads
from jax_attn._parallel.context import attention as context_parallel
from jax_attn._parallel.ring.attention import after_local_rotation, ring_attention
from jax_attn._problem import Layout


class Attended(NamedTuple):
    """What a call of a module gives."""

    output: Array
    statistics: list[Array]  # The log-sum-exp and the largest scores, if they were asked for.
    shared_kv: SharedKV | None  # If it was asked for.

    def as_result(self) -> AttentionResult:
        shared = [] if self.shared_kv is None else [cast(Array, self.shared_kv)]
        return as_result([self.output, *self.statistics, *shared])


def run_attention(
    call: ModuleCall, inputs: Sequence[Array], variables: dict[str, Array]
) -> tuple[Attended, dict[str, Array]]:
    """Returns the results, and the cache's new variables.

    `inputs` are the query, key and value; or just the query, for a call that reads a cross cache or `shared_kv`.
    `variables` are those of the cache, or empty if the call uses no cache of its own.
    """
    module, layout, shared = call.module, layout_of(call.module), call.shared_kv
    opened = None if shared is None else open_shared(shared, layout)
    if opened is not None and module.cache_spec is not None:
        raise ValueError("A layer that reads `shared_kv` uses no cache of its own. Leave its `cache_spec` out.")
    shared_cache = None if opened is None else opened.cache
    if opened is not None:  # Casting a cache would cost its whole capacity, so its keys stay out of this.
        inputs = [inputs[0]] * 3 if shared_cache else [inputs[0], opened.key, opened.value]
    inputs = promote(*(inputs if len(inputs) == 3 else _with_no_keys(inputs[0], variables, layout)), dtype=module.dtype)
    axes = _checked_axes(*inputs, layout, may_share_keys=not variables)
    spec = shared_cache.spec if shared_cache else spec_of(module) if variables else None
    options = call.attention_options(layout, is_causal=spec is not None and spec.kind != "cross")
    rope = positions.module_rope(module, inputs[0].shape[-1], call.options)
    if rope is None and call.input_positions is not None:
        options["input_positions"] = call.input_positions
    returns_kv = call.options.get("return_kv") is not None and checks.flag("return_kv", call.options["return_kv"])

    with matmul_precision(module.precision):
        if opened is not None and shared_cache:
            results = decoding.read_shared_cache(call, opened, inputs[0], options, rope)
        elif variables:
            results, cache, chunk = decoding.decode(call, variables, inputs, options, rope)
            variables, shared = cache.variables, share_cache(cache, chunk) if returns_kv else None
        else:
            query, key = inputs[:2] if rope is None else _rotate(call, rope, axes, inputs[0], inputs[1], options)
            counts_tokens = rope is not None and _counts_tokens(call, options)
            results = _attend_without_cache(call, (query, key, inputs[2]), options, counts_tokens)
            shared = shared or share_heads(key, inputs[2], layout)
    output, *statistics = poison_if_additive(call.mask, results, layout, options)
    return Attended(output.astype(inputs[0].dtype), statistics, shared if returns_kv else None), variables


def _counts_tokens(call: ModuleCall, options: Mapping[str, object]) -> bool:
    """Whether RoPE has no explicit positions."""
    return call.input_positions is None and "query_positions" not in options


def _rotate(
    call: ModuleCall, rope: Rope, axes: BatchLayout, query: Array, key: Array, options: Mapping[str, object]
) -> list[Array]:
    """RoPE for a call without a cache. Shared keys have been rotated already."""
    heads, queries, keys = [query, key] if call.shared_kv is None else [query], axes.length(query), axes.length(key)
    if _counts_tokens(call, options) and call.has_attention_fn(ring_attention):
        at = positions.ring_positions(axes, queries, keys, options, call.bound_keywords)
        heads = [rope.rotate(x, own, axes.layout) for x, own in zip(heads, at, strict=False)]
    else:
        chunk = positions.locate_chunk(axes, queries, keys, options)
        heads = positions.rotate_chunk(rope, axes, chunk, heads, options, call.input_positions)
    return heads if call.shared_kv is None else [heads[0], key]


def _attend_without_cache(
    call: ModuleCall, inputs: Sequence[Array], options: Mapping[str, object], rope_counts_tokens: bool
) -> list[Array]:
    is_ring = call.has_attention_fn(ring_attention)
    context = context_parallel.context_of(call.module.context_parallel, call.module.context_axis)

    def attend(heads: Sequence[Array], options: Mapping[str, object]) -> list[Array]:
        if context and not call.is_initializing:
            call.require_replaceable(options, "`context_parallel` runs jax_attn's own kernels")
            return jax.tree.leaves(context_parallel.split_attention(context, with_defaults(*heads, **options)))
        with after_local_rotation() if rope_counts_tokens and not is_ring else contextlib.nullcontext():
            return (call._replace(always_passed=()) if is_ring else call).call_attention_fn(heads, options)

    return attend(inputs, options) if call.latent is None else call.latent.attend(attend, inputs[0], inputs[1], options)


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

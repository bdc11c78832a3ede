"""Where the tokens of a module's call lie in their sequence, and the RoPE that follows from it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_attn._api import checks
from jax_attn._kv_cache.batch_layout import BatchLayout
from jax_attn._kv_cache.layer_cache import Chunk, LayerCache
from jax_attn._nn.call import ModuleOptions
from jax_attn._nn.rope import apply_rope, checked_scalar, rope_frequencies
from jax_attn._nn.settings import AttentionModule, layout_of
from jax_attn._parallel.ring.attention import mesh_axes
from jax_attn._parallel.ring.schedule import Shard
from jax_attn._problem.device_group import DeviceGroup

Rope = Callable[[Array, Array], Array]  # `apply_rope` with a module's settings.


def module_rope(module: AttentionModule, head_dim: int, options: ModuleOptions) -> Rope | None:
    """None if the module has no RoPE. A call's `rope_theta` or `rope_frequencies` replaces both of the module's."""
    theta, frequencies, scale = options.get("rope_theta"), options.get("rope_frequencies"), options.get("rope_scale")
    dim = module.rope_dim if frequencies is None else None
    if theta is None and frequencies is None:
        theta, frequencies = module.rope_theta, module.rope_frequencies
    elif frequencies is None and module.rope_frequencies is not None:
        dim = 2 * len(module.rope_frequencies)
    scale = module.rope_scale if scale is None else scale
    interleaved = checks.flag("rope_interleaved", module.rope_interleaved)
    if theta is None and frequencies is None:
        if dim is not None or interleaved or scale is not None:
            raise ValueError(
                "`rope_dim`, `rope_interleaved` and `rope_scale` need a rotary embedding. Set `rope_theta`."
            )
        return None
    table = rope_frequencies("rope_", head_dim, theta, dim, frequencies)
    scale = None if scale is None else checked_scalar("rope_scale", scale)
    layout = layout_of(module).keywords
    return functools.partial(apply_rope, frequencies=table, interleaved=interleaved, scale=scale, **layout)


def locate_chunk(
    axes: BatchLayout, queries: int, keys: int, options: Mapping[str, object], cache: LayerCache | None = None
) -> Chunk:
    """For a call with so many `queries` and `keys`, padding included. The keys follow those in the `cache`."""
    given_queries, given_keys = options.get("query_seq_lengths"), options.get("key_value_seq_lengths")
    query_lengths = axes.checked_lengths("query_seq_lengths", given_queries, queries)
    key_lengths = axes.checked_lengths("key_value_seq_lengths", given_keys, keys)
    first_key: Array | int = 0
    is_bottom_right = options.get("causal_alignment") == "bottom_right"
    if cache is not None and cache.spec.kind != "cross":  # A cross cache's keys are a sequence of their own.
        first_key, is_bottom_right = cache.index, True
        if queries == keys:  # In self-attention, either length stands for both.
            query_lengths = key_lengths if given_queries is None else query_lengths
            key_lengths = query_lengths if given_keys is None else key_lengths
    first_query = first_key + key_lengths - query_lengths if is_bottom_right else 0
    if "query_offset" in options:
        first_query = first_query + axes.checked_per_example("query_offset", options["query_offset"])
    return Chunk(first_query, first_key, query_lengths, key_lengths, queries, keys)


def token_positions(
    axes: BatchLayout, chunk: Chunk, options: Mapping[str, object], cache: LayerCache | None, input_positions: object
) -> tuple[Array, Array]:
    """The positions of the chunk's queries and keys: `input_positions`, or else those where attention places them."""
    queries = chunk.padded_queries
    if input_positions is not None:
        if queries != chunk.padded_keys:
            raise ValueError(
                f"`input_positions` serves queries and keys alike, but there are {queries} queries and "
                f"{chunk.padded_keys} keys. Place the queries with `query_offset` or `causal_alignment` instead."
            )
        return (given := axes.checked_positions("input_positions", input_positions, queries)), given
    key_numbers = axes.count_from(chunk.first_key, chunk.padded_keys)
    if "query_positions" not in options:
        return axes.count_from(chunk.first_query, queries), key_numbers
    of_queries = axes.checked_positions("query_positions", options["query_positions"], queries)
    of_keys = options.get("key_value_positions", options["query_positions"])
    if chunk.padded_keys and (cache is None or cache.spec.kind in ("rolling", "cross")):
        return of_queries, axes.checked_positions("key_value_positions", of_keys, chunk.padded_keys)
    of_slots = axes.checked_positions("key_value_positions", of_keys, None)  # They cover the whole cache.
    return of_queries, jnp.take_along_axis(of_slots, key_numbers, axes.layout.token_axis, mode="clip")


def ring_positions(
    axes: BatchLayout, queries: int, keys: int, options: Mapping[str, object], bound: Mapping[str, Any]
) -> tuple[Array, Array]:
    """Where this device's tokens lie in the whole sequence, for a `ring_attention` with the keywords `bound`."""
    ring_axes = mesh_axes(bound.get("axis_name"))
    devices = lax.axis_size(ring_axes)

    def of_shard(length: int) -> Array:
        shard = Shard(length, length, devices, bound.get("zigzag", False))
        return shard.position(DeviceGroup.along(ring_axes).index(), axes.count_from(0, length))

    whole = locate_chunk(axes, queries * devices, keys * devices, options)
    return axes.expand_to_tokens(whole.first_query) + of_shard(queries), of_shard(keys)

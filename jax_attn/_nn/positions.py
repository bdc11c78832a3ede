"""Where the tokens of a module's call lie in their sequence, and the RoPE that follows from it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._api import checks
from jax_attn._kv_cache.batch_layout import BatchLayout
from jax_attn._kv_cache.layer_cache import Chunk, LayerCache
from jax_attn._nn.call import ModuleOptions
from jax_attn._nn.rope import (
    DEFAULT_THETA,
    apply_rope,
    checked_coordinates,
    checked_rope_axes,
    checked_scalar,
    rope_frequencies,
)
from jax_attn._nn.settings import AttentionModule, LatentAttributes
from jax_attn._parallel.ring.attention import mesh_axes
from jax_attn._parallel.ring.schedule import Shard
from jax_attn._problem import Layout
from jax_attn._problem.device_group import DeviceGroup


class Rope(NamedTuple):
    """A module's checked settings for `apply_rope`."""

    frequencies: np.ndarray | Array
    interleaved: bool
    scale: float | Array | None
    axes: tuple[int, ...] | None
    last_features: int | None  # In MLA, RoPE sees only so many features at the end of each head.

    def rotate(self, x: Array, positions: Array, layout: Layout, axes: tuple[int, ...] | None = None) -> Array:
        """Without `axes`, `positions` has one number for each token, which every pair reads."""
        start = 0 if self.last_features is None else x.shape[-1] - self.last_features
        rotated = apply_rope(
            x[..., start:] if start else x,
            positions,
            frequencies=self.frequencies,
            interleaved=self.interleaved,
            scale=self.scale,
            axes=axes,
            **layout.keywords,
        )
        return jnp.concatenate([x[..., :start], rotated], axis=-1) if start else rotated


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
    last_features = module.qk_rope_head_dim if isinstance(module, LatentAttributes) else None
    if theta is None and frequencies is None:
        theta = DEFAULT_THETA if last_features else None
    elif last_features == 0:
        raise ValueError("With `qk_rope_head_dim=0` nothing is rotated. Leave `rope_theta` and `rope_frequencies` out.")
    if theta is None and frequencies is None:
        if dim is not None or interleaved or scale is not None or module.rope_axes is not None:
            raise ValueError(
                "`rope_dim`, `rope_interleaved`, `rope_scale` and `rope_axes` need a rotary embedding. "
                "Set `rope_theta`."
            )
        return None
    table = rope_frequencies("rope_", last_features or head_dim, theta, dim, frequencies)
    scale = None if scale is None else checked_scalar("rope_scale", scale)
    return Rope(table, interleaved, scale, checked_rope_axes("rope_axes", module.rope_axes, len(table)), last_features)


def locate_chunk(
    axes: BatchLayout, queries: int, keys: int, options: Mapping[str, object], cached: Array | None = None
) -> Chunk:
    """For a call with so many `queries` and `keys`, padding included. The keys follow so many `cached` ones."""
    given_queries, given_keys = options.get("query_seq_lengths"), options.get("key_value_seq_lengths")
    query_lengths = axes.checked_lengths("query_seq_lengths", given_queries, queries)
    key_lengths = axes.checked_lengths("key_value_seq_lengths", given_keys, keys)
    first_key: Array | int = 0
    is_bottom_right = options.get("causal_alignment") == "bottom_right"
    if cached is not None:
        first_key, is_bottom_right = cached, True
        if queries == keys:  # In self-attention, either length stands for both.
            query_lengths = key_lengths if given_queries is None else query_lengths
            key_lengths = query_lengths if given_keys is None else key_lengths
    first_query = first_key + key_lengths - query_lengths if is_bottom_right else 0
    if "query_offset" in options:
        first_query = first_query + axes.checked_per_example("query_offset", options["query_offset"])
    return Chunk(first_query, first_key, query_lengths, key_lengths, queries, keys)


def rotate_chunk(
    rope: Rope,
    axes: BatchLayout,
    chunk: Chunk,
    heads: Sequence[Array],
    options: Mapping[str, object],
    input_positions: object,
    cache: LayerCache | None = None,
) -> list[Array]:
    """Rotates `heads`, the query and any new key, by `input_positions`, or else by where attention places them."""
    if input_positions is None:
        at = [query_positions(axes, chunk, options)]
        at += [key_positions(axes, chunk, options, cache) for _ in heads[1:]]
        return [rope.rotate(x, own, axes.layout) for x, own in zip(heads, at, strict=True)]
    if len(heads) > 1 and chunk.padded_queries != chunk.padded_keys:
        raise ValueError(
            f"`input_positions` serves queries and keys alike, but there are {chunk.padded_queries} queries and "
            f"{chunk.padded_keys} keys. Place the queries with `query_offset` or `causal_alignment` instead."
        )
    given = checked_coordinates("input_positions", input_positions, axes, chunk.padded_queries, rope.axes)
    return [rope.rotate(x, given if rope.axes else given[..., 0], axes.layout, rope.axes) for x in heads]


def query_positions(axes: BatchLayout, chunk: Chunk, options: Mapping[str, object]) -> Array:
    """Where attention places the chunk's queries."""
    if "query_positions" in options:
        return axes.checked_positions("query_positions", options["query_positions"], chunk.padded_queries)
    return axes.count_from(chunk.first_query, chunk.padded_queries)


def key_positions(axes: BatchLayout, chunk: Chunk, options: Mapping[str, object], cache: LayerCache | None) -> Array:
    """Where attention places the chunk's keys."""
    key_numbers = axes.count_from(chunk.first_key, chunk.padded_keys)
    if "query_positions" not in options:
        return key_numbers
    given = options.get("key_value_positions", options["query_positions"])
    if chunk.padded_keys and (cache is None or cache.spec.kind in ("rolling", "cross")):
        return axes.checked_positions("key_value_positions", given, chunk.padded_keys)
    of_slots = axes.checked_positions("key_value_positions", given, None)  # They cover the whole cache.
    return jnp.take_along_axis(of_slots, key_numbers, axes.layout.token_axis, mode="clip")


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

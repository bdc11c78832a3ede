"""Layers whose sequence is split over devices: by `context_parallel`, or by a `shard_map` around a ring."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jax_attn._nn import delegate, placement
from jax_attn._nn.layout import Layout
from jax_attn._parallel.context import attention as context_parallel
from jax_attn._parallel.context.attention import Context
from jax_attn._parallel.ring.attention import mesh_axes, ring_attention
from jax_attn._parallel.ring.schedule import Shard
from jax_attn._problem.device_group import DeviceGroup


def attend(context: Context, function: Callable[..., Any], inputs: tuple[Array, ...], options: dict[str, Any]) -> Any:
    """`function` is the layer's `attention_fn`, which must ask for nothing beyond the `options`."""
    given = delegate.as_own_arguments("`context_parallel` runs jax_attn's own kernels", function, options)
    return context_parallel.attend(context, given | dict(zip(("query", "key", "value"), inputs, strict=True)))


def is_ring(function: Callable[..., Any]) -> bool:
    return getattr(function, "func", function) is ring_attention


def positions_in_a_ring(
    function: Callable[..., Any], query: Array, key: Array, options: dict[str, Any], layout: Layout
) -> tuple[Array, Array]:
    """Where this device's queries and keys lie in the whole sequence."""
    bound = delegate.bound(function)
    axes, lengths = mesh_axes(bound.get("axis_name")), [layout.length(x) for x in (query, key)]
    devices = lax.axis_size(axes)
    whole: list[Any] = [jax.ShapeDtypeStruct(layout.per_token(length * devices), query.dtype) for length in lengths]
    place = placement.places_of(whole[0], whole[1], None, options, layout)

    def own(length: int) -> Array:
        shard = Shard(length, length, devices, bound.get("zigzag", False))
        return shard.position(DeviceGroup.along(axes).index(), layout.count_from(0, length))

    return layout.over_tokens(place.first_query) + own(lengths[0]), own(lengths[1])

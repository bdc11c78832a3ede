"""A ring over shards in their natural order. For zigzag order, devices first trade the halves of their shards."""

import jax.numpy as jnp
from jax import Array

from jax_attn._core import primitive
from jax_attn._parallel.context.tokens import TokenAxes
from jax_attn._parallel.ring.attention import ring_for
from jax_attn._problem.config import Config
from jax_attn._problem.device_group import DeviceGroup, MeshAxes
from jax_attn._problem.operands import Arrays
from jax_attn._problem.passes import FORWARD


def attend(
    zigzag: bool, axes: MeshAxes, device: Array, config: Config, token_axes: TokenAxes, arrays: Arrays
) -> Arrays:
    ring = ring_for(config, arrays, axes, zigzag, None)
    run, group = primitive.wrapping(ring), ring.group
    if not zigzag:
        return run(config, FORWARD, arrays)
    traded = {name: _to_zigzag(group, device, arrays[name], at) for name, at in token_axes.items() if at is not None}
    results = run(config, FORWARD, arrays | traded)
    return {name: _from_zigzag(group, device, x, config.axis_of(name, "t")) for name, x in results.items()}


def _routes(devices: int) -> list[list[tuple[int, int]]]:
    """From and to which device each first half goes, and each second one. Every device gets one of either."""
    return [
        [(device, min(piece := 2 * device + half, 2 * devices - 1 - piece)) for device in range(devices)]
        for half in (0, 1)
    ]


def _swapped_on_odd_devices(device: Array, first: Array, second: Array) -> list[Array]:
    is_odd = device % 2 == 1
    return [jnp.where(is_odd, second, first), jnp.where(is_odd, first, second)]


def _to_zigzag(group: DeviceGroup, device: Array, x: Array, axis: int) -> Array:
    arrived = map(group.permute, jnp.split(x, 2, axis), _routes(group.size))
    return jnp.concatenate(_swapped_on_odd_devices(device, *arrived), axis)


def _from_zigzag(group: DeviceGroup, device: Array, x: Array, axis: int) -> Array:
    leaving = zip(_swapped_on_odd_devices(device, *jnp.split(x, 2, axis)), _routes(group.size), strict=True)
    return jnp.concatenate([group.permute(half, [pair[::-1] for pair in route]) for half, route in leaving], axis)

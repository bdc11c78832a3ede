"""A ring over shards in their natural order. For zigzag order, devices first trade the halves of their shards."""

import jax.numpy as jnp
from jax import Array

from jax_attn._core import primitive
from jax_attn._parallel.ring.attention import ring_for
from jax_attn._problem import Arrays, Config, MeshAxes, Operand
from jax_attn._problem.device_group import DeviceGroup
from jax_attn._problem.passes import FORWARD


def forward(
    zigzag: bool, axes: MeshAxes, device: Array, config: Config, token_axes: dict[Operand, int | None], arrays: Arrays
) -> Arrays:
    ring = ring_for(config, arrays, axes, zigzag, None)
    run, group = primitive.wrapping(ring), ring.group
    if not zigzag:
        return run(config, FORWARD, arrays)
    traded = {each: _to_zigzag(group, device, arrays[each], at) for each, at in token_axes.items() if at is not None}
    results = run(config, FORWARD, arrays | traded)
    return {operand: _from_zigzag(group, device, x, config.axis_of(operand, "t")) for operand, x in results.items()}


def _permutations(devices: int) -> list[list[tuple[int, int]]]:
    """The (source, target) pairs for the shards' first halves, and for their second. Each device gets one of each."""
    return [
        [(device, min(piece := 2 * device + half, 2 * devices - 1 - piece)) for device in range(devices)]
        for half in (0, 1)
    ]


def _swapped_on_odd_devices(device: Array, first: Array, second: Array) -> list[Array]:
    is_odd = device % 2 == 1
    return [jnp.where(is_odd, second, first), jnp.where(is_odd, first, second)]


def _to_zigzag(group: DeviceGroup, device: Array, x: Array, axis: int) -> Array:
    arrived = map(group.permute, jnp.split(x, 2, axis), _permutations(group.size))
    return jnp.concatenate(_swapped_on_odd_devices(device, *arrived), axis)


def _from_zigzag(group: DeviceGroup, device: Array, x: Array, axis: int) -> Array:
    leaving = zip(_swapped_on_odd_devices(device, *jnp.split(x, 2, axis)), _permutations(group.size), strict=True)
    return jnp.concatenate([group.permute(half, [pair[::-1] for pair in pairs]) for half, pairs in leaving], axis)

"""Ulysses (Jacobs et al., 2023): an all-to-all gives each device all tokens of some heads, and another undoes it.

The key heads are dealt out in turn, so the major part of the head axis stays whole, for tensor parallelism to split.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._core import primitive
from jax_attn._problem import Arrays, Config, MeshAxes, Operand
from jax_attn._problem.device_group import DeviceGroup
from jax_attn._problem.passes import FORWARD


def require_fit(what: str, heads: int, devices: int) -> None:
    if heads % devices:
        raise ValueError(f"{what} needs a multiple of {devices} heads, got {heads}. Use 'zigzag' or 'ring'.")


def forward(
    head_shards: int,
    axes: MeshAxes,
    device: Array,
    config: Config,
    token_axes: dict[Operand, int | None],
    arrays: Arrays,
) -> Arrays:
    """`head_shards` is how many ways other mesh axes split the heads, as far as that is known."""
    group = DeviceGroup.along(axes)
    devices, sizes = group.size, config.sizes(arrays)
    key_heads = math.lcm(sizes["k"], math.gcd(sizes["n"], devices * head_shards))  # Too few are repeated.

    def with_own_heads(operand: Operand, x: Array) -> Array:
        tokens, letter = token_axes[operand], next(iter(set("nk") & set(config.axes_of(operand))), None)
        heads = config.axis_of(operand, letter) % x.ndim if letter else None
        if heads is None or (letter == "n" and x.shape[heads] == 1):
            if tokens is None:
                return x
            return _all_to_all(group, device, jnp.stack([x] * devices), 0, tokens + 1)[0]
        if letter == "k":
            x = jnp.repeat(x, key_heads // x.shape[heads], heads)
        x = lax.reshape(
            x, (*x.shape[:heads], key_heads // devices, devices, x.shape[heads] // key_heads, *x.shape[heads + 1 :])
        )
        if tokens is None:
            x = lax.dynamic_index_in_dim(x, device, heads + 1)
        else:
            x = _all_to_all(group, device, x, heads + 1, tokens + 2 * (tokens > heads))
        return lax.collapse(x, heads, heads + 3)

    def with_own_tokens(operand: Operand, x: Array) -> Array:
        tokens, heads = (config.axis_of(operand, letter) % x.ndim for letter in "tn")
        x = x.reshape(*x.shape[:heads], key_heads // devices, 1, -1, *x.shape[heads + 1 :])
        x = _all_to_all(group, device, x, tokens + 2 * (tokens > heads), heads + 1)
        return lax.collapse(x, heads, heads + 3)

    results = primitive.run(config, FORWARD, {operand: with_own_heads(operand, x) for operand, x in arrays.items()})
    return {operand: with_own_tokens(operand, x) for operand, x in results.items()}


def _all_to_all(group: DeviceGroup, device: Array, x: Array, split: int, join: int) -> Array:
    """Beside Auto axes, XLA would all-gather along those before an all-to-all. There this uses permutations."""
    if not jax.sharding.get_abstract_mesh().auto_axes:
        return lax.all_to_all(x, group.axes, split, join, tiled=True)
    devices = group.size
    size = x.shape[split] // devices
    joined = jnp.concatenate([jnp.zeros_like(lax.slice_in_dim(x, 0, size, axis=split))] * devices, join)
    for distance in range(devices):
        part = group.shift(lax.dynamic_slice_in_dim(x, (device + distance) % devices * size, size, split), distance)
        joined = lax.dynamic_update_slice_in_dim(joined, part, (device - distance) % devices * x.shape[join], join)
    return joined

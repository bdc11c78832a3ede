"""Moving a pass's arrays to another device."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jax_attn._problem import Arrays, Operand
from jax_attn._problem.blocks import move_as_bits
from jax_attn._problem.device_group import DeviceGroup

_PACKED = Operand("packed", "b")


def send(group: DeviceGroup, arrays: Arrays, distance: int) -> Arrays:
    """Sends the arrays `distance` devices on, and returns those that arrive."""
    return {operand: move_as_bits(lambda x: group.shift(x, distance), x) for operand, x in arrays.items()}


def pack(arrays: Arrays) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
    """Packs the arrays into one, since XLA overlaps only one transfer at a time on a GPU. Also returns the inverse."""
    if len(arrays) < 2:
        return arrays, dict
    word = jnp.dtype(f"uint{8 * min(x.dtype.itemsize for x in arrays.values())}")
    flat = [x.view(word).reshape(-1) for x in arrays.values()]

    def unpack(one: Arrays) -> Arrays:
        parts = zip(arrays.items(), lax.split(one[_PACKED], [x.size for x in flat]), strict=True)
        return {operand: part.reshape(*x.shape[:-1], -1).view(x.dtype) for (operand, x), part in parts}

    return {_PACKED: jnp.concatenate(flat)}, unpack

"""Moving named arrays to another device."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jax_attn._problem.blocks import move_as_bits
from jax_attn._problem.device_group import DeviceGroup
from jax_attn._problem.operands import Arrays, Operand

_JOINED = Operand("joined", "b")


def send(group: DeviceGroup, arrays: Arrays, distance: int) -> Arrays:
    """The arrays of the device `distance` back in the ring."""
    return {name: move_as_bits(lambda x: group.shift(x, distance), x) for name, x in arrays.items()}


def joined(arrays: Arrays) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
    """As one array, and how to undo that. On GPUs XLA has one transfer under way at a time, and hides only that one."""
    if len(arrays) < 2:
        return arrays, dict
    word = jnp.dtype(f"uint{8 * min(x.dtype.itemsize for x in arrays.values())}")
    flat = [x.view(word).reshape(-1) for x in arrays.values()]

    def parted(one: Arrays) -> Arrays:
        parts = zip(arrays.items(), lax.split(one[_JOINED], [x.size for x in flat]), strict=True)
        return {name: part.reshape(*x.shape[:-1], -1).view(x.dtype) for (name, x), part in parts}

    return {_JOINED: jnp.concatenate(flat)}, parted

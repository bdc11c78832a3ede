"""Moving named arrays to another device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_attn._problem.blocks import as_bits
from jax_attn._problem.operands import Arrays


def send(axes: tuple[Any, ...], arrays: Arrays, distance: int) -> Arrays:
    """The arrays of the device `distance` back in the ring."""
    devices = lax.axis_size(axes)
    if distance % devices == 0:
        return arrays
    # `ppermute` numbers devices by the mesh's order of axes, whatever order it is given them in.
    in_mesh = tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)
    numbers = np.arange(devices).reshape([lax.axis_size(axis) for axis in in_mesh])
    ring = numbers.transpose([in_mesh.index(axis) for axis in axes]).ravel()
    pairs = list(zip(ring.tolist(), np.roll(ring, -distance).tolist(), strict=True))
    return {name: as_bits(lax.ppermute, [x], in_mesh, pairs) for name, x in arrays.items()}


def joined(arrays: Arrays) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
    """As one array, and how to undo that. On GPUs XLA has one transfer under way at a time, and hides only that one."""
    mesh = jax.sharding.get_abstract_mesh()
    is_divided_further = any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())
    if len(arrays) < 2 or is_divided_further:  # Flattening would gather along those axes.
        return arrays, dict
    word = jnp.dtype(f"uint{8 * min(x.dtype.itemsize for x in arrays.values())}")
    flat = [x.view(word).reshape(-1) for x in arrays.values()]

    def parted(one: Arrays) -> Arrays:
        parts = zip(arrays.items(), lax.split(one["all"], [x.size for x in flat]), strict=True)
        return {name: part.reshape(*x.shape[:-1], -1).view(x.dtype) for (name, x), part in parts}

    return {"all": jnp.concatenate(flat)}, parted

"""Moving parts of named arrays about: out of a shard, back into it, and to another device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays


def partition(config: Config, arrays: Arrays, letter: str) -> tuple[Arrays, Arrays]:
    """The arrays that have the axis `letter`, and the others."""
    having = {name: x for name, x in arrays.items() if letter in config.axes_of(name)}
    return having, {name: x for name, x in arrays.items() if name not in having}


def cut(config: Config, arrays: Arrays, letter: str, place: Array | int, size: int) -> Arrays:
    """`arrays`, with the axis `letter` cut to `size` from `place` on."""

    def one(name: str, x: Array) -> Array:
        # Tied to the place, `_as_bits` stays inside the loop. Outside it, it would be a copy of the whole shard.
        x, start = lax.optimization_barrier((x, place)) if x.dtype == jnp.bfloat16 else (x, place)
        return _as_bits(lax.dynamic_slice_in_dim, [x], start, size, config.axis_of(name, letter))

    return arrays | {name: one(name, x) for name, x in partition(config, arrays, letter)[0].items()}


def paste(config: Config, arrays: Arrays, letter: str, place: Array | int, parts: Arrays) -> Arrays:
    """`arrays`, with `parts` in the place of what `cut` gave."""
    return parts | {
        name: _as_bits(lax.dynamic_update_slice_in_dim, [x, parts[name]], place, config.axis_of(name, letter))
        for name, x in partition(config, arrays, letter)[0].items()
    }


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
    return {name: _as_bits(lax.ppermute, [x], in_mesh, pairs) for name, x in arrays.items()}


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


def _as_bits(move: Callable[..., Array], arrays: list[Array], *arguments: Any) -> Array:
    """`move(*arrays, *arguments)`, in the first one's dtype. On CPU, XLA would widen whole bfloat16 arrays for it."""
    dtype = arrays[0].dtype
    bits = jnp.dtype(jnp.uint16) if dtype == jnp.bfloat16 else dtype
    return move(*(x.astype(dtype).view(bits) for x in arrays), *arguments).view(dtype)

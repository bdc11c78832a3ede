"""Slicing a block's queries or keys out of a pass's arrays, and writing the block's results back."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays, Operand

State = TypeVar("State")
# Takes a block's config and arrays, and the totals so far, cut to that block. Returns the new totals.
Accumulate = Callable[[Config, Arrays, Arrays], Arrays]


def partition(config: Config, arrays: Arrays, letter: str) -> tuple[Arrays, Arrays]:
    """Returns the arrays that vary along the axis `letter`, and the others. A bias or a mask may be broadcast on it."""

    def varies(operand: Operand, x: Array) -> bool:
        axes = config.axes_of(operand)
        return letter in axes and not (axes.endswith("ts") and x.shape[config.axis_of(operand, letter)] == 1)

    varying = {operand: x for operand, x in arrays.items() if varies(operand, x)}
    return varying, {operand: x for operand, x in arrays.items() if operand not in varying}


def cut(config: Config, arrays: Arrays, letter: str, start: Array | int, size: int) -> Arrays:
    """Slices `start : start + size` along the axis `letter`, in the arrays that vary along it."""

    def cut_one(operand: Operand, x: Array) -> Array:
        # The barrier keeps the bitcast inside the loop. Hoisted out of it, it would copy the whole array.
        x, first = lax.optimization_barrier((x, start)) if x.dtype == jnp.bfloat16 else (x, start)
        return move_as_bits(lambda x: lax.dynamic_slice_in_dim(x, first, size, config.axis_of(operand, letter)), x)

    return arrays | {operand: cut_one(operand, x) for operand, x in partition(config, arrays, letter)[0].items()}


def paste(config: Config, arrays: Arrays, letter: str, start: Array | int, parts: Arrays) -> Arrays:
    """The inverse of `cut`: returns `arrays` with `parts` in the place of the slices."""

    def paste_one(operand: Operand, x: Array) -> Array:
        axis = config.axis_of(operand, letter)
        return move_as_bits(lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, axis), x, parts[operand])

    return parts | {operand: paste_one(operand, x) for operand, x in partition(config, arrays, letter)[0].items()}


def loop_where(is_wanted: Array, body: Callable[[Array, State], State], state: State) -> State:
    """Runs `state = body(index, state)` for each index at which the vector `is_wanted` is true.

    The loop jumps over the others, because a conditional would have XLA copy the state.
    """
    (count,) = is_wanted.shape
    indices = jnp.arange(count, dtype=jnp.int32)

    def first_from(index: Array | int) -> Array:
        return jnp.where(is_wanted & (indices >= index), indices, count).min()

    return lax.while_loop(
        lambda loop: loop[0] < count, lambda loop: (first_from(loop[0] + 1), body(*loop)), (first_from(0), state)
    )[1]


def move_as_bits(move: Callable[..., Array], *arrays: Array) -> Array:
    """Runs `move`, which only moves data, in the first array's dtype. XLA's CPU backend would upcast whole bfloat16
    arrays for it, so those go as integers."""
    dtype = arrays[0].dtype
    bits = jnp.dtype(jnp.uint16) if dtype == jnp.bfloat16 else dtype
    return move(*(x.astype(dtype).view(bits) for x in arrays)).view(dtype)

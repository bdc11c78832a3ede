"""Cutting the queries or the keys of a block out of named arrays, and putting them back."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_attn._problem.config import Config
from jax_attn._problem.operands import Arrays


def partition(config: Config, arrays: Arrays, letter: str) -> tuple[Arrays, Arrays]:
    """The arrays that run along the axis `letter`, and the others. A bias or a mask may be the same all along it."""

    def runs_along(name: str, x: Array) -> bool:
        axes = config.axes_of(name)
        return letter in axes and not (axes.endswith("ts") and x.shape[config.axis_of(name, letter)] == 1)

    having = {name: x for name, x in arrays.items() if runs_along(name, x)}
    return having, {name: x for name, x in arrays.items() if name not in having}


def cut(config: Config, arrays: Arrays, letter: str, place: Array | int, size: int) -> Arrays:
    """`arrays`, with the axis `letter` cut to `size` from `place` on."""

    def one(name: str, x: Array) -> Array:
        # Tied to the place, `as_bits` stays inside the loop. Outside it, it would be a copy of the whole array.
        x, start = lax.optimization_barrier((x, place)) if x.dtype == jnp.bfloat16 else (x, place)
        return as_bits(lax.dynamic_slice_in_dim, [x], start, size, config.axis_of(name, letter))

    return arrays | {name: one(name, x) for name, x in partition(config, arrays, letter)[0].items()}


def paste(config: Config, arrays: Arrays, letter: str, place: Array | int, parts: Arrays) -> Arrays:
    """`arrays`, with `parts` in the place of what `cut` gave."""
    return parts | {
        name: as_bits(lax.dynamic_update_slice_in_dim, [x, parts[name]], place, config.axis_of(name, letter))
        for name, x in partition(config, arrays, letter)[0].items()
    }


def for_each_wanted(is_wanted: Array, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """`state = body(number, state)`, for each number at which the vector `is_wanted` is true.

    It is a loop that skips, where a conditional would have XLA copy the state.
    """
    (count,) = is_wanted.shape
    numbers = jnp.arange(count, dtype=jnp.int32)

    def first_from(number: Array | int) -> Array:
        return jnp.where(is_wanted & (numbers >= number), numbers, count).min()

    return lax.while_loop(
        lambda loop: loop[0] < count,
        lambda loop: (first_from(loop[0] + 1), body(*loop)),
        (first_from(0), state),
    )[1]


def as_bits(move: Callable[..., Array], arrays: list[Array], *arguments: Any) -> Array:
    """`move(*arrays, *arguments)`, in the first one's dtype. On CPU, XLA would widen whole bfloat16 arrays for it."""
    dtype = arrays[0].dtype
    bits = jnp.dtype(jnp.uint16) if dtype == jnp.bfloat16 else dtype
    return move(*(x.astype(dtype).view(bits) for x in arrays), *arguments).view(dtype)

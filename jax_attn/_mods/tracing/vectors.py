"""Vectors, such as a token's coordinates or a list of indices. They are unrolled into NumPy arrays of scalars."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_attn._mods.jaxprs import avals
from jax_attn._mods.program.builder import Unsupported
from jax_attn._mods.tracing.lookups import TracedValue
from jax_attn._problem import Shaped

SHORT = 8  # Up to this length, a vector that is built from scalars stays unrolled, even if it could be hoisted.
LONGEST = 1024  # The most elements that are unrolled for the kernel.

REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_min": lax.min,
    "reduce_max": lax.max,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "concatenate", "stack", "unstack", "slice", "transpose")


def have_at_most(limit: int, shapes: Iterable[Shaped]) -> bool:
    """Whether each has a static number of elements, from 1 to `limit`."""
    return all(isinstance(size := math.prod(each.shape), int) and 0 < size <= limit for each in shapes)


def create(elements: Iterable[TracedValue], shape: tuple[int, ...]) -> TracedValue:
    """For the shape (), it returns the one element itself."""
    return np.array(list(elements), object).reshape(shape)[()]


def map_elements(function: Callable[..., TracedValue], *inputs: np.ndarray) -> TracedValue:
    together = np.broadcast(*inputs)
    return create(itertools.starmap(function, together), together.shape)


def reduce(equation: JaxprEqn, elements: np.ndarray, combine: Callable[..., TracedValue]) -> TracedValue:
    axes, shape = equation.params["axes"], avals(equation.outvars)[0].shape
    rows = np.moveaxis(elements, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return create((functools.reduce(combine, row) for row in rows), shape)


def contract(equation: JaxprEqn, factors: Sequence[np.ndarray], dot: Callable[..., int]) -> TracedValue:
    """Unrolls a `dot_general`. `dot` gives one element of it, from the pairs of scalars whose products it sums."""

    def as_rows(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        x = np.moveaxis(x, (*batch, *summed), (*range(len(batch)), *range(-len(summed), 0)))
        return x.reshape(math.prod(x.shape[: len(batch)]), -1, math.prod(x.shape[x.ndim - len(summed) :]))

    a, b = map(as_rows, factors, *equation.params["dimension_numbers"])
    if a.size * b.shape[1] > LONGEST:
        raise Unsupported(f"`dot_general` with more than {LONGEST:,} multiplications")
    pairs = (pair for rows in zip(a, b, strict=True) for pair in itertools.product(*rows))
    return create((dot(zip(*pair, strict=True)) for pair in pairs), avals(equation.outvars)[0].shape)


def rearrange(equation: JaxprEqn, inputs: Sequence[np.ndarray]) -> list[TracedValue]:
    """Applies one of the `REARRANGING` primitives, which emits no step."""
    params, x, shape = equation.params, inputs[0], avals(equation.outvars)[0].shape
    match equation.primitive.name:
        case "broadcast_in_dim":
            added = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            x = np.broadcast_to(np.expand_dims(x, added), shape)
        case "concatenate":
            x = np.concatenate(inputs, params["dimension"])
        case "stack":
            x = np.stack(inputs, params["axis"])
        case "unstack":
            return [create(np.ravel(np.array(part, object)), shape) for part in np.moveaxis(x, params["axis"], 0)]
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            x = x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
        case "transpose" | "reshape" if order := params.get("permutation") or params.get("dimensions"):
            x = x.transpose(order)
    return [create(x.flat, shape)]

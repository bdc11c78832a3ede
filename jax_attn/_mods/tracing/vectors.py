"""Vectors, such as a token's coordinates or a list of indices. A kernel computes each element by itself."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jax_attn._mods.program.builder import Equation, Unsupported

SHORT = 8  # Up to this length, a vector that is built from scalars stays a list of them.
LONGEST = 1024

REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_min": lax.min,
    "reduce_max": lax.max,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "concatenate", "stack", "unstack", "slice", "transpose")


def are_short(values: Iterable[Any], limit: int = SHORT) -> bool:
    """Of variables, or of anything that has a shape."""
    sizes = (math.prod(getattr(each, "aval", each).shape) for each in values)
    return all(isinstance(size, int) and 0 < size <= limit for size in sizes)


def can_be_unrolled(values: Iterable[Any]) -> bool:
    return are_short(values, LONGEST)


def of(elements: Iterable[Any], shape: tuple[int, ...]) -> Any:
    """With no axes, the element itself."""
    return np.array(list(elements), object).reshape(shape)[()]


def each(function: Callable[..., Any], inputs: Sequence[np.ndarray]) -> Any:
    together = np.broadcast(*inputs)
    return of((function(*elements) for elements in together), together.shape)


def reduced(equation: Equation, elements: np.ndarray, apply: Callable[..., Any]) -> Any:
    """`apply` takes a JAX function, and two elements for it."""
    axes, shape = equation.params["axes"], equation.outvars[0].aval.shape
    rows = np.moveaxis(elements, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    combine = functools.partial(apply, REDUCTIONS[equation.primitive.name])
    return of((functools.reduce(combine, row) for row in rows), shape)


def contracted(equation: Equation, factors: Sequence[np.ndarray], dot: Callable[..., Any]) -> Any:
    """A `dot_general`. `dot` gives one element of it, from the pairs of elements whose products add up to that."""

    def as_rows(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        x = np.moveaxis(x, (*batch, *summed), (*range(len(batch)), *range(-len(summed), 0)))
        return x.reshape(math.prod(x.shape[: len(batch)]), -1, math.prod(x.shape[x.ndim - len(summed) :]))

    a, b = map(as_rows, factors, *equation.params["dimension_numbers"])
    if a.size * b.shape[1] > LONGEST:
        raise Unsupported(f"`dot_general` with more than {LONGEST:,} multiplications")
    pairs = (pair for rows in zip(a, b, strict=True) for pair in itertools.product(*rows))
    return of((dot(zip(*pair, strict=True)) for pair in pairs), equation.outvars[0].aval.shape)


def rearranged(equation: Equation, inputs: Sequence[np.ndarray]) -> list[Any]:
    params, x, shape = equation.params, inputs[0], equation.outvars[0].aval.shape
    match equation.primitive.name:
        case "broadcast_in_dim":
            added = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            x = np.broadcast_to(np.expand_dims(x, added), shape)
        case "concatenate":
            x = np.concatenate(inputs, params["dimension"])
        case "stack":
            x = np.stack(inputs, params["axis"])
        case "unstack":
            return [of(np.ravel(np.array(part, object)), shape) for part in np.moveaxis(x, params["axis"], 0)]
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            x = x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
        case "transpose" | "reshape" if order := params.get("permutation") or params.get("dimensions"):
            x = x.transpose(order)
    return [of(x.flat, shape)]

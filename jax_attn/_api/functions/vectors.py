"""Short vectors, such as a token's coordinates or a list of indices. A kernel computes each element by itself."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jax_attn._problem.program.builder import Equation

LONGEST = 8

REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_min": lax.min,
    "reduce_max": lax.max,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "concatenate", "stack", "unstack", "slice", "transpose")


def are_short(values: Iterable[Any]) -> bool:
    """Of variables, or of anything that has a shape."""
    sizes = (math.prod(getattr(each, "aval", each).shape) for each in values)
    return all(isinstance(size, int) and 0 < size <= LONGEST for size in sizes)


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

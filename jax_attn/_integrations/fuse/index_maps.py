"""From the index of an equation's result to the indices of its operands."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jax_attn._integrations.fuse import expressions
from jax_attn._integrations.fuse.expressions import ZERO, Node, apply
from jax_attn._integrations.fuse.indices import Digits, extent, regroup, whole
from jax_attn._mods.jaxprs import avals


class AxisIndex(NamedTuple):
    """The index `start + digits` along one axis. It is within range wherever the element is used."""

    digits: Digits = ()
    start: Node = ZERO

    def shifted(self, offset: Node) -> "AxisIndex":
        return AxisIndex(self.digits, apply("add", ZERO.dtype, self.start, offset))

    def as_node(self) -> Node:
        return apply("add", ZERO.dtype, expressions.position(self.digits), self.start)


Index = tuple[AxisIndex, ...]


def digits_of(index: Index) -> Digits:
    return tuple(itertools.chain(*(axis.digits for axis in index)))


def broadcast_index(index: Index, shape: Sequence[int]) -> Index:
    """The index into an operand of this shape, of an elementwise operation."""
    return tuple(AxisIndex() if size == 1 else axis for axis, size in zip(index, shape, strict=False))


def reshaped(index: Index, shape: Sequence[int], new_shape: Sequence[int]) -> Index | None:
    """The index of the same element after a reshape. An axis that is only partly covered must stay as it is."""
    covered = [
        extent(axis.digits) == size and (axis.start is ZERO or size == 1)
        for axis, size in zip(index, shape, strict=True)
    ]
    if all(covered):
        axes = regroup(digits_of(index), new_shape)
        return None if axes is None else tuple(map(AxisIndex, axes))
    at = covered.index(False)
    for new_at, size in enumerate(new_shape):
        if size == shape[at] and math.prod(new_shape[:new_at]) == math.prod(shape[:at]):
            before = reshaped(index[:at], shape[:at], new_shape[:new_at])
            after = reshaped(index[at + 1 :], shape[at + 1 :], new_shape[new_at + 1 :])
            return None if before is None or after is None else (*before, index[at], *after)
    return None


def rearranged(equation: JaxprEqn, index: Index) -> Index | None:
    """The index into the operand of an equation that only moves or repeats elements. None for other equations."""
    name, params = equation.primitive.name, equation.params
    if name in ("copy", "pvary"):
        return index
    if name not in ("transpose", "broadcast_in_dim", "reshape", "squeeze", "tile"):
        return None
    operand, result = avals([equation.invars[0], equation.outvars[0]])
    if name == "transpose":
        return tuple(index[params["permutation"].index(axis)] for axis in range(len(index)))
    if name == "broadcast_in_dim":
        return broadcast_index(tuple(index[axis] for axis in params["broadcast_dimensions"]), operand.shape)
    if name == "tile":
        split = reshaped(index, result.shape, list(itertools.chain(*zip(params["reps"], operand.shape, strict=True))))
        return split and split[1::2]
    return None if name == "reshape" and params["dimensions"] else reshaped(index, result.shape, operand.shape)


def operand_indices(equation: JaxprEqn, index: Index, summed: Sequence[Digits]) -> list[Index]:
    """The indices into both operands of a `dot_general`, given those of its result and its contracted axes."""
    contracted, batch = equation.params["dimension_numbers"]
    free, indices = iter(index[len(batch[0]) :]), []
    for side, aval in enumerate(avals(equation.invars)):
        known = dict(zip(batch[side], index, strict=False))
        known |= dict(zip(contracted[side], map(AxisIndex, summed), strict=True))
        indices.append(tuple(known[axis] if axis in known else next(free) for axis in range(aval.ndim)))
    return indices


def spread(coordinate: int, shape: Sequence[int]) -> list[Digits]:
    """The indices of axes that together make up one coordinate."""
    axes = regroup(whole(coordinate, math.prod(shape)), shape)
    assert axes is not None
    return axes

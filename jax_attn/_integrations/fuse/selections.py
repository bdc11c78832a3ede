"""The reader's rules for equations that select elements: slices, concatenations and lookups."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_attn._integrations.fuse import expressions, scopes
from jax_attn._integrations.fuse.expressions import ZERO, Node, apply, constant, create
from jax_attn._integrations.fuse.index_maps import AxisIndex, Index, digits_of, operand_indices
from jax_attn._integrations.fuse.indices import BUCKET, KEY, extent, has_key, whole
from jax_attn._integrations.fuse.scopes import Variable
from jax_attn._mods.jaxprs import avals

if TYPE_CHECKING:
    from jax_attn._integrations.fuse.reader import Reader

_INT32 = np.dtype(np.int32)


def read_slice(
    reader: "Reader", equation: JaxprEqn, result: int, operands: list[Variable], index: Index
) -> Node | None:
    params, shape = equation.params, operands[0].aval.shape
    if equation.primitive.name == "dynamic_slice":
        if len(operands) != 1 + len(shape) or any(each.aval.dtype != _INT32 for each in operands[1:]):
            return None
        sides = zip(operands[1:], shape, params["slice_sizes"], strict=True)
        starts = [_clamped(reader.read(start, ()), size - length) for start, size, length in sides]
    elif equation.primitive.name == "split":
        start = constant(sum(params["sizes"][:result]), _INT32)
        starts = [start if axis == params["axis"] else ZERO for axis in range(len(shape))]
    elif any(stride != 1 for stride in params["strides"] or ()):
        return None
    else:
        starts = [constant(start, _INT32) for start in params["start_indices"]]
    index = tuple(axis.shifted(start) for axis, start in zip(index, starts, strict=True))
    reader.note_slice(index, shape)
    return reader.read(operands[0], index)


def read_part(reader: "Reader", equation: JaxprEqn, operands: list[Variable], index: Index) -> Node | None:
    """Finds the operand that holds all of the elements, where the result is put together from several."""
    params, name = equation.params, equation.primitive.name

    def inside(axis: AxisIndex, first: int, size: int) -> AxisIndex | None:
        start = axis.start.number
        if start is None or not first <= int(start) <= first + size - extent(axis.digits):
            return None
        return axis.shifted(constant(-first, _INT32))

    if name == "pad":
        if any(between for _, _, between in params["padding_config"]):
            return None
        sides = zip(index, params["padding_config"], operands[0].aval.shape, strict=True)
        moved = [(axis, inside(axis, before, size)) for axis, (before, _, _), size in sides]
        if any(not new and not axis.digits and axis.start.number is not None for axis, new in moved):
            return reader.read(operands[1], ())
        within = tuple(new for _, new in moved if new)
        return reader.read(operands[0], within) if len(within) == len(index) else None
    at, first = params["dimension" if name == "concatenate" else "axis"], 0
    for operand in operands:
        size = operand.aval.shape[at] if name == "concatenate" else 1
        if axis := inside(index[at], first, size):
            return reader.read(operand, (*index[:at], *[axis] * (name == "concatenate"), *index[at + 1 :]))
        first += size
    return _either_part(reader, operands, at, index) if name == "concatenate" else None


def _either_part(reader: "Reader", operands: list[Variable], at: int, index: Index) -> Node | None:
    """Selects among the parts of a concatenation by position, as for a mask over a prefix and the rest."""
    axis, parts, first = index[at], [], 0
    for operand in operands:
        if size := operand.aval.shape[at]:
            moved = AxisIndex() if size == 1 else axis.shifted(constant(-first, _INT32))
            parts.append((first, reader.read(operand, (*index[:at], moved, *index[at + 1 :]))))
        first += size
    # Each part is also evaluated beyond its ends. That must neither fail nor put NaN into a gradient.
    reads = [x for x in expressions.walk(*(node for _, node in parts)) if x.operation in ("array", "lookup")]
    if not axis.digits or any(x.is_float or x.operation == "lookup" or not _has_known_starts(x) for x in reads):
        return None
    result = parts[0][1]
    for first, node in parts[1:]:
        is_reached = apply("ge", np.dtype(bool), axis.as_node(), constant(first, _INT32))
        result = apply("select", node.dtype, is_reached, node, result)
    return result


def read_gather(reader: "Reader", equation: JaxprEqn, table: Variable, starts: Variable, index: Index) -> Node | None:
    """Follows the index into a table that is computed from indices, as in `causal[positions]`, or looks it up."""
    params, shape = equation.params, table.aval.shape
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if not has_key(digits_of(index)) or not math.prod(shape):
        return None
    batch = tuple(axis for at, axis in enumerate(index) if at not in numbers.offset_dims)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = (axis for axis in range(len(shape)) if axis not in dropped)
    offsets = dict(zip(sliced, (index[at] for at in numbers.offset_dims), strict=True))
    for axis, at in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        offsets[axis] = batch[at]
    within = [offsets.get(axis, AxisIndex()) for axis in range(len(shape))]
    firsts = {
        axis: reader.read(starts, (*batch, AxisIndex((), constant(column, _INT32))))
        for column, axis in enumerate(numbers.start_index_map)
    }

    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP and starts.aval.dtype == _INT32:
        clamped = {axis: _clamped(x, shape[axis] - sizes[axis]) for axis, x in firsts.items()}
        node = reader.read(table, tuple(x.shifted(clamped.get(axis, ZERO)) for axis, x in enumerate(within)))
        own = set(expressions.walk(*firsts.values()))
        if all(x in own or x.operation not in ("array", "lookup") for x in expressions.walk(node)):
            return node
    varies_with_key_alone = all(digit.coordinate == KEY for digit in digits_of(batch))
    if varies_with_key_alone or not has_key(digits_of(batch)) or any(sizes[axis] != 1 for axis in firsts):
        return None
    entry = (firsts.get(axis) or x.as_node() for axis, x in enumerate(within))
    return _lookup(reader, table, entry, params["mode"], params["fill_value"])


def _lookup(
    reader: "Reader", table: Variable, entry: Iterable[Node], mode: lax.GatherScatterMode, fill: object
) -> Node:
    dtype, fills = table.aval.dtype, mode == lax.GatherScatterMode.FILL_OR_DROP
    return create("lookup", dtype, *entry, detail=(reader.slot(table), mode, constant(fill, dtype) if fills else None))


def read_one_hot_lookup(
    reader: "Reader", equation: JaxprEqn, operands: list[Variable], index: Index, size: int
) -> Node | None:
    """A table times a one-hot array, which is how T5X looks up its relative position bias."""
    bucket = whole(BUCKET, size)
    indices = operand_indices(equation, index, [bucket])
    for side, (one_hot, table) in enumerate((operands, operands[::-1])):
        if not _may_be_one_hot(one_hot) or has_key(digits_of(indices[1 - side])):
            continue
        choice = expressions.two_values(reader.read(one_hot, indices[side]))
        if not choice or choice.condition.operation != "eq" or [x.number for x in choice[1:]] != [1, 0]:
            continue
        for counter, wanted in (choice.condition.inputs, choice.condition.inputs[::-1]):
            if counter is expressions.position(bucket) and all(x.coordinate != BUCKET for x in wanted.digits):
                entry = (wanted if axis.digits == bucket else axis.as_node() for axis in indices[1 - side])
                return _lookup(reader, table, entry, lax.GatherScatterMode.FILL_OR_DROP, 0)
    return None


def _clamped(start: Node, last: int) -> Node:
    return apply("clamp", _INT32, ZERO, start, constant(last, _INT32)) if last else ZERO


def _has_known_starts(array: Node) -> bool:
    return all(start.number is not None for start in array.inputs)


def _may_be_one_hot(variable: Variable) -> bool:
    """A quick test, which spares most products the reading of their operands."""
    if (equation := variable.producer) is None:
        return False
    is_cast = equation.primitive.name == "convert_element_type" and avals(equation.invars)[0].dtype == np.bool_
    return is_cast or scopes.function_name(equation) == "_one_hot"

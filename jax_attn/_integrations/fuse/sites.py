"""Tests whether one matrix product is the end of an attention, and collects what its replacement reads."""

import math
from dataclasses import dataclass

import jax
from jax.extend.core import JaxprEqn, Var

from jax_attn._integrations.fuse import attention, call, index_maps, softmax
from jax_attn._integrations.fuse.attention import Attention, SecondProduct
from jax_attn._integrations.fuse.expressions import Node, apply, cast
from jax_attn._integrations.fuse.index_maps import AxisIndex, Index
from jax_attn._integrations.fuse.indices import KEY, VALUE_FEATURE, NotFusable, whole
from jax_attn._integrations.fuse.reader import Reader
from jax_attn._integrations.fuse.scopes import Scope, Variable, has_symbolic_shape
from jax_attn._mods.jaxprs import avals, is_float


@dataclass(frozen=True)
class Site:
    """An attention that can be replaced."""

    scope: Scope
    equation: JaxprEqn  # Its result is the attention's.
    attention: Attention
    slots: dict[int, Variable]  # What the replacement reads.
    replaced: list[Variable]  # What nothing else may need.
    summary: call.CallSummary


def find(scope: Scope, product: JaxprEqn, side: int, rewritten: set[Scope]) -> Site:
    """Raises `NotFusable` unless the operand `side` of the product holds attention weights."""
    weights, value = (Variable(scope, product.invars[at]) for at in (side, 1 - side))
    _require_plain_shapes(weights, value)
    contracted, batch = (pair[side] for pair in product.params["dimension_numbers"])
    key_shape = [weights.aval.shape[axis] for axis in contracted]
    if math.prod(key_shape) < 2 or not weights.aval.size or not value.aval.size:
        raise NotFusable("it has only one key, or no scores at all")

    # The result has the batch axes, and then the other axes of each operand in turn.
    of_weights = [whole(axis, size) for axis, size in enumerate(weights.aval.shape)]
    rows = [digits for axis, digits in enumerate(of_weights) if axis not in (*contracted, *batch)]
    shape = avals(product.outvars)[0].shape[len(batch) :]
    features = index_maps.spread(VALUE_FEATURE, shape[: len(shape) - len(rows)] if side else shape[len(rows) :])
    axes = [*(of_weights[axis] for axis in batch), *(features + rows if side else rows + features)]
    index = tuple(map(AxisIndex, axes))
    indices = index_maps.operand_indices(product, index, index_maps.spread(KEY, key_shape))

    reader = Reader(scope, math.prod(key_shape), rewritten)
    expression, last = reader.read(weights, indices[side]), product
    try:
        softmax.match(expression)
    except softmax.NotNormalised:
        if not (found := _later_division(reader, scope, product, index, expression)):
            raise
        last, index, expression = found
    source = SecondProduct(
        weights=expression,
        value=reader.read_operand(value, indices[1 - side]),
        key=whole(KEY, math.prod(key_shape)),
        weights_dtype=weights.aval.dtype,
        precision=product.params["precision"],
        output_axes=tuple(axis.digits for axis in index),
        output_dtype=avals(last.outvars)[0].dtype,
        constraints=tuple(reader.constraints),
    )
    described, variables = attention.describe(source), reader.variables
    slots = {slot: variables[slot] for slot in call.needed_slots(described)}
    _require_plain_shapes(*slots.values())
    results = (Variable(scope, each.outvars[0]) for each in (product, last))
    if any(x.aval.sharding.spec.unreduced or x.aval.manual_axis_type.unreduced for x in (*results, *slots.values())):
        raise NotFusable("it has arrays that are `unreduced` over a mesh axis")
    shapes = {
        slot: jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype, weak_type=x.aval.weak_type) for slot, x in slots.items()
    }
    with jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):  # As in rewrite.py, to share the trace.
        _, summary = call.fused_attention.eval_shape(described, shapes)
    return Site(scope, last, described, slots, [variables[slot] for slot in described.replaced_slots], summary)


def _require_plain_shapes(*variables: Variable) -> None:
    if any(has_symbolic_shape(each.aval) for each in variables):
        raise NotFusable("its shapes are symbolic")


def _later_division(
    reader: Reader, scope: Scope, product: JaxprEqn, index: Index, weights: Node
) -> tuple[JaxprEqn, Index, Node] | None:
    """For `(exponentials @ values) / sums`: the division, the index of its result, and the weights with it applied."""
    var: Var = product.outvars[0]
    for equation in scope.jaxpr.eqns:
        if not any(each is var for each in equation.invars):
            continue
        name, (before, after) = equation.primitive.name, avals([var, equation.outvars[0]])
        if name == "mul" or (name == "div" and equation.invars[0] is var):
            other = Variable(scope, equation.invars[equation.invars[0] is var])
            factor = reader.read(other, index_maps.broadcast_index(index, other.aval.shape))
            if before.shape != after.shape or any(x.coordinate == VALUE_FEATURE for x in factor.digits):
                return None
            return equation, index, apply(name, after.dtype, cast(weights, after.dtype), factor)
        if name == "transpose":
            index = tuple(index[axis] for axis in equation.params["permutation"])
        elif name == "reshape" and not equation.params["dimensions"]:
            if (moved := index_maps.reshaped(index, before.shape, after.shape)) is None:
                return None
            index = moved
        elif name != "convert_element_type" or not is_float(after) or after.dtype.itemsize < 2:
            return None
        var = equation.outvars[0]
    return None

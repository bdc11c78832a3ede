"""Reads a jaxpr backwards, to find the expression for one element of a variable.

Each rule is exact. Where there is no rule, the variable itself becomes an "array" node, which is exact too.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding

from jax_attn._integrations.fuse import expressions, scopes, selections
from jax_attn._integrations.fuse.expressions import LAX_FUNCTIONS, Node, apply, cast, constant, create
from jax_attn._integrations.fuse.index_maps import (
    AxisIndex,
    Index,
    broadcast_index,
    digits_of,
    operand_indices,
    rearranged,
    spread,
)
from jax_attn._integrations.fuse.indices import FIRST_FEATURE, KEY, Digits, extent, has_key, merged, whole
from jax_attn._integrations.fuse.scopes import Scope, Variable, has_symbolic_shape
from jax_attn._mods.jaxprs import avals

_DEEPEST = 96  # Equations, followed one behind the other. It keeps the reader within Python's recursion limit.
_MOST_SINKS = 4
_LONGEST_UNROLLED = 4
_REDUCTIONS = {"reduce_sum": "add", **{f"reduce_{name}": name for name in ("max", "min", "and", "or")}}
_INT32 = np.dtype(np.int32)
_ANNOTATIONS = ("name", "sharding_constraint", "reshard")
_PARAMETERS = {"integer_pow": "y", "round": "rounding_method"}


class Reader:
    """Reads the expressions around one product, which is in `scope` and sums over `keys` keys."""

    def __init__(self, scope: Scope, keys: int, rewritten: set[Scope]) -> None:
        self._enclosing, self._keys, self._rewritten = set(scope.lineage()), keys, rewritten
        self._slots: dict[Variable, int] = {}
        self._nodes: dict[tuple[Variable, Index], Node] = {}
        self._depth = 0
        # Where the keys begin in a row that also has sinks. The slice that drops the sinks tells it, and is read before
        # the row's sum is. Another number would split that sum just as exactly, but not into a softmax.
        self._first_key = 0
        self.constraints: list[tuple[NamedSharding, tuple[Digits, ...]]] = []  # On the scores or the weights.

    @property
    def variables(self) -> list[Variable]:
        """The variable in each slot."""
        return list(self._slots)

    def read(self, variable: Variable, index: Index) -> Node:
        variable = self._resolve(variable)
        if (variable, index) not in self._nodes:
            self._depth += 1
            node = self._follow(variable, index) if self._depth < _DEEPEST else None
            self._depth -= 1
            self._nodes[variable, index] = node if node and _is_informative(node) else self._array(variable, index)
        return self._nodes[variable, index]

    def read_operand(self, variable: Variable, index: Index) -> Node:
        """A query, key or value, as it was before it was transposed, repeated or widened."""
        variable = self._resolve(variable)
        best = variable, index
        while (equation := variable.producer) and equation.invars:
            earlier = self._resolve(Variable(variable.scope, equation.invars[0]))
            moved = index if _is_widening(equation) else rearranged(equation, index)
            if moved is None or equation.primitive.name == "pvary":
                break
            variable, index = earlier, moved
            # Going back through a plain reshape gains nothing, and may lose a sharding.
            if (variable.aval.dtype, _order(index)) != (best[0].aval.dtype, _order(best[1])):
                best = variable, index
        return self._array(*best)

    def note_slice(self, index: Index, shape: Sequence[int]) -> None:
        """Learns where the keys begin in a row with sinks, from the index into what a slice is taken of."""
        for axis, size in zip(index, shape, strict=True):
            if has_key(axis.digits) and size <= self._keys + _MOST_SINKS:
                self._first_key = int(axis.start.number or 0) or self._first_key

    def _resolve(self, variable: Variable) -> Variable:
        """Leaves the calls that the reader has entered, so that an argument is the same array in each of them."""
        while variable.scope not in self._enclosing and not isinstance(variable.var, Literal):
            if (outer := variable.scope.outer(variable.var)) is None:
                break
            variable = outer
        return variable

    def slot(self, variable: Variable) -> int:
        return self._slots.setdefault(self._resolve(variable), len(self._slots))

    def _array(self, variable: Variable, index: Index) -> Node:
        detail = (self.slot(variable), tuple(axis.digits for axis in index))
        starts = (axis.start for axis in index)
        return create("array", variable.aval.dtype, *starts, detail=detail, digits=digits_of(index))

    def _follow(self, variable: Variable, index: Index) -> Node | None:
        scope, var = variable
        if isinstance(var, Literal):
            return None if variable.aval.shape else constant(var.val, variable.aval.dtype)
        if (equation := variable.producer) is None:
            return (outer := scope.outer(var)) and self._follow(outer, index)
        if equation.effects or any(has_symbolic_shape(each.aval) for each in equation.invars):
            return None
        if scopes.is_plain_call(equation):
            if scopes.function_name(equation) == "_uniform":
                return self._uniform(variable, equation, index)
            (inner,) = scope.children(equation)
            result = Variable(inner, inner.jaxpr.outvars[equation.outvars.index(var)])
            return None if inner in self._rewritten else self._follow(result, index)

        name, operands = equation.primitive.name, [Variable(scope, each) for each in equation.invars]
        if (moved := rearranged(equation, index)) is not None:
            return self.read(operands[0], moved)
        if name in _ANNOTATIONS:
            return self._annotated(equation, self.read(operands[0], index), index)
        if name in _REDUCTIONS and has_key(digits_of(index)):
            return self._short_reduction(equation, operands[0], index)
        if name in ("reduce_max", "reduce_sum"):
            return self._reduction(equation, operands[0], index)
        if name == "dot_general":
            return self._product(variable, equation, operands, index)
        if name == "gather":
            return selections.read_gather(self, equation, operands[0], operands[1], index)
        if name in ("slice", "dynamic_slice", "split"):
            return selections.read_slice(self, equation, equation.outvars.index(var), operands, index)
        if name in ("concatenate", "stack", "pad"):
            return selections.read_part(self, equation, operands, index)
        if name == "iota":
            return cast(index[equation.params["dimension"]].as_node(), variable.aval.dtype)
        if name == "cumsum" and not equation.params["reverse"] and variable.aval.dtype == _INT32:  # Keras's `arange`.
            is_of_ones = self.read(operands[0], index).number == 1
            return index[equation.params["axis"]].shifted(constant(1, _INT32)).as_node() if is_of_ones else None
        if name in (*LAX_FUNCTIONS, "convert_element_type", "select_n", "exp2"):
            inputs = [self.read(each, broadcast_index(index, each.aval.shape)) for each in operands]
            return _elementwise(equation, variable.aval.dtype, inputs)
        return None

    def _annotated(self, equation: JaxprEqn, node: Node, index: Index) -> Node | None:
        """An array that stays in the program keeps its name and its sharding. The scores hand theirs on."""
        if node.has_product:
            if isinstance(sharding := equation.params.get("sharding"), NamedSharding):
                self.constraints.append((sharding, tuple(axis.digits for axis in index)))
            return node
        arrays = (x for x in expressions.walk(node) if x.operation == "array")
        return None if any(extent(x.digits) == extent(digits_of(index)) for x in arrays) else node

    def _uniform(self, variable: Variable, equation: JaxprEqn, index: Index) -> Node | None:
        key, *bounds = (Variable(variable.scope, each) for each in equation.invars)
        if any(each.aval.shape for each in bounds) or [self.read(each, ()).number for each in bounds] != [0, 1]:
            return None
        of_key = index[: key.aval.ndim]  # Under `vmap`, each example may have a key.
        if not variable.aval.shape[: len(of_key)] == key.aval.shape == tuple(extent(x.digits) for x in of_key):
            return None
        inputs = self._array(variable, index), self._array(key, of_key)
        return create("uniform", variable.aval.dtype, *inputs)

    def _product(self, variable: Variable, equation: JaxprEqn, operands: list[Variable], index: Index) -> Node | None:
        shape = [operands[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0]]
        if not has_key(digits_of(index)) or 0 in shape:
            return None
        if math.prod(shape) == 1:  # An outer product, as of two padding masks.
            factors = map(self.read, operands, operand_indices(equation, index, [()] * len(shape)))
            return apply("mul", variable.aval.dtype, *(cast(x, variable.aval.dtype) for x in factors))
        if len(shape) == 1 and (lookup := selections.read_one_hot_lookup(self, equation, operands, index, shape[0])):
            return cast(lookup, variable.aval.dtype)
        feature = FIRST_FEATURE - self.slot(variable)
        indices = operand_indices(equation, index, spread(feature, shape))
        inputs = (self._array(variable, index), *map(self.read_operand, operands, indices))
        detail = (equation.params["precision"], whole(feature, math.prod(shape)))
        return create("product", variable.aval.dtype, *inputs, detail=detail, digits=digits_of(index))

    def _short_reduction(self, equation: JaxprEqn, operand: Variable, index: Index) -> Node | None:
        """Unrolls a reduction over a few elements, such as `all` over stacked masks, or a distance in an image."""
        (axis, *others), shape = equation.params["axes"] or (0, 0), operand.aval.shape
        if others or not 0 < shape[axis] <= _LONGEST_UNROLLED:
            return None
        indices = ((*index[:axis], AxisIndex((), constant(at, _INT32)), *index[axis:]) for at in range(shape[axis]))
        terms = [self.read(operand, each) for each in indices]
        combine = functools.partial(apply, _REDUCTIONS[equation.primitive.name], operand.aval.dtype)
        return None if any(x.has_product for x in terms) else functools.reduce(combine, terms)

    def _reduction(self, equation: JaxprEqn, operand: Variable, index: Index) -> Node | None:
        """A reduction over the keys of something that depends on a product. The row may also have a few sinks."""
        axes, operation = sorted(equation.params["axes"]), equation.primitive.name.removeprefix("reduce_")
        shape, dtype = [operand.aval.shape[axis] for axis in axes], operand.aval.dtype

        def read_at(reduced: Sequence[AxisIndex]) -> Node:
            kept, given = iter(index), dict(zip(axes, reduced, strict=True))
            joined = tuple(given[at] if at in given else next(kept) for at in range(operand.aval.ndim))
            return self.read(operand, joined)

        size, first = math.prod(shape), self._first_key
        if size == self._keys:
            row, sinks = read_at(list(map(AxisIndex, spread(KEY, shape)))), []
        elif len(axes) == 1 and first + self._keys <= size <= self._keys + _MOST_SINKS:
            row = read_at([AxisIndex(whole(KEY, self._keys), constant(first, _INT32))])
            others = [*range(first), *range(first + self._keys, size)]
            sinks = [read_at([AxisIndex((), constant(at, _INT32))]) for at in others]
        else:
            return None
        if not row.has_product:
            return None
        node = create(f"row_{operation}", dtype, row)
        for sink in sinks:
            node = apply("add" if operation == "sum" else "max", dtype, node, sink)
        return node


def _elementwise(equation: JaxprEqn, dtype: np.dtype, inputs: list[Node]) -> Node | None:
    name = equation.primitive.name
    if not all(jnp.isdtype(x.dtype, ("bool", "integral", "real floating")) for x in inputs):
        return None
    if name == "convert_element_type":
        return cast(inputs[0], dtype)
    if name == "select_n":
        is_choice = inputs[0].dtype == np.bool_ and len(inputs) == 3
        return apply("select", dtype, inputs[0], inputs[2], inputs[1]) if is_choice else None
    if name == "exp2":
        return apply("exp", dtype, apply("mul", dtype, inputs[0], constant(math.log(2), dtype)))
    if equation.params.get("out_dtype") not in (None, inputs[0].dtype):
        return None
    return apply(name, dtype, *inputs, detail=(equation.params[_PARAMETERS[name]],) if name in _PARAMETERS else ())


def _is_informative(node: Node) -> bool:
    """False for arithmetic on floats that are the same for all keys, which the program may as well go on computing."""
    if node.has_key or node.has_product or not node.is_float or not node.inputs or node.operation == "array":
        return True
    return bool(expressions.two_values(node)) or all(x.operation != "array" for x in expressions.walk(node))


def _is_widening(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "convert_element_type":
        return False
    before, after = avals([*equation.invars, *equation.outvars])
    return before.dtype in (jnp.bfloat16, jnp.float16) and after.dtype == np.float32


def _order(index: Index) -> Digits:
    """The order of an array's elements in memory."""
    return merged(digits_of(index))

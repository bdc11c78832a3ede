"""Expressions for one element of an array, in terms of a score's coordinates.

Equal expressions are the same object. So `is` proves that two masks are equal, and layers that are alike share all that
is derived from their expressions. The operations are the elementwise ones of `LAX_FUNCTIONS`, and these:

| Operation | Inputs | Detail | Value |
|---|---|---|---|
| constant | | its bytes | A known number |
| position | | digits | The index that the digits spell |
| array | the start along each axis | slot, digits of each axis | An element of an array that the program computes |
| lookup | an index for each axis | slot, mode, fill value | An entry of a table |
| product | itself as an array, both operands | precision, summed digits | An element of a matrix product |
| uniform | itself as an array, the random key | | A random number between 0 and 1 |
| row_max, row_sum | the operand | | A reduction over the keys |
| cast | the operand | | |
| select | condition, if true, if false | | |
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_attn._integrations.fuse.indices import KEY, Digit, Digits, has_key

_SAME_NAME = """abs acos acosh add asin asinh atan atan2 atanh ceil clamp cos cosh div eq erf erfc exp expm1 floor ge gt
integer_pow is_finite le log log1p logistic lt max min mul ne neg pow rem round rsqrt shift_left shift_right_arithmetic
shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh"""
LAX_FUNCTIONS: dict[str, Callable[..., Array]] = {name: getattr(lax, name) for name in _SAME_NAME.split()} | {
    name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")
}
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}

# What is computed at once if its inputs are constants. With NumPy, because JAX would compile each operation.
_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "exp", "floor", "log", "pow", "sqrt", "square", "tanh")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **dict(eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal),
    **dict(sub=np.subtract, mul=np.multiply, div=np.divide, neg=np.negative, max=np.maximum, min=np.minimum),
    **dict(select=np.where, cast=np.asarray, stop_gradient=np.asarray, integer_pow=np.pow),
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}


@dataclass(frozen=True, eq=False)
class Node:
    operation: str
    inputs: tuple["Node", ...]
    dtype: np.dtype
    detail: Any
    digits: frozenset[Digit]  # What its value depends on.
    has_product: bool

    @property
    def number(self) -> np.generic | None:
        """The value of a constant."""
        return np.frombuffer(self.detail, self.dtype)[0] if self.operation == "constant" else None

    @property
    def slot(self) -> int:
        """The number of the program's array that an "array" or a "lookup" reads."""
        return self.detail[0]

    @property
    def as_array(self) -> "Node":
        """A "product" or a "uniform" as the array that the program computes."""
        return self.inputs[0]

    @property
    def has_key(self) -> bool:
        return has_key(self.digits)

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def is_rounding(self) -> bool:
        """Whether it is a cast between floats that changes ordinary numbers only by a rounding error."""
        return self.operation == "cast" and all(x.is_float and x.dtype.itemsize > 1 for x in (self, *self.inputs))


_nodes: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def create(
    operation: str, dtype: np.dtype, *inputs: Node, detail: Hashable = (), digits: Sequence[Digit] | None = None
) -> Node:
    """Returns the node just as it is described. By default it depends on the digits of its inputs."""
    key = (operation, dtype, inputs, detail)
    if (node := _nodes.get(key)) is None:
        free = frozenset().union(*(x.digits for x in inputs)) if digits is None else frozenset(digits)
        if operation in ("row_max", "row_sum"):
            free = frozenset(digit for digit in free if digit.coordinate != KEY)
        has_product = operation == "product" or any(x.has_product for x in inputs)
        node = _nodes.setdefault(key, Node(operation, inputs, dtype, detail, free, has_product))
    return node


def constant(value: object, dtype: DTypeLike) -> Node:
    with np.errstate(all="ignore"):
        return create("constant", np.dtype(dtype), detail=np.asarray(value).astype(dtype).tobytes())


TRUE, FALSE, ZERO = constant(True, bool), constant(False, bool), constant(0, np.int32)


def position(digits: Digits) -> Node:
    return create("position", np.dtype(np.int32), detail=digits, digits=digits) if digits else ZERO


class TwoValues(NamedTuple):
    """An expression that is one of two constants, like a mask of ones and zeros, or one of 0 and -1e9."""

    condition: Node
    if_true: Node
    if_false: Node


def two_values(node: Node) -> TwoValues | None:
    if node.dtype == np.bool_ and node.operation != "constant":
        return TwoValues(node, TRUE, FALSE)
    is_choice = node.operation == "select" and all(x.operation == "constant" for x in node.inputs[1:])
    return TwoValues(*node.inputs) if is_choice else None


def apply(operation: str, dtype: np.dtype, *inputs: Node, detail: tuple = ()) -> Node:
    """Returns an elementwise operation, simplified. An expression with two possible values becomes one select."""
    first, last = inputs[0], inputs[-1]
    if operation == "cast" and first.dtype == dtype:
        return first
    if operation == "select" and first.operation == "constant":
        return inputs[1] if first is TRUE else last
    if (neutral := {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(operation)) is not None:
        if last.number == neutral:
            return first
        if first.number == neutral and operation in ("add", "mul"):
            return last
    return _tabulate(operation, dtype, inputs, detail) or create(operation, dtype, *inputs, detail=detail)


def cast(node: Node, dtype: DTypeLike) -> Node:
    return apply("cast", np.dtype(dtype), node)


def negation(condition: Node) -> Node:
    if condition.operation == "constant":
        return FALSE if condition is TRUE else TRUE
    return condition.inputs[0] if condition.operation == "not" else create("not", condition.dtype, condition)


def _tabulate(operation: str, dtype: np.dtype, inputs: Sequence[Node], detail: tuple) -> Node | None:
    """Computes the operation for each outcome of the conditions, if its inputs depend on at most two of those."""
    is_float = jnp.issubdtype(dtype, jnp.floating)
    if operation not in _NUMPY_FUNCTIONS or (operation in ("div", "integer_pow") and not is_float):
        return None  # NumPy divides integers differently.
    choices = {x: two_values(x) for x in inputs if x.operation != "constant"}
    conditions = list(dict.fromkeys(choice.condition for choice in choices.values() if choice))
    if not all(choices.values()) or len(conditions) > 2:
        return None

    table: dict[Node, list[tuple[bool, ...]]] = {}
    for outcome in itertools.product((True, False), repeat=len(conditions)):
        known = {x: each[1 if outcome[conditions.index(each.condition)] else 2] for x, each in choices.items() if each}
        with np.errstate(all="ignore"):
            result = _NUMPY_FUNCTIONS[operation](*(known.get(x, x).number for x in inputs), *detail)
        if not is_float and np.asarray(result).dtype.kind not in "biu" and not 0 <= float(result) < 128:
            return None  # XLA saturates a float that the integer type cannot hold, and NumPy does not.
        table.setdefault(constant(result, dtype), []).append(outcome)
    if len(table) != 2:
        return next(iter(table)) if len(table) == 1 else None
    low, high = sorted(table, key=lambda x: float(x.number or 0))
    condition = _condition_for(table[high], conditions)
    return condition if dtype == np.bool_ else create("select", dtype, condition, high, low)


def _condition_for(outcomes: list[tuple[bool, ...]], conditions: list[Node]) -> Node:
    """Returns the expression that is true for just these outcomes of one or two conditions."""

    def literals(outcome: Sequence[bool]) -> list[Node]:
        return [x if holds else negation(x) for x, holds in zip(conditions, outcome, strict=True)]

    boolean = TRUE.dtype
    if len(outcomes) == 3:
        (missing,) = set(itertools.product((True, False), repeat=2)) - set(outcomes)
        return create("or", boolean, *map(negation, literals(missing)))
    shared = [x for x in literals(outcomes[0]) if x in literals(outcomes[-1])]
    if not shared:
        return create("xor", boolean, *literals((outcomes[0][0], not outcomes[0][1])))
    return shared[0] if len(shared) == 1 else create("and", boolean, *shared)


def conjuncts(*conditions: Node) -> tuple[Node, ...]:
    """Splits conditions into the distinct parts that must all hold."""
    parts: list[Node] = []
    for condition in conditions:
        if condition.operation == "and":
            parts += conjuncts(*condition.inputs)
        elif condition.operation == "not" and condition.inputs[0].operation == "or":
            parts += conjuncts(*map(negation, condition.inputs[0].inputs))
        elif condition is not TRUE:
            parts.append(condition)
    return tuple(dict.fromkeys(parts))


def as_less(condition: Node) -> tuple[Node, Node, bool] | None:
    """Returns `a` and `b` for a condition `a < b` or `a <= b`, and whether it is the former. It assumes no NaN."""
    comparison = negation(condition) if condition.operation == "not" else condition
    if comparison.operation not in _OPPOSITES:
        return None
    name = comparison.operation if comparison is condition else _OPPOSITES[comparison.operation]
    a, b = comparison.inputs if name in ("lt", "le") else comparison.inputs[::-1]
    return a, b, name in ("lt", "gt")


def without_rounding(node: Node) -> Node:
    while node.is_rounding:
        node = node.inputs[0]
    return node


def constant_factor(node: Node) -> tuple[Node, float] | None:
    """Returns `x` and `c` if the node is `x * c` for a finite, positive constant."""
    if node.operation in ("mul", "div") and node.is_float:
        for x, factor in (node.inputs, node.inputs[::-1])[: 2 if node.operation == "mul" else 1]:
            if factor.number is not None and 0 < (number := float(factor.number)) < np.inf:
                return x, number if node.operation == "mul" else 1 / number
    return None


def walk(*roots: Node, skipping: Node | None = None) -> Iterator[Node]:
    """Yields each distinct node of the expressions, always in the same order. It takes no path through `skipping`."""
    seen, stack = {skipping}, list(reversed(roots))
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += reversed(node.inputs)
            yield node


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    done = dict(replacements)

    def visit(node: Node) -> Node:
        if node not in done:
            inputs = tuple(map(visit, node.inputs))
            if inputs == node.inputs or node.operation in ("array", "product", "uniform"):
                done[node] = node
            elif node.operation in ("lookup", "row_max", "row_sum"):
                done[node] = create(node.operation, node.dtype, *inputs, detail=node.detail)
            else:
                done[node] = apply(node.operation, node.dtype, *inputs, detail=node.detail)
        return done[node]

    return visit(root)

"""Recognises a softmax in the expression for the weights, however it is spelled, and what is done after it."""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jax_attn._integrations.fuse.expressions import (
    TRUE,
    Node,
    apply,
    as_less,
    cast,
    conjuncts,
    constant,
    constant_factor,
    negation,
    substitute,
    two_values,
    walk,
    without_rounding,
)
from jax_attn._integrations.fuse.indices import NotFusable
from jax_attn._integrations.fuse.products import NO_PRODUCT


class NotNormalised(NotFusable):
    """The weights are exponentials, but nothing divides them."""


class RandomDrop(NamedTuple):
    rate: float
    uniform: Node


@dataclass(frozen=True)
class Softmax:
    """The weights are `softmax(scores, sinks) * factors / divisors` where all `gates` hold, and 0 elsewhere."""

    scores: Node
    sinks: tuple[Node, ...]
    is_shifted: bool  # Whether each row's largest score is subtracted. If not, a row of low scores gives 0 / 0.
    gates: tuple[Node, ...]
    clears_nan: bool  # Whether a row that is -inf throughout gets weights of 0, and not 0 / 0.
    factors: tuple[Node, ...]  # These are the same for all keys, as are the divisors.
    divisors: tuple[Node, ...]
    dropout: RandomDrop | None


@dataclass
class _Fraction:
    above: list[Node] = field(default_factory=list)
    below: list[Node] = field(default_factory=list)
    gates: list[Node] = field(default_factory=list)
    clears_nan: bool = False

    def collect(self, node: Node, is_below: bool = False, is_divided: bool = False) -> "_Fraction":
        """Splits `node` into factors. `is_divided` says that a division by the scores' sum comes after it."""
        node = without_rounding(node) if node.has_product or node.has_key else node
        choice = two_values(node)
        if node.number == 1:
            return self
        if not node.has_product and not node.has_key:
            (self.below if is_below else self.above).append(node)
        elif node.operation in ("mul", "div"):
            is_divided |= any(x.has_product and not x.has_key for x in node.inputs)
            self.collect(node.inputs[0], is_below, is_divided)
            self.collect(node.inputs[1], is_below != (node.operation == "div"), is_divided)
        elif node.operation == "integer_pow" and node.detail == (-1,):
            self.collect(node.inputs[0], not is_below, is_divided)
        elif node.operation == "select" and not is_below and 0 in (node.inputs[1].number, node.inputs[2].number):
            condition, kept, other = node.inputs
            if other.number != 0:
                condition, kept = negation(condition), other
            self.gates += conjuncts(condition)
            is_random = any(x.operation == "uniform" for x in walk(condition))
            self.clears_nan |= not (choice or is_divided or is_random) and condition.has_key
            self.collect(kept, is_below, is_divided)
        else:
            (self.below if is_below else self.above).append(node)
        return self


class _Exponential(NamedTuple):
    """`exp(base - sum(shifts))`, where the shifts come from the scores, and are the same for all keys."""

    base: Node
    shifts: tuple[Node, ...]


@functools.lru_cache(256)
def match(weights: Node) -> Softmax:
    fraction = _Fraction().collect(weights)
    exponential = _take_exponential(fraction)
    logarithms = [shift for shift in exponential.shifts if shift.operation == "log"]  # As in `exp(log_softmax(x))`.
    shifts = tuple(shift for shift in exponential.shifts if shift not in logarithms)
    sums = [x for x in fraction.below if x.has_product or x.has_key] + [x.inputs[0] for x in logarithms]
    if not exponential.base.has_product:
        raise NotFusable(NO_PRODUCT)
    if not sums:
        raise NotNormalised("the exponentials are not divided by their sum over the keys")

    total, guards = _without_floor(sums[0])
    rows = [x for x in _summands(total) if x.operation == "row_sum"]
    if len(sums) > 1 or len(rows) != 1:
        if any(x.has_key for x in sums):
            raise NotFusable("the softmax and the second product do not run over the same axes")
        raise NotFusable("the weights are divided by something other than the sum of the exponentials over the keys")
    summed = _Fraction().collect(rows[0].inputs[0])
    scores = exponential.base
    if _take_exponential(summed) != (scores, shifts) or summed.above or summed.below:
        raise NotFusable("the sum that divides the weights is not that of their own exponentials")
    if not set(summed.gates) <= set(fraction.gates):
        raise NotFusable("the softmax's sum leaves out keys that have weight")
    if shifts and not any(_is_row_max(shift, scores) for shift in shifts):
        raise NotFusable("the exponentials are shifted by something other than the largest score of their row")

    extras = [x for x in _summands(total) if x not in rows]
    guards += [x for x in extras if shifts and x.number is not None]
    if guards and (summed.gates or len(shifts) != 1 or not _is_harmless(guards, shifts[0], scores)):
        raise NotFusable("an epsilon in the softmax's sum may change the weights")
    # With a shift of 0 in place of -inf, the guard turns an empty row's 0 / 0 into 0.
    clears_nan = fraction.clears_nan or (bool(guards) and any(x.operation == "is_finite" for x in walk(*shifts)))
    for gate in summed.gates:
        scores = apply("select", scores.dtype, gate, scores, constant(-np.inf, scores.dtype))
    gates, dropout = _take_dropout(fraction.gates, summed.gates)
    divisors = tuple(x for x in fraction.below if x not in sums)
    if any(x.has_product for x in gates):
        raise NotFusable("a mask after the softmax depends on the scores")
    sinks = tuple(_sink(term, shifts) for term in extras if term not in guards)
    return Softmax(scores, sinks, bool(shifts), gates, clears_nan, tuple(fraction.above), divisors, dropout)


def _without_floor(total: Node) -> tuple[Node, list[Node]]:
    """Splits `maximum(total, epsilon)`."""
    floors = [x for x in total.inputs if x.number is not None] if total.operation == "max" else []
    return (next(x for x in total.inputs if x not in floors), floors) if floors else (total, [])


def _is_harmless(epsilons: list[Node], shift: Node, scores: Node) -> bool:
    """Whether they are lost in the sum's rounding. That is so if the sum is at least 1, as with exactly this shift."""
    while (shift := without_rounding(shift)).operation != "row_max":
        is_initial_value = shift.operation == "max" and any(x.number == -np.inf for x in shift.inputs)
        if is_initial_value or shift.operation == "stop_gradient":
            shift = next(x for x in shift.inputs if x.has_product)
        elif shift.operation == "select" and shift.inputs[0] is apply("is_finite", TRUE.dtype, shift.inputs[1]):
            shift = shift.inputs[1]
        else:
            return False
    is_exact = without_rounding(shift.inputs[0]) is without_rounding(scores)
    return is_exact and all(0 <= float(x.number or 0) <= np.finfo(np.float32).eps for x in epsilons)


def _take_exponential(fraction: _Fraction) -> _Exponential:
    """Removes the one factor that differs between keys, which must be an exponential."""
    varying = [x for x in fraction.above if x.has_key or x.has_product]
    others = [x for x in varying if x.operation != "exp"]
    if any(x.has_product for x in others):
        name = next(x.operation for x in others if x.has_product)
        raise NotFusable(f"the weights pass through `{name}` after the softmax")
    if len(varying) != 1 or others:
        if len(others) < len(varying):
            raise NotFusable("the weights are multiplied by an array that differs between keys")
        raise NotFusable("the weights pass through an operation after the softmax that cannot be followed")
    fraction.above.remove(varying[0])
    return _split_shifts(varying[0].inputs[0])


def _split_shifts(node: Node) -> _Exponential:
    def is_shift(x: Node) -> bool:
        return x.has_product and not x.has_key

    if node.operation == "sub" and is_shift(node.inputs[1]):
        base, shifts = _split_shifts(node.inputs[0])
        return _Exponential(base, (*shifts, *_summands(node.inputs[1])))
    if node.operation == "neg" and is_shift(node):
        return _Exponential(constant(0, node.dtype), tuple(_summands(node.inputs[0])))
    if node.is_rounding and (inner := _split_shifts(node.inputs[0])).shifts:
        return _Exponential(cast(inner.base, node.dtype), inner.shifts)
    if (scaled := constant_factor(node)) and (inner := _split_shifts(scaled[0])).shifts:
        factor = constant(scaled[1], node.dtype)
        terms = [apply("mul", node.dtype, cast(x, node.dtype), factor) for x in (inner.base, *inner.shifts)]
        return _Exponential(terms[0], tuple(terms[1:]))
    return _Exponential(node, ())


def without_early_shift(scores: Node) -> Node:
    """Drops a `- max(x)` that only masks, sums and positive factors follow. It then shifts all visible scores alike."""
    node = scores
    while len(inner := [x for x in node.inputs if x.has_product]) == 1:
        is_mask = node.operation == "select" and any(x.number is not None for x in node.inputs[1:])
        if not (is_mask or node.is_rounding or constant_factor(node) or node.operation == "add"):
            return scores
        (node,) = inner
    if node.operation != "sub" or node.inputs[1].has_key or not _is_row_max(node.inputs[1], node.inputs[0]):
        return scores
    # Where `x` has a fill of its own, the shift may lift that above a later one.
    steps = (x.operation for x in walk(node.inputs[0]) if x.has_product)
    is_unmasked = all(step in ("product", "mul", "div", "tanh", "cast") for step in steps)
    return substitute(scores, {node: node.inputs[0]}) if is_unmasked else scores


def _summands(node: Node) -> list[Node]:
    node = without_rounding(node)
    if node.operation == "abs" and _summands(node.inputs[0])[0].operation == "row_sum":  # `logsumexp` has this.
        return terms if len(terms := _summands(node.inputs[0])) == 1 else [node]
    return [term for x in node.inputs for term in _summands(x)] if node.operation == "add" else [node]


def _unscaled(node: Node) -> Node:
    while scaled := constant_factor(node := without_rounding(node)):
        node = scaled[0]
    return node


def _is_row_max(shift: Node, scores: Node) -> bool:
    """Whether it is the row's largest score, give or take a guard against infinities and a comparison with sinks."""
    shift = _unscaled(shift)
    if shift.operation == "row_max":
        return _unscaled(_split_shifts(shift.inputs[0]).base) is _unscaled(scores)
    if shift.operation == "select" and shift.inputs[0].operation == "is_finite":
        return _is_row_max(shift.inputs[1], scores)
    return shift.operation in ("max", "stop_gradient") and any(_is_row_max(x, scores) for x in shift.inputs)


def _sink(term: Node, shifts: tuple[Node, ...]) -> Node:
    """The logit that a further term of the softmax's sum stands for."""
    if term.operation == "exp":
        sink = _split_shifts(term.inputs[0])
        if sink.shifts == shifts and not sink.base.has_product:
            return sink.base
    if not shifts and term.number is not None and float(term.number) > 0:
        return constant(math.log(float(term.number)), np.float32)
    raise NotFusable("something other than a sink is added to the softmax's sum")


def _take_dropout(gates: list[Node], in_the_sum: list[Node]) -> tuple[tuple[Node, ...], RandomDrop | None]:
    """Returns the other gates, and the one that compares a random number with a constant after the softmax."""
    for gate in (x for x in gates if x not in in_the_sum):
        if not gate.has_key or not (less := as_less(gate)):
            continue
        low, high, _ = less
        for uniform, limit in ((low, high), (high, low)):
            if uniform.operation == "uniform":
                if limit.number is None or not 0 < float(limit.number) < 1:
                    raise NotFusable("its dropout rate is not a known number between 0 and 1")
                rate = 1 - float(limit.number) if uniform is low else float(limit.number)
                return conjuncts(*(x for x in gates if x is not gate)), RandomDrop(rate, uniform)
    return conjuncts(*gates), None

"""Takes the masks out of the expression for the scores, and finds the part of the rest that kernels have built in."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_attn._integrations.fuse.expressions import (
    TRUE,
    Node,
    apply,
    cast,
    conjuncts,
    constant,
    constant_factor,
    negation,
    substitute,
    walk,
    without_rounding,
)
from jax_attn._problem.operands import accumulation_dtype

# A fill this low is taken to be far below any product, and far larger in size than any positive bias. A float32 score
# of that size would be off by up to 4, so that its softmax would be noise.
FAR_BELOW_SCORES = -1e8
# A fill this low is worth treating as a mask. Each row is checked at run time for whether it really hid its keys.
LOW = -1e3


class HiddenKeys(NamedTuple):
    """A mask, as the model applies it."""

    visible: Node
    fill: float  # The score of a hidden key, or what is added to it, in the units of the softmax's input.
    is_exact: bool  # Whether a hidden key's score is the fill itself, unless a later mask replaces it.


@dataclass(frozen=True)
class MaskedScores:
    """Where all masks are `visible`, the scores are `core + sum(biases)`, up to rounding."""

    core: Node
    biases: tuple[Node, ...]
    masks: tuple[HiddenKeys, ...]  # The last to be applied comes first.
    rounds_biased_scores: bool  # Whether a score is rounded to 16 bits after a bias is added.

    @property
    def conditions(self) -> tuple[Node, ...]:
        return conjuncts(*(mask.visible for mask in self.masks))

    @functools.cached_property
    def built_in(self) -> "BuiltIn | None":
        """The core as a scale and a soft cap, if it is no more than that."""
        return _as_built_in(self.core, lambda _: False)


def split_masks(scores: Node, highest_added: float) -> MaskedScores:
    """Peels selects, sums, constant factors and casts off the scores, from the last operation to the first.

    A fill counts as a mask up to `LOW`; or up to `highest_added`, if a score or a bias may raise it.
    """
    wide = accumulation_dtype(scores.dtype)
    masks: list[HiddenKeys] = []
    biases: list[Node] = []
    later: list[Node] = []  # The casts and constant factors that have been peeled off.
    factor, is_added_to, is_narrow, rounds_biased_scores = 1.0, False, False, False

    def final(fill: Node) -> float:
        """The constant after those operations, which may make it overflow."""
        for each in reversed(later):
            fill = apply(each.operation, each.dtype, *(fill if x.has_product else x for x in each.inputs))
        return float(fill.number or 0)

    def scaled(x: Node, by: float) -> Node:
        return x if by == 1 else apply("mul", wide, cast(x, wide), constant(by, wide))

    while sum(x.has_product for x in scores.inputs) == 1:
        inner = next(x for x in scores.inputs if x.has_product)
        is_narrow |= scores.dtype.itemsize < 4
        if (multiple := constant_factor(scores)) or scores.is_rounding:
            factor *= multiple[1] if multiple else 1
            later.append(scores)
        elif scores.operation == "add" or (scores.operation == "sub" and inner is scores.inputs[0]):
            other = scores.inputs[inner is scores.inputs[0]]
            other = apply("neg", other.dtype, other) if scores.operation == "sub" else other
            for term in _summands(other, final, highest_added):
                if isinstance(term, HiddenKeys):
                    masks.append(term)
                else:
                    biases.append(scaled(term, factor))
                    rounds_biased_scores |= is_narrow
            is_added_to = True
        elif choice := _fill_of(scores):
            mask = HiddenKeys(choice.visible, final(choice.fill), not is_added_to and scores.operation == "select")
            if not mask.fill <= (LOW if mask.is_exact else highest_added):
                break
            masks.append(mask)
        else:
            break
        scores = inner

    # Some models also multiply the scores by their mask, which changes nothing where it is true.
    conditions = (x for mask in masks for x in (mask.visible, *conjuncts(mask.visible)))
    core = substitute(scaled(scores, factor), dict.fromkeys(conditions, TRUE))
    return MaskedScores(core, tuple(biases), tuple(masks), rounds_biased_scores)


class _Filled(NamedTuple):
    visible: Node
    kept: Node
    fill: Node


def _fill_of(node: Node) -> _Filled | None:
    """Matches `where(visible, kept, fill)` with a constant fill. `maximum(kept, fill)` is one that hides no key."""
    if node.operation not in ("select", "max") or (node.operation == "select" and node.inputs[0].has_product):
        return None
    condition = node.inputs[0] if node.operation == "select" else None
    first, last = node.inputs[-2:]
    if last.number is not None:
        return _Filled(condition or TRUE, first, last)
    return None if first.number is None else _Filled(negation(condition) if condition else TRUE, last, first)


def _summands(bias: Node, final: Callable[[Node], float], highest: float) -> list[Node | HiddenKeys]:
    """Splits the additive masks off what is added to the scores. Other sums stay whole, as their terms may cancel."""
    inner = without_rounding(bias)

    def rounded(fill: Node) -> float:
        return final(cast(fill, bias.dtype))

    if inner.operation == "add":
        terms = [term for x in inner.inputs for term in _summands(x, rounded, highest)]
        if any(isinstance(term, HiddenKeys) for term in terms):
            return terms
    if inner.operation == "select" and (choice := _fill_of(inner)) and rounded(choice.fill) <= highest:
        return [
            HiddenKeys(choice.visible, rounded(choice.fill), is_exact=False),
            *_summands(choice.kept, rounded, highest),
        ]
    return [] if bias.number == 0 else [bias]


class BuiltIn(NamedTuple):
    """`node` is `cap * tanh(scale * traced_scale * product / cap) + bias`, without the parts that are None."""

    node: Node
    scale: float = 1.0
    traced_scale: Node | None = None
    cap: float | None = None
    bias: Node | None = None


def built_in_part(scores: Node, is_array: Callable[[Node], bool]) -> BuiltIn:
    """The last step through which all of the scores' dependence on the product passes, and that options can compute."""
    while (found := _as_built_in(scores, is_array)) is None:
        below = (x for x in walk(*scores.inputs) if x.has_product)
        scores = next(x for x in below if all(each.operation != "product" for each in walk(scores, skipping=x)))
    return found


def _as_built_in(node: Node, is_array: Callable[[Node], bool]) -> BuiltIn | None:
    if node.operation == "product":
        return BuiltIn(node)
    inner, others = [x for x in node.inputs if x.has_product], [x for x in node.inputs if not x.has_product]
    if len(inner) != 1 or (found := _as_built_in(inner[0], is_array)) is None:
        return None
    found = found._replace(node=node)
    if node.is_rounding:
        return found
    if found.bias:
        return None
    if node.operation == "add" and is_array(others[0]):
        return found._replace(bias=others[0])
    if scaled := constant_factor(node):
        return found._replace(scale=found.scale * scaled[1], cap=found.cap and found.cap * scaled[1])
    if found.cap:
        return None
    if node.operation == "tanh":
        return found._replace(cap=1.0)
    is_scaling = node.operation == "mul" or (node.operation == "div" and inner[0] is node.inputs[0])
    if is_scaling and not others[0].digits:
        wide = accumulation_dtype(node.dtype)
        scale = apply(node.operation, wide, found.traced_scale or constant(1, wide), cast(others[0], wide))
        return found._replace(traced_scale=scale)
    return None


def total(terms: list[Node], dtype: np.dtype) -> Node:
    """The sum in `dtype`. A single term keeps its own dtype."""
    result = terms[0]
    for term in terms[1:]:
        result = apply("add", dtype, cast(result, dtype), cast(term, dtype))
    return result

"""Picks the product of the queries and the keys out of the expression for the scores."""

from typing import NamedTuple

from jax_attn._integrations.fuse.expressions import Node, cast, substitute, walk, without_rounding
from jax_attn._integrations.fuse.indices import Digits, NotFusable, extent

NO_PRODUCT = "the scores do not come from a matrix product of queries and keys by elementwise operations"


class QueryKeyProduct(NamedTuple):
    node: Node
    query: Node
    key: Node

    @property
    def precision(self) -> object:
        return self.node.detail[0]

    @property
    def features(self) -> Digits:
        return self.node.detail[1]


def take_products(scores: Node, value: Node) -> tuple[tuple[QueryKeyProduct, ...], Node]:
    """Returns the products that the kernels compute as one, and the scores with the first in place of their sum.

    There are several where a model adds them up, as MLA does with its rotary part. Any other product, such as one that
    gives a bias, is left for the program to compute.
    """
    candidates = {
        x: QueryKeyProduct(x, *sorted(x.inputs[1:], key=lambda operand: operand.has_key))
        for x in walk(scores)
        if x.operation == "product" and x.inputs[1].has_key != x.inputs[2].has_key
    }
    if not candidates:
        raise NotFusable(NO_PRODUCT)
    # The one with the most elements, and of those the one whose keys serve the most queries.
    taken = [max(candidates.values(), key=lambda x: (extent(x.node.digits), -extent(_rows(x.key))))]
    # Keys that differ between queries, as those of a pair bias do, would leave nothing for the kernels to share.
    own_axes = {digit.coordinate for digit in _rows(taken[0].key) + _rows(value)}
    alike = {node: x for node, x in candidates.items() if all(digit.coordinate in own_axes for digit in _rows(x.key))}
    while found := _next_summand(scores, taken[0], alike):
        total, summand = found
        taken.append(summand)
        scores = substitute(scores, {total: cast(taken[0].node, total.dtype)})
    return tuple(taken), scores


def _next_summand(
    scores: Node, first: QueryKeyProduct, candidates: dict[Node, QueryKeyProduct]
) -> tuple[Node, QueryKeyProduct] | None:
    """Finds `first + other`, where the scores depend on either of the two only through that sum."""
    for total in walk(scores):
        terms = set(map(without_rounding, total.inputs)) if total.operation == "add" else set()
        if len(terms) != 2 or first.node not in terms or not terms <= candidates.keys():
            continue
        if terms.isdisjoint(walk(scores, skipping=total)):
            (other,) = terms - {first.node}
            return total, candidates[other]
    return None


def _rows(operand: Node) -> Digits:
    """The digits of an operand that are neither the key's nor a feature's."""
    return tuple(digit for digit in operand.digits if digit.coordinate >= 0)

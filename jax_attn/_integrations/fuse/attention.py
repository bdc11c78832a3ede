"""Describes one hand-written attention as a value, from the expression for its weights. Alike layers get equal ones."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_attn._integrations.fuse import options, scores, softmax
from jax_attn._integrations.fuse.axes import CallAxes, choose_axes
from jax_attn._integrations.fuse.expressions import Node, conjuncts, substitute, walk
from jax_attn._integrations.fuse.indices import Digits, NotFusable
from jax_attn._integrations.fuse.products import QueryKeyProduct, take_products
from jax_attn._integrations.fuse.scores import FAR_BELOW_SCORES, MaskedScores
from jax_attn._integrations.fuse.softmax import Softmax

_CHANGED_BY_ROW = "the scores are changed by a sum or a maximum over their row, before the softmax"


@dataclass(frozen=True)
class SecondProduct:
    """The product of the weights and the values, as the program has it."""

    weights: Node
    value: Node
    key: Digits  # What it sums over.
    weights_dtype: np.dtype
    precision: object
    output_axes: tuple[Digits, ...]
    output_dtype: np.dtype
    constraints: tuple[tuple[NamedSharding, tuple[Digits, ...]], ...]  # On the scores and weights, with their axes.


@dataclass(frozen=True)
class Attention:
    source: SecondProduct
    products: tuple[QueryKeyProduct, ...]  # In the scores' expression, the first stands for the sum of all.
    softmax: Softmax  # Its gates are only those that are the same for all keys.
    masked: MaskedScores
    zeroes_hidden_keys: bool  # Whether the weights of all hidden keys are set to 0 after the softmax.
    axes: CallAxes

    @property
    def dtype(self) -> np.dtype:
        """What the kernels compute in. It is no narrower than any operand of the two products."""
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(self.source.weights_dtype, *(x.dtype for x in self.inputs))

    @property
    def inputs(self) -> tuple[Node, ...]:
        """The queries, keys and values."""
        return (*(x for each in self.products for x in (each.query, each.key)), self.source.value)

    @property
    def expressions(self) -> tuple[Node, ...]:
        """What the masks, biases and other changes read beside the product. These are computed from the slots."""
        scores, rows = self.softmax.scores, _row_expressions(self.softmax)
        return (*(x for parent in _above_product(scores) for x in parent.inputs if not x.has_product), *rows)

    @property
    def replaced_slots(self) -> list[int]:
        """The arrays that nothing else may need: the product, and dropout's random numbers."""
        random = [self.softmax.dropout.uniform] if self.softmax.dropout else []
        return [x.as_array.slot for x in [each.node for each in self.products] + random]

    @property
    def has_ordinary_scores(self) -> bool:
        """Whether the visible scores are only scaled or capped, and so are never as low as `FAR_BELOW_SCORES`."""
        return not self.masked.biases and self.masked.built_in is not None

    @property
    def may_have_empty_rows(self) -> bool:
        return not (self.has_ordinary_scores and options.every_query_sees_a_key(self.masked.conditions, self.axes))

    @property
    def highest_fill(self) -> float:
        return max((mask.fill for mask in self.masked.masks), default=-np.inf)

    @property
    def is_uniform_when_empty(self) -> bool:
        """Whether all keys have the same score in a row that is masked whole, and no other row comes near it."""
        is_one_fill = all(mask.is_exact and mask.fill == self.highest_fill for mask in self.masked.masks)
        return is_one_fill and self.has_ordinary_scores and -np.inf < self.highest_fill <= FAR_BELOW_SCORES

    @property
    def needs_no_correction(self) -> bool:
        """Whether no hidden key can have weight, and the kernels round no score very differently from the model."""
        if self.highest_fill == -np.inf:
            return not self.masked.rounds_biased_scores
        return self.highest_fill <= FAR_BELOW_SCORES and not self.may_have_empty_rows

    @property
    def needs_no_second_call(self) -> bool:
        is_mean_known = self.zeroes_hidden_keys or not self.softmax.dropout
        return self.needs_no_correction or (self.is_uniform_when_empty and is_mean_known)


def _above_product(node: Node) -> list[Node]:
    """The nodes that are computed from the product."""
    return [x for x in walk(node) if x.has_product and x.operation != "product"]


def _row_expressions(weights: Softmax) -> tuple[Node, ...]:
    return (*weights.sinks, *weights.gates, *weights.factors, *weights.divisors)


@functools.lru_cache(256)
def describe(source: SecondProduct) -> Attention:
    """Raises `NotFusable` unless the product can be proved to be attention."""
    weights = softmax.match(source.weights)
    products, expression = take_products(weights.scores, source.value)
    operands = (source.value, *(x for each in products for x in each))
    if not all(x.is_float and x.dtype.itemsize > 1 for x in operands):
        raise NotFusable("the queries, keys and values are not all floats of 16 bits or more")

    # Any other product is an ordinary array to the kernels. So are random numbers that are not dropout's.
    stand_ins = {x: x.as_array for x in walk(source.weights) if x.operation in ("product", "uniform")}
    del stand_ins[products[0].node]

    def plain(nodes: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(substitute(x, stand_ins) for x in nodes)

    (expression,), gates = plain([expression]), conjuncts(*plain(weights.gates))
    unshifted = softmax.without_early_shift(expression)
    is_shifted_early, expression = unshifted is not expression, unshifted
    if any(x.operation in ("row_max", "row_sum") for x in walk(expression)):
        raise NotFusable(_CHANGED_BY_ROW)
    weights = replace(
        weights,
        scores=expression,
        gates=tuple(x for x in gates if not x.has_key),
        sinks=plain(weights.sinks),
        factors=plain(weights.factors),
        divisors=plain(weights.divisors),
    )

    digits = (*source.key, *itertools.chain(*source.output_axes, *(each.features for each in products)))
    uniform = weights.dropout.uniform if weights.dropout else None
    axes = choose_axes(digits, products, source.value, expression, _row_expressions(weights), uniform)
    masked = _split_masks(expression, axes)
    attention = Attention(source, products, weights, masked, _zeroes_hidden_keys(masked, gates), axes)
    # Only a softmax over the visible keys alone is unchanged by a shift. Beside a fill or a sink, that matters.
    is_plain = weights.is_shifted and not weights.sinks and attention.has_ordinary_scores
    if is_shifted_early and not (attention.needs_no_second_call and is_plain):
        raise NotFusable(_CHANGED_BY_ROW)
    return attention


def _split_masks(expression: Node, axes: CallAxes) -> MaskedScores:
    """A fill such as -1e4 that is added to the scores counts as a mask only if it lets the kernels skip tiles, and if
    `low_rows` can cheaply find how far the scores and biases may raise it."""
    masked = scores.split_masks(expression, scores.LOW)
    is_bounded = masked.built_in and all(axes.is_dense(x) or not axes.mixes_tokens(x) for x in masked.biases)
    if is_bounded and any(map(axes.mixes_tokens, masked.conditions)):
        return masked
    return scores.split_masks(expression, FAR_BELOW_SCORES)


def _zeroes_hidden_keys(masked: MaskedScores, gates: tuple[Node, ...]) -> bool:
    """Whether the masks after the softmax make a difference. They must be those before it, or be of no effect."""
    without_weight: set[Node] = set()
    for mask in masked.masks:
        if mask.fill > -np.inf:  # It may replace the -inf of an earlier mask.
            break
        without_weight |= set(conjuncts(mask.visible))
    after = {x for x in gates if x.has_key}
    if after <= without_weight:
        return False
    if not after <= set(masked.conditions) <= without_weight | set(gates):
        raise NotFusable("a mask is applied after the softmax, and it is not the one that hides keys before it")
    return True

"""Describes one hand-written attention as a value, from the expression for its weights. Alike layers get equal ones."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_attn._api import checks
from jax_attn._integrations.fuse import options, scores, softmax
from jax_attn._integrations.fuse.axes import CallAxes, array_digits, choose_axes
from jax_attn._integrations.fuse.expressions import Node, conjuncts, substitute, walk
from jax_attn._integrations.fuse.indices import Digits, NotFusable, extent
from jax_attn._integrations.fuse.scores import FAR_BELOW_SCORES, MaskedScores
from jax_attn._integrations.fuse.softmax import Softmax


@dataclass(frozen=True)
class SecondProduct:
    """The product of the weights and the values, as the program has it."""

    weights: Node
    value: Node
    weights_dtype: np.dtype
    precision: object
    output_axes: tuple[Digits, ...]
    output_dtype: np.dtype
    constraints: tuple[tuple[NamedSharding, tuple[Digits, ...]], ...]  # On the scores and weights, with their axes.


@dataclass(frozen=True)
class Attention:
    source: SecondProduct
    product: Node  # Of the queries and the keys.
    query: Node
    key: Node
    softmax: Softmax  # Its gates are only those that are the same for all keys.
    masked: MaskedScores
    zeroes_hidden_keys: bool  # Whether the weights of all hidden keys are set to 0 after the softmax.
    axes: CallAxes

    @property
    def dtype(self) -> np.dtype:
        """What the kernels compute in. It is no narrower than any operand of the two products."""
        dtypes = (self.query.dtype, self.key.dtype, self.source.value.dtype, self.source.weights_dtype)
        return checks.common_dtype(*(jax.ShapeDtypeStruct((), each) for each in dtypes))  # type: ignore[arg-type]

    @property
    def expressions(self) -> tuple[Node, ...]:
        """All but the query, key, value and random key that the replacement computes. The product is left out."""
        scores, rows = self.softmax.scores, _row_expressions(self.softmax)
        return (*(x for parent in _above_product(scores) for x in parent.inputs if not x.has_product), *rows)

    @property
    def replaced_slots(self) -> list[int]:
        """The arrays that nothing else may need: the product, and dropout's random numbers."""
        dropout = self.softmax.dropout
        return [x.inputs[0].detail[0] for x in (self.product, *([dropout.uniform] if dropout else []))]

    @functools.cached_property
    def has_ordinary_scores(self) -> bool:
        """Whether the visible scores are only scaled or capped, and so are never as low as `FAR_BELOW_SCORES`."""
        core = self.masked.core
        return not self.masked.biases and scores.built_in_part(core, lambda _: False).node is core

    @property
    def may_have_empty_rows(self) -> bool:
        return not (self.has_ordinary_scores and options.every_query_sees_a_key(self.masked.conditions, self.axes))

    @property
    def highest_fill(self) -> float:
        return max((mask.fill for mask in self.masked.masks), default=-np.inf)

    @property
    def hides_for_certain(self) -> bool:
        """Whether a hidden key has weight only in a row without any visible key."""
        return self.highest_fill == -np.inf or (self.has_ordinary_scores and self.highest_fill <= FAR_BELOW_SCORES)


def _above_product(node: Node) -> list[Node]:
    """The nodes that are computed from the product."""
    return [x for x in walk(node) if x.has_product and x.operation != "product"]


def _row_expressions(weights: Softmax) -> tuple[Node, ...]:
    return (*weights.sinks, *weights.gates, *weights.factors, *weights.divisors)


@functools.lru_cache(256)
def describe(source: SecondProduct) -> Attention:
    """Raises `NotFusable` unless the product can be proved to be attention."""
    weights = softmax.match(source.weights)
    product, query, key = _first_product(weights.scores)
    # Any other product is an ordinary array to the kernels, such as a bias. So are random numbers in a mask.
    stand_ins = {x: x.inputs[0] for x in walk(source.weights) if x.operation in ("product", "uniform")}
    del stand_ins[product]

    def plain(*nodes: Node) -> tuple[Node, ...]:
        return tuple(substitute(x, stand_ins) for x in nodes)

    (expression,), gates = plain(weights.scores), conjuncts(*plain(*weights.gates))
    if any(x.operation in ("row_max", "row_sum") for x in walk(expression)):
        raise NotFusable("the scores are changed by a sum or a maximum over their row, before the softmax")
    weights = replace(
        weights,
        scores=expression,
        gates=tuple(x for x in gates if not x.has_key),
        **{name: plain(*getattr(weights, name)) for name in ("sinks", "factors", "divisors")},  # type: ignore[arg-type]
    )
    masked = scores.split_masks(expression)
    uniform = weights.dropout and weights.dropout.uniform
    output = tuple(digit for axis in source.output_axes for digit in axis)
    others = (*_row_expressions(weights), *([uniform] if uniform else []))
    axes = choose_axes((query, key, source.value), output, expression, others, uniform or None)
    attention = Attention(source, product, query, key, weights, masked, _zeroes_hidden_keys(masked, gates), axes)
    if not all(
        jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1 for x in (query, key, source.value, product)
    ):
        raise NotFusable("the queries, keys and values are not all floats of 16 bits or more")
    return attention


def _first_product(expression: Node) -> tuple[Node, Node, Node]:
    """Returns the product of queries and keys, and those two. Of several, it is the one that saves the most."""
    candidates = [
        (x, *sorted(x.inputs[1:], key=lambda operand: operand.has_key))
        for x in walk(expression)
        if x.operation == "product" and x.inputs[1].has_key != x.inputs[2].has_key
    ]
    if not candidates:
        raise NotFusable("the scores do not come from a matrix product of queries and keys by elementwise operations")
    return max(candidates, key=lambda each: (extent(each[0].digits), -extent(array_digits(each[2]))))  # type: ignore[return-value]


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

"""Turns masks and scores into arguments of `dot_product_attention`: built-in options if possible, or else mods."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._integrations.fuse import scores
from jax_attn._integrations.fuse.axes import BATCH_AXIS, KEY_AXIS, QUERY_AXIS, CallAxes
from jax_attn._integrations.fuse.evaluation import Evaluator
from jax_attn._integrations.fuse.expressions import TRUE, Node, apply, as_less, cast, negation
from jax_attn._integrations.fuse.indices import extent, merged
from jax_attn._problem.operands import accumulation_dtype

Keywords = dict[str, Any]  # For `dot_product_attention`.

_LARGEST_EXACT = 2**22  # Even in float32, sums of a few such integers are neither rounded nor wrapped.


class Band(NamedTuple):
    """The keys with `lowest <= key - query <= highest`."""

    lowest: float = -math.inf
    highest: float = math.inf


def score_options(expression: Node, evaluator: Evaluator, rounds: bool = False) -> Keywords:
    """The options that give these scores. Casts to 16 bits may be skipped, unless `rounds` says to keep the last."""
    found = scores.built_in_part(
        expression, lambda bias: evaluator.is_dense(bias) or not evaluator.axes.mixes_tokens(bias)
    )
    options: Keywords = {"scale": scale_of(found, evaluator)}
    if found.cap:
        options["logits_soft_cap"] = found.cap
    if found.bias:
        options["bias"] = evaluator.array(found.bias)
    if found.node is not expression or rounds:
        options["score_mod"] = mod = evaluator.function(expression, found.node)
        if found.bias and not _only_adds(expression, found.node):
            # A bias of -inf would hide its key before the function could change the score. So it travels as +inf.
            options["bias"] = jnp.where(options["bias"] == -jnp.inf, jnp.inf, options["bias"])
            options["score_mod"] = lambda score, *index: mod(jnp.where(score == jnp.inf, -jnp.inf, score), *index)
    return options


def scale_of(found: scores.BuiltIn, evaluator: Evaluator) -> Array | float:
    return found.scale * evaluator.array(found.traced_scale).reshape(()) if found.traced_scale else found.scale


def _only_adds(node: Node, score: Node) -> bool:
    while node is not score and (node.is_rounding or node.operation == "add"):
        node = next(x for x in node.inputs if x.has_product)
    return node is score


def unmasked_scores(masked: scores.MaskedScores, evaluator: Evaluator) -> Node:
    """The scores of the visible keys, with the biases in the order that suits `score_options`."""
    wide = accumulation_dtype(masked.core.dtype)
    arrays, functions = _as_one_array(masked.biases, evaluator)
    result = masked.core
    for bias in ([scores.total(arrays, wide)] if arrays else []) + functions:
        result = apply("add", wide, cast(result, wide), cast(bias, wide))
    return result


def _as_one_array(terms: Sequence[Node], evaluator: Evaluator) -> tuple[list[Node], list[Node]]:
    """Returns the terms that can be combined into one array without taking more memory, and the others."""
    axes = evaluator.axes
    leading = [x for x in terms if evaluator.is_dense(x)] or [
        x for x in terms if x.has_key and not axes.mixes_tokens(x)
    ]
    spanned = set().union(*map(axes.varies_along, leading))
    arrays = [x for x in terms if x in leading or (leading and axes.varies_along(x) <= spanned)]
    return arrays, [x for x in terms if x not in arrays]


def mask_options(conditions: Sequence[Node], evaluator: Evaluator) -> Keywords:
    """The options that hide a key unless all of the conditions hold."""
    axes, options = evaluator.axes, Keywords()
    band, rest = _split_band(conditions, axes)
    if band.highest == 0:
        options["is_causal"] = True
    if band.lowest > -math.inf or 0 < band.highest < math.inf:
        options["local_window_size"] = tuple(int(abs(side)) if math.isfinite(side) else None for side in band)
    others = []
    for condition in rest:
        found = _lengths(condition, evaluator) or _segments(condition, evaluator)
        if found and not found.keys() & options.keys():
            options |= found
        else:
            others.append(condition)
    arrays, functions = _as_one_array(others, evaluator)
    if arrays and (not functions or any(map(evaluator.is_dense, arrays))):
        options["mask"] = evaluator.array(all_of(arrays))
        others = functions
    if others:
        options["mask_mod"] = evaluator.function(all_of(others))
    return options


def every_query_sees_a_key(conditions: Sequence[Node], axes: CallAxes) -> bool:
    band, rest = _split_band(conditions, axes)
    return not rest and extent(axes.query) + band.lowest <= extent(axes.key)


def all_of(conditions: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "and", TRUE.dtype), conditions)


def _split_band(conditions: Sequence[Node], axes: CallAxes) -> tuple[Band, list[Node]]:
    """Combines the conditions that are sides of a window around the query's own position, and returns the others."""
    band, rest = Band(), []
    for condition in conditions:
        if (found := _band(condition, axes)) and found.lowest <= 0 <= found.highest:
            band = Band(max(band.lowest, found.lowest), min(band.highest, found.highest))
        else:
            rest.append(condition)
    return band, rest


def _band(condition: Node, axes: CallAxes) -> Band | None:
    if not (less := as_less(condition)):
        return None
    a, b, is_strict = less
    right, band = _linear(b, axes), Band()
    for sign in (1, -1) if a.operation == "abs" else (1,):
        left = _linear(a.inputs[0] if a.operation == "abs" else a, axes)
        if left is None or right is None:
            return None
        per_query, per_key, offset = right - sign * left - (0, 0, is_strict)  # Their sum is 0 or more.
        if per_query != -per_key or abs(per_key) != 1:
            return None
        band = band._replace(highest=float(offset)) if per_key < 0 else band._replace(lowest=float(-offset))
    return band


def _linear(node: Node, axes: CallAxes) -> np.ndarray | None:
    """Returns `[a, b, c]` if the expression is exactly `a * query + b * key + c` with integers."""
    if node.dtype not in (np.int32, np.int64, np.float32, np.float64):
        return None
    if node.number is not None:
        is_exact = abs(float(node.number)) <= _LARGEST_EXACT and float(node.number).is_integer()
        return np.array([0, 0, int(node.number)]) if is_exact else None
    if node.operation == "position" and extent(node.detail) <= _LARGEST_EXACT:
        found = np.array([merged(node.detail) == merged(axis) for axis in (axes.query, axes.key, ())], int)
        return found if found.any() else None
    if signs := {"cast": (1,), "neg": (-1,), "add": (1, 1), "sub": (1, -1)}.get(node.operation):
        terms = [_linear(x, axes) for x in node.inputs]
        if all(term is not None for term in terms):
            return np.dot(signs, np.array(terms))
    return None


def _lengths(condition: Node, evaluator: Evaluator) -> Keywords | None:
    """Matches `position < lengths[batch]`."""
    axes = evaluator.axes
    if not (less := as_less(condition)):
        return None
    position, length, is_strict = less
    if not jnp.issubdtype(length.dtype, jnp.signedinteger) or any(at > BATCH_AXIS for at in axes.varies_along(length)):
        return None
    names = {(1, 0, 0): ("query_seq_lengths", axes.query), (0, 1, 0): ("key_value_seq_lengths", axes.key)}
    if (linear := _linear(position, axes)) is None or tuple(linear) not in names:
        return None
    name, axis = names[tuple(linear)]
    lengths = evaluator.array(length).reshape(-1)
    return {name: lengths if is_strict else jnp.minimum(lengths, extent(axis)) + 1}


def _segments(condition: Node, evaluator: Evaluator) -> Keywords | None:
    """Matches `ids[batch, query] == ids[batch, key]`."""
    axes = evaluator.axes
    comparison = negation(condition) if condition.operation == "not" else condition
    if comparison.operation != ("eq" if comparison is condition else "ne"):
        return None
    sides = sorted(comparison.inputs, key=lambda x: x.has_key)
    spans = [{at for at in axes.varies_along(x) if at > BATCH_AXIS} for x in sides]
    if spans != [{QUERY_AXIS}, {KEY_AXIS}] or not jnp.issubdtype(sides[0].dtype, jnp.integer):
        return None
    ids = (per_token(evaluator.array(x), axes) for x in sides)
    return dict(zip(("query_segment_ids", "key_value_segment_ids"), ids, strict=True))


def per_token(x: Array, axes: CallAxes) -> Array:
    """From [batch, 1, length, 1] or [batch, 1, 1, length] to the shape that segment ids have in the call's layout."""
    return jnp.moveaxis(x.reshape(x.shape[0], -1), -1, axes.layout.token_axis)

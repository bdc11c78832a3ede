"""Restores the model's own results in rows where its masks do not hide keys as the kernels' masks do.

A model hides a key by giving it a low but finite score, the fill. That key still gets weight if no score of its row is
far higher: above all, in a row that is masked whole. Each row's largest visible score reveals those rows.

| Case | Correction |
|---|---|
| `needs_no_correction`: the fills are -inf, or far below a score that every row has | None |
| `is_uniform_when_empty`: one fill, far below all scores | An empty row gets the mean of the values |
| Anything else | Rows whose scores are all near a fill are computed again, as the model writes them |
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import prepare_call
from jax_attn._api.running import OutputSpec, run_call
from jax_attn._integrations.fuse import options
from jax_attn._integrations.fuse.attention import Attention
from jax_attn._integrations.fuse.evaluation import Evaluator
from jax_attn._integrations.fuse.indices import extent
from jax_attn._integrations.fuse.options import Keywords
from jax_attn._integrations.fuse.scores import FAR_BELOW_SCORES, LOW
from jax_attn._integrations.kernels import mean_of_values
from jax_attn._problem import Arrays, Layout, MeshAxes, rows
from jax_attn._problem.operands import OUTPUT, ROW_MAX, ROW_SUM, accumulation_dtype

_NEGLIGIBLE = 20  # Weights that add up to exp(-20) of their row's are far below float32's rounding.


class RowResults(NamedTuple):
    """An output, and its rows' statistics as [batch, heads, query]. A log-sum-exp near -1e9 would lose the sum."""

    output: Array
    row_max: Array
    row_sum: Array

    @property
    def log_sum_exp(self) -> Array:
        return rows.log_sum_exp(self.row_max, self.row_sum)

    def share_beside(self, sink: Array) -> Array:
        """The share of each row's weight that its keys keep, if the row also has this logit."""
        is_empty = self.row_sum == 0
        log_ratio = jnp.log(jnp.where(is_empty, 1, self.row_sum)) + (self.row_max - sink)
        return jax.nn.sigmoid(jnp.where(is_empty, -jnp.inf, log_ratio))

    def replaced_where(self, is_replaced: Array, new: "RowResults", layout: Layout) -> "RowResults":
        output = jnp.where(layout.broadcast_rows(is_replaced), new.output, self.output)
        return RowResults(output, *(jnp.where(is_replaced, a, b) for a, b in zip(new[1:], self[1:], strict=True)))


@dataclass(frozen=True)
class _WithStatistics(OutputSpec):
    def format(self, results: Arrays, dtype: DTypeLike, ring_axes: MeshAxes = ()) -> RowResults:
        return RowResults(results[OUTPUT].astype(dtype), jax.lax.stop_gradient(results[ROW_MAX]), results[ROW_SUM])


def run(call: PreparedCall) -> RowResults:
    """`dot_product_attention`, with the rows' statistics."""
    output_spec = _WithStatistics(call.config.layout, returns_log_sum_exp=False)
    return RowResults(*run_call(call.config, output_spec, call.arrays))


def may_give_nan(attention: Attention) -> bool:
    """Whether the model's softmax may be 0 / 0 in a row without visible keys, and that reaches its output."""
    weights = attention.softmax
    is_safe = (attention.is_uniform_when_empty and weights.is_shifted) or weights.sinks or weights.clears_nan
    return attention.may_have_empty_rows and not is_safe


def restore(attention: Attention, evaluator: Evaluator, common: Keywords, visible: RowResults) -> RowResults:
    """Corrects the results over the `visible` keys. `common` has the arguments other than masks and scores."""
    fill, layout, keys = attention.highest_fill, attention.axes.layout, extent(attention.axes.key)
    if attention.needs_no_correction:
        return visible
    if attention.needs_no_second_call:
        mean = mean_of_values(common["value"], common["query"].shape[layout.head_axis], layout)
        output = (jnp.zeros_like(mean) if attention.zeroes_hidden_keys else mean).astype(visible.output.dtype)
        statistics = (jnp.asarray(x, visible.row_sum.dtype) for x in (fill, keys))
        return visible.replaced_where(visible.row_sum == 0, RowResults(output, *statistics), layout)

    # A bias may raise a far lower fill by anything much smaller than it. In 16 bits, a low bias rounds the scores away.
    limit: Array | float = fill / 2 if fill <= FAR_BELOW_SCORES else fill + math.log(keys) + _NEGLIGIBLE
    if any(mask.fill > FAR_BELOW_SCORES and not mask.is_exact for mask in attention.masked.masks):
        limit += _largest_addition(attention, evaluator, common)
    if attention.masked.rounds_biased_scores:
        limit = jnp.maximum(limit, LOW)
    is_low = (visible.row_sum == 0) | (visible.row_max < limit)
    return visible.replaced_where(is_low, _as_written(attention, evaluator, common, is_low), layout)


def _largest_addition(attention: Attention, evaluator: Evaluator, common: Keywords) -> Array | float:
    """An upper bound on what may be added to a fill: a product of a query and a key, and all of the biases."""
    masked, wide = attention.masked, accumulation_dtype(attention.dtype)
    found = masked.built_in
    assert found, "only then does such a fill count as a mask"
    query, key = (jnp.square(common[name].astype(wide)).sum(axis=-1).max() for name in ("query", "key"))
    product = found.cap or jnp.abs(options.scale_of(found, evaluator)) * jnp.sqrt(query * key)
    biases = (evaluator.array(x).astype(wide).max(initial=0) for x in masked.biases)
    return jax.lax.stop_gradient(sum(biases, product))


def _as_written(attention: Attention, evaluator: Evaluator, common: Keywords, is_wanted: Array) -> RowResults:
    """Computes the scores of all keys just as the model does. Segment ids let the kernels skip the other queries."""
    axes, is_wanted = attention.axes, is_wanted.any(axis=1, keepdims=True)
    arguments = common | options.score_options(attention.softmax.scores, evaluator, rounds=True)
    arguments["query_segment_ids"] = options.per_token(is_wanted.astype(np.int32), axes)
    arguments["key_value_segment_ids"] = jnp.ones(extent(axes.key), np.int32)
    everything = run(prepare_call(**arguments))
    if not attention.zeroes_hidden_keys:
        return everything
    kept = run(prepare_call(**arguments, mask_mod=evaluator.function(options.all_of(attention.masked.conditions))))
    is_empty = kept.row_sum == 0
    share = jnp.exp(jnp.where(is_empty, -jnp.inf, kept.row_max - everything.row_max)) * kept.row_sum
    share /= jnp.where(is_empty, 1, everything.row_sum)
    output = kept.output.astype(share.dtype) * axes.layout.broadcast_rows(share)
    return everything._replace(output=output.astype(kept.output.dtype))

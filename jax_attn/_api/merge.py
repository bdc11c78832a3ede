"""Joining attention over separate sets of keys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._problem.problem import accumulation_dtype


def merge_attention(outputs: Sequence[ArrayLike], log_sum_exps: Sequence[ArrayLike]) -> tuple[Array, Array]:
    """Joins attention over disjoint sets of keys into attention over their union. It is differentiable.

    Args:
        outputs: each part's output, [..., Dv], in any one layout. An array stacked on axis 0 does as well.
        log_sum_exps: each part's log-sum-exp, [...], from `return_residual=True`. Give `sinks` to one part only.

    Returns:
        The output, in the parts' dtype, and the log-sum-exp. A row that is empty in every part gives 0 and -inf.
    """
    parts = [checks.real_array("outputs", part) for part in outputs]
    sums = [checks.real_array("log_sum_exps", part) for part in log_sum_exps]
    if not parts or len(parts) != len(sums):
        raise ValueError(
            f"`outputs` and `log_sum_exps` need one entry for each part, and at least one; "
            f"got {len(parts)} and {len(sums)}."
        )
    if {part.shape for part in parts} != {parts[0].shape} or {part.shape for part in sums} != {parts[0].shape[:-1]}:
        raise ValueError(
            "`outputs` must share one shape, and `log_sum_exps` have it without the last axis; "
            f"got {[part.shape for part in parts]} and {[part.shape for part in sums]}."
        )

    dtype = jnp.result_type(*parts)
    wide = accumulation_dtype(dtype)
    stacked = jnp.stack([part.astype(wide) for part in sums])
    shares, row_max, log_sum = weigh_parts(stacked, jnp.zeros_like(stacked))
    output = sum(share[..., None] * part.astype(wide) for share, part in zip(shares, parts, strict=True))
    return jnp.asarray(output, dtype), row_max + log_sum


def weigh_parts(row_max: Array, log_sum: Array) -> tuple[Array, Array, Array]:
    """From `Forward`'s statistics, with the parts on axis 0: each part's share of a row, and the whole's statistics."""
    row_max = jnp.where(log_sum == -jnp.inf, -jnp.inf, row_max)
    largest = jax.lax.stop_gradient(row_max.max(axis=0))
    empty = largest == -jnp.inf
    largest = jnp.where(empty, 0, largest)
    weights = jnp.exp(row_max - largest + log_sum)
    total = jnp.where(empty, 1, weights.sum(axis=0))
    return weights / total, largest, jnp.where(empty, -jnp.inf, jnp.log(total))

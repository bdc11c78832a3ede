"""Joining attention over separate sets of keys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn import _checks
from jax_attn._problem import accumulation_dtype


def merge_attention(outputs: Sequence[ArrayLike], log_sum_exps: Sequence[ArrayLike]) -> tuple[Array, Array]:
    """Joins attention over disjoint sets of keys into attention over their union. It is differentiable.

    Args:
        outputs: each part's output, [..., Dv], in any one layout. An array stacked on axis 0 does as well.
        log_sum_exps: each part's log-sum-exp, [...], from `return_residual=True`. Give `sinks` to one part only.

    Returns:
        The output, in the parts' dtype, and the log-sum-exp. A row that is empty in every part gives 0 and -inf.
    """
    parts = [_checks.real_array("outputs", part) for part in outputs]
    sums = [_checks.real_array("log_sum_exps", part) for part in log_sum_exps]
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
    largest = jax.lax.stop_gradient(stacked.max(axis=0))
    empty = largest == -jnp.inf
    weights = jnp.exp(stacked - jnp.where(empty, 0, largest))
    total = jnp.where(empty, 1, weights.sum(axis=0))
    output = sum((weight / total)[..., None] * part.astype(wide) for weight, part in zip(weights, parts, strict=True))
    return jnp.asarray(output, dtype), jnp.where(empty, -jnp.inf, largest + jnp.log(total))

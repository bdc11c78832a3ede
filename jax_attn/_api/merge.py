"""Joining attention over separate sets of keys."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._api.running import as_one_program
from jax_attn._problem import Layout, rows
from jax_attn._problem.operands import OUTPUT, ROW_MAX, ROW_SUM, accumulation_dtype


def merge_attention(outputs: Sequence[ArrayLike], log_sum_exps: Sequence[ArrayLike]) -> tuple[Array, Array]:
    """Combines attention over separate sets of keys into attention over all of them. It is differentiable.

    Compute each part with `return_residual=True`. If you use `sinks`, pass them to one part only.

    Args:
        outputs: Each part's output, `[..., value_dim]`, all in one layout. An array stacked on axis 0 also works.
        log_sum_exps: Each part's log-sum-exp, with the output's shape less its last axis.

    Returns:
        The output, in the parts' dtype, and its log-sum-exp. A query that had no key in any part gives 0 and `-inf`.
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

    dtype = checks.common_dtype(*parts)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"`outputs` must have a floating-point dtype, got {dtype}. Cast them, say to float32.")
    return _merge([part.astype(dtype) for part in parts], [part.astype(accumulation_dtype(dtype)) for part in sums])


@as_one_program(static_arguments=0)
def _merge(outputs: list[Array], log_sum_exps: list[Array]) -> tuple[Array, Array]:
    """Each row counts as an example of one head and one query. Its maximum is the log-sum-exp, and so its sum is 1."""
    parts = [
        {OUTPUT: output[..., None, None, :], ROW_MAX: x[..., None, None], ROW_SUM: jnp.ones_like(x)[..., None, None]}
        for output, x in zip(outputs, log_sum_exps, strict=True)
    ]
    merged = rows.merge_parts(parts, Layout.BATCH_MAJOR)
    log_sum_exp = rows.log_sum_exp(merged[ROW_MAX], merged[ROW_SUM])
    return merged[OUTPUT][..., 0, 0, :].astype(outputs[0].dtype), log_sum_exp[..., 0, 0]

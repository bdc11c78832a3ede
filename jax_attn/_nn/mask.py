"""Flax's masks have any dtype, and nonzero keeps. That would turn an additive mask inside out, so one is refused."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._kv_cache.batch_layout import align_with_results
from jax_attn._problem import Layout, meshes

# Additive masks hide keys with -inf, the dtype's minimum, -1e9, -1e4 or, in Swin, -100.
_ADDITIVE = -100


def boolean_mask(mask: ArrayLike | None) -> Array | None:
    """Raises if the mask is additive. A traced one cannot be read, so its results need `poison_if_additive`."""
    if mask is None:
        return None
    with jax.ensure_compile_time_eval():
        values = checks.array("mask", mask)
        is_known = not isinstance(values, jax.core.Tracer) and _is_signed(values.dtype)
        if is_known and (lowest := float(values.min(initial=0))) <= _ADDITIVE:
            raise ValueError(
                f"`mask` holds {lowest:g}, so it looks additive, but here every nonzero entry keeps its key. "
                "Pass it as `bias`, or pass `mask == 0`."
            )
    return values.astype(bool)


def poison_if_additive(
    mask: ArrayLike | None, results: Sequence[Array], layout: Layout, options: Mapping[str, object]
) -> list[Array]:
    """The `results` of attention with these `options`, as NaN in each example whose traced mask is additive."""
    if not isinstance(mask, jax.core.Tracer) or not _is_signed(mask.dtype):
        return list(results)
    lowest = jax.lax.stop_gradient(mask).min(axis=tuple(range(mask.ndim)[-3:]), initial=0)
    factor = jnp.where(lowest <= _ADDITIVE, jnp.nan, 1)  # Unlike a `where` on the results, it reaches gradients too.
    factors = align_with_results(factor, results, layout, bool(options.get("return_max_logit")))
    return [meshes.elementwise(jnp.multiply, x, own.astype(x.dtype)) for x, own in zip(results, factors, strict=True)]


def _is_signed(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.signedinteger)

"""Flax's masks have any dtype, and nonzero keeps. That would turn an additive mask inside out, so one is refused."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._problem import meshes

# Additive masks hide keys with -inf, the dtype's minimum, -1e9, -1e4 or, in Swin, -100.
_ADDITIVE = -100


def boolean(mask: ArrayLike | None) -> Array | None:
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


def poison_if_additive(mask: ArrayLike | None, results: Sequence[Array], options: Mapping[str, Any]) -> list[Array]:
    """The `results` of attention with these `options`, as NaN in each example whose traced mask is additive."""
    if not isinstance(mask, jax.core.Tracer) or not _is_signed(mask.dtype):
        return list(results)
    lowest = jax.lax.stop_gradient(mask).min(axis=tuple(range(mask.ndim)[-3:]), initial=0)
    factor = jnp.where(lowest <= _ADDITIVE, jnp.nan, 1)  # Unlike a `where` on the results, it reaches gradients too.

    # After the batch axes come the queries, unless they are first, and then the heads and the output's features.
    query_axes = 0 if options.get("time_major") else 1
    trailing_axes = [query_axes + 2, query_axes + 1][: len(results)]
    if options.get("return_max_logit"):
        trailing_axes[len(results) - 1 :] = [1]

    def poisoned(x: Array, trailing: int) -> Array:
        shape = ((1,) * x.ndim + factor.shape + (1,) * trailing)[-x.ndim :]
        return meshes.elementwise(jnp.multiply, x, factor.astype(x.dtype).reshape(shape))

    return list(map(poisoned, results, trailing_axes))


def _is_signed(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.signedinteger)

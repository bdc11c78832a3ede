"""Writes rows into a large buffer, such that XLA touches nothing else of it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._sharding import meshes


def put_rows(buffer: Array, indices: Sequence[Array], rows: Array) -> Array:
    """`buffer[*indices] = rows`, for indices of one shape. A row with an index out of range is left out."""
    return meshes.by_propagation(
        _put, jax.typeof(buffer).sharding.spec, buffer, tuple(indices), rows.astype(buffer.dtype)
    )


def _put(buffer: Array, indices: tuple[Array, ...], rows: Array) -> Array:
    is_narrow_float = jnp.issubdtype(buffer.dtype, jnp.floating) and buffer.dtype.itemsize < 4
    if not is_narrow_float or 0 in (buffer.size, rows.size):
        return _scatter(buffer, indices, rows)
    return lax.platform_dependent(buffer, indices, rows, cpu=_copy_bits, default=_scatter)


def _scatter(buffer: Array, indices: tuple[Array, ...], rows: Array) -> Array:
    return buffer.at[indices].set(rows, mode="drop", wrap_negative_indices=False)


def _copy_bits(buffer: Array, indices: tuple[Array, ...], rows: Array) -> Array:
    """On a CPU, XLA would scatter narrow floats by widening the whole buffer. It updates integers in place."""
    bits, leading = np.dtype(f"uint{8 * buffer.dtype.itemsize}"), len(indices)
    places = jnp.stack(indices, axis=-1).reshape(-1, leading)
    is_within = ((places >= 0) & (places < jnp.array([buffer.shape[:leading]], np.int32))).all(axis=1)
    (order,) = jnp.nonzero(is_within, size=len(places))
    rows = rows.view(bits).reshape(len(places), *[1] * leading, *buffer.shape[leading:])

    def one(number: Array, buffer: Array) -> Array:
        corner = (*places[order[number]], *[np.int32(0)] * (buffer.ndim - leading))
        return lax.dynamic_update_slice(buffer.view(bits), rows[order[number]], corner).view(buffer.dtype)

    return lax.fori_loop(0, is_within.sum(), one, buffer)

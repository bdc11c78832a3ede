"""Writes rows into a large buffer, such that XLA touches nothing else of it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._sharding import meshes


def put_rows(buffer: Array, indices: Sequence[Array], rows: Array, may_be_split: bool = False) -> Array:
    """`buffer[*indices] = rows`, for indices of one shape. A row with an index out of range is left out.

    `may_be_split` says whether a mesh may split the axes that are indexed, which a loop over the rows would gather.
    """
    aval = jax.typeof(buffer)
    is_narrow_float = jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4
    is_split = may_be_split and (any(aval.sharding.spec[: len(indices)]) or meshes.mesh_of(aval).auto_axes)
    put = _by_platform if is_narrow_float and not is_split and rows.size else _scatter
    return meshes.by_propagation(put, aval.sharding.spec, buffer, tuple(indices), rows.astype(aval.dtype))


def _by_platform(buffer: Array, indices: tuple[Array, ...], rows: Array) -> Array:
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

"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import checks
from jax_attn._problem.operands import accumulation_dtype


class Rotary(NamedTuple):
    """Turns pair n of a head's leading features by the angle `position * frequencies[n]`."""

    frequencies: np.ndarray
    interleaved: bool  # Whether a pair is two neighbours, or one feature from each half.

    def __call__(self, x: Array, positions: Array) -> Array:
        """`positions` broadcasts to the shape of `x` without its heads and head dim."""
        wide = accumulation_dtype(x.dtype)
        pairs = len(self.frequencies)
        positions = jnp.expand_dims(positions.astype(wide), (*range(x.ndim - 2 - positions.ndim), -2, -1))
        # Keys that examples share become each one's own, where their positions differ.
        x = jnp.broadcast_arrays(x, positions)[0]
        angles = positions * np.expand_dims(self.frequencies.astype(wide), tuple(range(x.ndim - 1)))
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        pair_axis, paired = (-1, (pairs, 2)) if self.interleaved else (-2, (2, pairs))
        a, b = jnp.unstack(x[..., : 2 * pairs].astype(wide).reshape(*x.shape[:-1], *paired), axis=pair_axis)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=pair_axis).reshape(*x.shape[:-1], 2 * pairs)
        return jnp.concatenate([turned.astype(x.dtype), x[..., 2 * pairs :]], axis=-1)


def configured(
    head_dim: int, theta: float | None, dim: int | None, frequencies: Sequence[float] | None, interleaved: bool
) -> Rotary | None:
    """The embedding that a layer's `rope_*` arguments describe, if any."""
    interleaved = checks.flag("rope_interleaved", interleaved)
    if frequencies is not None:
        if theta is not None or dim is not None:
            raise ValueError("`rope_frequencies` takes the place of `rope_theta` and `rope_dim`. Leave those out.")
        table = np.asarray(frequencies, np.float64)
        if table.ndim != 1 or not 0 < table.size <= head_dim // 2 or not np.isfinite(table).all():
            raise ValueError(
                f"`rope_frequencies` must be 1 to {head_dim // 2} finite numbers, one for each pair of features that "
                f"turns; got {frequencies!r}."
            )
        return Rotary(table, interleaved)
    if theta is None:
        if dim is not None or interleaved:
            raise ValueError("`rope_dim` and `rope_interleaved` need a rotary embedding. Set `rope_theta`, say to 1e4.")
        return None
    if (theta := checks.number("rope_theta", theta)) <= 0:
        raise ValueError(f"`rope_theta` must be positive, got {theta}. None is no rotary embedding.")
    dim = head_dim if dim is None else checks.integer("rope_dim", dim)
    if dim % 2 or not 0 < dim <= head_dim:
        raise ValueError(f"`rope_dim` must be even and from 2 to the head dim, {head_dim} (its default); got {dim}.")
    return Rotary(theta ** -(np.arange(0, dim, 2) / dim), interleaved)

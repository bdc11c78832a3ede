"""Rotary position embeddings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import checks
from jax_attn._problem.operands import accumulation_dtype


class Rotary(NamedTuple):
    """Turns pair n of a head's leading features by the angle `position * frequencies[n]`."""

    frequencies: np.ndarray | Array
    interleaved: bool  # Whether a pair is two neighbours, or one feature from each half.
    scale: float | Array = 1.0  # Of the features that turn.

    def __call__(self, x: Array, positions: Array) -> Array:
        """`positions` broadcasts to the shape of `x` without its heads and head dim."""
        wide = accumulation_dtype(x.dtype)
        pairs = len(self.frequencies)
        positions = jnp.expand_dims(positions.astype(wide), (*range(x.ndim - 2 - positions.ndim), -2, -1))
        # Keys that examples share become each one's own, where their positions differ.
        x = jnp.broadcast_arrays(x, positions)[0]
        angles = positions * jnp.expand_dims(self.frequencies.astype(wide), range(x.ndim - 1))
        cos, sin = (wave(angles) * jnp.asarray(self.scale).astype(wide) for wave in (jnp.cos, jnp.sin))

        pair_axis, paired = (-1, (pairs, 2)) if self.interleaved else (-2, (2, pairs))
        a, b = jnp.unstack(x[..., : 2 * pairs].astype(wide).reshape(*x.shape[:-1], *paired), axis=pair_axis)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=pair_axis).reshape(*x.shape[:-1], 2 * pairs)
        return jnp.concatenate([turned.astype(x.dtype), x[..., 2 * pairs :]], axis=-1)


def configured(
    head_dim: int, theta: Any, dim: int | None, frequencies: Any, interleaved: bool, scale: Any
) -> Rotary | None:
    """The embedding that a layer's `rope_*` arguments describe, if any. Those that a call may pass may be traced."""
    interleaved = checks.flag("rope_interleaved", interleaved)
    if theta is None and frequencies is None:
        if dim is not None or interleaved or scale is not None:
            raise ValueError(
                "`rope_dim`, `rope_interleaved` and `rope_scale` need a rotary embedding. Set `rope_theta`, say to 1e4."
            )
        return None
    if frequencies is not None and (theta is not None or dim is not None):
        raise ValueError("`rope_frequencies` takes the place of `rope_theta` and `rope_dim`. Leave those out.")
    table = _geometric(theta, dim, head_dim) if frequencies is None else _checked(frequencies, head_dim)
    return Rotary(table, interleaved, 1.0 if scale is None else _scalar("rope_scale", scale))


def _checked(frequencies: Any, head_dim: int) -> np.ndarray | Array:
    is_traced = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(frequencies))
    table = jnp.asarray(frequencies, float) if is_traced else np.asarray(frequencies, np.float64)
    if table.ndim != 1 or not 0 < table.size <= head_dim // 2 or not (is_traced or np.isfinite(table).all()):
        raise ValueError(
            f"`rope_frequencies` must be 1 to {head_dim // 2} finite numbers, one for each pair of features that "
            f"turns; got {frequencies!r}."
        )
    return table


def _geometric(theta: Any, dim: int | None, head_dim: int) -> np.ndarray | Array:
    if not isinstance(theta := _scalar("rope_theta", theta), Array) and theta <= 0:
        raise ValueError(f"`rope_theta` must be positive, got {theta}. None is no rotary embedding.")
    dim = head_dim if dim is None else checks.integer("rope_dim", dim)
    if dim % 2 or not 0 < dim <= head_dim:
        raise ValueError(f"`rope_dim` must be even and from 2 to the head dim, {head_dim} (its default); got {dim}.")
    exponents = -np.arange(0, dim, 2) / dim
    return theta ** (exponents.astype(theta.dtype) if isinstance(theta, Array) else exponents)


def _scalar(name: str, x: Any) -> float | Array:
    if not isinstance(x, jax.core.Tracer):
        return checks.number(name, x)
    if (x := checks.real_array(name, x)).ndim:
        raise ValueError(f"`{name}` must be a scalar, got shape {x.shape}. Under `scan`, pass each layer its own.")
    return x.astype(np.float64 if x.dtype == np.float64 else np.float32)

"""Rotary position embeddings (RoPE)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._api.running import as_one_program
from jax_attn._kv_cache.batch_layout import BatchLayout, checked_floats
from jax_attn._problem import Layout
from jax_attn._problem.operands import accumulation_dtype

DEFAULT_THETA = 1e4


def apply_rope(
    x: ArrayLike,
    positions: ArrayLike | Sequence[float] | Sequence[Sequence[float]] | Sequence[Sequence[Sequence[float]]],
    *,
    theta: ArrayLike | None = None,
    dim: int | None = None,
    frequencies: ArrayLike | Sequence[float] | None = None,
    interleaved: bool = False,
    scale: ArrayLike | None = None,
    axes: Sequence[int] | None = None,
    time_major: bool = False,
    heads_first: bool = False,
) -> Array:
    """Applies rotary position embeddings (RoPE) to queries or keys.

    It groups each head's features into pairs, and rotates pair `n` by the angle `position * frequencies[n]`. The
    arithmetic is in float32 or wider. `theta`, `frequencies` and `scale` may be traced.

    Args:
        x: `[batch, length, heads, head_dim]`. A batch axis of size 1 is broadcast against the positions.
        positions: Integers or floats, `[batch, length]` or `[length]`. When decoding, take them from
            [`KVCache.next_positions`][jax_attn.KVCache.next_positions].
        theta: The base of the frequencies, which are `theta ** (-2 * n / dim)`. The default is 10,000.
        dim: How many of each head's leading features to rotate, for partial RoPE. The default is all of them.
        frequencies: One frequency for each pair, in place of `theta` and `dim`. Use it for scaled RoPE, such as
            Llama 3's. Transformers calls it `inv_freq`.
        interleaved: If True, neighbouring features form the pairs, as in GPT-J. If False, feature `n` pairs with
            feature `n + dim // 2`, as in Transformers' Llama.
        scale: A factor for the rotated features, such as YaRN's attention factor.
        axes: For positions with several coordinates, as in M-RoPE and 2-D vision RoPE. `positions` then has one more
            axis at the end, `[batch, length, coordinates]`, and pair `n` is rotated by coordinate `axes[n]`.
        time_major: If True, `x` is `[length, batch, heads, head_dim]`, and 2-D `positions` are `[length, batch]`.
        heads_first: If True, `x` is `[batch, heads, length, head_dim]`.

    Returns:
        An array with the layout and the dtype of `x`.
    """
    x, layout = checked_floats("x", x), checks.layout(time_major, heads_first)
    if x.ndim < 3:
        raise ValueError(f"`x` must have the shape {layout}, got {x.shape}. Give a single head an axis of size 1.")
    theta = DEFAULT_THETA if theta is None and frequencies is None else theta
    table = rope_frequencies("", x.shape[-1], theta, dim, frequencies)
    factor, batch = 1.0 if scale is None else checked_scalar("scale", scale), layout.batch_shape(x.shape)
    positions, axes = checks.real_array("positions", positions), checked_rope_axes("axes", axes, len(table))
    per_token = positions.shape if axes is None else positions.shape[:-1]
    if len(per_token) == len(batch) + 1:
        of_positions = per_token[1:] if time_major else per_token[:-1]
        batch = tuple(theirs if own == 1 else own for own, theirs in zip(batch, of_positions, strict=True))
    positions = checked_coordinates(
        "positions", positions, BatchLayout(layout, batch), x.shape[layout.length_axis], axes
    )
    return _rotate(layout, checks.flag("interleaved", interleaved), axes, x, positions, table, factor)


@as_one_program(static_arguments=3)
def _rotate(
    layout: Layout,
    interleaved: bool,
    axes: tuple[int, ...] | None,
    x: Array,
    positions: Array,
    table: ArrayLike,
    scale: ArrayLike,
) -> Array:
    wide, pairs = accumulation_dtype(x.dtype), jnp.size(table)
    coordinates = jnp.expand_dims(positions.astype(wide), layout.head_axis)
    positions = coordinates[..., :1]
    x = jnp.broadcast_arrays(x, positions)[0]  # Keys that examples share become each one's own.
    for axis in sorted(set(axes or ()) - {0}):
        reads_axis = np.expand_dims(np.array(axes) == axis, tuple(range(x.ndim - 1)))
        positions = jnp.where(reads_axis, coordinates[..., axis : axis + 1], positions)
    angles = positions * jnp.expand_dims(jnp.asarray(table, wide), range(x.ndim - 1))
    cos, sin = (_computed_once(wave(angles) * jnp.asarray(scale, wide)) for wave in (jnp.cos, jnp.sin))
    pair_axis, paired = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = jnp.unstack(x[..., : 2 * pairs].astype(wide).reshape(*x.shape[:-1], *paired), axis=pair_axis)
    halves = [_rounded(a * cos) - _rounded(b * sin), _rounded(b * cos) + _rounded(a * sin)]
    rotated = jnp.stack(halves, axis=pair_axis).reshape(*x.shape[:-1], 2 * pairs)
    return jnp.concatenate([rotated.astype(x.dtype), x[..., 2 * pairs :]], axis=-1)


def _computed_once(wave: Array) -> Array:
    """Divides by 1. XLA takes a sine for cheap, and would compute it again for each head, which it does to no division.

    An optimization barrier would not do: on a CPU it is gone by the time that operations are fused.
    """
    return wave / jnp.where(jnp.isnan(wave), wave.dtype.type(np.nan), wave.dtype.type(1))


def _rounded(product: Array) -> Array:
    """Keeps a product out of a fused multiply-add. XLA fuses one or the other by the shapes, which changes the bits."""
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def rope_frequencies(prefix: str, head_dim: int, theta: object, dim: int | None, given: object) -> np.ndarray | Array:
    """The checked frequency of each pair. `prefix` is what the caller's names for these arguments begin with."""
    if given is not None:
        if theta is not None or dim is not None:
            raise ValueError(f"`{prefix}frequencies` takes the place of `{prefix}theta` and `{prefix}dim`. Omit those.")
        is_traced = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(given))
        table = jnp.asarray(given, float) if is_traced else np.asarray(given, np.float64)
        if table.ndim != 1 or not 0 < table.size <= head_dim // 2 or not (is_traced or np.isfinite(table).all()):
            raise ValueError(
                f"`{prefix}frequencies` must be 1 to {head_dim // 2} finite numbers, one for each pair of features "
                f"that is rotated; got {given!r}."
            )
        return table
    if not isinstance(base := checked_scalar(f"{prefix}theta", theta), Array) and base <= 0:
        raise ValueError(f"`{prefix}theta` must be positive, got {base}. The usual value is 1e4.")
    dim = head_dim if dim is None else checks.integer(f"{prefix}dim", dim)
    if dim % 2 or not 0 < dim <= head_dim:
        raise ValueError(f"`{prefix}dim` must be even and from 2 to the head dim, {head_dim} (its default); got {dim}.")
    exponents = -np.arange(0, dim, 2) / dim
    return base ** (exponents.astype(base.dtype) if isinstance(base, Array) else exponents)


def checked_rope_axes(name: str, given: object, pairs: int | None = None) -> tuple[int, ...] | None:
    """Which coordinate of the positions each of so many `pairs` reads."""
    if given is None:
        return None
    if not isinstance(given, Sequence | np.ndarray | Array) or getattr(given, "ndim", 1) != 1:
        raise TypeError(f"`{name}` must be a sequence of integers, one for each rotated pair; got {given!r}.")
    axes = tuple(checks.integer(name, axis) for axis in (given.tolist() if isinstance(given, np.ndarray) else given))
    if min(axes, default=-1) < 0:
        raise ValueError(f"`{name}` must name a coordinate of the positions, from 0 on, for each pair; got {axes}.")
    if pairs not in (None, len(axes)):
        raise ValueError(
            f"`{name}` needs an entry for each of the {pairs} rotated pairs, got {len(axes)}. Sections of sizes "
            "(2, 1, 1), for example, are (0, 0, 1, 2)."
        )
    return axes


def checked_coordinates(name: str, given: object, batch: BatchLayout, length: int, axes: Sequence[int] | None) -> Array:
    """A per-token array with a last axis of coordinates. Without `axes`, the `given` positions lack that axis."""
    if axes is None:
        return batch.checked_positions(name, given, length)[..., None]
    values, per_token = checks.real_array(name, given), batch.layout.token_shape(batch.batch, length)
    if values.ndim < 2 or values.shape[-1] <= max(axes) or values.shape == per_token:
        raise ValueError(
            f"RoPE reads {max(axes) + 1} coordinates of each position, so `{name}` must have the shape "
            f"{(*per_token, max(axes) + 1)}, with the coordinates last; got {values.shape}."
        )
    first = batch.checked_positions(f"{name}[..., 0]", values[..., 0], length)
    return values.reshape(*first.shape, values.shape[-1])


def checked_scalar(name: str, given: object) -> float | Array:
    if not isinstance(given, jax.core.Tracer):
        return checks.number(name, given)
    if (x := checks.real_array(name, given)).ndim:
        raise ValueError(f"`{name}` must be a scalar, got shape {x.shape}. Under `scan`, pass each layer its own.")
    return x.astype(np.float64 if x.dtype == np.float64 else np.float32)

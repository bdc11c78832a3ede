"""Writes a run of tokens for each example into a buffer, such that XLA touches nothing else of it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._api.running import as_one_program
from jax_attn._kv_cache.writing import put_rows, put_windows
from jax_attn._nn.layout import Layout

# Before this release, XLA's CPU backend scatters into a bfloat16 array by converting all of it to float32 and back.
_CPU_SCATTERS_BFLOAT16 = jax.__version_info__ >= (0, 11, 2)


@as_one_program(static_arguments=1)
def write(layout: Layout, buffer: Array, new: Array, starts: Array, lengths: Array | int) -> Array:
    """`buffer` with each example's first `lengths` tokens of `new` at `starts`, as far as they fit."""
    new = new.astype(buffer.dtype)
    starts, lengths = (jnp.broadcast_to(x, layout.batch) for x in (starts, lengths))
    operands, scatter = (buffer, new, starts, lengths), functools.partial(_scatter, layout)
    shardings = [jax.typeof(x).sharding for x in operands]
    if explicit := [sharding for sharding in shardings if any(sharding.spec)]:
        # The buffer decides how the result is sharded, so that it stays where it is.
        return jax.sharding.auto_axes(scatter, out_sharding=explicit[0].update(spec=shardings[0].spec))(*operands)
    # A loop over examples would gather a sharded batch.
    may_be_sharded = any(sharding.mesh.auto_axes for sharding in shardings)
    if buffer.dtype != jnp.bfloat16 or _CPU_SCATTERS_BFLOAT16 or may_be_sharded or 0 in (buffer.size, new.size):
        return scatter(*operands)
    return lax.platform_dependent(*operands, cpu=functools.partial(_by_windows, layout), default=scatter)


def _scatter(layout: Layout, buffer: Array, new: Array, starts: Array, lengths: Array) -> Array:
    """Not `dynamic_update_slice`, which would shift a padded chunk back over old tokens to make it fit."""
    steps, slots = (layout.count_from(first, layout.length(new)) for first in (0, starts))
    # Padding and overflow each get a slot of their own beyond the end, since only a one-to-one scatter transposes.
    capacity = layout.length(buffer)
    slots = jnp.where((steps < layout.over_tokens(lengths)) & (slots < capacity), slots, capacity + steps)
    batch_axes = tuple(axis for axis in range(slots.ndim) if axis != layout.length_axis)
    axes = lax.ScatterDimensionNumbers(
        update_window_dims=(slots.ndim, slots.ndim + 1),
        inserted_window_dims=(layout.length_axis,),
        scatter_dims_to_operand_dims=(layout.length_axis,),
        operand_batching_dims=batch_axes,
        scatter_indices_batching_dims=batch_axes,
    )
    return lax.scatter(buffer, slots[..., None], new, axes, unique_indices=True, mode="drop")


def _by_windows(layout: Layout, buffer: Array, new: Array, starts: Array, lengths: Array) -> Array:
    """`_scatter` as one update for each example, which is far faster than one for each token."""
    axis, capacity = layout.length_axis, layout.length(buffer)
    if layout.length(new) == 1:
        return put_rows(buffer, layout.places(layout.over_tokens(starts), lengths), new)
    width = jax.core.min_dim(layout.length(new), capacity)

    def tokens(x: Array, firsts: Array) -> Array:
        return jnp.take_along_axis(x, layout.count_from(firsts, width)[..., None, None], axis, mode="clip")

    # Each example's window is moved back as far as it must to fit, and keeps the old tokens that it then covers.
    firsts = jnp.minimum(starts, capacity - width)
    source = layout.count_from(firsts - starts, width)
    is_new = (source >= 0) & (source < layout.over_tokens(lengths))
    windows = jnp.where(is_new[..., None, None], tokens(new, firsts - starts), tokens(buffer, firsts))
    one_example = Layout((1,) * len(layout.batch), layout.time_major).per_token(width)
    windows = jnp.moveaxis(windows, axis, -3).reshape(*layout.per_token(1), *one_example, *new.shape[-2:])
    return put_windows(buffer, layout.places(layout.over_tokens(firsts), lengths), windows)

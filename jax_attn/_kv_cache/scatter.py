"""The ways to scatter tokens into a buffer in place: XLA's own, and on a CPU a kernel or a loop, which are faster."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_attn._backends.custom_call import named_call
from jax_attn._core.sharding import jax_internals
from jax_attn._extension import native
from jax_attn._problem import meshes

_KERNEL = "jax_attn_cpu_scatter"
jax.ffi.register_ffi_target(_KERNEL, native.cpu.scatter, platform="cpu")

# XLA's CPU backend scatters into an array of these by converting all of it to a wider type and back.
_WIDENED_ON_CPU = (jnp.float8_e4m3fn, *[jnp.bfloat16] * (jax.__version_info__ < (0, 11, 2)))
_BLOCK = 16  # How many consecutive tokens the CPU's loop copies at once. It is the default page size.


class ScatterAxes(NamedTuple):
    """How the leading axes of the tokens and of the buffer correspond. Their other axes are copied whole."""

    paired: tuple[int | None, ...]  # For each of the buffer's: the tokens' same axis, or None if indices address it.
    token_axis: int  # Of the tokens. Consecutive ones mostly go to consecutive entries of the buffer's `slot_axis`.
    slot_axis: int
    is_one_to_one: bool  # Whether no slot can be written twice, which makes the derivative much cheaper.
    has_nan_flags: bool  # Whether the indices end with flags, for the tokens that are to be stored as NaN.


def _apply_nan_flags(tokens: Array, indices: tuple[Array, ...], axes: ScatterAxes) -> tuple[Array, tuple[Array, ...]]:
    """Returns the tokens as they are to be stored, and the indices without the flags."""
    if not axes.has_nan_flags:
        return tokens, indices
    return jnp.where(jnp.expand_dims(indices[-1], range(indices[-1].ndim, tokens.ndim)), jnp.nan, tokens), indices[:-1]


def with_xla(buffer: Array, tokens: Array, *indices: Array, axes: ScatterAxes) -> Array:
    """Not `dynamic_update_slice`, which would shift a padded chunk back over old tokens to make it fit."""
    tokens, indices = _apply_nan_flags(tokens, indices, axes)
    rank = indices[0].ndim
    addressed = tuple(axis for axis, source in enumerate(axes.paired) if source is None)
    paired = {axis: source for axis, source in enumerate(axes.paired) if source is not None}
    numbers = lax.ScatterDimensionNumbers(
        tuple(range(rank, tokens.ndim)), addressed, addressed, tuple(paired), tuple(paired.values())
    )
    stacked = jnp.stack([jnp.broadcast_to(x, tokens.shape[:rank]) for x in indices], axis=-1)
    return lax.scatter(buffer, stacked, tokens, numbers, unique_indices=axes.is_one_to_one, mode="drop")


def lower_for_cpu(ctx: mlir.LoweringRuleContext, *values: ir.Value, axes: ScatterAxes) -> Sequence[ir.Value]:
    """XLA cannot divide the kernel among devices, and an export would need the user's permission to contain it."""
    sizes, manual = jax_internals.devices_and_manual_axes(ctx)
    is_on_one_device = all(size == 1 for axis, size in sizes.items() if axis not in manual)
    if is_on_one_device and not ctx.module_context.lowering_parameters.for_export:
        scatter = _with_kernel
    else:
        scatter = _with_loop if meshes.input_avals(ctx)[0].dtype in _WIDENED_ON_CPU else with_xla
    return mlir.lower_fun(scatter, multiple_results=False)(ctx, *values, axes=axes)


def _with_kernel(buffer: Array, tokens: Array, *indices: Array, axes: ScatterAxes) -> Array:
    """One `memcpy` for each token, by csrc/cpu/scatter.cc. XLA's scatter would first make a copy of the tokens."""
    grid, given = tokens.shape[: indices[0].ndim], iter(indices)
    targets = [
        jnp.broadcast_to(next(given), grid) if axis is None else lax.broadcasted_iota(np.int32, grid, axis)
        for axis in axes.paired
    ]
    rows = tokens.reshape(-1, *tokens.shape[len(grid) :]), jnp.stack(targets, axis=-1).reshape(-1, len(targets))
    is_nan = jnp.broadcast_to(next(given, False), grid).ravel()
    in_place = jax.ffi.ffi_lowering(_KERNEL, operand_output_aliases={0: 0})
    return named_call(_KERNEL, in_place, (buffer, *rows, is_nan), [buffer])[0]


def _with_loop(buffer: Array, tokens: Array, *indices: Array, axes: ScatterAxes) -> Array:
    """A loop of in-place updates of integers: blocks of consecutive tokens, then the rest singly."""
    tokens, indices = _apply_nan_flags(tokens, indices, axes)
    grid, bits = jnp.broadcast_shapes(*(x.shape for x in indices)), np.dtype(f"uint{8 * buffer.dtype.itemsize}")
    rank, length, given = len(grid), grid[axes.token_axis], iter(indices)
    along = {source: axis for axis, source in enumerate(axes.paired)} | {axes.token_axis: axes.slot_axis}
    in_buffer_order = (*sorted(range(rank), key=lambda axis: along.get(axis, -1)), *range(rank, tokens.ndim))

    # [sequences, length, coordinates]: where each token lies in the tokens, and then where it goes in the buffer.
    sources = [lax.broadcasted_iota(np.int32, grid, axis) for axis in range(rank)]
    targets = [jnp.broadcast_to(next(given), grid) if at is None else sources[at] for at in axes.paired]
    corners = jnp.moveaxis(jnp.stack(sources + targets, axis=-1), axes.token_axis, -2)
    corners = corners.reshape(math.prod(grid) // length, length, -1)
    to = corners[..., rank:]
    is_pending = ((to >= 0) & (to < jnp.array([[buffer.shape[: len(targets)]]], np.int32))).all(axis=-1)

    def copy_blocks(buffer: Array, width: int, is_copied: Array) -> Array:
        """`is_copied` has an entry for each block of `width` tokens of each sequence."""
        sequences, blocks = jnp.nonzero(is_copied, size=is_copied.size)
        queue, row = corners[sequences, blocks * width], tokens.shape[rank:]
        sizes = [width if axis == axes.token_axis else tokens.shape[axis] // grid[axis] for axis in range(rank)]
        extents = {along.get(axis): size for axis, size in enumerate(sizes)}
        shape, zeros = (*(extents.get(axis, 1) for axis in range(len(targets))), *row), np.zeros(len(row), np.int32)

        # The loop carries the next corner, because XLA would otherwise look it up again for each element.
        def copy_block(n: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            buffer, corner = carry
            block = lax.dynamic_slice(tokens.view(bits), (*corner[:rank], *zeros), (*sizes, *row))
            block = block.transpose(in_buffer_order).reshape(shape)
            written = lax.dynamic_update_slice(buffer.view(bits), block, (*corner[rank:], *zeros))
            return written.view(buffer.dtype), list(queue[n + 1])

        return lax.fori_loop(0, is_copied.sum(), copy_block, (buffer, list(queue[0])))[0]

    if all(isinstance(size, int) and size >= _BLOCK for size in (length, buffer.shape[axes.slot_axis])):
        steps = np.arange(length)[None, :, None] % _BLOCK * (np.arange(len(targets)) == axes.slot_axis)
        in_line = to[:, ::_BLOCK].repeat(_BLOCK, 1)[:, :length] + steps.astype(np.int32)
        is_in_line = is_pending & (to == in_line).all(axis=-1)
        is_whole = jnp.pad(is_in_line, ((0, 0), (0, -length % _BLOCK))).reshape(len(to), -1, _BLOCK).all(axis=-1)
        buffer = copy_blocks(buffer, _BLOCK, is_whole)
        is_pending &= ~is_whole.repeat(_BLOCK, 1)[:, :length]
    return copy_blocks(buffer, 1, is_pending)

"""The one writer of every KV cache: tokens are quantised if need be, and scattered in place into a large buffer."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_attn._api.running import as_one_program
from jax_attn._problem import Layout, meshes, storage

# XLA's CPU backend scatters into an array of these by converting all of it to a wider type and back.
_WIDENED_ON_CPU = (jnp.float8_e4m3fn, *[jnp.bfloat16] * (jax.__version_info__ < (0, 11, 2)))
_BLOCK = 16  # How many consecutive tokens the CPU's loop copies at once. It is the default page size.


class ScatterAxes(NamedTuple):
    """How the leading axes of the tokens and of the buffer correspond. Their other axes are copied whole."""

    paired: tuple[int | None, ...]  # For each of the buffer's: the tokens' same axis, or None if indices address it.
    token_axis: int  # Of the tokens. Consecutive ones mostly go to consecutive entries of the buffer's `slot_axis`.
    slot_axis: int
    is_one_to_one: bool  # Whether no slot can be written twice, which makes the derivative much cheaper.


def quantise(x: Array, dtype: np.dtype, scales: Array | None = None) -> tuple[Array, Array]:
    """Returns `x` in `dtype`, and its float32 scales with a head dim of 1: by default one for each token and head."""
    x = _without_derivative(x) if dtype in storage.QUANTISED_DTYPES else x
    x = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
    largest = float(jnp.iinfo(dtype).max if dtype == np.int8 else jnp.finfo(dtype).max)
    if scales is None:
        # A row that is not finite gets a scale that is not finite either.
        scales = abs(x).max(axis=-1, keepdims=True) / (largest if dtype in storage.QUANTISED_DTYPES else 1)
    x = (x / jnp.where(scales == 0, 1, scales).astype(x.dtype)).clip(-largest, largest)
    return (jnp.round(x) if dtype == np.int8 else x).astype(dtype), scales.astype(np.float32)


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    """The identity, which refuses a derivative: JAX would give integers a gradient of 0, and flush float8's to 0."""
    return x


@_without_derivative.defjvp
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise NotImplementedError(
        "int8 and float8 caches are for inference, and have no derivative. Train with a cache of 16 or 32 bits, or put "
        "`jax.lax.stop_gradient` around the tokens."
    )


@as_one_program(static_arguments=1)
def write_tokens(
    layout: Layout, buffer: Array, tokens: Array, slots: Array, pages: Array | None, layer: Array | None
) -> Array:
    """Returns `buffer` with each token in its slot. A token with any index out of range, such as -1, is left out.

    Args:
        buffer: laid out as the tokens are, or with `pages` [pages, page size, heads, ...]. A `layer` axis comes first.
        tokens: keys or values in `layout`, or their scales, which lack the head dim.
        slots, pages: per-token arrays of int32. Without pages, the slots of one example must differ.
        layer: an int32 scalar.
    """
    indices = [slots] if pages is None else [pages, slots]
    heads = []
    if layout is Layout.HEADS_FIRST:  # XLA transposes the whole buffer unless the addressed axes are its first ones.
        heads, indices = [slots.ndim - 1], [jnp.expand_dims(x, -2) for x in indices]
    rank = indices[0].ndim
    token_axis = layout.token_axis % rank
    paired = [None if axis == token_axis else axis for axis in range(rank)] if pages is None else [None, None, *heads]
    slot_axis = token_axis if pages is None else 1
    if layer is not None:
        paired, indices, slot_axis = [None, *paired], [layer.reshape((1,) * rank), *indices], slot_axis + 1
    axes = ScatterAxes(tuple(paired), token_axis, slot_axis, is_one_to_one=pages is None)
    return _write(axes, buffer, tokens.astype(buffer.dtype), *indices)


def _write(axes: ScatterAxes, buffer: Array, tokens: Array, *indices: Array) -> Array:
    if 0 in (buffer.size, tokens.size):
        return buffer
    spec, mesh = jax.typeof(buffer).sharding.spec, meshes.mesh_of(*map(jax.typeof, (buffer, tokens, *indices)))
    # A loop over the tokens would gather a buffer whose examples or heads lie on several devices.
    may_be_split = set(axes.paired) != {None} and (any(spec[: len(axes.paired)]) or mesh.auto_axes)
    write = _scatter_narrow if buffer.dtype in _WIDENED_ON_CPU and not may_be_split else _scatter
    return meshes.by_propagation(write, spec, buffer, tokens, *indices, axes=axes)


def _scatter(buffer: Array, tokens: Array, *indices: Array, axes: ScatterAxes) -> Array:
    """Not `dynamic_update_slice`, which would shift a padded chunk back over old tokens to make it fit."""
    rank = indices[0].ndim
    addressed = tuple(axis for axis, source in enumerate(axes.paired) if source is None)
    paired = {axis: source for axis, source in enumerate(axes.paired) if source is not None}
    numbers = lax.ScatterDimensionNumbers(
        tuple(range(rank, tokens.ndim)), addressed, addressed, tuple(paired), tuple(paired.values())
    )
    stacked = jnp.stack([jnp.broadcast_to(x, tokens.shape[:rank]) for x in indices], axis=-1)
    return lax.scatter(buffer, stacked, tokens, numbers, unique_indices=axes.is_one_to_one, mode="drop")


def _scatter_narrow(*operands: Array, axes: ScatterAxes) -> Array:
    return _scatter_narrow_p.bind(*meshes.varying_alike(operands), axes=axes)


def _copy_bits(buffer: Array, tokens: Array, *indices: Array, axes: ScatterAxes) -> Array:
    """`_scatter` as a loop of in-place updates of integers: blocks of consecutive tokens, then the rest singly."""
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


def _jvp(primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], axes: ScatterAxes) -> tuple[Array, Array]:
    """The tangent is the scatter's, which JAX can transpose and differentiate again."""
    buffer, tokens, *indices = primals
    directions = tuple(map(ad.instantiate_zeros, tangents[:2]))
    _, tangent = jax.jvp(lambda *written: _scatter(*written, *indices, axes=axes), (buffer, tokens), directions)
    return _scatter_narrow_p.bind(*primals, axes=axes), tangent


def _batch(
    axis: Any, operands: Sequence[Array], mapped: Sequence[int | None], axes: ScatterAxes
) -> tuple[Array, int | None]:
    """The mapped axis becomes a leading axis that the tokens and the buffer share."""
    if all(dim is None for dim in mapped):
        return _scatter_narrow_p.bind(*operands, axes=axes), None
    pairs = zip(operands, mapped, strict=True)
    operands = [batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in pairs]
    paired = (0, *(None if source is None else source + 1 for source in axes.paired))
    return _write(ScatterAxes(paired, axes.token_axis + 1, axes.slot_axis + 1, axes.is_one_to_one), *operands), 0


# `_scatter`, lowered to `_copy_bits` on a CPU. Bits have no derivative, so JAX's transformations must never see them.
# A `custom_jvp` would not ensure that: differentiating a `scan` inlines it, and the next derivative meets the loop.
_scatter_narrow_p = Primitive("jax_attn_scatter_narrow")
_scatter_narrow_p.def_abstract_eval(lambda buffer, *_, axes: buffer)
_scatter_narrow_p.def_impl(functools.partial(xla.apply_primitive, _scatter_narrow_p))
ad.primitive_jvps[_scatter_narrow_p] = _jvp
batching.fancy_primitive_batchers[_scatter_narrow_p] = _batch
mlir.register_lowering(_scatter_narrow_p, mlir.lower_fun(_scatter, multiple_results=False))
mlir.register_lowering(_scatter_narrow_p, mlir.lower_fun(_copy_bits, multiple_results=False), platform="cpu")

"""Writes rows into a large buffer, such that XLA touches nothing else of it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_attn._problem import meshes


def put_rows(buffer: Array, indices: Sequence[Array], rows: Array, may_be_split: bool = False) -> Array:
    """`buffer[*indices] = rows`, for indices of one shape. A row with an index out of range is left out.

    `may_be_split` says whether a mesh may split the axes that are indexed, which a loop over the rows would gather.
    """
    first = indices[0].ndim
    return put_windows(buffer, indices, jnp.expand_dims(rows, range(first, first + len(indices))), may_be_split)


def put_windows(buffer: Array, indices: Sequence[Array], windows: Array, may_be_split: bool = False) -> Array:
    """`put_rows` for blocks of rows, each with all of the buffer's axes and its first row at `indices`.

    `windows` has the axes of the indices before those. A window that does not fit whole is left out.
    """
    aval = jax.typeof(buffer)
    is_narrow_float = jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4
    is_split = may_be_split and (any(aval.sharding.spec[: len(indices)]) or meshes.mesh_of(aval).auto_axes)
    put = _scatter_narrow if is_narrow_float and not is_split and 0 not in (windows.size, buffer.size) else _scatter
    return meshes.by_propagation(put, aval.sharding.spec, buffer, windows.astype(aval.dtype), *indices)


def _scatter(buffer: Array, windows: Array, *indices: Array) -> Array:
    first, indexed = indices[0].ndim, tuple(range(len(indices)))
    single = tuple(axis for axis in indexed if windows.shape[first + axis] == 1)
    windows = windows.squeeze([first + axis for axis in single])
    axes = lax.ScatterDimensionNumbers(tuple(range(first, windows.ndim)), single, indexed)
    return lax.scatter(buffer, jnp.stack(indices, axis=-1), windows, axes, mode="drop") if buffer.size else buffer


def _scatter_narrow(*operands: Array) -> Array:
    return _scatter_narrow_p.bind(*meshes.varying_alike(operands))


def _copy_bits(buffer: Array, windows: Array, *indices: Array) -> Array:
    """On a CPU, XLA would scatter narrow floats by widening the whole buffer. It updates integers in place."""
    bits, leading, count = np.dtype(f"uint{8 * buffer.dtype.itemsize}"), len(indices), indices[0].size
    windows = windows.view(bits).reshape(count, *windows.shape[-buffer.ndim :])
    places = jnp.stack(indices, axis=-1).reshape(count, leading)
    last = jnp.array([[buffer.shape[axis] - windows.shape[1 + axis] for axis in range(leading)]], np.int32)
    is_within = ((places >= 0) & (places <= last)).all(axis=1)
    (order,) = jnp.nonzero(is_within, size=count)

    def copy_window(number: Array, buffer: Array) -> Array:
        corner = (*places[order[number]], *[np.int32(0)] * (buffer.ndim - leading))
        return lax.dynamic_update_slice(buffer.view(bits), windows[order[number]], corner).view(buffer.dtype)

    return lax.fori_loop(0, is_within.sum(), copy_window, buffer)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    """The tangent is the scatter's, which JAX can transpose and differentiate again."""
    buffer, windows, *indices = primals
    moved = tuple(map(ad.instantiate_zeros, tangents[:2]))
    _, tangent = jax.jvp(lambda *written: _scatter(*written, *indices), (buffer, windows), moved)
    return _scatter_narrow_p.bind(*primals), tangent


def _batch(axis: Any, operands: Sequence[Array], mapped: Sequence[int | None]) -> tuple[Array, int | None]:
    """The mapped axis becomes one more axis that is indexed."""
    if all(dim is None for dim in mapped):
        return _scatter_narrow_p.bind(*operands), None
    buffer, windows, *indices = (
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim in zip(operands, mapped, strict=True)
    )
    examples = lax.broadcasted_iota(np.int32, indices[0].shape, 0)
    return put_windows(buffer, (examples, *indices), jnp.expand_dims(windows, examples.ndim), may_be_split=True), 0


# `_scatter`, lowered to `_copy_bits` on a CPU. Bits have no derivative, so JAX's transformations must never see them.
# A `custom_jvp` would not ensure that: differentiating a `scan` inlines it, and the next derivative meets the loop.
_scatter_narrow_p = Primitive("jax_attn_scatter_narrow")
_scatter_narrow_p.def_abstract_eval(lambda buffer, *_: buffer)
_scatter_narrow_p.def_impl(functools.partial(xla.apply_primitive, _scatter_narrow_p))
ad.primitive_jvps[_scatter_narrow_p] = _jvp
batching.fancy_primitive_batchers[_scatter_narrow_p] = _batch
mlir.register_lowering(_scatter_narrow_p, mlir.lower_fun(_scatter, multiple_results=False))
mlir.register_lowering(_scatter_narrow_p, mlir.lower_fun(_copy_bits, multiple_results=False), platform="cpu")

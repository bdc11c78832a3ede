"""The one writer of every KV cache: tokens are quantised if need be, and scattered in place into a large buffer."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_attn._api.running import as_one_program
from jax_attn._kv_cache import scatter
from jax_attn._kv_cache.scatter import ScatterAxes
from jax_attn._problem import Layout, meshes, storage

_FOLDS = 3


@as_one_program(static_arguments=1)
def quantise(dtype: np.dtype, x: Array, scales: Array | None = None) -> tuple[Array, Array]:
    """Returns `x` in `dtype`, and its float32 scales with a head dim of 1: by default one for each token and head."""
    x = _without_derivative(x) if dtype in storage.QUANTISED_DTYPES else x
    x = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
    largest = float(jnp.iinfo(dtype).max if dtype == np.int8 else jnp.finfo(dtype).max)
    if scales is None:
        # A row that is not finite gets a scale that is not finite either.
        scales = _row_maxima(abs(x)) / (largest if dtype in storage.QUANTISED_DTYPES else 1)
    x = (x / jnp.where(scales == 0, 1, scales).astype(x.dtype)).clip(-largest, largest)
    return (jnp.round(x) if dtype == np.int8 else x).astype(dtype), scales.astype(np.float32)


def _row_maxima(x: Array) -> Array:
    """XLA's CPU backend writes the whole operand of a reduction to memory, so there the rows are first halved."""
    along_rows = functools.partial(jnp.max, axis=-1, keepdims=True)
    if not isinstance(x.shape[-1], int) or x.shape[-1] % 2**_FOLDS or jax.typeof(x).sharding.spec[-1]:
        return along_rows(x)

    def folded(x: Array) -> Array:
        for _ in range(_FOLDS):
            x = jnp.maximum(*jnp.split(x, 2, axis=-1))
        return along_rows(x)

    return lax.platform_dependent(x, cpu=folded, default=along_rows)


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
    layout: Layout,
    buffer: Array,
    tokens: Array,
    slots: Array,
    pages: Array | None,
    layer: Array | None,
    is_nan: Array | None = None,
) -> Array:
    """Returns `buffer` with each token in its slot. A token with any index out of range, such as -1, is left out.

    Args:
        buffer: laid out as the tokens are, or with `pages` [pages, page size, heads, ...]. A `layer` axis comes first.
        tokens: keys or values in `layout`, or their scales, which lack the head dim.
        slots, pages: per-token arrays of int32. Without pages, the slots of one example must differ.
        layer: an int32 scalar.
        is_nan: a per-token array that flags the tokens to store as NaN. On a CPU, that saves a pass over them all.
    """
    indices = [x for x in (pages, slots, is_nan) if x is not None]
    heads = []
    if layout is Layout.HEADS_FIRST:  # XLA transposes the whole buffer unless the addressed axes are its first ones.
        heads, indices = [slots.ndim - 1], [jnp.expand_dims(x, -2) for x in indices]
    rank = indices[0].ndim
    token_axis = layout.token_axis % rank
    paired = [None if axis == token_axis else axis for axis in range(rank)] if pages is None else [None, None, *heads]
    slot_axis = token_axis if pages is None else 1
    if layer is not None:
        paired, indices, slot_axis = [None, *paired], [layer.reshape((1,) * rank), *indices], slot_axis + 1
    axes = ScatterAxes(
        tuple(paired), token_axis, slot_axis, is_one_to_one=pages is None, has_nan_flags=is_nan is not None
    )
    return _write(axes, buffer, tokens.astype(buffer.dtype), *indices)


def _write(axes: ScatterAxes, buffer: Array, tokens: Array, *indices: Array) -> Array:
    if 0 in (buffer.size, tokens.size):
        return buffer
    spec, mesh = jax.typeof(buffer).sharding.spec, meshes.mesh_of(*map(jax.typeof, (buffer, tokens, *indices)))
    # A loop over the tokens would gather a buffer whose examples or heads lie on several devices.
    may_be_split = set(axes.paired) != {None} and (any(spec[: len(axes.paired)]) or mesh.auto_axes)
    write = scatter.with_xla if may_be_split else _bind_scatter
    return meshes.by_propagation(write, spec, buffer, tokens, *indices, axes=axes)


def _bind_scatter(*operands: Array, axes: ScatterAxes) -> Array:
    return _scatter_p.bind(*meshes.varying_alike(operands), axes=axes)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], axes: ScatterAxes) -> tuple[Array, Array]:
    """The tangent is the scatter's, which JAX can transpose and differentiate again."""
    buffer, tokens, *indices = primals
    directions = tuple(map(ad.instantiate_zeros, tangents[:2]))
    _, tangent = jax.jvp(lambda *written: scatter.with_xla(*written, *indices, axes=axes), (buffer, tokens), directions)
    return _scatter_p.bind(*primals, axes=axes), tangent


def _transpose(
    cotangent: Array | ad.Zero, *operands: Array | ad.UndefinedPrimal, axes: ScatterAxes
) -> list[Array | None]:
    """Only `jax.linear_transpose` comes here, since a gradient transposes the scatter that `_jvp` gives."""
    written = [ad.zeros_like_aval(x.aval) if isinstance(x, ad.UndefinedPrimal) else x for x in operands]
    _, pull_back = jax.vjp(lambda *linear: scatter.with_xla(*linear, *written[2:], axes=axes), *written[:2])
    cotangents = [*pull_back(ad.instantiate_zeros(cotangent)), *[None] * len(written[2:])]
    return [each if ad.is_undefined_primal(x) else None for each, x in zip(cotangents, operands, strict=True)]


def _batch(
    axis: Any, operands: Sequence[Array], mapped: Sequence[int | None], axes: ScatterAxes
) -> tuple[Array, int | None]:
    """The mapped axis becomes a leading axis that the tokens and the buffer share."""
    if all(dim is None for dim in mapped):
        return _scatter_p.bind(*operands, axes=axes), None
    pairs = zip(operands, mapped, strict=True)
    operands = [batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in pairs]
    paired = (0, *(None if source is None else source + 1 for source in axes.paired))
    axes = axes._replace(paired=paired, token_axis=axes.token_axis + 1, slot_axis=axes.slot_axis + 1)
    return _write(axes, *operands), 0


# XLA's scatter, except on a CPU. What runs there has no derivative, so JAX's transformations must never see it.
# A `custom_jvp` would not ensure that: differentiating a `scan` inlines it, and the next derivative meets its body.
_scatter_p = Primitive("jax_attn_scatter")
_scatter_p.def_abstract_eval(lambda buffer, *_, axes: buffer)
_scatter_p.def_impl(functools.partial(xla.apply_primitive, _scatter_p))
ad.primitive_jvps[_scatter_p] = _jvp
ad.primitive_transposes[_scatter_p] = _transpose
batching.fancy_primitive_batchers[_scatter_p] = _batch
mlir.register_lowering(_scatter_p, mlir.lower_fun(scatter.with_xla, multiple_results=False))
mlir.register_lowering(_scatter_p, scatter.lower_for_cpu, platform="cpu")

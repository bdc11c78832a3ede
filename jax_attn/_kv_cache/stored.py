"""A KV cache in its stored form: how tokens are quantised into it, and how the kernels are told to read it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import arguments, checks, shapes
from jax_attn._api.arguments import PreparedCall
from jax_attn._problem import Option, storage
from jax_attn._problem.operands import KEY, QUERY, VALUE


class StoredKV(NamedTuple):
    """Keys and values as they are stored. Each array has the query's batch axes, or size 1 there.

    With a `layer`, the keys, the values and their scales have a leading axis of layers.
    """

    key: Array  # Laid out as for `dot_product_attention`; or with a `page_table`, as `merge_page_axes` returns it.
    value: Array | int  # For MLA, an integer: how many of the key's leading features are the value.
    key_scales: Array | None  # Laid out as the keys, with a head dim of 1. Any axis but the heads may have size 1.
    value_scales: Array | None
    layer: Array | None  # A scalar within the stack.
    page_table: Array | None  # [*B, pages], within the pool.
    page_size: int
    query_starts: Array | None = None  # [B], for a varlen query of [1, tokens, N, D].

    def prepare_call(self, query: Array, given: Mapping[str, Any]) -> PreparedCall:
        """`given` has every other argument of `dot_product_attention`. The query has at least one batch axis."""
        layout = checks.layout(given["time_major"], given["heads_first"])
        sizes = shapes.call_shape(query, query, layout)
        if self.page_table is None:
            sizes = replace(sizes, keys=self.key.shape[self.layer is not None :][layout.length_axis])
        else:
            sizes = replace(sizes, keys=self.page_table.shape[-1] * self.page_size)
        if self.query_starts is not None:
            sizes = replace(sizes, batch=self.query_starts.shape)

        scales = [x if x is None else x.astype(sizes.accumulation_dtype) for x in (self.key_scales, self.value_scales)]
        operands = {
            storage.Pages(self.page_size): self.page_table,
            storage.Layers(): None if self.layer is None else sizes.shared_by_batch(self.layer),
            storage.KeyScales(): scales[0],
            storage.ValueScales(): scales[1],
            storage.Ragged(): self.query_starts,
        }
        options: dict[Option, tuple[Array, ...]] = {storage.Stored(): ()}
        options |= {option: (x,) for option, x in operands.items() if x is not None}
        if isinstance(self.value, int):
            options[storage.Latent(self.value)] = ()
        arrays = {QUERY: query, KEY: self.key, VALUE: self.key if isinstance(self.value, int) else self.value}
        return arguments.prepare_options(given, arrays, sizes, options)


def merge_page_axes(x: Array) -> Array:
    """Reshapes pages, [*layers, P, Z, K, D], to one example's slots, [*layers, 1, P * Z, K, D]."""
    (*layers, pages, page_size, heads, dim), sharding = x.shape, jax.typeof(x).sharding
    spec = tuple(sharding.spec)
    merged = sharding.update(spec=jax.P(*spec[:-4], None, None, *spec[-2:])) if any(spec) else None
    return jax.lax.reshape(x, (*layers, 1, pages * page_size, heads, dim), out_sharding=merged)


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

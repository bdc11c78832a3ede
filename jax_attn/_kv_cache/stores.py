"""Attention to a cache as it is stored. `paged_attention` and the modules' caches have this in common."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import arguments, checks, shapes
from jax_attn._api.arguments import PreparedCall
from jax_attn._problem import storage
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.option import Option
from jax_attn._problem.shapes import CallShape


class Store(NamedTuple):
    """Its arrays have the query's batch axes, or size 1 there, and before all a layer axis if there is a `layer`."""

    key: Array  # Laid out as for `dot_product_attention`; or with a `page_table`, a pool's slots in place of the keys.
    value: Array | int  # An integer is how many of the key's features are the value.
    key_scales: Array | None = None  # Likewise, with a head dim of 1. Any axis but the heads may have size 1.
    value_scales: Array | None = None
    layer: Array | None = None  # A scalar within the stack.
    page_table: Array | None = None  # [*B, pages], within the pool.
    page_size: int = 1
    query_starts: Array | None = None  # [B], for a query of [1, tokens, N, D].

    def options(self, sizes: CallShape) -> dict[Option, tuple[Array, ...]]:
        key_scales, value_scales = (
            x if x is None else x.astype(sizes.accumulation_dtype) for x in (self.key_scales, self.value_scales)
        )
        found: dict[Option, tuple[Array | None, ...]] = {
            storage.Stored(): (),
            storage.Pages(self.page_size): (self.page_table,),
            storage.Layers(): (None if self.layer is None else sizes.shared_by_batch(self.layer),),
            storage.KeyScales(): (key_scales,),
            storage.ValueScales(): (value_scales,),
            storage.Ragged(): (self.query_starts,),
        }
        if isinstance(self.value, int):
            found[storage.Latent(self.value)] = ()
        return {
            option: tuple(x for x in operands if x is not None)
            for option, operands in found.items()
            if not any(x is None for x in operands)
        }


def prepare(query: Array, store: Store, given: Mapping[str, Any]) -> PreparedCall:
    """`given` has every other argument of `dot_product_attention`. The query has at least one batch axis."""
    layout = checks.layout(given["time_major"], given["heads_first"])
    sizes = shapes.call_shape(query, query, layout)
    if store.page_table is None:
        sizes = replace(sizes, keys=store.key.shape[store.layer is not None :][layout.length_axis])
    else:
        sizes = replace(sizes, keys=store.page_table.shape[-1] * store.page_size)
    if store.query_starts is not None:
        sizes = replace(sizes, batch=store.query_starts.shape)
    arrays = {QUERY: query, KEY: store.key, VALUE: store.key if isinstance(store.value, int) else store.value}
    return arguments.prepare_options(given, arrays, sizes, store.options(sizes))


def quantised(x: Array, dtype: np.dtype, scales: Array | None = None) -> tuple[Array, Array]:
    """`x` as it is stored, and its float32 scales with a head dim of 1. By default each row gets its own."""
    x = _without_derivative(x) if dtype in storage.QUANTISED_DTYPES else x
    x = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
    largest = float(jnp.iinfo(dtype).max if dtype == np.int8 else jnp.finfo(dtype).max)
    if scales is None:
        # A row that is not finite gets a scale that says so.
        scales = abs(x).max(axis=-1, keepdims=True) / (largest if dtype in storage.QUANTISED_DTYPES else 1)
    x = (x / jnp.where(scales == 0, 1, scales).astype(x.dtype)).clip(-largest, largest)
    return (jnp.round(x) if dtype == np.int8 else x).astype(dtype), scales.astype(np.float32)


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    """JAX would give integers a gradient of 0, and round float8's to 0 wherever it is small."""
    return x


@_without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "int8 and float8 caches are for inference, and have no derivative. Train with a cache of 16 or 32 bits, or put "
        "`jax.lax.stop_gradient` around the tokens."
    )

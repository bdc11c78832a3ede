"""The arrays of a KV cache. Their names, shapes and meanings are stored formats: see docs/generation.md."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding
from jax.typing import DTypeLike

from jax_attn._kv_cache.spec import CacheSpec
from jax_attn._problem import Layout
from jax_attn._problem.storage import QUANTISED_DTYPES

SCALES = ("key_scales", "value_scales")
ROLLING = ("slot_tokens", "slot_positions", "kept_from")
VARIABLES = ("cached_key", "cached_value", "key_pages", "value_pages", "cache_index", *SCALES, *ROLLING)
_DEFAULT_PAGE_SIZE = 16


def buffer_names(spec: CacheSpec) -> tuple[str, str]:
    """The names of the variables that hold the keys and the values. The dense ones are Flax's."""
    return ("key_pages", "value_pages") if spec.kind == "paged" else ("cached_key", "cached_value")


def empty_variables(
    spec: CacheSpec,
    layout: Layout,
    shapes: Sequence[Sequence[int]],
    dtype: np.dtype,
    layers: tuple[int, ...],
    sharding: Sharding | None,
) -> dict[str, Array]:
    """For keys and values of these `shapes`, with this `sharding`. The other variables are sharded to match."""
    batch, length, heads = layout.batch_shape(shapes[0]), shapes[0][layout.length_axis], shapes[0][layout.head_axis]
    of_layers: Sequence[object] = ()  # Like each `of_` below, the mesh axes that these axes are split over.
    of_buffers: Sequence[Any] = [None] * (4 if spec.kind == "paged" else len(shapes[0]))
    if isinstance(sharding, NamedSharding):
        entries = [*sharding.spec, *[None] * (len(layers) + len(of_buffers) - len(sharding.spec))]
        of_layers, of_buffers = entries[: len(layers)], entries[len(layers) :]

    def zeros(shape: Sequence[int], dtype: DTypeLike, mesh_axes: Sequence[object]) -> Array:
        own = sharding.update(spec=jax.P(*of_layers, *mesh_axes)) if isinstance(sharding, NamedSharding) else sharding
        return jnp.zeros((*layers, *shape), dtype, device=own)

    if spec.kind == "paged":
        size = spec.page_size or _DEFAULT_PAGE_SIZE
        pages = -(-spec.slots // size) if spec.slots else math.prod(batch) * -(-length // size)
        rows: Sequence[int] = (pages, size, heads)
        of_batch: Sequence[Any] = [None] * len(batch)
    else:
        rows, of_batch = layout.shape(batch, spec.slots or length, heads, 0)[:-1], layout.batch_shape(of_buffers)

    variables = {"cache_index": zeros(batch, jnp.int32, of_batch)}
    for name, scales, shape in zip(buffer_names(spec), SCALES, shapes, strict=True):
        variables[name] = zeros((*rows, shape[-1]), dtype, of_buffers)
        if dtype in QUANTISED_DTYPES:
            variables[scales] = zeros(rows, jnp.float32, of_buffers[:-1])
    if spec.kind == "rolling" and spec.slots:
        of_slots = layout.token_shape(of_batch, of_buffers[layout.length_axis])
        variables |= {name: zeros(layout.token_shape(batch, spec.slots), jnp.int32, of_slots) for name in ROLLING[:2]}
        variables["kept_from"] = zeros(batch, jnp.int32, of_batch)
    return variables

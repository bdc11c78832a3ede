"""The kinds of KV cache, and the arrays of each. Those are stored formats: see docs/reference/formats.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding
from jax.typing import DTypeLike

from jax_attn._api import checks
from jax_attn._problem import Layout
from jax_attn._problem.storage import QUANTISED_DTYPES, STORED_DTYPES

CacheKind = Literal["dense", "rolling", "paged", "cross"]
SCALES = ("key_scales", "value_scales")
ROLLING = ("slot_tokens", "slot_positions", "kept_from")
VARIABLES = ("cached_key", "cached_value", "key_pages", "value_pages", "cache_index", *SCALES, *ROLLING)
_DEFAULT_PAGE_SIZE = 16


@dataclass(frozen=True)
class CacheSpec:
    """Chooses the kind of KV cache. Pass it as a module's `cache_spec`, or as the `spec` of `KVCache.create`.

    Attributes:
        kind: `"dense"` keeps every token. `"rolling"` keeps only the latest tokens, for sliding-window attention.
            `"paged"` keeps a pool of pages that all sequences share, and needs a `page_table` in each call. `"cross"`
            keeps an encoder's keys and values, for cross-attention.
        dtype: The dtype of the stored keys and values. `jnp.int8` and `jnp.float8_e4m3fn` make a quantized cache, with
            one scale per token and head. In a module, the default is the module's dtype.
        slots: How many tokens the cache holds per sequence or, if it is paged, for all sequences together. The default
            comes from the shape that the cache is created with. A rolling cache has no default: pass the window's
            left side plus the largest number of tokens in one call.
        page_size: The number of tokens in a page of a paged cache. The default is 16.
        latent_dim: Makes a latent cache, for multi-head latent attention (MLA). It stores only keys, whose first
            `latent_dim` features are also the values. It may be dense or paged. This is for `KVCache`:
            `LatentAttention` sets it by itself.
    """

    kind: CacheKind = "dense"
    dtype: DTypeLike | None = None
    slots: int | None = None
    page_size: int | None = None
    latent_dim: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("kind", self.kind, get_args(CacheKind))
        for name in ("slots", "page_size", "latent_dim"):
            if (size := getattr(self, name)) is not None:
                checked_size(name, size)
        if self.kind == "rolling" and self.slots is None:
            raise ValueError("A rolling cache needs `slots`: the window's left side, plus the most tokens in one call.")
        if self.kind != "paged" and self.page_size is not None:
            raise ValueError(f"`page_size` is for `kind='paged'`, and this is {self.kind!r}. Leave it out.")
        if self.latent_dim is not None and self.kind not in ("dense", "paged"):
            raise ValueError(f"A latent cache, with a `latent_dim`, cannot be {self.kind!r}. Use 'dense' or 'paged'.")
        if self.dtype is not None:
            checked_dtype(self.dtype)


def checked_dtype(dtype: DTypeLike) -> np.dtype:
    if (dtype := jnp.dtype(dtype)) not in (*STORED_DTYPES, np.float64):
        raise TypeError(f"A cache's `dtype` cannot be {dtype}. Use one of {', '.join(map(str, STORED_DTYPES))}.")
    return dtype


def checked_spec(name: str, spec: object) -> CacheSpec:
    """None stands for a dense cache."""
    if not isinstance(spec, CacheSpec | None):
        raise TypeError(f"`{name}` must be a `jax_attn.CacheSpec`, got {spec!r}.")
    return spec or CacheSpec()


def checked_size(name: str, size: object) -> int:
    if (size := checks.integer(name, size)) < 1:
        raise ValueError(f"`{name}` must be at least 1, got {size}.")
    return size


def buffer_names(spec: CacheSpec) -> tuple[str, ...]:
    """The names of the variables that hold the keys and, unless the cache is latent, the values."""
    names = ("key_pages", "value_pages") if spec.kind == "paged" else ("cached_key", "cached_value")  # As in Flax.
    return names if spec.latent_dim is None else names[:1]


def scale_names(spec: CacheSpec) -> tuple[str, ...]:
    """The names of the buffers' scales, which only a quantised cache has."""
    return SCALES[: len(buffer_names(spec))]


def empty_variables(
    spec: CacheSpec, layout: Layout, shapes: Sequence[Sequence[int]], layers: tuple[int, ...], sharding: Sharding | None
) -> dict[str, Array]:
    """For keys and values of these `shapes`, with this `sharding`. The other variables are sharded to match."""
    batch, length, heads = layout.batch_shape(shapes[0]), shapes[0][layout.length_axis], shapes[0][layout.head_axis]
    of_layers: Sequence[object] = ()  # Like each `of_` below, the mesh axes that these axes are split over.
    of_buffers: Sequence[Any] = [None] * (4 if spec.kind == "paged" else len(shapes[0]))
    if isinstance(sharding, NamedSharding):
        entries = [*sharding.spec, *[None] * (len(layers) + len(of_buffers) - len(sharding.spec))]
        of_layers, of_buffers = entries[: len(layers)], entries[len(layers) :]

    def zeros(shape: Sequence[int], dtype: DTypeLike | None, mesh_axes: Sequence[object]) -> Array:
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
    for name, scales, shape in zip(buffer_names(spec), SCALES, shapes, strict=False):
        variables[name] = zeros((*rows, shape[-1]), spec.dtype, of_buffers)
        if jnp.dtype(spec.dtype) in QUANTISED_DTYPES:
            variables[scales] = zeros(rows, jnp.float32, of_buffers[:-1])
    if spec.kind == "rolling" and spec.slots:
        of_slots = layout.token_shape(of_batch, of_buffers[layout.length_axis])
        variables |= {name: zeros(layout.token_shape(batch, spec.slots), jnp.int32, of_slots) for name in ROLLING[:2]}
        variables["kept_from"] = zeros(batch, jnp.int32, of_batch)
    return variables

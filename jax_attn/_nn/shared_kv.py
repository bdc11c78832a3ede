"""The keys and values that one layer hands to others, as in Gemma 4 and cross-layer attention."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jax import Array

from jax_attn._kv_cache.batch_layout import BatchLayout
from jax_attn._kv_cache.layer_cache import Chunk, LayerCache
from jax_attn._kv_cache.spec import CacheSpec, buffer_names
from jax_attn._problem import Layout


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SharedKV:
    """One layer's keys and values, for other layers to attend to. See [Shared keys and values][shared-keys-and-values].

    A layer's call returns one with `return_kv=True`, and another takes it as `shared_kv`. In training it holds the keys
    and values, after their norms and RoPE. In decoding it refers to the layer's cache, and copies nothing.

    It is a pytree, so it can enter and leave `jit`, `scan` and `remat`. Use it within the step that made it. Its fields
    are private, and it is not a stored format.
    """

    _variables: dict[str, Array]  # The cache's, or else the call's keys and values under the names of a dense cache.
    _location: dict[str, Array]  # Those that apply of `page_table`, `layer`, and the chunk's `first_key` and `lengths`.
    _layout: Layout = field(metadata={"static": True})
    _spec: CacheSpec | None = field(default=None, metadata={"static": True})  # None without a cache.
    _new_tokens: int = field(default=0, metadata={"static": True})  # How many the call appended, padding included.


def share_heads(key: Array, value: Array, layout: Layout) -> SharedKV:
    return SharedKV(dict(zip(buffer_names(CacheSpec()), (key, value), strict=True)), {}, layout)


def share_cache(cache: LayerCache, chunk: Chunk) -> SharedKV:
    """The `cache` already holds the `chunk`."""
    location = {"page_table": cache.page_table, "layer": cache.layer}
    if cache.spec.kind == "cross":  # Its keys are a sequence of their own, so readers need not know which are new.
        return SharedKV(cache.variables, _arrays_in(location), cache.axes.layout, cache.spec)
    placed = {**location, "first_key": chunk.first_key, "lengths": chunk.key_lengths}
    return SharedKV(cache.variables, _arrays_in(placed), cache.axes.layout, cache.spec, chunk.padded_keys)


def _arrays_in(values: Mapping[str, object]) -> dict[str, Array]:
    return {name: x for name, x in values.items() if isinstance(x, Array)}


class OpenedKV(NamedTuple):
    """A `SharedKV` as a reading layer sees it."""

    key: Array  # As it is stored, like the next.
    value: Array
    cache: LayerCache | None
    first_key: Array | None  # The number of the first token that the sharing layer appended. None for a cross cache.
    lengths: Array | None  # How many of the `new_tokens` are not padding. None means all.
    new_tokens: int

    def head_shape(self, layout: Layout) -> tuple[int, int, int]:
        """The number of key/value heads, the head dim, and the values' head dim."""
        is_paged = self.cache is not None and self.cache.page_table is not None
        return self.key.shape[-2 if is_paged else layout.head_axis], self.key.shape[-1], self.value.shape[-1]


def open_shared(shared: SharedKV, layout: Layout) -> OpenedKV:
    """For a layer with this `layout`."""
    if shared._layout is not layout:
        raise ValueError(
            f"`shared_kv` is {shared._layout}, but this layer is {layout}. Give both layers the same `time_major` and "
            "`heads_first`."
        )
    key, value = (shared._variables[name] for name in buffer_names(shared._spec or CacheSpec()))
    location, cache = shared._location, None
    if shared._spec is not None:
        layer, table = location.get("layer"), location.get("page_table")
        batch = layout.batch_shape(key.shape[layer is not None :]) if table is None else table.shape[:-1]
        cache = LayerCache(shared._spec, BatchLayout(layout, batch), shared._variables, layer, table)
    return OpenedKV(key, value, cache, location.get("first_key"), location.get("lengths"), shared._new_tokens)

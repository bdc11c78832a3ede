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

    It is a pytree, so it can enter and leave `jit`, `scan` and `remat`. Use it within the step that made it, and pass
    it on as it is. It is not a stored format, and its attributes may change between releases.

    Attributes:
        variables: The cache's arrays, or else the call's keys and values under the names of a dense cache.
        location: The arrays that say where the newest tokens are: the `page_table`, the `layer` in a stack, the number
            of the `first_key` that the call appended, and the `lengths` without padding. Each is there if it applies.
        layout: The layout of the layer that made it.
        spec: The kind of cache, or None without one.
        new_tokens: How many tokens the call appended, padding included.
    """

    variables: dict[str, Array]
    location: dict[str, Array]
    layout: Layout = field(metadata={"static": True})
    spec: CacheSpec | None = field(default=None, metadata={"static": True})
    new_tokens: int = field(default=0, metadata={"static": True})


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
    if shared.layout is not layout:
        raise ValueError(
            f"`shared_kv` is {shared.layout}, but this layer is {layout}. Give both layers the same `time_major` and "
            "`heads_first`."
        )
    key, value = (shared.variables[name] for name in buffer_names(shared.spec or CacheSpec()))
    location, cache = shared.location, None
    if shared.spec is not None:
        layer, table = location.get("layer"), location.get("page_table")
        batch = layout.batch_shape(key.shape[layer is not None :]) if table is None else table.shape[:-1]
        cache = LayerCache(shared.spec, BatchLayout(layout, batch), shared.variables, layer, table)
    return OpenedKV(key, value, cache, location.get("first_key"), location.get("lengths"), shared.new_tokens)

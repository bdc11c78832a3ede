"""One layer's view of a KV cache during one call: what every kind of cache reads and writes through."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import eager_calls, integers
from jax_attn._kv_cache.batch_layout import BatchLayout
from jax_attn._kv_cache.spec import SCALES, CacheSpec, buffer_names
from jax_attn._kv_cache.writer import quantise, write_tokens
from jax_attn._problem import Layout, meshes


class Chunk(NamedTuple):
    """Where one call's queries and new keys lie in each example's sequence. Each array broadcasts to the batch."""

    first_query: Array | int
    first_key: Array | int
    query_lengths: Array | int  # Without padding, like the next. An int says that there is none.
    key_lengths: Array | int
    padded_queries: int  # The size of the length axis, like the next.
    padded_keys: int


# How a chunk's queries attend to the whole cache: the options for `dot_product_attention`, in place of those that
# described the chunk alone; and [*batch], whether an example needs something that the cache lacks.
CacheRead = tuple[dict[str, object], Array]


@dataclass(frozen=True)
class LayerCache:
    spec: CacheSpec
    axes: BatchLayout
    variables: dict[str, Array]
    layer: Array | None  # If the variables are stacked by layer, which entry of their leading axis is this call's.
    page_table: Array | None

    @property
    def buffers(self) -> tuple[Array, ...]:
        """The keys and the values as they are stored, with all layers. A latent cache has only the keys."""
        return tuple(self.variables[name] for name in buffer_names(self.spec))

    @property
    def has_plain_keys(self) -> bool:
        """Whether the first buffer is an ordinary array of keys: not paged, stacked or quantised."""
        return self.layer is None and self.page_table is None and SCALES[0] not in self.variables

    @property
    def is_plain(self) -> bool:
        """Whether the buffers are ordinary keys and values, which any attention function can take."""
        return self.has_plain_keys and self.spec.latent_dim is None

    @property
    def capacity(self) -> int:
        """How many tokens each example has room for."""
        if self.page_table is not None:
            return self.page_table.shape[-1] * self.buffers[0].shape[-3]
        return self.buffers[0].shape[self.layer is not None :][self.axes.layout.length_axis]

    @property
    def index(self) -> Array:
        """[*batch]: how many tokens each example has been given. A cache that Flax filled has one scalar."""
        return self.get("cache_index")

    def index_after(self, lengths: Array | int) -> Array:
        """The index with so many more tokens. A negative one is a mistake, and stays so that later calls show it."""
        return self.index + jnp.where(self.index < 0, 0, lengths)

    def get(self, name: str) -> Array:
        """This layer's part of a small variable."""
        x = self.variables[name]
        if self.layer is None:
            return x
        return jax.lax.dynamic_index_in_dim(meshes.whole_along(x, 0), self.layer, keepdims=False)

    def set(self, **changed: Array) -> Self:
        """Returns the cache with this layer's part of some small variables replaced."""
        if self.layer is not None:
            changed = {
                name: write_tokens(Layout.BATCH_MAJOR, self.variables[name], x[None], self.layer[None], None, None)
                for name, x in changed.items()
            }
        return replace(self, variables=self.variables | changed)

    def write(self, key: Array, value: Array, slots: Array, pages: Array | None = None) -> Self:
        """Returns the cache with each token in its slot, quantised if need be. The slot -1 leaves a token out."""
        tokens = dict(zip(buffer_names(self.spec), (key, value), strict=False))
        for name, scales in zip(tuple(tokens), SCALES, strict=False):
            if scales in self.variables:
                tokens[name], own = quantise(self.variables[name].dtype, tokens[name])
                tokens[scales] = own[..., 0]
        changed = {
            name: write_tokens(self.axes.layout, self.variables[name], x, slots, pages, self.layer)
            for name, x in tokens.items()
        }
        return replace(self, variables=self.variables | changed)

    def require_fit(self, key: Array, value: Array) -> None:
        """Checks the shapes of new keys and values."""
        layout = self.axes.layout
        for name, buffer, new in zip(("keys", "values"), self.buffers, (key, value), strict=False):
            own, row = buffer.shape[self.layer is not None :], (new.shape[layout.head_axis], new.shape[-1])
            if self.page_table is not None:
                fits = own[2:] == row
            else:
                fits = len(own) == new.ndim and own == layout.shape(self.axes.batch, self.capacity, *row)
            if not fits:
                raise ValueError(
                    f"The cache holds {name} of shape {buffer.shape} and cannot take new ones of shape {new.shape}: "
                    f"in {layout}, only the length may differ. Initialise the cache for this batch. For a stack of "
                    "layers' caches, pass `layer`, or to a module `cache_layer`."
                )

    def require_room(self, index: Array, lengths: Array | int) -> None:
        """Raises if `index` is past the end. Under `jit` all that is known is the size of a chunk without padding."""
        eager_calls.defer_check(lambda: index > self.capacity)
        most = lengths if isinstance(lengths, int) else 0
        if not isinstance(largest := index.max(initial=0), jax.core.Tracer):
            most = int(largest)
        if not jax.export.is_symbolic_dim(self.capacity) and most > self.capacity:
            raise ValueError(
                f"The cache has room for {self.capacity} tokens, and this call needs room for {most}. "
                "Initialise it for the longest prompt plus all the tokens to be generated."
            )


def raise_if_known(is_invalid: Array, fault: str) -> None:
    """Raises if any example is invalid. A traced flag cannot raise, so the caller must also poison those examples."""
    eager_calls.defer_check(lambda: is_invalid)
    if not isinstance(is_invalid, jax.core.Tracer) and is_invalid.any():
        raise ValueError(f"{int(is_invalid.sum())} of the examples {fault}")


def mask_covers(options: Mapping[str, object], keys: int) -> bool:
    """Whether the call has a mask whose key axis has that size."""
    return getattr(options.get("mask"), "shape", ())[-1:] == (keys,)


def window_left(options: Mapping[str, object]) -> Array | None:
    """The left side of the call's window, if it has one. A negative side is unlimited."""
    window: Any = options.get("local_window_size")
    is_pair = isinstance(window, tuple | list) or np.ndim(window) > 0
    left = window[0] if is_pair else window
    left = min(left, integers.INT32.max) if isinstance(left, int) else left
    return None if left is None else integers.clamp(integers.as_integers("local_window_size", left))

"""The key/value caches. Their variables' names, shapes and meanings are stored formats: see docs/generation.md."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, Sharding
from jax.typing import DTypeLike

from jax_attn._api import integers
from jax_attn._kv_cache.places import checked_layer
from jax_attn._kv_cache.stores import quantised
from jax_attn._kv_cache.writing import put_rows
from jax_attn._nn import cache_write
from jax_attn._nn.cache_spec import CacheSpec, checked_dtype
from jax_attn._nn.layout import Layout
from jax_attn._problem import meshes
from jax_attn._problem.storage import QUANTISED_DTYPES

Arrays = dict[str, Array]
SCALES = ("key_scales", "value_scales")
_ROLLING = ("slot_tokens", "slot_positions", "kept_from")
VARIABLES = ("cached_key", "cached_value", "key_pages", "value_pages", "cache_index", *SCALES, *_ROLLING)
_PAGE_SIZE = 16


def checked_spec(spec: Any) -> CacheSpec:
    if not isinstance(spec, CacheSpec | None):
        raise TypeError(f"`cache_spec` must be a `jax_attn.CacheSpec`, got {spec!r}.")
    return spec or CacheSpec()


def buffers_of(spec: CacheSpec) -> tuple[str, str]:
    """The names of the keys and the values. The dense ones are Flax's."""
    return ("key_pages", "value_pages") if spec.kind == "paged" else ("cached_key", "cached_value")


def empty(
    spec: CacheSpec, shapes: Sequence[Sequence[int]], dtype: DTypeLike, time_major: bool, sharding: Sharding | None
) -> Arrays:
    """For keys and values of these `shapes`. The other variables are sharded as those are."""
    dtype, layout = checked_dtype(dtype), Layout.of(tuple(shapes[0]), time_major)
    length = shapes[0][layout.length_axis]
    leading: tuple[int, ...]
    batch_axes: Sequence[int | None]
    if spec.kind == "paged":
        size = spec.page_size or _PAGE_SIZE
        pages = -(-spec.slots // size) if spec.slots else math.prod(layout.batch) * -(-length // size)
        leading, batch_axes = (pages, size), [None] * len(layout.batch)
    else:
        leading = layout.per_token(spec.slots or length)
        batch_axes = range(time_major, time_major + len(layout.batch))

    def zeros(shape: Sequence[int], dtype: DTypeLike, axes: Sequence[int | None]) -> Array:
        """`axes` says which of the buffers' each one is."""
        if not isinstance(sharding, NamedSharding):
            return jnp.zeros(shape, dtype, device=sharding)
        of_buffers = (*sharding.spec, *[None] * (len(leading) + 2))
        own = jax.P(*(None if at is None else of_buffers[at] for at in axes))
        return jnp.zeros(shape, dtype, device=sharding.update(spec=own))

    variables = {"cache_index": zeros(layout.batch, jnp.int32, batch_axes)}
    for name, scales, (*_, heads, dim) in zip(buffers_of(spec), SCALES, shapes, strict=True):
        variables[name] = zeros((*leading, heads, dim), dtype, range(len(leading) + 2))
        if dtype in QUANTISED_DTYPES:
            variables[scales] = zeros((*leading, heads), jnp.float32, range(len(leading) + 1))
    if spec.kind == "rolling":
        variables |= {name: zeros(leading, jnp.int32, range(len(leading))) for name in _ROLLING[:2]}
        variables["kept_from"] = zeros(layout.batch, jnp.int32, batch_axes)
    return variables


def empty_like(spec: CacheSpec, key: Array, value: Array, time_major: bool) -> Arrays:
    """It lies where the keys do, and inside `shard_map` varies as they and the values do."""
    sharding: Any
    if isinstance(key, jax.core.Tracer):
        sharding = jax.typeof(key).sharding if any(jax.typeof(key).sharding.spec) else None
    else:
        sharding = key.sharding if key.committed else None
    if isinstance(sharding, NamedSharding) and spec.kind == "paged":
        sharding = sharding.update(spec=jax.P(None, None, *tuple(sharding.spec)[key.ndim - 2 :]))
    dtype = key.dtype if spec.dtype is None else spec.dtype
    variables = empty(spec, (key.shape, value.shape), dtype, time_major, sharding)
    sources = dict(zip((*buffers_of(spec), *SCALES), (key, value, key, value), strict=True))
    return {
        name: meshes.varying_as([jax.typeof(sources[name])], x) if name in sources else x
        for name, x in variables.items()
    }


@dataclass(frozen=True)
class Cache:
    """A module's variables, with what a call says of them."""

    spec: CacheSpec
    variables: Arrays
    layer: Array | None  # Which entry of their leading axis is this call's, if they are those of a stack of layers.
    page_table: Array | None

    @classmethod
    def of(cls, spec: CacheSpec, find: Callable[[str], Any], layer: Any, page_table: Any) -> "Cache":
        """`find` gives a variable's value, or None."""
        variables = {name: jnp.asarray(x) for name in VARIABLES if (x := find(name)) is not None}
        key = variables.get(buffers_of(spec)[0])
        expected = {*buffers_of(spec), "cache_index", *_ROLLING * (spec.kind == "rolling")}
        if variables.keys() != expected | set(SCALES * (key is not None and key.dtype in QUANTISED_DTYPES)):
            raise ValueError(
                f"The cache has the variables {', '.join(variables)}, which are not those of the layer's `cache_spec`, "
                f"{spec}. Initialise it again."
            )
        if (page_table is None) == (spec.kind == "paged"):
            raise ValueError("A paged cache needs a `page_table` with each call, and no other `cache_spec` takes one.")
        if layer is not None:
            if len(sizes := {x.shape[:1] for x in variables.values()}) > 1 or sizes == {()}:
                raise ValueError(
                    "With `cache_layer`, each of the cache's variables must have a leading axis of layers."
                )
            layer = checked_layer("cache_layer", layer, *sizes.pop())
        if page_table is not None:
            page_table = integers.clamp(integers.as_integers("page_table", page_table))
        return cls(spec, variables, layer, page_table)

    @property
    def buffers(self) -> tuple[Array, Array]:
        key, value = (self.variables[name] for name in buffers_of(self.spec))
        return key, value

    @property
    def is_plain(self) -> bool:
        """Whether its buffers are simply keys and values, which any `attention_fn` can take."""
        return self.layer is None and self.page_table is None and SCALES[0] not in self.variables

    @property
    def index(self) -> Array:
        """[*B]: how many tokens each example has been given. Flax's one scalar works too."""
        return self.own("cache_index")

    def index_after(self, lengths: Array | int) -> Array:
        """With so many more tokens. A negative index is a mistake, and stays so that later calls show it too."""
        return self.index + jnp.where(self.index < 0, 0, lengths)

    def own(self, name: str) -> Array:
        """This layer's part of a small variable."""
        x = self.variables[name]
        return x if self.layer is None else jax.lax.dynamic_index_in_dim(x, self.layer, keepdims=False)

    def with_own(self, **changed: Array) -> "Cache":
        if self.layer is not None:
            changed = {name: put_rows(self.variables[name], (self.layer,), x) for name, x in changed.items()}
        return replace(self, variables=self.variables | changed)

    def capacity(self, layout: Layout) -> int:
        """For each example."""
        if self.page_table is not None:
            return self.page_table.shape[-1] * self.buffers[0].shape[-3]
        return self.buffers[0].shape[layout.length_axis + (self.layer is not None)]

    def require_spec(self, layout: Layout) -> None:
        """A cache that was made under another `cache_spec` would silently keep its own."""
        key, spec = self.buffers[0], self.spec
        size = ("page_size", key.shape[-3]) if spec.kind == "paged" else ("slots", self.capacity(layout))
        for name, found in (("dtype", key.dtype), size):
            if (wanted := getattr(spec, name)) is not None and found != wanted:
                raise ValueError(f"The cache has {name}={found}, but `cache_spec` is {spec}. Initialise it to match.")

    def require_fit(self, key: Array, value: Array, layout: Layout) -> None:
        for name, buffer, new in zip(("keys", "values"), self.buffers, (key, value), strict=True):
            own = buffer.shape[self.layer is not None :]
            leading = (
                own[:2] if self.page_table is not None else layout.per_token(own[min(layout.length_axis, len(own) - 1)])
            )
            if own != (*leading, *new.shape[-2:]):
                raise ValueError(
                    f"The cache holds {name} of shape {buffer.shape} and cannot take new ones of shape {new.shape}: "
                    f"with `time_major={layout.time_major}`, only axis {layout.length_axis} may differ. "
                    "Initialise the cache for this batch. For a stack of layers' caches, pass `cache_layer`."
                )

    def written(self, key: Array, value: Array, places: Sequence[Array]) -> "Cache":
        """With each token at its index along the leading axes of this layer's buffers, unless that is out of range."""
        layer = () if self.layer is None else (jnp.broadcast_to(self.layer, places[0].shape),)
        rows = dict(zip(buffers_of(self.spec), (key, value), strict=True))
        for name, scales in zip(tuple(rows), SCALES, strict=True):
            if scales in self.variables:
                rows[name], own = quantised(rows[name], self.variables[name].dtype)
                rows[scales] = own[..., 0]
        by_example = self.page_table is None
        changed = {name: put_rows(self.variables[name], (*layer, *places), x, by_example) for name, x in rows.items()}
        return replace(self, variables=self.variables | changed)

    def appended(self, key: Array, value: Array, lengths: Array | int, layout: Layout) -> "Cache":
        """With each example's first `lengths` tokens after its last. What does not fit is counted, but not written."""
        filled = self.index_after(lengths)
        require_room(filled, lengths, self.capacity(layout))
        if self.is_plain:  # This way has a derivative.
            pairs = zip(buffers_of(self.spec), (key, value), strict=True)
            written = {
                name: cache_write.write(layout, self.variables[name], x, self.index, lengths) for name, x in pairs
            }
            return self.with_own(**written, cache_index=filled)
        slots = layout.count_from(self.index, layout.length(key))
        return self.written(key, value, layout.places(slots, lengths)).with_own(cache_index=filled)


def require_room(filled: Array, lengths: Array | int, capacity: int) -> None:
    """Under `jit` all that is known is the size of a chunk without padding."""
    if isinstance(filled, jax.core.Tracer):
        most = lengths if isinstance(lengths, int) else 0
    else:
        most = int(filled.max(initial=0))
    if not jax.export.is_symbolic_dim(capacity) and most > capacity:
        raise ValueError(
            f"The cache has room for {capacity} tokens, and this call needs room for {most}. "
            "Initialise it for the longest prompt plus all the tokens to be generated."
        )

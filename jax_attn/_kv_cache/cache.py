"""The public KV cache."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Self, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from jax_attn._api import checks, integers
from jax_attn._api.keywords import CommonOptions, Integers
from jax_attn._api.result_types import as_result, attention_method
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache import cross, operations, rolling
from jax_attn._kv_cache.batch_layout import BatchLayout, checked_floats
from jax_attn._kv_cache.layer_cache import Chunk, LayerCache, raise_if_known
from jax_attn._kv_cache.page_table import checked_layer
from jax_attn._kv_cache.spec import CacheSpec, checked_dtype, checked_size, checked_spec, empty_variables
from jax_attn._problem import Layout


class AttendOptions(CommonOptions, total=False):
    bias: ArrayLike | None
    mask: ArrayLike | None
    dropout_rate: float
    dropout_rng: Array | None
    broadcast_dropout: bool
    return_residual: bool
    return_max_logit: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class KVCache:
    """An immutable key/value cache, which is a pytree of arrays. Make one with `KVCache.create`.

    A decoding step is `cache = cache.append(key, value)` and then `cache.attend(query)`. Mistakes that depend on
    values, such as a full cache, raise a `ValueError`; under `jit`, `attend` gives NaN for the examples concerned.

    Attributes:
        variables: the arrays, under the names that the Flax modules store them by. See docs/generation.md.
        last_chunk: the size of the last chunk appended, and how much of it was padding, for each example.
    """

    variables: dict[str, Array]
    last_chunk: dict[str, Array]
    spec: CacheSpec = field(metadata={"static": True})
    layout: Layout = field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        key_shape: Sequence[int],
        value_shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        *,
        spec: CacheSpec | None = None,
        layers: int | None = None,
        time_major: bool = False,
        heads_first: bool = False,
        sharding: Sharding | None = None,
    ) -> Self:
        """Returns an empty cache.

        Args:
            key_shape: that of keys as long as the cache: [*batch, capacity, key heads, head dim], in its layout.
            value_shape: by default `key_shape`. Only the head dim may differ.
            dtype: of the stored keys and values. By default that of `spec`, or else float32.
            spec: the kind of cache, by default a dense one.
            layers: stacks so many caches along a leading axis. Each call then says which `layer` it is for.
            time_major, heads_first: the layout of keys, values and queries, as in `dot_product_attention`.
            sharding: of the keys and values as they are stored. The other arrays are sharded to match.
        """
        spec, layout = checked_spec("spec", spec), checks.layout(time_major, heads_first)
        shapes = _checked_shapes(key_shape, key_shape if value_shape is None else value_shape, layout)
        dtype = checked_dtype(next(x for x in (dtype, spec.dtype, jnp.float32) if x is not None))
        if spec.dtype is not None and dtype != spec.dtype:
            raise ValueError(f"`dtype` is {dtype}, but the cache's spec is {spec}. Leave one of the two dtypes out.")
        spec, stack = replace(spec, dtype=dtype.name), () if layers is None else (checked_size("layers", layers),)
        variables = empty_variables(spec, layout, shapes, stack, sharding)
        last_chunk = {name: jnp.zeros_like(variables["cache_index"]) for name in ("size", "padding")}
        return cls(variables, last_chunk, spec, layout)

    @property
    def lengths(self) -> Array:
        """int32 [*batch], or [layers, *batch]: how many tokens each example has been given."""
        return self.variables["cache_index"]

    def next_positions(self, count: int, *, layer: ArrayLike | None = None) -> Array:
        """The positions of the next `count` tokens, for `apply_rope`: [*batch, count], or its time-major form."""
        index = self.lengths if layer is None else self.lengths[_checked_stack_layer("layer", layer, self.variables)]
        if not jax.export.is_symbolic_dim(count) and (count := checks.integer("count", count)) < 0:
            raise ValueError(f"`count` cannot be negative, got {count}.")
        first = jnp.zeros_like(index) if self.spec.kind == "cross" else index
        return BatchLayout(self.layout, index.shape).count_from(first, count)

    def append(
        self,
        key: ArrayLike,
        value: ArrayLike,
        *,
        lengths: Integers | None = None,
        positions: Integers | None = None,
        page_table: Integers | None = None,
        layer: ArrayLike | None = None,
    ) -> Self:
        """Returns the cache with these tokens after each example's last. In a cross cache they replace the old ones.

        Under `jit` it is updated in place if it is donated, or carried through `scan` or `while_loop`.

        Args:
            key, value: [*batch, tokens, key heads, head dim], in the cache's layout. They are cast to its dtype.
            lengths: [*batch] or a scalar: how many of the tokens are not padding. 0 leaves an example as it is.
            positions: [*batch, tokens], for a rolling cache to keep in place of the tokens' numbers.
            page_table: [batch, pages], for a paged cache. Token n lies in page `page_table[b, n // page_size]`.
            layer: a scalar, which may be traced, for a cache that was made with `layers`.
        """
        key, value = self._checked_tokens("key", key, layer), self._checked_tokens("value", value, layer)
        _checked_shapes(key.shape, value.shape, self.layout)
        cache = select_layer(self, key.shape, page_table, layer)
        cache.require_fit(key, value)
        size = cache.axes.length(key)
        counts = cache.axes.checked_lengths("lengths", lengths, size)
        if positions is not None and self.spec.kind != "rolling":
            raise ValueError("Only a rolling cache keeps `positions`. Pass `key_value_positions` to `attend` instead.")
        kept = None if positions is None else rolling.checked_positions(cache, "positions", positions, size)
        sizes = jnp.zeros_like(cache.index) + size
        cache = operations.append_chunk(cache, key, value, counts, kept).set(size=sizes, padding=sizes - counts)
        variables, last_chunk = ({name: cache.variables[name] for name in x} for x in (self.variables, self.last_chunk))
        return replace(self, variables=variables, last_chunk=last_chunk)

    @attention_method
    def attend(
        self,
        query: ArrayLike,
        *,
        is_causal: bool | None = None,
        page_table: Integers | None = None,
        layer: ArrayLike | None = None,
        **options: Unpack[AttendOptions],
    ) -> AttentionResult:
        """Attends from the last tokens' queries to all that is cached. It stores nothing, so layers can share a cache.

        Args:
            query: [*batch, tokens, heads, head dim], in the cache's layout. If the last `append` had `lengths`, it is
                padded as those keys were, unless `query_seq_lengths` says otherwise.
            is_causal: by default true, except for a cross cache.
            page_table, layer: as for `append`.
            **options: those of `dot_product_attention`, but for the layout, the alignment and the keys' lengths. Arrays
                with a key axis cover the cache's slots. A rolling cache needs a `local_window_size`.

        Returns:
            What `dot_product_attention` does, in the query's dtype.
        """
        known = AttendOptions.__annotations__.keys() - {"key_value_seq_lengths"}
        if unknown := options.keys() - known:
            raise TypeError(f"`KVCache.attend` takes no `{min(unknown)}`. Its options are {', '.join(sorted(known))}.")
        query, is_cross = self._checked_tokens("query", query, layer), self.spec.kind == "cross"
        given: dict[str, object] = {name: x for name, x in options.items() if x is not None} | self.layout.keywords
        given["is_causal"] = not is_cross if is_causal is None else checks.flag("is_causal", is_causal)
        if "mask" in given:
            given["mask"] = mask = checks.array("mask", given["mask"])
            if mask.dtype != jnp.bool:
                raise TypeError(f"`mask` must be boolean, got dtype {mask.dtype}. Pass an additive mask as `bias`.")
        cache = select_layer(self, query.shape, page_table, layer)
        if is_cross:
            cross.require_query_positions(given)
        chunk, is_invalid = _chunk_of_queries(cache, cache.axes.length(query), given)
        return as_result(operations.attend_to_cache(cache, query, chunk, given, is_invalid=is_invalid))

    def truncate(self, lengths: Integers) -> Self:
        """Returns the cache with at most `lengths` tokens for each example, in every layer. No key or value is copied.

        `cache.truncate(cache.lengths - n)` takes back n speculated tokens, and 0 frees a row for a new request.
        """
        kept = BatchLayout(self.layout, self.lengths.shape).checked_per_example("lengths", lengths, -1)
        raise_if_known(kept < 0, "would have negative `lengths`. Take back no more tokens than they were given.")
        if self.spec.kind == "cross":  # There, a small negative index is no mistake: see `cross`.
            kept = jnp.where(kept < 0, -integers.INT32.max, kept)
        index = jnp.where(kept == 0, 0, jnp.minimum(kept, self.lengths))
        last_chunk = {name: jnp.where(index == self.lengths, x, 0) for name, x in self.last_chunk.items()}
        return replace(self, variables=self.variables | {"cache_index": index}, last_chunk=last_chunk)

    def _checked_tokens(self, name: str, given: ArrayLike, layer: object) -> Array:
        x, batch = checked_floats(name, given), self.lengths.shape[layer is not None :]
        if x.ndim != len(batch) + 3 or self.layout.batch_shape(x.shape) != batch:
            raise ValueError(
                f"`{name}` must have the shape {self.layout}, with the cache's batch axes {batch}; got {x.shape}. "
                "Pass `layer` if, and only if, the cache was made with `layers`."
            )
        return x


def select_layer(
    cache: KVCache, shape: Sequence[int], page_table: object, layer: object, layer_name: str = "layer"
) -> LayerCache:
    """Checks where a call says that its cache is. `shape` is that of the call's queries or keys."""
    axes = BatchLayout.from_shape(shape, cache.layout)
    if (page_table is None) == (cache.spec.kind == "paged"):
        raise ValueError("A paged cache needs a `page_table` with each call, and no other `cache_spec` takes one.")
    table = None if page_table is None else integers.clamp(integers.as_integers("page_table", page_table))
    if table is not None and (table.ndim != 2 or table.shape[:1] != axes.batch or table.shape[1] == 0):
        raise ValueError(
            "A paged cache needs exactly one batch axis, and a `page_table` of shape [batch, pages] with a page. "
            f"The inputs have the batch axes {axes.batch}, and the table has the shape {table.shape}."
        )
    index = None if layer is None else _checked_stack_layer(layer_name, layer, cache.variables)
    return LayerCache(cache.spec, axes, cache.variables | cache.last_chunk, index, table)


def _checked_stack_layer(name: str, layer: object, variables: dict[str, Array]) -> Array:
    if len(sizes := {x.shape[:1] for x in variables.values()}) > 1 or sizes == {()}:
        raise ValueError(f"With `{name}`, each of the cache's variables must have a leading axis of layers.")
    return checked_layer(name, layer, *sizes.pop())


def _checked_shapes(key: object, value: object, layout: Layout) -> list[tuple[int, ...]]:
    if not isinstance(key, Sequence) or not isinstance(value, Sequence):
        raise TypeError(f"`key_shape` and `value_shape` must be tuples, such as `key.shape`; got {key} and {value}.")
    if len(key) < 3:
        raise ValueError(f"The cache would hold keys of shape {key}. Include the capacity in the shape: {layout}.")
    if tuple(key[:-1]) != tuple(value[:-1]):
        raise ValueError(f"Keys and values may differ only in their head dim, got the shapes {key} and {value}.")
    return [tuple(key), tuple(value)]


def _chunk_of_queries(cache: LayerCache, size: int, options: dict[str, object]) -> tuple[Chunk, Array | bool]:
    """Where `size` queries lie if they are the last tokens, and for which examples they cannot be."""
    lengths = cache.axes.checked_lengths("query_seq_lengths", options.get("query_seq_lengths"), size)
    if cache.spec.kind == "cross":
        return Chunk(0, 0, lengths, 0, size, 0), False
    is_invalid: Array | bool = False
    if "query_seq_lengths" not in options:
        padding = cache.get("padding")
        lengths, is_invalid = (size - padding).clip(0), (padding > 0) & (cache.get("size") != size)
        fault = f"were last given a padded chunk of another size than these {size} queries. Pass `query_seq_lengths`."
        raise_if_known(is_invalid, fault)
    first = cache.index - lengths
    if options["is_causal"] and not options.keys() & {"query_offset", "query_positions"}:
        fault = "have more queries than cached tokens. Attend to the cache that `append` returns for their keys."
        raise_if_known((first < 0) & (cache.index >= 0), fault)
        is_invalid |= first < 0
    return Chunk(first, first, lengths, lengths, size, size), is_invalid


def _from_json(text: bytes) -> tuple[CacheSpec, Layout]:
    *spec, layout = json.loads(text)
    return CacheSpec(*spec), Layout(layout)


jax.export.register_pytree_node_serialization(
    KVCache,
    serialized_name="jax_attn.KVCache",
    serialize_auxdata=lambda static: json.dumps([*astuple(static[0]), static[1].value], default=int).encode(),
    deserialize_auxdata=_from_json,
    from_children=lambda static, children: KVCache(*children, *static),
)

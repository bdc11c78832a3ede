"""The public KV cache."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Self, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from jax_attn._api import checks, eager_calls, integers
from jax_attn._api.defaults import Name
from jax_attn._api.keywords import CommonOptions, Integers, Window
from jax_attn._api.result_types import as_result, attention_method
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache import cross, operations, rolling
from jax_attn._kv_cache.batch_layout import BatchLayout, checked_floats
from jax_attn._kv_cache.layer_cache import Chunk, LayerCache, raise_if_known
from jax_attn._kv_cache.page_table import checked_layer
from jax_attn._kv_cache.sparse import ListOptions, checked_list_options
from jax_attn._kv_cache.spec import CacheSpec, checked_dtype, checked_size, checked_spec, empty_variables
from jax_attn._problem import Layout


class AttendOptions(CommonOptions, ListOptions, total=False):
    bias: ArrayLike | None
    mask: ArrayLike | None
    dropout_rate: float
    dropout_rng: Array | None
    broadcast_dropout: bool
    return_residual: bool
    return_max_logit: bool


class CacheRankingOptions(TypedDict, total=False):
    weights: ArrayLike | None
    relu: bool
    block_size: int
    query_offset: Integers | None
    local_window_size: Window | None
    query_seq_lengths: Integers | None
    query_segment_ids: Integers | None
    key_value_segment_ids: Integers | None
    implementation: Name | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class KVCache:
    """A KV cache as an immutable pytree, for pure JAX, Equinox and Haiku. Make one with `KVCache.create`.

    A decoding step is `cache = cache.append(key, value)`, then `output = cache.attend(query)`. Both work under `jit`,
    `vmap` and `jax.export`, and on a mesh. A mistake that depends on values, such as appending to a full cache, raises
    a `ValueError` in an eager call. Under `jit`, `attend` gives NaN for the affected sequences instead.

    Attributes:
        variables: The cache's arrays, under the names that the Flax modules use. See [Stored formats][kv-caches].
        last_chunk: For each sequence, how many tokens the last `append` brought, and how many of them were padding.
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
            key_shape: `[batch, capacity, kv_heads, head_dim]`, where `capacity` is the most tokens that a sequence can
                have. `batch` may be several axes.
            value_shape: The same for the values. Only the last axis may differ. The default is `key_shape`. Leave
                it out for a latent cache.
            dtype: The dtype of the stored keys and values. The default is that of `spec`, or else float32.
            spec: The kind of cache. The default is a dense one.
            layers: If given, the caches of this many layers are stacked along a new leading axis, for a `scan` over
                layers. `append` and `attend` then need `layer`.
            time_major: If True, these shapes and all keys, values and queries have the length axis first.
            heads_first: If True, they have the heads before the length axis.
            sharding: The sharding of the stored keys and values. The cache's other arrays are sharded to match.
        """
        spec, layout = checked_spec("spec", spec), checks.layout(time_major, heads_first)
        shapes = _checked_shapes(key_shape, key_shape if value_shape is None else value_shape, layout)
        if spec.latent_dim is not None and (value_shape is not None or spec.latent_dim > shapes[0][-1]):
            raise ValueError(
                f"A latent cache's values are the first {spec.latent_dim} features of its keys, so `key_shape` must "
                f"have that many, and `value_shape` must be left out; got {key_shape} and {value_shape}."
            )
        dtype = checked_dtype(next(x for x in (dtype, spec.dtype, jnp.float32) if x is not None))
        if spec.dtype is not None and dtype != spec.dtype:
            raise ValueError(f"`dtype` is {dtype}, but the cache's spec is {spec}. Leave one of the two dtypes out.")
        spec, stack = replace(spec, dtype=dtype.name), () if layers is None else (checked_size("layers", layers),)
        variables = empty_variables(spec, layout, shapes, stack, sharding)
        last_chunk = {name: jnp.zeros_like(variables["cache_index"]) for name in ("size", "padding")}
        return cls(variables, last_chunk, spec, layout)

    @property
    def lengths(self) -> Array:
        """How many tokens each sequence has been given: int32 `[batch]`, or `[layers, batch]` if stacked."""
        return self.variables["cache_index"]

    def next_positions(self, count: int, *, layer: ArrayLike | None = None) -> Array:
        """Returns the positions that the next tokens will have, for `apply_rope`. Call it before `append`.

        Args:
            count: The number of tokens.
            layer: The layer's index, if the cache was created with `layers`.

        Returns:
            `[batch, count]` integers, or `[count, batch]` if the cache is time-major.
        """
        index = self.lengths if layer is None else self.lengths[_checked_stack_layer("layer", layer, self.variables)]
        if not jax.export.is_symbolic_dim(count) and (count := checks.integer("count", count)) < 0:
            raise ValueError(f"`count` cannot be negative, got {count}.")
        first = jnp.zeros_like(index) if self.spec.kind == "cross" else index
        return BatchLayout(self.layout, index.shape).count_from(first, count)

    def append(
        self,
        key: ArrayLike,
        value: ArrayLike | None = None,
        *,
        lengths: Integers | None = None,
        positions: Integers | None = None,
        page_table: Integers | None = None,
        layer: ArrayLike | None = None,
    ) -> Self:
        """Returns a new cache with these tokens added to the end of each sequence.

        Under `jit` the update is in place if the cache is donated, or is the carry of a `scan` or `while_loop`. In a
        cross-attention cache, the new tokens replace the old ones.

        Args:
            key: `[batch, tokens, kv_heads, head_dim]`, in the cache's layout. It is cast to the cache's dtype.
            value: `[batch, tokens, kv_heads, value_dim]`. Leave it out for a latent cache.
            lengths: How many of the tokens are not padding, as `[batch]` or a scalar. Padding is on the right, and is
                not stored. A length of 0 leaves that sequence unchanged.
            positions: For a rolling cache only: the tokens' positions, `[batch, tokens]`. By default they continue
                from the cache's length.
            page_table: For a paged cache only: `[batch, pages]` indices into the pool. Token `n` of sequence `b` goes
                to page `page_table[b, n // page_size]`.
            layer: The layer's index, if the cache was created with `layers`. It may be traced.
        """
        return eager_calls.run(type(self)._append, **locals())

    def _append(
        self,
        key: ArrayLike,
        value: ArrayLike | None,
        lengths: object,
        positions: object,
        page_table: object,
        layer: object,
    ) -> Self:
        if (value is None) != (self.spec.latent_dim is not None):
            raise ValueError("Pass `value` unless the cache is latent. Then the values are part of the keys.")
        key = self._checked_tokens("key", key, layer)
        value = key if value is None else self._checked_tokens("value", value, layer)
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
        """Attends from the newest tokens' queries to everything in the cache. Call it after `append`.

        It does not change the cache, so several layers can read the same one.

        Args:
            query: `[batch, tokens, heads, head_dim]`, in the cache's layout. If the last `append` had `lengths`, the
                queries are taken to have the same padding, and padded queries give zeros. To pass a different number of
                queries after such an `append`, also pass `query_seq_lengths`.
            is_causal: The default is True, or False for a cross-attention cache.
            page_table: The same table as for `append`.
            layer: The same index as for `append`.
            **options: Any option of [`dot_product_attention`][jax_attn.dot_product_attention] except `time_major`,
                `heads_first`, `causal_alignment` and `key_value_seq_lengths`, which the cache sets. The key axis of a
                `mask` or `bias` must span the cache's capacity. A rolling cache requires `local_window_size`.

                For a sparse step, which reads only the chosen keys, pass `indices`, and `block_size` or
                `return_weights` if you need them. They are as in [`sparse_attention`][jax_attn.sparse_attention], and
                allow only its options. Indices number a sequence's tokens, also in a paged cache. A rolling cache
                takes none.

        Returns:
            The same as `dot_product_attention`, or with `indices` as `sparse_attention`, in the query's dtype.
        """
        _require_known("attend", options, AttendOptions.__annotations__.keys() - {"key_value_seq_lengths"})
        checked = checked_list_options(options)
        if "indices" in checked:
            self._require_every_token("`indices`")
        given = {"self": self, "query": query, "is_causal": is_causal, "page_table": page_table, "layer": layer}
        return eager_calls.run(KVCache._attend, **given, **checked)

    def _attend(
        self, query: ArrayLike, is_causal: object, page_table: object, layer: object, **options: object
    ) -> AttentionResult:
        cache, query, chunk, given, is_invalid = self._locate_queries(query, is_causal, page_table, layer, options)
        return as_result(operations.attend_to_cache(cache, query, chunk, given, is_invalid=is_invalid))

    def top_keys(
        self,
        query: ArrayLike,
        count: int,
        *,
        is_causal: bool | None = None,
        page_table: Integers | None = None,
        layer: ArrayLike | None = None,
        **options: Unpack[CacheRankingOptions],
    ) -> tuple[Array, Array]:
        """Finds the best cached keys for the newest tokens' queries. Call it after `append`.

        Keep an indexer's keys in a cache of their own, and pass the indices that this returns to the main cache's
        `attend`. With `CacheSpec(latent_dim=head_dim)`, that cache stores no values. See
        [Sparse decoding][sparse-decoding].

        On a CPU it reads the keys where they lie. On a GPU, those of a paged, quantized or stacked cache are first
        copied out, for the whole capacity of each sequence. A rolling cache cannot be ranked.

        Args:
            query: The indexer's queries, `[batch, tokens, heads, head_dim]`. They are placed and padded as in `attend`.
            count: How many entries each list has.
            is_causal: The default is True, or False for a cross-attention cache.
            page_table: The same table as for `append`.
            layer: The same index as for `append`.
            **options: Any option of [`top_keys`][jax_attn.top_keys] except `time_major`, `heads_first`,
                `causal_alignment` and `key_value_seq_lengths`, which the cache sets.

        Returns:
            The indices and their scores, as from `top_keys`. Where `attend` would give NaN, the indices are -1 and the
                scores are NaN.
        """
        _require_known("top_keys", options, CacheRankingOptions.__annotations__)
        self._require_every_token("`top_keys`")
        given = {"self": self, "query": query, "is_causal": is_causal, "page_table": page_table, "layer": layer}
        return eager_calls.run(KVCache._top_keys, **given, count=count, **options)

    def _top_keys(
        self, query: ArrayLike, count: object, is_causal: object, page_table: object, layer: object, **options: object
    ) -> tuple[Array, Array]:
        cache, query, chunk, given, is_invalid = self._locate_queries(query, is_causal, page_table, layer, options)
        return operations.rank_cached_keys(cache, query, chunk, given | {"count": count}, is_invalid)

    def _require_every_token(self, name: str) -> None:
        if self.spec.kind == "rolling":
            raise ValueError(f"A rolling cache discards old tokens, so it cannot serve {name}. Use a dense one.")

    def _locate_queries(
        self, query: ArrayLike, is_causal: object, page_table: object, layer: object, options: Mapping[str, object]
    ) -> tuple[LayerCache, Array, Chunk, dict[str, object], Array | bool]:
        """Returns the layer's cache, the query, its place, the options that are set, and the invalid examples."""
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
        return cache, query, chunk, given, is_invalid

    def truncate(self, lengths: Integers) -> Self:
        """Returns a new cache in which the sequences are shortened, in every layer. No key or value is copied.

        Args:
            lengths: The most tokens that each sequence keeps, as `[batch]` or a scalar. `cache.lengths - n` discards
                the last `n` tokens, as in speculative decoding. 0 empties a sequence, so that a new request can use it.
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


def _require_known(method: str, options: Mapping[str, object], known: Collection[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"`KVCache.{method}` takes no `{min(unknown)}`. Its options are {', '.join(sorted(known))}.")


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

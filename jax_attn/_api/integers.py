"""Lengths, offsets, positions and segment ids of any integer type, brought to int32 without ever wrapping around."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem import MeshAxes
from jax_attn._problem.meshes import by_propagation

IntegerArray = Array | np.ndarray
INT32 = np.iinfo(np.int32)


def as_integers(name: str, value: object) -> IntegerArray:
    """Checks that `value` holds integers. Host values stay in NumPy, since JAX would silently truncate 64-bit ones."""
    if isinstance(value, Array) and value.dtype == np.int32:
        return value
    on_host = not any(isinstance(leaf, Array) or jax.export.is_symbolic_dim(leaf) for leaf in jax.tree.leaves(value))
    try:
        array = np.asarray(value) if on_host else jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be an integer or a rectangular array of integers, got {value!r}.") from error
    if array.size == 0:
        return array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`{name}` must hold integers of at most 64 bits, got dtype {array.dtype}. Cast it to int32.")
    return array


def if_known(value: object) -> np.ndarray | None:
    """Copies `value` to the host, to be checked. Returns None if it is traced, or other processes hold parts of it."""

    def is_known(leaf: Any) -> bool:
        if isinstance(leaf, jax.core.Tracer) or jax.export.is_symbolic_dim(leaf):
            return False
        return not isinstance(leaf, Array) or leaf.is_fully_addressable or leaf.is_fully_replicated

    return np.asarray(jax.device_get(value)) if all(map(is_known, jax.tree.leaves(value))) else None


def clamp(values: IntegerArray, lowest: int = INT32.min, highest: int = INT32.max) -> Array:
    """Clamps the values to the bounds, and casts them to int32."""
    if jax.export.is_symbolic_dim(highest):
        return jnp.minimum(clamp(values, lowest), jnp.asarray(highest, jnp.int32))
    own = jnp.iinfo(values.dtype)
    if lowest > own.min or highest < own.max:
        values = values.clip(max(lowest, own.min), min(highest, own.max))
    return jnp.asarray(values.astype(np.int32))


def within_int32(name: str, values: IntegerArray) -> Array:
    """Casts to int32. Known values must fit; traced ones saturate, and `beyond_int32` finds those."""
    if not _fits_int32(values) and (known := if_known(values)) is not None and not _fits_int32(known):
        raise ValueError(f"`{name}` must fit int32, got {known.min()} to {known.max()}. Subtract the least.")
    return clamp(values)


def beyond_int32(values: IntegerArray) -> Array | None:
    """Which of the traced `values` do not fit int32; None if their type says that all do, or if they are known."""
    may_overflow = isinstance(values, jax.core.Tracer) and not _fits_int32(values)
    return values != clamp(values).astype(values.dtype) if may_overflow else None


def relabel(query_ids: IntegerArray, key_ids: IntegerArray, ring: MeshAxes) -> tuple[Array, Array]:
    """Maps segment ids to int32 labels that are equal, within an example, exactly where the ids are.

    The last axis is the sequence, or a shard of one that is spread over the mesh axes `ring`.
    """
    if query_ids.dtype == key_ids.dtype == np.uint32 or all(map(_fits_int32, (query_ids, key_ids))):
        return jnp.asarray(query_ids.astype(np.int32)), jnp.asarray(key_ids.astype(np.int32))
    batch = jnp.broadcast_shapes(query_ids.shape[:-1], key_ids.shape[:-1])
    query_words, key_words = (
        _words(ids.__array_namespace__().broadcast_to(ids, (*batch, ids.shape[-1]))) for ids in (query_ids, key_ids)
    )
    specs = tuple(jax.typeof(words[0]).sharding.spec for words in (query_words, key_words))
    return by_propagation(_ranks, specs, query_words, key_words, ring=ring)


def _ranks(query_words: list[Array], key_words: list[Array], ring: MeshAxes) -> tuple[Array, Array]:
    """Each id's rank among its example's distinct ids."""
    words = [jnp.concatenate(pair, axis=-1) for pair in zip(query_words, key_words, strict=True)]
    own = words[0].shape[-1]
    words = jax.lax.all_gather(words, ring, axis=words[0].ndim - 1, tiled=True)
    order = jnp.lexsort(words, axis=-1)
    in_order = [jnp.take_along_axis(word, order, axis=-1) for word in words]
    starts = jnp.stack([word != jnp.roll(word, 1, axis=-1) for word in in_order]).any(axis=0)
    ranks = jnp.take_along_axis(jnp.cumsum(starts, axis=-1, dtype=jnp.int32), jnp.argsort(order, axis=-1), axis=-1)
    if ring:
        ranks = jax.lax.dynamic_slice_in_dim(ranks, jax.lax.axis_index(ring) * own, own, axis=-1)
    queries = query_words[0].shape[-1]
    return ranks[..., :queries], ranks[..., queries:]


def _fits_int32(ids: IntegerArray) -> bool:
    if isinstance(ids, np.ndarray):
        return bool(INT32.min <= ids.min(initial=0) and ids.max(initial=0) <= INT32.max)
    return bool(np.can_cast(ids.dtype, np.int32))


def _words(ids: IntegerArray) -> list[IntegerArray]:
    """Three uint32 words that identify an integer of any type: its sign, and the halves of its low 64 bits."""
    high = ids >> 32 if ids.dtype.itemsize == 8 else -(ids < 0).astype(np.int32)
    return [word.astype(np.uint32) for word in (ids < 0, high, ids)]

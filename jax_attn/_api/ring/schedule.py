"""Where each device's tokens lie in the sequence, and which of them have to meet."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._api.ring.zigzag import positions
from jax_attn._core.passes import Arrays
from jax_attn._problem.integers import saturating_add
from jax_attn._problem.problem import Config

# What is in flight is about 16 times a chunk, so more chunks than this would save little.
_MOST_CHUNKS = 16
# Below these, slicing and summing would take a large share of the time. The second is an estimate, never measured.
_SHORTEST_CPU_CHUNK, _SHORTEST_ACCELERATOR_CHUNK = 256, 8192


@dataclass(frozen=True)
class Shard:
    """A device's queries or keys, cut into equal chunks of consecutive positions."""

    length: int
    chunk: int
    devices: int
    zigzag: bool

    @classmethod
    def of(cls, length: int, chunk_size: int | None, devices: int, zigzag: bool) -> "Shard":
        """With the chunks that come nearest to `chunk_size`, by ratio."""
        shortest = _SHORTEST_CPU_CHUNK if jax.default_backend() == "cpu" else _SHORTEST_ACCELERATOR_CHUNK
        wanted, run = chunk_size or max(shortest, length // _MOST_CHUNKS), length // 2 if zigzag else length
        divisors = (size for low in range(1, math.isqrt(run) + 1) if run % low == 0 for size in (low, run // low))
        return cls(length, min(divisors, key=lambda size: max(size / wanted, wanted / size)), devices, zigzag)

    @property
    def chunks(self) -> int:
        return self.length // self.chunk

    def position(self, device: Array, place: Array | int) -> Array:
        """Where in the sequence the token lies that has this `place` in a device's shard."""
        return positions(device, place, self.length, self.devices) if self.zigzag else device * self.length + place

    def own_part(self, x: Array, device: Array) -> Array:
        """A device's shard of `x`, whose last axis is the whole sequence in its natural order."""
        run = self.length // 2 if self.zigzag else self.length
        firsts = (self.position(device, place) for place in range(0, self.length, run))
        return jnp.concatenate([jax.lax.dynamic_slice_in_dim(x, first, run, axis=-1) for first in firsts], axis=-1)


def distances(config: Config, queries: Shard, keys: Shard, has_offsets: bool) -> range:
    """For each step, how many devices back the keys are from. A narrow window needs only part of the ring."""
    everyone = range(keys.devices)
    if has_offsets or queries.length != keys.length or config.left is None or config.right is None:
        return everyone
    if keys.zigzag:
        # A shard's second half runs through the devices backwards.
        behind = ahead = math.ceil(max(config.left, config.right) / (keys.length // 2))
    else:
        behind, ahead = (math.ceil(side / keys.length) for side in (config.left, config.right))
    return min(everyone, range(-ahead, behind + 1), key=len)


def may_see(config: Config, arrays: Arrays, first_queries: Array, first_key: Array, chunks: tuple[int, int]) -> Array:
    """For each chunk of queries, whether any example's may see one of a chunk of keys.

    `chunks` holds the sizes of both. `arrays` has the segment ids of all these queries, and of just these keys.
    """
    last_queries, last_key = first_queries + chunks[0] - 1, first_key + chunks[1] - 1
    if "query_lengths" in arrays:
        last_queries = jnp.minimum(last_queries, arrays["query_lengths"][..., None] - 1)
    if "key_lengths" in arrays:
        last_key = jnp.minimum(last_key, arrays["key_lengths"][..., None] - 1)
    visible = (first_queries <= last_queries) & (first_key <= last_key)

    offsets = arrays["offsets"][..., None] if "offsets" in arrays else jnp.zeros((), jnp.int32)
    if config.left is not None:
        visible &= last_key - first_queries >= saturating_add(offsets, -config.left)
    if config.right is not None:
        visible &= first_key - last_queries <= saturating_add(offsets, config.right)
    if "query_segments" in arrays:
        query_ids = arrays["query_segments"].reshape(*arrays["query_segments"].shape[:-1], -1, chunks[0])
        key_ids = arrays["key_segments"][..., None, :]
        visible &= (query_ids.min(axis=-1) <= key_ids.max(axis=-1)) & (key_ids.min(axis=-1) <= query_ids.max(axis=-1))
    return visible.any(axis=tuple(range(visible.ndim - 1)))

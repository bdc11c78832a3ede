"""Where each device's tokens lie in the sequence, and which of them have to meet."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._parallel.ring.zigzag import positions
from jax_attn._problem import Config
from jax_attn._problem.masks import Left, Right
from jax_attn._problem.positions import Placement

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
    def create(cls, length: int, chunk_size: int | None, devices: int, zigzag: bool) -> "Shard":
        """Chooses the divisor of the length that is nearest to `chunk_size`, by ratio."""
        run = length // 2 if zigzag else length
        shortest = _SHORTEST_CPU_CHUNK if jax.default_backend() == "cpu" else _SHORTEST_ACCELERATOR_CHUNK
        wanted = chunk_size or max(shortest, length // _MOST_CHUNKS)
        divisors = (size for low in range(1, math.isqrt(run) + 1) if run % low == 0 for size in (low, run // low))
        chunk = min(divisors, key=lambda size: max(size / wanted, wanted / size), default=1)
        return cls(length, chunk, devices, zigzag)

    @property
    def chunks(self) -> int:
        return self.length // self.chunk

    def split(self, count: int) -> list["ChunkRange"]:
        """Splits the chunks into `count` ranges. Too few chunks are halved if they can be, or else some are empty."""
        if self.chunks < count and self.chunk % 2 == 0:
            return replace(self, chunk=self.chunk // 2).split(count)
        bounds = [math.ceil(part * self.chunks / count) for part in range(count + 1)]
        return [ChunkRange(self, range(*pair)) for pair in itertools.pairwise(bounds)]

    def position(self, device: Array, index: Array | int) -> Array:
        """The position in the whole sequence of the token that has this `index` in a device's shard."""
        return positions(device, index, self.length, self.devices) if self.zigzag else device * self.length + index

    def local_part(self, x: Array, device: Array) -> Array:
        """A device's shard of `x`, whose last axis is the whole sequence in its natural order."""
        run = self.length // 2 if self.zigzag else self.length
        firsts = (self.position(device, index) for index in (0, run)[: 1 + self.zigzag])
        return jnp.concatenate([jax.lax.dynamic_slice_in_dim(x, first, run, axis=-1) for first in firsts], axis=-1)


class ChunkRange(NamedTuple):
    """Consecutive chunks of a shard."""

    shard: Shard
    chunks: range


def routes(config: Config, queries: Shard, keys: Shard) -> list[range]:
    """The routes of a chunk of keys. Each lists, step by step, how many devices away from its owner the chunk is.

    One route round the whole ring; or for a narrow window, a short one in each direction that the window reaches.
    """
    whole = [range(keys.devices)]
    if config.find(Placement) or queries.length != keys.length:
        return whole
    left, right = (config.find(Left) or Left()).side, (config.find(Right) or Right()).side
    if keys.zigzag:
        # A shard's second half runs through the devices backwards.
        behind = ahead = math.ceil(max(left, right) / (keys.length // 2))
    else:
        behind, ahead = (math.ceil(side / keys.length) for side in (left, right))
    if behind + ahead + 1 >= keys.devices:
        return whole
    return [route for route in (range(behind + 1), range(0, -ahead - 1, -1)) if len(route) > 1] or [range(1)]

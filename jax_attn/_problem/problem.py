"""What an implementation is asked to serve."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem.config import Config
from jax_attn._problem.operands import Types


@dataclass(frozen=True)
class Target:
    """What a call is compiled for."""

    platform: str  # "cpu", "cuda", "tpu", ...
    capability: int | None = None  # On CUDA: 90 for sm_90.
    multiprocessors: int | None = None  # Of a GPU that is present. A MIG slice has only its own.

    def __str__(self) -> str:
        return self.platform if self.capability is None else f"{self.platform} (sm_{self.capability})"


@dataclass(frozen=True)
class Problem:
    """One device's shard of a call, without its data: all that choosing and planning may depend on."""

    config: Config
    target: Target
    shapes: dict[str, jax.ShapeDtypeStruct]  # Of the operands, with the caller's batch axes.

    @classmethod
    def of(cls, config: Config, target: Target, types: Types) -> "Problem":
        operands = {operand.name: types[operand.name] for operand in config.operands}
        return cls(config, target, {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()})

    @property
    def dtype(self) -> np.dtype:
        return self.shapes["query"].dtype

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape())

    @property
    def query_length(self) -> int:
        return self._size("query", "t")

    @property
    def key_length(self) -> int:
        return self._size("key", "s")

    @property
    def heads(self) -> int:
        return self._size("query", "n")

    @property
    def key_heads(self) -> int:
        return self._size("key", "k")

    @property
    def head_dim(self) -> int:
        return self._size("query", "d")

    @property
    def value_dim(self) -> int:
        return self._size("value", "v")

    def batch_shape(self, name: str = "query") -> tuple[int, ...]:
        first = self.config.axis_of(name, "b")
        return self.shapes[name].shape[first : first + self.shapes["query"].ndim - 3]

    def is_shared(self, name: str) -> bool:
        """Whether an operand has fewer examples than the call."""
        return self.batch_shape(name) != self.batch_shape()

    def examples_of(self, name: str) -> Array:
        """int32 [B]: for each example, which of a large operand's flattened examples it reads.

        Some batch axes may be shared and others not, which no single stride could express.
        """
        shape = self.batch_shape(name)
        own = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
        return jnp.broadcast_to(own, self.batch_shape()).reshape(-1)

    def _size(self, name: str, letter: str) -> int:
        return self.shapes[name].shape[self.config.axis_of(name, letter)]

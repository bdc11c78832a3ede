"""The sizes of a call as its user sees them, for checking its arguments and tracing its functions."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jax_attn._problem.device_group import MeshAxes
from jax_attn._problem.layout import Layout
from jax_attn._problem.operands import accumulation_dtype


@dataclass(frozen=True)
class CallShape:
    batch: tuple[int, ...]
    queries: int  # The length of the whole sequence, also where the arrays are the shards of a ring.
    keys: int  # The same for the keys.
    heads: int
    head_dim: int
    dtype: np.dtype
    layout: Layout
    row_sharding: NamedSharding | None  # How [*batch, heads, queries] is sharded over Explicit mesh axes.
    ring_axes: MeshAxes  # The mesh axes that a ring spreads the sequence over, if any.

    @property
    def accumulation_dtype(self) -> np.dtype:
        return accumulation_dtype(self.dtype)

    def shared_by_batch(self, scalar: ArrayLike) -> Array:
        """Gives a scalar the batch axes, each of size 1."""
        return jnp.reshape(scalar, (1,) * len(self.batch))

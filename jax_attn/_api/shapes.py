"""The sizes of a call, and how an argument is checked against them. An axis that is shared keeps size 1."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jax_attn._api import checks, integers
from jax_attn._core.sharding import explicit
from jax_attn._problem.operands import Arrays, accumulation_dtype


def checked_inputs(given: Arrays, time_major: bool) -> Arrays:
    """Query, key and value, each with as many batch axes, of which there is at least one."""
    layout = "[length, *batch, heads, head dim]" if time_major else "[*batch, length, heads, head dim]"
    for name, x in given.items():
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"`{name}` must have a floating-point dtype, got {x.dtype}. Cast it, say to float32.")
        if x.dtype != (dtype := given["query"].dtype):
            raise TypeError(f"`{name}` is {x.dtype} but `query` is {dtype}. Cast all three to one dtype.")
        if x.ndim < (3 if time_major else 1) or 0 in x.shape[-2:]:
            raise ValueError(f"`{name}` must have shape {layout} with nonzero heads and head dim, got {x.shape}.")

    rank, first = max(4, *(x.ndim for x in given.values())), int(time_major)
    arrays = {name: jnp.expand_dims(x, range(first, first + rank - x.ndim)) for name, x in given.items()}
    query, key, value = (x.shape for x in arrays.values())
    batch, length = (slice(1, -2), 0) if time_major else (slice(0, -3), -3)

    def require(holds: bool, need: str) -> None:
        if not holds:
            shapes = ", ".join(f"`{name}` {x.shape}" for name, x in given.items())
            raise ValueError(f"{need}. With `time_major={time_major}` the layout is {layout}; got {shapes}.")

    for name, shape in (("key", key), ("value", value)):
        fits = all(size in (1, full) for size, full in zip(shape[batch], query[batch], strict=True))
        require(fits, f"`{name}` must have the batch axes of `query`, or size 1 where examples share it")
    require(key[-1] == query[-1], "`key` must have the head dim of `query`")
    require((value[length], value[-2]) == (key[length], key[-2]), "`value` must have the length and heads of `key`")
    require(query[-2] % key[-2] == 0, "The heads of `query` must be a multiple of those of `key`")
    return arrays


@dataclass(frozen=True)
class Sizes:
    batch: tuple[int, ...]
    queries: int  # This and the next are the whole sequence's, also where the arrays are shards of a ring.
    keys: int
    heads: int
    head_dim: int
    dtype: np.dtype
    time_major: bool
    rows: NamedSharding | None  # How [*batch, heads, queries] is sharded over Explicit mesh axes.
    ring: tuple[Any, ...]

    @classmethod
    def of(cls, arrays: Arrays, time_major: bool, ring: tuple[Any, ...]) -> "Sizes":
        query, key = arrays["query"], arrays["key"]
        batch, length = (query.shape[1:-2], 0) if time_major else (query.shape[:-3], -3)
        queries, keys = (x.shape[length] * jax.lax.axis_size(ring) for x in (query, key))
        rows = explicit.row_sharding(query, key, time_major)
        return cls(batch, queries, keys, query.shape[-2], query.shape[-1], query.dtype, time_major, rows, ring)

    @property
    def wide(self) -> np.dtype:
        return accumulation_dtype(self.dtype)

    def for_all(self, scalar: Any) -> Array:
        """[*B]."""
        return jnp.reshape(scalar, (1,) * len(self.batch))

    def per_example(self, name: str, values: Any, *bounds: int) -> Array:
        """int32 [*B], clamped."""
        values = integers.as_integers(name, values)
        return integers.clamp(values, *bounds).reshape(checks.broadcastable(name, values.shape, self.batch, "[batch]"))

    def per_head(self, name: str, values: Any) -> Array:
        """[*B,N], in the accumulation dtype."""
        values = checks.real_array(name, values)
        shape = checks.broadcastable(name, values.shape, (*self.batch, self.heads), "[batch, heads]")
        return values.astype(self.wide).reshape(shape)

    def per_score(self, name: str, values: Array) -> Array:
        """[*B,N,T,S]."""
        needed = (*self.batch, self.heads, self.queries, self.keys)
        return values.reshape(checks.broadcastable(name, values.shape, needed, "[batch, heads, queries, keys]"))

    def per_token(self, what: str, query_values: Any, key_values: Any) -> tuple[Any, Any] | None:
        """Integers [*B,T] and [*B,S] from the arguments `query_<what>` and `key_value_<what>`, if there are any."""
        query_name, key_name = f"query_{what}", f"key_value_{what}"
        if query_values is None:
            if key_values is not None:
                raise ValueError(f"`{key_name}` needs `{query_name}` to be compared with. Pass both.")
            return None
        if key_values is None and self.queries != self.keys:
            raise ValueError(
                f"`{key_name}` is needed: it defaults to `{query_name}`, but there are {self.queries} queries and "
                f"{self.keys} keys."
            )
        of_queries = self._batch_major(query_name, query_values, self.queries)
        return of_queries, of_queries if key_values is None else self._batch_major(key_name, key_values, self.keys)

    def _batch_major(self, name: str, values: Any, length: int) -> Array | np.ndarray:
        values, length = integers.as_integers(name, values), length // jax.lax.axis_size(self.ring)
        needed = (length, *self.batch) if self.time_major else (*self.batch, length)
        axes = "[length, batch]" if self.time_major else "[batch, length]"
        if values.ndim == 0 or values.shape[0 if self.time_major else -1] != length:
            raise ValueError(f"`{name}` must have shape {axes} = {needed}, got {values.shape}.")
        if values.ndim > 1:
            checks.broadcastable(name, values.shape, needed, axes)
        values = values.transpose(*range(1, values.ndim), 0) if self.time_major else values
        return values.reshape((1,) * (len(needed) - values.ndim) + values.shape)

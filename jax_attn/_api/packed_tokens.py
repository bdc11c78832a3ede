"""Describes packed sequences token by token, with segment ids and positions, given their cumulative lengths."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.running import as_one_program
from jax_attn._problem import meshes
from jax_attn._problem.storage import owners_of


class PackedTokens(NamedTuple):
    """Each sequence has a range of positions to itself, in which its last query and its last key have the same one."""

    is_valid: Array  # Whether the given bounds were. If not, those below make all the tokens one sequence.
    query_bounds: Array
    key_bounds: Array
    query_sequences: Array
    key_sequences: Array
    query_positions: Array
    key_positions: Array
    sequence_at: Array  # For each position, the sequence that it belongs to.
    origin_at: Array  # For each position, the position of that sequence's first key.

    def with_own_indices(self, function: Any) -> object:
        """Wraps a `score_mod` or a `mask_mod`, so that it gets the arguments that it would get in a padded batch."""
        if not callable(function):
            return function

        @functools.wraps(function, updated=())
        def wrapped(*arguments: Array) -> object:
            *score, _, head, query, key = arguments
            return function(
                *score, self.sequence_at[query], head, query - self.origin_at[query], key - self.origin_at[key]
            )

        return wrapped


@as_one_program(static_arguments=3)
def label_tokens(queries: int, keys: int, has_positions: bool, query_bounds: Array, key_bounds: Array) -> PackedTokens:
    """Without `has_positions` the two bounds must be equal, and a token's position is its index."""
    # XLA would fold the running sums of constant bounds while it compiles, which is far slower.
    query_bounds, key_bounds = jax.lax.optimization_barrier(tuple(map(meshes.replicated, (query_bounds, key_bounds))))
    is_valid = _are_valid(query_bounds, queries) & _are_valid(key_bounds, keys)
    is_first = jnp.arange(query_bounds.size) == 0
    query_bounds = jnp.where(is_valid, query_bounds, jnp.where(is_first, 0, queries).astype(np.int32))
    key_bounds = jnp.where(is_valid, key_bounds, jnp.where(is_first, 0, keys).astype(np.int32))

    # Tokens after the last sequence count as one more, which has the last bounds for its ends.
    query_sequences, key_sequences = owners_of(query_bounds, queries), owners_of(key_bounds, keys)
    query_positions, key_positions = jnp.arange(queries, dtype=np.int32), jnp.arange(keys, dtype=np.int32)
    first_positions = origins = key_bounds
    if has_positions:
        # A query's position is its index plus the end of its sequence's keys, and a key's is its index plus the end of
        # the queries. So the last of each have the same position, and a sequence has room for whichever are more.
        query_ends, key_ends = (jnp.append(bounds[1:], bounds[-1]) for bounds in (query_bounds, key_bounds))
        query_positions += key_ends[query_sequences]
        key_positions += query_ends[key_sequences]
        first_positions, origins = query_bounds + key_bounds, key_bounds + query_ends
    sequence_at = owners_of(first_positions, queries + keys)
    return PackedTokens(
        is_valid,
        query_bounds,
        key_bounds,
        query_sequences,
        key_sequences,
        query_positions,
        key_positions,
        sequence_at=sequence_at.clip(0, query_bounds.size - 2),
        origin_at=origins[sequence_at],
    )


def _are_valid(bounds: Array, tokens: int) -> Array:
    return (bounds[0] == 0) & (bounds[1:] >= bounds[:-1]).all() & (bounds[-1] <= tokens)

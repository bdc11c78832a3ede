"""The order of tokens that gives every device of a ring the same share of causal work."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jax_attn._api import checks
from jax_attn._problem.meshes import by_propagation

Tokens = TypeVar("Tokens", Array, np.ndarray)


def to_zigzag(x: Tokens, shards: int, *, axis: int) -> Tokens:
    """Reorders a sequence so that every device of a ring gets the same work under a causal mask.

    It cuts the sequence into `2 * shards` pieces, and gives shard `r` the pieces `r` and `2 * shards - 1 - r`. Reorder
    tokens, targets, positions and segment ids once, at the model's input, and pass `zigzag=True` to `ring_attention`.

    Args:
        x: Any array with a sequence axis. A NumPy array stays a NumPy array, and a JAX array keeps its sharding over
            Explicit mesh axes.
        shards: The number of devices in the ring.
        axis: The sequence axis. Its length must be a multiple of `2 * shards`.
    """
    return _reorder(x, shards, axis, restore=False)


def from_zigzag(x: Tokens, shards: int, *, axis: int) -> Tokens:
    """Undoes `to_zigzag`. Pass it the same `shards` and `axis`."""
    return _reorder(x, shards, axis, restore=True)


def positions(device: Tokens, indices: Tokens | int, shard_length: int, shards: int) -> Tokens:
    """The positions in the whole sequence of the tokens that have these `indices` in a device's shard."""
    half = shard_length // 2
    return device * half + indices + indices // half * (shards - 1 - device) * shard_length


def _reorder(x: Any, shards: int, axis: int, restore: bool) -> Any:
    x = x if isinstance(x, np.ndarray) else checks.array("x", x)
    shards, axis = checks.integer("shards", shards), checks.integer("axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"`axis` must be the sequence axis of `x`, which has shape {x.shape}; got {axis}.")
    if shards < 1:
        raise ValueError(f"`shards` must be the number of devices in the ring, at least 1; got {shards}.")
    if x.shape[axis] % (2 * shards):
        raise ValueError(
            f"Zigzag order over `shards={shards}` needs a length that is a multiple of {2 * shards}, but axis {axis} "
            f"of `x` has {x.shape[axis]}. Pad the sequence, and give attention the true lengths."
        )
    pieces = positions(np.arange(shards)[:, None], np.arange(2), 2, shards).ravel()
    order = tuple((np.argsort(pieces) if restore else pieces).tolist())
    if isinstance(x, np.ndarray):
        return _take_pieces(x, order, axis % x.ndim)
    return by_propagation(_take_pieces_at_once, jax.typeof(x).sharding.spec, x, order=order, axis=axis % x.ndim)


def _take_pieces(x: Any, order: tuple[int, ...], axis: int) -> Any:
    pieces = x.reshape(*x.shape[:axis], len(order), x.shape[axis] // len(order), *x.shape[axis + 1 :])
    return pieces[(slice(None),) * axis + (np.array(order),)].reshape(x.shape)


# Outside `jit`, each of its three steps would make a copy.
_take_pieces_at_once = jax.jit(_take_pieces, static_argnames=("order", "axis"), inline=True)

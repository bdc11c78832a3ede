"""How kernels get a call that has `SequenceBounds`: by those bounds, by its segment ids, or with its keys realigned."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem import Arrays, Config, Operand, Problem
from jax_attn._problem.masks import KEY_LENGTHS, KEY_SEGMENTS, QUERY_SEGMENTS, KeyLengths, QueryLengths, Segments
from jax_attn._problem.packed import KEY_BOUNDS, SequenceBounds
from jax_attn._problem.positions import Placement
from jax_attn._problem.softmax import BatchInvariant
from jax_attn._problem.storage import owners_of


def by_bounds(problem: Problem, arrays: Arrays) -> tuple[Problem, Arrays]:
    """Drops the options that say token by token what the bounds say."""
    return _with_config(problem, problem.config.without(Segments, QueryLengths, KeyLengths, Placement), arrays)


def by_segments(problem: Problem, arrays: Arrays) -> tuple[Problem, Arrays]:
    """Drops the bounds, if there are any."""
    return _with_config(problem, problem.config.without(SequenceBounds), arrays)


def by_aligned_segments(problem: Problem, arrays: Arrays, tile: int) -> tuple[Problem, Arrays]:
    """Like `by_segments`, for a forward pass whose bits depend on where in a `tile` of keys each key lies.

    If the call is batch-invariant, the keys are copied so that each sequence begins a tile, as it does in a batch.
    Such a call has explicit positions, which move with the keys.
    """
    sequences = arrays[KEY_BOUNDS].shape[-1] - 1 if KEY_BOUNDS in arrays else 0
    if not (sequences and problem.config.find(BatchInvariant)):
        return by_segments(problem, arrays)
    slots = problem.key_length + min(sequences, problem.key_length) * (tile - 1)
    sources, labels, total = jax.vmap(lambda bounds: _aligned_slots(bounds, tile, slots))(arrays[KEY_BOUNDS])

    def moved(operand: Operand, x: Array) -> Array:
        batch_axis, key_axis = (problem.config.axis_of(operand, letter) % x.ndim for letter in "bs")
        x = problem.for_each_example(operand, x)
        indices = sources if batch_axis < key_axis else sources.T
        indices = jnp.expand_dims(indices, [axis for axis in range(x.ndim) if axis not in (batch_axis, key_axis)])
        return jnp.take_along_axis(x, indices, key_axis, mode="clip")

    arrays = arrays | {operand: moved(operand, x) for operand, x in arrays.items() if "s" in operand.axes}
    arrays |= {QUERY_SEGMENTS: 2 * arrays[QUERY_SEGMENTS], KEY_SEGMENTS: labels, KEY_LENGTHS: total}
    config = problem.config.without(SequenceBounds)
    # The arrays have one batch axis, and so must every shape, for the moved ones to fit the others.
    arrays = {operand: problem.for_each_example(operand, arrays[operand]) for operand in config.operands}
    return replace(problem, config=config, shapes=Problem.create(config, problem.target, arrays).shapes), arrays


def _aligned_slots(bounds: Array, tile: int, slots: int) -> tuple[Array, Array, Array]:
    """Returns the key that each slot holds, the slots' segment ids, and how many slots are in use.

    Sequence n has the id 2n. The rest of its last tile repeats its last key, under the id 2n + 1, which no query has.
    """
    lengths = jnp.diff(bounds)
    rounded = (lengths + (tile - 1)) // tile * tile
    firsts = rounded.cumsum() - rounded
    owners = owners_of(firsts, slots)
    numbers = jnp.arange(slots, dtype=np.int32) - firsts[owners]
    is_filling = (numbers >= lengths[owners]).astype(np.int32)
    return bounds[owners] + jnp.minimum(numbers, lengths[owners] - 1), 2 * owners + is_filling, rounded.sum()


def _with_config(problem: Problem, config: Config, arrays: Arrays) -> tuple[Problem, Arrays]:
    dropped = set(problem.config.operands) - set(config.operands)
    shapes = {operand: x for operand, x in problem.shapes.items() if operand not in dropped}
    return replace(problem, config=config, shapes=shapes), {k: x for k, x in arrays.items() if k not in dropped}

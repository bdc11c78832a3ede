"""Made-up arrays for a call that is known only by its shapes."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_attn._api.packed_tokens import label_tokens
from jax_attn._mods.options import MaskMod, Mod, ScoreMod
from jax_attn._problem import Arrays, Operand, Problem, masks, storage
from jax_attn._problem.derivatives import D_OUTPUT
from jax_attn._problem.operands import KEY, OUTPUT, QUERY, VALUE
from jax_attn._problem.packed import KEY_BOUNDS, QUERY_BOUNDS
from jax_attn._problem.positions import KEY_POSITIONS, OFFSETS, QUERY_POSITIONS
from jax_attn._problem.scores import SCALES, SLOPES, Scale
from jax_attn._problem.sparse import INDICES, ChosenKeys, ValuesInKeys

_DOCUMENTS = 4


def _along(shape: tuple[int, ...], axis: int = -1) -> Array:
    return lax.broadcasted_iota(np.int32, shape, axis % len(shape))


def _lengths(longest: int, shape: tuple[int, ...]) -> Array:
    """Lengths that are nearly the longest, and all different."""
    return longest - (_along(shape) + 1) * (longest // 16) // shape[-1]


def _rows(call: Problem) -> int:
    """The number of queries in each example. Those of a ragged call share the rows equally."""
    return -(-call.query_length // call.batch_shape()[-1]) if call.config.find(storage.Ragged) else call.query_length


def _starts(call: Problem, shape: tuple[int, ...]) -> Array:
    return jnp.minimum(_along(shape) * _rows(call), call.query_length)


def _query_lengths(call: Problem, shape: tuple[int, ...]) -> Array:
    if call.config.find(storage.Ragged):
        return jnp.minimum(call.query_length - _starts(call, shape), _rows(call))
    return _lengths(call.query_length, shape)


def _page_table(call: Problem, shape: tuple[int, ...]) -> Array:
    """The sequences take pages in turn, as they do while decoding."""
    (pages,) = call.config.find_all(storage.Pages)
    in_pool = call.config.sizes_of(KEY, call.shapes[KEY].shape)["p"] // pages.size
    return (_along(shape) * shape[-2] + _along(shape, -2)) % in_pool


def _lag(call: Problem) -> int:
    """The queries are the last tokens of the shortest example, so that even a narrow window has keys."""
    keys = call.key_length - call.key_length // 16 * (masks.KEY_LENGTHS in call.shapes)
    return max(keys - _rows(call), 0)


def _lists(call: Problem, shape: tuple[int, ...]) -> Array:
    """Random entries among the keys that each query would see: under a causal mask, those up to its own."""
    (chosen,) = call.config.find_all(ChosenKeys)
    ahead = _lag(call) if call.config.find(masks.Right) else call.key_length
    last_key = jnp.minimum(_along(shape, call.config.layout.length_axis) + ahead, call.key_length - 1)
    return jax.random.randint(jax.random.key(0, impl="rbg"), shape, 0, last_key // chosen.block_size + 1, np.int32)


# How to make typical values for an operand, from the call and its shape. All other operands are random.
_TYPICAL: dict[Operand, Callable[[Problem, tuple[int, ...]], ArrayLike]] = {
    masks.QUERY_LENGTHS: _query_lengths,
    storage.QUERY_STARTS: _starts,
    storage.PAGE_TABLE: _page_table,
    INDICES: _lists,
    storage.LAYER_INDICES: lambda call, shape: 0,
    masks.KEY_LENGTHS: lambda call, shape: _lengths(call.key_length, shape),
    OFFSETS: lambda call, shape: _lag(call),
    QUERY_POSITIONS: lambda call, shape: _along(shape) + _lag(call),
    KEY_POSITIONS: lambda call, shape: _along(shape),
    masks.QUERY_SEGMENTS: lambda call, shape: (_along(shape) + _lag(call)) // -(-call.key_length // _DOCUMENTS),
    masks.KEY_SEGMENTS: lambda call, shape: _along(shape) // -(-call.key_length // _DOCUMENTS),
    masks.LEFT_SIDES: lambda call, shape: call.key_length // 4,
    masks.RIGHT_SIDES: lambda call, shape: 0,
    masks.DENSE_MASK: lambda call, shape: (
        _along(shape) <= (_along(shape, -2) + _lag(call) if shape[-2] > 1 else shape[-1] * 7 // 8)
    ),
    ScoreMod.origin: lambda call, shape: call.query_length - 1,
    MaskMod.origin: lambda call, shape: call.query_length - 1,
    SCALES: lambda call, shape: call.head_dim**-0.5,
    SLOPES: lambda call, shape: jnp.exp2(-8 * (_along(shape) + 1).astype(np.float32) / shape[-1]),
}


def _packed_sequences(call: Problem) -> dict[Operand, Callable[[Problem, tuple[int, ...]], ArrayLike]]:
    """Sequences of equal length. Their bounds, ids, positions and lengths must agree, since kernels read either."""
    count, lengths = call.shapes[QUERY_BOUNDS].shape[-1] - 1, (call.query_length, call.key_length)
    bounds = [(np.arange(count + 1) * length // max(count, 1)).astype(np.int32) for length in lengths]
    tokens = label_tokens(*lengths, True, *map(jnp.asarray, bounds))
    values = {
        QUERY_BOUNDS: tokens.query_bounds,
        KEY_BOUNDS: tokens.key_bounds,
        masks.QUERY_SEGMENTS: tokens.query_sequences,
        masks.KEY_SEGMENTS: tokens.key_sequences,
        masks.QUERY_LENGTHS: tokens.query_bounds[-1],
        masks.KEY_LENGTHS: tokens.key_bounds[-1],
        QUERY_POSITIONS: tokens.query_positions,
        KEY_POSITIONS: tokens.key_positions,
        OFFSETS: jnp.int32(0),
    }
    return {operand: functools.partial(lambda x, call, shape: x, x) for operand, x in values.items()}


def arrays_for(call: Problem) -> Arrays:
    """The operands, and `d_output`. Under a large scale the queries are small, as they are in a model."""
    shapes = call.shapes | {D_OUTPUT: jax.ShapeDtypeStruct(call.config.full_shape(OUTPUT, call.shapes), call.dtype)}
    typical = _TYPICAL | (_packed_sequences(call) if QUERY_BOUNDS in shapes else {})
    of_functions = {operand for function in call.config.find_all(Mod) for operand in function.reads()}

    def one(seed: int, operand: Operand) -> Array:
        shape, dtype, key = shapes[operand].shape, shapes[operand].dtype, jax.random.key(seed, impl="rbg")
        if operand in typical:
            return jnp.broadcast_to(jnp.asarray(typical[operand](call, shape), dtype), shape)
        if operand in (*of_functions, storage.KEY_SCALES, storage.VALUE_SCALES):
            # Ones make most masks hide nothing, and keep most logarithms and quotients finite.
            return jax.random.uniform(key, shape, dtype, 0.5, 1) if dtype == np.float32 else jnp.ones(shape, dtype)
        if dtype == np.uint32:
            return jax.random.bits(key, shape, dtype)
        scale = call.config.find(Scale) if operand == QUERY else None
        size = min(1, call.head_dim**-0.5 / scale.factor) if scale else 1
        noise = size * jax.random.normal(key, shape, np.float32)
        return lax.reduce_precision(noise, 8, 10).astype(dtype)  # So that TF32 leaves the scores as they are.

    arrays = jax.jit(lambda: {operand: one(seed, operand) for seed, operand in enumerate(shapes)})()
    if call.config.find(ValuesInKeys):
        arrays[VALUE] = arrays[KEY][..., : call.value_dim]
    return storage.with_latent_values(arrays) if call.config.find(storage.Latent) else arrays

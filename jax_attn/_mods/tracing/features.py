"""Appends features to Q and K, so that the kernels' own matrix product adds `a[query] @ b[key]` to the score."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.tracing.hoisted import Hoister
from jax_attn._mods.tracing.products import DotProduct
from jax_attn._problem import Arrays, CallShape, meshes
from jax_attn._problem.operands import KEY, QUERY, VALUE
from jax_attn._problem.option import OptionValues
from jax_attn._problem.scores import Scale, SoftCap, TracedScale
from jax_attn._problem.storage import Storage


def can_append(call: CallShape, options: OptionValues, dtype: np.dtype) -> bool:
    """Whether Q and K can take the features of a vector of this dtype.

    A soft cap would apply to them too. A stored cache is read in place. And float16 lacks the range of other floats.
    """
    if any(isinstance(option, SoftCap | Storage) for option in options):
        return False
    return call.dtype in (jnp.bfloat16, call.accumulation_dtype) or call.dtype == dtype == np.float16


def append(
    products: Sequence[DotProduct], hoister: Hoister, arrays: Arrays, options: OptionValues
) -> tuple[Arrays, OptionValues]:
    """Returns query, key and value, and the options, of a call whose scaled scores include the `products`."""
    query, key, value, call = arrays[QUERY], arrays[KEY], arrays[VALUE], hoister.call
    head_axis = call.layout.head_axis
    key_heads = key.shape[head_axis]
    # Query heads keep sharing a key head as far as they share its new features.
    group = math.gcd(call.heads // key_heads, *(product.key.head_group for product in products))
    first_heads = np.arange(0, call.heads, group, dtype=np.int32).reshape(*[1] * len(call.batch), -1, 1)
    for_queries = hoister.evaluator(hoister.queries)
    for_keys = hoister.evaluator({**hoister.keys, "head": jnp.asarray(first_heads)})
    if (copies := first_heads.size // key_heads) > 1:
        repeat = functools.partial(meshes.by_propagation, jnp.repeat, repeats=copies, axis=head_axis)
        key, value = repeat(_spec_of(key), key), repeat(_spec_of(value), value)

    to_layout = call.layout.from_heads_first
    pairs = [(to_layout(for_queries(each.query)), to_layout(for_keys(each.key))) for each in products]
    scale = next(option for option in options if isinstance(option, Scale | TracedScale))
    if isinstance(scale, Scale) and call.dtype != np.float16:
        pairs = [(query, key), *((_divide_by_scale(a, scale.factor, call), b) for a, b in pairs)]
    else:
        # Dividing by a traced scale fails at 0, and in float16 it may overflow. So the query takes the scale instead.
        factor = scale.factor if isinstance(scale, Scale) else options[scale][0].reshape(())
        pairs = [(_apply_scale(query.astype(call.accumulation_dtype), factor), key), *pairs]
        options = {Scale(1.0): ()} | {option: operands for option, operands in options.items() if option is not scale}

    columns = zip(*(pair for a, b in pairs for pair in _split_to_dtype(a, b, call)), strict=True)
    query, key = (
        meshes.by_propagation(_concatenate, _spec_of(x), *parts) for x, parts in zip((query, key), columns, strict=True)
    )
    return {QUERY: query, KEY: key, VALUE: value}, options


def _divide_by_scale(x: Array, scale: float, call: CallShape) -> Array:
    is_exact = x.dtype == call.dtype and math.frexp(scale)[0] == 0.5
    return (x if is_exact else x.astype(call.accumulation_dtype)) / scale


def _apply_scale(query: Array, scale: Array | float) -> Array:
    """Multiplies so that NaN in a query beyond the sequence's length does not reach the scale's gradient."""
    is_finite = jnp.isfinite(query)
    return jnp.where(is_finite, jnp.where(is_finite, query, 0) * scale, query)


def _split_to_dtype(a: Array, b: Array, call: CallShape) -> list[tuple[Array, Array]]:
    """Returns pairs of vectors in the query's dtype, whose dot products add up to that of `a` and `b`.

    In a 16-bit dtype, a vector that it cannot hold becomes a rounded part and a remainder. That keeps 16 bits.
    """

    def parts(x: Array) -> list[Array]:
        if call.dtype in (x.dtype, call.accumulation_dtype):
            return [x.astype(call.dtype)]
        x, info = x.astype(call.accumulation_dtype), jnp.finfo(call.dtype)
        rounded = jax.lax.reduce_precision(x, info.nexp, info.nmant)  # XLA may drop the rounding of a cast and back.
        return [rounded.astype(call.dtype), jax.lax.stop_gradient(x - rounded).astype(call.dtype)]

    (a, *a_rest), (b, *b_rest) = parts(a), parts(b)
    return [(a, b), *((rest, b) for rest in a_rest), *((a, rest) for rest in b_rest)]


def _spec_of(x: Array) -> jax.P:
    """The array's sharding over Explicit axes, with the head dim whole."""
    return jax.P(*tuple(jax.typeof(x).sharding.spec)[:-1])


def _concatenate(*parts: Array) -> Array:
    tokens = jnp.broadcast_shapes(*(x.shape[:-1] for x in parts))
    return jnp.concatenate([jnp.broadcast_to(x, (*tokens, x.shape[-1])) for x in parts], axis=-1)

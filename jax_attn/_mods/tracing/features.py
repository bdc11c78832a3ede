"""Appends features to Q and K, so that the kernels' own matrix product adds `a[query] @ b[key]` to the score."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._mods.tracing.outside import Frame
from jax_attn._mods.tracing.products import Product
from jax_attn._problem import meshes
from jax_attn._problem.operands import KEY, QUERY, VALUE, Arrays
from jax_attn._problem.option import OptionValues
from jax_attn._problem.scores import Scale, SoftCap, TracedScale
from jax_attn._problem.shapes import CallShape
from jax_attn._problem.storage import Storage


def can_hold(sizes: CallShape, found: OptionValues, dtype: np.dtype) -> bool:
    """Whether Q and K can take the features of a vector of this dtype.

    A soft cap would apply to them too. A stored cache is read in place. And float16 lacks the range of other floats.
    """
    if any(isinstance(option, SoftCap | Storage) for option in found):
        return False
    return sizes.dtype in (jnp.bfloat16, sizes.accumulation_dtype) or sizes.dtype == dtype == np.float16


def with_products(
    products: Sequence[Product],
    frame: Frame,
    positions: Mapping[str, Any],
    sizes: CallShape,
    arrays: Arrays,
    found: OptionValues,
) -> tuple[Arrays, OptionValues]:
    """Query, key and value, and the options, of a call whose scaled scores include the `products`."""
    query, key, value = (arrays[name] for name in (QUERY, KEY, VALUE))

    head_axis = sizes.layout.head_axis
    key_heads = key.shape[head_axis]
    # Query heads keep sharing a key head as far as they share its new features.
    group = math.gcd(sizes.heads // key_heads, *(product.of_key.heads_alike for product in products))
    first_heads = np.arange(0, sizes.heads, group, dtype=np.int32).reshape(*[1] * len(sizes.batch), -1, 1)
    of_queries = frame.arrays(positions["per_query"])
    of_keys = frame.arrays(positions["per_key"] | {"head": lambda: jnp.asarray(first_heads)})
    if (copies := first_heads.size // key_heads) > 1:
        key, value = (
            meshes.by_propagation(_repeated, _spec_of(x), x, static=(copies, head_axis)) for x in (key, value)
        )

    laid_out = sizes.layout.from_heads_first
    pairs = [(laid_out(of_queries(each.of_query)), laid_out(of_keys(each.of_key))) for each in products]
    scale = next(option for option in found if isinstance(option, Scale | TracedScale))
    if isinstance(scale, Scale) and sizes.dtype != np.float16:
        pairs = [(query, key), *((_divided(a, scale.factor, sizes), b) for a, b in pairs)]
    else:
        # Dividing by a traced scale fails at 0, and in float16 it may overflow. So the query takes the scale instead.
        factor = scale.factor if isinstance(scale, Scale) else found[scale][0].reshape(())
        pairs = [(_multiplied(query.astype(sizes.accumulation_dtype), factor), key), *pairs]
        found = {Scale(1.0): ()} | {option: operands for option, operands in found.items() if option is not scale}

    columns = zip(*(pair for a, b in pairs for pair in _in_dtype(a, b, sizes)), strict=True)
    query, key = (
        meshes.by_propagation(_joined, _spec_of(x), *own) for x, own in zip((query, key), columns, strict=True)
    )
    return {QUERY: query, KEY: key, VALUE: value}, found


def _divided(x: Array, scale: float, sizes: CallShape) -> Array:
    is_exact = x.dtype == sizes.dtype and math.frexp(scale)[0] == 0.5
    return (x if is_exact else x.astype(sizes.accumulation_dtype)) / scale


def _multiplied(query: Array, scale: Array | float) -> Array:
    """NaN beyond a length does not reach the scale's gradient."""
    is_finite = jnp.isfinite(query)
    return jnp.where(is_finite, jnp.where(is_finite, query, 0) * scale, query)


def _in_dtype(a: Array, b: Array, sizes: CallShape) -> list[tuple[Array, Array]]:
    """Pairs of vectors in the query's dtype, whose dot products add up to that of `a` and `b`.

    In a 16-bit dtype, a vector that it cannot hold becomes a rounded part and a remainder. That keeps 16 bits.
    """

    def parts(x: Array) -> list[Array]:
        if sizes.dtype in (x.dtype, sizes.accumulation_dtype):
            return [x.astype(sizes.dtype)]
        x, info = x.astype(sizes.accumulation_dtype), jnp.finfo(sizes.dtype)
        rounded = jax.lax.reduce_precision(x, info.nexp, info.nmant)  # XLA may drop the rounding of a cast and back.
        return [rounded.astype(sizes.dtype), jax.lax.stop_gradient(x - rounded).astype(sizes.dtype)]

    (a, *a_rest), (b, *b_rest) = parts(a), parts(b)
    return [(a, b), *((rest, b) for rest in a_rest), *((a, rest) for rest in b_rest)]


def _spec_of(x: Array) -> jax.P:
    """Its sharding over Explicit axes, with the head dim whole."""
    return jax.P(*tuple(jax.typeof(x).sharding.spec)[:-1])


def _repeated(copies: int, axis: int, x: Array) -> Array:
    return jnp.repeat(x, copies, axis)


def _joined(*parts: Array) -> Array:
    tokens = jnp.broadcast_shapes(*(x.shape[:-1] for x in parts))
    return jnp.concatenate([jnp.broadcast_to(x, (*tokens, x.shape[-1])) for x in parts], axis=-1)

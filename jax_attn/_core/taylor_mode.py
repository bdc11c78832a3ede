"""The primitive's rule for `jax.experimental.jet`, which propagates truncated Taylor series."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import jet
from jax.extend.core.primitives import name_p

from jax_attn._core.primitive import attention_p

Curve = Callable[[Array], list[list[Array]]]  # From a time to the results' derivatives of order 0, 1, ... at that time.


def _series(primals_in: Sequence[Array], series_in: Sequence[Sequence[Array]], **params: Any) -> Any:
    """Runs the pass along the polynomial that the series describe, and differentiates it in forward mode."""

    def along_the_series(time: Array) -> list[list[Array]]:
        arrays = (_polynomial([x, *terms], time) for x, terms in zip(primals_in, series_in, strict=True))
        return [attention_p.bind(*arrays, **params)]

    curve: Curve = along_the_series
    for _ in series_in[0]:
        curve = functools.partial(_with_next_derivative, curve)
    results, *derivatives = curve(jnp.zeros(()))
    terms = [[_coefficient(x, order) for x in each] for order, each in enumerate(derivatives, 1)]
    return results, [list(of_one_result) for of_one_result in zip(*terms, strict=True)]


def _coefficient(derivative: Array, order: int) -> Array:
    """That of an integer result, such as the indices of `top_keys`, is 0."""
    if derivative.dtype == jax.dtypes.float0:
        return jnp.zeros(derivative.shape, jnp.int32)
    return derivative / math.factorial(order)


def _polynomial(coefficients: Sequence[Array], time: Array) -> Array:
    """Integers and masks stay as they are."""
    dtype = jnp.result_type(coefficients[0])
    if not jnp.issubdtype(dtype, jnp.floating):
        return coefficients[0]
    return functools.reduce(lambda higher, term: term + time.astype(dtype) * higher, reversed(coefficients))


def _with_next_derivative(curve: Curve, time: Array) -> list[list[Array]]:
    derivatives, tangents = jax.jvp(curve, (time,), (jnp.ones_like(time),))
    return [*derivatives, tangents[-1]]


jet.jet_rules[attention_p] = _series

# What surrounds the primitive needs these rules too, which JAX lacks: for `checkpoint_name`, and for `any` and `all`.
jet.deflinear(name_p)
jet.defzero(jax.lax.reduce_or_p)
jet.defzero(jax.lax.reduce_and_p)

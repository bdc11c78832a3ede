"""Precise gradients from a backward pass that takes only a 16-bit output.

Such a pass reads the output for one purpose: each row's `delta`, the sum of `d_output * output`. So it can be given any
array with the right sums. Two 16-bit numbers in a row are enough to carry a sum to nearly float32's precision.
"""

import jax.numpy as jnp
from jax import Array, lax

# A row's second-largest cotangent is raised to this share of its largest, or it could not carry its part of the sum.
_LEAST_SHARE = 2.0**-18


def with_exact_delta(output: Array, d_output: Array) -> tuple[Array, Array]:
    """The float32 `output`, rounded to the dtype of `d_output`, but for the two entries of each row that weigh most.

    The first of those makes up for the other entries' roundings, and for all of the second. The second is then free to
    be tiny, and makes up for the rounding of the first. Also returns the `d_output` that goes with it.
    """
    narrow = jnp.finfo(d_output.dtype)
    weights = d_output.astype(jnp.float32)
    features = lax.broadcasted_iota(jnp.int32, output.shape, output.ndim - 1)

    def rounded(x: Array) -> Array:  # XLA may skip a cast to 16 bits and back, but not this.
        return lax.reduce_precision(x.clip(float(narrow.min), float(narrow.max)), narrow.nexp, narrow.nmant)

    def heaviest(sizes: Array) -> Array:
        return features == lax.argmax(sizes, sizes.ndim - 1, jnp.int32)[..., None]

    def row_sums(x: Array) -> Array:
        return x.sum(axis=-1, keepdims=True)

    is_first = heaviest(abs(weights))
    is_second = heaviest(jnp.where(is_first, -1, abs(weights)))
    first_weight = row_sums(jnp.where(is_first, weights, 0))
    power_of_two = lax.reduce_precision(abs(first_weight), narrow.nexp, mantissa_bits=0)
    least = jnp.where(power_of_two == 0, 0, jnp.maximum(_LEAST_SHARE * power_of_two, float(narrow.smallest_subnormal)))
    weights = jnp.where(is_second & (abs(weights) < least), least, weights)
    second_weight = row_sums(jnp.where(is_second, weights, 0))

    made_up = jnp.where(is_first | is_second, 0, rounded(output))
    missing = row_sums(weights * (output - made_up))
    first = rounded(jnp.where(first_weight == 0, 0, missing / first_weight))
    second = jnp.where(second_weight == 0, 0, (missing - first * first_weight) / second_weight)
    second = second.clip(float(narrow.min), float(narrow.max))
    made_up = jnp.where(is_first, first, jnp.where(is_second, second, made_up))
    return made_up.astype(d_output.dtype), weights.astype(d_output.dtype)

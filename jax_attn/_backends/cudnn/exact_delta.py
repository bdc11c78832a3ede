"""Precise gradients from a backward pass that takes only a 16-bit output.

Such a pass reads the output for one purpose: each row's `delta`, the sum of `d_output * output`. So it can be given any
array with the right sums. Two 16-bit numbers in a row are enough to carry a sum to nearly float32's precision.
"""

import jax.numpy as jnp
from jax import Array, lax

# A row's second-largest cotangent is raised to this ratio of its largest, or it could not carry its part of the sum.
_MIN_RATIO = 2.0**-18


def with_exact_delta(output: Array, d_output: Array) -> tuple[Array, Array]:
    """Returns a 16-bit `output` and a `d_output` whose row sums of products match those of the float32 `output`.

    Each row is rounded, except at the two entries with the largest cotangents. The first is set to whatever makes
    the sum right without the second. The second is then tiny, and corrects for the rounding of the first.
    """
    narrow = jnp.finfo(d_output.dtype)
    weights = d_output.astype(jnp.float32)
    features = lax.broadcasted_iota(jnp.int32, output.shape, output.ndim - 1)

    def round_to_narrow(x: Array) -> Array:  # XLA may skip a cast to 16 bits and back, but not this.
        return lax.reduce_precision(x.clip(float(narrow.min), float(narrow.max)), narrow.nexp, narrow.nmant)

    def one_hot_argmax(sizes: Array) -> Array:
        return features == lax.argmax(sizes, sizes.ndim - 1, jnp.int32)[..., None]

    def row_sums(x: Array) -> Array:
        return x.sum(axis=-1, keepdims=True)

    is_first = one_hot_argmax(abs(weights))
    is_second = one_hot_argmax(jnp.where(is_first, -1, abs(weights)))
    first_weight = row_sums(jnp.where(is_first, weights, 0))
    power_of_two = lax.reduce_precision(abs(first_weight), narrow.nexp, mantissa_bits=0)
    least = jnp.where(power_of_two == 0, 0, jnp.maximum(_MIN_RATIO * power_of_two, float(narrow.smallest_subnormal)))
    weights = jnp.where(is_second & (abs(weights) < least), least, weights)
    second_weight = row_sums(jnp.where(is_second, weights, 0))

    adjusted = jnp.where(is_first | is_second, 0, round_to_narrow(output))
    missing = row_sums(weights * (output - adjusted))
    first = round_to_narrow(jnp.where(first_weight == 0, 0, missing / first_weight))
    second = jnp.where(second_weight == 0, 0, (missing - first * first_weight) / second_weight)
    second = second.clip(float(narrow.min), float(narrow.max))
    adjusted = jnp.where(is_first, first, jnp.where(is_second, second, adjusted))
    return adjusted.astype(d_output.dtype), weights.astype(d_output.dtype)

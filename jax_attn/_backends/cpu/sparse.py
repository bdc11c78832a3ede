"""The buffers in which sparse kernels sum the gradients of keys: float32, heads-first, in whole cache lines."""

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_attn._problem import Arrays, Config, Operand, Problem
from jax_attn._problem.operands import KEY, VALUE
from jax_attn._problem.sparse import ValuesInKeys

_FLOATS_IN_A_LINE = 16


def key_sums(config: Config, gradient: Operand, shape: tuple[int, ...]) -> ShapeDtypeStruct:
    """The buffer for a gradient that has this shape in the call's layout."""
    sizes, width = config.sizes_of(gradient, shape), shape[-1]
    return ShapeDtypeStruct((sizes["b0"], sizes["k"], sizes["s"], width + -width % _FLOATS_IN_A_LINE), np.float32)


def from_key_sums(config: Config, sums: Array, width: int) -> Array:
    """Returns the gradient in the call's layout, without the padding."""
    return config.layout.from_heads_first(sums[..., :width])


def with_key_sums(config: Config, results: dict[Operand, ShapeDtypeStruct]) -> dict[Operand, ShapeDtypeStruct]:
    """Puts those buffers in the place of dK and dV. Latent values have none, since they add to the keys'."""
    results = results | {each: key_sums(config, each, results[each].shape) for each in (KEY.gradient, VALUE.gradient)}
    return {each: x for each, x in results.items() if not (each == VALUE.gradient and config.find(ValuesInKeys))}


def key_gradients(problem: Problem, sums: Arrays) -> Arrays:
    """Returns dK and dV from the buffers of `with_key_sums`."""
    sums = {VALUE.gradient: jnp.zeros_like(sums[KEY.gradient])} | sums
    widths = {KEY.gradient: problem.head_dim, VALUE.gradient: problem.value_dim}
    return {gradient: from_key_sums(problem.config, sums[gradient], width) for gradient, width in widths.items()}

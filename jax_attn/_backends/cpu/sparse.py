"""The buffers in which the sparse backward kernel sums dK and dV: float32, heads-first, in whole cache lines."""

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_attn._problem import Arrays, Config, Operand, Problem
from jax_attn._problem.operands import KEY, VALUE
from jax_attn._problem.sparse import ValuesInKeys

_FLOATS_IN_A_LINE = 16


def with_key_sums(config: Config, results: dict[Operand, ShapeDtypeStruct]) -> dict[Operand, ShapeDtypeStruct]:
    """Puts those buffers in the place of dK and dV. Latent values have none, since they add to the keys'."""

    def sums(gradient: Operand) -> ShapeDtypeStruct:
        sizes, width = config.sizes_of(gradient, results[gradient].shape), results[gradient].shape[-1]
        return ShapeDtypeStruct((sizes["b0"], sizes["k"], sizes["s"], width + -width % _FLOATS_IN_A_LINE), np.float32)

    results = results | {gradient: sums(gradient) for gradient in (KEY.gradient, VALUE.gradient)}
    return {each: x for each, x in results.items() if not (each == VALUE.gradient and config.find(ValuesInKeys))}


def key_gradients(problem: Problem, sums: Arrays) -> Arrays:
    """Returns dK and dV in the call's layout, without the padding."""
    d_key = sums[KEY.gradient][..., : problem.head_dim]
    d_value = sums.get(VALUE.gradient, jnp.zeros_like(d_key))[..., : problem.value_dim]
    in_layout = problem.config.layout.from_heads_first
    return {KEY.gradient: in_layout(d_key), VALUE.gradient: in_layout(d_value)}

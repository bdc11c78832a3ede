"""What linen's and NNX's `MultiHeadAttention` share around their dense layers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from jax_attn._nn.settings import AttentionModule, layout_of, spec_of
from jax_attn._problem import Layout


def inputs_to_project(
    module: AttentionModule, decode: bool | None, inputs_q: Array, inputs_k: Array | None, inputs_v: Array | None
) -> list[Array]:
    """The three inputs with Flax's defaults; or just the first, for a call that takes its keys from a cross cache."""
    if inputs_k is None and inputs_v is not None:
        raise ValueError("`inputs_v` was given without `inputs_k`. If they are the same, pass it as `inputs_k` alone.")
    if inputs_v is not None and jnp.result_type(inputs_v) == jnp.bool:
        raise TypeError("`inputs_v`, the third argument, is boolean. If it is a mask, pass it as `mask=`.")
    if inputs_k is None:
        return [inputs_q] * (1 if decode and spec_of(module).kind == "cross" else 3)
    return [inputs_q, inputs_k, inputs_k if inputs_v is None else inputs_v]


def in_module_layout(module: AttentionModule, projected: Sequence[Array]) -> list[Array]:
    """A dense layer can only put the heads after its input's other axes, so `heads_first` moves them."""
    return [x.swapaxes(-3, -2) if layout_of(module) is Layout.HEADS_FIRST else x for x in projected]


def sharding_after_contracting(x: Array, axes: Sequence[int]) -> NamedSharding | None:
    """The sharding of a dense layer's result. On an Explicit mesh JAX needs it if those negative `axes` are sharded."""
    sharding = jax.typeof(x).sharding
    kept = [entry for axis, entry in enumerate(sharding.spec, -x.ndim) if axis not in axes]
    return sharding.update(spec=jax.P(*kept, None)) if any(sharding.spec[axis] for axis in axes) else None

"""What `patch` and `fuse` both need in order to stand in for another library's attention."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array

from jax_attn._api import defaults
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import prepare_call
from jax_attn._api.explanation import explain_call
from jax_attn._core import choice
from jax_attn._problem import Layout
from jax_attn._problem.operands import accumulation_dtype


def kernel_for(arguments: Mapping[str, object], prepare: Callable[..., PreparedCall] = prepare_call) -> str:
    """The implementation that would run `dot_product_attention`. Raises NotImplementedError if it would fall back."""
    plan = explain_call(prepare, (), arguments)
    if plan.implementation is None or plan.implementation == "blockwise" != defaults.current().implementation:
        kernels = [name for name, each in choice.BACKENDS.items() if each.platform and each is not choice.CUDNN]
        reasons = (f"{name}: {why}" for name, why in plan.passed_over.items() if name in kernels)
        raise NotImplementedError(f"no kernel serves it ({'; '.join(reasons)})")
    return plan.implementation


def mean_of_values(value: Array, heads: int, layout: Layout) -> Array:
    """The output of a query that gives all keys the same score, for each of the query `heads`. Its length is 1."""
    mean = value.astype(accumulation_dtype(value.dtype)).mean(axis=layout.length_axis, keepdims=True)
    at = mean.ndim + layout.head_axis
    before, kv_heads, after = mean.shape[:at], mean.shape[at], mean.shape[at + 1 :]
    grouped = jnp.broadcast_to(jnp.expand_dims(mean, at + 1), (*before, kv_heads, heads // kv_heads, *after))
    return grouped.reshape(*before, heads, *after)

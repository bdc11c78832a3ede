"""Fused attention for JAX and Flax, on CUDA and CPU."""

from jax_attn._alibi import alibi_slopes
from jax_attn._attention import dot_product_attention
from jax_attn._autodiff import remat_policy
from jax_attn._defaults import use_implementation
from jax_attn._explain import explain
from jax_attn._merge import merge_attention

__all__ = [
    "alibi_slopes",
    "dot_product_attention",
    "explain",
    "merge_attention",
    "remat_policy",
    "use_implementation",
]

"""Attention modules for `flax.linen`."""

from jax_attn._flax.linen_attention import DotProductAttention, MultiHeadAttention

__all__ = ["DotProductAttention", "MultiHeadAttention"]

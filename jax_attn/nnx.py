"""Attention modules for `flax.nnx`."""

from jax_attn._flax.nnx_attention import DotProductAttention, MultiHeadAttention

__all__ = ["DotProductAttention", "MultiHeadAttention"]

"""Attention and transformer encoder modules for `flax.linen`."""

from jax_attn._nn.linen_attention import DotProductAttention, MultiHeadAttention, MultiHeadDotProductAttention
from jax_attn._nn.linen_encoder import TransformerEncoder, TransformerEncoderLayer

__all__ = [
    "DotProductAttention",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

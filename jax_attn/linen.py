"""Attention and transformer encoder modules for `flax.linen`."""

from jax_attn._nn.linen_attention import (
    DotProductAttention,
    LatentAttention,
    MultiHeadAttention,
    MultiHeadDotProductAttention,
)
from jax_attn._nn.linen_encoder import TransformerEncoder, TransformerEncoderLayer
from jax_attn._nn.shared_kv import SharedKV

__all__ = [
    "DotProductAttention",
    "LatentAttention",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "SharedKV",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

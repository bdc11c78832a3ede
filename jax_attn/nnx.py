"""Attention and transformer encoder modules for `flax.nnx`."""

from jax_attn._flax.nnx_attention import DotProductAttention, MultiHeadAttention
from jax_attn._flax.nnx_encoder import TransformerEncoder, TransformerEncoderLayer

__all__ = ["DotProductAttention", "MultiHeadAttention", "TransformerEncoder", "TransformerEncoderLayer"]

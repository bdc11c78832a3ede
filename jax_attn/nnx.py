"""Attention and transformer encoder modules for `flax.nnx`."""

import flax as _flax
import jax as _jax

try:
    from flax import nnx as _nnx  # noqa: F401  Alone, so that a fault of our own is not blamed on the versions.
except (ImportError, AttributeError) as _error:
    raise ImportError(
        f"`jax_attn.nnx` needs Flax's NNX, and that of Flax {_flax.__version__} cannot be imported with jax "
        f"{_jax.__version__}. In jax_attn's source folder, run `pip install '.[nnx]'`, which installs a pair that "
        "works; or run `pip install --upgrade flax 'jax<0.12.2'`. The functions and `jax_attn.linen` do not need NNX."
    ) from _error

from jax_attn._nn.nnx_attention import MultiHeadAttention
from jax_attn._nn.nnx_dot_product import DotProductAttention
from jax_attn._nn.nnx_encoder import TransformerEncoder, TransformerEncoderLayer
from jax_attn._nn.nnx_latent import LatentAttention
from jax_attn._nn.shared_kv import SharedKV

__all__ = [
    "DotProductAttention",
    "LatentAttention",
    "MultiHeadAttention",
    "SharedKV",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

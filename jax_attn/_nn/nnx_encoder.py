"""The transformer encoder of `jax_attn.nnx`."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jax_attn._kv_cache.spec import checked_size
from jax_attn._nn.encoder import Sublayer, add_branch, check_encoder_options
from jax_attn._nn.nnx_attention import MultiHeadAttention
from jax_attn._nn.nnx_base import Rngs
from jax_attn._nn.settings import check_flags, sharding_after_contracting
from jax_attn._parallel.context.attention import Method


class TransformerEncoderLayer(nnx.Module):
    """Self-attention followed by a two-layer MLP, each with a residual connection and a layer norm.

    It computes the same function as `torch.nn.TransformerEncoderLayer`.

    Args:
        num_heads: The number of attention heads.
        in_features: The size of the last axis of the input and the output.
        mlp_features: The size of the MLP's hidden layer.
        norm_first: If True, normalize before attention and before the MLP (pre-norm). If False, normalize after each
            residual addition (post-norm).
        activation: The MLP's activation function.
        dropout_rate: The dropout rate for the attention weights, the MLP's hidden layer, and the outputs of both
            attention and the MLP.
        deterministic: If True, dropout is off. `train()`, `eval()`, `nnx.view` and each call can override it.
        epsilon: The epsilon of the layer norms.
        use_bias: Whether the projections and the layer norms have biases.
        time_major: If True, the input and the output are `[length, batch, features]`.
        dtype: The dtype to compute in. By default it follows from the input and the parameters.
        param_dtype: The dtype of the parameters.
        precision: The precision of the matrix products, as in `jax.lax.dot_general`.
        context_parallel: Passed to `MultiHeadAttention`.
        context_axis: Passed to `MultiHeadAttention`.
        attention_kwargs: More arguments for `MultiHeadAttention`, such as `num_kv_heads`, `rope_theta` or `cache_spec`.
        mlp_in_kwargs: More arguments for the MLP's first `nnx.Linear`, such as initializers or sharding metadata.
        mlp_out_kwargs: The same for its second `nnx.Linear`.
        rngs: The random streams for the parameters and for dropout.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        mlp_features: int,
        *,
        norm_first: bool = False,
        activation: Callable[[Array], Array] = jax.nn.relu,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        epsilon: float = 1e-5,
        use_bias: bool = True,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        context_parallel: Method | None = None,
        context_axis: Hashable = None,
        attention_kwargs: Mapping[str, Any] = MappingProxyType({}),
        mlp_in_kwargs: Mapping[str, Any] = MappingProxyType({}),
        mlp_out_kwargs: Mapping[str, Any] = MappingProxyType({}),
        rngs: nnx.Rngs,
    ) -> None:
        common: dict[str, Any] = {"use_bias": use_bias, "dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        dense = common | {"precision": precision}
        attention = dense | {"dropout_rate": dropout_rate, "deterministic": deterministic, "broadcast_dropout": False}
        attention |= {"context_parallel": context_parallel, "context_axis": context_axis}
        self.norm_first = norm_first
        check_flags(self)
        self.activation = activation
        self.attention = MultiHeadAttention(
            num_heads, in_features, time_major=time_major, **{**attention, **attention_kwargs}
        )
        self.mlp_in = nnx.Linear(in_features, mlp_features, **{**dense, **mlp_in_kwargs})
        self.mlp_out = nnx.Linear(mlp_features, in_features, **{**dense, **mlp_out_kwargs})
        self.attention_norm, self.mlp_norm = (
            nnx.LayerNorm(in_features, epsilon=epsilon, use_fast_variance=False, **common) for _ in range(2)
        )
        self.dropout = nnx.Dropout(dropout_rate, deterministic=deterministic, rngs=rngs if dropout_rate else None)

    def __call__(
        self, inputs: Array, *, deterministic: bool | None = None, rngs: Rngs | None = None, **options: Any
    ) -> Array:
        """Applies the layer to `inputs`, which are `[batch, length, features]` unless the layer is time-major.

        The keywords are those of [`MultiHeadAttention`'s call][jax_attn.nnx.MultiHeadAttention.__call__], such as
        `key_value_seq_lengths` or `is_causal`. It does not take `dropout_rng`, or any of the `return_*` flags.
        """
        check_encoder_options(options)
        dropout = functools.partial(self.dropout, deterministic=deterministic, rngs=rngs)
        options |= {"deterministic": deterministic, "rngs": rngs}
        x = add_branch(inputs, self.attention_norm, [lambda x: self.attention(x, **options), dropout], self.norm_first)
        mlp: list[Sublayer] = [self.mlp_in, self.activation, dropout, self._mlp_out, dropout]
        return add_branch(x, self.mlp_norm, mlp, self.norm_first)

    def _mlp_out(self, x: Array) -> Array:
        return self.mlp_out(x, out_sharding=sharding_after_contracting(x, [-1]))


class TransformerEncoder(nnx.Module):
    """A stack of `TransformerEncoderLayer`s. With `is_causal=True` in the call, it is a decoder-only transformer.

    Each layer is initialized independently. Arguments that are not listed below are those of
    [`TransformerEncoderLayer`][jax_attn.nnx.TransformerEncoderLayer].

    Args:
        num_layers: The number of layers.
        final_norm: If True, a layer norm follows the last layer, as is usual with `norm_first=True`.
        **layer_arguments: Keywords for every `TransformerEncoderLayer`.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        mlp_features: int,
        *,
        num_layers: int,
        final_norm: bool = False,
        rngs: nnx.Rngs,
        **layer_arguments: Any,
    ) -> None:
        check_flags(self, final_norm=final_norm)
        self.layers = nnx.List(
            TransformerEncoderLayer(num_heads, in_features, mlp_features, rngs=rngs, **layer_arguments)
            for _ in range(checked_size("num_layers", num_layers))
        )
        # A fresh layer norm is all ones and zeros, so a copy of one is another with the same settings.
        self.norm = jax.tree.map(jnp.copy, self.layers[0].mlp_norm) if final_norm else None

    def __call__(self, inputs: Array, **options: Any) -> Array:
        """Applies the layers in turn.

        The arguments are those of [a layer's call][jax_attn.nnx.TransformerEncoderLayer.__call__].
        """
        for layer in self.layers:
            inputs = layer(inputs, **options)
        return inputs if self.norm is None else self.norm(inputs)

    def init_cache(
        self, input_shape: Sequence[int], dtype: DTypeLike | None = None, *, sharding: Sharding | None = None
    ) -> None:
        """Gives every layer an empty KV cache.

        The arguments are those of [`MultiHeadAttention.init_cache`][jax_attn.nnx.MultiHeadAttention.init_cache].
        """
        for layer in self.layers:
            layer.attention.init_cache(input_shape, dtype, sharding=sharding)

"""The transformer encoder of `jax_attn.linen`."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jax_attn._kv_cache.spec import checked_size
from jax_attn._nn.encoder import Sublayer, add_branch, check_encoder_options
from jax_attn._nn.linen_attention import MultiHeadAttention
from jax_attn._nn.linen_base import dot_general_contracting
from jax_attn._nn.settings import DENSE_SETTINGS, check_flags, pick
from jax_attn._parallel.context.attention import Method


class _EncoderSettings(nn.Module):
    """What a layer and a stack of them have in common."""

    num_heads: int
    mlp_features: int
    _: dataclasses.KW_ONLY
    norm_first: bool = False
    activation: Callable[[Array], Array] = jax.nn.relu
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    epsilon: float = 1e-5
    use_bias: bool = True
    time_major: bool = False
    decode: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    context_parallel: Method | None = None
    context_axis: Hashable = None
    attention_kwargs: Mapping[str, Any] = FrozenDict()
    mlp_in_kwargs: Mapping[str, Any] = FrozenDict()
    mlp_out_kwargs: Mapping[str, Any] = FrozenDict()

    @nn.nowrap
    def _norm(self, name: str) -> nn.LayerNorm:
        settings = pick(self, "epsilon", "use_bias", "dtype", "param_dtype")
        return nn.LayerNorm(use_fast_variance=False, name=name, **settings)


class _ShardedDropout(nn.Dropout):
    """Flax's dropout, with the same pattern, for inputs that are sharded over Explicit axes: Flax's refuses those."""

    def __call__(self, inputs: Array, deterministic: bool | None = None, rng: Array | None = None) -> Array:
        sharding = jax.typeof(inputs).sharding
        if self.deterministic or not 0 < self.rate < 1 or not any(sharding.spec):
            return super().__call__(inputs, deterministic, rng)
        kept = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.rate, inputs.shape, out_sharding=sharding)
        return jnp.where(kept, inputs / (1 - self.rate), 0)


class TransformerEncoderLayer(_EncoderSettings):
    """Self-attention followed by a two-layer MLP, each with a residual connection and a layer norm.

    Construct it as `TransformerEncoderLayer(num_heads, mlp_features, ...)`. The keywords are those of
    [the NNX layer][jax_attn.nnx.TransformerEncoderLayer], with these differences:

    - There is no `in_features`, which comes from the input, and no `rngs`.
    - `decode=True` turns on the KV cache.
    - `deterministic` defaults to None, so with dropout either the constructor or the call must set it.
    - `mlp_in_kwargs` and `mlp_out_kwargs` go to `nn.Dense`.
    """

    @nn.compact
    def __call__(self, inputs: Array, *, deterministic: bool | None = None, **options: Any) -> Array:
        """Applies the layer to `inputs`, which are `[batch, length, features]` unless the layer is time-major.

        The keywords are those of [`MultiHeadAttention`'s call][jax_attn.linen.MultiHeadAttention.__call__], such as
        `key_value_seq_lengths` or `is_causal`. It does not take `dropout_rng`, or any of the `return_*` flags.
        """
        check_flags(self, deterministic=deterministic)
        check_encoder_options(options)
        dense = pick(self, *DENSE_SETTINGS)
        passed_on = pick(self, "dropout_rate", "context_parallel", "context_axis")
        settings = {**dense, **passed_on, "broadcast_dropout": False, **self.attention_kwargs}
        attention = MultiHeadAttention(name="attention", **pick(self, "num_heads", "time_major", "decode"), **settings)
        drops = self.dropout_rate or attention.dropout_rate
        deterministic = not drops or nn.merge_param("deterministic", self.deterministic, deterministic)

        def mlp_out(x: Array) -> Array:
            settings = {**dense, "dot_general": dot_general_contracting(x, [-1]), **self.mlp_out_kwargs}
            return nn.Dense(features=inputs.shape[-1], name="mlp_out", **settings)(x)

        mlp_in = nn.Dense(features=self.mlp_features, name="mlp_in", **{**dense, **self.mlp_in_kwargs})
        dropout = _ShardedDropout(rate=self.dropout_rate, deterministic=deterministic, name="Dropout_0")
        branch: list[Sublayer] = [lambda x: attention(x, deterministic=deterministic, **options), dropout]
        x = add_branch(inputs, self._norm("attention_norm"), branch, self.norm_first)
        branch = [mlp_in, self.activation, dropout, mlp_out, dropout]
        return add_branch(x, self._norm("mlp_norm"), branch, self.norm_first)


class TransformerEncoder(_EncoderSettings):
    """A stack of `TransformerEncoderLayer`s. With `is_causal=True` in the call, it is a decoder-only transformer.

    Construct it as `TransformerEncoder(num_heads, mlp_features, num_layers=...)`. It takes the keywords of
    [`TransformerEncoderLayer`][jax_attn.linen.TransformerEncoderLayer], and `num_layers` and `final_norm` as
    [the NNX encoder][jax_attn.nnx.TransformerEncoder] does.
    """

    _: dataclasses.KW_ONLY
    num_layers: int
    final_norm: bool = False

    @nn.compact
    def __call__(self, inputs: Array, **options: Any) -> Array:
        """Applies the layers in turn.

        The arguments are those of [a layer's call][jax_attn.linen.TransformerEncoderLayer.__call__].
        """
        check_flags(self)
        fields = (field.name for field in dataclasses.fields(_EncoderSettings) if field.name not in ("parent", "name"))
        settings = pick(self, *fields)
        for n in range(checked_size("num_layers", self.num_layers)):
            inputs = TransformerEncoderLayer(name=f"layers_{n}", **settings)(inputs, **options)
        return self._norm("norm")(inputs) if self.final_norm else inputs

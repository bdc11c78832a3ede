"""`jax_attn.nnx.LatentAttention`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Unpack

import jax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike, DTypeLike

from jax_attn._api.result_types import attention_method
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache.spec import checked_size
from jax_attn._nn import latent, nnx_base, positions
from jax_attn._nn.call import ModuleCall, ModuleOptions
from jax_attn._nn.nnx_base import NnxProjectingAttention, NnxSublayers, Rngs
from jax_attn._nn.settings import LatentAttributes
from jax_attn._nn.sublayers import Projector

# The constructor's keywords that only initialisation needs. As in Flax, the module does not keep them.
_INITIALISATION = {
    *("kernel_init", "down_kernel_init", "out_kernel_init", "bias_init", "out_bias_init"),
    *("kernel_metadata", "down_kernel_metadata", "out_kernel_metadata", "down_bias_metadata", "out_bias_metadata"),
    *("query_ln_scale_metadata", "kv_ln_scale_metadata"),
}


class LatentAttention(NnxProjectingAttention, nnx.Module, LatentAttributes):
    """Multi-head latent attention (MLA), as in DeepSeek V2 and V3. See [the recipe][multi-head-latent-attention-mla].

    Each token's keys and values come from one latent vector, and one rotary key that all heads share. The KV cache
    holds only those `kv_lora_rank + qk_rope_head_dim` numbers. Training expands them to heads. Decoding absorbs the
    projections into the queries and the output instead, and reads the cache as it is.

    Args:
        num_heads: The number of heads.
        in_features: The size of the input's last axis.
        kv_lora_rank: The size of the latent vector.
        qk_nope_head_dim: How many features of a query or key head RoPE leaves alone. They come first.
        qk_rope_head_dim: How many features RoPE rotates. The base is 10,000, unless you set `rope_theta` or
            `rope_frequencies`. It may be 0.
        value_head_dim: The size of a value head.
        q_lora_rank: If given, the queries come from a normalized vector of this size, and not straight from the input.
        rngs: The random streams for the parameters and for dropout.
        **settings: These keywords of [`MultiHeadAttention`][jax_attn.nnx.MultiHeadAttention]: `out_features`,
            `output_gate`, `norm_epsilon`, `use_out_bias`, every `rope_*` argument, `is_causal`, `local_window_size`,
            `logits_soft_cap`, `scale`, `time_major`, `heads_first`, `context_parallel`, `context_axis`, `dtype`,
            `param_dtype`, `precision`, `dropout_rate`, `deterministic`, `decode` and `attention_fn`. Also these:

            - `use_bias`, False by default. It gives biases to the two down projections and to the output projection.
            - `broadcast_dropout`, False by default.
            - `cache_spec`, which must be dense or paged, and may be quantized.
            - `batch_invariant`. With it, training also computes its output in the absorbed form, as decoding does, and
                takes only derivatives from the expanded form. See [Batch invariance][batch-invariance].
            - `kernel_init` and `kernel_metadata`, for the kernels that are `[features, heads, head_dim]`, and
                `bias_init`.
            - `down_kernel_init`, `down_kernel_metadata` and `down_bias_metadata`, for the down projections. The
                default initializer is `kernel_init`.
            - `out_kernel_init`, `out_bias_init`, `out_kernel_metadata` and `out_bias_metadata`, as in Flax.
            - `query_ln_scale_metadata` and `kv_ln_scale_metadata`, for the norms.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        value_head_dim: int,
        q_lora_rank: int | None = None,
        rngs: nnx.Rngs,
        **settings: Any,
    ) -> None:
        given = locals() | settings
        fields = {field.name: given.get(field.name, field.default) for field in dataclasses.fields(LatentAttributes)}
        if unknown := settings.keys() - fields.keys() - _INITIALISATION:
            raise TypeError(f"`LatentAttention` takes no `{min(unknown)}`.")
        self.in_features = checked_size("in_features", in_features)
        nnx_base.set_attributes(self, fields | nnx_base.static_attributes(fields) | {"decode": settings.get("decode")})
        for name, description in latent.describe(self, in_features).items():
            setattr(self, name, nnx_base.make_sublayer(self, name, description, settings, rngs))
        self.rngs = rngs.dropout.fork() if self.dropout_rate > 0 else None
        self.cached_key, self.cache_index = nnx.data(None), nnx.data(None)
        # Raises now rather than at the first call.
        positions.module_rope(self, qk_nope_head_dim + qk_rope_head_dim, {})

    @attention_method
    def __call__(
        self,
        inputs: Array,
        *,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: Rngs | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool | None = None,
        out_sharding: NamedSharding | jax.P | None = None,
        input_positions: ArrayLike | None = None,
        dropout_rng: Array | None = None,
        **options: Unpack[ModuleOptions],
    ) -> AttentionResult:
        """Applies self-attention.

        The keywords are those of [`MultiHeadAttention`'s call][jax_attn.nnx.MultiHeadAttention.__call__], except
        `qkv_sharding`, `return_kv` and `shared_kv`. So is the result. The default `scale` is
        `(qk_nope_head_dim + qk_rope_head_dim) ** -0.5`.

        Args:
            inputs: `[batch, length, features]`, or `[length, batch, features]` if the layer is time-major.
        """
        dropout_rng = nnx_base.dropout_key(self, deterministic, rngs, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options)
        projector = Projector(self, latent.describe(self, self.in_features), NnxSublayers(self, out_sharding))
        return latent.apply(self, projector, inputs, call, functools.partial(nnx_base.run_with_cache, self, decode))

    def init_cache(
        self, input_shape: Sequence[int], dtype: DTypeLike | None = None, *, sharding: Sharding | None = None
    ) -> None:
        """Gives the layer an empty latent cache.

        The arguments are those of [`MultiHeadAttention.init_cache`][jax_attn.nnx.MultiHeadAttention.init_cache]. The
        cache has a single head, so `sharding` cannot split the heads.
        """
        shape = nnx_base.cache_shape(self, input_shape, 1, self.kv_lora_rank + self.qk_rope_head_dim)
        nnx_base.create_cache(self, shape, None, dtype, sharding)

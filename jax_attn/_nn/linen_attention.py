"""The attention modules of `jax_attn.linen`."""

import dataclasses
import functools
import warnings
from typing import Unpack

from flax import linen as nn
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike

from jax_attn._api.result_types import attention_method
from jax_attn._api.running import AttentionResult
from jax_attn._nn import latent, multi_head, settings
from jax_attn._nn.attention_fn import flax_attention_fn
from jax_attn._nn.call import ModuleCall, ModuleOptions
from jax_attn._nn.linen_base import LinenSublayers, dropout_key, run_with_collection
from jax_attn._nn.multi_head import MultiHeadModule
from jax_attn._nn.settings import AttentionFn, DotProductAttributes, LatentAttributes, QkNorm
from jax_attn._nn.sublayers import Projector


class MultiHeadAttention(MultiHeadModule, nn.MultiHeadAttention):
    """A drop-in replacement for `flax.linen.MultiHeadAttention`, with the same parameters and initial values.

    It takes all the arguments of Flax's layer. It also takes those that are described under
    [`jax_attn.nnx.MultiHeadAttention`][jax_attn.nnx.MultiHeadAttention], except `in_features`, `in_kv_features` and
    `rngs`.

    With `decode=True`, each call appends its keys and values to the `"cache"` collection. A call that finds no cache,
    such as `init`, creates an empty one whose capacity is the length of its input.
    """

    attention_fn: AttentionFn = flax_attention_fn
    num_kv_heads: int | None = None
    value_head_dim: int | None = None
    qk_norm: QkNorm | None = None

    @attention_method
    @nn.compact
    def __call__(
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        inputs_kv: Array | None = None,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
        is_causal: bool | None = None,
        input_positions: ArrayLike | None = None,
        **options: Unpack[ModuleOptions],
    ) -> AttentionResult:
        """Projects the inputs to heads, applies attention, and projects the result.

        Arguments that are not listed below are those of
        [the NNX layer's call][jax_attn.nnx.MultiHeadAttention.__call__]. It does not take `decode`, which is set in the
        constructor, or `rngs`, `out_sharding` and `qkv_sharding`.

        Args:
            inputs_kv: Flax's deprecated name for an input that is both `inputs_k` and `inputs_v`.
        """
        if inputs_kv is not None:
            if inputs_k is not None or inputs_v is not None:
                raise ValueError("`inputs_kv` stands for both `inputs_k` and `inputs_v`. Pass those alone.")
            warnings.warn("Flax deprecates `inputs_kv`. Pass it as `inputs_k`.", DeprecationWarning, stacklevel=1)
            inputs_k = inputs_kv
        inputs = multi_head.inputs_to_project(self, self.decode, inputs_q, inputs_k, inputs_v)
        if inputs_v is not None and inputs_v.shape[-1] == inputs_v.shape[-2]:
            warnings.warn(
                f"`inputs_v` has shape {inputs_v.shape}, as a mask might. In Flax 0.7.4 the function signature of "
                "MultiHeadDotProductAttention's `__call__` method has changed, and the third argument is no longer the "
                "mask. If that is what you mean, pass it as `mask=`.",
                DeprecationWarning,
                stacklevel=1,
            )
        einsums = ("qk_attn_weights_einsum", "attn_weights_value_einsum")
        hooks = {name: make() for name in einsums if (make := getattr(self, f"{name}_cls")) is not None}
        dropout_rng = dropout_key(self, deterministic, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options, hooks)
        qk_norm = settings.checked_qk_norm(self.qk_norm, self.normalize_qk)
        sublayers = multi_head.describe(self, [x.shape[-1] for x in inputs], qk_norm)
        projector = Projector(self, sublayers, LinenSublayers(self))
        return multi_head.apply(self, projector, inputs, call, functools.partial(run_with_collection, self))


class MultiHeadDotProductAttention(MultiHeadAttention):
    """`MultiHeadAttention` under Flax's other name for it.

    Linen names an unnamed layer's variables after its class, so a checkpoint needs the class that it was made with.
    """


class DotProductAttention(DotProductAttributes, nn.Module):
    """Attention with RoPE, dropout and a KV cache, but with no projections and no parameters.

    It takes the arguments of [`jax_attn.nnx.DotProductAttention`][jax_attn.nnx.DotProductAttention], except `rngs`.
    """

    @attention_method
    @nn.compact
    def __call__(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        *,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
        is_causal: bool | None = None,
        input_positions: ArrayLike | None = None,
        **options: Unpack[ModuleOptions],
    ) -> AttentionResult:
        """Applies attention to heads that you have already projected.

        `query`, `key`, `value` and the result are as in [`dot_product_attention`][jax_attn.dot_product_attention]. The
        keywords are those of [`MultiHeadAttention`'s call][jax_attn.linen.MultiHeadAttention.__call__]. With
        `shared_kv`, leave `key` and `value` out.
        """
        inputs = settings.dot_product_inputs(self, query, key, value, options.get("shared_kv"))
        dropout_rng = dropout_key(self, deterministic, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options)
        return run_with_collection(self, inputs, call).as_result()


class LatentAttention(LatentAttributes, nn.Module):
    """Multi-head latent attention (MLA), as in DeepSeek V2 and V3.

    Construct it as `LatentAttention(num_heads, kv_lora_rank=..., ...)`. It takes the arguments of
    [`jax_attn.nnx.LatentAttention`][jax_attn.nnx.LatentAttention], except `in_features`, `rngs` and the metadata. To
    shard the kernels, wrap `kernel_init`, `down_kernel_init` and `out_kernel_init` in `nn.with_partitioning`.

    With `decode=True`, it creates and uses its cache as [`MultiHeadAttention`][jax_attn.linen.MultiHeadAttention] does.
    """

    _: dataclasses.KW_ONLY
    kernel_init: Initializer | None = None
    down_kernel_init: Initializer | None = None
    out_kernel_init: Initializer | None = None
    bias_init: Initializer | None = None
    out_bias_init: Initializer | None = None

    @attention_method
    @nn.compact
    def __call__(
        self,
        inputs: Array,
        *,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
        is_causal: bool | None = None,
        input_positions: ArrayLike | None = None,
        **options: Unpack[ModuleOptions],
    ) -> AttentionResult:
        """Applies self-attention.

        The arguments are those of [the NNX layer's call][jax_attn.nnx.LatentAttention.__call__], except `decode`,
        which is set in the constructor, `rngs` and `out_sharding`.
        """
        dropout_rng = dropout_key(self, deterministic, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options)
        projector = Projector(self, latent.describe(self, inputs.shape[-1]), LinenSublayers(self))
        return latent.apply(self, projector, inputs, call, functools.partial(run_with_collection, self))

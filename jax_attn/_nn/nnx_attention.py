"""`jax_attn.nnx.MultiHeadAttention`."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Unpack

import jax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike, DTypeLike

from jax_attn._api import checks
from jax_attn._api.keywords import Window
from jax_attn._api.result_types import attention_method
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache.spec import CacheSpec, checked_size
from jax_attn._nn import multi_head, nnx_base, positions, settings
from jax_attn._nn.attention_fn import flax_attention_fn
from jax_attn._nn.call import ModuleCall, ModuleOptions
from jax_attn._nn.multi_head import MultiHeadModule
from jax_attn._nn.nnx_base import NnxProjectingAttention, NnxSublayers, Rngs
from jax_attn._nn.settings import AttentionFn, MultiHeadAttributes, QkNorm, layout_of
from jax_attn._nn.sublayers import Dense, Projector, Sublayers
from jax_attn._parallel.context.attention import Method


class MultiHeadAttention(NnxProjectingAttention, nnx.MultiHeadAttention, MultiHeadModule):
    """A drop-in replacement for `flax.nnx.MultiHeadAttention`, with the same parameters and initial values.

    It adds RoPE, several kinds of KV cache, context parallelism, and every option of `dot_product_attention`.

    Args:
        num_heads: The number of query heads.
        in_features: The size of the input's last axis.
        qkv_features: The total size of all query heads, so that `head_dim = qkv_features // num_heads`. The default is
            `in_features`.
        out_features: The size of the output's last axis. The default is `in_features`.
        num_kv_heads: The number of key/value heads, for GQA, or 1 for MQA. The default is `num_heads`.
        in_kv_features: The size of the last axis of `inputs_k` and `inputs_v`. The default is `in_features`.
        value_head_dim: The size of a value head. The default is `head_dim`.
        time_major: If True, the inputs, the output and the cache have the length axis first, as in
            `[length, batch, features]`. Nothing is transposed.
        heads_first: If True, the cache and the arguments of `attention_fn` are `[batch, heads, length, head_dim]`, and
            the log-sum-exp is `[batch, heads, length]`. The layer's inputs and output keep their layout, so the
            projected query, key and value are transposed. It cannot be combined with `time_major`.
        rope_theta: Turns on rotary position embeddings (RoPE) with this base. It is the `theta` of
            [`apply_rope`][jax_attn.apply_rope].
        rope_dim: The `dim` of `apply_rope`.
        rope_frequencies: The `frequencies` of `apply_rope`. It turns on RoPE in place of `rope_theta`.
        rope_interleaved: The `interleaved` of `apply_rope`.
        rope_scale: The `scale` of `apply_rope`, which applies to both queries and keys.
        rope_axes: The `axes` of `apply_rope`, for M-RoPE and 2-D vision RoPE: which coordinate of `input_positions`
            each rotated pair reads. In a call without `input_positions`, every pair reads the token's position.
        is_causal: The default for the call's option of this name, like the next four. A call that passes None gets
            the default. See [Defaults for the call's options][defaults-for-the-calls-options].
        local_window_size: The default sliding window. A call switches it off with `(None, None)`.
        logits_soft_cap: The default soft cap. A call switches it off with `math.inf`.
        scale: The default factor for the scores.
        batch_invariant: If True, attention is [batch-invariant][batch-invariance] by default. The projections and
            norms are XLA's, and [need more][the-rest-of-the-model].
        cache_spec: The kind of KV cache to use when decoding. The default is a dense cache.
        context_parallel: `"ring"`, `"zigzag"` or `"ulysses"`, to split the sequence across devices. See
            [Context parallelism in a module][context-parallelism-in-a-module].
        context_axis: The mesh axis to split the sequence over, or a tuple of axes.
        qk_norm: `"rms"` or `"layer"`, to normalize each query and key head (QK-norm). Flax's
            `normalize_qk=True` means `"layer"`.
        value_norm: If True, each value head goes through an RMS norm that has no parameters, as in Gemma 4.
        norm_epsilon: The epsilon of `qk_norm` and `value_norm`. The default is 1e-6.
        key_is_value: If True, there is no value projection, as in Gemma 4's global layers. The values are the projected
            keys, before QK-norm and RoPE.
        output_gate: If True, attention's output is multiplied by the sigmoid of one more projection of `inputs_q`
            before the output projection, as in Qwen3.5.
        use_out_bias: Whether the output projection has a bias. The default is `use_bias`.
        use_shared_kv: If True, the layer has no key and value projections and no cache. Each call takes another layer's
            as `shared_kv`, and decodes if that layer did. See [Shared keys and values][shared-keys-and-values].
        attention_fn: The function that computes attention. If you pass your own, the layer raises an error when a call
            uses an option that your function does not accept.
        rngs: The random streams for the parameters and for dropout.
        **flax_arguments: Any other keyword of Flax's constructor, such as `dtype`, `param_dtype`, `use_bias`,
            `dropout_rate`, `deterministic`, `decode` or `kernel_metadata`. The defaults are Flax's, so
            `broadcast_dropout` is True.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        in_kv_features: int | None = None,
        *,
        value_head_dim: int | None = None,
        time_major: bool = False,
        heads_first: bool = False,
        rope_theta: float | None = None,
        rope_dim: int | None = None,
        rope_frequencies: Sequence[float] | None = None,
        rope_interleaved: bool = False,
        rope_scale: float | None = None,
        rope_axes: Sequence[int] | None = None,
        is_causal: bool | None = None,
        local_window_size: Window | None = None,
        logits_soft_cap: float | None = None,
        scale: float | None = None,
        batch_invariant: bool = False,
        cache_spec: CacheSpec | None = None,
        context_parallel: Method | None = None,
        context_axis: Hashable = None,
        qk_norm: QkNorm | None = None,
        value_norm: bool = False,
        norm_epsilon: float | None = None,
        key_is_value: bool = False,
        output_gate: bool = False,
        use_out_bias: bool | None = None,
        use_shared_kv: bool = False,
        attention_fn: AttentionFn = flax_attention_fn,
        rngs: nnx.Rngs,
        **flax_arguments: Any,
    ) -> None:
        given = locals()
        of_heads = {name: given[name] for name in MultiHeadAttributes.__dataclass_fields__}
        nnx_base.set_attributes(self, of_heads | nnx_base.static_attributes(given))
        flax_arguments.update(in_features=in_features, out_features=out_features, in_kv_features=in_kv_features)
        key_heads = None if num_kv_heads is None else checked_size("num_kv_heads", num_kv_heads)
        flax_arguments.update(num_heads=checked_size("num_heads", num_heads), num_kv_heads=key_heads, rngs=rngs)
        checks.optional_flags({name: flax_arguments.get(name) for name in (*settings.FLAGS, "keep_rngs")})
        self.qk_norm = settings.checked_qk_norm(qk_norm, flax_arguments.get("normalize_qk"))
        flax_arguments["normalize_qk"] = self.qk_norm is not None
        super().__init__(qkv_features=qkv_features, attention_fn=attention_fn, **flax_arguments)
        self.value_head_dim = self.head_dim
        if value_head_dim not in (None, self.head_dim):
            # Flax's layer at the values' width has these two, with every initialiser and all metadata in place.
            self.value_head_dim = checked_size("value_head_dim", value_head_dim)
            donor = nnx.MultiHeadAttention(qkv_features=num_heads * self.value_head_dim, **flax_arguments)
            self.value, self.out = donor.value, donor.out
        if use_shared_kv:
            if in_kv_features is not None:
                raise ValueError("With `use_shared_kv` a layer projects no keys. Leave `in_kv_features` out.")
            nnx_base.set_attributes(self, {"num_kv_heads": key_heads})  # None accepts any number.
        self._adapt_sublayers(flax_arguments, rngs)
        positions.module_rope(self, self.head_dim, {})  # Raises now rather than at the first call.

    def _describe(self) -> Sublayers:
        return multi_head.describe(self, (self.in_features, self.in_kv_features, self.in_kv_features), self.qk_norm)

    def _adapt_sublayers(self, flax_arguments: Mapping[str, object], rngs: nnx.Rngs) -> None:
        """Keeps Flax's dense layers where they fit, for their initial values. Makes or drops the other sublayers."""
        sublayers = self._describe()
        for name in {"key", "value", "key_ln"} - sublayers.keys():
            setattr(self, name, nnx.data(None))
        for name, description in sublayers.items():
            made = getattr(self, name, None)
            if made is not None and isinstance(description, Dense) and made.use_bias == description.use_bias:
                made.axis = description.axes(layout_of(self))
            else:
                setattr(self, name, nnx_base.make_sublayer(self, name, description, flax_arguments, rngs))

    @attention_method
    def __call__(
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: Rngs | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool | None = None,
        out_sharding: NamedSharding | jax.P | None = None,
        qkv_sharding: NamedSharding | jax.P | None = None,
        input_positions: ArrayLike | None = None,
        dropout_rng: Array | None = None,
        **options: Unpack[ModuleOptions],
    ) -> AttentionResult:
        """Projects the inputs to heads, applies attention, and projects the result.

        Args:
            inputs_q: The input for the queries, `[batch, q_len, features]`. `batch` may be several axes.
            inputs_k: The input for the keys, `[batch, kv_len, features]`. The default is `inputs_q`. Without a cache,
                a batch axis of size 1 is broadcast.
            inputs_v: The input for the values. The default is `inputs_k`.
            mask: Broadcastable to `[batch, heads, q_len, kv_len]`, in every layout. It may have any dtype, and nonzero
                means attend. Pass an additive mask as `bias` instead.
            deterministic: If True, dropout is off. The default is the layer's setting.
            rngs: Random streams to draw the dropout key from, in place of the layer's own.
            sow_weights: If True, the attention weights are computed separately, in quadratic memory, and sown.
            decode: If True, this call's keys and values are appended to the KV cache, and the queries attend to the
                whole cache. The default is the layer's setting.
            is_causal: The default is the layer's setting. Without one, it is True when decoding, except with a
                cross-attention cache, and otherwise False.
            out_sharding: The sharding of the output, on Explicit mesh axes.
            qkv_sharding: The sharding of the projected query, key and value, on Explicit mesh axes.
            input_positions: `[batch, length]` positions for RoPE, or `[length, batch]` if time-major. By default RoPE
                uses the same positions as the causal mask, which continue from the cache's length when decoding.
                With `rope_axes`, it has a last axis of coordinates. Positions may be floats.
            dropout_rng: A key for dropout, in place of the next one from `rngs`.
            **options: Any other option of [`dot_product_attention`][jax_attn.dot_product_attention], such as
                `key_value_seq_lengths`, `bias` or `mask_mod`. The layout and the dropout settings belong in the
                constructor. The call also accepts these keywords:

                - `page_table`, which a paged cache requires.
                - `cache_layer`, this layer's index in a stacked cache.
                - `rope_theta`, `rope_frequencies` and `rope_scale`, to override the constructor's. They may be traced.
                - `return_kv`, to also return the layer's keys and values, as a [`SharedKV`][jax_attn.nnx.SharedKV].
                - `shared_kv`, which a layer with `use_shared_kv` requires.

        Returns:
            `[batch, q_len, out_features]`. With `return_residual` or `return_max_logit`, a tuple as for
                `dot_product_attention`. With `return_kv`, a tuple that ends with the `SharedKV`.
        """
        inputs = multi_head.inputs_to_project(
            self, self.decode if decode is None else decode, inputs_q, inputs_k, inputs_v
        )
        dropout_rng = nnx_base.dropout_key(self, deterministic, rngs, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options)
        projector = Projector(self, self._describe(), NnxSublayers(self, out_sharding, qkv_sharding))
        return multi_head.apply(self, projector, inputs, call, functools.partial(nnx_base.run_with_cache, self, decode))

    def init_cache(
        self, input_shape: Sequence[int], dtype: DTypeLike | None = None, *, sharding: Sharding | None = None
    ) -> None:
        """Gives the layer an empty KV cache. A layer with `use_shared_kv` needs none, and gets none.

        When decoding, attention runs in the cache's dtype. With a quantized cache, it runs in the layer's dtype.

        Args:
            input_shape: `[batch, capacity, features]`, where `capacity` is the most tokens that a sequence can have.
                If the layer is time-major, `capacity` comes first.
            dtype: The dtype of the cache. The default is that of `cache_spec`, then the layer's `dtype`, then its
                `param_dtype`.
            sharding: The sharding of the cached keys and values. They are `[batch, capacity, kv_heads, head_dim]` in
                the layer's layout, or `[num_pages, page_size, kv_heads, head_dim]` if paged.
        """
        if not self.use_shared_kv:
            heads, dims = self.num_kv_heads, (self.head_dim, self.value_head_dim or self.head_dim)
            key, value = (nnx_base.cache_shape(self, input_shape, heads, dim) for dim in dims)
            nnx_base.create_cache(self, key, value, dtype, sharding)

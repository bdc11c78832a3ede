"""The attention modules of `jax_attn.nnx`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike, DTypeLike

from jax_attn._api import checks
from jax_attn._api.result_types import as_result, attention_method
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache.cache import KVCache
from jax_attn._kv_cache.spec import VARIABLES, CacheSpec, checked_size
from jax_attn._nn import positions, settings
from jax_attn._nn.attention_fn import flax_attention_fn
from jax_attn._nn.call import ModuleCall, ModuleOptions
from jax_attn._nn.forward import run_attention
from jax_attn._nn.settings import AttentionFn, AttentionModule, DotProductAttributes, QkNorm, layout_of, spec_of
from jax_attn._parallel.context.attention import Method, context_of

Rngs = nnx.Rngs | nnx.RngStream

# What NNX's own layer passes to every `attention_fn`, which may therefore count on finding it in its `**kwargs`.
_DROPOUT_KEYWORDS = ("dropout_rng", "dropout_rate", "broadcast_dropout", "deterministic")
_ALWAYS_PASSED = ("mask", "is_causal", "dtype", "precision", "module", *_DROPOUT_KEYWORDS)


class NnxAttention(AttentionModule):
    """What both NNX modules have."""

    deterministic: bool | None
    decode: Any  # A bool. Flax's layer also allows None.
    rngs: Any  # The "dropout" stream, or None.

    def set_view(self, deterministic: bool | None = None, decode: bool | None = None) -> None:
        """Applies the settings of `nnx.view`, which calls this method.

        Args:
            deterministic: If True, dropout is off.
            decode: If True, calls use the KV cache.
        """
        self.deterministic = self.deterministic if deterministic is None else deterministic
        self.decode = self.decode if decode is None else decode


def _store_attributes(layer: NnxAttention, arguments: Mapping[str, Any]) -> None:
    """Checks and keeps those of a constructor's `arguments` that `ExtraAttributes` names."""
    attributes = {name: arguments[name] for name in settings.ExtraAttributes.__annotations__}
    attributes |= checks.layout(arguments["time_major"], arguments["heads_first"]).keywords
    if context := context_of(arguments["context_parallel"], arguments["context_axis"]):
        attributes["context_axis"] = context.axes
    if (frequencies := arguments["rope_frequencies"]) is not None:  # An array would become part of the module's state.
        attributes["rope_frequencies"] = tuple(checks.number("rope_frequencies", x) for x in frequencies)
    for name, x in attributes.items():
        setattr(layer, name, x)
    spec_of(layer)  # Raises now rather than at the first call.


def _init_cache(
    layer: NnxAttention,
    key_shape: Sequence[int],
    value_shape: Sequence[int] | None,
    dtype: DTypeLike | None,
    sharding: Sharding | None,
) -> None:
    spec, layout = spec_of(layer), layout_of(layer)
    choices = (dtype, spec.dtype, layer.dtype, getattr(layer, "param_dtype", jnp.float32))
    dtype = next(x for x in choices if x is not None)
    variables = KVCache.create(key_shape, value_shape, dtype, spec=spec, sharding=sharding, **layout.keywords).variables
    for name in VARIABLES:
        if name in variables or isinstance(getattr(layer, name, None), nnx.Cache):
            setattr(layer, name, nnx.Cache(variables[name]) if name in variables else nnx.data(None))


class MultiHeadAttention(nnx.MultiHeadAttention, NnxAttention):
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
        cache_spec: The kind of KV cache to use when decoding. The default is a dense cache.
        context_parallel: `"ring"`, `"zigzag"` or `"ulysses"`, to split the sequence across devices. See
            [Context parallelism in a module][context-parallelism-in-a-module].
        context_axis: The mesh axis to split the sequence over, or a tuple of axes.
        qk_norm: `"rms"` or `"layer"`, to normalize each query and key head (QK-norm), with an epsilon of 1e-6.
            Flax's `normalize_qk=True` means `"layer"`.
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
        cache_spec: CacheSpec | None = None,
        context_parallel: Method | None = None,
        context_axis: Hashable = None,
        qk_norm: QkNorm | None = None,
        attention_fn: AttentionFn = flax_attention_fn,
        rngs: nnx.Rngs,
        **flax_arguments: Any,
    ) -> None:
        _store_attributes(self, locals())
        flax_arguments.update(in_features=in_features, out_features=out_features, in_kv_features=in_kv_features)
        key_heads = None if num_kv_heads is None else checked_size("num_kv_heads", num_kv_heads)
        flax_arguments.update(num_heads=checked_size("num_heads", num_heads), num_kv_heads=key_heads, rngs=rngs)
        checks.optional_flags({name: flax_arguments.get(name) for name in (*settings.FLAGS, "keep_rngs")})
        self.qk_norm = settings.checked_qk_norm(qk_norm, flax_arguments.get("normalize_qk"))
        flax_arguments["normalize_qk"] = self.qk_norm is not None
        super().__init__(qkv_features=qkv_features, attention_fn=attention_fn, **flax_arguments)
        if self.qk_norm == "rms":
            self.query_ln, self.key_ln = map(_as_rms_norm, (self.query_ln, self.key_ln))
        self.value_head_dim = self.head_dim
        if value_head_dim not in (None, self.head_dim):
            # Flax's layer at the values' width has these two, with every initialiser and all metadata in place.
            self.value_head_dim = checked_size("value_head_dim", value_head_dim)
            donor = nnx.MultiHeadAttention(qkv_features=num_heads * self.value_head_dim, **flax_arguments)
            self.value, self.out = donor.value, donor.out
        self.out.axis = (layout_of(self).head_axis, -1)
        positions.module_rope(self, self.head_dim, {})  # Raises now rather than at the first call.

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
            is_causal: The default is True when decoding, except with a cross-attention cache, and otherwise False.
            out_sharding: The sharding of the output, on Explicit mesh axes.
            qkv_sharding: The sharding of the projected query, key and value, on Explicit mesh axes.
            input_positions: `[batch, length]` positions for RoPE, or `[length, batch]` if time-major. By default RoPE
                uses the same positions as the causal mask, which continue from the cache's length when decoding.
            dropout_rng: A key for dropout, in place of the next one from `rngs`.
            **options: Any other option of [`dot_product_attention`][jax_attn.dot_product_attention], such as
                `key_value_seq_lengths`, `bias` or `mask_mod`. The layout and the dropout settings belong in the
                constructor. The call also accepts these keywords:

                - `page_table`, which a paged cache requires.
                - `cache_layer`, this layer's index in a stacked cache.
                - `rope_theta`, `rope_frequencies` and `rope_scale`, to override the constructor's. They may be traced.

        Returns:
            `[batch, q_len, out_features]`. With `return_residual` or `return_max_logit`, a tuple as for
                `dot_product_attention`.
        """

        def project(x: Array, name: str, features: int, dense: nnx.LinearGeneral, norm: nnx.LayerNorm | None) -> Array:
            if x.shape[-1] != features:
                raise ValueError(f"`{name}` has shape {x.shape}, but the layer was built for {features} features.")
            x = dense(x, out_sharding=qkv_sharding)
            return x if norm is None else norm(x)

        decodes = self.decode if decode is None else decode
        inputs = settings.inputs_to_project(self, decodes, inputs_q, inputs_k, inputs_v)
        heads = [project(inputs[0], "inputs_q", self.in_features, self.query, self.query_ln)]
        if len(inputs) == 3:
            heads.append(project(inputs[1], "inputs_k", self.in_kv_features, self.key, self.key_ln))
            heads.append(project(inputs[2], "inputs_v", self.in_kv_features, self.value, None))

        dropout_rng = _dropout_key(self, deterministic, rngs, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options)
        output, *statistics = _run_with_cache(self, settings.in_module_layout(self, heads), call, decode)
        if out_sharding is None:
            out_sharding = settings.sharding_after_contracting(output, self.out.axis)
        return as_result([self.out(output, out_sharding=out_sharding), *statistics])

    def init_cache(
        self, input_shape: Sequence[int], dtype: DTypeLike | None = None, *, sharding: Sharding | None = None
    ) -> None:
        """Gives the layer an empty KV cache.

        When decoding, attention runs in the cache's dtype. With a quantized cache, it runs in the layer's dtype.

        Args:
            input_shape: `[batch, capacity, features]`, where `capacity` is the most tokens that a sequence can have.
                If the layer is time-major, `capacity` comes first.
            dtype: The dtype of the cache. The default is that of `cache_spec`, then the layer's `dtype`, then its
                `param_dtype`.
            sharding: The sharding of the cached keys and values. They are `[batch, capacity, kv_heads, head_dim]` in
                the layer's layout, or `[num_pages, page_size, kv_heads, head_dim]` if paged.
        """
        if len(input_shape) < 2:
            raise ValueError(f"`input_shape` is {input_shape}. Include the capacity: [*batch, capacity, features].")
        layout, tokens = layout_of(self), input_shape[:-1]
        batch, length = layout.batch_shape((*tokens, 0, 0)), tokens[layout.token_axis]
        key, value = (layout.shape(batch, length, self.num_kv_heads, x) for x in (self.head_dim, self.value_head_dim))
        _init_cache(self, key, value, dtype, sharding)

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """Applies the settings of `nnx.view`, which calls this method.

        Args:
            deterministic: If True, dropout is off.
            decode: If True, calls use the KV cache.
            batch_size: Together with `max_length`, gives the view an empty cache for this many sequences.
            max_length: The capacity of that cache.
        """
        NnxAttention.set_view(self, deterministic, decode)
        if batch_size is not None and max_length is not None:
            batch = tuple(batch_size) if isinstance(batch_size, Sequence) else (batch_size,)
            self.init_cache((*layout_of(self).token_shape(batch, max_length), self.in_features))
        elif batch_size is not None or max_length is not None:
            raise TypeError(f"A cache needs both `batch_size` and `max_length`, got {batch_size} and {max_length}.")


@dataclass(kw_only=True, eq=False, repr=False)
class DotProductAttention(nnx.Module, NnxAttention, DotProductAttributes):
    """Attention with RoPE, dropout and a KV cache, but with no projections and no parameters.

    Use it in a layer that computes its own query, key and value heads, such as multi-head latent attention (MLA).

    The constructor takes these keywords of [`MultiHeadAttention`][jax_attn.nnx.MultiHeadAttention]: `dtype`,
    `precision`, `dropout_rate`, `broadcast_dropout`, `deterministic`, `attention_fn`, `decode`, `cache_spec`,
    `time_major`, `heads_first`, `context_parallel`, `context_axis`, every `rope_*` argument, and `rngs`. You need
    `rngs` only for dropout, and may pass it to each call instead. With `heads_first=True`, nothing is transposed.
    """

    # NNX would take these for state if they were stored as they are given.
    rope_frequencies: InitVar[Sequence[float] | None] = None
    rngs: InitVar[nnx.Rngs | None] = None

    def __post_init__(self, rope_frequencies: Sequence[float] | None, rngs: nnx.Rngs | None) -> None:
        _store_attributes(self, vars(self) | {"rope_frequencies": rope_frequencies})
        settings.refuse_cross_cache(self)
        self.rngs = rngs.dropout.fork() if rngs is not None and self.dropout_rate > 0 else None
        for name in ("cached_key", "cached_value", "cache_index"):
            setattr(self, name, nnx.data(None))

    @attention_method
    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        *,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: Rngs | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool | None = None,
        input_positions: ArrayLike | None = None,
        dropout_rng: Array | None = None,
        **options: Unpack[ModuleOptions],
    ) -> AttentionResult:
        """Applies attention to heads that you have already projected.

        `query`, `key`, `value` and the result are as in [`dot_product_attention`][jax_attn.dot_product_attention]. The
        keywords are those of [`MultiHeadAttention`'s call][jax_attn.nnx.MultiHeadAttention.__call__].
        """
        dropout_rng = _dropout_key(self, deterministic, rngs, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options)
        return as_result(_run_with_cache(self, (query, key, value), call, decode))

    def init_cache(
        self,
        key_shape: Sequence[int],
        value_shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        *,
        sharding: Sharding | None = None,
    ) -> None:
        """Gives the layer an empty KV cache. The arguments are those of [`KVCache.create`][jax_attn.KVCache.create].

        The default `dtype` is that of `cache_spec`, then the layer's `dtype`, then float32.
        """
        _init_cache(self, key_shape, value_shape, dtype, sharding)


def _as_rms_norm(norm: Any) -> Any:
    """An RMS norm to replace the layer norm that Flax made. It keeps that one's scale, which has the metadata."""
    rms = nnx.RMSNorm(**settings.pick(norm, "num_features", "dtype", "param_dtype", "promote_dtype"), rngs=nnx.Rngs(0))
    rms.scale = norm.scale
    return rms


def _run_with_cache(layer: NnxAttention, inputs: Sequence[Array], call: ModuleCall, decode: bool | None) -> list[Array]:
    """`run_attention` with the layer's cache. `decode` is the call's, and overrides the layer's own."""
    checks.optional_flags({"decode": decode})
    held = {name: x for name in VARIABLES if isinstance(x := getattr(layer, name, None), nnx.Cache)}
    decode = layer.decode if decode is None else decode
    if decode is None and "cache_index" in held:
        raise ValueError("The layer has a cache, so it needs `decode`: from the call, the constructor or `nnx.view`.")
    if decode and "cache_index" not in held:
        raise ValueError("`decode=True` needs a cache. Call `init_cache` first.")
    if not decode:
        call.require_no_cache()
    variables = {name: jnp.asarray(x[...]) for name, x in held.items()} if decode else {}
    results, variables = run_attention(call._replace(always_passed=_ALWAYS_PASSED), inputs, variables)
    for name, x in variables.items():
        held[name].set_value(x)
    return results


def _dropout_key(layer: NnxAttention, deterministic: bool | None, rngs: Rngs | None, key: Array | None) -> Array | None:
    """None when nothing is to be dropped. The last three arguments are the call's, and override the layer's."""
    settings.check_flags(layer, deterministic=deterministic)
    if layer.dropout_rate == 0:
        return None
    deterministic = layer.deterministic if deterministic is None else deterministic
    if deterministic is None:
        raise ValueError(
            f"With `dropout_rate={layer.dropout_rate}` the layer needs `deterministic`: "
            "from the call, the constructor, `nnx.view`, or `train()` and `eval()`."
        )
    if deterministic or key is not None:
        return None if deterministic else key
    stream = layer.rngs if rngs is None else rngs
    if stream is None:
        raise ValueError("Dropout needs a key; the layer keeps no `rngs`. Pass `rngs` or `dropout_rng` to the call.")
    return stream.dropout() if isinstance(stream, nnx.Rngs) else stream()

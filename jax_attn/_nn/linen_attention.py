"""The attention modules of `jax_attn.linen`."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Unpack

import jax
from flax import linen as nn
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_attn._nn import cache as caching
from jax_attn._nn import core
from jax_attn._nn.attention_fn import flax_attention_fn, promote
from jax_attn._nn.cache import Cache
from jax_attn._nn.cache_spec import CacheSpec
from jax_attn._nn.layout import sharding_after_contracting
from jax_attn._parallel.context.attention import Method


class MultiHeadAttention(nn.MultiHeadAttention):
    """`flax.linen.MultiHeadAttention` on fused kernels: the same arguments, parameters and initial values.

    Attributes:
        attention_fn: by default the fused function. Another must take each option that a call uses.
        decode: whether each call's keys and values, of any number of tokens, join the "cache" collection. A call that
            finds no cache, such as `init`, makes an empty one as long as its input.
        num_kv_heads: how many key/value heads the query heads share; by default each has its own.
        value_head_dim: the width of a value head, if it is not that of a query head, `qkv_features // num_heads`.
        time_major: whether inputs, output and cache have the length axis first, as [length, *batch, features].
        rope_theta: turns on rotary embeddings, with the frequencies `rope_theta ** (-2 n / rope_dim)`.
        rope_dim: how many of a head's leading features turn; by default all.
        rope_frequencies: one frequency for each pair that turns, in place of `rope_theta` and `rope_dim`.
        rope_interleaved: whether neighbouring features form the pairs, not the two halves.
        cache_spec: which cache it keeps while decoding; by default a dense one.
        rope_scale: what the features that turn are multiplied by, as in YaRN.
        qk_norm: "layer" or "rms", to normalise each query and key head. `normalize_qk=True` is "layer".
        context_parallel: "ring", "zigzag" or "ulysses", to split the sequence over the mesh axis `context_axis`.
    """

    attention_fn: Callable[..., Any] = flax_attention_fn
    num_kv_heads: int | None = None
    value_head_dim: int | None = None
    time_major: bool = False
    rope_theta: float | None = None
    rope_dim: int | None = None
    rope_frequencies: Sequence[float] | None = None
    rope_interleaved: bool = False
    cache_spec: CacheSpec | None = None
    rope_scale: float | None = None
    context_parallel: Method | None = None
    context_axis: Hashable = None
    qk_norm: core.QkNorm | None = None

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
        **options: Unpack[core.LayerOptions],
    ) -> Any:
        """Attends from `inputs_q` to `inputs_k`, each [*batch, length, features]. The first arguments are Flax's.

        Args:
            mask: broadcastable to [*batch, heads, queries, keys] in either layout. Nonzero keeps.
            is_causal: by default, true when decoding and false otherwise.
            input_positions: [*batch, length] rotary positions, in place of the tokens' places in their sequence.
            **options: as in `jax_attn.dot_product_attention`. When decoding, lengths count this call's tokens, a paged
                cache takes a `page_table`, and a stack of layers' caches the `cache_layer`. `rope_theta`,
                `rope_frequencies` and `rope_scale` replace the layer's, and may be traced.

        Returns:
            [*batch, length, out_features]; in a tuple with whatever `return_residual` and `return_max_logit` ask for.
        """
        if inputs_kv is not None:
            if inputs_k is not None or inputs_v is not None:
                raise ValueError("`inputs_kv` stands for both `inputs_k` and `inputs_v`. Pass those alone.")
            warnings.warn("Flax deprecates `inputs_kv`. Pass it as `inputs_k`.", DeprecationWarning, stacklevel=1)
            inputs_k = inputs_kv
        given = core.default_inputs(inputs_q, inputs_k, inputs_v)
        if inputs_v is not None and inputs_v.shape[-1] == inputs_v.shape[-2]:
            warnings.warn(
                f"`inputs_v` has shape {inputs_v.shape}, as a mask might. In Flax 0.7.4 the function signature of "
                "MultiHeadDotProductAttention's `__call__` method has changed, and the third argument is no longer the "
                "mask. If that is what you mean, pass it as `mask=`.",
                DeprecationWarning,
                stacklevel=1,
            )
        inputs = _project(self, given[:1] if core.reads_cross_cache(self, self.decode, inputs_k) else given)
        einsums = {
            "qk_attn_weights_einsum": self.qk_attn_weights_einsum_cls,
            "attn_weights_value_einsum": self.attn_weights_value_einsum_cls,
        }
        hooks = {name: make() for name, make in einsums.items() if make is not None}
        call = core.LayerCall(mask, is_causal, input_positions, sow_weights, options)
        attended = _attend(self, inputs, call, deterministic, dropout_rng, hooks)
        out = nn.DenseGeneral(
            features=self.out_features or inputs_q.shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general or dot_general_contracting(attended.output, 2),
            dot_general_cls=self.out_dot_general_cls,
            name="out",
            **_dense_settings(self),
        )
        return attended.result(out)


class MultiHeadDotProductAttention(MultiHeadAttention):
    """`MultiHeadAttention` under Flax's other name for it. Linen files an unnamed layer's variables under its class."""


class DotProductAttention(nn.Module):
    """`MultiHeadAttention` without projections or parameters, for layers that make their own heads.

    The attributes mean what they do there.
    """

    dtype: DTypeLike | None = None
    broadcast_dropout: bool = True
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    precision: PrecisionLike = None
    attention_fn: Callable[..., Any] = flax_attention_fn
    decode: bool = False
    time_major: bool = False
    rope_theta: float | None = None
    rope_dim: int | None = None
    rope_frequencies: Sequence[float] | None = None
    rope_interleaved: bool = False
    cache_spec: CacheSpec | None = None
    rope_scale: float | None = None
    context_parallel: Method | None = None
    context_axis: Hashable = None

    @nn.compact
    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        *,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
        is_causal: bool | None = None,
        input_positions: ArrayLike | None = None,
        **options: Unpack[core.LayerOptions],
    ) -> Any:
        """Takes and returns the arrays of `jax_attn.dot_product_attention`, with `MultiHeadAttention`'s keywords."""
        core.without_cross(self.cache_spec)
        call = core.LayerCall(mask, is_causal, input_positions, sow_weights, options)
        return _attend(self, (query, key, value), call, deterministic, dropout_rng).result()


Layer = MultiHeadAttention | DotProductAttention


def dot_general_contracting(x: Array, axes: int) -> Callable[..., Array]:
    """A dense layer's `dot_general` for the last `axes` axes of `x`. Linen has no other way to shard the result."""
    return functools.partial(jax.lax.dot_general, out_sharding=sharding_after_contracting(x, axes))


def _dense_settings(layer: MultiHeadAttention) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in ("use_bias", "dtype", "param_dtype", "precision")}


def _project(layer: MultiHeadAttention, inputs: tuple[Array, ...]) -> core.Inputs:
    heads = core.positive("num_heads", layer.num_heads)
    key_heads = heads if layer.num_kv_heads is None else core.positive("num_kv_heads", layer.num_kv_heads)
    features = layer.qkv_features or inputs[0].shape[-1]
    if features % heads:
        raise ValueError(f"`qkv_features`, by default the input's, is {features}: no multiple of `num_heads`, {heads}.")
    if heads % key_heads:
        raise ValueError(f"`num_heads` must be a multiple of `num_kv_heads`, got {heads} and {key_heads}.")
    dim = features // heads
    value_dim = dim if layer.value_head_dim is None else core.positive("value_head_dim", layer.value_head_dim)

    dense = functools.partial(
        nn.DenseGeneral,
        kernel_init=layer.kernel_init,
        bias_init=layer.bias_init,
        dot_general=layer.qkv_dot_general,
        dot_general_cls=layer.qkv_dot_general_cls,
        **_dense_settings(layer),
    )

    def normalised(name: str, heads: int, x: Array) -> Array:
        x = dense(features=(heads, dim), name=name)(x)
        kind = core.qk_norm_of(layer.qk_norm, layer.normalize_qk)
        norm: Any = nn.RMSNorm if kind == "rms" else functools.partial(nn.LayerNorm, use_bias=False)
        return norm(dtype=layer.dtype, param_dtype=layer.param_dtype, name=f"{name}_ln")(x) if kind else x

    query = normalised("query", heads, inputs[0])
    if len(inputs) == 1:
        return (query,)
    return (
        query,
        normalised("key", key_heads, inputs[1]),
        dense(features=(key_heads, value_dim), name="value")(inputs[2]),
    )


def _attend(
    layer: Layer,
    inputs: core.Inputs,
    call: core.LayerCall,
    deterministic: bool | None,
    dropout_rng: Array | None,
    hooks: dict[str, Any] | None = None,
) -> core.Attended:
    """`core.attend` with the layer's dropout stream and cache."""
    core.check_flags(layer, deterministic=deterministic, sow_weights=call.sow_weights)
    dropout_rng = _dropout_key(layer, deterministic, dropout_rng)
    cache = _read_cache(layer, inputs, call)
    attended = core.attend(
        layer, inputs, call, dropout_rng, cache, hooks=hooks, is_initializing=layer.is_initializing()
    )
    _write_cache(layer, attended.cache.variables if attended.cache else {})
    return attended


def _dropout_key(layer: Layer, deterministic: bool | None, key: Array | None) -> Array | None:
    """None when nothing is to be dropped."""
    if layer.dropout_rate == 0 or nn.merge_param("deterministic", layer.deterministic, deterministic):
        return None
    return layer.make_rng("dropout") if key is None else key


def _read_cache(layer: Layer, inputs: core.Inputs, call: core.LayerCall) -> Cache | None:
    """None when not decoding. That includes the call that makes the cache, as in Flax, unless it is a cross cache."""
    if not layer.decode:
        core.require_no_cache(call)
        return None
    if not layer.is_mutable_collection("cache"):
        raise ValueError("`decode=True` writes to the cache. Pass `mutable=['cache']` to `apply`.")
    if not layer.has_variable("cache", "cache_index"):
        if len(inputs) != 3:
            return None
        spec, (_, key, value) = caching.checked_spec(layer.cache_spec), promote(*inputs, dtype=layer.dtype)
        _write_cache(layer, caching.empty_like(spec, key, value, layer.time_major))
        if spec.kind != "cross" or call.options.get("cache_layer") is not None:
            return None
    return call.cache_of(layer, functools.partial(layer.get_variable, "cache"))


def _write_cache(layer: Layer, variables: dict[str, Array]) -> None:
    for name, x in variables.items():
        layer.put_variable("cache", name, x)

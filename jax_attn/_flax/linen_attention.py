"""The attention modules of `jax_attn.linen`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_attn._flax import cache as caching
from jax_attn._flax import core
from jax_attn._flax.attention_fn import flax_attention_fn, promote
from jax_attn._flax.cache import Cache
from jax_attn._flax.layout import sharding_after_contracting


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
    """

    attention_fn: Callable[..., Any] = flax_attention_fn
    num_kv_heads: int | None = None
    value_head_dim: int | None = None
    time_major: bool = False
    rope_theta: float | None = None
    rope_dim: int | None = None
    rope_frequencies: Sequence[float] | None = None
    rope_interleaved: bool = False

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
        **options: Unpack[core.CallOptions],
    ) -> Any:
        """Attends from `inputs_q` to `inputs_k`, each [*batch, length, features]. The first arguments are Flax's.

        Args:
            mask: broadcastable to [*batch, heads, queries, keys] in either layout. Nonzero keeps.
            is_causal: by default, true when decoding and false otherwise.
            input_positions: [*batch, length] rotary positions, in place of the tokens' places in their sequence.
            **options: as in `jax_attn.dot_product_attention`. When decoding, lengths count this call's tokens.

        Returns:
            [*batch, length, out_features]; in a tuple with whatever `return_residual` and `return_max_logit` ask for.
        """
        if inputs_kv is not None:
            if inputs_k is not None or inputs_v is not None:
                raise ValueError("`inputs_kv` stands for both `inputs_k` and `inputs_v`. Pass those alone.")
            warnings.warn("Flax deprecates `inputs_kv`. Pass it as `inputs_k`.", DeprecationWarning, stacklevel=1)
            inputs_k = inputs_kv
        inputs = _project(self, *core.default_inputs(inputs_q, inputs_k, inputs_v))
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
        **options: Unpack[core.CallOptions],
    ) -> Any:
        """Takes and returns the arrays of `jax_attn.dot_product_attention`, with `MultiHeadAttention`'s keywords."""
        call = core.LayerCall(mask, is_causal, input_positions, sow_weights, options)
        return _attend(self, (query, key, value), call, deterministic, dropout_rng).result()


Layer = MultiHeadAttention | DotProductAttention


def dot_general_contracting(x: Array, axes: int) -> Callable[..., Array]:
    """A dense layer's `dot_general` for the last `axes` axes of `x`. Linen has no other way to shard the result."""
    return functools.partial(jax.lax.dot_general, out_sharding=sharding_after_contracting(x, axes))


def _dense_settings(layer: MultiHeadAttention) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in ("use_bias", "dtype", "param_dtype", "precision")}


def _project(
    layer: MultiHeadAttention, inputs_q: Array, inputs_k: Array, inputs_v: Array
) -> tuple[Array, Array, Array]:
    heads = core.positive("num_heads", layer.num_heads)
    key_heads = heads if layer.num_kv_heads is None else core.positive("num_kv_heads", layer.num_kv_heads)
    features = layer.qkv_features or inputs_q.shape[-1]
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
    query = dense(features=(heads, dim), name="query")(inputs_q)
    key = dense(features=(key_heads, dim), name="key")(inputs_k)
    value = dense(features=(key_heads, value_dim), name="value")(inputs_v)
    if layer.normalize_qk:
        norm = functools.partial(nn.LayerNorm, use_bias=False, dtype=layer.dtype, param_dtype=layer.param_dtype)
        query, key = norm(name="query_ln")(query), norm(name="key_ln")(key)
    return query, key, value


def _attend(
    layer: Layer,
    inputs: tuple[Array, Array, Array],
    call: core.LayerCall,
    deterministic: bool | None,
    dropout_rng: Array | None,
    hooks: dict[str, Any] | None = None,
) -> core.Attended:
    """`core.attend` with the layer's dropout stream and cache."""
    core.check_flags(layer, deterministic=deterministic, sow_weights=call.sow_weights)
    dropout_rng = _dropout_key(layer, deterministic, dropout_rng)
    attended = core.attend(layer, inputs, call, dropout_rng, _read_cache(layer, inputs), hooks=hooks)
    _write_cache(layer, attended.cache)
    return attended


def _dropout_key(layer: Layer, deterministic: bool | None, key: Array | None) -> Array | None:
    """None when nothing is to be dropped."""
    if layer.dropout_rate == 0 or nn.merge_param("deterministic", layer.deterministic, deterministic):
        return None
    return layer.make_rng("dropout") if key is None else key


def _read_cache(layer: Layer, inputs: tuple[Array, Array, Array]) -> Cache | None:
    """None when not decoding. That includes the call that makes the cache, as in Flax."""
    if not layer.decode:
        return None
    if not layer.is_mutable_collection("cache"):
        raise ValueError("`decode=True` writes to the cache. Pass `mutable=['cache']` to `apply`.")
    if layer.has_variable("cache", "cached_key"):
        return Cache(*(jnp.asarray(layer.get_variable("cache", name)) for name in Cache._fields))
    _, key, value = promote(*inputs, dtype=layer.dtype)
    _write_cache(layer, caching.empty(jnp.zeros_like(key), jnp.zeros_like(value), layer.time_major))
    return None


def _write_cache(layer: Layer, cache: Cache | None) -> None:
    if cache is not None:
        for name, x in cache._asdict().items():
            layer.put_variable("cache", name, x)

"""The attention modules of `jax_attn.nnx`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from jax_attn._api import checks
from jax_attn._nn import core, nnx_state
from jax_attn._nn.attention_fn import flax_attention_fn
from jax_attn._nn.cache import checked_spec
from jax_attn._nn.cache_spec import CacheSpec
from jax_attn._nn.layout import Layout, sharding_after_contracting
from jax_attn._nn.nnx_state import Rngs
from jax_attn._parallel.context.attention import Method, context_of


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` on fused kernels: the same arguments, parameters and initial values.

    Args:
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
        attention_fn: by default the fused function. Another must take each option that a call uses.
        **flax_arguments: every other keyword of Flax's constructor, such as `dtype`, `dropout_rate` and `decode`.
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
        rope_theta: float | None = None,
        rope_dim: int | None = None,
        rope_frequencies: Sequence[float] | None = None,
        rope_interleaved: bool = False,
        rope_scale: float | None = None,
        cache_spec: CacheSpec | None = None,
        context_parallel: Method | None = None,
        context_axis: Hashable = None,
        qk_norm: core.QkNorm | None = None,
        attention_fn: Callable[..., Any] = flax_attention_fn,
        rngs: nnx.Rngs,
        **flax_arguments: Any,
    ) -> None:
        flax_arguments.update(
            num_heads=core.positive("num_heads", num_heads),
            in_features=in_features,
            out_features=out_features,
            num_kv_heads=None if num_kv_heads is None else core.positive("num_kv_heads", num_kv_heads),
            in_kv_features=in_kv_features,
            rngs=rngs,
        )
        checks.optional_flags({name: flax_arguments.get(name) for name in (*core.FLAGS, "keep_rngs")})
        self.qk_norm = core.qk_norm_of(qk_norm, flax_arguments.get("normalize_qk"))
        flax_arguments["normalize_qk"] = self.qk_norm is not None
        super().__init__(qkv_features=qkv_features, attention_fn=attention_fn, **flax_arguments)
        if self.qk_norm == "rms":
            self.query_ln, self.key_ln = map(_without_centring, (self.query_ln, self.key_ln))
        self.value_head_dim = self.head_dim
        if value_head_dim not in (None, self.head_dim):
            # Flax's layer at the values' width has these two, with every initialiser and all metadata in place.
            self.value_head_dim = core.positive("value_head_dim", value_head_dim)
            donor = nnx.MultiHeadAttention(qkv_features=num_heads * self.value_head_dim, **flax_arguments)
            self.value, self.out = donor.value, donor.out
        self.time_major = checks.flag("time_major", time_major)
        self.rope_theta = rope_theta
        self.rope_dim = rope_dim
        self.rope_frequencies = _hashable(rope_frequencies)
        self.rope_interleaved = rope_interleaved
        self.rope_scale = rope_scale
        self.context_parallel = context_parallel
        self.context_axis = (context := context_of(context_parallel, context_axis)) and context.axes
        self.cache_spec = cache_spec and checked_spec(cache_spec)
        core.rotary_of(self, self.head_dim, {})  # Raises now rather than at the first call.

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
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: ArrayLike | None = None,
        dropout_rng: Array | None = None,
        **options: Unpack[core.LayerOptions],
    ) -> Any:
        """Attends from `inputs_q` to `inputs_k`, each [*batch, length, features]. The first arguments are Flax's.

        Args:
            mask: broadcastable to [*batch, heads, queries, keys] in either layout. Nonzero keeps.
            decode: whether the keys and values, of any number of tokens, join the cache and the queries see all of it.
            is_causal: by default, true when decoding and false otherwise.
            input_positions: [*batch, length] rotary positions, in place of the tokens' places in their sequence.
            dropout_rng: a key to use in place of the next from `rngs`.
            **options: as in `jax_attn.dot_product_attention`. When decoding, lengths count this call's tokens, a paged
                cache takes a `page_table`, and a stack of layers' caches the `cache_layer`. `rope_theta`,
                `rope_frequencies` and `rope_scale` replace the layer's, and may be traced.

        Returns:
            [*batch, length, out_features]; in a tuple with whatever `return_residual` and `return_max_logit` ask for.
        """

        def project(name: str, x: Array, features: int, dense: Any, norm: Any = None) -> Array:
            if x.shape[-1] != features:
                raise ValueError(f"`{name}` has shape {x.shape}, but the layer was built for {features} features.")
            x = dense(x, out_sharding=qkv_sharding)
            return x if norm is None else norm(x)

        has_keys = not core.reads_cross_cache(self, self.decode if decode is None else decode, inputs_k)
        inputs_q, inputs_k, inputs_v = core.default_inputs(inputs_q, inputs_k, inputs_v)
        inputs: core.Inputs = (project("inputs_q", inputs_q, self.in_features, self.query, self.query_ln),)
        if has_keys:
            key = project("inputs_k", inputs_k, self.in_kv_features, self.key, self.key_ln)
            inputs = (inputs[0], key, project("inputs_v", inputs_v, self.in_kv_features, self.value))

        call = core.LayerCall(mask, is_causal, input_positions, sow_weights, options)
        attended = nnx_state.attend(self, inputs, call, decode, deterministic, rngs, dropout_rng)
        if out_sharding is None:
            out_sharding = sharding_after_contracting(attended.output, 2)
        return attended.result(lambda x: self.out(x, out_sharding=out_sharding))

    def init_cache(
        self, input_shape: Sequence[int], dtype: DTypeLike | None = None, *, sharding: Sharding | None = None
    ) -> None:
        """Gives the layer an empty cache.

        Args:
            input_shape: that of an input as long as the cache: [*batch, capacity, features], or its time-major form.
            dtype: of the cache. By default that of `cache_spec`, the layer's `dtype`, or else its `param_dtype`.
            sharding: of the cached keys and values, which are [*batch, capacity, key heads, head dim], time-major, or
                [pages, page size, key heads, head dim].
        """
        heads = (*input_shape[:-1], self.num_kv_heads)
        nnx_state.new_cache(
            self, ((*heads, self.head_dim), (*heads, self.value_head_dim)), dtype, self.param_dtype, sharding
        )

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """The settings of `nnx.view`.

        Args:
          deterministic: if True, dropout is off.
          decode: if True, calls use the cache.
          batch_size: with `max_length`, gives the view an empty cache for this batch.
          max_length: the capacity of that cache.
        """
        nnx_state.set_modes(self, deterministic, decode)
        if batch_size is not None and max_length is not None:
            batch = tuple(batch_size) if isinstance(batch_size, Sequence) else (batch_size,)
            self.init_cache((*Layout(batch, self.time_major).per_token(max_length), self.in_features))
        elif batch_size is not None or max_length is not None:
            raise TypeError(f"A cache needs both `batch_size` and `max_length`, got {batch_size} and {max_length}.")


class DotProductAttention(nnx.Module):
    """`MultiHeadAttention` without projections or parameters, for layers that make their own heads.

    The arguments mean what they do there. `rngs` supplies the "dropout" stream; without it, calls must.
    """

    def __init__(
        self,
        *,
        dtype: DTypeLike | None = None,
        broadcast_dropout: bool = True,
        dropout_rate: float = 0.0,
        deterministic: bool | None = None,
        precision: PrecisionLike = None,
        attention_fn: Callable[..., Any] = flax_attention_fn,
        decode: bool = False,
        time_major: bool = False,
        rope_theta: float | None = None,
        rope_dim: int | None = None,
        rope_frequencies: Sequence[float] | None = None,
        rope_interleaved: bool = False,
        rope_scale: float | None = None,
        cache_spec: CacheSpec | None = None,
        context_parallel: Method | None = None,
        context_axis: Hashable = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.dtype = dtype
        self.broadcast_dropout = broadcast_dropout
        self.dropout_rate = dropout_rate
        self.deterministic = deterministic
        self.precision = precision
        self.attention_fn = attention_fn
        self.decode = decode
        self.time_major = checks.flag("time_major", time_major)
        self.rope_theta = rope_theta
        self.rope_dim = rope_dim
        self.rope_frequencies = _hashable(rope_frequencies)
        self.rope_interleaved = rope_interleaved
        self.rope_scale = rope_scale
        self.context_parallel = context_parallel
        self.context_axis = (context := context_of(context_parallel, context_axis)) and context.axes
        self.rngs = rngs.dropout.fork() if rngs is not None and dropout_rate > 0 else None
        self.cache_spec = core.without_cross(cache_spec)
        for name in ("cached_key", "cached_value", "cache_index"):
            setattr(self, name, nnx.data(None))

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
        **options: Unpack[core.LayerOptions],
    ) -> Any:
        """Takes and returns the arrays of `jax_attn.dot_product_attention`, with `MultiHeadAttention`'s keywords."""
        call = core.LayerCall(mask, is_causal, input_positions, sow_weights, options)
        attended = nnx_state.attend(self, (query, key, value), call, decode, deterministic, rngs, dropout_rng)
        return attended.result()

    def init_cache(
        self,
        key_shape: Sequence[int],
        value_shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        *,
        sharding: Sharding | None = None,
    ) -> None:
        """Gives the layer an empty cache of these shapes, whose length is the capacity.

        `value_shape` defaults to `key_shape`, and `dtype` to the layer's, or else float32.
        """
        nnx_state.new_cache(
            self, (key_shape, key_shape if value_shape is None else value_shape), dtype, jnp.float32, sharding
        )

    def set_view(self, deterministic: bool | None = None, decode: bool | None = None) -> None:
        """The settings of `nnx.view`.

        Args:
          deterministic: if True, dropout is off.
          decode: if True, calls use the cache.
        """
        nnx_state.set_modes(self, deterministic, decode)


def _without_centring(norm: Any) -> Any:
    """An RMS norm in the place of Flax's layer norm, whose scale has the layer's metadata."""
    settings = {name: getattr(norm, name) for name in ("num_features", "dtype", "param_dtype", "promote_dtype")}
    rms = nnx.RMSNorm(**settings, rngs=nnx.Rngs(0))
    rms.scale = norm.scale
    return rms


def _hashable(frequencies: Sequence[float] | None) -> Sequence[float] | None:
    """An array would become part of the module's state."""
    return None if frequencies is None else tuple(checks.number("rope_frequencies", x) for x in frequencies)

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
        """The settings of `nnx.view`.

        Args:
          deterministic: if True, dropout is off.
          decode: if True, calls use the cache.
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
    self: NnxAttention,
    key_shape: Sequence[int],
    value_shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    *,
    sharding: Sharding | None = None,
) -> None:
    """Gives the layer an empty cache of these shapes, whose length is the capacity. See `KVCache.create`.

    `dtype` defaults to that of `cache_spec`, then to the layer's, and then to its `param_dtype` or float32.
    """
    spec, layout = spec_of(self), layout_of(self)
    dtype = next(x for x in (dtype, spec.dtype, self.dtype, getattr(self, "param_dtype", jnp.float32)) if x is not None)
    variables = KVCache.create(key_shape, value_shape, dtype, spec=spec, sharding=sharding, **layout.keywords).variables
    for name in VARIABLES:
        if name in variables or isinstance(getattr(self, name, None), nnx.Cache):
            setattr(self, name, nnx.Cache(variables[name]) if name in variables else nnx.data(None))


class MultiHeadAttention(nnx.MultiHeadAttention, NnxAttention):
    """`flax.nnx.MultiHeadAttention` on fused kernels: the same arguments, parameters and initial values.

    Args:
        value_head_dim: the width of a value head, if it is not that of a query head, `qkv_features // num_heads`.
        time_major: whether inputs, output and cache have the length axis first, as [length, *batch, features].
        heads_first: whether the projected heads, the cache and the log-sum-exp have the heads before the length axis.
        rope_theta: turns on RoPE, with the frequencies `rope_theta ** (-2 n / rope_dim)`.
        rope_dim, rope_frequencies, rope_interleaved, rope_scale: as for `jax_attn.apply_rope`.
        cache_spec: which cache it keeps while decoding; by default a dense one.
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
        """Attends from `inputs_q` to `inputs_k`, each [*batch, length, features]. The first arguments are Flax's.

        Args:
            mask: broadcastable to [*batch, heads, queries, keys] in every layout. Nonzero keeps.
            decode: whether the keys and values, of any number of tokens, join the cache and the queries see all of it.
            is_causal: by default, true when decoding and false otherwise.
            input_positions: [*batch, length] positions for RoPE, in place of the tokens' places in their sequence.
            dropout_rng: a key to use in place of the next from `rngs`.
            **options: as in `jax_attn.dot_product_attention`. When decoding, lengths count this call's tokens, a paged
                cache takes a `page_table`, and a stack of layers' caches the `cache_layer`. `rope_theta`,
                `rope_frequencies` and `rope_scale` replace the layer's, and may be traced.

        Returns:
            [*batch, length, out_features]; in a tuple with whatever `return_residual` and `return_max_logit` ask for.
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
        """Gives the layer an empty cache.

        Args:
            input_shape: that of an input as long as the cache: [*batch, capacity, features], or its time-major form.
            dtype: of the cache. By default that of `cache_spec`, the layer's `dtype`, or else its `param_dtype`.
            sharding: of the cached keys and values, which are [*batch, capacity, key heads, head dim] in the layer's
                layout, or [pages, page size, key heads, head dim].
        """
        if len(input_shape) < 2:
            raise ValueError(f"`input_shape` is {input_shape}. Include the capacity: [*batch, capacity, features].")
        layout, tokens = layout_of(self), input_shape[:-1]
        batch, length = layout.batch_shape((*tokens, 0, 0)), tokens[layout.token_axis]
        key, value = (layout.shape(batch, length, self.num_kv_heads, x) for x in (self.head_dim, self.value_head_dim))
        _init_cache(self, key, value, dtype, sharding=sharding)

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
        NnxAttention.set_view(self, deterministic, decode)
        if batch_size is not None and max_length is not None:
            batch = tuple(batch_size) if isinstance(batch_size, Sequence) else (batch_size,)
            self.init_cache((*layout_of(self).token_shape(batch, max_length), self.in_features))
        elif batch_size is not None or max_length is not None:
            raise TypeError(f"A cache needs both `batch_size` and `max_length`, got {batch_size} and {max_length}.")


@dataclass(kw_only=True, eq=False, repr=False)
class DotProductAttention(nnx.Module, NnxAttention, DotProductAttributes):
    """`MultiHeadAttention` without projections or parameters, for layers that make their own heads.

    The arguments mean what they do there. `rngs` supplies the "dropout" stream; without it, calls must.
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
        """Takes and returns the arrays of `jax_attn.dot_product_attention`, with `MultiHeadAttention`'s keywords."""
        dropout_rng = _dropout_key(self, deterministic, rngs, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options)
        return as_result(_run_with_cache(self, (query, key, value), call, decode))

    init_cache = _init_cache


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

"""The attention modules of `jax_attn.linen`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jax_attn._api.result_types import as_result, attention_method
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache.cache import KVCache
from jax_attn._kv_cache.spec import SCALES, VARIABLES, buffer_names, checked_size
from jax_attn._nn import settings
from jax_attn._nn.attention_fn import flax_attention_fn, promote
from jax_attn._nn.call import ModuleCall, ModuleOptions
from jax_attn._nn.forward import run_attention
from jax_attn._nn.settings import AttentionFn, AttentionModule, DotProductAttributes, QkNorm, layout_of, spec_of
from jax_attn._problem import meshes


class MultiHeadAttention(AttentionModule, nn.MultiHeadAttention):
    """A drop-in replacement for `flax.linen.MultiHeadAttention`, with the same parameters and initial values.

    It takes all the arguments of Flax's layer. It also takes these, which are described under
    [`jax_attn.nnx.MultiHeadAttention`][jax_attn.nnx.MultiHeadAttention]: `num_kv_heads`, `value_head_dim`, `qk_norm`,
    `time_major`, `heads_first`, `cache_spec`, `context_parallel`, `context_axis` and every `rope_*` argument.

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
        inputs = settings.inputs_to_project(self, self.decode, inputs_q, inputs_k, inputs_v)
        if inputs_v is not None and inputs_v.shape[-1] == inputs_v.shape[-2]:
            warnings.warn(
                f"`inputs_v` has shape {inputs_v.shape}, as a mask might. In Flax 0.7.4 the function signature of "
                "MultiHeadDotProductAttention's `__call__` method has changed, and the third argument is no longer the "
                "mask. If that is what you mean, pass it as `mask=`.",
                DeprecationWarning,
                stacklevel=1,
            )
        heads = settings.in_module_layout(self, _project(self, inputs))
        einsums = ("qk_attn_weights_einsum", "attn_weights_value_einsum")
        hooks = {name: make() for name in einsums if (make := getattr(self, f"{name}_cls")) is not None}
        dropout_rng = _dropout_key(self, deterministic, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options, hooks)
        output, *statistics = _run_with_collection(self, heads, call)
        axes = (layout_of(self).head_axis, -1)
        out = nn.DenseGeneral(
            features=self.out_features or inputs_q.shape[-1],
            axis=axes,
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general or dot_general_contracting(output, axes),
            dot_general_cls=self.out_dot_general_cls,
            name="out",
            **settings.pick(self, *settings.DENSE_SETTINGS),
        )
        return as_result([out(output), *statistics])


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
        key: Array,
        value: Array,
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
        keywords are those of [`MultiHeadAttention`'s call][jax_attn.linen.MultiHeadAttention.__call__].
        """
        settings.refuse_cross_cache(self)
        dropout_rng = _dropout_key(self, deterministic, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options)
        return as_result(_run_with_collection(self, (query, key, value), call))


LinenAttention = MultiHeadAttention | DotProductAttention


def dot_general_contracting(x: Array, axes: Sequence[int]) -> Callable[..., Array]:
    """A dense layer's `dot_general` for these `axes` of `x`. Linen has no other way to shard the result."""
    return functools.partial(jax.lax.dot_general, out_sharding=settings.sharding_after_contracting(x, axes))


def _project(layer: MultiHeadAttention, inputs: Sequence[Array]) -> list[Array]:
    heads = checked_size("num_heads", layer.num_heads)
    key_heads = heads if layer.num_kv_heads is None else checked_size("num_kv_heads", layer.num_kv_heads)
    features = layer.qkv_features or inputs[0].shape[-1]
    if features % heads:
        raise ValueError(f"`qkv_features`, by default the input's, is {features}: no multiple of `num_heads`, {heads}.")
    if heads % key_heads:
        raise ValueError(f"`num_heads` must be a multiple of `num_kv_heads`, got {heads} and {key_heads}.")
    dim = features // heads
    value_dim = dim if layer.value_head_dim is None else checked_size("value_head_dim", layer.value_head_dim)

    dense = functools.partial(
        nn.DenseGeneral,
        kernel_init=layer.kernel_init,
        bias_init=layer.bias_init,
        dot_general=layer.qkv_dot_general,
        dot_general_cls=layer.qkv_dot_general_cls,
        **settings.pick(layer, *settings.DENSE_SETTINGS),
    )
    kind = settings.checked_qk_norm(layer.qk_norm, layer.normalize_qk)
    norm = nn.RMSNorm if kind == "rms" else functools.partial(nn.LayerNorm, use_bias=False)

    def project(x: Array, name: str, shape: tuple[int, int]) -> Array:
        x = dense(features=shape, name=name)(x)
        is_normalised = kind is not None and name != "value"
        return norm(dtype=layer.dtype, param_dtype=layer.param_dtype, name=f"{name}_ln")(x) if is_normalised else x

    shapes = (heads, dim), (key_heads, dim), (key_heads, value_dim)
    return list(map(project, inputs, ("query", "key", "value"), shapes))


def _dropout_key(layer: LinenAttention, deterministic: bool | None, key: Array | None) -> Array | None:
    """None when nothing is to be dropped."""
    settings.check_flags(layer, deterministic=deterministic)
    if layer.dropout_rate == 0 or nn.merge_param("deterministic", layer.deterministic, deterministic):
        return None
    return layer.make_rng("dropout") if key is None else key


def _run_with_collection(layer: LinenAttention, inputs: Sequence[Array], call: ModuleCall) -> list[Array]:
    """`run_attention` with the layer's "cache" collection."""
    if not (decodes := layer.decode):
        call.require_no_cache()
    elif not layer.is_mutable_collection("cache"):
        raise ValueError("`decode=True` writes to the cache. Pass `mutable=['cache']` to `apply`.")
    elif not layer.has_variable("cache", "cache_index") and len(inputs) == 3:
        _create_cache(layer, *promote(*inputs, dtype=layer.dtype)[1:])
        # As in Flax, the call that makes a cache stores nothing in it. Only a cross cache is filled at once.
        decodes = spec_of(layer).kind == "cross" and call.options.get("cache_layer") is None
    names = [name for name in VARIABLES if decodes and layer.has_variable("cache", name)]
    variables = {name: jnp.asarray(layer.get_variable("cache", name)) for name in names}
    results, variables = run_attention(call._replace(is_initializing=layer.is_initializing()), inputs, variables)
    for name, x in variables.items():
        layer.put_variable("cache", name, x)
    return results


def _create_cache(layer: LinenAttention, key: Array, value: Array) -> None:
    """The cache lies where the keys do, and inside `shard_map` varies as they and the values do."""
    spec, layout = spec_of(layer), layout_of(layer)
    if isinstance(key, jax.core.Tracer):
        sharding = jax.typeof(key).sharding if any(jax.typeof(key).sharding.spec) else None
    else:
        sharding = key.sharding if key.committed else None
    if isinstance(sharding, NamedSharding) and spec.kind == "paged":
        entries = (*sharding.spec, *[None] * (key.ndim - len(sharding.spec)))
        sharding = sharding.update(spec=jax.P(None, None, entries[layout.head_axis], entries[-1]))
    dtype = key.dtype if spec.dtype is None else None
    cache = KVCache.create(key.shape, value.shape, dtype, spec=spec, sharding=sharding, **layout.keywords)
    sources = dict(zip((*buffer_names(spec), *SCALES), (key, value, key, value), strict=True))
    for name, x in cache.variables.items():
        layer.put_variable("cache", name, meshes.varying_as([jax.typeof(sources[name])], x) if name in sources else x)

"""What every linen attention module does with Flax: it makes sublayers, draws dropout keys and keeps a cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.sharding import NamedSharding

from jax_attn._kv_cache.cache import KVCache
from jax_attn._kv_cache.spec import SCALES, VARIABLES, buffer_names
from jax_attn._nn import settings
from jax_attn._nn.attention_fn import promote
from jax_attn._nn.call import ModuleCall
from jax_attn._nn.forward import Attended, run_attention
from jax_attn._nn.settings import layout_of, spec_of
from jax_attn._nn.sublayers import Dense, Norm
from jax_attn._problem import meshes

# One of the modules. Python has no type for a class that is both an `AttentionModule` and linen's.
LinenAttention = Any


class LinenSublayers(NamedTuple):
    """Makes each sublayer inside the compact call of `layer`, when it is applied."""

    layer: LinenAttention

    def dense(self, name: str, description: Dense, x: Array, **overrides: Any) -> Array:
        axes = description.axes(layout_of(self.layer))
        keywords = settings.pick(self.layer, "dtype", "param_dtype", "precision")
        if description.role != "heads":
            keywords["dot_general"] = dot_general_contracting(x, axes)
        keywords |= description.keywords(vars(self.layer)) | overrides
        return nn.DenseGeneral(features=description.features, axis=axes, name=name, **keywords)(x)

    def kernel(self, name: str, description: Dense) -> Array:
        """A dense layer hands its kernel to `dot_general`, initialised and without its partitioning metadata."""
        x = jnp.zeros(description.in_features, self.layer.param_dtype)
        return self.dense(name, description, x, dot_general=lambda x, kernel, *_, **__: kernel)

    def norm(self, name: str, description: Norm, x: Array) -> Array:
        norm = nn.RMSNorm if description.kind == "rms" else functools.partial(nn.LayerNorm, use_bias=False)
        keywords = settings.pick(self.layer, "dtype", "param_dtype") | settings.pick(
            description, "epsilon", "use_scale"
        )
        return norm(name=name, **keywords)(x)


def dot_general_contracting(x: Array, axes: Sequence[int]) -> Callable[..., Array]:
    """A dense layer's `dot_general` for these `axes` of `x`. Linen has no other way to shard the result."""
    return functools.partial(jax.lax.dot_general, out_sharding=settings.sharding_after_contracting(x, axes))


def dropout_key(layer: LinenAttention, deterministic: bool | None, key: Array | None) -> Array | None:
    """None when nothing is to be dropped."""
    settings.check_flags(layer, deterministic=deterministic)
    if layer.dropout_rate == 0 or nn.merge_param("deterministic", layer.deterministic, deterministic):
        return None
    return layer.make_rng("dropout") if key is None else key


def run_with_collection(layer: LinenAttention, inputs: Sequence[Array], call: ModuleCall) -> Attended:
    """`run_attention` with the layer's "cache" collection."""
    if not (decodes := layer.decode and call.shared_kv is None):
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
    value_shape = value.shape if spec.latent_dim is None else None
    cache = KVCache.create(key.shape, value_shape, dtype, spec=spec, sharding=sharding, **layout.keywords)
    sources = {name: x for names in (buffer_names(spec), SCALES) for name, x in zip(names, (key, value), strict=False)}
    for name, x in cache.variables.items():
        layer.put_variable("cache", name, meshes.varying_as([jax.typeof(sources[name])], x) if name in sources else x)

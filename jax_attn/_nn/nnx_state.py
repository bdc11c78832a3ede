"""How the NNX modules keep their modes, their dropout stream and their cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jax_attn._api import checks
from jax_attn._kv_cache.cache import KVCache
from jax_attn._kv_cache.variables import VARIABLES
from jax_attn._nn.call import ModuleCall
from jax_attn._nn.forward import run_attention
from jax_attn._nn.settings import AttentionModule, check_flags, layout_of, spec_of
from jax_attn._parallel.context.attention import context_of

Rngs = nnx.Rngs | nnx.RngStream

# What NNX's own layer passes to every `attention_fn`, which may therefore count on finding it in its `**kwargs`.
_DROPOUT_KEYWORDS = ("dropout_rng", "dropout_rate", "broadcast_dropout", "deterministic")
_ALWAYS_PASSED = ("mask", "is_causal", "dtype", "precision", "module", *_DROPOUT_KEYWORDS)


class NnxAttention(AttentionModule):
    """What both NNX modules have."""

    deterministic: bool | None
    decode: bool | None
    rngs: nnx.RngStream | None

    def set_view(self, deterministic: bool | None = None, decode: bool | None = None) -> None:
        """The settings of `nnx.view`.

        Args:
          deterministic: if True, dropout is off.
          decode: if True, calls use the cache.
        """
        self.deterministic = self.deterministic if deterministic is None else deterministic
        self.decode = self.decode if decode is None else decode


def store_attributes(layer: NnxAttention, arguments: Mapping[str, Any]) -> None:
    """Checks and keeps those of a constructor's `arguments` that `AttentionModule` names."""
    attributes = {name: arguments[name] for name in AttentionModule.__annotations__ if name in arguments}
    attributes |= checks.layout(arguments["time_major"], arguments["heads_first"]).keywords
    if context := context_of(arguments["context_parallel"], arguments["context_axis"]):
        attributes["context_axis"] = context.axes
    if (frequencies := arguments["rope_frequencies"]) is not None:  # An array would become part of the module's state.
        attributes["rope_frequencies"] = tuple(checks.number("rope_frequencies", x) for x in frequencies)
    for name, x in attributes.items():
        setattr(layer, name, x)
    spec_of(layer)  # Raises now rather than at the first call.


def create_cache(
    layer: NnxAttention,
    key_shape: Sequence[int],
    value_shape: Sequence[int] | None,
    dtype: DTypeLike | None,
    default_dtype: DTypeLike,
    sharding: Sharding | None,
) -> None:
    """Replaces the layer's cache by an empty one."""
    spec, layout = spec_of(layer), layout_of(layer)
    dtype = next(choice for choice in (dtype, spec.dtype, layer.dtype, default_dtype) if choice is not None)
    variables = KVCache.create(key_shape, value_shape, dtype, spec=spec, sharding=sharding, **layout.keywords).variables
    for name in VARIABLES:
        if name in variables or isinstance(getattr(layer, name, None), nnx.Cache):
            setattr(layer, name, nnx.Cache(variables[name]) if name in variables else nnx.data(None))


def run_with_cache(layer: NnxAttention, inputs: Sequence[Array], call: ModuleCall, decode: bool | None) -> list[Array]:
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


def dropout_key(layer: NnxAttention, deterministic: bool | None, rngs: Rngs | None, key: Array | None) -> Array | None:
    """None when nothing is to be dropped. The last three arguments are the call's, and override the layer's."""
    check_flags(layer, deterministic=deterministic)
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
        raise ValueError(
            "Dropout needs a key, and the layer keeps no `rngs`. Pass `rngs` or `dropout_rng` to the call."
        )
    return stream.dropout() if isinstance(stream, nnx.Rngs) else stream()

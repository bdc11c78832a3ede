"""What every NNX attention module does with Flax: it holds sublayers and a cache, and draws dropout keys."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, Sharding
from jax.typing import DTypeLike

from jax_attn._api import checks
from jax_attn._kv_cache.cache import KVCache
from jax_attn._kv_cache.spec import VARIABLES
from jax_attn._nn import settings
from jax_attn._nn.call import ModuleCall
from jax_attn._nn.forward import Attended, run_attention
from jax_attn._nn.rope import checked_rope_axes
from jax_attn._nn.settings import AttentionModule, layout_of, spec_of
from jax_attn._nn.sublayers import Dense, Norm
from jax_attn._parallel.context.attention import context_of

Rngs = nnx.Rngs | nnx.RngStream

# What NNX's own layer passes to every `attention_fn`, which may therefore count on finding it in its `**kwargs`.
_DROPOUT_KEYWORDS = ("dropout_rng", "dropout_rate", "broadcast_dropout", "deterministic")
_ALWAYS_PASSED = ("mask", "is_causal", "dtype", "precision", "module", *_DROPOUT_KEYWORDS)


class NnxAttention(AttentionModule):
    """What every NNX attention module has."""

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


class NnxProjectingAttention(NnxAttention):
    """An NNX module with projections, which can size its cache from the shape of its inputs."""

    in_features: int

    def init_cache(self, input_shape: Sequence[int]) -> None:
        raise NotImplementedError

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


class NnxSublayers(NamedTuple):
    """Applies the sublayers that `layer` holds, with the shardings of one call."""

    layer: NnxAttention
    out_sharding: NamedSharding | jax.P | None
    qkv_sharding: NamedSharding | jax.P | None = None

    def dense(self, name: str, description: Dense, x: Array) -> Array:
        sharding = {"heads": self.qkv_sharding, "down": None, "out": self.out_sharding}[description.role]
        if sharding is None and description.role != "heads":
            sharding = settings.sharding_after_contracting(x, description.axes(layout_of(self.layer)))
        return getattr(self.layer, name)(x, out_sharding=sharding)

    def kernel(self, name: str, description: Dense) -> Array:
        return jnp.asarray(getattr(self.layer, name).kernel[...])

    def norm(self, name: str, description: Norm, x: Array) -> Array:
        return x if (norm := getattr(self.layer, name)) is None else norm(x)


def make_sublayer(
    layer: NnxAttention, name: str, description: Dense | Norm, arguments: Mapping[str, Any], rngs: nnx.Rngs
) -> nnx.Module:
    """`arguments` are the constructor's, with its initialisers and metadata."""
    keywords = settings.pick(layer, "dtype", "param_dtype")
    if isinstance(description, Dense):
        keywords |= description.keywords(arguments) | {"axis": description.axes(layout_of(layer)), "rngs": rngs}
        return nnx.LinearGeneral(description.in_features, description.features, precision=layer.precision, **keywords)
    given = {
        "scale_metadata": arguments.get(f"{name}_scale_metadata"),
        "promote_dtype": arguments.get("ln_promote_dtype"),
    }
    keywords |= settings.pick(description, "epsilon", "use_scale") | {key: x for key, x in given.items() if x}
    keywords["rngs"] = nnx.Rngs(0)  # A scale starts as ones, so it leaves the streams as they are.
    if description.kind == "rms":
        return nnx.RMSNorm(description.features, **keywords)
    return nnx.LayerNorm(description.features, use_bias=False, **keywords)


def static_attributes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a constructor's `arguments` that `ExtraAttributes` names, checked, and as hashable Python values.

    NNX would take an array for part of the module's state.
    """
    attributes = {name: arguments[name] for name in settings.ExtraAttributes.__annotations__}
    attributes |= checks.layout(arguments["time_major"], arguments["heads_first"]).keywords
    if context := context_of(arguments["context_parallel"], arguments["context_axis"]):
        attributes["context_axis"] = context.axes
    if (frequencies := arguments["rope_frequencies"]) is not None:
        attributes["rope_frequencies"] = tuple(checks.number("rope_frequencies", x) for x in frequencies)
    attributes["rope_axes"] = checked_rope_axes("rope_axes", arguments["rope_axes"])
    if (window := arguments["local_window_size"]) is not None:
        sides = window if isinstance(window, tuple | list) or np.ndim(window) else (window, window)
        attributes["local_window_size"] = tuple(
            x if x is None else checks.integer("local_window_size", x) for x in sides
        )
    if arguments["scale"] is not None:
        attributes["scale"] = checks.number("scale", arguments["scale"])
    if (cap := arguments["logits_soft_cap"]) is not None:
        attributes["logits_soft_cap"] = None if cap == math.inf else checks.number("logits_soft_cap", cap)
    for name in ("is_causal", "batch_invariant"):
        attributes[name] = None if arguments[name] is None else checks.flag(name, arguments[name])
    return attributes


def set_attributes(layer: NnxAttention, attributes: Mapping[str, object]) -> None:
    for name, x in attributes.items():
        setattr(layer, name, x)
    settings.check_flags(layer)
    spec_of(layer)  # Raises now rather than at the first call.


def cache_shape(layer: NnxAttention, input_shape: Sequence[int], heads: int, dim: int) -> tuple[int, ...]:
    """The shape of the keys or the values of inputs of that shape."""
    if len(input_shape) < 2:
        raise ValueError(f"`input_shape` is {input_shape}. Include the capacity: [*batch, capacity, features].")
    layout, tokens = layout_of(layer), input_shape[:-1]
    return layout.shape(layout.batch_shape((*tokens, 0, 0)), tokens[layout.token_axis], heads, dim)


def create_cache(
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


def run_with_cache(layer: NnxAttention, decode: bool | None, inputs: Sequence[Array], call: ModuleCall) -> Attended:
    """`run_attention` with the layer's cache. `decode` is the call's, and overrides the layer's own."""
    checks.optional_flags({"decode": decode})
    held = {name: x for name in VARIABLES if isinstance(x := getattr(layer, name, None), nnx.Cache)}
    decode = False if call.shared_kv is not None else layer.decode if decode is None else decode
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

"""How the NNX modules keep their modes, their dropout stream and their cache."""

from collections.abc import Sequence
from typing import Any, Protocol

from flax import nnx
from jax import Array
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jax_attn._nn import cache as caching
from jax_attn._nn import core
from jax_attn._nn.cache import Cache

Rngs = nnx.Rngs | nnx.RngStream

# What NNX's own layer passes to every `attention_fn`, which may therefore count on finding it in its `**kwargs`.
_ALWAYS_PASSED = (
    "mask",
    "dropout_rng",
    "dropout_rate",
    "broadcast_dropout",
    "deterministic",
    "dtype",
    "precision",
    "module",
    "is_causal",
)


class StatefulLayer(core.Layer, Protocol):
    deterministic: Any
    decode: Any
    rngs: Any


def attend(
    layer: StatefulLayer,
    inputs: core.Inputs,
    call: core.LayerCall,
    decode: bool | None,
    deterministic: bool | None,
    rngs: Rngs | None,
    dropout_rng: Array | None,
) -> core.Attended:
    """`core.attend` with the layer's state. The last four arguments are the call's, and override the layer's own."""
    core.check_flags(layer, decode=decode, deterministic=deterministic, sow_weights=call.sow_weights)
    cache, dropout_rng = _read_cache(layer, call, decode), _dropout_key(layer, deterministic, rngs, dropout_rng)
    attended = core.attend(layer, inputs, call, dropout_rng, cache, always_passed=_ALWAYS_PASSED)
    if attended.cache is not None:
        for name, x in attended.cache.variables.items():
            getattr(layer, name).set_value(x)
    return attended


def set_modes(layer: StatefulLayer, deterministic: bool | None, decode: bool | None) -> None:
    for name, mode in (("deterministic", deterministic), ("decode", decode)):
        if mode is not None:
            setattr(layer, name, mode)


def new_cache(
    layer: StatefulLayer,
    shapes: Sequence[Sequence[int]],
    dtype: DTypeLike | None,
    last_resort: DTypeLike,
    sharding: Sharding | None,
) -> None:
    """For keys and values of these `shapes`."""
    if len(shapes[0]) < 3:
        raise ValueError(f"The cache would hold keys of shape {tuple(shapes[0])}. Include the capacity in the shape.")
    spec = caching.checked_spec(layer.cache_spec)
    dtype = next(choice for choice in (dtype, spec.dtype, layer.dtype, last_resort) if choice is not None)
    variables = caching.empty(spec, shapes, dtype, layer.time_major, sharding)
    for name in caching.VARIABLES:
        if name in variables or isinstance(getattr(layer, name, None), nnx.Cache):
            setattr(layer, name, nnx.Cache(variables[name]) if name in variables else nnx.data(None))


def _dropout_key(
    layer: StatefulLayer, deterministic: bool | None, rngs: Rngs | None, key: Array | None
) -> Array | None:
    """None when nothing is to be dropped."""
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


def _read_cache(layer: StatefulLayer, call: core.LayerCall, decode: bool | None) -> Cache | None:
    """None when not decoding."""

    def find(name: str) -> Any:
        variable = getattr(layer, name, None)
        return variable[...] if isinstance(variable, nnx.Cache) else None

    has_cache = find("cache_index") is not None
    decode = layer.decode if decode is None else decode
    if decode is None and has_cache:
        raise ValueError("The layer has a cache, so it needs `decode`: from the call, the constructor or `nnx.view`.")
    if decode and not has_cache:
        raise ValueError("`decode=True` needs a cache. Call `init_cache` first.")
    if not decode:
        core.require_no_cache(call)
    return call.cache_of(layer, find) if decode else None

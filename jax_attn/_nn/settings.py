"""The attributes that linen's and NNX's modules share: their checks, and what they mean for the dense layers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jax_attn._api import checks
from jax_attn._kv_cache.spec import CacheSpec, checked_spec
from jax_attn._nn.attention_fn import flax_attention_fn
from jax_attn._parallel.context.attention import Method
from jax_attn._problem import Layout

QkNorm = Literal["layer", "rms"]
AttentionFn = Callable[..., Any]  # Flax declares an array as its result. With `return_residual` it is a tuple.
DENSE_SETTINGS = ("use_bias", "dtype", "param_dtype", "precision")  # What a module passes on to its dense layers.
FLAGS = ("broadcast_dropout", "decode", "deterministic", "force_fp32_for_softmax", "normalize_qk", "use_bias")


@dataclass(kw_only=True, eq=False, repr=False)
class ExtraAttributes:
    """What every attention module has beyond the attributes of Flax's layer. See `nnx.MultiHeadAttention`."""

    time_major: bool = False
    heads_first: bool = False
    rope_theta: float | None = None
    rope_dim: int | None = None
    rope_frequencies: Sequence[float] | None = None
    rope_interleaved: bool = False
    rope_scale: float | None = None
    cache_spec: CacheSpec | None = None
    context_parallel: Method | None = None
    context_axis: Hashable = None


class AttentionModule(ExtraAttributes):
    """Any of the attention modules, with those attributes of Flax's layer that the shared code reads."""

    attention_fn: AttentionFn
    dtype: DTypeLike | None
    precision: Any  # Flax has its own name for JAX's `PrecisionLike`, with other members.
    dropout_rate: float
    broadcast_dropout: bool


@dataclass(eq=False, repr=False)
class DotProductAttributes(AttentionModule):
    """The constructor of both `DotProductAttention`s."""

    dtype: DTypeLike | None = None
    broadcast_dropout: bool = True
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    precision: PrecisionLike = None
    attention_fn: AttentionFn = flax_attention_fn
    decode: bool = False


def pick(module: object, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def check_flags(module: object, **of_call: object) -> None:
    """Checks that the flags of any module, and those of a call, are truth values or None."""
    checks.optional_flags({name: getattr(module, name, None) for name in (*FLAGS, "final_norm", "norm_first")})
    checks.optional_flags(of_call)


def checked_qk_norm(qk_norm: QkNorm | None, normalize_qk: bool | None) -> QkNorm | None:
    if checks.one_of("qk_norm", qk_norm, (None, *get_args(QkNorm))) == "rms" and normalize_qk:
        raise ValueError("`normalize_qk=True` means `qk_norm='layer'`. Leave it out for `qk_norm='rms'`.")
    return "layer" if normalize_qk else qk_norm


def layout_of(module: AttentionModule) -> Layout:
    return checks.layout(module.time_major, module.heads_first)


def spec_of(module: AttentionModule) -> CacheSpec:
    return checked_spec("cache_spec", module.cache_spec)


def refuse_cross_cache(module: AttentionModule) -> None:
    if spec_of(module).kind == "cross":
        raise ValueError("A cross `cache_spec` saves projections, and `DotProductAttention` has none. Leave it out.")


def inputs_to_project(
    module: AttentionModule, decode: bool | None, inputs_q: Array, inputs_k: Array | None, inputs_v: Array | None
) -> list[Array]:
    """The three inputs with Flax's defaults; or just the first, for a call that takes its keys from a cross cache."""
    if inputs_k is None and inputs_v is not None:
        raise ValueError("`inputs_v` was given without `inputs_k`. If they are the same, pass it as `inputs_k` alone.")
    if inputs_v is not None and jnp.result_type(inputs_v) == jnp.bool:
        raise TypeError("`inputs_v`, the third argument, is boolean. If it is a mask, pass it as `mask=`.")
    if inputs_k is None:
        return [inputs_q] * (1 if decode and spec_of(module).kind == "cross" else 3)
    return [inputs_q, inputs_k, inputs_k if inputs_v is None else inputs_v]


def in_module_layout(module: AttentionModule, projected: Sequence[Array]) -> list[Array]:
    """A dense layer can only put the heads after its input's other axes, so `heads_first` moves them."""
    return [x.swapaxes(-3, -2) if layout_of(module) is Layout.HEADS_FIRST else x for x in projected]


def sharding_after_contracting(x: Array, axes: Sequence[int]) -> NamedSharding | None:
    """The sharding of a dense layer's result. On an Explicit mesh JAX needs it if those negative `axes` are sharded."""
    sharding = jax.typeof(x).sharding
    kept = [entry for axis, entry in enumerate(sharding.spec, -x.ndim) if axis not in axes]
    return sharding.update(spec=jax.P(*kept, None)) if any(sharding.spec[axis] for axis in axes) else None

"""The attributes that linen's and NNX's modules share: their checks, and what they mean for the dense layers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jax_attn._api import checks
from jax_attn._api.keywords import Window
from jax_attn._kv_cache.spec import CacheSpec, checked_size, checked_spec
from jax_attn._nn.attention_fn import flax_attention_fn
from jax_attn._parallel.context.attention import Method
from jax_attn._problem import Layout

QkNorm = Literal["layer", "rms"]
AttentionFn = Callable[..., Any]  # Flax declares an array as its result. With `return_residual` it is a tuple.
DENSE_SETTINGS = ("use_bias", "dtype", "param_dtype", "precision")  # What a module passes on to its dense layers.
FLAGS = (
    *("broadcast_dropout", "decode", "deterministic", "force_fp32_for_softmax", "normalize_qk", "use_bias"),
    *("is_causal", "batch_invariant", "use_out_bias", "output_gate", "value_norm", "key_is_value", "use_shared_kv"),
)
# The options of a call for which the constructor takes a default.
CALL_DEFAULTS = ("is_causal", "local_window_size", "logits_soft_cap", "scale", "batch_invariant")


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
    rope_axes: Sequence[int] | None = None
    cache_spec: CacheSpec | None = None
    context_parallel: Method | None = None
    context_axis: Hashable = None
    is_causal: bool | None = None
    local_window_size: Window | None = None
    logits_soft_cap: float | None = None
    scale: float | None = None
    batch_invariant: bool = False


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


@dataclass(kw_only=True, eq=False, repr=False)
class ProjectionAttributes:
    """What `MultiHeadAttention` and `LatentAttention` both add to their sublayers."""

    output_gate: bool = False
    norm_epsilon: float | None = None
    use_out_bias: bool | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class MultiHeadAttributes(ProjectionAttributes):
    """The keywords that only the two `MultiHeadAttention`s have."""

    value_norm: bool = False
    key_is_value: bool = False
    use_shared_kv: bool = False


@dataclass(kw_only=True, eq=False, repr=False)
class LatentAttributes(ProjectionAttributes, AttentionModule):
    """The constructor of both `LatentAttention`s, except for the initialisers."""

    num_heads: int = field(kw_only=False)
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    value_head_dim: int
    q_lora_rank: int | None = None
    out_features: int | None = None
    use_bias: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    dropout_rate: float = 0.0
    broadcast_dropout: bool = False
    deterministic: bool | None = None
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
    spec = checked_spec("cache_spec", module.cache_spec)
    if not isinstance(module, LatentAttributes):
        if spec.latent_dim is not None:
            raise ValueError("A `cache_spec` with a `latent_dim` is for `LatentAttention` or `KVCache`. Leave it out.")
        return spec
    rank = checked_size("kv_lora_rank", module.kv_lora_rank)
    if spec.kind not in ("dense", "paged") or spec.latent_dim not in (None, rank):
        raise ValueError(f"`LatentAttention` needs a dense or paged `cache_spec` without a `latent_dim`, got {spec}.")
    return replace(spec, latent_dim=rank)


def dot_product_inputs(
    module: AttentionModule, query: Array, key: Array | None, value: Array | None, shared_kv: object
) -> list[Array]:
    """The heads that a call of `DotProductAttention` brings."""
    refuse_cross_cache(module)
    if key is not None and value is not None and shared_kv is None:
        return [query, key, value]
    if key is not None or value is not None or shared_kv is None:
        raise TypeError("Pass either `key` and `value`, or another layer's `shared_kv`.")
    return [query]


def refuse_cross_cache(module: AttentionModule) -> None:
    if spec_of(module).kind == "cross":
        raise ValueError("A cross `cache_spec` saves projections, and `DotProductAttention` has none. Leave it out.")


def sharding_after_contracting(x: Array, axes: Sequence[int]) -> NamedSharding | None:
    """The sharding of a dense layer's result. On an Explicit mesh JAX needs it if those negative `axes` are sharded."""
    sharding = jax.typeof(x).sharding
    kept = [entry for axis, entry in enumerate(sharding.spec, -x.ndim) if axis not in axes]
    return sharding.update(spec=jax.P(*kept, None)) if any(sharding.spec[axis] for axis in axes) else None

"""The constructor arguments that linen's and NNX's modules share, and their checks."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, get_args

from jax.typing import DTypeLike

from jax_attn._api import checks
from jax_attn._kv_cache.spec import CacheSpec, checked_spec
from jax_attn._parallel.context.attention import Method
from jax_attn._problem import Layout

QkNorm = Literal["layer", "rms"]
AttentionFn = Callable[..., Any]  # Flax declares an array as its result. With `return_residual` it is a tuple.
FLAGS = ("broadcast_dropout", "decode", "deterministic", "force_fp32_for_softmax", "normalize_qk", "use_bias")


class AttentionModule:
    """The attributes of every attention module."""

    attention_fn: AttentionFn
    dtype: DTypeLike | None
    precision: Any  # Flax has its own name for JAX's `PrecisionLike`, with other members.
    dropout_rate: float
    broadcast_dropout: bool
    time_major: bool
    heads_first: bool
    rope_theta: float | None
    rope_dim: int | None
    rope_frequencies: Sequence[float] | None
    rope_interleaved: bool
    rope_scale: float | None
    cache_spec: CacheSpec | None
    context_parallel: Method | None
    context_axis: Hashable


def check_flags(module: object, **of_call: object) -> None:
    """Checks that the flags of any module, and those of a call, are truth values or None."""
    checks.optional_flags({name: getattr(module, name, None) for name in (*FLAGS, "final_norm", "norm_first")})
    checks.optional_flags(of_call)


def checked_size(name: str, size: int) -> int:
    if (size := checks.integer(name, size)) < 1:
        raise ValueError(f"`{name}` must be at least 1, got {size}.")
    return size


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

"""`jax_attn.nnx.DotProductAttention`."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import Any, Unpack

from flax import nnx
from jax import Array
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from jax_attn._api.keywords import Window
from jax_attn._api.result_types import attention_method
from jax_attn._api.running import AttentionResult
from jax_attn._nn import settings
from jax_attn._nn.call import ModuleCall, ModuleOptions
from jax_attn._nn.nnx_base import (
    NnxAttention,
    Rngs,
    create_cache,
    dropout_key,
    run_with_cache,
    set_attributes,
    static_attributes,
)
from jax_attn._nn.settings import DotProductAttributes


@dataclass(kw_only=True, eq=False, repr=False)
class DotProductAttention(nnx.Module, NnxAttention, DotProductAttributes):
    """Attention with RoPE, dropout and a KV cache, but with no projections and no parameters.

    Use it in a layer that computes its own query, key and value heads.

    The constructor takes these keywords of [`MultiHeadAttention`][jax_attn.nnx.MultiHeadAttention]: `dtype`,
    `precision`, `dropout_rate`, `broadcast_dropout`, `deterministic`, `attention_fn`, `decode`, `cache_spec`,
    `time_major`, `heads_first`, `context_parallel`, `context_axis`, every `rope_*` argument, `is_causal`,
    `local_window_size`, `logits_soft_cap`, `scale`, `batch_invariant` and `rngs`. You need `rngs` only for dropout, and
    may pass it to each call instead. With `heads_first=True`, nothing is transposed.
    """

    # NNX would take these for state if they were stored as they are given.
    rope_frequencies: InitVar[Sequence[float] | None] = None
    rope_axes: InitVar[Sequence[int] | None] = None
    is_causal: InitVar[bool | None] = None
    local_window_size: InitVar[Window | None] = None
    logits_soft_cap: InitVar[float | None] = None
    scale: InitVar[float | None] = None
    batch_invariant: InitVar[bool] = False
    rngs: InitVar[nnx.Rngs | None] = None

    def __post_init__(self, *init_vars: Any) -> None:
        names = [name for name, field in self.__dataclass_fields__.items() if isinstance(field.type, InitVar)]
        given = dict(zip(names, init_vars, strict=True))
        set_attributes(self, static_attributes(vars(self) | given))
        settings.refuse_cross_cache(self)
        self.rngs = given["rngs"].dropout.fork() if given["rngs"] is not None and self.dropout_rate > 0 else None
        for name in ("cached_key", "cached_value", "cache_index"):
            setattr(self, name, nnx.data(None))

    @attention_method
    def __call__(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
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
        """Applies attention to heads that you have already projected.

        `query`, `key`, `value` and the result are as in [`dot_product_attention`][jax_attn.dot_product_attention]. The
        keywords are those of [`MultiHeadAttention`'s call][jax_attn.nnx.MultiHeadAttention.__call__]. With
        `shared_kv`, leave `key` and `value` out.
        """
        inputs = settings.dot_product_inputs(self, query, key, value, options.get("shared_kv"))
        dropout_rng = dropout_key(self, deterministic, rngs, dropout_rng)
        call = ModuleCall(self, mask, is_causal, input_positions, sow_weights, dropout_rng, options)
        return run_with_cache(self, decode, inputs, call).as_result()

    def init_cache(
        self,
        key_shape: Sequence[int],
        value_shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        *,
        sharding: Sharding | None = None,
    ) -> None:
        """Gives the layer an empty KV cache. The arguments are those of [`KVCache.create`][jax_attn.KVCache.create].

        The default `dtype` is that of `cache_spec`, then the layer's `dtype`, then float32.
        """
        create_cache(self, key_shape, value_shape, dtype, sharding)

"""The arguments of a call of an attention module, and the options of attention that they ask for."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks
from jax_attn._api.keywords import Alignment, CommonOptions, Integers
from jax_attn._nn import delegate
from jax_attn._nn.mask import boolean_mask
from jax_attn._nn.settings import AttentionModule
from jax_attn._problem import Layout


class CallOptions(CommonOptions, total=False):
    """The arguments of `jax_attn.dot_product_attention` that a module takes with each call. None leaves one out."""

    bias: ArrayLike | None
    causal_alignment: Alignment | None
    return_residual: bool
    return_max_logit: bool


class ModuleOptions(CallOptions, total=False):
    """Adds the arguments that say where a decoding call's cache is, and those that override the module's RoPE."""

    page_table: Integers | None
    cache_layer: ArrayLike | None
    rope_theta: ArrayLike | None
    rope_frequencies: ArrayLike | Sequence[float] | None
    rope_scale: ArrayLike | None


_FLAGS = {"is_causal", "time_major", "heads_first"} | {k for k, x in CallOptions.__annotations__.items() if x is bool}


class ModuleCall(NamedTuple):
    """A call of a linen or an NNX module, once it has drawn its dropout key."""

    module: AttentionModule
    mask: ArrayLike | None
    is_causal: bool | None
    input_positions: ArrayLike | None
    sow_weights: bool
    dropout_rng: Array | None  # None if nothing is to be dropped.
    options: ModuleOptions
    hooks: Mapping[str, object] = MappingProxyType({})  # Further keywords that `attention_fn` must take.
    always_passed: Collection[str] = ()  # Keywords that it finds in its `**kwargs`, even when they ask for nothing.
    is_initializing: bool = False  # Linen's `init` may have any length and no mesh, so its sequence is not split.

    def attention_options(self, layout: Layout, is_causal: bool) -> dict[str, object]:
        """The keywords that `attention_fn` must apply: the call's, or else those bound to it by `functools.partial`.

        `is_causal` is the default for that option. Those that ask for nothing are left out.
        """
        for name in self.options:
            if name in AttentionModule.__annotations__.keys() - ModuleOptions.__annotations__.keys():
                raise TypeError(f"`{name}` is an argument of the layer's constructor, not of its call.")
            if name not in ModuleOptions.__annotations__:
                raise TypeError(
                    f"Unknown argument `{name}`. Beyond Flax's: {', '.join(ModuleOptions.__annotations__)}."
                )
        bound = delegate.bound_keywords(self.module.attention_fn)
        for name, flag in layout.keywords.items():
            if bound.get(name, flag) != flag:
                raise ValueError(f"`attention_fn` binds a `{name}` that is not the layer's. Set it on the layer alone.")

        options: dict[str, object] = {"is_causal": is_causal, **layout.keywords}
        for source in (bound, {**self.options, "is_causal": self.is_causal}):
            options |= {k: x for k in ("is_causal", *CallOptions.__annotations__) if (x := source.get(k)) is not None}
        options = {
            name: x for name, x in options.items() if name not in _FLAGS or checks.flag(name, x) or name in bound
        }
        if self.mask is not None:
            options["mask"] = boolean_mask(self.mask)
        checks.optional_flags({"sow_weights": self.sow_weights})
        if self.sow_weights:
            options["module"] = self.module
        if self.dropout_rng is not None:
            options |= {"dropout_rng": self.dropout_rng, "dropout_rate": self.module.dropout_rate}
            options["broadcast_dropout"] = self.module.broadcast_dropout
        return options | dict(self.hooks)

    def require_no_cache(self) -> None:
        for name in ("page_table", "cache_layer"):
            if self.options.get(name) is not None:
                raise ValueError(f"`{name}` says where the cache is, but this call does not decode. Leave it out.")

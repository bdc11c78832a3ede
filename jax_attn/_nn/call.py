"""A call of an attention module, and how its options reach `attention_fn`, whatever its signature, with none lost."""

import functools
import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import checks, integers
from jax_attn._api.attention import with_defaults
from jax_attn._api.keywords import Alignment, CommonOptions, Integers
from jax_attn._nn.attention_fn import boolean_mask, flax_attention_fn
from jax_attn._nn.latent_forms import LatentForms
from jax_attn._nn.settings import CALL_DEFAULTS, AttentionModule, DotProductAttributes, MultiHeadAttributes
from jax_attn._nn.shared_kv import SharedKV
from jax_attn._problem import Layout


class CallOptions(CommonOptions, total=False):
    """The arguments of `jax_attn.dot_product_attention` that a module takes with each call. None is the default."""

    bias: ArrayLike | None
    causal_alignment: Alignment | None
    return_residual: bool
    return_max_logit: bool


class ModuleOptions(CallOptions, total=False):
    """Adds the arguments that say where a call's cache is, that share keys, and that override the module's RoPE."""

    page_table: Integers | None
    cache_layer: ArrayLike | None
    return_kv: bool
    shared_kv: SharedKV | None
    rope_theta: ArrayLike | None
    rope_frequencies: ArrayLike | Sequence[float] | None
    rope_scale: ArrayLike | None


_CONSTRUCTOR_ARGUMENTS = {*DotProductAttributes.__dataclass_fields__, *MultiHeadAttributes.__dataclass_fields__}
_FLAGS = {"is_causal", "time_major", "heads_first"} | {k for k, x in CallOptions.__annotations__.items() if x is bool}
_FLAGS -= {"precise_gradients"}  # The others ask for nothing when they are False, and are then not passed on.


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
    latent: LatentForms | None = None  # For MLA, whose keys are latent vectors.

    @property
    def bound_keywords(self) -> dict[str, Any]:
        """The keywords that `functools.partial` has bound to `attention_fn`."""
        return self.module.attention_fn.keywords if isinstance(self.module.attention_fn, functools.partial) else {}

    def has_attention_fn(self, function: object) -> bool:
        """Whether `attention_fn` is this `function`, with or without `functools.partial` around it."""
        return getattr(self.module.attention_fn, "func", self.module.attention_fn) is function

    def attention_options(self, layout: Layout, is_causal: bool) -> dict[str, object]:
        """The keywords that `attention_fn` must apply: the call's, else the constructor's, else those bound to it.

        `is_causal` is the last default for that option. Those that ask for nothing are left out.
        """
        known = ModuleOptions.__annotations__
        for name in sorted(self.options.keys() - known.keys()):
            if name in _CONSTRUCTOR_ARGUMENTS:
                raise TypeError(f"`{name}` is an argument of the layer's constructor, not of its call.")
            raise TypeError(f"Unknown argument `{name}`. Beyond Flax's: {', '.join(known)}.")
        bound = self.bound_keywords
        for name, flag in layout.keywords.items():
            if bound.get(name, flag) != flag:
                raise ValueError(f"`attention_fn` binds a `{name}` that is not the layer's. Set it on the layer alone.")

        options: dict[str, object] = {"is_causal": is_causal, **layout.keywords}
        for source in (bound, self._constructor_defaults(), {**self.options, "is_causal": self.is_causal}):
            options |= {k: x for k in ("is_causal", *CallOptions.__annotations__) if (x := source.get(k)) is not None}
        options = {k: x for k, x in options.items() if k not in _FLAGS or checks.flag(k, x) or k in bound}
        for name in [name for name, x in options.items() if _switches_off(name, x)]:
            del options[name]
            options |= {name: None} if name in bound else {}
        if self.mask is not None:
            options["mask"] = boolean_mask(self.mask)
        checks.optional_flags({"sow_weights": self.sow_weights})
        if self.sow_weights:
            options["module"] = self.module
        if self.dropout_rng is not None:
            options |= {"dropout_rng": self.dropout_rng, "dropout_rate": self.module.dropout_rate}
            options["broadcast_dropout"] = self.module.broadcast_dropout
        return options | dict(self.hooks)

    def _constructor_defaults(self) -> dict[str, object]:
        defaults = {name: getattr(self.module, name) for name in CALL_DEFAULTS}
        defaults["batch_invariant"] = defaults["batch_invariant"] or None
        for name, x in defaults.items():
            if x is not None and self.bound_keywords.get(name) is not None:
                raise ValueError(f"Both the layer and its `attention_fn` set `{name}`. Set it on the layer alone.")
        return defaults

    @property
    def shared_kv(self) -> SharedKV | None:
        """Another layer's keys and values, if the call reads those."""
        if not isinstance(shared := self.options.get("shared_kv"), SharedKV | None):
            got = type(shared).__name__
            raise TypeError(f"`shared_kv` must be what a layer's call returns with `return_kv=True`, got {got}.")
        return shared

    def require_no_cache(self) -> None:
        reason = "this call does not decode" if self.shared_kv is None else "so does `shared_kv`"
        for name in ("page_table", "cache_layer"):
            if self.options.get(name) is not None:
                raise ValueError(f"`{name}` says where the cache is, but {reason}. Leave it out.")

    def require_replaceable(self, options: Mapping[str, object], reason: str) -> None:
        """Raises if jax_attn's kernels, which must run for this `reason`, cannot stand in for `attention_fn`."""
        if not self.has_attention_fn(flax_attention_fn):
            function = self.module.attention_fn
            raise NotImplementedError(f"{reason}, so `attention_fn` cannot be {function!r}. Leave it out.")
        bound = {name for name, x in self.bound_keywords.items() if x is not None}
        if lost := (options.keys() - with_defaults(None, None, None).keys()) | (bound - options.keys()):
            name = "sow_weights" if "module" in lost else min(lost)
            raise NotImplementedError(f"{reason}, which cannot apply `{name}`. Leave it out.")

    def call_attention_fn(self, inputs: Sequence[Array], options: Mapping[str, object]) -> list[Array]:
        """Passes all the `options`, or raises. Returns the output, and any further results.

        Flax's layers also pass keywords whose values ask for nothing. Those go to a function that names them, and into
        its `**kwargs` if they are in `always_passed`.
        """
        module, function, always_passed = self.module, self.module.attention_fn, self.always_passed
        parameters = inspect.signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            # A function with no `broadcast_dropout` has its own idea of it, as it may in linen.
            options = {name: x for name, x in options.items() if name in parameters or name != "broadcast_dropout"}
            always_passed = ()
            if missing := [name for name in options if name not in parameters]:
                raise TypeError(
                    f"`attention_fn` is {function!r}, which does not take `{'`, `'.join(missing)}`. Add to its "
                    "signature, or leave `attention_fn` out to get the fused function, which takes every option."
                )
        neutral = {
            "mask": None,
            "is_causal": False,
            "causal_alignment": "top_left",
            "dropout_rng": None,
            "dropout_rate": 0.0,
            "broadcast_dropout": module.broadcast_dropout,
            "deterministic": "dropout_rng" not in options,
            "dtype": inputs[0].dtype,
            "precision": module.precision,
            "module": None,
            "force_fp32_for_softmax": getattr(module, "force_fp32_for_softmax", False),
        }
        wanted = {*parameters, *always_passed} - self.bound_keywords.keys()
        result = function(*inputs, **{**{name: x for name, x in neutral.items() if name in wanted}, **options})
        return list(result) if isinstance(result, tuple) else [result]


def _switches_off(name: str, value: object) -> bool:
    """Whether this is how a call asks for no window or no soft cap. None would ask for the constructor's."""
    if name == "local_window_size":
        return isinstance(value, tuple | list) and len(value) == 2 and all(side is None for side in value)
    cap = integers.if_known(value) if name == "logits_soft_cap" else None
    return cap is not None and np.array_equal(cap, math.inf)

"""Calls a module's `attention_fn`, whatever its signature, without ever losing an option."""

import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax import Array

from jax_attn._api.attention import with_defaults
from jax_attn._nn.attention_fn import flax_attention_fn
from jax_attn._nn.settings import AttentionFn, AttentionModule


def has_parameter(function: AttentionFn, name: str) -> bool:
    return name in inspect.signature(function).parameters


def bound_keywords(function: AttentionFn) -> dict[str, Any]:
    """The keywords that `functools.partial` has bound."""
    return function.keywords if isinstance(function, functools.partial) else {}


def without_partial(function: AttentionFn) -> object:
    return getattr(function, "func", function)


def require_replaceable(function: AttentionFn, options: Mapping[str, object], reason: str) -> None:
    """For a call that runs jax_attn's kernels in place of `function`, for this `reason`: nothing may be lost by it."""
    if without_partial(function) is not flax_attention_fn:
        raise NotImplementedError(f"{reason}, so `attention_fn` cannot be {function!r}. Leave it out.")
    bound = {name for name, x in bound_keywords(function).items() if x is not None}
    if lost := (options.keys() - with_defaults(None, None, None).keys()) | (bound - options.keys()):
        name = "sow_weights" if "module" in lost else min(lost)
        raise NotImplementedError(f"{reason}, which cannot apply `{name}`. Leave it out.")


def call_attention_fn(
    module: AttentionModule, inputs: Sequence[Array], options: Mapping[str, object], always_passed: Collection[str]
) -> list[Array]:
    """Passes all the `options`, or raises. Returns the output, and any further results.

    Flax's layers also pass keywords whose values ask for nothing. Those go to a function that names them, and into its
    `**kwargs` if they are in `always_passed`.
    """
    function = module.attention_fn
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        # A function with no `broadcast_dropout` has its own idea of it, as it may in linen.
        options = {name: x for name, x in options.items() if name in parameters or name != "broadcast_dropout"}
        always_passed = ()
        if missing := [name for name in options if name not in parameters]:
            raise TypeError(
                f"`attention_fn` is {function!r}, which does not take {', '.join(f'`{name}`' for name in missing)}. "
                "Add to its signature, or leave `attention_fn` out to get the fused function, which takes every option."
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
    wanted = {*parameters, *always_passed} - bound_keywords(function).keys()
    result = function(*inputs, **{**{name: x for name, x in neutral.items() if name in wanted}, **options})
    return list(result) if isinstance(result, tuple) else [result]

"""Calls a layer's `attention_fn`, whatever its signature, without ever losing an option."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from jax import Array

from jax_attn._api.attention import with_defaults
from jax_attn._nn.attention_fn import flax_attention_fn


def names(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def bound(function: Callable[..., Any]) -> dict[str, Any]:
    """The keywords that `functools.partial` has bound."""
    return function.keywords if isinstance(function, functools.partial) else {}


def as_own_arguments(what: str, function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """All of `dot_product_attention`'s, for something that takes the place of `function`. `what` says why it does."""
    if getattr(function, "func", function) is not flax_attention_fn:
        raise NotImplementedError(f"{what}, so `attention_fn` cannot be {function!r}. Leave it out.")
    known, asked = with_defaults(None, None, None), {name for name, x in bound(function).items() if x is not None}
    if unknown := (options.keys() - known.keys()) | (asked - options.keys()):
        name = "sow_weights" if "module" in unknown else min(unknown)
        raise NotImplementedError(f"{what}, which cannot apply `{name}`. Leave it out.")
    return known | options


def call(
    function: Callable[..., Any],
    inputs: tuple[Array, Array, Array],
    needed: dict[str, Any],
    offered: dict[str, Any],
    always_passed: Collection[str],
) -> Any:
    """Passes all that is `needed`.

    What is `offered` changes no result. It goes to a function that names it, and into `**kwargs` if `always_passed`.
    """
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    # A function with no `broadcast_dropout` has its own idea of it, as it may in linen.
    needed = {name: x for name, x in needed.items() if takes_any or name in parameters or name != "broadcast_dropout"}
    if not takes_any and (missing := [name for name in needed if name not in parameters]):
        raise TypeError(
            f"`attention_fn` is {function!r}, which does not take {', '.join(f'`{name}`' for name in missing)}. "
            "Add to its signature, or leave `attention_fn` out to get the fused function, which takes every option."
        )
    wanted = {*parameters, *(always_passed if takes_any else ())} - bound(function).keys()
    offered = {name: x for name, x in offered.items() if name in wanted}
    return function(*inputs, **offered | needed)

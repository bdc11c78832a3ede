"""Calls a layer's `attention_fn`, whatever its signature, without ever losing an option."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from jax import Array


def names(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def bound(function: Callable[..., Any]) -> dict[str, Any]:
    """The keywords that `functools.partial` has bound."""
    return function.keywords if isinstance(function, functools.partial) else {}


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

"""Calls a layer's `attention_fn`, whatever its signature, without ever losing an option."""

import inspect
from collections.abc import Callable
from typing import Any

from jax import Array


def names(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def call(
    function: Callable[..., Any], inputs: tuple[Array, Array, Array], needed: dict[str, Any], offered: dict[str, Any]
) -> Any:
    """Passes all that is `needed`. What is `offered` changes no result, and goes only to a function that names it."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    # A function with no `broadcast_dropout` has its own idea of it, as it may in linen.
    needed = {name: x for name, x in needed.items() if takes_any or name in parameters or name != "broadcast_dropout"}
    if not takes_any and (missing := [name for name in needed if name not in parameters]):
        raise TypeError(
            f"`attention_fn` is {function!r}, which does not take {', '.join(f'`{name}`' for name in missing)}. "
            "Add to its signature, or leave `attention_fn` out to get the fused function, which takes every option."
        )
    bound = getattr(function, "keywords", {})  # By `functools.partial`.
    offered = {name: x for name, x in offered.items() if name in parameters and name not in bound}
    return function(*inputs, **offered | needed)

"""Runs one call of a hooked function on the kernels, or falls back to the library's original."""

import contextvars
import inspect
import warnings
from collections.abc import Callable
from typing import NamedTuple

from jax_attn._integrations.kernels import kernel_for
from jax_attn._integrations.patch import masked_rows
from jax_attn._integrations.patch.hooks import Hook, Translation
from jax_attn._nn.attention_fn import matmul_precision

Original = Callable[..., object]  # A library's own attention function.

# Set while an original runs. It may call another hooked function, which would otherwise refuse and warn again.
_is_falling_back = contextvars.ContextVar("is_falling_back", default=False)


class PatchedCall(NamedTuple):
    """One entry of `Patch.calls`.

    Attributes:
        library: The library whose attention was called.
        query: The query's dtype and shape, as text.
        implementation: The implementation that ran the call, or None if the library's own code ran it.
        reason: Why the library's own code ran it.
    """

    library: str
    query: str
    implementation: str | None
    reason: str = ""

    def __str__(self) -> str:
        outcome = f"runs on {self.implementation}" if self.implementation else f"is left to it: {self.reason}"
        return f"{self.library}'s attention, with a query of {self.query}, {outcome}"


def route(
    hook: Hook, record: Callable[[PatchedCall], None], original: Original, /, *args: object, **kwargs: object
) -> object:
    if _is_falling_back.get():
        return original(*args, **kwargs)
    signature = inspect.signature(original)
    given = signature.bind(*args, **kwargs).arguments
    given = {name: x for name, x in given.items() if x is not signature.parameters[name].default}
    query = given["query"]
    described = f"{getattr(query, 'dtype', type(query).__name__)}{list(getattr(query, 'shape', ()))}"
    try:
        translation = hook.translate(**given)
        served = translation and _run_on_kernels(translation)
    except (NotImplementedError, TypeError, ValueError) as refusal:
        reason = str(refusal)
    else:
        if served is None:
            return original(*args, **kwargs)
        result, implementation = served
        record(PatchedCall(hook.library, described, implementation))
        return result

    token = _is_falling_back.set(True)
    try:
        result = original(*args, **kwargs)  # If the call is simply wrong, this says so in the library's own words.
    finally:
        _is_falling_back.reset(token)
    record(PatchedCall(hook.library, described, None, reason))
    warnings.warn(f"jax_attn.patch leaves a call to {hook.library}'s own attention: {reason}", stacklevel=1)
    return result


def _run_on_kernels(translation: Translation) -> tuple[object, str]:
    """Returns the result and the name of the implementation, or raises NotImplementedError if no kernel serves."""
    arguments = translation.arguments
    with matmul_precision(translation.precision):
        implementation = kernel_for(arguments)
        result = masked_rows.attention_like_library(translation.scores, arguments)
        return translation.convert_result(result), implementation

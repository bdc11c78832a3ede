"""Takes one call of another library's, or hands it back."""

import contextvars
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_attn._api import defaults
from jax_attn._integrations.patch import masked_rows
from jax_attn._integrations.patch.hooks import Hook, Translation
from jax_attn._nn.attention_fn import matmul_precision
from jax_attn._tools.explain import explain

# An original may call another function that is hooked, which would refuse and warn again.
_is_handed_back = contextvars.ContextVar("is_handed_back", default=False)


class PatchedCall(NamedTuple):
    library: str
    query: str  # Its type.
    implementation: str | None  # None if the library kept the call.
    reason: str = ""  # For that.

    def __str__(self) -> str:
        outcome = f"runs on {self.implementation}" if self.implementation else f"is left to it: {self.reason}"
        return f"{self.library}'s attention, with a query of {self.query}, {outcome}"


def route(hook: Hook, tell: Callable[[PatchedCall], None], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_handed_back.get():
        return original(*args, **kwargs)
    signature = inspect.signature(original)
    given = signature.bind(*args, **kwargs).arguments
    given = {name: x for name, x in given.items() if x is not signature.parameters[name].default}
    query = given["query"]
    described = f"{getattr(query, 'dtype', type(query).__name__)}{list(getattr(query, 'shape', ()))}"
    try:
        translation = hook.translate(**given)
        served = translation and _attend(translation)
    except (NotImplementedError, TypeError, ValueError) as refusal:
        reason = str(refusal)
    else:
        if served is None:
            return original(*args, **kwargs)
        tell(PatchedCall(hook.library, described, served.implementation))
        return served.result

    token = _is_handed_back.set(True)
    try:
        result = original(*args, **kwargs)  # If the call is simply wrong, this says so in the library's own words.
    finally:
        _is_handed_back.reset(token)
    tell(PatchedCall(hook.library, described, None, reason))
    warnings.warn(f"jax_attn.patch leaves a call to {hook.library}'s own attention: {reason}", stacklevel=1)
    return result


class _Served(NamedTuple):
    result: Any
    implementation: str


def _attend(translation: Translation) -> _Served:
    arguments = translation.arguments
    with matmul_precision(translation.precision):
        plan = explain(**arguments)
        if plan.implementation is None or plan.implementation == "blockwise" != defaults.current().implementation:
            reasons = (f"{name}: {why}" for name, why in plan.passed_over.items() if name.startswith(("cpu", "cuda")))
            raise NotImplementedError(f"no kernel serves it ({'; '.join(reasons)})")
        return _Served(translation.finish(masked_rows.attend(translation.scores, arguments)), plan.implementation)

"""The overloads of every function and method whose result depends on its `return_*` flags."""
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable, Sequence
from typing import Concatenate, Literal, ParamSpec, Protocol, TypeVar, cast, overload

from jax import Array

from jax_attn._api.running import AttentionResult

_Pair = tuple[Array, Array]
_Triple = tuple[Array, Array, Array]
_Yes = Literal[True]
_No = Literal[False]
_P = ParamSpec("_P")
_Owner = TypeVar("_Owner")


class AttentionCallable(Protocol[_P]):
    """Returns an array, unless a flag asks for more. Only a call without flags has its other arguments checked."""

    @overload  # mypy types a `functools.partial` by the first overload, so that one must return an array.
    def __call__(
        self, *_: object, return_weights: _No, return_residual: _No = False, return_max_logit: _No = False, **__: object
    ) -> Array: ...
    @overload
    def __call__(self, *_: object, return_weights: _Yes, return_residual: _No = False, **__: object) -> _Pair: ...
    @overload
    def __call__(self, *_: object, return_weights: _Yes, return_residual: _Yes, **__: object) -> _Triple: ...
    @overload
    def __call__(self, *_: object, return_weights: bool, **__: object) -> AttentionResult: ...
    @overload
    def __call__(self, *_: object, return_residual: _No, return_max_logit: _No = False, **__: object) -> Array: ...
    @overload
    def __call__(self, *_: object, return_residual: _No = False, return_max_logit: _No, **__: object) -> Array: ...
    @overload
    def __call__(self, *_: object, return_residual: _Yes, return_max_logit: _No = False, **__: object) -> _Pair: ...
    @overload
    def __call__(self, *_: object, return_residual: _No = False, return_max_logit: _Yes, **__: object) -> _Pair: ...
    @overload
    def __call__(self, *_: object, return_residual: _Yes, return_max_logit: _Yes, **__: object) -> _Triple: ...
    @overload
    def __call__(self, *_: object, return_residual: bool, **__: object) -> AttentionResult: ...
    @overload
    def __call__(self, *_: object, return_max_logit: bool, **__: object) -> AttentionResult: ...
    @overload
    def __call__(self, *arguments: _P.args, **keywords: _P.kwargs) -> Array: ...


def attention_function(function: Callable[_P, AttentionResult]) -> AttentionCallable[_P]:
    """Gives a function those overloads. At run time it is unchanged."""
    return cast(AttentionCallable[_P], function)


def attention_method(method: Callable[Concatenate[_Owner, _P], AttentionResult]) -> AttentionCallable[_P]:
    """Gives a method those overloads. At run time it is unchanged."""
    return cast(AttentionCallable[_P], method)


def as_result(results: Sequence[Array]) -> AttentionResult:
    return results[0] if len(results) == 1 else tuple(results)

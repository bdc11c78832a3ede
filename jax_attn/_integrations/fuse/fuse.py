"""The public function that replaces hand-written attention."""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from jax_attn._api.explanation import call_abstractly
from jax_attn._integrations.fuse import report, state
from jax_attn._integrations.fuse.report import FuseReport
from jax_attn._integrations.fuse.search import Search
from jax_attn._integrations.fuse.tracing import TracedFunction

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def fuse(function: Callable[Parameters, Result]) -> "Fused[Parameters, Result]":
    """Speeds up a model that writes attention as a matrix product, a softmax and another product, with no edit to it.

    The new function traces `function`, and runs each such attention on jax_attn's kernels if it can prove that the
    results are equal up to rounding. Dropout of the weights keeps its rate and key, but drops other weights. Anything
    else stays as it was. If nothing is fused, the first call warns and says why.

    Apply `jit`, `grad` and other transformations to the result, as in `jax.jit(jax.grad(jax_attn.fuse(loss)))`. See
    [Speed up a model without editing it][speed-up-a-model-without-editing-it].

    Args:
        function: Any function that `jax.jit` could trace, or an NNX, Equinox or Keras model, or one of its methods.
            Its arguments may be anything: numbers, strings and other objects reach it unchanged.

    Returns:
        A function with the same arguments and results.

    Raises:
        TypeError: If `function` cannot be called.
    """
    if not callable(function):
        raise TypeError(f"`function` must be callable, such as a model's `apply`; got {type(function).__name__}.")
    return Fused(function, set())


class Fused(Generic[Parameters, Result]):
    """The function that `jax_attn.fuse` returns. Call it as you would call the original."""

    def __init__(self, function: Callable[Parameters, Result], warnings_given: set[str]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._warnings_given = function, warnings_given

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        result, search = self._trace(args, kwargs, runs=True)
        name = getattr(self._function, "__name__", type(self._function).__name__)
        if not self._warnings_given and (message := report.warning(name, search.softmaxes)):
            warnings.warn(message, stacklevel=2)
            self._warnings_given.add(message)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> "Fused[..., Result]":
        """Lets `fuse` decorate a method."""
        if instance is None or not isinstance(self._function, types.FunctionType):
            return self
        return Fused(types.MethodType(self._function, instance), self._warnings_given)

    def explain(self, /, *args: object, **kwargs: object) -> FuseReport:
        """Says what a call would do with each softmax between two matrix products. It runs and changes nothing.

        Args:
            *args: The call's positional arguments. Any array may be a `jax.ShapeDtypeStruct`.
            **kwargs: Its keyword arguments.

        Returns:
            The answer. Print it, or read its `sites`.
        """
        _, search = call_abstractly(
            lambda *positional, **named: self._trace(positional, named, runs=False), args, kwargs
        )
        return FuseReport(tuple(report.describe(each) for each in search.softmaxes if each.product))

    def _trace(self, args: tuple, kwargs: dict[str, Any], runs: bool) -> tuple[Any, Search]:
        """Returns the result and what was found. Unless it `runs`, the result is only shapes, and no state changes."""
        searches = []

        def run(function: Callable[[], Any]) -> Any:
            traced = TracedFunction(function)
            searches.append(traced.search)
            return traced.run() if runs else traced.result_shapes()

        return state.call_with_state(run, self._function, args, kwargs, writes=runs), searches[0]

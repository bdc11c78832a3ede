"""Redirects a function by replacing its code. Rebinding its name would miss default arguments and `from` imports."""

import importlib.abc
import types
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec, PathFinder

Route = Callable[..., object]  # Takes a copy of the original function, and then the call's arguments.


def _trampoline(*args: object, _jax_attn_route: Route, _jax_attn_original: object, **kwargs: object) -> object:
    return _jax_attn_route(_jax_attn_original, *args, **kwargs)


def divert(function: types.FunctionType, route: Route) -> Callable[[], None]:
    """Returns a function that undoes the change. `inspect.signature` and `inspect.unwrap` still find the original."""
    original = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__, attributes = function.__kwdefaults__, dict(vars(function))
    original.__dict__, original.__annotations__ = dict(attributes), function.__annotations__
    function.__kwdefaults__ = {"_jax_attn_route": route, "_jax_attn_original": original}
    function.__code__, vars(function)["__wrapped__"] = _trampoline.__code__, original

    def undo() -> None:
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
        function.__dict__ = attributes

    return undo


class AfterImport(importlib.abc.MetaPathFinder):
    """A finder for `sys.meta_path` that calls `callback` on each of the named modules once it is imported."""

    def __init__(self, names: Collection[str], callback: Callable[[types.ModuleType], None]) -> None:
        self._names, self._callback = names, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._names else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_notify(module: types.ModuleType) -> None:
                execute(module)
                self._callback(module)

            spec.loader.exec_module = execute_and_notify  # type: ignore[method-assign]
        return spec

"""Diverts a function in place. Rebinding its name would miss every default argument and `from` import that holds it."""

import importlib.abc
import importlib.machinery
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

Route = Callable[..., Any]  # It takes a function that does what the original did, and then the call's arguments.


def _trampoline(*args: Any, _jax_attn_route: Route, _jax_attn_original: Any, **kwargs: Any) -> Any:
    return _jax_attn_route(_jax_attn_original, *args, **kwargs)


def divert(function: Any, route: Route) -> Callable[[], None]:
    """Returns what undoes it. Meanwhile `inspect.signature` and `inspect.unwrap` still find the original."""
    original = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__, attributes = function.__kwdefaults__, dict(vars(function))
    original.__dict__, original.__annotations__ = dict(attributes), function.__annotations__
    function.__kwdefaults__ = {"_jax_attn_route": route, "_jax_attn_original": original}
    function.__code__, function.__wrapped__ = _trampoline.__code__, original

    def undo() -> None:
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
        function.__dict__ = attributes

    return undo


class AfterImport(importlib.abc.MetaPathFinder):
    """In `sys.meta_path`, it calls `then` with each of some modules once that has been imported."""

    def __init__(self, names: Collection[str], then: Callable[[types.ModuleType], None]) -> None:
        self._names, self._then = names, then

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in self._names else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: types.ModuleType) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = execute_and_tell
        return spec

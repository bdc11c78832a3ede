"""The public function that sends other libraries' attention here."""

import contextlib
import functools
import inspect
import operator
import sys
import threading
import warnings
from types import ModuleType
from typing import Self

import jax

from jax_attn._api import checks
from jax_attn._integrations.patch import diversion
from jax_attn._integrations.patch.hooks import HOOKS
from jax_attn._integrations.patch.routing import PatchedCall, route

_lock = threading.Lock()
_active: list["Patch"] = []
_undo = contextlib.ExitStack()

# Part of JAX's tracing cache keys: None without a patch, and otherwise a token for each patch that reports.
_trace_key = jax.make_user_context(None)


def patch(*, report: bool = False) -> "Patch":
    """Makes `jax.nn`, Flax, Keras and Equinox run their attention on jax_attn, with no change to their code.

    Write `with jax_attn.patch():` around some code, or call `jax_attn.patch().start()` once for a whole program. The
    patch applies to all threads, and to functions that are already compiled. A call that no kernel supports runs as
    before, with a warning.

    Args:
        report: If True, record each attention call in `Patch.calls`. Functions are traced and compiled again, so that
            their calls are seen.

    Returns:
        The patch, which is not yet active.
    """
    return Patch(checks.flag("report", report))


class Patch:
    """The context manager that `jax_attn.patch` returns. With `report=True`, printing it lists the calls."""

    def __init__(self, report: bool) -> None:
        self._calls: dict[PatchedCall, None] | None = {} if report else None
        self._token = object()

    @property
    def calls(self) -> list[PatchedCall]:
        """Each distinct attention call seen so far. It needs `report=True`."""
        if self._calls is None:
            raise ValueError("This patch keeps no report. Make it with `jax_attn.patch(report=True)`.")
        return list(self._calls)

    def __str__(self) -> str:
        nothing = "No call so far. If the model writes its own einsums and softmax, use `jax_attn.fuse` instead."
        return repr(self) if self._calls is None else "\n".join(map(str, self.calls)) or nothing

    def start(self) -> Self:
        """Activates the patch until `stop` is called, and returns it. Patches can be nested."""
        with _lock:
            if not _active:
                _install()
            _active.append(self)
            _update_trace_key()
        return self

    def stop(self) -> None:
        """Undoes one call of `start`."""
        with _lock:
            if self not in _active:
                raise ValueError("This patch is not in force. `stop` undoes one `start`.")
            _active.remove(self)
            _update_trace_key()
            if not _active:
                _undo.close()

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()


def _update_trace_key() -> None:
    _trace_key.set_global(tuple(each._token for each in _active if each._calls is not None) if _active else None)


def _record(call: PatchedCall) -> None:
    for each in _active:
        if each._calls is not None:
            each._calls[call] = None


def _install() -> None:
    """Hooks the libraries that are already imported, and arranges to hook the others when they are."""
    hooks = {hook.module: hook for hook in HOOKS}

    def install_hook(module: ModuleType) -> None:
        hook = hooks[module.__name__]
        try:
            function = inspect.unwrap(operator.attrgetter(hook.function)(module))
            _undo.callback(diversion.divert(function, functools.partial(route, hook, _record)))
        except (AttributeError, TypeError) as error:
            warnings.warn(
                f"jax_attn.patch cannot reach {hook.module}.{hook.function}, which other code has replaced, or another "
                f"version has changed ({error}). Those calls stay with {hook.library}.",
                stacklevel=1,
            )

    try:
        for name in hooks.keys() & sys.modules.keys():
            install_hook(sys.modules[name])
    except BaseException:  # Such as the warning above, if warnings are errors.
        _undo.close()
        raise
    sys.meta_path.insert(0, finder := diversion.AfterImport(hooks.keys(), install_hook))
    _undo.callback(sys.meta_path.remove, finder)

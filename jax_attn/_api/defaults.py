"""The ambient default implementation."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, get_args

import jax

from jax_attn._api import checks
from jax_attn._backends.cuda.gpus import capability_of

Name = Literal["cuda", "cuda_sm80", "cuda_sm90", "cpu", "blockwise", "xla", "cudnn"]
NAMES = (None, *get_args(Name))


class Defaults(NamedTuple):
    implementation: str | None = None
    arch: str | None = None
    watcher: Callable[..., None] | None = None  # See `Config`.


# Part of JAX's own cache keys, so a function that `jit` has cached is traced again when it changes.
_context = jax.make_user_context(Defaults())


def current() -> Defaults:
    return _context.value


def use_implementation(name: Name | None, *, arch: str | None = None) -> AbstractContextManager[object]:
    """Sets the default implementation inside a `with` block, for the current thread.

    Use it to compare implementations without editing a model. A call that passes its own `implementation` keeps that.
    Functions that `jax.jit` has already compiled are compiled again.

    Args:
        name: Any value of the `implementation` argument of `dot_product_attention`. None is the automatic choice.
        arch: The GPU to compile for, such as `"sm_90"`, when you lower or export for CUDA on a machine without that
            GPU. The default is that of an enclosing block, or else that of the first local GPU.
    """
    if arch is not None:
        capability_of(arch)
    return _context(current()._replace(implementation=checks.one_of("name", name, NAMES), arch=arch or current().arch))


def watched_by(watcher: Callable[..., None]) -> AbstractContextManager[object]:
    return _context(current()._replace(watcher=watcher))

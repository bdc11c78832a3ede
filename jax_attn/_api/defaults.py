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
    """Sets, inside a `with` block and on this thread, the implementation of calls that name none.

    It also reaches functions that `jax.jit` has already compiled: they are compiled again.

    Args:
        name: a value of `dot_product_attention`'s `implementation`. None restores the automatic choice.
        arch: the GPU to compile for, such as "sm_90", when lowering for CUDA on a machine without that GPU.
            By default an enclosing block's, or else the first local GPU's.
    """
    if arch is not None:
        capability_of(arch)
    return _context(current()._replace(implementation=checks.one_of("name", name, NAMES), arch=arch or current().arch))


def watched_by(watcher: Callable[..., None]) -> AbstractContextManager[object]:
    return _context(current()._replace(watcher=watcher))

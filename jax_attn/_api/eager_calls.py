"""Runs a call that is made outside `jit` as one program, and not as dozens of small operations on indices.

Such a call must still raise for a bad value, which a program cannot do. So its checks leave their flags with
`defer_check`, and if one turns out to be set, the call is repeated operation by operation, which raises.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.integers import INT32
from jax_attn._api.running import as_one_program
from jax_attn._core import same_program
from jax_attn._problem import meshes

Result = TypeVar("Result")

# A Python value of one of these selects the kernel, so another value needs another program in any case.
_STATIC = {
    *("scale", "logits_soft_cap", "local_window_size", "is_causal", "dropout_rate", "broadcast_dropout"),
    *("return_residual", "return_max_logit", "heads_first", "value_head_dim"),
    *("time_major", "causal_alignment", "block_size", "return_weights", "count", "relu"),
    *("implementation", "reproducible", "batch_invariant", "precise_gradients"),
}
_deferred = ContextVar[list[Array] | None]("deferred", default=None)


class _NeedsValue(Exception):
    """An argument cannot be passed to a program: it is traced already, or its checks must see it as it is."""


def defer_check(is_invalid: Callable[[], Array]) -> bool:
    """Within `run`'s program, repeats the call if any of the flags is set. Elsewhere it only returns False."""
    if (flags := _deferred.get()) is not None:
        flags.append(is_invalid().any())
    return flags is not None


def run(function: Callable[..., Result], /, **given: object) -> Result:
    """Returns `function(**given)`. `function` must be the same object in every call."""
    with contextlib.suppress(_NeedsValue, TypeError, ValueError):  # The last line raises with the values at hand.
        static = tuple((name, x, _types(x)) for name, x in given.items() if name in _STATIC)
        arrays = {name: _as_input(x) for name, x in given.items() if name not in _STATIC}
        result, is_invalid = _program(function, static, same_program.winners(), arrays)
        # The flag is traced if the arguments are constants within the caller's `jit`. The checks then see them below.
        if not isinstance(is_invalid, jax.core.Tracer) and not is_invalid:
            return cast(Result, result)
    return function(**given)


@as_one_program(static_arguments=3)
def _program(
    function: Callable[..., object],
    static: tuple[tuple[str, object, Hashable], ...],
    _: Hashable,
    arrays: Mapping[str, object],
) -> tuple[object, Array]:
    """The unused argument has the tuning file's entries, so that a change of those traces the call again."""
    token = _deferred.set(flags := list[Array]())
    try:
        result = function(**{name: x for name, x, _ in static}, **arrays)
    finally:
        _deferred.reset(token)
    return result, functools.reduce(jnp.logical_or, flags, jnp.zeros((), bool))


def _types(x: object) -> Hashable:
    """They tell apart what is equal but not alike to the checks, as 1, 1.0 and True."""
    if type(x) is tuple:
        return tuple(map(_types, x))
    if type(x) not in (bool, int, float, str, type(None)):
        raise _NeedsValue
    return type(x).__name__


def _as_input(x: object) -> object:
    """Integers on the host become one array of int32. Wider ones are left to the checks, which may refuse them."""
    if callable(x):  # It may be a pytree of arrays, and yet read variables that have changed since the last call.
        raise _NeedsValue
    leaves = jax.tree.leaves(x)
    if all(isinstance(leaf, Array) for leaf in leaves):
        if any(isinstance(leaf, jax.core.Tracer) or leaf.dtype in (np.int64, np.uint32, np.uint64) for leaf in leaves):
            raise _NeedsValue
        if not meshes.mesh_of(*map(jax.typeof, leaves)).empty:
            raise _NeedsValue
        return x
    if type(x) is float or (type(x) is np.ndarray and x.dtype.kind not in "iu"):
        return x
    if all(type(leaf) is int or isinstance(leaf, np.ndarray | np.integer) for leaf in leaves):
        values = np.asarray(x)
        if values.dtype.kind in "iu" and INT32.min <= values.min(initial=0) and values.max(initial=0) <= INT32.max:
            return values.astype(np.int32)
    raise _NeedsValue

"""Checks of single arguments. Each error names the argument, what it got and what it needs."""

import math
import numbers
import operator
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def _require_static(name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"`{name}` selects the kernel, so it must be a Python value, but it is traced. "
            "Close over it, or name it in `static_argnames` of `jax.jit`."
        )


def _scalar(name: str, value: Any) -> Any:
    """A Python scalar in place of a NumPy or JAX one."""
    _require_static(name, value)
    return value.item() if isinstance(value, np.generic | np.ndarray | Array) and value.ndim == 0 else value


def flag(name: str, value: Any) -> bool:
    value = _scalar(name, value)
    if not (isinstance(value, int) and value in (0, 1)):
        raise TypeError(f"`{name}` must be True or False, got {value!r}.")
    return bool(value)


def optional_flags(values: Mapping[str, Any]) -> None:
    """For flags that are only ever tested for truth, which would take a string such as "rms" or "no" for True."""
    for name, value in values.items():
        if value is not None and not isinstance(value, jax.core.Tracer):
            flag(name, value)


def integer(name: str, value: Any) -> int:
    value = _scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    return operator.index(value)


def number(name: str, value: Any) -> float:
    value = _scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a real number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be finite, got {value}.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str | None]) -> Any:
    _require_static(name, value)
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def array(name: str, value: Any) -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be an array, got {type(value).__name__}.") from error


def real_array(name: str, value: Any) -> Array:
    result = array(name, value)
    if not (jnp.issubdtype(result.dtype, jnp.floating) or jnp.issubdtype(result.dtype, jnp.integer)):
        raise TypeError(f"`{name}` must hold real numbers, got dtype {result.dtype}. Cast it to float32.")
    return result


def common_dtype(*arrays: Array) -> np.dtype:
    """Where promotion is the documented behaviour, JAX's strict mode has no say."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def broadcastable(name: str, got: tuple[int, ...], needed: tuple[int, ...], axes: str) -> tuple[int, ...]:
    """`got` right-aligned with `needed`, to which it must broadcast. `axes` describes `needed` to the user."""
    aligned = (1,) * (len(needed) - len(got)) + got
    if len(aligned) > len(needed) or any(size not in (1, full) for size, full in zip(aligned, needed, strict=True)):
        raise ValueError(f"`{name}` has shape {got}, which does not broadcast to {axes} = {needed}.")
    return aligned


def random_key(name: str, value: Any) -> Array:
    """One typed key, from a typed or a raw one."""
    try:
        key = value if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(value)
    except (AttributeError, TypeError) as error:
        raise TypeError(f"`{name}` must be a JAX random key, such as `jax.random.key(0)`; got {value!r}.") from error
    if key.shape != ():
        raise ValueError(f"`{name}` must be a single key, got keys of shape {key.shape}. Pass one of them.")
    return key

"""Checks of single arguments. Each error names the argument, what it got and what it needs."""

import math
import numbers
import operator
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._problem import Layout

Choice = TypeVar("Choice", bound=str | None)


def _require_static(name: str, value: object) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"`{name}` selects the kernel, so it must be a Python value, but it is traced. "
            "Close over it, or name it in `static_argnames` of `jax.jit`."
        )


def _scalar(name: str, value: object) -> object:
    """Returns a Python scalar in place of a NumPy or JAX one."""
    _require_static(name, value)
    return value.item() if isinstance(value, np.generic | np.ndarray | Array) and value.ndim == 0 else value


def flag(name: str, value: object) -> bool:
    value = _scalar(name, value)
    if not (isinstance(value, int) and value in (0, 1)):
        raise TypeError(f"`{name}` must be True or False, got {value!r}.")
    return bool(value)


def layout(time_major: object, heads_first: object) -> Layout:
    time_major, heads_first = flag("time_major", time_major), flag("heads_first", heads_first)
    if time_major and heads_first:
        raise ValueError("`time_major` is [T,B,N,D] and `heads_first` is [B,N,T,D]. Pass only one of them.")
    return Layout.TIME_MAJOR if time_major else Layout.HEADS_FIRST if heads_first else Layout.BATCH_MAJOR


def latent_width(value_head_dim: object, key: Array) -> int:
    """How many of the keys' features are the values, in MLA."""
    width, head_dim = integer("value_head_dim", value_head_dim), key.shape[-1] if key.ndim else 0
    if not 0 < width <= head_dim:
        raise ValueError(f"`value_head_dim` must be from 1 to the keys' head dim, {head_dim}; got {width}.")
    return width


def optional_flags(values: Mapping[str, object]) -> None:
    """For flags that are only ever tested for truth, which would take a string such as "rms" or "no" for True."""
    for name, value in values.items():
        if value is not None and not isinstance(value, jax.core.Tracer):
            flag(name, value)


def integer(name: str, value: object) -> int:
    value = _scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    return operator.index(value)


def number(name: str, value: object) -> float:
    value = _scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a real number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be finite, got {value}.")
    return float(value)


def one_of(name: str, value: object, choices: Collection[Choice]) -> Choice:
    _require_static(name, value)
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return cast(Choice, value)


def array(name: str, value: object) -> Array:
    if isinstance(value, Array):  # `asarray` would take several microseconds to find that out.
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be an array, got {type(value).__name__}.") from error


def real_array(name: str, value: object) -> Array:
    result = array(name, value)
    if not (jnp.issubdtype(result.dtype, jnp.floating) or jnp.issubdtype(result.dtype, jnp.integer)):
        raise TypeError(f"`{name}` must hold real numbers, got dtype {result.dtype}. Cast it to float32.")
    return result


def common_dtype(*arrays: Array) -> np.dtype:
    """Where promotion is the documented behaviour, JAX's strict mode has no say."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def broadcastable(name: str, got: tuple[int, ...], needed: tuple[int, ...], axes: str) -> tuple[int, ...]:
    """Returns the shape `got` padded to the rank of `needed`, to which it must broadcast. `axes` names those axes."""
    aligned = (1,) * (len(needed) - len(got)) + got
    if len(aligned) > len(needed) or any(size not in (1, full) for size, full in zip(aligned, needed, strict=True)):
        raise ValueError(f"`{name}` has shape {got}, which does not broadcast to {axes} = {needed}.")
    return aligned


def random_key(name: str, value: Any) -> Array:
    """Returns one typed key, from a typed or a raw one."""
    try:
        key = value if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(value)
    except (AttributeError, TypeError) as error:
        raise TypeError(f"`{name}` must be a JAX random key, such as `jax.random.key(0)`; got {value!r}.") from error
    if key.shape != ():
        raise ValueError(f"`{name}` must be a single key, got keys of shape {key.shape}. Pass one of them.")
    return key

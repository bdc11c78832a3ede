"""The operations that kernels lack, in terms of those that they have. Each is good to a few roundings of float32."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

# Least-squares fits at Chebyshev nodes, lowest power first. erf(x) / x as a polynomial in x**2, for x up to 1:
_ERF_NEAR_ZERO = (1.12837917, -0.376126269, 0.112835975, -0.0268543288, 0.00518931194, -0.000801885498, 7.88249708e-05)
# log(erfc(x) / t) + x**2 as a polynomial in t = 1 / (1 + x / 2):
_ERFC_EXPONENT = (
    *(-1.26546876, 0.999060409, 0.382924553, 0.0525327007, -0.051861519),
    *(0.0203504936, -0.818536595, 1.24898503, -0.720157549, 0.152171283),
)
# atan(x) / x as a polynomial in x**2, for x up to 1:
_ATAN = (
    *(0.999999984, -0.333330668, 0.199924836, -0.142025705, 0.106367541),
    *(-0.0749544544, 0.0425876074, -0.0160050305, 0.00283406429),
)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    first, *rest = coefficients
    return (_polynomial(x, rest) if len(rest) > 1 else rest[0]) * x + first


def _has_minus_sign(x: Array) -> Array:
    """True for -0.0 too."""
    return (x < 0) | (1 / x < 0)


def _with_sign_of(x: Array, magnitude: Array) -> Array:
    return jnp.where(x < 0, -magnitude, magnitude)


def _sign(x: Array) -> Array:
    if x.dtype == jnp.uint32:
        return lax.min(x, jnp.uint32(1))
    return jnp.where(x > 0, jnp.ones_like(x), jnp.where(x < 0, -jnp.ones_like(x), x))


def _log1p(x: Array) -> Array:
    """Near 0, twice the atanh of x / (2 + x)."""
    ratio, coefficients = x / (2 + x), [2 / n for n in range(1, 15, 2)]
    return jnp.where(abs(x) < 0.5, ratio * _polynomial(ratio * ratio, coefficients), lax.log(1 + x))


def _expm1(x: Array) -> Array:
    series = x * _polynomial(x, tuple(1 / math.factorial(n) for n in range(1, 9)))
    return jnp.where(abs(x) < 0.5, series, lax.exp(x) - 1)


def _pow(x: Array, y: Array) -> Array:
    magnitude = jnp.where((y == 0) | (abs(x) == 1), jnp.ones_like(x), lax.exp(y * lax.log(abs(x))))
    is_whole, is_even = lax.floor(y) == y, lax.floor(y / 2) == y / 2
    return jnp.where(x < 0, jnp.where(is_even, magnitude, jnp.where(is_whole, -magnitude, jnp.nan)), magnitude)


def _erf(x: Array) -> Array:
    return jnp.where(abs(x) < 1, x * _polynomial(x * x, _ERF_NEAR_ZERO), _with_sign_of(x, 1 - _erfc_of_magnitude(x)))


def _erfc_of_magnitude(x: Array) -> Array:
    t = 1 / (1 + abs(x) / 2)
    return t * lax.exp(_polynomial(t, _ERFC_EXPONENT) - x * x)


def _atan2(y: Array, x: Array) -> Array:
    larger, smaller = lax.max(abs(x), abs(y)), lax.min(abs(x), abs(y))
    ratio = jnp.where(larger == smaller, lax.sign(larger), smaller / larger)
    angle = ratio * _polynomial(ratio * ratio, _ATAN)
    angle = jnp.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = jnp.where(_has_minus_sign(x), math.pi - angle, angle)
    return jnp.where(_has_minus_sign(y), -angle, angle)


def _sinh(x: Array) -> Array:
    grown = lax.expm1(abs(x))
    return _with_sign_of(x, (grown + 1 / (1 + 1 / grown)) / 2)


def _asinh(x: Array) -> Array:
    size = abs(x)
    small = lax.log1p(size + size * size / (1 + lax.sqrt(1 + size * size)))
    return _with_sign_of(x, jnp.where(size < 2**12, small, lax.log(size) + math.log(2)))


def _acosh(x: Array) -> Array:
    return jnp.where(x < 2**12, lax.log1p(x - 1 + lax.sqrt(x - 1) * lax.sqrt(x + 1)), lax.log(x) + math.log(2))


EXPANSIONS: dict[str, Callable[..., Array]] = {
    "not": lambda x: x ^ jnp.array(-1).astype(x.dtype),
    "sign": _sign,
    "ceil": lambda x: -lax.floor(-x),
    "is_finite": lambda x: abs(x) < jnp.inf,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "cbrt": lambda x: _with_sign_of(x, lax.exp(lax.log(abs(x)) / 3)),
    "clamp": lambda low, x, high: lax.min(lax.max(low, x), high),
    "pow": _pow,
    "exp2": lambda x: lax.exp(x * math.log(2)),
    "expm1": _expm1,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + lax.exp(-x)),
    "erf": _erf,
    "erfc": lambda x: jnp.where(x < 0, 2 - _erfc_of_magnitude(x), _erfc_of_magnitude(x)),
    "tan": lambda x: lax.sin(x) / lax.cos(x),
    "asin": lambda x: lax.atan2(x, lax.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: lax.atan2(lax.sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: lax.atan2(x, jnp.ones_like(x)),
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": lambda x: (lax.exp(x) + 1 / lax.exp(x)) / 2,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (lax.log1p(x) - lax.log1p(-x)) / 2,
}

"""How `check` and `bench` tell a wrong result from rounding. The test suite holds the kernels to a tighter rule."""

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike


def relative_error(got: ArrayLike, expected: ArrayLike) -> float:
    """The larger of two: in the maximum norm, which sees one bad element, and in the Euclidean, which sees many."""
    got, expected = np.asarray(got, np.float64).ravel(), np.asarray(expected, np.float64).ravel()
    if not np.isfinite(got).all():
        return np.inf
    return max(float(np.linalg.norm(got - expected, norm) / np.linalg.norm(expected, norm)) for norm in (np.inf, 2))


def tolerance(dtype: str, platform: str) -> float:
    """Four roundings of the type that products are made in. In float32 the long sums cost more than the products."""
    if dtype != "float32":
        return 4 * float(jnp.finfo(dtype).eps)
    return 2e-5 if platform == "cpu" else tolerance("float16" if platform == "cuda" else "bfloat16", platform)

"""How the commands tell a wrong result from rounding. The test suite holds the kernels to a tighter rule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike


def results_to_check(run: Callable[[], Any]) -> list[Any]:
    """On the host. XLA launches a program's kernels directly at first, then captures a graph, and then replays that."""
    first = run()
    if next(iter(jax.tree.leaves(first)[0].devices())).platform == "cpu":
        return jax.device_get([first])
    run()
    return jax.device_get([first, run()])


def relative_error(got: ArrayLike, expected: ArrayLike) -> float:
    """The larger of two: in the maximum norm, which sees one bad element, and in the Euclidean, which sees many."""
    with np.errstate(invalid="ignore"):  # Unwritten memory may hold signalling NaNs.
        got, expected = np.asarray(got, np.float64).ravel(), np.asarray(expected, np.float64).ravel()
    if not np.isfinite(got).all():
        return np.inf
    return max(float(np.linalg.norm(got - expected, norm) / np.linalg.norm(expected, norm)) for norm in (np.inf, 2))


def tolerance(dtype: str, platform: str) -> float:
    """Four roundings of the type that products are made in. In float32 the long sums cost more than the products."""
    if dtype != "float32":
        return 4 * float(jnp.finfo(dtype).eps)
    return 2e-5 if platform == "cpu" else tolerance("float16" if platform == "cuda" else "bfloat16", platform)

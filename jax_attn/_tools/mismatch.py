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


def worst_on_device(run: Callable[[], dict[str, Any]], expected: dict[str, Any]) -> tuple[str, float]:
    """The result with the largest `relative_error`, and that error, as in `results_to_check`.

    An array that is all but zero, such as the query's gradient where there is one key, is judged by its absolute error.
    """
    runs = 1 if next(iter(jax.tree.leaves(expected)[0].devices())).platform == "cpu" else 3
    errors = [(name, float(_error(x, expected[name]))) for _ in range(runs) for name, x in run().items()]
    return max(errors, key=lambda pair: pair[1])


@jax.jit
def _error(got: jax.Array, expected: jax.Array) -> jax.Array:
    difference, expected = (got.astype(expected.dtype) - expected).ravel(), expected.ravel()
    is_zero = jnp.abs(expected).max() < 1e-5
    errors = [
        jnp.linalg.norm(difference, norm) / jnp.where(is_zero, 1, jnp.linalg.norm(expected, norm))
        for norm in (np.inf, 2)
    ]
    return jnp.where(jnp.isfinite(got).all(), jnp.maximum(*errors), np.inf)


def tolerance(dtype: str, platform: str) -> float:
    """Four roundings of the type that products are made in. In float32 the long sums cost more than the products."""
    if dtype != "float32":
        return 4 * float(jnp.finfo(dtype).eps)
    return 2e-5 if platform == "cpu" else tolerance("float16" if platform == "cuda" else "bfloat16", platform)

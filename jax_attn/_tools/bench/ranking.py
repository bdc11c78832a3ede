"""The task "top keys": DSA's indexer, by `top_keys` and as one would write it in plain JAX."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._core.verification import comparison
from jax_attn._tools.bench.inputs import Inputs, noise
from jax_attn._tools.bench.timing import Work
from jax_attn._tools.bench.trial import FirstRun, Trial, memory_of

_QUERIES_IN_CHUNK = 128


def chunked_top_keys(query: Array, key: Array, count: int, weights: Array, is_causal: bool) -> tuple[Array, Array]:
    """`top_keys` with `relu=True` for one key head, by `einsum` and `lax.top_k` on a chunk of queries at a time."""
    keys = jnp.arange(key.shape[1])

    def one_query(row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        position, query, weights = row
        products = jnp.einsum("bnd,bsd->bns", query, key[:, :, 0], preferred_element_type=jnp.float32)
        scores = jnp.einsum("bn,bns->bs", weights, jax.nn.relu(products))
        scores = jnp.where(keys[None] <= position, scores, -jnp.inf) if is_causal else scores
        best, indices = jax.lax.top_k(scores, count)
        return jnp.where(best == -jnp.inf, -1, indices), best

    rows = jnp.arange(query.shape[1]), query.swapaxes(0, 1), weights.swapaxes(0, 1)
    indices, scores = jax.lax.map(one_query, rows, batch_size=_QUERIES_IN_CHUNK)
    return indices.swapaxes(0, 1)[:, :, None], scores.swapaxes(0, 1)[:, :, None]


def prepare(function: Callable[..., tuple[Array, Array]], inputs: Inputs) -> Trial:
    """`function` has the arguments of `chunked_top_keys`."""
    case = inputs.case
    weights = noise(6, inputs.shapes["query"][:-1], "float32")
    arrays = {"query": inputs.array("query"), "key": inputs.array("key"), "weights": weights}
    compiled = jax.jit(functools.partial(function, count=case.chosen, is_causal=case.causal)).lower(**arrays).compile()

    def check() -> FirstRun:
        on_device = jax.device_put(arrays)
        work = Work(lambda: compiled(**on_device))
        indices, scores = jax.device_get(work.start())
        return FirstRun(_error_of(inputs, arrays, indices, scores), work)

    return Trial(check, memory_of(compiled))


def _error_of(inputs: Inputs, arrays: dict[str, np.ndarray], indices: np.ndarray, scores: np.ndarray) -> float:
    """Both the scores, and the exact scores of the keys that were chosen, must be the best. So near ties may swap."""
    rows = inputs.checked_rows(0)
    query, weights = (arrays[name][0, rows].astype(np.float64) for name in ("query", "weights"))
    products = query @ arrays["key"][0, :, 0].astype(np.float64).T
    exact = np.where(inputs.case.visible(0, rows), np.einsum("tn,tns->ts", weights, products.clip(0)), -np.inf)
    best, chosen = -np.sort(-exact)[:, : indices.shape[-1]], indices[0, rows, 0]
    of_chosen = np.where(chosen < 0, -np.inf, np.take_along_axis(exact, chosen, axis=-1))
    return max(comparison.relative_error(x, best) for x in (scores[0, rows, 0], of_chosen))

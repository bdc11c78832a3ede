"""Times one token through a layer with a KV cache, beside Flax's layer, for docs/reference/performance.md."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_attn

FEATURES, STEPS = 1024, 200


def timer(kind: Any, dtype: str, capacity: int, filled: int) -> Callable[[], float]:
    """Each call of the result takes a step, and gives its seconds."""
    layer = kind(16, FEATURES, num_kv_heads=4, dtype=dtype, param_dtype=dtype, decode=True, rngs=nnx.Rngs(0))
    layer.init_cache((1, capacity, FEATURES), dtype)
    layer.cache_index[...] += filled
    graph, cache, parameters = nnx.split(layer, nnx.Cache, ...)
    token = jnp.ones((1, 1, FEATURES), dtype)

    @functools.partial(jax.jit, donate_argnames="cache")
    def step(parameters: Any, cache: Any, token: jax.Array) -> Any:
        layer = nnx.merge(graph, cache, parameters)
        return layer(token), nnx.state(layer, nnx.Cache)

    def timed() -> float:
        nonlocal cache
        start = time.perf_counter()
        _, cache = jax.block_until_ready(step(parameters, cache, token))
        return time.perf_counter() - start

    timed()
    return timed


if __name__ == "__main__":
    print("| Capacity | Filled | float32 | Flax, float32 | bfloat16 | Flax, bfloat16 |\n|---|---|---|---|---|---|")
    for capacity, filled in (1024, 512), (32768, 512), (32768, 32000):
        cells = [f"{capacity:,}", f"{filled:,}"]
        for dtype in "float32", "bfloat16":
            for kind in jax_attn.nnx.MultiHeadAttention, nnx.MultiHeadAttention:
                timed = timer(kind, dtype, capacity, filled)
                cells.append(f"{1e3 * statistics.median(timed() for _ in range(STEPS)):.1f} ms")
        print("|", " | ".join(cells), "|")

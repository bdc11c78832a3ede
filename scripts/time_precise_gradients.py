"""Times a training step's attention with `precise_gradients`, as a ratio to its time without."""

import functools
import math
import statistics

import jax
import jax.numpy as jnp
from jax import Array

import jax_attn
from jax_attn._backends.cpu.backend import processor
from jax_attn._tools.bench import timing

SHAPES = ((1, 4096, 4, 128), (1, 2048, 8, 64), (4, 512, 8, 64), (32, 128, 8, 64), (2048, 8, 4, 16))
PAIRS, SAMPLE_SECONDS = 25, 0.03


@functools.partial(jax.jit, static_argnames=("is_causal", "precise_gradients"))
def both_passes(query: Array, key: Array, value: Array, d_output: Array, **options: bool) -> tuple[Array, ...]:
    output, pull_back = jax.vjp(lambda *inputs: jax_attn.dot_product_attention(*inputs, **options), query, key, value)
    return output, *pull_back(d_output)


def ratio(shape: tuple[int, ...], dtype: str, is_causal: bool) -> float:
    arrays = list(jax.random.normal(jax.random.key(0), (4, *shape), jnp.dtype(dtype)))
    runs = {
        is_precise: functools.partial(both_passes, *arrays, is_causal=is_causal, precise_gradients=is_precise)
        for is_precise in (True, False)
    }
    precise, rounded = (timing.Work(run, jax.block_until_ready) for run in runs.values())
    on_cpu = jax.default_backend() == "cpu"
    seconds = [timing.sample(work, 1, on_cpu) for work in (precise, rounded, rounded)][-1]  # The first calls compile.
    calls = math.ceil(SAMPLE_SECONDS / seconds)
    return statistics.median(
        timing.sample(precise, calls, on_cpu) / timing.sample(rounded, calls, on_cpu) for _ in range(PAIRS)
    )


if __name__ == "__main__":
    print(processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind)
    for shape in SHAPES:
        for dtype in ("bfloat16", "float16"):
            plain, causal = (ratio(shape, dtype, is_causal) for is_causal in (False, True))
            print(f"{list(shape)} {dtype}: {plain:.3f}, and causal {causal:.3f}", flush=True)

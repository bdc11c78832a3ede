"""Times a training step's attention with `precise_gradients`, as a ratio to its time without."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import jax_attn
from jax_attn._backends.cpu.backend import processor
from jax_attn._tools.bench import timing

SHAPES = ((1, 4096, 4, 128), (1, 2048, 8, 64), (4, 512, 8, 64), (32, 128, 8, 64), (2048, 8, 4, 16))


@functools.partial(jax.jit, static_argnames=("is_causal", "precise_gradients"))
def both_passes(query: Array, key: Array, value: Array, d_output: Array, **options: bool) -> tuple[Array, ...]:
    output, pull_back = jax.vjp(lambda *inputs: jax_attn.dot_product_attention(*inputs, **options), query, key, value)
    return output, *pull_back(d_output)


def ratio(shape: tuple[int, ...], dtype: str, is_causal: bool) -> float:
    arrays = list(jax.random.normal(jax.random.key(0), (4, *shape), jnp.dtype(dtype)))
    run = functools.partial(both_passes, *arrays, is_causal=is_causal)
    return timing.paired_ratio(lambda: run(precise_gradients=True), lambda: run(precise_gradients=False))


if __name__ == "__main__":
    print(processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind)
    for shape in SHAPES:
        for dtype in ("bfloat16", "float16"):
            plain, causal = (ratio(shape, dtype, is_causal) for is_causal in (False, True))
            print(f"{list(shape)} {dtype}: {plain:.3f}, and causal {causal:.3f}", flush=True)

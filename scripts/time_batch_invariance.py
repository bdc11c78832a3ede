"""Times causal attention with `batch_invariant=True`, as a ratio to its time without."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import jax_attn
from jax_attn._backends.cpu.backend import processor
from jax_attn._tools.bench import timing

# Batch, queries, keys, heads, KV heads and head dim. Calls with as many queries as keys are also differentiated.
SIZES = (
    (1, 2048, 2048, 8, 2, 128),
    (8, 300, 300, 8, 8, 64),
    (256, 16, 16, 8, 8, 64),
    (1024, 4, 4, 4, 4, 32),
    (1, 512, 4096, 32, 8, 128),
    (1, 1, 512, 8, 8, 64),
    (1, 1, 4096, 32, 8, 128),
    (8, 1, 4096, 32, 8, 128),
    (8, 1, 2048, 16, 16, 64),
    (1, 1, 16384, 8, 1, 256),
)


@functools.partial(jax.jit, static_argnames="batch_invariant")
def step(query: Array, key: Array, value: Array, *, batch_invariant: bool) -> object:
    attend = functools.partial(
        jax_attn.dot_product_attention, is_causal=True, causal_alignment="bottom_right", batch_invariant=batch_invariant
    )
    return jax.vjp(attend, query, key, value)[1](query) if query.shape[1] == key.shape[1] else attend(query, key, value)


def ratio(sizes: tuple[int, ...], dtype: str) -> float:
    batch, queries, keys, heads, key_heads, dim = sizes
    query = jax.random.normal(jax.random.key(0), (batch, queries, heads, dim), jnp.dtype(dtype))
    run = functools.partial(
        step, query, *jax.random.normal(jax.random.key(1), (2, batch, keys, key_heads, dim), query.dtype)
    )
    return timing.paired_ratio(lambda: run(batch_invariant=True), lambda: run(batch_invariant=False))


if __name__ == "__main__":
    print(processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind)
    for sizes in SIZES:
        print(f"{sizes}: float32 {ratio(sizes, 'float32'):.2f}, bfloat16 {ratio(sizes, 'bfloat16'):.2f}", flush=True)

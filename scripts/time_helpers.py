"""Times what surrounds the attention kernels, each as a ratio to a yardstick: cache writes, eager calls, RoPE."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn
from jax_attn._backends.cpu.backend import processor
from jax_attn._tools.bench import timing

Call = Callable[[], object]
Comparisons = Iterator[tuple[str, Call, Call]]  # A label, a call, and its yardstick.
TOKENS, HEADS, PAIRS = 4096, (8, 128), 9
rng = np.random.default_rng(0)


def normal(*shape: int, dtype: str = "float32") -> Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32), dtype)


def jitted(function: Callable[..., object], *arguments: object) -> Call:
    return functools.partial(jax.jit(function), *arguments)


def in_place(update: Callable[..., object], state: object, *arguments: object) -> Call:
    """Each call of the result donates the state to `update`, which returns the next."""
    step = jax.jit(update, donate_argnums=0)

    def call() -> object:
        nonlocal state
        state = step(state, *arguments)
        return state

    return call


def copy_of(x: Array) -> Call:
    """Copies as many bytes into a buffer that exists already."""
    words = jnp.ones(x.nbytes // 4, np.uint32)
    return in_place(lambda to, words: jax.lax.dynamic_update_slice(to, words, (0,)), jnp.pad(words, (0, 1)), words)


def append_to_pages(dtype: str, page_size: int, cached: int) -> tuple[Call, Call]:
    pages = jnp.zeros((2 * TOKENS // page_size, page_size, *HEADS), dtype)
    scales = jnp.zeros(pages.shape[:-1]) if pages.itemsize == 1 else None
    tokens = normal(1, TOKENS, *HEADS, dtype=dtype if scales is None else "bfloat16")

    def append(pool: tuple[Array, Array | None], tokens: Array, table: Array, lengths: Array) -> object:
        new = jax_attn.append_to_pages(pool[0], tokens, scales=pool[1], page_table=table, key_value_seq_lengths=lengths)
        return (new, None) if scales is None else new

    table, lengths = jnp.asarray(rng.permutation(len(pages))[None]), jnp.array([cached + TOKENS])
    return in_place(append, (pages, scales), tokens, table, lengths), copy_of(tokens)


def writes() -> Comparisons:
    for dtype in ("bfloat16", "float16", "float32", "int8", "float8_e4m3fn"):
        yield f"append_to_pages, {dtype}, over a copy", *append_to_pages(dtype, 16, 0)
    yield "append_to_pages, bfloat16, from the middle of a page", *append_to_pages("bfloat16", 16, 5)
    yield "append_to_pages, bfloat16, pages of one token", *append_to_pages("bfloat16", 1, 0)
    for dtype in ("bfloat16", "float32", "int8"):
        both = normal(2, 1, TOKENS, *HEADS, dtype="float32" if dtype == "float32" else "bfloat16")
        cache = jax_attn.KVCache.create((1, 2 * TOKENS, *HEADS), dtype=dtype)
        append = in_place(lambda cache, key, value: cache.truncate(3).append(key, value), cache, *both)
        yield f"KVCache.append, {dtype}, over a copy", append, copy_of(both)


def eager_functions() -> Comparisons:
    x, documents, table = normal(1, 128, 4, 64), jnp.arange(128) // 50, normal(4, 32)
    plain = functools.partial(jax_attn.dot_product_attention, x, x, x)
    functions = {
        "a causal mask_mod": lambda b, h, q, k: q >= k,
        "a document mask_mod": lambda b, h, q, k: (documents[q] == documents[k]) & (q >= k),
        "a soft cap score_mod": lambda score, b, h, q, k: 30 * jnp.tanh(score / 30),
        "a table score_mod": lambda score, b, h, q, k: score + table[h, jnp.clip(k - q, -16, 15) + 16],
    }
    for label, function in functions.items():
        yield f"eager, {label}, over the plain call", functools.partial(plain, **{label.split()[-1]: function}), plain


def eager_serving() -> Comparisons:
    attend, batch, packed = jax_attn.dot_product_attention, normal(8, 64, 8, 64), normal(512, 8, 64)
    varlen = functools.partial(jax_attn.varlen_attention, packed, packed, packed, 64 * jnp.arange(9))
    yield "eager varlen_attention, over a batch", varlen, functools.partial(attend, batch, batch, batch)

    query, keys, pool = normal(4, 1, 8, 64), normal(4, 256, 8, 64), normal(1024, 16, 8, 64)
    where = {"page_table": jnp.arange(64).reshape(4, 16), "key_value_seq_lengths": jnp.full(4, 256)}
    paged, dense = functools.partial(jax_attn.paged_attention, **where), functools.partial(attend, query, keys, keys)
    yield "eager paged_attention, over a dense call", functools.partial(paged, query, pool, pool), dense
    cache = jax_attn.KVCache.create(keys.shape, spec=jax_attn.CacheSpec("rolling", slots=256)).append(keys, keys)
    rolling = functools.partial(cache.attend, query, local_window_size=(255, 0))
    yield "eager KVCache.attend, rolling, over a dense call", rolling, dense


def elementwise() -> Comparisons:
    for dtype in ("float32", "bfloat16"):
        x, y = normal(2, 2, 512, 16, 128, dtype=dtype)
        rope, merge = jitted(jax_attn.apply_rope, x, jnp.arange(512)), jax_attn.merge_attention
        yield f"apply_rope, {dtype}, over a negation", rope, jitted(jnp.negative, x)
        sums = list(normal(2, *x.shape[:-1]))
        yield f"merge_attention, {dtype}, over a sum", jitted(merge, [x, y], sums), jitted(jnp.add, x, y)


if __name__ == "__main__":
    print(processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind)
    for comparisons in (writes, eager_functions, eager_serving, elementwise):
        for label, call, yardstick in comparisons():
            print(f"{label}: {timing.paired_ratio(call, yardstick, PAIRS):.1f}", flush=True)

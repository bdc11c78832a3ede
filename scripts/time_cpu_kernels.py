"""Times the CPU kernels on short sequences, narrow heads and serving, each against a limit of the machine.

A limit is the faster of XLA's and PyTorch's rates, so this needs `torch`.

python scripts/time_cpu_kernels.py [--instruction-set avx2] [words in the names of the cases to run]
"""

import argparse
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

import jax_attn
from jax_attn._backends.cpu.backend import processor
from jax_attn._extension import native
from jax_attn._tools.bench.timing import paired_ratio

Run = Callable[[], object]
PRODUCT_SIZE = 1024
PAGE_SIZE = 16
CACHE_BYTES = 2**30


def noise(shape: tuple[int, ...], dtype: str) -> Array:
    """Repeats a few random numbers, since a cache has a billion."""
    numbers = np.random.default_rng(0).standard_normal(100_003, np.float32) * (30 if dtype == "int8" else 1)
    return jnp.array(np.resize(numbers.astype(jnp.dtype(dtype)), shape))


def as_tensor(x: Array) -> torch.Tensor:
    return torch.from_dlpack(x)


def faster_of(first: Run, second: Run) -> Run:
    return first if paired_ratio(first, second, pairs=7) < 1 else second


@functools.cache
def matrix_product(dtype: str) -> Run:
    matrix = noise((PRODUCT_SIZE, PRODUCT_SIZE), dtype)
    tensor = as_tensor(matrix)
    return faster_of(lambda: matrix @ matrix, functools.partial(torch.matmul, tensor, tensor, out=tensor.clone()))


@functools.cache
def plain_read() -> Run:
    """Reads as many bytes as the bfloat16 cache has, to find the largest number of each row."""
    words, read = noise((CACHE_BYTES // 2**18, 2**16), "float32"), jax.jit(lambda x: x.max(axis=1))
    return faster_of(lambda: read(words), functools.partial(torch.amax, as_tensor(words), dim=1))


def share_of_product_rate(run: Run, flops: float, dtype: str) -> str:
    return f"{paired_ratio(matrix_product(dtype), run) * flops / (2 * PRODUCT_SIZE**3):.0%} of the product's rate"


def dense(shape: tuple[int, int, int, int], dtype: str, *, backward: bool = False) -> str:
    batch, length, heads, dim = shape
    inputs = [noise(shape, dtype) for _ in range(3)]
    attend = jax_attn.dot_product_attention
    step = jax.jit((lambda *x: jax.vjp(attend, *x)[1](x[0])) if backward else attend)
    tensors = [as_tensor(x).transpose(1, 2).requires_grad_(backward) for x in inputs]

    def with_torch() -> object:
        output = torch.nn.functional.scaled_dot_product_attention(*tensors)
        return torch.autograd.grad(output, tensors, tensors[0]) if backward else output

    run, flops = functools.partial(step, *inputs), (14 if backward else 4) * batch * heads * length**2 * dim
    return f"{share_of_product_rate(run, flops, dtype)}, {paired_ratio(with_torch, run, pairs=11):.2f} times PyTorch's"


def paged_step(query: Array, keys: int, key_heads: int, dtype: str, value_head_dim: int | None = None) -> Run:
    """Decodes from pages in random order. With `value_head_dim`, the values are part of the keys."""
    batch, *_, dim = query.shape
    shape = (batch * keys // PAGE_SIZE, PAGE_SIZE, key_heads, dim)
    arrays = {
        "page_table": jnp.array(np.random.default_rng(0).permutation(shape[0]).reshape(batch, -1)),
        "key_value_seq_lengths": jnp.full(batch, keys),
        "key_pages": noise(shape, dtype),
        "value_pages": None if value_head_dim else noise(shape, dtype),
    }
    if jnp.dtype(dtype).itemsize == 1:
        arrays |= {name: jnp.full(shape[:-1], 0.03) for name in ("key_scales", "value_scales")}
    step = jax.jit(functools.partial(jax_attn.paged_attention, value_head_dim=value_head_dim))
    return lambda: step(query, **arrays)


def decoding(heads: int, key_heads: int, dim: int) -> str:
    query, keys = noise((8, 1, heads, dim), "bfloat16"), CACHE_BYTES // (8 * key_heads * dim * 4)
    plain = paged_step(query, keys, key_heads, "bfloat16")
    found = [f"bfloat16 at {paired_ratio(plain_read(), plain):.0%} of a plain read"]
    for dtype in ("int8", "float8_e4m3fn"):
        found.append(f"{dtype} {paired_ratio(plain, paged_step(query, keys, key_heads, dtype)):.2f} times as fast")
    return ", ".join(found)


def latent_decoding(heads: int) -> str:
    batch, keys = 4, 8192
    run = paged_step(noise((batch, 1, heads, 576), "bfloat16"), keys, 1, "bfloat16", 512)
    return share_of_product_rate(run, 2 * batch * heads * keys * (576 + 512), "bfloat16")


def cases() -> Iterator[tuple[str, Callable[[], str]]]:
    for shape in ((8, 197, 12, 64), (1, 1500, 8, 64), (1, 3000, 8, 64)):
        yield f"forward, bfloat16, {shape}", functools.partial(dense, shape, "bfloat16")
    narrow = (32, 300, 8, 32)
    yield f"forward, float32, {narrow}", functools.partial(dense, narrow, "float32")
    yield f"both passes, float32, {narrow}", functools.partial(dense, narrow, "float32", backward=True)
    for sizes in ((32, 8, 128), (16, 16, 64), (16, 2, 128)):
        yield f"paged decoding, heads, KV heads and head dim {sizes}", functools.partial(decoding, *sizes)
    for heads in (16, 64):
        yield f"latent decoding, {heads} heads", functools.partial(latent_decoding, heads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instruction-set", choices=native.cpu.runnable_variants(), default="")
    parser.add_argument("words", nargs="*")
    flags = parser.parse_args()
    native.cpu.prefer_variant(flags.instruction_set)
    print(processor())
    for name, measure in cases():
        if not flags.words or any(word in name for word in flags.words):
            print(f"{name}: {measure()}", flush=True)

"""Times causal `varlen_attention` as a ratio to a batch of the same equal sequences, and with more sequences."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import jax_attn
from jax_attn._backends.cpu.backend import processor
from jax_attn._tools.bench import timing

SEQUENCES_AND_LENGTHS = ((512, 8), (256, 24), (64, 100), (16, 300), (4, 1500))
HEADS = (8, 64)


def prepared(count: int, length: int, dtype: str, is_packed: bool, has_backward: bool) -> Callable[[], object]:
    shape = (count * length, *HEADS) if is_packed else (count, length, *HEADS)

    @jax.jit
    def run(arrays: list[Array], offsets: Array) -> object:
        packed = functools.partial(jax_attn.varlen_attention, cu_seqlens_q=offsets)
        attend = functools.partial(packed if is_packed else jax_attn.dot_product_attention, is_causal=True)
        return jax.vjp(attend, *arrays)[1](arrays[0]) if has_backward else attend(*arrays)

    arrays = list(jax.random.normal(jax.random.key(0), (3, *shape), jnp.dtype(dtype)))
    return functools.partial(run, arrays, length * jnp.arange(count + 1))


if __name__ == "__main__":
    print(processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind)
    for count, length in SEQUENCES_AND_LENGTHS:
        for dtype in ("float32", "bfloat16"):
            forward, both = (
                timing.paired_ratio(*(prepared(count, length, dtype, packs, has_backward) for packs in (True, False)))
                for has_backward in (False, True)
            )
            print(f"{count} x {length} {dtype}: forward {forward:.2f}, both passes {both:.2f}", flush=True)
    packed, padded = (
        timing.paired_ratio(*(prepared(count, 100, "bfloat16", packs, True) for count in (2048, 512)), pairs=7)
        for packs in (True, False)
    )
    print(f"2,048 sequences of 100 tokens, over 512: {packed:.2f}, and as a batch {padded:.2f}")

"""Multi-head latent attention (MLA), with the head sizes of DeepSeek V2 and V3.

    python examples/latent_attention.py

One `LatentAttention` layer takes a gradient in the expanded form, and then decodes from a cache that holds each token's
latent vector once.
"""

import argparse

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_attn.nnx import LatentAttention

FEATURES = 256
SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "value_head_dim": 128}


def relative_difference(got: Array, expected: Array) -> Array:
    got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.linalg.norm(got - expected) / jnp.linalg.norm(expected)


@jax.jit(static_argnames="implementation")
def gradients(layer: LatentAttention, x: Array, implementation: str | None) -> list[Array]:
    def loss(layer: LatentAttention) -> Array:
        return jnp.square(layer(x, implementation=implementation).astype(jnp.float32)).mean()

    return jax.tree.leaves(jax.grad(loss)(layer))


@nnx.jit
def apply(layer: LatentAttention, x: Array) -> Array:
    return layer(x)


def compare(args: argparse.Namespace) -> None:
    dtype = jnp.dtype(args.dtype)
    layer = LatentAttention(
        args.heads, FEATURES, **SIZES, rope_interleaved=True, is_causal=True, dtype=dtype, rngs=nnx.Rngs(0)
    )
    x = jax.random.normal(jax.random.key(1), (1, args.length, FEATURES), dtype)
    difference = max(map(relative_difference, gradients(layer, x, None), gradients(layer, x, "xla")))
    print(f"Largest relative difference of a gradient from plain JAX's: {difference:.1e}")

    decoder = nnx.view(layer, decode=True, batch_size=1, max_length=args.length)
    apply(decoder, x[:, :-1])  # The prompt.
    difference = relative_difference(apply(decoder, x[:, -1:]), apply(layer, x)[:, -1:])
    print(f"Relative difference of a decoded token from training's: {difference:.1e}")
    print(f"The cache holds {decoder.cached_key.size // args.length} numbers a token.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    args = parser.parse_args()
    if args.length < 2:  # A lone token's query has no gradient to compare.
        parser.error(f"--length must be at least 2, got {args.length}")
    if args.heads < 1:
        parser.error(f"--heads must be at least 1, got {args.heads}")
    try:
        compare(args)
    except jax.errors.JaxRuntimeError as error:
        if "out of memory" not in str(error).lower():
            raise
        parser.error(f"{str(error).rstrip('.')}. Lower --length or --heads: plain JAX holds every score.")


if __name__ == "__main__":
    main()

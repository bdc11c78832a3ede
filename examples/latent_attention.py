"""Multi-head latent attention, as in DeepSeek-V2 and V3: query and key heads of 192 features, value heads of 128.

    python examples/latent_attention.py

The kernels take the two widths as they are, forward and backward, so the values are not padded to 192.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jax_attn

ROTARY, CONTENT, VALUE = 64, 128, 128  # A query or key head is its rotary features, then its content.


class LatentAttention(nnx.Module):
    """Keys and values are expanded from one narrow latent vector for each token. All heads share the rotary key."""

    def __init__(self, features: int, heads: int, latent: int, *, rngs: nnx.Rngs, **settings: Any) -> None:
        linear = {"use_bias": False, "rngs": rngs, **settings}
        self.query = nnx.LinearGeneral(features, (heads, ROTARY + CONTENT), **linear)
        self.rotary_key = nnx.LinearGeneral(features, (1, ROTARY), **linear)
        self.compress = nnx.Linear(features, latent, **linear)
        self.norm = nnx.RMSNorm(latent, rngs=rngs, **settings)
        self.expand = nnx.LinearGeneral(latent, (heads, CONTENT + VALUE), **linear)
        self.attention = jax_attn.nnx.DotProductAttention(rope_theta=1e4, rope_dim=ROTARY, rope_interleaved=True)
        self.out = nnx.LinearGeneral((heads, VALUE), features, axis=(-2, -1), **linear)

    def __call__(self, x: Array, **options: Any) -> Array:
        content, value = jnp.split(self.expand(self.norm(self.compress(x))), [CONTENT], axis=-1)
        rotary = jnp.broadcast_to(self.rotary_key(x), (*content.shape[:-1], ROTARY))
        key = jnp.concatenate([rotary, content], axis=-1)
        return self.out(self.attention(self.query(x), key, value, is_causal=True, **options))


def compare(args: argparse.Namespace) -> None:
    dtype, features = jnp.dtype(args.dtype), 256
    block = LatentAttention(features, args.heads, latent=64, dtype=dtype, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(1), (1, args.length, features), dtype)
    key, value = (jax.ShapeDtypeStruct((1, args.length, args.heads, dim), dtype) for dim in (ROTARY + CONTENT, VALUE))
    print(jax_attn.explain(key, key, value, is_causal=True))

    @jax.jit(static_argnames="implementation")
    def gradients(block: LatentAttention, implementation: str | None) -> list[Array]:
        def loss(block: LatentAttention) -> Array:
            return jnp.square(block(x, implementation=implementation).astype(jnp.float32)).mean()

        return jax.tree.leaves(jax.grad(loss)(block))

    pairs = zip(gradients(block, None), gradients(block, "xla"), strict=True)
    difference = max(jnp.linalg.norm(fused - plain) / jnp.linalg.norm(plain) for fused, plain in pairs)
    print(f"Largest relative difference of a gradient from plain JAX's: {difference:.1e}")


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

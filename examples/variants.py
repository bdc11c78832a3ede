"""Recipes for `score_mod` and `mask_mod`, from docs/guides/custom-masks.md. Each function here makes one of those.

    python examples/variants.py

draws each mask, and times it beside unmasked attention, forward and backward.
"""

import argparse
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn

Function = Callable[..., Array]


def t5_bias(table: Array, farthest: int = 128) -> Function:
    """`table` is [buckets, heads]. Each side has half of the buckets: exact ones nearby, and wider ones further off."""
    side = len(table) // 2
    exact = side // 2

    def score_mod(score: Array, batch: Array, head: Array, q_idx: Array, kv_idx: Array) -> Array:
        distance = abs(kv_idx - q_idx)
        octaves = jnp.log(distance.astype(jnp.float32) / exact) / math.log(farthest / exact)
        far = jnp.minimum(exact + (octaves * (side - exact)).astype(jnp.int32), side - 1)
        bucket = jnp.where(distance < exact, distance, far) + jnp.where(kv_idx > q_idx, side, 0)
        return score + table[bucket, head].astype(score.dtype)

    return score_mod


def pair_bias(table: Array, kinds: Array) -> Function:
    """`table` is [heads, kinds, kinds], and `kinds` is [batch, tokens]."""
    return lambda score, batch, head, q_idx, kv_idx: score + table[head, kinds[batch, q_idx], kinds[batch, kv_idx]]


def prefix_lm(lengths: Array) -> Function:
    return lambda batch, head, q_idx, kv_idx: (kv_idx <= q_idx) | (kv_idx < lengths[batch])


def chunks(size: int) -> Function:
    return lambda batch, head, q_idx, kv_idx: (q_idx // size == kv_idx // size) & (kv_idx <= q_idx)


def documents(ids: Array, is_prompt: Array) -> Function:
    """Both are [batch, tokens]."""

    def mask_mod(batch: Array, head: Array, q_idx: Array, kv_idx: Array) -> Array:
        return (ids[batch, q_idx] == ids[batch, kv_idx]) & ((kv_idx <= q_idx) | is_prompt[batch, kv_idx])

    return mask_mod


def neighbourhood(height: int, width: int, size: int) -> Function:
    def near(q_idx: Array, kv_idx: Array, extent: int) -> Array:
        centre = jnp.clip(q_idx, size // 2, extent - 1 - size // 2)
        return abs(centre - kv_idx) <= size // 2

    return lambda batch, head, q_idx, kv_idx: (
        near(q_idx // width, kv_idx // width, height) & near(q_idx % width, kv_idx % width, width)
    )


def dilated(reach: int, dilation: int) -> Function:
    return lambda batch, head, q_idx, kv_idx: (abs(q_idx - kv_idx) <= reach) & ((q_idx - kv_idx) % dilation == 0)


def global_tokens(reach: int, is_global: Array) -> Function:
    """`is_global` is [batch, tokens]."""
    return lambda batch, head, q_idx, kv_idx: (
        (abs(q_idx - kv_idx) <= reach) | is_global[batch, q_idx] | is_global[batch, kv_idx]
    )


def block_diffusion(length: int, size: int) -> Function:
    """The sequence is `length` noised tokens, and then the same ones clean."""

    def mask_mod(batch: Array, head: Array, q_idx: Array, kv_idx: Array) -> Array:
        own, other = q_idx % length // size, kv_idx % length // size
        last_clean = jnp.where(q_idx < length, own - 1, own)
        return jnp.where(kv_idx < length, (q_idx < length) & (other == own), other <= last_clean)

    return mask_mod


def tree(ancestors: Array, context: Array | int) -> Function:
    """`ancestors[i, j]` says whether draft j is draft i, or comes before it on its branch."""
    return lambda batch, head, q_idx, kv_idx: (kv_idx < context) | ancestors[q_idx - context, kv_idx - context]


def masks(side: int) -> dict[str, Function]:
    """Each mask, for one example of side x side tokens."""
    tokens = side * side
    places = np.arange(tokens)[None]
    ids = np.searchsorted([5 * tokens // 16, 3 * tokens // 4], places, "right").astype(np.int32)
    is_prompt = places - np.searchsorted(ids[0], ids) < tokens // 8

    # In a binary tree that is numbered from 1, the ancestors of a draft are its leading bits.
    drafts = np.arange(1, min(tokens // 2, 32) + 1)
    ancestors = (drafts[:, None] >> np.arange(6)[:, None, None] == drafts).any(axis=0)
    is_draft = tree(jnp.asarray(ancestors), tokens - len(drafts))
    return {
        "prefix_lm": prefix_lm(jnp.array([tokens // 4], jnp.int32)),
        "chunks": chunks(tokens // 4),
        "documents": documents(jnp.asarray(ids), jnp.asarray(is_prompt)),
        "neighbourhood": neighbourhood(side, side, 7 if side >= 16 else 3),
        "dilated": dilated(tokens // 8, 2),
        "global_tokens": global_tokens(tokens // 16, jnp.asarray(places < 2)),
        "block_diffusion": block_diffusion(tokens // 2, max(tokens // 64, 6)),
        "tree": lambda batch, head, q_idx, kv_idx: is_draft(batch, head, q_idx, kv_idx) & (kv_idx <= q_idx),
    }


def visible(mask_mod: Function, tokens: int) -> np.ndarray:
    """With equal scores and the identity for values, the output is the matrix of weights."""
    zeros, identity = jnp.zeros((tokens, 1, 8), jnp.float32), jnp.eye(tokens, dtype=jnp.float32)[:, None]
    attend = jax.jit(functools.partial(jax_attn.dot_product_attention, mask_mod=mask_mod))
    return np.asarray(attend(zeros, zeros, identity))[:, 0] > 0


def drawn(seen: np.ndarray) -> str:
    """Two queries to a line."""
    return "\n".join("".join(" ▀▄█"[each] for each in row) for row in seen[::2] + 2 * seen[1::2])


def seconds(tokens: int, options_from: Callable[[Any], dict[str, Function]], learned: Any = None) -> float:
    """Of a forward and a backward pass, at best. The gradient of `learned` is part of it."""

    def loss(inputs: Array, learned: Any) -> Array:
        return jax_attn.dot_product_attention(*inputs, **options_from(learned)).sum()

    step, times = jax.jit(jax.grad(loss, (0, 1))), []
    inputs = jax.random.normal(jax.random.key(0), (3, 1, tokens, 4, 64), jnp.float32)
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(step(inputs, learned))
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws and times the recipes of docs/guides/custom-masks.md.")
    parser.add_argument("--side", type=int, default=64, help="times side x side tokens (default: %(default)s)")
    side = parser.parse_args().side
    if side < 4 or side % 2:
        parser.error(f"--side must be even and at least 4, got {side}")

    tokens = side * side
    unmasked = seconds(tokens, lambda _: {})
    print(f"unmasked: {1e3 * unmasked:.1f} ms for {tokens:,} tokens, forward and backward")
    for (name, mask_mod), small in zip(masks(side).items(), masks(6).values(), strict=True):
        share = seconds(tokens, lambda _, own=mask_mod: {"mask_mod": own}) / unmasked
        print(f"\n{name}: {share:.2f} times as long\n{drawn(visible(small, 36))}", flush=True)

    kinds = jax.random.randint(jax.random.key(1), (1, tokens), 0, 8, jnp.int32)
    for name, recipe, shape in [
        ("t5_bias", t5_bias, (32, 4)),
        ("pair_bias", functools.partial(pair_bias, kinds=kinds), (4, 8, 8)),
    ]:
        share = seconds(tokens, lambda table, own=recipe: {"score_mod": own(table)}, jnp.zeros(shape)) / unmasked
        print(f"\n{name}, with its table's gradient: {share:.2f} times as long")


if __name__ == "__main__":
    main()

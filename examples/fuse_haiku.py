"""Speeds up a language model built from Haiku's own attention layer, with one line and no edit to the model."""

import argparse
import time
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jax_attn

VOCABULARY, FEATURES, HEADS, LAYERS, PADDING = 256, 128, 4, 2, 0


@hk.without_apply_rng
@hk.transform
def loss(tokens: Array) -> Array:
    """An ordinary Haiku model, which knows nothing of jax_attn."""
    length, is_token = tokens.shape[1], tokens != PADDING
    mask = jnp.tril(jnp.ones((1, 1, length, length), bool)) & is_token[:, None, None]
    x = hk.Embed(VOCABULARY, FEATURES)(tokens)
    for _ in range(LAYERS):
        attention = hk.MultiHeadAttention(HEADS, FEATURES // HEADS, w_init=hk.initializers.VarianceScaling())
        x += attention(*[hk.LayerNorm(-1, True, True)(x)] * 3, mask)
        x += hk.nets.MLP([4 * FEATURES, FEATURES])(hk.LayerNorm(-1, True, True)(x))
    losses = optax.softmax_cross_entropy_with_integer_labels(hk.Linear(VOCABULARY)(x[:, :-1]), tokens[:, 1:])
    return losses.mean(where=is_token[:, 1:])


def measure(name: str, function: Callable[..., Array], *arguments: object) -> hk.Params:
    """Prints the loss, and the time and memory of its gradient. Returns that gradient."""
    step = jax.jit(jax.value_and_grad(function)).lower(*arguments).compile()
    value, gradient = jax.block_until_ready(step(*arguments))
    start = time.perf_counter()
    jax.block_until_ready(step(*arguments))
    seconds, memory = time.perf_counter() - start, step.memory_analysis().temp_size_in_bytes / 2**20
    print(f"{name:8}  loss {value:.5f}  {1000 * seconds:6.0f} ms  {memory:6.0f} MiB")
    return gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048, help="tokens in each sequence (default: %(default)s)")
    length = parser.parse_args().length
    if length < 4:
        parser.error("--length must be at least 4")
    tokens = np.random.default_rng(0).integers(1, VOCABULARY, (2, length), np.int32)
    tokens[1, : length // 4] = PADDING
    parameters = jax.jit(loss.init)(jax.random.key(0), tokens)

    fast = jax_attn.fuse(loss.apply)

    print(fast.explain(parameters, tokens))
    original, fused = measure("original", loss.apply, parameters, tokens), measure("fused", fast, parameters, tokens)
    difference = optax.tree.norm(optax.tree.sub(fused, original)) / optax.tree.norm(original)
    print(f"The gradients differ by {difference:.0e} of their norm.")


if __name__ == "__main__":
    main()

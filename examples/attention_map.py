"""Plots some rows of the attention weights over a long text, without ever holding the whole matrix.

A row's weights are the gradient of its log-sum-exp with respect to its scores, so they are that of a bias of zeros. The
model is one random layer whose queries are its keys: a byte attends to its earlier copies, less so with distance.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array

import jax_attn

HEADS, HEAD_DIM = 2, 32


def weights_of(rows: Array, query: Array, key: Array, **options: Any) -> Array:
    """[batch, heads, rows, keys], with whatever masks and changes of the scores the `options` have."""
    places = {"query_positions": rows, "key_value_positions": jnp.arange(key.shape[1])}

    def total(bias: Array) -> Array:
        found = jax_attn.dot_product_attention(
            query[:, rows], key, key, bias, return_residual=True, **places, **options
        )
        return found[1].sum()

    return jax.grad(total)(jnp.zeros((len(query), query.shape[2], len(rows), key.shape[1])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2**15, help="in bytes, a multiple of 512 (default: %(default)s)")
    parser.add_argument("--out", default="attention_map.png", help="where to save the plot (default: %(default)s)")
    options = parser.parse_args()
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    if options.length % 512 or not 0 < options.length <= len(text):
        parser.error(f"--length must be a multiple of 512, up to {len(text)}")

    heads = jax.random.normal(jax.random.key(0), (256, HEADS, HEAD_DIM))[text[None, : options.length]]
    rows, slopes = jnp.arange(1, 65) * (options.length // 64) - 1, np.float32([64, 4]) / options.length
    weights = jax.jit(lambda x: weights_of(rows, x, x, is_causal=True, alibi_slopes=slopes))(heads)[0]

    figure, panels = plt.subplots(1, HEADS, figsize=(9, 3.2), sharey=True, layout="constrained")
    for head, (panel, own) in enumerate(zip(panels, np.asarray(weights), strict=True)):
        binned, extent = own.reshape(len(rows), 512, -1).sum(axis=-1), (0, options.length, options.length, 0)
        image = panel.imshow(binned, aspect="auto", extent=extent, norm="log", vmin=1e-4, vmax=1, interpolation="none")
        panel.set(title=f"Head {head}", xlabel="Key", ylabel="" if head else "Query")
    figure.colorbar(image, label="Weight of a run of keys")
    figure.savefig(options.out, dpi=90)
    print(f"Saved {options.out}. The rows' weights sum to {weights.sum(axis=-1).mean():.4f} on average.")


if __name__ == "__main__":
    main()

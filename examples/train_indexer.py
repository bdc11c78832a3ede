"""Trains an indexer for one attention layer of a published model, and plots the share of attention that it recovers.

    pip install '.[generate,images]'
    python examples/train_indexer.py

As in DeepSeek's sparse attention (DSA), the loss is the KL divergence from the layer's attention weights to the softmax
of the indexer's scores: first over all keys, and then over those that the indexer chooses. The model stays frozen.

The model is Hugging Face's SmolLM2-135M-Instruct (Apache 2.0), and the first run downloads its 270 MB. The text is the
Python Software Foundation's language reference, which comes with Python.
"""

import argparse
import json
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from generate import MODEL, Llama, download, open_chat
from jax import Array
from jax.scipy.special import xlogy

import jax_attn

HEADS, HEAD_DIM = 4, 32  # Of the indexer.
SINK_COUNTS = (0, 1, 2, 4, 8, 16, 32)  # The baseline tries each, and keeps the best.
HELD_OUT = 4  # How many sequences are kept from training, to measure on.


class Sample(NamedTuple):
    """What the frozen layer computes for one sequence. Each array has a batch axis of size 1."""

    x: Array  # The layer's input.
    query: Array
    key: Array
    value: Array
    weights: Array  # [1, q_len, kv_len]: dense attention's weights, averaged over the heads.


class Indexer(nnx.Module):
    def __init__(self, features: int, rngs: nnx.Rngs) -> None:
        self.query = nnx.LinearGeneral(features, (HEADS, HEAD_DIM), rngs=rngs)
        self.key = nnx.LinearGeneral(features, (1, HEAD_DIM), rngs=rngs)
        self.key_norm = nnx.LayerNorm(HEAD_DIM, rngs=rngs)
        self.weights = nnx.Linear(features, HEADS, bias_init=nnx.initializers.ones, rngs=rngs)

    def project(self, x: Array) -> tuple[Array, Array, Array]:
        positions = jnp.arange(x.shape[1])
        query, key = (jax_attn.apply_rope(each, positions) for each in (self.query(x), self.key_norm(self.key(x))))
        return query, key, self.weights(x) * (HEADS * HEAD_DIM) ** -0.5

    def top_keys(self, x: Array, count: int) -> tuple[Array, Array]:
        query, key, weights = self.project(x)
        return jax_attn.top_keys(query, key, count, weights=weights, relu=True, is_causal=True)

    def all_scores(self, x: Array) -> Array:
        """The matrix that `top_keys` never holds. Only the warm-up needs it."""
        query, key, weights = self.project(x)
        products = jnp.einsum("btnd,bsd->btns", query, key[:, :, 0])
        return hide_future((weights[..., None] * jax.nn.relu(products)).sum(axis=2))


def hide_future(scores: Array) -> Array:
    return jnp.where(jnp.broadcast_to(jnp.tri(scores.shape[-1], dtype=bool), scores.shape), scores, -jnp.inf)


def kl_divergence(target: Array, scores: Array) -> Array:
    """From `target`, normalized, to the softmax of `scores`. Where a score is -inf, the target is 0."""
    target = target / target.sum(axis=-1, keepdims=True)
    log_probabilities = jnp.where(scores == -jnp.inf, 0, jax.nn.log_softmax(scores))
    return (xlogy(target, target) - target * log_probabilities).sum(axis=-1).mean()


@nnx.jit(static_argnames="count")
def train_step(indexer: Indexer, optimizer: nnx.Optimizer, sample: Sample, count: int | None) -> Array:
    """With a `count`, no array has a size of length x length. Without, it is a step of the dense warm-up."""

    def loss(indexer: Indexer) -> Array:
        if count is None:
            return kl_divergence(sample.weights, indexer.all_scores(sample.x))
        indices, scores = indexer.top_keys(sample.x, count)
        _, target = jax_attn.sparse_attention(sample.query, sample.key, sample.value, indices, return_weights=True)
        return kl_divergence(target, scores)

    value, gradients = nnx.value_and_grad(loss)(indexer)
    optimizer.update(indexer, gradients)
    return value


@nnx.jit(static_argnames=("layer", "theta"))
def run_frozen_model(model: Llama, tokens: Array, layer: int, theta: float) -> Sample:
    x = model.embed_tokens(tokens[None])
    for block in model.layers[:layer]:
        x = block(x)
    x, attention = model.layers[layer].input_layernorm(x), model.layers[layer].self_attn
    positions = jnp.arange(len(tokens))
    query, key = (jax_attn.apply_rope(each(x), positions, theta=theta) for each in (attention.query, attention.key))
    scores = jnp.einsum("btnd,bsnd->bnts", query, key.repeat(query.shape[2] // key.shape[2], axis=2))
    weights = jax.nn.softmax(hide_future(scores * query.shape[-1] ** -0.5)).mean(axis=1)
    return Sample(x, query, key, attention.value(x), weights)


def shares(samples: list[Sample], lists: list[np.ndarray]) -> np.ndarray:
    """At index n, the share of dense attention's weight that the first n + 1 entries of a list hold.

    `lists` are [q_len, count]. Only the later half of the queries count, since the first have few keys to choose from.
    """
    found = []
    for sample, indices in zip(samples, lists, strict=True):
        weights = np.where(indices < 0, 0, np.take_along_axis(np.asarray(sample.weights[0]), indices, axis=-1))
        found.append(weights[len(weights) // 2 :].mean(axis=0).cumsum())
    return np.mean(found, axis=0)


def indexer_shares(indexer: Indexer, samples: list[Sample], count: int) -> np.ndarray:
    return shares(samples, [np.asarray(_choose(indexer, sample.x, count)) for sample in samples])


@nnx.jit(static_argnames="count")
def _choose(indexer: Indexer, x: Array, count: int) -> Array:
    return indexer.top_keys(x, count)[0][0, :, 0]


def sinks_and_recent_keys(weights: np.ndarray, sink_count: int, count: int) -> np.ndarray:
    """A fixed pattern: the few keys that get the most weight from all queries together, and a sliding window."""
    sinks, recent = np.argsort(-weights.sum(axis=0))[:sink_count], np.arange(len(weights))[:, None] - np.arange(count)
    return np.hstack([np.tile(sinks, (len(weights), 1)), np.where(np.isin(recent, sinks), -1, recent)])[:, :count]


def baseline_shares(samples: list[Sample], count: int) -> dict[str, np.ndarray]:
    weights = [np.asarray(sample.weights[0]) for sample in samples]
    patterns = [shares(samples, [sinks_and_recent_keys(x, sinks, count) for x in weights]) for sinks in SINK_COUNTS]
    return {
        "Best possible keys": shares(samples, [np.argsort(-x)[:, :count] for x in weights]),
        "Sinks and recent keys": np.max(patterns, axis=0),
    }


def plot(curves: dict[str, np.ndarray], history: dict[int, float], warm_up: int, args: argparse.Namespace) -> None:
    figure, (by_step, by_count) = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for name, curve in curves.items():
        (line,) = by_count.plot(np.arange(1, len(curve) + 1), curve, label=name)
        if name == "Trained indexer":
            by_step.plot(list(history), list(history.values()), color=line.get_color())
        else:
            by_step.axhline(curve[args.count - 1], color=line.get_color(), linewidth=1)
    by_step.axvspan(0, warm_up, color="0.93")
    by_step.set(xlabel="Step (shaded: dense warm-up)", ylabel="Share of attention", ylim=(0, 1))
    by_step.set_title(f"With {args.count} keys a query")
    by_count.set_xscale("log", base=2)
    by_count.xaxis.set_major_formatter("{x:.0f}")
    by_count.set(xlabel="Keys a query", title=f"Layer {args.layer}, on held-out text of {args.length:,} tokens")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(args.out, dpi=90)


def load_samples(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Sample]:
    chat = open_chat(parser, args.model, jnp.float32)
    if not 0 <= args.layer < len(chat.model.layers):
        parser.error(f"--layer must be from 0 to {len(chat.model.layers) - 1}, got {args.layer}")
    # Topics repeat each other's paragraphs, which would leak the held-out text into training.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    tokens, needed = chat.tokenizer.encode("\n\n".join(paragraphs)).ids, (args.sequences + HELD_OUT) * args.length
    if needed > len(tokens):
        parser.error(f"The text has {len(tokens):,} tokens, and this needs {needed:,}. Lower --sequences or --length.")
    theta = json.loads((download(args.model) / "config.json").read_text())["rope_theta"]
    sequences = np.random.default_rng(0).permutation(np.reshape(tokens[:needed], (-1, args.length)))
    return [run_frozen_model(chat.model, sequence, args.layer, theta) for sequence in sequences]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--layer", type=int, default=2, help="whose attention to learn (default: %(default)s)")
    parser.add_argument("--length", type=int, default=1024, help="of a sequence, in tokens (default: %(default)s)")
    parser.add_argument("--count", type=int, default=64, help="of keys that a query chooses (default: %(default)s)")
    parser.add_argument("--sequences", type=int, default=24, help="to train on (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=240, help="of which half are the warm-up (default: %(default)s)")
    parser.add_argument("--out", default="indexer.png", help="where to save the plot (default: %(default)s)")
    args = parser.parse_args()
    if min(args.count, args.sequences, args.steps) < 1 or args.length < 4 * args.count:
        parser.error("--count, --sequences and --steps must be at least 1, and --length at least 4 times --count")

    samples = load_samples(parser, args)
    held_out, samples, most, warm_up = samples[:HELD_OUT], samples[HELD_OUT:], 4 * args.count, args.steps // 2
    indexer = Indexer(samples[0].x.shape[-1], nnx.Rngs(0))
    optimizer = nnx.Optimizer(indexer, optax.adam(optax.cosine_decay_schedule(1e-2, args.steps)), wrt=nnx.Param)
    untrained = indexer_shares(indexer, held_out, most)
    history = {0: untrained[args.count - 1]}
    for step in range(1, args.steps + 1):
        loss = train_step(indexer, optimizer, samples[step % len(samples)], args.count if step > warm_up else None)
        if step % -(-args.steps // 12) == 0 or step == args.steps:
            history[step] = indexer_shares(indexer, held_out, args.count)[-1]
            stage = "sparse" if step > warm_up else "dense"
            print(f"Step {step}: {stage} loss {loss:.3f}, share of attention {history[step]:.1%}", flush=True)

    curves = {"Trained indexer": indexer_shares(indexer, held_out, most), **baseline_shares(held_out, most)}
    curves["Untrained indexer"] = untrained
    for name, curve in curves.items():
        print(f"{name}: {curve[args.count - 1]:.1%} of attention in {args.count} keys")
    plot(curves, history, warm_up, args)
    print(f"Saved {args.out}.")


if __name__ == "__main__":
    main()

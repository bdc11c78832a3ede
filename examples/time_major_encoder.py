"""Trains a transformer encoder on padded, time-major batches: [length, batch, features], PyTorch's default layout.

    python examples/time_major_encoder.py

Each sequence of digits has a length of its own, and the task is to name its largest.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import jax_attn

DIGITS, LONGEST, FEATURES = 10, 12, 32


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(DIGITS, FEATURES, rngs=rngs)
        self.encoder = jax_attn.nnx.TransformerEncoder(
            num_heads=2,
            in_features=FEATURES,
            mlp_features=2 * FEATURES,
            num_layers=2,
            norm_first=True,
            final_norm=True,
            time_major=True,
            rngs=rngs,
        )
        self.head = nnx.Linear(FEATURES, DIGITS, rngs=rngs)

    def __call__(self, digits: Array, lengths: Array) -> Array:
        # The kernel reads [length, batch] through strides, and skips the padding: no transpose, and no mask in memory.
        states = self.encoder(self.embed(digits), query_seq_lengths=lengths, key_value_seq_lengths=lengths)
        return self.head(states[0])


def make_batch(key: Array, size: int) -> tuple[Array, Array, Array]:
    """Digits [length, batch], their lengths and the answers. The padding is digits too, so seeing it would mislead."""
    digit_key, length_key = jax.random.split(key)
    digits = jax.random.randint(digit_key, (LONGEST, size), 0, DIGITS)
    lengths = jax.random.randint(length_key, (size,), 2, LONGEST + 1)
    return digits, lengths, digits.max(axis=0, where=jnp.arange(LONGEST)[:, None] < lengths[None], initial=0)


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, key: Array) -> tuple[Array, Array]:
    """The loss and the accuracy on a batch that the model has not seen before."""
    digits, lengths, answers = make_batch(key, 64)

    def loss_of(model: Classifier) -> tuple[Array, Array]:
        logits = model(digits, lengths)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, answers)
        return losses.mean(), (logits.argmax(axis=-1) == answers).mean()

    scores, gradients = nnx.value_and_grad(loss_of, has_aux=True)(model)
    optimizer.update(model, gradients)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")

    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    for step in range(1, args.steps + 1):
        loss, accuracy = train_step(model, optimizer, jax.random.key(step))
        if step % 50 == 0 or step in (1, args.steps):
            print(f"step {step:4}  loss {loss:.3f}  accuracy {accuracy:.2f}")


if __name__ == "__main__":
    main()

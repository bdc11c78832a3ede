"""Trains a transformer to draw handwritten digits in one step, by MeanFlow (Geng et al., 2025).

The network learns the mean velocity between two times of a flow from images to noise. Its target holds its own
derivative along that flow, which is `jax.jvp` through attention. The images are UCI's 8 x 8 digits (Alpaydin and
Kaynak, 1998), which scikit-learn ships.
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.image
import numpy as np
import optax
from flax import linen as nn
from jax import Array
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from tqdm import tqdm

import jax_attn

SIDE, DIGITS, WIDTH, BATCH = 8, 10, 64, 128
ROUND = 50  # Steps between two reports.


class MeanVelocity(nn.Module):
    """Each row of an image is a token."""

    @nn.compact
    def __call__(self, images: Array, start: Array, end: Array, digits: Array) -> Array:
        angles = jnp.stack([end, end - start], axis=1)[..., None] * jnp.arange(1.0, 5.0)[None, None]
        times = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1).reshape(len(images), -1)
        condition = nn.Dense(WIDTH)(nn.silu(nn.Dense(WIDTH)(times) + nn.Embed(DIGITS, WIDTH)(digits)))
        places = self.param("places", nn.initializers.normal(0.5), (1, SIDE, WIDTH))
        tokens = nn.Dense(WIDTH)(images) + places + condition[:, None]
        encoder = jax_attn.linen.TransformerEncoder(4, 2 * WIDTH, num_layers=3, norm_first=True, activation=nn.silu)
        return nn.Dense(SIDE, kernel_init=nn.initializers.zeros)(encoder(tokens))


def loss_of(parameters: Any, images: Array, digits: Array, key: Array) -> tuple[Array, Array]:
    """With the plain squared error beside it. At time 0 the flow is at an image, and at time 1 at noise."""
    noise_key, time_key = jax.random.split(key)
    start, end = jnp.sort(jax.nn.sigmoid(1.5 * jax.random.normal(time_key, (2, len(images)))), axis=0)
    start = jnp.where(jnp.arange(len(images)) % 2 == 0, end, start)  # There the mean is the velocity itself.
    velocity = jax.random.normal(noise_key, images.shape) - images

    def network(images: Array, end: Array) -> Array:
        return MeanVelocity().apply(parameters, images, start, end, digits)

    mean, change = jax.jvp(network, (images + end[:, None, None] * velocity, end), (velocity, jnp.ones_like(end)))
    target = jax.lax.stop_gradient(velocity - (end - start)[:, None, None] * change)
    errors = ((mean - target) ** 2).mean(axis=(1, 2))
    return (errors / jax.lax.stop_gradient(errors + 1e-3)).mean(), jnp.median(errors)


@jax.jit
def draw(parameters: Any, digits: Array) -> Array:
    """One step, from noise to images."""
    noise, zeros = jax.random.normal(jax.random.key(2), (len(digits), SIDE, SIDE)), jnp.zeros(len(digits))
    return (noise - MeanVelocity().apply(parameters, noise, zeros, zeros + 1, digits)).clip(-1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--out", default="digits.png", help="where to save the samples (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < ROUND:
        parser.error(f"--steps must be at least {ROUND}")

    data = load_digits()
    images, digits = jnp.asarray(data.images / 8 - 1, np.float32), jnp.asarray(data.target)
    reader = KNeighborsClassifier().fit(images.reshape(len(images), -1), data.target)
    asked = np.arange(DIGITS).repeat(20)

    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, options.steps // 20, options.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule, b2=0.95))
    parameters = jax.jit(MeanVelocity().init)(jax.random.key(0), images[:1], jnp.zeros(1), jnp.ones(1), digits[:1])
    state = (parameters, optimizer.init(parameters))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: tuple[Any, Any], number: int) -> tuple[tuple[Any, Any], Array]:
        batch_key, key = jax.random.split(jax.random.fold_in(jax.random.key(1), number))
        batch = jax.random.randint(batch_key, (BATCH,), 0, len(images))
        gradients, error = jax.grad(loss_of, has_aux=True)(state[0], images[batch], digits[batch], key)
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), error

    with tqdm(range(1, options.steps + 1), unit="step") as progress:
        for number in progress:
            state, error = step(state, number)
            if number % ROUND == 0 or number == options.steps:
                samples = np.asarray(draw(state[0], asked))
                legible = np.mean(reader.predict(samples.reshape(len(asked), -1)) == asked)
                progress.set_postfix(error=f"{error:.3f}", legible=f"{legible:.0%}")

    framed = np.pad(samples, ((0, 0), (1, 1), (1, 1)), constant_values=-1)
    sheet = framed.reshape(DIGITS, -1, SIDE + 2, SIDE + 2).swapaxes(1, 2).reshape(DIGITS * (SIDE + 2), -1)
    matplotlib.image.imsave(options.out, sheet.repeat(4, axis=0).repeat(4, axis=1), cmap="gray_r", vmin=-1, vmax=1)
    print(f"Saved {len(asked)} samples in {options.out}. A classifier reads {legible:.0%} as the digit asked for.")


if __name__ == "__main__":
    main()

"""Trains a small byte-level language model on real text, sharded over the GPUs present or else four CPU devices.

Only the parameters and the batch are given shardings. Attention follows them by itself, unless a --context-method
other than gathering is asked for.
"""

import argparse
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array, P
from tqdm import tqdm

import jax_attn

BYTES = 256
TOKENS = P("data", "context")
HEADS = P("data", "context", "model")


def sharded(*axes: str | None) -> Callable[..., Any]:
    return nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)


class Block(nnx.Module):
    def __init__(self, options: argparse.Namespace, attention: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, common = options.heads * options.head_dim, {"dtype": options.dtype, "use_bias": False, "rngs": rngs}
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.attention = jax_attn.nnx.MultiHeadAttention(
            options.heads,
            width,
            rope_theta=1e4,
            kernel_init=sharded(None, "model", None),
            out_kernel_init=sharded("model", None, None),
            **attention,
            **common,
        )
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, kernel_init=sharded(None, "model"), **common)
        self.down = nnx.Linear(4 * width, width, kernel_init=sharded("model", None), **common)

    def __call__(self, x: Array) -> Array:
        x += self.attention(self.attention_norm(x), is_causal=True).astype(x.dtype)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x)))).astype(x.dtype)


class LanguageModel(nnx.Module):
    def __init__(self, options: argparse.Namespace, attention: dict[str, Any], rngs: nnx.Rngs) -> None:
        width = options.heads * options.head_dim
        self.embed = nnx.Embed(BYTES, width, rngs=rngs)
        self.blocks = nnx.List(Block(options, attention, rngs) for _ in range(options.layers))
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(self.norm(x))


def jax_nn_attention(query: Array, key: Array, value: Array, *, is_causal: bool) -> Array:
    return jax.nn.dot_product_attention(query, key, value, is_causal=is_causal)


def batches(text: np.ndarray, options: argparse.Namespace) -> Iterator[tuple[Array, ...]]:
    """Random windows of the text, as tokens and their successors. Every host draws the same."""
    rng = np.random.default_rng(options.seed)
    positions = np.arange(options.sequence_length)
    while True:
        places = positions + rng.integers(len(text) - options.sequence_length, size=(options.batch_size, 1))
        yield jax.device_put((text[places], text[places + 1]), TOKENS)


class Run(NamedTuple):
    losses: np.ndarray
    step_seconds: float
    temporary_bytes: int  # On each device.


def train(name: str, attention: dict[str, Any], text: np.ndarray, options: argparse.Namespace) -> Run:
    graph, parameters = nnx.split(nnx.jit(lambda: LanguageModel(options, attention, nnx.Rngs(options.seed)))())
    schedule = optax.warmup_cosine_decay_schedule(0, options.learning_rate, options.steps // 10, options.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95))
    state = parameters, optimizer.init(parameters)

    def loss_of(parameters: nnx.State, tokens: Array, successors: Array) -> Array:
        logits = nnx.merge(graph, parameters)(tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, successors).mean()

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(jax.tree.map(lambda x: x.sharding, state), P()))
    def step(state: tuple[nnx.State, optax.OptState], batch: tuple[Array, ...]) -> tuple[Any, Array]:
        parameters, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters, *batch)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), loss

    data, losses, seconds = batches(text, options), [], []
    compiled = step.lower(state, next(data)).compile()
    with tqdm(range(options.steps), desc=name, unit="step", mininterval=1, disable=jax.process_index() > 0) as progress:
        for _ in progress:
            batch, start = next(data), time.perf_counter()
            state, loss = jax.block_until_ready(compiled(state, batch))
            seconds.append(time.perf_counter() - start)
            losses.append(float(loss))
            progress.set_postfix_str(f"loss {loss:.3f}, {batch[0].size / seconds[-1]:,.0f} tokens/s", refresh=False)
    return Run(np.array(losses), float(np.median(seconds)), compiled.memory_analysis().temp_size_in_bytes)


def report(runs: dict[str, Run], tokens: int) -> None:
    print(f"{'':10}{'first loss':>12}{'last tenth':>12}{'ms/step':>12}{'tokens/s':>12}{'temporaries/device':>20}")
    for name, (losses, seconds, memory) in runs.items():
        speed = f"{seconds * 1e3:12.1f}{tokens / seconds:12,.0f}"
        last = losses[-math.ceil(len(losses) / 10) :].mean()
        print(f"{name:10}{losses[0]:12.4f}{last:12.4f}{speed}{memory / 2**20:16.1f} MiB")
    if len(runs) == 2:
        ours, theirs = runs.values()
        print(
            f"jax_attn is {theirs.step_seconds / ours.step_seconds:.2f}x as fast, "
            f"in {ours.temporary_bytes / theirs.temporary_bytes:.2f}x the memory. "
            f"The losses differ by at most {np.abs(ours.losses - theirs.losses).max():.1e}."
        )


def positive(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise argparse.ArgumentTypeError(f"needs a positive integer, got {text!r}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a file to train on (default: Python's documentation topics)")
    add(
        "--mesh",
        type=positive,
        nargs=2,
        metavar=("DATA", "MODEL"),
        help="how many devices share the batch, and the heads (default: all devices, the heads in two if they can be)",
    )
    add("--context", type=positive, default=1, help="how many devices share each sequence (default: %(default)s)")
    add(
        "--context-method",
        choices=("gather", "ring", "zigzag", "ulysses"),
        default="gather",
        help="gather the keys, or the layers' context_parallel (default: %(default)s)",
    )
    add("--implementation", help="of attention, such as cuda, cpu or xla (default: the fastest)")
    add("--compare", action="store_true", help="train again with jax.nn.dot_product_attention, and compare")
    add("--dtype", choices=("float32", "bfloat16"), help="of the layers (default: float32 on CPU, else bfloat16)")
    add("--batch-size", type=positive, help="sequences a step (default: 2 for each DATA device)")
    sizes = {"steps": 200, "sequence-length": 512, "layers": 2, "heads": 4, "head-dim": 32}
    for name, default in sizes.items():
        add(f"--{name}", type=positive, default=default, help="(default: %(default)s)")
    add("--learning-rate", type=float, default=1e-2, help="at its peak (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the parameters and the batches (default: %(default)s)")
    return parser


def make_mesh(options: argparse.Namespace) -> jax.sharding.Mesh:
    if jax.config.jax_num_cpu_devices < 0:
        jax.config.update("jax_num_cpu_devices", math.prod(options.mesh or (2, 2)) * options.context)
    rest = max(1, jax.device_count() // options.context)
    heads = math.gcd(2, rest, options.heads)
    data, model = options.mesh or (rest // heads, heads)
    if (count := data * options.context * model) > jax.device_count():
        raise ValueError(f"--mesh and --context ask for {count} devices, and JAX has {jax.device_count()}. Lower them.")
    return jax.make_mesh((data, options.context, model), tuple(HEADS), (jax.sharding.AxisType.Auto,) * 3)


def read_text(options: argparse.Namespace) -> np.ndarray:
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except OSError as error:
        raise ValueError(
            f"--text cannot read {options.text}: {error.strerror}. Name a file, or leave it out."
        ) from None
    if len(text) <= options.sequence_length:
        raise ValueError(f"--text has {len(text)} bytes, and needs more than --sequence-length")
    return np.frombuffer(text, np.uint8).astype(np.int32)


def require_multiple(flag: str, size: int, parts: int) -> None:
    if size % parts:
        raise ValueError(f"{flag} must be a multiple of {parts} on this mesh, got {size}")


def main(arguments: Sequence[str] | None = None) -> dict[str, Run]:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.head_dim % 2:
        parser.error(f"--head-dim must be even, since the rotary embedding turns pairs; got {options.head_dim}")
    if not 0 <= options.learning_rate < math.inf:
        parser.error(f"--learning-rate must be finite and not negative, got {options.learning_rate}")
    if not 0 <= options.seed < 2**63:
        parser.error(f"--seed must be from 0 to 2**63 - 1, got {options.seed}")
    method = options.context_method
    attention = {} if method == "gather" else {"context_parallel": method, "context_axis": "context"}
    try:
        text, mesh = read_text(options), make_mesh(options)
        options.batch_size = options.batch_size or 2 * mesh.shape["data"]
        options.dtype = options.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
        require_multiple("--batch-size", options.batch_size, mesh.shape["data"])
        require_multiple(
            "--heads", options.heads, mesh.shape["model"] * (options.context if method == "ulysses" else 1)
        )
        require_multiple("--sequence-length", options.sequence_length, options.context * (1 + (method == "zigzag")))
        shape = (options.batch_size, options.sequence_length, options.heads, options.head_dim)
        heads = jax.ShapeDtypeStruct(shape, options.dtype, sharding=jax.NamedSharding(mesh, HEADS))
        choice = jax_attn.explain(heads, heads, heads, is_causal=True, implementation=options.implementation)
    except ValueError as error:
        parser.error(str(error))
    if choice.implementation is None:
        parser.error(f"--implementation {options.implementation}: {choice}")

    print(f"Text: {len(text):,} bytes of {options.text or 'documentation that ships with Python'}")
    print(f"Mesh: {dict(mesh.shape)} of {jax.devices()[0].device_kind} devices")
    print(f"Attention: {choice.implementation} on {choice.target}", *choice.details, sep="\n  ", flush=True)
    contenders = {"jax_attn": attention} | ({"jax.nn": {"attention_fn": jax_nn_attention}} if options.compare else {})
    try:
        with jax.set_mesh(mesh), jax_attn.use_implementation(options.implementation):
            runs = {name: train(name, contender, text, options) for name, contender in contenders.items()}
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        parser.error(f"{str(error).rstrip('.')}. Lower --batch-size, --sequence-length, --heads or --head-dim.")
    report(runs, options.batch_size * options.sequence_length)
    return runs


if __name__ == "__main__":
    main()

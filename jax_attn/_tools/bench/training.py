"""A whole training step of a small causal transformer, on a data x model mesh, around any attention function."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P

from jax_attn._api.attention import dot_product_attention
from jax_attn._core.verification import comparison, reference
from jax_attn._tools.bench.case import EXPANSION, LAYERS, VOCABULARY, Case
from jax_attn._tools.bench.inputs import Inputs, noise
from jax_attn._tools.bench.timing import Work
from jax_attn._tools.bench.trial import FirstRun, Trial, memory_of

Weights = dict[str, Array]


def head_sharding(case: Case) -> NamedSharding:
    """Returns the sharding of a [B,T,N,D] array."""
    shape = (case.data_shards, case.model_shards)
    mesh = jax.sharding.Mesh(np.reshape(jax.local_devices()[: math.prod(shape)], shape), ("data", "model"))
    return NamedSharding(mesh, P("data", None, "model", None))


def compile_step(inputs: Inputs, attention: Callable[..., Array]) -> Trial:
    case = inputs.case
    mesh = head_sharding(case).mesh
    by_weight = {name: NamedSharding(mesh, spec) for name, (_, _, spec) in _weight_specs(case).items()}
    shardings = (by_weight, by_weight, NamedSharding(mesh, P("data")))

    def step(weights: Weights, velocity: Weights, tokens: Array) -> tuple[Weights, Weights]:
        gradients = jax.grad(_loss)(weights, tokens, attention, case.dtype)
        velocity = jax.tree.map(lambda old, new: 0.9 * old + new, velocity, gradients)
        return jax.tree.map(lambda weight, change: weight - 0.01 * change, weights, velocity), velocity

    weights, tokens = _weights_and_tokens(case)
    state = (weights, jax.tree.map(np.zeros_like, weights), tokens)
    compiled = jax.jit(step, in_shardings=shardings, out_shardings=shardings[:2]).lower(*state).compile()

    def check() -> FirstRun:
        placed = jax.device_put(state, shardings)
        # The first step's velocity is its gradient.
        runs = jax.device_get(comparison.results_to_check(lambda: compiled(*placed)[1]))
        expected = _reference_gradients(case)
        error = max(comparison.relative_error(run[name], x) for run in runs for name, x in expected.items())
        return FirstRun(error, Work(lambda: compiled(*placed)))

    return Trial(check, memory_of(compiled))


def _weight_specs(case: Case) -> dict[str, tuple[tuple[int, ...], int, P]]:
    """Each weight's shape, fan-in and sharding."""
    heads, dim, width = case.heads, case.head_dim, case.heads * case.head_dim
    layer = {
        **dict.fromkeys(("query", "key", "value"), ((width, heads, dim), width, P(None, "model"))),
        "out": ((heads, dim, width), width, P("model")),
        "up": ((width, EXPANSION * width), width, P(None, "model")),
        "down": ((EXPANSION * width, width), EXPANSION * width, P("model")),
    }
    ends = {"embed": ((VOCABULARY, width), 1, P()), "unembed": ((width, VOCABULARY), width, P())}
    return ends | {f"{name}{depth}": weight for depth in range(LAYERS) for name, weight in layer.items()}


@functools.lru_cache(1)
def _weights_and_tokens(case: Case) -> tuple[dict[str, np.ndarray], np.ndarray]:
    weights = {
        name: noise(seed, shape, "float32") * fan_in**-0.5
        for seed, (name, (shape, fan_in, _)) in enumerate(_weight_specs(case).items())
    }
    return weights, np.random.default_rng(0).integers(VOCABULARY, size=(case.batch, case.queries + 1), dtype=np.int32)


def _loss(weights: Weights, tokens: Array, attention: Callable[..., Array], dtype: str) -> Array:
    def rms_norm(x: Array) -> Array:
        return (x * jax.lax.rsqrt((x**2).mean(axis=-1, keepdims=True))).astype(dtype)

    x = weights["embed"][tokens[:, :-1]]  # The residual stream stays in float32.
    cast = jax.tree.map(lambda weight: weight.astype(dtype), weights)
    for depth in range(LAYERS):
        qkv = (jnp.tensordot(rms_norm(x), cast[f"{name}{depth}"], 1) for name in ("query", "key", "value"))
        x += jnp.tensordot(attention(*qkv), cast[f"out{depth}"], 2)
        x += jax.nn.gelu(rms_norm(x) @ cast[f"up{depth}"]) @ cast[f"down{depth}"]
    log_probabilities = jax.nn.log_softmax((rms_norm(x) @ cast["unembed"]).astype(jnp.float32))
    # A sum, not a mean, whose gradients would underflow in float16.
    return -jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], axis=-1).sum()


@functools.lru_cache(1)
def _reference_gradients(case: Case) -> Weights:
    """The gradients of the first layer's attention weights: in full float32, on one device, one head at a time."""

    @jax.checkpoint
    def one_head(arrays: list[Array]) -> Array:
        q, k, v = (x[:, :, None] for x in arrays)
        return dot_product_attention(q, k, v, is_causal=True, implementation=reference.IMPLEMENTATION)[:, :, 0]

    def attention(*arrays: Array) -> Array:
        return jnp.moveaxis(jax.lax.map(one_head, [jnp.moveaxis(x, 2, 0) for x in arrays]), 0, 2)

    def gradients(weights: Weights, tokens: Array) -> Weights:
        found = jax.grad(_loss)(weights, tokens, attention, "float32")
        return {name: found[name] for name in ("query0", "key0", "value0", "out0")}

    with jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(gradients)(*_weights_and_tokens(case)))
